"""Expand a pattern for tensors of given `ndim`, so that each dim of each tensor has its factors.

For `x: *b d` and a 3-D `x`, the dims are `b[0]`, `b[1]` and `d`. No size is read here.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from .._errors import ShardingError
from .checked import CheckedForm
from .pattern import ANY, Axis, Operand, item_name
from .sizes import ceil_div

#: The names and numbers whose product is the size of one dim of a tensor.
Factors = tuple[str | int, ...]


class Ambiguous(ShardingError):
    """The shapes leave the length of a run, or the size of a factor, open."""


def size_of(factors: Factors, sizes: Mapping[str, int], block: int = 1) -> int | None:
    """Return the product of the factors, counted in blocks; None if one's size is not known."""
    size = 1
    for factor in factors:
        value = sizes.get(factor) if isinstance(factor, str) else factor
        if value is None:
            return None
        size = size * value
    return size if block == 1 else ceil_div(size, block)


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of a call, or one argument that holds sizes.

    Attributes:
        name: as messages show it, such as `x` or `x[2]`.
        key: an argument's name, or an output's position among the returns.
        index: its position in a list. An output without one stands for all the list's items.
        operand: what the pattern says of it.
        blocks: for each dim, the 64 of `k/64`, or else 1.
        source: for `grad(x)` and `alias(x)`, the position of `x` among the inputs.
        has_more_dims: whether the kernel decides how many dims follow those in `dims`.
    """

    name: str
    key: Any
    index: int | None
    operand: Operand
    dims: tuple[Factors, ...]
    blocks: tuple[int, ...]
    may_broadcast: tuple[bool, ...] = ()
    source: int | None = None
    has_more_dims: bool = False
    optional: bool = False

    def shape(self, sizes: Mapping[str, int]) -> list[Any]:
        """Return its shape when the dims have these sizes. One that they leave open is None."""
        if self._single_factors is not None:
            return [*map(sizes.get, *self._single_factors)]
        pairs = zip(self.dims, self.blocks, strict=True)
        return [size_of(dim, sizes, block) for dim, block in pairs]

    @cached_property
    def _single_factors(self) -> tuple[list[Any], list[int | None]] | None:
        """Each dim's name, and its size if it is a number. None if a dim is more than that."""
        if not (all(len(dim) == 1 for dim in self.dims) and set(self.blocks) <= {1}):
            return None
        factors = [dim[0] for dim in self.dims]
        return factors, [None if isinstance(factor, str) else factor for factor in factors]

    @cached_property
    def fused_axis(self) -> int | None:
        """The axis along which the kernel gathers or scatters this tensor, if it does."""
        collective = self.operand.collective
        return self.dims.index((collective.dim,)) if collective and collective.dim else None


