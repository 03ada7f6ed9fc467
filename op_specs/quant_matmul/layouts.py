"""How the chips tell a transposed view. Their matmuls have no flag for it.

In a quantised call a shard keeps the whole tensor's dim order, so the `TensorInfo` of a shard has
the strides that the kernel will see, and these functions serve the planner too.
"""

from __future__ import annotations

from .._common import TensorLike
from .operands import Operand


def is_transposed(matrices: TensorLike) -> bool:
    """Whether it has exactly the strides of a contiguous tensor's `.mT`. So has a single value."""
    *batch_sizes, rows, columns = matrices.shape
    wanted, step = [1, rows], rows * columns
    for size in reversed(batch_sizes):
        wanted.insert(0, step)
        step *= size
    return list(matrices.stride()) == wanted


def is_single_value(matrices: TensorLike) -> bool:
    """Such a matrix counts as transposed or not, as the call needs it."""
    return tuple(matrices.shape[-2:]) == (1, 1)


def is_transposed_matrix(matrices: TensorLike) -> bool:
    """Whether it cannot stand where the chips want a matrix that is not transposed."""
    return is_transposed(matrices) and not is_single_value(matrices)


def has_scale_transposed_alike(operand: Operand[TensorLike]) -> bool:
    """For an operand with a scale in blocks, whose dims stand before the pair of an MX scale."""
    assert operand.scale is not None
    first_dims = (operand.values, -2), (operand.scale, -3 if operand.has_mx_scale else -2)
    transposed = set()
    for tensor, dim in first_dims:
        rows, columns, strides = tensor.shape[dim], tensor.shape[dim + 1], tensor.stride()
        if (rows, columns) != (1, 1) and rows * columns > 0:
            transposed.add(strides[dim + 1] == strides[dim] * rows)
    return len(transposed) < 2
