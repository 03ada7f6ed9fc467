"""Divide one rank's queries into pieces, each of which is a call that the device takes.

A piece's keys end where its queries' window does, so a causal mask or a window counts from the
bottom right. Queries that see no key, and padding rows, are pieces without keys, for which no
kernel runs. `whole` is the global call, and `local` this rank's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_sharding import Part

from .._common import Call, TensorLike, compute_dtype, round_like
from .call import (
    NO_LIMIT,
    ZERO_MASKED_ROWS,
    Window,
    can_read_ends,
    documents_in,
    is_packed,
    padding_start,
    sequence_dim,
)

#: The global start and the length of each range that a rank holds, as `Part.ranges` gives them.
Ranges = list[tuple[int, int]]
_LENGTH = itemgetter(1)
_NO_KEYS = 0, 0


class Piece(NamedTuple):
    """The start and length of its queries and of its keys, and the arguments that differ."""

    rows: tuple[int, int]
    keys: tuple[int, int]
    options: dict[str, object]

    @property
    def has_keys(self) -> bool:
        return self.keys[1] > 0


class SumOverKeys:
    """Adds up the pieces' gradients of a tensor that has a row for each key along `dim`.

    The pieces of one range of queries share no key. A sum of two terms is rounded once in any
    dtype, so only a rank with more ranges needs fp32.
    """

    def __init__(self, tensor: Tensor, dim: int, part: Part) -> None:
        self._tensor, self._dim = tensor, dim
        self._dtype = compute_dtype(tensor.dtype) if len(part.ranges("s")) > 2 else tensor.dtype
        self._total: Tensor | None = None

    def add(self, grad: Tensor, piece: Piece) -> None:
        if self._total is not None:
            self._total.narrow(self._dim, *piece.keys).add_(grad)
        elif piece.keys[1] == self._tensor.shape[self._dim]:
            self._total = grad.to(self._dtype)
        else:
            self._total = self._tensor.new_zeros(self._tensor.shape, dtype=self._dtype)
            self._total.narrow(self._dim, *piece.keys).copy_(grad)

    def result(self) -> Tensor:
        if self._total is None:
            return self._tensor.new_zeros(self._tensor.shape)
        return round_like(self._total, self._tensor)


class _Document(NamedTuple):
    """Global positions: of all its queries, of those in one range of a rank's, and of its keys."""

    queries: range
    held: range
    keys: range

    @property
    def is_complete(self) -> bool:
        return self.held == self.queries


def has_its_keys(
    ranges: Callable[[str], Ranges], key: TensorLike, actual_seq_qlen: Any, actual_seq_kvlen: Any
) -> bool:
    """The rank holds all keys, or else complete documents together with their keys."""
    ends = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    if not can_read_ends(ends):
        return False
    key_ranges = ranges("t")
    if key_ranges == [(0, key.shape[0])]:
        return True
    query_ranges = ranges("s")
    if _is_empty(query_ranges) != _is_empty(key_ranges):
        return False  # one empty shard would make the rank skip the kernel for both
    for start, length in query_ranges:
        for queries, keys in documents_in(ends, start, start + length):
            is_complete = start <= queries.start and queries.stop <= start + length
            if not is_complete or _local_start(key_ranges, keys) is None:
                return False
    return True


def _is_empty(ranges: Ranges) -> bool:
    return not any(map(_LENGTH, ranges))


def pieces(part: Part, whole: Call, local: Call) -> Iterator[Piece]:
    """Yield the pieces in the order of the rank's queries, at their positions on the rank."""
    if is_packed(local["input_layout"]):
        found = _packed_pieces(part, whole, local)
    else:
        found = _dense_pieces(part, local)
    mask = local["atten_mask"]
    for piece in found:
        if _has_template(local) and mask.ndim == 4:  # a 4-D mask must end in the call's lengths
            piece.options["atten_mask"] = mask[0, 0]
        yield piece


def _has_template(call: Call) -> bool:
    """Whether the mask is the fixed one of the causal modes, and not one of the call's lengths."""
    return call["atten_mask"] is not None and call["sparse_mode"] >= 2


# Some rows of one sequence


def _pieces_of_rows(call: Call, start: int, stop: int, queries: int, keys: int) -> Iterator[Piece]:
    """Yield the pieces of these rows of a sequence, at their positions in that sequence."""
    window = Window.of(call, queries, keys)
    rows_with_keys = window.rows_with_keys(queries, keys)
    keys_from, keys_until = (min(max(row, start), stop) for row in rows_with_keys)
    if start < keys_from:
        yield Piece((start, keys_from - start), _NO_KEYS, {})
    if keys_from < keys_until:
        if _has_template(call):
            yield _causal_piece(call, window, keys_from, keys_until, keys)
        else:
            has_rows_without_keys = rows_with_keys != (0, queries)
            options = _shifted_window(call, window, keys_from, has_rows_without_keys)
            yield Piece((keys_from, keys_until - keys_from), (0, keys), options)
    if keys_until < stop:
        yield Piece((keys_until, stop - keys_until), _NO_KEYS, {})


def _causal_piece(call: Call, window: Window, start: int, stop: int, keys: int) -> Piece:
    """The rows from `start` to `stop` in a causal mode, with just the keys that they see."""
    key_start, key_stop = max(0, start - window.before), min(keys, stop + window.after)
    # The same window, counted from the bottom right of the piece.
    before = window.before + key_stop - stop
    after = window.after + stop - key_stop
    options: dict[str, object]
    if after == 0 and before >= key_stop - key_start - 1:
        options = {"sparse_mode": 3, **Window(NO_LIMIT, 0).as_arguments(call)}
    else:
        options = {"sparse_mode": 4, **Window(before, after).as_arguments(call)}
    return Piece((start, stop - start), (key_start, key_stop - key_start), options)


