"""The `when=` of a draft: the sample's values, without the numbers that do not matter to a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

from ..._notation.signature import Arguments
from .findings import caught
from .literals import literal
from .sample_call import Sample
from .simulate import run_whole

# The values at which a number is tried. 0, 1 and -1 are those that often turn a feature off.
_FLOATS = (0.5, 0.0, 1.0, -1.0, 30.0)
_LARGE_INTS = (5, 12, 1001)
_SMALL_INTS = (0, 1, 2, -1)


def when_for(sample: Sample, calls: Sequence[Arguments]) -> Arguments:
    """Return a `when=` with each scalar's value, and whether each optional tensor is given.

    A tensor is optional if it has a default, or if one of the user's `calls` leaves it out.
    """
    when: Arguments = {}
    for name, value in sample.arguments.items():
        if name in sample.signature.tensors:
            is_required = sample.signature.parameters[name].required
            if not is_required or any(_is_absent(call[name]) for call in calls):
                when[name] = not _is_absent(value)
        elif literal(value) is not None:
            # In `when=` a tuple means "any of these", so a tuple value is written as a list.
            when[name] = list(value) if isinstance(value, tuple) else value
    return when


def unwritable_arguments(sample: Sample) -> list[str]:
    """Return the arguments whose values, such as lambdas, cannot be written in a `when=`."""
    return [
        name
        for name, value in sample.arguments.items()
        if name not in sample.signature.tensors and literal(value) is None
    ]


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, (list, tuple)) and not value)


def irrelevant_numbers(
    sample: Sample, names: Iterable[str], rules_hold_on: Callable[[Sample], bool]
) -> list[str]:
    """Return the arguments among `names` at whose other values the rules hold too, such as `lr`."""

    def rules_hold_with(changes: Arguments) -> bool | None:
        """Return None if the op refuses the values, which says nothing about the rules."""
        other = _with_values(sample, changes)
        if other is None:
            return None
        return not other.is_random() and rules_hold_on(other)

    def accepted_values(name: str) -> list[object]:
        """Return the other values that the op accepts, or none if a rule fails at one of them."""
        accepted = []
        for value in _other_numbers(sample, name):
            holds = rules_hold_with({name: value})
            if holds is False:
                return []
            if holds:
                accepted.append(value)
        return accepted

    irrelevant: Arguments = {}  # each with another value that the op accepts
    for name in names:
        if name in sample.signature.tensors:
            continue
        accepted = accepted_values(name)
        if len(accepted) < 2:
            continue
        # A feature may need two numbers to turn it on, so they are also changed together.
        if irrelevant and rules_hold_with(irrelevant | {name: accepted[0]}) is False:
            continue
        irrelevant[name] = accepted[0]
    return list(irrelevant)


def _with_values(sample: Sample, changes: Arguments) -> Sample | None:
    """Return the sample with other values for some scalars, or None if the op refuses them."""
    other = sample.with_arguments(sample.arguments | changes)
    if other is None or other.under_test.reference is None:
        return other
    with caught() as errors:
        on_cpu = other.under_test.to_device("cpu", other.arguments)
        run_whole(other.under_test.reference, other.signature, on_cpu)
    if errors:  # Python may raise on a division by zero, where the kernel gives inf
        other.under_test = other.under_test.without_reference()
    return other


def _other_numbers(sample: Sample, name: str) -> Sequence[object]:
    value = sample.arguments[name]
    if isinstance(value, float):
        return _FLOATS
    if isinstance(value, (list, tuple)) and value and all(isinstance(x, float) for x in value):
        return [[number] * len(value) for number in _FLOATS]
    if type(value) is int and _is_a_quantity(sample, name):
        return (*_LARGE_INTS, *_SMALL_INTS)
    return ()


def _is_a_quantity(sample: Sample, name: str) -> bool:
    """Whether each value of an int gives another result, as a step count does and a mode does not.

    This is not tried on a device, where an int that turns out to be an index may end the process.
    """
    if any(tensor.device.type != "cpu" for tensor in sample.tensors.values()):
        return False
    others = []
    for value in _LARGE_INTS:
        other = sample.with_arguments(sample.arguments | {name: value})
        if other is None:
            return False
        others.append(other)
    return not any(_have_equal_results(a, b) for a, b in combinations(others, 2))


def _have_equal_results(a: Sample, b: Sample) -> bool:
    return all(a.compare_result(key, b.expected.get(key)).ok for key in a.expected)
