"""torchtitan-npu through its own entry point, on 4 ranks, with its converters."""

import json
import re
import shutil
import sys
from dataclasses import dataclass

import pytest
import torch

from . import commands, sparse_reference, titan_reference, words

RANKS, BATCH_SIZE = 4, 4
STEPS = titan_reference.CONFIG["training"]["steps"]
SEQ_LEN = titan_reference.CONFIG["training"]["seq_len"]
LLAMA_CONVERTERS = "npu_rms_norm,npu_rope,npu_fusion_attention"
DEEPSEEK_CONVERTERS = "npu_rms_norm,npu_rope,npu_permute,npu_gmm"
CUSTOM_CP = "--parallelism.enable_custom_context_parallel"
# `npu_gmm` computes in bfloat16, whatever the model's dtype. A wrong expert, such as one with
# SwiGLU's halves swapped, changes the loss by about 1e-2.
DEEPSEEK_LOSS_TOLERANCE, DEEPSEEK_NORM_TOLERANCE = 2e-3, 2e-2
LLAMA_LAYERS = 6
SHARED_OPS = {"npu_rms_norm", "npu_rms_norm_backward", "npu_rotary_mul", "npu_rotary_mul_backward"}
LLAMA_OPS = SHARED_OPS | {"npu_fusion_attention", "npu_fusion_attention_grad"}
DEEPSEEK_OPS = SHARED_OPS | {
    # The attention converter is for Llama only. These two are the device's SDPA.
    "npu_fusion_attention_v3",
    "npu_fusion_attention_grad_v3",
    "npu_moe_token_permute",
    "npu_moe_token_permute_grad_v2",
    "npu_moe_token_unpermute",
    "npu_moe_token_unpermute_grad_v2",
    "_npu_moe_token_unpermute_with_routing_map",
    "npu_moe_token_unpermute_with_routing_map_grad",
    "npu_grouped_matmul",
    "npu_swiglu",
    "npu_swiglu_backward",
}
MXFP8_OPS = {"npu_dynamic_mx_quant", "npu_grouped_dynamic_mx_quant", "npu_quant_matmul"}
# e4m3 keeps 4 bits of each value. The run on the CPU is not quantised.
MXFP8_LOSS_TOLERANCE, MXFP8_NORM_TOLERANCE = 5e-3, 5e-2
# The two runs drift apart. By the last step that is 3e-3 to 5e-3, by the CPU's instruction set.
MXFP8_LAST_LOSS_TOLERANCE = 1e-2
SPARSE_OPS = {
    "npu_lightning_indexer",
    "npu_sparse_flash_attention",
    "npu_sparse_flash_attention_grad",
    "npu_sparse_lightning_indexer_grad_kl_loss",
}
# The indexer's loss falls by a third in one step, in bfloat16 here and in fp32 on the CPU.
INDEXER_TOLERANCE = 3e-2


@dataclass
class Job:
    """The options that name a model, its weights and its data, and what the CPU makes of them."""

    options: dict
    losses: list
    norms: list


def write_data(folder, data_parallel_degree):
    """Write the text and its tokenizer. Return each step's batch."""
    tokens = words.random_tokens(STEPS * BATCH_SIZE, SEQ_LEN + 1)
    (folder / "data").mkdir()
    lines = [json.dumps({"text": words.text(row)}) for row in tokens]
    (folder / "data" / "train.jsonl").write_text("\n".join(lines))
    words.tokenizer().save(str(folder / "tokenizer.json"))
    # Each data-parallel rank reads its own range of the rows.
    by_rank = tokens.view(data_parallel_degree, STEPS, -1, SEQ_LEN + 1)
    return by_rank.transpose(0, 1).flatten(1, 2)


def prepare(name, converters, folder, data_parallel_degree):
    model = titan_reference.build(name)
    titan_reference.save(model, folder / "weights")
    losses, norms = titan_reference.train(model, write_data(folder, data_parallel_degree))
    return Job(options_for(name, converters, folder, data_parallel_degree), losses, norms)


