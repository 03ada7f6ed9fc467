"""Attention on one rank's queries and heads: the bodies, and the kernels for the other plans.

A body makes one ordinary call for each piece of its queries; `_attention_pieces.py` cuts those.
`op` is the forward or the backward op, `whole` the global call, and `local` this rank's arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Part

from .._common import round_like, upcast
from . import formula
from .call import Call, is_head_major, score_count
from .pieces import Piece, pieces

_STATISTICS = "softmax_max", "softmax_sum"


def _axes(local: Call) -> tuple[int, int]:
    """Return the axis of the sequence in the query, and in the statistics."""
    layout = local["input_layout"].upper()
    return (0, 0) if layout == "TND" else (layout.index("S"), 2)


def _cut_bias(pse: Tensor, piece: Piece) -> Tensor:
    pse = pse.narrow(-2, *piece.rows) if pse.shape[-2] > 1 else pse
    return pse.narrow(-1, *piece.keys) if pse.shape[-1] > 1 else pse


def _arguments(local: Call, piece: Piece) -> Call:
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
    return is_head_major(local) and (
        part.ranks("s") != part.ranks("t") or part.splits("n") or part.splits("g")
    )


def _heads(part: Part, local: Call) -> Tensor:
    def indices(dim: str) -> Tensor:
        return torch.cat(
            [torch.arange(a, a + n, device=local["query"].device) for a, n in part.ranges(dim)]
        )

    return (indices("n").unsqueeze(1) * part.size("g") + indices("g")).flatten()


def _own_rows(part: Part, statistics: Tensor) -> Tensor:
    return _joined([statistics.narrow(0, *run) for run in part.ranges("s")], 0)


def _all_rows(part: Part, statistics: Tensor) -> Tensor:
    """Return every rank's rows of [rows, heads, 2], the two statistics side by side."""
    spread = statistics.new_zeros(part.size("s"), *statistics.shape[1:])
    runs = part.ranges("s")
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
    return *outputs, score_count(whole) if count or local["query"].is_meta else 0


def _as_if_from(local: Call, tensor: Tensor) -> Tensor:
    """Make a result that no kernel computed depend on the inputs. A compiler would else drop the
    collectives that brought them, and the other ranks would wait for ever."""
    inputs = [x for x in local.values() if isinstance(x, Tensor) and x.device == tensor.device]
    return torch.ops.npu_sharding.anchor(tensor, [x.detach() for x in inputs])


def _forward_piece(op: Any, whole: Call, local: Call, piece: Piece, call: Call) -> Any:
    is_v3 = "numels" not in op.outputs
    if piece.has_keys:
        return op(**call) if is_v3 else with_global_count(op, whole, **call)
    is_traced = type(call["query"]) is not Tensor
    count = 0 if is_v3 or is_traced else score_count(whole)
    y, *others = formula.forward_without_keys(is_v3, call, count)
    return _as_if_from(local, y), *others


def forward(op: Any, part: Part, whole: Call, **local: Any) -> Any:
    own_pieces = list(pieces(part, whole, local))
    calls = [_arguments(local, piece) for piece in own_pieces]
    results = [
        _forward_piece(op, whole, local, piece, call)
        for piece, call in zip(own_pieces, calls, strict=True)
    ]
    ys, largests, totals, *rest = zip(*results, strict=True)
    axis, row_axis = _axes(local)
    if _must_exchange(part, local):
        own = _joined(
            [
                formula.by_token(_pair(a, b), call)
                for a, b, call in zip(largests, totals, calls, strict=True)
            ],
            0,
        )
        wider = own.new_zeros(len(own), whole["head_num"], 2).index_copy_(
            1, _heads(part, local), own
        )
        every = _all_rows(part, part.all_reduce(part.all_reduce(wider, "n"), "g"))
        statistics = _unpair(_own_rows(part, formula.by_head(every, whole)))
    else:
        statistics = [_joined(largests, row_axis), _joined(totals, row_axis)]
    return _joined(ys, axis), *statistics, *(values[0] for values in rest)


def with_pse_gradient(op: Any, **local: Any) -> Any:
    """The device allocates the gradient of `pse`, and never writes it."""
    dq, dk, dv, _, dsink = op(**local)
    return dq, dk, dv, formula.backward(**local)[3], dsink


def backward(op: Any, part: Part, whole: Call, **local: Any) -> Any:
    if exchanges := _must_exchange(part, local):
        every = formula.by_token(
            _all_rows(part, _pair(*(local[name] for name in _STATISTICS))), whole
        )
        own = _own_rows(part, every).index_select(1, _heads(part, local))
        local |= zip(_STATISTICS, _unpair(own), strict=True)
    axis, pse = _axes(local)[0], local["pse"]
    learns_pse = pse is not None and whole["pse"].requires_grad
    dk, dv = (upcast(local[name][:0]).new_zeros(local[name].shape) for name in ("key", "value"))
    dpse = None if pse is None else dk.new_zeros(pse.shape)
    dqs, dsink = [], dk.new_zeros(0 if local.get("sink") is None else local["head_num"])
    for piece in pieces(part, whole, local):
        call = _arguments(local, piece)
        if not piece.has_keys:
            dqs.append(_as_if_from(local, torch.zeros_like(call["query"])))
            continue
        if exchanges:
            call |= {name: formula.by_head(call[name], call) for name in _STATISTICS}
        dq, own_dk, own_dv, own_dpse, own_dsink = (
            with_pse_gradient(op, **call) if learns_pse else op(**call)
        )
        dqs.append(dq)
        if local.get("sink") is not None:
            dsink += own_dsink
        for total, term in ((dk, own_dk), (dv, own_dv)):
            total.narrow(axis, *piece.keys).add_(term)
        if learns_pse and dpse is not None:
            _cut_bias(dpse, piece).add_(own_dpse)
    key = local["key"]
    dpse = None if dpse is None else round_like(dpse, pse)
    return _joined(dqs, axis), round_like(dk, key), round_like(dv, key), dpse, dsink
