"""The message that `dispatch` sends before the tokens: their number, and a description of the call.

Reading it is the one point at which the host waits for the device.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import all_gather, all_to_all
from .._adapter.internals import assume_size
from .._errors import ShardingError
from ._compiling import custom_op_when_compiling
from ._messages import bad_call, by_sender, columns, raise_for_difference
from ._row_check import read_with_pending_checks

_PRIME = 2**31 - 1


class Header(NamedTuple):
    """One rank's message to another. Before it is sent, a field may be a tensor or a dtype."""

    tokens: Any  # for the receiver
    rows: Any  # that those tokens become there
    rank: int  # in the default process group
    graph: int  # see `graph_number`
    tp_group: int  # the first rank of its `tp_mesh`
    is_bad_call: Any
    bad_ids: Any
    # The same along `tp_mesh`:
    tokens_need_grad: Any
    probs_need_grad: Any
    length: int
    checksum: Any
    min_rows: int
    # The same on all ranks:
    experts: int
    dtype: Any
    width: int
    top_k: int
    probs_dtype: Any


_ALONG_TP, _ON_ALL = (Header._fields.index(name) for name in ("tokens_need_grad", "experts"))
_SHARED = "'num_experts'", "the dtype of 'tokens'", "the width", "top-k", "the dtype of 'probs'"
_NEEDS = "whether 'tokens' needs a gradient", "whether 'probs' needs a gradient"
_signatures: dict[tuple[Any, ...], int] = {}


class Summary(NamedTuple):
    """What all the headers say to this rank."""

    receive: list[int]  # tokens from each rank
    send: list[int]
    rows: int  # without filler
    filled_rows: int
    signature: int  # the same for dispatches with the same ranks, graphs and kind of tokens
    tokens_need_grad: bool  # on any rank
    probs_need_grad: bool


def checksum(ids: Tensor) -> Tensor:
    """Hash each id with its position. A sum that is linear in the ids misses [0, 3] for [1, 2]."""
    mixed = torch.arange(1, ids.numel() + 1, device=ids.device)
    mixed = (mixed * 1_103_515_245 + ids.flatten().long() * 1_664_525_003) % _PRIME
    for _ in range(3):
        mixed = (mixed * mixed + 1) % _PRIME  # below 2**62, so nothing overflows
    return mixed.sum()


def exchange(
    header: Header, problem: str, mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None
) -> Summary:
    """Send the header, and raise if any rank's call is at fault. `problem` is this rank's."""
    ranks = 1 if mesh is None else mesh.size()
    sent = columns(header.tokens.device, ranks, *header)
    received = sent if mesh is None else all_to_all(sent, [1] * ranks, [1] * ranks, mesh)
    received = received[None] if tp_mesh is None else all_gather(received, tp_mesh, 0)
    if not torch.compiler.is_compiling():
        return _read(sent, received, problem, can_adapt=True)
    numbers = _read_in_graph(sent, received, problem).tolist()
    for number in numbers:
        assume_size(number)
    count, size, signature = numbers[2 * ranks :]
    needs = header.tokens_need_grad, header.probs_need_grad
    return Summary(numbers[:ranks], numbers[ranks : 2 * ranks], count, size, signature, *needs)


@custom_op_when_compiling(lambda sent, *_: sent.new_empty(2 * sent.shape[0] + 3, device="cpu"))
def _read_in_graph(sent: Tensor, received: Tensor, problem: str) -> Tensor:
    summary = _read(sent, received, problem, can_adapt=False)
    numbers = summary.rows, summary.filled_rows, summary.signature
    return torch.tensor([*summary.receive, *summary.send, *numbers], device="cpu")


def _read(sent: Tensor, received: Tensor, problem: str, can_adapt: bool) -> Summary:
    """Without `can_adapt`, as in a graph, all ranks must need the same gradients."""
    own, *copies = read_with_pending_checks(torch.cat((sent[None], received)))
    everyone = [(sender, Header(*row)) for sender, row in by_sender(copies)]
    _raise_for_faults(everyone, len(own), problem)
    if not can_adapt:
        needs = [(sender, (h.tokens_need_grad, h.probs_need_grad)) for sender, h in everyone]
        raise_for_difference("dispatch", _NEEDS, needs)

    outgoing, incoming = ([Header(*row) for row in rows] for rows in (own, copies[0]))
    count = sum(header.rows for header in incoming)
    needs_grad = (
        any(header.tokens_need_grad for header in incoming),
        any(header.probs_need_grad for header in incoming),
    )
    senders = tuple((header.rank, header.graph) for _, header in everyone)
    signature = senders, incoming[0][_ON_ALL:], needs_grad
    return Summary(
        [header.tokens for header in incoming],
        [header.tokens for header in outgoing],
        count,
        max(count, outgoing[0].min_rows),
        _signatures.setdefault(signature, len(_signatures)),
        *needs_grad,
    )


def _raise_for_faults(everyone: list[tuple[str, Header]], ranks: int, problem: str) -> None:
    for sender, header in everyone:
        if header.is_bad_call:
            raise bad_call("dispatch", sender, problem)
    raise_for_difference("dispatch", _SHARED, [(sender, h[_ON_ALL:]) for sender, h in everyone])
    for index, (sender, header) in enumerate(everyone):
        if header.bad_ids:
            raise ShardingError(
                f"moe.dispatch: {header.bad_ids} of the 'expert_ids' on {sender} are out of range. "
                f"Pass ids from 0 to {header.experts - 1}, and -1 or 'padding_id' for no expert."
            )
        _, first_along_tp = everyone[index % ranks]
        if header.tp_group != first_along_tp.tp_group:
            raise ShardingError(
                "moe.dispatch: the ranks along 'tp_mesh' are at different places in their 'mesh', "
                "and so hold different experts. Pass two dims of a mesh whose ranks ascend."
            )
        if header[_ALONG_TP:] != first_along_tp[_ALONG_TP:]:
            raise ShardingError(
                "moe.dispatch: the ranks along 'tp_mesh' passed different 'expert_ids', "
                f"'min_rows' or requires_grad, first on {sender}. Pass the same on each, or "
                "DTensors that say how they are sharded."
            )
