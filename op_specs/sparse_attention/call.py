"""What a sparse attention call says, and which calls are valid.

`call` holds an op's arguments by name, with tensors or with `TensorInfo`. The five ops have
different names for the same things. In BSND the *lengths* count each sequence's queries or keys,
and may be absent. In TND they are the documents' cumulative ends.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

from .._common import Call, require_floats
from ..attention.call import NO_LIMIT, Block, Window

#: The default of `pre_tokens` and `next_tokens`.
NO_WINDOW = 2**63 - 1
CAUSAL = 3
STATISTICS = "softmax_max", "softmax_sum"
_QUERY_LENGTHS = "actual_seq_lengths_query", "actual_seq_qlen"
_KEY_LENGTHS = (
    "actual_seq_lengths_key",
    "actual_seq_lengths_kv",
    "actual_seq_kvlen",
    "actual_seq_klen",
)
_IN_DTYPE_OF_QUERY = (
    "key",
    "value",
    "query_rope",
    "key_rope",
    "query_index",
    "key_index",
    "d_out",
    "out",
    "dy",
)


def layout_of(call: Call) -> str:
    return call.get("layout_query") or call.get("layout") or "BSND"


def is_packed(call: Call) -> bool:
    return layout_of(call) == "TND"


def is_dense(**call: Any) -> bool:
    """The layout is BSND."""
    return not is_packed(call)


def sequence_dim(call: Call) -> int:
    return 0 if is_packed(call) else 1


def is_causal(call: Call) -> bool:
    """A `sparse_mode` of None means 0 to the indexer's backward op, and 3 to the others."""
    if call["sparse_mode"] is None:
        return "dy" not in call
    return bool(call["sparse_mode"] == CAUSAL)


def length_names(call: Call) -> tuple[str, str]:
    """Return the names of the arguments with the lengths of the queries and of the keys."""
    (of_queries,) = (name for name in _QUERY_LENGTHS if name in call)
    (of_keys,) = (name for name in _KEY_LENGTHS if name in call)
    return of_queries, of_keys


def takes_lists(call: Call) -> bool:
    """The loss takes its lengths as lists. The other ops take tensors, which are on the device."""
    return "actual_seq_klen" in call


def blocks(call: Call) -> list[Block]:
    """Return each sequence that has queries and keys. This reads the lengths, and checks them.

    Its rows count along the batch and the sequence flattened.
    """
    of_queries, of_keys = length_names(call)
    pairs = zip(_rows(call, "query", of_queries), _rows(call, "key", of_keys), strict=True)
    found = []
    for number, (rows, keys) in enumerate(pairs):
        if rows and keys:
            window = Window(NO_LIMIT, len(keys) - len(rows) if is_causal(call) else NO_LIMIT)
            spans = slice(rows.start, rows.stop), slice(keys.start, keys.stop)
            found.append(Block(number, *spans, window))
    return found


def _rows(call: Call, tensor: str, name: str) -> list[range]:
    given, size = call[name], call[tensor].shape[sequence_dim(call)]
    values = given.tolist() if hasattr(given, "tolist") else given
    if is_packed(call):
        if [0, *values, size] != sorted([0, *values, size]):
            raise ValueError(
                f"'{name}' is {values}. Pass the cumulative end of each document in '{tensor}'."
            )
        return [range(start, stop) for start, stop in pairwise([0, *values])]
    values = values or [size] * call["key"].shape[0]
    if not all(0 <= length <= size for length in values):
        raise ValueError(f"'{name}' is {values}. Pass each sequence's length, from 0 to {size}.")
    return [range(i * size, i * size + length) for i, length in enumerate(values)]


def uncovered_feature(**call: Any) -> str | None:
    """The keys are in the pages of a cache, as for inference."""
    is_paged = call.get("block_table") is not None or _layout_of_keys(call) == "PA_BSND"
    return "paged keys" if is_paged else None


def _layout_of_keys(call: Call) -> str:
    return call.get("layout_key") or call.get("layout_kv") or layout_of(call)