@dataclass(frozen=True, eq=False)
class ExpandedPattern:
    """The part of a binding that follows from each tensor's `ndim`.

    Attributes:
        runs: the number of dims in each run.
        items: the length of the lists that are marked `each`.
        values: of the arguments that the pattern names after an `@` or a `/`.
    """

    checked: CheckedForm
    inputs: tuple[Slot, ...]
    sizes: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    runs: dict[str, int]
    items: int
    values: dict[str, int]

    def block_of(self, dim: str) -> int:
        """Return the number of which each shard of `dim` must start at a multiple."""
        if not self.checked.blocks:
            return 1
        name = (dim.partition("#")[0],)
        axes = [axis for axis in self.checked.blocks if axis.factors == name]
        return math.lcm(*(_block_size(axis, self.values) for axis in axes))

    @cached_property
    def packed_with(self) -> dict[str | int, set[str | int]]:
        """For each factor of a packed dim, the other factors of that dim."""
        found: dict[str | int, set[str | int]] = {}
        for slot in self.inputs + self.sizes + self.outputs:
            for dim in slot.dims:
                if len(dim) > 1:
                    for i, factor in enumerate(dim):
                        found.setdefault(factor, set()).update(dim[:i], dim[i + 1 :])
        return found

    @cached_property
    def split_factor_dims(self) -> tuple[str, ...]:
        """The dims whose sizes the rules depend on.

        Splitting `g` in `(n g d)` gives a strided shard with split factor `n`. So these are the
        factors up to the last split one, of each packed dim in which that is not the first.
        """
        names: list[str] = []
        for slot in self.inputs + self.outputs:
            for dim in slot.dims:
                positions = [i for i, factor in enumerate(dim) if factor in self.checked.split]
                if positions and positions[-1] > 0:
                    names += [f for f in dim[: positions[-1] + 1] if isinstance(f, str)]
        return tuple(dict.fromkeys(names))

    @cached_property
    def input_dims(self) -> tuple[tuple[Factors, ...], ...]:
        return tuple(slot.dims for slot in self.inputs)

    @cached_property
    def plain_dim_names(self) -> list[str] | None:
        """The name of each dim of the inputs and sizes; None unless a name is all that each is."""
        names = []
        for slot in self.inputs + self.sizes:
            for dim, block, may_broadcast in zip(
                slot.dims, slot.blocks, slot.may_broadcast, strict=True
            ):
                if len(dim) != 1 or not isinstance(dim[0], str) or block != 1 or may_broadcast:
                    return None
                names.append(dim[0])
        return names

    @cached_property
    def mutated(self) -> tuple[bool, ...]:
        """For each input, whether the op writes to it."""
        return tuple(self.checked.signature.parameters[slot.key].mutated for slot in self.inputs)

    @cached_property
    def output_numbers(self) -> dict[tuple[int, int | None], int]:
        """The number of each output slot, by its position among the returns and in its list."""
        numbers = reversed(list(enumerate(self.outputs)))  # so that the first of two counts
        return {(slot.key, slot.index): number for number, slot in numbers}

    def dims_of(self, name: str) -> list[str]:
        """Return the dims that a name in the pattern stands for: for `*b`, `b[0]` and `b[1]`."""
        names = [name]
        if name in self.checked.item_dims:
            names = [f"{name}#{i}" for i in range(self.items)]
        if name not in self.checked.runs:
            return names
        return [item_name(run, i) for run in names for i in range(self.runs.get(run, 0))]


@lru_cache(maxsize=512)
def expand(
    checked: CheckedForm,
    keys: tuple[tuple[str, int | None], ...],
    ndims: tuple[int, ...],
    arguments: tuple[tuple[str, int], ...],
) -> ExpandedPattern:
    """Expand the pattern for one call.

    Args:
        keys: the name and list index of each tensor that is present, then of each size argument.
        ndims: the number of dims of each of those.
        arguments: the name and value of each that the pattern names after an `@` or a `/`.
    """
    values = dict(arguments)
    for name in checked.block_arguments:
        if not isinstance(values[name], int) or values[name] < 1:
            raise ShardingError(f"'{name}' is {values[name]!r}. Pass a block size of 1 or more.")
    operands = [_operand_for(checked, name, index) for name, index in keys]
    _require_all_inputs(checked, operands)
    list_lengths = Counter(operand.name for operand in operands if operand.each)
    if len(set(list_lengths.values())) > 1:
        raise ShardingError(f"the lists have {dict(list_lengths)} items. Pass lists of one length.")
    items = max(list_lengths.values(), default=0)

    renamed = [
        _with_unique_names(checked, operand, *key)
        for operand, key in zip(operands, keys, strict=True)
    ]
    runs = _solve_runs(checked, renamed, ndims, values)
    slots = []
    for (name, index), operand, unique, ndim in zip(keys, operands, renamed, ndims, strict=True):
        dims, may_broadcast = expand_axes(unique.axes, checked, runs)
        label = item_name(name, index)
        absent = len(dims) - ndim  # a tensor may lack leading dims that broadcast
        if absent < 0 or not all(may_broadcast[:absent]):
            raise ShardingError(
                f"'{label}' has {ndim} dims, which does not fit '{operand}'. "
                f"Pass one with {len(dims)}."
            )
        blocks = expand_blocks(unique.axes, checked, runs, values)[absent:]
        dims, may_broadcast = dims[absent:], may_broadcast[absent:]
        slots.append(Slot(label, name, index, operand, dims, blocks, may_broadcast))
    inputs = tuple(slot for slot in slots if slot.key not in checked.sizes)
    sizes = tuple(slots[len(inputs) :])

    outputs = []
    for position, output in checked.outputs:
        indices = range(items) if output.each and not output.source else [output.index]
        for index in indices:
            outputs += _output_slots(checked, position, index, output, inputs, runs, values)
    return ExpandedPattern(checked, inputs, sizes, tuple(outputs), runs, items, values)


