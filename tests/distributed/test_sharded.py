"""Functions under `sharded` against themselves on whole tensors, where they run unchanged."""

import itertools

import pytest
import torch
from support.calls import leaf
from support.placing import P, R, S, assert_values, place, strided, torch_before
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

import npu_sharding
from devtools.wire import Wire
from npu_sharding import Body, ShardingError, debug, sharded
from npu_sharding._adapter.redistribution import redistribute
from npu_sharding._notation.rules import REPLICATE
from npu_sharding.testing import assert_matches_whole


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        assert type(x) is not DTensor
        ctx.save_for_backward(x, w)
        return x * w.sin()

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w.sin(), (dy * x).sum(0) * w.cos()


def scale_and_more():
    @sharded(
        "x: b d, w: d -> y: b d, total: d | sum b, z: d | same b",
        split="b d",
        linear="x -> y total",
    )
    def function(x, w):
        y = Scale.apply(x, w)
        return y, y.sum(0), w.square()

    return function


def softmax_by_parts(part, x, w):
    top = part.all_reduce(x.amax(1, keepdim=True), "d", "max")
    total = part.all_reduce((x - top).exp().sum(1, keepdim=True), "d")
    return (x - top).exp() / total * w, (total.log() * top)[:, 0]


def softmax_and_more():
    body = Body(softmax_by_parts, split="d")

    @sharded("x: b d, w: b 1 -> y: b d, z: b | same d", split="b", body=body)
    def function(x, w):
        top = x.amax(1)
        return x.softmax(1) * w, (x.logsumexp(1) - top) * top

    return function


@pytest.mark.parametrize("rows", [6, 2], ids=["uneven", "empty"])
def test_every_placement_with_sum_and_same_outputs(mesh, rows):
    function = scale_and_more()
    for x, w in itertools.product([R, S(0), S(1), P, Partial("avg")], [R, S(0), P]):
        assert_matches_whole(function, place(mesh, leaf(rows, 5), x), place(mesh, leaf(5), w))


def test_two_mesh_dims(make_mesh):
    mesh, function = make_mesh(2, 2), scale_and_more()
    for x in [(S(0), S(1)), (P, S(0)), (S(0), S(0)), (strided(0), S(0)), (S(1), P), (R, S(0))]:
        assert_matches_whole(function, place(mesh, leaf(8, 5), *x), place(mesh, leaf(5), S(0), R))


@pytest.mark.parametrize("width", [64, 3], ids=["full", "empty"])
def test_body_is_differentiated_through_its_all_reduces(mesh, width):
    x, w = place(mesh, leaf(1, width), S(1)), place(mesh, leaf(1, 1))
    y, _ = assert_matches_whole(softmax_and_more(), x, w)
    assert width == 3 or y.placements == (S(1),)


def test_maximum_over_a_split_dim(mesh):
    @sharded("x: b d -> y: d | max b", split="b")
    def top(x):
        return x.amax(0)

    assert assert_matches_whole(top, place(mesh, leaf(5, 3), S(0))).placements == (Partial("max"),)


def test_ranks_that_hold_a_maximum_share_its_gradient_equally(mesh):
    x = place(mesh, torch.tensor([5.0, 5, 5, 0, 0, 0, 0, 0], requires_grad=True), S(0))
    top = sharded("x: b -> y: | max b", split="b")(lambda x: x.amax())(x)
    top.backward(place(mesh, torch.tensor(1.0)))
    assert_values(x.grad, [0.25, 0.25, 0.5, 0, 0, 0, 0, 0])


def test_lists_sizes_and_absent_tensors(mesh):
    @sharded("xs: b (n d), bias?: n -> ys: b n, count", split="n", sizes={"heads": "n"})
    def means(xs: list[Tensor], heads, *, bias=None) -> tuple[list[Tensor], int]:
        ys = [x.unflatten(1, (heads, -1)).mean(2) for x in xs]
        return [y if bias is None else y * bias for y in ys], len(xs)

    xs = [place(mesh, leaf(3, 8), p) for p in (S(1), R)]
    for bias in (None, place(mesh, leaf(4))):
        ys, count = assert_matches_whole(means, xs, 4, bias=bias)
        assert (ys[1].placements, count) == ((S(1),), 2)


def test_plain_tensor_among_dtensors_gets_its_whole_gradient(mesh):
    x, w = torch.randn(6, 5), leaf(5)
    with implicit_replication():
        scale_and_more()(place(mesh, x, S(0)), w)[0].sum().backward()
    assert_values(w.grad, x.sum(0) * w.detach().cos())


