"""Attention on one rank's queries and heads: the bodies, and the kernels for the other plans.

A body makes one ordinary call for each piece of its queries, which `pieces.py` finds. `op` is the
forward or the backward op, `whole` the global call, and `local` this rank's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from npu_sharding import Part, ShardingError
from npu_sharding.library import Operator

from .._chips import strict_chips
from .._common import Call, cat, fp32_zeros_like, round_like, upcast
from . import formula
from .call import is_head_major, is_packed, score_count, sequence_dim
from .formula import Grads, Outputs, differentiated
from .layouts import to_head_major, to_token_major
from .masked_rows import ZEROED_ROW_SUM
from .pieces import Piece, SumOverKeys, pieces

T = TypeVar("T")

_STATISTICS = "softmax_max", "softmax_sum"
#: The inputs with a row for each query, and those with a row for each key. Only v2 has rope parts.
_OF_QUERIES = "query", "query_rope"
_OF_KEYS = "key", "value", "key_rope"

# The bodies


def forward(op: Operator, part: Part, whole: Call, local: Call) -> tuple[Tensor | int, ...]:
    if local["query"].is_meta:
        return _forward_on_meta(op, part, whole, local)
    if _has_no_packed_queries(local):
        return _forward_without_queries(op, part, whole, local)
    local_pieces = list(pieces(part, whole, local))
    calls = [_call_for(piece, local) for piece in local_pieces]
    results = [
        _forward_piece(op, whole, local, piece, call)
        for piece, call in zip(local_pieces, calls, strict=True)
    ]
    ys = [result[0] for result in results]
    largests = [result[1] for result in results]
    totals = [result[2] for result in results]
    if _must_exchange_statistics(part, local):
        token_major = [
            to_token_major(_pack(largest, total), call)
            for largest, total, call in zip(largests, totals, calls, strict=True)
        ]
        largest, total = _unpack(_to_head_major_shard(part, whole, cat(token_major, 0)))
    else:
        dim = _statistics_sequence_dim(local)
        largest, total = cat(largests, dim), cat(totals, dim)
    # `softmax_in` and the results for dropout are the same for every piece.
    return cat(ys, _sequence_dim(local)), largest, total, *results[0][3:]


def _forward_piece(
    op: Operator, whole: Call, local: Call, piece: Piece, call: Call
) -> tuple[Any, ...]:
    if piece.has_keys:
        is_v3 = "numels" not in op.outputs
        return op(**call) if is_v3 else with_global_count(op(**call), whole)
    y, largest, total, softmax_in = formula.attend_without_keys(call)
    is_on_chip = y.device.type == "npu" or op.name in strict_chips
    if is_on_chip and not is_packed(call["input_layout"]):
        total = total.masked_fill(total == 0, ZEROED_ROW_SUM)  # as in the whole call
    y = _depending_on_inputs(y, local)
    return y, largest, total, softmax_in, *_dropout_results(op, y, whole)


def _has_no_packed_queries(local: Call) -> bool:
    """Whether a rank has no rows or no heads. Only the body for packed documents runs then."""
    return is_packed(local["input_layout"]) and 0 in local["query"].shape[:2]


def _forward_without_queries(
    op: Operator, part: Part, whole: Call, local: Call
) -> tuple[Tensor | int, ...]:
    """Such a rank runs no kernel, but takes part in the exchange of the statistics."""
    query = local["query"]
    y = query.new_empty(*query.shape[:2], local["value"].shape[2])
    largest = total = upcast(query.new_empty(*query.shape[:2], 8))
    if _must_exchange_statistics(part, local):
        largest, total = _unpack(_to_head_major_shard(part, whole, _pack(largest, total)))
    return y, largest, total, query.new_empty(0), *_dropout_results(op, y, whole)


def _dropout_results(op: Operator, y: Tensor, whole: Call) -> tuple[Tensor | int, ...]:
    """Return the seed, the offset and (before v3) `numels`, where no kernel has run."""
    if "numels" not in op.outputs:
        return formula.seed_and_offset(y)
    is_traced = type(y) is not Tensor and not y.is_meta
    return 0, 0, 0 if is_traced else score_count(whole)


def backward(op: Operator, part: Part, whole: Call, local: Call) -> Grads:
    if local["query"].is_meta:
        return _backward_on_meta(part, whole, local)
    exchanges_statistics = _must_exchange_statistics(part, local)
    if exchanges_statistics:
        packed = _pack(local["softmax_max"], local["softmax_sum"])
        largest, total = _unpack(_from_head_major_shard(part, whole, packed))
        local = local | {"softmax_max": largest, "softmax_sum": total}

    given = [name for name in differentiated(local) if local.get(name) is not None]
    pse_needs_grad = "pse" in given and whole["pse"].requires_grad
    dim = _sequence_dim(local)
    # A piece has the whole gradient of its queries, and a term of every other.
    by_piece: dict[str, list[Tensor]] = {name: [] for name in given if name in _OF_QUERIES}
    of_keys = {name: SumOverKeys(local[name], dim, part) for name in given if name in _OF_KEYS}
    sums = {name: fp32_zeros_like(local[name]) for name in given if name in ("pse", "sink")}

    for piece in () if _has_no_packed_queries(local) else pieces(part, whole, local):
        call = _call_for(piece, local)
        if not piece.has_keys:
            for name, found in by_piece.items():
                found.append(_depending_on_inputs(torch.zeros_like(call[name]), local))
            continue
        if exchanges_statistics:
            call |= {name: to_head_major(call[name], call) for name in _STATISTICS}
        results = with_pse_gradient(op, call) if pse_needs_grad else gradients(op, call)
        for name, grad in zip(differentiated(local), results, strict=True):
            if grad is None or name not in given:
                continue
            if name in _OF_QUERIES:
                by_piece[name].append(grad)
            elif name in _OF_KEYS:
                of_keys[name].add(grad, piece)
            elif name == "sink":
                sums[name].add_(grad)
            else:
                _narrow_pse(sums[name], piece).add_(grad)

    dsink = sums.pop("sink") if "sink" in given else upcast(local["key"].new_zeros(0))
    grads = {name: round_like(total, local[name]) for name, total in sums.items()}
    grads |= {name: total.result() for name, total in of_keys.items()}
    for name, found in by_piece.items():
        grads[name] = cat(found, dim) if found else torch.zeros_like(local[name])
    grads["sink"] = dsink
    return tuple(map(grads.get, differentiated(local)))


# The same on meta tensors, where the planner counts their collectives. It does that for each step's
# new documents, so these skip the pieces.


def _forward_on_meta(
    op: Operator, part: Part, whole: Call, local: Call
) -> tuple[Tensor | int, ...]:
    y, largest, total, softmax_in = formula.allocate_outputs(local)
    if _must_exchange_statistics(part, local):
        rows, heads = len(largest), whole["head_num"]
        part.all_reduce(part.all_reduce(largest.new_empty(rows, heads, 2), "n"), "g")
        part.all_reduce(largest.new_empty(part.size("s"), heads, 2), "s")
        largest, total = (largest.new_empty(rows, heads, 8) for _ in _STATISTICS)
    return y, largest, total, softmax_in, *_dropout_results(op, y, whole)


def _backward_on_meta(part: Part, whole: Call, local: Call) -> Grads:
    if _must_exchange_statistics(part, local):
        part.all_reduce(local["softmax_max"].new_empty(part.size("s"), whole["head_num"], 2), "s")
    return formula.backward_fake(**local)


# The kernels


def changes_no_tensor(kernel: Callable[..., T]) -> Callable[..., T]:
    """Say that the op itself gives this `kernel=`'s tensors, so that `spmd_types` may type it."""
    kernel.changes_no_tensor = True  # type: ignore[attr-defined]
    return kernel


