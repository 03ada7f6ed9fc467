"""`combine`'s check that the rows of all ranks have one *metadata*: dtype, width and requires_grad.

The ranks all-gather their metadata on the device. To read the result, the host must sync with the
device, which is too slow for every call. So the ranks remember the metadata that they last agreed
on, for each fingerprint of `dispatch`. A rank whose rows match it skips the read, and leaves the
check *pending*. Any other rank reads at once:

- If every rank reads, either all raise, or all remember the new metadata.
- If some ranks skipped the read, they are already in the next all-to-all. A rank with wrong rows
  joins it with NaNs of the remembered metadata. The next `dispatch` reads the pending checks in the
  same sync as its headers, and raises on all ranks.
"""

from __future__ import annotations

import warnings
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import all_gather
from .._adapter.internals import without_modes
from .._errors import ShardingError
from ._autograd import ensure_requires_grad
from ._compiling import custom_op_when_compiling, graph_id
from ._messages import (
    DTYPE_CODES,
    DTYPES,
    Received,
    bad_call_error,
    by_sender,
    check_ranks_agree,
    encode,
)


class DispatchInfo(NamedTuple):
    """What the check needs to know of the `dispatch` that made the rows."""

    mesh: DeviceMesh | None
    tp_mesh: DeviceMesh | None
    fingerprint: int  # as in the `Summary` of its headers
    graph_id: int


class _Metadata(NamedTuple):
    dtype_code: int
    width: int
    needs_grad: int

    def same_on_all_ranks(self) -> dict[str, object]:
        return {
            "the dtype of 'rows'": DTYPES[self.dtype_code],
            "the width of 'rows'": self.width,
            "whether 'rows' needs a gradient": bool(self.needs_grad),
        }


class _Message(NamedTuple):
    """What one rank said of its rows."""

    is_bad_call: bool
    has_rows: bool
    metadata: _Metadata


class _PendingCheck(NamedTuple):
    received: Tensor  # all ranks' messages, still on the device
    local_error: str


_agreed_metadata: dict[int, _Metadata] = {}  # by the fingerprint of the dispatch
_pending_checks: list[_PendingCheck] = []


def check_rows_across_ranks(
    rows: Tensor,
    num_rows: int,
    slot_to_row: Tensor,
    needs_grad: bool,
    local_error: str,
    dispatch: DispatchInfo,
) -> tuple[Tensor, Tensor]:
    """Return rows that are safe to send, and the `slot_to_row` to use with them.

    `num_rows` is how many rows `dispatch` returned. In eager mode, the metadata of a rank without
    rows does not count, and it gets an empty tensor with that of the others.
    """
    has_rows = torch.compiler.is_compiling() or rows.shape[0] > 0
    extra_rows = 0 if local_error else rows.shape[0] - num_rows
    metadata_fields = [DTYPE_CODES[rows.dtype], rows.shape[1], int(needs_grad)]
    fields = [bool(local_error), extra_rows, has_rows, *metadata_fields]  # `_decode` reads these
    received = encode(fields, 1, slot_to_row.device)[0]
    for mesh in (dispatch.mesh, dispatch.tp_mesh):
        received = received.unsqueeze(0) if mesh is None else all_gather(received, mesh, 0)

    fingerprint = dispatch.fingerprint
    if torch.compiler.is_compiling():
        # A graph cannot swap its rows for NaNs of another dtype or width. It never has to if it
        # also holds the dispatch: other metadata needs another graph, which changes the
        # fingerprint, so that every rank reads. A graph without the dispatch must always read.
        may_skip_read = dispatch.graph_id == graph_id()
        slot_to_row = _check_in_graph(
            slot_to_row,
            received,
            metadata_fields,
            extra_rows,
            local_error,
            fingerprint,
            may_skip_read,
        )
        return rows, slot_to_row

    local_error = local_error or row_count_error(extra_rows)
    message = _Message(bool(local_error), has_rows, _Metadata(*metadata_fields))
    if _skips_read(message, received, fingerprint):
        _pending_checks.append(_PendingCheck(received, ""))
        return rows, slot_to_row

    with without_modes():  # selective checkpointing must see the same ops when it recomputes
        messages = _decode(received.tolist())
    try:
        agreed = _common_metadata(messages, local_error)
    except ShardingError as error:
        if not any(_skips_read(other, received, fingerprint) for other in messages.values()):
            raise
        warnings.warn(f"{error} The next moe.dispatch raises this on every rank.", stacklevel=2)
        _pending_checks.append(_PendingCheck(received, local_error))
        return _nan_rows(rows, num_rows, _agreed_metadata[fingerprint]), slot_to_row
    _agreed_metadata[fingerprint] = agreed
    if not has_rows:
        rows = _nan_rows(rows, 0, agreed)
    return rows, slot_to_row