def options_for(name, converters, folder, data_parallel_degree):
    return {
        "job.config_file": titan_reference.CONFIG_FILE,
        "model.name": name,
        "model.converters": converters,
        "model.hf_assets_path": folder,
        "training.dataset_path": folder / "data",
        "training.local_batch_size": BATCH_SIZE // data_parallel_degree,
        "checkpoint.initial_load_path": folder / "weights",
    }


def train(options, folder, *flags, chip="A2"):
    """Return the losses and the gradients' norms that the run logged, and each op's calls."""
    command = ["torchrun", "--master-addr", "127.0.0.1", "--master-port", commands.free_port()]
    command += ["--nproc-per-node", str(RANKS), "-m", "torchtitan_npu.entry", *flags]
    command += [f"--{name}={value}" for name, value in options.items()]
    output, calls = commands.run_on_device(command, folder, chip=chip)
    # All ranks print the same figures, but a pipeline's earlier stages print a negative loss.
    steps = sorted(set(re.findall(r"step: +(\d+) +loss: +([\d.]+) +grad_norm: +([\d.]+)", output)))
    losses = [float(loss) for _, loss, _ in steps]
    norms = [float(norm) for _, _, norm in steps]
    return losses, norms, calls


def per_token(norms):
    """In a pipeline, torchtitan 0.2.2 takes the gradients of the tokens' summed loss."""
    return [norm / (BATCH_SIZE * SEQ_LEN) for norm in norms]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    job = prepare("llama3", LLAMA_CONVERTERS, folder, data_parallel_degree=1)
    job.options["experimental.custom_import"] = "accept_enable_gqa"
    return job


@pytest.fixture(scope="module")
def first_run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_run")
    options = {
        **llama.options,
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.context_parallel_degree": 2,
        "checkpoint.interval": 2,
    }
    return folder, *train(options, folder)


def test_llama_under_tensor_and_context_parallelism(llama, first_run):
    _, losses, norms, calls = first_run

    assert losses == pytest.approx(llama.losses, rel=1e-5)
    assert norms == pytest.approx(llama.norms, rel=1e-3)
    assert set(calls) == LLAMA_OPS
    # Activation checkpointing repeats some forward calls, but no backward one.
    passes = RANKS * STEPS
    assert calls["npu_rms_norm_backward"] == passes * (2 * LLAMA_LAYERS + 1)
    assert calls["npu_rotary_mul_backward"] == passes * 2 * LLAMA_LAYERS
    assert calls["npu_fusion_attention_grad"] == passes * LLAMA_LAYERS


def test_llama_resumes_from_that_checkpoint_under_tensor_and_pipeline_parallelism(
    llama, first_run, tmp_path
):
    first_folder, *_ = first_run
    shutil.copytree(first_folder / "checkpoint/step-2", tmp_path / "checkpoint/step-2")
    options = {
        **llama.options,
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.pipeline_parallel_degree": 2,
    }
    losses, norms, calls = train(options, tmp_path)

    assert losses == pytest.approx(llama.losses[2:], rel=1e-5)
    assert per_token(norms) == pytest.approx(llama.norms[2:], rel=1e-3)
    assert set(calls) == LLAMA_OPS


def test_deepseek_under_expert_and_pipeline_parallelism(tmp_path):
    deepseek = prepare("deepseek_v3", DEEPSEEK_CONVERTERS, tmp_path, data_parallel_degree=2)
    options = {
        **deepseek.options,
        "parallelism.expert_parallel_degree": 2,
        "parallelism.pipeline_parallel_degree": 2,
    }
    losses, norms, calls = train(options, tmp_path / "run")

    assert losses == pytest.approx(deepseek.losses, rel=DEEPSEEK_LOSS_TOLERANCE)
    assert per_token(norms) == pytest.approx(deepseek.norms, rel=DEEPSEEK_NORM_TOLERANCE)
    assert set(calls) == DEEPSEEK_OPS


