"""Quantise by the largest magnitude: scale = max|z| / top and y = round(z / scale).

`z` is the input times `smooth_scales`, and `top` the format's largest value. The maximum covers
the last dim ("pertoken"), the one before it ("perchannel") or the whole tensor ("pertensor").

A dim that it does not cover splits freely, except for rows in groups. A covered dim splits through
a body, which all-reduces the maximum. The kernel takes no maximum from outside, so the body appends
values of that magnitude to the shard, runs the kernel, and drops what they gave. To finish with
`npu_quantize` would be shorter, and would not copy the shard, but that kernel divides at another
precision.

int4 packs 8 values of the last dim into an int32, so that dim then splits at multiples of 8.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._chips import (
    A2_AND_A3,
    ONLY_950,
    Condition,
    Limit,
    limits,
    ndim_between,
    optional_feature,
    strict_kernel,
    unwritten,
)
from .._common import Samples, TensorLike, randn_bf16, require_floats
from .blocks import with_one_nan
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
from .groups import (
    ends_at_last_row,
    group_of_each_row,
    require_cumulative_ends,
    require_group_index,
)


def _format(dst_type: int | None) -> Format:
    return INT8 if dst_type is None else format_of(dst_type)


dynamic_quant = declare(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,"
    ' int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.) -> (Tensor, Tensor)',
    "y scale",
    y=lambda dst_type: _format(dst_type).dtype,
    scale=lambda: torch.float32,
)

#: For each mode, the dim along which `smooth_scales` runs. The maximum always covers it.
_SMOOTHED_DIMS = {"pertoken": -1, "perchannel": -2, "pertensor": -1}
#: How many copies of a maximum the body appends to a row. They keep it aligned to 32 bytes, and
#: fill int4.
_COPIES = 16
#: From so many times the length of what is appended, a second call costs less than a copy of `y`.
_LONG_SHARD = 8
#: The most factors of `smooth_scales` that the body appends to a row.
_MOST_FACTORS = 256

# The spec


def _require_valid_call(
    input: TensorLike,
    smooth_scales: TensorLike | None,
    group_index: TensorLike | None,
    dst_type: int | None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> None:
    """The input is a float tensor of 2 dims or more, and the other arguments fit it."""
    require_floats(input=input)
    if input.ndim < 2:
        raise ValueError(f"'input' is {list(input.shape)}. Pass a tensor of 2 dims or more.")
    if quant_mode not in _SMOOTHED_DIMS:
        raise ValueError(f"'quant_mode' is {quant_mode!r}. Pass {' or '.join(_SMOOTHED_DIMS)}.")
    format = _format(dst_type)
    if format not in (INT8, INT4, HIFLOAT8, *FP8) or dst_type == VENDOR_DTYPE_CODES["int4"]:
        raise ValueError(
            f"'dst_type' is {dst_type}. Pass int8, fp8, hifloat8, or torch.quint4x2 for int4."
        )
    require_packable(format, input.shape[-1])
    if not 0 <= dst_type_max <= HIFLOAT8.largest:
        raise ValueError(f"'dst_type_max' is {dst_type_max}. Pass a number from 0 to 32768.")

    shape = [input.shape[_SMOOTHED_DIMS[quant_mode]]]
    if group_index is not None:
        if smooth_scales is None or quant_mode != "pertoken":
            raise ValueError("'group_index' needs 'smooth_scales' and 'pertoken'. Leave it out.")
        require_group_index(group_index)
        shape.insert(0, group_index.shape[0])
    if smooth_scales is None:
        return
    if list(smooth_scales.shape) != shape or smooth_scales.dtype != input.dtype:
        raise ValueError(
            f"'smooth_scales' is {list(smooth_scales.shape)} of {smooth_scales.dtype}. "
            f"Pass {shape} of {input.dtype}."
        )


def _is_int4(dst_type: int | None) -> bool:
    """The values are int4."""
    return _format(dst_type) == INT4


def _is_per_tensor(quant_mode: str = "pertoken") -> bool:
    """The whole tensor has one scale."""
    return quant_mode == "pertensor"


def _is_per_channel(quant_mode: str = "pertoken") -> bool:
    """Each column has a scale."""
    return quant_mode == "perchannel"


def _is_per_token(quant_mode: str = "pertoken") -> bool:
    """Each row has a scale."""
    return quant_mode == "pertoken"


def _has_groups(group_index: TensorLike | None) -> bool:
    """Each group of rows has its own `smooth_scales`."""
    return group_index is not None


def _is_int4_per_tensor(dst_type: int | None, quant_mode: str = "pertoken") -> bool:
    """The values are int4, and the whole tensor has one scale."""
    return _is_int4(dst_type) and _is_per_tensor(quant_mode)


def _is_int4_per_channel(dst_type: int | None, quant_mode: str = "pertoken") -> bool:
    """The values are int4, and each column has a scale."""
    return _is_int4(dst_type) and _is_per_channel(quant_mode)


def _is_int4_in_groups(dst_type: int | None, group_index: TensorLike | None) -> bool:
    """The values are int4, and each group of rows has its own `smooth_scales`."""
    return _is_int4(dst_type) and _has_groups(group_index)


def _appends_little(
    ranges: object, smooth_scales: TensorLike | None, quant_mode: str = "pertoken"
) -> bool:
    """`smooth_scales` is absent, bf16 or at most 256 long, or the whole tensor has one scale."""
    # Otherwise the body would append all factors to each row, which costs more than to move rows.
    if smooth_scales is None or _is_per_tensor(quant_mode):
        return True
    return smooth_scales.dtype == torch.bfloat16 or smooth_scales.shape[-1] <= _MOST_FACTORS


def _with_global_maximum(
    part: Part,
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """All-reduce the maximum, and run the kernel on the shard with that maximum appended."""
    quant_mode = options.get("quant_mode", "pertoken")
    is_per_tensor, dim = _is_per_tensor(quant_mode), _SMOOTHED_DIMS[quant_mode]
    name = "t" if _is_per_channel(quant_mode) else "h"
    local_scales = None if smooth_scales is None else _within(part.ranges(name), smooth_scales)
    largest = _largest_magnitude(_smoothed(input, local_scales, group_index, dim), quant_mode)
    largest = _all_reduce_max(part, largest, ["b", "h"] if is_per_tensor else [name])

    shard = input
    if is_per_tensor and 0 in input.shape[:-1]:  # the maximum needs a row to be appended to
        shard = input.new_zeros(*largest.shape[:-1], input.shape[-1])
    appended_shape = list(shard.shape)
    appended_shape[dim] = _COPIES if dim == -1 else 1
    if smooth_scales is None:
        appended = largest.to(input.dtype).expand(appended_shape)
    else:
        smooth_scales = _factors_for_any_maximum(smooth_scales)
        appended = _inputs_that_give(largest, _factors(input, smooth_scales, group_index, dim))
        if is_per_tensor:  # one of them is enough
            columns = (appended * smooth_scales.float()).argmax().expand(_COPIES)
            appended = appended.index_select(-1, columns).expand(appended_shape)
            smooth_scales = smooth_scales.index_select(-1, columns)

    def quantise(start: int, length: int) -> tuple[Tensor, Tensor]:
        """Run the kernel on this range of the shard's `dim`, and then `appended`."""
        scales = None
        if local_scales is not None and smooth_scales is not None:
            scales = torch.cat((local_scales.narrow(-1, start, length), smooth_scales), -1)
        extended = torch.cat((shard.narrow(dim, start, length), appended), dim)
        return dynamic_quant(extended, smooth_scales=scales, group_index=group_index, **options)

    values_per_element = _format(options["dst_type"]).values_per_element
    y_shape = (*input.shape[:-1], input.shape[-1] // values_per_element)
    length, count = shard.shape[dim], appended.shape[dim]
    if shard is not input or length < _LONG_SHARD * count:
        y, scale = quantise(0, length)
        return y.narrow(dim, 0, y_shape[dim]) if shard is input else y.new_empty(y_shape), scale

    # To cut `appended` off a long result would copy it. So `appended` takes the place of the
    # shard's last values, and those get a small call of their own.
    y, scale = quantise(0, length - count)
    last, _ = quantise(length - count, count)
    stored = last.shape[dim] // 2
    y.narrow(dim, y_shape[dim] - stored, stored).copy_(last.narrow(dim, 0, stored))
    return y, scale


def _within(ranges: Sequence[tuple[int, int]], smooth_scales: Tensor) -> Tensor:
    pieces = [smooth_scales.narrow(-1, start, length) for start, length in ranges or [(0, 0)]]
    return torch.cat(pieces, -1)


def _all_reduce_max(part: Part, magnitudes: Tensor, dims: Sequence[str]) -> Tensor:
    """Reduce their bits, among which NaN is the largest: a backend's float max may drop a NaN."""
    bits = with_one_nan(magnitudes).view(torch.int32)
    for dim in dims:
        bits = part.all_reduce(bits, dim, "max")
    return bits.view(torch.float32)


def _factors_for_any_maximum(smooth_scales: Tensor) -> Tensor:
    """Return positive, finite factors, by one of which an input reaches any rank's maximum.

    All ranks' `smooth_scales` will do. In bf16 so do its 128 mantissas, since an input can take
    over the exponent: once as they are, and once scaled down for the smallest products.
    """
    if smooth_scales.dtype != torch.bfloat16 or smooth_scales.shape[-1] <= _MOST_FACTORS:
        magnitudes = smooth_scales.abs()
        # With 0, inf or NaN the maximum is one of those too, and 1 reaches it as well.
        return torch.where((magnitudes > 0) & magnitudes.isfinite(), magnitudes, 1)
    mantissas = torch.arange(128, 256, dtype=torch.int32, device=smooth_scales.device) / 128
    factors = torch.cat((mantissas, mantissas * 2.0**-64)).bfloat16()
    return factors.expand(*smooth_scales.shape[:-1], -1)


def _inputs_that_give(largest: Tensor, factors: Tensor) -> Tensor:
    """Return for each factor an input whose product with it is at most `largest`.

    It equals `largest` for the factor with which some rank reached that.
    """
    inputs = factors.new_empty(torch.broadcast_shapes(largest.shape, factors.shape))
    torch.div(largest, factors, out=inputs)
    return inputs.masked_fill_(inputs * factors.float() > largest, 0)


def _samples() -> Samples:
    ends = torch.tensor([1, 1, 4], dtype=torch.int32)
    samples = []
    for dst_type, width in (torch.int8, 30), (torch.quint4x2, 32):
        call = {"input": randn_bf16(4, width), "dst_type": dst_type}
        samples += [
            call | {"smooth_scales": randn_bf16(width)},
            call | {"quant_mode": "pertensor"},
            call | {"quant_mode": "perchannel", "input": randn_bf16(2, 16, width)},
            call | {"smooth_scales": randn_bf16(3, width), "group_index": ends},
        ]
    return samples


def _cases(
    pattern: str, when: Condition, when_int4: Condition, split: str, covered: str
) -> list[Form]:
    """Return a mode's case for int4 and its case for the other formats."""
    body = Body(
        _with_global_maximum, split=covered, strided=True, empty=True, where=_appends_little
    )
    return [
        Form(pattern.format(h="h/8"), when=when_int4, split=split, body=body),
        Form(pattern.format(h="h"), when=when, split=split, body=body),
    ]


# `smooth_scales` stays whole, since the body needs the factor of the maximum, wherever that lies.
dynamic_quant.spec(
    [
        *_cases(
            "input: *b h, smooth_scales?: ? -> y: *b {h}, scale: 1 | same b h",
            _is_per_tensor,
            _is_int4_per_tensor,
            split="",
            covered="b h",
        ),
        *_cases(
            "input: *b t h, smooth_scales?: ? -> y: *b t {h}, scale: *b h | same t",
            _is_per_channel,
            _is_int4_per_channel,
            split="b h",
            covered="t",
        ),
        *_cases(
            "input: *b h, smooth_scales: g ?, group_index: g -> y: *b {h}, scale: *b | same h",
            _has_groups,
            _is_int4_in_groups,
            split="",
            covered="h",
        ),
        *_cases(
            "input: *b h, smooth_scales?: ? -> y: *b {h}, scale: *b | same h",
            _is_per_token,
            _is_int4,
            split="b",
            covered="h",
        ),
    ],
    plain="group_index",
    requires=_require_valid_call,
    samples=_samples,
)

# The formula


def _factors(input: Tensor, smooth_scales: Tensor, group_index: Tensor | None, dim: int) -> Tensor:
    """Return `smooth_scales` in a shape that broadcasts over the input's other dims."""
    if group_index is None:
        return smooth_scales.unsqueeze(-1) if dim == -2 else smooth_scales
    groups = group_of_each_row(group_index, math.prod(input.shape[:-1]))
    return smooth_scales[groups].unflatten(0, input.shape[:-1])


def _smoothed(
    input: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, dim: int
) -> Tensor:
    if smooth_scales is None:
        return input
    return input * _factors(input, smooth_scales, group_index, dim).float()


def _largest_magnitude(z: Tensor, quant_mode: str) -> Tensor:
    """The result is fp32, and has the ndim of `z`. The largest of no values is 0."""
    dims = list(range(z.ndim)) if quant_mode == "pertensor" else [_SMOOTHED_DIMS[quant_mode]]
    if 0 in z.shape:
        return z.sum(dims, keepdim=True).float()
    return torch.linalg.vector_norm(z, torch.inf, dims, keepdim=True).float()


@dynamic_quant.formula
def _quantise(
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: int | None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    format, dim = _format(dst_type), _SMOOTHED_DIMS[quant_mode]
    if group_index is not None:
        require_cumulative_ends(group_index, math.prod(input.shape[:-1]))
    top = dst_type_max if format == HIFLOAT8 and dst_type_max else format.largest
    z = _smoothed(input, smooth_scales, group_index, dim).float()
    scale = with_one_nan(_largest_magnitude(z, quant_mode) * (1 / top))
    y = encode(z / scale, format)
    return y, scale.view(1) if quant_mode == "pertensor" else scale.squeeze(dim)


dynamic_quant.no_derivative()

# The chips


def _needs_950(dst_type: int | None, quant_mode: str = "pertoken", dst_type_max: float = 0) -> bool:
    return _format(dst_type) not in (INT8, INT4) or quant_mode != "pertoken" or dst_type_max != 0


def _has_rows_for_groups(input: TensorLike, group_index: TensorLike | None) -> bool:
    return group_index is None or group_index.numel() <= math.prod(input.shape[:-1])


limits(
    dynamic_quant,
    Limit("fp16 or bf16", lambda input: input.dtype in (torch.float16, torch.bfloat16)),
    ndim_between("input", 2, 8),
    Limit(
        "only 'pertoken' to int8 or int4, with no dst_type_max",
        lambda dst_type, quant_mode="pertoken", dst_type_max=0: (
            not _needs_950(dst_type, quant_mode, dst_type_max)
        ),
        A2_AND_A3,
    ),
    Limit(
        "at most 1024 groups",
        lambda group_index: group_index is None or group_index.numel() <= 1024,
    ),
    Limit("a last group that ends at the last row", ends_at_last_row),
    Limit("no more groups than rows", _has_rows_for_groups, manual_only=True),
)
optional_feature(dynamic_quant, "this mode or format", _needs_950, chips=ONLY_950)


@strict_kernel(dynamic_quant)
def _write_nothing_for_an_empty_input(
    reference: Callable[[], tuple[Tensor, Tensor]], input: Tensor
) -> tuple[Tensor, Tensor]:
    y, scale = reference()
    return y, unwritten(scale) if input.numel() == 0 else scale
