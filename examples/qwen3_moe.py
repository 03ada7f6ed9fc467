"""Train a small Qwen3-MoE-style model with FSDP2, tensor, sequence and expert parallelism.

torchrun --standalone --nproc-per-node 4 examples/qwen3_moe.py [--device cuda]
"""

import argparse
import copy

import torch
import torch.distributed as dist
from launch import DEVICES, ranks, say
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformer import Config, Transformer, parallelize

CONFIG = Config(vocabulary=64, hidden=32, inner=16, layers=2, heads=4, key_heads=2, experts=8)
MAX_NORM = 1.0


def shard(model, mesh, expert_mesh):
    parallelize(model, mesh["tp"])
    experts = set()
    for layer in model.layers:
        layer.mlp.mesh = expert_mesh
        for name in ("up", "down"):
            # On the mesh of all other parameters, so that clip_grad_norm_ takes them together.
            whole = getattr(layer.mlp, name)
            weight = nn.Parameter(distribute_tensor(whole, mesh, [Shard(0), Shard(0)]))
            # An expert sees every replica's tokens. FSDP2 averages over replicas, so do the same.
            weight.register_hook(lambda grad: grad / mesh["dp"].size())
            setattr(layer.mlp, name, weight)
            experts.add(weight)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"], ignored_params=experts)
    return model


def step(model, optimizer, words, targets):
    loss = model(words, targets)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=False)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def main(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    single = Transformer(CONFIG).to(device)
    expert_mesh = init_device_mesh(device, (4,))
    sharded = shard(copy.deepcopy(single), mesh, expert_mesh)
    single_optimizer = torch.optim.AdamW(single.parameters(), lr=0.01, foreach=False)
    sharded_optimizer = torch.optim.AdamW(sharded.parameters(), lr=0.01, foreach=False)

    say("step  loss on 4 ranks  in one process  gradient norm  in one process")
    largest = 0.0
    for number in range(20):
        text = (torch.randint(64, (4, 1)) + 3 * torch.arange(17)) % 64  # count in threes
        text = text.to(device)
        expected, expected_norm = step(single, single_optimizer, text[:, :-1], text[:, 1:])

        local_text = text.chunk(2)[mesh["dp"].get_local_rank()]
        targets = distribute_tensor(local_text[:, 1:], mesh["tp"], [Replicate()])
        loss, norm = step(sharded, sharded_optimizer, local_text[:, :-1], targets)
        loss = loss.full_tensor() / dist.get_world_size()
        norm = norm.full_tensor()
        dist.all_reduce(loss)  # the mean over the ranks

        torch.testing.assert_close((loss, norm), (expected, expected_norm), rtol=1e-4, atol=1e-4)
        largest = max(largest, (loss - expected).abs().item())
        losses = f"{loss.item():15.6f}  {expected.item():14.6f}"
        say(f"{number:4}  {losses}  {norm.item():13.6f}  {expected_norm.item():14.6f}")
    say(f"The loss curves match (largest difference {largest:.1e}), as do the gradient norms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    with ranks(parser.parse_args().device) as device:
        main(device)
