"""What the chips take of a sparse attention call.

B is the number of sequences, S and L are the numbers of queries and keys, N is the query heads, and
K is the slots for chosen keys. The reference takes any sizes, so that a test can be small.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._chips import A2_AND_A3, ONLY_950, Limit, limits, only_on, optional_feature, passes
from .._common import Call, TensorLike
from .call import (
    NO_WINDOW,
    is_packed,
    length_names,
    require_valid_call,
    sequence_dim,
    uncovered_feature,
)
from .flash import MOST_SEQUENCES, attention, attention_grad
from .indexer import indexer, indexer_grad
from .kl_loss import kl_loss

_POWERS_OF_TWO = 1, 2, 4, 8, 16, 32, 64, 128
_MULTIPLES_OF_1024 = range(1024, 8192 + 1, 1024)


def _is_valid(**call: object) -> bool:
    return not uncovered_feature(**call) and passes(require_valid_call, call)


def _heads(tensor: TensorLike) -> int:
    return tensor.shape[-2]


def _count(call: Call, name: str) -> int:
    """Return S or L. In TND it counts those of all documents."""
    return call[name].shape[sequence_dim(call)]


def _sequences(call: Call) -> int:
    if not is_packed(call):
        return call["query"].shape[0]
    ends = call[length_names(call)[0]]
    return ends.shape[0] if hasattr(ends, "shape") else len(ends)


# All five ops


def _integers_are_int32(**call: Any) -> bool:
    given = [call.get(name) for name in ("sparse_indices", *length_names(call))]
    return all(getattr(x, "dtype", torch.int32) == torch.int32 for x in given)


limits(
    [indexer, indexer_grad, attention, attention_grad, kl_loss],
    Limit("fp16 or bf16", lambda query: query.dtype in (torch.float16, torch.bfloat16)),
    Limit("int32 for the indices, and for lengths that are tensors", _integers_are_int32),
    Limit(
        "the defaults of pre_tokens and next_tokens",
        lambda pre_tokens, next_tokens: {pre_tokens, next_tokens} <= {None, NO_WINDOW},
        manual_only=True,
    ),
    when=_is_valid,
)
limits(
    [indexer, attention],
    Limit(
        "contiguous tensors",
        lambda **call: all(x.is_contiguous() for x in call.values() if isinstance(x, Tensor)),
        manual_only=True,
    ),
    when=_is_valid,
)

# The indexer

only_on(A2_AND_A3, [indexer_grad], instead="npu_sparse_lightning_indexer_grad_kl_loss")
optional_feature(
    indexer,
    "the gradient of the indexer's scores",
    lambda query, return_value: return_value and query.requires_grad,
    chips=A2_AND_A3,
)
limits(
    [indexer, indexer_grad],
    Limit("a head width of 128", lambda query: query.shape[-1] == 128),
    Limit("up to 64 heads", lambda query: _heads(query) <= 64),
    when=_is_valid,
)
limits(
    [indexer, indexer_grad, kl_loss],
    Limit(
        "weights in fp32 or in the query's dtype",
        lambda query, weights: weights.dtype in (query.dtype, torch.float32),
    ),
    when=_is_valid,
)
limits(
    indexer,
    Limit(
        "8, 16, 24, 32 or 64 heads", lambda query: _heads(query) in (8, 16, 24, 32, 64), ONLY_950
    ),
    Limit("no fp32 weights", lambda weights: weights.dtype != torch.float32, ONLY_950),
    Limit(
        "a sparse_count of up to 2048, or a multiple of 1024 up to 8192",
        lambda sparse_count: sparse_count <= 2048 or sparse_count in _MULTIPLES_OF_1024,
    ),
    when=_is_valid,
)
limits(
    indexer_grad,
    Limit("K = 2048", lambda sparse_indices: sparse_indices.shape[-1] == 2048),
    Limit("at least K keys", lambda **call: _count(call, "key") >= 2048),
    when=_is_valid,
)

# Attention, and the loss


def _value_equals_key(key: TensorLike, value: TensorLike | None) -> bool:
    """Within rounding, since the two may each be a sum over ranks."""
    if not (isinstance(key, Tensor) and isinstance(value, Tensor)) or key.shape != value.shape:
        return True
    return not (value.float() - key.float()).norm() > key.float().norm() / 16


def _loss_takes_heads(query: TensorLike, query_index: TensorLike) -> bool:
    return _heads(query) in (32, 64, 128) and _heads(query_index) in (8, 16, 32, 64)


limits(
    [attention, attention_grad, kl_loss],
    Limit("a head width of 512", lambda query: query.shape[-1] == 512),
    Limit(
        "rope parts of width 64",
        lambda query_rope: query_rope is None or query_rope.shape[-1] == 64,
    ),
    Limit("fp32 sinks", lambda sinks=None: sinks is None or sinks.dtype == torch.float32),
    when=_is_valid,
)
limits(
    [attention, attention_grad],
    Limit(
        "a power of two of heads, up to 128",
        lambda query: _heads(query) in _POWERS_OF_TWO,
        A2_AND_A3,
    ),
    Limit(
        "a sparse_block_size that is a power of two, up to 128",
        lambda sparse_block_size: sparse_block_size in _POWERS_OF_TWO,
    ),
    Limit("a sparse_block_size of 1", lambda sparse_block_size: sparse_block_size == 1, ONLY_950),
    when=_is_valid,
)
limits(
    attention,
    Limit("attention_mode=2, which is not the default", lambda attention_mode: attention_mode == 2),
    Limit("up to 128 heads", lambda query: _heads(query) <= 128, ONLY_950),
    Limit("no sinks", lambda sinks=None: sinks is None, A2_AND_A3),
    Limit("a value with the same data as the key", _value_equals_key, manual_only=True),
    when=_is_valid,
)
optional_feature(attention, "'sinks'", lambda sinks=None: sinks is not None, chips=ONLY_950)
optional_feature(
    [attention, attention_grad], "value=None", lambda value: value is None, cann=(9, 2)
)
limits(
    attention_grad,
    Limit(
        "a power of two of heads up to 128, or 3, 6, 12, 24 or 48",
        lambda query: _heads(query) in (*_POWERS_OF_TWO, 3, 6, 12, 24, 48),
        ONLY_950,
    ),
    Limit(
        "S up to 128K in BSND",
        lambda **call: is_packed(call) or _count(call, "query") <= 2**17,
        manual_only=True,
    ),
    when=_is_valid,
)
limits(
    [attention_grad, kl_loss],
    Limit(
        "a K that is a multiple of 1024, up to 8192",
        lambda sparse_indices: sparse_indices.shape[-1] in _MULTIPLES_OF_1024,
    ),
    Limit(
        f"B up to {MOST_SEQUENCES}",
        lambda **call: _sequences(call) <= MOST_SEQUENCES,
        manual_only=True,
    ),
    when=_is_valid,
)
limits(
    kl_loss,
    Limit("an indexer's head width of 128", lambda query_index: query_index.shape[-1] == 128),
    Limit("32, 64 or 128 heads, and 8, 16, 32 or 64 of the indexer", _loss_takes_heads, A2_AND_A3),
    Limit(
        "32, 64 or 128 heads, and 8, 16, 32 or 64 of the indexer; or 48 and 24",
        lambda query, query_index: (
            _loss_takes_heads(query, query_index)
            or (_heads(query), _heads(query_index)) == (48, 24)
        ),
        ONLY_950,
    ),
    Limit("S up to 32K in BSND", lambda **call: is_packed(call) or _count(call, "query") <= 2**15),
    Limit(
        "S up to 8K and L up to 128K in BSND",
        lambda **call: (
            is_packed(call) or (_count(call, "query") <= 2**13 and _count(call, "key") <= 2**17)
        ),
        manual_only=True,
    ),
    when=_is_valid,
)