def with_global_count(outputs: Outputs, whole: Call) -> Outputs:
    """`numels` counts the scores of the whole call. A traced call gives 0, as torch_npu's does."""
    y, largest, total, softmax_in, seed, offset, local_count = outputs  # type: ignore[misc]
    is_traced = not local_count and not y.is_meta
    return y, largest, total, softmax_in, seed, offset, 0 if is_traced else score_count(whole)


def gradients(op: Operator, local: Call) -> Grads:
    """Call the backward op, but not torch_npu's Meta kernel for v2, which raises."""
    is_v2_on_meta = "pse_type" in local and local["query"].is_meta
    return formula.backward_fake(**local) if is_v2_on_meta else op(**local)


def refuse_dropout(op: Operator) -> NoReturn:
    """No spec covers dropout, so only a replicated call comes here, and on every rank.

    The op takes its seed from the rank's generator, and a chip takes no other.
    """
    raise ShardingError(
        f"npu::{op.name}: with dropout this call would run replicated, but each rank would draw a "
        "mask of its own. Call the op on local tensors, as under local_map, or pass keep_prob=1."
    )


def with_pse_gradient(op: Operator, local: Call) -> Grads:
    """The device allocates the gradient of `pse`, and never writes it."""
    dq, dk, dv, _, *others = gradients(op, local)
    _, _, _, dpse, *_ = formula.backward(**local)
    return dq, dk, dv, dpse, *others


