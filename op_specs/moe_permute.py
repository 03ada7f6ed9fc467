"""MoE permute: sort the slots (token, k) by expert, and copy each slot's token into its row.

The sort is global, so the tokens `t` and the rows `p` stay whole, and only the hidden dim `h`
splits. For a sort within each rank and an all-to-all, see `npu_sharding.moe`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding import TensorInfo
from npu_sharding.library import declare

from ._chips import A2_AND_A3, FLOAT_DTYPES, Limit, float_dtypes, limits, refused_on
from ._common import Gradients, TensorLike, invert_permutation, leaf, randn_bf16
from ._routing import TOP_K_LIMIT, add_rows, require_valid_routing, sample_routing, slot_limit

permute = declare(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
    " bool padded_mode=False) -> (Tensor, Tensor)",
    "permuted sorted_indices",
    sorted_indices=torch.int32,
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
    grad_tokens="tokens_dtype",
)

# The specs


def _require_valid_call(indices: TensorLike, num_out_tokens: int | None, padded_mode: bool) -> None:
    """The indices are 1-D or 2-D integers, a row is kept, and `padded_mode` is False."""
    require_valid_routing(padded_mode, indices=indices)
    slots = indices.numel()
    if num_out_tokens and num_out_tokens <= -slots:
        raise ValueError(
            f"'num_out_tokens' is {num_out_tokens}, which drops all {slots} rows. Keep one."
        )


def _route_one_zero_column(tokens: Tensor, **call: object) -> tuple[Tensor, Tensor]:
    """Work out the routing from one column of zeros, since the tokens' values do not change it."""
    permuted, sorted_indices = permute(tokens.new_zeros(tokens.shape[0], 1), **call)
    return permuted.new_empty(permuted.shape[0], 0), sorted_indices


permute.spec(
    "tokens: t h, indices: t *k -> permuted: p h, sorted_indices: m | same h",
    split="h",
    linear="tokens -> permuted",
    requires=_require_valid_call,
    empty=_route_one_zero_column,
    samples=lambda: [
        (leaf(6, 8), torch.randint(4, (6, 2), dtype=torch.int32)),
        (leaf(5, 3), torch.randint(4, (5,)), 3),
    ],
)
permute_grad.spec(
    "tokens: t h, grad_permuted_tokens: p h, indices: t *k, sorted_indices: *m -> grad(tokens)",
    split="h",
    linear=["grad_permuted_tokens", "tokens grad_permuted_tokens", "tokens ->"],
    requires=require_valid_routing,
    samples=lambda: [
        (randn_bf16(6, 8), randn_bf16(12, 8), torch.randint(4, (6, 2)), sample_routing(12))
    ],
)
permute_grad_v2.spec(
    "grad_permuted_tokens: p h, sorted_indices: *m -> grad_tokens: t h",
    split="h",
    linear="grad_permuted_tokens",
    sizes={"tokens_size_0": "t"},
    requires=require_valid_routing,
    samples=lambda: [(randn_bf16(12, 8), sample_routing(12), 6, torch.bfloat16, 2)],
)

# The formulas


def _top_k(indices: TensorLike) -> int:
    return indices.shape[1] if indices.ndim == 2 else 1


def _kept_rows(indices: Tensor, num_out_tokens: int | None) -> int:
    """A positive `num_out_tokens` is how many rows to keep, and a negative one how many to drop."""
    slots = indices.numel()
    if not num_out_tokens:
        return slots
    if num_out_tokens > 0:
        return torch.sym_min(num_out_tokens, slots)
    return slots + num_out_tokens


@permute.fake
def _permute_fake(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    _require_valid_call(indices, num_out_tokens, padded_mode)
    permuted = tokens.new_empty(_kept_rows(indices, num_out_tokens), tokens.shape[1])
    return permuted, indices.new_empty(indices.numel(), dtype=torch.int32)


@permute.formula
def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
    slot_of_row = indices.flatten().argsort(stable=True)
    kept_slots = slot_of_row[: _kept_rows(indices, num_out_tokens)]
    permuted = tokens.index_select(0, kept_slots // max(_top_k(indices), 1))
    return permuted, invert_permutation(slot_of_row)


@permute_grad.formula
def _grad(grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor) -> Tensor:
    return add_rows(grad_permuted_tokens, sorted_indices.reshape(len(indices), _top_k(indices)))


@permute_grad_v2.formula
def _grad_v2(
    grad_permuted_tokens: Tensor, sorted_indices: Tensor, tokens_size_0: int, num_topK: int
) -> Tensor:
    return add_rows(grad_permuted_tokens, sorted_indices.reshape(tokens_size_0, num_topK))


# The derivative


@permute.derivative
def _derivative(
    grad_permuted: Tensor, sorted_indices: Tensor, tokens_info: TensorInfo, indices_info: TensorInfo
) -> Gradients:
    if permute_grad_v2.op is None:
        # The op of an older torch_npu takes these two tensors, and reads just their shapes.
        tokens = grad_permuted.new_empty(tokens_info.shape)
        indices = sorted_indices.view(indices_info.shape)
        return {"tokens": permute_grad(tokens, grad_permuted, indices, sorted_indices)}
    grad_tokens = permute_grad_v2(
        grad_permuted, sorted_indices, tokens_info.shape[0], tokens_info.dtype, _top_k(indices_info)
    )
    return {"tokens": grad_tokens}


permute_grad.no_derivative()
permute_grad_v2.no_derivative()

# The chips


def _has_small_expert_ids(indices: TensorLike) -> bool:
    """The smallest and the largest value of the dtype pass too."""
    if not isinstance(indices, Tensor) or indices.is_floating_point():
        return True
    extremes = torch.iinfo(indices.dtype)
    ids = indices[(indices != extremes.min) & (indices != extremes.max)]
    return bool(((ids >= 0) & (ids < 2**24 - 1)).all())


def _is_empty_only_without_tokens(tokens: TensorLike, indices: TensorLike) -> bool:
    return 0 not in (*tokens.shape[1:], *indices.shape[1:])


def _grad_is_empty_only_without_slots(
    grad_permuted_tokens: TensorLike, sorted_indices: TensorLike
) -> bool:
    return grad_permuted_tokens.numel() > 0 or sorted_indices.numel() == 0


_NOT_EMPTY = "no empty tensor, unless there are no tokens"
limits(
    permute,
    Limit("fp16, bf16, fp32 or int8", lambda tokens: tokens.dtype in (*FLOAT_DTYPES, torch.int8)),
    *refused_on(A2_AND_A3, TOP_K_LIMIT),
    *refused_on(A2_AND_A3, slot_limit("indices")),
    Limit(_NOT_EMPTY, _is_empty_only_without_tokens, manual_only=True),
    Limit(
        "expert ids from 0 to 16777214, since others may sort wrongly",
        _has_small_expert_ids,
        manual_only=True,
    ),
)
limits(
    [permute_grad, permute_grad_v2],
    float_dtypes("grad_permuted_tokens"),
    Limit(_NOT_EMPTY, _grad_is_empty_only_without_slots, manual_only=True),
    TOP_K_LIMIT,
    slot_limit("sorted_indices"),
)
