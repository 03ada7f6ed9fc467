"""`dispatch` and `combine`: two sorts around one all-to-all.

The sender sorts by rank, with one slot for each rank that a token needs. The receiver sorts by
its own experts. In both, a slot that is not wanted gets a key past the last, and is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._adapter.collectives import all_to_all, every_copy
from .._adapter.internals import assume
from .._errors import ShardingError
from ._agreement import agree_on_rows, columns, read_headers, with_grad
from ._compiling import length_varies, whole_or_not_at_all
from ._functions import Collect, Exchange, Spread
from ._layout import Layout, Replica, place, shared_ranks, term
from ._rows import add_at

_Order = tuple[Tensor, Tensor, int]  # `slots`, `taken` and `count`, as _rows.py explains


@dataclass(frozen=True, eq=False)
class Route:
    """What the experts and `combine` need to know of the rows.

    Attributes:
        counts: the number of rows of each local expert, as int64.
        probs: each row's probability, in fp32 or wider.
    """

    counts: Tensor
    probs: Tensor
    _probs: Tensor
    _learns_probs: bool
    _order: _Order
    _crossing: tuple[list[int], list[int], _Order] | None
    _layout: Layout
    _mesh: DeviceMesh | None
    _tp_mesh: DeviceMesh | None

    def local(self, weight: Tensor) -> Tensor:
        """Return this rank's experts of an [experts, ...] weight, to be used with the rows."""
        if not isinstance(weight, DTensor):
            return weight
        grid, local, on_tp = weight.device_mesh, weight.to_local(), Replicate()
        fits = local.shape[0] == self.counts.shape[0]
        for m, placement in enumerate(weight.placements):
            if shared_ranks(grid, m, self._tp_mesh) > 1:
                on_tp = cast(Any, placement)
            elif grid.size(m) > 1:
                fits = fits and placement == Shard(0) and shared_ranks(grid, m, self._mesh) > 1
        if not fits:
            raise ShardingError(
                f"Route.local: the weight is {list(weight.shape)} {weight.placements}. Pass all "
                "the experts, Shard(0) on dispatch's 'mesh', with no other mesh dim than 'tp_mesh'."
            )
        shape = local.shape[0], *weight.shape[1:]
        return local if self._tp_mesh is None else place(local, self._tp_mesh, [on_tp], shape)


def dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor | None,
    *,
    num_experts: int,
    mesh: DeviceMesh | None = None,
    tp_mesh: DeviceMesh | None = None,
    padding_id: int = -1,
    min_rows: int = 0,
) -> tuple[Tensor, Route]:
    """Return the rows for this rank's experts, grouped by expert, and the way back.

    Args:
        tokens: [..., hidden]: a DTensor that is sharded by token, or this rank's plain tensor.
        expert_ids: [..., top_k], each below `num_experts`. -1 means no expert.
        probs: the weight of each id in `combine`'s sum. None means 1.
        num_experts: how many there are on all ranks, which hold equal, consecutive blocks.
        mesh: the 1-D mesh of those ranks. With None, this rank holds all, and nothing is sent.
        tp_mesh: the 1-D mesh that shards each expert's width. The rows and the route's tensors
            are then replicated DTensors on it.
        padding_id: another id that means no expert.
        min_rows: a rank with fewer rows gets rows of zeros for its last expert, up to this
            number. `route.counts` includes them, and `combine` ignores them.
    """
    for name, given in (("mesh", mesh), ("tp_mesh", tp_mesh)):
        if given is not None and given.ndim != 1:
            raise ShardingError(
                f"moe.dispatch: '{name}' has {given.ndim} dims. Pass one dim, such as mesh['ep']."
            )
    if mesh is not None and shared_ranks(mesh, 0, tp_mesh) > 1:
        raise ShardingError("moe.dispatch: 'mesh' and 'tp_mesh' overlap. Pass two dims of a mesh.")
    mesh = mesh if mesh is not None and mesh.size() > 1 else None
    return _dispatch()(tokens, expert_ids, probs, num_experts, mesh, tp_mesh, padding_id, min_rows)


def combine(rows: Tensor, route: Route, *, apply_probs: bool = True) -> Tensor:
    """Return each token's weighted sum of the experts' `rows`, shaped and placed as it came.

    Pass `apply_probs=False` if the rows are already multiplied by `route.probs`.
    """
    return _combine()(rows, route, apply_probs)


