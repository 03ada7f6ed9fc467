"""Casts. Every dim splits, and a cast between float types passes a partial sum on, as torch's does.

torch_npu's own type codes, some of which pack two elements into a byte, are not covered.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_sharding import Form, TensorInfo
from npu_sharding.library import declare

from ._chips import strict_kernel
from ._common import DTYPES, Gradients, Samples, TensorLike, is_float, leaf, randn_bf16


def _target_dtype(dtype: torch.dtype | int) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in DTYPES:
        raise NotImplementedError("the reference of the casts covers torch's own dtypes only.")
    return DTYPES[dtype]


cast = declare(
    "npu_dtype_cast(Tensor input, int dtype, int? input_dtype=None) -> Tensor", "y", y=_target_dtype
)
inner_cast = declare(
    "_npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor", "y", y=_target_dtype
)
cast_backward = declare(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None,"
    " int? input_dtype=None) -> Tensor",
    "dx",
    dx=_target_dtype,
)
inner_cast_backward = declare(
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", "dx", dx=_target_dtype
)
cast_into = declare("npu_dtype_cast_(Tensor(a!) input, Tensor src) -> Tensor(a!)", "y")

# The specs


def _has_vendor_dtype(
    dtype: torch.dtype | int, input_dtype: int | None = None, grad_dtype: int | None = None
) -> str | None:
    """A dtype is given by one of torch_npu's own codes."""
    for code in (dtype, input_dtype, grad_dtype):
        if isinstance(code, torch.dtype) or code is None:
            continue
        if code not in DTYPES:
            return "types beyond torch's own dtypes"
    return None


def _casts_float_input(input: TensorLike, dtype: torch.dtype | int) -> bool:
    """The cast is from one float type to another."""
    target = _target_dtype(dtype)
    return is_float(input.dtype) and is_float(target)


def _casts_float_grad(grad: TensorLike, dtype: torch.dtype | int) -> bool:
    """The cast is from one float type to another."""
    return _casts_float_input(grad, dtype)


def _samples() -> Samples:
    return [(leaf(4, 5), torch.float32), (randn_bf16(6) * 9, torch.int32)]


def _backward_samples() -> Samples:
    return [(randn_bf16(4, 5), torch.float32), (randn_bf16(6) * 9, torch.int32)]


_CASES = [
    Form("input: *b -> y: *b", when=_casts_float_input, linear="input"),
    Form("input: *b -> y: *b"),
]
cast.spec(_CASES, split="b", unless=_has_vendor_dtype, samples=_samples)
inner_cast.spec(_CASES, split="b", unless=_has_vendor_dtype, samples=_samples)

_BACKWARD_CASES = [
    Form("grad: *b -> y: *b", when=_casts_float_grad, linear="grad"),
    Form("grad: *b -> y: *b"),
]
cast_backward.spec(_BACKWARD_CASES, split="b", unless=_has_vendor_dtype, samples=_backward_samples)
inner_cast_backward.spec(
    _BACKWARD_CASES, split="b", unless=_has_vendor_dtype, samples=_backward_samples
)

cast_into.spec(
    "input: *b, src: *b -> y: *b",
    split="b",
    samples=lambda: [(torch.zeros(4, 5, dtype=torch.int32), randn_bf16(4, 5) * 9)],
)

# The formulas


@cast.formula
@inner_cast.formula
def _cast(input: Tensor, dtype: torch.dtype | int) -> Tensor:
    return input.to(_target_dtype(dtype), copy=True)


@cast_backward.formula
@inner_cast_backward.formula
def _cast_backward(grad: Tensor, dtype: torch.dtype | int) -> Tensor:
    return _cast(grad, dtype)


@cast_into.reference
@cast_into.fake
def _cast_into(input: Tensor, src: Tensor) -> Tensor:
    if input.shape != src.shape:
        raise ValueError(f"'src' is {list(src.shape)}. Give it the shape of 'input'.")
    return input.copy_(src.detach())


# The derivatives


@cast.derivative
def _derivative(grad_y: Tensor, input_info: TensorInfo) -> Gradients:
    return {"input": cast_backward(grad_y, input_info.dtype)}


@inner_cast.derivative
def _inner_derivative(grad_y: Tensor, input_info: TensorInfo) -> Gradients:
    return {"input": inner_cast_backward(grad_y, input_info.dtype)}


@cast_backward.derivative
@inner_cast_backward.derivative
def _second_derivative(grad_dx: Tensor, grad_info: TensorInfo) -> Gradients:
    return {"grad": cast_backward(grad_dx, grad_info.dtype)}


cast_into.no_derivative()

# The chips


@strict_kernel(cast_into)
def _copy_nothing_between_equal_dtypes(
    reference: Callable[[], Tensor], input: Tensor, src: Tensor
) -> Tensor:
    return input if input.dtype == src.dtype else reference()
