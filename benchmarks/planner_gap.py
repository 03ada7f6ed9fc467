"""How far the planner's choice is from the cheapest plan, on random placements."""

import random

from npu_sharding._planning.search import choose
from tests.support.plans import least_by_brute_force, planned, random_call


def gap(mesh_dims, calls=200):
    """Return the share of plans that are cheapest, and the mean and greatest ratio to that."""
    rng, ratios = random.Random(0), []
    for _ in range(calls):
        plan = choose(call := random_call(rng.choice, mesh_dims))
        ratios.append(planned(plan) / least_by_brute_force(call) if plan.bytes else 1.0)
    return sum(ratio <= 1 for ratio in ratios) / calls, sum(ratios) / calls, max(ratios)
