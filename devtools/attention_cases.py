"""Calls of attention on 4 ranks, each with a target for the bytes that a rank sends."""

from typing import NamedTuple

import torch
from torch.distributed.tensor import Replicate, Shard

from devtools.byte_cases import Arrive
from devtools.wire import Wire
from npu_sharding._tools.harness.assertion import distribute

attention, HEADS, WIDTH = torch.ops.npu.npu_fusion_attention, 8, 16


class Case(NamedTuple):
    name: str
    key_heads: int
    target: float
    by_sequence: bool = True
    layout: str = "BSND"


CASES = [
    Case("8 key heads, by sequence", 8, 1.5),
    Case("2 key heads, by sequence", 2, 1.125),
    Case("1 key head, by sequence", 1, 0.5625),
    Case("2 key heads; query by head, keys replicated", 2, 0.75, by_sequence=False),
    Case("TND, documents that end where the shards do", 8, 0, layout="TND"),
]


def tensors_of(case, length):
    torch.manual_seed(0)
    batch = [] if case.layout == "TND" else [1]
    return [torch.randn(*batch, length, n, WIDTH) for n in (HEADS, case.key_heads, case.key_heads)]


def round_trip(case, mesh, length=64):
    """Return the bytes that a rank sends over those of the whole query, and q, k and v.

    The output and every gradient end where their input was.
    """
    tensors, options = tensors_of(case, length), {}
    placements = [Shard(case.layout.index("N") - 1)] * 3
    if not case.by_sequence:
        placements = [Shard(2), Replicate(), Replicate()]
    if case.layout == "TND":
        ends = list(range(length // 8, length + 1, length // 8))
        options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    args = [
        distribute(t.requires_grad_(), mesh, [p]) for t, p in zip(tensors, placements, strict=True)
    ]
    with Wire() as wire:
        y = Arrive.apply(attention(*args, HEADS, case.layout, **options)[0], placements[0])
        for grad, placement in zip(
            torch.autograd.grad(y, args, y.detach()), placements, strict=True
        ):
            grad.redistribute(placements=[placement])
    return wire.bytes / tensors[0].nbytes, tensors
