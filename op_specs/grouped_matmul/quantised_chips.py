"""What the chips take of a quantised grouped matmul."""

from __future__ import annotations

from typing import Any

import torch

from .._chips import A2_AND_A3, FLOAT_DTYPES, ONLY_950, Limit, limits, optional_feature, passes
from .._common import TensorLike
from ..quant.formats import FP4
from ..quant_matmul.operand_limits import (
    are_int8,
    have_scales_transposed_alike,
    is_only_transposed,
    is_transposed,
    operand_limits,
)
from ..quant_matmul.operands import GROUP_SIZES, packed_dims, unpacked_shapes
from .call import (
    is_covered_and_quantised,
    operands_of,
    require_valid_call,
    result_dtype,
    scaling_in,
)
from .chips import GROUP_LIMITS, SHORT_INNERMOST_DIMS
from .spec import grouped_matmul

BF16, FP16, FP32, INT32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
_Tensors = list[TensorLike]


def _has_reference(**call: object) -> bool:
    """The reference refuses any other quantised call, so the limits of those are not recorded."""
    if not call["scale"]:
        return False
    return passes(require_valid_call, call) and is_covered_and_quantised(call)


def _has_inner_dim(x: _Tensors, weight: _Tensors) -> bool:
    return x[0].shape[1] > 0 or 0 in (x[0].shape[0], weight[0].shape[-1])


def _has_its_transposed_operand(x: _Tensors, weight: _Tensors, group_type: int) -> bool:
    if x[0].numel() == 0:
        return True
    if group_type == 2:
        return is_transposed(x[0]) and not is_only_transposed(weight[0])
    return not is_only_transposed(x[0])


def _has_scales_transposed_alike(**call: object) -> bool:
    return scaling_in(call) not in GROUP_SIZES or have_scales_transposed_alike(operands_of(call))


def _has_dense_fp4(**call: object) -> bool:
    """The chips take any other layout for one that is packed along N."""
    x, weight = operands_of(call)
    if x.format not in FP4:
        return True
    return is_transposed(weight.values) == (packed_dims(x, weight)[1] == -2)


def _has_long_fp4_rows(**call: object) -> bool:
    x, weight = operands_of(call)
    return x.format not in FP4 or unpacked_shapes(x, weight)[0][1] != 2


limits(
    grouped_matmul,
    Limit("quantised operands only in int8", lambda **call: are_int8(operands_of(call)), A2_AND_A3),
    *operand_limits(operands_of),
    *GROUP_LIMITS,
    SHORT_INNERMOST_DIMS._replace(chips=A2_AND_A3),
    Limit("quantised operands with a K above 0, unless M or N is 0", _has_inner_dim, ONLY_950),
    Limit("a K other than 2 in fp4", _has_long_fp4_rows, ONLY_950),
    Limit(
        "a quantised 'x' as a transposed view for group_type=2, and only then; and there no "
        "transposed 'weight'",
        _has_its_transposed_operand,
    ),
    Limit("each operand transposed as its scale is", _has_scales_transposed_alike, ONLY_950),
    Limit("fp4 that is packed along K only as a transposed 'weight'", _has_dense_fp4, ONLY_950),
    when=_has_reference,
)

# int8 operands


def _is_int8(**call: object) -> bool:
    return _has_reference(**call) and are_int8(operands_of(call))


def _has_int8_scale_shapes(**call: Any) -> bool:
    x, _ = operands_of(call)
    return x.scale_shape in (None, [x.values.shape[0]]) and call["scale"][0].ndim <= 2


def _has_a_scale_for_each_column(weight: _Tensors, scale: _Tensors) -> bool:
    return scale[0].ndim == 2 and scale[0].shape[1] == weight[0].shape[-1]


def _has_fp32_per_token_scale(per_token_scale: _Tensors | None) -> bool:
    return not per_token_scale or per_token_scale[0].dtype == FP32


def _has_scale_dtype_of_a2(scale: _Tensors, **call: object) -> bool:
    return (scale[0].dtype, result_dtype(call)) in ((BF16, BF16), (FP32, FP16))


def _has_scale_dtype_of_950(scale: _Tensors, **call: object) -> bool:
    return (scale[0].dtype, result_dtype(call)) in ((BF16, BF16), (FP32, BF16), (FP32, FP16))


def _has_bias_dtype_of_950(bias: _Tensors | None, **call: object) -> bool:
    return not bias or bias[0].dtype in (INT32, FP32, result_dtype(call))


limits(
    grouped_matmul,
    Limit("int8 operands with group_type=0", lambda group_type: group_type == 0),
    Limit(
        "int8 operands with no blocks, and a 'per_token_scale' only for each row",
        _has_int8_scale_shapes,
    ),
    Limit("int8 operands with a 'scale' of [G, N]", _has_a_scale_for_each_column, A2_AND_A3),
    Limit("int8 operands with an fp32 'per_token_scale'", _has_fp32_per_token_scale),
    Limit(
        "int8 operands with a bf16 'scale' and result, or an fp32 'scale' and an fp16 result",
        _has_scale_dtype_of_a2,
        A2_AND_A3,
    ),
    Limit(
        "int8 operands with a bf16 'scale' and result, or an fp32 'scale' and a 16-bit result",
        _has_scale_dtype_of_950,
        ONLY_950,
    ),
    Limit(
        "int8 operands with an int32 or bf16 bias",
        lambda bias: not bias or bias[0].dtype in (INT32, BF16),
        A2_AND_A3,
    ),
    Limit(
        "int8 operands with a bias in int32, fp32 or the result's dtype",
        _has_bias_dtype_of_950,
        ONLY_950,
    ),
    when=_is_int8,
)

# Operands in fp8, hifloat8 and fp4


def _has_float_operands(**call: object) -> bool:
    return _has_reference(**call) and not are_int8(operands_of(call))


def _has_bias_only_beside_fp4(**call: Any) -> bool:
    bias = call["bias"]
    return not bias or (operands_of(call)[0].format in FP4 and bias[0].dtype == FP32)


limits(
    grouped_matmul,
    Limit(
        "quantised floats with an fp16, bf16 or fp32 result",
        lambda **call: result_dtype(call) in FLOAT_DTYPES,
        ONLY_950,
    ),
    Limit(
        "no bias beside fp8 or hifloat8, and an fp32 one beside fp4",
        _has_bias_only_beside_fp4,
        ONLY_950,
    ),
    when=_has_float_operands,
)
optional_feature(grouped_matmul, "a quantised float operand", _has_float_operands, chips=ONLY_950)
