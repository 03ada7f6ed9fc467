"""Compare two results of an op, element by element. `tolerance.py` says how closely."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: Names an output: its position among the op's returns, and its index if that return is a list.
OutputKey = tuple[int, int | None]

_INT_DTYPE_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: An element is an outlier if it is more than this many times the upper quartile.
_OUTLIER_FACTOR = 64


class Difference(NamedTuple):
    """How many elements are out of tolerance, and the greatest differences with their indices."""

    differing: int
    total: int
    absolute: float = 0.0
    absolute_at: tuple[int, ...] = ()
    relative: float = 0.0
    relative_at: tuple[int, ...] = ()
    mismatch: str = ""  # set if the shapes or types differ, so that no elements were compared

    @property
    def ok(self) -> bool:
        return not (self.differing or self.mismatch)

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        return (
            f"{self.differing} of {self.total} elements differ, by up to {self.absolute:.3g} at "
            f"{list(self.absolute_at)} (relative: {self.relative:.3g} at {list(self.relative_at)})"
        )


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_wide_float(tensor: Tensor) -> bool:
    """Whether it is a float of 16 bits or more. The 8-bit floats lack most ops, such as `add`."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def comparable(tensor: Tensor) -> Tensor:
    """Return the values on the CPU, in a float dtype of 32 bits or more, which has every op."""
    values = tensor.detach().cpu()
    if not is_inexact(tensor):
        return values.double()
    if tensor.itemsize < 4:
        return values.float()
    return values


def abs_differences(actual: Tensor, expected: Tensor) -> Tensor:
    """Return `|actual - expected|`. Equal infinities or two NaNs give 0, and one NaN inf."""
    actual, expected = comparable(actual), comparable(expected)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap = (actual - expected).abs().nan_to_num_(nan=torch.inf, posinf=torch.inf)
    return gap.masked_fill_(same, 0)


def abs_values(tensor: Tensor) -> Tensor:
    """Return the absolute values on the CPU, with 0 for each NaN and infinity."""
    return comparable(tensor).abs().nan_to_num_(nan=0, posinf=0)


def compare(
    actual: object,
    expected: object,
    rtol: float,
    atol: float | None = None,
    terms: Tensor | None = None,
    before: Tensor | None = None,
) -> Difference:
    """Compare two results. A float may be off by `rtol * |expected| + atol`, and nothing else may.

    Args:
        atol: by default, `rtol` times the typical magnitude in the tensor or in the element's row.
            Rounding errors follow the size of the numbers that were added up, so a sum that
            cancels to almost 0 has a large relative error.
        terms: for a `Partial` sum, the sum of its terms' absolute values. Where that is larger
            than the typical magnitude, it sets the default `atol`.
        before: for an input that the op writes to, its value before the call. The default
            tolerance is then relative to the change, so that a small update must be right too.
    """
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        has_tensor = isinstance(actual, Tensor) or isinstance(expected, Tensor)
        if not has_tensor and actual == expected:
            return Difference(0, 0)
        return _mismatch(actual, expected)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return _mismatch(actual, expected)
    if expected.numel() == 0:
        return Difference(0, 0)
    if is_identical(actual, expected):
        origin = (0,) * expected.ndim
        return Difference(0, expected.numel(), 0.0, origin, 0.0, origin)

    gap = abs_differences(actual, expected)
    magnitude = abs_values(expected)
    if not is_inexact(expected):
        wrong = actual.cpu() != expected.cpu()
    elif atol is not None:
        wrong = gap > rtol * magnitude + atol
    else:
        wrong = _beyond_default_tolerance(gap, magnitude, expected, rtol, terms, before)
    relative = (gap / magnitude).nan_to_num_(nan=0, posinf=torch.inf)
    return Difference(int(wrong.sum()), gap.numel(), *_largest(gap), *_largest(relative))


def _mismatch(actual: object, expected: object) -> Difference:
    text = f"it is {_describe(actual)}, and should be {_describe(expected)}"
    return Difference(0, 0, mismatch=text)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return repr(value)


