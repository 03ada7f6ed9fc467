"""Which attention calls are valid. `call` is as in `call.py`."""

from __future__ import annotations

from typing import Any

import torch

from .._common import Call, TensorLike, require_floats
from .call import (
    ALIBI_ROWS,
    ENDS,
    TEMPLATE_SHAPES,
    Sizes,
    can_read_ends,
    ends_of,
    given_ends,
    has_compressed_alibi,
    has_slopes,
    longest_sequence,
    packed_mask_shape,
    sequence_count,
)


def require_valid_call(**call: Any) -> None:
    """The tensors are floats, and the heads, the mode, the mask and the documents' ends fit."""
    require_floats(
        query=call["query"],
        pse=call["pse"],
        sink=call.get("sink"),
        softmax_max=call.get("softmax_max"),
        softmax_sum=call.get("softmax_sum"),
    )
    sizes = Sizes.of(call)
    if not 0 <= call["sparse_mode"] <= 8:
        raise ValueError(f"'sparse_mode' is {call['sparse_mode']}. Choose from 0 to 8.")
    if not 0 < call["keep_prob"] <= 1:
        raise ValueError(f"'keep_prob' is {call['keep_prob']}. Pass a value above 0, up to 1.")
    if sizes.layout == "TND":
        _require_ends(call)
    if call.get("atten_mask") is not None:
        _require_mode(call, sizes)
        _require_mask(call, sizes)
    if has_compressed_alibi(call["query"], call["pse"], sizes.layout):
        _require_alibi(call["pse"], sizes)
    if "pse_type" in call:
        _require_pse_type(call, sizes)
        _require_rope(call, sizes)
    if "dy" in call:
        _require_saved(call, sizes)


def _require_pse_type(call: Call, sizes: Sizes) -> None:
    if call["pse_type"] not in (0, 1, 2, 3):
        raise ValueError(f"'pse_type' is {call['pse_type']}. Choose from 0 to 3.")
    if not has_slopes(call):
        return
    shape, for_each_sequence = tuple(call["pse"].shape), (sequence_count(call), sizes.heads)
    if shape not in ((sizes.heads,), (1, sizes.heads), for_each_sequence):
        raise ValueError(
            f"'pse' is {list(shape)}. With pse_type {call['pse_type']}, pass a slope for each "
            f"head: [{sizes.heads}] or {list(for_each_sequence)}."
        )


def _require_rope(call: Call, sizes: Sizes) -> None:
    query_rope, key_rope = call["query_rope"], call["key_rope"]
    if query_rope is None and key_rope is None:
        return
    if query_rope is None or key_rope is None:
        raise ValueError("a chip would ignore one rope part alone. Pass both, or neither.")
    widths = set()
    for name, heads in (("query", sizes.heads), ("key", sizes.key_heads)):
        rope, tensor = call[f"{name}_rope"], call[name]
        if rope.dtype != tensor.dtype or tuple(rope.shape[:-1]) != tuple(tensor.shape[:-1]):
            raise ValueError(
                f"'{name}_rope' is {rope.dtype} {list(rope.shape)}. Give it the dtype and the "
                f"shape of '{name}', but for the heads' width."
            )
        widths.add(divmod(int(rope.shape[-1]), heads if "H" in sizes.layout else 1))
    if len(widths) > 1 or widths.pop()[1]:
        raise ValueError(
            f"'query_rope' is {list(query_rope.shape)} and 'key_rope' {list(key_rope.shape)}. "
            "Give their heads one width."
        )


def _require_alibi(pse: TensorLike, sizes: Sizes) -> None:
    if pse.shape[3] != sizes.keys:
        raise ValueError(f"'pse' is {list(pse.shape)}. End it in [{ALIBI_ROWS}, {sizes.keys}].")


