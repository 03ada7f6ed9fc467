"""Train torchtitan-npu's DeepSeek-V3.2 in one CPU process, with its own unfused sparse attention.

    python -m tests.trainers.sparse_reference FOLDER

It reads FOLDER/batches.pt, and writes the first weights and each step's figures there. It needs a
process of its own, since to import torchtitan-npu patches torchtitan and asks for an NPU.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import npu_sharding

from . import titan_reference

NAME, FLAVOR = "deepseek_v32", "tinymodel"


def main(folder):
    npu_sharding.stand_in(device=True)
    importlib.import_module("torchtitan_npu")
    model = titan_reference.build(NAME, FLAVOR)
    titan_reference.save(model, folder / "weights")
    indexer_losses = []
    (layer,) = model.layers.values()
    attention = layer.attention.inner_attention
    attention.sdpa_backends = [SDPBackend.MATH]  # its own list has none for the CPU
    attention.register_forward_hook(
        lambda module, inputs, outputs: indexer_losses.append(outputs[0].item())
    )
    losses, norms = titan_reference.train(model, torch.load(folder / "batches.pt"))
    (folder / "figures.json").write_text(json.dumps([losses, norms, indexer_losses]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
