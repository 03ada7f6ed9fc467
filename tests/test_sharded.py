"""What `sharded` refuses, and how the tools take its functions. One process."""

import gc
import weakref

import pytest
import torch
from support.calls import leaf
from support.placing import S
from torch import Tensor

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import Body, ShardingError, SpecError, sharded
from npu_sharding._adapter import plan_cache, registry
from npu_sharding._tools.cli.listing import record_of
from npu_sharding._tools.names import entries_named

rowwise = sharded("x: b d -> y: b d", split="b")


@pytest.fixture
def x():
    with fake_mesh(2) as mesh:
        yield placed(mesh, leaf(2, 4), [S(0)]) * 1


def test_plain_tensors_pass_straight_through():
    x = torch.ones(3)
    assert rowwise(lambda x: x)(x) is x


def test_check_and_list_take_a_function():
    def normalise(x):
        return x.softmax(1)

    report = npu_sharding.check(rowwise(normalise), leaf(4, 6))
    assert report.ok, str(report)
    (entry,) = entries_named("normalise")
    assert record_of(entry)["rule"] == "npu_sharding"
    assert not npu_sharding.check(sharded("x: b d -> y: b d", split="d")(normalise), leaf(4, 6)).ok


def test_pattern_function_takes_the_tensors_from_annotations(x):
    @sharded(lambda dim: "x: b d -> y: b d" if dim == 1 else "x: d b -> y: d b", split="b")
    def softmax(x: Tensor, dim: int) -> Tensor:
        return x.softmax(dim)

    assert [softmax(x, dim).placements for dim in (1, 0)] == [(S(0),), (S(1),)]


def test_disable_hands_the_dtensors_to_the_function(x):
    function = rowwise(lambda x: x + x.shape[0] * 0 if x.shape[0] == 4 else x[:0])
    npu_sharding.disable()
    try:
        assert function(x).shape == (4, 4)
    finally:
        npu_sharding.enable()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda input: input, {}, "no tensor input 'x'"),
        (lambda *x: x, {}, "a name for each argument"),
        (lambda x: x, {"backward": abs}, "needs no backward="),
        (lambda x: x, {"spilt": "b"}, "Did you mean 'split'"),
        (torch.nn.ReLU(), {}, "takes a function"),
    ],
)
def test_faulty_spec_registers_nothing(function, options, message):
    before = len(registry.entries)
    with pytest.raises(SpecError, match=message):
        sharded("x: b d -> y: b d", **options)(function)
    assert len(registry.entries) == before


WEIGHT = leaf(4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * WEIGHT, "requires a gradient and is no argument"),
        (lambda x, w=WEIGHT: x * w, "'w' holds a tensor"),
        (lambda x: x.mul_(2), "writes to 'x'"),
        (lambda x: (x, x), "its pattern has 1 output"),
        (lambda x: x.T, "a shard of the output"),
    ],
)
def test_call_that_would_go_wrong_raises_each_time(x, function, message):
    function = rowwise(function)
    for _ in range(2):
        with pytest.raises((ShardingError, SpecError), match=message):
            function(x)


def test_all_reduce_hidden_from_autograd_raises(x):
    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, part, x):
            return part.all_reduce(x.sum(), "b")

    body = Body(lambda part, x: Total.apply(part, x), split="b")
    with pytest.raises(ShardingError, match="inside an autograd"):
        sharded("x: b d -> y: | same b", body=body)(lambda x: x.sum())(x)


def test_second_derivative_raises(x):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(rowwise(lambda x: x.sin())(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("written", ["input", "output"])
@pytest.mark.parametrize("saved", ["input", "output"])
def test_later_write_raises_just_where_backward_needs_the_tensor(x, saved, written):
    y = rowwise(lambda x: x.sin() if saved == "input" else x.exp())(x)
    (x if written == "input" else y).add_(1)
    if saved != written:
        y.sum().backward()
        return
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Scaled(torch.nn.Module):
    factor = 2

    @rowwise
    def forward(self, x):
        return x * self.factor


def test_tools_take_a_method_bound_or_not(x):
    module = Scaled()
    assert npu_sharding.check(module.forward, leaf(4, 6)).ok
    assert npu_sharding.check(Scaled.forward, module, leaf(4, 6)).ok
    assert npu_sharding.explain(module.forward, x).rules == ["split b"]


def test_closures_are_freed_and_leave_other_plans_alone(x):
    def decorated():
        table = torch.ones(4)
        options = {"split": "b", "kernel": lambda x: x * table, "where": lambda: len(table)}
        sharded("x: b d -> y: b d", **options)(lambda x: x * table)(x)
        return weakref.ref(table)

    torch.ops.npu.npu_swiglu(x)
    kept, before = dict(vars(x.device_mesh)[plan_cache.ATTRIBUTE]), len(registry.entries)
    tables = [decorated() for _ in range(20)]
    gc.collect()
    assert [table() for table in tables] == [None] * 20
    assert len(registry.entries) <= before
    assert vars(x.device_mesh)[plan_cache.ATTRIBUTE] == kept != {}


def test_plan_of_a_method_is_shared_and_keeps_no_module_alive(x):
    for _ in range(2):
        module = Scaled()
        module(x)
    # One call is stored under two keys: with its sizes, and without them.
    (prepared,) = set(vars(entries_named("forward")[-1])[plan_cache.ATTRIBUTE].values())
    module = weakref.ref(module)
    gc.collect()
    assert (module(), prepared.hits) == (None, 1)
