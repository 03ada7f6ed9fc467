"""The loss that trains the indexer to score keys as attention weighs them, with its gradients.

- The batch `b` splits freely, and each shard gives a term of the loss.
- So do the queries `s`, through a body, which needs all keys `t`.
- Neither attention's heads `n` nor the indexer's `h` split: each sum comes before a logarithm.

The op returns the gradients itself, and has no derivative.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._common import Call, randn_bf16
from . import flash, formula, shards
from .call import is_dense, require_valid_call
from .indexer import sample_ends

kl_loss = declare(
    "npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index,"
    " Tensor key_index, Tensor weights, Tensor sparse_indices, Tensor softmax_max,"
    " Tensor softmax_sum, float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None,"
    ' SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout="BSND",'
    " int? sparse_mode=3, int? pre_tokens=9223372036854775807,"
    " int? next_tokens=9223372036854775807, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "d_query_index d_key_index d_weights loss",
    loss=torch.float32,
)


def _by_ranges(part: Part, whole: Call, **local: object) -> tuple[Tensor, ...]:
    """Call the op on each range of this rank's queries. Add up the losses and the key's terms."""
    return shards.by_ranges(kl_loss, part, whole, local)


def _sample(rows: tuple[int, ...], keys: tuple[int, ...], *ends: list[int]) -> Call:
    """The statistics are those of attention on the same tensors."""
    of_attention, own = flash.sample(rows, keys, 32), {}
    if ends:
        query_ends, key_ends = ends
        own = {"layout": "TND", "actual_seq_qlen": query_ends, "actual_seq_klen": key_ends}
        of_attention |= {
            "layout_query": "TND",
            "layout_kv": "TND",
            "actual_seq_lengths_query": sample_ends(*query_ends),
            "actual_seq_lengths_kv": sample_ends(*key_ends),
        }
    with torch.no_grad():
        _, largest, total = (flash.attention.reference_kernel or flash.attention)(**of_attention)
    shared = "query", "key", "query_rope", "key_rope", "sparse_indices"
    return {
        **{name: of_attention[name].detach() for name in shared},
        "query_index": randn_bf16(*rows, 8, 128),
        "key_index": randn_bf16(*keys, 1, 128),
        "weights": randn_bf16(*rows, 8) / 32,
        "softmax_max": largest,
        "softmax_sum": total,
        "scale_value": of_attention["scale_value"],
        **own,
    }


kl_loss.spec(
    [
        Form(
            """query: b s n d, key: b t 1 d, query_rope?: b s n r, key_rope?: b t 1 r, sinks?: n,
            query_index: b s h e, key_index: b t 1 e, weights: b s h, sparse_indices: b s 1 k,
            softmax_max: b 1 s n, softmax_sum: b 1 s n
            -> grad(query_index), grad(key_index), grad(weights), loss: 1 | sum b s""",
            when=is_dense,
            split="b",
        ),
        Form(
            """query: s n d, key: t 1 d, query_rope?: s n r, key_rope?: t 1 r, sinks?: n,
            query_index: s h e, key_index: t 1 e, weights: s h, sparse_indices: s 1 k,
            softmax_max: 1 s n, softmax_sum: 1 s n
            -> grad(query_index), grad(key_index), grad(weights), loss: 1 | sum s"""
        ),
    ],
    body=Body(_by_ranges, split="s", strided=True),
    sequence="s t",
    requires=require_valid_call,
    samples=lambda: [_sample((2, 4), (2, 4)), _sample((4,), (8,), [1, 4], [3, 8])],
)
kl_loss.no_derivative()
kl_loss.formula(formula.kl_loss)
