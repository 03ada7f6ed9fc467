"""Autograd, autocast, random numbers, optimizers, attention and the compiler, on the device."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_sharding


def losses(model, device, make_optimizer, run=lambda model, x: model(x)):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())
    x = torch.linspace(-1, 1, 32).view(4, 8).to(device)
    values = []
    for _ in range(4):
        loss = (run(model, x) - x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        values.append(loss.item())
    return values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gamma = nn.Linear(8, 32), nn.Parameter(torch.ones(16))
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        x = torch.ops.npu.npu_swiglu(self.up(x))
        return self.down(torch.ops.npu.npu_rms_norm(x, self.gamma)[0])

    def unfused(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.rms_norm(F.silu(gate) * up, [16], self.gamma, 1e-6))


@pytest.mark.parametrize("kernel", [{"foreach": False}, {"foreach": True}, {"fused": True}, {}])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_fused_ops_train_as_their_formulas_do_on_the_cpu(optimizer, kernel, counted):
    model = Block()
    ours = losses(model, "npu", lambda weights: optimizer(weights, 0.05, **kernel))
    expected = losses(model, "cpu", lambda weights: optimizer(weights, 0.05), Block.unfused)
    assert ours == pytest.approx(expected, rel=1e-4)
    names = ["npu_rms_norm", "npu_rms_norm_backward", "npu_swiglu", "npu_swiglu_backward"]
    assert counted("ops") == {f"npu::{name}": 4 for name in names}


def test_backward_pass_on_another_thread():
    x = torch.ones(2, device="npu", requires_grad=True)
    thread = threading.Thread(target=(x * 3).sum().backward)
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3, 3]


def test_backward_pass_by_the_engine_itself():
    x = torch.ones(2, device="npu", requires_grad=True)
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((x * 3,), (x.detach(),), False, False, (), True, accumulate_grad=True)
    assert x.grad.tolist() == [3, 3]


class Raises(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: {}["lost"])


def with_raising_hook(x):
    y = x * 2
    if y.requires_grad:  # not in a checkpoint's first pass
        y.register_hook(lambda grad: {}["lost"])
    return y


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("function", [Raises.apply, with_raising_hook])
def test_error_in_a_backward_pass_reaches_the_caller(function, nested):
    x = torch.ones(2, device="npu", requires_grad=True)
    y = checkpoint(function, x, use_reentrant=True) if nested else function(x)
    with pytest.raises(KeyError, match="lost"):
        y.sum().backward()


@pytest.mark.parametrize("change", [torch.Tensor.neg_, lambda x: torch._foreach_neg_([x])])
def test_change_to_a_saved_tensor_is_noticed(change):
    x, weight = torch.ones(2, device="npu", requires_grad=True), torch.ones(2, device="npu")
    y = (x * weight).sum()
    change(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    with torch.autocast("npu", dtype):
        low = F.linear(x, x)
        assert (low.dtype, (x.cpu() @ x.cpu()).dtype) == (dtype, torch.float32)
        assert (low.exp().dtype, low.sum().dtype, low.relu().dtype) == (*[torch.float32] * 2, dtype)
        assert low.sum(dtype=dtype).dtype == torch.dot(low[0], low[0]).dtype == dtype
        assert torch.dot(low[0], x[0]).dtype == torch.float32
    low.sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float32, [[4, 4], [4, 4]])
    with torch.autocast("cpu", dtype):
        assert (x @ x).dtype == torch.float32


def test_grad_scaler_skips_a_step_that_overflows():
    weight = torch.ones(1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.npu.amp.GradScaler(init_scale=4.0)
    for factor in (torch.inf, 0.25):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.75, 2.0)


DRAWS = [
    lambda: torch.randn(64, device="npu"),
    lambda: torch.randperm(64, device="npu"),
    lambda: torch.randint(100, (64,), device="npu"),
    lambda: F.dropout(torch.ones(64, device="npu")),
    lambda: torch.multinomial(torch.ones(100, device="npu"), 64),
    lambda: nn.init.trunc_normal_(torch.empty(64, device="npu")),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_follow_the_devices_state_and_leave_the_cpus(draw):
    torch.manual_seed(3)
    on_cpu = torch.get_rng_state()
    first, state, second = draw(), torch.npu.get_rng_state(), draw()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert not torch.equal(first, second)
    torch.npu.set_rng_state(state)
    assert torch.equal(draw(), second)
    torch.npu.manual_seed(3)
    assert torch.equal(draw(), first)


def test_generator():
    generator = torch.Generator("npu").manual_seed(5)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert (str(generator.device), str(torch.Generator().device)) == ("npu:1", "cpu")
    twin, state = copy.deepcopy(generator), torch.npu.get_rng_state()
    drawn = torch.randn(10_000, device="npu", generator=generator)
    assert torch.equal(drawn, torch.randn(10_000, device="npu", generator=twin))
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((0, 1), abs=0.05)
    assert torch.equal(torch.npu.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.randn(2, device="npu", generator=torch.Generator())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(use_reentrant):
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


V1, V3 = "npu::npu_fusion_attention", "npu::npu_fusion_attention_v3"
KEEP = torch.tensor([True, False, True, True, False, True])


@pytest.mark.parametrize(
    ("chip", "width", "options", "op"),
    [
        ("A2", 8, {}, V3),
        ("A2", 8, {"is_causal": True, "scale": 0.3}, V3),
        ("A3", 8, {"attn_mask": KEEP.view(1, 1, 1, 6)}, V3),
        ("A2", 8, {"attn_mask": KEEP.expand(5, 6)}, V3),
        ("950", 8, {"is_causal": True}, V1),
        ("A2", 8, {"attn_mask": KEEP.float().view(1, 6)}, None),
        ("A2", 6, {"is_causal": True}, None),
    ],
)
def test_sdpa_becomes_fused_attention_where_it_does_on_a_chip(chip, width, options, op, counted):
    npu_sharding.stand_in(chip, device=True)
    inputs = [torch.randn(2, heads, length, width) for heads, length in ((4, 5), (2, 6), (2, 6))]

    def run(device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        y = F.scaled_dot_product_attention(*leaves, enable_gqa=True, **moved)
        return [x.cpu() for x in (y, *torch.autograd.grad(y.square().sum(), leaves))]

    torch.testing.assert_close(run("npu"), run("cpu"))
    assert [name for name in counted("ops") if "grad" not in name] == ([op] if op else [])


def test_attention_v3_keeps_its_small_tensors_on_the_cpu():
    q, ends = torch.ones(4, 1, 8, device="npu"), torch.tensor([1, 4])
    attention = torch.ops.npu.npu_fusion_attention_v3
    results = attention(q, q, q, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)
    assert [x.device.type for x in results] == ["npu"] * 4 + ["cpu"] * 2
    with pytest.raises(RuntimeError, match="'actual_seq_qlen' on the CPU"):
        attention(q, q, q, 1, "TND", actual_seq_qlen=ends.npu(), actual_seq_kvlen=ends)


def test_chips_limits_hold_on_the_device():
    x = torch.ones(2, 1, 8, device="npu")
    with pytest.raises(RuntimeError, match="Ascend A2 refuses"):
        torch.ops.npu.npu_rotary_mul(x, x, x, "quarter")
    npu_sharding.stand_in("950", device=True)
    assert torch.ops.npu.npu_rotary_mul(x, x, x, "quarter")[0, 0].tolist() == [0, 0, 2, 2] * 2
    assert "950" in torch.npu.get_device_name()
    npu_sharding.stand_in()  # as in a script that also runs with no device
    with pytest.raises(RuntimeError, match="Ascend A2 refuses"):
        torch.ops.npu.npu_rotary_mul(x, x, x, "quarter")


def test_compile_with_aot_eager_and_in_place_of_inductor(counted):
    model = Block()
    expected = losses(model, "cpu", lambda weights: torch.optim.SGD(weights, 0.05), Block.unfused)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for backend in ("aot_eager", "inductor", "inductor"):
            torch._dynamo.reset()
            run = torch.compile(lambda m, x: m(x.to("npu")), backend=backend, fullgraph=True)
            ours = losses(model, "npu", lambda weights: torch.optim.SGD(weights, 0.05), run)
            assert ours == pytest.approx(expected, rel=1e-4)
            assert counted("ops")["npu::npu_rms_norm_backward"] == 4
    assert sum("Inductor cannot compile" in str(warning.message) for warning in caught) == 1


def test_compiler_does_not_trace_the_kernels_of_ops_that_run_eagerly():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes if node.op == "call_method"])
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return torch.cat([x, torch.zeros(2, device="npu")]).half().lgamma().cpu().clone().to("npu")

    @torch.compile(backend=backend)
    def run(x):
        return eager(x).neg()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        assert run(torch.ones(1, device="npu")).tolist() == [0, -torch.inf, -torch.inf]
    assert graphs == [["neg"]]


def test_compiled_function_may_make_a_stream():
    @torch.compile(backend="eager")
    def run(x):
        with torch.npu.stream(torch.npu.Stream()):
            return x * 2

    assert run(torch.ones(1, device="npu")).item() == 2
