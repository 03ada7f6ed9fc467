"""What an attention call's shapes and scalars say.

`call` holds the op's arguments by name, with tensors or with `TensorInfo`. Nothing here reads a
tensor's values, except the ends of the packed documents, which are on the host.
"""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from .._common import Call, TensorLike

LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
#: The default of `pre_tockens` and `next_tockens`, and the largest value that the device takes.
NO_LIMIT = 2**31 - 1
ALIBI_ROWS = 1024
#: This `inner_precise` makes the device give zeros for a row whose keys are all masked.
ZERO_MASKED_ROWS = 2
#: For the packed queries and keys, the argument that has their documents' ends.
ENDS = {"query": "actual_seq_qlen", "key": "actual_seq_kvlen"}
#: In these modes the mask is a template of this shape, whatever the call's lengths.
TEMPLATE_SHAPES = {
    2: (2048, 2048),
    3: (2048, 2048),
    4: (2048, 2048),
    6: (3072, 2048),
    7: (2048, 2048),
    8: (2048, 2048),
}


class Sizes(NamedTuple):
    """A call's sizes, whatever its layout. TND counts as a batch of one."""

    layout: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    value_width: int

    @classmethod
    def of(cls, call: Call) -> Sizes:
        query, key, value, heads = call["query"], call["key"], call["value"], call["head_num"]
        layout = call["input_layout"].upper()
        if layout not in LAYOUTS:
            raise ValueError(f"'input_layout' is '{layout}'. Choose from: {', '.join(LAYOUTS)}.")
        if any(t.ndim != len(layout) or t.dtype != query.dtype for t in (query, key, value)):
            raise ValueError(f"'query', 'key' and 'value' must be {layout} tensors of one dtype.")
        key_heads = _key_heads(query, key, heads, layout)
        if heads < 1 or key_heads == 0 or heads % key_heads != 0:
            raise ValueError(
                f"'head_num' is {heads}, with 'query' {list(query.shape)} and 'key' "
                f"{list(key.shape)}. Pass the number of query heads on all ranks, a multiple of "
                "the key heads."
            )
        batch = 1 if layout == "TND" else query.shape[layout.index("B")]
        dim = sequence_dim(layout)
        value_width = value.shape[-1] // key_heads if "H" in layout else value.shape[-1]
        queries, keys = query.shape[dim], key.shape[dim]
        return cls(layout, batch, heads, int(key_heads), queries, keys, value_width)


def is_packed(input_layout: str) -> bool:
    """Whether the layout is TND, in which documents lie one after another along one dim."""
    return input_layout.upper() == "TND"


def sequence_dim(layout: str) -> int:
    return 0 if layout == "TND" else layout.index("S")


def _key_heads(query: TensorLike, key: TensorLike, heads: int, layout: str) -> int:
    """Return 0 if the shapes do not fit this number of query heads."""
    if "N" in layout:
        dim = layout.index("N")
        return key.shape[dim] if query.shape[dim] == heads else 0
    if heads <= 0 or query.shape[2] == 0 or query.shape[2] % heads != 0:
        return 0
    width = query.shape[2] // heads
    return key.shape[2] // width if key.shape[2] % width == 0 else 0


