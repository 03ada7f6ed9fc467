"""MoE unpermute: each token gets the sum of its rows, weighted by `probs`.

The hidden dim `h` splits freely. The rows `p` split through a body: a rank combines its own rows
into a partial sum, and counts all others as dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from ._common import blank, leaf, like, wide
from ._routing import add_rows, check_routing, inverse, sample_routing

_OPTIONS = "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None"
unpermute = declare(
    f"npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, {_OPTIONS}) -> Tensor",
    "y",
)
inner_unpermute = declare(
    f"_npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, {_OPTIONS})"
    " -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)",
    "y saved",
)
unpermute_grad = declare(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,"
    f" Tensor sorted_indices, {_OPTIONS}) -> (Tensor, Tensor)",
    "grad_rows grad_probs",
)
unpermute_grad_v2 = declare(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
    f" SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, {_OPTIONS},"
    " Tensor? permuted_tokens=None) -> (Tensor, Tensor)",
    "grad_rows grad_probs",
)


def _forward_form(saved: str, body: Any) -> Any:
    def form(
        permuted_tokens: Any, sorted_indices: Any, probs: Any, padded_mode: bool, restore_shape: Any
    ) -> Form:
        check_routing(permuted_tokens, sorted_indices, probs and probs.shape, padded_mode)
        tokens = "m" if probs is None else "t"
        by_rows = permuted_tokens.shape[0] <= sorted_indices.shape[0]
        return Form(
            f"permuted_tokens: p h, sorted_indices: m, probs?: t k -> y: {tokens} h | sum p{saved}",
            split="h",
            linear=["permuted_tokens", "probs"],
            sizes=_local_restore_shape(restore_shape, permuted_tokens),
            body=Body(body, split="p") if by_rows else None,
        )

    return form


def _grad_form(
    grad_unpermuted_tokens: Any,
    sorted_indices: Any,
    probs: Any,
    padded_mode: bool,
    restore_shape: Any,
    permuted_tokens: Any,
    permuted_tokens_size_0: int | None = None,
) -> Form:
    _check_grad(grad_unpermuted_tokens, sorted_indices, probs, padded_mode, permuted_tokens)
    sizes = _local_restore_shape(restore_shape, grad_unpermuted_tokens)
    if permuted_tokens_size_0 is not None:
        sizes["permuted_tokens_size_0"] = "p"
    rows = permuted_tokens.shape[0] if permuted_tokens else permuted_tokens_size_0
    return Form(
        "grad_unpermuted_tokens: t h, sorted_indices: m, probs?: t k, permuted_tokens?: p h"
        " -> grad(permuted_tokens), grad(probs)",
        split="h",
        linear=[
            "grad_unpermuted_tokens",
            "permuted_tokens -> grad(probs)",
            "probs -> grad(permuted_tokens)",
        ],
        sizes=sizes,
        body=Body(_own_rows_grad, split="p") if rows <= sorted_indices.shape[0] else None,
    )


def _local_restore_shape(restore_shape: Sequence[int] | None, rows: Any) -> dict[str, str]:
    """The kernel ignores this argument, so any value passes; a true shape is made local."""
    return {"restore_shape": "*r h"} if restore_shape and restore_shape[-1] == rows.shape[1] else {}


def _own_slots(part: Part, sorted_indices: Tensor) -> Tensor:
    """Rotate the row numbers so that this rank's come first. They stay distinct, as they must."""
    return (sorted_indices - part.offset("p")) % sorted_indices.shape[0]


