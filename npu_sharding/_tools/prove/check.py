"""Prove a spec in one process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._adapter import registry
from ..._adapter.registry_entry import RegistryEntry, has_rule
from ..._errors import ShardingError, SpecError
from ..._notation.rules import REPLICATE
from ..._notation.signature import Arguments, set_item
from ..names import entry_for_call
from .advice import advice_for
from .all_rules import check_all_rules
from .findings import Failure, Report, caught, is_out_of_memory
from .gradients import BackwardRecorder, gradients_of
from .reference import check_against_reference
from .sample_call import OpUnderTest, Sample, seeded
from .trials import Trial
from .variations import Coverage, try_variations


def check(op: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Try every rule of `op`'s spec on this sample call, against the op on whole tensors.

    The arguments are plain tensors on any device, and no process group is needed. Give each dim
    that splits a size of 2 or more. Set `requires_grad` to insist that the backward pass works.
    """
    coverage = Coverage()
    report = check_call(*entry_for_call(op, args, kwargs), coverage)
    report.notes += coverage.notes()
    return report


def check_call(
    entry: RegistryEntry, arguments: Arguments, coverage: Coverage, advise: bool = True
) -> Report:
    """`coverage` gathers which variations of the call were tried, over all of an op's samples."""
    OpUnderTest.of(entry).require_values(arguments)
    report = Report(entry.spec.signature.name)
    with seeded(), _reported(report, report.op):
        trial = _trial(report, entry, Sample.given(OpUnderTest.of(entry, arguments), arguments))
        if trial.sample.is_large and (smaller := _cropped(report, entry, trial)):
            check_against_reference(trial.sample, None, report, entry.reference)
            for rule in trial.rules:
                report.failures += trial.first_failures(trial.plans_of(rule))
            report.notes.append(
                "the sample is large, so gradients and harsher data ran on a corner of it."
            )
            trial = smaller
        gradients = gradients_of(trial.sample, report)
        check_against_reference(trial.sample, gradients, report, entry.reference)
        check_all_rules(trial, gradients)
        if not report.cases:
            problem = "nothing was checked. It needs split= or linear=, and dims of 2 or more."
            report.failures.append(Failure(report.op, problem))
        if not report.failures:
            try_variations(entry, trial, coverage)
        report.advice += [advice.text for advice in advice_for(trial)] if advise else []
        if gradients and trial.sample.under_test.is_op:
            recorder, is_required = gradients.recorder, gradients.is_required
            del trial, gradients  # to save memory
            _prove_derivative(report, recorder, is_required)
    report.drop_repeats()
    return report


@contextmanager
def _reported(report: Report, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            report.finished = False
            report.notes.append("memory ran out, which is no verdict. Pass a smaller sample.")
        elif isinstance(error, (SpecError, ShardingError)):
            report.failures.append(Failure(name, str(error).removeprefix(f"{name}: ")))
        else:
            raise


def _trial(report: Report, entry: RegistryEntry, sample: Sample) -> Trial:
    if (form := entry.spec.form_for(sample.infos)) is None:
        raise ShardingError("the spec does not cover this call, so nothing was checked.")
    report.basis.append("the sample")
    return Trial(sample, form, report)


def _cropped(report: Report, entry: RegistryEntry, trial: Trial) -> Trial | None:
    """Cut the split dims short, if every rule still applies. A device may not survive an index."""
    sample, sizes = trial.sample, trial.binding.sizes
    if not sample.survives_bad_indices:
        return None
    call = trial.call((1,), ((REPLICATE,),) * len(sample.tensors))
    short = sizes | {dim: min(sizes[dim], 24) for rule in trial.rules for dim in rule.dims}
    arguments = sample.arguments | call.size_arguments(short)
    for i, slot in enumerate(call.expanded.inputs):
        tensor = sample.tensors[slot.name]
        corner = tensor.detach()[tuple(map(slice, call.input_shape(i, short)))].contiguous()
        set_item(
            arguments, slot.key, slot.index, corner.clone().requires_grad_(tensor.requires_grad)
        )
    if 2 * sum(t.nbytes for t in sample.under_test.tensors(arguments).values()) > sample.bytes:
        return None
    with caught():
        smaller = _trial(report, entry, Sample.given(sample.under_test, arguments))
        has_plans = all(any(smaller.plans_of(rule)) for rule in smaller.rules)
        if has_plans and smaller.form == trial.form:
            return smaller
    return None


def _prove_derivative(report: Report, recorder: BackwardRecorder, is_required: bool) -> None:
    problems = []
    if maker := recorder.mixed:
        problems.append(
            f"its derivative makes a plain tensor with {maker}, so a backward pass on DTensors "
            "fails. Make it from an input, as with zeros_like, or inside a backward op."
        )
    for op, arguments in recorder.calls:
        if entry := registry.entries.get(op):
            before = report.cases
            with _reported(report, op.name()):
                sample = Sample.given(OpUnderTest.of(entry, arguments), arguments)
                # An op with samples of its own gets the rest from its own check.
                check_all_rules(_trial(report, entry, sample), None, entry.spec.samples is None)
            report.gradient_cases += report.cases - before
        elif not has_rule(op):
            problems.append(
                f"its derivative calls {op.name()}, which has no rule, so a backward pass on "
                "DTensors fails. Pass that op as backward=, or give it a spec."
            )
    if is_required:
        report.failures += [Failure(report.op, problem) for problem in problems]
    else:
        report.advice += problems
