"""Cut one rank's queries into pieces, each of which is a call that the device takes.

A piece's keys end where its queries' window does, so a causal mask or a window counts from the
bottom right. Queries that see no key, and padding rows, are pieces without keys, for which no
kernel runs. `whole` is the global call, and `local` this rank's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_sharding import Part

from .call import NO_LIMIT, Call, Window, documents, has_ends, padding_start

Runs = list[tuple[int, int]]
_NO_KEYS = 0, 0
#: This `inner_precise` makes the device give zeros for a row whose keys are all masked.
_ZERO_MASKED_ROWS = 2


class Piece(NamedTuple):
    """The start and length of its queries and of its keys, and the arguments that differ."""

    rows: tuple[int, int]
    keys: tuple[int, int]
    options: Call

    @property
    def has_keys(self) -> bool:
        return self.keys[1] > 0


class _Document(NamedTuple):
    """Global positions: of all its queries, of those that a run holds, and of its keys."""

    queries: range
    own: range
    keys: range

    @property
    def is_whole(self) -> bool:
        return self.own == self.queries


def _documents(whole: Call, start: int, length: int) -> list[_Document]:
    found = (
        _Document(queries, range(max(queries.start, start), min(queries.stop, start + length)), k)
        for queries, k in documents(whole)
    )
    return [document for document in found if document.own]


def _position(runs: Runs, wanted: range) -> int | None:
    """Return where these positions start on a rank; None unless it holds them in one stretch."""
    at = 0
    for start, length in runs:
        if start <= wanted.start and wanted.stop <= start + length:
            return at + wanted.start - start
        at += length
    return None


def has_its_keys(runs: Callable[[str], Runs], **whole: Any) -> bool:
    """Whether a rank holds all keys, or else whole documents with their keys."""
    if not has_ends(whole):
        return False
    keys = runs("t")
    if keys == [(0, whole["key"].shape[0])]:
        return True
    if any(length for _, length in runs("s")) != any(length for _, length in keys):
        return False  # a shard that is empty of just one of the two would skip both
    own = (document for run in runs("s") for document in _documents(whole, *run))
    return all(d.is_whole and _position(keys, d.keys) is not None for d in own)


def _with_template(window: Window, first: int, stop: int, keys: int) -> Piece:
    """The rows from `first` to `stop` in a causal mode, with just the keys that they see."""
    start, end = max(0, first - window.before), min(keys, stop + window.after)
    before, after = window.before + end - stop, window.after + stop - end
    if after == 0 and before >= end - start - 1:
        options = {"sparse_mode": 3, "pre_tockens": NO_LIMIT, "next_tockens": 0}
    else:
        options = {"sparse_mode": 4} | _limits(before, after)
    return Piece((first, stop - first), (start, end - start), options)


def _shifted_window(call: Call, window: Window, first: int, leaves_rows_out: bool) -> Call:
    """Mode 0 counts its window from the piece's first row. The device skips the blocks outside."""
    if call["atten_mask"] is None or call["sparse_mode"] != 0:
        return {}
    options = _limits(window.before - first, window.after + first)
    if leaves_rows_out:  # the device infers this from the whole call's window, not from a piece's
        options["inner_precise"] = _ZERO_MASKED_ROWS
    return options


def _limits(before: int, after: int) -> Call:
    return {"pre_tockens": min(before, NO_LIMIT), "next_tockens": min(after, NO_LIMIT)}


def _cut(call: Call, first: int, stop: int, queries: int, keys: int) -> Iterator[Piece]:
    """Yield the pieces of some rows of one sequence, at their positions in that sequence."""
    window = Window.of(call, queries, keys)
    seeing = window.rows_with_keys(queries, keys)
    start, end = (min(max(row, first), stop) for row in seeing)
    if first < start:
        yield Piece((first, start - first), _NO_KEYS, {})
    if start < end:
        if _has_template(call):
            yield _with_template(window, start, end, keys)
        else:
            options = _shifted_window(call, window, start, seeing != (0, queries))
            yield Piece((start, end - start), (0, keys), options)
    if end < stop:
        yield Piece((end, stop - end), _NO_KEYS, {})


def _has_template(call: Call) -> bool:
    return call["atten_mask"] is not None and call["sparse_mode"] >= 2


