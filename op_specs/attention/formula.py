"""The reference of fused attention: y = dropout(softmax(mask(scale * (q k^T + pse)))) v.

`call` holds the op's arguments by name. A row whose keys are all masked gives zeros, which a
chip does only for some calls. A padding row, one after the last packed document, gives zeros too,
and gets no gradient.

The two statistics are each row's largest logit, and its sum of exp(logit - largest). The op
returns 8 copies of each value. A sink is one more logit in every row, whose value is zero.
Dropout changes neither statistic.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._common import Call, compute_dtype, invert_permutation, round_like, upcast
from . import dropout, scores
from .call import (
    Block,
    Sizes,
    blocks,
    documents,
    has_compressed_pse,
    is_causal_self_attention,
    is_head_major,
    is_packed,
    padding_start,
    require_valid_call,
    score_count,
    zeroes_masked_rows,
)

#: y, the two statistics and `softmax_in`. The op's results for dropout follow them.
MainOutputs = tuple[Tensor, Tensor, Tensor, Tensor]
#: All that a forward op returns. The first op ends in three numbers, and v3 in two tensors.
Outputs = (
    tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]
    | tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
)
#: The gradients of query, key, value, pse and sink.
Grads = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]

#: Where each layout has its batch, heads and sequence, once its H is unflattened into N and D.
_DIMS = {
    "BSH": (0, 2, 1),
    "SBH": (1, 2, 0),
    "BSND": (0, 2, 1),
    "BNSD": (0, 1, 2),
    "TND": (0, 2, 1),
}

# The references


def forward(**call: object) -> Outputs:
    state = dropout.draw_state(call)
    return *_attend(call | state), state["seed"], state["offset"], score_count(call)


def forward_v3(**call: object) -> Outputs:
    state = dropout.draw_state(call)
    y, largest, total, softmax_in = _attend(call | state)
    return y, largest, total, softmax_in, *seed_and_offset(y, **state)


def _attend(call: Call) -> MainOutputs:
    sizes, q, k, v = _operands(call)
    y, largest, total = _with_sink_only(call, sizes)
    for block in blocks(call):
        rows, keys = block.rows, block.keys
        logits = _logits(call, block, q, k, call["scale"])
        row_max = logits.amax(3, keepdim=True).maximum(largest[:, :, rows])
        weights = logits.sub_(row_max).exp_()
        sink_weight = total[:, :, rows] * (largest[:, :, rows] - row_max).exp()
        largest[:, :, rows] = row_max
        total[:, :, rows] = weights.sum(3, keepdim=True) + sink_weight
        weights = dropout.dropped(weights, dropout.factors(call, block, weights))
        # The total is at least 1, but 0 in a fully masked row.
        y[:, :, rows] = weights @ v[:, :, keys] / total[:, :, rows].clamp(min=1)
    return _to_outputs(call, sizes, y, largest, total)


def attend_without_keys(call: Call) -> MainOutputs:
    """The results for queries that see no key. The device refuses a call with only such rows."""
    sizes = Sizes.of(call)
    return _to_outputs(call, sizes, *_with_sink_only(call, sizes))


def backward(**call: Any) -> Grads:
    sizes, q, k, v = _operands(call)
    dropout.require_own_state(call)
    largest = _from_statistic(call["softmax_max"], call)
    total = _from_statistic(call["softmax_sum"], call).clamp(min=1)
    dy = _to_bnsd(call["dy"], sizes.layout, sizes.heads)
    y = _to_bnsd(call["attention_in"], sizes.layout, sizes.heads)
    dy_dot_y = (dy * y).sum(3, keepdim=True)

    pse, sink, scale = call["pse"], call.get("sink"), call["scale_value"]
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    dpse = None if pse is None else q.new_zeros(pse.shape)
    dsink = q.new_zeros(0 if sink is None else sizes.heads)
    for block in blocks(call):
        rows, keys = block.rows, block.keys
        weights = _logits(call, block, q, k, scale)
        weights.sub_(largest[:, :, rows]).exp_().div_(total[:, :, rows])
        factors = dropout.factors(call, block, weights)
        dweights = dropout.dropped(dy[:, :, rows] @ v[:, :, keys].mT, factors)
        dscores = dweights.sub_(dy_dot_y[:, :, rows]).mul_(weights).mul_(scale)
        dq[:, :, rows] = dscores @ k[:, :, keys]
        dk[:, :, keys] = dscores.mT @ q[:, :, rows]
        dv[:, :, keys] = dropout.dropped(weights, factors).mT @ dy[:, :, rows]
        if dpse is not None:
            scores.add_bias_gradient(call, block, dscores, dpse)
        if sink is not None:
            sink_weight = (sink.view(-1, 1, 1) - largest[:, :, rows]).exp() / total[:, :, rows]
            dsink -= (sink_weight * dy_dot_y[:, :, rows]).sum((0, 2, 3))

    # A key head gets the sum over its group of query heads.
    dk = dk.unflatten(1, (sizes.key_heads, -1)).sum(2)
    dv = dv.unflatten(1, (sizes.key_heads, -1)).sum(2)
    dq, dk, dv = (_from_bnsd(grad, sizes.layout, call["query"]) for grad in (dq, dk, dv))
    if dpse is not None:
        dpse = round_like(dpse, pse)
    return dq, dk, dv, dpse, dsink


def _operands(call: Call) -> tuple[Sizes, Tensor, Tensor, Tensor]:
    """Check the call, and return q, k and v in BNSD, with a key head for each query head."""
    require_valid_call(**call)
    if feature := _missing_feature(call):
        raise NotImplementedError(f"the reference of fused attention does not cover {feature}.")
    sizes = Sizes.of(call)
    group = sizes.heads // sizes.key_heads
    k = _to_bnsd(call["key"], sizes.layout, sizes.key_heads).repeat_interleave(group, 1)
    v = _to_bnsd(call["value"], sizes.layout, sizes.key_heads).repeat_interleave(group, 1)
    return sizes, _to_bnsd(call["query"], sizes.layout, sizes.heads), k, v


def _missing_feature(call: Call) -> str | None:
    """Name what the call uses that the vendor's manual gives no meaning for."""
    if call.get("dropout_mask") is not None:
        return "dropout_mask"
    if call.get("padding_mask") is not None:
        return "padding_mask"
    if has_compressed_pse(call):
        if not is_causal_self_attention(call):
            return "compressed ALiBi outside causal attention with as many keys as queries"
    elif call["pse"] is not None and is_packed(call["input_layout"]):
        return "pse with TND, other than compressed ALiBi"
    return None


