"""Give context parallelism to a causal convolution and to a linear scan, as in Qwen3.5 or Mamba.

    torchrun --standalone --nproc-per-node 4 examples/halo_and_scan.py [--device cuda]

docs/context.md walks through it. Tensors are [batch, sequence, channels].
"""

import argparse

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

from npu_sharding import Body, debug, sharded
from npu_sharding.testing import assert_matches_whole, distribute

# A convolution needs the last few tokens of the rank before: its halo.


def convolve(past, x, weight):
    """`weight` is [channels, width], and `past` the `width - 1` tokens before `x`."""
    tokens = torch.cat((past, x), 1)
    return F.conv1d(tokens.mT, weight[:, None], groups=len(weight)).mT


def convolve_shard(part, x, weight):
    halo = weight.shape[1] - 1
    last_tokens = x[:, max(x.shape[1] - halo, 0) :]
    # All ranks must pass one shape, and the last shard may be shorter than the halo.
    last_tokens = F.pad(last_tokens, (0, 0, halo - last_tokens.shape[1], 0))
    return convolve(part.shift(last_tokens, "s"), x, weight)


def holds_a_halo(ranges, x, weight):
    """A shard that is shorter than the halo must be empty, or the last."""
    ((start, length),) = ranges("s")
    return length >= weight.shape[1] - 1 or length == 0 or start + length == x.shape[1]


@sharded(
    "x: b s d, weight: d w -> y: b s d",
    split="b d",
    sequence="s",
    body=Body(convolve_shard, split="s", where=holds_a_halo),
)
def causal_convolution(x, weight):
    return convolve(x.new_zeros(len(x), weight.shape[1] - 1, len(weight)), x, weight)


# A scan needs the state that all earlier ranks leave: its carry.


def scan_from_zero(decay, x):
    """Return each token's product of all decays so far, and its state. Each step doubles how far
    back both reach."""
    step = 1
    while step < x.shape[1]:
        x = x + decay * F.pad(x[:, :-step], (0, 0, step, 0))
        decay = decay * F.pad(decay[:, :-step], (0, 0, step, 0), value=1)
        step *= 2
    return decay, x


def scan_shard(part, decay, x):
    decays, states = scan_from_zero(decay, x)
    of_ranks = part.all_gather(torch.stack((decays[:, -1:], states[:, -1:])), "s")
    carry = torch.zeros_like(states[:, -1:])
    for rank in range(part.index("s")):
        carry = of_ranks[rank, 0] * carry + of_ranks[rank, 1]
    return states + decays * carry


@sharded(
    "decay: b s d, x: b s d -> state: b s d",
    split="b d",
    sequence="s",
    body=Body(scan_shard, split="s"),
)
def linear_scan(decay, x):
    """state[t] = decay[t] * state[t - 1] + x[t]."""
    return scan_from_zero(decay, x)[1]


def bytes_of_round_trip(function, *args):
    """Check a call against the one on whole tensors. Return what the busiest rank sends for it."""
    assert_matches_whole(function, *args)
    with debug.traffic() as traffic:
        y = function(*args)
        y.backward(y.detach())
    return traffic.total


def main(mesh):
    torch.manual_seed(0)
    lines = []
    for length in (256, 4096):
        x, decay = (
            distribute(tensor.requires_grad_(), mesh, [Shard(1)])
            for tensor in (torch.randn(1, length, 64), torch.rand(1, length, 64))
        )
        weight = distribute(torch.randn(64, 4, requires_grad=True), mesh, [Replicate()])
        halo = bytes_of_round_trip(causal_convolution, x, weight)
        carry = bytes_of_round_trip(linear_scan, decay, x)
        lines.append(f"{length:4} tokens: the convolution sends {halo} bytes, and the scan {carry}")
    if mesh.get_local_rank() == 0:
        print(*lines, "Outputs and gradients are those of one process.", sep="\n")


if __name__ == "__main__":
    from launch import DEVICES, ranks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    with ranks(parser.parse_args().device) as device:
        main(init_device_mesh(device, (torch.distributed.get_world_size(),)))
