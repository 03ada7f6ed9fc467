"""The steps that take a tensor from one set of placements to another, and their bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from .._notation.binding import guard_or_false
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, PlacementInfos
from .chunks import MeshShape, local_shape

LINEAR_OPS = ("sum", "avg")
#: In the order of preference: what shrinks a tensor comes before what grows it.
_KINDS = (
    "slice",
    "reduce-scatter",
    "all-to-all",
    "all-reduce",
    "pad",
    "all-gather",
    "make-partial",
)
_LOCAL = ("slice", "pad", "make-partial")
_Cut = tuple[int, PlacementInfo]  # a mesh dim, and how it cuts what the cuts before it have left


class Step(NamedTuple):
    """One change on one mesh dim.

    `old` and `new` are that mesh dim's places within all other cuts of the tensor, since only a
    dim's innermost cut comes or goes.
    """

    kind: str
    mesh_dim: int
    before: PlacementInfos
    after: PlacementInfos
    old: PlacementInfo
    new: PlacementInfo

    @property
    def communicates(self) -> bool:
        return self.kind not in _LOCAL


class Transfer(NamedTuple):
    """One collective."""

    tensor: str
    collective: str
    mesh_dim: int
    bytes: int


class Repeat(NamedTuple):
    """Each slice of `width` along `axis` stands `times` times in a row. The tensor lies in
    `places` while its slices are repeated."""

    axis: int
    width: int
    times: int
    placements: PlacementInfos

    def shape_after(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], shape[self.axis] * self.times, *shape[self.axis + 1 :])


class Redistribution:
    """The way of a tensor of global `shape` from `source` to `target`.

    It is one route. With a `repeat` it is two, and the slices are repeated between them.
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
        return [
            Transfer(name, step.kind, step.mesh_dim, step_bytes(step, shape, itemsize, self.mesh))
            for shape, steps in ((self.shape, self.before_repeat), (self.final_shape, self.steps))
            for step in steps
            if step.communicates
        ]


def effective(placements: PlacementInfos, mesh: MeshShape) -> PlacementInfos:
    """On a mesh dim of one rank, every placement holds the whole."""
    if 1 not in mesh:
        return placements
    return tuple(REPLICATE if size == 1 else p for p, size in zip(placements, mesh, strict=True))


def redistribution_steps(
    source: PlacementInfos,
    target: PlacementInfos,
    mesh: MeshShape,
    shape: Sequence[int] = (),
    pads: bool = False,
) -> tuple[Step, ...]:
    """With the tensor's `shape`, a strided shard may be found to be a cut within later ones.

    With `pads`, a shard becomes a term of a sum by zeros around it.
    """
    if source == target:
        return ()
    source, target = effective(source, mesh), effective(target, mesh)
    return _route(
        source, target, mesh, _even_dims(source, mesh, shape), _even_dims(target, mesh, shape), pads
    )


def _even_dims(placements: PlacementInfos, mesh: MeshShape, shape: Sequence[int]) -> frozenset[int]:
    """Return the dims with a strided shard whose size divides among all ranks that cut them."""
    found = set()
    for dim in {placement.dim for placement in placements if placement.split_factor > 1 and shape}:
        ranks = math.prod(
            n for n, placement in zip(mesh, placements, strict=True) if placement.dim == dim
        )
        if guard_or_false(shape[dim] % ranks == 0):
            found.add(dim)
    return frozenset(found)


def _cuts(dim: int, placements: PlacementInfos, mesh: MeshShape, is_even: bool) -> list[_Cut]:
    """Return the cuts of a dim, outermost first.

    Mesh dims cut from left to right. But where all shards are equal, a split factor can say that
    a cut lies within later ones: it is then the number of their ranks. FSDP2 shards a
    tensor-parallel weight so.
    """
    written = [(m, placement) for m, placement in enumerate(placements) if placement.dim == dim]
    if not is_even or any(placement.head_tail for _, placement in written):
        return written
    order: list[_Cut] = []
    for m, placement in reversed(written):
        outer_ranks = list(itertools.accumulate((mesh[k] for k, _ in order), mul, initial=1))
        if placement.split_factor not in outer_ranks:
            return written
        order.insert(outer_ranks.index(placement.split_factor), (m, PlacementInfo("S", dim)))
    return order


