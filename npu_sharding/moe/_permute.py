"""The work on one rank's rows. No fused kernel is given an empty tensor.

Slot t * K + k is token t's k-th choice. `slot_to_row` has each slot's place in the sorted order, and
`row_to_slot` each row's slot. Only the first `count` places get a row. Rows after those are filler.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._compiling import custom_op_when_compiling

_PIECES = 8  # of the products behind the gradient of probs, which would take as much as the rows


def add_at(size: int, index: Tensor, values: Tensor | None = None) -> Tensor:
    """Count or add in int32: `bincount` waits for the device, and Ascend scatters int64 slowly."""
    index = index.flatten()
    values = torch.ones_like(index) if values is None else values
    return index.new_zeros(size).index_add_(0, index, values)


def _sorted_like(tokens: Tensor, keys: Tensor, count: int, size: int) -> tuple[Tensor, ...]:
    return tokens.new_empty(size, tokens.shape[1]), keys.new_empty(keys.shape), keys.new_empty(size)


@custom_op_when_compiling(_sorted_like)
def permute(tokens: Tensor, keys: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `size` rows in the order of the int32 `keys`, with `slot_to_row` and `row_to_slot`."""
    places = torch.arange(keys.numel(), dtype=torch.int32, device=keys.device)
    if count == 0:
        rows, slot_to_row = tokens.new_empty(0, tokens.shape[1]), places
    else:
        rows, slot_to_row = torch.ops.npu.npu_moe_token_permute(tokens, keys, count)
    row_to_slot = add_at(keys.numel(), slot_to_row, places)[:count]
    if size > count:
        rows = torch.cat((rows, rows.new_zeros(size - count, rows.shape[1])))
        row_to_slot = torch.cat((row_to_slot, row_to_slot.new_full((size - count,), keys.numel())))
    return rows, slot_to_row.view(keys.shape), row_to_slot


@custom_op_when_compiling(
    lambda rows, slot_to_row, *_: rows.new_empty(slot_to_row.shape[0], rows.shape[1])
)
def unpermute(rows: Tensor, slot_to_row: Tensor, count: int, probs: Tensor | None) -> Tensor:
    """Return each token's sum of its rows, each times its entry in `probs`."""
    if count == 0 or rows.numel() == 0:
        return rows.new_zeros(slot_to_row.shape[0], rows.shape[1])
    if probs is None:
        weights = rows.new_ones(slot_to_row.shape)
    else:
        weights = probs.index_select(0, slot_to_row.flatten().clamp(max=count - 1)).view(
            slot_to_row.shape
        )
    rows = rows[:count].contiguous()
    return torch.ops.npu.npu_moe_token_unpermute(rows, slot_to_row.flatten(), weights)


def _gradients_like(
    grad: Tensor, row_to_slot: Tensor, probs: Any, rows: Any, count: int, top_k: int, length: int
) -> tuple[Tensor, Tensor]:
    grad_probs = grad.new_empty(0) if rows is None else probs.new_empty(probs.shape)
    return grad.new_empty(length, grad.shape[1]), grad_probs


@custom_op_when_compiling(_gradients_like)
def unpermute_backward(
    grad: Tensor,
    row_to_slot: Tensor,
    probs: Tensor | None,
    rows: Tensor | None,
    count: int,
    top_k: int,
    length: int,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the `length` rows, and that of `probs`, which is empty without `rows`.

    Unpermute's own gradient refuses dropped slots.
    """
    if count == 0:
        grad_rows = grad.new_zeros(length, grad.shape[1])
    else:
        grad_rows = grad.index_select(0, row_to_slot[:count] // top_k)
        grad_rows = grad_rows if count == length else F.pad(grad_rows, (0, 0, 0, length - count))
    grad_probs = grad.new_empty(0)
    if probs is not None:
        if rows is not None:
            grad_probs = _dot_rows(grad_rows, rows, probs.dtype)
        grad_rows.mul_(probs.unsqueeze(1))
    return grad_rows, grad_probs


def _dot_rows(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = zip(a.chunk(_PIECES), b.chunk(_PIECES), strict=True)
    return torch.cat([(x.to(dtype) * y).sum(1, dtype=dtype) for x, y in pairs])
