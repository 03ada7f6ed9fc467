"""Train a small block of fused ops on a 2x2 mesh, and compare it with one process.

torchrun --standalone --nproc-per-node 4 examples/train_block.py [--device npu]
"""

import argparse
import copy
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

import npu_sharding  # noqa: F401  (the only line that the ops need)

npu = torch.ops.npu
BATCH, LENGTH, HEADS, WIDTH, EXPERTS, TOP_K = 4, 8, 4, 8, 4, 2
HIDDEN = HEADS * WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma1 = nn.Parameter(torch.rand(HIDDEN) + 0.5)
        self.gamma2 = nn.Parameter(torch.rand(HIDDEN) + 0.5)
        self.up = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.expert = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.seen = {}  # the placements of each op's first input and output, for `main` to print

    def note(self, name, before, after):
        if isinstance(after, DTensor):
            self.seen[name] = before.placements, after.placements

    def forward(self, x, cos, sin):
        normed, _ = npu.npu_rms_norm(x, self.gamma1)
        self.note("npu_rms_norm", x, normed)
        heads = self.up(whole_sequence(normed)).view(BATCH, LENGTH, HEADS, WIDTH)
        rotated = npu.npu_rotary_mul(heads, cos, sin)
        self.note("npu_rotary_mul", heads, rotated)
        mixed = whole_gradient(self.down(rotated.tanh().flatten(2)))
        normed, _, residual = npu.npu_add_rms_norm(mixed, x, self.gamma2)
        self.note("npu_add_rms_norm", mixed, normed)

        tokens = whole_sequence(normed).flatten(0, 1)
        probs, experts = self.router(tokens).softmax(-1).topk(TOP_K)
        rows, order = npu.npu_moe_token_permute(tokens, experts)
        self.note("npu_moe_token_permute", tokens, rows)
        rows = self.expert(rows).tanh()
        combined = npu.npu_moe_token_unpermute(rows, order, probs)
        self.note("npu_moe_token_unpermute", rows, combined)
        return whole_gradient(whole_sequence(combined).view_as(x)) + residual


def whole_sequence(x):
    """Gather the sequence. A linear layer flattens it with the batch, so it must not be sharded."""
    if isinstance(x, DTensor):
        return x.redistribute(placements=[Shard(0), Replicate()])
    return x


def whole_gradient(x):
    """Gather the sequence of the gradient, for the backward pass of a linear layer."""
    x.register_hook(whole_sequence)
    return x


def shard(model, mesh):
    """Data parallel on the first mesh dim; tensor and sequence parallel on the second."""
    along_tp = {"up.weight": Shard(0), "down.weight": Shard(1), "expert.weight": Shard(0)}
    for name, weight in list(model.named_parameters()):
        weight = distribute_tensor(weight, mesh, [Replicate(), along_tp.get(name, Replicate())])
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(weight))
    return model


def step(model, optimizer, x, target, cos, sin):
    """Train for one step. Return the loss and the gradients, as whole tensors."""
    optimizer.zero_grad()
    loss = (model(x, cos, sin) - target).square().sum() / target.numel()
    with implicit_replication():  # in older versions of torch, topk's gradient is a plain tensor
        loss.backward()
    optimizer.step()
    values = [loss.detach(), *(weight.grad for weight in model.parameters())]
    return [value.full_tensor() if isinstance(value, DTensor) else value for value in values]


def make_data(mesh, dtype=torch.float32):
    """Return the arguments of `step`, whole and sharded."""
    x, target = torch.randn(2, BATCH, LENGTH, HIDDEN, dtype=dtype)
    angles = torch.outer(torch.arange(LENGTH), torch.rand(WIDTH // 2)).repeat(1, 2)
    tables = [table.view(1, LENGTH, 1, WIDTH).to(dtype) for table in (angles.cos(), angles.sin())]
    sharded = [distribute_tensor(t, mesh, [Shard(0), Shard(1)]) for t in (x, target)]
    sharded += [distribute_tensor(t, mesh, [Replicate(), Replicate()]) for t in tables]
    return [t.to(mesh.device_type) for t in (x, target, *tables)], sharded


def say(text):
    if dist.get_rank() == 0:
        print(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "npu"])
    device = parser.parse_args().device
    if device != "cpu":
        module = torch.get_device_module(device)
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
    logging.disable(logging.WARNING)  # torch warns of the collectives that gloo lacks
    dist.init_process_group(dist.Backend.default_device_backend_map[device])
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    single = Block().to(device)
    sharded = shard(copy.deepcopy(single), mesh)
    single_optimizer = torch.optim.SGD(single.parameters(), lr=0.5, foreach=False)
    sharded_optimizer = torch.optim.SGD(sharded.parameters(), lr=0.5, foreach=False)
    whole_data, sharded_data = make_data(mesh)

    say("step  loss on 4 ranks  in one process  largest gradient difference")
    for number in range(5):
        expected = step(single, single_optimizer, *whole_data)
        actual = step(sharded, sharded_optimizer, *sharded_data)
        torch.testing.assert_close(actual, expected)
        gap = max((a - b).abs().max() for a, b in zip(actual[1:], expected[1:], strict=True))
        say(f"{number:4}  {actual[0]:15.6f}  {expected[0]:14.6f}  {gap:.1e}")

    say("\nplacements on (dp, tp), first input -> first output")
    for name, (before, after) in sharded.seen.items():
        say(f"{name:24} {', '.join(map(str, before)):13} -> {', '.join(map(str, after))}")
    say("\nLosses and gradients equal one process's.")
    dist.barrier()  # gloo may deadlock if it is shut down right after a collective
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
