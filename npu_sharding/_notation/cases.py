"""The ways to vary a spec, and the one place where they resolve to a list of complete cases.

Each form takes the options that it does not set from the spec. Then the amendments replace some,
and then each layout is written out. A call falls under the first case that fits it.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._errors import SpecError, point_at, suggest
from .form import Form, When, is_set
from .parser import parse, parse_shape
from .pattern import Axis, Operand, Pattern
from .signature import Arguments, Signature, call_by_name, parameters_of

#: Options that replace a case's own in the calls for which a `when` holds.
Amendment = tuple[When | None, Mapping[str, Any]]


class Case(NamedTuple):
    """One complete case of a spec.

    Attributes:
        written: the form with all its options, and all its conditions in `when`.
        layout: the name of one of its layouts; empty if it has none.
        form: the same form, with the dims between `<` and `>` written out for that layout.
    """

    written: Form
    layout: str
    form: Form

    def fits(self, signature: Signature, arguments: Arguments) -> bool:
        for argument in self.written.layouts or ():  # a layout's name may be in either case
            if str(arguments[argument]).upper() != self.layout.upper():
                return False
        return holds(self.written.when, signature, arguments)


@dataclass(frozen=True, eq=False)
class AllOf:
    """Several conditions as one function, which asks for every argument that any of them does."""

    signature: Signature
    conditions: tuple[When, ...]

    def __call__(self, /, **arguments: object) -> bool:
        return all(holds(condition, self.signature, arguments) for condition in self.conditions)

    @property
    def __signature__(self) -> inspect.Signature:
        asked: dict[str, inspect.Parameter] = {}
        rest = []
        for condition in self.conditions:
            if not callable(condition):
                for name in condition:
                    asked[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                continue
            for name, parameter in parameters_of(condition).items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    rest = [parameter.replace(name="_others")]
                elif name not in asked or parameter.default is parameter.empty:
                    asked[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
        return inspect.Signature([*asked.values(), *rest])


def all_of(signature: Signature, *conditions: When | None) -> When | None:
    """Join the conditions that are given. A single one is returned as it is."""
    flat: list[When] = []
    for condition in conditions:
        if isinstance(condition, AllOf):
            flat += condition.conditions
        elif condition:
            flat.append(condition)
    if len(flat) > 1:
        return AllOf(signature, tuple(flat))
    return flat[0] if flat else None


def completed(signature: Signature, form: Form, shared: Form) -> Form:
    """Give a form each of the spec's options that it does not set. The conditions of both hold."""
    options = {name: v for name, v in vars(shared).items() if not is_set(getattr(form, name))}
    for name in ("when", "where"):
        options[name] = all_of(signature, getattr(shared, name), getattr(form, name))
    return replace(form, **options)


def amended(signature: Signature, form: Form, amendments: Sequence[Amendment]) -> list[Form]:
    """Return the form under each set of amendments that can apply together, the largest first."""
    forms = []
    choices = [[True, False] if when else [True] for when, _ in amendments]
    for applies in itertools.product(*choices):
        options: Arguments = {}
        conditions = [form.when]
        for when, changes in itertools.compress(amendments, applies):
            options.update(changes)
            conditions.append(when)
        options["when"] = all_of(signature, *conditions)
        forms.append(replace(form, **options))
    return forms


def resolve(
    signature: Signature, forms: Sequence[Form], amendments: Sequence[Amendment]
) -> tuple[Case, ...]:
    """Return the cases of forms that are `completed`, in the order in which they are tried."""
    cases = []
    for form in forms:
        for written in amended(signature, form, amendments):
            layouts = list(next(iter(written.layouts.values()))) if written.layouts else [""]
            cases += [Case(written, layout, arranged(written, layout)) for layout in layouts]
    return tuple(cases)


def holds(when: When | None, signature: Signature, arguments: Arguments) -> bool:
    """Whether a call meets a `when=`.

    In a dict, True or False says whether a tensor is given, and a tuple lists allowed values.
    """
    if callable(when):
        return bool(call_by_name(when, arguments))
    for name, wanted in (when or {}).items():
        value = arguments.get(name)
        if name in signature.tensors:
            is_given = len(value) > 0 if isinstance(value, (list, tuple)) else value is not None
            fits = is_given == bool(wanted)
        else:
            allowed = wanted if isinstance(wanted, tuple) else (wanted,)
            fits = (list(value) if isinstance(value, tuple) else value) in allowed
        if not fits:
            return False
    return True


def check_case(signature: Signature, form: Form) -> None:
    """Check the `when=` and `layouts=` of a form as it was declared."""
    if form.when is not None and not (callable(form.when) or isinstance(form.when, Mapping)):
        raise SpecError("when= takes a dict such as {'reduction': 'mean'}, or a function.")
    tables = form.layouts or {}
    is_one = isinstance(tables, Mapping) and len(tables) == 1
    if tables and not (is_one and all(t and isinstance(t, Mapping) for t in tables.values())):
        raise SpecError("layouts= takes one table, as in {'layout': {'BSH': 'B S (N D)'}}.")
    if form.when and not callable(form.when):
        _require_parameters(signature, "when", form.when)
    _require_parameters(signature, "layouts", tables)
    for table in tables.values():
        first, *others = (_letters(text) for text in table.values())
        if len(set(first)) < len(first) or any(sorted(first) != sorted(o) for o in others):
            raise SpecError(f"each entry of layouts= must name {' '.join(first)}, once each.")


def _require_parameters(signature: Signature, option: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in signature.parameters:
            hint = suggest(str(name), signature.parameters)
            raise SpecError(f"{option}= names '{name}', which the op does not take. {hint}")


def _letters(text: str) -> list[str]:
    return [str(factor) for axis in parse_shape(text) for factor in axis.factors]


def arranged(form: Form, layout: str = "") -> Form:
    """Write the dims between '<' and '>' out for one layout, by default the first.

    They stand in the order of the first layout's letters.
    """
    if not form.layouts:
        return form
    (table,) = form.layouts.values()
    first = next(iter(table.values()))
    letters, order = _letters(first), parse_shape(table.get(layout, first))

    def arrange(operand: Operand) -> Operand:
        inside = [axis for axis in operand.axes if axis.arranged]
        if not inside:
            return operand
        is_simple = all(a.kind == "dim" and not (a.broadcast or a.block) for a in inside)
        if len(inside) != len(letters) or not is_simple:
            problem = f"'<...>' needs one plain or packed dim for each of {' '.join(letters)}."
            raise point_at(form.pattern, operand.span, problem, "Write them in that order.")
        factors_of = {letter: axis.factors for letter, axis in zip(letters, inside, strict=True)}
        axes = []
        for axis in order:
            factors = [factor for letter in axis.factors for factor in factors_of[str(letter)]]
            axes.append(Axis("dim", tuple(factors)))
        start = operand.axes.index(inside[0])
        before, after = operand.axes[:start], operand.axes[start + len(inside) :]
        return replace(operand, axes=(*before, *axes, *after))

    pattern = parse(form.pattern)
    text = str(Pattern(tuple(map(arrange, pattern.inputs)), tuple(map(arrange, pattern.outputs))))
    return replace(form, pattern=text, layouts=None)
