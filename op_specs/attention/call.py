"""What an attention call's shapes and scalars say: its heads, its documents, and its window.

`call` holds the op's arguments by name, with tensors or with `TensorInfo`. Nothing here reads a
tensor's values, except the ends of the packed documents, which are on the host.
"""

from __future__ import annotations

from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import floats

Call = dict[str, Any]
LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
#: The default of `pre_tockens` and `next_tockens`, and the largest value that the device takes.
NO_LIMIT = 2**31 - 1
_ENDS = {"query": "actual_seq_qlen", "key": "actual_seq_kvlen"}
_TEMPLATES = (2048, 2048), (1, 1, 2048, 2048)
_ALIBI_ROWS = 1024


class Shape(NamedTuple):
    """TND counts as a batch of one."""

    layout: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    value_width: int

    @classmethod
    def of(cls, call: Call) -> Shape:
        query, key, value, heads = call["query"], call["key"], call["value"], call["head_num"]
        layout = call["input_layout"].upper()
        if layout not in LAYOUTS:
            raise ValueError(f"'input_layout' is '{layout}'. Choose from: {', '.join(LAYOUTS)}.")
        if any(t.ndim != len(layout) or t.dtype != query.dtype for t in (query, key, value)):
            raise ValueError(f"'query', 'key' and 'value' must be {layout} tensors of one dtype.")
        at = layout.find("N")
        if at < 0:
            fits = heads > 0 and query.shape[2] > 0 and query.shape[2] % heads == 0
            fits = fits and key.shape[2] % (query.shape[2] // heads) == 0
            key_heads = key.shape[2] // (query.shape[2] // heads) if fits else 0
        else:
            key_heads = key.shape[at] if query.shape[at] == heads else 0
        if heads < 1 or key_heads == 0 or heads % key_heads != 0:
            raise ValueError(
                f"'head_num' is {heads}, with 'query' {list(query.shape)} and 'key' "
                f"{list(key.shape)}. Pass the number of query heads on all ranks, a multiple of "
                "the key heads."
            )
        batch = 1 if layout == "TND" else query.shape[layout.index("B")]
        axis = 0 if layout == "TND" else layout.index("S")
        width = value.shape[-1] // (key_heads if at < 0 else 1)
        return cls(layout, batch, heads, int(key_heads), query.shape[axis], key.shape[axis], width)


class Window(NamedTuple):
    """Query `i` may see the keys from `i - before` to `i + after`, counted from the top left."""

    before: int
    after: int

    @classmethod
    def of(cls, call: Call, queries: int, keys: int) -> Window:
        """Without a mask the device sees all keys, whatever the mode."""
        mode = 1 if call.get("atten_mask") is None else call["sparse_mode"]
        shift = keys - queries if mode in (3, 4) else 0
        if mode in (0, 4):
            return cls(call["pre_tockens"] - shift, call["next_tockens"] + shift)
        return cls(NO_LIMIT, shift if mode in (2, 3) else NO_LIMIT)

    def rows_with_keys(self, queries: int, keys: int) -> tuple[int, int]:
        """Return the start and the stop of the queries whose window holds a key."""
        start, stop = max(0, -self.after), min(queries, keys + self.before)
        if keys == 0 or self.before + self.after < 0 or stop <= start:
            return 0, 0
        return start, stop


def has_ends(call: Call) -> bool:
    """Whether the ends can be read. The v3 ops take tensors, which have no values while traced."""
    given = [call.get(name) for name in _ENDS.values()]
    is_real = [
        type(x) is Tensor and not x.is_meta if isinstance(x, Tensor) else hasattr(x, "tolist")
        for x in given
    ]
    return all(real or not hasattr(x, "shape") for x, real in zip(given, is_real, strict=True))


def _listed(call: Call, name: str) -> list[int]:
    given: Any = call.get(name)
    return list(given.tolist() if hasattr(given, "tolist") else given or ())


def _ends(call: Call, name: str) -> list[int]:
    """The device lets a list of ends be filled up with zeros."""
    ends = _listed(call, name)
    while len(ends) > 1 and ends[-1] == 0:
        ends.pop()
    return ends


def documents(call: Call) -> list[tuple[range, range]]:
    """Return the queries and the keys of each packed document. Padding rows may follow them."""
    queries, keys = (
        [range(*edges) for edges in pairwise([0, *_ends(call, name)])] for name in _ENDS.values()
    )
    return [(q, k) for q, k in zip_longest(queries, keys, fillvalue=range(0)) if q]


def padding_start(call: Call) -> int:
    """Return the first query after the last packed document."""
    return _ends(call, "actual_seq_qlen")[-1]


def lengths(call: Call) -> list[tuple[int, int]]:
    """Return the numbers of queries and keys of each document, or of a dense call's sequence."""
    if (axis := call["input_layout"].upper().find("S")) >= 0:
        return [(call["query"].shape[axis], call["key"].shape[axis])]
    return [(len(q), len(k)) for q, k in documents(call)] if has_ends(call) else []


def score_count(call: Call) -> int:
    shape = Shape.of(call)
    return int(shape.batch * shape.heads * sum(q * k for q, k in lengths(call)))


def is_head_major(call: Call) -> bool:
    """Whether the softmax statistics lie head by head within each document."""
    return bool(call["input_layout"].upper() == "TND" and call.get("softmax_layout") != "TND")


def has_compressed_alibi(**call: Any) -> bool:
    """For more than 1024 queries, `pse` may hold just the last 1024 rows of an ALiBi bias."""
    pse, layout = call.get("pse"), call["input_layout"].upper()
    if pse is None or pse.ndim != 4 or "S" not in layout:
        return False
    return bool(pse.shape[2] == _ALIBI_ROWS < call["query"].shape[layout.index("S")])


def uncovered(**call: Any) -> str | None:
    """Name the feature of a call that neither the spec nor the reference covers."""
    shape = Shape.of(call)
    features = {
        "dropout": call["keep_prob"] != 1 or call.get("dropout_mask") is not None,
        "padding_mask": call.get("padding_mask") is not None,
        "prefix": bool(call.get("prefix")),
        "sparse_mode above 4": call["sparse_mode"] > 4,
        "pse with TND": call.get("pse") is not None and shape.layout == "TND",
        "compressed ALiBi": has_compressed_alibi(**call),
    }
    return next((name for name, used in features.items() if used), None)


def requires(**call: Any) -> None:
    """Raise ValueError for a call that the device would refuse too. The patterns say the rest."""
    floats("query", "pse", "sink", "softmax_max", "softmax_sum")(**call)
    shape = Shape.of(call)
    if not 0 <= call["sparse_mode"] <= 8:
        raise ValueError(f"'sparse_mode' is {call['sparse_mode']}. Choose from 0 to 8.")
    if not 0 < call["keep_prob"] <= 1:
        raise ValueError(f"'keep_prob' is {call['keep_prob']}. Pass a value above 0, up to 1.")
    if shape.layout == "TND":
        _require_ends(call)
    if call.get("atten_mask") is not None and call["sparse_mode"] <= 4:
        _require_mask(call, shape)
    if "dy" in call:
        _require_saved(call, shape)


def _require_saved(call: Call, shape: Shape) -> None:
    if any(call[name] is None for name in ("softmax_max", "softmax_sum", "attention_in")):
        raise ValueError(
            "pass 'softmax_max', 'softmax_sum' and 'attention_in' from the forward op."
        )
    for name in ("dy", "attention_in"):
        if call[name].dtype != call["query"].dtype:
            raise ValueError(f"'{name}' is {call[name].dtype}. Give it the dtype of 'query'.")
    if shape.layout == "TND":  # the pattern leaves the heads of head-major statistics open
        for name in ("softmax_max", "softmax_sum"):
            if tuple(call[name].shape) != (shape.queries, shape.heads, 8):
                raise ValueError(f"'{name}' is {list(call[name].shape)}. Pass the forward op's.")


def _require_ends(call: Call) -> None:
    for name in _ENDS.values():
        given: Any = call.get(name)
        if hasattr(given, "shape") and (
            given.ndim != 1 or given.dtype not in (torch.int32, torch.int64)
        ):
            raise ValueError(f"'{name}' is {given.dtype} {list(given.shape)}. Pass 1-D integers.")
    if not has_ends(call):
        return
    is_padded, is_closed = [], []
    for tensor, name in _ENDS.items():
        ends, rows = _ends(call, name), call[tensor].shape[0]
        if not ends or [0, *ends] != sorted([0, *ends]) or not min(rows, 1) <= ends[-1] <= rows:
            raise ValueError(
                f"'{name}' is {ends}. Pass the cumulative end of each sequence in '{tensor}'."
            )
        is_padded.append(ends[-1] < rows)
        is_closed.append(_listed(call, name)[-1] == 0)
    queries, keys = (_listed(call, name) for name in _ENDS.values())
    stripped = {len(_ends(call, name)) for name in _ENDS.values()}
    if len(queries) != len(keys) and len(stripped) > 1:
        raise ValueError(
            f"'actual_seq_qlen' is {queries} and 'actual_seq_kvlen' {keys}. Pass as many ends."
        )
    if all(is_padded) and not all(is_closed):
        raise ValueError(
            f"'actual_seq_qlen' is {queries} and 'actual_seq_kvlen' {keys}, but more rows follow. "
            "Pass the cumulative end of each sequence, and close both lists with a 0 for padding."
        )


def _require_mask(call: Call, shape: Shape) -> None:
    mask, mode = call["atten_mask"], call["sparse_mode"]
    problem = f"'atten_mask' is {list(mask.shape)}."
    if mode >= 2:
        if tuple(mask.shape) not in _TEMPLATES:
            raise ValueError(f"{problem} sparse_mode {mode} takes the [2048, 2048] causal one.")
    elif shape.layout == "TND":
        longest = [max(counts) for counts in zip((0, 0), *lengths(call), strict=True)]
        if mask.ndim != 2 or mask.shape[0] < longest[0] or mask.shape[1] < longest[1]:
            raise ValueError(f"{problem} Pass one of {longest}, for the longest sequences.")
    elif tuple(mask.shape[-2:]) != (shape.queries, shape.keys):
        raise ValueError(f"{problem} End it in [{shape.queries}, {shape.keys}].")
