"""Quantise in tiles of the last two dims: scale = max|x| / top and y = round(x / scale) in each.

`top` is the format's largest value. The rows and the columns split where each shard starts at a
tile's edge, and the batch splits freely.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding.library import declare

from .._chips import A2_AND_A3, ONLY_950, Limit, float_dtypes, limits, not_empty
from .._common import TensorLike, randn_bf16, require_floats
from .blocks import largest_magnitudes, spread, with_one_nan
from .formats import FP8, HIFLOAT8, INT8, encode, format_of, require_round_mode

block_quant = declare(
    'npu_dynamic_block_quant(Tensor x, *, float min_scale=0., str round_mode="rint",'
    " int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.)"
    " -> (Tensor y, Tensor scale)",
    "y scale",
    y=lambda dst_type: format_of(dst_type).dtype,
    scale=lambda: torch.float32,
)

# The spec


def _require_valid_call(
    x: TensorLike,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float = 0.0,
) -> None:
    """`x` is a float tensor of 2 or 3 dims, the format has 8 bits, and no number is negative."""
    require_floats(x=x)
    if x.ndim not in (2, 3):
        raise ValueError(f"'x' is {list(x.shape)}. Pass a tensor of 2 or 3 dims.")
    format = format_of(dst_type)
    if format not in (INT8, HIFLOAT8, *FP8):
        raise ValueError(f"'dst_type' is {format.name}. Pass int8, fp8 or hifloat8.")
    require_round_mode(format, round_mode)
    if row_block_size < 1 or col_block_size < 1:
        raise ValueError(f"a tile is {row_block_size} x {col_block_size}. Pass positive sizes.")
    if not (min_scale >= 0 and dst_type_max >= 0):
        raise ValueError("'min_scale' or 'dst_type_max' is negative. Pass 0 for none.")


block_quant.spec(
    "x: *b m n -> y: *b m n, scale: *b m/row_block_size n/col_block_size",
    split="b m n",
    requires=_require_valid_call,
    samples=lambda: [(randn_bf16(2, 4, 511),)],
)

# The formula


@block_quant.formula
def _quantise(
    x: Tensor,
    min_scale: float,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    format, tile = format_of(dst_type), {-1: col_block_size, -2: row_block_size}
    largest = largest_magnitudes(x, tile)
    scale = largest / largest.new_full((), dst_type_max or format.largest)
    if min_scale:  # despite its name, it bounds the reciprocal of the scale
        cap = scale.new_full((), min_scale).reciprocal()
        scale = torch.where(scale.isfinite(), scale.minimum(cap), scale)
    return encode(x.float() / spread(scale, tile, x.shape), format), with_one_nan(scale)


block_quant.no_derivative()

# The chips


def _has_known_maximum(dst_type: int, dst_type_max: float = 0.0) -> bool:
    return dst_type_max in ((0, 15, 56, 224, 32768) if format_of(dst_type) == HIFLOAT8 else (0,))


limits(
    block_quant,
    float_dtypes("x"),
    Limit("fp16 or bf16", lambda x: x.dtype != torch.float32, A2_AND_A3),
    Limit("only int8 as dst_type", lambda dst_type: format_of(dst_type) == INT8, A2_AND_A3),
    Limit(
        "tiles of 1 x 128",
        lambda row_block_size, col_block_size: (row_block_size, col_block_size) == (1, 128),
        A2_AND_A3,
    ),
    Limit(
        "tiles of 1, 64, 128, 256 or 512 rows",
        lambda row_block_size: row_block_size in (1, 64, 128, 256, 512),
        ONLY_950,
    ),
    Limit(
        "tiles of 64, 128, 192 or 256 columns",
        lambda col_block_size: col_block_size in (64, 128, 192, 256),
        ONLY_950,
    ),
    Limit("a dst_type_max of 0, or for hifloat8 of 15, 56, 224 or 32768", _has_known_maximum),
    not_empty("x"),
)
