"""Host time of a call with a new shape, on a fake process group, less that of the plain call."""

import ctypes
import itertools
import os
import statistics
import time
from collections import defaultdict

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._planning import redistribution, search

npu, R, P, S = torch.ops.npu, Replicate(), Partial(), Shard
# Counted for each op and mesh, to keep the kernels short: their noise would drown the host time.
_lengths = defaultdict(lambda: itertools.count(5))


def norm(mesh, length, placements):
    return [
        (
            npu.npu_rms_norm,
            placed(mesh, torch.ones(2, length, 8), placements),
            placed(mesh, torch.ones(8)),
        )
    ]


def rotary(mesh, length, placements):
    x = placed(mesh, torch.ones(2, length, 2, 8), placements)
    table = placed(mesh, torch.ones(1, length, 1, 8), [p if p == S(1) else R for p in placements])
    return [
        (npu.npu_rotary_mul, x, table, table),
        (npu.npu_rotary_mul_backward, x, x, table, table),
    ]


def permute(mesh, length, placements):
    ids = placed(mesh, torch.zeros(length, 2, dtype=torch.int32))
    return [(npu.npu_moe_token_permute, placed(mesh, torch.ones(length, 8), placements), ids)]


def seconds(calls):
    start = time.perf_counter()
    for op, *args in calls:
        op(*args)
    return time.perf_counter() - start


def plain(calls):
    return [(op, *(t.to_local() for t in args)) for op, *args in calls]


def new_shape(make, mesh, placements, tries, cold=False):
    times = []
    for _ in range(tries + 1):
        calls = make(mesh, next(_lengths[make, mesh.ndim]), placements)
        seconds(local := plain(calls))
        if cold:  # as if no call had had these placements
            redistribution._find_steps.cache_clear()
            search._options.cache_clear()
        times.append(seconds(calls) - seconds(local))
    return statistics.median(times[1:])


def beside_the_peer(measure, turns=31):
    """Take short turns, so that a busy moment hits both. Return the pair with the median ratio."""
    pairs = []
    for _ in range(turns):
        npu_sharding.disable()
        peer = measure()
        npu_sharding.enable()
        pairs.append((peer, measure()))
    return sorted(pairs, key=lambda pair: pair[1] / pair[0])[turns // 2]


def ratios():
    """Yield the name, the peer's seconds, ours, and the target for their ratio."""
    with fake_mesh(4) as mesh:
        for make in (norm, rotary, permute):
            yield (
                f"new shape, {make.__name__}",
                *beside_the_peer(lambda m=make: new_shape(m, mesh, [S(1)], 7)),
                0.1,
            )
    with fake_mesh(2, 2, 2, 2) as mesh:
        fits, moves = [S(0), S(0), S(1), S(2)], [S(0), P, S(1), S(2)]
        yield (
            "new shape, 2x2x2x2, rotary",
            *beside_the_peer(lambda: new_shape(rotary, mesh, fits, 5), turns=5),
            0.01,
        )
        yield (
            "first redistribution there",
            *beside_the_peer(lambda: new_shape(rotary, mesh, moves, 5, cold=True), turns=5),
            0.1,
        )


def planning(shape):
    """Return the seconds to plan a norm whose input is partial on every mesh dim."""
    with fake_mesh(*shape) as mesh:
        calls = [norm(mesh, 8192 + n, [P] * len(shape))[0] for n in range(15)]
        return statistics.median(seconds([(npu_sharding.explain, *call)]) for call in calls)


def cache_megabytes(shapes=100_000):
    """Return how far the resident memory grows, with and without the C allocator's free pages."""

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    trim = ctypes.CDLL(None).malloc_trim
    with fake_mesh(4) as mesh:
        trim(0)
        gamma, before = placed(mesh, torch.ones(1)), resident()
        for n in range(shapes):
            npu.npu_rms_norm(placed(mesh, torch.ones(1 + n // 316, 1 + n % 316, 1), [S(0)]), gamma)
        grown = resident() - before
        trim(0)
        return grown, resident() - before
