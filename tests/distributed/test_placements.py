"""Every op on every placement, forward and backward, on kernels as strict as the device's."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from support.calls import (
    CALLS,
    MAIN_CALLS,
    accepted_placements,
    chip_of_call,
    communicates,
    is_refused_by_chip,
    transposes_an_input,
    usual_placements,
)
from support.device_kernels import device_kernels
from support.marks import only_with_full
from support.placing import P, place, strided, torch_before
from torch.distributed.tensor import DTensor, Partial
from torch.utils._pytree import tree_map_only

from npu_sharding._tools.watch.diagnosis import gather
from npu_sharding.testing import assert_matches_whole


class PlacedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, placements):
        ctx.placements = placements
        return output.detach()

    @staticmethod
    def backward(ctx, grad):
        return place(grad.device_mesh, gather(grad), *ctx.placements), None


def any_placements(tensor, mesh, rng, exotic):
    choices = usual_placements(tensor)
    if exotic:
        choices += [strided(dim, rng.choice([2, 3])) for dim in range(tensor.ndim)]
        if P in choices:  # one kind for a tensor: a mix of max and sum is refused
            choices = [c for c in choices if c != P] + [
                Partial(rng.choice(["sum", "avg", "max", "min"]))
            ] * 2
    return [rng.choice(choices) for _ in range(mesh.ndim)]


def place_exactly(mesh, tensor, placements):
    """Place a tensor so that the terms of a partial sum add up without rounding, in any order.

    Otherwise the two calls that are compared get different inputs: `assert_matches_whole` adds
    16-bit terms in fp32, and a collective rounds after each. Attention's backward op subtracts
    nearly equal products, which magnifies that last bit, and a cast makes 9 or 8 of it.
    """
    placed = place(mesh, tensor, *placements)
    summed_mesh_dims = [i for i, p in enumerate(placements) if p in (P, Partial("avg"))]
    if not summed_mesh_dims:
        return placed
    with torch.no_grad():
        term = placed.to_local()
        bound = term.float().abs().contiguous()  # no sum of some of the terms is larger
        for mesh_dim in summed_mesh_dims:
            dist.all_reduce(bound, group=mesh.get_group(mesh_dim))
        # The dtype holds each multiple of `step` up to twice the bound.
        step = torch.finfo(term.dtype).eps * 2.0 ** bound.frexp().exponent
        term.copy_((term / step).round() * step)
    return placed


def run(name, mesh, combinations, rng, dtype=torch.float32):
    if is_refused_by_chip(name):
        pytest.skip("the run's chip refuses this call")
    function, make = CALLS[name]

    def with_placed_gradients(*tensors):
        def placed(output):
            if not output.requires_grad:
                return output
            return PlacedGradient.apply(output, any_placements(output, mesh, rng, exotic=False))

        return tree_map_only(DTensor, placed, function(*tensors))

    tensors = make(dtype)
    with device_kernels(is_950="dropping" not in name, chip=chip_of_call(name)):
        for placements in combinations(tensors):
            placements = accepted_placements(name, placements)
            args = [place_exactly(mesh, t, p) for t, p in zip(tensors, placements, strict=True)]
            try:
                assert_matches_whole(with_placed_gradients, *args)
            except AssertionError as error:
                raise AssertionError(f"{name} on {placements}") from error


def count_for(config, *, quick, usual, full):
    if config.getoption("quick"):
        return quick
    return full if config.getoption("full") else usual


@pytest.mark.parametrize("name", [name for name in CALLS if not communicates(name)])
def test_on_one_mesh_dim(mesh, name, pytestconfig):
    """A seeded few of all combinations of Replicate, Shard and Partial."""
    rng = random.Random(name)
    if name in MAIN_CALLS:
        count = count_for(pytestconfig, quick=2, usual=3, full=24 if "," in name else 220)
    else:
        count = count_for(pytestconfig, quick=1, usual=1, full=24)

    def combinations(tensors):
        choices = [usual_placements(tensor) for tensor in tensors]
        return [[[p] for p in row] for row in distinct_rows(choices, count, rng)]

    run(name, mesh, combinations, rng)


def distinct_rows(choices, count, rng):
    """Draw rows of the product of `choices`, which can be too large to list."""
    count = min(count, math.prod(map(len, choices)))
    rows = []
    while len(rows) < count:
        row = [rng.choice(column) for column in choices]
        if row not in rows:
            rows.append(row)
    return rows


def run_random_placements(name, mesh, dtype, count):
    """Every other combination may have strided shards, and partials other than sums."""
    rng = random.Random(f"{name}{mesh.shape}{dtype}")
    # Before torch 2.13, transposing a DTensor loses the split factors of its shards.
    takes_exotic = not (transposes_an_input(name) and torch_before("2.13"))

    def combinations(tensors):
        for n in range(count):
            exotic = takes_exotic and n % 2 == 0
            yield [any_placements(tensor, mesh, rng, exotic) for tensor in tensors]

    run(name, mesh, combinations, rng, dtype)


@pytest.mark.parametrize(
    "name", [name if name in MAIN_CALLS else only_with_full(name) for name in CALLS]
)
def test_on_two_mesh_dims(make_mesh, name, pytestconfig):
    count = count_for(pytestconfig, quick=1, usual=2, full=12)
    run_random_placements(name, make_mesh(2, 2), torch.float32, count)


OTHER_SETTINGS = {
    "bf16": ((2, 2), torch.bfloat16),
    "fp16": ((4,), torch.float16),
    "3 mesh dims": ((2, 1, 2), torch.float32),
    "4 mesh dims": ((1, 2, 2, 1), torch.float32),
}


def calls_and_settings():
    """Each main call gets one setting, and keeps it when ops are added. --full gives all to all."""
    for name in CALLS:
        settings = [s for s, (shape, _) in OTHER_SETTINGS.items() if 2 in shape]
        if not communicates(name):
            settings = list(OTHER_SETTINGS)
        usual = random.Random(name).choice(settings) if name in MAIN_CALLS else None
        for setting in settings:
            yield (name, setting) if setting == usual else only_with_full(name, setting)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "setting"), list(calls_and_settings()))
def test_in_16_bits_or_on_more_mesh_dims(make_mesh, name, setting, pytestconfig):
    shape, dtype = OTHER_SETTINGS[setting]
    count = count_for(pytestconfig, quick=1, usual=1, full=3)
    run_random_placements(name, make_mesh(*shape), dtype, count)
