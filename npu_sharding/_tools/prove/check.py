"""`check`: prove a spec on one sample call, in one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..._adapter import registry
from ..._adapter.registry_entry import RegistryEntry, dtensor_supports
from ..._errors import ShardingError, SpecError
from ..._notation.signature import Arguments, set_item
from ..names import entry_for_call
from .advice import advice_for
from .all_rules import check_all_rules
from .communication import NEEDS_REAL_RANKS, alone, needs_real_ranks
from .findings import Failure, Report, caught, is_out_of_memory
from .gradients import BackwardRecorder, gradients_of
from .harsher_data import laid_out_like
from .reference import check_against_reference
from .sample_call import OpUnderTest, Sample, seeded
from .trials import Trial
from .variations import Coverage, try_variations

#: The most indices of a split dim that are kept when a large sample is cropped; or blocks of it.
_CROPPED_SIZE = 24
_CROPPED_BLOCKS = 6


def check(op: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Try every rule of an op's spec on one sample call, against the op on whole tensors.

    The ranks are simulated in this process, so no process group is needed. Each rule runs on even,
    uneven, empty and strided shards, on harsher data, with gradients, and on variations of the
    call that the spec covers too. The arguments and the CPU's random state are left as they were.
    See docs/check.md.

    Args:
        op: an op that has a spec, as an overload, a packet or what `custom_op` returns. Or a
            function or a bound method under `sharded`.
        *args: the call's positional arguments. Tensors are plain and whole, on any device. Give
            each dim that splits a size of 2 or more. Set `requires_grad` on an input to insist
            that the backward pass works.
        **kwargs: the call's keyword arguments.

    Returns:
        A `Report`. A wrong spec raises nothing: the report lists the failures, and is not `ok`.

    Raises:
        SpecError: if `op` has no spec.
        ShardingError: if the arguments do not fit the op's signature, or if one is a DTensor or a
            meta tensor.
    """
    entry, arguments = entry_for_call(op, args, kwargs)
    coverage = Coverage()
    report = check_call(entry, arguments, coverage)
    report.notes += coverage.notes()
    return report


def check_call(
    entry: RegistryEntry, arguments: Arguments, coverage: Coverage, with_advice: bool = True
) -> Report:
    """Check one call. `coverage` gathers which variations were tried, over all samples."""
    OpUnderTest.of(entry).require_plain_tensors(arguments)
    report = Report(entry.spec.signature.name)
    with seeded(), alone(), _errors_into(report, report.op):
        for tensor in OpUnderTest.of(entry).tensors(arguments).values():
            if needs_real_ranks(entry, tensor.device):
                raise ShardingError(f"{NEEDS_REAL_RANKS}. Pass CPU tensors.")
        trial = _trial_for(
            entry, Sample.from_user_call(OpUnderTest.of(entry, arguments), arguments), report
        )
        if trial.sample.is_large:
            trial = _check_at_full_size_and_crop(entry, trial)

        gradients = gradients_of(trial.sample, report)
        check_against_reference(trial.sample, gradients, report, entry.reference)
        check_all_rules(trial, gradients)
        if report.cases == 0:
            problem = "nothing was checked. It needs split= or linear=, and dims of 2 or more."
            if trial.needs_real_ranks:
                problem = "nothing was checked, since all of its rules need real ranks."
            report.failures.append(Failure(report.op, problem))
        if not report.failures:
            try_variations(entry, trial, coverage)
        if with_advice:
            report.advice += [advice.text for advice in advice_for(trial)]

        # A function's backward pass runs on local tensors, so only an op's needs rules.
        if gradients is not None and trial.sample.under_test.is_op:
            recorder, is_required = gradients.recorder, gradients.is_required
            del trial, gradients  # to save memory
            _check_derivative(recorder, is_required, report)
    report.drop_repeats()
    return report