class Window(NamedTuple):
    """Query `i` may see the keys from `i - before` to `i + after`, counted from the top left."""

    before: int
    after: int

    @staticmethod
    def argument_names(call: Call) -> tuple[str, str]:
        """Only v2 spells them right."""
        if "pre_tokens" in call:
            return "pre_tokens", "next_tokens"
        return "pre_tockens", "next_tockens"

    @classmethod
    def as_given(cls, call: Call) -> Window:
        return cls(*(call[name] for name in cls.argument_names(call)))

    def as_arguments(self, call: Call) -> dict[str, object]:
        sides = min(self.before, NO_LIMIT), min(self.after, NO_LIMIT)
        return dict(zip(self.argument_names(call), sides, strict=True))

    @classmethod
    def of(cls, call: Call, queries: int, keys: int) -> Window:
        """Without a mask the device sees all keys, whatever the mode.

        In modes 7 and 8 the documents' windows differ, and `blocks` has them.
        """
        mode = 1 if call.get("atten_mask") is None else call["sparse_mode"]
        shift = keys - queries if mode in (3, 4) else 0  # these count from the bottom right
        if mode in (0, 4):
            before, after = cls.as_given(call)
            return cls(before - shift, after + shift)
        if mode in (2, 3):
            return cls(NO_LIMIT, shift)
        return cls(NO_LIMIT, NO_LIMIT)

    def rows_with_keys(self, queries: int, keys: int) -> tuple[int, int]:
        """Return the start and the stop of the queries whose window holds a key."""
        start, stop = max(0, -self.after), min(queries, keys + self.before)
        if keys == 0 or self.before + self.after < 0 or stop <= start:
            return 0, 0
        return start, stop


def can_read_ends(call: Call) -> bool:
    """The v3 ops take the documents' ends as tensors, which have no values while traced."""
    return _is_readable(call.get("actual_seq_qlen")) and _is_readable(call.get("actual_seq_kvlen"))


def _is_readable(ends: object) -> bool:
    if isinstance(ends, list):
        return True
    if isinstance(ends, Tensor):
        return type(ends) is Tensor and not ends.is_meta
    if hasattr(ends, "shape"):  # a `TensorInfo`, to which `reads=` may have added the values
        return hasattr(ends, "tolist")
    return True


def given_ends(call: Call, name: str) -> list[int]:
    given = call.get(name)
    if given is None:
        return []
    return list(given.tolist() if hasattr(given, "tolist") else given)


def ends_of(call: Call, name: str) -> list[int]:
    """Return the ends without the zeros that the device lets a list be filled up with."""
    ends = given_ends(call, name)
    while len(ends) > 1 and ends[-1] == 0:
        ends.pop()
    return ends


def _ranges(call: Call, name: str) -> list[range]:
    ends = ends_of(call, name)
    return list(map(range, [0, *ends], ends))


def _listed_documents(call: Call) -> list[tuple[range, range]]:
    query_ranges, key_ranges = _ranges(call, "actual_seq_qlen"), _ranges(call, "actual_seq_kvlen")
    return list(zip_longest(query_ranges, key_ranges, fillvalue=range(0)))


def documents(call: Call) -> list[tuple[range, range]]:
    """Return the queries and the keys of each packed document. Padding rows may follow them."""
    return [(queries, keys) for queries, keys in _listed_documents(call) if queries]


def documents_in(call: Call, start: int, stop: int) -> list[tuple[range, range]]:
    """Return those of `documents` that have a query in this range, without a look at the others."""
    query_ends = _sequence_of_ends(call["actual_seq_qlen"])
    key_ends = _sequence_of_ends(call["actual_seq_kvlen"])
    query_count, key_count = _count_of_ends(query_ends), _count_of_ends(key_ends)
    found = []
    first = bisect_right(query_ends, start, hi=query_count)
    query_start = query_ends[first - 1] if first else 0
    for number in range(first, query_count if start < stop else 0):
        if query_start >= stop:
            break
        query_stop, keys = query_ends[number], range(0)
        if number < key_count:
            keys = range(key_ends[number - 1] if number else 0, key_ends[number])
        if query_stop > query_start:
            found.append((range(query_start, query_stop), keys))
        query_start = query_stop
    return found


def _sequence_of_ends(given: Any) -> Sequence[int]:
    """Return the ends without a copy, unless they are a tensor."""
    if isinstance(given, list):
        return given
    return given.tolist() if isinstance(given, Tensor) else getattr(given, "values", given)


def _count_of_ends(ends: Sequence[int]) -> int:
    """Return the length of `ends_of`. Zeros may stand at the front too, for empty documents."""
    if ends[-1] != 0:
        return len(ends)
    first = next((number for number, end in enumerate(ends) if end != 0), None)
    return 1 if first is None else bisect_left(ends, True, lo=first, key=lambda end: end == 0)


