"""The product of two quantised operands, for every op that has one."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import is_float, upcast
from ..quant.blocks import spread
from ..quant.formats import E8M0, FP4, INT8, decode
from .operands import GROUP_SIZES, Operand, Scaling, packed_dims


def scaled_product(
    x1: Operand[Tensor], x2: Operand[Tensor], scaling: Scaling, bias: Tensor | None = None
) -> Tensor:
    """Return (x1 * its scale) @ (x2 * its scale) + bias in fp32, for operands of this scaling.

    An integer bias is added before the scales are applied, which must then be 1-D.
    """
    require_bias_fits(scaling, None if bias is None else bias.dtype)
    has_float_bias = bias is not None and bias.is_floating_point()
    if scaling in GROUP_SIZES:
        y = _product_in_blocks(x1, x2, scaling)
    else:
        y = unscaled_product(x1, x2, None if has_float_bias else bias).float()
        if x2.scale is not None:
            y = y * upcast(x2.scale)
        if x1.scale is not None:
            y = y * upcast(x1.scale).unsqueeze(-1)
    return y + bias if bias is not None and has_float_bias else y


def require_bias_fits(scaling: Scaling, bias_dtype: torch.dtype | None) -> None:
    if bias_dtype is None or is_float(bias_dtype):
        return
    if bias_dtype != torch.int32:
        raise ValueError(f"'bias' is {bias_dtype}. Cast it to fp32, or to int32.")
    if scaling in GROUP_SIZES:
        raise ValueError("an int32 'bias' is added before scaling, so no scale may be in blocks.")


def unscaled_product(x1: Operand[Tensor], x2: Operand[Tensor], bias: Tensor | None) -> Tensor:
    """The chips add up int8 products in int32. fp64 holds those sums exactly, and fp32 does not."""
    dtype = torch.float64 if x1.format == INT8 else torch.float32
    y = decode(x1.values, x1.format).to(dtype) @ decode(x2.values, x2.format).to(dtype)
    return y if bias is None else y + bias


def _product_in_blocks(x1: Operand[Tensor], x2: Operand[Tensor], scaling: Scaling) -> Tensor:
    assert x1.scale is not None
    assert x2.scale is not None
    x1_dim, x2_dim = packed_dims(x1, x2) if x1.format in FP4 else (-1, -1)
    left, right = decode(x1.values, x1.format, x1_dim), decode(x2.values, x2.format, x2_dim)
    if scaling is Scaling.MX:  # the last dim of each holds two neighbours along K
        left_scale = decode(x1.scale, E8M0).flatten(-2)
        right_scale = decode(x2.scale, E8M0).mT.flatten(-3, -2)
    else:
        left_scale, right_scale = upcast(x1.scale), upcast(x2.scale)
    m, n, k = GROUP_SIZES[scaling]
    left = left * spread(left_scale, {-1: k, -2: m}, left.shape)
    right = right * spread(right_scale, {-1: n, -2: k}, right.shape)
    return left @ right
