"""MoE permute by a routing map: copy each token into one row for each expert that the map marks.

The rows `r` are ordered by expert `e`, then by token `t`. That order is global, so only the hidden
dim `h` splits.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_sharding import TensorInfo
from npu_sharding.library import declare

from .._chips import float_dtypes, limits, not_empty, strict_kernel
from .._common import Call, Gradients, Samples, TensorLike, leaf, require_reals, upcast
from .rows import (
    MAP_DTYPE_LIMIT,
    UNUSED,
    expert_of_each_row,
    probs_dtype_limit,
    require_even_rows,
    require_integers,
    token_of_each_row,
    top_k_limits,
    with_spare_rows,
)

permute = declare(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *,"
    " Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False)"
    " -> (Tensor, Tensor, Tensor)",
    "rows row_probs sorted_indices",
    row_probs="probs",
    sorted_indices=torch.int32,
)
permute_grad = declare(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad,"
    " Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num,"
    " SymInt tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
    "grad_tokens grad_probs",
    grad_probs="probs_grad",
)

_Outputs = tuple[Tensor, Tensor | None, Tensor]

# The specs


def _row_count(routing_map: TensorLike, num_out_tokens: int | None, drop_and_pad: bool) -> int:
    """`num_out_tokens` is rounded down to as many rows for each token, or for each expert."""
    tokens, experts = routing_map.shape
    wanted = tokens if num_out_tokens is None else num_out_tokens
    step = experts if drop_and_pad else tokens
    count = wanted // step * step
    if not 0 < count <= tokens * experts:
        raise ValueError(f"'num_out_tokens' is {wanted}. Pass {step} to {tokens * experts}.")
    return count


def _require_valid_call(
    routing_map: TensorLike, num_out_tokens: int | None, drop_and_pad: bool
) -> None:
    """The map is [tokens, experts], and `num_out_tokens` is a count of rows that it can give."""
    if routing_map.ndim != 2 or 0 in routing_map.shape:
        raise ValueError(f"'routing_map' is {list(routing_map.shape)}. Pass [tokens, experts].")
    require_reals(routing_map=routing_map)
    _row_count(routing_map, num_out_tokens, drop_and_pad)


def _require_valid_backward(
    permuted_token_out_grad: TensorLike,
    probs_grad: TensorLike | None,
    sorted_indices: TensorLike,
    routing_map: TensorLike,
    experts_num: int,
    tokens_num: int,
    drop_and_pad: bool,
) -> None:
    """The indices are integers, with as many for each token, or for each expert if it pads."""
    require_reals(permuted_token_out_grad=permuted_token_out_grad, routing_map=routing_map)
    require_integers(sorted_indices=sorted_indices)
    experts = None if probs_grad is None else experts_num
    require_even_rows(sorted_indices.numel(), tokens_num, experts, drop_and_pad)


def _route_one_zero_column(tokens: Tensor, **call: object) -> _Outputs:
    """Work out the routing from one column of zeros, since the tokens' values do not change it."""
    rows, row_probs, sorted_indices = permute(tokens.new_zeros(tokens.shape[0], 1), **call)
    return rows.new_empty(rows.shape[0], 0), row_probs, sorted_indices


def _grad_of_one_zero_column(
    permuted_token_out_grad: Tensor, **call: object
) -> tuple[Tensor, Tensor | None]:
    """Work out the gradient of `probs` beside one column of zeros, which does not change it."""
    zeros = permuted_token_out_grad.new_zeros(permuted_token_out_grad.shape[0], 1)
    grad_tokens, grad_probs = permute_grad(zeros, **call)
    return grad_tokens.new_empty(grad_tokens.shape[0], 0), grad_probs


def samples() -> list[Call]:
    shared = {
        "tokens": leaf(6, 8),
        "routing_map": torch.rand(6, 4).argsort(1) < 2,
        "num_out_tokens": 12,
    }
    return [
        {**shared, "probs": leaf(6, 4), "drop_and_pad": False},
        {**shared, "probs": None, "drop_and_pad": True},
    ]


def _grad_samples() -> Samples:
    with torch.no_grad():
        return [
            (*permute(**call), call["routing_map"], 4, 6, call["drop_and_pad"])
            for call in samples()
        ]


permute.spec(
    """tokens: t h, routing_map: t e, probs?: t e
    -> rows: r h, row_probs?: r | same h, sorted_indices: r | same h""",
    split="h",
    linear="tokens -> rows",
    requires=_require_valid_call,
    empty=_route_one_zero_column,
    samples=samples,
)
permute_grad.spec(
    """permuted_token_out_grad: r h, probs_grad?: r, sorted_indices: r, routing_map: t e
    -> grad_tokens: t h, grad_probs?: t e | same h""",
    split="h",
    linear=["permuted_token_out_grad -> grad_tokens", "probs_grad -> grad_probs"],
    sizes={"tokens_num": "t", "experts_num": "e"},
    requires=_require_valid_backward,
    empty=_grad_of_one_zero_column,
    samples=_grad_samples,
)

