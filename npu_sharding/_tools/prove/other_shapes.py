"""Other calls that a sample's pattern describes: other sizes, other ndims, and optional tensors.

Each `with_` function gives all arguments of the new call, or None if it cannot make them up. No dim
that remains gets shorter, so the sample's indices stay in range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._notation.checked import check_form
from ..._notation.expansion import Factors, Slot, expand_axes, expand_blocks
from ..._notation.form import Form
from ..._notation.pattern import ANY, Axis, Operand
from ..._notation.signature import Arguments, get_item, set_item
from ..._notation.sizes import ceil_div
from . import harsher_data
from .trials import Trial

#: No larger tensor is made up.
_MAX_NEW_ELEMENTS = 2**22
#: The first size that is tried for a dim that the sample does not have.
_DEFAULT_SIZE = 3


# Other sizes


def equal_dims(trial: Trial) -> Iterator[tuple[str, list[str]]]:
    """Yield each named dim that has the same size as others, with the names of those."""
    sizes = {name: size for name, size in trial.binding.sizes.items() if not name.startswith(ANY)}
    for name, size in sizes.items():
        others = [other for other in sizes if other != name and sizes[other] == size]
        if others:
            yield name, others


def with_size(trial: Trial, dim: str, size: int) -> Arguments | None:
    """Give a dim a larger size, in every tensor and size argument that has it."""
    sizes = trial.binding.sizes | {dim: size}
    call = trial.replicated_call()
    arguments = trial.sample.arguments | call.size_arguments(sizes)
    for i, slot in enumerate(call.expanded.inputs):
        tensor = get_item(trial.sample.arguments, slot.key, slot.index)
        shape = call.input_shape(i, sizes)
        if list(tensor.shape) == shape:
            continue
        grown = _grown(tensor, shape)
        if grown is None:
            return None
        set_item(arguments, slot.key, slot.index, grown)
    return arguments


def _grown(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return a tensor of this shape with values like the given one's, or None if it cannot."""
    numel = math.prod(shape)
    if numel == tensor.numel():
        return tensor.detach().reshape(shape).requires_grad_(tensor.requires_grad)
    if not 0 < tensor.numel() < numel <= _MAX_NEW_ELEMENTS:
        return None
    if harsher_data.is_integer(tensor) and not harsher_data.may_repeat_values(tensor):
        return None
    grown = harsher_data.resample(tensor, shape)
    if tensor.is_floating_point() and 2 * len(tensor.detach().float().unique()) > tensor.numel():
        # Most of the sample's values are distinct. Resampling repeats them, which would make ties
        # in a maximum or a sort, so each is moved a little.
        return harsher_data.apply_change(lambda t: t * (1 - torch.rand(t.shape) / 8), grown)
    return grown


# Runs with more or fewer dims


def run_lengths(trial: Trial) -> dict[str, int]:
    """Return the number of dims in each named run. The items of a list may each have their own."""
    runs = trial.binding.expanded.runs
    return {name: length for name, length in runs.items() if not name.startswith(ANY)}


def with_longer_run(trial: Trial, run: str, size: int) -> Arguments | None:
    """Put a dim of this size in front of the run."""
    arguments = _with_dim_arguments_shifted(trial, run, 1)
    for slot, position in _occurrences(trial, run):
        value = get_item(arguments, slot.key, slot.index)
        start = position.start
        new_size = 1 if position.axis.kind == "ones" else size
        if not isinstance(value, Tensor):  # a size argument
            arguments[slot.key] = [*value[:start], new_size, *value[start:]]
            continue
        grown = _grown(value, [*value.shape[:start], new_size, *value.shape[start:]])
        if grown is None:
            return None
        set_item(arguments, slot.key, slot.index, grown)
    return arguments


def with_shorter_run(trial: Trial, run: str) -> Arguments:
    """Remove the run's first dim, by taking index 0 of it."""
    arguments = _with_dim_arguments_shifted(trial, run, -1)
    for slot, position in _occurrences(trial, run):
        value = get_item(arguments, slot.key, slot.index)
        start = position.start
        if isinstance(value, Tensor):
            first = value.detach().select(start, 0).clone(memory_format=torch.contiguous_format)
            set_item(arguments, slot.key, slot.index, first.requires_grad_(value.requires_grad))
        else:  # a size argument
            arguments[slot.key] = [*value[:start], *value[start + 1 :]]
    return arguments


class _AxisPosition(NamedTuple):
    """Where one word of a shape in the pattern lies among a tensor's dims."""

    axis: Axis
    run: str  # the name of the run that it stands for, or "" if it is no named run
    start: int  # its first dim; negative if the tensor leaves out leading dims that broadcast


def _axis_positions(trial: Trial, slot: Slot) -> list[_AxisPosition]:
    runs = trial.binding.expanded.runs
    axes = slot.operand.axes
    run_names = []
    lengths = []
    unnamed_runs = []
    for i, axis in enumerate(axes):
        name = str(axis.factors[0])
        if f"{name}#{slot.index}" in runs:  # in a list marked `each`, every item has its own
            name = f"{name}#{slot.index}"
        if name in runs:
            run_names.append(name)
            lengths.append(runs[name])
        elif axis.kind == "run":
            run_names.append("")
            lengths.append(0)
            unnamed_runs.append(i)
        else:
            run_names.append("")
            lengths.append(1)

    # A `*?` takes all the dims that are left over.
    start = len(slot.dims) - sum(lengths)
    if unnamed_runs:
        lengths[unnamed_runs[0]] = start
        start = 0

    positions = []
    for axis, run_name, length in zip(axes, run_names, lengths, strict=True):
        positions.append(_AxisPosition(axis, run_name, start))
        start += length
    return positions