def pieces(part: Part, whole: Call, local: Call) -> Iterator[Piece]:
    """Yield the pieces in the order of the rank's queries, at their positions on the rank."""
    is_packed = local["input_layout"].upper() == "TND"
    mask = local["atten_mask"]
    for piece in _packed_pieces(part, whole, local) if is_packed else _dense_pieces(part, local):
        if _has_template(local) and mask.ndim == 4:  # a 4-D mask must end in the call's lengths
            piece.options["atten_mask"] = mask[0, 0]
        yield piece


def _dense_pieces(part: Part, local: Call) -> Iterator[Piece]:
    queries, keys, mask = part.size("s"), part.size("t"), local["atten_mask"]
    window = Window.of(local, queries, keys)
    if not _has_template(local) and window.before >= queries - 1 and window.after >= keys - 1:
        rows = local["query"].shape[local["input_layout"].upper().index("S")]
        yield Piece((0, rows), (0, keys), {} if mask is None else {"sparse_mode": 1})
        return
    at = 0
    for start, length in part.ranges("s"):
        for piece in _cut(local, start, start + length, queries, keys):
            own = at + piece.rows[0] - start, piece.rows[1]
            if piece.has_keys and not _has_template(local):
                piece.options["atten_mask"] = mask.narrow(-2, *own).contiguous()
            yield piece._replace(rows=own)
        at += length


def _packed_pieces(part: Part, whole: Call, local: Call) -> Iterator[Piece]:
    key_runs, at = part.ranges("t"), 0
    for start, length in part.ranges("s"):
        for group in _groups(_documents(whole, start, length), key_runs):
            first = group[0]
            first_key = _position(key_runs, first.keys) or 0
            own = [_whole_documents(local, group)] if first.is_whole else _cut_one(local, first)
            for piece in own:
                rows = at + first.queries.start + piece.rows[0] - start, piece.rows[1]
                yield Piece(rows, (first_key + piece.keys[0], piece.keys[1]), piece.options)
        if (padding := min(length, start + length - padding_start(whole))) > 0:
            yield Piece((at + length - padding, padding), _NO_KEYS, _ends(local, [0], [0]))
        at += length


def _groups(own: list[_Document], key_runs: Runs) -> list[list[_Document]]:
    """Whole documents whose keys follow each other share a call. One that is cut gets its own."""
    groups: list[list[_Document]] = []
    for document in own:
        last = groups[-1][-1] if groups else None
        if (
            last
            and all(d.is_whole and d.keys for d in (last, document))
            and last.keys.stop == document.keys.start
            and _position(key_runs, range(last.keys.start, document.keys.stop)) is not None
        ):
            groups[-1].append(document)
        else:
            groups.append([document])
    return groups


def _whole_documents(local: Call, group: list[_Document]) -> Piece:
    queries = [d.queries.stop - group[0].queries.start for d in group]
    keys = [d.keys.stop - group[0].keys.start for d in group]
    options = _ends(local, queries, keys)
    if local["atten_mask"] is not None and not _has_template(local):
        rows, columns = max(len(d.queries) for d in group), max(len(d.keys) for d in group)
        options["atten_mask"] = local["atten_mask"][:rows, :columns].contiguous()
    return Piece((0, queries[-1]), (0, keys[-1]), options)


def _cut_one(local: Call, document: _Document) -> Iterator[Piece]:
    first, mask = document.own.start - document.queries.start, local["atten_mask"]
    lengths = len(document.queries), len(document.keys)
    for piece in _cut(local, first, first + len(document.own), *lengths):
        piece.options.update(_ends(local, [piece.rows[1]], [piece.keys[1]]))
        if piece.has_keys and mask is not None and not _has_template(local):
            piece.options["atten_mask"] = mask.narrow(0, *piece.rows)[:, : lengths[1]].contiguous()
        yield piece


def _ends(local: Call, queries: list[int], keys: list[int]) -> Call:
    """The v3 ops take them as CPU tensors."""
    ends = {"actual_seq_qlen": queries, "actual_seq_kvlen": keys}
    if isinstance(local["actual_seq_qlen"], Tensor):
        return {name: torch.tensor(values, device="cpu") for name, values in ends.items()}
    return ends
