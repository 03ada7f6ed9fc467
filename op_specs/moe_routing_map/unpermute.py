"""MoE unpermute by a routing map: each token gets the sum of its rows, weighted by `probs`.

The rows `r` are ordered by expert `e`, then by token `t`. That order is global, so only the hidden
dim `h` splits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_sharding.library import declare

from .._chips import float_dtypes, limits, not_empty, strict_kernel, unwritten
from .._common import Call, Gradients, Samples, TensorLike, leaf, require_reals, upcast
from .permute import permute
from .permute import samples as permute_samples
from .rows import (
    MAP_DTYPE_LIMIT,
    UNUSED,
    checked_inverse,
    expert_of_each_row,
    probs_dtype_limit,
    require_even_rows,
    require_integers,
    token_of_each_row,
    top_k_limits,
    with_spare_rows,
)

unpermute = declare(
    "npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices,"
    " int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None,"
    " bool drop_and_pad=False) -> Tensor",
    "y",
)
inner_unpermute = declare(
    "_npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices,"
    " int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None,"
    " bool drop_and_pad=False) -> (Tensor, Tensor, Tensor, Tensor)",
    "y out_index token_ids row_probs",
    out_index=torch.int32,
    token_ids=torch.int32,
    row_probs="probs",
)
unpermute_grad = declare(
    "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, Tensor out_index,"
    " Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, Tensor? probs,"
    " bool drop_and_pad, int[] restore_shape) -> (Tensor, Tensor)",
    "grad_rows grad_probs",
    grad_probs="unpermuted_tokens_grad",
)

_InnerOutputs = tuple[Tensor, Tensor, Tensor, Tensor | None]

# The specs


def _require_rows_fit(
    rows: int,
    permuted_tokens: TensorLike | None,
    probs: TensorLike | None,
    routing_map: TensorLike | None,
    restore_shape: Sequence[int],
    drop_and_pad: bool,
) -> None:
    if probs is not None and routing_map is None and not drop_and_pad:
        raise ValueError("'probs' needs 'routing_map' to find each row's expert. Pass it.")
    if probs is not None and permuted_tokens is None:
        raise ValueError("the gradient of 'probs' needs 'permuted_tokens'. Pass it.")
    if len(restore_shape) != 2 or min(restore_shape) < 0:
        raise ValueError(f"'restore_shape' is {list(restore_shape)}. Pass [tokens, hidden].")
    experts = probs.shape[1] if probs is not None and probs.ndim == 2 else None
    require_even_rows(rows, restore_shape[0], experts, drop_and_pad)


def _require_valid_call(
    permuted_tokens: TensorLike,
    sorted_indices: TensorLike,
    restore_shape: Sequence[int],
    probs: TensorLike | None,
    routing_map: TensorLike | None,
    drop_and_pad: bool,
) -> None:
    """The indices are integers, with as many for each token, or for each expert if it pads."""
    require_reals(permuted_tokens=permuted_tokens, probs=probs, routing_map=routing_map)
    require_integers(sorted_indices=sorted_indices)
    rows = sorted_indices.numel()
    _require_rows_fit(rows, permuted_tokens, probs, routing_map, restore_shape, drop_and_pad)


def _require_valid_backward(
    unpermuted_tokens_grad: TensorLike,
    out_index: TensorLike,
    permuted_token_id: TensorLike,
    routing_map: TensorLike | None,
    permuted_tokens: TensorLike | None,
    probs: TensorLike | None,
    drop_and_pad: bool,
    restore_shape: Sequence[int],
) -> None:
    """The indices are as for the forward op, and `probs` comes with `permuted_tokens`."""
    require_reals(
        permuted_tokens=permuted_tokens,
        unpermuted_tokens_grad=unpermuted_tokens_grad,
        probs=probs,
        routing_map=routing_map,
    )
    require_integers(out_index=out_index, permuted_token_id=permuted_token_id)
    rows = out_index.numel()
    _require_rows_fit(rows, permuted_tokens, probs, routing_map, restore_shape, drop_and_pad)


def _route_one_zero_column(
    permuted_tokens: Tensor, sorted_indices: Tensor, restore_shape: Sequence[int], **call: object
) -> _InnerOutputs:
    """Work out the routing from one column of zeros, since the rows' values do not change it."""
    zeros = permuted_tokens.new_zeros(permuted_tokens.shape[0], 1)
    y, *routing = inner_unpermute(zeros, sorted_indices, [restore_shape[0], 1], **call)
    return y.new_empty(y.shape[0], 0), *routing


def _samples() -> list[Call]:
    """No token has two padded rows, since the device may order those either way."""
    routed = permute_samples()[0]
    with torch.no_grad():
        _, _, row_of_slot = permute(**routed)
    shared = {"restore_shape": [6, 8], "routing_map": routed["routing_map"], "probs": leaf(6, 4)}
    token_of_row = torch.randperm(6).int()[:4]
    padded = {"permuted_tokens": leaf(4, 8), "sorted_indices": token_of_row, "drop_and_pad": True}
    exact = {"permuted_tokens": leaf(12, 8), "sorted_indices": row_of_slot, "drop_and_pad": False}
    return [shared | padded, shared | exact]


def _grad_samples() -> Samples:
    with torch.no_grad():
        return [_backward_arguments(leaf(6, 8), **call) for call in _samples()]


