"""What the chips take of an attention call, and where their results are not the reference's.

B is the batch, N the query heads, and Sq and Skv are the lengths of the queries and the keys.
v2 spells `pre_tockens` and `next_tockens` without the c.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._chips import (
    A2_AND_A3,
    ONLY_950,
    Limit,
    float_dtypes,
    keeps_on_cpu,
    limits,
    not_empty,
    only_on,
    optional_feature,
    strict_kernel,
    unwritten,
)
from .._common import Call, TensorLike
from .call import (
    ALIBI_ROWS,
    LAYOUTS,
    TEMPLATE_SHAPES,
    Window,
    blocks,
    has_compressed_alibi,
    has_compressed_pse,
    has_rope,
    has_slopes,
    is_causal_self_attention,
    is_packed,
    is_prefix_valid,
    longest_sequence,
    packed_mask_shape,
    score_count,
    sequence_count,
    sequence_lengths,
)
from .dropout import has_dropout
from .formula import Grads, MainOutputs, Outputs, differentiated
from .masked_rows import add_masked_rows_gradient, fill_masked_rows
from .spec import attention, attention_grad
from .spec_v2 import attention_grad_v2, attention_v2
from .spec_v3 import attention_grad_v3, attention_v3

_V2_OPS = attention_v2, attention_grad_v2
_ALL_OPS = attention, attention_grad, *_V2_OPS, attention_v3, attention_grad_v3

# The limits in every layout


def _fits_layout(query: TensorLike, key: TensorLike, value: TensorLike, input_layout: str) -> bool:
    layout = input_layout.upper()
    return layout in LAYOUTS and query.ndim == key.ndim == value.ndim == len(layout)


def _head_width(query: TensorLike, head_num: int, input_layout: str) -> int:
    return query.shape[-1] // head_num if "H" in input_layout.upper() else query.shape[-1]


def _has_sink(sink: TensorLike | None = None) -> bool:
    return sink is not None


def _sink_fits(head_num: int, sink: TensorLike | None = None) -> bool:
    return sink is None or (sink.dtype == torch.float32 and tuple(sink.shape) == (head_num,))


def _pse_has_dtype_of_query(**call: Any) -> bool:
    return call["pse"] is None or has_slopes(call) or call["pse"].dtype == call["query"].dtype


def _4d_mask_has_own_lengths(atten_mask: TensorLike | None, **call: object) -> bool:
    if atten_mask is None or atten_mask.ndim != 4:
        return True
    longest = longest_sequence(call)
    return longest is None or tuple(atten_mask.shape[2:]) == longest


def _window_holds_a_key(**call: Any) -> bool:
    lengths = sequence_lengths(call)
    if not lengths or call["atten_mask"] is None or 0 in (*call["query"].shape, *call["key"].shape):
        return True
    for queries, keys in lengths:
        start, stop = Window.of(call, queries, keys).rows_with_keys(queries, keys)
        if start < stop:
            return True
    return False


def _template_limit(mode: int) -> Limit:
    shape = TEMPLATE_SHAPES[mode]

    def is_kept(atten_mask: TensorLike | None, sparse_mode: int) -> bool:
        if atten_mask is None or sparse_mode != mode:
            return True
        return tuple(atten_mask.shape) in (shape, (1, 1, *shape))

    return Limit(f"a mask of {list(shape)} in sparse_mode {mode}", is_kept)


@cache
def _causal_template() -> Tensor:
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1)


def _template_is_causal(**call: Any) -> bool:
    """To save time this reads only the corner that the call's lengths reach, or at least 128."""
    mask = call["atten_mask"]
    if not isinstance(mask, Tensor) or call["sparse_mode"] not in TEMPLATE_SHAPES:
        return True
    size = min(2048, max(128, *(longest_sequence(call) or (0, 0))))
    corner = mask.flatten(0, -2)[:size, :size].bool().cpu()
    return torch.equal(corner, _causal_template()[:size, :size])


def _template_has_prefix_rows(atten_mask: TensorLike | None, sparse_mode: int) -> bool:
    """To save time this reads only the first of those rows and the last."""
    if not isinstance(atten_mask, Tensor) or sparse_mode != 6:
        return True
    rows = atten_mask.flatten(0, -2)[[2048, 3071]].bool()
    return bool(rows[:, 1024:].all() and not rows[:, :1024].any())


def _softmax_layout_fits(input_layout: str, softmax_layout: str = "") -> bool:
    return softmax_layout == "" or (softmax_layout == "TND" and is_packed(input_layout))


