"""MoE unpermute: each token gets the sum of its rows, weighted by `probs`.

The hidden dim `h` splits freely. The rows `p` split through a body: a rank combines its own rows
into a partial sum, and counts all others as dropped. The tokens `t` and their slots `m` stay
whole, since a token's rows may lie anywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from npu_sharding import Body, Form, Part, TensorInfo
from npu_sharding.library import declare

from ._chips import (
    A2_AND_A3,
    FLOAT_DTYPES,
    ONLY_950,
    Limit,
    float_dtypes,
    limits,
    not_empty,
    optional_feature,
    refused_on,
    strict_chips,
    strict_kernel,
)
from ._common import Gradients, Samples, TensorLike, invert_permutation, leaf, randn_bf16, upcast
from ._routing import TOP_K_LIMIT, add_rows, require_valid_routing, sample_routing, slot_limit

unpermute = declare(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    "y",
)
inner_unpermute = declare(
    "_npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None)"
    " -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)",
    "y saved",
)
unpermute_grad = declare(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,"
    " Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False,"
    " int[]? restore_shape=None) -> (Tensor, Tensor)",
    "grad_rows grad_probs",
)
unpermute_grad_v2 = declare(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
    " SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None)"
    " -> (Tensor, Tensor)",
    "grad_rows grad_probs",
    grad_rows="permuted_tokens_dtype",
)

#: The gradients of the rows and of `probs`.
_Grads = tuple[Tensor, Tensor | None]

# The specs of the forward ops. Two conditions apply to every case of all four ops, each on its own.
# Written out they would make eight cases of two, so each is an `amend` just above the spec.


def _has_true_restore_shape(
    restore_shape: Sequence[int] | None,
    permuted_tokens: TensorLike | None,
    grad_unpermuted_tokens: TensorLike | None = None,
) -> bool:
    """`restore_shape` ends in the hidden size. The op ignores it, so any other value passes too."""
    rows = permuted_tokens if grad_unpermuted_tokens is None else grad_unpermuted_tokens
    if not restore_shape or rows is None:
        return False
    return (restore_shape[-1],) == tuple(rows.shape[1:])


def _has_spare_rows(sorted_indices: TensorLike, permuted_tokens: TensorLike) -> bool:
    """There are more rows than slots, so the body would make row numbers that no chip takes."""
    return permuted_tokens.ndim > 0 and permuted_tokens.shape[0] > sorted_indices.numel()


def _local_row_numbers(part: Part, sorted_indices: Tensor) -> Tensor:
    """Rotate the row numbers so that this rank's come first, and all others count as dropped.

    They stay distinct, as the chips want them. One that is out of range stays as it is.
    """
    count = sorted_indices.shape[0]
    is_row = (sorted_indices >= 0) & (sorted_indices < count)
    return torch.where(is_row, (sorted_indices - part.offset("p")) % count, sorted_indices)


def _unpermute_local_rows(
    part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> Tensor:
    """Add up this rank's rows only, which gives a partial sum. It sends nothing."""
    return unpermute(permuted_tokens, _local_row_numbers(part, sorted_indices), probs)


