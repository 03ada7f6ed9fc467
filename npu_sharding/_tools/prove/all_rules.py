"""The plans that only `sequence=` makes: shards in head-tail order, and repeated heads."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ..._notation.rules import REPLICATE, Rule, rules_of
from ..._planning import context
from ..._planning.plan import Plan
from .gradients import Gradients
from .trials import Trial


def prove_sequence_plans(trial: Trial, passed: list[Rule], gradients: Gradients | None) -> None:
    """Try the plans that follow from the `passed` rules. Failures go to the trial's report."""
    if not trial.form.sequence:
        return
    for plan in (*_head_tail_plans(trial, passed), *_repeating_plans(trial, passed)):
        failures = trial.failures(plan)
        if not failures and gradients and gradients.applies_to(plan):
            failures = gradients.failures(plan)
            trial.report.gradient_cases += 1
        trial.report.failures += failures


def _head_tail_plans(trial: Trial, passed: list[Rule]) -> Iterator[Plan]:
    whole = trial.call((2,), ((REPLICATE,),) * len(trial.binding.factors))
    for rule in passed:
        if set(rule.dims).isdisjoint(trial.form.sequence.split()):
            continue
        for balanced in context.head_tail_rules(whole, rule):
            if any(trial.binding.sizes[dim] % 4 for dim in rule.dims):
                trial.note(balanced, "was not tried: that needs a length that 4 divides.")
            elif plan := trial.plan([balanced], (2,)):
                yield plan


def _repeating_plans(trial: Trial, passed: list[Rule]) -> Iterator[Plan]:
    placements = ((REPLICATE,),) * len(trial.binding.factors)
    if not context.may_repeat(trial.call((2,), placements)):
        return
    n, g = trial.binding.expanded.split_factor_dims
    groups, members = trial.binding.sizes[n], trial.binding.sizes[g]
    divisors = [times for times in range(2, members + 1) if members % times == 0]
    for rule in (rule for rule in passed if rule.dims == (n,)):
        if not divisors:
            trial.note(rule, f"was not tried with repeats: that needs '{g}' of 2 or more.")
        for times in dict.fromkeys(divisors[:1] + divisors[-1:]):
            # The fewest ranks for which the planner repeats so often.
            ranks = next(
                count
                for count in range(2, groups * times + 1)
                if groups * times % count == 0 and groups % count
            )
            make, repeated = context.with_repeats(trial.call((ranks,), placements), times)
            plan = make([next(r for r in rules_of(repeated.binding) if r.dims == (n,))])
            if plan.why_invalid() is None:
                yield plan


def check_all_rules(trial: Trial, gradients: Gradients | None, is_thorough: bool = True) -> None:
    """Try each rule, and each pair of those that hold. Failures go to the trial's report."""
    report, passed = trial.report, []
    for rule in trial.rules:
        failures = trial.refute(rule, is_thorough)
        if gradients and failures == []:
            for plan in islice(filter(gradients.applies_to, trial.plans_of(rule)), 2):
                failures = failures or gradients.failures(plan)
                report.gradient_cases += 1
        report.failures += failures or []
        if not failures:
            passed.append(rule)
    for plan in trial.pairs(passed) if is_thorough else ():
        report.failures += trial.failures(plan)
    prove_sequence_plans(trial, passed, gradients)
