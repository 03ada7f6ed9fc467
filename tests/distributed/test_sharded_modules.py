"""`sharded` in real modules: on methods, with state that changes, and under torch.compile."""

from typing import NamedTuple

import pytest
import torch
from support import user_ops as my
from support.calls import leaf, npu
from support.placing import S, assert_values, place, torch_before

from devtools.wire import Wire
from npu_sharding import Body, ShardingError, debug, explain, sharded, spec

rowwise = sharded("x: b d -> y: b d", split="b")


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def softmax_by_parts(part, self, x):
    weights = (x / self.temperature).exp()
    return weights / part.all_reduce(weights.sum(1, keepdim=True), "d")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.register_buffer("shift", torch.zeros(1))
        self.weight = torch.nn.Parameter(torch.ones(1), requires_grad=False)

    @rowwise
    def forward(self, x):
        return x * (2 if self.training else 5) * self.weight + self.shift

    @sharded("x: b d -> y: b d", body=Body(softmax_by_parts, split="d", all_reduces={"d": "b 1"}))
    def softmax(self, x):
        return (x / self.temperature).softmax(1)


def test_compiled_method_follows_its_modules_state_beside_empty_shards(mesh):
    layer, x = Layer(), place(mesh, torch.ones(1, 2), S(0))
    run = compiled(layer, fullgraph=True)
    assert_values(run(x), 2)
    layer.eval()
    layer.shift += 1
    assert_values(run(x), 6)


def test_compiled_body_follows_a_changed_temperature(mesh):
    layer, x = Layer(), torch.randn(2, 64)
    run = compiled(layer.softmax, fullgraph=True)
    for layer.temperature in (1.0, 4.0):
        y = run(place(mesh, x, S(1)))
        assert y.placements == (S(1),)
        assert_values(y, (x / layer.temperature).softmax(1))


@pytest.mark.parametrize("how", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_parameter_that_is_unfrozen_later_is_refused(mesh, how):
    if how is compiled and torch_before("2.13"):
        pytest.skip("it keeps the graph for the frozen parameter, on plain tensors too")
    layer, x = Layer(), place(mesh, torch.ones(2, 2), S(0))
    run = how(layer)
    assert_values(run(x), 2)
    layer.weight.requires_grad_()
    with pytest.raises(RuntimeError, match="requires a gradient and is no argument"):
        run(x)


@pytest.mark.parametrize("how", ["plain", "inference", "compiled", "kernel"])
@pytest.mark.parametrize("rows", [1, 4], ids=["empty shards", "full shards"])
def test_write_to_an_input_is_refused_on_every_rank(mesh, rows, how):
    def double(x):
        return x.mul_(2) + 0

    options = {"kernel": double} if how == "kernel" else {}
    function = sharded("x: b d -> y: b d", split="b", **options)(double)
    run = compiled(function) if how == "compiled" else function
    with torch.inference_mode(how == "inference"), pytest.raises(RuntimeError, match="writes to"):
        run(place(mesh, torch.ones(rows, 2), S(0)))


@pytest.mark.parametrize("rows", [1, 4], ids=["empty shards", "full shards"])
@pytest.mark.parametrize("placement", [S(0), S(1)], ids=["in place", "moved"])
def test_result_that_is_the_input_is_the_callers_tensor(mesh, placement, rows):
    source = place(mesh, leaf(rows, 4), placement)
    x = source * 1
    y = rowwise(lambda x: x.float())(x)
    x.mul_(3)
    (x + y).sum().backward()
    assert_values(source.grad, 6)


def test_write_to_a_view_of_an_input_or_to_its_base_raises(mesh):
    function = sharded("x: b d -> y: b", split="b")(lambda x: x[:, 0])
    x = place(mesh, leaf(4, 1), S(0)) * 1
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        function(x).mul_(2)
    y = function(x)
    x.mul_(2)
    with pytest.raises(ShardingError, match="returned a view of an input"):
        y.sum().backward()


@pytest.mark.skipif(torch_before("2.13"), reason="it cannot compile uneven DTensors")
def test_compiled_rank_that_reads_no_input_stays_in_the_backward_collectives(mesh):
    @sharded("x: b d, w: d -> y: b d", split="b", empty=lambda x: torch.zeros_like(x))
    def function(x, w):
        return x * w

    x, w = torch.randn(1, 4), place(mesh, leaf(4), S(0))
    y = compiled(function, fullgraph=True)(place(mesh, x, S(0)), w)
    y.backward(place(mesh, torch.ones(1, 4), S(0)))
    assert_values(w.grad, x[0])


class Pair(NamedTuple):
    sine: torch.Tensor
    cosine: torch.Tensor


@pytest.mark.parametrize("is_compiled", [False, True])
def test_named_tuple_keeps_its_type(mesh, is_compiled):
    function = sharded("x: b -> s: b, c: b", split="b")(lambda x: Pair(x.sin(), x.cos()))
    run = compiled(function, fullgraph=True) if is_compiled else function
    assert_values(run(place(mesh, torch.zeros(4), S(0))).cosine, 1)


def test_watch_takes_a_method(mesh, tmp_path):
    with debug.check_accuracy(tmp_path) as watch:
        Layer()(place(mesh, torch.ones(4, 2), S(0)))
    assert watch.counts == {"PASS": 1}


@pytest.mark.parametrize("is_op", [False, True])
def test_body_that_cannot_run_on_meta_tensors_is_counted_or_refused(mesh, is_op):
    def total(part, x):
        x.data_ptr()  # as a kernel launch does
        return part.all_reduce(x.sum(0), "b")

    pattern, body = "x: b d -> y: d | same b", Body(total, split="b")
    function = sharded(pattern, body=body)(lambda x: x.sum(0))
    if is_op:
        spec(function := my.totals, pattern, body=body)
    x = place(mesh, torch.ones(64, 4), S(0))
    with debug.traffic() as totals, Wire() as wire:
        assert_values(y := function(x), 64)
    assert y.placements[0].is_replicate()
    assert totals.total == wire.bytes > 0
    assert "does not run on meta tensors" in str(explain(function, x))
    with debug.strict(), pytest.raises(ShardingError, match="does not run on meta tensors"):
        function(x)


@pytest.mark.skipif(torch_before("2.13"), reason="it cannot compile uneven DTensors")
def test_compiled_call_notices_a_global_size_that_leaves_its_shard_as_it_was(mesh):
    """Of 8 rows and of 5, the first two ranks hold 2 each."""
    gamma = place(mesh, torch.ones(4))
    norm = compiled(lambda x: npu.npu_rms_norm(x, gamma, 0.0)[0], fullgraph=True, dynamic=False)
    for rows in (8, 5):
        y = norm(place(mesh, torch.full((rows, 4), 3.0), S(0)))
        assert y.shape == (rows, 4)
        assert_values(y, 1)
