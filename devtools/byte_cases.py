"""MiB that a rank sends for one call, forward and backward, on 4 ranks in fp32.

The output ends in a stated placement, its gradient arrives there, and the first input's gradient
returns to that input's placement, so that no cost is put off.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from devtools.wire import Wire
from npu_sharding import moe
from npu_sharding._tools.harness.assertion import distribute

npu, R, P, S = torch.ops.npu, Replicate(), Partial(), Shard
T, K, H = 1024, 4, 1024


class Case(NamedTuple):
    name: str
    op: Callable
    tensors: Callable
    placements: list[Placement]
    output: Placement
    target: float
    backward: bool = True


def norm():
    return torch.randn(4, 256, H), torch.randn(H)


def add_norm():
    return torch.randn(4, 256, H), *norm()


def rotary():
    return torch.randn(4, 256, 8, 128), *torch.randn(2, 1, 256, 1, 128)


def permute():
    return torch.randn(T, H), torch.randint(8, (T, K), dtype=torch.int32)


def unpermute():
    return torch.randn(T * K, H), torch.randperm(T * K, dtype=torch.int32), torch.rand(T, K)


CASES = [
    Case("rms_norm, by sequence", npu.npu_rms_norm, norm, [S(1), R], S(1), 0),
    Case("rotary_mul, by sequence", npu.npu_rotary_mul, rotary, [S(1), R, R], S(1), 0),
    Case("rotary_mul, by head", npu.npu_rotary_mul, rotary, [S(2), R, R], S(2), 0),
    Case("rms_norm, x Shard(2)", npu.npu_rms_norm, norm, [S(2), R], S(2), 0.05),
    Case("rms_norm, x Partial", npu.npu_rms_norm, norm, [P, R], S(1), 6.1),
    Case(
        "add_rms_norm, Partial + Shard(1)",
        npu.npu_add_rms_norm,
        add_norm,
        [P, S(1), R],
        S(1),
        3.1,
        False,
    ),
    Case("rotary_mul, q Partial", npu.npu_rotary_mul, rotary, [P, R, R], S(2), 6.1),
    Case("permute, Shard(0)", npu.npu_moe_token_permute, permute, [S(0), S(0)], S(1), 1.55),
    Case("unpermute, Shard(0)", npu.npu_moe_token_unpermute, unpermute, [S(0), R, S(0)], S(0), 6.1),
    Case("unpermute, rows Partial", npu.npu_moe_token_unpermute, unpermute, [P, R, R], S(0), 6.1),
]


class Arrive(torch.autograd.Function):
    """Redistribute an output, and hand its gradient back as it is, wherever that lies."""

    @staticmethod
    def forward(ctx, tensor, placement):
        return tensor.redistribute(placements=[placement])

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def measure(case, mesh):
    torch.manual_seed(0)
    args = [distribute(t, mesh, [p]) for t, p in zip(case.tensors(), case.placements, strict=True)]
    learned = [args[0], *args[2:]] if case.tensors is unpermute else args[:1]
    for tensor in learned:
        tensor.requires_grad_(case.backward)
    with Wire() as wire:
        y = case.op(*args)
        y = Arrive.apply(y[0] if isinstance(y, tuple) else y, case.output)
        if case.backward:
            grads = torch.autograd.grad(y, learned, torch.ones_like(y))
            for grad, tensor in zip(grads, learned, strict=True):
                grad.redistribute(
                    placements=[R if p.is_partial() else p for p in tensor.placements]
                )
    return wire.bytes / 2**20


def expert_parallel(mesh, experts=64, top_k=8, tokens=512):
    """Return the MiB of `moe.dispatch` and `combine`, and of an all-to-all with a row per slot."""
    torch.manual_seed(mesh.get_local_rank())
    x = torch.randn(tokens, H, requires_grad=True)
    probs, ids = torch.rand(tokens, experts, requires_grad=True).topk(top_k)
    with Wire() as ours:
        moe.combine(*moe.dispatch(x, ids, probs, num_experts=experts, mesh=mesh)).sum().backward()

    exchange = torch.distributed._functional_collectives.all_to_all_single
    send = torch.bincount(ids.flatten() // (experts // mesh.size()), minlength=mesh.size())
    receive = exchange(send, None, None, mesh).tolist()
    rows, _ = npu.npu_moe_token_permute(x.detach(), ids)
    with Wire() as usual:
        for _ in ("forward", "backward"):
            there = exchange(rows, receive, send.tolist(), mesh) + 0
            rows = exchange(there, send.tolist(), receive, mesh) + 0
    return ours.bytes / 2**20, usual.bytes / 2**20