def _as_places(
    state: Sequence[PlacementInfo], splits: dict[int, list[_Cut]], mesh: MeshShape
) -> PlacementInfos:
    """Undo `_cuts`: spell the order of each dim's cuts with split factors."""
    placements = list(state)
    for order in splits.values():
        for position, (m, placement) in enumerate(order):
            outer_ranks = math.prod(mesh[k] for k, _ in order[:position] if k > m)
            placements[m] = placement._replace(split_factor=placement.split_factor * outer_ranks)
    return tuple(placements)


@lru_cache(maxsize=4096)
def _route(
    source: PlacementInfos,
    target: PlacementInfos,
    mesh: MeshShape,
    even_in_source: frozenset[int],
    even_in_target: frozenset[int],
    pads: bool,
) -> tuple[Step, ...]:
    """Take cuts off each dim until the rest are the first of the target's, then add the target's
    others. No step undoes another, so there are at most two for each mesh dim."""
    dims = {placement.dim for placement in (*source, *target) if placement.kind == "S"}
    have = {dim: _cuts(dim, source, mesh, dim in even_in_source) for dim in dims}
    want = {dim: _cuts(dim, target, mesh, dim in even_in_target) for dim in dims}
    state, goals = list(source), list(target)
    for placements, splits in ((state, have), (goals, want)):
        for m, placement in itertools.chain(*splits.values()):
            placements[m] = placement

    def preference(option: tuple[int, str, PlacementInfo]) -> tuple[int, bool, int]:
        """Among gathers, those that clear the way for a new shard go first."""
        m, kind, _ = option
        awaited = {goal.dim for now, goal in zip(state, goals, strict=True) if now != goal}
        return _KINDS.index(kind), state[m].dim not in awaited - {-1}, m

    steps: list[Step] = []
    while True:
        options = [
            (m, *found)
            for m, (now, goal) in enumerate(zip(state, goals, strict=True))
            if (found := _next_change(m, now, goal, have, want, pads))
        ]
        if not options:
            return tuple(steps)
        m, kind, new = min(options, key=preference)
        before, old = _as_places(state, have, mesh), state[m]
        if old.kind == "S":
            have[old.dim].pop()
        if new.kind == "S":
            have[new.dim].append((m, new))
        state[m] = new
        steps.append(Step(kind, m, before, _as_places(state, have, mesh), old, new))


def _next_change(
    m: int,
    now: PlacementInfo,
    goal: PlacementInfo,
    have: dict[int, list[_Cut]],
    want: dict[int, list[_Cut]],
    pads: bool,
) -> tuple[str, PlacementInfo] | None:
    """Return what mesh dim `m` can do now, and its place after that."""
    can_cut = goal.kind == "S" and _starts_with(want[goal.dim], [*have[goal.dim], (m, goal)])
    if now.kind == "S":
        is_innermost = have[now.dim][-1][0] == m
        if not is_innermost or _starts_with(want[now.dim], have[now.dim]):
            return None
        if can_cut:
            return "all-to-all", goal
        return ("pad", goal) if pads and goal == PARTIAL else ("all-gather", REPLICATE)
    if now == goal:
        return None
    if goal.kind == "S":
        return ("slice" if now.kind == "R" else "reduce-scatter", goal) if can_cut else None
    if now.kind == "R" or (now.reduce_op in LINEAR_OPS and goal.reduce_op in LINEAR_OPS):
        return "make-partial", goal
    return "all-reduce", REPLICATE


def _starts_with(splits: list[_Cut], first: list[_Cut]) -> bool:
    return splits[: len(first)] == first


def all_reduce_bytes(size: int, ranks: int) -> int:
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
