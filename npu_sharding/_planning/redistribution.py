"""The steps that take a tensor from one set of placements to another, and their bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, PlacementInfos
from .._notation.sizes import guard_or_false
from .chunks import MeshShape, local_shape

#: The reductions that commute with a linear op, and with each other.
LINEAR_OPS = ("sum", "avg")
#: The name of a `Transfer` that a body makes.
BODY = "(body)"
#: The kinds of step, in the order of preference: what shrinks a tensor before what grows it.
_KINDS = (
    "slice",
    "reduce-scatter",
    "all-to-all",
    "all-reduce",
    "pad",
    "all-gather",
    "make-partial",
)
_LOCAL_KINDS = ("slice", "pad", "make-partial")
#: For one tensor dim, each mesh dim that shards it with its placement, from the outermost shard
#: to the innermost. Each splits what those before it have left.
_ShardOrder = list[tuple[int, PlacementInfo]]


class Step(NamedTuple):
    """One change on one mesh dim. It adds or removes only the innermost shard of a tensor dim.

    Attributes:
        before: the tensor's placements before the step; `after` likewise.
        old: this mesh dim's placement within the shards of all other mesh dims; `new` likewise.
    """

    kind: str
    mesh_dim: int
    before: PlacementInfos
    after: PlacementInfos
    old: PlacementInfo
    new: PlacementInfo

    @property
    def communicates(self) -> bool:
        return self.kind not in _LOCAL_KINDS


class Transfer(NamedTuple):
    """One collective of a plan.

    Attributes:
        tensor: the name of what is sent, or "(body)" for a tensor of a body's.
        collective: "all-gather", "all-reduce", "all-to-all", "reduce-scatter", or a body's "shift".
        mesh_dim: the mesh dim whose ranks take part.
        bytes: what the busiest rank sends.
    """

    tensor: str
    collective: str
    mesh_dim: int
    bytes: int


class Repeat(NamedTuple):
    """`repeat_interleave` of the slices of `width` along `axis`, on a tensor in `placements`."""

    axis: int
    width: int
    times: int
    placements: PlacementInfos

    def shape_after(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], shape[self.axis] * self.times, *shape[self.axis + 1 :])


class Redistribution:
    """How a tensor of global `shape` gets from the placements `source` to `target`.

    With a `repeat`, the steps `before_repeat` come first, then the repeat, then `steps`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        source: PlacementInfos,
        target: PlacementInfos,
        mesh: MeshShape,
        repeat: Repeat | None = None,
        pads: bool = False,
    ) -> None:
        self.shape, self.source, self.target, self.mesh = shape, source, target, mesh
        self.repeat = repeat
        self.final_shape = shape
        self.before_repeat: tuple[Step, ...] = ()
        if repeat:
            self.before_repeat = redistribution_steps(source, repeat.placements, mesh, shape)
            self.final_shape, source = repeat.shape_after(shape), repeat.placements
        self.steps = redistribution_steps(source, target, mesh, self.final_shape, pads)

    @property
    def changes_nothing(self) -> bool:
        return not (self.steps or self.repeat)

    @property
    def communicates(self) -> bool:
        return any(step.communicates for step in (*self.before_repeat, *self.steps))

    def transfers(self, name: str, itemsize: int) -> list[Transfer]:
        transfers = []
        for shape, steps in ((self.shape, self.before_repeat), (self.final_shape, self.steps)):
            for step in steps:
                if step.communicates:
                    sent = step_bytes(step, shape, itemsize, self.mesh)
                    transfers.append(Transfer(name, step.kind, step.mesh_dim, sent))
        return transfers


def effective(placements: PlacementInfos, mesh: MeshShape) -> PlacementInfos:
    """Put `Replicate` on each mesh dim of one rank, where every placement means the same."""
    if 1 not in mesh:
        return placements
    return tuple(REPLICATE if size == 1 else p for p, size in zip(placements, mesh, strict=True))


def conflicting_reduce_ops(placements: PlacementInfos, mesh: MeshShape) -> list[str]:
    """Return a tensor's pending reductions if its value depends on their order; else none."""
    reduce_ops = {p.reduce_op for p in effective(placements, mesh) if p.reduce_op}
    return sorted(reduce_ops) if len(reduce_ops) > 1 and not reduce_ops <= set(LINEAR_OPS) else []


def redistribution_steps(
    source: PlacementInfos,
    target: PlacementInfos,
    mesh: MeshShape,
    shape: Sequence[int] = (),
    pads: bool = False,
) -> tuple[Step, ...]:
    """Return the steps from `source` to `target`.

    Args:
        shape: the tensor's. With it, a strided shard may be recognised as one that lies within the
            shards of later mesh dims, which can save steps.
        pads: whether a shard becomes `Partial` by padding with zeros, and not by an all-gather.
    """
    if source == target:
        return ()
    source, target = effective(source, mesh), effective(target, mesh)
    even_in_source = _even_strided_dims(source, mesh, shape)
    even_in_target = _even_strided_dims(target, mesh, shape)
    return _find_steps(source, target, mesh, even_in_source, even_in_target, pads)


def _even_strided_dims(
    placements: PlacementInfos, mesh: MeshShape, shape: Sequence[int]
) -> frozenset[int]:
    """Return the dims with a strided shard whose size divides among all ranks that split them."""
    found = set()
    for dim in {p.dim for p in placements if p.split_factor > 1 and shape}:
        ranks = math.prod(size for size, p in zip(mesh, placements, strict=True) if p.dim == dim)
        if guard_or_false(shape[dim] % ranks == 0):
            found.add(dim)
    return frozenset(found)


