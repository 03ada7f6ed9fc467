"""What permute and unpermute share.

Slot t * K + k is token t's k-th expert, and `sorted_indices[slot]` is its row. A slot whose row
is past the last one was dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._common import wide


def refuse_padded_mode(padded_mode: bool) -> None:
    if padded_mode:
        raise ValueError("the device's kernel rejects 'padded_mode'=True. Pass False.")


def check_routing(
    rows: Any, sorted_indices: Any, slots: Sequence[int] | None, padded_mode: bool
) -> None:
    """`slots` is (T, K), where the call has one."""
    refuse_padded_mode(padded_mode)
    if rows.ndim != 2:
        raise ValueError(f"the rows are {list(rows.shape)}. Flatten them to [rows, hidden].")
    if sorted_indices.ndim != 1 or sorted_indices.dtype != torch.int32:
        raise ValueError(
            "'sorted_indices' must be 1-D and int32. Pass the one that permute returned."
        )
    if slots is not None and (len(slots) != 2 or slots[0] * slots[1] != sorted_indices.shape[0]):
        raise ValueError(
            f"'sorted_indices' has {sorted_indices.shape[0]} slots, but 'probs' or the sizes say "
            f"{list(slots)}. Pass [tokens, top-k] with as many."
        )


def inverse(permutation: Tensor) -> Tensor:
    positions = torch.arange(permutation.shape[0], device=permutation.device)
    return torch.empty_like(positions).scatter_(0, permutation.long(), positions)


def add_rows(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each token, add up the weighted rows of its slots, in fp32."""
    count, hidden = rows.shape
    padded = torch.cat((rows, wide(rows[:0]).new_zeros(1, hidden)))
    if slots.numel() == 0 or hidden == 0:
        return padded.new_zeros(slots.shape[0], hidden)
    if weights is not None:
        weights = weights.to(padded.dtype)
        slots = slots.masked_fill(weights == 0, count)  # so a NaN in such a row does not spread
    bags = slots.clamp(max=count)
    return torch.nn.functional.embedding_bag(bags, padded, mode="sum", per_sample_weights=weights)


def sample_routing(slots: int) -> Tensor:
    return torch.randperm(slots, dtype=torch.int32)
