"""Find the autograd kernel of ours that the dispatcher would run for an op.

`above_autograd` calls such a kernel itself. That spares two of three passes through the dispatcher,
each of which converts all arguments to C++ and back.

Another library may replace our kernel, but to ask the dispatcher takes a quarter of a call's time.
So it is asked once, at the first call. A replacement from Python is noticed at any time: torch
lists each kernel that is registered from Python, and we take ours off that list. One from C++ that
comes after the first call is missed, and calls on DTensors then keep our derivative.
"""

from __future__ import annotations

from functools import cached_property

from torch.library import Library

from . import internals, ops
from .autograd import AutogradKernel
from .internals import python_kernels


def _origin(op: ops.Op, key: str) -> str:
    """Return a text that tells which library has registered the op's current kernel."""
    return repr(internals.get_kernel(op, key))


class _Registration:
    def __init__(self, op: ops.Op, key: str, kernel: AutogradKernel, origin: str) -> None:
        self.op, self.key, self.kernel, self.origin = op, key, kernel, origin
        self.name_in_torchs_list = f"{kernel.signature.name.replace('::', '/')}/{key}"

    @cached_property
    def was_current_at_first_call(self) -> bool:
        return _origin(self.op, self.key) == self.origin


#: By the op's name, which is faster to hash than the op, and the dispatch key.
_registrations: dict[tuple[str, str], _Registration] = {}
_origins: dict[Library, str] = {}


def note_registration(library: Library, op: ops.Op, key: str, kernel: AutogradKernel) -> None:
    """Call this right after the library has registered the kernel."""
    if internals.get_kernel is None:
        return
    if library not in _origins:
        _origins[library] = _origin(op, key)
    registration = _Registration(op, key, kernel, _origins[library])
    _registrations[kernel.signature.name, key] = registration
    python_kernels.discard(registration.name_in_torchs_list)


def find(op_name: str, key: str) -> AutogradKernel | None:
    """Return None if the dispatcher would run another library's kernel."""
    found = _registrations.get((op_name, key))
    if found is None or found.name_in_torchs_list in python_kernels:
        return None
    if found.kernel.yields_to_vendor or not found.was_current_at_first_call:
        return None
    return found.kernel
