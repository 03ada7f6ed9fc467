"""The references of sparse attention, and its fake kernels.

The indexer's score is score[s, j] = sum over heads n of weights[s, n] * relu(query[s, n] . key[j]).
Attention is y = softmax(scale * (q k^T + q_rope k_rope^T)) v over the keys that a query has chosen.

A query's chosen keys end at its first -1. A key that the causal mask hides, or that its sequence
lacks, counts as not chosen. A query without keys, such as a padding row, gives zeros. Each
reference works on a few queries at a time, so its memory is linear in the length.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import Call, cat, compute_dtype, fp32_zeros_like, round_like, upcast
from ..attention import tiles
from ..attention.call import Block
from .call import STATISTICS, blocks, is_packed, require_valid_call

# What the ops share


def _by_row(call: Call, name: str) -> Tensor:
    """Return a tensor with its batch and its sequence flattened into one dim."""
    tensor = call[name]
    if name in STATISTICS:
        return tensor.flatten(0, -2)
    return tensor if is_packed(call) else tensor.flatten(0, 1)


def _with_rope(call: Call, name: str) -> list[Tensor]:
    names = [name] if call.get("query_rope") is None else [name, f"{name}_rope"]
    return [_by_row(call, part) for part in names]


def _spans_of_rows(block: Block, elements_for_each: int) -> Iterator[slice]:
    for span in tiles.spans(block.query_count, tiles.MOST_SCORES // elements_for_each):
        yield tiles.moved(span, block.rows.start)


def _is_visible(block: Block, rows: slice, keys: Tensor) -> Tensor:
    """`keys` are positions in the block, for each of these rows or for all."""
    in_block = torch.arange(rows.start, rows.stop, device=keys.device) - block.rows.start
    is_past = keys <= in_block[:, None] + block.window.after
    return is_past & (keys >= 0) & (keys < block.key_count)


class _Choice(NamedTuple):
    """The keys that some queries have chosen.

    Attributes:
        keys: [rows, slots], the row of each key; any row where `is_chosen` is false.
    """

    rows: slice
    keys: Tensor
    is_chosen: Tensor

    def of_queries(self, *parts: Tensor) -> Tensor:
        return cat([upcast(part[self.rows]) for part in parts], -1)

    def of_keys(self, *parts: Tensor) -> Tensor:
        """Return [rows, slots, width] in fp32, with zeros for the slots that are not chosen."""
        chosen = cat([upcast(part[self.keys, 0]) for part in parts], -1)
        chosen[~self.is_chosen] = 0
        return chosen

    def add_to_keys(self, total: Tensor, terms: Tensor) -> None:
        """Undo `of_keys` for a gradient: a key gets the sum over the queries that chose it."""
        total[:, 0].index_add_(0, self.keys[self.is_chosen], terms[self.is_chosen])


def _choices(call: Call) -> Iterator[_Choice]:
    all_indices = _by_row(call, "sparse_indices")[:, 0]
    block_size, (heads, width) = call.get("sparse_block_size", 1), call["query"].shape[-2:]
    in_block = torch.arange(block_size, device=all_indices.device)
    for block in blocks(call):
        # A short sequence leaves most slots at -1.
        used = (all_indices[block.rows] >= 0).any(0).nonzero()
        if len(used) == 0:
            continue
        slots = int(used[-1]) + 1
        for rows in _spans_of_rows(block, slots * block_size * max(heads, width)):
            indices = all_indices[rows, :slots].long()
            is_before_end = ((indices == -1).cumsum(1) == 0).repeat_interleave(block_size, 1)
            keys = (indices[:, :, None] * block_size + in_block).flatten(1)
            is_chosen = is_before_end & _is_visible(block, rows, keys)
            yield _Choice(rows, keys.where(is_chosen, 0) + block.keys.start, is_chosen)


def _like(result: Tensor, call: Call, name: str) -> Tensor:
    """Return a result by row in the shape and the dtype of an input; [0] if that is absent."""
    if call.get(name) is None:
        return call["query"].new_empty(0)
    return round_like(result, call[name]).view(call[name].shape)


# The indexer


def index(**call: Any) -> tuple[Tensor, Tensor]:
    """Of keys with equal scores, the earlier comes first. A slot without a key scores -inf.

    The scores are added up in fp64. Their order then does not depend on how a matmul of this shape
    rounds, so a shard gets the indices of the whole call.
    """
    query, key, weights = (_by_row(call, name) for name in ("query", "key", "weights"))
    shape = len(query), call["sparse_count"]
    indices = query.new_full(shape, -1, dtype=torch.int32)
    values = query.new_full(shape if call["return_value"] else (0,), -torch.inf)
    for block in blocks(call):
        keys = key[block.keys, 0].double()
        positions = torch.arange(block.key_count, device=key.device)
        slots = min(call["sparse_count"], block.key_count)
        for rows in _spans_of_rows(block, query.shape[1] * block.key_count):
            products = query[rows].double() @ keys.T
            scores = _scores(products, weights[rows].double()).to(compute_dtype(query.dtype))
            scores = scores.masked_fill(~_is_visible(block, rows, positions), -torch.inf)
            best, chosen = (x[:, :slots] for x in scores.sort(descending=True, stable=True))
            indices[rows, :slots] = chosen.where(_is_visible(block, rows, chosen), -1)
            if call["return_value"]:
                values[rows, :slots] = best
    indices = indices.view(*call["query"].shape[:-2], 1, -1)
    return indices, values.view(indices.shape) if call["return_value"] else values


def _scores(products: Tensor, weights: Tensor) -> Tensor:
    """From [rows, heads, keys] and [rows, heads] to [rows, keys]."""
    return (weights[:, None] @ products.relu())[:, 0]


class _IndexerGradients:
    """Adds up the gradients of the indexer's three inputs, which have these names in the call."""

    def __init__(self, call: Call, query: str, key: str) -> None:
        self.call, self.names = call, (query, key, "weights")
        self.query, self.key, self.weights = (_by_row(call, name) for name in self.names)
        self.dq, self.dk, self.dw = map(fp32_zeros_like, (self.query, self.key, self.weights))

    def scores(self, choice: _Choice) -> Tensor:
        products = choice.of_queries(self.query) @ choice.of_keys(self.key).mT
        return _scores(products, choice.of_queries(self.weights).to(products))

    def add(self, choice: _Choice, dscores: Tensor) -> None:
        q, k = choice.of_queries(self.query), choice.of_keys(self.key)
        products, dscores = q @ k.mT, dscores.where(choice.is_chosen, 0)[:, None]
        weights = choice.of_queries(self.weights).to(products)
        dproducts = (weights[:, :, None] * dscores).where(products > 0, 0)
        self.dw[choice.rows] = (products.relu() * dscores).sum(2)
        self.dq[choice.rows] = dproducts @ k
        choice.add_to_keys(self.dk, dproducts.mT @ q)

    def results(self) -> tuple[Tensor, ...]:
        grads = zip((self.dq, self.dk, self.dw), self.names, strict=True)
        return tuple(_like(grad, self.call, name) for grad, name in grads)


