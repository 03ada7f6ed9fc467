"""Bodies that gather, shift, or give a process group to a kernel, on real ranks."""

import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from support.calls import leaf
from support.generated import HAS_BALANCER, Given, outcome
from support.marks import only_with_full
from support.placing import R, S, assert_values, compiled_on_dtensors, place, strided, torch_before
from torch import Tensor

import npu_sharding
from devtools.manual import code_blocks
from devtools.wire import Wire
from examples import halo_and_scan
from examples.halo_and_scan import causal_convolution, linear_scan
from npu_sharding import Body, ShardingError, debug, sharded
from npu_sharding.testing import assert_matches_whole

CAN_ORDER_A_GROUP = "sort_ranks" in inspect.signature(dist.new_group).parameters
#: The mesh, the placements of dim 0, its size, and each rank's index, on paper.
ORDERS = {
    "one mesh dim": ((4,), [S(0)], 7, [0, 1, 2, 3]),
    "last empty": ((4,), [S(0)], 3, [0, 1, 2, 3]),
    "nested": ((2, 2), [S(0), S(0)], 9, [0, 1, 2, 3]),
    "nested, with empty shards between": ((2, 2), [S(0), S(0)], 2, [0, 2, 1, 3]),
    "within a later mesh dim": ((2, 2), [strided(0), S(0)], 8, [0, 2, 1, 3]),
    "two groups": ((2, 2), [S(0), R], 5, [0, 0, 1, 1]),
}


@pytest.mark.parametrize("name", ORDERS)
def test_ranks_are_in_the_order_of_their_shards(make_mesh, name):
    shape, placements, size, indices = ORDERS[name]
    mesh, seen = make_mesh(*shape), {}

    def body(part, x):
        number = x.new_full((2,), 10 + part.index("s"), dtype=torch.int32)
        seen["gathered"] = part.all_gather(number, "s")
        seen["shifted"] = [part.shift(number, "s", by) for by in range(-4, 5)]
        seen["index"] = part.index("s")
        if indices == sorted(indices) or CAN_ORDER_A_GROUP:
            seen["group"] = part.group("s")
        else:
            with pytest.raises(ShardingError, match="which this torch cannot make"):
                part.group("s")
        return x.clone()

    options = {"split": "s", "strided": True, "empty": True}
    function = sharded("x: s -> y: s", body=Body(body, **options))(lambda x: x.clone())
    function(place(mesh, torch.ones(size), *placements))

    index, ranks = indices[dist.get_rank()], max(indices) + 1
    assert seen["index"] == index
    if group := seen.get("group"):
        assert (dist.get_rank(group), dist.get_world_size(group)) == (index, ranks)
    assert seen["gathered"].tolist() == [[10 + i] * 2 for i in range(ranks)]
    expected = [10 + index - by if 0 <= index - by < ranks else 0 for by in range(-4, 5)]
    assert [shifted.tolist() for shifted in seen["shifted"]] == [[n, n] for n in expected]


def convolution_on_paper(x, weight):
    width = weight.shape[1]
    padded = torch.cat((x.new_zeros(len(x), width - 1, x.shape[2]), x), 1)
    return (sum(padded[:, i : i + x.shape[1]] * weight[:, i] for i in range(width)),)


def scan_on_paper(decay, x):
    steps = zip(decay.unbind(1), x.unbind(1), strict=True)
    states = itertools.accumulate(steps, lambda h, step: step[0] * h + step[1], initial=0)
    return (torch.stack(list(states)[1:], 1),)


def as_tuple(function):
    return lambda *args: (function(*args),)


def example_cases(placements, length, width=3, channels=1):
    """With one channel and a batch of one, only the body can divide the work."""
    x, decay = (Given(leaf(1, length, channels), placements, (1,)) for _ in range(2))
    weight = Given(leaf(channels, width), [R] * len(placements))
    yield causal_convolution, convolution_on_paper, [x, weight]
    yield linear_scan, scan_on_paper, [decay, x]


#: The mesh, the length and the convolution's width: even, with a short shard, and an empty one.
SEQUENCES = [((4,), 16, 4), ((4,), 10, 4), ((4,), 6, 3), ((2, 2), 14, 4)]


@pytest.mark.parametrize(("shape", "length", "width"), SEQUENCES, ids=str)
def test_halo_and_carry_give_the_whole_calls_results(make_mesh, shape, length, width, rng):
    mesh, placements = make_mesh(*shape), [S(1)] * len(shape)
    for function, formula, inputs in example_cases(placements, length, width):
        args = [place(mesh, given.whole, *given.placements) for given in inputs]
        assert npu_sharding.explain(function, *args).rules == ["split s (body)"] * len(shape)
        assert outcome(rng, mesh, as_tuple(function), formula, inputs, [(1,)]) == "right"