def _logits(call: Call, block: Block, q: Tensor, k: Tensor, scale: float) -> Tensor:
    logits = q[:, :, block.rows] @ k[:, :, block.keys].mT
    if (bias := scores.bias(call, block)) is not None:
        logits.add_(bias)
    masked = scores.masked(call, block)
    logits.mul_(scale)
    return logits if masked is None else logits.masked_fill_(masked, -torch.inf)


def _with_sink_only(call: Call, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    """Return y and the two statistics of queries that have seen only the sink, if there is one."""
    query, sink = call["query"], call.get("sink")
    rows, dtype = (sizes.batch, sizes.heads, sizes.queries), compute_dtype(query.dtype)
    y = query.new_zeros(*rows, sizes.value_width, dtype=dtype)
    logit = y.new_full((*rows, 1), -torch.inf)
    if sink is not None:
        logit.copy_(sink.view(-1, 1, 1))
    largest = logit.clamp(min=torch.finfo(dtype).min)
    return y, largest, (logit - largest).exp()


def seed_and_offset(y: Tensor, seed: int = 0, offset: int = 0) -> tuple[Tensor, Tensor]:
    """Return dropout's state as v3 does, in two CPU tensors."""
    device = "meta" if y.is_meta else "cpu"
    return torch.full((1,), seed, device=device), torch.full((1,), offset, device=device)


# Fully masked rows on a chip. It gives a masked key the lowest finite logit in place of -inf, so
# all keys of such a row get the same weight. Where `zeroes_masked_rows`, it then takes that back.

#: The sum that a chip notes for a row that it zeroes, so that its backward op finds weights of 0.
ZEROED_ROW_SUM = torch.finfo(torch.float32).max


def fill_masked_rows(call: Call, y: Tensor, softmax_sum: Tensor) -> tuple[Tensor, Tensor]:
    """Turn these two results of the reference into a chip's. `call` has the seed that it drew."""
    if call["atten_mask"] is None or softmax_sum.all():  # a sink leaves no sum of 0 either
        return y, softmax_sum
    sizes, _, _, v = _operands(call)
    y = _to_bnsd(y, sizes.layout, sizes.heads)
    total = _from_statistic(softmax_sum, call)
    for block, is_masked in _fully_masked_rows(call):
        rows = block.rows
        is_masked = is_masked & (total[:, :, rows] == 0)
        if zeroes_masked_rows(call):
            total[:, :, rows].masked_fill_(is_masked, ZEROED_ROW_SUM)
        else:
            total[:, :, rows].masked_fill_(is_masked, block.key_count)
            mean = _weights_of_mean(call, block, y) @ v[:, :, block.keys]
            y[:, :, rows] = torch.where(is_masked, mean, y[:, :, rows])
    return _from_bnsd(y, sizes.layout, call["query"]), _to_statistic(total, call)


def add_masked_rows_gradient(call: Call, dv: Tensor) -> Tensor:
    """Add what the rows that are a mean give to the values. A mean reads no query and no key."""
    lowest = torch.finfo(torch.float32).min
    if call["atten_mask"] is None or not (call["softmax_max"] == lowest).any():
        return dv
    sizes = Sizes.of(call)
    largest, total = (_from_statistic(call[name], call) for name in ("softmax_max", "softmax_sum"))
    dy = _to_bnsd(call["dy"], sizes.layout, sizes.heads)
    dv = _to_bnsd(dv, sizes.layout, sizes.key_heads)
    for block, is_masked in _fully_masked_rows(call):
        rows, count = block.rows, block.key_count
        is_mean = is_masked & (largest[:, :, rows] == lowest) & (total[:, :, rows] == count)
        dy_of_means = torch.where(is_mean, dy[:, :, rows], 0)
        for_each_head = _weights_of_mean(call, block, dy).mT @ dy_of_means
        dv[:, :, block.keys] += for_each_head.unflatten(1, (sizes.key_heads, -1)).sum(2)
    return _from_bnsd(dv, sizes.layout, call["query"])


def _fully_masked_rows(call: Call) -> Iterator[tuple[Block, Tensor]]:
    """Yield each block, and which of its queries may see none of its keys."""
    for block in blocks(call):
        masked = scores.masked(call, block)
        assert masked is not None  # the callers have seen a mask
        yield block, masked.all(-1, keepdim=True)


def _weights_of_mean(call: Call, block: Block, y: Tensor) -> Tensor:
    """Return equal weights for all of a block's keys, after dropout. `y` is in BNSD."""
    shape = (*y.shape[:2], block.query_count, block.key_count)
    weights = y.new_full(shape, 1 / block.key_count)
    return dropout.dropped(weights, dropout.factors(call, block, weights))


# Between the op's layouts and BNSD


def _to_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return [batch, heads, sequence, width] in fp32. TND becomes a batch of one."""
    if layout == "TND":
        tensor = tensor.unsqueeze(0)
    if "H" in layout:
        tensor = tensor.unflatten(2, (heads, -1))
    return upcast(tensor.permute(*_DIMS[layout], 3))


def _from_bnsd(tensor: Tensor, layout: str, query: Tensor) -> Tensor:
    tensor = tensor.movedim((0, 1, 2), _DIMS[layout])
    if "H" in layout:
        tensor = tensor.flatten(2)
    if layout == "TND":
        tensor = tensor.squeeze(0)
    return round_like(tensor, query)


def _to_outputs(call: Call, sizes: Sizes, y: Tensor, largest: Tensor, total: Tensor) -> MainOutputs:
    query = call["query"]
    softmax_max, softmax_sum = _to_statistic(largest, call), _to_statistic(total, call)
    return _from_bnsd(y, sizes.layout, query), softmax_max, softmax_sum, query.new_empty(0)


def _to_statistic(values: Tensor, call: Call) -> Tensor:
    """Turn [batch, heads, queries, 1] into a statistic as the op returns it."""
    statistic = values.repeat(1, 1, 1, 8)
    if not is_packed(call["input_layout"]):
        return statistic
    statistic = statistic[0].transpose(0, 1).contiguous()
    statistic[padding_start(call) :] = 0
    return to_head_major(statistic, call) if is_head_major(call) else statistic


def _from_statistic(statistic: Tensor, call: Call) -> Tensor:
    if is_head_major(call):
        statistic = to_token_major(statistic, call)
    if is_packed(call["input_layout"]):
        statistic = statistic.transpose(0, 1).unsqueeze(0)
    return statistic[..., :1]


def to_token_major(statistics: Tensor, call: Call) -> Tensor:
    """Reorder statistics that lie head by head within each document into [tokens, heads, ...]."""
    return statistics.flatten(0, 1)[_head_major_rows(statistics, call)].view(statistics.shape)


def to_head_major(statistics: Tensor, call: Call) -> Tensor:
    rows = invert_permutation(_head_major_rows(statistics, call))
    return statistics.flatten(0, 1)[rows].view(statistics.shape)


def _head_major_rows(statistics: Tensor, call: Call) -> Tensor:
    """For each (token, head), the row of memory that holds its statistic.

    The padding counts as one more document. Each token's document is found on the host, since the
    device would search for it on its slow AI CPU.
    """
    tokens, heads, device = int(statistics.shape[0]), statistics.shape[1], statistics.device
    ranges = [queries for queries, _ in documents(call)] + [range(padding_start(call), tokens)]
    table = torch.tensor([(queries.start, len(queries)) for queries in ranges], device="cpu")
    table = table.repeat_interleave(table[:, 1], 0, output_size=tokens).to(device)
    start, length = table[:, :1], table[:, 1:]
    token = torch.arange(tokens, device=device).unsqueeze(1)
    head = torch.arange(heads, device=device)
    # The document begins at row start * heads, and the token is (token - start) into each head.
    return (start * (heads - 1) + token + length * head).flatten()


# The fake kernels


def forward_fake(**call: object) -> Outputs:
    return *_empty_outputs(call), 0, 0, 0


def forward_v3_fake(**call: object) -> Outputs:
    y, largest, total, softmax_in = _empty_outputs(call)
    return y, largest, total, softmax_in, *seed_and_offset(y)


def _empty_outputs(call: Call) -> MainOutputs:
    require_valid_call(**call)
    sizes, query = Sizes.of(call), call["query"]
    width = sizes.value_width * sizes.heads if "H" in sizes.layout else sizes.value_width
    rows = query.shape[:2] if sizes.layout == "TND" else (sizes.batch, sizes.heads, sizes.queries)
    largest, total = (query.new_empty(*rows, 8, dtype=compute_dtype(query.dtype)) for _ in range(2))
    return query.new_empty(*query.shape[:-1], width), largest, total, query.new_empty(0)


def backward_fake(**call: Any) -> Grads:
    sizes, query, pse = Sizes.of(call), call["query"], call["pse"]
    dq, dk, dv = (call[name].new_empty(call[name].shape) for name in ("query", "key", "value"))
    dpse = None if pse is None else pse.new_empty(pse.shape)
    sinks = 0 if call["sink"] is None else sizes.heads
    return dq, dk, dv, dpse, query.new_empty(sinks, dtype=compute_dtype(query.dtype))