only_on(A2_AND_A3, [attention_v3, attention_grad_v3], instead="npu_fusion_attention")
keeps_on_cpu(attention_v3, "actual_seq_qlen actual_seq_kvlen", outputs="used_seed used_offset")
keeps_on_cpu(attention_grad_v3, "actual_seq_qlen actual_seq_kvlen", anywhere="seed offset")
limits(
    _ALL_OPS,
    float_dtypes("query"),
    not_empty("query", "key", "value"),
    Limit("at least one head", lambda head_num: head_num >= 1),
    Limit("up to 256 heads", lambda head_num: head_num <= 256, manual_only=True),
    Limit("a keep_prob above 0, and at most 1", lambda keep_prob: 0 < keep_prob <= 1),
    Limit(
        "no padding_mask, which the chip ignores",
        lambda padding_mask: padding_mask is None,
        manual_only=True,
    ),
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
        manual_only=True,
    ),
    Limit(
        "no mask with sparse_mode 5 in TND",
        lambda sparse_mode, input_layout, atten_mask: (
            sparse_mode != 5 or not is_packed(input_layout) or atten_mask is None
        ),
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
    [attention, attention_v2, attention_v3],
    Limit("no softmax_layout, or 'TND' in that layout", _softmax_layout_fits),
)
limits(
    _ALL_OPS,
    Limit("an fp32 sink of [N]", _sink_fits),
    Limit("a pse in the query's dtype", _pse_has_dtype_of_query),
    Limit(
        "a bool or uint8 mask",
        lambda atten_mask: atten_mask is None or atten_mask.dtype in (torch.bool, torch.uint8),
    ),
    Limit("a 4-D mask only if it ends in the call's own [Sq, Skv]", _4d_mask_has_own_lengths),
    Limit("a window that holds a key", _window_holds_a_key),
    *(_template_limit(mode) for mode in TEMPLATE_SHAPES),
    Limit(
        "a mask in sparse_mode 2 to 4 and 6 to 8 whose first 2048 rows are True above the diagonal "
        "only. The results for any other are garbage, and NaN here",
        _template_is_causal,
        manual_only=True,
    ),
    Limit(
        "a mask in sparse_mode 6 whose last 1024 rows are True in their right half only. The "
        "results for any other are garbage, and NaN here",
        _template_has_prefix_rows,
        manual_only=True,
    ),
)
optional_feature(
    [op for op in _ALL_OPS if op not in _V2_OPS],
    "attention's 'sink'",
    _has_sink,
    cann=(8, 5),
    chips=A2_AND_A3,
)
optional_feature(_V2_OPS, "attention's 'sink'", _has_sink, cann=(8, 5))

# The limits on packed documents


def _has_packed_mask(input_layout: str, atten_mask: TensorLike | None) -> bool:
    return is_packed(input_layout) and atten_mask is not None


def _packed_mask_fits(atten_mask: TensorLike, sparse_mode: int, **call: object) -> bool:
    shape = packed_mask_shape(call)
    return sparse_mode in TEMPLATE_SHAPES or shape is None or tuple(atten_mask.shape[-2:]) == shape


def _documents_have_enough_keys(**call: object) -> bool:
    if call["sparse_mode"] == 7:
        return all(block.query_count <= block.key_count for block in blocks(call))
    if call["sparse_mode"] != 3:
        return True
    return all(queries <= keys for queries, keys in sequence_lengths(call))


def _documents_fit_window(**call: Any) -> bool:
    mode, (before, after) = call["sparse_mode"], Window.as_given(call)
    lengths = [(queries, keys) for queries, keys in sequence_lengths(call) if keys]
    if mode == 0:
        return after >= 0 and all(queries <= keys + before for queries, keys in lengths)
    if mode == 4:
        return before >= 0 and all(queries <= keys + after for queries, keys in lengths)
    return True


def _split_document_fits_window(**call: Any) -> bool:
    mode, (before, after) = call["sparse_mode"], Window.as_given(call)
    lengths = sequence_lengths(call)
    if mode not in (7, 8) or not lengths:
        return True
    queries, keys = lengths[-1] if mode == 7 else lengths[0]
    return before >= keys and after >= queries - keys and (mode == 8 or after <= 0)


