"""The mistakes in a spec that show without a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import torch

from .._errors import SpecError, suggest
from .binding import bind
from .cases import amended, check_case
from .checked import CheckedForm, check_form
from .expansion import Ambiguous, expand_axes, expand_blocks
from .form import Body, Form
from .pattern import ANY, Operand
from .signature import WHOLE, Arguments, Signature, TensorInfo, parameters_of, passes_on_the_call
from .sizes import ceil_div
from .spec import Spec, plain_inputs


def validate(spec: Spec) -> None:
    forms = spec.declared_forms  # an error in deriving them names the op already
    try:
        _validate(spec, forms)
    except (SpecError, Ambiguous) as error:
        raise SpecError(f"{spec.signature.name}: {error}") from None


def _validate(spec: Spec, declared_forms: list[Form]) -> None:
    signature = spec.signature
    if spec.samples is not None and not callable(spec.samples):
        raise SpecError("samples= takes a function that returns the sample calls.")
    _require_tensor_inputs(signature, "reads", (spec.reads or "").split())
    functions = {
        "the pattern function": spec.function,
        "requires=": spec.requires,
        "unless=": spec.unless,
    }
    for form in declared_forms:
        check_case(signature, form)
        _check_functions(signature, form, functions)
        _require_tensor_inputs(signature, "plain", plain_inputs(form))
    for form in spec.forms:
        for case in amended(signature, form, spec.amendments):
            checked = check_form(signature, case)
            _check_sequence(checked, case)
            _check_binds(checked, covers_all_calls=not (case.when or spec.unless))


def _check_functions(signature: Signature, form: Form, of_spec: Mapping[str, object]) -> None:
    """Check that each function asks only for arguments that it can be given."""
    if form.body is not None and not isinstance(form.body, Body):
        raise SpecError("body= takes a Body(function, split=...).")
    functions = {
        **of_spec,
        "where=": form.where,
        "kernel=": form.kernel,
        "empty=": form.empty,
        "when=": form.when if callable(form.when) else None,
        "the body": form.body.run if form.body else None,
    }
    for what, function in functions.items():
        if function is None:
            continue
        if not callable(function):
            raise SpecError(f"{what} must be a function, not {type(function).__name__}.")
        parameters = list(parameters_of(function).values())
        if what == "the body":
            parameters = parameters[1:]  # the first is the `Part`
        available = set(signature.parameters)
        if what in ("kernel=", "where=", "empty=", "the body"):
            available.add(WHOLE)
        if what == "kernel=" and passes_on_the_call(function):
            parameters = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
        for p in parameters:
            is_required = p.default is p.empty and p.kind is not p.VAR_KEYWORD
            if is_required and p.name not in available:
                hint = suggest(p.name, signature.parameters)
                raise SpecError(f"{what} asks for '{p.name}', which the op does not take. {hint}")


def _require_tensor_inputs(signature: Signature, option: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in signature.tensors:
            hint = suggest(name, signature.tensors)
            raise SpecError(f"{option}= names '{name}', which is no tensor input. {hint}")


def _check_sequence(checked: CheckedForm, form: Form) -> None:
    if not (names := form.sequence.split()):
        return
    if checked.item_dims:
        raise SpecError("sequence= does not go with 'each'. Drop one of them.")
    if checked.blocks or checked.collective or checked.summed_input_dims:
        raise SpecError(
            "sequence= does not go with blocks, a kernel's own collective, or an input that says "
            "'| sum'. Drop one of them."
        )
    dims = [name for operand in checked.inputs.values() for name in operand.dim_names]
    if names[0] not in dims:
        hint = suggest(names[0], dims)
        raise SpecError(f"sequence= starts with '{names[0]}', which is no input's dim. {hint}")


def _check_binds(checked: CheckedForm, covers_all_calls: bool) -> None:
    """Bind a made-up call, to find the runs and factors that no call could give a size.

    Only a case that covers some of the calls may leave a tensor out.
    """
    if covers_all_calls:
        described = {operand.name for operand in checked.inputs.values()}
        for name in checked.signature.tensors:
            if name not in described:
                raise SpecError(
                    f"the pattern leaves out the tensor '{name}'. Add '{name}: ...' to it."
                )
    arguments = example_arguments(
        checked, size=lambda dim: 1, tensor=lambda shape: TensorInfo(shape, torch.float32)
    )
    bind(checked, arguments)


def example_arguments(
    checked: CheckedForm, size: Callable[[str], int], tensor: Callable[[tuple[int, ...]], object]
) -> Arguments:
    """Make up the tensors and sizes of a call in which each run has two dims, each list two items.

    `size` gives the size of a named dim, and `tensor` makes a tensor of a shape.
    """
    runs = dict.fromkeys([*checked.runs, ANY], 2)
    parameters = checked.signature.parameters
    arguments = dict(checked.signature.defaults)
    for name in checked.block_arguments:
        arguments[name] = max(arguments.get(name) or 1, 1)

    def shape(operand: Operand) -> tuple[int, ...]:
        dims, _ = expand_axes(operand.axes, checked, runs)
        sizes = [math.prod(f if isinstance(f, int) else size(f) for f in dim) for dim in dims]
        return tuple(map(ceil_div, sizes, expand_blocks(operand.axes, checked, runs, arguments)))

    lists: dict[str, dict[int, object]] = {}
    for operand in checked.inputs.values():
        for position, axis in enumerate(operand.axes):
            if axis.at:
                dims_before, _ = expand_axes(operand.axes[:position], checked, runs)
                arguments[axis.at] = len(dims_before)
        if parameters[operand.name].kind == "tensor":
            arguments[operand.name] = tensor(shape(operand))
            continue
        items = lists.setdefault(operand.name, {})
        if operand.index is None:
            for index in (0, 1):
                if index not in items:
                    items[index] = tensor(shape(operand))
        elif operand.index > 4096:
            raise SpecError(f"'{operand.label}' is past any list. Count its items from 0.")
        else:
            items[operand.index] = tensor(shape(operand))
    for name, items in lists.items():
        arguments[name] = [items.get(index) for index in range(max(items) + 1)]
    for name, operand in checked.sizes.items():
        arguments[name] = shape(operand)[0] if parameters[name].kind == "int" else shape(operand)
    return arguments