def _unpermute_and_save_local_rows(
    part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Add up this rank's rows only, which gives a partial sum. It sends nothing."""
    return inner_unpermute(permuted_tokens, _local_row_numbers(part, sorted_indices), probs)


def _samples() -> Samples:
    return [(leaf(12, 8), sample_routing(12), leaf(6, 2)), (leaf(7, 3), sample_routing(7))]


unpermute.amend(_has_true_restore_shape, sizes={"restore_shape": "*? h"})
unpermute.amend(_has_spare_rows, body=None)
unpermute.spec(
    [
        Form(
            "permuted_tokens: p h, sorted_indices: m, probs?: t k -> y: t h | sum p",
            when={"probs": True},
        ),
        Form("permuted_tokens: p h, sorted_indices: m, probs?: t k -> y: m h | sum p"),
    ],
    split="h",
    linear=["permuted_tokens", "probs"],
    body=Body(_unpermute_local_rows, split="p"),
    requires=require_valid_routing,
    samples=_samples,
)

inner_unpermute.amend(_has_true_restore_shape, sizes={"restore_shape": "*? h"})
inner_unpermute.amend(_has_spare_rows, body=None)
inner_unpermute.spec(
    [
        Form(
            """permuted_tokens: p h, sorted_indices: m, probs?: t k
            -> y: t h | sum p, saved?: alias(permuted_tokens)""",
            when={"probs": True},
        ),
        Form(
            """permuted_tokens: p h, sorted_indices: m, probs?: t k
            -> y: m h | sum p, saved?: alias(permuted_tokens)"""
        ),
    ],
    split="h",
    linear=["permuted_tokens", "probs"],
    body=Body(_unpermute_and_save_local_rows, split="p"),
    requires=require_valid_routing,
    samples=_samples,
)

# The specs of the backward ops


def _counts_spare_rows(sorted_indices: TensorLike, permuted_tokens_size_0: int) -> bool:
    """There are more rows than slots, so the body would make row numbers that no chip takes."""
    return permuted_tokens_size_0 > sorted_indices.numel()


def _grad_v2_of_local_rows(
    part: Part,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    permuted_tokens: Tensor | None,
    permuted_tokens_size_0: int,
    permuted_tokens_dtype: torch.dtype,
) -> _Grads:
    """Differentiate this rank's rows only. It sends nothing."""
    row_numbers = _local_row_numbers(part, sorted_indices)
    slot_of_row = invert_permutation(row_numbers)[:permuted_tokens_size_0]
    if probs is None:
        grad_rows, grad_probs = grad_unpermuted_tokens.index_select(0, slot_of_row), None
    else:
        assert permuted_tokens is not None  # by `require_valid_routing`
        grad_rows, grad_probs = _grad_without_dropped_slots(
            permuted_tokens, grad_unpermuted_tokens, slot_of_row, probs
        )
    return grad_rows.to(permuted_tokens_dtype), grad_probs


def _grad_of_local_rows(
    part: Part,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    permuted_tokens: Tensor,
) -> _Grads:
    """Differentiate this rank's rows only. It sends nothing."""
    count, dtype = permuted_tokens.shape[0], permuted_tokens.dtype
    return _grad_v2_of_local_rows(
        part, grad_unpermuted_tokens, sorted_indices, probs, permuted_tokens, count, dtype
    )


def _grad_without_probs(**call: object) -> _Grads:
    """Give None for the gradient of absent `probs`, as a rank does that runs no kernel.

    The device returns a 0-dim tensor there.
    """
    return unpermute_grad(**call)[0], None


def _grad_v2_without_probs(**call: object) -> _Grads:
    """Give None for the gradient of absent `probs`, as a rank does that runs no kernel."""
    return unpermute_grad_v2(**call)[0], None


def _grad_samples() -> list[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    return [
        (randn_bf16(12, 8), randn_bf16(6, 8), sample_routing(12), randn_bf16(6, 2)),
        (randn_bf16(7, 3), randn_bf16(7, 3), sample_routing(7), None),
    ]


def _grad_v2_samples() -> Samples:
    return [
        (grad, sorted_indices, len(rows), rows.dtype, probs, False, None, rows)
        for rows, grad, sorted_indices, probs in _grad_samples()
    ]


unpermute_grad.amend(_has_true_restore_shape, sizes={"restore_shape": "*? h"})
unpermute_grad.amend(_has_spare_rows, body=None)
unpermute_grad.spec(
    [
        Form(
            """grad_unpermuted_tokens: t h, sorted_indices: m, probs?: t k, permuted_tokens?: p h
            -> grad(permuted_tokens), grad(probs)""",
            when={"probs": True},
            linear=[
                "grad_unpermuted_tokens",
                "permuted_tokens -> grad(probs)",
                "probs -> grad(permuted_tokens)",
            ],
        ),
        Form(
            """grad_unpermuted_tokens: m h, sorted_indices: m, probs?: t k, permuted_tokens?: p h
            -> grad(permuted_tokens), grad(probs)""",
            linear=["grad_unpermuted_tokens", "permuted_tokens -> grad(probs)"],
            kernel=_grad_without_probs,
        ),
    ],
    split="h",
    body=Body(_grad_of_local_rows, split="p"),
    requires=require_valid_routing,
    samples=_grad_samples,
)

unpermute_grad_v2.amend(
    _has_true_restore_shape, sizes={"permuted_tokens_size_0": "p", "restore_shape": "*? h"}
)
unpermute_grad_v2.amend(_counts_spare_rows, body=None)
unpermute_grad_v2.spec(
    [
        Form(
            """grad_unpermuted_tokens: t h, sorted_indices: m, probs?: t k, permuted_tokens?: p h
            -> grad(permuted_tokens), grad(probs)""",
            when={"probs": True},
            linear=[
                "grad_unpermuted_tokens",
                "permuted_tokens -> grad(probs)",
                "probs -> grad(permuted_tokens)",
            ],
        ),
        Form(
            """grad_unpermuted_tokens: m h, sorted_indices: m, probs?: t k, permuted_tokens?: p h
            -> grad(permuted_tokens), grad(probs)""",
            linear=["grad_unpermuted_tokens", "permuted_tokens -> grad(probs)"],
            kernel=_grad_v2_without_probs,
        ),
    ],
    split="h",
    sizes={"permuted_tokens_size_0": "p"},
    body=Body(_grad_v2_of_local_rows, split="p"),
    requires=require_valid_routing,
    samples=_grad_v2_samples,
)

# The formulas


@unpermute.formula
def _unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    slots = sorted_indices.unsqueeze(1) if probs is None else sorted_indices.reshape(probs.shape)
    return add_rows(permuted_tokens, slots, probs)


@inner_unpermute.formula
def _unpermute_and_save(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The device returns its input itself. A Python kernel may not, so this is a copy."""
    return _unpermute(permuted_tokens, sorted_indices, probs), permuted_tokens.clone()


@unpermute_grad_v2.fake
def _grad_v2_fake(
    grad_unpermuted_tokens: Tensor,
    probs: Tensor | None,
    permuted_tokens_size_0: int,
    permuted_tokens_dtype: torch.dtype,
) -> _Grads:
    shape = permuted_tokens_size_0, grad_unpermuted_tokens.shape[1]
    grad_rows = grad_unpermuted_tokens.new_empty(shape, dtype=permuted_tokens_dtype)
    return grad_rows, None if probs is None else probs.new_empty(probs.shape)


@unpermute_grad_v2.formula
def _grad_v2(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    permuted_tokens: Tensor | None,
    permuted_tokens_size_0: int,
) -> _Grads:
    slot_of_row = invert_permutation(sorted_indices)[:permuted_tokens_size_0].long()
    if probs is None:
        grad_rows, grad_probs = grad_unpermuted_tokens.index_select(0, slot_of_row), None
    else:
        assert permuted_tokens is not None  # by `require_valid_routing`
        token_of_row = slot_of_row // max(probs.shape[1], 1)
        grad_of_token = upcast(grad_unpermuted_tokens).index_select(0, token_of_row)
        dots = (grad_of_token * permuted_tokens[: len(slot_of_row)]).sum(1)
        grad_probs = dots.new_zeros(probs.numel()).index_copy_(0, slot_of_row, dots)
        grad_probs = grad_probs.view(probs.shape)
        grad_rows = grad_of_token.mul_(probs.flatten()[slot_of_row].unsqueeze(1))
    spare_rows = permuted_tokens_size_0 - len(slot_of_row)  # no slot points at these
    if spare_rows:
        grad_rows = F.pad(grad_rows, (0, 0, 0, spare_rows))
    return grad_rows, grad_probs


@unpermute_grad.formula
def _grad(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    permuted_tokens: Tensor,
) -> _Grads:
    count = permuted_tokens.shape[0]
    return _grad_v2(grad_unpermuted_tokens, sorted_indices, probs, permuted_tokens, count)


# The derivatives


def _derivative(
    grad_y: Tensor,
    permuted_tokens: Tensor | None,
    permuted_tokens_info: TensorInfo,
    sorted_indices: Tensor,
    probs: Tensor | None,
) -> Gradients:
    if unpermute_grad_v2.op is None:
        grad_rows, grad_probs = unpermute_grad(permuted_tokens, grad_y, sorted_indices, probs)
    else:
        count, dtype = permuted_tokens_info.shape[0], permuted_tokens_info.dtype
        grad_rows, grad_probs = unpermute_grad_v2(
            grad_y, sorted_indices, count, dtype, probs, permuted_tokens=permuted_tokens
        )
    return {"permuted_tokens": grad_rows, "probs": None if probs is None else grad_probs}


def _backward_needs_rows(probs: Tensor | None) -> bool:
    """Only the gradient of `probs` reads the rows, but some backward ops want them all the same.

    A traced graph saves them, as on the device, since it may be cached and run for another chip.
    """
    if probs is not None or unpermute_grad_v2.op is None or get_proxy_mode() is not None:
        return True
    return strict_chips.get(unpermute_grad_v2.name) == "950"


unpermute.derivative(_derivative, save_if={"permuted_tokens": _backward_needs_rows})


@inner_unpermute.derivative
def _inner_derivative(
    grad_y: Tensor,
    saved: Tensor | None,
    permuted_tokens_info: TensorInfo,
    sorted_indices: Tensor,
    probs: Tensor | None,
) -> Gradients:
    """It saves what the kernel chose to: without `probs`, A2 and A3 need no rows."""
    return _derivative(grad_y, saved, permuted_tokens_info, sorted_indices, probs)


unpermute_grad.no_derivative()
unpermute_grad_v2.no_derivative()

# The chips


def _is_permutation(sorted_indices: TensorLike) -> bool:
    if not isinstance(sorted_indices, Tensor):
        return True
    rows = sorted_indices.flatten().sort().values
    return bool((rows == torch.arange(len(rows), device=rows.device)).all())


def _has_no_negative_index(sorted_indices: TensorLike) -> bool:
    return not isinstance(sorted_indices, Tensor) or bool((sorted_indices >= 0).all())


_EACH_ONCE = "sorted_indices that hold each number below their length once"
limits(
    [unpermute, inner_unpermute],
    float_dtypes("permuted_tokens", "probs"),
    Limit("no negative index: it would read outside the rows", _has_no_negative_index),
    not_empty("permuted_tokens", "sorted_indices", "probs"),
    TOP_K_LIMIT,
    slot_limit("sorted_indices"),
    Limit(_EACH_ONCE, _is_permutation, manual_only=True),
)
limits(
    [unpermute_grad, unpermute_grad_v2],
    float_dtypes("grad_unpermuted_tokens", "probs"),
    *refused_on(A2_AND_A3, not_empty("grad_unpermuted_tokens", "sorted_indices", "probs")),
    *refused_on(A2_AND_A3, TOP_K_LIMIT),
    slot_limit("sorted_indices"),
    Limit(f"{_EACH_ONCE}: it would give a wrong gradient for others", _is_permutation),
)
limits(
    unpermute_grad,
    Limit(
        "at least one row", lambda permuted_tokens: permuted_tokens.shape[0] > 0, manual_only=True
    ),
    float_dtypes("permuted_tokens"),
    Limit(
        "no dropped slots: a row for each index",
        lambda permuted_tokens, sorted_indices: permuted_tokens.shape[0] == sorted_indices.shape[0],
        ONLY_950,
    ),
)
limits(
    unpermute_grad_v2,
    Limit(
        "at least one row",
        lambda permuted_tokens_size_0: permuted_tokens_size_0 > 0,
        manual_only=True,
    ),
    Limit(
        "fp16, bf16 or fp32", lambda permuted_tokens_dtype: permuted_tokens_dtype in FLOAT_DTYPES
    ),
    Limit(
        "'permuted_tokens', also without 'probs'",
        lambda permuted_tokens: permuted_tokens is not None,
        ONLY_950,
    ),
    Limit(
        "no dropped slots: a row for each index",
        lambda permuted_tokens_size_0, sorted_indices: (
            permuted_tokens_size_0 == sorted_indices.shape[0]
        ),
        ONLY_950,
    ),
)
optional_feature(
    unpermute_grad_v2,
    "a call without 'permuted_tokens'",
    lambda permuted_tokens: permuted_tokens is None,
    cann=(9, 1),
    chips=A2_AND_A3,
)


@strict_kernel(inner_unpermute, chips=A2_AND_A3)
def _save_no_rows_without_probs(
    reference: Callable[[], tuple[Tensor, Tensor]], probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    y, saved = reference()
    return y, None if probs is None else saved


@strict_kernel(unpermute_grad, unpermute_grad_v2)
def _leave_spare_rows_unwritten(
    reference: Callable[[], _Grads], grad_unpermuted_tokens: Tensor, sorted_indices: Tensor
) -> _Grads:
    """Without `probs`, their gradient is a 0-dim tensor, which is unwritten too."""
    grad_rows, grad_probs = reference()
    grad_rows[len(sorted_indices) :] = torch.nan
    if grad_probs is None:
        grad_probs = grad_unpermuted_tokens.new_full((), torch.nan)
    return grad_rows, grad_probs


def _grad_without_dropped_slots(
    rows: Tensor, grad: Tensor, slot_of_row: Tensor, probs: Tensor
) -> _Grads:
    """Return the gradients of some rows by a call that drops no slot, since 950 refuses that.

    Each row becomes a token of its own, with one expert.
    """
    identity = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    weights = probs.flatten().index_select(0, slot_of_row).unsqueeze(1)
    grad_of_token = grad.index_select(0, slot_of_row // probs.shape[1])
    grad_rows, grad_weights = unpermute_grad(rows, grad_of_token, identity, weights)
    zeros = probs.new_zeros(probs.numel())
    grad_probs = zeros.index_copy(0, slot_of_row.long(), grad_weights.flatten())
    return grad_rows, grad_probs.view(probs.shape)