def _require_all_inputs(checked: CheckedForm, present: Sequence[Operand]) -> None:
    for operand in checked.inputs.values():
        is_list = checked.signature.parameters[operand.name].kind == "tensors"
        may_be_absent = operand.optional or (is_list and operand.index is None)
        if operand not in present and not may_be_absent:
            raise ShardingError(
                f"'{operand.label}' is missing. Pass a tensor, or write '{operand.label}?:' in "
                "the spec if it may be absent."
            )


def _with_unique_names(
    checked: CheckedForm, operand: Operand, name: str, index: int | None
) -> Operand:
    """Rename the dims that no other tensor has: each `?`, and those of an item of `each` lists."""
    if not (operand.each or any(ANY in axis.factors for axis in operand.axes)):
        return operand
    numbers = itertools.count()

    def rename(factor: str | int) -> str | int:
        if factor == ANY:
            return f"?{name}.{index}.{next(numbers)}"
        if operand.each and factor in checked.item_dims:
            return f"{factor}#{index}"
        return factor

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


def _ndim_of(axis: Axis, checked: CheckedForm, runs: Mapping[str, int]) -> int | None:
    """Return how many dims an axis stands for; None for a run whose length is not known yet."""
    name = str(axis.factors[0])
    is_run = axis.kind == "run" or (axis.kind == "ones" and name.partition("#")[0] in checked.runs)
    return runs.get(name) if is_run else 1


def _runs_before_dim_arguments(
    checked: CheckedForm,
    operands: Sequence[Operand],
    ndims: Sequence[int],
    dim_arguments: Mapping[str, int],
) -> dict[str, int]:
    """Find the length of `*a` in `*a h@dim *z`, from the value of the argument `dim`."""
    runs: dict[str, int] = {}
    for operand, ndim in zip(operands, ndims, strict=True):
        for position, axis in enumerate(operand.axes):
            if not axis.at:
                continue
            lengths = [_ndim_of(before, checked, runs) for before in operand.axes[:position]]
            dim = dim_arguments[axis.at]
            rest = -1
            if isinstance(dim, int) and -ndim <= dim < ndim:
                rest = dim % ndim - sum(length or 0 for length in lengths)
            if rest < 0 or (rest and None not in lengths):
                raise ShardingError(
                    f"'{axis.at}' is {dim!r}, and '{operand.label}' has {ndim} dims, which does "
                    f"not fit '{operand}'. Name the dim that '{axis}' stands for."
                )
            if lengths.count(None) == 1:
                runs[operand.axes[lengths.index(None)].names[0]] = rest
    return runs


