"""The MX quantisers: each block of values shares one scale, which is a power of two.

Scales are stored in pairs. So a blocked dim splits only where each shard starts at a multiple of
two blocks, which is 64 values by default. fp4 packs two values of the last dim into a byte, so
that dim splits only at even places. The other dims split freely.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from .._chips import (
    ONLY_950,
    Limit,
    float_dtypes,
    limits,
    ndim_between,
    not_empty,
    only_on,
    shard_keeps_limits,
)
from .._common import Call, Samples, TensorLike, randn_bf16, require_floats
from .blocks import MX_BLOCK, MxRecipe, in_pairs, spread
from .formats import E1M2, E2M1, FP4, FP8, format_of, require_packable, require_round_mode


def value_dtype(dst_type: int) -> torch.dtype:
    return format_of(dst_type).dtype


mx_quant = declare(
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296,'
    " int block_size=32, int? scale_alg=0, float dst_type_max=0., float max_low_bound=0.)"
    " -> (Tensor, Tensor)",
    "y scale",
    y=value_dtype,
    scale=torch.uint8,
)
dual_axis_quant = declare(
    'npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode="rint",'
    " int dst_type=296, int scale_alg=0, float? dst_type_max=0.)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "y1 scale1 y2 scale2",
    y1=value_dtype,
    scale1=torch.uint8,
    y2=value_dtype,
    scale2=torch.uint8,
)
block_mx_quant = declare(
    'npu_dynamic_block_mx_quant(Tensor input, *, str round_mode="rint", int dst_type=296,'
    " int scale_alg=0, float dst_type_max=0.) -> (Tensor, Tensor, Tensor)",
    "y scale1 scale2",
    y=value_dtype,
    scale1=torch.uint8,
    scale2=torch.uint8,
)

# The specs


def recipe_of(call: Call) -> MxRecipe:
    """Read an MX op's options, of which some ops and older wheels lack a few."""
    format = format_of(call["dst_type"])
    if format not in (*FP8, *FP4):
        raise ValueError(f"'dst_type' is {format.name}, which has no MX form. Pass fp8 or fp4.")
    require_round_mode(format, call["round_mode"])
    scale_alg = call.get("scale_alg") or 0
    if scale_alg not in (0, 1, 2):
        raise ValueError(f"'scale_alg' is {scale_alg}. Pass 0, 1 or 2.")
    bounds = {name: call.get(name) or 0.0 for name in ("dst_type_max", "max_low_bound")}
    for name, bound in bounds.items():
        if not bound >= 0:
            raise ValueError(f"'{name}' is {bound}. Pass a positive number, or 0 for none.")
    return MxRecipe(format, call["round_mode"], scale_alg, **bounds)


def _require_valid_call(input: TensorLike, **call: Any) -> None:
    """The input is a float tensor, whose last dim is even for fp4, and the options are known."""
    require_floats(input=input)
    if input.ndim == 0:
        raise ValueError("'input' has no dims. Pass a tensor that has a dim to quantise along.")
    require_packable(recipe_of(call).format, input.shape[-1])
    block_size = call.get("block_size", MX_BLOCK)
    if block_size not in range(MX_BLOCK, 1025, MX_BLOCK):
        raise ValueError(f"'block_size' is {block_size}. Pass a multiple of 32, up to 1024.")


def is_fp8(dst_type: int) -> bool:
    """The values are fp8, one in each byte."""
    return format_of(dst_type) in FP8


def _along_last_dim(input: TensorLike, axis: int) -> bool:
    """The blocks lie along the last dim, which fp4 also packs."""
    return axis in (-1, input.ndim - 1)


def _chips_take_shard(whole: Call, **shard: object) -> bool:
    """A chip that takes the whole call takes the shard, which in fp32 needs a full block."""
    return shard_keeps_limits(mx_quant, whole, shard)


def _one_axis_samples() -> Samples:
    return [
        {"input": randn_bf16(4, 255), "dst_type": torch.float8_e4m3fn, "scale_alg": 1},
        {"input": randn_bf16(4, 256)},
        {"input": randn_bf16(2, 256, 8), "axis": -2},
    ]


def _two_axes_samples() -> Samples:
    return [
        {"input": randn_bf16(2, 255, 128), "dst_type": torch.float8_e4m3fn},
        {"input": randn_bf16(128, 256)},
    ]


mx_quant.spec(
    [
        Form(
            "input: *a k@axis *z -> y: *a k *z, scale: *a k/(2 block_size) *z 2",
            split="a k z",
            when=is_fp8,
        ),
        Form(
            "input: *a k -> y: *a k/2, scale: *a k/(2 block_size) 2",
            split="a k",
            when=_along_last_dim,
        ),
        Form(
            "input: *a k@axis *z n -> y: *a k *z n/2, scale: *a k/(2 block_size) *z n 2",
            split="a k z n",
        ),
    ],
    requires=_require_valid_call,
    where=_chips_take_shard,
    samples=_one_axis_samples,
)
dual_axis_quant.spec(
    [
        Form(
            "input: *b m n -> y1: *b m n, scale1: *b m n/64 2, y2: *b m n, scale2: *b m/64 n 2",
            when=is_fp8,
        ),
        Form(
            "input: *b m n -> y1: *b m n/2, scale1: *b m n/64 2, y2: *b m n/2, scale2: *b m/64 n 2"
        ),
    ],
    split="b m n",
    requires=_require_valid_call,
    samples=_two_axes_samples,
)
block_mx_quant.spec(
    [
        Form("input: *b m n -> y: *b m n, scale1: *b m n/64 2, scale2: *b m/64 n 2", when=is_fp8),
        Form("input: *b m n -> y: *b m n/2, scale1: *b m n/64 2, scale2: *b m/64 n 2"),
    ],
    split="b m n",
    requires=_require_valid_call,
    samples=_two_axes_samples,
)

