"""Run torchtitan 0.4.0's smallest Llama on 2 ranks, with and without the fused ops.

It has tensor and sequence parallelism, and torchtitan's type check is on. The first rank prints
what it found, as JSON.
"""

import json
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import spmd_types as spmd
import torch
import torch.distributed as dist
import torch.distributed.pipelining
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import npu_sharding

# torchtitan imports two names of a later torch, for its pipelines. It takes "cuda" for a device.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    if not hasattr(dist.pipelining, name):
        setattr(dist.pipelining, name, object)
with patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.distributed.parallelism_context import ParallelismContext
    from torchtitan.models.common.activation import SwiGLU
    from torchtitan.models.common.attention.attention import FlexInnerAttention
    from torchtitan.models.common.nn_modules import RMSNorm
    from torchtitan.models.common.rope import ComplexRoPE
    from torchtitan.models.llama3.flavors import ParallelismConfig, build_model_config

npu = torch.ops.npu
TOKENS = 32


def fused_norm(self, input):
    return npu.npu_rms_norm(input, self.weight, self.eps)[0]


def fused_rotary(query, key, rope_cache, inverse=False):
    cos, sin = (x.repeat_interleave(2, -1) for x in torch.view_as_real(rope_cache).unbind(-1))
    return tuple(npu.npu_rotary_mul(x, cos, sin, "interleave") for x in (query, key))


def fused_swiglu(self, gate_up, offsets=None):
    return npu.npu_swiglu(gate_up, -2).squeeze(-2)


def swiglu_across_shards(self, gate_up, offsets=None):
    """The last dim is sharded, so each rank would halve its own part. The shapes all fit."""
    return npu.npu_swiglu(gate_up, -1).transpose(-1, -2).flatten(-2)


def future_keys():
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)


def fused_attention(self, q_THK, k_THK, v_THV, *, scale=None, **_):
    tokens, heads, width = q_THK.shape  # this rank's heads
    ends = {"actual_seq_qlen": [tokens], "actual_seq_kvlen": [tokens]}
    scale = scale or width**-0.5
    return npu.npu_fusion_attention(
        q_THK, k_THK, v_THV, heads, "TND", atten_mask=future_keys(), scale=scale, **ends
    )[0]


def torchs_attention(self, q_THK, k_THK, v_THV, *, scale=None, **_):
    """torchtitan's flex attention has no backward pass on the CPU."""
    q, k, v = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(0, 1)


FUSED = {
    (RMSNorm, "forward"): fused_norm,
    (ComplexRoPE, "apply_rotary_emb"): staticmethod(fused_rotary),
    (SwiGLU, "__call__"): fused_swiglu,
    (FlexInnerAttention, "forward"): fused_attention,
}


class FusedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "npu":
            self.counts[func.__name__.removesuffix(".default")] += 1
        return func(*args, **(kwargs or {}))


def step(context, replacements, backward=True):
    """Build the model, and return the loss of one batch, with this rank's gradients."""
    parallelism = ParallelismConfig(tensor_parallel_degree=2, enable_sequence_parallel=True)
    config = build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=TOKENS, attn_backend="flex"
    )
    config.layers = config.layers[:2]
    with ExitStack() as stack:
        for (owner, name), function in replacements.items():
            stack.enter_context(patch.object(owner, name, function))
        torch.manual_seed(0)
        with context.activate_spmd():
            model = config.build()
            model._parallelize(context)
            with torch.no_grad():
                model.init_weights()
                for weight in model.parameters():  # so that each layer and shard shows in the loss
                    rank = dist.get_rank() if spmd.V in spmd.get_local_type(weight).values() else 0
                    weight.add_(torch.randn(2, *weight.shape)[rank] / 8)
            text = torch.randint(config.vocab_size, (TOKENS + 1,))
            batch = {"input": text[:-1], "labels": text[1:], "positions": torch.arange(TOKENS)}
            tokens, labels, options, _ = model.preprocess_inputs(
                batch, parallelism_context=context, parallelism=parallelism
            )
        loss_of = CrossEntropyLoss.Config(global_vocab_size=config.vocab_size).build()
        with context.activate_spmd(typechecking=True), torch.set_grad_enabled(backward):
            loss, _ = loss_of(model(tokens, **options), labels)
            if backward:
                with spmd.no_typecheck():
                    loss.backward()
    return loss.item() / TOKENS, [weight.grad for weight in model.parameters()]


def error_of(context, replacements):
    try:
        step(context, replacements)
    except spmd.SpmdTypeError as error:
        return str(error)
    return None


def main():
    dist.init_process_group("gloo")
    torch.compiler.set_stance("force_eager")
    degrees = dict.fromkeys(("dp_replicate", "dp_shard", "cp", "pp", "ep"), 1)
    context = ParallelismContext(**degrees, tp=2, world_size=2, enable_sequence_parallel=True)
    context.build_mesh()

    unpatched_loss, _ = step(context, {}, backward=False)
    _, expected = step(context, {(FlexInnerAttention, "forward"): torchs_attention})
    npu_sharding.spmd.enable()
    with FusedCalls() as calls:
        loss, gradients = step(context, FUSED)
    pairs = zip(gradients, expected, strict=True)
    found = {
        "unpatched loss": unpatched_loss,
        "loss": loss,
        "gradient error": max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs),
        "calls": calls.counts,
        "planted": error_of(context, FUSED | {(SwiGLU, "__call__"): swiglu_across_shards}),
    }
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
