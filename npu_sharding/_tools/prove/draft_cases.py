"""Draft the cases of a spec from its samples, and say what the draft assumes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..._adapter import ops
from ..._adapter.registry_entry import dtensor_supports
from ..._errors import ShardingError, SpecError
from ..._notation.cases import holds
from ..._notation.form import Form
from ..._notation.parser import parse_names
from ..._notation.signature import Arguments
from .advice import linear_advice
from .all_rules import check_all_rules
from .draft_blocks import find_blocks
from .draft_pattern import DraftPattern
from .draft_ragged import generalize_blocks
from .draft_sizes import generalize_sizes, holds_on
from .draft_splits import find_splits, index_inputs
from .draft_when import irrelevant_numbers, unwritable_arguments, when_for
from .findings import Report
from .gradients import gradients_of
from .reference import check_against_reference
from .sample_call import OpUnderTest, Sample
from .trials import Trial


class ValidatedSample:
    """One of the user's calls, or a longer one that `is_made_up` from it, with its gradients.

    Raises:
        ShardingError: if no rule could be proven on the call, or if it differs from the reference.
    """

    def __init__(self, under_test: OpUnderTest, call: Arguments, is_made_up: bool = False) -> None:
        under_test.require_plain_tensors(call)
        if not under_test.tensors(call):
            raise ShardingError("the sample has no tensor, so there is nothing to split.")
        self.sample = Sample.from_user_call(under_test, call)
        report = Report(under_test.signature.name)
        self.gradients = gradients_of(self.sample, report)
        if is_made_up:  # among so many values, a quantiser may round one unlike its reference
            return
        check_against_reference(self.sample, self.gradients, report, under_test.reference)
        if report.failures:
            first = report.failures[0]
            raise ShardingError(str(first).removeprefix(f"{first.op}: "))

    def is_covered_by(self, form: Form) -> bool:
        """Whether the call meets the case's `when=`."""
        return holds(form.when, self.sample.signature, self.sample.arguments)

    def passes(self, form: Form) -> bool:
        """Whether the case fits the call, and all of its rules hold there."""
        try:
            trial = Trial(self.sample, form)
        except (SpecError, ShardingError):
            return False
        check_all_rules(trial, self.gradients)
        return not trial.report.failures and not trial.reference_unreadable


@dataclass
class DraftedCase:
    """A case, and the samples that meet its `when=`."""

    form: Form
    samples: list[ValidatedSample]


def when_of(form: Form) -> Mapping[str, object]:
    """Return the `when=` of a drafted case, which is never a function."""
    assert isinstance(form.when, Mapping)
    return form.when


def draft_cases(under_test: OpUnderTest, calls: Sequence[Arguments]) -> list[DraftedCase]:
    """Return a case for each combination of scalars and optional tensors among the calls."""
    cases: list[DraftedCase] = []
    for call in calls:
        new = ValidatedSample(under_test, call)
        case = next((case for case in cases if new.is_covered_by(case.form)), None)
        if case is None:
            cases.append(_case_for(new, calls))
        elif new.passes(case.form):
            case.samples.append(new)
        else:
            other = _case_for(new, calls)
            case.samples += other.samples
            case.form = _form_for_all_samples(case, other.form)
    return cases


def _case_for(validated: ValidatedSample, calls: Sequence[Arguments]) -> DraftedCase:
    """Draft a case from one sample."""
    sample = validated.sample
    under_test = sample.under_test
    searched = sample.in_fp32
    if under_test.reference:
        # The search tries shapes that may not agree, which can crash a kernel. So it runs on the
        # reference, on the CPU.
        as_op = ops.Function(under_test.reference, under_test.signature)
        with suppress(ShardingError):
            on_cpu = under_test.to_device("cpu", searched.arguments)
            searched = Sample(under_test._replace(op=as_op), on_cpu)

    found = find_splits(DraftPattern(searched, {}, {}))
    in_blocks = find_blocks(found)
    if in_blocks is not None and (longer := find_splits(in_blocks).on_sample(sample)):
        # The user's sample may be too short to show that a rule is wrong, so the longer one stays.
        samples = [ValidatedSample(under_test, longer.sample.arguments, is_made_up=True), validated]
        if form := _with_passing_rules(_form_for(longer, calls), samples):
            return DraftedCase(form, samples)
    form = _form_for(replace(found, sample=sample), calls)
    return DraftedCase(_with_passing_rules(form, [validated]) or form, [validated])


