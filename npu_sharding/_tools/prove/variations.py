"""Try a spec's rules on calls that differ from the sample, and that the spec covers too."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.signature import Arguments
from ..._notation.sizes import ceil_div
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
    """One way in which a call can differ from the sample.

    Attributes:
        name: the words for it in a report, as in "'bias' given".
        calls: calls that differ in this way, with None for one that could not be made up. Only
            the first that the op and the spec accept is tried.
        when: a `when=` that covers the sample and none of these calls, if there is one.
        reason_if_no_call: what the report says if there is no call.
    """

    name: str
    calls: Iterable[Arguments | None]
    when: Arguments | None = None
    reason_if_no_call: str = _NO_CALL


class Coverage:
    """Which variations were tried on an op's samples, and why the others were not.

    Attributes:
        tried: by a variation's name, the cases of the samples on which it was tried.
        untried: by a variation's name, why it was not tried on some sample.
    """

    def __init__(self) -> None:
        self.tried: dict[str, list[Form]] = {}
        self.untried: dict[str, str] = {}

    def notes(self) -> list[str]:
        """Return a note for each reason, with the variations that no sample has tried."""
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.untried.items():
            if name not in self.tried:
                names_by_reason.setdefault(reason, []).append(name)
        return [f"{reason}: {'; '.join(names)}." for reason, names in names_by_reason.items()]


class _Untried(Exception):
    """A variation could not test the spec. The message says why."""


def try_variations(entry: RegistryEntry, trial: Trial, coverage: Coverage) -> None:
    """Try each variation of the trial's sample until one fails, and add that to its report."""
    report = trial.report
    fp32_sample = trial.sample.in_fp32
    with caught():
        if entry.spec.form_for(fp32_sample.infos) == trial.form:
            trial = Trial(fp32_sample, trial.form, report)

    for name, tensor in trial.sample.tensors.items():
        if harsher_data.may_be_offsets(tensor) and len(tensor.unique()) > 1:
            coverage.untried[f"the values of '{name}'"] = _MAY_BE_OFFSETS

    for variation in _variations(trial, entry.spec.forms):
        if trial.form in coverage.tried.get(variation.name, ()):
            continue
        try:
            varied_trial = _first_accepted_call(entry, variation, report)
            report.failures += _failures(varied_trial, variation)
        except _Untried as reason:
            coverage.untried.setdefault(variation.name, str(reason))
            continue
        coverage.tried.setdefault(variation.name, []).append(trial.form)
        report.basis.append("varied calls")
        if report.failures:
            return


# Listing the variations


