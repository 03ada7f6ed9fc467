"""Choose a plan. docs/planning.md explains the order of preference."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

from .._errors import ShardingError, SpecError
from .._notation.binding import bind
from .._notation.expansion import Slot
from .._notation.rules import REPLICATE, PlacementInfos, Rule, rules_of
from .._notation.signature import is_8_bit_float
from . import context, fused
from .call import GlobalCall
from .plan import Plan, PlanMaker
from .redistribution import LINEAR_OPS, conflicting_reduce_ops, effective

#: For each mesh dim, the rules to try.
Options = Sequence[Sequence[Rule]]

#: Up to this many plans are all tried. That covers most calls on three mesh dims.
TRY_ALL = 128
#: How often the local search passes over the mesh dims. A fixed number keeps its time quadratic.
_SWEEPS = 3
_REDUCE_OP = attrgetter("reduce_op")


class Score(NamedTuple):
    """The plan with the least score wins. Each field breaks the ties of those before it."""

    idle_mesh_dims: int
    total_bytes: int
    bytes_now: int
    collectives: int
    output_bytes: int
    negated_split_sizes: int  # so that of two dims, the longer is split


def choose(call: GlobalCall, allowed: Callable[[Plan], bool] | None = None) -> Plan:
    """Return the best plan that the search finds, or raise `ShardingError`.

    With `allowed`, the plan is one that this function accepts, and redistributes only inputs.
    """
    _check_partials(call)
    if call.group_mesh_dims:
        fused.require_fitting_ranks(call)
    if call.expanded.items > 1:
        return _plan_item_by_item(call)
    if allowed or not call.form.sequence:
        options = options_for(call)
        plan = Plan(call, [rules[0] for rules in options])
        if not allowed and plan.is_plain_split:
            return plan
        plan = _search(partial(Plan, call), options, allowed)
    else:
        plan = _choose_with_sequence(call)
    if plan.runs_body or plan.redistribution_transfers:
        call.require_valid_for_fake_kernel()
    return plan


def _choose_with_sequence(call: GlobalCall) -> Plan:
    best, errors = None, []
    for make_plan, variant in context.variants(call):
        options = context.options(variant, options_for(variant))
        try:
            best = _search(make_plan, options, rival=best)
        except ShardingError as error:  # another number of repeats may still fit
            errors.append(error)
            continue
        if _is_free_but_for_body(best) and _body_sends_nothing(best):
            break
    if best is None:
        raise errors[0]
    return best


def _search(
    make_plan: PlanMaker,
    options: Options,
    allowed: Callable[[Plan], bool] | None = None,
    rival: Plan | None = None,
) -> Plan:
    """Return the best plan with these options, or `rival` unless that one is better."""
    usable = {rival}

    def is_usable(plan: Plan) -> bool:
        if plan not in usable and plan.why_invalid() is None and (not allowed or allowed(plan)):
            usable.add(plan)
        return plan in usable

    def best_of(candidates: Iterable[Sequence[Rule]], best: Plan | None = None) -> Plan | None:
        plans = [make_plan(rules) for rules in candidates]
        return _best([best, *plans] if best else plans, is_usable)

    nearest = make_plan([rules[0] for rules in options])
    best: Plan | None
    if _is_free_but_for_body(nearest) and is_usable(nearest) and _body_sends_nothing(nearest):
        best = nearest
    elif sum(len(rules) > 1 for rules in options) <= 2 or math.prod(map(len, options)) <= TRY_ALL:
        best = best_of(itertools.product(*options), rival)
    else:
        best = best_of(_starting_points(nearest.call, options))
        for _ in range(_SWEEPS):
            before = best
            for mesh_dim in range(len(options)):
                best = best and best_of(with_other_rule(best.rules, mesh_dim, options), best)
            best = best and best_of(_with_two_rules_swapped(best.rules, options), best)
            if best is before:
                break
    if rival and best is not rival:
        best = _best([rival, best], is_usable) if best else rival
    if best is None:
        reason = nearest.why_invalid() or "no rule keeps the placements of its keyword tensors"
        raise ShardingError(
            f"{nearest.call.signature.name}: no rule fits these placements: {reason}. Redistribute "
            "that tensor yourself, to Replicate or along a dim that the spec splits."
        )
    return best


class _Stage(IntEnum):
    """How much of a plan's score is known. Each stage costs more time than the one before."""

    IDLE = 0
    REDISTRIBUTIONS = 1
    WITHOUT_BODY = 2
    COMPLETE = 3


