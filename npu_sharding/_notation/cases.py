"""Which case of a spec a call falls under: `when=`, and the table of `layouts=`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._errors import SpecError, point_at, suggest
from .form import Form
from .parser import parse, parse_shape
from .pattern import Axis, Operand, Pattern
from .signature import Arguments, Signature, call_by_name


def holds(when: Any, signature: Signature, arguments: Arguments) -> bool:
    if callable(when):
        return bool(call_by_name(when, arguments))
    for name, wanted in (when or {}).items():
        value = arguments.get(name)
        if name in signature.tensors:
            fits = (
                len(value) > 0 if isinstance(value, (list, tuple)) else value is not None
            ) == bool(wanted)
        else:
            value = list(value) if isinstance(value, tuple) else value
            fits = value in (wanted if isinstance(wanted, tuple) else (wanted,))
        if not fits:
            return False
    return True


def layout_for(form: Form, arguments: Arguments) -> str | None:
    """Return the name of the call's layout, in any case of letters; None if the table lacks it."""
    for argument, table in (form.layouts or {}).items():
        given = str(arguments[argument]).upper()
        return next((name for name in table if name.upper() == given), None)
    return ""


def check_case(signature: Signature, form: Form) -> None:
    if form.when is not None and not (callable(form.when) or isinstance(form.when, Mapping)):
        raise SpecError("when= takes a dict such as {'reduction': 'mean'}, or a function.")
    tables = form.layouts or {}
    is_one = isinstance(tables, Mapping) and len(tables) == 1
    if tables and not (is_one and all(t and isinstance(t, Mapping) for t in tables.values())):
        raise SpecError("layouts= takes one table, as in {'layout': {'BSH': 'B S (N D)'}}.")
    for option, names in (("when", () if callable(form.when) else form.when), ("layouts", tables)):
        for name in names or ():
            if name not in signature.parameters:
                hint = suggest(str(name), signature.parameters)
                raise SpecError(f"{option}= names '{name}', which the op does not take. {hint}")
    for table in tables.values():
        first, *others = (_letters(text) for text in table.values())
        if len(set(first)) < len(first) or any(sorted(first) != sorted(o) for o in others):
            raise SpecError(f"each entry of layouts= must name {' '.join(first)}, once each.")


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
        if len(inside) != len(letters) or any(a.kind != "dim" or a.broadcast for a in inside):
            problem = f"'<...>' needs one plain or packed dim for each of {' '.join(letters)}."
            raise point_at(form.pattern, operand.span, problem, "Write them in that order.")
        factors = {letter: axis.factors for letter, axis in zip(letters, inside, strict=True)}
        axes = [Axis("dim", sum((factors[str(f)] for f in axis.factors), ())) for axis in order]
        start = operand.axes.index(inside[0])
        return replace(
            operand, axes=(*operand.axes[:start], *axes, *operand.axes[start + len(inside) :])
        )

    pattern = parse(form.pattern)
    text = str(Pattern(tuple(map(arrange, pattern.inputs)), tuple(map(arrange, pattern.outputs))))
    return replace(form, pattern=text, layouts=None)