def test_traffic_counts_both_directions_as_they_are_on_the_wire(mesh):
    @sharded("x: b d -> y: b d", split="b")
    def softmax(x):
        return x.softmax(1)

    for function in (softmax, lambda x: redistribute(x, (REPLICATE,), "op", "x")):
        x = place(mesh, leaf(8, 8), S(1))
        with debug.traffic() as totals, Wire() as wire:
            y = function(x)
            forward = totals.total
            y.backward(y.detach())
        assert totals.total == wire.bytes > 0
        assert x.grad.placements == (S(1),)
        assert totals.total == (2 * forward if function is softmax else forward)
    y, grad = softmax(place(mesh, leaf(8, 8), S(0))), place(mesh, torch.ones(8, 8), S(1))
    with debug.strict(), pytest.raises(ShardingError, match="all-to-all of the gradient"):
        y.backward(grad)


def test_redistribution_has_the_identitys_gradient(mesh):
    for placement in (S(0), P):
        x = place(mesh, leaf(5, 3), placement)
        y = redistribute(x, (REPLICATE,), "op", "x")
        assert y.placements == (R,)
        y.backward(place(mesh, weights := torch.randn(5, 3), P))
        assert_values(y, x.full_tensor().detach())
        assert_values(x.grad, weights)


def test_switches_and_explain(mesh, tmp_path):
    function = scale_and_more()
    x, w = place(mesh, leaf(6, 5), S(0)), place(mesh, leaf(5))
    assert npu_sharding.explain(function, x, w).rules == ["split b"]
    with debug.fallback(function):
        assert assert_matches_whole(function, x, w)[0].placements == (R,)
    with debug.check_accuracy(tmp_path) as watch:
        function(x, w)
    assert watch.counts == {"PASS": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(mesh, reentrant):
    function = scale_and_more()

    def recomputed(x, w):
        return checkpoint(lambda *t: function(*t)[0], x, w, use_reentrant=reentrant)

    whole = leaf(6, 5), leaf(5)
    x, w = (place(mesh, t, S(0)) for t in whole)
    for args in (whole, (x, w)):
        recomputed(*args).square().sum().backward()
    assert_values(x.grad, whole[0].grad)
    assert_values(w.grad, whole[1].grad)


@pytest.mark.parametrize(
    ("make", "shapes", "placements"),
    [
        (scale_and_more, [(8, 5), (5,)], [S(0), S(0)]),
        (scale_and_more, [(2, 5), (5,)], [S(0), R]),
        (softmax_and_more, [(1, 64), (1, 1)], [S(1), R]),
    ],
    ids=["kernel", "empty", "body"],
)
def test_full_graph(mesh, make, shapes, placements):
    torch.compiler.reset()
    function = make()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    args = [place(mesh, leaf(*shape), p) for shape, p in zip(shapes, placements, strict=True)]
    assert_matches_whole(lambda *t: (compiled if type(t[0]) is DTensor else function)(*t), *args)


def test_compiled_function_gets_local_sizes_and_follows_a_new_spec(mesh):
    torch.compiler.reset()
    pattern, sizes = "x: b (n d) -> y: b n", {"heads": "n"}

    @sharded(pattern, split="n", sizes=sizes)
    def means(x, heads):
        return x.view(len(x), heads, -1).mean(2)

    compiled, x = torch.compile(means, backend="aot_eager", fullgraph=True), torch.randn(3, 8)
    for placement in (S(1), R):
        y = compiled(place(mesh, x, S(1)), 4)
        assert y.placements == (placement,)
        assert_values(y, x.view(3, 4, 2).mean(2))
        npu_sharding.spec(means, pattern, sizes=sizes)


def with_a_graph_break():
    @sharded("x: b d, w: d -> y: b d", split="b")
    def function(x, w):
        y = Scale.apply(x, w)
        torch._dynamo.graph_break()
        return y.softmax(1)

    return function


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (with_a_graph_break, {"backend": "aot_eager"}),
        (scale_and_more, {"backend": "eager", "fullgraph": True}),
        pytest.param(
            scale_and_more,
            {"backend": "aot_eager", "fullgraph": True, "dynamic": True},
            marks=pytest.mark.skipif(torch_before("2.13"), reason="DTensor's own ops fail too"),
        ),
    ],
    ids=["break", "eager", "dynamic"],
)
def test_other_ways_to_compile(make_mesh, make, options):
    torch.compiler.reset()
    mesh, function = make_mesh(timeout=240), make()
    compiled = torch.compile(lambda x, w: function(x * 2, w), **options)

    def call(x, w):
        return compiled(x, w) if type(x) is DTensor else function(x * 2, w)

    for rows in (8, 12) if "dynamic" in options else (8,):
        assert_matches_whole(call, place(mesh, leaf(rows, 4), S(0)), place(mesh, leaf(4), S(0)))


def test_inference_mode_and_items_that_lie_each_in_its_own_way(mesh):
    @sharded("each xs: *b -> each ys: *b", split="b")
    def squares(xs):
        return [x.square() for x in xs]

    xs = [place(mesh, leaf(2, 5), p) for p in (S(0), S(1), R)]
    assert [y.placements for y in assert_matches_whole(squares, xs)] == [x.placements for x in xs]
    with torch.inference_mode():
        assert_values(squares([place(mesh, torch.full([5], 3.0), S(0))])[0], 9)
