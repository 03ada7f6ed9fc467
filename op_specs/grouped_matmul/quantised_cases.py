"""The cases of the spec for quantised calls, and their samples. `quantised.py` has the shapes.

They split as unquantised calls do, but only between a scale's blocks, and fp4 only between bytes.
No operand or scale may stay `Partial`.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import torch

from npu_sharding import Form

from .._common import Call, Samples, TensorLike
from ..quant.formats import E2M1, E4M3, E5M2, FP4, INT8
from ..quant_matmul.operands import GROUP_SIZES, Scaling, packed_dims, unpacked_shapes, with_ndims
from ..quant_matmul.samples import (
    BF16_CODE,
    E2M1_CODE,
    E8M0_CODE,
    float_scale,
    mx_scale,
    quantised,
)
from .call import groups_inner_dim, operands_of, scaling_in


def _has_inner_mx(**call: object) -> bool:
    """The groups lie along `k`, and the scales are e8m0."""
    return groups_inner_dim(call) and scaling_in(call) is Scaling.MX


def _has_inner_blocks(**call: object) -> bool:
    """The groups lie along `k`, and the scales are floats for blocks of 128."""
    return groups_inner_dim(call) and scaling_in(call) is Scaling.BLOCKS


def _has_one_scale_for_each_group(scale: list[TensorLike]) -> bool:
    """The weight's scale is [G]."""
    return scale[0].ndim == 1


def _has_vector_scales(**call: object) -> bool:
    """Each scale is for a row, a column or a whole group."""
    return scaling_in(call) not in GROUP_SIZES


def _has_blocks(**call: object) -> bool:
    """The scales are floats for blocks of 128."""
    return scaling_in(call) is Scaling.BLOCKS


def _has_8_bit_operands(**call: object) -> bool:
    """The operands are not fp4."""
    return operands_of(call)[0].format not in FP4


def _packs_weight_along_k(**call: object) -> bool:
    """The fp4 weight is a transposed view."""
    return packed_dims(*operands_of(call))[1] == -2


def _shard_is_not_read_as_blocks(whole: Call, **shard: object) -> bool:
    """The shard's scales do not happen to have the shapes of scales in blocks."""
    try:
        return scaling_in(shard) is not Scaling.BLOCKS
    except ValueError:
        return False


def _has_more_than_a_byte(whole: Call, **shard: object) -> bool:
    """The shard's inner dim is not 2, which the chips refuse in fp4, unless the whole one is."""
    whole_shape, shard_shape = (unpacked_shapes(*operands_of(call))[0] for call in (whole, shard))
    return shard_shape[1] != 2 or whole_shape[1] == 2


def _by_rows(
    when: Callable[..., bool] | None, inputs: str, where: Callable[..., bool] | None = None
) -> Form:
    pattern = f"{inputs}, bias?: g n | sum k, group_list: g -> y: m n | sum k"
    return Form(pattern, when=when, split="n k", where=where)


def _by_inner_dim(
    when: Callable[..., bool], scales: str, where: Callable[..., bool] | None = None
) -> Form:
    pattern = f"x: m k, weight: k n, {scales}, group_list: g -> y: g m n"
    return Form(pattern, when=when, split="m n", where=where)


def _by_inner_dim_with_vectors(x_scale: str, weight_scale: str) -> Form:
    has_ndims = with_ndims(per_token_scale=len(x_scale.split()), scale=len(weight_scale.split()))

    def has_inner_vectors(**call: object) -> bool:
        return groups_inner_dim(call) and has_ndims(**call)

    has_inner_vectors.__doc__ = f"The groups lie along `k`, {has_ndims.__doc__}"
    scales = f"per_token_scale?: {x_scale}, scale: {weight_scale}"
    return _by_inner_dim(has_inner_vectors, scales, _shard_is_not_read_as_blocks)


_MX_SCALES = "per_token_scale: m k/64 2, scale: g k/64 n 2"

CASES = [
    _by_inner_dim(_has_inner_mx, "per_token_scale: m s 2, scale: s n 2"),
    _by_inner_dim(_has_inner_blocks, "per_token_scale: m s, scale: s n/128"),
    *(_by_inner_dim_with_vectors(*scales) for scales in product(("g", "g #m"), ("g", "g #n"))),
    _by_rows(_has_one_scale_for_each_group, "x: m k, weight: g k n, per_token_scale?: -, scale: g"),
    _by_rows(_has_vector_scales, "x: m k, weight: g k n, per_token_scale?: -, scale: g #n"),
    _by_rows(_has_blocks, "x: m k, weight: g k n, per_token_scale: m k/128, scale: g k/128 n/128"),
    _by_rows(_has_8_bit_operands, f"x: m k, weight: g k n, {_MX_SCALES}"),
    _by_rows(  # here `k` counts bytes
        _packs_weight_along_k,
        "x: m k, weight: g k n, per_token_scale: m k/32 2, scale: g k/32 n 2",
        _has_more_than_a_byte,
    ),
    _by_rows(None, f"x: m k/2, weight: g k n/2, {_MX_SCALES}", _has_more_than_a_byte),
]


def samples() -> Samples:
    """The second group is empty."""
    mx = {"scale_dtype": E8M0_CODE, "per_token_scale_dtype": E8M0_CODE}
    by_rows = {"group_list": torch.tensor([2, 2, 5]), "group_type": 0}
    calls = [
        {
            "x": [quantised(INT8, 5, 7)],
            "weight": [quantised(INT8, 3, 7, 6)],
            "per_token_scale": [float_scale(5)],
            "scale": [float_scale(3, 6).bfloat16()],
            "bias": [torch.randint(-99, 99, (3, 6), dtype=torch.int32)],
            **by_rows,
        },
        {  # the gradient of an expert layer's input
            "x": [quantised(E5M2, 5, 256)],
            "weight": [quantised(E4M3, 3, 6, 256).mT],
            "per_token_scale": [mx_scale(5, 4)],
            "scale": [mx_scale(3, 6, 4).transpose(1, 2)],
            **by_rows,
            **mx,
        },
        {
            "x": [quantised(E2M1, 5, 256)],
            "weight": [quantised(E2M1, 3, 256, 8)],
            "per_token_scale": [mx_scale(5, 4)],
            "scale": [mx_scale(3, 4, 8)],
            "x_dtype": E2M1_CODE,
            "weight_dtype": E2M1_CODE,
            **by_rows,
            **mx,
        },
        {  # the gradient of its weight
            "x": [quantised(E4M3, 70, 5).mT],
            "weight": [quantised(E5M2, 70, 6)],
            "per_token_scale": [mx_scale(4, 5).transpose(0, 1)],
            "scale": [mx_scale(4, 6)],
            "group_list": torch.tensor([3, 3, 70]),
            "group_type": 2,
            **mx,
        },
    ]
    return [call | {"split_item": 3, "output_dtype": BF16_CODE} for call in calls]