# The formulas


@permute.fake
def _permute_fake(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None,
    num_out_tokens: int | None,
    drop_and_pad: bool,
) -> _Outputs:
    _require_valid_call(routing_map, num_out_tokens, drop_and_pad)
    count = _row_count(routing_map, num_out_tokens, drop_and_pad)
    row_probs = None if probs is None else probs.new_empty(count)
    rows = tokens.new_empty(count, tokens.shape[1])
    return rows, row_probs, tokens.new_empty(count, dtype=torch.int32)


@permute.formula
def _permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None,
    num_out_tokens: int | None,
    drop_and_pad: bool,
) -> _Outputs:
    count, experts = _row_count(routing_map, num_out_tokens, drop_and_pad), routing_map.shape[1]
    if drop_and_pad:
        marked_first = (routing_map.T == 0).byte().argsort(dim=1, stable=True)
        token = marked_first[:, : count // experts].flatten()
        sorted_indices = token
    else:
        token = routing_map.T.nonzero()[:, 1]
        sorted_indices = _row_of_each_slot(routing_map, token, count)
    row_probs = None
    if probs is not None:
        expert = expert_of_each_row(token, routing_map, experts, drop_and_pad)
        row_probs = with_spare_rows(
            probs.flatten().index_select(0, token * experts + expert), count
        )
    return with_spare_rows(tokens.index_select(0, token), count), row_probs, sorted_indices


def _row_of_each_slot(routing_map: Tensor, token_of_row: Tensor, slots: int) -> Tensor:
    top_k = slots // len(routing_map)
    marked = (routing_map != 0).sum(1, keepdim=True)
    if (marked > top_k).any():
        raise ValueError(
            f"{slots} rows mean up to {top_k} experts for each token, but 'routing_map' marks "
            "another number, which is larger. Pass num_out_tokens = tokens * top-k."
        )
    is_used = (torch.arange(top_k, device=marked.device) < marked).flatten()
    rows = token_of_row.argsort(stable=True)
    return rows.new_full((slots,), UNUSED).masked_scatter_(is_used, rows)


@permute_grad.formula
def _permute_grad(
    permuted_token_out_grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | None]:
    tokens, experts = routing_map.shape
    token = token_of_each_row(sorted_indices, tokens, drop_and_pad)
    grad_probs = None
    if probs_grad is not None:
        expert = expert_of_each_row(token, routing_map, experts, drop_and_pad)
        grad_probs = probs_grad.new_zeros(tokens, experts)
        grad_probs.index_put_((token, expert), probs_grad[: len(token)])
    grad_rows = upcast(permuted_token_out_grad[: len(token)])
    grad_tokens = grad_rows.new_zeros(tokens, grad_rows.shape[1]).index_add_(0, token, grad_rows)
    return grad_tokens, grad_probs


# The derivative


@permute.derivative
def _derivative(
    grad_rows: Tensor | None,
    grad_row_probs: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    drop_and_pad: bool,
    tokens_info: TensorInfo,
) -> Gradients:
    if grad_rows is None:
        assert grad_row_probs is not None  # autograd calls this with at least one gradient
        shape = sorted_indices.shape[0], tokens_info.shape[1]
        grad_rows = grad_row_probs.new_zeros(shape, dtype=tokens_info.dtype)
    tokens, experts = routing_map.shape
    grad_tokens, grad_probs = permute_grad(
        grad_rows, grad_row_probs, sorted_indices, routing_map, experts, tokens, drop_and_pad
    )
    return {"tokens": grad_tokens, "probs": grad_probs}


permute_grad.no_derivative()

# The chips

limits(
    permute,
    float_dtypes("tokens"),
    probs_dtype_limit("probs", "tokens"),
    not_empty("tokens", "routing_map"),
    MAP_DTYPE_LIMIT,
    *top_k_limits(lambda tokens, num_out_tokens, **_: (num_out_tokens or 0, tokens.shape[0])),
)
limits(
    permute_grad,
    float_dtypes("permuted_token_out_grad"),
    probs_dtype_limit("probs_grad", "permuted_token_out_grad"),
    not_empty("permuted_token_out_grad", "routing_map"),
    MAP_DTYPE_LIMIT,
    *top_k_limits(lambda sorted_indices, tokens_num, **_: (sorted_indices.numel(), tokens_num)),
)


@strict_kernel(permute)
def _leave_spare_rows_unwritten(reference: Callable[[], _Outputs]) -> _Outputs:
    rows, row_probs, sorted_indices = reference()
    used = int((sorted_indices != UNUSED).sum())
    rows[used:] = torch.nan
    if row_probs is not None:
        row_probs[used:] = torch.nan
    return rows, row_probs, sorted_indices
