"""The MX quantiser along the rows of `x`, whose blocks begin anew with each group of rows.

It feeds the weight gradient of a layer of experts. Group g, whose first row is s, has its pairs
of scales from row `s // 64 + g` on. The rows of scales between two groups belong to none.

The columns split, for fp4 at even places. The rows stay whole: the scales of a shard of them are
no slice of the whole result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from .._chips import ONLY_950, Limit, limits, only_on, strict_kernel
from .._common import Samples, TensorLike, randn_bf16, require_floats
from .blocks import MX_BLOCK, in_pairs
from .formats import format_of, require_packable
from .groups import (
    ends_at_last_row,
    group_of_each_row,
    require_cumulative_ends,
    require_group_index,
)
from .mx import INSTEAD, OPTION_LIMITS, is_fp8, recipe_of, value_dtype

_PAIR = 2 * MX_BLOCK

grouped_mx_quant = declare(
    'npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str round_mode="rint",'
    " int dst_type=23, int blocksize=32, int? scale_alg=0, float? dst_type_max=0.)"
    " -> (Tensor, Tensor)",
    "y scale",
    y=value_dtype,
    scale=torch.uint8,
)

# The spec


def _require_valid_call(x: TensorLike, group_index: TensorLike, **call: Any) -> None:
    """`x` is a float matrix, the groups' ends are int32, and the options are known."""
    require_floats(x=x)
    if x.ndim != 2:
        raise ValueError(f"'x' is {list(x.shape)}. Pass a matrix.")
    require_packable(recipe_of(call).format, x.shape[1])
    require_group_index(group_index)
    if call["blocksize"] != MX_BLOCK:
        raise ValueError(f"'blocksize' is {call['blocksize']}. Pass 32.")


def _samples() -> Samples:
    """With these ends every row of the scales has a group, so a chip writes them all."""
    ends = torch.tensor([3, 70], dtype=torch.int32)
    return [
        {"x": randn_bf16(70, 6), "group_index": ends, "dst_type": torch.float8_e4m3fn},
        {"x": randn_bf16(70, 8), "group_index": ends, "dst_type": 296},
    ]


grouped_mx_quant.spec(
    [
        Form("x: m n, group_index: g -> y: m n, scale: pairs n 2", when=is_fp8),
        Form("x: m n, group_index: g -> y: m n/2, scale: pairs n 2"),
    ],
    split="n",
    plain="group_index",
    requires=_require_valid_call,
    samples=_samples,
)

# The formula


def _pair_count(x: Tensor, group_index: Tensor) -> int:
    return x.shape[0] // _PAIR + group_index.shape[0]


def _padded_rows(x: Tensor, group_index: Tensor) -> Tensor:
    """Return where each row goes, if each group starts at the first of its pairs of blocks."""
    require_cumulative_ends(group_index, len(x))
    groups = group_of_each_row(group_index, int(group_index[-1]))
    starts = F.pad(group_index, (1, 0))[groups]
    rows = torch.arange(len(groups), device=groups.device)
    return (starts // _PAIR + groups) * _PAIR + rows - starts


@grouped_mx_quant.fake
def _fake(x: Tensor, group_index: Tensor, **call: Any) -> tuple[Tensor, Tensor]:
    _require_valid_call(x, group_index, **call)
    format, (rows, columns) = format_of(call["dst_type"]), x.shape
    y = x.new_empty((rows, columns // format.values_per_element), dtype=format.dtype)
    return y, x.new_empty((_pair_count(x, group_index), columns, 2), dtype=torch.uint8)


@grouped_mx_quant.formula
def _quantise(x: Tensor, group_index: Tensor, **call: object) -> tuple[Tensor, Tensor]:
    """Rows after the last group give zeros, and so do the scales that belong to no group."""
    places = _padded_rows(x, group_index)
    padded = x.new_zeros(_pair_count(x, group_index) * _PAIR, x.shape[1])
    padded[places] = x[: len(places)]
    values, scales = recipe_of(call).quantise(padded, {0: MX_BLOCK})
    y = F.pad(values.view(torch.uint8)[places], (0, 0, 0, len(x) - len(places)))
    return y.view(values.dtype), in_pairs(scales, 0)


grouped_mx_quant.no_derivative()

# The chips

only_on(ONLY_950, [grouped_mx_quant], instead=INSTEAD)
limits(
    grouped_mx_quant,
    *OPTION_LIMITS,
    Limit("fp16 or bf16", lambda x: x.dtype in (torch.float16, torch.bfloat16)),
    Limit(
        "a last group that ends at the last row",
        lambda x, group_index: ends_at_last_row(x, group_index),
        manual_only=True,
    ),
)


@strict_kernel(grouped_mx_quant)
def _leave_rows_of_no_group_unwritten(
    reference: Callable[[], tuple[Tensor, Tensor]], x: Tensor, group_index: Tensor
) -> tuple[Tensor, Tensor]:
    """A byte of all ones is NaN, as a scale and in both fp8 formats."""
    y, scale = reference()
    places = _padded_rows(x, group_index)
    y.view(torch.uint8)[len(places) :] = 0xFF
    is_unwritten = scale.new_ones(len(scale), dtype=torch.bool)
    is_unwritten[places // _PAIR] = False
    scale[is_unwritten] = 0xFF
    return y, scale
