"""A `Spec`: one op's signature, and the way from a call's arguments to its form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .._errors import ShardingError, SpecError, suggest
from .binding import Ambiguous, ShapeBinding, bind, expand_axes
from .checked import CheckedForm, check_form
from .form import Body, Form
from .pattern import Operand, Pattern, item_name
from .signature import Arguments, Signature, TensorInfo, call_by_name, parameters_of


@dataclass(frozen=True, eq=False)
class Spec:
    signature: Signature
    form: Form  # with a pattern function, just the options that go with the strings it returns
    function: Callable[..., str | Form | None] | None = None
    samples: Callable[[], Iterable[Any]] | None = None

    @property
    def forms(self) -> tuple[Form, ...]:
        """The cases that are known without a call: none, if the pattern is a function."""
        return () if self.function else (self.form,)

    def validate(self) -> None:
        """Raise `SpecError` for every mistake that shows without a call."""
        try:
            _check_callables(self.signature, self.form, self.function)
            if self.samples is not None and not callable(self.samples):
                raise SpecError("samples= takes a function that returns the sample calls.")
            if self.function is None:
                _check_binds(check_form(self.signature, self.form))
        except (SpecError, Ambiguous) as error:
            raise SpecError(f"{self.signature.name}: {error}") from None

    def form_for(self, arguments: Arguments) -> Form | None:
        """Return the form of a call whose tensors are `TensorInfo`; None if it is not covered."""
        if self.function is None:
            return self.form
        try:
            form = call_by_name(self.function, arguments)
        except ValueError as error:
            problem = str(error).removeprefix(f"{self.signature.name}: ")
            raise ShardingError(f"{self.signature.name}: {problem}") from error
        if isinstance(form, str):
            return replace(self.form, pattern=form)
        if form is not None and not isinstance(form, Form):
            raise SpecError(
                f"{self.signature.name}: the pattern function returned {type(form).__name__}. "
                "Return a string, a Form, or None for a call that the spec does not cover."
            )
        return form

    @cached_property
    def _checked(self) -> CheckedForm:
        return check_form(self.signature, self.form)

    def bind(self, form: Form, arguments: Arguments) -> ShapeBinding:
        try:
            checked = self._checked if form is self.form else check_form(self.signature, form)
            return bind(checked, arguments)
        except (SpecError, ShardingError) as error:
            kind = SpecError if isinstance(error, SpecError) else ShardingError
            raise kind(f"{self.signature.name}: {error}") from None

    def replicated_form(self, arguments: Arguments, kernel: Callable[..., Any] | None) -> Form:
        """Return the form that is right for any op: no dim is split."""
        tensors = enumerate(self.signature.each_tensor(arguments))
        inputs = [f"{item_name(name, index)}: *i{n}" for n, (name, index, _) in tensors]
        returns = enumerate(self.signature.returns)
        outputs = [f"out{n}?: *o{n}" for n, kind in returns if kind in ("tensor", "tensors")]
        return Form(f"{', '.join(inputs)} -> {', '.join(outputs)}", kernel=kernel)


def _check_callables(signature: Signature, form: Form, function: Callable[..., Any] | None) -> None:
    if form.body is not None and not isinstance(form.body, Body):
        raise SpecError("body= takes a Body(function, split=...).")
    callables = {"the pattern function": function, "where=": form.where, "kernel=": form.kernel}
    callables["the body"] = form.body.run if form.body else None
    for what, given in callables.items():
        if given is None:
            continue
        if not callable(given):
            raise SpecError(f"{what} must be a function, not {type(given).__name__}.")
        for p in list(parameters_of(given).values())[what == "the body" :]:
            needed = p.default is p.empty and p.kind is not p.VAR_KEYWORD
            if needed and p.name not in signature.parameters:
                hint = suggest(p.name, signature.parameters)
                raise SpecError(f"{what} asks for '{p.name}', which the op does not take. {hint}")


def _check_binds(checked: CheckedForm) -> None:
    """Bind a made-up call with every tensor present, to find what no call could settle."""
    signature = checked.signature
    for name in signature.tensors:
        if not any(operand.name == name for operand in checked.inputs.values()):
            raise SpecError(f"the pattern leaves out the tensor '{name}'. Add '{name}: ...' to it.")
    arguments = example_arguments(checked, lambda dim: 1, lambda shape: TensorInfo(shape, None))  # type: ignore[arg-type]
    bind(checked, arguments)


def example_arguments(
    checked: CheckedForm, size: Callable[[str], int], tensor: Callable[[tuple[int, ...]], Any]
) -> Arguments:
    """Make up the tensors and sizes of a call in which every run has two dims."""

    def shape(operand: Operand) -> tuple[int, ...]:
        dims, _ = expand_axes(operand.axes, checked, dict.fromkeys(checked.runs, 2))
        return tuple(math.prod(f if isinstance(f, int) else size(f) for f in dim) for dim in dims)

    parameters = checked.signature.parameters
    arguments = dict(checked.signature.defaults)
    lists: dict[str, dict[int, Any]] = {}
    for operand in checked.inputs.values():
        if parameters[operand.name].kind == "tensor":
            arguments[operand.name] = tensor(shape(operand))
            continue
        items = lists.setdefault(operand.name, {})
        if operand.index is not None and operand.index > 4096:
            raise SpecError(f"'{operand.label}' is past any list. Count its items from 0.")
        for index in (0, 1) if operand.index is None else (operand.index,):
            if operand.index is not None or index not in items:
                items[index] = tensor(shape(operand))
    for name, items in lists.items():
        arguments[name] = [items.get(index) for index in range(max(items) + 1)]
    for name, operand in checked.sizes.items():
        arguments[name] = shape(operand)[0] if parameters[name].kind == "int" else shape(operand)
    return arguments


def backward_form(forward: CheckedForm, form: Form, backward: Signature) -> Form:
    """Derive the form of a backward op from its forward's.

    Its tensors that are named like the forward's have their dims. The others are the gradients
    of the outputs, in order. It returns the gradients of the inputs, in order.
    """
    outputs = [output for _, output in forward.outputs]
    named = {operand.name: operand for operand in (*outputs, *forward.inputs.values())}
    gradients = [name for name in backward.tensors if name not in named]
    sources = [forward.inputs[name] for name in forward.signature.tensors if name in forward.inputs]
    if not 0 < len(gradients) <= len(outputs) or len(backward.returns) > len(sources):
        raise SpecError(
            f"{backward.name}: backward= cannot tell which of its tensors are gradients. Name the "
            "others as the forward's pattern does, or give this op a spec of its own."
        )
    named.update(zip(gradients, outputs, strict=False))
    inputs = [Operand(n, None, named[n].optional, named[n].axes) for n in backward.tensors]
    returns = []
    for x in sources[: len(backward.returns)]:
        if x.name in backward.tensors:
            returns.append(Operand(f"grad({x.name})", role="grad", source=x.name))
        else:
            lacks = tuple(name for name in forward.split if name not in x.held)
            returns.append(Operand(f"grad_{x.name}", None, x.optional, x.axes, sums=lacks))
    sizes = {name: dims for name, dims in form.sizes.items() if name in backward.parameters}
    pattern = str(Pattern(tuple(inputs), tuple(returns)))
    return Form(pattern, split=form.split, linear=" ".join(gradients), sizes=sizes)