# One piece's call


def _call_for(piece: Piece, local: Call) -> Call:
    def narrow(name: str, dim: int, start_and_length: tuple[int, int]) -> None:
        if local.get(name) is not None:
            call[name] = local[name].narrow(dim, *start_and_length).contiguous()

    call = dict(local)
    dim = _sequence_dim(local)
    for name in (*_OF_QUERIES, "dy", "attention_in"):
        narrow(name, dim, piece.rows)
    for name in _OF_KEYS:
        narrow(name, dim, piece.keys)
    for name in _STATISTICS:
        narrow(name, _statistics_sequence_dim(local), piece.rows)
    if local["pse"] is not None:
        call["pse"] = _narrow_pse(local["pse"], piece).contiguous()
    return call | piece.options


def _narrow_pse(pse: Tensor, piece: Piece) -> Tensor:
    if pse.shape[-2] > 1:
        pse = pse.narrow(-2, *piece.rows)
    if pse.shape[-1] > 1:
        pse = pse.narrow(-1, *piece.keys)
    return pse


def _sequence_dim(local: Call) -> int:
    return sequence_dim(local["input_layout"].upper())


def _statistics_sequence_dim(local: Call) -> int:
    return 0 if is_packed(local["input_layout"]) else 2


def _depending_on_inputs(result: Tensor, local: Call) -> Tensor:
    """Make a result that no kernel computed depend on the inputs. If the compiler dropped the
    collectives that brought them as dead code, the other ranks would wait for ever."""
    inputs = [x for x in local.values() if isinstance(x, Tensor) and x.device == result.device]
    return torch.ops.npu_sharding.depending_on(result, [x.detach() for x in inputs])


# Statistics that lie head by head within each document. The ranks exchange both at once, packed
# into [rows, heads, 2].


def _must_exchange_statistics(part: Part, local: Call) -> bool:
    """A rank's statistics are a shard of the whole ones only if it holds whole documents and all
    heads."""
    if not is_head_major(local):
        return False
    return part.ranks("s") != part.ranks("t") or part.splits("n") or part.splits("g")


def _to_head_major_shard(part: Part, whole: Call, token_major: Tensor) -> Tensor:
    """Turn the statistics of this rank's queries and heads into its shard of the whole op's."""
    all_heads = token_major.new_zeros(len(token_major), whole["head_num"], 2)
    all_heads.index_copy_(1, _local_heads(part, token_major.device), token_major)
    all_heads = part.all_reduce(part.all_reduce(all_heads, "n"), "g")
    return _local_rows(part, to_head_major(_all_rows(part, all_heads), whole))


def _from_head_major_shard(part: Part, whole: Call, shard: Tensor) -> Tensor:
    token_major = to_token_major(_all_rows(part, shard), whole)
    return _local_rows(part, token_major).index_select(1, _local_heads(part, shard.device))


def _ranges(part: Part, dim: str) -> list[tuple[int, int]]:
    """An empty strided shard has no range."""
    return part.ranges(dim) or [(0, 0)]


def _local_heads(part: Part, device: torch.device) -> Tensor:
    """Return the global index of each of this rank's query heads."""

    def indices(dim: str) -> Tensor:
        ranges = _ranges(part, dim)
        return torch.cat(
            [torch.arange(start, start + length, device=device) for start, length in ranges]
        )

    return (indices("n").unsqueeze(1) * part.size("g") + indices("g")).flatten()


def _local_rows(part: Part, statistics: Tensor) -> Tensor:
    return cat([statistics.narrow(0, start, length) for start, length in _ranges(part, "s")], 0)


def _all_rows(part: Part, statistics: Tensor) -> Tensor:
    """Gather every rank's rows, by a sum to which each rank adds its own among zeros."""
    gathered = statistics.new_zeros(part.size("s"), *statistics.shape[1:])
    ranges = _ranges(part, "s")
    chunks = statistics.split([length for _, length in ranges])
    for (start, length), rows in zip(ranges, chunks, strict=True):
        gathered.narrow(0, start, length).copy_(rows)
    return part.all_reduce(gathered, "s")


def _pack(largest: Tensor, total: Tensor) -> Tensor:
    return torch.stack((largest[..., 0], total[..., 0]), 2)


def _unpack(statistics: Tensor) -> list[Tensor]:
    return [values.unsqueeze(2).repeat(1, 1, 8) for values in statistics.unbind(2)]
