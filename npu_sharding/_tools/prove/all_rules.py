"""Test all rules of a trial: each alone, with gradients, in pairs, and as `sequence=` uses them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ..._notation.rules import Rule, rules_of
from ..._planning import context
from ..._planning.plan import Plan
from .findings import Failure
from .gradients import Gradients
from .trials import Trial


def check_all_rules(trial: Trial, gradients: Gradients | None, is_thorough: bool = True) -> None:
    """Add all failures to the trial's report.

    Without `is_thorough`, harsher data and the pairs of rules are left out.
    """
    report = trial.report
    not_refuted = []
    for rule in trial.rules:
        failures = trial.refute(rule, with_harsher_data=is_thorough)
        if gradients is not None and failures == []:  # None means that it was not tried
            failures = _gradient_failures(trial, rule, gradients)
        if not failures and (plan := trial.plan_for_cut_block(rule)):
            trial.report.basis.append("shards that cut a block")
            failures = trial.failures(plan)
        if failures:
            report.failures += failures
        elif rule.dims not in trial.needs_real_ranks:
            not_refuted.append(rule)

    if is_thorough:
        for plan in trial.plans_of_pairs(not_refuted):
            report.failures += trial.failures(plan)
    if trial.form.sequence:
        _check_sequence_plans(trial, not_refuted, gradients)


def _gradient_failures(trial: Trial, rule: Rule, gradients: Gradients) -> list[Failure]:
    """Differentiate through the shards of the rule's first two plans that allow it."""
    failures: list[Failure] = []
    plans = filter(gradients.applies_to, trial.plans_of(rule))
    for plan in islice(plans, 2):
        if not failures:
            failures = gradients.failures(plan)
        trial.report.gradient_cases += 1
    return failures


def _check_sequence_plans(trial: Trial, rules: list[Rule], gradients: Gradients | None) -> None:
    """Test the plans that the planner derives from these rules only for `sequence=`."""
    plans = [*_head_tail_plans(trial, rules), *_plans_with_repeated_heads(trial, rules)]
    for plan in plans:
        failures = trial.failures(plan)
        if not failures and gradients is not None and gradients.applies_to(plan):
            failures = gradients.failures(plan)
            trial.report.gradient_cases += 1
        trial.report.failures += failures


def _head_tail_plans(trial: Trial, rules: list[Rule]) -> Iterator[Plan]:
    """Yield plans on 2 ranks, with the sequence in the order of torch's load balancer."""
    call = trial.replicated_call(2)
    sequence_dims = trial.form.sequence.split()
    for rule in rules:
        if set(rule.dims).isdisjoint(sequence_dims):
            continue
        for head_tail_rule in context.head_tail_rules(call, rule):
            if any(trial.binding.sizes[dim] % 4 != 0 for dim in rule.dims):
                trial.note(head_tail_rule, "was not tried: that needs a length that 4 divides.")
            elif plan := trial.plan([head_tail_rule], (2,)):
                yield plan


def _plans_with_repeated_heads(trial: Trial, rules: list[Rule]) -> Iterator[Plan]:
    """Yield plans that repeat the key and value heads, so that more ranks can split them.

    The query's heads are a packed dim `(n g)`: `n` groups of `g` heads, with one key head each.
    """
    if not context.may_repeat(trial.replicated_call(2)):
        return
    groups_dim, members_dim = trial.binding.expanded.split_factor_dims
    num_groups = trial.binding.sizes[groups_dim]
    group_size = trial.binding.sizes[members_dim]
    repeat_counts = [times for times in range(2, group_size + 1) if group_size % times == 0]
    for rule in rules:
        if rule.dims != (groups_dim,):
            continue
        if not repeat_counts:
            text = f"was not tried with repeats: that needs '{members_dim}' of 2 or more."
            trial.note(rule, text)
            continue
        for times in sorted({min(repeat_counts), max(repeat_counts)}):
            call = trial.replicated_call(_fewest_ranks_that_need_repeats(num_groups, times))
            make_plan, repeated_call = context.with_repeats(call, times)
            repeated_rules = rules_of(repeated_call.binding)
            plan = make_plan([next(r for r in repeated_rules if r.dims == (groups_dim,))])
            if plan.why_invalid() is None:
                yield plan


def _fewest_ranks_that_need_repeats(num_groups: int, times: int) -> int:
    """Return the fewest ranks that divide the key heads after the repeats, and not before."""
    repeated = num_groups * times
    return next(
        num_ranks
        for num_ranks in range(2, repeated + 1)
        if repeated % num_ranks == 0 and num_groups % num_ranks != 0
    )