def test_a_shard_shorter_than_the_halo_takes_another_plan(mesh, rng):
    (function, formula, inputs), _ = example_cases([S(1)], 8, width=4)
    assert outcome(rng, mesh, as_tuple(function), formula, inputs, [(1,)]) == "right"


@pytest.mark.skipif(not HAS_BALANCER, reason="torch has no such balancer yet")
def test_under_the_balancer_they_trade_the_sequence_for_channels(mesh, rng):
    for function, formula, inputs in example_cases([S(1)], 16, channels=4):
        call = as_tuple(function)
        assert outcome(rng, mesh, call, formula, inputs, [(1,)], (True, True)) == "right"


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_planned_counted_and_sent_bytes_are_those_on_paper(make_mesh, shape):
    mesh, row = make_mesh(*shape), 5 * 4
    for length in (16, 64):
        convolution, scan = example_cases([S(1)] * len(shape), length, width=4, channels=5)
        on_paper = 3 * row * len(shape), 2 * row * 3
        for (function, _, inputs), expected in zip((convolution, scan), on_paper, strict=True):
            args = [place(mesh, given.whole, *given.placements) for given in inputs]
            with debug.traffic() as traffic, Wire() as wire:
                y = function(*args)
                y.backward(y.detach())
            assert npu_sharding.explain(function, *args).bytes == expected
            assert wire.bytes <= traffic.total == 2 * expected
            with debug.strict(), pytest.raises(ShardingError, match=r"(shift|gather) of \(body\)"):
                function(*args)


def test_the_example_prints_what_the_manual_shows(mesh, capsys):
    halo_and_scan.main(mesh)
    (shown,) = code_blocks("docs/context.md", "text")
    assert capsys.readouterr().out == ("" if dist.get_rank() else shown)


def plus_earlier_rows_of_shard(part, x):
    y = plus_earlier_rows(x)
    last, totals = part.shift(x[-1, 0], "s"), part.all_gather(x.sum(), "s")
    for rank in range(part.index("s")):
        y = y + totals[rank]
    return torch.cat((y[:1] + last, y[1:])) if part.index("s") else y


@sharded("x: s d -> y: s d", body=Body(plus_earlier_rows_of_shard, split="s"))
def plus_earlier_rows(x):
    """Add to each row the first value of the row before it, and all values of all before it."""
    earlier = torch.cat((x.new_zeros(1), x[:-1, 0] + x[:-1].sum(1).cumsum(0)))
    return x + earlier[:, None]


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", only_with_full("eager"), only_with_full("inductor")]
)
def test_ranks_skip_empty_shards_and_keep_the_collectives_that_they_ignore(make_mesh, backend):
    """Two rows lie on the first rank and the third. The first reads nothing of what it gets."""
    if backend and torch_before("2.13"):
        pytest.skip("it cannot compile uneven DTensors")
    x = place(make_mesh(2, 2, timeout=240), leaf(2, 64), S(0), S(0))
    function = compiled_on_dtensors(plus_earlier_rows, backend) if backend else plus_earlier_rows
    assert assert_matches_whole(function, x).placements == x.placements


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_example_compiles(make_mesh, backend):
    mesh = make_mesh(timeout=240)
    args = place(mesh, leaf(1, 16, 1), S(1)), place(mesh, leaf(1, 3))

    def both(x, weight):
        return linear_scan(x.sigmoid(), causal_convolution(x, weight))

    assert_matches_whole(compiled_on_dtensors(both, backend), *args)


def test_a_rank_may_pass_a_constant_where_the_others_pass_a_gradient(mesh):
    def body(part, x):
        first = x[:1] if part.index("s") == 0 else x.new_zeros(1)
        return x * part.all_gather(first, "s")[0] + part.shift(first, "s", 3)

    def function(x):
        return x * x[0] + x[0] * (torch.arange(8) >= 6)

    function = sharded("x: s -> y: s", body=Body(body, split="s"))(function)
    assert_matches_whole(function, place(mesh, leaf(8), S(0)))


@pytest.mark.parametrize("method", ["all_gather", "shift"])
def test_a_move_inside_an_autograd_function_is_refused(mesh, method):
    class Moves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, part, x):
            return x + getattr(part, method)(x, "s").sum()

    body = Body(lambda part, x: Moves.apply(part, x), split="s")
    function = sharded("x: s -> y: s", body=body)(lambda x: x.clone())
    with pytest.raises(ShardingError, match=f"Call part.{method} between such functions"):
        function(place(mesh, leaf(8), S(0)))


# A registered op


@torch.library.custom_op("tests::running_sum", mutates_args=())
def running_sum(x: Tensor, backwards: bool) -> Tensor:
    values = x.flatten()
    return (values.flip(0).cumsum(0).flip(0) if backwards else values.cumsum(0)).view(x.shape)