def require_valid_call(**call: Any) -> None:
    """The layouts, the mode, the dtypes and the lengths fit, and there is one key head."""
    if uncovered_feature(**call):
        return
    _require_layout(call)
    _require_dtypes(call)
    _require_mask(call)
    _require_lengths(call)
    if (call.get("query_rope") is None) != (call.get("key_rope") is None):
        raise ValueError("there is only one rope part. Pass both, or neither.")
    for name in ("sparse_count", "sparse_block_size"):
        if call.get(name, 1) < 1:
            raise ValueError(f"'{name}' is {call[name]}. Pass 1 or more.")
    saved = {"dy": "return_value", **dict.fromkeys(STATISTICS, "return_softmax_lse")}
    for name, option in saved.items():
        if name in call and tuple(call[name].shape) == (0,):
            raise ValueError(f"'{name}' is empty. Call the forward op with {option}=True.")


def _require_layout(call: Call) -> None:
    layout, of_keys = layout_of(call), _layout_of_keys(call)
    if layout not in ("BSND", "TND") or of_keys != layout:
        raise ValueError(
            f"the layout is '{layout}' for the queries and '{of_keys}' for the keys. Pass 'BSND' "
            "for both, or 'TND'."
        )
    for name in ("query", "key"):
        if call[name].ndim != len(layout) or 0 in call[name].shape:
            raise ValueError(
                f"'{name}' is {list(call[name].shape)}. Pass a {layout} tensor that is not empty."
            )
    if call["key"].shape[-2] != 1:
        raise ValueError(f"'key' has {call['key'].shape[-2]} heads. Pass one.")


def _require_dtypes(call: Call) -> None:
    require_floats(**{name: call.get(name) for name in ("query", "weights", "sinks", *STATISTICS)})
    for name in _IN_DTYPE_OF_QUERY:
        if call.get(name) is not None and call[name].dtype != call["query"].dtype:
            raise ValueError(f"'{name}' is {call[name].dtype}. Give it the dtype of 'query'.")
    for name in ("sparse_indices", *length_names(call)):
        dtype = getattr(call.get(name), "dtype", torch.int32)
        if dtype not in (torch.int32, torch.int64):
            raise ValueError(f"'{name}' is {dtype}. Cast it to int32.")


def _require_mask(call: Call) -> None:
    modes = (CAUSAL,) if takes_lists(call) else (0, CAUSAL)
    if call["sparse_mode"] not in (None, *modes):
        choices = " or ".join(map(str, modes))
        raise ValueError(f"'sparse_mode' is {call['sparse_mode']}. Pass {choices}.")
    for name, tensor in (("pre_tokens", "key"), ("next_tokens", "query")):
        side = call[name]
        if side not in (None, NO_WINDOW) and side < call[tensor].shape[sequence_dim(call)]:
            raise ValueError(f"'{name}' is {side}, but the op has no window. Leave it out.")


def _require_lengths(call: Call) -> None:
    """The values of a tensor are not read, since that would wait for the device."""
    names = length_names(call)
    if is_packed(call):
        if any(call[name] is None for name in names):
            raise ValueError(f"in TND, pass the documents' ends as '{names[0]}' and '{names[1]}'.")
    elif takes_lists(call) and any(call[name] for name in names):
        raise ValueError(f"'{names[0]}' and '{names[1]}' are for TND. Leave them out.")
    if not takes_lists(call):
        return

    dim = sequence_dim(call)
    lengths = [(call["query"].shape[dim], call["key"].shape[dim])]
    if is_packed(call):
        query_ends, key_ends = (list(call[name]) for name in names)
        if len(query_ends) != len(key_ends) or (*query_ends[-1:], *key_ends[-1:]) != lengths[0]:
            raise ValueError(
                f"'{names[0]}' is {query_ends} and '{names[1]}' {key_ends}. Pass the cumulative "
                f"end of each document, up to {lengths[0][0]} and {lengths[0][1]}."
            )
        documents = zip(_rows(call, "query", names[0]), _rows(call, "key", names[1]), strict=True)
        lengths = [(len(queries), len(keys)) for queries, keys in documents]
    if any(queries > keys for queries, keys in lengths):
        raise ValueError("a sequence has more queries than keys. Pass at least as many keys.")
