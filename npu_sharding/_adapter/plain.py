"""When a plain tensor among DTensors can only be the whole, and so counts as replicated."""

from __future__ import annotations

from .._errors import ShardingError
from .._notation.rules import Places
from .._notation.signature import Arguments, call_by_name, get
from .._notation.spec import Spec, plain_inputs
from .._planning.chunks import Mesh, local_shape


def doubt(
    spec: Spec, name: str, infos: Arguments, places: tuple[Places, ...], mesh: Mesh
) -> str | None:
    """Return why the plain input `name` might be this rank's slice; None if it cannot be.

    The reason is empty for an input that the spec does not mark.
    """
    if (
        not any(name.partition("[")[0] in plain_inputs(form) for form in (spec.form, *spec.forms))
        and not spec.function
    ):
        return ""
    try:
        form = spec.case_for(infos)
        if (
            form is None
            or (constant_axes := plain_inputs(form).get(name.partition("[")[0])) is None
        ):
            return ""
        binding = spec.bind(form, infos)
    except ShardingError as error:
        return f" As the whole, it does not fit: {str(error).partition(': ')[2]}"
    expanded = binding.expanded
    i, slot = next((i, slot) for i, slot in enumerate(expanded.inputs) if slot.name == name)
    if (info := get(infos, slot.key, slot.index)).requires_grad:
        return " It requires a gradient, which would be a DTensor."
    constant = {
        axis % info.ndim
        for axis in call_by_name(constant_axes, infos)
        if -info.ndim <= axis < info.ndim
    }
    spread = [
        dim for d, dim in enumerate(slot.dims) if not binding.factors[i][d] and d not in constant
    ]
    # Where a backward op's gradient arrives says nothing of how the caller cut the tensor.
    is_backward = any(output.source is not None for output in expanded.outputs)
    gradients = expanded.checked.linear[0].inputs if is_backward and expanded.checked.linear else ()
    for other, dims, where in zip(expanded.inputs, binding.factors, places, strict=True):
        shape = get(infos, other.key, other.index).shape
        sizes = zip(dims, shape, local_shape(shape, where, mesh), strict=True)
        for d, (dim, whole, own) in enumerate(sizes if other.name not in gradients else ()):
            if dim in spread and own == 1 and whole > 1:
                return f" Each rank holds 1 of dim {d} of '{other.name}', and so does '{name}'."
    return None
