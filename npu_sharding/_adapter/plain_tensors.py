"""Decide whether a plain tensor among DTensors can count as replicated.

The danger is a tensor that is really this rank's slice. Usually its shape gives it away, since it
does not fit the pattern as the whole. But a slice of size 1 fits, by broadcasting.
"""

from __future__ import annotations

from typing import NamedTuple

from .._errors import ShardingError
from .._notation.binding import ShapeBinding
from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments, call_by_name, get_item
from .._notation.spec import Spec, plain_inputs
from .._planning.chunks import MeshShape, local_shape

#: Placements that a plan must not change, each as (input, mesh dim).
FixedPlacements = tuple[tuple[int, int], ...]


class Decision(NamedTuple):
    """What to do with one plain input.

    Attributes:
        is_allowed: whether it counts as replicated.
        reason: a sentence on why not. It is empty if just the spec's `plain=` does not name it.
        fixed: it may be a slice along an axis that the spec calls constant. That does no harm as
            long as the shards that it would belong to stay where they are.
        ambiguous: the axis along which it may be a slice, if that is the reason, and the size
            of that dim.
    """

    is_allowed: bool
    reason: str = ""
    fixed: FixedPlacements = ()
    ambiguous: tuple[int, int] | None = None


def decide(
    spec: Spec, name: str, infos: Arguments, placements: tuple[PlacementInfos, ...], mesh: MeshShape
) -> Decision:
    """`name` is that of the plain input, such as `mask` or `x[0]`."""
    argument = name.partition("[")[0]
    if not spec.function and not any(argument in plain_inputs(case.form) for case in spec.resolved):
        return Decision(False)
    try:
        form = spec.case_for(infos)
        if form is None or (constant_axes_of := plain_inputs(form).get(argument)) is None:
            return Decision(False)
        binding = spec.bind(form, infos)
    except ShardingError as error:
        return Decision(False, f"As the whole, it does not fit: {str(error).partition(': ')[2]}")

    slots = binding.expanded.inputs
    index, slot = next((i, slot) for i, slot in enumerate(slots) if slot.name == name)
    info = get_item(infos, slot.key, slot.index)
    if info.requires_grad:
        return Decision(False, "It requires a gradient, which would be a DTensor.")
    axes = call_by_name(constant_axes_of, infos)
    constant_axes = {axis % info.ndim for axis in axes if -info.ndim <= axis < info.ndim}
    broadcast_axis = {
        dim: axis for axis, dim in enumerate(slot.dims) if not binding.factors[index][axis]
    }

    fixed, gradients = [], _gradient_inputs(binding)
    for i, other in enumerate(slots):
        if other.name in gradients:  # its placements say nothing of how the caller sliced a tensor
            continue
        shape = get_item(infos, other.key, other.index).shape
        local = local_shape(shape, placements[i], mesh)
        for axis, dim in enumerate(binding.factors[i]):
            if not (dim in broadcast_axis and local[axis] == 1 and shape[axis] > 1):
                continue
            if broadcast_axis[dim] not in constant_axes:
                reason = f"Each rank holds 1 of dim {axis} of '{other.name}', and so does '{name}'."
                return Decision(False, reason, ambiguous=(broadcast_axis[dim], shape[axis]))
            for mesh_dim, placement in enumerate(placements[i]):
                if placement.dim == axis and mesh[mesh_dim] > 1:
                    fixed.append((i, mesh_dim))
    return Decision(True, fixed=tuple(fixed))


def _gradient_inputs(binding: ShapeBinding) -> tuple[str, ...]:
    """Return the inputs of a backward op that are gradients: it is linear in those."""
    expanded = binding.expanded
    is_backward = any(output.source is not None for output in expanded.outputs)
    return expanded.checked.linear[0].inputs if is_backward and expanded.checked.linear else ()
