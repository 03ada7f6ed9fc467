"""The steps that take a tensor from one set of placements to another, and their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .._notation.rules import REPLICATE, Place, Places
from .chunks import Mesh, local_shape

LINEAR_OPS = ("sum", "avg")
#: In the order of preference: what shrinks a tensor comes before what grows it.
_KINDS = ("slice", "reduce-scatter", "all-to-all", "all-reduce", "all-gather", "make-partial")
_LOCAL = ("slice", "make-partial")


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


def route(source: Places, target: Places, mesh: Mesh) -> tuple[Step, ...]:
    return () if source == target else _route(effective(source, mesh), effective(target, mesh))


@lru_cache(maxsize=4096)
def _route(state: Places, target: Places) -> tuple[Step, ...]:
    if state == target:
        return ()
    options = [(move, m) for m in range(len(state)) if (move := _move(state, target, m))]
    wanted = {t.dim for s, t in zip(state, target, strict=True) if t.kind == "S" and s != t}
    # Among gathers, those that clear the way for a new shard go first.
    (kind, place), m = min(
        options, key=lambda o: (_KINDS.index(o[0][0]), state[o[1]].dim not in wanted, o[1])
    )
    after = (*state[:m], place, *state[m + 1 :])
    return (Step(kind, m, state, after), *_route(after, target))


def _move(state: Places, target: Places, m: int) -> tuple[str, Place] | None:
    """Return what mesh dim `m` can do now. Only a tensor dim's innermost cut can come or go."""

    def outer_cuts_done(dim: int) -> bool:
        return all(s == t for s, t in zip(state[:m], target, strict=False) if dim in (s.dim, t.dim))

    def innermost(dim: int) -> bool:
        return all(place.dim != dim for place in state[m + 1 :])

    now, goal = state[m], target[m]
    can_cut = goal.kind == "S" and outer_cuts_done(goal.dim) and innermost(goal.dim)
    if now.kind == "S":
        if (now == goal and outer_cuts_done(now.dim)) or not innermost(now.dim):
            return None
        return (
            ("all-to-all", goal) if can_cut and goal.dim != now.dim else ("all-gather", REPLICATE)
        )
    if now == goal:
        return None
    if goal.kind == "S":
        return ("slice" if now.kind == "R" else "reduce-scatter", goal) if can_cut else None
    if goal.kind == "P" and now.op in ("", *LINEAR_OPS):
        return "make-partial", goal
    return "all-reduce", REPLICATE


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
