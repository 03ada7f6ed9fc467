"""How the time to plan grows with the ranks, and with the length of a list.

python -m benchmarks.planning
"""

import gc
import itertools
import random
import statistics
import time
from collections import defaultdict

import torch
from torch.distributed.tensor import Shard

import npu_sharding
from benchmarks.tables import table, verdict
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import handler, registry
from npu_sharding._notation.signature import Arguments

npu = torch.ops.npu
TOKENS_PER_RANK, DOCUMENTS_PER_RANK, HEADS, KEY_HEADS = 4096, 4, 32, 8
#: For a number of ranks, the most milliseconds that a step may take.
TARGETS = {64: 5, 512: None, 2048: 100}
LIST_TARGET = 12


def document_ends(ranks, rng, are_aligned):
    """Aligned documents end where the shards do."""
    tokens = ranks * TOKENS_PER_RANK
    ends = set(rng.sample(range(1, tokens), ranks * (DOCUMENTS_PER_RANK - are_aligned)))
    step = TOKENS_PER_RANK if are_aligned else tokens
    return sorted(ends | set(range(step, tokens + 1, step)))


def planning_seconds(op, arguments: Arguments):
    start = time.perf_counter()
    prepared = handler.prepare(registry.entries[op.default], (), arguments, cached=True)
    return time.perf_counter() - start, prepared.plan


def packed_step(mesh, ends):
    """Return the seconds to plan attention and its backward op, and the forward op's rule."""

    def by_tokens(*shape, dtype=torch.bfloat16):
        local = torch.empty(TOKENS_PER_RANK, *shape, dtype=dtype, device="meta")
        return placed(mesh, local, [Shard(0)])

    query, key = by_tokens(HEADS, 128), by_tokens(KEY_HEADS, 128)
    statistic = by_tokens(HEADS, 8, dtype=torch.float32)
    call = {
        "query": query.requires_grad_(),
        "key": key.requires_grad_(),
        "value": key,
        "head_num": HEADS,
        "input_layout": "TND",
        "atten_mask": torch.empty(2048, 2048, dtype=torch.bool, device="meta"),
        "actual_seq_qlen": ends,
        "actual_seq_kvlen": ends,
        "sparse_mode": 3,
    }
    saved = {"dy": query, "attention_in": query, "softmax_max": statistic, "softmax_sum": statistic}
    forward, plan = planning_seconds(npu.npu_fusion_attention, call)
    backward, _ = planning_seconds(npu.npu_fusion_attention_grad, call | saved)
    return forward + backward, plan.rules[0].name


def packed_documents(turns=7, steps=9):
    """The cases take turns, so that a busy moment of the machine hits few of each one's steps."""
    rng, measured = random.Random(0), defaultdict(list)
    for _, ranks, are_aligned in itertools.product(range(turns), TARGETS, (False, True)):
        with fake_mesh(ranks) as mesh:
            for _ in range(steps):
                ends = document_ends(ranks, rng, are_aligned)
                measured[ranks, are_aligned].append(packed_step(mesh, ends))
    for (ranks, are_aligned), of_case in measured.items():
        milliseconds = statistics.median(seconds for seconds, _ in of_case) * 1e3
        documents = "end with the shards" if are_aligned else "end anywhere"
        yield ranks, documents, of_case[0][1], milliseconds, verdict(milliseconds, TARGETS[ranks])


@torch.library.custom_op("benchmarks::scale_each", mutates_args=())
def scale_each(xs: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
    return [x * factor for x in xs]


@torch.library.custom_op("benchmarks::step_each", mutates_args=["xs"])
def step_each(xs: list[torch.Tensor], grads: list[torch.Tensor], factor: float) -> None:
    torch._foreach_add_(xs, grads, alpha=factor)


scale_each.register_fake(lambda xs, factor: [torch.empty_like(x) for x in xs])
npu_sharding.spec(scale_each, "each xs: *p -> each ys: *p", split="p")
npu_sharding.spec(step_each, "each xs: *p, each grads: *p ->", split="p")
_factors = itertools.count(2.0)


@npu_sharding.sharded("each xs: *p -> each ys: *p", split="p")
def scale_in_python(xs: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
    return [x * factor for x in xs]


def list_seconds(mesh, length):
    """Return the seconds of each op's first call and of a later one. One gradient in ten moves."""
    xs = [placed(mesh, torch.ones(1 + n % 7, 8), [Shard(0)]) for n in range(length)]
    grads = [x if n % 10 else x.redistribute(placements=[Shard(1)]) for n, x in enumerate(xs)]
    seconds, factor = [], next(_factors)
    for op, *args in ((scale_each, xs), (step_each, xs, grads), (scale_in_python, xs)):
        for _ in ("first", "later"):
            gc.collect()  # or a collection of all of torch's objects falls on one of the calls
            start = time.perf_counter()
            op(*args, factor)
            seconds.append(time.perf_counter() - start)
    return seconds


def lists(turns=3):
    """Each turn has other lengths, so that no cache knows its calls."""
    with fake_mesh(4) as mesh:
        list_seconds(mesh, 20)
        short, long = ([list_seconds(mesh, n + turn) for turn in range(turns)] for n in (300, 3000))
    ops = "an op that returns a list", "an op in place", "a `sharded` function"
    names = itertools.product(ops, ("first", "later"))
    for i, (op, call) in enumerate(names):
        of_short, of_long = (min(turn[i] for turn in times) for times in (short, long))
        ratio = of_long / of_short
        yield op, call, of_short * 1e3, of_long * 1e3, ratio, verdict(ratio, LIST_TARGET)


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = ["ranks", "documents", "rule", "ms", "target"]
    table("Planning attention on new packed documents, both passes", header, packed_documents())
    header = ["op", "call", "300 items, ms", "3,000 items, ms", "ratio", "target"]
    table("A call on lists marked `each`", header, lists())
