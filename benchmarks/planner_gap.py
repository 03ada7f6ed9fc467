"""How far the planner's choice is from the cheapest plan, on random placements."""

import random

from devtools import brute_force
from devtools.planned import planned


def gap(mesh_ndim, route=brute_force.fixed_route, calls=200):
    """Return the fraction of plans that are cheapest, and the mean and greatest ratio to that.

    `route` gives the bytes of a redistribution in the cheapest plan.
    """
    rng, ratios = random.Random(0), []
    for _ in range(calls):
        call = brute_force.random_call(rng, mesh_ndim)
        plan, sent = planned(call)
        if sent == 0:  # inputs that fit a rule stay, whatever that leaves for later
            ratios.append(1.0)
        else:
            total = sent + brute_force.bytes_later(call, plan)
            ratios.append(total / brute_force.least_cost(call, route))
    return sum(ratio <= 1 for ratio in ratios) / calls, sum(ratios) / calls, max(ratios)
