"""A quantised operand with its scale, and the five ways in which scales fit operands.

With `x1` of [*b, M, K] and `x2` of [*b, K, N], and each quotient rounded up:

    Scaling        the scale of x1       the scale of x2       group sizes
    MX             [*b, M, K/64, 2]      [*b, K/64, N, 2]      1, 1, 32
    BLOCKS         [*b, M, K/128]        [*b, K/128, N/128]    1, 128, 128
    SQUARE_BLOCKS  [*b, M/128, K/128]    [*b, K/128, N/128]    128, 128, 128
    ROWS           [M]                   [N] or [1]
    TENSOR         [1], or none          [N] or [1]

MX scales are e8m0, and the others floats. fp4 needs MX scales. It holds two values in each byte,
along the dim that is innermost in memory, so the tensor has half of M, K or N there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import torch

from .._common import DTYPES, TensorLike, is_float
from ..quant.formats import E8M0, FP4, VENDOR_DTYPE_CODES, Format, format_of

T = TypeVar("T", bound=TensorLike, covariant=True)


class Scaling(Enum):
    MX = auto()
    BLOCKS = auto()
    SQUARE_BLOCKS = auto()
    ROWS = auto()
    TENSOR = auto()


#: How many values along M, N and K have one scale. The other two scalings have 1-D scales.
GROUP_SIZES = {
    Scaling.MX: (1, 1, 32),
    Scaling.BLOCKS: (1, 128, 128),
    Scaling.SQUARE_BLOCKS: (128, 128, 128),
}


@dataclass(frozen=True)
class Operand(Generic[T]):
    """One side of a product. `dtype` and `scale_dtype` are the op's `int` arguments for it."""

    values: T
    scale: T | None
    dtype: int | None = None
    scale_dtype: int | None = None

    @property
    def format(self) -> Format:
        return format_of(self.dtype, self.values.dtype)

    @property
    def scale_shape(self) -> list[int] | None:
        return None if self.scale is None else list(self.scale.shape)

    @property
    def has_mx_scale(self) -> bool:
        return self.scale is not None and self.scale.dtype.itemsize == 1


def dtype_named(code: int | torch.dtype) -> torch.dtype | None:
    """Return the dtype that an `int` argument names; None if the number is not one of torch's."""
    return code if isinstance(code, torch.dtype) else DTYPES.get(code)


def with_ndims(**ndims: int) -> Callable[..., bool]:
    """Return a `when=` for scales of these ndims. Each may be absent, or the one item of a list."""

    def scales_have_ndims(**call: Any) -> bool:
        for name, ndim in ndims.items():
            scales = call[name] if isinstance(call[name], (list, tuple)) else [call[name]]
            if any(scale is not None and scale.ndim != ndim for scale in scales):
                return False
        return True

    listed = ", and ".join(f"`{name}` is {ndim}-D" for name, ndim in ndims.items())
    scales_have_ndims.__doc__ = f"{listed}."
    return scales_have_ndims


def has_other_formats(x1: Operand[TensorLike], x2: Operand[TensorLike]) -> bool:
    """Whether these are formats for inference, which the chips have and the references lack.

    Those are int4, fp4 beside fp8, and the 64-bit scales of `npu_trans_quant_param`.
    """
    for operand in (x1, x2):
        if operand.values.dtype == torch.int32 or operand.dtype == VENDOR_DTYPE_CODES["int4"]:
            return True
    if x2.scale is not None and x2.scale.dtype in (torch.int64, torch.uint64):
        return True
    if x1.values.dtype == torch.float8_e4m3fn and x2.values.dtype == torch.float32:
        return True  # eight fp4 values in each element
    if x1.values.dtype.itemsize != 1 or x2.values.dtype.itemsize != 1:
        return False
    return (x1.format in FP4) != (x2.format in FP4)


def packed_dims(x1: Operand[TensorLike], x2: Operand[TensorLike]) -> tuple[int, int]:
    """Return the dim along which each fp4 operand is packed, -2 or -1.

    The chips read that from the strides, which say nothing of a dim of size 1. The MX scales hold
    M and N whole, so they tell it for every shape.
    """
    assert x1.scale is not None
    assert x2.scale is not None
    packs_m = x1.scale.shape[-3] != x1.values.shape[-2]
    packs_n = x2.scale.shape[-2] != x2.values.shape[-1]
    return -2 if packs_m else -1, -1 if packs_n else -2


def unpacked_shapes(
    x1: Operand[TensorLike], x2: Operand[TensorLike]
) -> tuple[list[int], list[int]]:
    """Return the operands' shapes, counted in values."""
    shapes = list(x1.values.shape), list(x2.values.shape)
    if x1.format in FP4:
        for shape, dim in zip(shapes, packed_dims(x1, x2), strict=True):
            shape[dim] *= 2
    return shapes


def product_shape(x1: Operand[TensorLike], x2: Operand[TensorLike]) -> list[int]:
    left, right = unpacked_shapes(x1, x2)
    try:
        batch = torch.broadcast_shapes(left[:-2], right[:-2])
    except RuntimeError:
        raise ValueError(
            f"the operands are {left} and {right}. Pass batch dims that broadcast."
        ) from None
    return [*batch, left[-2], right[-1]]


