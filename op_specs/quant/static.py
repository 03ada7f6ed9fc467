"""Quantise by given scales: y = round(input / scales + zero_points), saturated.

With `div_mode=False` it multiplies by the scales. It works element by element, so every dim splits,
and the scales split with their dim. int4 packs 8 values of the last dim into an int32, so that
dim then splits at multiples of 8.

`div_mode=False` reads every `axis` from -1 up as the last dim, the default of 1 too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from .._chips import A2_AND_A3, ONLY_950, Condition, Limit, float_dtypes, limits, ndim_between
from .._common import Samples, TensorLike, randn_bf16, require_floats, require_reals
from .formats import (
    FP8,
    HIFLOAT8,
    INT4,
    INT8,
    VENDOR_DTYPE_CODES,
    Format,
    encode,
    format_of,
    require_packable,
)

#: The results that only `div_mode=True` has. Each goes by its own number, and by that of torch's
#: quantised dtype, such as `torch.quint8`.
_WIDE_INTEGERS = {0: torch.uint8, 13: torch.uint8, 3: torch.int32, 14: torch.int32}
_QINT8 = 12


def _format(dtype: int) -> Format | None:
    """Return None for uint8 and int32, which are no formats of the other quantised ops."""
    if dtype in _WIDE_INTEGERS:
        return None
    return INT8 if dtype == _QINT8 else format_of(dtype)


def _result_dtype(dtype: int) -> torch.dtype:
    format = _format(dtype)
    return format.dtype if format else _WIDE_INTEGERS[dtype]


quantize = declare(
    "npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1,"
    " bool div_mode=True) -> Tensor",
    "y",
    y=_result_dtype,
)

# The spec


def _scaled_dim(axis: int, div_mode: bool) -> int:
    return axis if div_mode or axis < -1 else -1


def _require_valid_call(
    input: TensorLike,
    scales: TensorLike,
    zero_points: TensorLike | None,
    dtype: int,
    axis: int,
    div_mode: bool = True,
) -> None:
    """The mode has this dtype, and there is one scale, or one for each index along `axis`."""
    require_floats(input=input, scales=scales)
    require_reals(zero_points=zero_points)
    if input.ndim == 0:
        raise ValueError("'input' has no dims. Pass a tensor of 1 dim or more.")
    format, formats = _format(dtype), (INT8, HIFLOAT8, *FP8, None if div_mode else INT4)
    if format not in formats or dtype == VENDOR_DTYPE_CODES["int4"]:
        others = "uint8 or int32" if div_mode else "torch.quint4x2 for int4"
        raise ValueError(
            f"'dtype' is {dtype}. With div_mode={div_mode}, pass int8, fp8, hifloat8, {others}."
        )
    if format:
        require_packable(format, input.shape[-1])
    if zero_points is not None and tuple(zero_points.shape) != tuple(scales.shape):
        raise ValueError(
            f"'zero_points' is {list(zero_points.shape)}. Give it the shape of 'scales', "
            f"{list(scales.shape)}."
        )

    if scales.ndim != 1 and (div_mode or scales.ndim != input.ndim):
        raise ValueError(f"'scales' is {list(scales.shape)}. Pass a tensor of 1 dim.")
    if scales.numel() == 1:
        return
    dim = _scaled_dim(axis, div_mode)
    if not -input.ndim <= dim < input.ndim:
        raise ValueError(f"'axis' is {axis}, and 'input' is {list(input.shape)}. Name a dim of it.")
    shape = [1] * scales.ndim
    shape[dim if scales.ndim > 1 else 0] = input.shape[dim]
    if list(scales.shape) != shape:
        raise ValueError(f"'scales' is {list(scales.shape)}. Pass {shape}, or a single scale.")


def _broadcasts(input: TensorLike, scales: TensorLike, axis: int, div_mode: bool = True) -> bool:
    """The scales broadcast over the input as they are."""
    is_last = _scaled_dim(axis, div_mode) in (-1, input.ndim - 1)
    return is_last or scales.ndim > 1 or scales.numel() == 1


def _is_int4(dtype: int) -> bool:
    """The values are int4."""
    return _format(dtype) == INT4


def _is_int4_and_broadcasts(
    input: TensorLike, scales: TensorLike, dtype: int, axis: int, div_mode: bool = True
) -> bool:
    """The values are int4, and the scales broadcast over the input as they are."""
    return _is_int4(dtype) and _broadcasts(input, scales, axis, div_mode)


def _samples() -> Samples:
    def scales(count: int) -> Tensor:
        return (torch.rand(count) + 0.5).bfloat16()

    return [
        (randn_bf16(4, 6) * 9, scales(6), randn_bf16(6), torch.qint8),
        (randn_bf16(4, 6) * 9, scales(4), None, torch.qint8, 0),
        (randn_bf16(4, 32) * 3, scales(32), None, torch.quint4x2, -1, False),
        (randn_bf16(4, 32) * 3, scales(4), randn_bf16(4), torch.quint4x2, -2, False),
    ]


quantize.spec(
    [
        Form(
            "input: *b n, scales: *#b #n, zero_points?: *#b #n -> y: *b n/8",
            split="b n",
            when=_is_int4_and_broadcasts,
        ),
        Form(
            "input: *a c@axis *z n, scales: c, zero_points?: c -> y: *a c *z n/8",
            split="a c z n",
            when=_is_int4,
        ),
        Form("input: *b, scales: *#b, zero_points?: *#b -> y: *b", split="b", when=_broadcasts),
        Form("input: *a c@axis *z, scales: c, zero_points?: c -> y: *a c *z", split="a c z"),
    ],
    requires=_require_valid_call,
    samples=_samples,
)

# The formula


@quantize.formula
def _quantise(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int,
    div_mode: bool = True,
) -> Tensor:
    shape = list(scales.shape)
    if not _broadcasts(input, scales, axis, div_mode):
        shape += [1] * (input.ndim - 1 - axis % input.ndim)
    factors = scales.float().reshape(shape)
    values = input.float() / factors if div_mode else input.float() * factors
    if zero_points is not None:
        values = values + zero_points.float().reshape(shape)
    if format := _format(dtype):
        return encode(values, format)
    # fp32 cannot hold the largest int32.
    bounds = torch.iinfo(_WIDE_INTEGERS[dtype])
    return values.double().nan_to_num(0.0).round().clamp(bounds.min, bounds.max)


quantize.no_derivative()

# The chips


def _has_bf16_throughout(
    input: TensorLike, scales: TensorLike, zero_points: TensorLike | None
) -> bool:
    others = {tensor.dtype for tensor in (scales, zero_points) if tensor is not None}
    return torch.bfloat16 not in others or others | {input.dtype} == {torch.bfloat16}


def _zero_points_among(*dtypes: torch.dtype) -> Condition:
    return lambda zero_points: zero_points is None or zero_points.dtype in dtypes


_ZERO_POINT_DTYPES = (torch.int8, torch.uint8, torch.int32, torch.bfloat16)

limits(
    quantize,
    float_dtypes("input", "scales"),
    ndim_between("input", 1, 8),
    Limit("only integer results", lambda dtype: _format(dtype) in (None, INT8, INT4), A2_AND_A3),
)
limits(
    quantize,
    Limit(
        "int8, uint8, int32 or bf16 'zero_points' with div_mode=True",
        _zero_points_among(*_ZERO_POINT_DTYPES),
        A2_AND_A3,
    ),
    Limit(
        "int8, uint8, int32, bf16 or fp32 'zero_points' with div_mode=True",
        _zero_points_among(*_ZERO_POINT_DTYPES, torch.float32),
        ONLY_950,
    ),
    Limit("bf16 'scales' or 'zero_points' only if all tensors are bf16", _has_bf16_throughout),
    Limit(
        "fp8 only by torch's dtypes with div_mode=True, not by torch_npu's",
        lambda dtype: dtype not in VENDOR_DTYPE_CODES.values() or _format(dtype) == HIFLOAT8,
    ),
    when=lambda div_mode=True: div_mode,
)
limits(
    quantize,
    Limit(
        "'scales' in the dtype of a 16-bit input with div_mode=False",
        lambda input, scales: input.dtype in (torch.float32, scales.dtype),
    ),
    Limit(
        "'zero_points' in the dtype of 'scales' with div_mode=False",
        lambda scales, zero_points: zero_points is None or zero_points.dtype == scales.dtype,
    ),
    Limit(
        "one of the last two dims with div_mode=False", lambda axis: axis >= -2, manual_only=True
    ),
    when=lambda div_mode=True: not div_mode,
)
