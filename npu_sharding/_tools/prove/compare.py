"""Compare two results of an op, element by element. `tolerance.py` says how closely."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE = 64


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


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def comparable(tensor: Tensor) -> Tensor:
    """Return the values on the CPU, in a dtype that has every op and loses nothing."""
    if not is_inexact(tensor):
        return tensor.detach().cpu().double()
    return tensor.detach().cpu().float() if tensor.itemsize < 4 else tensor.detach().cpu()


def gaps(actual: Tensor, expected: Tensor) -> Tensor:
    """Equal infinities and two NaNs are no gap. A NaN on one side is an infinite one."""
    a, e = comparable(actual), comparable(expected)
    same = (a == e) | (a.isnan() & e.isnan())
    return (a - e).abs().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def abs_values(tensor: Tensor) -> Tensor:
    return comparable(tensor).abs().nan_to_num_(0, 0)


def compare(
    actual: Any,
    expected: Any,
    rtol: float,
    atol: float | None = None,
    terms: Tensor | None = None,
    before: Tensor | None = None,
) -> Difference:
    """An element may be off by `rtol` of its own size, plus `atol`.

    Rounding errors follow the size of what was added up, and not that of the result. So by default
    `atol` is `rtol` of the usual size in the tensor or the row, or of `terms`: the magnitudes of a
    partial sum's terms. With `before`, the value that was overwritten, sizes are the change's.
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
    if is_identical(actual, expected):
        origin = (0,) * expected.ndim
        return Difference(0, expected.numel(), 0.0, origin, 0.0, origin)
    gap, size = gaps(actual, expected), abs_values(expected)
    if not is_inexact(expected):
        wrong = actual.cpu() != expected.cpu()
    elif atol is not None:
        wrong = gap > rtol * size + atol
    else:
        limits, judged = torch.finfo(expected.dtype), size
        excess = gap - (limits.tiny * limits.eps * 4 if rtol else 0)
        if before is not None:
            judged = size.minimum(gaps(before, expected))
            excess -= min(rtol, 4 * limits.eps) * size
        wrong = excess.sub_(judged, alpha=rtol) > 0
        if terms is not None:
            wrong &= excess > rtol * abs_values(terms)
        if wrong.any():
            wrong &= excess > rtol * _usual_size(judged)
    relative = (gap / size).nan_to_num_(0, torch.inf)
    return Difference(int(wrong.sum()), gap.numel(), *_largest(gap), *_largest(relative))


def is_identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one dtype hold the same bits."""
    if a.itemsize == 1 and a.shape == b.shape and a.numel() % 4096 == 0 < a.numel():
        a, b = (t.detach().flatten().clone().view(torch.int64) for t in (a, b))  # far faster
    elif a.is_floating_point():
        a, b = (t.detach().view(_BITS[t.itemsize]) for t in (a, b))
    return torch.equal(a, b.to(a.device))


def _usual_size(size: Tensor) -> Tensor:
    """Return for each row the root mean square of it or of the tensor, without huge elements.

    Huge is far above the upper quartile. A value that repeats, as a mask's fill does, has little
    weight in that quartile, so it is huge even where it fills most of the tensor.
    """
    some = size.flatten()[:: size.numel() // 2**16 | 1]
    values, counts = some[some > 0].bfloat16().unique(return_counts=True)
    if not len(values):
        return size.new_zeros(())
    weights = counts.clamp(max=max(1, int(counts.sum()) // 256)).cumsum(0)
    quartile = float(values[int((weights <= 3 * (weights[-1] - 1) // 4).sum())])
    rows = torch.atleast_1d(size / quartile)
    of_tensor = rows.masked_fill(rows > _HUGE, 0).square_().mean()
    is_fill = (values > _HUGE * quartile) & (counts > max(1, len(some) // 64))
    for fill in values[is_fill].tolist():
        rows.masked_fill_((size - fill).abs_() <= fill / 64, 0)
    if (huge := rows > _HUGE).any():  # a row that is huge throughout keeps its own scale
        rows.masked_fill_(huge & (rows > _HUGE * rows.median(-1, keepdim=True).values), 0)
    of_rows = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64).square_()
    usual = (of_rows / rows.shape[-1]).clamp(min=of_tensor).sqrt() * quartile
    return usual.to(size.dtype) if size.ndim else usual[0]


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
