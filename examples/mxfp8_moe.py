"""Train a small MoE model in MXFP8, with FSDP2, tensor, sequence and expert parallelism.

torchrun --standalone --nproc-per-node 4 examples/mxfp8_moe.py [--device npu]

Attention's projections and the experts are quantised. The router and the head are not.
"""

import argparse
import copy
import logging

import mxfp8
import torch
import torch.distributed as dist
from launch import DEVICES, ranks, say
from qwen3_moe import shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor
from transformer import Config, Experts, Transformer

# Each shard that a matmul sums over is a multiple of 64: of the hidden dim, and of the tokens.
CONFIG = Config(vocabulary=64, hidden=128, inner=64, layers=1, heads=4, key_heads=4, experts=8)
LENGTH, STEPS = 64, 10
#: A sum in another order may round a value to the next fp8 number, which is 6% away or more.
GRADIENT_TOLERANCE, LOSS_TOLERANCE = 1e-2, 1e-3


class QuantisedExperts(Experts):
    def product(self, rows, weight, route):
        return mxfp8.ExpertProduct.apply(rows, route.local(weight), route.counts.cumsum(0))


def quantised_model():
    model = Transformer(CONFIG)
    for layer in model.layers:
        layer.mlp = QuantisedExperts(CONFIG)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.self_attn, name, mxfp8.Linear(CONFIG.hidden, CONFIG.hidden, bias=False))
    return model


def largest_gradient_error(sharded, single):
    """Return the largest error of a parameter's gradient, as a fraction of its norm."""
    errors = []
    for ours, theirs in zip(sharded.parameters(), single.parameters(), strict=True):
        errors.append((ours.grad.full_tensor() - theirs.grad).norm() / theirs.grad.norm())
    return max(errors).item()


@torch.no_grad()
def copy_weights(sharded, single):
    """Rounding to fp8 magnifies a difference in the last bit, so two runs would drift apart."""
    for ours, theirs in zip(sharded.parameters(), single.parameters(), strict=True):
        theirs.copy_(ours.full_tensor())
        theirs.grad = None


def main(device):
    logging.disable(logging.WARNING)  # torch warns of each gather along two mesh dims
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    single = quantised_model().to(device)
    sharded = shard(copy.deepcopy(single), mesh, init_device_mesh(device, (4,)))
    optimizer = torch.optim.SGD(sharded.parameters(), lr=1, foreach=False)

    say("step  loss on 4 ranks  in one process  gradient error")
    for number in range(STEPS):
        text = (torch.randint(64, (2, 1)) + 3 * torch.arange(LENGTH + 1)) % 64  # count in threes
        text = text.to(device)
        expected = single(text[:, :-1], text[:, 1:])
        expected.backward()

        local_text = text.chunk(2)[mesh["dp"].get_local_rank()]
        targets = distribute_tensor(local_text[:, 1:], mesh["tp"], [Replicate()])
        loss = sharded(local_text[:, :-1], targets)
        loss.backward()
        loss = loss.detach().full_tensor() / dist.get_world_size()
        dist.all_reduce(loss)  # the mean over the ranks

        error = largest_gradient_error(sharded, single)
        say(f"{number:4}  {loss.item():15.6f}  {expected.item():14.6f}  {error:14.1e}")
        assert error < GRADIENT_TOLERANCE
        torch.testing.assert_close(loss, expected.detach(), rtol=LOSS_TOLERANCE, atol=0)
        optimizer.step()
        optimizer.zero_grad()
        copy_weights(sharded, single)
    say("In each step, the loss and the gradients are those of one process.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    with ranks(parser.parse_args().device) as device:
        main(device)