unpermute.spec(
    "permuted_tokens: r h, sorted_indices: r, probs?: t e, routing_map?: t e -> y: t h",
    split="h",
    linear=["permuted_tokens", "probs"],
    sizes={"restore_shape": "t h"},
    requires=_require_valid_call,
    samples=_samples,
)
inner_unpermute.spec(
    """permuted_tokens: r h, sorted_indices: r, probs?: t e, routing_map?: t e
    -> y: t h, out_index: r | same h, token_ids: r | same h, row_probs?: r | same h""",
    split="h",
    linear=["permuted_tokens -> y", "probs -> y row_probs"],
    sizes={"restore_shape": "t h"},
    requires=_require_valid_call,
    empty=_route_one_zero_column,
    samples=lambda: _samples()[:1],  # on the other, the chips leave the indices unwritten
)
unpermute_grad.spec(
    """unpermuted_tokens_grad: t h, out_index: r, permuted_token_id: r, routing_map?: t e,
    permuted_tokens?: r h, probs?: t e -> grad_rows: r h, grad(probs)""",
    split="h",
    linear=["unpermuted_tokens_grad", "permuted_tokens -> grad(probs)", "probs -> grad_rows"],
    sizes={"restore_shape": "t h"},
    requires=_require_valid_backward,
    samples=_grad_samples,
)

# The formulas


@inner_unpermute.formula
def _inner_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> _InnerOutputs:
    """The last result lies row by row with `drop_and_pad`, and otherwise token by token."""
    token = token_of_each_row(sorted_indices, restore_shape[0], drop_and_pad)
    rows = upcast(permuted_tokens[: len(token)])
    row_probs = None
    if probs is not None:
        expert = expert_of_each_row(token, routing_map, probs.shape[1], drop_and_pad)
        row_probs = probs[token, expert]
        rows = rows * row_probs.unsqueeze(1)
        if not drop_and_pad:
            row_of_slot = sorted_indices.masked_fill(sorted_indices == UNUSED, len(token))
            row_probs = with_spare_rows(row_probs, len(token) + 1)[row_of_slot]
    y = rows.new_zeros(restore_shape).index_add_(0, token, rows)
    token_ids, out_index = sorted_indices.sort(stable=True)
    return y, out_index, token_ids, row_probs


@unpermute.formula
def _unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Tensor:
    return _inner_unpermute(
        permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    )[0]


@unpermute_grad.formula
def _unpermute_grad(
    unpermuted_tokens_grad: Tensor,
    out_index: Tensor,
    permuted_token_id: Tensor,
    routing_map: Tensor | None,
    permuted_tokens: Tensor | None,
    probs: Tensor | None,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | None]:
    sorted_indices = permuted_token_id[checked_inverse(out_index)] if drop_and_pad else out_index
    token = token_of_each_row(sorted_indices, len(unpermuted_tokens_grad), drop_and_pad)
    grad_of_token = upcast(unpermuted_tokens_grad)[token]
    if probs is None:
        return with_spare_rows(grad_of_token, len(out_index)), None
    assert permuted_tokens is not None  # by `_require_valid_backward`
    expert = expert_of_each_row(token, routing_map, probs.shape[1], drop_and_pad)
    dots = (grad_of_token * permuted_tokens[: len(token)]).sum(1)
    grad_probs = dots.new_zeros(probs.shape).index_put_((token, expert), dots, accumulate=True)
    grad_rows = grad_of_token * probs[token, expert].unsqueeze(1)
    return with_spare_rows(grad_rows, len(out_index)), grad_probs


# The derivative


def _backward_arguments(
    grad: Tensor,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> tuple[object, ...]:
    """With `drop_and_pad`, the backward op takes two outputs that only the inner op returns."""
    out_index = token_ids = sorted_indices
    if drop_and_pad:
        _, out_index, token_ids, _ = inner_unpermute(
            permuted_tokens, sorted_indices, restore_shape, drop_and_pad=True
        )
    tensors = grad, out_index, token_ids, routing_map, permuted_tokens, probs
    return *tensors, drop_and_pad, restore_shape


@unpermute.derivative
@inner_unpermute.derivative
def _derivative(
    grad_y: Tensor,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Gradients:
    arguments = _backward_arguments(
        grad_y, permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    )
    grad_rows, grad_probs = unpermute_grad(*arguments)
    return {"permuted_tokens": grad_rows, "probs": grad_probs}


unpermute_grad.no_derivative()

# The chips

limits(
    [unpermute, inner_unpermute],
    float_dtypes("permuted_tokens"),
    not_empty("permuted_tokens", "routing_map"),
    MAP_DTYPE_LIMIT,
    *top_k_limits(
        lambda sorted_indices, restore_shape, **_: (sorted_indices.numel(), restore_shape[0])
    ),
)
limits(
    unpermute_grad,
    float_dtypes("unpermuted_tokens_grad"),
    probs_dtype_limit("probs", "unpermuted_tokens_grad"),
    not_empty("unpermuted_tokens_grad", "routing_map"),
    MAP_DTYPE_LIMIT,
    *top_k_limits(lambda out_index, restore_shape, **_: (out_index.numel(), restore_shape[0])),
)


@strict_kernel(inner_unpermute)
def _write_indices_only_if_padding(
    reference: Callable[[], _InnerOutputs], drop_and_pad: bool
) -> _InnerOutputs:
    y, out_index, token_ids, row_probs = reference()
    if drop_and_pad:
        return y, out_index, token_ids, row_probs
    return y, unwritten(out_index), unwritten(token_ids), row_probs
