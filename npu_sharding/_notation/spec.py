"""A `Spec`: everything that was declared for one op, and which of its forms covers a call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .. import _notation
from .._errors import ShardingError, SpecError
from .form import Condition, Form, Kernel, is_set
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

if TYPE_CHECKING:
    from .binding import ShapeBinding
    from .cases import Amendment, Case
    from .checked import CheckedForm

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
        derive_cases: for a backward op, what returns its cases when they are first needed.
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
    derive_cases: Callable[[], tuple[Form, ...]] | None = None

    @cached_property
    def own_cases(self) -> tuple[Form, ...]:
        """The declared or derived cases, without the shared options."""
        return self.derive_cases() if self.derive_cases else self.cases

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        """The forms as declared, each with the shared options. A pattern function has none."""
        if self.function:
            return ()
        if not self.own_cases:
            return (self.options,)
        return tuple(
            _notation.cases.completed(self.signature, form, self.options) for form in self.own_cases
        )

    @property
    def form(self) -> Form:
        return self.forms[0] if self.forms else self.options

    @cached_property
    def resolved(self) -> tuple[Case, ...]:
        """The complete cases that are known without a call."""
        return _notation.cases.resolve(self.signature, self.forms, self.amendments)

    @cached_property
    def has_sequence(self) -> bool:
        return any(form.sequence for form in self.declared_forms)

    @cached_property
    def communicates(self) -> bool:
        """Whether some case says that the kernel runs a collective itself."""
        return any(self._check(case.form).collective for case in self.resolved)

    @property
    def has_summed_input_or_collective(self) -> bool:
        checked = [self._check(case.form) for case in self.resolved]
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
        for form in self.declared_forms:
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

    @property
    def declared_forms(self) -> list[Form]:
        """The shared options, each case and each amendment, as separate forms."""
        amendments = (Form("", **{**options, "when": when}) for when, options in self.amendments)
        return [self.options, *self.own_cases, *amendments]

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
        _notation.validation.validate(self)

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
            cases = _notation.cases.resolve(self.signature, forms, self.amendments)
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
        with_options = _notation.cases.completed(self.signature, form, self.options)
        return [replace(with_options, split=form.split, body=form.body)]

    def _check(self, form: Form) -> CheckedForm:
        return _notation.checked.check_form(self.signature, form)

    @cached_property
    def _checked(self) -> dict[int, CheckedForm | None]:
        """A cache of `check_form`, keyed by the `id` of each form in `resolved`."""
        return dict.fromkeys(id(case.form) for case in self.resolved)

    def bind(self, form: Form, arguments: Arguments) -> ShapeBinding:
        try:
            checked = self._checked.get(id(form)) or self._check(form)
            if self.function and (checked.collective or checked.summed_input_dims):
                raise SpecError(
                    "a pattern function cannot return a kernel's own collective, or an input that "
                    "says '| sum'. Write a list of cases."
                )
            if id(form) in self._checked:
                self._checked[id(form)] = checked
            return _notation.binding.bind(checked, arguments)
        except (SpecError, ShardingError) as error:
            kind = SpecError if isinstance(error, SpecError) else ShardingError
            raise kind(f"{self.signature.name}: {error}") from None

    def replicated_form(self, arguments: Arguments, kernel: Kernel | None) -> Form:
        """Return the form that is right for any op: each tensor has its own dims, none split."""
        inputs = []
        for number, (name, index, _) in enumerate(self.signature.each_tensor(arguments)):
            inputs.append(f"{_notation.pattern.item_name(name, index)}: *i{number}")
        outputs = []
        for number, kind in enumerate(self.signature.returns):
            if kind in ("tensor", "tensors"):
                outputs.append(f"out{number}?: *o{number}")
        return Form(f"{', '.join(inputs)} -> {', '.join(outputs)}", kernel=kernel)


def plain_inputs(form: Form) -> Mapping[str, Callable[..., Sequence[int]]]:
    """For each input in `plain=`, a function that returns the axes along which it is constant."""
    if isinstance(form.plain, str):
        return dict.fromkeys(form.plain.replace(",", " ").split(), lambda: ())
    if not isinstance(form.plain, Mapping) or not all(map(callable, form.plain.values())):
        raise SpecError("plain= takes names, as in 'cos sin', or a dict from names to functions.")
    return form.plain
