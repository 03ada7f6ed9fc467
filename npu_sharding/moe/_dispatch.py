"""`dispatch` and `combine`: two sorts around one all-to-all.

The sender sorts by rank, with one slot for each rank that a token needs. The receiver sorts by
its own experts. In both, a slot that is not wanted gets a key past the last, and is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._adapter.collectives import all_to_all
from .._adapter.internals import assume
from .._errors import ShardingError
from ._autograd import AllToAll, Permute, Unpermute
from ._compiling import graph_number, mark_length_dynamic, traced_or_eager
from ._dtensors import FromLocalReplicated, guard_against_writes, term
from ._header import Header, checksum, exchange
from ._permute import add_at
from ._row_check import DispatchInfo, check_rows_across_ranks, ensure_requires_grad, row_count_error
from ._tokens import TokenSharding, count_common_ranks
from ._weights import local_experts

_Order = tuple[
    Tensor, Tensor, int
]  # `slot_to_row`, `row_to_slot` and `count`, as _permute.py explains


@dataclass(frozen=True, eq=False)
class Route:
    """What the experts and `combine` need to know of the rows.

    Attributes:
        counts: the number of rows of each local expert, as int64.
        probs: each row's probability, in fp32 or wider.
    """

    counts: Tensor
    probs: Tensor
    _probs_need_grad: bool
    _order: _Order
    _crossing: tuple[list[int], list[int], _Order] | None
    _layout: TokenSharding
    _origin: DispatchInfo

    def local(self, weight: Tensor) -> Tensor:
        """Return this rank's experts of an [experts, ...] weight, to be used with the rows."""
        if not isinstance(weight, DTensor):
            return weight
        return local_experts(weight, self.counts.shape[0], self._origin.mesh, self._origin.tp_mesh)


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
    if mesh is not None and count_common_ranks(mesh, 0, tp_mesh) > 1:
        raise ShardingError("moe.dispatch: 'mesh' and 'tp_mesh' overlap. Pass two dims of a mesh.")
    mesh = mesh if mesh is not None and mesh.size() > 1 else None
    return _dispatch()(tokens, expert_ids, probs, num_experts, mesh, tp_mesh, padding_id, min_rows)


def combine(rows: Tensor, route: Route, *, apply_probs: bool = True) -> Tensor:
    """Return each token's weighted sum of the experts' `rows`, shaped and placed as it came.

    Pass `apply_probs=False` if the rows are already multiplied by `route.probs`.
    """
    return _combine()(rows, route, apply_probs)


@traced_or_eager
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
        layout = TokenSharding(tokens, mesh, tp_mesh)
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

    header = Header(
        tokens=add_at(ranks + 1, targets)[:ranks],
        rows=add_at(ranks + 1, owners)[:ranks],
        rank=0 if mesh is None and tp_mesh is None else dist.get_rank(),
        graph=graph_number(),
        tp_group=0 if tp_mesh is None else dist.get_process_group_ranks(tp_mesh.get_group())[0],
        is_bad_call=bool(problem),
        bad_ids=(is_dropped != is_padding).sum(),
        tokens_need_grad=torch.is_grad_enabled() and tokens.requires_grad,
        probs_need_grad=torch.is_grad_enabled() and probs.requires_grad,
        length=tokens.shape[0],
        checksum=0 if tp_mesh is None else checksum(ids),
        min_rows=min_rows,
        experts=experts,
        dtype=tokens.dtype,
        width=tokens.shape[1],
        top_k=top_k,
        probs_dtype=probs.dtype,
    )
    summary = exchange(header, problem, mesh, tp_mesh)
    receive, send = summary.receive, summary.send
    count, size = summary.rows, summary.filled_rows

    crossing = None
    if mesh is not None:
        sent, slot_to_row, row_to_slot = Permute.apply(tokens, targets, sum(send), sum(send))
        crossing, sources = (
            (send, receive, (slot_to_row, row_to_slot, sum(send))),
            row_to_slot // max(top_k, 1),
        )
        ids = (
            ids.index_select(0, sources)
            - own * targets.flatten().index_select(0, row_to_slot)[:, None]
        )
        ids = all_to_all(ids.masked_fill((ids < 0) | (ids >= own), own), receive, send, mesh)
        sent = ensure_requires_grad(sent, summary.tokens_need_grad)
        probs = ensure_requires_grad(probs.index_select(0, sources), summary.probs_need_grad)
        tokens, probs = AllToAll.apply(mesh, receive, send, sent, probs)
        del sent
    rows, slot_to_row, row_to_slot = Permute.apply(tokens, ids, count, size)
    probs = torch.cat((probs.flatten(), probs.new_zeros(1))).index_select(0, row_to_slot)
    counts = add_at(own + 1, ids)[:own].long()
    counts[-1] += size - count
    if tp_mesh is not None:
        rows, probs = (
            FromLocalReplicated.apply(rows, tp_mesh),
            FromLocalReplicated.apply(probs, tp_mesh),
        )
        counts = DTensor.from_local(counts, tp_mesh, [Replicate()])
    mark_length_dynamic(rows, probs)
    order = slot_to_row, row_to_slot, count
    origin = DispatchInfo(mesh, tp_mesh, summary.signature, header.graph)
    return rows, Route(counts, probs, summary.probs_need_grad, order, crossing, layout, origin)


