"""The reference of fused attention: y = dropout(softmax(mask(scale * (q k^T + pse)))) v.

`call` holds the op's arguments by name. A row whose keys are all masked gives zeros, which a
chip does only for some calls. A padding row, one after the last packed document, gives zeros too,
and gets no gradient.

The two statistics are each row's largest logit, and its sum of exp(logit - largest). The op
returns 8 copies of each value. A sink is one more logit in every row, whose value is zero.
Dropout changes neither statistic. v2's rope parts are more columns of q and k.

Only one tile of scores exists at a time. Where a later tile raises a row's largest logit, what the
earlier ones have added to that row is scaled down.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import Call, cat, compute_dtype, round_like, upcast
from . import dropout, scores
from .call import (
    Sizes,
    blocks,
    has_compressed_pse,
    has_rope,
    has_slopes,
    is_causal_self_attention,
    is_packed,
    score_count,
)
from .layouts import from_bnsd, from_statistic, to_bnsd, to_statistic
from .tiles import Tile, visible_tiles
from .validity import require_valid_call

#: y, the two statistics and `softmax_in`. The op's results for dropout follow them.
MainOutputs = tuple[Tensor, Tensor, Tensor, Tensor]
#: All that a forward op returns. The first op ends in three numbers, and v3 in two tensors.
Outputs = (
    tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]
    | tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
)
#: What a backward op returns, in the order of `differentiated`.
Grads = tuple[Tensor | None, ...]

# The references


def forward(**call: object) -> Outputs:
    state = dropout.draw_state(call)
    return *_attend(call | state), state["seed"], state["offset"], score_count(call)


def forward_v3(**call: object) -> Outputs:
    state = dropout.draw_state(call)
    y, largest, total, softmax_in = _attend(call | state)
    return y, largest, total, softmax_in, *seed_and_offset(y, **state)


def _attend(call: Call) -> MainOutputs:
    operands = Operands.of(call)
    y, largest, total = _with_sink_only(call, operands.sizes)
    for tile in visible_tiles(call, operands.sizes):
        rows = tile.rows_in_call
        q, k, v = operands.of_tile(tile)
        logits = _logits(call, tile, q, k, call["scale"])
        row_max = logits.amax(3, keepdim=True).maximum(largest[:, :, rows])
        shrink = (largest[:, :, rows] - row_max).exp_()
        weights = logits.sub_(row_max).exp_()
        largest[:, :, rows] = row_max
        total[:, :, rows].mul_(shrink).add_(weights.sum(3, keepdim=True))
        weights = dropout.dropped(weights, dropout.factors(call, tile, weights))
        y[:, :, rows].mul_(shrink).add_(weights @ v)
    y /= total.clamp(min=1)  # the total is at least 1, but 0 in a fully masked row
    return _to_outputs(call, operands.sizes, y, largest, total)


def attend_without_keys(call: Call) -> MainOutputs:
    """The results for queries that see no key. The device refuses a call with only such rows."""
    sizes = Sizes.of(call)
    return _to_outputs(call, sizes, *_with_sink_only(call, sizes))


def differentiated(call: Call) -> tuple[str, ...]:
    """Return the inputs whose gradients the call's backward op returns."""
    rope = ("query_rope", "key_rope") if "query_rope" in call else ()
    return "query", "key", "value", "pse", *rope, "sink"


def backward(**call: Any) -> Grads:
    operands = Operands.of(call)
    sizes = operands.sizes
    dropout.require_own_state(call)
    largest = from_statistic(call["softmax_max"], call)
    total = from_statistic(call["softmax_sum"], call).clamp(min=1)
    dy = to_bnsd(call["dy"], sizes.layout, sizes.heads)
    y = to_bnsd(call["attention_in"], sizes.layout, sizes.heads)
    dy_dot_y = (upcast(dy) * y).sum(3, keepdim=True)

    pse, scale = call["pse"], call["scale_value"]
    dq, dk, dv = operands.zeros()
    dpse = None if pse is None else dq.new_zeros(pse.shape)
    for tile in visible_tiles(call, sizes):
        rows, keys = tile.rows_in_call, tile.keys_in_call
        q, k, v = operands.of_tile(tile)
        dy_of_tile = upcast(dy[:, :, rows])
        weights = _logits(call, tile, q, k, scale)
        weights.sub_(largest[:, :, rows]).exp_().div_(total[:, :, rows])
        factors = dropout.factors(call, tile, weights)
        dweights = dropout.dropped(dy_of_tile @ v.mT, factors)
        dlogits = dweights.sub_(dy_dot_y[:, :, rows]).mul_(weights)
        if dpse is not None:
            dbias = dlogits * scale if scores.is_bias_scaled(call) else dlogits
            scores.add_bias_gradient(call, tile, dbias, dpse)
        dscores = dlogits.mul_(scale)
        dq[:, :, rows].add_(dscores @ k)
        dk[:, :, keys].add_(sum_over_groups(dscores.mT @ q, sizes))
        dv_of_tile = dropout.dropped(weights, factors).mT @ dy_of_tile
        dv[:, :, keys].add_(sum_over_groups(dv_of_tile, sizes))

    width = operands.queries[0].shape[3]
    in_bnsd = {"query": dq[..., :width], "key": dk[..., :width], "value": dv}
    if has_rope(call):
        in_bnsd |= {"query_rope": dq[..., width:], "key_rope": dk[..., width:]}
    grads = {name: from_bnsd(grad, sizes.layout, call["query"]) for name, grad in in_bnsd.items()}
    grads["sink"] = _sink_gradient(call, largest, total, dy_dot_y)
    if dpse is not None:
        grads["pse"] = round_like(dpse, pse)
    return tuple(map(grads.get, differentiated(call)))


