"""Bind a checked to the shapes of one call.

A run `*b` of two dims becomes the dims `b[0]` and `b[1]`. That step depends on ranks alone and
is cached; the sizes are solved for each call, and may be symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .._errors import ShardingError
from .checked import CheckedForm
from .pattern import Axis, Operand, item_name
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

    @cached_property
    def leads(self) -> tuple[str | None, ...]:
        """The name that leads each dim; None for a number."""
        return tuple(dim[0] if isinstance(dim[0], str) else None for dim in self.dims)


@dataclass(frozen=True, eq=False)
class ExpandedPattern:
    """The part of a binding that follows from the tensors' ranks."""

    checked: CheckedForm
    inputs: tuple[Slot, ...]
    sizes: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    runs: dict[str, int]

    @cached_property
    def packed(self) -> frozenset[str | int]:
        """The dims that lead a packed dim."""
        slots = self.inputs + self.sizes + self.outputs
        return frozenset(dim[0] for slot in slots for dim in slot.dims if len(dim) > 1)

    def dims_of(self, name: str) -> list[str]:
        if name not in self.checked.runs:
            return [name]
        return [item_name(name, i) for i in range(self.runs.get(name, 0))]


class ShapeBinding(NamedTuple):
    expanded: ExpandedPattern
    sizes: dict[str, int]
    axes: tuple[tuple[str | None, ...], ...]  # for each input, the dim that leads each of its dims


def surely(condition: Any) -> bool:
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
    expanded = expand(checked, tuple(keys), tuple(map(len, shapes)))
    slots = expanded.inputs + expanded.sizes
    axes = tuple(map(_axes, expanded.inputs, shapes))
    return ShapeBinding(expanded, _solve_sizes(slots, shapes), axes)


def _axes(slot: Slot, shape: Sequence[int]) -> tuple[str | None, ...]:
    if True not in slot.may_broadcast:
        return slot.leads
    dims = zip(slot.leads, slot.may_broadcast, shape, strict=True)
    return tuple([None if maybe and surely(size == 1) else lead for lead, maybe, size in dims])


@lru_cache(maxsize=512)
def expand(
    checked: CheckedForm, keys: tuple[tuple[str, int | None], ...], ranks: tuple[int, ...]
) -> ExpandedPattern:
    operands = [_operand_for(checked, name, index) for name, index in keys]
    for operand in checked.inputs.values():
        is_list = checked.signature.parameters[operand.name].kind == "tensors"
        if not (operand in operands or operand.optional or (is_list and operand.index is None)):
            raise ShardingError(
                f"'{operand.label}' is missing. Pass a tensor, or write '{operand.label}?:' in "
                "the spec if it may be absent."
            )
    runs = _solve_runs(checked, operands, ranks)
    slots = []
    for (name, index), operand, rank in zip(keys, operands, ranks, strict=True):
        dims, broadcast = expand_axes(operand.axes, checked, runs)
        absent = len(dims) - rank
        if absent < 0 or not all(broadcast[:absent]):
            raise ShardingError(
                f"'{item_name(name, index)}' has {rank} dims, which does not fit '{operand}'. "
                f"Pass one with {len(dims)}."
            )
        label = item_name(name, index)
        slots.append(Slot(label, name, index, operand, dims[absent:], broadcast[absent:]))
    inputs = tuple(slot for slot in slots if slot.key not in checked.sizes)
    outputs = [
        slot
        for position, output in checked.outputs
        for slot in _output_slots(checked, position, output, inputs, runs)
    ]
    return ExpandedPattern(checked, inputs, tuple(slots[len(inputs) :]), tuple(outputs), runs)


def _operand_for(checked: CheckedForm, name: str, index: int | None) -> Operand:
    label = item_name(name, index)
    operand = checked.inputs.get(label) or checked.inputs.get(name) or checked.sizes.get(name)
    if operand is None:
        raise ShardingError(
            f"the spec does not cover '{label}'. Add '{label}: ...' to its pattern."
        )
    return operand


def _length(axis: Axis, checked: CheckedForm, runs: Mapping[str, int]) -> int | None:
    is_run = axis.kind != "dim" and axis.factors[0] in checked.runs
    return runs.get(axis.names[0]) if is_run else 1


def _solve_runs(
    checked: CheckedForm, operands: Sequence[Operand], ranks: Sequence[int]
) -> dict[str, int]:
    runs: dict[str, int] = {}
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
                dims.append((item_name(axis.names[0], i),))
            else:
                dims.append((1,) if axis.kind == "ones" else axis.factors)
            broadcast.append(axis.broadcast)
    return tuple(dims), tuple(broadcast)


def _output_slots(
    checked: CheckedForm,
    position: int,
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
    axes = origin.axes
    known = next((i for i, a in enumerate(axes) if _length(a, checked, runs) is None), len(axes))
    if known < len(axes) - 1 and not optional:
        raise Ambiguous(
            f"in '{output}', no input tells how long '{axes[known]}' is. Only a run at the end "
            "can be left to the kernel."
        )
    dims, _ = expand_axes(axes[:known], checked, runs)
    is_open = known < len(axes)
    return [Slot(output.label, position, output.index, output, dims, (), None, is_open, optional)]


def _solve_sizes(slots: Sequence[Slot], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    ones = []  # a dim that every input broadcasts has size 1
    unchecked = []
    for slot, shape in zip(slots, shapes, strict=True):
        for dim, maybe, size in zip(slot.dims, slot.may_broadcast, shape, strict=True):
            name = dim[0] if len(dim) == 1 and isinstance(dim[0], str) else None
            if maybe and surely(size == 1):
                if name:
                    ones.append(name)
            elif name is None or sizes.setdefault(name, size) is not size:
                unchecked.append((dim, size, slot, shape))
    packed = [(dim, size) for dim, size, _, _ in unchecked if len(dim) > 1]
    while packed and _solve_one_factor(packed, sizes):
        pass
    for dim, size, slot, shape in unchecked:
        expected = size_of(dim, sizes)
        if expected is None or surely(expected != size):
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
        if unknown and not surely(known == 0):
            products.append((unknown, size // known))
    for names, size in products:
        for part, part_size in products:
            rest = [name for name in names if name not in part]
            if len(rest) == 1 and len(names) == len(part) + 1 and not surely(part_size == 0):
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
    found = ", ".join(f"{name} = {sizes[name]}" for name in written.names)
    return ShardingError(
        f"'{slot.name}' is {list(shape)}, which does not fit '{slot.operand}': '{written}' is "
        f"{size} here, but must be {expected}{f' ({found})' if found else ''}. "
        "Pass global shapes that agree."
    )
