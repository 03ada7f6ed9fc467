"""A call for each case, for two ranks. A shard of k has 256 values, the fewest that chips take."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import Call, Samples, randn_bf16
from ..quant.formats import E2M1, E4M3, E5M2, HIFLOAT8, INT8
from ..quant_matmul.samples import (
    BF16_CODE,
    E2M1_CODE,
    E8M0_CODE,
    HIFLOAT8_CODE,
    float_scale,
    mx_scale,
    quantised,
)

_M, _K, _N = 4, 512, 8


def _call(input: Tensor, x2: Tensor, **options: object) -> Call:
    return {"input": input, "x2": x2, "hcom": "tp", "world_size": 2, **options}


def _floats() -> Call:
    return _call(randn_bf16(_M, _K), randn_bf16(_N, _K).t() / 16)


def _int8(parts: int = 1) -> Call:
    scales = {"x1_scale": float_scale(_M, parts) / 8, "x2_scale": float_scale(parts, _N) / 8}
    return _call(quantised(INT8, _M, _K), quantised(INT8, _K, _N), **scales)


def _mx(input: Tensor, x2: Tensor) -> Call:
    """The scale of `x2` is transposed if `x2` is."""
    x2_scale = mx_scale(_N, _K // 64).transpose(0, 1)
    return _call(
        input,
        x2,
        x1_scale=mx_scale(_M, _K // 64),
        x2_scale=x2_scale.contiguous() if x2.is_contiguous() else x2_scale,
        group_sizes=[1, 1, 32],
        x1_scale_dtype=E8M0_CODE,
        x2_scale_dtype=E8M0_CODE,
    )


def _quantised(rows_in_blocks: int) -> list[Call]:
    fp4 = {"x1_dtype": E2M1_CODE, "x2_dtype": E2M1_CODE}
    square_blocks = _call(
        quantised(E4M3, 128 * rows_in_blocks, _K),
        quantised(E4M3, _K, _N),
        x1_scale=float_scale(rows_in_blocks, _K // 128),
        x2_scale=float_scale(_K // 128, 1),
        group_sizes=[128, 128, 128],
    )
    one_scale_each = _call(
        quantised(HIFLOAT8, _M, _K),
        quantised(HIFLOAT8, _K, _N),
        bias=torch.randn(_N),
        x1_scale=float_scale(1),
        x2_scale=float_scale(1),
        x1_dtype=HIFLOAT8_CODE,
        x2_dtype=HIFLOAT8_CODE,
    )
    calls = [
        _mx(quantised(E2M1, _M, _K), quantised(E2M1, _K, _N)) | fp4,
        _mx(quantised(E2M1, _M, _K), quantised(E2M1, _N, _K).t()) | fp4,
        _mx(quantised(E5M2, _M, _K), quantised(E4M3, _N, _K).t()),
        square_blocks,
        one_scale_each,
        _int8(),
    ]
    return [call | {"y_dtype": BF16_CODE} for call in calls]


def of_gather() -> Samples:
    return [_floats()]


def of_scatter() -> Samples:
    return [
        _floats(),
        _int8(parts=2) | {"bias": torch.randn(_N), "comm_mode": "aiv"},
        _int8(parts=2) | {"bias": torch.randn(2 * _N), "comm_mode": "aiv"},
    ]


def of_quant_gather() -> Samples:
    """Each rank gives whole blocks of rows."""
    return _quantised(rows_in_blocks=2)


def of_quant_scatter() -> Samples:
    return _quantised(rows_in_blocks=1)


def of_all_reduce() -> Samples:
    added = {"bias": randn_bf16(6), "x3": randn_bf16(2, 3, 6)}
    return [{"x1": randn_bf16(2, 3, 8), "x2": randn_bf16(8, 6), "hcom": "tp", **added}]
