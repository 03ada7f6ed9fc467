"""The router, on every pair of placements of small meshes and on seeded pairs of larger ones."""

import itertools
import math
import random

import pytest
import torch
from support import on_paper

from npu_sharding._notation.rules import PlacementInfo
from npu_sharding._planning.redistribution import redistribution_steps, step_bytes
from npu_sharding._runtime.redistribution import run_steps

PLACES = [("R",), ("P", "sum"), ("S", 0, 1), ("S", 1, 1), ("S", 0, 2), ("S", 0, 4)]
RARE = [("P", "avg"), ("P", "max"), ("S", 0, 3), ("S", 0, 6), ("S", 0, 8), ("S", 1, 2), ("H", 1)]


def as_place(place):
    if place[0] == "H":
        return PlacementInfo("S", place[1], head_tail=True)
    return PlacementInfo("P", reduce_op=place[1]) if place[0] == "P" else PlacementInfo(*place)


class Peers:
    """One rank's collectives for one step. In a first round they only note what it offers."""

    def __init__(self, offers, mesh, rank):
        self.offers, self.mesh, self.rank = offers, mesh, rank
        self.sent = 0

    def _offered(self, tensor, m):
        self.offers[self.rank] = tensor
        peers = [(*self.rank[:m], i, *self.rank[m + 1 :]) for i in range(self.mesh[m])]
        return torch.stack([self.offers.get(peer, tensor) for peer in peers])

    def _reduced(self, tensor, op, m):
        offered = self._offered(tensor, m)
        return {"sum": offered.sum, "avg": offered.mean, "max": offered.amax}[op](0)

    def all_gather(self, tensor, m):
        self.sent = tensor.nbytes * (self.mesh[m] - 1)
        return self._offered(tensor, m)

    def all_reduce(self, tensor, op, m):
        self.sent = 2 * tensor.nbytes * (self.mesh[m] - 1) // self.mesh[m]
        return self._reduced(tensor, op, m)

    def all_to_all(self, pieces, m):
        self.sent = pieces[0].nbytes * (self.mesh[m] - 1)
        return self._offered(pieces, m)[:, self.rank[m]]

    def reduce_scatter(self, pieces, op, m):
        self.sent = pieces[0].nbytes * (self.mesh[m] - 1)
        return self._reduced(pieces, op, m)[self.rank[m]]


def assert_arrives(source, target, mesh, shape, pads=False):
    tensor = torch.arange(math.prod(shape), dtype=torch.float64).view(shape)
    parts = on_paper.scatter(tensor, source, mesh)
    steps = redistribution_steps(
        tuple(map(as_place, source)), tuple(map(as_place, target)), mesh, shape, pads
    )
    assert len(steps) <= 2 * len(mesh)
    for step in steps:
        offers = {}
        peers = {rank: Peers(offers, mesh, rank) for rank in parts}
        for _ in range(2 if step.communicates else 1):
            moved = {r: run_steps(parts[r], [step], shape, mesh, r, peers[r]) for r in parts}
        parts = moved
        assert step_bytes(step, shape, 8, mesh) == peers[(0,) * len(mesh)].sent
    torch.testing.assert_close(on_paper.assemble(parts, target, mesh, shape), tensor)


def is_defined(places, mesh, shape):
    """A maximum beside a sum has no one value, and the balancer cuts a dim alone and evenly."""
    ops = {place[1] for place in places if place[0] == "P"}
    if "max" in ops and len(ops) > 1:
        return False
    cuts = [(p[0], ranks) for p, ranks in zip(places, mesh, strict=True) if p[1:2] == (1,)]
    return all(len(cuts) == 1 and shape[1] % (2 * n) == 0 for kind, n in cuts if kind == "H")


@pytest.mark.parametrize(("mesh", "shape"), [((3,), (7, 2)), ((2, 2), (8, 3))], ids=str)
def test_every_pair_moves_the_right_values(mesh, shape):
    placements = list(itertools.product(PLACES, repeat=len(mesh)))
    for source, target in itertools.product(placements, repeat=2):
        assert_arrives(source, target, mesh, shape)


def test_router_ends_for_every_pair_on_three_mesh_dims():
    placements = list(itertools.product(map(as_place, PLACES[:1] + PLACES[2:]), repeat=3))
    for source, target in itertools.product(placements, repeat=2):
        steps = redistribution_steps(source, target, (2, 2, 2), (8, 8))
        assert len(steps) <= 6


def random_case(rng):
    while True:
        mesh = tuple(rng.choice([1, 2, 2, 2, 2, 3]) for _ in range(rng.choice([2, 3, 3, 4, 4])))
        ranks = math.prod(mesh)
        shape = tuple(rng.choice([2 * ranks, 2 * ranks, ranks, rng.randrange(20)]) for _ in "ab")
        sides = [tuple(rng.choice(3 * PLACES + RARE) for _ in mesh) for _ in "ab"]
        if ranks <= 24 and all(is_defined(side, mesh, shape) for side in sides):
            return *sides, mesh, shape, rng.random() < 0.2


def test_seeded_pairs_on_up_to_four_mesh_dims(seeds):
    for seed in seeds(150):
        case = random_case(random.Random(seed))
        try:
            assert_arrives(*case)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {case}") from error