def _occurrences(trial: Trial, run: str) -> Iterator[tuple[Slot, _AxisPosition]]:
    """Yield where a run lies in each input and size argument, also as `ones(run)`.

    Within a tensor the last comes first, so that a dim added there does not move the others.
    """
    expanded = trial.binding.expanded
    for slot in (*expanded.inputs, *expanded.sizes):
        for position in reversed(_axis_positions(trial, slot)):
            if position.run == run and position.start >= 0:
                yield slot, position


def _with_dim_arguments_shifted(trial: Trial, run: str, added_dims: int) -> Arguments:
    """Keep an argument such as the `dim` of `h@dim` pointing at `h` when a run changes length."""
    arguments = trial.sample.arguments
    shifted = {}
    for slot in trial.binding.expanded.inputs:
        positions = _axis_positions(trial, slot)
        runs = [position.run for position in positions]
        for i, position in enumerate(positions):
            name = position.axis.at
            if not name:
                continue
            if arguments[name] >= 0:
                shifted[name] = arguments[name] + added_dims * runs[:i].count(run)
            else:  # it counts from the end
                shifted[name] = arguments[name] - added_dims * runs[i + 1 :].count(run)
    return arguments | shifted


# Optional tensors


def with_tensor(trial: Trial, forms: Sequence[Form], name: str) -> Iterator[Arguments]:
    """Yield calls that pass an absent tensor, in each shape of any case and in several dtypes."""
    sample = trial.sample
    tensors = list(sample.tensors.values())
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    device = floats[0].device if floats else tensors[0].device
    dtypes = [*(tensor.dtype for tensor in floats), torch.float32, torch.bool]
    if device.type == "cpu":  # on a device, an index out of range would end the process
        dtypes += [torch.int64, torch.int32]
    is_list = sample.signature.parameters[name].kind == "tensors"

    seen = []
    for form in (trial.form, *forms):
        for shapes in _candidate_shapes(form, name, trial):
            if shapes in seen or max(map(math.prod, shapes)) > _MAX_NEW_ELEMENTS:
                continue
            seen.append(shapes)
            for dtype in dict.fromkeys(dtypes):
                items = [_random_tensor(shape, dtype, device) for shape in shapes]
                yield sample.arguments | {name: items if is_list else items[0]}


def _candidate_shapes(form: Form, name: str, trial: Trial) -> Iterator[list[list[int]]]:
    """Yield the shapes that a case may give an argument: one for a tensor, or one for each item.

    For the dims that the sample lacks, `_DEFAULT_SIZE` is tried, and then each size in the sample.
    """
    if name not in form.pattern:
        return
    binding = trial.binding
    checked = check_form(trial.sample.signature, form)
    operands = [
        operand
        for operand in checked.inputs.values()
        if operand.name == name and operand.role == "tensor"
    ]
    items = _list_items(operands, binding.expanded.items)
    if not items:
        return
    runs = dict.fromkeys([*checked.runs, ANY], 1) | binding.expanded.runs
    for default_size in dict.fromkeys([_DEFAULT_SIZE, *binding.sizes.values()]):
        shapes = []
        for operand, index in items:
            item_runs = runs | _of_list_item(runs, index)
            dims, _ = expand_axes(operand.axes, checked, item_runs)
            sizes = binding.sizes | _of_list_item(binding.sizes, index)
            lengths = [_dim_size(factors, sizes, default_size) for factors in dims]
            blocks = expand_blocks(operand.axes, checked, item_runs, trial.sample.arguments)
            shapes.append(list(map(ceil_div, lengths, blocks)))
        yield shapes


def _list_items(operands: Sequence[Operand], length: int) -> list[tuple[Operand, int]]:
    """Return the operand and the index of each item of a list. A single tensor is item 0."""
    if operands and operands[0].each:
        return [(operands[0], index) for index in range(length)]
    items = [(operand, operand.index or 0) for operand in operands]
    return sorted(items, key=lambda item: item[1])


def _of_list_item(values: Mapping[str, int], index: int) -> dict[str, int]:
    """Return the sizes or run lengths of one item of an `each` list, with `d` for `d#3`."""
    suffix = f"#{index}"
    return {
        name.replace(suffix, ""): value
        for name, value in values.items()
        if name.partition("[")[0].endswith(suffix)
    }


def _dim_size(factors: Factors, sizes: Mapping[str, int], default_size: int) -> int:
    return math.prod(
        factor if isinstance(factor, int) else sizes.get(factor, default_size) for factor in factors
    )


def _random_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros and ones, or positive floats, which suit a weight, a scale and a bias alike.

    Floats require a gradient, since a backward op may leave out a gradient that nothing requires.
    """
    values = torch.rand(tuple(shape), device="cpu")
    if not dtype.is_floating_point:
        return (values < 0.5).to(device, dtype)
    return (values + 0.5).to(device, dtype).requires_grad_(dtype.itemsize > 1)