@traced_or_eager
def _combine(given: Tensor, route: Route, apply_probs: bool) -> Tensor:
    (slot_to_row, row_to_slot, count), origin, probs = route._order, route._origin, route.probs
    if isinstance(probs, DTensor):
        probs = probs.to_local(grad_placements=[Partial()])
    rows, problem = _local_rows(given, origin.tp_mesh)
    if origin.mesh is not None or origin.tp_mesh is not None:
        needs_grad = torch.is_grad_enabled() and (rows.requires_grad or probs.requires_grad)
        rows, slot_to_row = check_rows_across_ranks(
            rows, row_to_slot.shape[0], slot_to_row, needs_grad, problem, origin
        )
    elif torch.compiler.is_compiling() and not problem:
        assume(rows.shape[0] == row_to_slot.shape[0])
    elif problem := problem or row_count_error(rows.shape[0] - row_to_slot.shape[0]):
        raise ShardingError(f"moe.combine: {problem}")

    sums = Unpermute.apply(
        rows, (slot_to_row, row_to_slot, count), probs, apply_probs, route._probs_need_grad
    )
    if apply_probs:
        sums = guard_against_writes(sums, route.probs, ("moe.combine", "route.probs"))
    if apply_probs and route._probs_need_grad:
        sums = guard_against_writes(sums, given, ("moe.combine", "rows"))
    if route._crossing is not None:
        send, receive, order = route._crossing
        (sums,) = AllToAll.apply(origin.mesh, send, receive, sums, None)
        sums = Unpermute.apply(sums, order, None, False, False)
    return route._layout.wrap(sums)


def _local_rows(rows: Tensor, tp_mesh: DeviceMesh | None) -> tuple[Tensor, str]:
    """Return this rank's term of the rows. If they do not fit, return none, and the reason."""
    is_placed = (rows.device_mesh if isinstance(rows, DTensor) else None) == tp_mesh
    if is_placed and rows.ndim == 2:
        return term(rows, ("moe.combine", "rows")) if isinstance(rows, DTensor) else rows, ""
    wanted = "a plain tensor" if tp_mesh is None else "a DTensor on 'tp_mesh'"
    found = "a DTensor" if isinstance(rows, DTensor) else "a plain tensor"
    problem = (
        f"'rows' is {found} with {rows.ndim} dims. Pass {wanted} of [rows, width]. DTensors need "
        "dispatch's 'tp_mesh', and must be on it."
    )
    local = rows.to_local() if isinstance(rows, DTensor) else rows
    return local.flatten()[:0].unsqueeze(1), problem
