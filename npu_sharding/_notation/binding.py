"""Bind a checked to the shapes of one call.

A run `*b` of two dims becomes the dims `b[0]` and `b[1]`, each `?` gets a name of its own, and
item 3 of a list marked `each` gets `d#3` for `d`. That step depends on ranks alone and is cached;
the sizes are solved for each call, and may be symbolic.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .._errors import ShardingError
from .checked import CheckedForm
from .pattern import ANY, Axis, Operand, item_name
from .signature import Arguments

Factors = tuple[str | int, ...]


class Ambiguous(ShardingError):
    """The shapes leave the length of a run, or the size of a factor, open."""


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor of a call, or an argument that holds sizes."""

    name: str
    key: Any  # an argument's name, or an output's place among the returns
    index: int | None  # its place in a list; an output without one stands for all the items
    operand: Operand
    dims: tuple[Factors, ...]
    may_broadcast: tuple[bool, ...] = ()
    source: int | None = None  # of grad(x) and alias(x): the place of x among the inputs
    open: bool = False  # the kernel decides how many more dims follow
    optional: bool = False


@dataclass(frozen=True, eq=False)
class ExpandedPattern:
    """The part of a binding that follows from the tensors' ranks."""

    checked: CheckedForm
    inputs: tuple[Slot, ...]
    sizes: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    runs: dict[str, int]
    items: int  # the length of the lists that are marked `each`

    @cached_property
    def packed_with(self) -> dict[str | int, set[str | int]]:
        """For each factor of a packed dim, the factors that it is packed with."""
        found: dict[str | int, set[str | int]] = {}
        for slot in self.inputs + self.sizes + self.outputs:
            for dim in (dim for dim in slot.dims if len(dim) > 1):
                for i, factor in enumerate(dim):
                    found.setdefault(factor, set()).update(dim[:i], dim[i + 1 :])
        return found

    @cached_property
    def split_factor_dims(self) -> tuple[str, ...]:
        """The dims whose sizes shape a rule: those packed with a split dim that is not first."""
        split, slots = self.checked.split, self.inputs + self.outputs
        packed = [dim for slot in slots for dim in slot.dims if any(f in split for f in dim[1:])]
        names = (
            f
            for dim in packed
            for i, f in enumerate(dim)
            if any(later in split for later in dim[i:])
        )
        return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))

    def dims_of(self, name: str) -> list[str]:
        names = [name]
        if name in self.checked.item_dims:
            names = [f"{name}#{i}" for i in range(self.items)]
        if name not in self.checked.runs:
            return names
        return [item_name(own, i) for own in names for i in range(self.runs.get(own, 0))]


class ShapeBinding(NamedTuple):
    expanded: ExpandedPattern
    sizes: dict[str, int]
    factors: tuple[tuple[Factors, ...], ...]  # of each dim of each input; none where it broadcasts

    @property
    def axes(self) -> list[list[str | None]]:
        """For each input, the name that leads each of its dims."""
        return [
            [d[0] if d and isinstance(d[0], str) else None for d in dims] for dims in self.factors
        ]

    def must_divide(self, dim: str) -> bool:
        """A packed dim splits evenly only. A split factor of size 1 does not make it packed."""
        split = self.expanded.checked.split
        return any(
            f not in split or self.sizes[str(f)] != 1
            for f in self.expanded.packed_with.get(dim, ())
        )


def guard_or_false(condition: Any) -> bool:
    """Decide a comparison of sizes. One that depends on a tensor's values counts as false."""
    try:
        return bool(condition)
    except RuntimeError:
        return False


def size_of(factors: Factors, sizes: Mapping[str, int]) -> int | None:
    size = 1
    for factor in factors:
        value = sizes.get(factor) if isinstance(factor, str) else factor
        if value is None:
            return None
        size = size * value
    return size


def bind(checked: CheckedForm, arguments: Arguments) -> ShapeBinding:
    tensors = list(checked.signature.each_tensor(arguments))
    numbers = [(name, arguments[name]) for name in checked.sizes if arguments[name] is not None]
    shapes = [tensor.shape for _, _, tensor in tensors]
    shapes += [tuple(n) if isinstance(n, (list, tuple)) else (n,) for _, n in numbers]
    keys = [(name, index) for name, index, _ in tensors] + [(name, None) for name, _ in numbers]
    at = tuple([(name, arguments[name]) for name in checked.placing])
    expanded = expand(checked, tuple(keys), tuple(map(len, shapes)), at)
    slots = expanded.inputs + expanded.sizes
    factors = tuple(map(_factors, expanded.inputs, shapes))
    return ShapeBinding(expanded, _solve_sizes(slots, shapes), factors)


def _factors(slot: Slot, shape: Sequence[int]) -> tuple[Factors, ...]:
    if True not in slot.may_broadcast:
        return slot.dims
    dims = zip(slot.dims, slot.may_broadcast, shape, strict=True)
    return tuple([() if maybe and guard_or_false(size == 1) else dim for dim, maybe, size in dims])


