"""`combine`'s check that all ranks send back rows of one kind: dtype, width and requires_grad.

The ranks gather each other's kinds on the device, and the host must not wait for that at every
call. So all ranks remember the kind that they last agreed on after a dispatch of this signature,
and a rank with rows of that kind goes on without reading the answer. Any other rank reads it:

- If every rank reads it, all raise for a fault, or all remember the new kind.
- If some went on, a rank at fault joins their collectives with NaNs of the remembered kind. The
  next `dispatch` reads the answer along with its header, and raises on all ranks.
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
from ._compiling import custom_op_when_compiling, graph_number
from ._messages import DTYPE_CODES, DTYPES, bad_call, by_sender, columns, raise_for_difference

#: The columns of a message. The kind takes the last three.
_IS_BAD_CALL, _SURPLUS, _HAS_ROWS, _KIND = range(4)
_NAMES = "the dtype of 'rows'", "the width of 'rows'", "whether 'rows' needs a gradient"
_Messages = list[list[list[int]]]

_agreed_metadata: dict[int, list[int]] = {}  # the kind, by the signature of the dispatch
_pending_checks: list[tuple[Tensor, str]] = []  # answers, each with this rank's own problem


class DispatchInfo(NamedTuple):
    """What the check needs to know of a dispatch."""

    mesh: DeviceMesh | None
    tp_mesh: DeviceMesh | None
    signature: int
    graph: int


def check_rows_across_ranks(
    rows: Tensor,
    length: int,
    slot_to_row: Tensor,
    needs_grad: bool,
    problem: str,
    origin: DispatchInfo,
) -> tuple[Tensor, Tensor]:
    """Return `slot_to_row`, and rows that are safe to send. There should be `length` of them.

    Outside a graph, a rank without rows has no say, and takes on the others' kind.
    """
    has_rows = torch.compiler.is_compiling() or rows.shape[0] > 0
    surplus = 0 if problem else rows.shape[0] - length
    kind = [DTYPE_CODES[rows.dtype], rows.shape[1], int(needs_grad)]
    received = columns(slot_to_row.device, 1, bool(problem), surplus, has_rows, *kind)[0]
    for mesh in (origin.mesh, origin.tp_mesh):
        received = received[None] if mesh is None else all_gather(received, mesh, 0)

    if torch.compiler.is_compiling():
        # A graph cannot take on another kind. If it also holds the dispatch, it need not: a new
        # graph on any rank is a new signature on all. If it does not, every rank has to wait.
        may_go_on = origin.graph == graph_number()
        arguments = kind, surplus, problem, origin.signature, may_go_on
        return rows, _check_in_graph(slot_to_row, received, *arguments)

    problem = problem or row_count_error(surplus)
    if has_rows and not problem and _is_expected(received, kind, origin.signature):
        _pending_checks.append((received, ""))
        return rows, slot_to_row
    with without_modes():  # as in `read_with_pending_checks`
        messages = received.tolist()
    try:
        agreed = _agreed_metadata[origin.signature] = _common_kind(messages, problem)
    except ShardingError as error:
        if not any(_went_on(received, m, origin.signature) for _, m in by_sender(messages)):
            raise
        warnings.warn(f"{error} The next moe.dispatch raises this on every rank.", stacklevel=2)
        _pending_checks.append((received, problem))
        return _nans_like(rows, length, _agreed_metadata[origin.signature]), slot_to_row
    return (rows if has_rows else _nans_like(rows, 0, agreed)), slot_to_row


@custom_op_when_compiling(lambda slot_to_row, *_: slot_to_row.new_empty(slot_to_row.shape))
def _check_in_graph(
    slot_to_row: Tensor,
    received: Tensor,
    kind: list[int],
    surplus: int,
    problem: str,
    signature: int,
    may_go_on: bool,
) -> Tensor:
    """Return `slot_to_row`, so that the graph runs this before it uses them."""
    problem = problem or row_count_error(surplus)
    if may_go_on and not problem and _is_expected(received, kind, signature):
        _pending_checks.append((received.clone(), ""))  # the graph may reuse its memory
    else:
        _agreed_metadata[signature] = _common_kind(received.tolist(), problem)
    return slot_to_row.clone()


def read_with_pending_checks(header: Tensor) -> _Messages:
    """Return `header.tolist()`. Read the unread answers in the same wait, and raise for a fault."""
    unread = _pending_checks.copy()
    _pending_checks.clear()
    with without_modes():  # selective checkpointing must see the same ops when it recomputes
        tensors = [header, *(answer.to(header.device) for answer, _ in unread)]
        numbers = iter(torch.cat([tensor.flatten() for tensor in tensors]).tolist())
    values = [
        [[list(islice(numbers, width)) for _ in range(ranks)] for _ in range(copies)]
        for copies, ranks, width in (tensor.shape for tensor in tensors)
    ]
    for messages, (_, problem) in zip(values[1:], unread, strict=True):
        try:
            _common_kind(messages, problem)
        except ShardingError as error:
            note = "That was an earlier call, which returned NaN for the tokens that it affected."
            raise ShardingError(f"{error} {note}") from None
    return values[0]


def row_count_error(surplus: int) -> str:
    if surplus == 0:
        return ""
    return (
        f"'rows' has {abs(surplus)} {'more' if surplus > 0 else 'fewer'} than the rows that "
        "dispatch returned. Pass one row for each of those."
    )


def ensure_requires_grad(tensor: Tensor, needed: bool) -> Tensor:
    """If one rank needs a gradient, all must take part in sending it."""
    is_lacking = needed and not tensor.requires_grad
    return tensor + tensor.new_zeros((), requires_grad=True) if is_lacking else tensor


def _read_would_sync(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _is_expected(received: Tensor, kind: list[int], signature: int) -> bool:
    return _read_would_sync(received) and _agreed_metadata.get(signature) == kind


def _went_on(received: Tensor, message: list[int], signature: int) -> bool:
    """Whether the sender of `message` went on without reading the answer."""
    is_regular = message[_HAS_ROWS] and not (message[_IS_BAD_CALL] or message[_SURPLUS])
    return bool(is_regular) and _is_expected(received, message[_KIND:], signature)


def _common_kind(messages: _Messages, problem: str) -> list[int]:
    everyone = by_sender(messages)
    for sender, message in everyone:
        if message[_IS_BAD_CALL] or message[_SURPLUS]:
            raise bad_call("combine", sender, problem)
    with_rows = [(sender, message) for sender, message in everyone if message[_HAS_ROWS]]
    kinds = [(sender, message[_KIND:]) for sender, message in with_rows or everyone]
    raise_for_difference("combine", _NAMES, kinds)
    return kinds[0][1]


def _nans_like(rows: Tensor, length: int, kind: list[int]) -> Tensor:
    """They depend on `rows`, so that the backward pass reaches the collectives behind those."""
    dtype, width, needs_grad = DTYPES[kind[0]], kind[1], bool(kind[2])
    with torch.set_grad_enabled(needs_grad):
        return ensure_requires_grad(
            (rows.sum() * torch.nan).to(dtype).expand(length, width), needs_grad
        )
