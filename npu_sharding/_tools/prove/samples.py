"""Check an op on all samples of its spec, and compare a device's kernel with the CPU's results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.signature import Arguments, Signature
from ..._notation.validation import example_arguments
from .check import check_call
from .findings import Failure, Report
from .reference import kernel_failures
from .sample_call import OpUnderTest, Sample
from .simulate import run_whole
from .variations import Coverage

#: The size of every dim in a sample that is made up from the pattern.
_MADE_UP_SIZE = 6


def samples_of(entry: RegistryEntry) -> list[Arguments]:
    """Return the spec's samples. If it has none, make one up for each of its cases."""
    spec = entry.spec
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if spec.samples is not None:
            calls = list(spec.samples())
        else:
            calls = [_made_up_call(spec.signature, form) for form in spec.forms]
    return [bind_sample(spec.signature, call) for call in calls]


def bind_sample(signature: Signature, call: object) -> Arguments:
    """Name the arguments of a sample, which is a tuple, a dict by name, or a single tensor."""
    if isinstance(call, dict):
        return signature.bind((), call)
    if isinstance(call, Tensor):
        return signature.bind([call], {})
    if isinstance(call, (tuple, list)):
        return signature.bind(call, {})
    raise ShardingError(f"{signature.name}: {call!r} is no sample. Write each call as a tuple.")


def _made_up_call(signature: Signature, form: Form) -> Arguments:
    """Return random tensors that fit a case's pattern, and arguments that meet its `when=`."""
    call = example_arguments(check_form(signature, form), lambda dim: _MADE_UP_SIZE, torch.randn)
    if isinstance(form.when, Mapping):
        for name, wanted in form.when.items():
            if name not in signature.tensors:
                call[name] = wanted[0] if isinstance(wanted, tuple) else wanted
            elif not wanted:  # for a tensor, False means that it is absent
                call[name] = None
    return call


def to_device(entry: RegistryEntry, arguments: Arguments, device: str) -> Arguments:
    """Move a call's tensors to a device, but for those that the spec reads on the CPU."""
    return OpUnderTest.of(entry).to_device(device, arguments)


def check_samples(
    entry: RegistryEntry,
    device: str = "cpu",
    skip: Callable[[ops.Op, Arguments], str | None] | None = None,
) -> Report:
    """Check each sample of a spec on a device, and merge the reports.

    `skip(op, sample)` returns the reason why a sample is not to be run, or None.
    """
    total = Report(entry.spec.signature.name)
    coverage = Coverage()
    try:
        samples = samples_of(entry)
    except ShardingError as error:
        samples = []
        total.notes.append(str(error))

    # Advice must hold on every sample, since on one it may be an accident of the sizes.
    common_advice: list[str] | None = None
    for sample in samples:
        reason = skip(entry.op, sample) if skip else None
        if reason:
            total.notes.append(f"a sample was skipped: {reason}")
            continue
        with_advice = common_advice is None or len(common_advice) > 0
        report = check_call(entry, to_device(entry, sample, device), coverage, with_advice)
        if common_advice is None:
            common_advice = list(report.advice)
        else:
            common_advice = [text for text in report.advice if text in common_advice]
        # `check_call` has compared the kernel with a reference that is not the CPU kernel.
        if device != "cpu" and report.cases and not OpUnderTest.of(entry).reference:
            _compare_with_cpu(report, entry, sample, device)
        total.cases += report.cases
        total.gradient_cases += report.gradient_cases
        total.finished &= report.finished
        total.failures += report.failures
        total.notes += report.notes
        total.basis += report.basis

    total.advice = common_advice or []
    total.notes += coverage.notes()
    if total.cases == 0 and entry.spec.samples is None:
        total.failures.append(
            Failure(total.op, "no sample call could be made up. Pass samples= to spec().")
        )
    total.drop_repeats()
    return total


def _compare_with_cpu(report: Report, entry: RegistryEntry, sample: Arguments, device: str) -> None:
    under_test = OpUnderTest.of(entry, sample)
    try:
        on_cpu = under_test.to_device("cpu", sample)
        expected = run_whole(entry.reference or entry.op, under_test.signature, on_cpu)
    except Exception:
        if entry.reference:
            raise
        report.notes.append(f"it does not run on the CPU, so its {device} kernel has no reference.")
        return
    with suppress(ShardingError):  # the device's kernel raises, which `check_call` has reported
        on_device = Sample(under_test, under_test.to_device(device, sample))
        report.failures += kernel_failures(on_device, expected, f"the {device} kernel")
        report.basis.append("the values on the CPU")
