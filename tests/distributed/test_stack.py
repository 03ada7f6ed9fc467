"""With the rest of PyTorch, against eager results in one process."""

import copy
from functools import partial

import pytest
import torch
from support.calls import leaf, npu
from support.placing import P, R, S, assert_values, place, torch_before, whole
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from npu_sharding.testing import assert_matches_whole


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        return npu.npu_rms_norm(x, self.weight)[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = Norm(), Norm()
        self.up, self.down = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)

    def forward(self, x, table):
        q = self.up(self.norm(x))
        q = npu.npu_rotary_mul(q.view(*q.shape[:2], 4, 4), table, table)
        return self.last(self.down(q.flatten(2)))


def tensor_parallel(model, mesh):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=S(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=S(1), use_local_output=False),
        "last": SequenceParallel(),
    }
    return parallelize_module(model, mesh, plan)


@pytest.mark.parametrize("variant", ["tp", "fsdp", "fsdp from meta"])
def test_training_with_clipping(make_mesh, variant):
    grid = make_mesh(2, 2, names=("dp", "tp"))
    single = Block()
    with torch.device("meta"):
        empty = Block()
    model = tensor_parallel(empty if "meta" in variant else copy.deepcopy(single), grid["tp"])
    if variant != "tp":
        fully_shard(model, mesh=grid["dp"])
    if "meta" in variant:
        model.to_empty(device="cpu")
        for weight, source in zip(model.parameters(), single.parameters(), strict=True):
            weight.detach().to_local().copy_(
                place(weight.device_mesh, source, *weight.placements).to_local().detach()
            )
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01, eps=1e-3) for m in (single, model)]
    table = torch.randn(1, 6, 1, 4)
    # There, gloo sums the gradients that FSDP2 asks it to average.
    replicas_summed = 2 if variant != "tp" and torch_before("2.9") else 1
    for _ in range(3):
        x = torch.randn(4, 6, 16)
        own = x if variant == "tp" else x.chunk(2)[grid["dp"].get_local_rank()]
        single(x, table).pow(3).mean().backward()
        y = whole(model(place(grid["tp"], own, S(1)), place(grid["tp"], table)))
        (y.pow(3).mean() / replicas_summed).backward()
        if variant == "tp" and torch_before("2.13"):  # it takes the norm of each term of a Partial
            for weight in model.parameters():
                weight.grad = weight.grad.redistribute(placements=weight.placements)
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (single, model)]
        assert_values(norms[1], norms[0], rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for weight, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert_values(weight, expected.detach(), rtol=1e-4, atol=1e-5)


def two_norms(x, gamma):
    return npu.npu_add_rms_norm(npu.npu_rms_norm(x, gamma)[0].tanh(), x, gamma)[0]


@pytest.mark.parametrize("placement", [S(0), S(1)], ids=str)
@pytest.mark.parametrize(
    "saved", [None, [], [npu.npu_rms_norm.default]], ids=["full", "none saved", "one saved"]
)
def test_checkpointing(mesh, saved, placement):
    options = (
        {}
        if saved is None
        else {"context_fn": partial(create_selective_checkpoint_contexts, saved)}
    )

    def function(x, gamma):
        if not isinstance(x, DTensor):
            return two_norms(x, gamma)
        return checkpoint(two_norms, x, gamma, use_reentrant=False, **options)

    assert_matches_whole(function, place(mesh, leaf(5, 9), placement), place(mesh, leaf(9)))


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_modes(mesh, context):
    def function(x, gamma, experts, probs):
        with context():
            rows, slots = npu.npu_moe_token_permute(npu.npu_add_rms_norm(x, x, gamma)[0], experts)
            return npu.npu_moe_token_unpermute(rows, slots, probs)

    others = (place(mesh, t) for t in (leaf(9), torch.randint(3, (5, 2)), leaf(5, 2)))
    assert_matches_whole(function, place(mesh, leaf(5, 9), S(1)), *others)


def test_meta_tensors_give_shapes_and_placements(mesh):
    x = DTensor.from_local(torch.empty(2, 8, device="meta"), mesh, [S(0)])
    y, rstd = npu.npu_rms_norm(x, DTensor.from_local(torch.empty(8, device="meta"), mesh, [R]))
    assert (y.is_meta, y.placements, rstd.shape) == (True, (S(0),), (8, 1))


@pytest.mark.parametrize("placement", [S(0), S(1), P], ids=str)
def test_ranks_outside_the_mesh(mesh, placement):
    some = DeviceMesh("cpu", [1, 3])
    args = place(some, leaf(5, 8), placement), place(some, leaf(8))
    y, rstd = npu.npu_rms_norm(*args)
    y.backward(y.detach())
    assert (y.shape, rstd.shape, args[1].grad.shape) == ((5, 8), (5, 1), (8,))
    assert (y.to_local().numel() > 0) == (mesh.get_local_rank() in (1, 3))
    assert_matches_whole(npu.npu_rms_norm, *args)


def test_comm_debug_mode_counts_our_collectives(mesh):
    gamma = place(mesh, torch.ones(64))
    for placement, expected in ((S(0), []), (S(1), ["all_reduce"]), (P, ["reduce_scatter_tensor"])):
        with CommDebugMode() as mode:
            npu.npu_rms_norm(place(mesh, torch.randn(8, 64), placement), gamma)
        assert [
            op.__name__ for op, n in mode.get_comm_counts().items() for _ in range(n)
        ] == expected