def _beyond_default_tolerance(
    gap: Tensor,
    magnitude: Tensor,
    expected: Tensor,
    rtol: float,
    terms: Tensor | None,
    before: Tensor | None,
) -> Tensor:
    """Return the mask of the wrong elements. It works in place where it can, to save memory."""
    finfo = torch.finfo(expected.dtype)
    # Near 0 the dtype has only subnormal numbers, so allow four steps between those.
    underflow = finfo.tiny * finfo.eps * 4 if rtol else 0
    excess = gap - underflow
    scale = magnitude
    if before is not None:
        scale = magnitude.minimum(abs_differences(before, expected))
        # Storing the updated value rounds it, however small the update is.
        excess -= min(rtol, 4 * finfo.eps) * magnitude
    excess.sub_(scale, alpha=rtol)

    wrong = excess > 0
    if terms is not None:
        wrong &= excess > rtol * abs_values(terms)
    if wrong.any():  # the typical magnitude is slow to compute, and most results pass without it
        wrong &= excess > rtol * _typical_magnitude(scale)
    return wrong


def _typical_magnitude(magnitude: Tensor) -> Tensor:
    """Return for each row the root mean square of the row or of the tensor, whichever is larger.

    Outliers count as 0. Otherwise a mask's fill of -1e9 would let any error pass in the rest.
    """
    # The quartile is estimated from about 2**16 elements. An odd step does not meet the same
    # column of every row when the width is a power of 2.
    step = (magnitude.numel() // 2**16) | 1
    subset = magnitude.flatten()[::step]
    values, counts = subset[subset > 0].bfloat16().unique(return_counts=True)
    if len(values) == 0:
        return magnitude.new_zeros(())
    quartile = _upper_quartile(values, counts)

    rows = torch.atleast_1d(magnitude / quartile)  # scaled, so that the squares do not overflow
    tensor_mean_square = rows.masked_fill(rows > _OUTLIER_FACTOR, 0).square_().mean()

    # An outlier that repeats is a mask's fill. It is left out even where it covers a whole row.
    is_frequent = counts > max(1, len(subset) // 64)
    for fill in values[(values > _OUTLIER_FACTOR * quartile) & is_frequent].tolist():
        rows.masked_fill_((magnitude - fill).abs_() <= fill / 64, 0)

    # Any other outlier must be one in its row too, so a row of large values keeps its own scale.
    is_outlier = rows > _OUTLIER_FACTOR
    if is_outlier.any():
        medians = rows.median(-1, keepdim=True).values
        rows.masked_fill_(is_outlier & (rows > _OUTLIER_FACTOR * medians), 0)

    row_norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64)
    row_mean_squares = row_norms.square_() / rows.shape[-1]
    typical = row_mean_squares.clamp(min=tensor_mean_square).sqrt() * quartile
    if magnitude.ndim == 0:
        return typical[0]
    return typical.to(magnitude.dtype)


def _upper_quartile(values: Tensor, counts: Tensor) -> float:
    """Return the upper quartile of sorted values, each of which occurs `counts` times.

    No value counts for more than 1/256 of the elements. So a mask's fill stays above the quartile
    even where it covers most of the tensor.
    """
    largest_count = max(1, int(counts.sum()) // 256)
    cumulative = counts.clamp(max=largest_count).cumsum(0)
    is_below = cumulative <= 3 * (cumulative[-1] - 1) // 4
    return float(values[int(is_below.sum())])


def _largest(values: Tensor) -> tuple[float, tuple[int, ...]]:
    return float(values.max()), index_of(int(values.argmax()), values.shape)


def index_of(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Turn a position in the flattened tensor into an index for each dim."""
    index = []
    for size in reversed(shape):
        position, remainder = divmod(position, size)
        index.append(remainder)
    return tuple(reversed(index))


def is_identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one dtype hold the same bits."""
    is_large_8_bit = a.itemsize == 1 and a.numel() > 0 and a.numel() % 4096 == 0
    if is_large_8_bit and a.shape == b.shape:
        # `torch.equal` is far faster on an eighth as many elements.
        a = a.detach().flatten().clone().view(torch.int64)
        b = b.detach().flatten().clone().view(torch.int64)
    elif a.is_floating_point():  # as floats, a NaN would differ from itself
        a = a.detach().view(_INT_DTYPE_BY_ITEMSIZE[a.itemsize])
        b = b.detach().view(_INT_DTYPE_BY_ITEMSIZE[b.itemsize])
    return torch.equal(a, b.to(a.device))


def is_left_out(actual: object, expected: object) -> bool:
    """Whether both kernels leave this output out.

    Where one returns None, another may return an unwritten 0-dim tensor or an empty one.
    """
    if actual is not None and expected is not None:
        return False
    other = expected if actual is None else actual
    return other is None or (isinstance(other, Tensor) and other.shape in ((), (0,)))
