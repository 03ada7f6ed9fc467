"""The cases of a backward op's spec, one for each case of the forward op.

A dim whose rule cannot be told from the forward's stays whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._errors import SpecError
from .backward import gradients_in, has_arguments_for
from .cases import Amendment, amended
from .checked import CheckedForm, check_form
from .form import Form
from .parser import parse
from .pattern import Operand, Pattern
from .signature import Signature
from .spec import Spec, plain_inputs

#: The options that bear on the backward op. The others are about the forward kernel alone.
_INHERITED_OPTIONS = ("pattern", "split", "body", "sizes", "layouts", "plain", "sequence")


def derive(forward: Spec, backward: Signature) -> tuple[Form, ...]:
    amendments: list[Amendment] = []
    for when, options in forward.amendments:
        inherited = {name: options[name] for name in _INHERITED_OPTIONS if name in options}
        if inherited:
            amendments.append((when, inherited))
    cases = []
    for form in forward.forms:
        for case in amended(forward.signature, form, amendments):
            cases.append(_backward_form(forward.signature, case, backward))

    # The calls that the forward spec leaves uncovered must stay uncovered.
    conditions = [forward.unless, *(case.when for case in cases)]
    if not all(has_arguments_for(backward, condition) for condition in conditions):
        raise SpecError(
            f"{backward.name} lacks an argument by which when= or unless= tells the calls apart, "
            "so backward= cannot derive its rules. Give it a spec of its own."
        )
    return tuple(cases)


def _backward_form(signature: Signature, form: Form, backward: Signature) -> Form:
    forward, pattern = check_form(signature, form), parse(form.pattern)
    tensor_outputs = {output.name for _, output in forward.outputs}
    inputs = {x.name: x for x in pattern.inputs if x.name in signature.tensors}
    outputs = {y.name: y for y in pattern.outputs if y.name in tensor_outputs}
    if forward.collective or forward.summed_input_dims:
        raise SpecError(
            f"{backward.name}: backward= does not go with a kernel's own collective, or an input "
            "that says '| sum'. Give this op a spec of its own."
        )
    ordered_inputs = [inputs[name] for name in signature.tensors]
    names_list_items = any(x.index is not None for x in (*pattern.inputs, *pattern.outputs))
    if names_list_items or len(backward.returns) > len(ordered_inputs):
        raise SpecError(
            f"{backward.name}: backward= cannot tell which input each result is the gradient of. "
            "Give this op a spec of its own."
        )
    differentiated = ordered_inputs[: len(backward.returns)]
    gradients = gradients_in(backward, list(inputs), list(outputs))

    backward_inputs = []
    for name in backward.tensors:
        model = inputs.get(name) or outputs[gradients.get(name, name)]
        model = inputs.get(model.source, model)  # alias(x) and grad(x) have the dims of x
        backward_inputs.append(Operand(name, None, model.optional, model.axes, each=model.each))

    split = _dims_that_stay_split(forward, backward, inputs, outputs, gradients)
    if forward.item_dims and not all(x.each for x in differentiated):
        # The items can be sharded differently, so a shared input has no one Partial gradient.
        split = []
    where = form.where
    if not has_arguments_for(backward, where):
        # The kernel's limit cannot be checked for the backward op, so no shard is safe.
        split, where = [], None
    body, all_split = None, list(split)
    if form.body and form.body.backward:
        body_split = _with_blocks(forward.body_split, forward)
        body = replace(form.body, run=form.body.backward, split=body_split, all_reduces={})
        all_split += forward.body_split
    split_dims = [dim for name in all_split for dim in name.split("+")]

    backward_outputs = [_gradient_of(x, backward, split_dims) for x in differentiated]
    dim_names = {name for x in backward_inputs for name in x.dim_names}
    return Form(
        str(Pattern(tuple(backward_inputs), tuple(backward_outputs))),
        split=_with_blocks(split, forward),
        linear="" if forward.item_dims else " ".join(gradients),
        sizes={name: dims for name, dims in form.sizes.items() if name in backward.parameters},
        where=where,
        body=body,
        when=form.when,
        layouts=form.layouts,
        sequence=" ".join(dim for dim in form.sequence.split() if dim in dim_names),
        plain={name: axes for name, axes in plain_inputs(form).items() if name in backward.tensors},
    )


def _with_blocks(split: Sequence[str], forward: CheckedForm) -> str:
    """Write a `split=` that keeps the forward's blocks, even if no tensor here counts them."""
    entries = list(split)
    for entry in split:
        names = entry.split("+")
        for axis in forward.blocks:
            if axis.names[0] in names:
                entries.append("+".join(str(axis) if n == axis.names[0] else n for n in names))
    return " ".join(entries)


def _dims_that_stay_split(
    forward: CheckedForm,
    backward: Signature,
    inputs: dict[str, Operand],
    outputs: dict[str, Operand],
    gradients: dict[str, str],
) -> list[str]:
    """Return the entries of the forward's `split=` that are right for the backward op too."""
    if any(outputs[name].source for name in gradients.values()):
        return []
    unsafe = set()
    for name in backward.tensors:
        if name in inputs:
            continue
        # The gradient of a `same` output reaches every shard whole, and would be counted once for
        # each. A saved Partial output comes back reduced, and is no longer this shard's term.
        safe_reduction = "sum" if name in gradients else "same"
        output = outputs[gradients.get(name, name)]
        unsafe |= {dim for dim, reduction in output.reductions if reduction != safe_reduction}
    return [
        name
        for name in forward.split
        if name not in forward.body_split and unsafe.isdisjoint(name.split("+"))
    ]


def _gradient_of(x: Operand, backward: Signature, split_dims: list[str]) -> Operand:
    """Describe the result that is the gradient of `x`. It is a sum over the dims that `x` lacks."""
    if x.name in backward.tensors:
        return Operand(f"grad({x.name})", role="grad", source=x.name, each=x.each)
    lacking = tuple(dict.fromkeys(dim for dim in split_dims if dim not in x.dim_names))
    return replace(x, name=f"grad_{x.name}", sums=lacking, sames=())
