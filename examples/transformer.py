"""A Llama or Qwen3-MoE decoder, written with the fused ops. It runs on tensors and on DTensors.

Its parameters are named as in transformers, but the gate and up projections are fused.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from npu_sharding import moe

npu = torch.ops.npu


@dataclass
class Config:
    vocabulary: int
    hidden: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    theta: float = 1e4
    epsilon: float = 1e-6
    experts: int = 0  # with experts, queries and keys are normed too, as in Qwen3
    top_k: int = 2
    length: int = 2048  # the most tokens that it reads


class Norm(nn.Module):
    def __init__(self, size, config):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = config.epsilon

    def forward(self, x, residual=None):
        """Return the norm of `x + residual`, and that sum."""
        if residual is None:
            return npu.npu_rms_norm(x, self.weight, self.epsilon)[0], x
        normed, _, total = npu.npu_add_rms_norm(x, residual, self.weight, self.epsilon)
        return normed, total


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.width = config.hidden // config.heads
        self.q_proj = nn.Linear(config.hidden, config.hidden, bias=False)
        self.k_proj = nn.Linear(config.hidden, config.key_heads * self.width, bias=False)
        self.v_proj = nn.Linear(config.hidden, config.key_heads * self.width, bias=False)
        self.o_proj = nn.Linear(config.hidden, config.hidden, bias=False)
        self.q_norm = Norm(self.width, config) if config.experts else None
        self.k_norm = Norm(self.width, config) if config.experts else None

    def forward(self, x, *, cos, sin, causal):
        batch, length = x.shape[:2]
        q = self.q_proj(x).view(batch, length, -1, self.width)
        k = self.k_proj(x).view(batch, length, -1, self.width)
        v = self.v_proj(x).view(batch, length, -1, self.width)
        if self.q_norm:
            q, k = self.q_norm(q)[0], self.k_norm(k)[0]
        q, k = npu.npu_rotary_mul(q, cos, sin), npu.npu_rotary_mul(k, cos, sin)
        # BSND is [batch, sequence, heads, width], and sparse mode 2 is causal attention.
        y = npu.npu_fusion_attention(
            q, k, v, self.heads, "BSND", atten_mask=causal, sparse_mode=2, scale=self.width**-0.5
        )[0]
        return self.o_proj(y.flatten(2))


class Dense(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_up = nn.Parameter(
            torch.randn(2, config.inner, config.hidden) / config.hidden**0.5
        )
        self.down_proj = nn.Linear(config.inner, config.hidden, bias=False)

    def forward(self, x):
        # With the inner dim sharded, each rank has its part of both halves of [gate | up]. That is
        # _StridedShard(2, split_factor=2), for which npu_swiglu sends nothing.
        weight = self.gate_up
        if torch.__version__ < "2.13" and isinstance(weight, DTensor):
            # Before torch 2.13, `flatten` cannot make a strided shard, so gather the weight.
            weight = weight.redistribute(placements=[Replicate()] * weight.device_mesh.ndim)
        both = nn.functional.linear(x, weight.flatten(0, 1))
        return self.down_proj(npu.npu_swiglu(both))


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.mesh = None  # the ranks that hold the experts. With None, this rank holds all
        self.gate = nn.Linear(config.hidden, config.experts, bias=False)
        self.up = nn.Parameter(torch.randn(config.experts, config.hidden, 2 * config.inner) / 8)
        self.down = nn.Parameter(torch.randn(config.experts, config.inner, config.hidden) / 8)

    def forward(self, x):
        scores, ids = self.gate(x).topk(self.config.top_k)
        rows, route = moe.dispatch(
            x, ids, scores.softmax(-1), num_experts=self.config.experts, mesh=self.mesh, min_rows=2
        )
        rows = npu.npu_swiglu(self.product(rows, self.up, route))
        return moe.combine(self.product(rows, self.down, route), route)

    def product(self, rows, weight, route):
        """Multiply each row by its expert's matrix."""
        groups = {
            "group_list": route.counts,
            "group_list_type": 1,  # the list holds the groups' sizes
            "group_type": 0,  # the rows are grouped
            "split_item": 2,  # the result is one tensor
        }
        return npu.npu_grouped_matmul([rows], [route.local(weight)], **groups)[0]


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm = Norm(config.hidden, config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config.hidden, config)
        self.mlp = Experts(config) if config.experts else Dense(config)

    def forward(self, x, residual, tables):
        x, residual = self.input_layernorm(x, residual=residual)
        x = self.self_attn(x, **tables)
        x, residual = self.post_attention_layernorm(x, residual=residual)
        return self.mlp(x), residual


class Transformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocabulary, config.hidden)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = Norm(config.hidden, config)
        self.lm_head = nn.Linear(config.hidden, config.vocabulary, bias=False)
        width = config.hidden // config.heads
        frequencies = config.theta ** -(torch.arange(0, width, 2) / width)
        angles = torch.outer(torch.arange(config.length).float(), frequencies)
        angles = angles.repeat(1, 2).view(1, config.length, 1, width)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        # The causal modes of `npu_fusion_attention` take a mask of this size, for any length.
        causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        self.register_buffer("causal", causal, persistent=False)

    def forward(self, words, targets=None):
        """Return the logits or, given targets, the mean loss."""
        length = words.shape[1]
        tables = {"cos": self.cos[:, :length], "sin": self.sin[:, :length], "causal": self.causal}
        x = self.embed_tokens(words)
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, tables)
        logits = self.lm_head(self.norm(x, residual=residual)[0])
        if targets is None:
            return logits
        return npu.npu_cross_entropy_loss(logits.flatten(0, 1), targets.flatten())[0]


def parallelize(model, mesh):
    """Tensor and sequence parallelism, with DTensors from one end to the other."""
    by_column = ColwiseParallel(use_local_output=False)
    by_row = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    whole_sequence = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    for layer in model.layers:
        plan = {
            "*_layernorm": SequenceParallel(),
            "self_attn": whole_sequence,
            "self_attn.[qkv]_proj": by_column,
            "self_attn.o_proj": by_row,
        }
        if isinstance(layer.mlp, Dense):
            plan |= {"mlp": whole_sequence, "mlp.down_proj": by_row}
            layer.mlp.gate_up = nn.Parameter(distribute_tensor(layer.mlp.gate_up, mesh, [Shard(1)]))
        else:
            plan |= {
                "self_attn.?_norm": SequenceParallel(sequence_dim=2),
                "mlp.gate": SequenceParallel(),
            }
        parallelize_module(layer, mesh, plan)
    plan = {
        "embed_tokens": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
        ),
        "norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    for name, buffer in list(model.named_buffers()):
        setattr(model, name, distribute_tensor(buffer, mesh, [Replicate()]))
    return parallelize_module(model, mesh, plan)
