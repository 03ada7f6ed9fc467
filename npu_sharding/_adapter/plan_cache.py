"""The cache of prepared calls.

The calls of ops are stored on their mesh, and those of a `sharded` function on its registry entry.
So the cache keeps neither a mesh nor a function alive. A call whose plan holds at any size is also
stored under a key without its sizes.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, SupportsIndex

from . import ops

if TYPE_CHECKING:
    from .prepared import PreparedCall

#: The most calls in one cache.
SIZE = 512
#: The attribute that holds a cache.
ATTRIBUTE = "_npu_sharding_plans"

_lock = threading.Lock()
_caches: weakref.WeakValueDictionary[int, _Cache] = weakref.WeakValueDictionary()
#: Goes up when the rules change. A call that was prepared before that is not stored.
generation = 0


class _Cache(dict[Hashable, "PreparedCall"]):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[()]]:
        """A copy of the mesh, or a checkpoint, gets an empty dict that `torch.load` accepts."""
        return OrderedDict, ()

    def evict_half(self) -> None:
        """Keep the calls with the most hits; of equals, the newer."""
        for key, _ in sorted(self.items(), key=lambda item: item[1].hits)[: SIZE // 2]:
            del self[key]
        for prepared in self.values():  # so that hits from long ago count less, but never as 0
            prepared.hits -= prepared.hits // 2


def store(key: Hashable, prepared: PreparedCall, generation_at_start: int) -> None:
    with _lock:
        is_function = isinstance(prepared.entry.op, ops.Function)
        owner = prepared.entry if is_function else prepared.mesh
        cache = vars(owner).get(ATTRIBUTE)
        if not isinstance(cache, _Cache):
            cache = vars(owner)[ATTRIBUTE] = _Cache()
            _caches[id(cache)] = cache
        if len(cache) >= SIZE:
            cache.evict_half()
        if generation_at_start == generation:
            cache[key] = prepared


def forget_plans() -> None:
    global generation
    with _lock:
        generation += 1
        for cache in list(_caches.values()):
            cache.clear()
