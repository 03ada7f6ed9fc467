"""Calls that a sample's pattern describes too: other sizes, other ranks, and optional tensors.

Each function returns the arguments that change, or None if it cannot make them up. No dim gets
shorter, so an index stays in range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._notation.checked import check_form
from ..._notation.expansion import Slot, expand_axes
from ..._notation.form import Form
from ..._notation.pattern import ANY, Axis, Operand
from ..._notation.rules import REPLICATE
from ..._notation.signature import Arguments, get_item, set_item
from . import harsher_data
from .trials import Trial

_MOST_NEW_ELEMENTS = 2**22
_UNKNOWN_SIZE = 3


def equal_dims(trial: Trial) -> Iterator[tuple[str, list[str]]]:
    """Yield each named dim that has the size of others, with those."""
    sizes = {name: size for name, size in trial.binding.sizes.items() if name[0] != ANY}
    for name, size in sizes.items():
        if others := [other for other in sizes if other != name and sizes[other] == size]:
            yield name, others


def with_size(trial: Trial, dim: str, size: int) -> Arguments | None:
    sizes, arguments = trial.binding.sizes | {dim: size}, trial.sample.arguments
    call = trial.call((1,), ((REPLICATE,),) * len(trial.sample.tensors))
    changed = arguments | call.size_arguments(sizes)
    for i, slot in enumerate(call.expanded.inputs):
        tensor, shape = get_item(arguments, slot.key, slot.index), call.input_shape(i, sizes)
        if list(tensor.shape) != shape:
            if (grown := _refilled(tensor, shape)) is None:
                return None
            set_item(changed, slot.key, slot.index, grown)
    return changed


def run_lengths(trial: Trial) -> dict[str, int]:
    """Return the number of dims in each named run. The items of a list may each have their own."""
    return {name: n for name, n in trial.binding.expanded.runs.items() if name[0] != ANY}


def with_longer_run(trial: Trial, run: str, size: int) -> Arguments | None:
    """Put a dim of this size in front of the run."""
    changed = _with_dim_arguments_shifted(trial, run, 1)
    for slot, start, is_ones in _starts(trial, run):
        value, new = get_item(changed, slot.key, slot.index), 1 if is_ones else size
        if not isinstance(value, Tensor):
            changed[slot.key] = [*value[:start], new, *value[start:]]
            continue
        shape = [*value.shape[:start], new, *value.shape[start:]]
        if (grown := _refilled(value, shape)) is None:
            return None
        set_item(changed, slot.key, slot.index, grown)
    return changed


def with_shorter_run(trial: Trial, run: str) -> Arguments:
    """Keep the first slice of the run's first dim."""
    changed = _with_dim_arguments_shifted(trial, run, -1)
    for slot, start, _ in _starts(trial, run):
        value = get_item(changed, slot.key, slot.index)
        if isinstance(value, Tensor):
            first = value.detach().select(start, 0).clone(memory_format=torch.contiguous_format)
            set_item(changed, slot.key, slot.index, first.requires_grad_(value.requires_grad))
        else:
            changed[slot.key] = [*value[:start], *value[start + 1 :]]
    return changed


class _Position(NamedTuple):
    """Where an axis of the pattern lies in a tensor. `run` is empty for a single dim."""

    axis: Axis
    run: str
    start: int  # negative if the tensor leaves out leading dims that broadcast


def _positions(trial: Trial, slot: Slot) -> list[_Position]:
    runs, axes = trial.binding.expanded.runs, slot.operand.axes
    names, lengths = [], []
    for axis in axes:
        name = str(axis.factors[0])
        name = next((own for own in (f"{name}#{slot.index}", name) if own in runs), "")
        names.append(name)
        lengths.append(runs[name] if name else int(axis.kind != "run"))
    rest = len(slot.dims) - sum(lengths)
    unnamed = [n for n, axis in enumerate(axes) if axis.kind == "run" and not names[n]]
    if unnamed:
        lengths[unnamed[0]], rest = rest, 0
    return [_Position(axis, names[n], rest + sum(lengths[:n])) for n, axis in enumerate(axes)]


def _starts(trial: Trial, run: str) -> Iterator[tuple[Slot, int, bool]]:
    """Yield where the run starts in each input and size argument, and whether it is `ones(run)`.

    Later places come first, so that a change of one leaves the others where they are.
    """
    expanded = trial.binding.expanded
    for slot in (*expanded.inputs, *expanded.sizes):
        for axis, name, start in reversed(_positions(trial, slot)):
            if name == run and start >= 0:
                yield slot, start, axis.kind == "ones"


