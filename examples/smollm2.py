"""Run SmolLM2 on fused ops under tensor and sequence parallelism, and compare with transformers.

    torchrun --standalone --nproc-per-node 3 examples/smollm2.py [--seeded] [--device cuda]

It has 9 query heads and 3 key heads, hence 3 ranks.
"""

import argparse

import torch
import torch.distributed as dist
from launch import DEVICES, ranks
from torch.distributed.device_mesh import init_device_mesh
from transformer import Config, Transformer, parallelize
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(seeded, text="The three primary colours are"):
    """Return transformers' model, the text's tokens, and a function from tokens to text."""
    if seeded:
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=96,
            hidden_size=72,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=9,
            num_key_value_heads=3,
            initializer_range=0.2,
            max_position_embeddings=8192,
            eos_token_id=None,
        )
        return LlamaForCausalLM(config), torch.tensor([list(text.encode())]) % 96, str
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(text, return_tensors="pt").input_ids
    return LlamaForCausalLM.from_pretrained(NAME).float(), prompt, tokenizer.decode


def fused_copy(original):
    """Return the decoder of transformer.py, with the weights of transformers' model."""
    source = original.config
    # transformers 5 keeps theta in `rope_parameters`.
    theta = getattr(source, "rope_theta", None) or source.rope_parameters["rope_theta"]
    config = Config(
        vocabulary=source.vocab_size,
        hidden=source.hidden_size,
        inner=source.intermediate_size,
        layers=source.num_hidden_layers,
        heads=source.num_attention_heads,
        key_heads=source.num_key_value_heads,
        theta=theta,
        epsilon=source.rms_norm_eps,
        length=source.max_position_embeddings,
    )
    model = Transformer(config)
    weights = {name.removeprefix("model."): value for name, value in original.state_dict().items()}
    for index in range(config.layers):
        mlp = f"layers.{index}.mlp"
        gate = weights.pop(f"{mlp}.gate_proj.weight")
        up = weights.pop(f"{mlp}.up_proj.weight")
        weights[f"{mlp}.gate_up"] = torch.stack((gate, up))
    model.load_state_dict(weights)
    return model


@torch.no_grad()
def main(options):
    original, prompt, decode = load(options.seeded)
    original, prompt = original.to(options.device), prompt.to(options.device)
    mesh = init_device_mesh(options.device, (3,))
    model = parallelize(fused_copy(original).to(options.device), mesh)

    words = prompt
    for _ in range(options.tokens):
        logits = model(words).full_tensor()
        words = torch.cat((words, logits[:, -1:].argmax(2)), 1)
    expected = original(words[:, :-1]).logits
    text = original.generate(prompt, max_new_tokens=options.tokens, do_sample=False)
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(words[:, : text.shape[1]], text)
    if dist.get_rank() == 0:
        print(decode(words[0]))
        gap = (logits - expected).abs().max()
        print(f"Text and logits match transformers' (largest difference {gap:.1e}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeded", action="store_true", help="a small random Llama; no download")
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    options = parser.parse_args()
    with ranks(options.device):
        main(options)
