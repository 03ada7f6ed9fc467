"""`dispatch` and `combine`: two sorts around one all-to-all.

The sender sorts by rank, with one slot for each rank that a token needs. The receiver sorts by
its own experts. In both, a slot that is not wanted gets a key past the last, and is dropped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import all_to_all
from .._errors import ShardingError
from ..op_specs._routing import inverse
from ._functions import Collect, Exchange, Spread, Sum
from ._layout import Layout

#: What each rank tells each other before the tokens cross. The rows for each expert follow.
_TOKENS, _BAD_IDS, _BAD_CALL, _TOKENS_GRAD, _PROBS_GRAD, _FIELDS = range(6)


class _Crossing(NamedTuple):
    mesh: DeviceMesh
    send: list[int]
    receive: list[int]
    slots: Tensor
    sources: Tensor  # the token of each row that was sent
    shape: torch.Size


@dataclass(frozen=True, eq=False)
class Route:
    """What `combine` needs. `counts` is the number of rows of each local expert, as int64."""

    counts: Tensor
    _rows: int
    _slots: Tensor
    _probs: Tensor
    _layout: Layout
    _crossing: _Crossing | None


def dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor | None,
    *,
    num_experts: int,
    mesh: DeviceMesh | None = None,
) -> tuple[Tensor, Route]:
    """Return the rows for this rank's experts, grouped by expert, and the way back.

    Args:
        tokens: [..., hidden]: a DTensor that is sharded by token, or this rank's plain tensor.
        expert_ids: [..., top_k], each below `num_experts`.
        probs: the weight of each id in `combine`'s sum. None means 1.
        num_experts: how many there are on all ranks, which hold equal, consecutive blocks.
        mesh: the 1-D mesh of those ranks. With None, this rank holds all, and nothing is sent.
    """
    if mesh is not None and mesh.ndim != 1:
        raise ShardingError(
            f"moe.dispatch: 'mesh' has {mesh.ndim} dims. Pass a 1-D one, such as mesh['ep']."
        )
    ranks = 1 if mesh is None else mesh.size()
    if num_experts < 1 or num_experts % ranks:
        raise ShardingError(
            f"moe.dispatch: {num_experts} experts do not divide among {ranks} ranks. Make "
            "'num_experts' a multiple of the mesh's size."
        )
    layout, problem, own = Layout(tokens, mesh), None, num_experts // ranks
    try:
        tokens, expert_ids, probs = layout.unwrap(tokens, expert_ids, probs)
    except ValueError as error:  # the other ranks must hear of it, or they would wait for ever
        problem = str(error)
        tokens = probs = torch.zeros(0, 1, device=tokens.device)
        expert_ids = tokens.long()
    ids = expert_ids.clamp(0, num_experts - 1).long()
    targets = _distinct(ids // own, ranks)

    header = ids.new_zeros(ranks, _FIELDS + own)
    header[:, _TOKENS] = _count(targets, ranks + 1)[:ranks]
    header[:, _BAD_IDS] = (ids != expert_ids).sum()
    header[:, _BAD_CALL] = problem is not None
    header[:, _TOKENS_GRAD], header[:, _PROBS_GRAD] = tokens.requires_grad, probs.requires_grad
    header[:, _FIELDS:] = _count(ids, num_experts).view(ranks, own)
    heard = (
        header if mesh is None or ranks == 1 else all_to_all(header, [1] * ranks, [1] * ranks, mesh)
    )
    told, got = torch.stack((header, heard)).tolist()  # the one synchronisation with the host
    _raise_for(got, problem, num_experts)

    crossing = None
    if mesh is not None and ranks > 1:
        send, receive = [row[_TOKENS] for row in told], [row[_TOKENS] for row in got]
        sent, slots = Spread.apply(tokens, targets.int(), sum(send))
        taken = inverse(slots)[: sum(send)]
        sources = taken // max(ids.shape[1], 1)
        crossing = _Crossing(mesh, send, receive, slots, sources, ids.shape)
        there = ids[sources] - own * targets.flatten()[taken].unsqueeze(1)
        ids = all_to_all(
            there.masked_fill((there < 0) | (there >= own), own).int(), receive, send, mesh
        )
        sent = _with_grad(sent, any(row[_TOKENS_GRAD] for row in got))
        weights = _with_grad(probs.index_select(0, sources), any(row[_PROBS_GRAD] for row in got))
        tokens, probs = Exchange.apply(mesh, receive, send, sent, weights)
    count = sum(sum(row[_FIELDS:]) for row in got)
    rows, slots = Spread.apply(tokens, ids.int(), count)
    return rows, Route(heard[:, _FIELDS:].sum(0), count, slots, probs, layout, crossing)


def combine(rows: Tensor, route: Route) -> Tensor:
    """Return each token's weighted sum of the experts' `rows`, shaped and placed as it came."""
    if hasattr(rows, "placements") or rows.ndim != 2 or rows.shape[0] != route._rows:
        raise ShardingError(
            f"moe.combine: 'rows' is {type(rows).__name__} {list(rows.shape)}. Pass a plain tensor "
            f"with one row for each of the {route._rows} that dispatch returned."
        )
    sums = Collect.apply(rows, route._slots, route._probs)
    if (way := route._crossing) is not None:
        (sums,) = Exchange.apply(way.mesh, way.send, way.receive, sums)
        sums = Sum.apply(sums, way.slots, way.sources, way.shape)
    return route._layout.wrap(sums)


def _distinct(owners: Tensor, ranks: int) -> Tensor:
    """Keep each rank once in each row, and turn its repeats into `ranks`."""
    owners = owners.sort(1).values
    previous = torch.nn.functional.pad(owners, (1, 0), value=-1)[:, :-1]
    return owners.masked_fill(owners == previous, ranks)


def _count(values: Tensor, bins: int) -> Tensor:
    """`bincount` would wait for the device."""
    return values.new_zeros(bins).scatter_add_(0, values.flatten(), values.new_ones(values.numel()))


def _with_grad(tensor: Tensor, needed: bool) -> Tensor:
    """If one rank needs a gradient, all must take part in sending it."""
    return tensor.detach().requires_grad_() if needed and not tensor.requires_grad else tensor


def _raise_for(headers: list[list[int]], problem: str | None, num_experts: int) -> None:
    for rank, row in enumerate(headers):
        if row[_BAD_CALL]:
            other = f"rank {rank} of the mesh passed arguments that do not fit. See its error."
            raise ShardingError(f"moe.dispatch: {problem or other}")
        if row[_BAD_IDS]:
            raise ShardingError(
                f"moe.dispatch: {row[_BAD_IDS]} of the 'expert_ids' on rank {rank} of the mesh are "
                f"out of range. Pass ids from 0 to {num_experts - 1}."
            )
