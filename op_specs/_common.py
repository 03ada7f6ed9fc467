"""Types and helpers that the pages share, for their checks, formulas and samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_sharding import TensorInfo

#: An op's arguments, by their names in its schema.
Call = dict[str, Any]
#: What a check gets: a tensor from a kernel, and a `TensorInfo` from the planner.
TensorLike = Tensor | TensorInfo
#: Calls for `npu-sharding check`, each by position or by name.
Samples = Sequence[tuple[object, ...] | Mapping[str, object]]
#: What a derivative returns: each gradient, by the name of its input.
Gradients = Mapping[str, Tensor | Sequence[Tensor] | None]

#: The numbers by which a schema's `int` arguments name torch's dtypes.
DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
}


def is_float(dtype: torch.dtype) -> bool:
    """The 8-bit floats do not count: they are for quantised ops, and have no arithmetic."""
    return dtype.is_floating_point and dtype.itemsize > 1


def require_floats(**tensors: TensorLike | None) -> None:
    """Raise ValueError for the first tensor that is given and is no float of 16 bits or more."""
    for name, tensor in tensors.items():
        if tensor is not None and not is_float(tensor.dtype):
            raise ValueError(f"'{name}' is {tensor.dtype}. Cast it to fp32, bf16 or fp16.")


def require_reals(**tensors: TensorLike | None) -> None:
    """As `require_floats`, but integers and bools pass too."""
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.dtype.is_complex or tensor.dtype.is_floating_point):
            require_floats(**{name: tensor})


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The kernels work in fp32. fp64, which no NPU has, stays as it is for gradcheck."""
    return torch.promote_types(dtype, torch.float32)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def fp32_zeros_like(tensor: Tensor) -> Tensor:
    """Return contiguous zeros in which to add up terms of the tensor's gradient."""
    return tensor.new_zeros(tensor.shape, dtype=compute_dtype(tensor.dtype))


def round_like(result: Tensor, other: Tensor) -> Tensor:
    """Round a result to `other`'s dtype. Outputs are contiguous, whatever the inputs were."""
    return result.to(other.dtype).contiguous()


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """As `torch.cat`, without its copy of a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def invert_permutation(permutation: Tensor) -> Tensor:
    """The result is int32: the device scatters int64 values on its slow AI CPU."""
    positions = torch.arange(permutation.shape[0], dtype=torch.int32, device=permutation.device)
    return torch.empty_like(positions).scatter_(0, permutation.long(), positions)


def randn_bf16(*shape: int) -> Tensor:
    """A sample input, in the dtype that trainers use. `check` tries it in fp32 too."""
    return torch.randn(shape).bfloat16()


def leaf(*shape: int) -> Tensor:
    """A sample input that asks for its gradient to be checked too."""
    return randn_bf16(*shape).requires_grad_()
