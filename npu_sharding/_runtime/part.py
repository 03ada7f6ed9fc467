"""`Part`: what a body knows of its rank, and how it reaches the others."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _planning
from .._errors import ShardingError, SpecError, suggest
from .._notation.sizes import guard_or_false
from .collectives import depending_on, identity_like

if TYPE_CHECKING:
    from .._planning.neighbours import ShardOrder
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

    def index(self, dim: str) -> int:
        """Return this rank's place among those that split a dim, in the order of their shards.

        A rank whose shard is empty comes after all others.
        """
        order = self._order(dim)
        return order.positions.index(order.position_of(self._local_call.coordinate))

    def all_reduce(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        """Reduce a tensor by 'sum', 'max' or 'min' over the ranks that split `dim`."""
        if op not in _REDUCTIONS:
            raise SpecError(f"a body cannot all-reduce by '{op}'. {suggest(op, _REDUCTIONS)}")
        tensor, collectives = self._unless_borrowed(tensor, dim, op), self._local_call.collectives
        for mesh_dim in self._plan.mesh_dims(dim):
            ranks = self._plan.call.mesh[mesh_dim]
            sent = _planning.redistribution.all_reduce_bytes(_nbytes(tensor), ranks)
            self._announce("all-reduce", mesh_dim, sent)
            tensor = collectives.all_reduce(tensor, op, mesh_dim)
        return tensor

    def all_gather(self, tensor: Tensor, dim: str) -> Tensor:
        """Return the tensors of the ranks that split `dim`, along a new first dim by their `index`.

        All ranks must pass one shape. A rank whose shard is empty gives zeros, unless the body has
        `empty=True`.
        """
        order, collectives = self._order(dim), self._local_call.collectives
        stacked = self._unless_borrowed(tensor, dim)
        if not order.mesh_dims or guard_or_false(tensor.numel() == 0):
            return torch.stack([stacked] * len(order.positions))
        for mesh_dim, ranks in zip(order.mesh_dims[::-1], order.sizes[::-1], strict=True):
            sent = (ranks - 1) * _nbytes(stacked)
            self._announce("all-gather", mesh_dim, sent)
            stacked = collectives.all_gather(stacked, mesh_dim)
        self._local_call.keep_in_graph(stacked)
        if list(order.positions) == sorted(order.positions):
            return stacked.flatten(0, len(order.sizes) - 1)
        return torch.stack([stacked[position] for position in order.positions])

    def shift(self, tensor: Tensor, dim: str, by: int = 1) -> Tensor:
        """Return the tensor of the rank whose `index` is less by `by`; zeros if there is none.

        A negative `by` takes it from a later rank. All ranks must pass one shape and one `by`. A
        rank whose shard is empty gives zeros, unless the body has `empty=True`.
        """
        if isinstance(by, bool) or not isinstance(by, (int, torch.SymInt)):
            raise SpecError(f"a body cannot shift by {by!r}. Pass a number of ranks, as an int.")
        order, collectives = self._order(dim), self._local_call.collectives
        rows = self._unless_borrowed(tensor, dim).unsqueeze(0)
        if guard_or_false(tensor.numel() == 0):
            return tensor.clone()
        position = order.position_of(self._local_call.coordinate)
        steps = _planning.neighbours.hops(order, position, int(by))
        arrivals = []
        for hop in steps:
            rows = torch.cat([rows[:0], *(rows[row : row + 1] for row in hop.rows)])
            collectives.announce(hop.transfer(_planning.redistribution.BODY, rows))
            rows = collectives.shift(rows, hop)
            arrivals.append(rows)
        if not steps and by != 0:
            rows = rows[:0]
        # One row has arrived, or none. Either way the result stays in the autograd graph.
        shifted = depending_on(torch.cat((rows, tensor.new_zeros(1, *tensor.shape)))[0], arrivals)
        self._local_call.keep_in_graph(shifted)
        return shifted

    def group(self, dim: str) -> torch.distributed.ProcessGroup:
        """Return the process group of the ranks that split `dim`, for a kernel that communicates.

        A rank's number in it is its `index`. Declare what the kernel sends with `all_reduces=`.
        """
        group = self._local_call.collectives.group(self._order(dim))
        if borrowed := self._plan.borrowed_dims:
            raise ShardingError(
                f"{self._plan.call.signature.name}: its body gives a process group to a kernel, "
                f"and a rank's shard of '{borrowed[0]}' is empty. Give the body empty=True if it "
                "takes that, or else a where= that refuses it."
            )
        return group

    def _announce(self, collective: str, mesh_dim: int, sent: int) -> None:
        redistribution = _planning.redistribution
        transfer = redistribution.Transfer(redistribution.BODY, collective, mesh_dim, sent)
        self._local_call.collectives.announce(transfer)

    def _order(self, dim: str) -> ShardOrder:
        self._dims(dim)  # raises for an unknown name
        return self._plan.shard_order(dim)

    def _unless_borrowed(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        """A rank with an empty shard works on the first rank's slice, which must count once."""
        if any(name in self._local_call.borrowed_dims for name in self._dims(dim)):
            return identity_like(tensor, op)
        return tensor


def _nbytes(tensor: Tensor) -> int:
    """`Tensor.nbytes` refuses symbolic sizes."""
    return tensor.numel() * tensor.element_size()
