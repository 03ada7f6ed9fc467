"""MoE permute: sort the slots (token, k) by expert, and copy each slot's token into its row.

The sort is global, so the tokens `t` stay whole and only the hidden dim `h` splits. For a sort
within each rank and an all-to-all, see `npu_sharding.moe`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import TensorInfo
from npu_sharding.library import declare

from ._common import leaf
from ._routing import add_rows, check_routing, inverse, refuse_padded_mode, sample_routing

permute = declare(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
    " bool padded_mode=False) -> (Tensor, Tensor)",
    "permuted sorted_indices",
)
permute_grad = declare(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices,"
    " Tensor sorted_indices, bool padded_mode=False) -> Tensor",
    "grad_tokens",
)
permute_grad_v2 = declare(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices,"
    " SymInt tokens_size_0, ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False)"
    " -> Tensor",
    "grad_tokens",
)


def _permute_form(tokens: Any, indices: Any, num_out_tokens: int | None, padded_mode: bool) -> str:
    _kept_rows(tokens, indices, num_out_tokens, padded_mode)
    return "tokens: t h, indices: t *k -> permuted: p h, sorted_indices: m | same h"


def _grad_form(padded_mode: bool) -> str:
    refuse_padded_mode(padded_mode)
    return (
        "tokens: t h, grad_permuted_tokens: p h, indices: t *k, sorted_indices: *m -> grad(tokens)"
    )


def _grad_v2_form(padded_mode: bool) -> str:
    refuse_padded_mode(padded_mode)
    return "grad_permuted_tokens: p h, sorted_indices: *m -> grad_tokens: t h"


permute.spec(
    _permute_form,
    split="h",
    linear="tokens -> permuted",
    samples=lambda: [
        (leaf(6, 8), torch.randint(4, (6, 2), dtype=torch.int32)),
        (leaf(5, 3), torch.randint(4, (5,)), 3),
    ],
)
permute_grad.spec(
    _grad_form,
    split="h",
    linear=["grad_permuted_tokens", "tokens grad_permuted_tokens", "tokens ->"],
    samples=lambda: [
        (torch.randn(6, 8), torch.randn(12, 8), torch.randint(4, (6, 2)), sample_routing(12))
    ],
)
permute_grad_v2.spec(
    _grad_v2_form,
    split="h",
    linear="grad_permuted_tokens",
    samples=lambda: [(torch.randn(12, 8), sample_routing(12), 6, torch.float32, 2)],
)


def _kept_rows(tokens: Any, indices: Any, wanted: int | None, padded_mode: bool) -> int:
    refuse_padded_mode(padded_mode)
    if tokens.ndim != 2 or indices.ndim not in (1, 2) or tokens.shape[0] != indices.shape[0]:
        raise ValueError(
            f"'tokens' is {list(tokens.shape)} and 'indices' {list(indices.shape)}. Pass [T, H] "
            "with [T, K] or [T]."
        )
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"'indices' is {indices.dtype}. Cast it to int32 or int64.")
    slots = indices.numel()
    if not wanted:
        return slots
    if wanted <= -slots:
        raise ValueError(f"'num_out_tokens' is {wanted}, which drops all {slots} rows. Keep one.")
    return torch.sym_min(wanted, slots) if wanted > 0 else slots + wanted


def _top_k(indices: Any) -> int:
    return indices.shape[1] if indices.ndim == 2 else 1


@permute.reference
def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool) -> Any:
    rows = _kept_rows(tokens, indices, num_out_tokens, padded_mode)
    order = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, order[:rows] // max(_top_k(indices), 1)), inverse(order).int()


@permute.fake
def _permute_fake(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> Any:
    rows = _kept_rows(tokens, indices, num_out_tokens, padded_mode)
    return tokens.new_empty(rows, tokens.shape[1]), indices.new_empty(
        indices.numel(), dtype=torch.int32
    )


@permute_grad_v2.fake
def _grad_v2_fake(
    grad_permuted_tokens: Tensor,
    sorted_indices: Tensor,
    tokens_size_0: int,
    tokens_dtype: torch.dtype,
    num_topK: int,
    padded_mode: bool,
) -> Tensor:
    check_routing(
        grad_permuted_tokens, sorted_indices.flatten(), (tokens_size_0, num_topK), padded_mode
    )
    return grad_permuted_tokens.new_empty(
        tokens_size_0, grad_permuted_tokens.shape[1], dtype=tokens_dtype
    )


@permute_grad_v2.reference
def _grad_v2(
    grad_permuted_tokens: Tensor,
    sorted_indices: Tensor,
    tokens_size_0: int,
    tokens_dtype: torch.dtype,
    num_topK: int,
    padded_mode: bool,
) -> Tensor:
    check_routing(
        grad_permuted_tokens, sorted_indices.flatten(), (tokens_size_0, num_topK), padded_mode
    )
    return add_rows(grad_permuted_tokens, sorted_indices.reshape(tokens_size_0, num_topK)).to(
        tokens_dtype
    )


def _from_v2(kernel: Any) -> Any:
    def run(
        tokens: Tensor,
        grad_permuted_tokens: Tensor,
        indices: Tensor,
        sorted_indices: Tensor,
        padded_mode: bool,
    ) -> Any:
        sizes = tokens.shape[0], tokens.dtype, _top_k(indices)
        return kernel(grad_permuted_tokens, sorted_indices, *sizes, padded_mode)

    return run


permute_grad.reference(_from_v2(_grad_v2))
permute_grad.fake(_from_v2(_grad_v2_fake))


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
