"""Other values for a sample's arguments that are not tensors."""

from __future__ import annotations

import enum
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._adapter import ops
from ..._notation.form import Form
from ..._notation.signature import Arguments
from .findings import caught
from .sample_call import Sample

_MODE = re.compile("train|eval|dropout|rand|stochastic|determin|nois", re.IGNORECASE)


def other_values(sample: Sample, forms: Sequence[Form], name: str) -> list[Any]:
    """Return the values that the argument is known to take, besides the sample's."""
    value, parameter = sample.arguments[name], sample.signature.parameters[name]
    known = [*_by_type(value, sample), *_in_spec(forms, name), *_in_annotation(sample, name)]
    if not parameter.required and not isinstance(parameter.default, float):
        known.append(parameter.default)
    found = [value]
    for other in known:
        if not any(_is_same(other, seen) for seen in found):
            found.append(other)
    return found[1:]


def randomness_switches(arguments: Arguments) -> Arguments:
    """A rate of 0 or 1, or a flag such as `training`, may have turned randomness off."""
    switches: Arguments = {}
    for name, value in arguments.items():
        if isinstance(value, float) and value in (0, 1):
            switches[name] = 0.5
        elif isinstance(value, bool) and _MODE.search(name):
            switches[name] = not value
    return switches


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (a == b) is True


def _by_type(value: Any, sample: Sample) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, enum.Enum):
        return list(type(value))
    if isinstance(value, float) and value in (0, 1):
        return [0.5]
    if isinstance(value, int) and value in (0, 1) and sample.survives_bad_indices:
        return [1 - value]
    return []


def _in_spec(forms: Sequence[Form], name: str) -> Iterator[Any]:
    for form in forms:
        if isinstance(form.when, Mapping) and name in form.when:
            wanted = form.when[name]
            yield from wanted if isinstance(wanted, tuple) else [wanted]
        yield from (form.layouts or {}).get(name, ())


def _in_annotation(sample: Sample, name: str) -> list[Any]:
    """Read a function's `bool`, `Literal[...]` or enum, also where it may be None."""
    op, hint = sample.under_test.op, None
    if isinstance(op, ops.Function):
        with caught():  # an annotation may name what only a type checker imports
            hint = typing.get_type_hints(op.function).get(name)
    elif isinstance(op, ops.Op) and re.search(rf"\bbool\? {name}\b", ops.schema_text(op)):
        hint = bool
    found: list[Any] = []
    for option in (hint, *typing.get_args(hint)) if type(None) in typing.get_args(hint) else [hint]:
        if option is bool:
            found += [False, True]
        elif typing.get_origin(option) is typing.Literal:
            found += typing.get_args(option)
        elif isinstance(option, enum.EnumMeta):
            found += list(option)
    return found