def _shard_order(
    dim: int, placements: PlacementInfos, mesh: MeshShape, is_even: bool
) -> _ShardOrder:
    """Return the order in which the mesh dims shard `dim`.

    It is from left to right. But where all shards are equal, a split factor can say that a shard
    lies within those of later mesh dims: it is then the number of their ranks. FSDP2 shards a
    tensor-parallel weight so.
    """
    left_to_right = [(mesh_dim, p) for mesh_dim, p in enumerate(placements) if p.dim == dim]
    if not is_even or any(placement.head_tail for _, placement in left_to_right):
        return left_to_right
    order: _ShardOrder = []
    for mesh_dim, placement in reversed(left_to_right):
        outer_ranks = list(itertools.accumulate((mesh[k] for k, _ in order), mul, initial=1))
        if placement.split_factor not in outer_ranks:
            return left_to_right
        order.insert(outer_ranks.index(placement.split_factor), (mesh_dim, PlacementInfo("S", dim)))
    return order


def _as_placements(
    current: Sequence[PlacementInfo], orders: dict[int, _ShardOrder], mesh: MeshShape
) -> PlacementInfos:
    """Undo `_shard_order`: express each dim's order by split factors."""
    placements = list(current)
    for order in orders.values():
        for position, (mesh_dim, placement) in enumerate(order):
            outer_ranks = math.prod(mesh[k] for k, _ in order[:position] if k > mesh_dim)
            split_factor = placement.split_factor * outer_ranks
            placements[mesh_dim] = placement._replace(split_factor=split_factor)
    return tuple(placements)


@lru_cache(maxsize=4096)
def _find_steps(
    source: PlacementInfos,
    target: PlacementInfos,
    mesh: MeshShape,
    even_in_source: frozenset[int],
    even_in_target: frozenset[int],
    pads: bool,
) -> tuple[Step, ...]:
    """Remove shards from each dim until the rest begin the target's order, then add the others.

    No step undoes another, so there are at most two for each mesh dim, and the loop ends.
    """
    dims = {placement.dim for placement in (*source, *target) if placement.kind == "S"}
    orders = {dim: _shard_order(dim, source, mesh, dim in even_in_source) for dim in dims}
    goal_orders = {dim: _shard_order(dim, target, mesh, dim in even_in_target) for dim in dims}
    # In these two, a split factor no longer stands for an order.
    current, goals = list(source), list(target)
    for dim in dims:
        for mesh_dim, placement in orders[dim]:
            current[mesh_dim] = placement
        for mesh_dim, placement in goal_orders[dim]:
            goals[mesh_dim] = placement

    def preference(option: tuple[int, str, PlacementInfo]) -> tuple[int, bool, int]:
        """Among steps of one kind, one that frees a dim for a new shard goes first."""
        mesh_dim, kind, _ = option
        pairs = zip(current, goals, strict=True)
        dims_to_shard = {goal.dim for now, goal in pairs if now != goal and goal.kind == "S"}
        return _KINDS.index(kind), current[mesh_dim].dim not in dims_to_shard, mesh_dim

    steps: list[Step] = []
    while True:
        options = []
        for mesh_dim, (now, goal) in enumerate(zip(current, goals, strict=True)):
            if change := _next_change(mesh_dim, now, goal, orders, goal_orders, pads):
                options.append((mesh_dim, *change))
        if not options:
            return tuple(steps)
        mesh_dim, kind, new = min(options, key=preference)
        before, old = _as_placements(current, orders, mesh), current[mesh_dim]
        if old.kind == "S":
            orders[old.dim].pop()
        if new.kind == "S":
            orders[new.dim].append((mesh_dim, new))
        current[mesh_dim] = new
        steps.append(Step(kind, mesh_dim, before, _as_placements(current, orders, mesh), old, new))


def _next_change(
    mesh_dim: int,
    now: PlacementInfo,
    goal: PlacementInfo,
    orders: dict[int, _ShardOrder],
    goal_orders: dict[int, _ShardOrder],
    pads: bool,
) -> tuple[str, PlacementInfo] | None:
    """Return the kind of step that a mesh dim can take now, and its placement after that."""
    can_shard = goal.kind == "S" and _starts_with(
        goal_orders[goal.dim], [*orders[goal.dim], (mesh_dim, goal)]
    )
    if now.kind == "S":
        is_innermost = orders[now.dim][-1][0] == mesh_dim
        if not is_innermost or _starts_with(goal_orders[now.dim], orders[now.dim]):
            return None
        if can_shard:
            return "all-to-all", goal
        if pads and goal == PARTIAL:
            return "pad", goal
        return "all-gather", REPLICATE
    if now == goal:
        return None
    if goal.kind == "S":
        if not can_shard:
            return None
        return "slice" if now.kind == "R" else "reduce-scatter", goal
    if now.kind == "R" or (now.reduce_op in LINEAR_OPS and goal.reduce_op in LINEAR_OPS):
        return "make-partial", goal
    return "all-reduce", REPLICATE


def _starts_with(order: _ShardOrder, prefix: _ShardOrder) -> bool:
    return order[: len(prefix)] == prefix


def all_reduce_bytes(size: int, ranks: int) -> int:
    """Return what a rank sends in a ring all-reduce of a tensor of `size` bytes."""
    return 2 * (ranks - 1) * size // ranks


def step_bytes(step: Step, shape: Sequence[int], itemsize: int, mesh: MeshShape) -> int:
    """Return what the busiest rank sends in a ring collective, with chunks padded to one size."""
    if not step.communicates:
        return 0
    ranks = mesh[step.mesh_dim]
    piece = local_shape(shape, step.after if step.kind == "reduce-scatter" else step.before, mesh)
    if step.kind == "all-to-all":
        piece = local_shape(piece, [step.new], (ranks,))
    size = math.prod(piece) * itemsize
    return all_reduce_bytes(size, ranks) if step.kind == "all-reduce" else (ranks - 1) * size
