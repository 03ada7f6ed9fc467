"""Choose a plan. docs/planning.md explains the order of preference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from .._errors import ShardingError
from .._notation.binding import bind
from .._notation.rules import REPLICATE, PlacementInfos, Rule, rules_of
from . import context
from .call import GlobalCall
from .plan import BORROWED, Plan
from .redistribution import LINEAR_OPS, effective

Options = Sequence[Sequence[Rule]]
Score = tuple[int, ...]

#: Up to this many plans are all tried. That covers most calls on three mesh dims.
TRY_ALL = 128


def choose(call: GlobalCall, allowed: Callable[[Plan], bool] | None = None) -> Plan:
    """With `allowed`, the plan is one that it allows, and moves nothing but inputs."""
    _check_partials(call)
    if call.expanded.items > 1:
        return _item_by_item(call)
    if allowed or not call.form.sequence:
        return _search(partial(Plan, call), options_for(call), allowed or (lambda plan: True))
    best, refusal = None, None
    for make, repeated in context.variants(call):
        options = context.options(repeated, options_for(repeated))
        try:
            plan = _search(make, options, lambda plan: True)
        except ShardingError as error:  # another number of repeats may still fit
            refusal = refusal or error
            continue
        if best is None or score(plan, _cost_now(plan)) < score(best, _cost_now(best)):
            best = plan
        if _is_free(best):
            break
    if best is None:
        assert refusal is not None
        raise refusal
    return best


def _search(
    make: Callable[[Sequence[Rule]], Plan], options: Options, allowed: Callable[[Plan], bool]
) -> Plan:
    nearest = make([rules[0] for rules in options])
    call = nearest.call
    if _is_free(nearest) and nearest.why_invalid() is None and allowed(nearest):
        return nearest

    def best_of(start: Plan | None, candidates: Iterator[Sequence[Rule]]) -> Plan | None:
        best, least = start, score(start, _cost_now(start)) if start else None
        for rules in candidates:
            plan = make(rules)
            # A body's bytes take a rehearsal, so first see whether the plan could win without.
            now = sum(move.bytes for move in plan.redistribution_transfers)
            if least is not None and (
                (plan.idle_mesh_dims, now) > least[:2] or score(plan, now) >= least
            ):
                continue
            if plan.why_invalid() is None and allowed(plan):
                cost = score(plan, _cost_now(plan))
                if least is None or cost < least:
                    best, least = plan, cost
        return best

    if sum(len(rules) > 1 for rules in options) <= 2 or math.prod(map(len, options)) <= TRY_ALL:
        best = best_of(None, itertools.product(*options))
    else:
        best = best_of(None, _starts(call, options))
        for _ in range(3):  # a fixed number of sweeps keeps the time quadratic in the mesh dims
            before = best
            for m in range(len(options)):
                best = best and best_of(best, changes(best.rules, m, options))
            best = best and best_of(best, _swaps(best.rules, options))
            if best is before:
                break
    if best is None:
        reason = nearest.why_invalid() or "no rule keeps the placements of its keyword tensors"
        raise ShardingError(
            f"{call.signature.name}: no rule fits these placements: {reason}. Redistribute that "
            "tensor yourself, to Replicate or along a dim that the spec splits."
        )
    return best


def _item_by_item(call: GlobalCall) -> Plan:
    """Plan each item of the lists as a call of its own, and join the rules."""
    expanded, plans = call.expanded, []
    lists = {slot.key for slot in expanded.inputs if slot.operand.each}
    for i in range(expanded.items):
        arguments = call.arguments | {name: call.arguments[name][i : i + 1] for name in lists}
        own = [k for k, s in enumerate(expanded.inputs) if not s.operand.each or s.index == i]
        item = replace(
            call,
            binding=bind(expanded.checked, arguments),
            arguments=arguments,
            placements=tuple(call.placements[k] for k in own),
            fixed=tuple((own.index(k), m) for k, m in call.fixed if k in own),
        )
        plans.append(choose(item))

    def joined(side: str, m: int) -> PlacementInfos:
        at = {slot.key: n for n, slot in enumerate(getattr(plans[0].call.expanded, side))}
        return tuple(
            getattr(plans[slot.index], side)[at[slot.key]][m] if slot.operand.each else REPLICATE
            for slot in getattr(expanded, side)
        )

    rules = []
    for m in range(len(call.mesh)):
        splits = [
            (dim.replace("#0", f"#{i}"), n)
            for i, plan in enumerate(plans)
            for dim, n in plan.rules[m].splits
        ]
        name = "split item by item" if splits else "replicate"
        rules.append(Rule(name, joined("inputs", m), joined("outputs", m), tuple(splits)))
    return Plan(call, rules)


def options_for(call: GlobalCall) -> Options:
    """Return the rules worth trying on each mesh dim, those nearest to the inputs first."""
    rules, body = rules_of(call.binding), call.form.body
    pinned = tuple(call.signature.parameters[s.key].mutated for s in call.expanded.inputs)
    columns = zip(call.mesh, zip(*call.placements, strict=True), strict=True)
    return [
        _options(rules, column, pinned, bool(body and body.strided))[: 1 if size == 1 else None]
        for size, column in columns
    ]


@lru_cache(maxsize=1024)
def _options(
    rules: tuple[Rule, ...], column: PlacementInfos, pinned: tuple[bool, ...], strided_body: bool
) -> Sequence[Rule]:
    # To shard what arrives replicated would hand the caller a gather that they never asked for.
    if all(placement == REPLICATE for placement in column):
        return rules[:1]
    found = list(rules)
    for rule in rules:
        pairs = list(zip(column, rule.inputs, strict=True))
        split_factor = {
            a.split_factor // b.split_factor
            for a, b in pairs
            if a.dim == b.dim and a.split_factor % b.split_factor == 0
        }
        found += [
            rule.strided(n) for n in sorted(split_factor - {1}) if strided_body or not rule.body
        ]
        if any(a.reduce_op == "avg" and b.kind == "P" for a, b in pairs):
            found.append(rule.averaged())

    def distance(rule: Rule) -> Score:
        changed = [(a, b, p) for a, b, p in zip(column, rule.inputs, pinned, strict=True) if a != b]
        moved = sum(
            a.kind != "R" and not (a.reduce_op in LINEAR_OPS and b.reduce_op) for a, b, _ in changed
        )
        return sum(p for _, _, p in changed), moved, rule.body, len(changed)

    return sorted(found, key=distance)


def changes(rules: Sequence[Rule], m: int, options: Options) -> Iterator[Sequence[Rule]]:
    return ((*rules[:m], rule, *rules[m + 1 :]) for rule in options[m] if rule is not rules[m])


def _swaps(rules: Sequence[Rule], options: Options) -> Iterator[Sequence[Rule]]:
    for a, b in itertools.combinations(range(len(rules)), 2):
        if rules[a] is not rules[b] and rules[a] in options[b] and rules[b] in options[a]:
            swapped = list(rules)
            swapped[a], swapped[b] = rules[b], rules[a]
            yield swapped


def _starts(call: GlobalCall, options: Options) -> Iterator[Sequence[Rule]]:
    """Yield the plans that keep one input as it is, and those that keep to one rule."""
    yield [rules[0] for rules in options]
    for i, placements in enumerate(call.placements):
        yield [
            next((rule for rule in rules if rule.inputs[i] == placement), rules[0])
            for rules, placement in zip(options, placements, strict=True)
        ]
    for rule in rules_of(call.binding):
        yield [rule if rule in rules else rules[0] for rules in options]


def _cost_now(plan: Plan) -> int:
    """Borrowed slices are left out, so that an empty shard does not change the choice."""
    sent = plan.transfers if plan.runs_body else plan.redistribution_transfers
    return sum(t.bytes for t in sent if not t.tensor.startswith(BORROWED))


def score(plan: Plan, now: int) -> Score:
    call = plan.call
    outputs = zip(call.outputs, plan.outputs, strict=True)
    return (
        plan.idle_mesh_dims,
        now + plan.deferred_bytes,
        now,
        sum(step.communicates for steps in plan.input_steps for step in steps) + plan.runs_body,
        sum(plan.local_bytes(info, placements) for infos, placements in outputs for info in infos),
        -sum(call.binding.sizes[dim] for dim in plan.splits),
    )


def _is_free(plan: Plan) -> bool:
    """Whether the plan sends nothing, and leaves no reduction larger than the one it puts off."""
    if plan.runs_body or plan.redistribution_transfers:
        return False
    call = plan.call
    for m, rule in enumerate(plan.rules):
        if rule.is_linear and call.mesh[m] > 1:
            inputs = zip(call.inputs, call.placements, strict=True)
            pending = sum(
                plan.local_bytes(info, placements)
                for info, placements in inputs
                if placements[m].reduce_op
            )
            for infos, placements in zip(call.outputs, plan.outputs, strict=True):
                if placements[m].reduce_op and any(
                    plan.local_bytes(info, placements) > pending for info in infos
                ):
                    return False
    return True


def _check_partials(call: GlobalCall) -> None:
    for slot, placements in zip(call.expanded.inputs, call.placements, strict=True):
        ops = {
            placement.reduce_op
            for placement in effective(placements, call.mesh)
            if placement.reduce_op
        }
        if len(ops) > 1 and not ops <= set(LINEAR_OPS):
            raise ShardingError(
                f"{call.signature.name}: '{slot.name}' is partial by {' and '.join(sorted(ops))} "
                "at once, so its value depends on their order. Reduce one of them first."
            )