@contextmanager
def _errors_into(report: Report, op_name: str) -> Iterator[None]:
    """Report an error of this package as a failure, and a lack of memory as a note."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            report.finished = False
            report.notes.append("memory ran out, which is no verdict. Pass a smaller sample.")
        elif isinstance(error, (SpecError, ShardingError)):
            report.failures.append(Failure(op_name, str(error).removeprefix(f"{op_name}: ")))
        else:
            raise


def _trial_for(entry: RegistryEntry, sample: Sample, report: Report) -> Trial:
    form = entry.spec.form_for(sample.infos)
    if form is None:
        raise ShardingError("the spec does not cover this call, so nothing was checked.")
    report.basis.append("the sample")
    return Trial(sample, form, report)


def _check_at_full_size_and_crop(entry: RegistryEntry, trial: Trial) -> Trial:
    """Run only the cheap tests on a large sample, and return a smaller trial for all the others.

    If the sample cannot be cropped, run nothing and return `trial` itself.
    """
    cropped = _cropped(entry, trial)
    if cropped is None:
        return trial
    report = trial.report
    check_against_reference(trial.sample, None, report, entry.reference)
    for rule in trial.rules:
        report.failures += trial.first_failures(trial.plans_of(rule))
    report.notes.append("the sample is large, so gradients and harsher data ran on a corner of it.")
    return cropped


def _cropped(entry: RegistryEntry, trial: Trial) -> Trial | None:
    """Shorten the split dims. Return None unless that halves the bytes and keeps every rule."""
    sample = trial.sample
    if not sample.survives_bad_indices:  # an index could point past the shortened dim
        return None

    sizes = dict(trial.binding.sizes)
    for rule in trial.rules:
        for dim in rule.dims:
            block = trial.block_of(rule)
            sizes[dim] = min(sizes[dim], _CROPPED_SIZE if block == 1 else _CROPPED_BLOCKS * block)
    call = trial.replicated_call()
    arguments = sample.arguments | call.size_arguments(sizes)
    for i, slot in enumerate(call.expanded.inputs):
        tensor = sample.tensors[slot.name]
        corner = tuple(slice(size) for size in call.input_shape(i, sizes))
        values = laid_out_like(tensor, tensor.detach()[corner]).clone()
        set_item(arguments, slot.key, slot.index, values.requires_grad_(tensor.requires_grad))

    nbytes = sum(tensor.nbytes for tensor in sample.under_test.tensors(arguments).values())
    if 2 * nbytes > sample.nbytes:
        return None
    with caught():
        cropped = _trial_for(
            entry, Sample.from_user_call(sample.under_test, arguments), trial.report
        )
        every_rule_has_a_plan = all(any(cropped.plans_of(rule)) for rule in cropped.rules)
        if every_rule_has_a_plan and cropped.form == trial.form:
            return cropped
    return None


def _check_derivative(recorder: BackwardRecorder, is_required: bool, report: Report) -> None:
    """Check that an op's derivative can run on DTensors, and the specs of the ops that it calls.

    What would stop it is a failure if the user required gradients, and advice otherwise.
    """
    problems = []
    if recorder.mixed_in_factory:
        problems.append(
            f"its derivative makes a plain tensor with {recorder.mixed_in_factory}, so a backward "
            "pass on DTensors fails. Make it from an input, as with zeros_like, or inside a "
            "backward op."
        )
    for op, arguments in recorder.custom_op_calls:
        entry = registry.entries.get(op)
        if entry is not None:
            cases_before = report.cases
            with _errors_into(report, op.name()):
                sample = Sample.from_user_call(OpUnderTest.of(entry, arguments), arguments)
                # An op with samples of its own gets the thorough tests when those are checked.
                is_thorough = entry.spec.samples is None
                check_all_rules(_trial_for(entry, sample, report), None, is_thorough)
            report.gradient_cases += report.cases - cases_before
        elif not dtensor_supports(op):
            problems.append(
                f"its derivative calls {op.name()}, which has no rule, so a backward pass on "
                "DTensors fails. Pass that op as backward=, or give it a spec."
            )
    if is_required:
        report.failures += [Failure(report.op, problem) for problem in problems]
    else:
        report.advice += problems