@whole_or_not_at_all
def _dispatch(
    tokens: Tensor,
    given_ids: Tensor,
    probs: Any,
    experts: int,
    mesh: DeviceMesh | None,
    tp_mesh: DeviceMesh | None,
    padding_id: int,
    min_rows: int,
) -> tuple[Tensor, Route]:
    ranks, problem, device = 1 if mesh is None else mesh.size(), "", tokens.device
    try:
        if experts < 1 or experts % ranks:
            raise ValueError(
                f"{experts} experts do not divide among {ranks} ranks. Make 'num_experts' a "
                "multiple of the mesh's size."
            )
        layout = Layout(tokens, mesh, tp_mesh)
        tokens, given_ids, probs = layout.unwrap(tokens, given_ids, probs)
    except ValueError as error:  # the other ranks must hear of it, or they would wait for ever
        problem, experts = str(error), ranks
        tokens = probs = torch.zeros(0, 1, device=device)
        given_ids = tokens.long()
    own, top_k = experts // ranks, given_ids.shape[1]
    is_padding = (given_ids == -1) | (given_ids == padding_id)
    is_dropped = is_padding | (given_ids < 0) | (given_ids >= experts)
    ids = given_ids.int().masked_fill(is_dropped, experts)
    owners = ids // own
    is_repeat = (owners.unsqueeze(2) == owners.unsqueeze(1)).tril(-1).any(2)
    targets = owners.masked_fill(is_repeat, ranks)

    needs = [torch.is_grad_enabled() and t.requires_grad for t in (tokens, probs)]
    sizes = [add_at(ranks + 1, keys)[:ranks] for keys in (targets, owners)]
    faults = bool(problem), (is_dropped != is_padding).sum(), 0 if tp_mesh is None else _hash(ids)
    shared = experts, tokens.dtype, tokens.shape[1], top_k, probs.dtype
    told = columns(device, ranks, *sizes, *needs, *faults, *shared)
    heard = told if mesh is None else all_to_all(told, [1] * ranks, [1] * ranks, mesh)
    heard = heard[None] if tp_mesh is None else every_copy(heard, tp_mesh, 0)
    receive, send, (count, size), needs = read_headers(told, heard, min_rows, needs, problem)

    crossing = None
    if mesh is not None:
        sent, slots, taken = Spread.apply(tokens, targets, sum(send), sum(send))
        crossing, sources = (send, receive, (slots, taken, sum(send))), taken // max(top_k, 1)
        ids = ids.index_select(0, sources) - own * targets.flatten().index_select(0, taken)[:, None]
        ids = all_to_all(ids.masked_fill((ids < 0) | (ids >= own), own), receive, send, mesh)
        sent, probs = with_grad(sent, needs[0]), with_grad(probs.index_select(0, sources), needs[1])
        tokens, probs = Exchange.apply(mesh, receive, send, sent, probs)
        del sent
    rows, slots, taken = Spread.apply(tokens, ids, count, size)
    probs = torch.cat((probs.flatten(), probs.new_zeros(1))).index_select(0, taken)
    counts = add_at(own + 1, ids)[:own].long()
    counts[-1] += size - count
    shown = counts, probs
    if tp_mesh is not None:
        rows = Replica.apply(rows, tp_mesh)
        shown = DTensor.from_local(counts, tp_mesh, [Replicate()]), Replica.apply(probs, tp_mesh)
    length_varies(rows, shown[1])
    order = slots, taken, count
    return rows, Route(*shown, probs, needs[1], order, crossing, layout, mesh, tp_mesh)


def _hash(ids: Tensor) -> Tensor:
    return ((ids.sum(1) + 1) * torch.arange(1, ids.shape[0] + 1, device=ids.device)).sum()


@whole_or_not_at_all
def _combine(rows: Tensor, route: Route, apply_probs: bool) -> Tensor:
    (slots, taken, count), probs, mesh, problem = route._order, route._probs, route._mesh, ""
    is_placed = (rows.device_mesh if isinstance(rows, DTensor) else None) == route._tp_mesh
    if torch.compiler.is_compiling():  # a graph may not know that two counts are one
        assume(rows.shape[0] == taken.shape[0])
    if not is_placed or rows.ndim != 2 or rows.shape[0] != taken.shape[0]:
        kind = "a DTensor on 'tp_mesh'" if route._tp_mesh else "a plain tensor"
        problem = (
            f"'rows' is {type(rows).__name__} {list(rows.shape)}. Pass {kind} with one row for "
            f"each of the {len(taken)} that dispatch returned. DTensors need dispatch's 'tp_mesh'."
        )
        if mesh is None:
            raise ShardingError(f"moe.combine: {problem}")
        rows = probs.new_zeros(0, 1)
    rows = term(rows) if isinstance(rows, DTensor) else rows
    if mesh is not None:
        needs_grad = torch.is_grad_enabled() and (rows.requires_grad or probs.requires_grad)
        rows, slots = agree_on_rows(rows, slots, needs_grad, problem, mesh)
    sums = Collect.apply(rows, (slots, taken, count), probs, apply_probs, route._learns_probs)
    if route._crossing is not None:
        send, receive, order = route._crossing
        (sums,) = Exchange.apply(mesh, send, receive, sums, None)
        sums = Collect.apply(sums, order, None, False, False)
    return route._layout.wrap(sums)
