"""What permute and unpermute share.

Slot t * K + k is token t's k-th expert, and `sorted_indices[slot]` is its row. A slot whose row
is past the last one was dropped.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ._common import reals, upcast
from ._schemas import unpermute_grad


def requires(padded_mode: bool, **call: Any) -> None:
    """What the patterns of these ops cannot say."""
    if padded_mode:
        raise ValueError("the device's kernel rejects 'padded_mode'=True. Pass False.")
    reals("grad_permuted_tokens", "permuted_tokens", "grad_unpermuted_tokens", "probs")(**call)
    ids, slots = call.get("indices"), call.get("sorted_indices")
    if ids is not None and (ids.dtype not in (torch.int32, torch.int64) or ids.ndim > 2):
        raise ValueError(
            f"'indices' is {ids.dtype} {list(ids.shape)}. Pass int32 or int64 [T, K] or [T]."
        )
    if slots is not None and slots.dtype != torch.int32:
        raise ValueError("'sorted_indices' must be int32. Pass the one that permute returned.")
    sizes = (call["tokens_size_0"], call["num_topK"]) if "num_topK" in call else None
    for given in (ids, call.get("probs")):
        sizes = sizes if given is None else given.shape
    if slots is not None and sizes is not None and math.prod(sizes) != slots.numel():
        raise ValueError(
            f"'sorted_indices' has {slots.numel()} slots, but the other arguments say "
            f"{list(sizes)}. Pass [tokens, top-k] with as many."
        )
    if call.get("probs") is not None and call["permuted_tokens"] is None:
        raise ValueError("the gradient of 'probs' needs 'permuted_tokens'. Pass it.")


def inverse(permutation: Tensor) -> Tensor:
    """In int32: the device scatters int64 values on its slow AI CPU."""
    positions = torch.arange(permutation.shape[0], dtype=torch.int32, device=permutation.device)
    return torch.empty_like(positions).scatter_(0, permutation.long(), positions)


def kept_rows_grad(rows: Tensor, grad: Tensor, sorted_indices: Tensor, probs: Tensor) -> Any:
    """Unpermute's gradients, by a call that has no dropped slot: Ascend 950 refuses those.

    Each kept row becomes a token of its own, with one expert.
    """
    slot = inverse(sorted_indices)[: rows.shape[0]]
    identity = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    weights = probs.flatten().index_select(0, slot).unsqueeze(1)
    grad_rows, grad_weights = unpermute_grad(
        rows, grad.index_select(0, slot // probs.shape[1]), identity, weights
    )
    grad_probs = probs.new_zeros(probs.numel()).index_copy(0, slot.long(), grad_weights.flatten())
    return grad_rows, grad_probs.view(probs.shape)


def add_rows(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each token, add up the weighted rows of its slots, in fp32."""
    count, hidden = rows.shape
    padded = torch.cat((rows, upcast(rows[:0]).new_zeros(1, hidden)))
    if slots.numel() == 0 or hidden == 0:
        return padded.new_zeros(slots.shape[0], hidden)
    if weights is not None:
        weights = weights.to(padded.dtype)
        slots = slots.masked_fill(weights == 0, count)  # so a NaN in such a row does not spread
    bags = slots.clamp(max=count)
    return torch.nn.functional.embedding_bag(bags, padded, mode="sum", per_sample_weights=weights)


def sample_routing(slots: int) -> Tensor:
    return torch.randperm(slots, dtype=torch.int32)
