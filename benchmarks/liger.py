"""Draft specs for kernels of Liger-Kernel, and run them on DTensors.

It needs `liger-kernel` and one GPU, which the ranks share:

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.liger [NAME ...]
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from liger_kernel import ops as liger
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard

import npu_sharding
from npu_sharding.testing import assert_matches_whole, distribute


def rms_norm(x, w):
    return liger.LigerRMSNormFunction.apply(x, w, 1e-6, 0.0, "llama", False)


def layer_norm(x, w, bias):
    return liger.LigerLayerNormFunction.apply(x, w, bias, 1e-6)


def swiglu(gate, up):  # its backward pass overwrites what it has saved
    return liger.LigerSiLUMulFunction.apply(gate.clone(), up.clone())


def softmax(x):
    return liger.LigerSoftmaxFunction.apply(x)


def kl_div(log_p, log_q):
    return liger.LigerKLDivLossFunction.apply(log_p, log_q.detach(), "sum", True)


def cross_entropy(logits, target):
    return liger.LigerCrossEntropyFunction.apply(logits.clone(), target, None, -100, 0, 0, "sum")[0]


def leaf(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


#: Each function's formula, and a maker of its sample.
KERNELS = {
    rms_norm: (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), lambda: (leaf(5, 4, 32), leaf(32))),
    layer_norm: (
        lambda x, w, bias: F.layer_norm(x, w.shape, eps=1e-6) * w + bias,
        lambda: (leaf(5, 4, 32), leaf(32), leaf(32)),
    ),
    swiglu: (lambda gate, up: F.silu(gate) * up, lambda: (leaf(5, 32), leaf(5, 32))),
    softmax: (lambda x: x.softmax(-1), lambda: (leaf(5, 32),)),
    kl_div: (
        lambda log_p, log_q: (log_q.exp() * (log_q - log_p)).sum(),
        lambda: (leaf(5, 32), leaf(5, 32).detach()),
    ),
    cross_entropy: (
        lambda logits, target: F.cross_entropy(logits, target, reduction="sum"),
        lambda: (leaf(5, 32), torch.tensor([3, -100, 0, 31, 7], device="cuda")),
    ),
}


def try_kernel(function, mesh):
    reference, make_sample = KERNELS[function]
    torch.manual_seed(0)
    sample = make_sample()
    (unaided,) = npu_sharding.draft(function, sample).forms
    draft = npu_sharding.draft(function, sample, reference=reference)
    report = npu_sharding.check(sharded := draft.register(), *sample)
    choices = [
        [Replicate(), *map(Shard, range(t.ndim)), *[Partial()] * t.is_floating_point()]
        for t in sample
    ]
    placements = list(itertools.product(*choices))
    for chosen in placements:
        tensors = [distribute(t, mesh, [p]) for t, p in zip(sample, chosen, strict=True)]
        assert_matches_whole(sharded, *tensors)
    if dist.get_rank() == 0:
        print(draft, report, sep="\n")
        print(f"Without the reference: {unaided.pattern}; {unaided.split}; {unaided.linear}")
        print(f"{len(placements)} placements match the whole call.\n", flush=True)
    return report.ok


def main():
    # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    chosen = [f for f in KERNELS if f.__name__ in sys.argv[1:] or not sys.argv[1:]]
    passed = [try_kernel(function, mesh) for function in chosen]
    dist.destroy_process_group()
    return int(not (passed and all(passed)))


if __name__ == "__main__":
    sys.exit(main())