running_sum.register_fake(lambda x, backwards: torch.empty_like(x))
running_sum.register_autograd(
    lambda ctx, grad: (running_sum(grad, not ctx.backwards), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backwards", inputs[1]),
)


def running_sum_of_shard(part, x, backwards):
    totals, index = part.all_gather(x.sum(), "s"), part.index("s")
    y = running_sum(x, backwards)
    for rank in range(index + 1, len(totals)) if backwards else range(index):
        y = y + totals[rank]
    return y


@pytest.mark.parametrize(("length", "compiles"), [(2, False), (7, False), (8, True)])
def test_an_ops_body_gathers_in_both_passes(make_mesh, length, compiles):
    npu_sharding.spec(running_sum, "x: s d -> y: s d", body=Body(running_sum_of_shard, split="s"))
    x = place(make_mesh(2, 2, timeout=240), leaf(length, 16), S(0), S(0))

    def function(x):
        return running_sum(x, False)

    y = assert_matches_whole(compiled_on_dtensors(function) if compiles else function, x)
    assert y.placements == x.placements


# A kernel that communicates by itself


class Centred(torch.autograd.Function):
    """x minus its mean over all ranks. Its derivative is the same map."""

    @staticmethod
    def forward(ctx, x, count, group):
        ctx.count, ctx.group = count, group
        total = x.sum(0)
        dist.all_reduce(total, group=group)
        return x - total / count

    @staticmethod
    def backward(ctx, grad):
        total = grad.sum(0)
        dist.all_reduce(total, group=ctx.group)
        return grad - total / ctx.count, None, None


def centred(body=lambda part, x: Centred.apply(x, part.size("s"), part.group("s")), **options):
    return sharded("x: s d -> y: s d", body=Body(body, split="s", **options))(
        lambda x: x - x.mean(0)
    )


@pytest.mark.parametrize("placements", [(S(0), R), (S(0), S(0))], ids=str)
def test_a_kernel_gets_the_group_and_its_declared_bytes_count(make_mesh, placements):
    function = centred(all_reduces={"s": "d"})
    x = place(make_mesh(2, 2), leaf(10, 3), *placements)
    assert assert_matches_whole(function, x).placements == placements
    with debug.traffic() as traffic:
        function(x)
    assert traffic.total == npu_sharding.explain(function, x).bytes == 12 * placements.count(S(0))
    assert not traffic.unknown.total()
    with debug.strict(), pytest.raises(ShardingError, match="would communicate"):
        function(x)


def test_a_kernel_without_declared_bytes_is_unknown_and_counts_as_sending(mesh):
    function, x = centred(), place(mesh, leaf(8, 3), S(0))
    assert "gives a process group to a kernel" in str(npu_sharding.explain(function, x))
    with debug.traffic() as traffic:
        function(x)
    assert traffic.unknown.total() == 1
    with debug.strict(), pytest.raises(ShardingError, match="would communicate"):
        function(x)


def test_a_kernel_with_a_group_gets_an_empty_shard_only_if_it_asks(mesh):
    x = place(mesh, leaf(3, 2), S(0))
    assert assert_matches_whole(centred(), x).placements == (R,)
    assert assert_matches_whole(centred(empty=True), x).placements == (S(0),)

    def reads_values_first(part, x):
        return Centred.apply(x + 0 * x.sum().item(), part.size("s"), part.group("s"))

    with pytest.raises(ShardingError, match="Give the body empty=True"):
        centred(reads_values_first)(x)


@pytest.mark.skipif(torch_before("2.13"), reason="it cannot trace a process group as an argument")
def test_compiled_body_gets_the_group(make_mesh):
    x = place(make_mesh(2, 2, timeout=240), leaf(8, 3), S(0), S(0))
    assert_matches_whole(compiled_on_dtensors(centred(all_reduces={"s": "d"})), x)


def test_a_new_group_is_made_although_the_ranks_are_in_different_groups(make_mesh, monkeypatch):
    """The group of the first rank alone changes the counts by which torch names a group."""
    mesh = make_mesh(2, 2)
    dist.new_group([0])
    monkeypatch.setattr("npu_sharding._adapter.internals.process_groups", list)  # none to reuse
    x = place(mesh, leaf(8, 3), S(0), S(0))
    assert assert_matches_whole(centred(all_reduces={"s": "d"}), x).placements == x.placements


def test_an_unmeasured_bodys_shift_is_counted_as_it_is_sent(mesh):
    def body(part, x):
        return torch.cat((part.shift(x[-1:], "s"), x[:-1])) + 0 * x.sum().item()

    function = sharded("x: s -> y: s", body=Body(body, split="s"))(lambda x: x.roll(1))
    with debug.traffic() as traffic:
        y = function(place(mesh, torch.arange(1.0, 9), S(0)))
    assert_values(y, range(8))
    assert traffic.total == 4
