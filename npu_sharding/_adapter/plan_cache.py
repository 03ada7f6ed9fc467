"""The cache of prepared calls.

Each mesh holds those of ops, and a function with a spec holds its own. So they die together.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from typing import Any

from . import ops
from .prepared import PreparedCall

SIZE = 512
ATTRIBUTE = "_npu_sharding_plans"

_lock = threading.Lock()
_caches: weakref.WeakValueDictionary[int, Plans] = weakref.WeakValueDictionary()
#: Goes up when the rules change. A call that was prepared before that is not kept.
generation = 0


class Plans(dict[Any, PreparedCall]):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the mesh, or a checkpoint, gets an empty dict that `torch.load` accepts."""
        return OrderedDict, ()


def keep(key: Any, prepared: PreparedCall, prepared_in: int) -> None:
    with _lock:
        is_function = isinstance(prepared.entry.op, ops.Function)
        owner = prepared.entry if is_function else prepared.mesh
        plans = vars(owner).get(ATTRIBUTE)
        if not isinstance(plans, Plans):
            plans = vars(owner)[ATTRIBUTE] = Plans()
            _caches[id(plans)] = plans
        if len(plans) >= SIZE:  # keep the half that is used most; of equals, the newer
            ranked = sorted(plans.items(), key=lambda item: item[1].hits)
            for old, _ in ranked[: SIZE // 2]:
                del plans[old]
            for kept in plans.values():
                kept.hits -= kept.hits // 2  # so that a former favourite fades, but never to 0
        if prepared_in == generation:
            plans[key] = prepared


def forget_plans() -> None:
    global generation
    with _lock:
        generation += 1
        for plans in list(_caches.values()):
            plans.clear()
