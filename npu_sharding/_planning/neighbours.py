"""The order of the ranks that split a dim, and the steps by which a tensor moves along it.

A *position* is a rank's coordinate on just the mesh dims that split the dim.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .._notation.sizes import guard_or_false
from .redistribution import Transfer

if TYPE_CHECKING:
    from .plan import Plan

Position = tuple[int, ...]


class Hop(NamedTuple):
    """One rank's part in an all-to-all of a shift. A row is the tensor of one rank.

    Attributes:
        rows: which of the rows that this rank holds it passes on, in the order of their receivers.
        send: how many of them go to each rank along the mesh dim; `receive` likewise.
        most_sent: how many rows leave the busiest rank.
    """

    mesh_dim: int
    rows: list[int]
    send: list[int]
    receive: list[int]
    most_sent: int

    def transfer(self, name: str, rows: Tensor) -> Transfer:
        row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
        return Transfer(name, "shift", self.mesh_dim, self.most_sent * row_bytes)


class ShardOrder(NamedTuple):
    """The ranks that split one dim.

    Attributes:
        mesh_dims: the mesh dims that split it, and `sizes` their numbers of ranks.
        positions: each rank's, in the order of the shards. Those with an empty shard come last,
            so that a rank's neighbour holds the indices next to its own.
    """

    mesh_dims: tuple[int, ...]
    sizes: tuple[int, ...]
    positions: tuple[Position, ...]

    @classmethod
    def of(cls, plan: Plan, name: str) -> ShardOrder:
        mesh_dims = tuple(plan.mesh_dims(name))
        sizes = tuple(plan.call.mesh[mesh_dim] for mesh_dim in mesh_dims)
        dims = [dim for dim in plan.call.expanded.dims_of(name) if dim in plan.splits]
        in_mesh_order = cls(mesh_dims, sizes, tuple(itertools.product(*map(range, sizes))))
        if len(mesh_dims) < 2:
            return in_mesh_order
        is_strided = any(plan.rules[mesh_dim].split_factor > 1 for mesh_dim in mesh_dims)
        if len(dims) == 1 and not is_strided and not plan.has_empty_shard(dims[0]):
            return in_mesh_order  # without a look at the offsets, which may be symbolic

        def place(position: Position) -> tuple[bool, list[int]]:
            coordinate = in_mesh_order.coordinate_at(position, [0] * len(plan.call.mesh))
            sizes = plan.local_sizes(coordinate)
            if any(guard_or_false(sizes[dim] == 0) for dim in dims):
                return True, []
            return False, [plan.ranges(dim, coordinate)[0][0] for dim in dims]

        return in_mesh_order._replace(positions=tuple(sorted(in_mesh_order.positions, key=place)))

    def position_of(self, coordinate: Sequence[int]) -> Position:
        return tuple(coordinate[mesh_dim] for mesh_dim in self.mesh_dims)

    def coordinate_at(self, position: Position, coordinate: Sequence[int]) -> tuple[int, ...]:
        """Return the coordinate of the rank at `position`, in the group of the given rank."""
        moved = dict(zip(self.mesh_dims, position, strict=True))
        return tuple(moved.get(mesh_dim, own) for mesh_dim, own in enumerate(coordinate))


@lru_cache(maxsize=256)
def hops(order: ShardOrder, own: Position, by: int) -> tuple[Hop, ...]:
    """Return the all-to-alls that take each rank's tensor to the rank `by` places later.

    Each corrects one mesh dim of a row's position, so no process group but the mesh's is needed.
    """
    positions = order.positions
    # For each rank, where each row that it holds is bound for.
    held = {
        source: [positions[index + by]]
        for index, source in enumerate(positions)
        if 0 <= index + by < len(positions)
    }
    found = []
    for axis in reversed(range(len(order.sizes))):
        leaving = [sum(to[axis] != at[axis] for to in targets) for at, targets in held.items()]
        if not any(leaving):
            continue
        send, receive = [0] * order.sizes[axis], [0] * order.sizes[axis]
        arrived = defaultdict(list)
        for sender in sorted(held):
            for target in held[sender]:
                receiver = (*sender[:axis], target[axis], *sender[axis + 1 :])
                arrived[receiver].append(target)
                send[receiver[axis]] += sender == own
                receive[sender[axis]] += receiver == own
        receivers = [target[axis] for target in held.get(own, ())]
        rows = sorted(range(len(receivers)), key=receivers.__getitem__)
        found.append(Hop(order.mesh_dims[axis], rows, send, receive, max(leaving)))
        held = dict(arrived)
    return tuple(found)
