"""`assert_matches_whole` on modules, its tolerance, and on quantised and communicating ops."""

import pytest
import torch
from support import quantised_ops as q
from support.placing import P, R, S, place
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from npu_sharding import spec
from npu_sharding._tools.harness import whole_call
from npu_sharding.testing import assert_matches_whole


def test_fp8_input_does_not_loosen_an_fp32_output(mesh):
    def widened(x, error):
        return x.float() * (1 + error * isinstance(x, DTensor))

    x = place(mesh, torch.randn(8, 4).to(torch.float8_e4m3fn), S(0))
    assert_matches_whole(widened, x, 0.0)
    with pytest.raises(AssertionError, match="output: "):
        assert_matches_whole(widened, x, 0.05)


def test_transposed_fp8_stays_transposed_on_shards_and_whole(mesh):
    spec(q.dequantised_mm, q.DEQUANTISED_MM, split="m k n")
    x, x_scale, w, w_scale = q.dequantised_mm_call(n=8)
    w = place(mesh, w, S(1))
    assert w.stride() == w.to_local().stride() == (1, 100)
    rest = place(mesh, x, S(0)), place(mesh, x_scale, R), w, place(mesh, w_scale, S(0))
    assert_matches_whole(q.dequantised_mm, *rest)  # the op raises unless they are transposed


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_16_bit_terms_add_up_exactly(make_mesh, shape):
    spec(q.quantise, q.QUANTISE, split="b k")
    x = torch.randn(8, 100).bfloat16()
    terms = place(make_mesh(*shape), x, *[P] * len(shape))
    assert torch.equal(terms.full_tensor(), x)
    assert_matches_whole(q.quantise, terms)


@pytest.mark.parametrize("on_real_npu", [False, True])
def test_whole_call_does_not_communicate(mesh, monkeypatch, on_real_npu):
    calls = []

    def reference(x, w, hcom, world_size):
        calls.append(x.shape)
        return x @ w

    monkeypatch.setattr(whole_call, "is_real_npu", lambda device: on_real_npu)
    spec(q.gather_mm, q.GATHER_MM, split="m k n", reference=reference)
    x, w = place(mesh, torch.randn(8, 3), S(0)), place(mesh, torch.randn(3, 4), S(1))
    assert_matches_whole(q.gather_mm, x, w, mesh.get_group().group_name, mesh.size())
    assert calls == ([(8, 3)] if on_real_npu else [])


class Scale(nn.Module):
    def __init__(self, mesh, drops_other_ranks=False):
        super().__init__()
        self.weight = nn.Parameter(place(mesh, torch.randn(4), R))
        self.register_buffer("shift", place(mesh, torch.randn(4), R))
        self.drops_other_ranks = drops_other_ranks

    def forward(self, x):
        if self.drops_other_ranks and isinstance(x, DTensor):  # to_local needs grad_placements
            local = x.to_local() * self.weight.to_local()
            return DTensor.from_local(local, x.device_mesh, x.placements) + self.shift
        return x * self.weight + self.shift


def test_module_is_compared_with_its_parameters_gradients(mesh):
    x, layer = place(mesh, torch.randn(8, 4), S(0)), Scale(mesh)
    weight = layer.weight
    assert assert_matches_whole(layer, x).placements == (S(0),)
    assert_matches_whole(layer.forward, x)
    assert_matches_whole(lambda f, x: checkpoint(f, x, use_reentrant=False), layer, x)
    assert layer.weight is weight
    assert weight.grad is None
    with pytest.raises(AssertionError, match=r"the gradient of module\.weight"):
        assert_matches_whole(Scale(mesh, drops_other_ranks=True), x)


def test_module_under_torchs_tensor_parallelism(mesh):
    mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    x = torch.randn(3, 4, requires_grad=True)
    expected = mlp(x)
    parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_matches_whole(mlp, x)
    torch.testing.assert_close(mlp(x) + 0, expected)  # it has its hooks back