@lru_cache(maxsize=512)
def expand(
    checked: CheckedForm,
    keys: tuple[tuple[str, int | None], ...],
    ranks: tuple[int, ...],
    at: tuple[tuple[str, int], ...],
) -> ExpandedPattern:
    operands = [_operand_for(checked, name, index) for name, index in keys]
    for operand in checked.inputs.values():
        is_list = checked.signature.parameters[operand.name].kind == "tensors"
        if not (operand in operands or operand.optional or (is_list and operand.index is None)):
            raise ShardingError(
                f"'{operand.label}' is missing. Pass a tensor, or write '{operand.label}?:' in "
                "the spec if it may be absent."
            )
    counts = Counter(operand.name for operand in operands if operand.each)
    if len(set(counts.values())) > 1:
        raise ShardingError(f"the lists have {dict(counts)} items. Pass lists of one length.")
    owns = [_own(checked, operand, *key) for operand, key in zip(operands, keys, strict=True)]
    runs = _solve_runs(checked, owns, ranks, dict(at))
    slots = []
    for (name, index), operand, own, rank in zip(keys, operands, owns, ranks, strict=True):
        dims, broadcast = expand_axes(own.axes, checked, runs)
        absent, label = len(dims) - rank, item_name(name, index)
        if absent < 0 or not all(broadcast[:absent]):
            raise ShardingError(
                f"'{label}' has {rank} dims, which does not fit '{operand}'. "
                f"Pass one with {len(dims)}."
            )
        slots.append(Slot(label, name, index, operand, dims[absent:], broadcast[absent:]))
    inputs = tuple(slot for slot in slots if slot.key not in checked.sizes)
    items = max(counts.values(), default=0)
    outputs = [
        slot
        for position, output in checked.outputs
        for index in (range(items) if output.each and not output.source else [output.index])
        for slot in _output_slots(checked, position, index, output, inputs, runs)
    ]
    return ExpandedPattern(
        checked, inputs, tuple(slots[len(inputs) :]), tuple(outputs), runs, items
    )


def _own(checked: CheckedForm, operand: Operand, name: str, index: int | None) -> Operand:
    """Name the dims that this one tensor, or this one item of its lists, has for itself."""
    fresh = (f"?{name}.{index}.{n}" for n in itertools.count())

    def rename(factor: str | int) -> str | int:
        if factor == ANY:
            return next(fresh)
        return f"{factor}#{index}" if operand.each and factor in checked.item_dims else factor

    if not (operand.each or any(ANY in axis.factors for axis in operand.axes)):
        return operand
    axes = (replace(axis, factors=tuple(map(rename, axis.factors))) for axis in operand.axes)
    return replace(operand, axes=tuple(axes))


def _operand_for(checked: CheckedForm, name: str, index: int | None) -> Operand:
    label = item_name(name, index)
    operand = checked.inputs.get(label) or checked.inputs.get(name) or checked.sizes.get(name)
    if operand is None:
        raise ShardingError(
            f"the spec does not cover '{label}'. Add '{label}: ...' to its pattern."
        )
    return operand


def _length(axis: Axis, checked: CheckedForm, runs: Mapping[str, int]) -> int | None:
    name = str(axis.factors[0])
    is_run = axis.kind == "run" or (axis.kind == "ones" and name.partition("#")[0] in checked.runs)
    return runs.get(name) if is_run else 1


def _placed_runs(
    checked: CheckedForm, operands: Sequence[Operand], ranks: Sequence[int], at: Mapping[str, int]
) -> dict[str, int]:
    """Find the runs that stand before an axis whose place an argument gives."""
    runs: dict[str, int] = {}
    for operand, rank in zip(operands, ranks, strict=True):
        for n, axis in ((n, axis) for n, axis in enumerate(operand.axes) if axis.at):
            lengths = [_length(before, checked, runs) for before in operand.axes[:n]]
            placement = at[axis.at]
            fits = isinstance(placement, int) and -rank <= placement < rank
            rest = placement % rank - sum(length or 0 for length in lengths) if fits else -1
            if rest < 0 or (rest and None not in lengths):
                raise ShardingError(
                    f"'{axis.at}' is {placement!r}, and '{operand.label}' has {rank} dims, which "
                    f"does not fit '{operand}'. Name the dim that '{axis}' stands for."
                )
            if lengths.count(None) == 1:
                runs[operand.axes[lengths.index(None)].names[0]] = rest
    return runs


def _solve_runs(
    checked: CheckedForm, operands: Sequence[Operand], ranks: Sequence[int], at: Mapping[str, int]
) -> dict[str, int]:
    runs = _placed_runs(checked, operands, ranks, at)
    while True:
        exact: dict[str, int] = {}
        longest: dict[str, int] = {}  # of the runs that only broadcast
        stuck = None
        for operand, rank in zip(operands, ranks, strict=True):
            lengths = [_length(axis, checked, runs) for axis in operand.axes]
            unknown = [a.names[0] for a, n in zip(operand.axes, lengths, strict=True) if n is None]
            if len(set(unknown)) > 1:
                stuck = operand, unknown
            elif unknown:
                length = max(0, rank - sum(n or 0 for n in lengths)) // len(unknown)
                if operand.axes[0].broadcast:
                    longest[unknown[0]] = max(length, longest.get(unknown[0], 0))
                else:
                    exact.setdefault(unknown[0], length)
        if not (exact or longest):
            break
        runs.update(exact or longest)
    if stuck:
        raise Ambiguous(
            f"in '{stuck[0]}', nothing tells where '*{stuck[1][0]}' ends. Let another input "
            "hold one of the runs alone, or write its dims out."
        )
    return runs