def _best(plans: Sequence[Plan], is_usable: Callable[[Plan], bool]) -> Plan | None:
    """Return the usable plan with the least score; of equal ones, the first.

    Each plan waits in a queue with a lower bound of its score, and only the plan at the front is
    looked at more closely. So a body is measured only if nothing else can decide.
    """
    queue: list[tuple[tuple[int, ...], int, _Stage]]
    queue = [((plan.idle_mesh_dims,), number, _Stage.IDLE) for number, plan in enumerate(plans)]
    heapq.heapify(queue)
    while queue:
        _, number, stage = heapq.heappop(queue)
        plan = plans[number]
        bound: tuple[int, ...]
        if stage is _Stage.IDLE:
            bound, stage = (plan.idle_mesh_dims, plan.redistribution_bytes), _Stage.REDISTRIBUTIONS
        elif stage is _Stage.REDISTRIBUTIONS:
            if not is_usable(plan):
                continue
            if not queue or queue[0][0][0] > plan.idle_mesh_dims:  # no bytes can change the order
                return plan
            bound = _score(plan, body_bytes=0)
            stage = _Stage.WITHOUT_BODY if plan.runs_body else _Stage.COMPLETE
        elif stage is _Stage.WITHOUT_BODY:
            if not queue:
                return plan
            most = plan.most_body_bytes()
            if most is not None and _score(plan, most) < queue[0][0]:
                return plan
            bound, stage = _score(plan), _Stage.COMPLETE
        else:
            return plan
        heapq.heappush(queue, (bound, number, stage))
    return None


def _plan_item_by_item(call: GlobalCall) -> Plan:
    """Plan each item of the lists marked `each` as a call of its own, and join the rules."""
    expanded = call.expanded
    rules_by_item = [choose(item_call).rules for item_call in _calls_for_items(call)]
    item_pattern = next(_calls_for_items(call)).expanded

    def joined(
        slots: Sequence[Slot], item_slots: Sequence[Slot], by_item: Sequence[PlacementInfos]
    ) -> PlacementInfos:
        position = {slot.key: i for i, slot in enumerate(item_slots)}
        return tuple(
            by_item[slot.index or 0][position[slot.key]] if slot.operand.each else REPLICATE
            for slot in slots
        )

    rules = []
    for item_rules in zip(*rules_by_item, strict=True):
        splits = []
        for item, rule in enumerate(item_rules):
            splits += [(dim.replace("#0", f"#{item}"), factor) for dim, factor in rule.splits]
        inputs = joined(expanded.inputs, item_pattern.inputs, [r.inputs for r in item_rules])
        outputs = joined(expanded.outputs, item_pattern.outputs, [r.outputs for r in item_rules])
        name = "split item by item" if splits else "replicate"
        rules.append(Rule(name, inputs, outputs, tuple(splits)))
    return Plan(call, rules)


def _calls_for_items(call: GlobalCall) -> Iterator[GlobalCall]:
    """For each item, yield the call in which each list marked `each` has just that one."""
    slots = call.expanded.inputs
    lists = {slot.key for slot in slots if slot.operand.each}
    shared = [i for i, slot in enumerate(slots) if not slot.operand.each]
    of_item = defaultdict(list)
    for i, slot in enumerate(slots):
        if slot.operand.each:
            of_item[slot.index].append(i)
    for item in range(call.expanded.items):
        kept = sorted(shared + of_item[item])
        arguments = call.arguments | {name: call.arguments[name][item : item + 1] for name in lists}
        yield replace(
            call,
            binding=bind(call.expanded.checked, arguments),
            arguments=arguments,
            placements=tuple(call.placements[i] for i in kept),
            fixed=tuple((kept.index(i), mesh_dim) for i, mesh_dim in call.fixed if i in kept),
        )


def options_for(call: GlobalCall) -> Options:
    """Return the rules worth trying on each mesh dim, those nearest to the inputs first."""
    rules, body = rules_of(call.binding), call.form.body
    mutated = call.expanded.mutated
    options = []
    for mesh_dim, placements in enumerate(zip(*call.placements, strict=True)):
        is_fused = mesh_dim in call.group_mesh_dims
        candidates = _options(rules, placements, mutated, bool(body and body.strided), is_fused)
        if not candidates:
            raise SpecError(
                f"{call.signature.name}: no rule gives the sum that the kernel reduces. Name the "
                "dim that stands after '| sum' in split=."
            )
        options.append(candidates[:1] if call.mesh[mesh_dim] == 1 else candidates)
    return options


@lru_cache(maxsize=1024)
def _options(
    rules: tuple[Rule, ...],
    placements: PlacementInfos,
    mutated: tuple[bool, ...],
    body_takes_strided: bool,
    is_fused: bool,
) -> Sequence[Rule]:
    """Return the rules for one mesh dim, on which the inputs have these placements."""
    # To shard what arrives replicated would leave the caller an all-gather that they never needed.
    if not is_fused and all(placement == REPLICATE for placement in placements):
        return rules[:1]
    rules = tuple(rule for rule in rules if rule.fused == is_fused)
    candidates = list(rules)
    for rule in rules:
        pairs = list(zip(placements, rule.inputs, strict=True))
        if is_fused:  # its collective needs plain shards and sums
            continue
        if body_takes_strided or not rule.body:
            factors = {
                current.split_factor // needed.split_factor
                for current, needed in pairs
                if current.dim == needed.dim and current.split_factor % needed.split_factor == 0
            }
            candidates += [rule.strided(factor) for factor in sorted(factors - {1})]
        has_average = any(now.reduce_op == "avg" and needed.kind == "P" for now, needed in pairs)
        if rule.is_linear and has_average:
            candidates.append(rule.averaged())

    def distance(rule: Rule) -> tuple[int, int, bool, bool, int]:
        changed = changed_and_mutated = collectives = 0
        for current, needed, is_mutated in zip(placements, rule.inputs, mutated, strict=True):
            if current != needed:
                is_local = current.kind == "R" or (
                    current.reduce_op in LINEAR_OPS and needed.kind == "P"
                )
                changed += 1
                changed_and_mutated += is_mutated
                collectives += not is_local
        # Where ranks must give terms of a sum, to split the work beats to compute zeros.
        is_idle = bool(rule.first_rank_only) or (is_fused and rule.is_linear)
        return changed_and_mutated, collectives, rule.body, is_idle, changed

    return tuple(sorted(candidates, key=distance))