class Block(NamedTuple):
    """Queries and keys that attend to each other: a packed document's, or all of a dense call's.

    Attributes:
        number: the document's position in the lists of ends; 0 in a dense call.
    """

    number: int
    rows: slice
    keys: slice
    window: Window

    @property
    def query_count(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def key_count(self) -> int:
        return self.keys.stop - self.keys.start


def blocks(call: Call) -> list[Block]:
    """Return each block that has queries and keys; none if the documents' ends cannot be read."""
    if not is_packed(call["input_layout"]):
        ((query_count, key_count),) = sequence_lengths(call)
        listed = [(range(query_count), range(key_count))]
    elif can_read_ends(call):
        listed = _listed_documents(call)
    else:
        return []

    with_queries = [number for number, (queries, _) in enumerate(listed) if queries]
    found = []
    for number in with_queries:
        queries, keys = listed[number]
        # Modes 7 and 8 are for a call whose last or first document has its other queries on
        # another device. That document has the window of mode 4.
        mode = call["sparse_mode"]
        if mode == 7:
            mode = 4 if number == with_queries[-1] else 3
        elif mode == 8:
            mode = 4 if number == with_queries[0] else 2
        window = Window.of(call | {"sparse_mode": mode}, len(queries), len(keys))
        if keys:
            rows = slice(queries.start, queries.stop)
            found.append(Block(number, rows, slice(keys.start, keys.stop), window))
    return found


def sequence_count(call: Call) -> int:
    """Return the batch size, or the length of the lists of ends with the zeros that fill them."""
    layout = call["input_layout"].upper()
    if layout != "TND":
        return call["query"].shape[layout.index("B")]
    ends = call["actual_seq_qlen"]
    return ends.shape[0] if hasattr(ends, "shape") else len(ends or ())


def is_prefix_valid(call: Call) -> bool:
    """Whether `prefix` has a value for each sequence, from `max(0, Skv - Sq)` to `Skv`."""
    prefix = call["prefix"] or []
    if len(prefix) != sequence_count(call):
        return False
    if not is_packed(call["input_layout"]):
        lengths = sequence_lengths(call) * len(prefix)
    elif can_read_ends(call):
        lengths = [(len(queries), len(keys)) for queries, keys in _listed_documents(call)]
        lengths += [(0, 0)] * (len(prefix) - len(lengths))
    else:
        return True
    pairs = zip(prefix, lengths, strict=False)
    return all(max(0, keys - queries) <= length <= keys for length, (queries, keys) in pairs)


def padding_start(call: Call) -> int:
    """Return the first query after the last packed document."""
    return ends_of(call, "actual_seq_qlen")[-1]


def sequence_lengths(call: Call) -> list[tuple[int, int]]:
    """Return the numbers of queries and keys of each document, or of a dense call's sequence.

    The list is empty if the documents' ends cannot be read.
    """
    layout = call["input_layout"].upper()
    if "S" in layout:
        dim = layout.index("S")
        return [(call["query"].shape[dim], call["key"].shape[dim])]
    if not can_read_ends(call):
        return []
    lengths = zip_longest(*(_lengths(call, name) for name in ENDS.values()), fillvalue=0)
    return [(queries, keys) for queries, keys in lengths if queries]


def _lengths(call: Call, name: str) -> list[int]:
    ends = ends_of(call, name)
    return list(map(operator.sub, ends, [0, *ends]))


def longest_sequence(call: Call) -> tuple[int, int] | None:
    """Return the most queries and the most keys that any sequence has, if that is known."""
    lengths = sequence_lengths(call)
    if not lengths:
        return None
    return max(queries for queries, _ in lengths), max(keys for _, keys in lengths)


def packed_mask_shape(call: Call) -> tuple[int, int] | None:
    """As `longest_sequence`, but the keys of a document without queries count too."""
    if not can_read_ends(call):
        return None
    queries, keys = (max(_lengths(call, name), default=0) for name in ENDS.values())
    return queries, keys


def zeroes_masked_rows(call: Call) -> bool:
    """Whether a chip gives zeros for a row whose keys are all masked, and not the values' mean.

    It does if it is told to, or if the window of a dense call or a prefix of 0 shows that there
    are such rows.
    """
    if call["inner_precise"] == ZERO_MASKED_ROWS:
        return True
    if call["sparse_mode"] == 6:  # only a prefix of 0 leaves such rows
        return True
    if is_packed(call["input_layout"]):
        return False
    ((queries, keys),) = sequence_lengths(call)
    if call["sparse_mode"] == 5:
        return queries > keys and is_prefix_valid(call) and 0 in call["prefix"]
    return Window.of(call, queries, keys).rows_with_keys(queries, keys) != (0, queries)


def score_count(call: Call) -> int:
    layout = call["input_layout"].upper()
    if layout == "TND":
        for_each_head = sum([queries * keys for queries, keys in sequence_lengths(call)])
    else:
        query, key, dim = call["query"].shape, call["key"].shape, layout.index("S")
        for_each_head = query[layout.index("B")] * query[dim] * key[dim]
    return int(call["head_num"] * for_each_head)


def is_head_major(call: Call) -> bool:
    """Whether the softmax statistics lie head by head within each document."""
    return bool(is_packed(call["input_layout"]) and call.get("softmax_layout") != "TND")


def has_compressed_alibi(query: TensorLike, pse: TensorLike | None, input_layout: str) -> bool:
    """There are over 1024 queries, and `pse` holds just the last 1024 rows of an ALiBi bias."""
    layout = input_layout.upper()
    if pse is None or pse.ndim != 4 or "S" not in layout:
        return False
    return bool(pse.shape[2] == ALIBI_ROWS < query.shape[layout.index("S")])


def has_compressed_pse(call: Call) -> bool:
    """As `has_compressed_alibi`, or in TND a `pse` of [B or 1, N, 1024, Skv of the longest]."""
    pse = call["pse"]
    if pse is None or not is_packed(call["input_layout"]):
        return has_compressed_alibi(call["query"], pse, call["input_layout"])
    if pse.ndim != 4 or pse.shape[0] not in (1, sequence_count(call)):
        return False
    longest = packed_mask_shape(call)
    keys = pse.shape[3] if longest is None else longest[1]
    return tuple(pse.shape[1:]) == (call["head_num"], ALIBI_ROWS, keys)


def has_slopes(call: Call) -> bool:
    """Whether `pse` is v2's slope for each head, from which the kernel makes an ALiBi bias."""
    return call["pse"] is not None and call.get("pse_type") in (2, 3)


def has_rope(call: Call) -> bool:
    """Whether v2 gets more columns of the queries and keys, which their rotation has set apart."""
    return call.get("query_rope") is not None


def is_causal_self_attention(call: Call) -> bool:
    """Whether each block has as many keys as queries, and a window that is just a query's past."""
    for block in blocks(call):
        is_causal = block.window.after == 0 and block.window.before >= block.query_count
        if not is_causal or block.query_count != block.key_count:
            return False
    return True


def uncovered_feature(**call: Any) -> str | None:
    """It has dropout, a prefix, a padding mask, a mode above 4, compressed ALiBi or pse in TND."""
    layout = Sizes.of(call).layout
    if call["keep_prob"] != 1 or call.get("dropout_mask") is not None:
        return "dropout"
    if call.get("padding_mask") is not None:
        return "padding_mask"
    if call.get("prefix"):
        return "prefix"
    if call["sparse_mode"] > 4:
        return "sparse_mode above 4"
    if call["pse"] is not None and layout == "TND":
        return "pse with TND"
    if has_compressed_alibi(call["query"], call["pse"], layout):
        return "compressed ALiBi"
    return None
