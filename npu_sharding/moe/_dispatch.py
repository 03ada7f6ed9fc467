"""`dispatch` and `combine`.

`dispatch` takes three steps, and `combine` undoes them from last to first:

1. The sender permutes its tokens by rank, with one copy for each rank that a token needs.
2. An all-to-all sends those copies, with their expert ids and probabilities.
3. The receiver permutes them by local expert, with one row for each expert that a token chose.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._adapter.collectives import all_to_all
from .._adapter.internals import assume
from .._errors import ShardingError
from ._autograd import AllToAll, Permute, Unpermute, ensure_requires_grad
from ._compiling import graph_id, mark_length_dynamic, traced_or_eager
from ._dtensors import (
    FromLocalReplicated,
    count_common_ranks,
    guard_against_writes,
    mesh_of,
    to_local_partial,
)
from ._header import Summary, exchange_headers
from ._permute import Permutation, count_values
from ._row_check import DispatchInfo, check_rows_across_ranks, row_count_error
from ._tokens import TokenSharding
from ._weights import local_experts


class _SentTokens(NamedTuple):
    """What `combine` needs to undo the first two steps."""

    by_rank: Permutation
    send_counts: list[int]
    receive_counts: list[int]


@dataclass(frozen=True, eq=False)
class Route:
    """What the experts and `combine` need to know of the rows that `dispatch` returned.

    Only `dispatch` makes one. With its `tp_mesh`, both tensors are replicated DTensors on that.

    Attributes:
        counts: The number of rows of each local expert, as int64 on the tokens' device. It includes
            the rows that `min_rows` added. Pass it to `npu_grouped_matmul` as `group_list`, with
            `group_list_type=1`.
        probs: Each row's probability, of shape `[rows]`. It is fp32, or fp64 if the tokens or the
            probabilities were. Gradients flow through it to the `probs` of `dispatch`.
    """

    counts: Tensor
    probs: Tensor
    _probs_need_grad: bool  # on any rank
    _by_expert: Permutation
    _sent: _SentTokens | None  # None if this rank holds all experts
    _sharding: TokenSharding
    _dispatch: DispatchInfo

    def local(self, weight: Tensor) -> Tensor:
        """Return this rank's experts of a weight, to be used with the rows.

        Args:
            weight: A DTensor of shape `[num_experts, ...]` that is `Shard(0)` on the ranks of the
                `mesh` of `dispatch`, in their order. On `tp_mesh` it may be sharded along another
                dim. A plain tensor, or a DTensor on `tp_mesh` alone, must hold only this rank's
                experts.

        Returns:
            A plain tensor of shape `[local experts, ...]`, or a DTensor on `tp_mesh` if `dispatch`
            got one. A plain `weight` is returned as it is. Gradients flow back to `weight`.

        Raises:
            ShardingError: If a DTensor has another number of experts, other placements, or a mesh
                that lists the ranks in another order.
        """
        if not isinstance(weight, DTensor):
            return weight
        experts_per_rank = self.counts.shape[0]
        return local_experts(weight, experts_per_rank, self._dispatch.mesh, self._dispatch.tp_mesh)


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
    """Send each token to the ranks of its experts, and return the rows for this rank's experts.

    A row is the copy of a token for one of its experts. Every rank of `mesh` and `tp_mesh` must
    call this, even one without tokens. It syncs the host with the device once, to read the number
    of rows. Gradients flow back to `tokens` and `probs`.

    Args:
        tokens: Floats of shape `[..., hidden]`: this rank's plain tensor, or a DTensor that is
            replicated or sharded along any dim but the last.
        expert_ids: The experts of each token, as int32 or int64 of shape `[..., top_k]`. Each is
            below `num_experts`, and -1 means no expert. A DTensor if `tokens` is one.
        probs: The weight of each id in the sum that `combine` returns, shaped as `expert_ids`. A
            DTensor if `tokens` is one. `None` means weights of 1.
        num_experts: The number of experts on all ranks together. The ranks of `mesh` hold equal,
            consecutive ranges of them.
        mesh: The 1-D mesh of those ranks, which need not be the tokens' mesh. With `None`, this
            rank holds all experts.
        tp_mesh: The 1-D mesh along which each expert's weights are sharded, for tensor parallelism.
            Plain tokens, ids and probabilities must be the same on all of its ranks.
        padding_id: A second id that means no expert.
        min_rows: A rank with fewer rows gets rows of zeros for its last expert, up to this number.
            `Route.counts` includes them, and `combine` ignores them.

    Returns:
        The rows, and the `Route` to pass to `combine`. The rows have the shape `[rows, hidden]`,
        and are ordered by local expert, then by source rank, then by token. They are a plain
        tensor, or a replicated DTensor on `tp_mesh` if that is given.

    Raises:
        ShardingError: On every rank, if one rank's tensors do not fit or hold an id out of range,
            or if the ranks differ in `num_experts`, top-k, or the tokens' dtype or width. Also for
            wrong rows that an earlier `combine` only warned of.

    Example:
        ```python
        rows, route = moe.dispatch(tokens, expert_ids, probs, num_experts=8, mesh=mesh)
        rows = experts(rows, route.local(weight), route.counts)
        tokens = moe.combine(rows, route)
        ```
    """
    for name, passed in (("mesh", mesh), ("tp_mesh", tp_mesh)):
        if passed is not None and passed.ndim != 1:
            raise ShardingError(
                f"moe.dispatch: '{name}' has {passed.ndim} dims. Pass one dim, such as mesh['ep']."
            )
    if mesh is not None and count_common_ranks(mesh, 0, tp_mesh) > 1:
        raise ShardingError("moe.dispatch: 'mesh' and 'tp_mesh' overlap. Pass two dims of a mesh.")
    if mesh is not None and mesh.size() == 1:
        mesh = None
    function = _get_dispatch()
    return function(tokens, expert_ids, probs, num_experts, mesh, tp_mesh, padding_id, min_rows)


def combine(rows: Tensor, route: Route, *, apply_probs: bool = True) -> Tensor:
    """Send the experts' results back, and return each token's weighted sum of them.

    Every rank that called `dispatch` must call this, even one without rows. Gradients flow back to
    `rows` and to the `probs` of `dispatch`.

    Args:
        rows: The experts' results, of shape `[rows, width]`: one for each row that `dispatch`
            returned, in that order. All ranks must agree on the dtype, the width and
            `requires_grad`. A plain tensor, or a DTensor on `tp_mesh` if `dispatch` got one.
        route: The route that `dispatch` returned.
        apply_probs: Pass `False` if the rows are already multiplied by `route.probs`.

    Returns:
        A tensor that is shaped and placed as the tokens were, with the width and dtype of `rows`.
        A token without experts gets zeros.

    Raises:
        ShardingError: On every rank, if one rank's rows do not fit, or if the ranks disagree. On an
            accelerator, this may come late if only some ranks go wrong after the first step: they
            warn and send NaN, and the next `dispatch` raises on every rank.
    """
    function = _get_combine()
    return function(rows, route, apply_probs)


def _dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor | None,
    num_experts: int,
    mesh: DeviceMesh | None,
    tp_mesh: DeviceMesh | None,
    padding_id: int,
    min_rows: int,
) -> tuple[Tensor, Route]:
    num_ranks = 1 if mesh is None else mesh.size()
    local_error = ""
    try:
        if num_experts < 1 or num_experts % num_ranks != 0:
            raise ValueError(
                f"{num_experts} experts do not divide among {num_ranks} ranks. Make 'num_experts' "
                "a multiple of the mesh's size."
            )
        sharding = TokenSharding(tokens, mesh, tp_mesh)
        tokens, expert_ids, probs = sharding.unwrap(tokens, expert_ids, probs)
    except ValueError as error:
        # If this rank raised now, the others would wait for its header for ever. It goes on without
        # tokens, and `exchange_headers` raises on all ranks.
        local_error = str(error)
        num_experts = num_ranks
        tokens = probs = torch.zeros(0, 1, device=tokens.device)
        expert_ids = tokens.long()

    # A slot without an expert gets the id `num_experts`, and with it the rank `num_ranks`.
    is_padding = (expert_ids == -1) | (expert_ids == padding_id)
    is_dropped = is_padding | (expert_ids < 0) | (expert_ids >= num_experts)
    ids = expert_ids.int().masked_fill(is_dropped, num_experts)
    experts_per_rank = num_experts // num_ranks
    expert_ranks = ids // experts_per_rank
    destinations = _drop_repeats(expert_ranks, num_ranks)

    summary = exchange_headers(
        tokens,
        ids,
        probs,
        tokens_per_rank=count_values(destinations, num_ranks),
        rows_per_rank=count_values(expert_ranks, num_ranks),
        num_bad_ids=(is_dropped != is_padding).sum(),
        num_experts=num_experts,
        min_rows=min_rows,
        local_error=local_error,
        mesh=mesh,
        tp_mesh=tp_mesh,
    )
    sent = None
    if mesh is not None:
        tokens, ids, probs, sent = _send_tokens(
            tokens, ids, probs, destinations, experts_per_rank, summary, mesh
        )

    num_real_rows, num_rows = summary.num_real_rows, summary.num_rows
    rows, slot_to_row, row_to_slot = Permute.apply(tokens, ids, num_real_rows, num_rows)
    slot_probs = torch.cat((probs.flatten(), probs.new_zeros(1)))  # filler rows read the zero
    row_probs = slot_probs.index_select(0, row_to_slot)
    counts = count_values(ids, experts_per_rank).long()
    counts[-1] += num_rows - num_real_rows
    if tp_mesh is not None:
        rows = FromLocalReplicated.apply(rows, tp_mesh)
        row_probs = FromLocalReplicated.apply(row_probs, tp_mesh)
        counts = DTensor.from_local(counts, tp_mesh, [Replicate()])
    mark_length_dynamic(rows, row_probs)

    route = Route(
        counts=counts,
        probs=row_probs,
        _probs_need_grad=summary.probs_need_grad,
        _by_expert=Permutation(slot_to_row, row_to_slot, num_real_rows),
        _sent=sent,
        _sharding=sharding,
        _dispatch=DispatchInfo(mesh, tp_mesh, summary.signature, graph_id()),
    )
    return rows, route


def _drop_repeats(ranks: Tensor, no_rank: int) -> Tensor:
    """In [tokens, top_k], replace each rank that the same token has named before by `no_rank`."""
    is_same = ranks.unsqueeze(2) == ranks.unsqueeze(1)
    is_repeat = is_same.tril(-1).any(2)
    return ranks.masked_fill(is_repeat, no_rank)


def _send_tokens(
    tokens: Tensor,
    ids: Tensor,
    probs: Tensor,
    destinations: Tensor,
    experts_per_rank: int,
    summary: Summary,
    mesh: DeviceMesh,
) -> tuple[Tensor, Tensor, Tensor, _SentTokens]:
    """Return the tokens, ids and probabilities that this rank receives, and what it sent.

    The received ids count from this rank's first expert. Any other expert is `experts_per_rank`.
    """
    send_counts, receive_counts = summary.send_counts, summary.receive_counts
    num_sent = sum(send_counts)
    copies, slot_to_row, row_to_slot = Permute.apply(tokens, destinations, num_sent, num_sent)
    top_k = max(ids.shape[1], 1)  # ids of shape [tokens, 0] must not divide by zero
    row_to_token = row_to_slot // top_k

    row_to_rank = destinations.flatten().index_select(0, row_to_slot)
    first_experts = experts_per_rank * row_to_rank.unsqueeze(1)
    local_ids = ids.index_select(0, row_to_token) - first_experts
    is_elsewhere = (local_ids < 0) | (local_ids >= experts_per_rank)
    local_ids = local_ids.masked_fill(is_elsewhere, experts_per_rank)
    received_ids = all_to_all(local_ids, receive_counts, send_counts, mesh)

    copies = ensure_requires_grad(copies, summary.tokens_need_grad)
    probs = ensure_requires_grad(probs.index_select(0, row_to_token), summary.probs_need_grad)
    received, received_probs = AllToAll.apply(mesh, receive_counts, send_counts, copies, probs)

    by_rank = Permutation(slot_to_row, row_to_slot, num_sent)
    return received, received_ids, received_probs, _SentTokens(by_rank, send_counts, receive_counts)


def _combine(rows: Tensor, route: Route, apply_probs: bool) -> Tensor:
    mesh, tp_mesh = route._dispatch.mesh, route._dispatch.tp_mesh
    slot_to_row, row_to_slot, num_real_rows = route._by_expert
    num_rows = row_to_slot.shape[0]
    row_probs = route.probs
    if isinstance(row_probs, DTensor):
        row_probs = row_probs.to_local(grad_placements=[Partial()])

    local_rows, local_error = _to_local_rows(rows, tp_mesh)
    if mesh is None and tp_mesh is None:
        _check_rows_on_one_rank(local_rows, num_rows, local_error)
    else:
        requires_grad = local_rows.requires_grad or row_probs.requires_grad
        needs_grad = torch.is_grad_enabled() and requires_grad
        local_rows, slot_to_row = check_rows_across_ranks(
            local_rows, num_rows, slot_to_row, needs_grad, local_error, route._dispatch
        )

    by_expert = Permutation(slot_to_row, row_to_slot, num_real_rows)
    sums = Unpermute.apply(local_rows, by_expert, row_probs, apply_probs, route._probs_need_grad)
    if apply_probs:
        sums = guard_against_writes(sums, route.probs, ("moe.combine", "route.probs"))
        if route._probs_need_grad:
            sums = guard_against_writes(sums, rows, ("moe.combine", "rows"))

    sent = route._sent
    if sent is not None:
        # Each rank gets back as many sums as it sent tokens, so the counts change roles.
        (sums,) = AllToAll.apply(mesh, sent.send_counts, sent.receive_counts, sums, None)
        sums = Unpermute.apply(sums, sent.by_rank, None, False, False)
    return route._sharding.wrap(sums)


def _to_local_rows(rows: Tensor, tp_mesh: DeviceMesh | None) -> tuple[Tensor, str]:
    """Return the local rows and no error; or, if they do not fit, an empty tensor and the error."""
    if mesh_of(rows) == tp_mesh and rows.ndim == 2:
        if isinstance(rows, DTensor):
            return to_local_partial(rows, ("moe.combine", "rows")), ""
        return rows, ""
    wanted = "a plain tensor" if tp_mesh is None else "a DTensor on 'tp_mesh'"
    found = "a DTensor" if isinstance(rows, DTensor) else "a plain tensor"
    error = (
        f"'rows' is {found} with {rows.ndim} dims. Pass {wanted} of [rows, width]. DTensors need "
        "dispatch's 'tp_mesh', and must be on it."
    )
    local = rows.to_local() if isinstance(rows, DTensor) else rows
    return local.flatten()[:0].unsqueeze(1), error  # a view keeps the backward pass connected


def _check_rows_on_one_rank(rows: Tensor, num_rows: int, error: str) -> None:
    if torch.compiler.is_compiling() and not error:
        assume(rows.shape[0] == num_rows)  # a graph cannot branch on it, and checks it as it runs
        return
    error = error or row_count_error(rows.shape[0] - num_rows)
    if error:
        raise ShardingError(f"moe.combine: {error}")


_get_dispatch = traced_or_eager(_dispatch)
_get_combine = traced_or_eager(_combine)
