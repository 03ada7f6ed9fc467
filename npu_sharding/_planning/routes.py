"""The steps that take a tensor from one set of placements to another, and their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .._notation.binding import surely
from .._notation.rules import PARTIAL, REPLICATE, Place, Places
from .chunks import Mesh, local_shape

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


class Step(NamedTuple):
    kind: str
    mesh_dim: int
    before: Places
    after: Places

    @property
    def communicates(self) -> bool:
        return self.kind not in _LOCAL


def effective(places: Places, mesh: Mesh) -> Places:
    """On a mesh dim of one rank, every placement holds the whole."""
    if 1 not in mesh:
        return places
    return tuple(REPLICATE if size == 1 else p for p, size in zip(places, mesh, strict=True))


def route(
    source: Places, target: Places, mesh: Mesh, shape: Sequence[int] = (), pads: bool = False
) -> tuple[Step, ...]:
    """With the tensor's `shape`, a strided shard may be found to be a cut within later ones.

    With `pads`, a shard becomes a term of a sum by zeros around it.
    """
    if source == target:
        return ()
    source, target = effective(source, mesh), effective(target, mesh)
    strided = {p.dim for p in (*source, *target) if p.blocks > 1} if shape else ()
    even = [
        d
        for d in strided
        if all(surely(shape[d] % _ranks(d, side, mesh) == 0) for side in (source, target))
    ]
    return _route(source, target, mesh if even else (), tuple(even), pads)


def _ranks(dim: int, places: Places, mesh: Mesh) -> int:
    return math.prod(n for n, place in zip(mesh, places, strict=True) if place.dim == dim)


def _cuts(dim: int, places: Places, mesh: Mesh, even: Sequence[int]) -> list[tuple[int, int]]:
    """Return the mesh dims that cut a dim, outermost first, each with its split factor.

    Mesh dims cut from left to right. But a split factor that equals the ranks of all later cuts
    says that this one comes after those, as when FSDP2 shards a tensor-parallel weight.
    """
    written = [(m, place.blocks) for m, place in enumerate(places) if place.dim == dim]
    order: list[tuple[int, int]] = []
    for m, blocks in reversed(written if dim in even else []):
        if blocks != 1 and blocks != math.prod(mesh[later] for later, _ in order):
            return written
        order.insert(0 if blocks == 1 else len(order), (m, 1))
    return order or written


@lru_cache(maxsize=4096)
def _route(
    state: Places, target: Places, mesh: Mesh, even: tuple[int, ...], pads: bool
) -> tuple[Step, ...]:
    if state == target:
        return ()
    dims = {place.dim for place in (*state, *target) if place.kind == "S"}
    have, want = ({d: _cuts(d, side, mesh, even) for d in dims} for side in (state, target))

    def move(m: int) -> tuple[str, Place] | None:
        """Return what mesh dim `m` can do now. Only a dim's innermost cut can come or go."""
        now, goal = state[m], target[m]
        can_cut = goal.kind == "S" and _is_next(m, have[goal.dim], want[goal.dim])
        if now.kind == "S":
            cuts = have[now.dim]
            if cuts[-1][0] != m or (now == goal and cuts == want[now.dim][: len(cuts)]):
                return None
            if can_cut and goal.dim != now.dim:
                return "all-to-all", goal
            return ("pad", goal) if pads and goal == PARTIAL else ("all-gather", REPLICATE)
        if now == goal:
            return None
        if goal.kind == "S":
            return ("slice" if now.kind == "R" else "reduce-scatter", goal) if can_cut else None
        if goal.kind == "P" and now.op in ("", *LINEAR_OPS):
            return "make-partial", goal
        return "all-reduce", REPLICATE

    options = [(found, m) for m in range(len(state)) if (found := move(m))]
    wanted = {t.dim for s, t in zip(state, target, strict=True) if t.kind == "S" and s != t}
    # Among gathers, those that clear the way for a new shard go first.
    (kind, place), m = min(
        options, key=lambda o: (_KINDS.index(o[0][0]), state[o[1]].dim not in wanted, o[1])
    )
    after = (*state[:m], place, *state[m + 1 :])
    return (Step(kind, m, state, after), *_route(after, target, mesh, even, pads))


def _is_next(m: int, have: list[tuple[int, int]], want: list[tuple[int, int]]) -> bool:
    return have == want[: len(have)] and [cut for cut, _ in want[len(have) :]][:1] == [m]


def all_reduce_bytes(size: int, ranks: int) -> int:
    return 2 * (ranks - 1) * size // ranks


def step_bytes(step: Step, shape: Sequence[int], itemsize: int, mesh: Mesh) -> int:
    """Return what the busiest rank sends in a ring collective, with chunks padded to one size."""
    if not step.communicates:
        return 0
    m, ranks = step.mesh_dim, mesh[step.mesh_dim]
    piece = local_shape(shape, step.after if step.kind == "reduce-scatter" else step.before, mesh)
    if step.kind == "all-to-all":
        piece = local_shape(piece, step.after[m : m + 1], (ranks,))
    size = math.prod(piece) * itemsize
    return all_reduce_bytes(size, ranks) if step.kind == "all-reduce" else (ranks - 1) * size