def _own_rows(part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    return unpermute(permuted_tokens, _own_slots(part, sorted_indices), probs)


def _own_rows_saved(part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    return inner_unpermute(permuted_tokens, _own_slots(part, sorted_indices), probs)


def _own_rows_grad(
    part: Part,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Any,
    permuted_tokens: Any,
    permuted_tokens_size_0: int = 0,
    permuted_tokens_dtype: torch.dtype | None = None,
) -> Any:
    slots = _own_slots(part, sorted_indices)
    if probs is not None:
        return kept_rows_grad(permuted_tokens, grad_unpermuted_tokens, slots, probs)
    rows = permuted_tokens_size_0 or permuted_tokens.shape[0]
    grad = grad_unpermuted_tokens.index_select(0, inverse(slots)[:rows])
    return grad.to(permuted_tokens_dtype or permuted_tokens.dtype), None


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
    grad_probs = probs.new_zeros(probs.numel()).index_copy(0, slot, grad_weights.flatten())
    return grad_rows, grad_probs.view(probs.shape)


def _samples() -> list[Any]:
    return [(leaf(12, 8), sample_routing(12), leaf(6, 2)), (leaf(5, 3), sample_routing(7))]


def _grad_samples() -> list[Any]:
    return [
        (torch.randn(12, 8), torch.randn(6, 8), sample_routing(12), torch.randn(6, 2)),
        (torch.randn(7, 3), torch.randn(7, 3), sample_routing(7), None),
    ]


def _grad_v2_samples() -> list[Any]:
    calls = [
        (grad, indices, len(rows), rows.dtype, probs, False, None, rows)
        for rows, grad, indices, probs in _grad_samples()
    ]
    return [*calls, calls[-1][:4]]


unpermute.spec(_forward_form("", _own_rows), samples=_samples)
inner_unpermute.spec(
    _forward_form(", saved?: alias(permuted_tokens)", _own_rows_saved), samples=_samples
)
unpermute_grad.spec(_grad_form, samples=_grad_samples)
unpermute_grad_v2.spec(_grad_form, samples=_grad_v2_samples)


def _slots(rows: Tensor, sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool) -> Tensor:
    check_routing(rows, sorted_indices, None if probs is None else probs.shape, padded_mode)
    return sorted_indices.unsqueeze(1) if probs is None else sorted_indices.reshape(probs.shape)


@unpermute.reference
def _unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any, padded_mode: bool
) -> Tensor:
    slots = _slots(permuted_tokens, sorted_indices, probs, padded_mode)
    return like(add_rows(permuted_tokens, slots, probs), permuted_tokens)


@unpermute.fake
def _unpermute_fake(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any, padded_mode: bool
) -> Tensor:
    slots = _slots(permuted_tokens, sorted_indices, probs, padded_mode)
    return permuted_tokens.new_empty(slots.shape[0], permuted_tokens.shape[1])


def _with_saved_rows(kernel: Any) -> Any:
    """The device returns its input itself. A Python kernel may not, so this is a copy."""

    def run(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any, padded_mode: bool) -> Any:
        y = kernel(permuted_tokens, sorted_indices, probs, padded_mode)
        return y, permuted_tokens.clone(memory_format=torch.contiguous_format)

    return run


inner_unpermute.reference(_with_saved_rows(_unpermute))
inner_unpermute.fake(_with_saved_rows(_unpermute_fake))


def _check_grad(grad: Any, sorted_indices: Any, probs: Any, padded_mode: bool, rows: Any) -> None:
    top_k = 1 if probs is None else probs.shape[-1]
    check_routing(grad, sorted_indices, (grad.shape[0], top_k), padded_mode)
    if probs is not None and rows is None:
        raise ValueError("the gradient of 'probs' needs 'permuted_tokens'. Pass it.")


@unpermute_grad.reference
@unpermute_grad_v2.reference
def _grad(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Any,
    padded_mode: bool,
    permuted_tokens: Any,
    permuted_tokens_size_0: int | None = None,
    permuted_tokens_dtype: torch.dtype | None = None,
) -> Any:
    grad = grad_unpermuted_tokens
    _check_grad(grad, sorted_indices, probs, padded_mode, permuted_tokens)
    rows = len(permuted_tokens) if permuted_tokens_size_0 is None else permuted_tokens_size_0
    dtype = permuted_tokens_dtype or permuted_tokens.dtype
    slot = inverse(sorted_indices)[:rows]
    unused = (0, 0, 0, rows - len(slot))  # rows that no slot points at
    if probs is None:
        grad_rows, grad_probs = grad.index_select(0, slot), None
    else:
        spread = wide(grad).index_select(0, slot // max(probs.shape[1], 1))
        dots = (spread * permuted_tokens[: len(slot)]).sum(1)
        grad_probs = like(dots.new_zeros(probs.numel()).index_copy_(0, slot, dots), probs).view(
            probs.shape
        )
        grad_rows = spread.mul_(probs.flatten()[slot].unsqueeze(1))
    grad_rows = grad_rows.to(dtype)
    return torch.nn.functional.pad(grad_rows, unused) if unused[3] else grad_rows, grad_probs


@unpermute_grad.fake
@unpermute_grad_v2.fake
def _grad_fake(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Any,
    padded_mode: bool,
    permuted_tokens: Any,
    permuted_tokens_size_0: int | None = None,
    permuted_tokens_dtype: torch.dtype | None = None,
) -> Any:
    grad = grad_unpermuted_tokens
    _check_grad(grad, sorted_indices, probs, padded_mode, permuted_tokens)
    rows = permuted_tokens.shape[0] if permuted_tokens_size_0 is None else permuted_tokens_size_0
    dtype = permuted_tokens_dtype or permuted_tokens.dtype
    return grad.new_empty(rows, grad.shape[1], dtype=dtype), None if probs is None else blank(probs)


@unpermute.derivative
@inner_unpermute.derivative
def _derivative(grad_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    rows = permuted_tokens
    if unpermute_grad_v2.op is None:
        grads = unpermute_grad(rows, grad_y, sorted_indices, probs)
    else:
        needed = None if probs is None else rows
        grads = unpermute_grad_v2(
            grad_y, sorted_indices, rows.shape[0], rows.dtype, probs, permuted_tokens=needed
        )
    return {"permuted_tokens": grads[0], "probs": None if probs is None else grads[1]}


unpermute_grad.no_derivative()
unpermute_grad_v2.no_derivative()
