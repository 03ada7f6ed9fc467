"""What the chips take of a fused matmul. Each limit is on one rank's tensors.

A2 and A3 have two kernels for a gather or a scatter. The base ops run the first, for floats only,
unless `comm_mode` is "aiv". The quantised twins always run the second. Ascend 950 has one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_sharding.library import Operator

from .._chips import (
    A2_AND_A3,
    ONLY_950,
    Limit,
    is_transposed_view,
    limits,
    ndim_between,
    not_empty,
    only_on,
    optional_feature,
    passes,
    refused_on,
    strict_kernel,
)
from .._common import Call, TensorLike, is_float
from ..quant.formats import E2M1, FP8, HIFLOAT8, INT8
from ..quant_matmul.operands import Scaling
from .call import (
    operands_of,
    quantised_all_reduce,
    require_valid_base_call,
    require_valid_quant_call,
    result_dtype,
    scaling_in,
    sizes_of,
)
from .spec import gather_mm, gather_quant_mm, mm_all_reduce, mm_scatter, quant_mm_scatter

_BASE = (gather_mm, mm_scatter)
_TWINS = (gather_quant_mm, quant_mm_scatter)
_GATHERS = (gather_mm, gather_quant_mm)
_SCATTERS = (mm_scatter, quant_mm_scatter)
_HALF = (torch.float16, torch.bfloat16)
_MIB = 2**20


def _on_call(is_kept: Callable[[Call], bool]) -> Callable[..., bool]:
    return lambda **call: is_kept(call)


def _has_floats(call: Call) -> bool:
    return is_float(call["input"].dtype)


def _has_int8(call: Call) -> bool:
    return not _has_floats(call) and operands_of(call)[0].format == INT8


def _has_fp8_or_fp4(call: Call) -> bool:
    return not (_has_floats(call) or _has_int8(call))


def _runs_aiv_kernel(call: Call) -> bool:
    """This is about A2 and A3. Only the twins have `y_dtype`."""
    return "y_dtype" in call or call["comm_mode"] not in (None, "ai_cpu")


def _has_dense_operands(input: TensorLike, x2: TensorLike) -> bool:
    if not (isinstance(input, Tensor) and isinstance(x2, Tensor)):
        return True
    return input.is_contiguous() and (x2.is_contiguous() or is_transposed_view(x2))


def _is_valid(call: Call) -> bool:
    return passes(require_valid_quant_call if "y_dtype" in call else require_valid_base_call, call)


def _limits(ops: Sequence[Operator], *added: Limit, when: Callable[[Call], bool] = bool) -> None:
    limits(ops, *added, when=lambda **call: _is_valid(call) and when(call))


# All gathers and scatters

_limits(_BASE, Limit("2, 4, 8, 16 or 32 ranks", lambda world_size: world_size in (2, 4, 8, 16, 32)))
_limits(
    _TWINS,
    Limit("2, 4, 8, 16, 32 or 64 ranks", lambda world_size: world_size in (2, 4, 8, 16, 32, 64)),
)
_limits(
    _BASE + _TWINS,
    Limit("no transposed view as 'input'", lambda input: not is_transposed_view(input)),
    Limit("contiguous operands, or a transposed 'x2'", _has_dense_operands, manual_only=True),
    Limit("comm_turn=0", lambda comm_turn: comm_turn == 0, manual_only=True),
    not_empty("input", "x2")._replace(chips=A2_AND_A3),
    Limit("no fp8, hifloat8 or fp4", lambda **call: not _has_fp8_or_fp4(call), A2_AND_A3),
    Limit("no int8", lambda **call: not _has_int8(call), ONLY_950),
    Limit(
        "comm_mode 'ai_cpu' or 'ccu'",
        lambda comm_mode=None: comm_mode in (None, "ai_cpu", "ccu"),
        ONLY_950,
    ),
)
optional_feature(_BASE + _TWINS, "int8", _on_call(_has_int8), chips=A2_AND_A3)
optional_feature(_TWINS, "fp8, hifloat8 or fp4", _on_call(_has_fp8_or_fp4), chips=ONLY_950)

_K_IN_RANGE = Limit("a k from 256 to 65534", lambda **call: 256 <= sizes_of(call)[1] < 65535)
_limits(_SCATTERS, _K_IN_RANGE)
_limits(_GATHERS, _K_IN_RANGE, when=lambda call: not _runs_aiv_kernel(call))
_limits(_GATHERS, *refused_on(ONLY_950, _K_IN_RANGE), when=_runs_aiv_kernel)

_BIAS_LIKE_INPUT = Limit(
    "a bias in the operands' dtype", lambda input, bias: bias is None or bias.dtype == input.dtype
)
_limits(
    _BASE + _TWINS,
    Limit("floats in fp16 or bf16", lambda input: input.dtype in _HALF),
    Limit(
        "a result in the operands' dtype", lambda **call: result_dtype(call) == call["input"].dtype
    ),
    _BIAS_LIKE_INPUT._replace(chips=ONLY_950),
    when=_has_floats,
)

# The two kernels of A2 and A3


def _is_zero(bias: TensorLike | None) -> bool:
    return not isinstance(bias, Tensor) or not bias.any()


_limits(
    _BASE,
    Limit("int8 only with comm_mode='aiv'", _on_call(_has_floats), A2_AND_A3),
    Limit("at most 8 ranks", lambda world_size: world_size <= 8, ("A2",)),
    _BIAS_LIKE_INPUT._replace(chips=A2_AND_A3),
    Limit("a bias of zeros", _is_zero, A2_AND_A3, manual_only=True),
    when=lambda call: not _runs_aiv_kernel(call),
)
_limits(
    _BASE + _TWINS,
    Limit("a result in fp16 or bf16", lambda **call: result_dtype(call) in _HALF, A2_AND_A3),
    Limit(
        "comm_mode='aiv'",
        lambda comm_mode=None: comm_mode in (None, "aiv"),
        A2_AND_A3,
        manual_only=True,
    ),
    Limit("at most 8 ranks", lambda world_size: world_size <= 8, A2_AND_A3, manual_only=True),
    when=_runs_aiv_kernel,
)
_limits(
    _GATHERS,
    Limit("no bias", lambda bias: bias is None, A2_AND_A3, manual_only=True),
    Limit("gather_output=True", lambda gather_output: gather_output, A2_AND_A3, manual_only=True),
    when=_runs_aiv_kernel,
)


def _has_fp32_scales(x1_scale: TensorLike | None, x2_scale: TensorLike) -> bool:
    if x1_scale is not None and x1_scale.dtype != torch.float32:
        return False
    return x2_scale.dtype in (torch.float32, torch.int64)


_limits(
    _BASE + _TWINS,
    Limit("fp32 scales, or an int64 'x2_scale'", _has_fp32_scales, A2_AND_A3, manual_only=True),
    when=_has_int8,
)

# Ascend 950


def _has_matching_formats(**call: object) -> bool:
    x1, x2 = operands_of(call)
    return {x1.format, x2.format} <= set(FP8) or x1.format == x2.format in (HIFLOAT8, E2M1)


def _scales_suit_format(**call: object) -> bool:
    x1, x2 = operands_of(call)
    if x1.has_mx_scale:
        return x1.format != HIFLOAT8
    return all(x.scale is not None and x.scale.dtype == torch.float32 for x in (x1, x2))


def _mx_scale_is_laid_out_like_x2(x2: TensorLike, x2_scale: TensorLike) -> bool:
    if not (isinstance(x2, Tensor) and isinstance(x2_scale, Tensor)) or x2_scale.ndim != 3:
        return True
    return (x2_scale.transpose(0, 1) if is_transposed_view(x2) else x2_scale).is_contiguous()


_limits(
    _TWINS,
    Limit("two operands in fp8, in hifloat8 or in e2m1", _has_matching_formats, ONLY_950),
    not_empty("input", "x2")._replace(chips=ONLY_950),
    Limit(
        "fp32 scales, or MX scales for fp8 or fp4", _scales_suit_format, ONLY_950, manual_only=True
    ),
    Limit(
        "an MX scale that is transposed as 'x2' is",
        _mx_scale_is_laid_out_like_x2,
        ONLY_950,
        manual_only=True,
    ),
    Limit(
        "no bias beside scales for blocks of 128",
        lambda **call: call["bias"] is None or scaling_in(call) is not Scaling.SQUARE_BLOCKS,
        ONLY_950,
        manual_only=True,
    ),
    when=_has_fp8_or_fp4,
)
_FP32_BIAS = Limit(
    "an fp32 bias", lambda bias: bias is None or bias.dtype == torch.float32, ONLY_950
)
_limits([gather_quant_mm], _FP32_BIAS, when=_has_fp8_or_fp4)
_limits([quant_mm_scatter], _FP32_BIAS._replace(manual_only=True), when=_has_fp8_or_fp4)


def _gathers_little_enough(input: TensorLike, world_size: int) -> bool:
    return input.numel() * input.dtype.itemsize * world_size <= 63 * 256 * _MIB


def _scatters_little_enough(**call: object) -> bool:
    m, _, n = sizes_of(call)
    return m * n * result_dtype(call).itemsize <= 16 * 256 * _MIB


_limits(
    _GATHERS,
    Limit("at most 15.75 GiB to gather", _gathers_little_enough, ONLY_950, manual_only=True),
)
_limits(
    _SCATTERS,
    Limit("a product of at most 4 GiB", _scatters_little_enough, ONLY_950, manual_only=True),
)


@strict_kernel(*_TWINS)
def _give_none_for_amax(reference: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor | None, ...]:
    """The reference gives an empty tensor there, as torch_npu's Meta kernel does."""
    return *reference()[:-1], None


# The all-reduce


def _is_all_fp16_or_all_bf16(
    x1: TensorLike, x2: TensorLike, bias: TensorLike | None, x3: TensorLike | None
) -> bool:
    dtypes = {tensor.dtype for tensor in (x1, x2, bias, x3) if tensor is not None}
    return dtypes in ({torch.float16}, {torch.bfloat16})


only_on(("A2", "950"), [mm_all_reduce], "a matmul and an all-reduce")
limits(
    mm_all_reduce,
    Limit("all tensors in fp16, or all in bf16", _is_all_fp16_or_all_bf16),
    ndim_between("x1", 2, 3),
    Limit("comm_turn=0", lambda comm_turn: comm_turn == 0),
    Limit("no transposed view as 'x1'", lambda x1: not is_transposed_view(x1), manual_only=True),
    not_empty("x1", "x2"),
    when=lambda **call: not quantised_all_reduce(**call),
)
