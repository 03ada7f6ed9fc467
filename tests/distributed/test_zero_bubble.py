"""A backward pass computes and sends only the gradients that it is asked for."""

from collections import Counter

import pytest
import torch
from support.calls import leaf, npu
from support.placing import P, R, S, place, torch_before, whole
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor import DTensor

from devtools.wire import Wire
from npu_sharding import Body, sharded

pytestmark = pytest.mark.cpu_only
STAGES, MICROBATCHES, ROWS, WIDTH = 4, 4, 4, 8


class Calls(Wire):
    """Also counts the ops that run on local tensors."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor not in types:
            self.counts[func.overloadpacket.__name__] += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


@sharded("x: m k, w: k n -> y: m n", split="m")
def project(x, w):
    return x @ w


def _centre_shard(part, x, w):
    return (x - part.all_reduce(x.sum(1, keepdim=True), "d") / part.size("d")) * w


@sharded("x: b d, w: d -> y: b d", body=Body(_centre_shard, split="d", empty=True))
def centre(x, w):
    return (x - x.mean(1, keepdim=True)) * w


class Layer(nn.Module):
    """With a mesh, `project` gathers its weight, and `centre` trades rows for columns."""

    def __init__(self, number, mesh=None):
        super().__init__()
        torch.manual_seed(number)
        self.mesh = mesh
        self.experts = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 3)
        self.gamma = nn.Parameter(torch.rand(WIDTH))
        matrix, scale = torch.randn(WIDTH, WIDTH) / 3, torch.rand(WIDTH) + 1
        self.matrix = nn.Parameter(place(mesh, matrix, S(0)) if mesh else matrix)
        self.scale = nn.Parameter(place(mesh, scale, S(0)) if mesh else scale)

    def forward(self, x):
        groups = {"group_list": torch.tensor([1, ROWS]), "split_item": 2, "group_type": 0}
        (y,) = npu.npu_grouped_matmul([x], [self.experts], **groups)
        y = npu.npu_add_rms_norm(x, y, self.gamma)[0]
        if self.mesh:
            y = DTensor.from_local(y, self.mesh, [R]).redistribute(placements=[S(0)])
        return whole(centre(project(y, self.matrix), self.scale)).clone()  # a stage returns no view


def run_pipeline(schedule, grid, x):
    """Return this rank's layers by their number, with gradients, and what it ran for those."""
    layers = {n: Layer(n, grid["tp"]) for n in range(grid["pp"].get_local_rank(), STAGES, 2)}
    stages = [
        PipelineStage(layer, n, STAGES, torch.device("cpu"), group=grid["pp"].get_group())
        for n, layer in layers.items()
    ]
    runner = schedule(stages, MICROBATCHES, lambda y, t: (y * t).sum(), scale_grads=False)
    inputs, target = ([x], None) if 0 in layers else ([], x)
    runner.step(*inputs, target=target)  # the first step also infers the shapes
    for layer in layers.values():
        layer.zero_grad()
    with Calls() as calls:
        runner.step(*inputs, target=target)
    return layers, calls


@pytest.mark.skipif(
    torch_before("2.13"), reason="its schedule frees an autograd.Function's node between the passes"
)
def test_zero_bubble_runs_and_sends_what_one_backward_pass_does(make_mesh):
    grid = make_mesh(2, 2, names=("pp", "tp"))
    x = torch.randn(MICROBATCHES * ROWS, WIDTH)
    _, in_one_pass = run_pipeline(ScheduleInterleaved1F1B, grid, x)
    layers, calls = run_pipeline(ScheduleInterleavedZeroBubble, grid, x)

    # Each layer multiplies once forward, and twice backward. The first one's input needs nothing.
    passes = len(layers) * MICROBATCHES
    assert calls.counts["npu_grouped_matmul"] == 3 * passes - MICROBATCHES * (0 in layers)
    assert calls.counts["npu_rms_norm_backward"] == passes
    assert calls.counts["mm"] == in_one_pass.counts["mm"]
    assert sorted(calls.sent) == sorted(in_one_pass.sent)
    assert {kind for kind, _ in calls.sent} >= {"all-reduce", "all-to-all", "reduce-scatter"}

    model = nn.Sequential(*map(Layer, range(STAGES)))
    for rows in x.split(ROWS):
        (model(rows) * rows).sum().backward()
    for number, layer in layers.items():
        for ours, expected in zip(layer.parameters(), model[number].parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), expected.grad, rtol=1e-4, atol=1e-4)


def test_function_skips_the_steps_for_an_input_that_is_not_asked_for(mesh):
    x, w = place(mesh, leaf(8, 4), S(0)), place(mesh, leaf(4, 4), S(0))
    y = project(x, w)
    with Calls() as for_x:
        torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    with Calls() as for_w:
        torch.autograd.grad(y, w, torch.ones_like(y))
    assert (for_x.counts["mm"], for_x.sent) == (1, [])
    assert (for_w.counts["mm"], for_w.sent) == (1, [("reduce-scatter", 4 * 4 * 4 * 3 // 4)])


def test_input_that_one_rank_does_not_use_gets_zeros_there(mesh):
    @sharded("x: b d, w: d -> y: b d", split="b")
    def scale_unless_zero(x, w):
        return x * w if x.any() else x * 1

    rows = torch.ones(4, 2).index_fill(0, torch.tensor([2]), 0).requires_grad_()
    x, w = place(mesh, rows, S(0)), place(mesh, leaf(2))
    y = scale_unless_zero(x, w)
    y.backward(torch.ones_like(y))
    assert w.grad.placements == (P,)
    assert whole(w.grad).tolist() == [3, 3]
