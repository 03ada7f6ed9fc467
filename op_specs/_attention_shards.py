"""Attention on one rank's queries and heads: the bodies, and the kernels for the other plans.

A rank's queries are cut into pieces, each of which is one ordinary call: the keys end where the
piece does, so a causal mask or a window counts from the bottom right. `op` is the forward or the
backward op, `whole` the global call, and `local` this rank's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_sharding import Part

from . import _attention as maths
from ._attention import Call
from ._common import like, wide

Runs = list[tuple[int, int]]
_NO_LIMIT = 2**31 - 1
_STATISTICS = "softmax_max", "softmax_sum"


class _Piece(NamedTuple):
    """The start and length of its queries and keys on this rank, and the arguments that differ."""

    rows: tuple[int, int]
    keys: tuple[int, int]
    options: Call


class _Document(NamedTuple):
    """Global positions: of all its queries, of those that a run holds, and of its keys."""

    queries: range
    own: range
    keys: range


def _documents(whole: Call, start: int, length: int) -> list[_Document]:
    queries, keys = (
        pairwise([0, *maths.ends_of(whole, f"actual_seq_{x}len")]) for x in ("q", "kv")
    )
    found = (
        _Document(range(*q), range(max(q[0], start), min(q[1], start + length)), range(*k))
        for q, k in zip(queries, keys, strict=True)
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
    """Whether a rank holds the keys of every packed document that it has queries of."""
    if not maths.has_ends(whole):
        return False
    keys = runs("t")
    if keys == [(0, whole["key"].shape[0])]:
        return True
    documents = (d for run in runs("s") for d in _documents(whole, *run))
    return all(_position(keys, document.keys) is not None for document in documents)


def _window(call: Call, first: int, stop: int, queries: int, keys: int) -> tuple[int, int, Call]:
    """Return the keys that the rows from `first` to `stop` may see, and the mode for them."""
    mode = call["sparse_mode"]
    before, after = (call["pre_tockens"], call["next_tockens"]) if mode == 4 else (_NO_LIMIT, 0)
    shift = 0 if mode == 2 else keys - queries
    end = max(1, min(keys, stop + shift + after))
    start = min(end - 1, max(0, first + shift - before))
    before, after = before + end - stop - shift, after - end + stop + shift
    if after == 0 and before >= end - start - 1:
        return start, end - start, {"sparse_mode": 3, "pre_tockens": _NO_LIMIT, "next_tockens": 0}
    window = {"pre_tockens": min(before, _NO_LIMIT), "next_tockens": min(after, _NO_LIMIT)}
    return start, end - start, {"sparse_mode": 4} | window


def _pieces(part: Part, whole: Call, local: Call) -> Iterator[_Piece]:
    layout, mask = local["input_layout"].upper(), local["atten_mask"]
    has_window = mask is not None and local["sparse_mode"] >= 2
    # A given mask says it all, while the band of mode 0 would count from the piece's first row.
    as_given = {} if mask is None or has_window else {"sparse_mode": 1}
    if layout != "TND" and not has_window:
        yield _Piece((0, local["query"].shape[layout.index("S")]), (0, part.size("t")), as_given)
        return
    at = 0
    for start, length in part.runs("s"):
        if layout != "TND":
            *keys, options = _window(local, start, start + length, part.size("s"), part.size("t"))
            yield _Piece((at, length), (keys[0], keys[1]), options)
        else:
            yield from _packed_pieces(part, local, _documents(whole, start, length), at - start)
        at += length


def _packed_pieces(
    part: Part, local: Call, documents: list[_Document], to_local: int
) -> Iterator[_Piece]:
    """Whole documents whose keys follow each other share a call. One that is cut gets its own."""
    mask, key_runs = local["atten_mask"], part.runs("t")
    ends = torch.tensor if isinstance(local["actual_seq_qlen"], Tensor) else list
    groups: list[list[_Document]] = []
    for d in documents:
        last = groups[-1][-1] if groups else None
        if (
            last
            and last.own == last.queries
            and d.own == d.queries
            and _position(key_runs, range(last.keys.start, d.keys.stop)) is not None
            and last.keys.stop == d.keys.start
        ):
            groups[-1].append(d)
        else:
            groups.append([d])
    for group in groups:
        first, last, options = group[0], group[-1], {}
        skipped, keys = (
            first.own.start - first.queries.start,
            range(first.keys.start, last.keys.stop),
        )
        if mask is not None and local["sparse_mode"] < 2:
            rows, columns = max(len(d.own) for d in group), max(len(d.keys) for d in group)
            options = {
                "sparse_mode": 1,
                "atten_mask": mask[skipped : skipped + rows, :columns].contiguous(),
            }
        elif mask is not None and first.own != first.queries:
            start, length, options = _window(
                local, skipped, skipped + len(first.own), len(first.queries), len(keys)
            )
            keys = keys[start : start + length]
        options |= {
            "actual_seq_qlen": ends([d.own.stop - first.own.start for d in group]),
            "actual_seq_kvlen": ends([min(d.keys.stop, keys.stop) - keys.start for d in group]),
        }
        own = (first.own.start + to_local, last.own.stop - first.own.start)
        yield _Piece(own, (_position(key_runs, keys) or 0, len(keys)), options)


def _axes(local: Call) -> tuple[int, int]:
    """Return the axis of the sequence in the query, and in the statistics."""
    layout = local["input_layout"].upper()
    return (0, 0) if layout == "TND" else (layout.index("S"), 2)


def _cut_bias(pse: Tensor, piece: _Piece) -> Tensor:
    pse = pse.narrow(-2, *piece.rows) if pse.shape[-2] > 1 else pse
    return pse.narrow(-1, *piece.keys) if pse.shape[-1] > 1 else pse


def _arguments(local: Call, piece: _Piece) -> Call:
    axis, row_axis = _axes(local)
    cuts = dict.fromkeys(("query", "dy", "attention_in"), (axis, *piece.rows))
    cuts |= dict.fromkeys(("key", "value"), (axis, *piece.keys))
    cuts |= dict.fromkeys(_STATISTICS, (row_axis, *piece.rows))
    call = local | {
        k: local[k].narrow(*cut).contiguous() for k, cut in cuts.items() if local.get(k) is not None
    }
    if local["pse"] is not None:
        call["pse"] = _cut_bias(local["pse"], piece).contiguous()
    return call | piece.options


def _joined(tensors: Any, axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


def _must_exchange(part: Part, local: Call) -> bool:
    """Statistics that lie head by head within each document are a shard of the whole only if the
    rank holds whole documents and all heads."""
    return maths.is_head_major(local) and (
        part.ranks("s") != part.ranks("t") or part.splits("n") or part.splits("g")
    )


def _heads(part: Part, local: Call) -> Tensor:
    def indices(dim: str) -> Tensor:
        return torch.cat(
            [torch.arange(a, a + n, device=local["query"].device) for a, n in part.runs(dim)]
        )

    return (indices("n").unsqueeze(1) * part.size("g") + indices("g")).flatten()


def _own_rows(part: Part, statistics: Tensor) -> Tensor:
    return _joined([statistics.narrow(0, *run) for run in part.runs("s")], 0)


def _all_rows(part: Part, statistics: Tensor) -> Tensor:
    """Return every rank's rows of [rows, heads, 2], the two statistics side by side."""
    spread = statistics.new_zeros(part.size("s"), *statistics.shape[1:])
    runs = part.runs("s")
    for run, rows in zip(runs, statistics.split([length for _, length in runs]), strict=True):
        spread.narrow(0, *run).copy_(rows)
    return part.all_reduce(spread, "s")


