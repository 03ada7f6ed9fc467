"""Check what a pattern says of a kernel that runs a collective itself."""

from __future__ import annotations

from .._errors import point_at, suggest
from .pattern import Collective, Operand, Pattern
from .signature import Signature


def check_collectives(
    signature: Signature, text: str, pattern: Pattern, has_body: bool
) -> Collective | None:
    """Raise `SpecError` for a mistake in the pattern's collectives. Return the first of them."""
    operands = (*pattern.inputs, *pattern.outputs)
    first = None
    for operand in operands:
        if (collective := operand.collective) is None:
            continue
        first = first or collective
        if has_body or any(other.each for other in operands):
            problem = "a kernel's own collective does not go with a body, or with 'each'."
            raise point_at(text, operand.span, problem, "Drop one of them.")
        if collective.group != first.group:
            problem = f"the kernel communicates over '{first.group}' already."
            raise point_at(text, operand.span, problem, "Name one communicator.")
        _check_arguments(signature, text, operand, collective)
        _check_tensor(signature, text, operand, collective, operand in pattern.inputs)
    return first


def _check_arguments(
    signature: Signature, text: str, operand: Operand, collective: Collective
) -> None:
    others = [p.name for p in signature.parameters.values() if p.kind == "other"]
    integers = [p.name for p in signature.parameters.values() if p.kind == "int"]
    if collective.group not in others:
        problem = f"'{collective.group}' is no str argument, so it cannot name a communicator."
        raise point_at(text, operand.span, problem, suggest(collective.group, others))
    if collective.size and collective.size not in integers:
        problem = f"'{collective.size}' is no int argument, so it cannot count ranks."
        raise point_at(text, operand.span, problem, suggest(collective.size, integers))


def _check_tensor(
    signature: Signature, text: str, operand: Operand, collective: Collective, is_input: bool
) -> None:
    single_dims = [
        axis.names[0]
        for axis in operand.axes
        if axis.kind == "dim" and len(axis.names) == len(axis.factors) == 1 and not axis.broadcast
    ]
    parameter = signature.parameters.get(operand.name)
    if is_input != (collective.kind == "all_gather"):
        problem = "a kernel gathers its inputs, and reduces its outputs."
        fix = "Write all_gather after an input, and reduce_scatter or all_reduce after an output."
    elif is_input and parameter and parameter.mutated:
        problem, fix = f"the op writes to '{operand.label}', so it cannot gather it.", "Drop that."
    elif not is_input and not operand.sums:
        problem = f"'{operand.label}' is no sum over the ranks, so there is nothing to reduce."
        fix = "Say over which dim it is one, as in 'y: m n | sum k | all_reduce @hcom'."
    elif collective.dim and collective.dim not in single_dims:
        problem = f"'{operand.label}' has no single dim '{collective.dim}'."
        fix = suggest(collective.dim, single_dims)
    else:
        return
    raise point_at(text, operand.span, problem, fix)