def _with_dim_arguments_shifted(trial: Trial, run: str, by: int) -> Arguments:
    """Keep an argument such as the `dim` of `h@dim` pointing at its axis."""
    arguments, moved = trial.sample.arguments, {}
    for slot in trial.binding.expanded.inputs:
        positions = _positions(trial, slot)
        for n, position in enumerate(positions):
            if name := position.axis.at:
                before = sum(other.run == run for other in positions[:n])
                after = sum(other.run == run for other in positions[n + 1 :])
                moved[name] = arguments[name] + by * (before if arguments[name] >= 0 else -after)
    return arguments | moved


def _refilled(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return a tensor of this shape, with values like the given one's."""
    if math.prod(shape) == tensor.numel():
        return tensor.detach().reshape(shape).requires_grad_(tensor.requires_grad)
    if not 0 < tensor.numel() < math.prod(shape) <= _MOST_NEW_ELEMENTS:
        return None
    if harsher_data.is_integer(tensor) and not harsher_data.may_repeat(tensor):
        return None
    drawn = harsher_data.redrawn(tensor, shape)
    if tensor.is_floating_point() and 2 * len(tensor.detach().float().unique()) > tensor.numel():
        # Without this, the draw would hold ties that the sample does not have.
        return harsher_data.changed(lambda t: t * (1 - torch.rand(t.shape) / 8), drawn)
    return drawn


def with_tensor(trial: Trial, forms: Sequence[Form], name: str) -> Iterator[Arguments]:
    """Yield values for an absent tensor, in each shape that a case gives it, and several dtypes."""
    sample = trial.sample
    tensors = list(sample.tensors.values())
    floats = [t for t in tensors if t.is_floating_point()]
    device = (floats or tensors)[0].device
    dtypes = [*(t.dtype for t in floats), torch.float32, torch.bool]
    dtypes += [torch.int64, torch.int32] if device.type == "cpu" else []
    is_list = sample.signature.parameters[name].kind == "tensors"
    seen = []
    for shapes in (s for form in (trial.form, *forms) for s in _shapes_in(form, name, trial)):
        if shapes not in seen and max(map(math.prod, shapes)) <= _MOST_NEW_ELEMENTS:
            seen.append(shapes)
            for dtype in dict.fromkeys(dtypes):
                made = [_made_up(shape, dtype, device) for shape in shapes]
                yield sample.arguments | {name: made if is_list else made[0]}


def _shapes_in(form: Form, name: str, trial: Trial) -> Iterator[list[list[int]]]:
    """Yield the shape of each item. A dim that the sample lacks tries each size that it has."""
    if name not in form.pattern:
        return
    binding, checked = trial.binding, check_form(trial.sample.signature, form)
    operands = [o for o in checked.inputs.values() if o.name == name and o.role == "tensor"]
    items = _items(operands, binding.expanded.items)
    runs = dict.fromkeys([*checked.runs, ANY], 1) | binding.expanded.runs
    for unknown in dict.fromkeys([_UNKNOWN_SIZE, *binding.sizes.values()]) if items else ():
        shapes = []
        for operand, index in items:
            dims, _ = expand_axes(operand.axes, checked, runs | _of_item(runs, index))
            sizes = binding.sizes | _of_item(binding.sizes, index)
            shapes.append([math.prod(_size(f, sizes, unknown) for f in dim) for dim in dims])
        yield shapes


def _items(operands: Sequence[Operand], count: int) -> list[tuple[Operand, int]]:
    """Return the operand and the index of each item of a list, or of the one tensor."""
    if operands and operands[0].each:
        return [(operands[0], index) for index in range(count)]
    return [(o, o.index or 0) for o in sorted(operands, key=lambda o: o.index or 0)]


def _of_item(values: Mapping[str, int], index: int) -> dict[str, int]:
    """Return the dims or runs of one item of the lists, under their names in the pattern."""
    suffix = f"#{index}"
    own = (name for name in values if name.partition("[")[0].endswith(suffix))
    return {name.replace(suffix, ""): values[name] for name in own}


def _size(factor: str | int, sizes: Mapping[str, int], unknown: int) -> int:
    return factor if isinstance(factor, int) else sizes.get(factor, unknown)


def _made_up(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Floats are positive, which suits a weight or a scale as well as a bias.

    They require a gradient, since a backward op may leave out one that nothing requires.
    """
    values = torch.rand(tuple(shape), device="cpu")
    values = values + 0.5 if dtype.is_floating_point else values < 0.5
    return values.to(device, dtype).requires_grad_(dtype.is_floating_point and dtype.itemsize > 1)
