"""When a plain tensor among DTensors can only be the whole, and so counts as replicated."""

from __future__ import annotations

from typing import NamedTuple

from .._errors import ShardingError
from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments, call_by_name, get_item
from .._notation.spec import Spec, plain_inputs
from .._planning.chunks import MeshShape, local_shape


class Verdict(NamedTuple):
    """`doubt` says why a plain input might be this rank's slice, and is None if that does no harm.
    It is empty for an input that the spec does not mark.

    A slice along an axis that the spec calls constant does no harm while the shards that it would
    belong to stay in place. Those are `fixed`, each as (input, mesh dim).
    """

    doubt: str | None
    fixed: tuple[tuple[int, int], ...] = ()


def judge(
    spec: Spec, name: str, infos: Arguments, placements: tuple[PlacementInfos, ...], mesh: MeshShape
) -> Verdict:
    argument = name.partition("[")[0]
    if not spec.function and not any(argument in plain_inputs(case.form) for case in spec.resolved):
        return Verdict("")
    try:
        form = spec.case_for(infos)
        if form is None or (constant_axes := plain_inputs(form).get(argument)) is None:
            return Verdict("")
        binding = spec.bind(form, infos)
    except ShardingError as error:
        return Verdict(f" As the whole, it does not fit: {str(error).partition(': ')[2]}")
    expanded = binding.expanded
    i, slot = next((i, slot) for i, slot in enumerate(expanded.inputs) if slot.name == name)
    if (info := get_item(infos, slot.key, slot.index)).requires_grad:
        return Verdict(" It requires a gradient, which would be a DTensor.")
    constant = {
        axis % info.ndim
        for axis in call_by_name(constant_axes, infos)
        if -info.ndim <= axis < info.ndim
    }
    broadcast = {dim: axis for axis, dim in enumerate(slot.dims) if not binding.factors[i][axis]}
    # Where a backward op's gradient arrives says nothing of how the caller cut the tensor.
    is_backward = any(output.source is not None for output in expanded.outputs)
    gradients = expanded.checked.linear[0].inputs if is_backward and expanded.checked.linear else ()
    fixed = []
    for k, other in enumerate(expanded.inputs):
        if other.name in gradients:
            continue
        shape = get_item(infos, other.key, other.index).shape
        local = local_shape(shape, placements[k], mesh)
        for d, dim in enumerate(binding.factors[k]):
            if not (dim in broadcast and local[d] == 1 and shape[d] > 1):
                continue
            if broadcast[dim] not in constant:
                return Verdict(
                    f" Each rank holds 1 of dim {d} of '{other.name}', and so does '{name}'."
                )
            fixed += [
                (k, m)
                for m, placement in enumerate(placements[k])
                if placement.dim == d and mesh[m] > 1
            ]
    return Verdict(None, tuple(fixed))