def _fake_check_in_graph(slot_to_row: Tensor, *_: object) -> Tensor:
    return slot_to_row.new_empty(slot_to_row.shape)


@custom_op_when_compiling(_fake_check_in_graph)
def _check_in_graph(
    slot_to_row: Tensor,
    received: Tensor,
    metadata_fields: list[int],
    extra_rows: int,
    local_error: str,
    fingerprint: int,
    may_skip_read: bool,
) -> Tensor:
    """Return a copy of `slot_to_row`, so that the graph must run this before it sums the rows."""
    local_error = local_error or row_count_error(extra_rows)
    message = _Message(bool(local_error), has_rows=True, metadata=_Metadata(*metadata_fields))
    if may_skip_read and _skips_read(message, received, fingerprint):
        # The graph may reuse the memory of `received` before the next dispatch reads it.
        _pending_checks.append(_PendingCheck(received.clone(), ""))
    else:
        _agreed_metadata[fingerprint] = _common_metadata(_decode(received.tolist()), local_error)
    return slot_to_row.clone()


def read_with_pending_checks(headers: Tensor) -> Received:
    """Return `headers.tolist()`. Read the pending checks in that sync, and raise if one fails."""
    pending = _pending_checks.copy()
    _pending_checks.clear()
    with without_modes():  # selective checkpointing must see the same ops when it recomputes
        tensors = [headers, *(check.received.to(headers.device) for check in pending)]
        header_values, *pending_values = _read_in_one_sync(tensors)
    for check, values in zip(pending, pending_values, strict=True):
        try:
            _common_metadata(_decode(values), check.local_error)
        except ShardingError as error:
            note = "That was an earlier call, which returned NaN for the tokens that it affected."
            raise ShardingError(f"{error} {note}") from None
    return header_values


def row_count_error(extra_rows: int) -> str:
    """Return the error for that many rows too many, or too few if negative. It is empty for 0."""
    if extra_rows == 0:
        return ""
    comparison = "more" if extra_rows > 0 else "fewer"
    return (
        f"'rows' has {abs(extra_rows)} {comparison} than the rows that dispatch returned. Pass one "
        "row for each of those."
    )


def _read_in_one_sync(tensors: list[Tensor]) -> list[Received]:
    """Return `tolist()` of each 3-D tensor, with one copy to the host for all of them."""
    numbers = iter(torch.cat([tensor.flatten() for tensor in tensors]).tolist())
    results = []
    for tensor in tensors:
        num_tp_ranks, num_ranks, num_fields = tensor.shape
        values = []
        for _ in range(num_tp_ranks):
            values.append([list(islice(numbers, num_fields)) for _ in range(num_ranks)])
        results.append(values)
    return results


def _decode(received: Received) -> dict[str, _Message]:
    messages = {}
    for sender, (has_error, extra_rows, has_rows, *metadata) in by_sender(received).items():
        is_bad_call = bool(has_error or extra_rows)
        messages[sender] = _Message(is_bad_call, bool(has_rows), _Metadata(*metadata))
    return messages


def _read_would_sync(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _skips_read(message: _Message, received: Tensor, fingerprint: int) -> bool:
    """Whether the sender of `message` leaves its check pending. Every rank can tell for all."""
    if message.is_bad_call or not message.has_rows:
        return False
    return _read_would_sync(received) and message.metadata == _agreed_metadata.get(fingerprint)


def _common_metadata(messages: dict[str, _Message], local_error: str) -> _Metadata:
    """Return the one metadata of the ranks that have rows, or of all if none has; or raise."""
    for sender, message in messages.items():
        if message.is_bad_call:
            raise bad_call_error("combine", sender, local_error)
    senders = [sender for sender, message in messages.items() if message.has_rows]
    if not senders:
        senders = list(messages)
    values = {sender: messages[sender].metadata.same_on_all_ranks() for sender in senders}
    check_ranks_agree("combine", values)
    return messages[senders[0]].metadata


def _nan_rows(rows: Tensor, num_rows: int, metadata: _Metadata) -> Tensor:
    """Return NaNs to send in place of `rows`.

    They are computed from `rows`, so that the backward pass still reaches the collectives that
    made those.
    """
    needs_grad = bool(metadata.needs_grad)
    with torch.set_grad_enabled(needs_grad):
        nan = (rows.sum() * torch.nan).to(DTYPES[metadata.dtype_code])
        return ensure_requires_grad(nan.expand(num_rows, metadata.width), needs_grad)
