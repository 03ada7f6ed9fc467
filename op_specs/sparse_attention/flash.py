"""Sparse flash attention, in which each query attends to the `k` keys that it has chosen.

- The batch `b` splits freely.
- So do the query heads `n`, into as many as the chips take. They share the one key head, so each
  gives a term of its gradient. The statistics have the heads last.
- The queries `s` split through a body, which needs all keys `t`.
- The widths `d` and `r` stay whole: each score adds them up.

The op is linear in `value`, but a chip wants that to equal `key`. In TND, `m` counts the documents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._chips import shard_keeps_limits
from .._common import Call, leaf
from . import formula, shards
from .call import is_dense, is_packed, require_valid_call, uncovered_feature
from .indexer import sample_ends

attention = declare(
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,"
    " float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    ' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,'
    " int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,"
    " int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor)",
    "out softmax_max softmax_sum",
    softmax_max=torch.float32,
    softmax_sum=torch.float32,
)
attention_grad = declare(
    "npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor? value,"
    " Tensor sparse_indices, Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum,"
    " float scale_value, int sparse_block_size, Tensor? query_rope=None, Tensor? key_rope=None,"
    ' Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, str? layout="BSND",'
    " int? sparse_mode=3, int? pre_tokens=9223372036854775807,"
    " int? next_tokens=9223372036854775807, int? attention_mode=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "d_query d_key d_value d_query_rope d_key_rope",
)

#: The most sequences that the chips' backward op and loss take.
MOST_SEQUENCES = 256


def _attend_by_ranges(part: Part, whole: Call, **local: object) -> tuple[Tensor, ...]:
    """Call the op on each range of this rank's queries, with the keys that the range sees."""
    return shards.by_ranges(attention, part, whole, local)


def _differentiate_by_ranges(part: Part, whole: Call, **local: object) -> tuple[Tensor, ...]:
    """Call the op on each range of this rank's queries, and add up the keys' gradients."""
    return shards.by_ranges(attention_grad, part, whole, local)


def _chips_take_shard(whole: Call, **shard: object) -> bool:
    """The chips take a shard with this many heads."""
    return shard_keeps_limits(attention, whole, shard)


def _chips_take_shard_of_gradient(whole: Call, **shard: object) -> bool:
    """The chips take a shard with this many heads."""
    return shard_keeps_limits(attention_grad, whole, shard)


def _has_room_for_a_document(ranges: Callable[..., object], **whole: Any) -> bool:
    """The document that the body adds in TND is not one too many for the chips."""
    return not is_packed(whole) or whole["actual_seq_qlen"].shape[0] != MOST_SEQUENCES


def sample(rows: tuple[int, ...], keys: tuple[int, ...], heads: int, **options: object) -> Call:
    """Each query has chosen the first key, so that it sees one, and two of the next four."""
    indices = torch.full((*rows, 1, 1024), -1, dtype=torch.int32)
    indices[..., 0] = 0
    indices[..., 1:3] = 1 + torch.rand(*rows, 1, 4).argsort(-1)[..., :2]
    key = leaf(*keys, 1, 512)
    return {
        "query": leaf(*rows, heads, 512),
        "key": key,
        "value": key.detach().clone().requires_grad_(),
        "sparse_indices": indices,
        "scale_value": 576**-0.5,
        "query_rope": leaf(*rows, heads, 64),
        "key_rope": leaf(*keys, 1, 64),
        "attention_mode": 2,
        "return_softmax_lse": True,
        **options,
    }


def _samples() -> list[Call]:
    ends = {
        "actual_seq_lengths_query": sample_ends(1, 4),
        "actual_seq_lengths_kv": sample_ends(3, 8),
    }
    lengths = {
        "actual_seq_lengths_query": sample_ends(4, 4),
        "actual_seq_lengths_kv": sample_ends(6, 4),
    }
    return [
        sample((2, 4), (2, 4), 4),
        sample((4,), (8,), 2, layout_query="TND", layout_kv="TND", **ends),
        sample((2, 4), (2, 6), 2, **lengths),
    ]


attention.spec(
    [
        Form(
            """query: b s n d, key: b t 1 d, value?: b t 1 d, sparse_indices: b s 1 k,
            query_rope?: b s n r, key_rope?: b t 1 r, sinks?: n,
            actual_seq_lengths_query?: b, actual_seq_lengths_kv?: b, block_table?: -
            -> out: b s n d, softmax_max?: b 1 s n, softmax_sum?: b 1 s n""",
            when=is_dense,
            split="b n",
        ),
        Form(
            """query: s n d, key: t 1 d, value?: t 1 d, sparse_indices: s 1 k,
            query_rope?: s n r, key_rope?: t 1 r, sinks?: n,
            actual_seq_lengths_query?: m, actual_seq_lengths_kv?: m, block_table?: -
            -> out: s n d, softmax_max?: 1 s n, softmax_sum?: 1 s n""",
            split="n",
        ),
    ],
    body=Body(_attend_by_ranges, split="s", strided=True),
    where=_chips_take_shard,
    sequence="s t",
    plain="actual_seq_lengths_query actual_seq_lengths_kv",
    requires=require_valid_call,
    unless=uncovered_feature,
    samples=_samples,
)

# As in torch_npu, `sinks` gets no gradient. The others' are right, since the statistics count it.
attention.differentiate(
    attention_grad,
    of="query key value query_rope key_rope",
    actual_seq_qlen="actual_seq_lengths_query",
    actual_seq_kvlen="actual_seq_lengths_kv",
    layout="layout_query",
)

attention_grad.spec(
    [
        Form(
            """query: b s n d, key: b t 1 d, value?: b t 1 d, sparse_indices: b s 1 k,
            d_out: b s n d, out: b s n d, softmax_max: b 1 s n, softmax_sum: b 1 s n,
            query_rope?: b s n r, key_rope?: b t 1 r, actual_seq_qlen?: b, actual_seq_kvlen?: b
            -> grad(query), grad(key), grad(value), grad(query_rope), grad(key_rope)""",
            when=is_dense,
            split="b n",
        ),
        Form(
            """query: s n d, key: t 1 d, value?: t 1 d, sparse_indices: s 1 k,
            d_out: s n d, out: s n d, softmax_max: 1 s n, softmax_sum: 1 s n,
            query_rope?: s n r, key_rope?: t 1 r, actual_seq_qlen?: m, actual_seq_kvlen?: m
            -> grad(query), grad(key), grad(value), grad(query_rope), grad(key_rope)""",
            split="n",
        ),
    ],
    body=Body(_differentiate_by_ranges, split="s", strided=True, where=_has_room_for_a_document),
    where=_chips_take_shard_of_gradient,
    linear="d_out",
    sequence="s t",
    plain="actual_seq_qlen actual_seq_kvlen",
    requires=require_valid_call,
)

attention.fake(formula.attend_fake)
attention.formula(formula.attend)
attention_grad.fake(formula.attend_backward_fake)
attention_grad.formula(formula.attend_backward)
