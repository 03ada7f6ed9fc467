"""Specs for ops that another package will define.

torch has no hook for a new op. But nothing can use one from Python, and DTensor cannot dispatch it,
before its overload has been looked up in `torch.ops`. So a spec attaches at that first look-up.
"""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._errors import SpecError
from . import internals, ops

_NAME = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?", re.ASCII)


class _Waiting(NamedTuple):
    names: tuple[str, ...]  # of the op, and perhaps of its backward op
    attach: Callable[[], None]


#: By the name of the op that the spec is for, without ".default".
_waiting: dict[str, _Waiting] = {}
_lock = threading.RLock()
_is_watching = False


def find(name: str) -> ops.Op | None:
    """Return the overload of a name such as `my::op` or `my::op.out`; None if it is not defined."""
    if (found := _NAME.fullmatch(name)) is None:
        raise SpecError(f"{name[:100]!r} is not an operator's name. Write it as 'namespace::name'.")
    packet = getattr(getattr(torch.ops, found[1]), found[2], None)
    return getattr(packet, found[3] or "default", None)


def when_defined(names: Sequence[str], attach: Callable[[], None]) -> None:
    """Call `attach` once all of these ops exist. It replaces what waits for the first of them."""
    global _is_watching
    names = tuple(name.removesuffix(".default") for name in names)
    with _lock:
        if not _is_watching:
            internals.after_first_lookup(_on_first_lookup)
            _is_watching = True
        _waiting[names[0]] = _Waiting(names, attach)


def _on_first_lookup(op: ops.Op) -> None:
    if any(op.name() in waiting.names for waiting in list(_waiting.values())):
        attach_defined()


def attach_defined() -> None:
    """Attach each waiting spec whose ops exist by now."""
    with _lock:
        for name, waiting in list(_waiting.items()):
            # `find` may look an overload up for the first time, and so come back here.
            if all(map(find, waiting.names)) and name in _waiting:
                del _waiting[name]
                try:
                    waiting.attach()
                except SpecError as error:  # the caller is another package, which is not at fault
                    warnings.warn(f"npu_sharding skips the spec of {name}. {error}", stacklevel=2)