limits(
    _ALL_OPS,
    Limit("a mask in TND of [Sq, Skv] of the longest documents", _packed_mask_fits),
    Limit(
        "no document with more queries than keys in sparse_mode 3 or 7", _documents_have_enough_keys
    ),
    Limit(
        "a window in TND that reaches each document's first and last query, with next_tockens >= 0 "
        "in sparse_mode 0 and pre_tockens >= 0 in sparse_mode 4",
        _documents_fit_window,
    ),
    Limit(
        "pre_tockens >= Skv and next_tockens >= Sq - Skv for the last document in sparse_mode 7 "
        "and the first in sparse_mode 8, with next_tockens <= 0 in sparse_mode 7",
        _split_document_fits_window,
    ),
    Limit("a 2-D mask in TND", lambda atten_mask: atten_mask.ndim == 2, manual_only=True),
    when=_has_packed_mask,
)


def _packed_pse_fits(**call: Any) -> bool:
    """The code also takes a value for each key or each score, which no manual tells of."""
    if has_compressed_pse(call) or not sequence_lengths(call):
        return True
    keys = sum(keys for _, keys in sequence_lengths(call))
    pse = call["pse"]
    return pse.ndim > 0 and pse.shape[0] in (call["head_num"] * keys, score_count(call))


limits(
    _ALL_OPS,
    Limit("a pse in TND of [B or 1, N, 1024, Skv of the longest document]", _packed_pse_fits),
    Limit(
        "no pse in sparse_mode 7 or 8",
        lambda sparse_mode: sparse_mode not in (7, 8),
        manual_only=True,
    ),
    Limit(
        "no pse beside a document without queries",
        lambda **call: len(sequence_lengths(call)) in (0, sequence_count(call)),
        manual_only=True,
    ),
    when=lambda **call: (
        is_packed(call["input_layout"]) and call["pse"] is not None and not has_slopes(call)
    ),
)

# The limits in the dense layouts


def _has_no_documents(
    actual_seq_qlen: TensorLike | list[int] | None, actual_seq_kvlen: TensorLike | list[int] | None
) -> bool:
    """One list of ends without the other is ignored."""
    for ends in (actual_seq_qlen, actual_seq_kvlen):
        if ends is None or (len(ends) if isinstance(ends, Sequence) else ends.numel()) == 0:
            return True
    return False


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
    if atten_mask is None or sparse_mode in TEMPLATE_SHAPES:
        return True
    batch, queries, keys = _dense_sizes(query, key, input_layout)
    return tuple(atten_mask.shape) in (
        (queries, keys),
        (1, 1, queries, keys),
        (batch, 1, queries, keys),
        (batch, head_num, queries, keys),
    )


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
        (1, head_num, 1, keys),
    )


def _pse_has_batch_or_rows(
    query: TensorLike, key: TensorLike, pse: TensorLike | None, input_layout: str
) -> bool:
    batch, queries, _ = _dense_sizes(query, key, input_layout)
    return pse is None or pse.shape[0] == batch or pse.shape[2] > 1 or queries == 1


limits(
    _ALL_OPS,
    Limit("actual_seq_qlen and actual_seq_kvlen only in TND", _has_no_documents),
    Limit(
        "a mask of [Sq, Skv], [1, 1, Sq, Skv], [B, 1, Sq, Skv] or [B, N, Sq, Skv]", _dense_mask_fits
    ),
    when=lambda input_layout: not is_packed(input_layout),
)
limits(
    _ALL_OPS,
    Limit("a pse of [B or 1, N, Sq or 1, Skv]", _pse_fits),
    Limit("no pse of [1, N, 1, Skv]", _pse_has_batch_or_rows, manual_only=True),
    when=lambda **call: not (is_packed(call["input_layout"]) or has_slopes(call)),
)

# The limits on compressed ALiBi, and on the prefix modes

limits(
    _ALL_OPS,
    Limit(
        "a pse of 1024 rows only in causal attention, for as many keys as queries",
        lambda **call: not has_compressed_pse(call) or is_causal_self_attention(call),
    ),
)


def _prefix_mask_has_batch(**call: Any) -> bool:
    """Without a valid prefix, a chip takes sparse_mode 5 for 1."""
    if call["sparse_mode"] != 5 or not is_prefix_valid(call):
        return True
    mask, batch = call["atten_mask"], sequence_count(call)
    return batch == 1 or (mask.ndim == 4 and mask.shape[0] == batch)


