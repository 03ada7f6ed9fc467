"""SmolLM2 reads a long text under context and tensor parallelism. Compare with transformers.

    torchrun --standalone --nproc-per-node 6 examples/smollm2_long.py [--text FILE] [--seeded]

It has 3 key heads. Tensor parallelism gives one to each of 3 ranks, and context parallelism divides
the text among the groups of 3. So any multiple of 3 ranks will do.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import DEVICES, ranks, say
from smollm2 import fused_copy, load
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from npu_sharding import debug

KEY_HEADS = 3
#: The placements of a [batch, sequence, hidden] tensor between the blocks, on the mesh (cp, tp).
BETWEEN_BLOCKS = Shard(1), Replicate()
#: The dim of each weight that tensor parallelism shards. The other weights are replicated.
SHARDED_DIMS = {
    "q_proj.weight": 0,
    "k_proj.weight": 0,
    "v_proj.weight": 0,
    "o_proj.weight": 1,
    "gate_up": 1,
    "down_proj.weight": 1,
    "lm_head.weight": 0,
}
#: The logits of so many tokens are compared at once.
CHUNK = 256


def parallelize(model, mesh):
    """Nothing here mentions attention: the planner sees that its sequence is sharded."""

    def distribute(tensor, on_tp):
        # Every rank has loaded the same weights, so none are sent.
        return distribute_tensor(tensor, mesh, [Replicate(), on_tp], src_data_rank=None)

    for name, weight in list(model.named_parameters()):
        dims = [dim for end, dim in SHARDED_DIMS.items() if name.endswith(end)]
        owner, _, attribute = name.rpartition(".")
        weight = distribute(weight.detach(), Shard(dims[0]) if dims else Replicate())
        setattr(model.get_submodule(owner), attribute, nn.Parameter(weight))
    for name, buffer in list(model.named_buffers()):
        setattr(model, name, distribute(buffer, Replicate()))
    for layer in model.layers:
        for block in (layer.self_attn, layer.mlp):
            block.register_forward_hook(lambda _, x, y: y.redistribute(placements=BETWEEN_BLOCKS))
    return model


def compare(logits, words, original):
    """Return the largest difference from transformers' logits, and the loss by each."""
    is_first = dist.get_rank() == 0
    logits = logits.redistribute(placements=[Replicate(), Shard(2)])
    hidden = original.model(words).last_hidden_state if is_first else None
    gap, losses = 0.0, torch.zeros(2, device=words.device)
    for start in range(0, words.shape[1], CHUNK):
        actual = logits[:, start : start + CHUNK].full_tensor()[0]
        if is_first:
            expected = original.lm_head(hidden[0, start : start + CHUNK])
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)
            gap = max(gap, (actual - expected).abs().max())
            following = words[0, start + 1 : start + 1 + CHUNK]
            for i, each in enumerate((actual, expected)):
                losses[i] += F.cross_entropy(each[: len(following)], following, reduction="sum")
    return gap, losses / (words.shape[1] - 1)


@torch.no_grad()
def main(options):
    groups, rest = divmod(dist.get_world_size(), KEY_HEADS)
    if rest:
        raise SystemExit(f"Start a multiple of {KEY_HEADS} ranks, as with --nproc-per-node 6.")
    original, words, _ = load(options.seeded, options.text.read_text(encoding="utf-8-sig"))
    most = original.config.max_position_embeddings
    words = words[:, : min(options.tokens, most)].to(options.device)
    if words.shape[1] < 2 * groups:
        raise SystemExit(f"Pass a text, and --tokens, of at least {2 * groups} tokens.")
    original = original.to(options.device)
    mesh = init_device_mesh(options.device, (groups, KEY_HEADS), mesh_dim_names=("cp", "tp"))
    model = parallelize(fused_copy(original).to(options.device), mesh)

    with debug.traffic() as traffic:
        logits = model(distribute_tensor(words, mesh, BETWEEN_BLOCKS))
    assert logits.placements == (Shard(1), Shard(2))
    say(f"{words.shape[1]} tokens on {groups} x {KEY_HEADS} ranks. The fused ops sent:\n{traffic}")
    gap, (loss, expected_loss) = compare(logits, words, original)
    say(f"The loss is {loss:.5f}, and transformers' {expected_loss:.5f}.")
    say(f"All logits match (largest difference {gap:.1e}).")


if __name__ == "__main__":
    manual = Path(__file__).parents[1] / "docs" / "notation.md"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=manual, help="by default a page of the manual")
    parser.add_argument("--tokens", type=int, default=4096, help="how many of its tokens to read")
    parser.add_argument("--seeded", action="store_true", help="a small random Llama; no download")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"--text: there is no file {options.text}")
    with ranks(options.device):
        main(options)
