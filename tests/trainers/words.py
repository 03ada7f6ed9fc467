"""A generated language in which token 7 is the word "w7", and its tokenizer."""

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

VOCABULARY_SIZE = 64


def tokenizer():
    """Return a tokenizer that reads any other word as token 0."""
    vocabulary = {f"w{token}": token for token in range(VOCABULARY_SIZE)}
    result = Tokenizer(WordLevel(vocabulary, unk_token="w0"))
    result.pre_tokenizer = Whitespace()
    return result


def random_tokens(rows, length):
    """Return rows that count up in steps of 1 or 2, which a model starts to learn at once."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(VOCABULARY_SIZE, (rows, 1), generator=generator)
    increments = torch.randint(1, 3, (rows, length), generator=generator)
    return (starts + increments.cumsum(1)) % VOCABULARY_SIZE


def text(tokens):
    return " ".join(f"w{token}" for token in tokens.tolist())
