"""What the pages of MoE permute and unpermute share.

Slot t * K + k is token t's k-th expert, and `sorted_indices[slot]` is its row. A slot whose row
is past the last one was dropped.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._chips import Limit
from ._common import TensorLike, require_reals, upcast


def require_valid_routing(
    padded_mode: bool,
    indices: TensorLike | None = None,
    sorted_indices: TensorLike | None = None,
    probs: TensorLike | None = None,
    permuted_tokens: TensorLike | None = None,
    grad_permuted_tokens: TensorLike | None = None,
    grad_unpermuted_tokens: TensorLike | None = None,
    tokens_size_0: int | None = None,
    num_topK: int | None = None,
) -> None:
    """The indices are integers, one for each token's each expert, and `padded_mode` is False."""
    if padded_mode:
        raise ValueError("the device's kernel rejects 'padded_mode'=True. Pass False.")
    require_reals(
        grad_permuted_tokens=grad_permuted_tokens,
        permuted_tokens=permuted_tokens,
        grad_unpermuted_tokens=grad_unpermuted_tokens,
        probs=probs,
    )
    if indices is not None and (
        indices.dtype not in (torch.int32, torch.int64) or indices.ndim > 2
    ):
        raise ValueError(
            f"'indices' is {indices.dtype} {list(indices.shape)}. "
            "Pass int32 or int64 [T, K] or [T]."
        )
    if sorted_indices is None:
        return
    if sorted_indices.dtype != torch.int32:
        raise ValueError("'sorted_indices' must be int32. Pass the one that permute returned.")

    if probs is not None:
        _require_slot_count(sorted_indices, probs.shape)
        if permuted_tokens is None:
            raise ValueError("the gradient of 'probs' needs 'permuted_tokens'. Pass it.")
    elif indices is not None:
        _require_slot_count(sorted_indices, indices.shape)
    elif tokens_size_0 is not None and num_topK is not None:
        _require_slot_count(sorted_indices, (tokens_size_0, num_topK))


def _require_slot_count(sorted_indices: TensorLike, sizes: tuple[int, ...]) -> None:
    if math.prod(sizes) != sorted_indices.numel():
        raise ValueError(
            f"'sorted_indices' has {sorted_indices.numel()} slots, but the other arguments say "
            f"{list(sizes)}. Pass [tokens, top-k] with as many."
        )


def sample_routing(slots: int) -> Tensor:
    return torch.randperm(slots, dtype=torch.int32)


def add_rows(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each token, add up the weighted rows of its slots, in fp32."""
    count, hidden = rows.shape
    # Dropped slots point at one more row, of zeros. Its dtype promotes the others to fp32.
    padded = torch.cat((rows, upcast(rows[:0]).new_zeros(1, hidden)))
    if slots.numel() == 0 or hidden == 0:
        return padded.new_zeros(slots.shape[0], hidden)
    if weights is not None:
        weights = weights.to(padded.dtype)
        slots = slots.masked_fill(weights == 0, count)  # so a NaN in such a row does not spread
    return F.embedding_bag(slots.clamp(max=count), padded, mode="sum", per_sample_weights=weights)


def _has_small_top_k(
    indices: TensorLike | None = None, probs: TensorLike | None = None, num_topK: int = 1
) -> bool:
    by_token = probs if indices is None else indices
    top_k = num_topK if by_token is None else math.prod(by_token.shape[1:])
    return top_k <= 512


#: Each of these ops tells its top-k by at most one of three arguments.
TOP_K_LIMIT = Limit("a top-k of at most 512", _has_small_top_k, manual_only=True)


def slot_limit(name: str) -> Limit:
    """`name` is the tensor that has one element for each slot."""

    def is_kept(**call: TensorLike) -> bool:
        return math.prod(call[name].shape) < 2**24 - 1

    return Limit("fewer than 16777215 pairs of token and expert", is_kept, manual_only=True)
