"""What the references and the samples share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: The numbers by which a schema's `int` arguments name torch's dtypes.
DTYPES = {
    0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64,
    5: torch.float16, 6: torch.float32, 7: torch.float64, 9: torch.complex64,
    10: torch.complex128, 11: torch.bool, 15: torch.bfloat16, 23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
}  # fmt: skip


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The kernels work in fp32. fp64, which no NPU has, stays as it is for gradcheck."""
    return torch.promote_types(dtype, torch.float32)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def round_like(value: Tensor, model: Tensor) -> Tensor:
    """Round a result to `model`'s dtype. Outputs are contiguous, whatever the inputs were."""
    return value.to(model.dtype).contiguous()


def is_float(dtype: torch.dtype) -> bool:
    """The 8-bit floats are for quantised ops, and have no arithmetic of their own."""
    return dtype.is_floating_point and dtype.itemsize > 1


def reals(*names: str) -> Callable[..., None]:
    """As `floats`, for tensors that a reference also takes as integers or bools."""

    def require(**call: Any) -> None:
        for name in names:
            dtype = getattr(call.get(name), "dtype", torch.float32)
            if dtype.is_complex or dtype.is_floating_point:
                floats(name)(**call)

    return require


def floats(*names: str) -> Callable[..., None]:
    """Return a `requires=` for an op that takes floats for these tensors."""

    def require(**call: Any) -> None:
        for name in names:
            if call.get(name) is not None and not is_float(call[name].dtype):
                raise ValueError(f"'{name}' is {call[name].dtype}. Cast it to fp32, bf16 or fp16.")

    return require


def randn_bf16(*shape: int) -> Tensor:
    """A sample input, in the dtype that trainers use. `check` tries it in fp32 too."""
    return torch.randn(shape).bfloat16()


def leaf(*shape: int) -> Tensor:
    """A sample input that asks for its gradient to be checked too."""
    return randn_bf16(*shape).requires_grad_()
