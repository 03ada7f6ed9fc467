"""What the chips take of an attention call, and what they leave unwritten.

B is the batch, N the query heads, and Sq and Skv are the lengths of the queries and the keys.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._chips import (
    A2_AND_A3,
    ONLY_950,
    Limit,
    float_dtypes,
    limits,
    not_empty,
    optional_feature,
    strict_kernel,
    unwritten,
)
from .._common import TensorLike
from .call import (
    ALIBI_ROWS,
    LAYOUTS,
    Window,
    has_compressed_alibi,
    is_packed,
    longest_sequence,
    sequence_lengths,
)
from .formula import Grads, Outputs
from .spec import attention, attention_grad
from .spec_v3 import attention_grad_v3, attention_v3

_ALL_OPS = attention, attention_grad, attention_v3, attention_grad_v3
#: In these modes the mask is a template of a fixed shape.
_TEMPLATE_MODES = 2, 3, 4, 6, 7, 8

# The limits in every layout


def _has_ends_on_cpu(actual_seq_qlen: object, actual_seq_kvlen: object) -> bool:
    ends = actual_seq_qlen, actual_seq_kvlen
    return all(tensor.is_cpu for tensor in ends if isinstance(tensor, Tensor))


def _fits_layout(query: TensorLike, key: TensorLike, value: TensorLike, input_layout: str) -> bool:
    layout = input_layout.upper()
    return layout in LAYOUTS and query.ndim == key.ndim == value.ndim == len(layout)


def _head_width(query: TensorLike, head_num: int, input_layout: str) -> int:
    return query.shape[-1] // head_num if "H" in input_layout.upper() else query.shape[-1]


def _sink_fits(head_num: int, sink: TensorLike | None = None) -> bool:
    return sink is None or (sink.dtype == torch.float32 and tuple(sink.shape) == (head_num,))


def _4d_mask_has_own_lengths(atten_mask: TensorLike | None, **call: object) -> bool:
    if atten_mask is None or atten_mask.ndim != 4:
        return True
    longest = longest_sequence(call)
    return longest is None or tuple(atten_mask.shape[2:]) == longest


def _window_holds_a_key(**call: object) -> bool:
    lengths = sequence_lengths(call)
    if not lengths:
        return True
    for queries, keys in lengths:
        start, stop = Window.of(call, queries, keys).rows_with_keys(queries, keys)
        if start < stop:
            return True
    return False


def _template_limit(mode: int) -> Limit:
    shape = (3072, 2048) if mode == 6 else (2048, 2048)

    def is_kept(atten_mask: TensorLike | None, sparse_mode: int) -> bool:
        if atten_mask is None or sparse_mode != mode:
            return True
        return tuple(atten_mask.shape) in (shape, (1, 1, *shape))

    return Limit(f"a mask of {list(shape)} in sparse_mode {mode}", is_kept)


limits([attention_v3, attention_grad_v3], Limit("the sequences' ends on the CPU", _has_ends_on_cpu))
limits(
    _ALL_OPS,
    float_dtypes("query"),
    not_empty("query", "key", "value"),
    Limit("1 to 256 heads", lambda head_num: 1 <= head_num <= 256),
    Limit("a keep_prob above 0, and at most 1", lambda keep_prob: 0 < keep_prob <= 1),
    Limit("no padding_mask", lambda padding_mask: padding_mask is None),
    Limit("tensors in the layout BSH, SBH, BSND, BNSD or TND", _fits_layout),
    Limit(
        "a head width of at most 768",
        lambda query, head_num, input_layout: _head_width(query, head_num, input_layout) <= 768,
    ),
    Limit("values no wider than the keys", lambda key, value: value.shape[-1] <= key.shape[-1]),
    Limit(
        "fp32 heads of a width that 4 divides",
        lambda query, head_num, input_layout: (
            query.dtype != torch.float32 or _head_width(query, head_num, input_layout) % 4 == 0
        ),
    ),
    Limit(
        "no sparse_mode 5 in TND",
        lambda sparse_mode, input_layout: sparse_mode != 5 or not is_packed(input_layout),
    ),
    Limit(
        "no sparse_mode 7 or 8 outside TND",
        lambda sparse_mode, input_layout: sparse_mode not in (7, 8) or is_packed(input_layout),
    ),
)
limits(
    [attention, attention_v3],
    Limit("no sink: it would drop it in silence", lambda sink=None: sink is None, ONLY_950),
)
limits(
    _ALL_OPS,
    Limit("an fp32 sink of [N]", _sink_fits),
    Limit("a pse in the query's dtype", lambda query, pse: pse is None or pse.dtype == query.dtype),
    Limit(
        "a bool or uint8 mask",
        lambda atten_mask: atten_mask is None or atten_mask.dtype in (torch.bool, torch.uint8),
    ),
    Limit("a 4-D mask only if it ends in the call's own [Sq, Skv]", _4d_mask_has_own_lengths),
    Limit("a window that holds a key", _window_holds_a_key),
    *(_template_limit(mode) for mode in _TEMPLATE_MODES),
)
optional_feature(
    _ALL_OPS, "attention's 'sink'", lambda sink=None: sink is not None, cann=(8, 5), chips=A2_AND_A3
)

# The limits on the shapes of a mask that is no template, and of `pse`


def _packed_mask_fits(atten_mask: TensorLike | None, sparse_mode: int) -> bool:
    return atten_mask is None or sparse_mode in _TEMPLATE_MODES or atten_mask.ndim == 2


def _dense_sizes(query: TensorLike, key: TensorLike, input_layout: str) -> tuple[int, int, int]:
    """Return B, Sq and Skv."""
    layout = input_layout.upper()
    dim = layout.index("S")
    return query.shape[layout.index("B")], query.shape[dim], key.shape[dim]


def _dense_mask_fits(
    query: TensorLike,
    key: TensorLike,
    atten_mask: TensorLike | None,
    head_num: int,
    input_layout: str,
    sparse_mode: int,
) -> bool:
    if atten_mask is None or sparse_mode in _TEMPLATE_MODES:
        return True
    batch, queries, keys = _dense_sizes(query, key, input_layout)
    return tuple(atten_mask.shape) in (
        (queries, keys),
        (1, 1, queries, keys),
        (batch, 1, queries, keys),
        (batch, head_num, queries, keys),
    )


def _alibi_fits(
    query: TensorLike, key: TensorLike, pse: TensorLike | None, input_layout: str
) -> bool:
    if not has_compressed_alibi(query, pse, input_layout):
        return True
    _, queries, keys = _dense_sizes(query, key, input_layout)
    return queries == keys


def _pse_fits(
    query: TensorLike, key: TensorLike, pse: TensorLike | None, head_num: int, input_layout: str
) -> bool:
    if pse is None:
        return True
    batch, rows, keys = _dense_sizes(query, key, input_layout)
    if has_compressed_alibi(query, pse, input_layout):
        rows = ALIBI_ROWS
    return tuple(pse.shape) in (
        (batch, head_num, rows, keys),
        (batch, head_num, 1, keys),
        (1, head_num, rows, keys),
    )


limits(_ALL_OPS, Limit("a 2-D mask in TND", _packed_mask_fits), when=is_packed)
limits(
    _ALL_OPS,
    Limit(
        "a mask of [Sq, Skv], [1, 1, Sq, Skv], [B, 1, Sq, Skv] or [B, N, Sq, Skv]", _dense_mask_fits
    ),
    Limit("a pse of 1024 rows only for as many keys as queries", _alibi_fits),
    Limit("a pse of [B, N, Sq, Skv], [B, N, 1, Skv] or [1, N, Sq, Skv]", _pse_fits),
    when=lambda input_layout: not is_packed(input_layout),
)

# What the chips leave unwritten


def _fill_padding_with_nan(ends: Tensor | list[int], *tensors: Tensor) -> None:
    """In TND the chips write no row after the last document's end."""
    for tensor in tensors:
        tensor[int(max(ends)) :] = torch.nan


