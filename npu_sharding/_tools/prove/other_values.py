"""Other values for a sample's arguments that are not tensors."""

from __future__ import annotations

import enum
import re
import typing
from collections.abc import Iterator, Mapping, Sequence

from ..._adapter import ops
from ..._notation.form import Form
from ..._notation.signature import Arguments
from .findings import caught
from .sample_call import Sample

_RANDOMNESS_FLAG = re.compile("train|eval|dropout|rand|stochastic|determin|nois", re.IGNORECASE)


def other_values(sample: Sample, forms: Sequence[Form], name: str) -> list[object]:
    """Return the values that an argument is known to take, besides the sample's."""
    value = sample.arguments[name]
    candidates = [
        *_values_by_type(value, sample),
        *_values_in_spec(forms, name),
        *_values_in_annotation(sample, name),
    ]
    parameter = sample.signature.parameters[name]
    if not parameter.required and not isinstance(parameter.default, float):
        candidates.append(parameter.default)

    others: list[object] = []
    for candidate in candidates:
        if not any(_is_same(candidate, seen) for seen in (value, *others)):
            others.append(candidate)
    return others


def randomness_switches(arguments: Arguments) -> Arguments:
    """Return another value for each argument that may have turned randomness off.

    Those are a rate of 0 or 1, and a flag with a name such as `training`.
    """
    switches: Arguments = {}
    for name, value in arguments.items():
        if isinstance(value, float) and value in (0, 1):
            switches[name] = 0.5
        elif isinstance(value, bool) and _RANDOMNESS_FLAG.search(name):
            switches[name] = not value
    return switches


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (a == b) is True  # `==` gives no bool for an array


def _values_by_type(value: object, sample: Sample) -> list[object]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, enum.Enum):
        return list(type(value))
    if isinstance(value, float) and value in (0, 1):
        return [0.5]
    if isinstance(value, int) and value in (0, 1) and sample.survives_bad_indices:
        return [1 - value]
    return []


def _values_in_spec(forms: Sequence[Form], name: str) -> Iterator[object]:
    """Yield the values that a `when=` or a `layouts=` names."""
    for form in forms:
        if isinstance(form.when, Mapping) and name in form.when:
            wanted = form.when[name]
            if isinstance(wanted, tuple):
                yield from wanted
            else:
                yield wanted
        if form.layouts:
            yield from form.layouts.get(name, ())


def _values_in_annotation(sample: Sample, name: str) -> list[object]:
    """Return the values of a `bool`, a `Literal[...]` or an enum, also where it is optional."""
    op = sample.under_test.op
    hint: object = None
    if isinstance(op, ops.Function):
        with caught():  # an annotation may name what only a type checker imports
            hint = typing.get_type_hints(op.function).get(name)
    elif isinstance(op, ops.Op) and re.search(rf"\bbool\? {name}\b", ops.schema_text(op)):
        hint = bool

    types = [hint]
    is_optional = type(None) in typing.get_args(hint)
    if is_optional:
        types += typing.get_args(hint)

    values: list[object] = []
    for option in types:
        if option is bool:
            values += [False, True]
        elif typing.get_origin(option) is typing.Literal:
            values += typing.get_args(option)
        elif isinstance(option, enum.EnumMeta):
            values += list(option)
    return values
