"""Check an op on the samples of its spec, and compare a device's kernel with the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.signature import Arguments, Signature
from ..._notation.spec import example_arguments
from .check import check_call
from .findings import Failure, Report
from .reference import kernel_failures
from .sample_call import OpUnderTest, Sample
from .simulate import run_whole
from .variations import Coverage


def samples_of(entry: RegistryEntry) -> list[Arguments]:
    """Return the spec's samples. Without any, make one up from the pattern."""
    spec = entry.spec
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if spec.samples is not None:
            calls = list(spec.samples())
        else:
            calls = [_made_up(spec.signature, form) for form in spec.forms]
    return [bound(spec.signature, call) for call in calls]


def bound(signature: Signature, call: Any) -> Arguments:
    """Name the arguments of a sample, which is a tuple, a dict by name, or a single tensor."""
    if isinstance(call, dict):
        return signature.bind((), call)
    if not isinstance(call, (Tensor, tuple, list)):
        raise ShardingError(f"{signature.name}: {call!r} is no sample. Write each call as a tuple.")
    return signature.bind([call] if isinstance(call, Tensor) else call, {})


def _made_up(signature: Signature, form: Form) -> Arguments:
    call = example_arguments(check_form(signature, form), lambda dim: 6, torch.randn)
    for name, wanted in form.when.items() if isinstance(form.when, Mapping) else ():
        if name not in signature.tensors:
            call[name] = wanted[0] if isinstance(wanted, tuple) else wanted
        elif not wanted:
            call[name] = None
    return call


def to_device(entry: RegistryEntry, arguments: Arguments, device: str) -> Arguments:
    return OpUnderTest.of(entry).on(device, arguments)


def check_samples(
    entry: RegistryEntry,
    device: str = "cpu",
    skip: Callable[[Any, Arguments], str | None] | None = None,
) -> Report:
    """`skip(op, sample)` returns the reason why a sample is not to be run, or None."""
    total = Report(entry.spec.signature.name)
    advice: list[str] | None = None
    coverage = Coverage()
    try:
        samples = samples_of(entry)
    except ShardingError as error:
        samples = []
        total.notes.append(str(error))
    for sample in samples:
        if reason := skip and skip(entry.op, sample):
            total.notes.append(f"a sample was skipped: {reason}")
            continue
        report = check_call(entry, to_device(entry, sample, device), coverage, advice != [])
        # What holds on one sample only may be an accident of it.
        advice = [text for text in report.advice if advice is None or text in advice]
        if device != "cpu" and report.cases and not OpUnderTest.of(entry).reference:
            _compare_with_cpu(report, entry, sample, device)
        total.cases += report.cases
        total.gradient_cases += report.gradient_cases
        total.finished &= report.finished
        total.failures += report.failures
        total.notes += report.notes
        total.basis += report.basis
    total.advice = advice or []
    total.notes += coverage.notes()
    if not total.cases and entry.spec.samples is None:
        total.failures.append(
            Failure(total.op, "no sample call could be made up. Pass samples= to spec().")
        )
    total.drop_repeats()
    return total


def _compare_with_cpu(report: Report, entry: RegistryEntry, sample: Arguments, device: str) -> None:
    under_test = OpUnderTest.of(entry, sample)
    try:
        on_cpu = under_test.on("cpu", sample)
        expected = run_whole(entry.reference or entry.op, under_test.signature, on_cpu)
    except Exception:
        if entry.reference:
            raise
        report.notes.append(f"it does not run on the CPU, so its {device} kernel has no reference.")
        return
    with suppress(ShardingError):  # check has reported it
        on_device = Sample(under_test, under_test.on(device, sample))
        report.failures += kernel_failures(on_device, expected, f"the {device} kernel")
        report.basis.append("the values on the CPU")
