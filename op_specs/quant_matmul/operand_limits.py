"""What the chips ask of the operands of any quantised matmul, and how they tell a transposed view.

In a quantised call a shard keeps the whole tensor's dim order. So the `TensorInfo` of a shard has
the strides that the kernel will see, and the planner may check these limits on strides too.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._chips import ONLY_950, Limit
from .._common import Call, TensorLike
from ..quant.formats import E2M1, FP8, HIFLOAT8, INT8
from .operands import Operand

Operands = tuple[Operand[TensorLike], Operand[TensorLike]]


def operand_limits(operands_of: Callable[[Call], Operands]) -> list[Limit]:
    """Return the limits that all quantised matmuls have, for the op with these arguments."""
    return [
        Limit(
            "two operands in int8, fp8 or hifloat8; with MX scales, in fp8 or e2m1",
            lambda **call: _have_formats_of_one_kind(operands_of(call)),
            ONLY_950,
        ),
        Limit(
            "fp32 scales for fp8 and hifloat8, unless they are MX scales",
            lambda **call: all(map(_has_scale_dtype, operands_of(call))),
            ONLY_950,
        ),
    ]


def are_int8(operands: Operands) -> bool:
    return all(operand.format == INT8 for operand in operands)


def _have_formats_of_one_kind(operands: Operands) -> bool:
    formats = {operand.format for operand in operands}
    others = [{E2M1}] if operands[0].has_mx_scale else [{INT8}, {HIFLOAT8}]
    return formats <= set(FP8) or formats in others


def _has_scale_dtype(operand: Operand[TensorLike]) -> bool:
    if operand.scale is None or operand.has_mx_scale or operand.format == INT8:
        return True
    return operand.scale.dtype == torch.float32


def is_transposed(matrices: TensorLike) -> bool:
    """Whether it has exactly the strides of a contiguous tensor's `.mT`. So has a single value."""
    *batch_sizes, rows, columns = matrices.shape
    wanted, step = [1, rows], rows * columns
    for size in reversed(batch_sizes):
        wanted.insert(0, step)
        step *= size
    return list(matrices.stride()) == wanted


def is_only_transposed(matrices: TensorLike) -> bool:
    """Whether it is transposed and has several values. A single one passes for either layout."""
    return is_transposed(matrices) and tuple(matrices.shape[-2:]) != (1, 1)


def have_scales_transposed_alike(operands: Operands) -> bool:
    """For operands whose scales are in blocks."""
    return all(map(_has_scale_transposed_alike, operands))


def _has_scale_transposed_alike(operand: Operand[TensorLike]) -> bool:
    assert operand.scale is not None
    row_dims = (operand.values, -2), (operand.scale, -3 if operand.has_mx_scale else -2)
    transposed = set()
    for tensor, dim in row_dims:
        rows, columns, strides = tensor.shape[dim], tensor.shape[dim + 1], tensor.stride()
        if rows * columns > 1:
            transposed.add(strides[dim + 1] == strides[dim] * rows)
    return len(transposed) < 2