def expand_axes(
    axes: Sequence[Axis], checked: CheckedForm, runs: Mapping[str, int]
) -> tuple[tuple[Factors, ...], tuple[bool, ...]]:
    """Return the factors of each dim, and whether it may broadcast."""
    dims: list[Factors] = []
    broadcast: list[bool] = []
    for axis in axes:
        for i in range(_length(axis, checked, runs) or 0):
            if axis.kind == "run":
                dims.append((item_name(str(axis.factors[0]), i),))
            else:
                dims.append((1,) if axis.kind == "ones" else axis.factors)
            broadcast.append(axis.broadcast)
    return tuple(dims), tuple(broadcast)


def _output_slots(
    checked: CheckedForm,
    position: int,
    index: int | None,
    output: Operand,
    inputs: Sequence[Slot],
    runs: dict[str, int],
) -> list[Slot]:
    origin = checked.inputs.get(output.source, output)
    optional = output.optional or origin.optional
    slots = [
        Slot(
            output.label if slot.name == output.source else item_name(output.name, slot.index),
            position,
            output.index if slot.name == output.source else slot.index,
            output,
            slot.dims,
            source=i,
            optional=optional,
        )
        for i, slot in enumerate(inputs)
        if output.source in (slot.name, slot.key)
    ]
    if slots:
        return slots
    axes = _own(checked, origin, f"->{position}", index).axes
    known = next((i for i, a in enumerate(axes) if _length(a, checked, runs) is None), len(axes))
    if known < len(axes) - 1 and not optional:
        raise Ambiguous(
            f"in '{output}', no input tells how long '{axes[known]}' is. Only a run at the end "
            "can be left to the kernel."
        )
    dims, _ = expand_axes(axes[:known], checked, runs)
    is_open = known < len(axes)
    return [
        Slot(
            item_name(output.name, index),
            position,
            index,
            output,
            dims,
            (),
            None,
            is_open,
            optional,
        )
    ]


def _solve_sizes(slots: Sequence[Slot], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    ones = []  # a dim that every input broadcasts has size 1
    unchecked = []
    for slot, shape in zip(slots, shapes, strict=True):
        for dim, maybe, size in zip(slot.dims, slot.may_broadcast, shape, strict=True):
            name = dim[0] if len(dim) == 1 and isinstance(dim[0], str) else None
            if maybe and guard_or_false(size == 1):
                if name:
                    ones.append(name)
            elif name is None or sizes.setdefault(name, size) is not size:
                unchecked.append((dim, size, slot, shape))
    packed = [(dim, size) for dim, size, _, _ in unchecked if len(dim) > 1]
    while packed and _solve_one_factor(packed, sizes):
        pass
    for dim, size, slot, shape in unchecked:
        expected = size_of(dim, sizes)
        if expected is None or guard_or_false(expected != size):
            raise _mismatch(dim, size, expected, slot, shape, sizes)
    for name in ones:
        sizes.setdefault(name, 1)
    return sizes


def _solve_one_factor(packed: Sequence[tuple[Factors, int]], sizes: dict[str, int]) -> bool:
    """Find one more factor: alone in a product, or the one by which two products differ."""
    products: list[tuple[list[str], int]] = [([], 1)]
    for dim, size in packed:
        unknown = [f for f in dim if isinstance(f, str) and f not in sizes]
        known = math.prod(f if isinstance(f, int) else sizes.get(f, 1) for f in dim)
        if unknown and not guard_or_false(known == 0):
            products.append((unknown, size // known))
    for names, size in products:
        for part, part_size in products:
            rest = [name for name in names if name not in part]
            if (
                len(rest) == 1
                and len(names) == len(part) + 1
                and not guard_or_false(part_size == 0)
            ):
                sizes[rest[0]] = size // part_size
                return True
    return False


def _mismatch(
    dim: Factors,
    size: int,
    expected: int | None,
    slot: Slot,
    shape: Sequence[int],
    sizes: Mapping[str, int],
) -> ShardingError:
    written = Axis("dim", dim)
    if expected is None:
        return Ambiguous(
            f"in '{slot.operand}', nothing tells the factors of '{written}' apart. Let another "
            "input, or an entry of sizes=, hold one of them."
        )
    found = ", ".join(f"{name} = {sizes[name]}" for name in written.names if name[0] != ANY)
    return ShardingError(
        f"'{slot.name}' is {list(shape)}, which does not fit '{slot.operand}': '{written}' is "
        f"{size} here, but must be {expected}{f' ({found})' if found else ''}. "
        "Pass global shapes that agree."
    )
