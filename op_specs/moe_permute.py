"""MoE permute: sort the slots (token, k) by expert, and copy each slot's token into its row.

The sort is global, so the tokens `t` stay whole and only the hidden dim `h` splits. For a sort
within each rank and an all-to-all, see `npu_sharding.moe`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import TensorInfo

from ._common import leaf, randn_bf16
from ._routing import add_rows, inverse, requires, sample_routing
from ._schemas import permute, permute_grad, permute_grad_v2


def _kept_rows(indices: Any, num_out_tokens: int | None, padded_mode: bool) -> int:
    requires(padded_mode, indices=indices)
    slots, wanted = indices.numel(), num_out_tokens
    if not wanted:
        return slots
    if wanted <= -slots:
        raise ValueError(f"'num_out_tokens' is {wanted}, which drops all {slots} rows. Keep one.")
    return torch.sym_min(wanted, slots) if wanted > 0 else slots + wanted


permute.spec(
    "tokens: t h, indices: t *k -> permuted: p h, sorted_indices: m | same h",
    split="h",
    linear="tokens -> permuted",
    requires=_kept_rows,
    samples=lambda: [
        (leaf(6, 8), torch.randint(4, (6, 2), dtype=torch.int32)),
        (leaf(5, 3), torch.randint(4, (5,)), 3),
    ],
)
permute_grad.spec(
    "tokens: t h, grad_permuted_tokens: p h, indices: t *k, sorted_indices: *m -> grad(tokens)",
    split="h",
    linear=["grad_permuted_tokens", "tokens grad_permuted_tokens", "tokens ->"],
    requires=requires,
    samples=lambda: [
        (randn_bf16(6, 8), randn_bf16(12, 8), torch.randint(4, (6, 2)), sample_routing(12))
    ],
)
permute_grad_v2.spec(
    "grad_permuted_tokens: p h, sorted_indices: *m -> grad_tokens: t h",
    split="h",
    linear="grad_permuted_tokens",
    sizes={"tokens_size_0": "t"},
    requires=requires,
    samples=lambda: [(randn_bf16(12, 8), sample_routing(12), 6, torch.bfloat16, 2)],
)


def _top_k(indices: Any) -> int:
    return indices.shape[1] if indices.ndim == 2 else 1


@permute.fake
def _fake(tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool) -> Any:
    rows = tokens.new_empty(_kept_rows(indices, num_out_tokens, padded_mode), tokens.shape[1])
    return rows, indices.new_empty(indices.numel(), dtype=torch.int32)


@permute.formula
def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> Any:
    order = indices.flatten().argsort(stable=True)
    kept = order[: _kept_rows(indices, num_out_tokens, False)]
    return tokens.index_select(0, kept // max(_top_k(indices), 1)), inverse(order)


@permute_grad.formula
def _grad(grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor) -> Tensor:
    return add_rows(grad_permuted_tokens, sorted_indices.reshape(len(indices), _top_k(indices)))


@permute_grad_v2.formula
def _grad_v2(
    grad_permuted_tokens: Tensor, sorted_indices: Tensor, tokens_size_0: int, num_topK: int
) -> Tensor:
    return add_rows(grad_permuted_tokens, sorted_indices.reshape(tokens_size_0, num_topK))


@permute.derivative
def _derivative(
    grad_permuted: Tensor, sorted_indices: Tensor, tokens_info: TensorInfo, indices_info: TensorInfo
) -> Any:
    if permute_grad_v2.op is None:  # the older op reads just the shapes of these two
        tokens, indices = (
            grad_permuted.new_empty(tokens_info.shape),
            sorted_indices.view(indices_info.shape),
        )
        return {"tokens": permute_grad(tokens, grad_permuted, indices, sorted_indices)}
    sizes = tokens_info.shape[0], tokens_info.dtype, _top_k(indices_info)
    return {"tokens": permute_grad_v2(grad_permuted, sorted_indices, *sizes)}


permute_grad.no_derivative()
permute_grad_v2.no_derivative()
