"""transformers' `Trainer`, whose flash attention on an NPU is `npu_fusion_attention`."""

import json
import sys

import pytest
from transformers import LlamaConfig

from . import commands, pretrained, words

# Batches of 2. One without padding is passed in the BSND layout, and one with padding in TND.
LENGTHS = [32, 32, 32, 19, 24, 24, 7, 30]
STEPS = len(LENGTHS) // 2
PROGRAM = [sys.executable, "-m", "train_with_trainer"]


def logged(folder, key):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [step[key] for step in history if key in step]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    pretrained.save(LlamaConfig(**pretrained.SIZES), folder)
    rows = words.random_tokens(len(LENGTHS), max(LENGTHS))
    texts = [words.text(row[:length]) for row, length in zip(rows, LENGTHS, strict=True)]
    (folder / "texts.json").write_text(json.dumps(texts))
    return folder


@pytest.fixture(scope="module")
def on_cpu(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer_on_cpu")
    commands.run([*PROGRAM, model, "eager", "float32"], folder)
    return folder


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_flash_attention_trains_as_eager_attention_does(
    model, on_cpu, tmp_path, precision, tolerance
):
    _, calls = commands.run_on_device([*PROGRAM, model, "flash_attention_2", precision], tmp_path)

    for key in ("loss", "grad_norm"):
        assert len(logged(tmp_path, key)) == STEPS
        assert logged(tmp_path, key) == pytest.approx(logged(on_cpu, key), rel=tolerance)
    attentions = pretrained.LAYERS * STEPS
    assert calls == {"npu_fusion_attention": attentions, "npu_fusion_attention_grad": attentions}
