"""The reference of fused attention: y = softmax(mask(scale * (q k^T + pse))) v.

`call` holds the op's arguments by name. A row whose keys are all masked gives zeros. So does a
padding row, one after the last packed document, and it gets no gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._common import compute_dtype, round_like, upcast
from .._routing import inverse
from .call import (
    Call,
    Shape,
    Window,
    documents,
    is_head_major,
    padding_start,
    requires,
    score_count,
    uncovered,
)

#: Where each layout has its batch, heads and sequence, once a packed H is split into N and D.
_ORDERS = {
    "BSH": (0, 2, 1),
    "SBH": (1, 2, 0),
    "BSND": (0, 2, 1),
    "BNSD": (0, 1, 2),
    "TND": (0, 2, 1),
}


def _to_heads(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return [batch, heads, sequence, width] in fp32. TND becomes a batch of one."""
    tensor = tensor.unsqueeze(0) if layout == "TND" else tensor
    tensor = tensor.unflatten(2, (heads, -1)) if "H" in layout else tensor
    return upcast(tensor.permute(*_ORDERS[layout], 3))


def _from_heads(tensor: Tensor, layout: str, model: Tensor) -> Tensor:
    tensor = tensor.movedim((0, 1, 2), _ORDERS[layout])
    tensor = tensor.flatten(2) if "H" in layout else tensor
    return round_like(tensor.squeeze(0) if layout == "TND" else tensor, model)


def _head_major_rows(statistics: Tensor, call: Call) -> Tensor:
    """For each (token, head), the row of memory that holds its statistic.

    The padding counts as one more document. Each token's document is found on the host, since the
    device would search for it on its slow AI CPU.
    """
    tokens, heads, device = int(statistics.shape[0]), statistics.shape[1], statistics.device
    spans = [queries for queries, _ in documents(call)] + [range(padding_start(call), tokens)]
    table = torch.tensor([(span.start, len(span)) for span in spans], device="cpu")
    table = table.repeat_interleave(table[:, 1], 0, output_size=tokens).to(device)
    start, length = table[:, :1], table[:, 1:]
    token = torch.arange(tokens, device=device).unsqueeze(1)
    return (start * (heads - 1) + token + length * torch.arange(heads, device=device)).flatten()


def by_token(statistics: Tensor, call: Call) -> Tensor:
    return statistics.flatten(0, 1)[_head_major_rows(statistics, call)].view(statistics.shape)


def by_head(statistics: Tensor, call: Call) -> Tensor:
    rows = inverse(_head_major_rows(statistics, call))
    return statistics.flatten(0, 1)[rows].view(statistics.shape)


