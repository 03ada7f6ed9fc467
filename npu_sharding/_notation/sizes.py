"""Arithmetic on sizes and strides, which may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence


def guard_or_false(condition: object) -> bool:
    """Decide a comparison of sizes, which may be symbolic.

    torch raises for a size that depends on a tensor's values. Such a comparison counts as false.
    """
    try:
        return bool(condition)
    except RuntimeError:
        return False


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def dim_order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the dims from the outermost in memory to the innermost.

    An expanded tensor, which has a stride of 0, counts as contiguous.
    """
    if any(guard_or_false(stride == 0) for stride in strides):
        return tuple(range(len(shape)))

    def lies_outside(dim: int, other: int) -> bool:
        if guard_or_false(strides[dim] == strides[other]):
            # Then the inner one has size 1, as in [1, n] with strides (1, 1), which is transposed.
            return guard_or_false(shape[dim] > shape[other])
        return guard_or_false(strides[dim] > strides[other])

    order: list[int] = []
    for dim in range(len(shape)):
        position = len(order)
        while position > 0 and lies_outside(dim, order[position - 1]):
            position -= 1
        order.insert(position, dim)
    return tuple(order)


def dense_strides(shape: Sequence[int], dim_order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a tensor without gaps, whose dims lie in memory in this order."""
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dim_order):
        strides[dim] = stride
        size = shape[dim]
        stride = stride * (max(size, 1) if isinstance(size, int) else size)
    return tuple(strides)
