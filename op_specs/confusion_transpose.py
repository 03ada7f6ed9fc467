"""A permute and a reshape in one op. `transpose_first` says which of the two comes first.

The pattern depends on the call: the reshape's two shapes are written as products of the same
factors. A factor splits if it leads a dim of the result, so that the result is an ordinary shard.
`shape` holds global sizes, and each rank gets its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from npu_sharding import Form, TensorInfo
from npu_sharding.library import declare

from ._chips import A2_AND_A3, FLOAT_DTYPES, ONLY_950, Limit, limits, refused_on
from ._common import Gradients, TensorLike, is_float

T = TypeVar("T")
#: For each dim of a tensor, the names and numbers whose product is its size.
Dims = list[list[str | int]]

confusion_transpose = declare(
    "npu_confusion_transpose(Tensor input, int[] perm, int[] shape, bool transpose_first)"
    " -> Tensor",
    "y",
)
# It gets the forward op's `perm`, the shape of its input, and the opposite of its order.
confusion_transpose_backward = declare(
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape,"
    " bool transpose_first) -> Tensor",
    "dx",
)

# The specs


def _permuted(items: Sequence[T], perm: Sequence[int]) -> list[T]:
    return [items[dim] for dim in perm]


def _inverse(perm: Sequence[int]) -> list[int]:
    return [perm.index(dim) for dim in range(len(perm))]


def _require_fit(
    name: str, tensor: TensorLike, perm: list[int], shape: list[int], transpose_first: bool
) -> None:
    ndim, owner = (tensor.ndim, name) if transpose_first else (len(shape), "shape")
    if sorted(perm) != list(range(ndim)):
        raise ValueError(
            f"'perm' is {list(perm)}, and '{owner}' has {ndim} dims. Name each of them once, "
            "counting from 0."
        )
    if any(size < 0 for size in shape) or math.prod(shape) != tensor.numel():
        raise ValueError(
            f"'shape' is {list(shape)}, and '{name}' is {list(tensor.shape)}. Pass sizes with the "
            "same product, and no -1. For a DTensor, they are the global ones."
        )


def _require_valid_call(
    input: TensorLike, perm: list[int], shape: list[int], transpose_first: bool
) -> None:
    """`perm` names each dim once, and `shape` has as many elements as the input."""
    _require_fit("input", input, perm, shape, transpose_first)


def _require_valid_backward_call(
    grad: TensorLike, perm: list[int], shape: list[int], transpose_first: bool
) -> None:
    """`perm` names each dim once, and `shape` has as many elements as the gradient."""
    _require_fit("grad", grad, perm, shape, transpose_first)


def _common_factors(before: Sequence[int], after: Sequence[int]) -> tuple[Dims, Dims]:
    """Write the two shapes of a reshape with the factors that they have in common.

    [4, 6] and [8, 3] give `d0 (d1 d2)` and `(d0 d1) d2`. What has no counterpart stays a number:
    [4, 6] and [6, 4] give `(d0 2) 6` and `(d0 3) 4`.
    """
    old: Dims = [[] for _ in before]
    new: Dims = [[] for _ in after]
    old_left, new_left = [int(size) for size in before], [int(size) for size in after]
    i = j = names = 0
    while i < len(old) and j < len(new) and 0 not in old_left:
        common = math.gcd(old_left[i], new_left[j])
        if common > 1 or old_left[i] == new_left[j]:
            old[i].append(f"d{names}")
            new[j].append(f"d{names}")
            names += 1
            old_left[i] //= common
            new_left[j] //= common
        if old_left[i] > 1 and new_left[j] > 1:
            # Rows of one shape end inside rows of the other. Go on where both end together.
            old_product, new_product = old_left[i], new_left[j]
            while old_product != new_product:
                if old_product < new_product:
                    i += 1
                    old_product *= old_left[i]
                else:
                    j += 1
                    new_product *= new_left[j]
            i, j = i + 1, j + 1
            continue
        if old_left[i] == 1:
            i += 1
        if new_left[j] == 1:
            j += 1
    for factors, left in zip(old + new, old_left + new_left, strict=True):
        if left != 1 or not factors:
            factors.append(left)
    return old, new


def _text(dims: Dims) -> str:
    words = []
    for factors in dims:
        word = " ".join(map(str, factors))
        words.append(word if len(factors) == 1 else f"({word})")
    return " ".join(words)


def _dims(
    input: TensorLike, perm: list[int], shape: list[int], transpose_first: bool
) -> tuple[Dims, Dims, Dims]:
    """Return the dims of the forward op's input, of its `shape` and of its result."""
    if transpose_first:
        old, new = _common_factors(_permuted(input.shape, perm), shape)
        return _permuted(old, _inverse(perm)), new, new
    old, new = _common_factors(input.shape, shape)
    return old, new, _permuted(new, perm)