def _solve_runs(
    checked: CheckedForm,
    operands: Sequence[Operand],
    ndims: Sequence[int],
    dim_arguments: Mapping[str, int],
) -> dict[str, int]:
    """Find the length of each run. Each pass uses the tensors that have one unknown run left."""
    runs = _runs_before_dim_arguments(checked, operands, ndims, dim_arguments)
    while True:
        exact: dict[str, int] = {}
        at_least: dict[str, int] = {}  # from tensors in which the run may broadcast
        unsolved = None
        for operand, ndim in zip(operands, ndims, strict=True):
            lengths = [_ndim_of(axis, checked, runs) for axis in operand.axes]
            pairs = zip(operand.axes, lengths, strict=True)
            unknown = [axis.names[0] for axis, length in pairs if length is None]
            if len(set(unknown)) > 1:
                unsolved = operand, unknown[0]
            elif unknown:
                run = unknown[0]
                length = max(0, ndim - sum(n or 0 for n in lengths)) // len(unknown)
                if operand.axes[0].broadcast:
                    at_least[run] = max(length, at_least.get(run, 0))
                else:
                    exact.setdefault(run, length)
        if not (exact or at_least):
            break
        runs.update(exact or at_least)
    if unsolved:
        operand, run = unsolved
        raise Ambiguous(
            f"in '{operand}', nothing tells where '*{run}' ends. Let another input "
            "hold one of the runs alone, or write its dims out."
        )
    return runs


def expand_axes(
    axes: Sequence[Axis], checked: CheckedForm, runs: Mapping[str, int]
) -> tuple[tuple[Factors, ...], tuple[bool, ...]]:
    """Return the factors of each dim, and whether it may broadcast."""
    dims: list[Factors] = []
    may_broadcast: list[bool] = []
    for axis in axes:
        for i in range(_ndim_of(axis, checked, runs) or 0):
            if axis.kind == "run":
                dims.append((item_name(str(axis.factors[0]), i),))
            elif axis.kind == "ones":
                dims.append((1,))
            else:
                dims.append(axis.factors)
            may_broadcast.append(axis.broadcast)
    return tuple(dims), tuple(may_broadcast)


def _block_size(axis: Axis, values: Mapping[str, int]) -> int:
    return math.prod(values[f] if isinstance(f, str) else f for f in axis.block)


def expand_blocks(
    axes: Sequence[Axis], checked: CheckedForm, runs: Mapping[str, int], values: Mapping[str, int]
) -> tuple[int, ...]:
    """Return the size of the blocks that each dim counts. `values` has the arguments they name."""
    blocks: list[int] = []
    for axis in axes:
        blocks += [_block_size(axis, values)] * (_ndim_of(axis, checked, runs) or 0)
    return tuple(blocks)


def _output_slots(
    checked: CheckedForm,
    position: int,
    index: int | None,
    output: Operand,
    inputs: Sequence[Slot],
    runs: dict[str, int],
    values: Mapping[str, int],
) -> list[Slot]:
    """Return one slot for an output, or one for each item if it is `grad` or `alias` of a list."""
    model = checked.inputs.get(output.source, output)
    optional = output.optional or model.optional
    slots = []
    for i, source in enumerate(inputs if output.source else ()):
        if output.source == source.name:
            name, item = output.label, output.index
        elif output.source == source.key:
            name, item = item_name(output.name, source.index), source.index
        else:
            continue
        shape = source.dims, source.blocks
        slots.append(Slot(name, position, item, output, *shape, source=i, optional=optional))
    if slots:
        return slots

    axes = _with_unique_names(checked, model, f"->{position}", index).axes
    lengths = [_ndim_of(axis, checked, runs) for axis in axes]
    known = lengths.index(None) if None in lengths else len(axes)
    if known < len(axes) - 1 and not optional:
        raise Ambiguous(
            f"in '{output}', no input tells how long '{axes[known]}' is. Only a run at the end "
            "can be left to the kernel."
        )
    dims, _ = expand_axes(axes[:known], checked, runs)
    blocks = expand_blocks(axes[:known], checked, runs, values)
    name, has_more = item_name(output.name, index), known < len(axes)
    return [
        Slot(name, position, index, output, dims, blocks, has_more_dims=has_more, optional=optional)
    ]
