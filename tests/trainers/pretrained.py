"""Write a model with random weights to a folder, in the format of transformers."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from . import words

LAYERS = 2
SIZES = {
    "vocab_size": words.VOCABULARY_SIZE + 1,  # and the padding token
    "num_hidden_layers": LAYERS,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # With the usual 0.02, attention is almost uniform, and a wrong one would give the same loss.
    "initializer_range": 0.1,
}


def save(config, folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words.tokenizer(), pad_token="<pad>")
    tokenizer.save_pretrained(folder)
