"""Prove a spec numerically, in one process."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..._adapter import registry
from ..._adapter.record import OpRecord, has_rule
from ..._errors import ShardingError, SpecError
from ..._notation.signature import Arguments, TensorInfo
from ..names import entry_for_call
from .advice import advice_for
from .compare import compare, tolerance_for
from .findings import Failure, Report
from .gradients import Gradients
from .simulate import Results, run_whole
from .trials import Trial


def check(op: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Try every rule of `op`'s spec on this sample call, against the op on whole tensors.

    The arguments are plain tensors on any device, and no process group is needed. Give each dim
    that splits a size of 2 or more. Set `requires_grad` to insist that the backward pass works.
    """
    entry, arguments = entry_for_call(op, args, kwargs)
    for name, _, tensor in entry.spec.signature.each_tensor(arguments):
        if hasattr(tensor, "placements"):
            raise ShardingError(f"'{name}' is a DTensor. Pass check() plain, whole tensors.")
    report = Report(entry.spec.signature.name)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        arguments = entry.spec.signature.map_tensors(_varied, arguments)
        _prove(report, entry, arguments, is_main=True)
    return report


def _varied(tensor: Tensor) -> Tensor:
    """A constant tensor, such as a weight of ones, would hide a misplaced shard."""
    copy = tensor.detach().clone()
    if copy.is_floating_point() and copy.numel() > 1 and (copy == copy.flatten()[0]).all():
        copy += torch.rand(copy.shape).to(copy)
    return copy.requires_grad_(tensor.requires_grad)


def _prove(report: Report, entry: OpRecord, arguments: Arguments, is_main: bool) -> None:
    try:
        trial = _trial(entry, arguments)
    except (SpecError, ShardingError) as error:
        problem = str(error).removeprefix(f"{entry.spec.signature.name}: ")
        report.failures.append(Failure(entry.spec.signature.name, problem))
        return
    gradients = _gradients(report, entry, arguments) if is_main else None
    _try_rules(report, trial, gradients)
    if (finer := _in_fp32(entry, arguments)) and not report.failures:
        _try_rules(report, finer, None)
    if not is_main:
        return
    if not report.cases:
        problem = "nothing was checked. It needs split= or linear=, and dims of 2 or more."
        report.failures.append(Failure(report.op, problem))
    report.advice += advice_for(finer or trial)
    if gradients:
        _prove_backward_ops(report, gradients)
    report.notes[:] = dict.fromkeys(report.notes)


def _trial(entry: OpRecord, arguments: Arguments) -> Trial:
    signature = entry.spec.signature
    form = entry.spec.form_for(signature.map_tensors(TensorInfo.of, arguments))
    if form is None:
        raise ShardingError("the spec does not cover this call, so nothing was checked.")
    try:
        expected, again = (run_whole(entry.op, signature, arguments) for _ in range(2))
    except Exception as error:
        raise ShardingError(f"the op raises on the whole sample: {error}") from error
    _require_comparable(expected, again)
    return Trial(entry, form, arguments, expected)


def _require_comparable(expected: Results, again: Results) -> None:
    if not all(compare(again[k], v, tolerance_for([v])).ok for k, v in expected.items()):
        raise ShardingError("two calls on the same sample differ. Turn its randomness off.")
    if not any(isinstance(v, Tensor) and v.isfinite().any() for v in expected.values()):
        raise ShardingError("its outputs hold no finite value to compare. Change the sample.")


def _in_fp32(entry: OpRecord, arguments: Arguments) -> Trial | None:
    """The tolerance of a 16-bit type can hide a wrong rule. Try fp32 too, if the op takes it."""
    signature, coarse = entry.spec.signature, (torch.float16, torch.bfloat16)
    if any(tensor.dtype in coarse for _, _, tensor in signature.each_tensor(arguments)):
        with suppress(SpecError, ShardingError):
            return _trial(
                entry,
                signature.map_tensors(lambda t: t.float() if t.dtype in coarse else t, arguments),
            )
    return None


def _try_rules(report: Report, trial: Trial, gradients: Gradients | None) -> None:
    def holds(plan: Any) -> bool:
        failures = trial.failures(plan)
        report.cases += any(trial.size(rule) > 1 for rule in plan.rules)
        if not failures and gradients and gradients.applies_to(plan):
            failures = list(gradients.failures(plan))
            report.gradient_cases += 1
        report.failures += failures
        return not failures

    sound = []
    for rule in trial.rules:
        plans = trial.plans_of(rule)
        if not plans or trial.size(rule) < 2:
            name = trial.entry.spec.signature.name
            report.notes.append(f"this sample is too small to prove '{rule.name}' of {name}.")
        if all(map(holds, plans)):
            sound.append(rule)
    for plan in trial.pairs(sound):
        holds(plan)


def _gradients(report: Report, entry: OpRecord, arguments: Arguments) -> Gradients | None:
    try:
        return Gradients(entry, arguments)
    except Exception as error:
        reason = f"gradients were not checked: {error!r}"
        tensors = [t for _, _, t in entry.spec.signature.each_tensor(arguments)]
        has_none = isinstance(error, NotImplementedError) or "autograd formula" in str(error)
        if any(t.requires_grad for t in tensors) and not has_none:
            report.failures.append(Failure(report.op, reason))
        else:
            report.notes.append(
                "it has no derivative, so no gradients were checked." if has_none else reason
            )
        return None


def _prove_backward_ops(report: Report, gradients: Gradients) -> None:
    for op, arguments in gradients.calls:
        if op in registry.entries:
            before = report.cases
            _prove(report, registry.entries[op], arguments, is_main=False)
            report.gradient_cases += report.cases - before
        elif not has_rule(op):
            problem = (
                f"its derivative calls {op.name()}, which has no rule, so a backward pass on "
                "DTensors fails. Pass that op as backward=, or give it a spec."
            )
            if gradients.asked:
                report.failures.append(Failure(report.op, problem))
            else:
                report.advice.append(problem)
