"""Try a spec's rules on calls that differ from the sample, and that the spec covers too."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.signature import Arguments
from . import harsher_data, other_shapes
from .findings import Failure, Report, caught
from .other_values import other_values, randomness_switches
from .reference import kernel_failures
from .sample_call import OpUnderTest, Sample
from .simulate import run_whole
from .trials import Trial

# Why a variation was not tried. Each starts a note, which goes on with the variations' names.
_REFUSED = "not tried, since the op or the spec refuses the call"
_UNCOVERED = "not tried, since the spec has no rule for the call"
_UNSTABLE = "not tried, since the op gives another result each time"
_NO_CALL = "not tried, since no such call could be made up; add a sample"
_MAY_BE_OFFSETS = "not shuffled, since a sorted vector may hold offsets"
_NO_VALUE = "not varied, since no other value is known; add a sample for each that matters"


class Variation(NamedTuple):
    """One way to differ from the sample. The first of `calls` that the op takes is tried."""

    name: str
    calls: Iterable[Arguments | None]
    guard: Arguments | None = None  # a `when=` that tells the sample from these calls
    if_no_call: str = _NO_CALL


class Coverage:
    """Which variations were tried on an op's samples, and why the others were not."""

    def __init__(self) -> None:
        self.tried: dict[str, list[Form]] = {}  # with the cases of the samples that were varied
        self.untried: dict[str, str] = {}

    def notes(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, reason in self.untried.items():
            if name not in self.tried:
                names.setdefault(reason, []).append(name)
        return [f"{reason}: {'; '.join(group)}." for reason, group in names.items()]


class _Untried(Exception):
    """A varied call cannot speak for or against the spec. The message is the reason."""


def try_variations(entry: RegistryEntry, trial: Trial, coverage: Coverage) -> None:
    """Add what fails to the trial's report, and stop at the first variation that does."""
    report, in_fp32 = trial.report, trial.sample.in_fp32
    with caught():
        if entry.spec.form_for(in_fp32.infos) == trial.form:
            trial = Trial(in_fp32, trial.form, report)
    for name, tensor in trial.sample.tensors.items():
        if harsher_data.may_be_offsets(tensor) and len(tensor.unique()) > 1:
            coverage.untried[f"the values of '{name}'"] = _MAY_BE_OFFSETS
    for variation in _variations(trial, entry.spec.forms):
        if trial.form in coverage.tried.get(variation.name, ()):
            continue
        try:
            varied = _first_trial(entry, variation, report)
            report.failures += _failures(varied, variation)
        except _Untried as reason:
            coverage.untried.setdefault(variation.name, str(reason))
            continue
        coverage.tried.setdefault(variation.name, []).append(trial.form)
        report.basis.append("varied calls")
        if report.failures:
            return


def _variations(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    yield from _of_scalars(trial, forms)
    yield from _of_optional_tensors(trial, forms)
    for variation in (*_of_runs(trial), *_of_sizes(trial)):
        yield variation if trial.sample.survives_bad_indices else variation._replace(calls=())


def _of_scalars(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    sample, arguments = trial.sample, trial.sample.arguments

    def with_values(values: Arguments) -> Variation:
        name = ", ".join(f"{key}={value!r}" for key, value in values.items())
        return Variation(name, [arguments | values], {key: arguments[key] for key in values})

    for name in arguments:
        if name not in sample.signature.tensors and name not in trial.form.sizes:
            values = other_values(sample, forms, name)
            yield from (with_values({name: value}) for value in values)
            if not values:
                yield Variation(f"'{name}'", (), if_no_call=_NO_VALUE)
    if len(switches := randomness_switches(arguments)) > 1:
        yield with_values(switches)


def _of_optional_tensors(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    sample, slots = trial.sample, trial.binding.expanded.inputs
    for name in sample.signature.tensors:
        own = [slot for slot in slots if slot.key == name]
        is_in_a_guard = any(isinstance(form.when, dict) and name in form.when for form in forms)
        if not own:
            calls = other_shapes.with_tensor(trial, forms, name)
            yield Variation(f"'{name}' given", calls, {name: False})
        elif is_in_a_guard or any(slot.operand.optional for slot in own):
            nothing: list[Any] = [None] if own[0].index is None else [None, []]
            calls = (sample.arguments | {name: value} for value in nothing)
            yield Variation(f"'{name}' absent", calls, {name: True})


def _of_runs(trial: Trial) -> Iterator[Variation]:
    for run, length in other_shapes.run_lengths(trial).items():
        # A new dim of 1 keeps the values, for integers that may not be drawn anew.
        longer = map(partial(other_shapes.with_longer_run, trial, run), (2, 1))
        yield Variation(f"'*{run}' of {_dims(length + 1)}", longer)
        # Without its dims, a run that has the only rules leaves nothing to try.
        has_rules = length > 1 or any(rule.dim != f"{run}[0]" for rule in trial.rules)
        if length and has_rules and trial.binding.sizes.get(f"{run}[0]"):
            shorter = other_shapes.with_shorter_run(trial, run)
            yield Variation(f"'*{run}' of {_dims(length - 1)}", [shorter])


def _dims(count: int) -> str:
    return "1 dim" if count == 1 else f"{count} dims"


def _of_sizes(trial: Trial) -> Iterator[Variation]:
    """A multiple suits dims of which one must divide the other, as grouped heads do."""
    for dim, others in other_shapes.equal_dims(trial):
        size = trial.binding.sizes[dim]
        calls = map(partial(other_shapes.with_size, trial, dim), (3 * size, 2 * size))
        yield Variation(f"'{dim}' longer than {' and '.join(map(repr, others))}", calls)


def _first_trial(entry: RegistryEntry, variation: Variation, report: Report) -> Trial:
    reason = variation.if_no_call
    for arguments in filter(None, variation.calls):
        try:
            return _trial(entry, arguments, variation.name, report)
        except _Untried as error:
            reason = _UNCOVERED if reason == _UNCOVERED else str(error)
    raise _Untried(reason)


def _trial(entry: RegistryEntry, arguments: Arguments, name: str, report: Report) -> Trial:
    """The spec is asked first, so that a kernel never sees shapes that the pattern rules out."""
    with caught() as errors:
        infos = entry.spec.infos(arguments)
        if (form := entry.spec.form_for(infos)) is None:
            raise _Untried(_UNCOVERED)
        entry.spec.bind(form, infos)
        sample = _whole_call(entry, arguments, name, report)
    for error in errors:
        raise error if isinstance(error, _Untried) else _Untried(_REFUSED)
    assert form is not None
    try:
        trial = Trial(sample, form)
    except (SpecError, ShardingError):
        raise _Untried(_REFUSED) from None
    if not any(any(trial.plans_of(rule)) for rule in trial.rules):
        raise _Untried(_UNCOVERED)
    return trial


def _whole_call(entry: RegistryEntry, arguments: Arguments, name: str, report: Report) -> Sample:
    """A device may not survive a bad call, so there the reference must take it first."""
    under_test, expected = OpUnderTest.of(entry, arguments), None
    is_on_a_device = any(t.device.type != "cpu" for t in under_test.tensors(arguments).values())
    if entry.reference and (under_test.reference or is_on_a_device):
        with caught() as errors:
            expected = run_whole(
                entry.reference, under_test.signature, under_test.on("cpu", arguments)
            )
        if errors and is_on_a_device:
            raise _Untried(_REFUSED)
    sample = Sample(under_test, arguments)
    if expected is None or sample.uses_rng:
        sample.under_test = under_test._replace(reference=None)
    elif any(kernel_failures(sample, expected, "")):
        report.notes.append(f"with {name}, the kernel is not the reference.")
        sample.under_test = under_test._replace(reference=None)
    return sample


def _failures(trial: Trial, variation: Variation) -> list[Failure]:
    sample, guard = trial.sample, variation.guard
    if sample.is_random():
        if not (sample.uses_rng or (guard and randomness_switches(guard))):
            raise _Untried(_UNSTABLE)  # as where it leaves an output unwritten
        problem = (
            f"with {variation.name} it draws random numbers, and the spec splits that call too. "
            f"Cover only the calls that draw none, with when={guard or '...'}."
        )
        return [Failure(sample.signature.name, problem)]
    shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in sample.tensors.items())
    return _rule_failures(trial, variation.name if guard else f"{variation.name} ({shapes})")


def _rule_failures(trial: Trial, words: str) -> list[Failure]:
    """One plan tries a rule. Dims that split together may part on some numbers of ranks only."""
    # Nobody chose these values, so they are judged as harsher data is: an overflow is no verdict.
    made_up = copy.copy(trial.sample)
    made_up.kind = words
    for rule in trial.rules:
        plans = list(islice(trial.plans_of(rule), None if len(rule.dims) > 1 else 1))
        for plan in plans:
            if failures := trial.failures(plan, made_up):
                return failures
        if plans and trial.size(rule) > 1 and (failures := trial.structure_failures(plans[0])):
            return [failure.given(words) for failure in failures]
    return []
