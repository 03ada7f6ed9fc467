"""The plan that `explain` reports, beside those of a brute force that shares no code with it."""

import random
from unittest import mock

import pytest

from devtools import brute_force
from devtools.brute_force import P, R, bytes_now, cost, least_cost, shortest_route
from devtools.planned import planned
from npu_sharding._adapter import hooks


def valid_plan_of(call):
    """Return what `planned` does, once the planner's own plan has proved valid."""
    chosen = []
    with mock.patch.object(hooks, "plan_checks", [*hooks.plan_checks, chosen.append]):
        reported = planned(call)
    (plan,) = chosen
    assert plan.why_invalid() is None, call
    return reported


def plans_that_move_inputs(seeds, mesh_ndim):
    """Yield each random call with its plan, once the bytes that are reported have proved right.

    A plan that sends nothing is taken whatever it leaves for later, so it need not be the cheapest.
    """
    for seed in seeds:
        call = brute_force.random_call(random.Random(seed), mesh_ndim)
        plan, sent = valid_plan_of(call)
        assert sent == bytes_now(call, plan), call
        assert sent >= bytes_now(call, plan, shortest_route), call
        if sent > 0:
            yield call, plan


def test_plan_on_one_mesh_dim_is_the_cheapest_by_any_route(seeds):
    for call, plan in plans_that_move_inputs(seeds(100), 1):
        assert cost(call, plan) == least_cost(call, shortest_route), call


@pytest.mark.parametrize(("mesh_ndim", "count"), [(2, 200), (3, 100)])
def test_plan_is_the_cheapest(seeds, mesh_ndim, count):
    for call, plan in plans_that_move_inputs(seeds(count), mesh_ndim):
        assert cost(call, plan) == least_cost(call), call


def test_on_four_mesh_dims_no_plan_that_keeps_to_one_rule_is_cheaper(seeds):
    for call, plan in plans_that_move_inputs(seeds(30), 4):
        has_a_choice = [set(given) != {R} for given in zip(*call.placements.values(), strict=True)]
        for other in brute_force.plans(call):
            rules = {rule for rule, counts in zip(other, has_a_choice, strict=True) if counts}
            if len(rules) == 1:
                assert cost(call, plan) <= cost(call, other), call


@pytest.mark.parametrize("op", brute_force.OPS)
def test_inputs_that_fit_rules_without_a_body_stay(op):
    rules = [rule for rule in brute_force.OPS[op].rules if not rule.has_body]
    for plan in [(outer, inner) for outer in rules for inner in rules]:
        by_input = zip(plan[0].inputs, plan[1].inputs, strict=True)
        placements = dict(zip(brute_force.OPS[op].inputs, by_input, strict=True))
        call = brute_force.Call(op, (2, 3), {"a": 12, "b": 1, "c": 4}, placements)
        assert valid_plan_of(call) == (plan, 0)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ((0, R), (R, R), 192),  # all-gather: 256 * 3/4
        ((P, R), (1, R), 192),  # reduce-scatter: 256 * 3/4
        ((P, R), (R, R), 384),  # all-reduce: 2 * 256 * 3/4
        ((0, R), (1, R), 48),  # all-to-all: 256 * 3/16
        ((R, 0), (0, 0), 128),  # the inner shard is gathered first: 256 * 1/2
        ((P, P), (R, 0), 320),  # reduce-scatter, then all-reduce a half: 128 + 192
        ((P, R), (0, 0), 192),  # reduce-scatter, then slice
        ((P, 0), (R, R), 320),  # all-reduce a half, then gather: 192 + 128
    ],
)
def test_brute_force_gives_the_bytes_worked_out_on_paper(source, target, expected):
    """The tensor has 256 bytes, and the mesh is 4 x 2."""
    assert shortest_route((8, 8), source, target, (4, 2)) == expected
    assert brute_force.fixed_route((8, 8), source, target, (4, 2)) == expected
