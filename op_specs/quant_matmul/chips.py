"""What the chips take of npu_quant_matmul."""

from __future__ import annotations

import torch

from .._chips import A2_AND_A3, FLOAT_DTYPES, ONLY_950, Limit, limits, optional_feature, passes
from .._common import TensorLike
from ..quant.formats import FP4
from .call import operands_of, require_valid_call, result_dtype, scaling_in, uncovered_feature
from .operand_limits import (
    are_int8,
    have_scales_transposed_alike,
    is_only_transposed,
    is_transposed,
    operand_limits,
)
from .operands import GROUP_SIZES, Scaling, packed_dims, unpacked_shapes
from .spec import quant_matmul

BF16, FP16, FP32, INT32 = torch.bfloat16, torch.float16, torch.float32, torch.int32


def _has_reference(**call: object) -> bool:
    """The reference refuses any other call, so the limits of those are not recorded."""
    return passes(require_valid_call, call) and uncovered_feature(call) is None


def _has_scales_transposed_alike(**call: object) -> bool:
    return scaling_in(call) not in GROUP_SIZES or have_scales_transposed_alike(operands_of(call))


def _has_dense_fp4(**call: object) -> bool:
    """The chips take any other layout for one that is packed along its last dim."""
    x1, x2 = operands_of(call)
    if x1.format not in FP4:
        return True
    pairs = zip((x1, x2), packed_dims(x1, x2), strict=True)
    return all(is_only_transposed(operand.values) == (dim == -2) for operand, dim in pairs)


def _has_long_fp4_rows(**call: object) -> bool:
    x1, x2 = operands_of(call)
    return x1.format not in FP4 or unpacked_shapes(x1, x2)[0][-1] > 2


def _has_inner_dim(x1: TensorLike, x2: TensorLike) -> bool:
    is_empty = 0 in (*x1.shape, *x2.shape)
    return not is_empty or 0 in (x1.shape[-2], x2.shape[-1])


def _has_short_innermost_dims(x1: TensorLike, x2: TensorLike, **call: TensorLike | None) -> bool:
    if call["pertoken_scale"] is not None and call["pertoken_scale"].ndim == 1:
        return True
    return all(x.shape[-2 if is_transposed(x) else -1] < 65536 for x in (x1, x2))


limits(
    quant_matmul,
    Limit("int8 operands", lambda **call: are_int8(operands_of(call)), A2_AND_A3),
    *operand_limits(operands_of),
    Limit("operands of up to 6 dims", lambda x1, x2: max(x1.ndim, x2.ndim) <= 6),
    Limit("no empty operand", lambda x1, x2: 0 not in (*x1.shape, *x2.shape), A2_AND_A3),
    Limit("no empty operand, unless M or N is 0", _has_inner_dim, ONLY_950),
    Limit(
        "innermost dims below 65536, unless each row has a scale",
        _has_short_innermost_dims,
        A2_AND_A3,
    ),
    Limit("each operand transposed as its scale is", _has_scales_transposed_alike),
    Limit("fp4 that is packed along dim -2 only as a transposed view", _has_dense_fp4, ONLY_950),
    Limit("a K above 2 in fp4", _has_long_fp4_rows, ONLY_950),
    when=_has_reference,
)

# int8 operands


def _is_int8(**call: object) -> bool:
    return _has_reference(**call) and are_int8(operands_of(call))


def _has_int8_scale_dtypes(
    scale: TensorLike, pertoken_scale: TensorLike | None, **call: object
) -> bool:
    allowed = (FP32, BF16) if result_dtype(call) in (BF16, INT32) else (FP32,)
    return scale.dtype in allowed and (pertoken_scale is None or pertoken_scale.dtype == FP32)


def _has_int8_bias_dtype(
    bias: TensorLike | None, pertoken_scale: TensorLike | None, **call: object
) -> bool:
    if bias is None or bias.dtype == INT32:
        return True
    dtype = result_dtype(call)
    return bias.dtype in (FP32, dtype) and (dtype == BF16 or pertoken_scale is not None)


def _has_a_scale_for_each_row(x1: TensorLike, pertoken_scale: TensorLike | None) -> bool:
    """That also rules out square blocks."""
    if pertoken_scale is None:
        return True
    return pertoken_scale.shape[0 if pertoken_scale.ndim == 1 else -2] == x1.shape[-2]


limits(
    quant_matmul,
    Limit(
        "int8 operands with an fp16, bf16, int8 or int32 result",
        lambda **call: result_dtype(call) in (FP16, BF16, torch.int8, INT32),
    ),
    Limit(
        "int8 operands with fp32 scales, or with a bf16 'scale' for a bf16 or int32 result",
        _has_int8_scale_dtypes,
    ),
    Limit(
        "int8 operands with a bias in int32, fp32 or the result's dtype; only in int32 for an fp16 "
        "result without 'pertoken_scale'",
        _has_int8_bias_dtype,
    ),
    Limit("int8 operands with a 'pertoken_scale' only for each row", _has_a_scale_for_each_row),
    when=_is_int8,
)


def _is_int8_in_blocks(**call: object) -> bool:
    return _is_int8(**call) and scaling_in(call) in GROUP_SIZES


def _has_bf16_from_fp32(scale: TensorLike, bias: TensorLike | None, **call: object) -> bool:
    has_fp32_bias = bias is None or bias.dtype == FP32
    return scale.dtype == FP32 and has_fp32_bias and result_dtype(call) == BF16


_BF16_FROM_FP32 = Limit(
    "int8 in blocks with fp32 scales and bias, and a bf16 result", _has_bf16_from_fp32
)
limits(
    quant_matmul,
    _BF16_FROM_FP32._replace(chips=A2_AND_A3),
    _BF16_FROM_FP32._replace(chips=ONLY_950, manual_only=True),
    Limit(
        "int8 in blocks with a bias and 'group_sizes'",
        lambda bias, group_sizes: bias is not None and bool(group_sizes) and all(group_sizes),
        A2_AND_A3,
    ),
    Limit(
        "int8 in blocks with 2-D operands, of which just 'x2' is a transposed view",
        lambda x1, x2: x1.ndim == x2.ndim == 2 and is_transposed(x2) and not is_transposed(x1),
        A2_AND_A3,
    ),
    Limit(
        "int8 in blocks with a K that 512 divides, and an N that 256 divides",
        lambda x2: x2.shape[-2] % 512 == 0 and x2.shape[-1] % 256 == 0,
        A2_AND_A3,
    ),
    when=_is_int8_in_blocks,
)

# Operands in fp8, hifloat8 and fp4


def _has_float_operands(**call: object) -> bool:
    return _has_reference(**call) and not are_int8(operands_of(call))


def _has_no_bias_in_blocks(**call: object) -> bool:
    return call["bias"] is None or scaling_in(call) not in (Scaling.BLOCKS, Scaling.SQUARE_BLOCKS)


limits(
    quant_matmul,
    Limit(
        "float operands with an fp16, bf16 or fp32 result",
        lambda **call: result_dtype(call) in FLOAT_DTYPES,
        ONLY_950,
    ),
    Limit(
        "float operands with an fp32 bias",
        lambda bias: bias is None or bias.dtype == FP32,
        ONLY_950,
    ),
    Limit("float operands with no bias in blocks of 128", _has_no_bias_in_blocks, ONLY_950),
    when=_has_float_operands,
)
optional_feature(quant_matmul, "an operand in a float format", _has_float_operands, chips=ONLY_950)