def with_other_rule(
    rules: Sequence[Rule], mesh_dim: int, options: Options
) -> Iterator[Sequence[Rule]]:
    """Yield each choice of rules that differs from this one on just that mesh dim."""
    for rule in options[mesh_dim]:
        if rule is not rules[mesh_dim]:
            yield (*rules[:mesh_dim], rule, *rules[mesh_dim + 1 :])


def _with_two_rules_swapped(rules: Sequence[Rule], options: Options) -> Iterator[Sequence[Rule]]:
    for a, b in itertools.combinations(range(len(rules)), 2):
        if rules[a] is not rules[b] and rules[a] in options[b] and rules[b] in options[a]:
            swapped = list(rules)
            swapped[a], swapped[b] = rules[b], rules[a]
            yield swapped


def _starting_points(call: GlobalCall, options: Options) -> Iterator[Sequence[Rule]]:
    """Yield the nearest rules, those that keep one input as it is, and each rule on all dims."""
    yield [rules[0] for rules in options]
    for i, placements in enumerate(call.placements):
        yield [
            next((rule for rule in rules if rule.inputs[i] == placement), rules[0])
            for rules, placement in zip(options, placements, strict=True)
        ]
    for rule in rules_of(call.binding):
        yield [rule if rule in rules else rules[0] for rules in options]
        if rule.fused:  # with the other mesh dims replicated, some such plan is valid
            yield [rule if rule in rules else rules_of(call.binding)[0] for rules in options]


def _score(plan: Plan, body_bytes: int | None = None) -> Score:
    call = plan.call
    if body_bytes is None:
        body_bytes = plan.body_bytes
    bytes_now = plan.redistribution_bytes + body_bytes
    collectives = sum(step.communicates for steps in plan.input_steps for step in steps)
    output_bytes = 0
    for infos, placements in zip(call.outputs, plan.outputs, strict=True):
        output_bytes += sum(plan.local_bytes(info, placements) for info in infos)
    return Score(
        plan.idle_mesh_dims,
        bytes_now + plan.deferred_bytes,
        bytes_now,
        collectives + plan.runs_body,
        output_bytes,
        -sum(call.binding.sizes[dim] for dim in plan.splits),
    )


def _body_sends_nothing(plan: Plan) -> bool:
    return not plan.runs_body or plan.most_body_bytes() == 0


def _is_free_but_for_body(plan: Plan) -> bool:
    """Whether the plan moves nothing, and no partial output is larger than its partial inputs.

    Unless it has a body that sends something, such a plan is taken without a search.
    """
    if plan.redistribution_transfers:
        return False
    call = plan.call
    if plan.runs_body:
        has_partial = any(p.kind == "P" for placements in plan.outputs for p in placements)
        return plan.inputs == call.placements and not (has_partial or plan.idle_mesh_dims)
    for mesh_dim, rule in enumerate(plan.rules):
        if not rule.is_linear or call.mesh[mesh_dim] == 1:
            continue
        input_bytes = 0
        for info, placements in zip(call.inputs, call.placements, strict=True):
            if placements[mesh_dim].kind == "P":
                input_bytes += plan.local_bytes(info, placements)
        for infos, placements in zip(call.outputs, plan.outputs, strict=True):
            is_partial = placements[mesh_dim].kind == "P"
            if is_partial and any(plan.local_bytes(y, placements) > input_bytes for y in infos):
                return False
    return True


def _check_partials(call: GlobalCall) -> None:
    inputs = zip(call.expanded.inputs, call.inputs, call.placements, strict=True)
    for slot, info, placements in inputs:
        if not any(map(_REDUCE_OP, placements)):
            continue
        if is_8_bit_float(info.dtype) and any(
            p.reduce_op for p in effective(placements, call.mesh)
        ):
            raise ShardingError(
                f"{call.signature.name}: '{slot.name}' is {info.dtype} and Partial, and no backend "
                "reduces that. Redistribute the tensor before you quantise it."
            )
        if reduce_ops := conflicting_reduce_ops(placements, call.mesh):
            raise ShardingError(
                f"{call.signature.name}: '{slot.name}' is partial by {' and '.join(reduce_ops)} "
                "at once, so its value depends on their order. Reduce one of them first."
            )