limits(
    _ALL_OPS,
    Limit(
        "a prefix in sparse_mode 6 with a value for each sequence, from max(0, Skv - Sq) to Skv",
        lambda **call: call["sparse_mode"] != 6 or is_prefix_valid(call),
    ),
    Limit("a mask in sparse_mode 5 of [B, 1, Sq, Skv] or [B, N, Sq, Skv]", _prefix_mask_has_batch),
    Limit(
        "a prefix in sparse_mode 5 with a value for each sequence, from max(0, Skv - Sq) to Skv",
        lambda **call: is_prefix_valid(call),
        manual_only=True,
    ),
    Limit(
        "up to 32 sequences with a prefix, or 1024 in TND",
        lambda **call: sequence_count(call) <= (1024 if is_packed(call["input_layout"]) else 32),
        manual_only=True,
    ),
    when=lambda sparse_mode, atten_mask: sparse_mode in (5, 6) and atten_mask is not None,
)

# The limits on what only v2 has

limits(
    _V2_OPS,
    Limit(
        "rope parts only in TND: in another layout it would run no kernel, or drop them",
        lambda **call: not has_rope(call) or is_packed(call["input_layout"]),
        A2_AND_A3,
    ),
    Limit(
        "a softmax_layout only with a sink: it would ignore it",
        lambda softmax_layout, sink: not softmax_layout or sink is not None,
        A2_AND_A3,
        manual_only=True,
    ),
)
limits(
    _V2_OPS,
    Limit("fp32 slopes with pse_type 2 or 3", lambda pse: pse.dtype == torch.float32),
    Limit(
        "as many keys as queries with pse_type 2 or 3",
        lambda **call: all(queries == keys for queries, keys in sequence_lengths(call)),
    ),
    when=lambda **call: has_slopes(call),
)
optional_feature(
    _V2_OPS,
    "a rope part outside TND",
    lambda **call: has_rope(call) and not is_packed(call["input_layout"]),
    chips=ONLY_950,
)

# The chips' results


def _without_padding_mask(call: Call) -> Call:
    """The chips do not read it."""
    return call | {"padding_mask": None}


def _fill_padding_with_nan(ends: Tensor | list[int], *tensors: Tensor) -> None:
    """In TND the chips write no row after the last document's end."""
    for tensor in tensors:
        tensor[int(max(ends)) :] = torch.nan


def _as_on_chip(call: Call, outputs: Outputs | tuple[Tensor, ...]) -> MainOutputs:
    y, largest, total, softmax_in = outputs[:4]
    has_prefix_rows = _template_has_prefix_rows(call["atten_mask"], call["sparse_mode"])
    if not (_template_is_causal(**call) and has_prefix_rows):
        return unwritten(y), unwritten(largest), unwritten(total), softmax_in
    y, total = fill_masked_rows(call | {"seed": outputs[4]}, y, total)
    if is_packed(call["input_layout"]):
        _fill_padding_with_nan(call["actual_seq_qlen"], y, largest, total)
    return y, largest, total, softmax_in


@strict_kernel(attention, attention_v2)
def _forward(reference: Callable[..., Outputs], **call: object) -> tuple[Tensor | int, ...]:
    call = _without_padding_mask(call)
    outputs = reference(**call)
    return *_as_on_chip(call, outputs), *outputs[4:]


@strict_kernel(attention_v3)
def _forward_v3(reference: Callable[..., tuple[Tensor, ...]], **call: Any) -> tuple[Tensor, ...]:
    """Only dropout writes the seed and the offset."""
    call = _without_padding_mask(call)
    outputs = reference(**call)
    seed, offset = outputs[4:]
    if not has_dropout(call["keep_prob"]):
        seed, offset = unwritten(seed), unwritten(offset)
    return *_as_on_chip(call, outputs), seed, offset


@strict_kernel(attention_grad, attention_grad_v2, attention_grad_v3)
def _backward(reference: Callable[..., tuple[Tensor, ...]], **call: Any) -> Grads:
    """The gradient of `pse` is never written."""
    call = _without_padding_mask(call)
    grads = dict(zip(differentiated(call), reference(**call), strict=True))
    grads["value"] = add_masked_rows_gradient(call, grads["value"])
    if is_packed(call["input_layout"]):
        _fill_padding_with_nan(call["actual_seq_qlen"], grads["query"])
        _fill_padding_with_nan(call["actual_seq_kvlen"], grads["key"], grads["value"])
        if has_rope(call):
            _fill_padding_with_nan(call["actual_seq_qlen"], grads["query_rope"])
            _fill_padding_with_nan(call["actual_seq_kvlen"], grads["key_rope"])
    if call["pse"] is not None:
        grads["pse"] = unwritten(call["pse"]).contiguous()
    return tuple(grads.values())