def _sequences(call: Call, shape: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the queries and the keys that attend to each other."""
    whole = [(range(shape.queries), range(shape.keys))]
    for queries, keys in documents(call) if shape.layout == "TND" else whole:
        if keys:
            yield slice(queries.start, queries.stop), slice(keys.start, keys.stop)


def _hidden(call: Call, queries: int, keys: int) -> Tensor | None:
    """Return where a query may not look."""
    mask, mode = call.get("atten_mask"), call["sparse_mode"]
    if mask is None:
        return None
    ahead = (
        torch.arange(keys, device=mask.device) - torch.arange(queries, device=mask.device)[:, None]
    )
    window = Window.of(call, queries, keys)
    outside = (ahead > window.after) | (ahead < -window.before)
    if mode >= 2:
        return outside
    mask = mask[..., :queries, :keys].bool()
    if mode == 0 and (outside & ~mask).any():
        raise ValueError(
            "'atten_mask' leaves keys open outside pre_tockens and next_tockens. Make them "
            "agree, or pass sparse_mode=1."
        )
    return mask


def _scores(call: Call, q: Tensor, k: Tensor, scale: float) -> Tensor:
    scores = q @ k.mT
    if call.get("pse") is not None:
        scores.add_(call["pse"])
    hidden = _hidden(call, *scores.shape[2:])
    scores.mul_(scale)
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)


def _operands(call: Call) -> tuple[Shape, Tensor, Tensor, Tensor]:
    requires(**call)
    if feature := uncovered(**call):
        raise NotImplementedError(f"the reference of fused attention does not cover {feature}.")
    shape = Shape.of(call)
    group = shape.heads // shape.key_heads
    k, v = (
        _to_heads(call[name], shape.layout, shape.key_heads).repeat_interleave(group, 1)
        for name in ("key", "value")
    )
    return shape, _to_heads(call["query"], shape.layout, shape.heads), k, v


def _dropout_state(is_v3: bool, query: Tensor, count: int) -> Any:
    """Return the seed and the offset, which are CPU tensors in v3; before it, the count too."""
    if not is_v3:
        return 0, 0, count
    device = "meta" if query.is_meta else "cpu"
    return [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2)]


def _before_any_key(call: Call, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Return y and the two statistics of queries that have seen only the sink, if there is one."""
    query, sink = call["query"], call.get("sink")
    rows, dtype = (shape.batch, shape.heads, shape.queries), compute_dtype(query.dtype)
    y = query.new_zeros(*rows, shape.value_width, dtype=dtype)
    logit = y.new_full((*rows, 1), -torch.inf)
    if sink is not None:
        logit.copy_(sink.view(-1, 1, 1))
    largest = logit.clamp(min=torch.finfo(dtype).min)
    return y, largest, (logit - largest).exp()


def _outputs(
    is_v3: bool, call: Call, shape: Shape, y: Tensor, largest: Tensor, total: Tensor, count: int
) -> Any:
    statistics = [s.repeat(1, 1, 1, 8) for s in (largest, total)]
    if shape.layout == "TND":
        statistics = [s[0].transpose(0, 1).contiguous() for s in statistics]
        for statistic in statistics:
            statistic[padding_start(call) :] = 0
        statistics = [by_head(s, call) if is_head_major(call) else s for s in statistics]
    query = call["query"]
    return (
        _from_heads(y, shape.layout, query),
        *statistics,
        query.new_empty(0),
        *_dropout_state(is_v3, query, count),
    )


def forward(is_v3: bool, **call: Any) -> Any:
    shape, q, k, v = _operands(call)
    y, largest, total = _before_any_key(call, shape)
    for i, j in _sequences(call, shape):
        scores = _scores(call, q[:, :, i], k[:, :, j], call["scale"])
        top = scores.amax(3, keepdim=True).maximum(largest[:, :, i])
        weights = scores.sub_(top).exp_()
        of_sink = total[:, :, i] * (largest[:, :, i] - top).exp()
        largest[:, :, i], total[:, :, i] = top, weights.sum(3, keepdim=True) + of_sink
        y[:, :, i] = weights @ v[:, :, j] / total[:, :, i].clamp(min=1)
    return _outputs(is_v3, call, shape, y, largest, total, score_count(call))


def forward_without_keys(is_v3: bool, call: Call, count: int) -> Any:
    """The results for queries that see no key. The device refuses a call with only such rows."""
    shape = Shape.of(call)
    return _outputs(is_v3, call, shape, *_before_any_key(call, shape), count)


def backward(**call: Any) -> Any:
    shape, q, k, v = _operands(call)
    statistics = [call["softmax_max"], call["softmax_sum"]]
    if shape.layout == "TND":
        statistics = [by_token(s, call) if is_head_major(call) else s for s in statistics]
        statistics = [s.transpose(0, 1).unsqueeze(0) for s in statistics]
    largest, total = statistics[0][..., :1], statistics[1][..., :1].clamp(min=1)
    dy, y = (_to_heads(call[name], shape.layout, shape.heads) for name in ("dy", "attention_in"))
    mean = (dy * y).sum(3, keepdim=True)
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    pse, sink, scale = call["pse"], call.get("sink"), call["scale_value"]
    dpse = None if pse is None else pse.new_zeros(pse.shape)
    dsink = q.new_zeros(0 if sink is None else shape.heads)
    for i, j in _sequences(call, shape):
        weights = _scores(call, q[:, :, i], k[:, :, j], scale)
        weights.sub_(largest[:, :, i]).exp_().div_(total[:, :, i])
        dscores = (dy[:, :, i] @ v[:, :, j].mT).sub_(mean[:, :, i]).mul_(weights).mul_(scale)
        dq[:, :, i], dk[:, :, j] = dscores @ k[:, :, j], dscores.mT @ q[:, :, i]
        dv[:, :, j] = weights.mT @ dy[:, :, i]
        if pse is not None:
            dpse = round_like(dscores.sum_to_size(pse.shape), pse)
        if sink is not None:
            of_sink = (sink.view(-1, 1, 1) - largest[:, :, i]).exp() / total[:, :, i]
            dsink -= (of_sink * mean[:, :, i]).sum((0, 2, 3))
    dk, dv = (t.unflatten(1, (shape.key_heads, -1)).sum(2) for t in (dk, dv))
    return *(_from_heads(t, shape.layout, call["query"]) for t in (dq, dk, dv)), dpse, dsink


def forward_fake(is_v3: bool, **call: Any) -> Any:
    requires(**call)
    shape, q = Shape.of(call), call["query"]
    width = shape.value_width * (shape.heads if "H" in shape.layout else 1)
    rows = q.shape[:2] if shape.layout == "TND" else (shape.batch, shape.heads, shape.queries)
    statistics = [q.new_empty(*rows, 8, dtype=compute_dtype(q.dtype)) for _ in range(2)]
    return (
        q.new_empty(*q.shape[:-1], width),
        *statistics,
        q.new_empty(0),
        *_dropout_state(is_v3, q, 0),
    )


def backward_fake(**call: Any) -> Any:
    shape, q, pse = Shape.of(call), call["query"], call["pse"]
    dsink = q.new_empty(0 if call["sink"] is None else shape.heads, dtype=compute_dtype(q.dtype))
    return (
        *(
            None if x is None else x.new_empty(x.shape)
            for x in (q, call["key"], call["value"], pse)
        ),
        dsink,
    )
