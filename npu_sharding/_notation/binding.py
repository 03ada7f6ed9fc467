"""Bind a checked form to the shapes of one call: give each named dim its size.

First the pattern is expanded. A run `*b` of two dims becomes the dims `b[0]` and `b[1]`, each `?`
gets a name of its own, and item 3 of a list marked `each` gets `d#3` for `d`. That step depends
only on each tensor's `ndim`, and is cached. Then the sizes are solved, for each call. They may be
symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from .._errors import ShardingError
from .checked import CheckedForm
from .expansion import Ambiguous, ExpandedPattern, Factors, Slot, expand, size_of
from .pattern import ANY, Axis
from .signature import Arguments
from .sizes import guard_or_false


class ShapeBinding(NamedTuple):
    """A pattern, bound to one call.

    Attributes:
        sizes: the global size of each named dim.
        factors: for each input, the factors of each of its dims. A dim that broadcasts has none.
    """

    expanded: ExpandedPattern
    sizes: dict[str, int]
    factors: tuple[tuple[Factors, ...], ...]

    @property
    def axes(self) -> list[list[str | None]]:
        """For each input, the name of the first factor of each of its dims."""
        return [[_first_name(dim) for dim in dims] for dims in self.factors]

    def must_divide(self, dim: str) -> bool:
        """Whether `dim` splits only into equal shards, as a factor of a packed dim does.

        Being packed with a split dim of size 1 does not count.
        """
        split = self.expanded.checked.split
        others = self.expanded.packed_with.get(dim, ())
        return any(other not in split or self.sizes[str(other)] != 1 for other in others)


def _first_name(dim: Factors) -> str | None:
    return dim[0] if dim and isinstance(dim[0], str) else None


def bind(checked: CheckedForm, arguments: Arguments) -> ShapeBinding:
    """Raise `ShardingError` if the call's shapes do not fit the pattern."""
    keys: list[tuple[str, int | None]] = []
    shapes = []
    for name, index, tensor in checked.signature.each_tensor(arguments):
        keys.append((name, index))
        shapes.append(tensor.shape)
    for name in checked.sizes:  # an argument in `sizes=` is bound like a tensor of that shape
        if (value := arguments[name]) is not None:
            keys.append((name, None))
            shapes.append(tuple(value) if isinstance(value, (list, tuple)) else (value,))
    names = checked.dim_arguments + checked.block_arguments
    values = tuple([(name, arguments[name]) for name in names]) if names else ()
    expanded = expand(checked, tuple(keys), tuple(map(len, shapes)), values)
    if (dim_names := expanded.plain_dim_names) is not None:
        # The commonest pattern, in which each dim has one name. `_solve_sizes` reports a mismatch.
        flat = [*chain.from_iterable(shapes)]
        sizes = dict(zip(dim_names, flat, strict=True))
        if set(map(type, flat)) <= {int} and [*map(sizes.get, dim_names)] == flat:
            return ShapeBinding(expanded, sizes, expanded.input_dims)
    sizes = _solve_sizes(expanded.inputs + expanded.sizes, shapes)
    return ShapeBinding(expanded, sizes, tuple(map(_factors_of, expanded.inputs, shapes)))


def _factors_of(slot: Slot, shape: Sequence[int]) -> tuple[Factors, ...]:
    if True not in slot.may_broadcast:
        return slot.dims
    factors = []
    for dim, may_broadcast, size in zip(slot.dims, slot.may_broadcast, shape, strict=True):
        factors.append(() if may_broadcast and guard_or_false(size == 1) else dim)
    return tuple(factors)


def _solve_sizes(slots: Sequence[Slot], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    broadcast_names = []
    to_check = []
    for slot, shape in zip(slots, shapes, strict=True):
        axes = zip(slot.dims, slot.blocks, slot.may_broadcast, shape, strict=True)
        for dim, block, may_broadcast, size in axes:
            name = dim[0] if len(dim) == 1 and isinstance(dim[0], str) and block == 1 else None
            if may_broadcast and guard_or_false(size == 1):
                if name:
                    broadcast_names.append(name)
            elif name is None or sizes.setdefault(name, size) is not size:
                to_check.append((dim, block, size, slot, shape))

    packed = [(dim, size) for dim, _, size, _, _ in to_check if len(dim) > 1]
    while packed and _solve_one_factor(packed, sizes):
        pass
    for dim, block, size, slot, shape in to_check:
        expected = size_of(dim, sizes, block)
        if expected is None or guard_or_false(expected != size):
            axis = Axis("dim", dim, block=(block,) if block > 1 else ())
            raise _mismatch(axis, size, expected, slot, shape, sizes)
    for name in broadcast_names:  # a dim that every input broadcasts has size 1
        sizes.setdefault(name, 1)
    return sizes


def _solve_one_factor(packed: Sequence[tuple[Factors, int]], sizes: dict[str, int]) -> bool:
    """Add the size of one more factor of a packed dim to `sizes`. Return whether one was found.

    A factor is found when it is the only unknown in a product, or the only one by which two
    products differ, as `g` is for `(n g d)` and `(n d)`.
    """
    products: list[tuple[list[str], int]] = [([], 1)]
    for dim, size in packed:
        unknown = [factor for factor in dim if isinstance(factor, str) and factor not in sizes]
        known = math.prod(f if isinstance(f, int) else sizes.get(f, 1) for f in dim)
        if unknown and not guard_or_false(known == 0):
            products.append((unknown, size // known))
    for names, size in products:
        for divisor_names, divisor in products:
            rest = [name for name in names if name not in divisor_names]
            differs_by_one = len(rest) == 1 and len(names) == len(divisor_names) + 1
            if differs_by_one and not guard_or_false(divisor == 0):
                sizes[rest[0]] = size // divisor
                return True
    return False


def _mismatch(
    axis: Axis,
    size: int,
    expected: int | None,
    slot: Slot,
    shape: Sequence[int],
    sizes: Mapping[str, int],
) -> ShardingError:
    if expected is None and axis.block:
        return Ambiguous(
            f"in '{slot.operand}', '{axis}' counts blocks, and nothing tells the size of "
            f"'{axis.names[0]}'. Let another input, or an entry of sizes=, hold that dim whole."
        )
    if expected is None:
        return Ambiguous(
            f"in '{slot.operand}', nothing tells the factors of '{axis}' apart. Let another "
            "input, or an entry of sizes=, hold one of them."
        )
    known = ", ".join(f"{name} = {sizes[name]}" for name in axis.names if name[0] != ANY)
    because = f" ({known})" if known else ""
    return ShardingError(
        f"'{slot.name}' is {list(shape)}, which does not fit '{slot.operand}': '{axis}' is "
        f"{size} here, but must be {expected}{because}. Pass global shapes that agree."
    )
