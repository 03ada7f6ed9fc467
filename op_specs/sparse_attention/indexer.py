"""The lightning indexer, which returns the `k` best keys of each query, and their scores `y`.

- The batch `b` splits freely.
- The queries `s` split through a body, which needs all keys `t`.
- The heads `n` stay whole in the forward op, since their sum comes before the choice. The backward
  op splits them, and each head gives a term of the key's gradient.
- The width `d` stays whole: each product adds it up.

In TND, `m` counts the documents.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._common import Call, leaf, randn_bf16
from . import formula, shards
from .call import is_dense, require_valid_call, uncovered_feature

indexer = declare(
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
    ' Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",'
    " int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807,"
    " int next_tokens=9223372036854775807, bool return_value=False) -> (Tensor, Tensor)",
    "sparse_indices y",
    sparse_indices=torch.int32,
)
indexer_grad = declare(
    "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices,"
    " Tensor weights, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
    ' str? layout="BSND", int? sparse_mode=3, int? pre_tokens=9223372036854775807,'
    " int? next_tokens=9223372036854775807) -> (Tensor, Tensor, Tensor)",
    "d_query d_key d_weights",
)


def _index_by_ranges(part: Part, whole: Call, **local: object) -> tuple[Tensor, ...]:
    """Call the op on each range of this rank's queries, with the keys that the range sees."""
    return shards.by_ranges(indexer, part, whole, local)


def _differentiate_by_ranges(part: Part, whole: Call, **local: object) -> tuple[Tensor, ...]:
    """Call the op on each range of this rank's queries, and add up the key's gradients."""
    return shards.by_ranges(indexer_grad, part, whole, local)


def sample_ends(*ends: int) -> Tensor:
    return torch.tensor(ends, dtype=torch.int32)


def _samples() -> list[Call]:
    """The chips' backward op wants 2048 slots and as many keys, so only the last has gradients."""

    def sample(rows: tuple[int, ...], keys: tuple[int, ...], **options: object) -> Call:
        make = randn_bf16 if "sparse_count" in options else leaf
        tensors = {"query": make(*rows, 8, 128), "key": make(*keys, 1, 128)}
        return {**tensors, "weights": make(*rows, 8), **options}

    packed = {
        "layout_query": "TND",
        "layout_key": "TND",
        "actual_seq_lengths_query": sample_ends(1, 4),
        "actual_seq_lengths_key": sample_ends(3, 8),
    }
    return [
        sample((2, 4), (2, 8), sparse_count=6),
        sample((4,), (8,), sparse_count=4, return_value=True, **packed),
        sample((1, 4), (1, 2048), return_value=True),
    ]


def _backward_samples() -> list[Call]:
    def sample(rows: tuple[int, ...], keys: tuple[int, ...], **options: object) -> Call:
        indices = torch.full((*rows, 1, 2048), -1, dtype=torch.int32)
        indices[..., :8] = torch.randint(2048, (*rows, 1, 8))
        tensors = {"query": randn_bf16(*rows, 2, 128), "key": randn_bf16(*keys, 1, 128)}
        tensors |= {"dy": randn_bf16(*indices.shape), "weights": randn_bf16(*rows, 2)}
        return {**tensors, "sparse_indices": indices, **options}

    ends = {
        "actual_seq_lengths_query": sample_ends(1, 4),
        "actual_seq_lengths_key": sample_ends(8, 2048),
    }
    return [sample((1, 4), (1, 2048)), sample((4,), (2048,), layout="TND", **ends)]


_LENGTHS = "actual_seq_lengths_query actual_seq_lengths_key"

indexer.spec(
    [
        Form(
            """query: b s n d, key: b t 1 d, weights: b s n,
            actual_seq_lengths_query?: b, actual_seq_lengths_key?: b, block_table?: -
            -> sparse_indices: b s 1 k, y?: b s 1 k""",
            when=is_dense,
            split="b",
        ),
        Form(
            """query: s n d, key: t 1 d, weights: s n,
            actual_seq_lengths_query?: m, actual_seq_lengths_key?: m, block_table?: -
            -> sparse_indices: s 1 k, y?: s 1 k"""
        ),
    ],
    body=Body(_index_by_ranges, split="s", strided=True),
    sizes={"sparse_count": "k"},
    sequence="s t",
    plain=_LENGTHS,
    requires=require_valid_call,
    unless=uncovered_feature,
    samples=_samples,
)
indexer.differentiate(indexer_grad, of="query key weights", layout="layout_query")

indexer_grad.spec(
    [
        Form(
            """query: b s n d, key: b t 1 d, dy: b s 1 k, sparse_indices: b s 1 k, weights: b s n,
            actual_seq_lengths_query?: b, actual_seq_lengths_key?: b
            -> grad(query), grad(key), grad(weights)""",
            when=is_dense,
            split="b n",
        ),
        Form(
            """query: s n d, key: t 1 d, dy: s 1 k, sparse_indices: s 1 k, weights: s n,
            actual_seq_lengths_query?: m, actual_seq_lengths_key?: m
            -> grad(query), grad(key), grad(weights)""",
            split="n",
        ),
    ],
    body=Body(_differentiate_by_ranges, split="s", strided=True),
    linear="dy",
    sequence="s t",
    plain=_LENGTHS,
    requires=require_valid_call,
    samples=_backward_samples,
)

indexer.fake(formula.index_fake)
indexer.formula(formula.index)
indexer_grad.formula(formula.index_backward)