def _form_for(found: DraftPattern, calls: Sequence[Arguments]) -> Form:
    sample = found.sample
    pattern = generalize_blocks(generalize_sizes(found))
    form = pattern.form()
    linear = tuple(advice.form.linear[-1] for advice in linear_advice(Trial(sample, form)))
    when = _without_keys(when_for(sample, calls), [*form.sizes, *pattern.block_arguments])
    return replace(form, linear=linear, when=when)


def _without_keys(when: Mapping[str, object], names: Sequence[str]) -> dict[str, object]:
    return {name: value for name, value in when.items() if name not in names}


def _form_for_all_samples(case: DraftedCase, new_form: Form) -> Form:
    """Return the case's form or the new one, whichever keeps more splits on all samples."""
    candidates = []
    for form in (case.form, new_form):
        passing = _with_passing_rules(form, case.samples)
        if passing is not None and passing.when == case.form.when:
            candidates.append(passing)
    if not candidates:
        raise ShardingError(
            "no one pattern fits two of the samples, though their other arguments "
            "are equal. Draft them apart, and tell the cases apart with when=."
        )
    return max(candidates, key=lambda form: len(_split_entries(form)))


def _split_entries(form: Form) -> list[str]:
    """An entry may have a space in it, as `k/(2 block_size)` has."""
    entries, _ = parse_names(form.split)
    return list(entries)


def _with_passing_rules(form: Form, samples: Sequence[ValidatedSample]) -> Form | None:
    """Keep the rules that hold together on every sample. None if the pattern itself fails."""

    def passes(candidate: Form) -> bool:
        return all(sample.passes(candidate) for sample in samples)

    if passes(form):
        return form
    kept = replace(form, split="", linear=())
    if not passes(kept):
        return None
    for name in _split_entries(form):
        candidate = replace(kept, split=f"{kept.split} {name}".strip())
        if passes(candidate):
            kept = candidate
    for group in form.linear:
        candidate = replace(kept, linear=(*kept.linear, group))
        if passes(candidate):
            kept = candidate
    return kept


def generalize_when(cases: Sequence[DraftedCase]) -> tuple[Form, ...]:
    """Drop from each case's `when=` the numbers that do not matter, and merge equal cases."""
    all_samples = [sample for case in cases for sample in case.samples]
    forms: list[Form] = []
    for case in cases:
        when = when_of(case.form)
        irrelevant = irrelevant_numbers(case.samples[0].sample, when, partial(holds_on, case.form))
        general = replace(case.form, when=_without_keys(when, irrelevant))
        if general in forms:
            continue
        newly_covered = [
            sample
            for sample in all_samples
            if sample not in case.samples and sample.is_covered_by(general)
        ]
        if all(sample.passes(general) for sample in newly_covered):
            forms.append(general)
        else:
            forms.append(case.form)
    # A call gets the first case that covers it, so those with more conditions go first.
    return tuple(sorted(forms, key=lambda form: -len(when_of(form))))


def assumptions_of(forms: Sequence[Form], cases: Sequence[DraftedCase]) -> Iterator[str]:
    """Yield what the reader of a draft must know, or check by eye."""
    samples = [sample for case in cases for sample in case.samples]
    under_test = samples[0].sample.under_test

    if not any(form.split or form.linear for form in forms):
        yield "No rule was found. Give each dim a size of 4 or more, or write a Body."
    if under_test.reference:
        yield "It assumes that the kernel computes the reference on every input."
    else:
        yield (
            "It rests on values alone, and assumes that the op has no threshold, rare value or "
            "branch on a size that they miss. Pass reference= to test that."
        )
        indices = dict.fromkeys(name for each in samples for name in index_inputs(each.sample))
        if indices:
            yield f"It splits no dim that {' or '.join(indices)} could index."
    yield "A call whose shapes do not fit the pattern raises."

    for each in samples:
        for name in unwritable_arguments(each.sample):
            yield assumption_about(name)
    if any(form.when for form in forms):
        yield "It covers only the values in when=. Drop those that do not matter to the split."

    for each in samples:
        if each.gradients is None or not under_test.is_op:
            continue
        for op, _ in each.gradients.recorder.custom_op_calls:
            if not dtensor_supports(op):
                yield f"The derivative calls {op.name()}, which needs a spec too."


def assumption_about(name: str) -> str:
    """Return the assumption about an argument whose value cannot be written in a `when=`."""
    return f"It assumes that the rules hold for every '{name}', whose value when= cannot state."
