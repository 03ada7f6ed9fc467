"""`Part`: what a body knows of its rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from .._errors import SpecError, suggest
from .collectives import identity_like

if TYPE_CHECKING:
    from .local_call import LocalCall

_REDUCTIONS = ("sum", "max", "min")


class Part:
    """What a `Body` knows of its rank. It is the body's first argument; do not make one yourself.

    Each method takes the name of a dim in the pattern, as in `part.size("d")`.
    """

    def __init__(self, local_call: LocalCall) -> None:
        self._local_call, self._plan = local_call, local_call.plan

    def _dims(self, name: str) -> list[str]:
        call = self._plan.call
        dims = call.expanded.dims_of(name)
        if any(dim not in call.binding.sizes for dim in dims):
            hint = suggest(name, call.binding.sizes)
            raise SpecError(f"{call.signature.name}: the body asks for the dim '{name}'. {hint}")
        return dims

    def size(self, dim: str) -> int:
        """Return a dim's global size; for a run of dims, the product of their sizes."""
        return math.prod(self._plan.call.binding.sizes[name] for name in self._dims(dim))

    def splits(self, dim: str) -> bool:
        """Return whether a dim is sharded in this call."""
        return any(name in self._plan.splits for name in self._dims(dim))

    def ranks(self, dim: str) -> int:
        """Return among how many ranks a dim is split."""
        return math.prod(self._plan.call.mesh[mesh_dim] for mesh_dim in self._plan.mesh_dims(dim))

    def ranges(self, dim: str) -> list[tuple[int, int]]:
        """Return the global start and the length of each range of a dim that this rank holds.

        There is just one, unless the shard is strided or in head-tail order.
        """
        names = self._dims(dim)
        if len(names) != 1:
            raise SpecError(
                f"{self._plan.call.signature.name}: '*{dim}' is {len(names)} dims here, so it has "
                f"no one offset. Ask for one of them, as in '{dim}[0]'."
            )
        if names[0] in self._local_call.borrowed_dims:
            return [(0, self._local_call.sizes[names[0]])]
        return self._plan.ranges(names[0], self._local_call.coordinate)

    def runs(self, dim: str) -> list[tuple[int, int]]:
        """The same as `ranges`."""
        return self.ranges(dim)

    def offset(self, dim: str) -> int:
        """Return the global index at which this rank's shard of one dim starts."""
        ranges = self.ranges(dim)
        return ranges[0][0] if ranges else self.size(dim)

    def all_reduce(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        """Reduce a tensor by 'sum', 'max' or 'min' over the ranks that split `dim`."""
        if op not in _REDUCTIONS:
            raise SpecError(f"a body cannot all-reduce by '{op}'. {suggest(op, _REDUCTIONS)}")
        if any(name in self._local_call.borrowed_dims for name in self._dims(dim)):
            tensor = identity_like(tensor, op)  # the first rank counts the borrowed slice
        for mesh_dim in self._plan.mesh_dims(dim):
            tensor = self._local_call.collectives.all_reduce(tensor, op, mesh_dim)
        return tensor
