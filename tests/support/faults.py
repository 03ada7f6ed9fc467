"""Plant a fault in the example block, and train it for two steps.

NPU_SHARDING_CHECK_ACCURACY=1 torchrun --standalone --nproc-per-node 4 -m tests.support.faults rule
"""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import npu_sharding
from examples import train_block

from .device_kernels import replaced_kernels


def wrong_spec():
    """Call gamma's gradient the same on all shards, where it is a sum over them."""
    npu_sharding.spec(
        torch.ops.npu.npu_rms_norm_backward,
        "dy: *b n, input: *b n, gamma: n, rstd: *b 1 -> dx: *b n, dgamma: n | same b",
        split="b",
    )
    return nullcontext()


def wrong_kernel():
    def off_in_one_row(reference, call):
        y = reference(**call)
        y[0, 3, 0] += 0.25
        return y

    return replaced_kernels({"npu_rotary_mul": off_in_one_row})


def train(mesh, fault=None, dtype=torch.float32, steps=2):
    torch.manual_seed(0)
    model = train_block.shard(train_block.Block().to(dtype), mesh)
    _, data = train_block.make_data(mesh, dtype)
    if dist.get_rank() == 3 and fault == "replicas":
        model.gamma2.detach().to_local()[5] += 0.01
    if dist.get_rank() == 3 and fault == "non-finite":
        data[0].to_local()[0, 0, 0] = torch.inf
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with {"rule": wrong_spec, "kernel": wrong_kernel}.get(fault, nullcontext)():
        return [train_block.step(model, optimizer, *data) for _ in range(steps)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(init_device_mesh("cpu", (2, 2)), sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()
