"""A `Spec`: one op's signature, and the way from a call's arguments to its form."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .._errors import ShardingError, SpecError, suggest
from .binding import Ambiguous, ShapeBinding, bind, expand_axes
from .cases import Amendment, Case, amended, check_case, completed, resolve
from .checked import CheckedForm, check_form
from .form import Body, Form, is_set
from .pattern import ANY, Operand, item_name
from .signature import (
    WHOLE,
    Arguments,
    ReadInfo,
    Signature,
    TensorInfo,
    call_by_name,
    names_of,
    parameters_of,
)

Condition = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Spec:
    signature: Signature
    options: Form  # the only case; or what `cases`, or the forms of `function`, have in common
    function: Callable[..., str | Form | None] | None = None
    samples: Callable[[], Iterable[Any]] | None = None
    cases: tuple[Form, ...] = ()
    requires: Condition | None = None
    unless: Condition | None = None
    reads: str | None = None
    amendments: tuple[Amendment, ...] = ()

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        """The forms as declared, each with the shared options: none for a pattern function."""
        if self.function:
            return ()
        own = (completed(self.signature, form, self.options) for form in self.cases)
        return tuple(own) or (self.options,)

    @property
    def form(self) -> Form:
        return self.forms[0] if self.forms else self.options

    @cached_property
    def resolved(self) -> tuple[Case, ...]:
        """The complete cases that are known without a call."""
        return resolve(self.signature, self.forms, self.amendments)

    @cached_property
    def has_sequence(self) -> bool:
        return any(form.sequence for form in self._declared())

    @cached_property
    def may_have_sequence(self) -> bool:
        return self.has_sequence or self.function is not None

    @cached_property
    def asked_for(self) -> frozenset[str]:
        """The arguments whose values can decide a plan, or reach a rank through `whole`."""
        everything = frozenset(self.signature.parameters)
        if self.function:  # nothing is known of the forms that it returns
            return everything
        names: set[str] = set()
        deciding = [self.requires, self.unless]
        for form in self._declared():
            deciding += [form.where, *plain_inputs(form).values()]
            running = [form.kernel, form.empty]
            if form.body:
                deciding.append(form.body.where)
                running.append(form.body.run)
            if callable(form.when):
                deciding.append(form.when)
            else:
                names.update(form.when or ())
            for local in filter(None, running):
                names.update({WHOLE} & set(parameters_of(local)))
        for function in filter(None, deciding):
            wanted = names_of(function)
            names.update(everything if wanted is None else wanted)
        return everything if WHOLE in names else frozenset(names)

    def _declared(self) -> list[Form]:
        """Each piece of the spec on its own, as a form."""
        amendments = (Form("", **{**options, "when": when}) for when, options in self.amendments)
        return [self.options, *self.cases, *amendments]

    def infos(
        self, arguments: Arguments, values_of: Callable[[Any], Any] = lambda x: x.tolist()
    ) -> Arguments:
        """Describe a call's tensors. Of those that the spec reads, the values count too."""
        infos = self.signature.map_tensors(TensorInfo.of, arguments)
        for name in (self.reads or "").split():
            if (x := arguments.get(name)) is not None and (values := values_of(x)) is not None:
                infos[name] = ReadInfo(tuple(x.shape), x.dtype, values=tuple(values))
        return infos

    def validate(self) -> None:
        """Raise `SpecError` for every mistake that shows without a call."""
        try:
            own = {
                "the pattern function": self.function,
                "requires=": self.requires,
                "unless=": self.unless,
            }
            if self.samples is not None and not callable(self.samples):
                raise SpecError("samples= takes a function that returns the sample calls.")
            for name in set((self.reads or "").split()) - set(self.signature.tensors):
                hint = suggest(name, self.signature.tensors)
                raise SpecError(f"reads= names '{name}', which is no tensor input. {hint}")
            for form in self._declared():
                check_case(self.signature, form)
                _check_callables(self.signature, form, own)
            for form in self.forms:
                for written in amended(self.signature, form, self.amendments):
                    _check_sequence(checked := check_form(self.signature, written), written)
                    _check_binds(checked, not (written.when or self.unless))
        except (SpecError, Ambiguous) as error:
            raise SpecError(f"{self.signature.name}: {error}") from None

    def _ask(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        try:
            return call_by_name(function, arguments)
        except ValueError as error:
            problem = str(error).removeprefix(f"{self.signature.name}: ")
            raise ShardingError(f"{self.signature.name}: {problem}") from error

    def form_for(self, arguments: Arguments) -> Form | None:
        """Return the form of a call whose tensors are `TensorInfo`; None if it is not covered."""
        if self.unless and self._ask(self.unless, arguments):
            return None
        return self.case_for(arguments)

    def case_for(self, arguments: Arguments) -> Form | None:
        """As `form_for`, whatever `unless=` says."""
        if self.requires and self._ask(self.requires, arguments) is False:
            raise ShardingError(f"{self.signature.name}: the spec's requires= refuses this call.")
        cases = self.resolved
        if self.function is not None:
            returned = self._returned(self._ask(self.function, arguments))
            cases = resolve(self.signature, returned, self.amendments)
        return next((case.form for case in cases if case.fits(self.signature, arguments)), None)

    def _returned(self, form: Any) -> list[Form]:
        """Complete what the pattern function returned."""
        if form is None:
            return []
        if isinstance(form, str):
            return [replace(self.options, pattern=form)]
        if not isinstance(form, Form):
            raise SpecError(
                f"{self.signature.name}: the pattern function returned {type(form).__name__}. "
                "Return a string, a Form, or None for a call that the spec does not cover."
            )
        # A Form that splits nothing may stand for the calls that must not be split.
        if (self.options.split or self.options.body) and not (is_set(form.split) or form.body):
            message = "the Form that its function returns has no split=, so nothing is split."
            warnings.warn(f"{self.signature.name}: {message} Give it its own.", stacklevel=2)
        whole = completed(self.signature, form, self.options)
        return [replace(whole, split=form.split, body=form.body)]

    @cached_property
    def _checked(self) -> dict[int, CheckedForm | None]:
        """By the `id` of each resolved form, which the spec keeps alive."""
        return dict.fromkeys(id(case.form) for case in self.resolved)

    def bind(self, form: Form, arguments: Arguments) -> ShapeBinding:
        try:
            checked = self._checked.get(id(form)) or check_form(self.signature, form)
            if id(form) in self._checked:
                self._checked[id(form)] = checked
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


def _check_callables(signature: Signature, form: Form, own: dict[str, Any]) -> None:
    if form.body is not None and not isinstance(form.body, Body):
        raise SpecError("body= takes a Body(function, split=...).")
    callables = own | {"where=": form.where, "kernel=": form.kernel, "empty=": form.empty}
    callables["when="] = form.when if callable(form.when) else None
    callables["the body"] = form.body.run if form.body else None
    for what, given in callables.items():
        if given is None:
            continue
        if not callable(given):
            raise SpecError(f"{what} must be a function, not {type(given).__name__}.")
        for p in list(parameters_of(given).values())[what == "the body" :]:
            needed = p.default is p.empty and p.kind is not p.VAR_KEYWORD
            is_whole = p.name == WHOLE and what in ("kernel=", "where=", "empty=", "the body")
            if needed and p.name not in signature.parameters and not is_whole:
                hint = suggest(p.name, signature.parameters)
                raise SpecError(f"{what} asks for '{p.name}', which the op does not take. {hint}")
    for name in plain_inputs(form):
        if name not in signature.tensors:
            hint = suggest(name, signature.tensors)
            raise SpecError(f"plain= names '{name}', which is no tensor input. {hint}")


def plain_inputs(form: Form) -> Mapping[str, Callable[..., Any]]:
    """For each input that may be plain, what names the axes along which it never varies."""
    if isinstance(form.plain, str):
        return dict.fromkeys(form.plain.replace(",", " ").split(), lambda: ())
    if not isinstance(form.plain, Mapping) or not all(map(callable, form.plain.values())):
        raise SpecError("plain= takes names, as in 'cos sin', or a dict from names to functions.")
    return form.plain


def _check_sequence(checked: CheckedForm, form: Form) -> None:
    if not (names := form.sequence.split()):
        return
    if checked.item_dims:
        raise SpecError("sequence= does not go with 'each'. Drop one of them.")
    dims = [name for operand in checked.inputs.values() for name in operand.dim_names]
    if names[0] not in dims:
        hint = suggest(names[0], dims)
        raise SpecError(f"sequence= starts with '{names[0]}', which is no input's dim. {hint}")


def _check_binds(checked: CheckedForm, is_complete: bool) -> None:
    """Bind a made-up call, to find what no call could settle.

    Only a case that covers some calls may leave a tensor out.
    """
    signature = checked.signature
    for name in signature.tensors if is_complete else ():
        if not any(operand.name == name for operand in checked.inputs.values()):
            raise SpecError(f"the pattern leaves out the tensor '{name}'. Add '{name}: ...' to it.")
    arguments = example_arguments(checked, lambda dim: 1, lambda shape: TensorInfo(shape, None))  # type: ignore[arg-type]
    bind(checked, arguments)


def example_arguments(
    checked: CheckedForm, size: Callable[[str], int], tensor: Callable[[tuple[int, ...]], Any]
) -> Arguments:
    """Make up the tensors and sizes of a call in which every run has two dims."""

    runs = dict.fromkeys([*checked.runs, ANY], 2)

    def shape(operand: Operand) -> tuple[int, ...]:
        dims, _ = expand_axes(operand.axes, checked, runs)
        return tuple(math.prod(f if isinstance(f, int) else size(f) for f in dim) for dim in dims)

    parameters = checked.signature.parameters
    arguments = dict(checked.signature.defaults)
    lists: dict[str, dict[int, Any]] = {}
    for operand in checked.inputs.values():
        for n, axis in ((n, axis) for n, axis in enumerate(operand.axes) if axis.at):
            arguments[axis.at] = len(expand_axes(operand.axes[:n], checked, runs)[0])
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
