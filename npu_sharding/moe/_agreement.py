"""What the ranks tell each other before rows cross, so that a fault raises on all of them.

The messages have one size, whatever a rank was passed: an all-to-all of sizes that do not match
aborts the process, or leaves memory unwritten.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import every_copy
from .._adapter.internals import assume_size
from .._errors import ShardingError
from ._compiling import opaque

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

#: The columns of `dispatch`'s header. Those that `_SHARED` names follow.
_TOKENS, _ROWS, _TOKENS_GRAD, _PROBS_GRAD, _BAD_CALL, _BAD_IDS, _CHECKSUM, _REST = range(8)
_SHARED = "'num_experts'", "the dtype of 'tokens'", "the width", "top-k", "the dtype of 'probs'"
_NEEDS = "whether 'tokens' needs a gradient", "whether 'probs' needs a gradient"
_OF_ROWS = "the dtype of 'rows'", "the width of 'rows'", "whether 'rows' needs a gradient"
_UNFIT = "moe.combine: the ranks' rows differ in dtype, width or requires_grad, or are miscounted."
_agreed: set[tuple[Any, ...]] = set()


def columns(device: torch.device, length: int, *facts: Any) -> Tensor:
    """Return an int64 matrix of tensors, numbers and dtypes, without a copy from the host."""
    numbers = [_CODES[f] if isinstance(f, torch.dtype) else f for f in facts]
    zeros = torch.zeros(length, dtype=torch.int64, device=device)
    return torch.stack([zeros + (int(n) if isinstance(n, bool) else n) for n in numbers], 1)


def read_headers(
    told: Tensor, heard: Tensor, min_rows: int, needs: list[bool], problem: str
) -> tuple[list[int], list[int], list[int], list[bool]]:
    """Read `heard`, which is [tensor-parallel copies, ranks, columns].

    Return the tokens from each rank, those for each, the rows without and with filler, and
    whether any rank's tokens and probs need gradients.
    """
    ranks = told.shape[0]
    if torch.compiler.is_compiling():
        sizes = _sizes_in_graph(told, heard, min_rows, problem).tolist()
        for size in sizes:
            assume_size(size)
    else:
        sizes, got = _read_sizes(told, heard, min_rows, problem)
        needs = [any(row[column] for row in got) for column in (_TOKENS_GRAD, _PROBS_GRAD)]
    return sizes[:ranks], sizes[ranks:-2], sizes[-2:], needs


def _read_sizes(told: Tensor, heard: Tensor, min_rows: int, problem: str) -> tuple[list[int], Any]:
    own, *copies = torch.cat((told[None], heard)).tolist()  # the one synchronisation with the host
    for copy in copies:
        for rank, row in enumerate(copy):
            _raise_for_call("dispatch", rank, row[_BAD_CALL], problem)
    for copy in copies:
        _raise_for_difference("dispatch", _SHARED, [(r, v[_REST:]) for r, v in enumerate(copy)])
        for rank, (row, first) in enumerate(zip(copy, copies[0], strict=True)):
            if row[_BAD_IDS]:
                raise ShardingError(
                    f"moe.dispatch: {row[_BAD_IDS]} of the 'expert_ids' on rank {rank} of the mesh "
                    f"are out of range. Pass ids from 0 to {row[_REST] - 1}, and -1 or "
                    "'padding_id' for no expert."
                )
            if row[_TOKENS_GRAD:] != first[_TOKENS_GRAD:]:
                raise ShardingError(
                    "moe.dispatch: the ranks along 'tp_mesh' passed different tokens or ids. Pass "
                    "the same on each, or DTensors that say how they are sharded."
                )
    count = sum(row[_ROWS] for row in copies[0])
    return [*(row[_TOKENS] for row in copies[0] + own), count, max(count, min_rows)], copies[0]


@opaque(lambda told, *_: told.new_empty(2 * told.shape[0] + 2, device="cpu"))
def _sizes_in_graph(told: Tensor, heard: Tensor, min_rows: int, problem: str) -> Tensor:
    sizes, got = _read_sizes(told, heard, min_rows, problem)
    needs = [(rank, row[_TOKENS_GRAD:_BAD_CALL]) for rank, row in enumerate(got)]
    _raise_for_difference("dispatch", _NEEDS, needs)  # a graph cannot adapt to the others
    return torch.tensor(sizes, device="cpu")


def agree_on_rows(
    rows: Tensor, slots: Tensor, needs_grad: bool, problem: str, mesh: DeviceMesh
) -> tuple[Tensor, Tensor]:
    """Return `rows` and `slots`, once all ranks are sure to send rows of one kind.

    Outside a graph, a rank without rows has no say, and takes on the others' kind.
    """
    adapts = not torch.compiler.is_compiling() and rows.shape[0] == 0
    facts = bool(problem), not adapts, rows.dtype, rows.shape[1], needs_grad
    heard = every_copy(columns(slots.device, 1, *facts)[0], mesh, 0)
    if adapts:
        dtype, width, is_needed = _read_rows(heard, problem)
        with torch.set_grad_enabled(bool(is_needed)):
            return with_grad(rows.sum().to(_DTYPES[dtype]).expand(0, width), bool(is_needed)), slots
    if not torch.compiler.is_compiling() and not rows.is_cpu and facts not in _agreed:
        _read_rows(heard, problem)  # wait this once: a fault in the code shows at the first step
        _agreed.add(facts)
    return rows, _checked(slots, heard, problem)


@opaque(lambda slots, *_: slots.new_empty(slots.shape))
def _checked(slots: Tensor, heard: Tensor, problem: str) -> Tensor:
    """A device checks for itself, so the host need not wait. `slots` ties this into a graph."""
    kinds, has_say = heard[:, 2:], heard[:, 1:2]
    fits = ~(heard[:, 0].any() | ((kinds != (kinds * has_say).amax(0)) & (has_say > 0)).any())
    try:
        torch.ops.aten._assert_async.msg(fits, _UNFIT)
    except RuntimeError:  # on a CPU it fails at once, and the cause can be named
        _read_rows(heard, problem)
        raise
    return slots.clone()


def _read_rows(heard: Tensor, problem: str) -> list[int]:
    everyone = list(enumerate(heard.tolist()))
    for rank, row in everyone:
        _raise_for_call("combine", rank, row[0], problem)
    kinds = [(rank, row[2:]) for rank, row in [(n, v) for n, v in everyone if v[1]] or everyone]
    _raise_for_difference("combine", _OF_ROWS, kinds)
    return kinds[0][1]


def with_grad(tensor: Tensor, needed: bool) -> Tensor:
    """If one rank needs a gradient, all must take part in sending it."""
    is_lacking = needed and not tensor.requires_grad
    return tensor + tensor.new_zeros((), requires_grad=True) if is_lacking else tensor


def _raise_for_call(call: str, rank: int, is_bad: int, problem: str) -> None:
    if is_bad:
        other = f"rank {rank} of the mesh passed arguments that do not fit. See its error."
        raise ShardingError(f"moe.{call}: {problem or other}")


def _raise_for_difference(call: str, names: tuple[str, ...], ranks: list[tuple[int, Any]]) -> None:
    (first, expected), *others = ranks
    for rank, values in others:
        for name, a, b in zip(names, expected, values, strict=True):
            if a != b:
                show = _DTYPES.__getitem__ if "dtype" in name else bool if "needs" in name else int
                raise ShardingError(
                    f"moe.{call}: the ranks disagree on {name}: {show(a)} on rank {first} of the "
                    f"mesh, and {show(b)} on rank {rank}. Make it the same on all, also on a rank "
                    "with nothing to send."
                )
