"""The `when=` of a draft: a sample's values, but for the numbers that prove not to matter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from ..._notation.signature import Arguments
from .findings import caught
from .literals import literal
from .sample_call import Sample
from .simulate import run_whole

#: Zero, one and negative values are what turns a feature off.
_FLOATS = (0.5, 0.0, 1.0, -1.0, 30.0)
_LARGE_INTS, _SMALL_INTS = (5, 12, 1001), (0, 1, 2, -1)


def when_for(sample: Sample, calls: Sequence[Arguments]) -> Arguments:
    """Return the value of each scalar, and whether each optional tensor is given."""
    guard: Arguments = {}
    for name, value in sample.arguments.items():
        if name in sample.signature.tensors:
            is_required = sample.signature.parameters[name].required
            if not is_required or any(_is_absent(call[name]) for call in calls):
                guard[name] = not _is_absent(value)
        elif literal(value) is not None:
            guard[name] = list(value) if isinstance(value, tuple) else value
    return guard


def unwritable_arguments(sample: Sample) -> list[str]:
    """Return the arguments whose values cannot be written in a guard."""
    scalars = (name for name in sample.arguments if name not in sample.signature.tensors)
    return [name for name in scalars if literal(sample.arguments[name]) is None]


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, (list, tuple)) and not value)


def irrelevant_numbers(
    sample: Sample, guard: Arguments, holds_on: Callable[[Sample], bool]
) -> list[str]:
    """Return the guard's numbers, such as a learning rate, at whose other values the rules hold."""

    def holds_with(changes: Arguments) -> bool | None:
        """None if the op refuses the values, which says nothing about the rules."""
        if (other := sample.with_arguments(sample.arguments | changes)) is None:
            return None
        if reference := other.under_test.reference:
            with caught() as errors:
                run_whole(reference, other.signature, other.under_test.on("cpu", other.arguments))
            if errors:  # as where it divides by zero, and the kernel gives inf
                other.under_test = other.under_test._replace(reference=None)
        return not other.is_random() and holds_on(other)

    free: Arguments = {}
    for name in (name for name in guard if name not in sample.signature.tensors):
        taken = []
        for value in _other_numbers(sample, name):
            if (verdict := holds_with({name: value})) is False:
                break
            taken += [value] if verdict else []
        else:
            # A feature may need two numbers to turn it on, so each is tried beside the others too.
            if taken[1:] and (not free or holds_with(free | {name: taken[0]}) is not False):
                free[name] = taken[0]
    return list(free)


def _other_numbers(sample: Sample, name: str) -> Sequence[Any]:
    value = sample.arguments[name]
    if isinstance(value, float):
        return _FLOATS
    if isinstance(value, (list, tuple)) and value and all(isinstance(x, float) for x in value):
        return [[number] * len(value) for number in _FLOATS]
    if type(value) is int and _is_a_quantity(sample, name):
        return (*_LARGE_INTS, *_SMALL_INTS)
    return ()


def _is_a_quantity(sample: Sample, name: str) -> bool:
    """A step count gives another result for each value. A mode or a dim has only a few.

    A device is not asked, since it may not survive an int that turns out to be an index.
    """
    if any(tensor.device.type != "cpu" for tensor in sample.tensors.values()):
        return False
    others = []
    for value in _LARGE_INTS:
        if (other := sample.with_arguments(sample.arguments | {name: value})) is None:
            return False
        others.append(other)
    return not any(
        all(a.compare_result(key, b.expected.get(key)).ok for key in a.expected)
        for a, b in combinations(others, 2)
    )
