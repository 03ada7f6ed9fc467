"""Copy one rank's tokens into sorted rows, and sum the rows back into tokens.

A *slot* is one choice of one token: slot `t * top_k + k` is token t's k-th. Each slot has a key,
which is a rank or a local expert. A slot that is not wanted has a key above all others, so it sorts
last and gets no row. *Filler* rows of zeros may follow the real ones, for `min_rows`.

A fused kernel may refuse an empty tensor, so the functions here never pass it one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._compiling import custom_op_when_compiling

_DOT_CHUNKS = 8


class Permutation(NamedTuple):
    """Where `permute` put each slot."""

    slot_to_row: Tensor  # [tokens, top_k]. `num_real_rows` or more for a slot without a row
    row_to_slot: Tensor  # [rows]. The number of slots for a filler row
    num_real_rows: int


def count_values(values: Tensor, limit: int) -> Tensor:
    """Return how often each number below `limit` is among the int32 `values`, which may equal it.

    `torch.bincount` would sync the host with the device.
    """
    values = values.flatten()
    return _scatter_add(limit + 1, values, torch.ones_like(values))[:limit]


def _scatter_add(length: int, index: Tensor, values: Tensor) -> Tensor:
    """Add `values` into `length` zeros. Pass int32: Ascend scatters int64 slowly."""
    return index.new_zeros(length).index_add_(0, index, values)


def _fake_permute(
    tokens: Tensor, keys: Tensor, num_real_rows: int, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows = tokens.new_empty(num_rows, tokens.shape[1])
    return rows, keys.new_empty(keys.shape), keys.new_empty(num_rows)


@custom_op_when_compiling(_fake_permute)
def permute(
    tokens: Tensor, keys: Tensor, num_real_rows: int, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows in the order of the int32 `keys`, then `slot_to_row` and `row_to_slot`."""
    num_slots = keys.numel()
    slots = torch.arange(num_slots, dtype=torch.int32, device=keys.device)
    if num_real_rows == 0:
        rows = tokens.new_empty(0, tokens.shape[1])
        slot_to_row = slots
    else:
        rows, slot_to_row = torch.ops.npu.npu_moe_token_permute(tokens, keys, num_real_rows)
    row_to_slot = _scatter_add(num_slots, slot_to_row.flatten(), slots)[:num_real_rows]

    num_filler_rows = num_rows - num_real_rows
    if num_filler_rows > 0:
        rows = torch.cat((rows, rows.new_zeros(num_filler_rows, rows.shape[1])))
        row_to_slot = torch.cat((row_to_slot, row_to_slot.new_full((num_filler_rows,), num_slots)))
    return rows, slot_to_row.view(keys.shape), row_to_slot


def _fake_unpermute(
    rows: Tensor, slot_to_row: Tensor, num_real_rows: int, row_probs: Tensor | None
) -> Tensor:
    return rows.new_empty(slot_to_row.shape[0], rows.shape[1])


@custom_op_when_compiling(_fake_unpermute)
def unpermute(
    rows: Tensor, slot_to_row: Tensor, num_real_rows: int, row_probs: Tensor | None
) -> Tensor:
    """Return the sum of each token's rows, weighted by `row_probs` if those are given."""
    if num_real_rows == 0 or rows.numel() == 0:
        return rows.new_zeros(slot_to_row.shape[0], rows.shape[1])
    if row_probs is None:
        slot_probs = rows.new_ones(slot_to_row.shape)
    else:
        # The kernel skips a slot without a row, so any probability will do for it.
        index = slot_to_row.flatten().clamp(max=num_real_rows - 1)
        slot_probs = row_probs.index_select(0, index).view(slot_to_row.shape)
    real_rows = rows[:num_real_rows].contiguous()
    return torch.ops.npu.npu_moe_token_unpermute(real_rows, slot_to_row.flatten(), slot_probs)


def _fake_unpermute_backward(
    grad: Tensor,
    row_to_slot: Tensor,
    row_probs: Tensor | None,
    rows: Tensor | None,
    num_real_rows: int,
    top_k: int,
    num_rows: int,
) -> tuple[Tensor, Tensor]:
    grad_probs = grad.new_empty(0)
    if row_probs is not None and rows is not None:
        grad_probs = row_probs.new_empty(row_probs.shape)
    return grad.new_empty(num_rows, grad.shape[1]), grad_probs


@custom_op_when_compiling(_fake_unpermute_backward)
def unpermute_backward(
    grad: Tensor,
    row_to_slot: Tensor,
    row_probs: Tensor | None,
    rows: Tensor | None,
    num_real_rows: int,
    top_k: int,
    num_rows: int,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the rows and of `row_probs`. The second is empty without `rows`.

    `npu_moe_token_unpermute_grad` cannot do this: on Ascend 950 it refuses slots without a row.
    """
    if num_real_rows == 0:
        grad_rows = grad.new_zeros(num_rows, grad.shape[1])
    else:
        row_to_token = row_to_slot[:num_real_rows] // top_k
        grad_rows = grad.index_select(0, row_to_token)
        if num_rows != num_real_rows:
            grad_rows = F.pad(grad_rows, (0, 0, 0, num_rows - num_real_rows))

    grad_probs = grad.new_empty(0)
    if row_probs is not None:
        if rows is not None:
            grad_probs = _dot_by_row(grad_rows, rows, row_probs.dtype)
        grad_rows.mul_(row_probs.unsqueeze(1))
    return grad_rows, grad_probs


def _dot_by_row(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `(a * b).sum(1)` in `dtype`. Chunks keep the product from taking the rows' memory."""
    dots = []
    for a_chunk, b_chunk in zip(a.chunk(_DOT_CHUNKS), b.chunk(_DOT_CHUNKS), strict=True):
        dots.append((a_chunk.to(dtype) * b_chunk).sum(1, dtype=dtype))
    return torch.cat(dots)