def _pair(largest: Tensor, total: Tensor) -> Tensor:
    return torch.stack((largest[..., 0], total[..., 0]), 2)


def _unpair(statistics: Tensor) -> list[Tensor]:
    return [values.unsqueeze(2).repeat(1, 1, 8) for values in statistics.unbind(2)]


def with_global_count(op: Any, whole: Call, **local: Any) -> Any:
    """`numels` counts the scores of the whole call. A traced call gives 0, as torch_npu's does."""
    *outputs, count = op(**local)
    return *outputs, maths.score_count(whole) if count or local["query"].is_meta else 0


def forward(op: Any, part: Part, whole: Call, **local: Any) -> Any:
    calls = [_arguments(local, piece) for piece in _pieces(part, whole, local)]
    run = op if len(op.outputs) == 6 else lambda **call: with_global_count(op, whole, **call)
    ys, largests, totals, *rest = zip(*(run(**call) for call in calls), strict=True)
    axis, row_axis = _axes(local)
    if _must_exchange(part, local):
        own = _joined(
            [
                maths.by_token(_pair(a, b), call)
                for a, b, call in zip(largests, totals, calls, strict=True)
            ],
            0,
        )
        wider = own.new_zeros(len(own), whole["head_num"], 2).index_copy_(
            1, _heads(part, local), own
        )
        every = _all_rows(part, part.all_reduce(part.all_reduce(wider, "n"), "g"))
        statistics = _unpair(_own_rows(part, maths.by_head(every, whole)))
    else:
        statistics = [_joined(largests, row_axis), _joined(totals, row_axis)]
    return _joined(ys, axis), *statistics, *(values[0] for values in rest)


def with_pse_gradient(op: Any, **local: Any) -> Any:
    """The device allocates the gradient of `pse`, and never writes it."""
    dq, dk, dv, _, dsink = op(**local)
    return dq, dk, dv, maths.backward(**local)[3], dsink


def backward(op: Any, part: Part, whole: Call, **local: Any) -> Any:
    if exchanges := _must_exchange(part, local):
        every = maths.by_token(
            _all_rows(part, _pair(*(local[name] for name in _STATISTICS))), whole
        )
        own = _own_rows(part, every).index_select(1, _heads(part, local))
        local |= zip(_STATISTICS, _unpair(own), strict=True)
    axis, pse = _axes(local)[0], local["pse"]
    learns_pse = pse is not None and whole["pse"].requires_grad
    dk, dv = (wide(local[name][:0]).new_zeros(local[name].shape) for name in ("key", "value"))
    dpse = None if pse is None else dk.new_zeros(pse.shape)
    dqs, dsinks = [], []
    for piece in _pieces(part, whole, local):
        call = _arguments(local, piece)
        if exchanges:
            call |= {name: maths.by_head(call[name], call) for name in _STATISTICS}
        dq, own_dk, own_dv, own_dpse, dsink = (
            with_pse_gradient(op, **call) if learns_pse else op(**call)
        )
        dqs.append(dq)
        dsinks.append(dsink)
        for total, term in ((dk, own_dk), (dv, own_dv)):
            total.narrow(axis, *piece.keys).add_(term)
        if learns_pse and dpse is not None:
            _cut_bias(dpse, piece).add_(own_dpse)
    key = local["key"]
    dpse = None if dpse is None else like(dpse, pse)
    return _joined(dqs, axis), like(dk, key), like(dv, key), dpse, sum(dsinks[1:], dsinks[0])
