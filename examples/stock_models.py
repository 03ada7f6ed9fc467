"""Train transformers' own Llama and Qwen3-MoE with torch_npu's ops swapped in, as NPU trainers do,
under FSDP2 with tensor and sequence parallelism. Compare each step with the unpatched model.

    torchrun --standalone --nproc-per-node 4 examples/stock_models.py [--device npu] [--chip A2]

The rotary tables and the attention mask stay the plain tensors that transformers makes.
"""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from launch import DEVICES, ranks, say
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from transformers.integrations import npu_flash_attention
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import npu_sharding

npu_sharding.stand_in()

import torch_npu  # noqa: E402

# The trainer's patches. None of them knows of DTensor.


def norm(self, x):
    return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]


def rotary(q, k, cos, sin):
    return [torch_npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (q, k)]


def attention(module, q, k, v, mask, scaling, **_):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return npu_flash_attention.npu_flash_attn_func(q, k, v, 0.0, scaling, causal=True), None


def mlp(self, x):
    gate_up = torch.cat((self.gate_proj(x), self.up_proj(x)), -1)
    return self.down_proj(torch_npu.npu_swiglu(gate_up))


def experts(self, x, ids, probs):
    counts = torch.histc(ids.float(), self.num_experts, 0, self.num_experts).long()
    groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    rows, order = torch_npu.npu_moe_token_permute(x, ids)
    (rows,) = torch_npu.npu_grouped_matmul([rows], [self.gate_up_proj.mT], **groups)
    rows = torch_npu.npu_swiglu(rows)
    (rows,) = torch_npu.npu_grouped_matmul([rows], [self.down_proj.mT], **groups)
    return torch_npu.npu_moe_token_unpermute(rows, order, probs)


def patch():
    llama.LlamaRMSNorm.forward = qwen.Qwen3MoeRMSNorm.forward = norm
    llama.apply_rotary_pos_emb = qwen.apply_rotary_pos_emb = rotary
    llama.LlamaMLP.forward = mlp
    qwen.Qwen3MoeExperts.forward = experts
    transformers.AttentionInterface.register("npu", attention)
    # transformers imports this name only where it finds an NPU.
    npu_flash_attention.npu_fusion_attention = torch_npu.npu_fusion_attention


def shard(model, mesh):
    """torch's own tensor and sequence parallelism, and FSDP2 over it."""
    replicated = Replicate()
    by_token = Shard(1)
    by_column = tp.ColwiseParallel(use_local_output=False)
    by_row = tp.RowwiseParallel(output_layouts=by_token, use_local_output=False)
    for layer in model.model.layers:
        plan = {
            "*_layernorm": tp.SequenceParallel(),
            "self_attn": tp.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": by_token},
                desired_input_kwarg_layouts={"hidden_states": replicated},
            ),
            "self_attn.[qkv]_proj": by_column,
            "self_attn.o_proj": by_row,
            "mlp": tp.PrepareModuleInput(input_layouts=by_token, desired_input_layouts=replicated),
        }
        if isinstance(layer.mlp, llama.LlamaMLP):
            plan |= {"mlp.gate_proj": by_column, "mlp.up_proj": by_column, "mlp.down_proj": by_row}
        else:
            plan["self_attn.?_norm"] = tp.SequenceParallel(sequence_dim=2)
            for owner, name, placement in (
                (layer.mlp.gate, "weight", replicated),
                (layer.mlp.experts, "gate_up_proj", Shard(1)),
                (layer.mlp.experts, "down_proj", Shard(2)),
            ):
                weight = distribute_tensor(getattr(owner, name), mesh["tp"], [placement])
                setattr(owner, name, nn.Parameter(weight))
            layer.mlp.register_forward_hook(lambda _, x, y: y.redistribute(placements=[by_token]))
        tp.parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(
            input_layouts=replicated, output_layouts=by_token, use_local_output=False
        ),
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=by_token, use_local_output=False),
    }
    tp.parallelize_module(model, mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"])


def make_models():
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,  # one for each tensor-parallel rank
        "initializer_range": 0.1,
        "use_cache": False,
    }
    routed = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return {
        "Llama": llama.LlamaForCausalLM(llama.LlamaConfig(intermediate_size=64, **sizes)),
        "Qwen3-MoE": qwen.Qwen3MoeForCausalLM(qwen.Qwen3MoeConfig(**routed, **sizes)),
    }


def train(model, batches, loss_of):
    """Yield each step's loss and gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for text in batches:
        logits = model(text[:, :-1]).logits
        loss = loss_of(logits.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        yield loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad()


def main(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    models = {name: model.to(device) for name, model in make_models().items()}
    batches = (torch.randint(64, (3, 4, 1)) + 3 * torch.arange(13)) % 64  # count in threes
    batches = batches.to(device)
    unpatched = {}
    for name, model in models.items():
        unpatched[name] = list(train(copy.deepcopy(model), batches, F.cross_entropy))

    def fused_loss(logits, targets):
        targets = distribute_tensor(targets, mesh["tp"], [Replicate()])
        return torch_npu.npu_cross_entropy_loss(logits, targets)[0].squeeze(0)

    patch()
    local_batches = batches.chunk(2, 1)[mesh["dp"].get_local_rank()]
    for name, model in models.items():
        model.set_attn_implementation("npu")
        steps = train(shard(model, mesh), local_batches, fused_loss)
        largest = 0.0
        for (loss, grads), expected in zip(steps, unpatched[name], strict=True):
            loss = loss.full_tensor() / dist.get_world_size()
            grads = {key: grad.full_tensor() for key, grad in grads.items()}
            dist.all_reduce(loss)  # the mean over the ranks
            torch.testing.assert_close((loss, grads), expected, rtol=1e-4, atol=1e-5)
            expected_loss, expected_grads = expected
            for key, grad in grads.items():
                largest = max(largest, (grad - expected_grads[key]).abs().max())
            say(f"{name}: loss {loss:.6f} on 4 ranks, {expected_loss:.6f} unpatched")
        say(f"{name}: losses and gradients match (gradients within {largest:.1e}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=DEVICES)
    parser.add_argument("--chip", choices=["A2", "A3", "950"], help="be as strict as this chip")
    options = parser.parse_args()
    npu_sharding.stand_in(options.chip)
    with ranks(options.device):
        main(options.device)
