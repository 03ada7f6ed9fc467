"""The header that `dispatch` sends before the tokens: their number, and a description of the call.

Reading the headers is the one point at which `dispatch` syncs the host with the device.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import all_gather, all_to_all
from .._adapter.internals import assume_size
from .._errors import ShardingError
from ._compiling import custom_op_when_compiling, graph_id
from ._messages import DTYPE_CODES, DTYPES, bad_call_error, by_sender, check_ranks_agree, encode
from ._row_check import read_with_pending_checks

_PRIME = 2**31 - 1


class Header(NamedTuple):
    """One rank's message to another, as the receiver reads it."""

    num_tokens: int  # that the sender has for this receiver
    num_rows: int  # that those tokens become there
    global_rank: int
    graph_id: int
    first_tp_rank: int  # tells the process groups of `tp_mesh` apart
    is_bad_call: int
    num_bad_ids: int
    tokens_need_grad: int
    probs_need_grad: int
    num_local_tokens: int
    ids_checksum: int
    min_rows: int
    num_experts: int
    tokens_dtype: int
    width: int
    top_k: int
    probs_dtype: int

    def same_on_all_ranks(self) -> dict[str, object]:
        return {
            "'num_experts'": self.num_experts,
            "the dtype of 'tokens'": DTYPES[self.tokens_dtype],
            "the width": self.width,
            "top-k": self.top_k,
            "the dtype of 'probs'": DTYPES[self.probs_dtype],
        }

    def same_in_a_graph(self) -> dict[str, object]:
        return {
            "whether 'tokens' needs a gradient": bool(self.tokens_need_grad),
            "whether 'probs' needs a gradient": bool(self.probs_need_grad),
        }

    def same_along_tp_mesh(self) -> tuple[int, ...]:
        needs_grad = self.tokens_need_grad, self.probs_need_grad
        return *needs_grad, self.num_local_tokens, self.ids_checksum, self.min_rows


_HEADER_FIELDS = Header._fields


class Summary(NamedTuple):
    """What one rank learns from all the headers."""

    receive_counts: list[int]  # the number of tokens from each rank of `mesh`
    send_counts: list[int]
    num_real_rows: int
    num_rows: int  # with the filler rows that `min_rows` asks for
    fingerprint: int  # see `_fingerprint_of`
    tokens_need_grad: bool  # on any rank
    probs_need_grad: bool


_fingerprints: dict[tuple[object, ...], int] = {}


def exchange_headers(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    *,
    tokens_per_rank: Tensor,
    rows_per_rank: Tensor,
    num_bad_ids: Tensor,
    num_experts: int,
    min_rows: int,
    local_error: str,
    mesh: DeviceMesh | None,
    tp_mesh: DeviceMesh | None,
) -> Summary:
    """Describe this call to the other ranks, and raise if any rank's call is wrong.

    `local_error` says what is wrong with this rank's arguments, and is empty if nothing is.
    """
    num_ranks = 1 if mesh is None else mesh.size()
    tokens_need_grad = torch.is_grad_enabled() and tokens.requires_grad
    probs_need_grad = torch.is_grad_enabled() and probs.requires_grad
    first_tp_rank = 0
    ids_checksum: Tensor | int = 0
    if tp_mesh is not None:
        first_tp_rank = dist.get_process_group_ranks(tp_mesh.get_group())[0]
        ids_checksum = checksum(expert_ids)
    fields: dict[str, Tensor | int] = {
        "num_tokens": tokens_per_rank,
        "num_rows": rows_per_rank,
        "global_rank": 0 if mesh is None and tp_mesh is None else dist.get_rank(),
        "graph_id": graph_id(),
        "first_tp_rank": first_tp_rank,
        "is_bad_call": bool(local_error),
        "num_bad_ids": num_bad_ids,
        "tokens_need_grad": tokens_need_grad,
        "probs_need_grad": probs_need_grad,
        "num_local_tokens": tokens.shape[0],
        "ids_checksum": ids_checksum,
        "min_rows": min_rows,
        "num_experts": num_experts,
        "tokens_dtype": DTYPE_CODES[tokens.dtype],
        "width": tokens.shape[1],
        "top_k": expert_ids.shape[1],
        "probs_dtype": DTYPE_CODES[probs.dtype],
    }
    sent = encode([fields[name] for name in _HEADER_FIELDS], num_ranks, expert_ids.device)

    received = sent
    if mesh is not None:
        received = all_to_all(sent, [1] * num_ranks, [1] * num_ranks, mesh)
    received = received.unsqueeze(0) if tp_mesh is None else all_gather(received, tp_mesh, 0)

    if not torch.compiler.is_compiling():
        return _summarize(sent, received, local_error, is_in_graph=False)
    numbers = _summarize_in_graph(sent, received, local_error).tolist()
    for number in numbers:
        assume_size(number)
    num_real_rows, num_rows, fingerprint = numbers[2 * num_ranks :]
    return Summary(
        receive_counts=numbers[:num_ranks],
        send_counts=numbers[num_ranks : 2 * num_ranks],
        num_real_rows=num_real_rows,
        num_rows=num_rows,
        fingerprint=fingerprint,
        tokens_need_grad=tokens_need_grad,
        probs_need_grad=probs_need_grad,
    )


