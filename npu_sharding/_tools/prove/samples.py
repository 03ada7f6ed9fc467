"""Check an op on the samples of its spec, and compare a device's kernel with the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._adapter.record import OpRecord
from ..._errors import ShardingError
from ..._notation.checked import check_form
from ..._notation.signature import Arguments
from ..._notation.spec import example_arguments
from .check import check
from .compare import compare, is_left_out, tolerance_for
from .findings import Failure, Report
from .simulate import name_of, run_whole


def samples_of(entry: OpRecord) -> list[Arguments]:
    """Return the spec's samples. Without any, make one up from the pattern."""
    spec = entry.spec
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if spec.samples is not None:
            calls = list(spec.samples())
        elif spec.function is None:
            checked = check_form(spec.signature, spec.form)
            calls = [example_arguments(checked, lambda dim: 6, torch.randn)]
        else:
            calls = []
    return [
        spec.signature.bind((), call)
        if isinstance(call, dict)
        else spec.signature.bind([call] if isinstance(call, Tensor) else call, {})
        for call in calls
    ]


def to_device(entry: OpRecord, arguments: Arguments, device: str) -> Arguments:
    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return entry.spec.signature.map_tensors(move, arguments)


def check_samples(entry: OpRecord, device: str = "cpu") -> Report:
    total = Report(entry.spec.signature.name)
    try:
        samples = samples_of(entry)
    except ShardingError as error:
        samples = []
        total.notes.append(str(error))
    reports = [check(entry.op, **to_device(entry, sample, device)) for sample in samples]
    for report in reports:
        total.cases += report.cases
        total.gradient_cases += report.gradient_cases
        total.failures += report.failures
        total.notes += [note for note in report.notes if note not in total.notes]
    if reports:  # what holds on one sample only may be an accident of it
        total.advice = [a for a in reports[0].advice if all(a in r.advice for r in reports)]
    if not total.cases and entry.spec.samples is None:
        total.failures.append(
            Failure(total.op, "no sample call could be made up. Pass samples= to spec().")
        )
    for sample in samples if device != "cpu" else ():
        _compare_with_reference(total, entry, sample, device)
    return total


def _compare_with_reference(
    report: Report, entry: OpRecord, sample: Arguments, device: str
) -> None:
    signature, reference = entry.spec.signature, entry.reference
    try:
        expected = run_whole(reference or entry.op, signature, to_device(entry, sample, "cpu"))
    except Exception:
        if reference:
            raise
        if (
            note := f"it does not run on the CPU, so its {device} kernel has no reference."
        ) not in report.notes:
            report.notes.append(note)
        return
    try:
        actual = run_whole(entry.op, signature, to_device(entry, sample, device))
    except Exception:  # check has reported it
        return
    inputs = [tensor for _, _, tensor in signature.each_tensor(sample)]
    for key, value in expected.items():
        d = compare(actual.get(key), value, tolerance_for([*inputs, value]))
        if not d.ok and not is_left_out(actual.get(key), value):
            problem = f"the {device} kernel is not the reference: {d}"
            report.failures.append(
                Failure(
                    report.op,
                    problem,
                    output=name_of(None, key),
                    differing=d.differing,
                    largest=d.absolute,
                )
            )