def _variations(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    yield from _scalar_variations(trial, forms)
    yield from _optional_tensor_variations(trial, forms)
    for variation in (*_run_variations(trial), *_size_variations(trial), *_block_variations(trial)):
        if trial.sample.survives_bad_indices:
            yield variation
        else:  # it stays in the list, so that the report names it as untried
            yield variation._replace(calls=())


def _scalar_variations(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    """Vary each argument that is no tensor and no size, and then all switches of randomness."""
    sample = trial.sample
    arguments = sample.arguments

    def with_values(values: Arguments) -> Variation:
        name = ", ".join(f"{key}={value!r}" for key, value in values.items())
        return Variation(name, [arguments | values], when={key: arguments[key] for key in values})

    for name in arguments:
        if name in sample.signature.tensors or name in trial.form.sizes:
            continue
        values = other_values(sample, forms, name)
        for value in values:
            yield with_values({name: value})
        if not values:
            yield Variation(f"'{name}'", (), reason_if_no_call=_NO_VALUE)

    # Dropout may need both a rate and `training=True` before it draws anything.
    switches = randomness_switches(arguments)
    if len(switches) > 1:
        yield with_values(switches)


def _optional_tensor_variations(trial: Trial, forms: Sequence[Form]) -> Iterator[Variation]:
    """Pass each tensor that the sample leaves out, and leave out each optional one that it has."""
    sample = trial.sample
    for name in sample.signature.tensors:
        slots = [slot for slot in trial.binding.expanded.inputs if slot.key == name]
        is_in_a_when = any(isinstance(form.when, dict) and name in form.when for form in forms)
        if not slots:
            with_tensor = other_shapes.with_tensor(trial, forms, name)
            yield Variation(f"'{name}' given", with_tensor, when={name: False})
        elif not sample.signature.parameters[name].takes_none:
            continue  # a `?` in the pattern may be for a newer schema of the op
        elif is_in_a_when or any(slot.operand.optional for slot in slots):
            calls = [sample.arguments | {name: None}]
            is_list = slots[0].index is not None
            if is_list:
                calls.append(sample.arguments | {name: []})
            yield Variation(f"'{name}' absent", calls, when={name: True})


def _run_variations(trial: Trial) -> Iterator[Variation]:
    """Give each run, such as `*b`, one dim more and one dim fewer."""
    for run, length in other_shapes.run_lengths(trial).items():
        # The new dim has size 2 if possible. Size 1 needs no new values, so it also suits integers
        # that may not be drawn anew.
        longer = map(partial(other_shapes.with_longer_run, trial, run), (2, 1))
        yield Variation(f"'*{run}' of {_format_dim_count(length + 1)}", longer)

        first_dim = f"{run}[0]"
        leaves_a_rule = length > 1 or any(rule.dim != first_dim for rule in trial.rules)
        if length > 0 and leaves_a_rule and trial.binding.sizes.get(first_dim, 0) > 0:
            shorter = other_shapes.with_shorter_run(trial, run)
            yield Variation(f"'*{run}' of {_format_dim_count(length - 1)}", [shorter])


def _format_dim_count(count: int) -> str:
    return "1 dim" if count == 1 else f"{count} dims"


def _size_variations(trial: Trial) -> Iterator[Variation]:
    """Lengthen each dim that has the same size as another.

    The new size is a multiple of the old one, since one dim may have to divide the other, as the
    key heads divide the query heads.
    """
    for dim, others in other_shapes.equal_dims(trial):
        size = trial.binding.sizes[dim]
        calls = map(partial(other_shapes.with_size, trial, dim), (3 * size, 2 * size))
        yield Variation(f"'{dim}' longer than {' and '.join(map(repr, others))}", calls)


def _block_variations(trial: Trial) -> Iterator[Variation]:
    """Give each dim in blocks two shards of an odd number of them, with a short last one.

    That cut shows a block that is too small, whatever the sample's size is.
    """
    for dim in dict.fromkeys(dim for rule in trial.rules for dim in rule.dims):
        block = trial.binding.expanded.block_of(dim)
        if block == 1:
            continue
        count = ceil_div(trial.binding.sizes[dim] + 3, 2 * block) | 1
        # The second size is for an op that takes only whole blocks, or only even sizes.
        sizes = [2 * count * block - missing for missing in (1, 0)]
        calls = map(partial(other_shapes.with_size, trial, dim), sizes)
        yield Variation(f"'{dim}' cut after an odd number of blocks", calls)


# Trying one


def _first_accepted_call(entry: RegistryEntry, variation: Variation, report: Report) -> Trial:
    """Return the trial of the first call that the op and the spec accept, or raise `_Untried`."""
    reason = variation.reason_if_no_call
    for arguments in variation.calls:
        if arguments is None:
            continue
        try:
            return _varied_trial(entry, arguments, variation.name, report)
        except _Untried as error:
            if reason != _UNCOVERED:  # that one tells the user most, so it is kept
                reason = str(error)
    raise _Untried(reason)


def _varied_trial(entry: RegistryEntry, arguments: Arguments, name: str, report: Report) -> Trial:
    # The spec is asked first, so that a kernel never sees shapes that the pattern rules out.
    with caught() as errors:
        infos = entry.spec.infos(arguments)
        form = entry.spec.form_for(infos)
        if form is not None:
            entry.spec.bind(form, infos)
            sample = _varied_sample(entry, arguments, name, report)
    if errors:
        raise _Untried(_REFUSED)
    if form is None:
        raise _Untried(_UNCOVERED)

    try:
        trial = Trial(sample, form)
    except (SpecError, ShardingError):
        raise _Untried(_REFUSED) from None
    if not any(any(trial.plans_of(rule)) for rule in trial.rules):
        raise _Untried(_UNCOVERED)
    return trial


def _varied_sample(entry: RegistryEntry, arguments: Arguments, name: str, report: Report) -> Sample:
    """Run the varied call on whole tensors. The sample drops a reference that does not match."""
    under_test = OpUnderTest.of(entry, arguments)
    is_on_a_device = any(t.device.type != "cpu" for t in under_test.tensors(arguments).values())
    reference_results = None
    if entry.reference and (under_test.reference or is_on_a_device):
        with caught() as errors:
            on_cpu = under_test.to_device("cpu", arguments)
            reference_results = run_whole(entry.reference, under_test.signature, on_cpu)
        # A bad call may end the process on a device, so it gets none that the reference refuses.
        if errors and is_on_a_device:
            raise _Untried(_REFUSED)

    sample = Sample(under_test, arguments)
    if reference_results is None or sample.uses_rng:
        sample.under_test = under_test.without_reference()
    elif any(kernel_failures(sample, reference_results, "")):
        report.notes.append(f"with {name}, the kernel is not the reference.")
        sample.under_test = under_test.without_reference()
    return sample


def _failures(trial: Trial, variation: Variation) -> list[Failure]:
    sample = trial.sample
    when = variation.when
    if sample.is_random():
        switched_on_randomness = bool(when and randomness_switches(when))
        if not (sample.uses_rng or switched_on_randomness):
            raise _Untried(_UNSTABLE)  # such as an output that the kernel leaves unwritten
        problem = (
            f"with {variation.name} it draws random numbers, and the spec splits that call too. "
            f"Cover only the calls that draw none, with when={when or '...'}."
        )
        return [Failure(sample.signature.name, problem)]

    description = variation.name
    if not when:
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in sample.tensors.items())
        description += f" ({shapes})"
    return _rule_failures(trial, description)


def _rule_failures(trial: Trial, description: str) -> list[Failure]:
    """Try each rule in the forward pass, and return the first failures."""
    # Nobody chose these values, so they are compared as harsher data is: an overflow is skipped.
    described = copy.copy(trial.sample)
    described.description = description
    for rule in trial.rules:
        # One plan is enough, unless the rule splits several dims together, as `h+g` does. Their
        # shards may line up on some numbers of ranks and not on others.
        max_plans = None if len(rule.dims) > 1 else 1
        plans = list(islice(trial.plans_of(rule), max_plans))
        for plan in plans:
            if failures := trial.failures(plan, described):
                return failures
        if plans and trial.size(rule) > 1:
            failures = trial.structure_failures(plans[0])
            if failures:
                return [failure.given(description) for failure in failures]
    return []
