"""Attention over a sharded sequence: bytes and memory.

torchrun --standalone --nproc-per-node 4 -m benchmarks.attention
"""

import json

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import npu_sharding
from devtools.attention_cases import CASES, HEADS, attention, round_trip, tensors_of
from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire


def ulysses(case, mesh, length=64):
    """The same figure for all-to-alls written by hand, with key heads repeated up to the ranks."""
    ranks = mesh.size()

    def trade(x, cut, join):
        pieces = torch.stack(x.chunk(ranks, cut))
        pieces = funcol.all_to_all_single(pieces, [1] * ranks, [1] * ranks, mesh)
        return torch.cat(list(pieces), join)

    tensors = tensors_of(case._replace(layout="BSND"), length)
    own = [t.chunk(ranks, 1)[mesh.get_local_rank()] for t in tensors]
    with Wire() as wire:
        repeated = (t.repeat_interleave(max(1, ranks // t.shape[2]), 2) for t in own)
        traded = [trade(t, 2, 1).requires_grad_() for t in repeated]
        y = attention(*traded, HEADS // ranks, "BSND")[0]
        dy = trade(trade(y.detach(), 1, 2), 2, 1)
        for grad in torch.autograd.grad(y, traded, dy):
            trade(grad, 1, 2)
    return wire.bytes / tensors[0].nbytes


def scaling(ranks, length=131072, heads=32, key_heads=8, width=128):
    """Return the rule, and the bytes that a rank sends and keeps, for one layer of Llama-3-8B.

    The call runs on meta tensors and a fake process group.
    """
    kept = []

    def note(tensor):
        kept.append(getattr(tensor, "_local_tensor", tensor).nbytes)
        return tensor

    with fake_mesh(ranks) as mesh:
        local = (
            torch.empty(1, length // ranks, n, width, dtype=torch.bfloat16, device="meta")
            for n in (heads, key_heads, key_heads)
        )
        args = [placed(mesh, t.requires_grad_(), [Shard(1)]) for t in local]
        with Wire() as wire:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                y = attention(*args, heads, "BSND")[0]
            y.backward(y.detach())
        return npu_sharding.explain(attention, *args, heads, "BSND").rules[0], wire.bytes, sum(kept)


def main():
    """Under torchrun: print the figures as JSON. Without torch_npu the peer has no rule."""
    npu_sharding.stand_in()  # the wheel's Meta kernel of attention asks for the device
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (4,))
    rows = [
        [
            c.name,
            None,
            ulysses(c, mesh) if c.by_sequence else None,
            round_trip(c, mesh)[0],
            c.target,
        ]
        for c in CASES
    ]
    npu_sharding.disable()
    for row, case in zip(rows, CASES, strict=True):
        try:
            row[1] = round_trip(case, mesh)[0]
        except (RuntimeError, ValueError) as error:
            row[1] = f"raises {type(error).__name__}"
    if dist.get_rank() == 0:
        print(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
