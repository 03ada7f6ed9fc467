"""Compare two results of an op, with a tolerance that follows the dtype."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Difference(NamedTuple):
    """How many elements are out of tolerance, and the greatest differences."""

    differing: int
    total: int
    absolute: float = 0.0
    absolute_at: tuple[int, ...] = ()
    relative: float = 0.0
    relative_at: tuple[int, ...] = ()
    mismatch: str = ""  # of shapes or types, which leaves no element to compare

    @property
    def ok(self) -> bool:
        return not (self.differing or self.mismatch)

    def __str__(self) -> str:
        return self.mismatch or (
            f"{self.differing} of {self.total} elements differ, by up to {self.absolute:.3g} at "
            f"{list(self.absolute_at)} (relative: {self.relative:.3g} at {list(self.relative_at)})"
        )


def tolerance_for(values: Iterable[Any]) -> float:
    """Return the relative tolerance of the coarsest float type among the tensors."""
    dtypes = [v.dtype.to_real() for v in values if isinstance(v, Tensor) and is_inexact(v)]
    return max((_TOLERANCES.get(d) or torch.finfo(d).eps for d in dtypes), default=0.0)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def gaps(actual: Tensor, expected: Tensor) -> Tensor:
    """Equal infinities and two NaNs are no gap. A NaN on one side is an infinite one."""
    a, e = widen(actual), widen(expected)
    same = (a == e) | (a.isnan() & e.isnan())
    return (a - e).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def compare(
    actual: Any, expected: Any, rtol: float, atol: float | None = None, terms: Tensor | None = None
) -> Difference:
    """An element may be off by `rtol` of its own size, plus `atol`.

    Rounding errors follow the size of what was added up, and not that of the result. So by default
    `atol` is `rtol` of the root mean square of the tensor or the row, or of `terms`: the
    magnitudes of a partial sum's terms.
    """
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        same = not isinstance(actual, Tensor) and not isinstance(expected, Tensor)
        same = same and bool(actual == expected)
    else:
        same = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not same:
        return Difference(
            0, 0, mismatch=f"it is {_brief(actual)}, and should be {_brief(expected)}"
        )
    if not isinstance(expected, Tensor) or expected.numel() == 0:
        return Difference(0, 0)
    gap, size = gaps(actual, expected), widen(expected).abs().nan_to_num(0, 0)
    if not is_inexact(expected):
        wrong = actual.cpu() != expected.cpu()
    elif atol is None:
        squares = size.square()
        typical = squares.mean(-1, keepdim=True).clamp(min=squares.mean()).sqrt()
        if terms is not None:
            typical = typical.maximum(widen(terms).abs().nan_to_num(0, 0))
        limits = torch.finfo(expected.dtype)
        wrong = gap > rtol * (size + typical) + (limits.tiny * limits.eps * 4 if rtol else 0)
    else:
        wrong = gap > rtol * size + atol
    relative = (gap / size).nan_to_num(0, torch.inf)
    return Difference(int(wrong.sum()), gap.numel(), *_largest(gap), *_largest(relative))


def _largest(values: Tensor) -> tuple[float, tuple[int, ...]]:
    return float(values.max()), index_of(int(values.argmax()), values.shape)


def index_of(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))


def _brief(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


Key = tuple[int, int | None]


def each_return(returns: Sequence[Any]) -> Iterator[tuple[Key, Any]]:
    """Yield each output with its place among the returns, and in its list."""
    for position, value in enumerate(returns):
        if isinstance(value, (list, tuple)):
            yield from (((position, index), item) for index, item in enumerate(value))
        else:
            yield (position, None), value


def is_left_out(actual: Any, expected: Any) -> bool:
    """Where one kernel returns None, another may return an unwritten 0-dim or an empty tensor."""
    pair = (actual, expected)
    blank = [v is None or (isinstance(v, Tensor) and v.shape in ((), (0,))) for v in pair]
    return all(blank) and any(v is None for v in pair)