def _require_saved(call: Call, sizes: Sizes) -> None:
    if any(call[name] is None for name in ("softmax_max", "softmax_sum", "attention_in")):
        raise ValueError(
            "pass 'softmax_max', 'softmax_sum' and 'attention_in' from the forward op."
        )
    for name in ("dy", "attention_in"):
        if call[name].dtype != call["query"].dtype:
            raise ValueError(f"'{name}' is {call[name].dtype}. Give it the dtype of 'query'.")
    if sizes.layout == "TND":  # the pattern leaves the heads of head-major statistics open
        for name in ("softmax_max", "softmax_sum"):
            if tuple(call[name].shape) != (sizes.queries, sizes.heads, 8):
                raise ValueError(f"'{name}' is {list(call[name].shape)}. Pass the forward op's.")


def _require_ends(call: Call) -> None:
    for name in ENDS.values():
        given = call.get(name)
        if given is None or not hasattr(given, "shape"):
            continue
        if given.ndim != 1 or given.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"'{name}' is {given.dtype} {list(given.shape)}. Pass 1-D integers.")
    if not can_read_ends(call):
        return

    counts, have_padding = [], []
    for tensor, name in ENDS.items():
        ends, rows = ends_of(call, name), call[tensor].shape[0]
        is_ascending = [0, *ends] == sorted([0, *ends])
        if not ends or not is_ascending or not min(rows, 1) <= ends[-1] <= rows:
            raise ValueError(
                f"'{name}' is {ends}. Pass the cumulative end of each sequence in '{tensor}'."
            )
        counts.append(len(ends))
        have_padding.append(ends[-1] < rows)

    queries, keys = given_ends(call, "actual_seq_qlen"), given_ends(call, "actual_seq_kvlen")
    if len(queries) != len(keys) and counts[0] != counts[1]:
        raise ValueError(
            f"'actual_seq_qlen' is {queries} and 'actual_seq_kvlen' {keys}. Pass as many ends."
        )
    if all(have_padding) and (queries[-1] != 0 or keys[-1] != 0):
        raise ValueError(
            f"'actual_seq_qlen' is {queries} and 'actual_seq_kvlen' {keys}, but more rows follow. "
            "Pass the cumulative end of each sequence, and close both lists with a 0 for padding."
        )


def _require_mode(call: Call, sizes: Sizes) -> None:
    mode = call["sparse_mode"]
    if mode == 5 and sizes.layout == "TND":
        raise ValueError("'sparse_mode' is 5, which TND does not have. Use 6.")
    if mode in (7, 8) and sizes.layout != "TND":
        raise ValueError(f"'sparse_mode' is {mode}, which only TND has. Use 4.")
    if mode == 6 and len(call["prefix"] or ()) != sequence_count(call):
        raise ValueError(
            f"'prefix' is {call['prefix']}. In sparse_mode 6, pass a length for each of the "
            f"{sequence_count(call)} sequences."
        )


def _require_mask(call: Call, sizes: Sizes) -> None:
    mask, mode = call["atten_mask"], call["sparse_mode"]
    problem = f"'atten_mask' is {list(mask.shape)}."
    if template := TEMPLATE_SHAPES.get(mode):
        if tuple(mask.shape) not in (template, (1, 1, *template)):
            raise ValueError(f"{problem} sparse_mode {mode} takes the {list(template)} causal one.")
    elif sizes.layout == "TND":
        _require_packed_mask(call, mask)
    elif tuple(mask.shape[-2:]) != (sizes.queries, sizes.keys):
        raise ValueError(f"{problem} End it in [{sizes.queries}, {sizes.keys}].")


def _require_packed_mask(call: Call, mask: TensorLike) -> None:
    """Each document takes the mask's top left corner."""
    shape = tuple(mask.shape)
    queries, keys = longest_sequence(call) or (0, 0)
    if shape[:-2] not in ((), (1, 1)) or len(shape) < 2 or shape[-2] < queries or shape[-1] < keys:
        raise ValueError(
            f"'atten_mask' is {list(shape)}. "
            f"Pass one of {[queries, keys]}, for the longest sequences."
        )
    longest = packed_mask_shape(call)
    if longest is None or shape == longest:
        return
    if shape == tuple(ends_of(call, name)[-1] for name in ENDS.values()):
        raise ValueError(
            f"'atten_mask' is {list(shape)}, over all documents. A chip would give each its own "
            f"block on the diagonal, which no manual promises. Pass one of {list(longest)}, for "
            "the longest sequences."
        )
