"""LLaMA-Factory with its NPU kernels, on a model with one dense layer and one of experts.

This is its v1 trainer, which the kernels belong to. The older one imports torchaudio.
"""

import json

import pytest
from transformers import Qwen3MoeConfig

from . import commands, pretrained, words

RANKS, STEPS, BATCH_SIZE = 2, 4, 4  # as in llama_factory.yaml
# On one rank. Activation checkpointing runs both layers' forward passes twice.
CALLS_PER_STEP = {
    "npu_rms_norm": 17,  # 4 in each layer, and the last norm
    "npu_rms_norm_backward": 9,
    "npu_rotary_mul": 8,
    "npu_rotary_mul_backward": 4,
    "npu_fusion_attention": 4,
    "npu_fusion_attention_grad": 2,
    "npu_swiglu": 4,
    "npu_swiglu_backward": 2,
    "npu_grouped_matmul": 8,  # 2 in each forward pass, and 4 in the backward pass
    "npu_moe_token_permute": 2,
    "npu_moe_token_permute_grad_v2": 1,
    "npu_moe_token_unpermute": 2,
    "npu_moe_token_unpermute_grad_v2": 1,
}


def message(role, tokens):
    content = [{"type": "text", "value": words.text(tokens)}]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


def write_conversations(path):
    """Write conversations of unequal lengths, so that batches have padding."""
    with path.open("w") as file:
        for index, row in enumerate(words.random_tokens(STEPS * BATCH_SIZE, 32)):
            messages = [message("user", row[:8]), message("assistant", row[8 : 16 + index])]
            print(json.dumps({"messages": messages}), file=file)


def logged(folder, key):
    lines = (folder / "trainer_log.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def test_npu_kernels_on_two_ranks_train_as_one_cpu_process_does(tmp_path):
    model, data = tmp_path / "model", tmp_path / "conversations.jsonl"
    config = Qwen3MoeConfig(
        **pretrained.SIZES,
        mlp_only_layers=[0],
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )
    pretrained.save(config, model)
    write_conversations(data)
    command = ["llamafactory-cli", "sft", commands.HERE / "llama_factory.yaml"]
    command += [f"model={model}", f"train_dataset={data}"]
    env = {"USE_V1": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": commands.free_port()}
    on_cpu, on_device = tmp_path / "cpu", tmp_path / "device"

    commands.run([*command, "flash_attn=eager"], on_cpu, env)
    command += ["flash_attn=flash_attention_2", "dist_config.name=fsdp2"]
    command += ["kernel_config.name=auto", "kernel_config.include_kernels=auto"]
    # It starts one rank for each device that it finds.
    _, calls = commands.run_on_device(command, on_device, env, devices=RANKS)

    for key in ("loss", "grad_norm"):
        assert len(logged(on_device, key)) == STEPS
        assert logged(on_device, key) == pytest.approx(logged(on_cpu, key), rel=1e-5)
    assert calls == {op: count * RANKS * STEPS for op, count in CALLS_PER_STEP.items()}