def checksum(ids: Tensor) -> Tensor:
    """Hash each id with its position. A weighted sum of the ids could take [0, 3] for [1, 2]."""
    positions = torch.arange(1, ids.numel() + 1, device=ids.device)
    hashes = (positions * 1_103_515_245 + ids.flatten().long() * 1_664_525_003) % _PRIME
    for _ in range(3):
        hashes = (hashes * hashes + 1) % _PRIME  # the square is below 2**62, so int64 holds it
    return hashes.sum()


def _fake_summarize_in_graph(sent: Tensor, received: Tensor, local_error: str) -> Tensor:
    num_ranks = sent.shape[0]
    return sent.new_empty(2 * num_ranks + 3, device="cpu")


@custom_op_when_compiling(_fake_summarize_in_graph)
def _summarize_in_graph(sent: Tensor, received: Tensor, local_error: str) -> Tensor:
    """Return the summary's integers in a CPU tensor, from which a graph reads them with no sync."""
    summary = _summarize(sent, received, local_error, is_in_graph=True)
    numbers = [*summary.receive_counts, *summary.send_counts]
    numbers += [summary.num_real_rows, summary.num_rows, summary.fingerprint]
    return torch.tensor(numbers, device="cpu")


def _summarize(sent: Tensor, received: Tensor, local_error: str, is_in_graph: bool) -> Summary:
    """Read and check the headers. `received` is [ranks of `tp_mesh`, ranks of `mesh`, fields]."""
    sent_values, *received_values = read_with_pending_checks(torch.cat((sent[None], received)))
    outgoing = [Header(*values) for values in sent_values]
    incoming = [Header(*values) for values in received_values[0]]
    headers = {sender: Header(*values) for sender, values in by_sender(received_values).items()}

    _check_headers(headers, len(outgoing), local_error)
    if is_in_graph:
        # In eager mode a rank that needs no gradient joins the others' backward pass all the same.
        # A graph's backward pass was fixed when it was traced.
        needs_grad = {sender: header.same_in_a_graph() for sender, header in headers.items()}
        check_ranks_agree("dispatch", needs_grad)

    num_real_rows = sum(header.num_rows for header in incoming)
    tokens_need_grad = any(header.tokens_need_grad for header in incoming)
    probs_need_grad = any(header.probs_need_grad for header in incoming)
    return Summary(
        receive_counts=[header.num_tokens for header in incoming],
        send_counts=[header.num_tokens for header in outgoing],
        num_real_rows=num_real_rows,
        num_rows=max(num_real_rows, outgoing[0].min_rows),
        fingerprint=_fingerprint_of(list(headers.values()), tokens_need_grad, probs_need_grad),
        tokens_need_grad=tokens_need_grad,
        probs_need_grad=probs_need_grad,
    )


def _fingerprint_of(headers: list[Header], tokens_need_grad: bool, probs_need_grad: bool) -> int:
    """Return a number that is equal for dispatches with the same ranks, graphs and arguments.

    The routing and the number of tokens do not count. `combine` expects rows of the same dtype and
    width as after the last dispatch with this fingerprint.
    """
    senders = tuple((header.global_rank, header.graph_id) for header in headers)
    arguments = tuple(headers[0].same_on_all_ranks().values())
    key = senders, arguments, tokens_need_grad, probs_need_grad
    return _fingerprints.setdefault(key, len(_fingerprints))


def _check_headers(headers: dict[str, Header], num_ranks: int, local_error: str) -> None:
    """Raise for the first error. All ranks see the same descriptions, so all raise or none does."""
    for sender, header in headers.items():
        if header.is_bad_call:
            raise bad_call_error("dispatch", sender, local_error)

    arguments = {sender: header.same_on_all_ranks() for sender, header in headers.items()}
    check_ranks_agree("dispatch", arguments)

    at_first_tp_rank = list(headers.values())[:num_ranks]
    for index, (sender, header) in enumerate(headers.items()):
        if header.num_bad_ids:
            raise ShardingError(
                f"moe.dispatch: {header.num_bad_ids} of the 'expert_ids' on {sender} are out of "
                f"range. Pass ids from 0 to {header.num_experts - 1}, and -1 or 'padding_id' for "
                "no expert."
            )
        tp_peer = at_first_tp_rank[index % num_ranks]
        if header.first_tp_rank != tp_peer.first_tp_rank:
            raise ShardingError(
                "moe.dispatch: the ranks along 'tp_mesh' are at different places in their 'mesh', "
                "and so hold different experts. Pass two dims of a mesh whose ranks ascend."
            )
        if header.same_along_tp_mesh() != tp_peer.same_along_tp_mesh():
            raise ShardingError(
                "moe.dispatch: the ranks along 'tp_mesh' passed different 'expert_ids', "
                f"'min_rows' or requires_grad, first on {sender}. Pass the same on each, or "
                "DTensors that say how they are sharded."
            )