def _shifted_window(
    call: Call, window: Window, first_row: int, has_rows_without_keys: bool
) -> dict[str, object]:
    """Mode 0 counts its window from the piece's first row. The device skips the blocks outside."""
    if call["atten_mask"] is None or call["sparse_mode"] != 0:
        return {}
    options = Window(window.before - first_row, window.after + first_row).as_arguments(call)
    if has_rows_without_keys:
        # The device infers this from the whole call's window, but would not from a piece's.
        options["inner_precise"] = ZERO_MASKED_ROWS
    return options


# The dense layouts


def _dense_pieces(part: Part, local: Call) -> Iterator[Piece]:
    queries, keys, mask = part.size("s"), part.size("t"), local["atten_mask"]
    window = Window.of(local, queries, keys)
    if not _has_template(local) and window.before >= queries - 1 and window.after >= keys - 1:
        # The window hides nothing, so the rows' positions do not matter and one call takes all.
        rows = local["query"].shape[sequence_dim(local["input_layout"].upper())]
        yield Piece((0, rows), (0, keys), {} if mask is None else {"sparse_mode": 1})
        return
    local_start = 0
    for start, length in part.ranges("s"):
        for piece in _pieces_of_rows(local, start, start + length, queries, keys):
            first_row, row_count = piece.rows
            local_rows = local_start + first_row - start, row_count
            if piece.has_keys and not _has_template(local):
                piece.options["atten_mask"] = mask.narrow(-2, *local_rows).contiguous()
            yield piece._replace(rows=local_rows)
        local_start += length


# Packed documents


def _packed_pieces(part: Part, whole: Call, local: Call) -> Iterator[Piece]:
    key_ranges = part.ranges("t")
    local_start = 0
    for start, length in part.ranges("s"):
        for group in _groups(_documents_in(whole, start, length), key_ranges):
            # These pieces count from the first query and the first key of the group.
            first = group[0]
            if first.is_complete:
                group_pieces = [_piece_of_documents(local, group)]
            else:
                group_pieces = list(_pieces_of_partial_document(local, first))
            row_offset = local_start + first.queries.start - start
            key_offset = _local_start(key_ranges, first.keys) or 0
            for piece in group_pieces:
                rows = row_offset + piece.rows[0], piece.rows[1]
                keys = key_offset + piece.keys[0], piece.keys[1]
                yield Piece(rows, keys, piece.options)
        padding = min(length, start + length - padding_start(whole))
        if padding > 0:
            rows = local_start + length - padding, padding
            yield Piece(rows, _NO_KEYS, _ends_options(local, [0], [0]))
        local_start += length


def _documents_in(whole: Call, start: int, length: int) -> list[_Document]:
    """Return the documents that have queries in this range."""
    stop = start + length
    return [
        _Document(queries, range(max(queries.start, start), min(queries.stop, stop)), keys)
        for queries, keys in documents_in(whole, start, stop)
    ]


def _local_start(ranges: Ranges, wanted: range) -> int | None:
    """Return where these positions start on a rank; None unless one of its ranges has them all."""
    local_start = 0
    for start, length in ranges:
        if start <= wanted.start and wanted.stop <= start + length:
            return local_start + wanted.start - start
        local_start += length
    return None


def _groups(held: list[_Document], key_ranges: Ranges) -> list[list[_Document]]:
    """Group the documents that can go in one call."""
    groups: list[list[_Document]] = []
    for document in held:
        if groups and _can_follow(groups[-1][-1], document, key_ranges):
            groups[-1].append(document)
        else:
            groups.append([document])
    return groups


def _can_follow(first: _Document, second: _Document, key_ranges: Ranges) -> bool:
    """Both must be complete, with keys that follow each other on this rank."""
    if not (first.is_complete and first.keys and second.is_complete and second.keys):
        return False
    if first.keys.stop != second.keys.start:
        return False
    return _local_start(key_ranges, range(first.keys.start, second.keys.stop)) is not None


def _piece_of_documents(local: Call, group: list[_Document]) -> Piece:
    query_ends = [document.queries.stop - group[0].queries.start for document in group]
    key_ends = [document.keys.stop - group[0].keys.start for document in group]
    options = _ends_options(local, query_ends, key_ends)
    if local["atten_mask"] is not None and not _has_template(local):
        rows = max(len(document.queries) for document in group)
        columns = max(len(document.keys) for document in group)
        options["atten_mask"] = local["atten_mask"][..., :rows, :columns].contiguous()
    return Piece((0, query_ends[-1]), (0, key_ends[-1]), options)


def _pieces_of_partial_document(local: Call, document: _Document) -> Iterator[Piece]:
    mask = local["atten_mask"]
    start = document.held.start - document.queries.start
    stop = start + len(document.held)
    queries, keys = len(document.queries), len(document.keys)
    for piece in _pieces_of_rows(local, start, stop, queries, keys):
        piece.options.update(_ends_options(local, [piece.rows[1]], [piece.keys[1]]))
        if piece.has_keys and mask is not None and not _has_template(local):
            piece.options["atten_mask"] = mask.narrow(-2, *piece.rows)[..., :keys].contiguous()
        yield piece


def _ends_options(local: Call, query_ends: list[int], key_ends: list[int]) -> dict[str, object]:
    """The v3 ops take the ends as CPU tensors."""
    ends = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
    if isinstance(local["actual_seq_qlen"], Tensor):
        return {name: torch.tensor(values, device="cpu") for name, values in ends.items()}
    return dict(ends)
