"""Sparse attention on one rank's queries, with all keys. This is the body of all five ops.

The causal mask counts from the bottom right. So each range of the rank's queries gets one call,
whose keys end where those queries' past does. No key before that is dropped, so an index means in
that call what it means in the whole one.

Lengths that are tensors are on the device. Then the keys stay as they are, and the call gets
shorter lengths, which are worked out there too: to read them would wait for the device.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import torch
from torch import Tensor

from npu_sharding import Part
from npu_sharding.library import Operator

from .._common import Call, cat, round_like
from ..attention.pieces import Piece, SumOverKeys
from .call import (
    STATISTICS,
    blocks,
    is_causal,
    is_packed,
    length_names,
    sequence_dim,
    takes_lists,
)

#: The inputs with a row for each key. An output named `d_key` is the gradient of `key`.
_OF_KEYS = "key", "value", "key_rope", "key_index"
_OF_QUERIES = (
    "query",
    "query_rope",
    "query_index",
    "weights",
    "sparse_indices",
    "out",
    "d_out",
    "dy",
)


def by_ranges(op: Operator, part: Part, whole: Call, local: Call) -> tuple[Tensor, ...]:
    """`whole` is the global call, and `local` has this rank's arguments."""
    _check_lengths_on_cpu(whole, local)
    pieces = list(_pieces(part, local))
    results = [op(**_call_for(piece, local)) for piece in pieces]
    by_output = zip(op.outputs, zip(*results, strict=True), strict=True)
    return tuple(_joined(name, of_pieces, pieces, part, local) for name, of_pieces in by_output)


def _check_lengths_on_cpu(whole: Call, local: Call) -> None:
    """A piece's lengths could be valid although the whole call's are not."""
    given = [local[name] for name in length_names(local) if isinstance(local[name], Tensor)]
    if given and all(type(lengths) is Tensor and lengths.is_cpu for lengths in given):
        blocks(local | {"query": whole["query"]})


def _call_for(piece: Piece, local: Call) -> Call:
    dim = sequence_dim(local)
    spans = {
        **dict.fromkeys(_OF_QUERIES, (dim, *piece.rows)),
        **dict.fromkeys(STATISTICS, (dim + 1, *piece.rows)),
        **dict.fromkeys(_OF_KEYS, (dim, *piece.keys)),
    }
    narrowed = {
        name: local[name].narrow(*span).contiguous()
        for name, span in spans.items()
        if local.get(name) is not None
    }
    return local | narrowed | piece.options


def _joined(
    name: str, results: tuple[Tensor, ...], pieces: list[Piece], part: Part, local: Call
) -> Tensor:
    """Make one output of the rank from those of its pieces."""
    first, dim, source = results[0], sequence_dim(local), name.removeprefix("d_")
    if name == "loss":
        return torch.stack(results).sum(0)
    if first.ndim == 1:  # an empty tensor, for an output that is left out
        return first
    if source not in _OF_KEYS:
        return cat(results, dim + 1 if name in STATISTICS else dim)
    total = SumOverKeys(local[source], dim, part)
    for piece, term in zip(pieces, results, strict=True):
        total.add(term, piece)
    return round_like(total.result(), first)


# The pieces


def _pieces(part: Part, local: Call) -> Iterator[Piece]:
    """Yield one for each range of the rank's queries, at its position on the rank."""
    local_start = 0
    for start, length in part.ranges("s"):
        if is_packed(local) and takes_lists(local):
            keys, options = _held_documents(local, start, start + length)
        elif is_packed(local):
            keys, options = (0, part.size("t")), _ends_on_device(local, start, start + length)
        else:
            keys, options = _dense_keys(part, local, start, start + length)
        yield Piece((local_start, length), keys, options)
        local_start += length


def _dense_keys(part: Part, local: Call, start: int, stop: int) -> tuple[tuple[int, int], Call]:
    """Return the keys of the queries from `start` to `stop`, and the arguments that differ."""
    queries, keys, names = part.size("s"), part.size("t"), length_names(local)
    seen = keys - (queries - stop) if is_causal(local) else keys
    # No op takes an empty tensor, and the indexer's backward op wants a key for each slot.
    least = local["sparse_indices"].shape[-1] if "dy" in local else 1
    has_lengths = any(isinstance(local[name], Tensor) for name in names)
    if not has_lengths and seen >= min(least, keys):
        return (0, seen), {}

    query = local["query"]
    of_queries, of_keys = (
        query.new_full(query.shape[:1], size, dtype=torch.int32) if given is None else given
        for given, size in zip(map(local.get, names), (queries, keys), strict=True)
    )
    if is_causal(local):
        later_queries = (of_queries - stop).clamp(min=0)
        of_keys = (of_keys - later_queries).clamp(min=0)
    held = (of_queries - start).clamp(0, stop - start)
    return (0, keys), dict(zip(names, (held, of_keys), strict=True))


def _ends_on_device(local: Call, start: int, stop: int) -> Call:
    """All documents stay in the call, most of them without a query.

    One that goes on after `stop` loses as many keys as it has queries there. The next one, which
    has no query, takes those keys. There is one more document at the end for that.
    """
    names = length_names(local)
    query_ends, key_ends = map(local.__getitem__, names)
    held_ends = (query_ends - start).clamp(0, stop - start)
    if not is_causal(local):
        return {names[0]: held_ends}
    key_starts = torch.cat((key_ends.new_zeros(1), key_ends[:-1]))
    seen_ends = (key_ends - (query_ends - stop).clamp(min=0)).maximum(key_starts)
    return {
        names[0]: torch.cat((held_ends, held_ends[-1:])),
        names[1]: torch.cat((seen_ends, key_ends[-1:])),
    }


def _held_documents(local: Call, start: int, stop: int) -> tuple[tuple[int, int], Call]:
    """With the ends on the host, the call gets only the documents that have some of its queries."""
    names = length_names(local)
    query_ends, key_ends = ([0, *local[name]] for name in names)
    first, last = bisect_right(query_ends, start), bisect_left(query_ends, stop)
    first_key = key_ends[first - 1]
    last_key = key_ends[last] - (query_ends[last] - stop)
    options = {
        names[0]: [end - start for end in (*query_ends[first:last], stop)],
        names[1]: [end - first_key for end in (*key_ends[first:last], last_key)],
    }
    return (first_key, last_key - first_key), options