def _form(name: str, tensor: TensorLike, dims: Dims, shape: Dims, result: Dims) -> Form:
    return Form(
        f"{name}: {_text(dims)} -> y: {_text(result)}",
        split=" ".join(factors[0] for factors in result if isinstance(factors[0], str)),
        linear=name if is_float(tensor.dtype) else "",
        sizes={"shape": _text(shape)},
    )


def _pattern(input: TensorLike, perm: list[int], shape: list[int], transpose_first: bool) -> Form:
    """A dim splits if its shards are shards of one dim of the result."""
    return _form("input", input, *_dims(input, perm, shape, transpose_first))


def _as_forward_call(
    perm: list[int], shape: list[int], transpose_first: bool
) -> tuple[list[int], list[int], bool]:
    """Return the arguments with which the forward op does what the backward op does with these."""
    return _inverse(perm), shape if transpose_first else _permuted(shape, perm), transpose_first


def _backward_pattern(
    grad: TensorLike, perm: list[int], shape: list[int], transpose_first: bool
) -> Form:
    """A dim splits if its shards are shards of one dim of the result."""
    dims, _, result = _dims(grad, *_as_forward_call(perm, shape, transpose_first))
    return _form("grad", grad, dims, result, result)


def _empty_result(
    input: Tensor, perm: list[int], shape: list[int], transpose_first: bool
) -> Tensor:
    """Allocate the result, which is all that an empty shard needs."""
    _require_valid_call(input, perm, shape, transpose_first)
    return input.new_empty(shape if transpose_first else _permuted(shape, perm))


def _empty_gradient(
    grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool
) -> Tensor:
    """Allocate the result, which is all that an empty shard needs."""
    _require_valid_backward_call(grad, perm, shape, transpose_first)
    return grad.new_empty(shape)


# The samples take attention's heads apart, and put them together.
confusion_transpose.spec(
    _pattern,
    requires=_require_valid_call,
    empty=_empty_result,
    samples=lambda: [
        (torch.randn(5, 8, requires_grad=True), [1, 0, 2], [5, 4, 2], False),
        (torch.randn(4, 5, 2, requires_grad=True), [1, 0, 2], [5, 8], True),
    ],
)
confusion_transpose_backward.spec(
    _backward_pattern,
    requires=_require_valid_backward_call,
    empty=_empty_gradient,
    samples=lambda: [
        (torch.randn(4, 5, 2), [1, 0, 2], [5, 8], True),
        (torch.randn(5, 8), [1, 0, 2], [4, 5, 2], False),
    ],
)

# The formulas. They do without `formula`, which would work out the pattern in every call.


@confusion_transpose.reference
def _forward(input: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    _require_valid_call(input, perm, shape, transpose_first)
    if transpose_first:
        return input.permute(perm).clone(memory_format=torch.contiguous_format).view(shape)
    return input.reshape(shape).permute(perm).clone(memory_format=torch.contiguous_format)


@confusion_transpose_backward.reference
def _backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    _require_valid_backward_call(grad, perm, shape, transpose_first)
    return _forward(grad, *_as_forward_call(perm, shape, transpose_first))


confusion_transpose.fake(_empty_result)
confusion_transpose_backward.fake(_empty_gradient)

# The derivative


@confusion_transpose.derivative
def _derivative(
    grad_y: Tensor, input_info: TensorInfo, perm: list[int], transpose_first: bool
) -> Gradients:
    grad = confusion_transpose_backward(grad_y, perm, input_info.shape, not transpose_first)
    return {"input": grad}


confusion_transpose_backward.no_derivative()

# The chips


def _has_chips_dtype(input: TensorLike | None = None, grad: TensorLike | None = None) -> bool:
    dtype = next(tensor.dtype for tensor in (input, grad) if tensor is not None)
    if dtype.is_floating_point:
        return dtype in FLOAT_DTYPES
    return not dtype.is_complex and dtype != torch.bool


def _is_not_bf16(input: TensorLike | None = None, grad: TensorLike | None = None) -> bool:
    return all(tensor is None or tensor.dtype != torch.bfloat16 for tensor in (input, grad))


limits(
    [confusion_transpose, confusion_transpose_backward],
    *refused_on(ONLY_950, Limit("fp16, bf16, fp32 or integers", _has_chips_dtype)),
    Limit("no bf16", _is_not_bf16, A2_AND_A3, manual_only=True),
)