def index_backward(**call: Any) -> tuple[Tensor, ...]:
    grads, dy = _IndexerGradients(call, "query", "key"), _by_row(call, "dy")[:, 0]
    for choice in _choices(call):
        grads.add(choice, choice.of_queries(dy)[:, : choice.keys.shape[1]])
    return grads.results()


def index_fake(**call: Any) -> tuple[Tensor, Tensor]:
    require_valid_call(**call)
    query = call["query"]
    shape = *query.shape[:-2], 1, call["sparse_count"]
    values = query.new_empty(shape if call["return_value"] else 0)
    return query.new_empty(shape, dtype=torch.int32), values


# Attention


def _logits(call: Call, choice: _Choice, q: Tensor, k: Tensor) -> Tensor:
    """Return [rows, heads, slots]."""
    logits = call["scale_value"] * (q @ k.mT)
    return logits.masked_fill(~choice.is_chosen[:, None], -torch.inf)


def _values(call: Call) -> Tensor:
    return _by_row(call, "key" if call["value"] is None else "value")


def attend(**call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is one more logit in every row, whose value is zero. The statistics count it."""
    queries, keys, values = _with_rope(call, "query"), _with_rope(call, "key"), _values(call)
    out = queries[0].new_zeros(queries[0].shape)
    sinks = out.new_full(out.shape[:2], -torch.inf, dtype=compute_dtype(out.dtype))
    if call.get("sinks") is not None:
        sinks.copy_(call["sinks"])
    largest = sinks.clamp(min=torch.finfo(sinks.dtype).min)
    total = (sinks - largest).exp()
    for choice in _choices(call):
        rows = choice.rows
        logits = _logits(call, choice, choice.of_queries(*queries), choice.of_keys(*keys))
        row_max = logits.amax(2).maximum(largest[rows])
        weights = (logits - row_max[:, :, None]).exp()
        row_sum = weights.sum(2) + (sinks[rows] - row_max).exp()
        # The sum is at least 1, but 0 in a row without keys.
        out[rows] = weights @ choice.of_keys(values) / row_sum.clamp(min=1)[:, :, None]
        largest[rows], total[rows] = row_max, row_sum
    if not call["return_softmax_lse"]:
        return _like(out, call, "query"), total.new_empty(0), total.new_empty(0)
    shape = _shape_of_statistics(call)
    return _like(out, call, "query"), largest.view(shape), total.view(shape)


def _shape_of_statistics(call: Call) -> tuple[int, ...]:
    *batch, queries, heads, _ = call["query"].shape
    return *batch, 1, queries, heads


def _probabilities(call: Call, choice: _Choice, q: Tensor, k: Tensor) -> Tensor:
    """Return [rows, heads, slots], from the forward op's statistics."""
    largest, total = (choice.of_queries(_by_row(call, name))[:, :, None] for name in STATISTICS)
    return (_logits(call, choice, q, k) - largest.to(q)).exp() / total.to(q).clamp(min=1)


def attend_backward(**call: Any) -> tuple[Tensor, ...]:
    queries, keys, values = _with_rope(call, "query"), _with_rope(call, "key"), _values(call)
    all_d_out, all_out = _by_row(call, "d_out"), _by_row(call, "out")
    widths = [part.shape[-1] for part in queries]
    dqs = [part.new_zeros(part.shape) for part in queries]  # each row is written once
    dv = fp32_zeros_like(values)
    dk = dv.new_zeros(len(dv), 1, sum(widths))
    for choice in _choices(call):
        q, k = choice.of_queries(*queries), choice.of_keys(*keys)
        d_out, weights = choice.of_queries(all_d_out), _probabilities(call, choice, q, k)
        d_out_dot_out = (d_out * choice.of_queries(all_out)).sum(2, keepdim=True)
        dweights = d_out @ choice.of_keys(values).mT
        dscores = call["scale_value"] * weights * (dweights - d_out_dot_out)
        for dq, part in zip(dqs, (dscores @ k).split(widths, 2), strict=True):
            dq[choice.rows] = part
        choice.add_to_keys(dk, dscores.mT @ q)
        choice.add_to_keys(dv, weights.mT @ d_out)

    width = widths[0]
    grads = {
        "query": dqs[0],
        "key": dk[..., :width] + dv if call["value"] is None else dk[..., :width],
        "value": dv,
        "query_rope": dqs[-1],
        "key_rope": dk[..., width:],
    }
    return tuple(_like(grad, call, name) for name, grad in grads.items())


def attend_fake(**call: Any) -> tuple[Tensor, Tensor, Tensor]:
    require_valid_call(**call)
    query = call["query"]
    shape = _shape_of_statistics(call) if call["return_softmax_lse"] else (0,)
    largest, total = (query.new_empty(shape, dtype=compute_dtype(query.dtype)) for _ in STATISTICS)
    return query.new_empty(query.shape), largest, total


def attend_backward_fake(**call: Any) -> tuple[Tensor, ...]:
    require_valid_call(**call)
    inputs = [call[name] for name in ("query", "key", "value", "query_rope", "key_rope")]
    return tuple(call["query"].new_empty(0 if x is None else x.shape) for x in inputs)


# The indexer's loss


def kl_loss(**call: Any) -> tuple[Tensor, ...]:
    """The loss is the sum over the queries of KL(p || r), and comes after its three gradients.

    p is attention's probabilities, summed over the heads and scaled to add up to 1. It counts as a
    constant. r is the softmax of the indexer's scores. `sinks` act through the statistics alone.
    """
    queries, keys = _with_rope(call, "query"), _with_rope(call, "key")
    grads = _IndexerGradients(call, "query_index", "key_index")
    loss = grads.dq.new_zeros(1)
    for choice in _choices(call):
        p = _probabilities(call, choice, choice.of_queries(*queries), choice.of_keys(*keys)).sum(1)
        p = p / p.sum(1, keepdim=True).clamp(min=torch.finfo(p.dtype).tiny)
        log_r = grads.scores(choice).masked_fill(~choice.is_chosen, -torch.inf).log_softmax(1)
        loss += (p.xlogy(p) - p * log_r).where(choice.is_chosen, 0).sum()
        grads.add(choice, log_r.exp() - p)
    return *grads.results(), loss
