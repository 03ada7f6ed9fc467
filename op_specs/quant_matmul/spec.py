"""Quantised matmul: y = (x1 * pertoken_scale) @ (x2 * scale) + bias, with batch dims `b`.

The batch dims, the rows `m` and the columns `n` split, and the inner dim `k` gives a partial sum,
to which one rank adds the bias. A dim that a scale spans splits only between its blocks, and a dim
of fp4 only between bytes. An integer result keeps `k` whole. No operand or scale stays `Partial`.
A call with `offset`, `y_scale`, a bias for each batch or a format for inference is not covered.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from .._chips import shard_keeps_limits
from .._common import Call, Samples, TensorLike
from ..quant.formats import E2M1, E4M3, E5M2, FP4, HIFLOAT8, INT8
from .call import (
    fake,
    operands_of,
    reference,
    require_valid_call,
    result_dtype,
    scaling_in,
    uncovered_feature,
)
from .operands import GROUP_SIZES, Scaling, packed_dims
from .samples import (
    BF16_CODE,
    E2M1_CODE,
    E8M0_CODE,
    HIFLOAT8_CODE,
    float_scale,
    mx_scale,
    quantised,
)

quant_matmul = declare(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,"
    " Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,"
    " int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    "y",
)


def _is_uncovered(bias: TensorLike | None, **call: object) -> bool:
    """The call has an offset, a `y_scale`, a bias for each batch, or a format for inference."""
    require_valid_call(bias=bias, **call)  # an uncovered call that is invalid must raise too
    return bool(uncovered_feature(call)) or (bias is not None and bias.ndim > 1)


def _has_integer_result(**call: object) -> bool:
    """The result is int8 or int32."""
    return result_dtype(call) in (torch.int8, torch.int32)


def _has_vector_scales(**call: object) -> bool:
    """The scales are 1-D."""
    return scaling_in(call) not in GROUP_SIZES


def _has_blocks(**call: object) -> bool:
    """Each row of `x1` has a scale for every 128 values."""
    return scaling_in(call) is Scaling.BLOCKS


def _has_square_blocks(**call: object) -> bool:
    """`x1` has a scale for each block of 128 x 128."""
    return scaling_in(call) is Scaling.SQUARE_BLOCKS


def _has_8_bit_operands(**call: object) -> bool:
    """The operands are not fp4."""
    return operands_of(call)[0].format not in FP4


def _packs(x1_dim: str, x2_dim: str) -> Callable[..., bool]:
    dims = {"m": -2, "k": -1}[x1_dim], {"k": -2, "n": -1}[x2_dim]

    def is_packed_so(**call: object) -> bool:
        return packed_dims(*operands_of(call)) == dims

    is_packed_so.__doc__ = f"`x1` is fp4 packed along `{x1_dim}`, and `x2` along `{x2_dim}`."
    return is_packed_so


def _with_group_sizes(scaling: Scaling) -> Callable[..., Tensor]:
    group_sizes = list(GROUP_SIZES[scaling])

    def pass_group_sizes(**local: object) -> Tensor:
        return quant_matmul(**local | {"group_sizes": group_sizes})

    pass_group_sizes.__doc__ = f"Pass group_sizes={group_sizes}, so that no rank works them out."
    return pass_group_sizes


def _chips_take_shard(whole: Call, **shard: object) -> bool:
    """Each chip that takes the whole call takes the shard, in int8 blocks or in fp4 too."""
    return shard_keeps_limits(quant_matmul, whole, shard)


def _in_blocks(scaling: Scaling, when: Callable[..., bool], inputs: str) -> Form:
    return Form(
        f"{inputs}, bias?: n | sum k -> y: *b m n | sum k",
        when=when,
        where=_chips_take_shard,
        kernel=_with_group_sizes(scaling),
    )


def _samples() -> Samples:
    """Each weight is a transposed view, as in a linear layer's forward pass."""
    mx = {"scale_dtype": E8M0_CODE, "pertoken_scale_dtype": E8M0_CODE, "group_sizes": [1, 1, 32]}
    calls: list[Call] = [
        {
            "x1": quantised(INT8, 2, 5, 7),
            "x2": quantised(INT8, 6, 7).mT,
            "pertoken_scale": float_scale(5),
            "scale": float_scale(6),
            "bias": torch.randint(-99, 99, (6,), dtype=torch.int32),
        },
        {
            "x1": quantised(E5M2, 4, 256),
            "x2": quantised(E4M3, 6, 256).mT,
            "pertoken_scale": mx_scale(4, 4),
            "scale": mx_scale(6, 4).transpose(0, 1),
            "bias": torch.randn(6),
            **mx,
        },
        {
            "x1": quantised(E2M1, 4, 256),
            "x2": quantised(E2M1, 6, 256).mT,
            "pertoken_scale": mx_scale(4, 4),
            "scale": mx_scale(6, 4).transpose(0, 1),
            "x1_dtype": E2M1_CODE,
            "x2_dtype": E2M1_CODE,
            **mx,
        },
        {
            "x1": quantised(HIFLOAT8, 4, 256),
            "x2": quantised(HIFLOAT8, 256, 256).mT,
            "pertoken_scale": float_scale(4, 2),
            "scale": float_scale(2, 2).mT,
            "x1_dtype": HIFLOAT8_CODE,
            "x2_dtype": HIFLOAT8_CODE,
            "group_sizes": [1, 128, 128],
        },
    ]
    return [call | {"output_dtype": BF16_CODE} for call in calls]


_MX_SCALES = "pertoken_scale: *#b m k/64 2, scale: *#b k/64 n 2"

quant_matmul.spec(
    [
        Form(
            "x1: *#b m k, x2: *#b k n, scale: #n, bias?: n -> y: *b m n",
            when=_has_integer_result,
            split="b m n",
        ),
        Form(
            "x1: *#b m k, x2: *#b k n, pertoken_scale?: #m, scale: #n, bias?: n | sum k"
            " -> y: *b m n | sum k",
            when=_has_vector_scales,
        ),
        _in_blocks(
            Scaling.BLOCKS,
            _has_blocks,
            "x1: *#b m k, x2: *#b k n, pertoken_scale: *#b m k/128, scale: *#b k/128 n/128",
        ),
        _in_blocks(
            Scaling.SQUARE_BLOCKS,
            _has_square_blocks,
            "x1: *#b m k, x2: *#b k n, pertoken_scale: *#b m/128 k/128, scale: *#b k/128 n/128",
        ),
        _in_blocks(Scaling.MX, _has_8_bit_operands, f"x1: *#b m k, x2: *#b k n, {_MX_SCALES}"),
        _in_blocks(  # here `k` counts bytes
            Scaling.MX,
            _packs("k", "k"),
            "x1: *#b m k, x2: *#b k n, pertoken_scale: *#b m k/32 2, scale: *#b k/32 n 2",
        ),
        _in_blocks(Scaling.MX, _packs("k", "n"), f"x1: *#b m k/2, x2: *#b k n/2, {_MX_SCALES}"),
        _in_blocks(Scaling.MX, _packs("m", "n"), f"x1: *#b m/2 k, x2: *#b k n/2, {_MX_SCALES}"),
        _in_blocks(Scaling.MX, _packs("m", "k"), f"x1: *#b m/2 k, x2: *#b k/2 n, {_MX_SCALES}"),
    ],
    split="b m n k",
    requires=require_valid_call,
    unless=_is_uncovered,
    samples=_samples,
)

quant_matmul.reference(reference)
quant_matmul.fake(fake)
quant_matmul.no_derivative()