def _sink_gradient(call: Call, largest: Tensor, total: Tensor, dy_dot_y: Tensor) -> Tensor:
    """Only the rows of blocks count. A chip leaves `y` unwritten in the others."""
    if (sink := call.get("sink")) is None:
        return dy_dot_y.new_zeros(0)
    terms = (sink.view(-1, 1, 1) - largest).exp() / total * dy_dot_y
    dsink = dy_dot_y.new_zeros(len(sink))
    for block in blocks(call):
        dsink -= terms[:, :, block.rows].sum((0, 2, 3))
    return dsink


def sum_over_groups(grad: Tensor, sizes: Sizes) -> Tensor:
    """A key head gets the sum over its group of query heads."""
    return grad.unflatten(1, (sizes.key_heads, -1)).sum(2)


class Operands(NamedTuple):
    """Views of a call's tensors in BNSD. The queries and the keys may have a rope part too."""

    sizes: Sizes
    queries: list[Tensor]
    keys: list[Tensor]
    values: Tensor

    @classmethod
    def of(cls, call: Call) -> Operands:
        """This also checks the call."""
        require_valid_call(**call)
        if feature := _missing_feature(call):
            raise NotImplementedError(f"the reference of fused attention does not cover {feature}.")
        sizes = Sizes.of(call)
        parts = ("", "_rope") if has_rope(call) else ("",)
        queries = [to_bnsd(call[f"query{part}"], sizes.layout, sizes.heads) for part in parts]
        keys = [to_bnsd(call[f"key{part}"], sizes.layout, sizes.key_heads) for part in parts]
        return cls(sizes, queries, keys, to_bnsd(call["value"], sizes.layout, sizes.key_heads))

    def of_tile(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        """Return its q, k and v in fp32, with a key head for each query head."""
        q = cat([upcast(part[:, :, tile.rows_in_call]) for part in self.queries], 3)
        k = cat([upcast(part[:, :, tile.keys_in_call]) for part in self.keys], 3)
        v = upcast(self.values[:, :, tile.keys_in_call])
        group = self.sizes.heads // self.sizes.key_heads
        return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)

    def zeros(self) -> list[Tensor]:
        """Return zeros in fp32 for the gradients of q, k and v."""
        zeros = []
        for parts in (self.queries, self.keys, [self.values]):
            shape = *parts[0].shape[:3], sum(part.shape[3] for part in parts)
            zeros.append(parts[0].new_zeros(shape, dtype=compute_dtype(parts[0].dtype)))
        return zeros


def _missing_feature(call: Call) -> str | None:
    """Name what the call uses that the vendor's manual gives no meaning for."""
    if call.get("dropout_mask") is not None:
        return "dropout_mask"
    if call.get("padding_mask") is not None:
        return "padding_mask"
    if has_compressed_pse(call):
        if not is_causal_self_attention(call):
            return "compressed ALiBi outside causal attention with as many keys as queries"
    elif call["pse"] is not None and is_packed(call["input_layout"]) and not has_slopes(call):
        return "pse with TND, other than compressed ALiBi"
    return None


def _logits(call: Call, tile: Tile, q: Tensor, k: Tensor, scale: float) -> Tensor:
    logits = q @ k.mT
    if call["pse"] is None:
        logits.mul_(scale)
    elif scores.is_bias_scaled(call):
        logits.add_(scores.bias(call, tile)).mul_(scale)
    else:
        logits.mul_(scale).add_(scores.bias(call, tile))
    masked = scores.masked(call, tile)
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


def _to_outputs(call: Call, sizes: Sizes, y: Tensor, largest: Tensor, total: Tensor) -> MainOutputs:
    query = call["query"]
    softmax_max, softmax_sum = to_statistic(largest, call), to_statistic(total, call)
    return from_bnsd(y, sizes.layout, query), softmax_max, softmax_sum, query.new_empty(0)


# The fake kernels


def forward_fake(**call: object) -> Outputs:
    return *_empty_outputs(call), 0, 0, 0


def forward_v3_fake(**call: object) -> Outputs:
    y, largest, total, softmax_in = _empty_outputs(call)
    return y, largest, total, softmax_in, *seed_and_offset(y)


def _empty_outputs(call: Call) -> MainOutputs:
    require_valid_call(**call)
    return allocate_outputs(call)


def allocate_outputs(call: Call) -> MainOutputs:
    sizes, query = Sizes.of(call), call["query"]
    width = sizes.value_width * sizes.heads if "H" in sizes.layout else sizes.value_width
    rows = query.shape[:2] if sizes.layout == "TND" else (sizes.batch, sizes.heads, sizes.queries)
    largest, total = (query.new_empty(*rows, 8, dtype=compute_dtype(query.dtype)) for _ in range(2))
    return query.new_empty(*query.shape[:-1], width), largest, total, query.new_empty(0)


def backward_fake(**call: Any) -> Grads:
    sizes, query = Sizes.of(call), call["query"]
    given = [name for name in differentiated(call) if call.get(name) is not None]
    grads = {name: call[name].new_empty(call[name].shape) for name in given}
    sinks = sizes.heads if "sink" in given else 0
    grads["sink"] = query.new_empty(sinks, dtype=compute_dtype(query.dtype))
    return tuple(map(grads.get, differentiated(call)))