def scaling_of(
    x1: Operand[TensorLike], x2: Operand[TensorLike], group_sizes: Sequence[int] | None = None
) -> Scaling:
    """Tell a call's scaling from its shapes and dtypes. Raise ValueError if it has none."""
    require_operands(x1, x2)
    given = list(group_sizes or (0, 0, 0))
    if len(given) != 3:
        raise ValueError(f"'group_sizes' is {given}. Pass three sizes, for M, N and K.")
    left, right = unpacked_shapes(x1, x2)
    m, k, n = left[-2], left[-1], right[-1]
    if x1.scale is None or x1.scale.ndim < 2:
        if any(given):
            raise ValueError(f"'group_sizes' is {given}, but a scale is not in blocks. Pass None.")
        require_scale_shapes(x1, x2, [None, [m], [1]], [[n], [1]])
        return Scaling.TENSOR if x1.scale_shape in (None, [1]) else Scaling.ROWS

    if x1.has_mx_scale:
        scaling = Scaling.MX
    elif given[0] == 128 or (given[0] == 0 and x1.scale.shape[-2] != m):
        scaling = Scaling.SQUARE_BLOCKS
    else:
        scaling = Scaling.BLOCKS
    x1_shape, x2_shape = block_scale_shapes(scaling, m, k, n)
    require_scale_shapes(x1, x2, [[*left[:-2], *x1_shape]], [[*right[:-2], *x2_shape]])
    _require_group_sizes(scaling, given, (m, n, k))
    return scaling


def block_scale_shapes(scaling: Scaling, m: int, k: int, n: int) -> tuple[list[int], list[int]]:
    """Return the shapes of the two scales, without batch dims."""
    if scaling is Scaling.MX:
        return [m, count_blocks(k, 64), 2], [count_blocks(k, 64), n, 2]
    rows, columns, inner = map(count_blocks, (m, n, k), GROUP_SIZES[scaling])
    return [rows, inner], [inner, columns]


def count_blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def _require_group_sizes(scaling: Scaling, given: list[int], sizes: Sequence[int]) -> None:
    """For a 0, the chips divide the dim by its number of scales. That needs whole blocks."""
    wanted = GROUP_SIZES[scaling]
    blocks = (1, 1, 64) if scaling is Scaling.MX else wanted
    for group_size, wanted_size, size, block in zip(given, wanted, sizes, blocks, strict=True):
        if group_size != wanted_size and (group_size != 0 or size % block != 0):
            raise ValueError(
                f"'group_sizes' is {given}, for M, N and K of {list(sizes)}. With these scales, "
                f"pass {list(wanted)}."
            )


def require_scale_shapes(
    x1: Operand[TensorLike],
    x2: Operand[TensorLike],
    x1_shapes: Sequence[list[int] | None],
    x2_shapes: Sequence[list[int] | None],
) -> None:
    """Raise ValueError unless each operand's scale has one of the shapes given for it."""
    for side, operand, shapes in (("left", x1, x1_shapes), ("right", x2, x2_shapes)):
        if operand.scale_shape not in shapes:
            raise ValueError(
                f"the {side} operand is {list(operand.values.shape)}, and its scale "
                f"{operand.scale_shape}. Pass a scale of {' or '.join(map(str, shapes))}."
            )


def require_operands(x1: Operand[TensorLike], x2: Operand[TensorLike]) -> None:
    """Check the formats of the operands and their scales, and that the inner dims agree."""
    for operand in (x1, x2):
        _require_formats(operand)
    if x1.has_mx_scale != x2.has_mx_scale:
        raise ValueError("only one of the operands has an e8m0 scale. Pass one for both.")
    if (x1.format in FP4) != (x2.format in FP4):
        raise ValueError("only one of the operands is fp4. Pass fp4 for both, or for neither.")
    if x1.format in FP4:
        if not x1.has_mx_scale:
            raise ValueError("fp4 operands need MX scales. Pass e8m0 scales for both.")
        for operand, dim in zip((x1, x2), packed_dims(x1, x2), strict=True):
            _require_innermost(operand, dim)
    left, right = unpacked_shapes(x1, x2)
    if left[-1] != right[-2]:
        raise ValueError(f"the operands hold {left} and {right} values. Pass [M, K] and [K, N].")


def _require_formats(operand: Operand[TensorLike]) -> None:
    values, scale = operand.values, operand.scale
    if values.dtype.itemsize != 1 or operand.format == E8M0:
        raise ValueError(f"an operand is {values.dtype}. Quantise it to 8 bits, or to fp4.")
    if values.ndim < 2:
        raise ValueError(f"an operand is {list(values.shape)}. Pass 2 dims or more.")
    if scale is None:
        return
    if operand.has_mx_scale:
        if format_of(operand.scale_dtype, scale.dtype) != E8M0 or scale.ndim < 3:
            raise ValueError(
                f"a scale is {scale.dtype} {list(scale.shape)}. Pass a scale of one byte as "
                "npu_dynamic_mx_quant returns it, with the dtype torch_npu.float8_e8m0fnu."
            )
    elif not is_float(scale.dtype):
        raise ValueError(f"a scale is {scale.dtype}. Cast it to fp32.")
    elif operand.scale_dtype is not None and dtype_named(operand.scale_dtype) != scale.dtype:
        raise ValueError(
            f"a scale is {scale.dtype}, but its dtype argument {operand.scale_dtype}. Pass None."
        )


def _require_innermost(operand: Operand[TensorLike], packed_dim: int) -> None:
    values, strides = operand.values, operand.values.stride()
    if min(values.shape[-2:]) > 1 and strides[packed_dim] != min(strides[-2:]):
        raise ValueError(
            f"an fp4 operand of {list(values.shape)} has strides {list(strides)}, but by its scale "
            f"of {operand.scale_shape} it is packed along dim {packed_dim}. fp4 is packed along "
            "the dim that is innermost in memory, so pass a transposed view without copying it."
        )