@strict_kernel(attention)
def _forward(
    reference: Callable[[], Outputs], input_layout: str, actual_seq_qlen: list[int]
) -> Outputs:
    outputs = reference()
    if is_packed(input_layout):
        _fill_padding_with_nan(actual_seq_qlen, *outputs[:3])
    return outputs


@strict_kernel(attention_v3)
def _forward_v3(
    reference: Callable[[], tuple[Tensor, ...]], input_layout: str, actual_seq_qlen: Tensor
) -> Outputs:
    """Only dropout writes the seed and the offset."""
    y, largest, total, softmax_in, seed, offset = reference()
    if is_packed(input_layout):
        _fill_padding_with_nan(actual_seq_qlen, y, largest, total)
    return y, largest, total, softmax_in, unwritten(seed), unwritten(offset)


@strict_kernel(attention_grad, attention_grad_v3)
def _backward(
    reference: Callable[[], Grads],
    pse: Tensor | None,
    input_layout: str,
    actual_seq_qlen: Tensor | list[int],
    actual_seq_kvlen: Tensor | list[int],
) -> Grads:
    """The gradient of `pse` is never written."""
    dq, dk, dv, _, dsink = reference()
    if is_packed(input_layout):
        _fill_padding_with_nan(actual_seq_qlen, dq)
        _fill_padding_with_nan(actual_seq_kvlen, dk, dv)
    dpse = None if pse is None else unwritten(pse).contiguous()
    return dq, dk, dv, dpse, dsink