# The formulas


@mx_quant.formula
def _along_one_dim(
    input: Tensor, axis: int, block_size: int, **call: object
) -> tuple[Tensor, Tensor]:
    y, scales = recipe_of(call).quantise(input, {axis: block_size})
    return y, in_pairs(scales, axis)


@dual_axis_quant.formula
def _along_two_dims(input: Tensor, **call: object) -> tuple[Tensor, ...]:
    along_rows = _along_one_dim(input, -1, MX_BLOCK, **call)
    along_columns = _along_one_dim(input, -2, MX_BLOCK, **call)
    return *along_rows, *along_columns


@block_mx_quant.formula
def _in_square_tiles(input: Tensor, **call: object) -> tuple[Tensor, Tensor, Tensor]:
    y, scales = recipe_of(call).quantise(input, {-2: MX_BLOCK, -1: MX_BLOCK})
    for_each_row = spread(scales, {-2: MX_BLOCK}, input.shape)
    for_each_column = spread(scales, {-1: MX_BLOCK}, input.shape)
    return y, in_pairs(for_each_row, -1), in_pairs(for_each_column, -2)


mx_quant.no_derivative()
dual_axis_quant.no_derivative()
block_mx_quant.no_derivative()

# The chips


def _algorithm_fits_format(**call: object) -> bool:
    recipe = recipe_of(call)
    return recipe.scale_alg in ((0, 1) if recipe.format in FP8 else (0, 2))


def _maximum_fits_format(**call: object) -> bool:
    """Algorithm 2 may aim at up to twice the format's largest value."""
    recipe = recipe_of(call)
    if recipe.scale_alg != 2 or recipe.dst_type_max == 0:
        return True
    return recipe.format.largest <= recipe.dst_type_max <= 2 * recipe.format.largest


def _has_whole_block_in_fp32(input: TensorLike, axis: int, block_size: int) -> bool:
    if input.dtype != torch.float32 or not -input.ndim <= axis < input.ndim:
        return True
    return block_size == MX_BLOCK and input.shape[axis] >= MX_BLOCK


def _tiles_have_their_maximum(**call: object) -> bool:
    recipe = recipe_of(call)
    is_steered = recipe.scale_alg == 2 and recipe.format == E2M1
    return recipe.dst_type_max in ((0, 6, 7) if is_steered else (0,))


#: The limits that all MX ops have on their options.
OPTION_LIMITS = (
    Limit("scale_alg=1 only for fp8, and 2 only for fp4", _algorithm_fits_format),
    Limit("a dst_type_max of 0, or 6 to 12 for e2m1, 1.75 to 3.5 for e1m2", _maximum_fits_format),
)
#: What the other chips have in their place.
INSTEAD = "npu_dynamic_quant or npu_dynamic_block_quant, to int8"
_E1M2_LIMIT = Limit(
    "only scale_alg=0 for e1m2",
    lambda dst_type, scale_alg=0: format_of(dst_type) != E1M2 or not scale_alg,
)

only_on(ONLY_950, [mx_quant, dual_axis_quant, block_mx_quant], instead=INSTEAD)
limits([mx_quant, dual_axis_quant, block_mx_quant], *OPTION_LIMITS)
limits(
    mx_quant,
    float_dtypes("input"),
    ndim_between("input", 1, 7),
    Limit("fp32 only in blocks of 32, along a dim of 32 or more", _has_whole_block_in_fp32),
    Limit(
        "a max_low_bound only with scale_alg=1",
        lambda scale_alg=0, max_low_bound=0: scale_alg == 1 or not max_low_bound,
    ),
    Limit(
        "scale_alg=2 only in blocks of 32",
        lambda block_size, scale_alg=0: scale_alg != 2 or block_size == MX_BLOCK,
        manual_only=True,
    ),
    _E1M2_LIMIT._replace(manual_only=True),
)
limits(
    [dual_axis_quant, block_mx_quant],
    Limit("fp16 or bf16", lambda input: input.dtype in (torch.float16, torch.bfloat16)),
    _E1M2_LIMIT,
)
limits(dual_axis_quant, ndim_between("input", 2, 7, manual_only=True))
limits(
    block_mx_quant,
    ndim_between("input", 2, 3),
    not_empty("input")._replace(manual_only=False),
    Limit("no scale_alg=1", lambda scale_alg: scale_alg != 1),
    Limit("a dst_type_max of 0, or of 6 or 7 with scale_alg=2", _tiles_have_their_maximum),
)
