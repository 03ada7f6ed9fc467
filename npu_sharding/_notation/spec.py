"""A `Spec`: everything that was declared for one op, and which of its forms covers a call."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from .._errors import ShardingError, SpecError, suggest
from .binding import ShapeBinding, bind
from .cases import Amendment, Case, amended, check_case, completed, resolve
from .checked import CheckedForm, check_form
from .expansion import Ambiguous, expand_axes, expand_blocks
from .form import Body, Condition, Form, Kernel, is_set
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
    passes_on_the_call,
)
from .sizes import ceil_div

T = TypeVar("T")
#: Each sample is a tuple of positional arguments, or a dict of arguments by name.
Samples = Callable[[], Iterable[Any]]


def _values_if_1d(tensor: torch.Tensor) -> list[int] | None:
    return tensor.tolist() if tensor.ndim == 1 else None


@dataclass(frozen=True, eq=False)
class Spec:
    """What `npu_sharding.spec` was given.

    Attributes:
        options: the only case; or the options that `cases`, or the forms of `function`, share.
        function: the pattern function, which returns the form for a call.
        amendments: those of `Operator.amend`.
    """

    signature: Signature
    options: Form
    function: Callable[..., str | Form | None] | None = None
    samples: Samples | None = None
    cases: tuple[Form, ...] = ()
    requires: Condition | None = None
    unless: Condition | None = None
    reads: str | None = None
    amendments: tuple[Amendment, ...] = ()

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        """The forms as declared, each with the shared options. A pattern function has none."""
        if self.function:
            return ()
        if not self.cases:
            return (self.options,)
        return tuple(completed(self.signature, form, self.options) for form in self.cases)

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
    def communicates(self) -> bool:
        """Whether some case says that the kernel runs a collective itself."""
        return any(check_form(self.signature, case.form).collective for case in self.resolved)

    @property
    def has_summed_input_or_collective(self) -> bool:
        checked = [check_form(self.signature, case.form) for case in self.resolved]
        return any(form.summed_input_dims or form.collective for form in checked)

    @cached_property
    def may_have_sequence(self) -> bool:
        return self.has_sequence or self.function is not None

    @cached_property
    def read_positions(self) -> list[tuple[str, int]]:
        """Each tensor in `reads=`, with its position among the parameters."""
        parameters = list(self.signature.parameters)
        return [(name, parameters.index(name)) for name in (self.reads or "").split()]

    @cached_property
    def arguments_read(self) -> frozenset[str]:
        """The arguments whose values can decide a plan, or reach a rank through `whole`."""
        everything = frozenset(self.signature.parameters)
        if self.function:  # nothing is known of the forms that it returns
            return everything
        names: set[str] = set()
        conditions = [self.requires, self.unless]
        kernels: list[Kernel | None] = []
        for form in self._declared():
            conditions += [form.where, *plain_inputs(form).values()]
            kernels += [form.kernel, form.empty]
            if form.body:
                conditions.append(form.body.where)
                kernels.append(form.body.run)
            if callable(form.when):
                conditions.append(form.when)
            else:
                names.update(form.when or ())
        if any(kernel and WHOLE in parameters_of(kernel) for kernel in kernels):
            return everything
        for condition in filter(None, conditions):
            wanted = names_of(condition)
            names.update(everything if wanted is None else wanted)
        return everything if WHOLE in names else frozenset(names)

    def _declared(self) -> list[Form]:
        """Return the shared options, each case and each amendment, as separate forms."""
        amendments = (Form("", **{**options, "when": when}) for when, options in self.amendments)
        return [self.options, *self.cases, *amendments]

    def infos(
        self,
        arguments: Arguments,
        values_of: Callable[[torch.Tensor], Iterable[int] | None] = _values_if_1d,
    ) -> Arguments:
        """Replace each tensor by a `TensorInfo`, and those in `reads=` by a `ReadInfo`."""
        infos = self.signature.map_tensors(TensorInfo.of, arguments)
        for name, _ in self.read_positions:
            tensor = arguments.get(name)
            if tensor is not None and (values := values_of(tensor)) is not None:
                infos[name] = ReadInfo(tuple(tensor.shape), tensor.dtype, values=tuple(values))
        return infos

    def validate(self) -> None:
        """Raise `SpecError` for every mistake that shows without a call."""
        try:
            self._validate()
        except (SpecError, Ambiguous) as error:
            raise SpecError(f"{self.signature.name}: {error}") from None

    def _validate(self) -> None:
        signature = self.signature
        if self.samples is not None and not callable(self.samples):
            raise SpecError("samples= takes a function that returns the sample calls.")
        _require_tensor_inputs(signature, "reads", (self.reads or "").split())
        functions = {
            "the pattern function": self.function,
            "requires=": self.requires,
            "unless=": self.unless,
        }
        for form in self._declared():
            check_case(signature, form)
            _check_functions(signature, form, functions)
            _require_tensor_inputs(signature, "plain", plain_inputs(form))
        for form in self.forms:
            for case in amended(signature, form, self.amendments):
                checked = check_form(signature, case)
                _check_sequence(checked, case)
                _check_binds(checked, covers_all_calls=not (case.when or self.unless))

    def _call(self, function: Callable[..., T], arguments: Arguments) -> T:
        """Call one of the spec's functions. Its `ValueError` becomes a `ShardingError`."""
        try:
            return call_by_name(function, arguments)
        except ValueError as error:
            problem = str(error).removeprefix(f"{self.signature.name}: ")
            raise ShardingError(f"{self.signature.name}: {problem}") from error

    def form_for(self, arguments: Arguments) -> Form | None:
        """Return the form of a call whose tensors are `TensorInfo`; None if it is not covered."""
        if self.unless and self._call(self.unless, arguments):
            return None
        return self.case_for(arguments)

    def case_for(self, arguments: Arguments) -> Form | None:
        """As `form_for`, but without asking `unless=`."""
        if self.requires and self._call(self.requires, arguments) is False:
            raise ShardingError(f"{self.signature.name}: the spec's requires= refuses this call.")
        cases = self.resolved
        if self.function is not None:
            forms = self._complete_returned_form(self._call(self.function, arguments))
            cases = resolve(self.signature, forms, self.amendments)
        for case in cases:
            if case.fits(self.signature, arguments):
                return case.form
        return None

    def _complete_returned_form(self, returned: object) -> list[Form]:
        """Give what the pattern function returned the spec's options. None gives no form."""
        if returned is None:
            return []
        if isinstance(returned, str):
            return [replace(self.options, pattern=returned)]
        if not isinstance(returned, Form):
            raise SpecError(
                f"{self.signature.name}: the pattern function returned {type(returned).__name__}. "
                "Return a string, a Form, or None for a call that the spec does not cover."
            )
        form = returned
        # It never inherits `split` or `body`, since it may stand for calls that must not be split.
        if (self.options.split or self.options.body) and not (is_set(form.split) or form.body):
            message = "the Form that its function returns has no split=, so nothing is split."
            warnings.warn(f"{self.signature.name}: {message} Give it its own.", stacklevel=2)
        with_options = completed(self.signature, form, self.options)
        return [replace(with_options, split=form.split, body=form.body)]

    @cached_property
    def _checked(self) -> dict[int, CheckedForm | None]:
        """A cache of `check_form`, keyed by the `id` of each form in `resolved`."""
        return dict.fromkeys(id(case.form) for case in self.resolved)

    def bind(self, form: Form, arguments: Arguments) -> ShapeBinding:
        try:
            checked = self._checked.get(id(form)) or check_form(self.signature, form)
            if self.function and (checked.collective or checked.summed_input_dims):
                raise SpecError(
                    "a pattern function cannot return a kernel's own collective, or an input that "
                    "says '| sum'. Write a list of cases."
                )
            if id(form) in self._checked:
                self._checked[id(form)] = checked
            return bind(checked, arguments)
        except (SpecError, ShardingError) as error:
            kind = SpecError if isinstance(error, SpecError) else ShardingError
            raise kind(f"{self.signature.name}: {error}") from None

    def replicated_form(self, arguments: Arguments, kernel: Kernel | None) -> Form:
        """Return the form that is right for any op: each tensor has its own dims, none split."""
        inputs = []
        for number, (name, index, _) in enumerate(self.signature.each_tensor(arguments)):
            inputs.append(f"{item_name(name, index)}: *i{number}")
        outputs = []
        for number, kind in enumerate(self.signature.returns):
            if kind in ("tensor", "tensors"):
                outputs.append(f"out{number}?: *o{number}")
        return Form(f"{', '.join(inputs)} -> {', '.join(outputs)}", kernel=kernel)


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


def plain_inputs(form: Form) -> Mapping[str, Callable[..., Sequence[int]]]:
    """For each input in `plain=`, a function that returns the axes along which it is constant."""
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
