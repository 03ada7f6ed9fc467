"""Find the autograd kernel of ours that the dispatcher would run for an op.

`above_autograd` calls such a kernel itself. That spares two of three passes through the dispatcher,
each of which converts all arguments to C++ and back.

Another library may replace our kernel, but to ask the dispatcher takes a quarter of a call's time.
So it is asked once, at the first call. A replacement from Python is noticed at any time: torch
lists each kernel that is registered from Python, and we take ours off that list.
"""

from __future__ import annotations

from functools import cached_property

from . import internals, ops
from .autograd import AutogradKernel
from .internals import python_kernels


class _Registration:
    def __init__(self, op: ops.Op, key: str, kernel: AutogradKernel) -> None:
        self.op, self.key, self.kernel = op, key, kernel
        self.name_in_torchs_list = f"{op.name().replace('::', '/')}/{key}"
        self._origin = self._origin_of_current_kernel()

    def _origin_of_current_kernel(self) -> str:
        """Return a text that says in which file and line it was registered."""
        return repr(internals.get_kernel(self.op, self.key))

    @cached_property
    def was_current_at_first_call(self) -> bool:
        return self._origin_of_current_kernel() == self._origin


#: By the op's name, which is faster to hash than the op, and the dispatch key.
_registrations: dict[tuple[str, str], _Registration] = {}


def note_registration(op: ops.Op, key: str, kernel: AutogradKernel) -> None:
    """Call this right after the kernel is registered."""
    if internals.get_kernel:
        _registrations[op.name(), key] = registration = _Registration(op, key, kernel)
        python_kernels.discard(registration.name_in_torchs_list)


def find(op_name: str, key: str) -> AutogradKernel | None:
    """Return None if the dispatcher would run another library's kernel."""
    found = _registrations.get((op_name, key))
    if found is None or found.name_in_torchs_list in python_kernels:
        return None
    if found.kernel.yields_to_vendor or not found.was_current_at_first_call:
        return None
    return found.kernel
