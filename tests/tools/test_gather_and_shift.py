"""`check` and `explain` on bodies that gather, shift or take a process group; and their routes."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.calls import leaf
from torch.distributed.tensor import Shard

from devtools.fake_mesh import fake_mesh, placed
from examples.halo_and_scan import causal_convolution, linear_scan
from npu_sharding import Body, SpecError, check, explain, sharded
from npu_sharding._planning.neighbours import ShardOrder, hops


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(-5, 5), st.randoms())
def test_hops_deliver_each_ranks_row_in_any_order_of_shards(sizes, by, rng):
    positions = list(itertools.product(*map(range, sizes)))
    rng.shuffle(positions)
    order = ShardOrder(tuple(range(len(sizes))), tuple(sizes), tuple(positions))
    held = {position: [index] for index, position in enumerate(positions)}
    steps = list(zip(*(hops(order, position, by) for position in positions), strict=True))
    for step in steps:
        axis, in_flight, leaving = step[0].mesh_dim, {}, []
        for sender, hop in zip(positions, step, strict=True):
            rows = iter(held[sender][row] for row in hop.rows)
            for to, count in enumerate(hop.send):
                in_flight[sender, to] = [next(rows) for _ in range(count)]
            leaving.append(sum(hop.send) - hop.send[sender[axis]])
        assert {hop.most_sent for hop in step} == {max(leaving)}
        for own, hop in zip(positions, step, strict=True):
            senders = [(*own[:axis], i, *own[axis + 1 :]) for i in range(sizes[axis])]
            arriving = [in_flight[sender, own[axis]] for sender in senders]
            assert list(map(len, arriving)) == hop.receive
            held[own] = list(itertools.chain(*arriving))
    if not steps:
        assert by == 0 or abs(by) >= len(positions)
        return
    expected = [[i - by] if 0 <= i - by < len(positions) else [] for i in range(len(positions))]
    assert [held[position] for position in positions] == expected


@pytest.mark.parametrize("shape", [(2,), (8,), (64,), (8, 8)], ids=str)
@pytest.mark.parametrize("length", [8192, 65536])
def test_bytes_grow_with_neither_the_length_nor_the_halos_ranks(shape, length):
    ranks, row = math.prod(shape), 2 * 128
    with fake_mesh(*shape) as mesh:
        shard = torch.empty(1, length // ranks, 128, dtype=torch.bfloat16)
        x = placed(mesh, shard, [Shard(1)] * len(shape))
        halo = explain(causal_convolution, x, placed(mesh, shard.new_empty(128, 4)))
        carry = explain(linear_scan, x, x)
    assert halo.bytes == 3 * row * len(shape)
    assert "shift of (body) on mesh dim 0: 768 bytes" in str(halo)
    assert carry.bytes == 2 * row * (ranks - 1)


def test_the_example_passes_check():
    """Four tokens on 2 x 3 ranks leave empty shards between the others."""
    for report in (
        check(causal_convolution, leaf(2, 4, 3), leaf(3, 2)),
        check(linear_scan, torch.rand(2, 4, 3, requires_grad=True), leaf(2, 4, 3)),
    ):
        assert report.ok, report
        assert report.gradient_cases > 0


def scan_with(body, **options):
    function = sharded("x: b s d -> y: b s d", body=Body(body, split="s", **options))
    return function(lambda x: x.cumsum(1))


def of_the_last_rank_only(part, x):
    return x.cumsum(1) + part.shift(x.sum(1, True), "s")


def without_gradient(part, x):
    return x.cumsum(1) + part.all_gather(x.sum(1, True).detach(), "s")[: part.index("s")].sum(0)


def of_unequal_shapes(part, x):
    return x.cumsum(1) + part.all_gather(x, "s")[: part.index("s")].sum((0, 2))[:, None]


def by_own_index(part, x):
    return x.cumsum(1) + part.shift(x.sum(1, True), "s", part.index("s") + 1)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (of_the_last_rank_only, "is wrong on a mesh of 4"),
        (without_gradient, "the gradient of x"),
        (of_unequal_shapes, "would hang"),
        (by_own_index, "would hang"),
    ],
)
def test_check_finds_a_wrong_body(body, words):
    assert words in str(check(scan_with(body), leaf(2, 6, 3)))


def test_a_shift_by_a_float_is_refused():
    report = check(scan_with(lambda part, x: part.shift(x, "s", 0.5)), leaf(2, 6, 3))
    assert f"{SpecError.__name__}: a body cannot shift by 0.5" in str(report)


def test_declared_all_reduces_leave_a_gather_to_be_measured_or_noted():
    def body(part, x):
        total = part.all_reduce(x.sum(1, True), "s")
        later = part.all_gather(x.sum(1, True), "s")[part.index("s") :].sum(0)
        return x.cumsum(1) + total - later

    def reads_values(part, x):
        return body(part, x + 0 * x.isnan().sum().item())

    for function, is_noted in ((body, False), (reads_values, True)):
        report = check(scan_with(function, all_reduces={"s": "b d"}), leaf(2, 6, 3))
        assert report.ok, report
        assert ("lack what it gathers and shifts" in str(report)) == is_noted


@pytest.mark.parametrize("split", ["b", ""])
def test_check_says_that_it_could_not_simulate_a_group(split):
    body = Body(lambda part, x: x + part.group("s").rank(), split="s", all_reduces={"s": "b d"})
    function = sharded("x: b s d -> y: b s d", split=split, body=body)(lambda x: x.cumsum(1))
    report = check(function, leaf(2, 6, 3))
    assert "'split s (body)' of " in str(report)
    assert "could not be simulated: its body gives a process group to a kernel" in str(report)
    assert report.ok == bool(split)
    assert ("all of its rules need real ranks" in str(report)) != bool(split)