def test_deepseek_in_bfloat16_under_expert_tensor_and_ulysses_context_parallelism(tmp_path):
    deepseek = prepare("deepseek_v3", DEEPSEEK_CONVERTERS, tmp_path, data_parallel_degree=1)
    options = {
        **deepseek.options,
        "job.custom_config_module": "torchtitan_npu.config.custom_config",
        "training.mixed_precision_param": "bfloat16",
        "parallelism.expert_parallel_degree": 4,
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.context_parallel_degree": 2,
        "parallelism.context_parallel_load_balancer": None,
    }
    losses, norms, calls = train(options, tmp_path / "run", CUSTOM_CP)

    assert losses == pytest.approx(deepseek.losses, rel=DEEPSEEK_LOSS_TOLERANCE)
    assert norms == pytest.approx(deepseek.norms, rel=DEEPSEEK_NORM_TOLERANCE)
    assert set(calls) == DEEPSEEK_OPS


def test_deepseek_in_mxfp8_under_expert_and_tensor_parallelism(tmp_path):
    converters = f"{DEEPSEEK_CONVERTERS},quantize.linear.mx,quantize.grouped_mm.mx"
    deepseek = prepare("deepseek_v3", converters, tmp_path, data_parallel_degree=2)
    options = {
        **deepseek.options,
        "experimental.custom_import": "find_grouped_mm",
        "training.mixed_precision_param": "bfloat16",
        "parallelism.expert_parallel_degree": 4,
        "parallelism.tensor_parallel_degree": 2,
        "quantize.linear.mx.recipe_name": "mxfp8",
        "quantize.linear.mx.filter_fqns": "output,router.gate",
        "quantize.grouped_mm.mx.fqns": "experts",
    }
    losses, norms, calls = train(options, tmp_path / "run", chip="950")

    assert losses[:-1] == pytest.approx(deepseek.losses[:-1], rel=MXFP8_LOSS_TOLERANCE)
    assert losses[-1] == pytest.approx(deepseek.losses[-1], rel=MXFP8_LAST_LOSS_TOLERANCE)
    assert norms == pytest.approx(deepseek.norms, rel=MXFP8_NORM_TOLERANCE)
    # On Ascend 950, the device's SDPA is the older pair of attention ops.
    assert set(calls) == {op.removesuffix("_v3") for op in DEEPSEEK_OPS} | MXFP8_OPS
    # Each quantised product has two quantised operands.
    products = calls["npu_quant_matmul"] + calls["npu_grouped_matmul"]
    assert calls["npu_dynamic_mx_quant"] + calls["npu_grouped_dynamic_mx_quant"] == 2 * products


def test_deepseek_v32_with_sparse_kernels_under_tensor_and_context_parallelism(tmp_path):
    """The chips want 2048 slots, so each query of this short text chooses all of its past."""
    steps = 2
    torch.save(write_data(tmp_path, data_parallel_degree=1)[:steps], tmp_path / "batches.pt")
    commands.run([sys.executable, "-m", "tests.trainers.sparse_reference", tmp_path], tmp_path)
    expected_losses, expected_norms, of_indexer = json.loads(
        (tmp_path / "figures.json").read_text()
    )
    options = {
        **options_for(sparse_reference.NAME, "npu_dsa", tmp_path, data_parallel_degree=1),
        "job.custom_config_module": "torchtitan_npu.config.custom_config",
        "model.flavor": sparse_reference.FLAVOR,
        "training.steps": steps,
        "training.mixed_precision_param": "bfloat16",
        "activation_checkpoint.mode": "none",
        "parallelism.tensor_parallel_degree": 2,
        "parallelism.context_parallel_degree": 2,
        "parallelism.context_parallel_load_balancer": None,
    }
    losses, norms, calls = train(options, tmp_path / "run", CUSTOM_CP, "--checkpoint.load_only")

    assert losses == pytest.approx(expected_losses, rel=DEEPSEEK_LOSS_TOLERANCE)
    assert norms == pytest.approx(expected_norms, rel=DEEPSEEK_NORM_TOLERANCE)
    logged = re.findall(r"indexer loss: ([\d.]+)", (tmp_path / "run" / "output.log").read_text())
    assert list(map(float, logged[::RANKS])) == pytest.approx(of_indexer, rel=INDEXER_TOLERANCE)
    assert calls == dict.fromkeys(SPARSE_OPS, RANKS * steps)
