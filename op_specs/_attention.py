"""The reference of fused attention: y = softmax(mask(scale * (q k^T + pse))) v.

`call` holds the op's arguments by name. A row whose keys are all masked gives zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._common import floats, like, wide, wide_dtype
from ._routing import inverse

Call = dict[str, Any]
#: Where each layout has its batch, heads and sequence, once a packed H is split into N and D.
_ORDERS = {
    "BSH": (0, 2, 1),
    "SBH": (1, 2, 0),
    "BSND": (0, 2, 1),
    "BNSD": (0, 1, 2),
    "TND": (0, 2, 1),
}


class Shape(NamedTuple):
    layout: str
    heads: int
    key_heads: int

    @classmethod
    def of(cls, call: Call) -> Shape:
        """Raise ValueError for a call that the device would refuse too."""
        q, k, v, heads = call["query"], call["key"], call["value"], call["head_num"]
        layout = call["input_layout"].upper()
        floats("query", "key", "value")(**call)
        if layout not in _ORDERS:
            raise ValueError(f"'input_layout' is '{layout}'. Choose from: {', '.join(_ORDERS)}.")
        if not 0 <= call["sparse_mode"] <= 8:
            raise ValueError(f"'sparse_mode' is {call['sparse_mode']}. Choose from 0 to 8.")
        if any(t.ndim != len(layout) or t.dtype != q.dtype for t in (q, k, v)):
            raise ValueError(f"'query', 'key' and 'value' must be {layout} tensors of one dtype.")
        at = layout.find("N")
        if at < 0:
            fits = heads > 0 and q.shape[2] > 0 and q.shape[2] % heads == 0
            fits = fits and k.shape[2] % (q.shape[2] // heads) == 0
            key_heads = k.shape[2] // (q.shape[2] // heads) if fits else 0
        else:
            key_heads = k.shape[at] if q.shape[at] == heads else 0
        if key_heads == 0 or heads % key_heads != 0:
            raise ValueError(
                f"'head_num' is {heads}, with 'query' {list(q.shape)} and 'key' {list(k.shape)}. "
                "Pass the number of query heads on all ranks, a multiple of the key heads."
            )
        if layout == "TND" and has_ends(call):
            _check_ends(call)
        return cls(layout, heads, int(key_heads))

    def to_heads(self, tensor: Tensor, heads: int) -> Tensor:
        """Return [batch, heads, sequence, width] in fp32. TND becomes a batch of one."""
        tensor = tensor.unsqueeze(0) if self.layout == "TND" else tensor
        tensor = tensor.unflatten(2, (heads, -1)) if "H" in self.layout else tensor
        return wide(tensor.permute(*_ORDERS[self.layout], 3))

    def from_heads(self, tensor: Tensor, model: Tensor) -> Tensor:
        tensor = tensor.movedim((0, 1, 2), _ORDERS[self.layout])
        tensor = tensor.flatten(2) if "H" in self.layout else tensor
        return like(tensor.squeeze(0) if self.layout == "TND" else tensor, model)


def ends_of(call: Call, name: str) -> list[int]:
    """Return the ends of the packed sequences. The device lets a list be filled up with zeros."""
    given: Any = call.get(name)
    ends = list(given.tolist() if hasattr(given, "tolist") else given or ())
    while len(ends) > 1 and ends[-1] == 0:
        ends.pop()
    return ends


def has_ends(call: Call) -> bool:
    """Whether the ends can be read. The v3 ops take tensors, which have no values while traced."""
    given = [call.get(f"actual_seq_{x}len") for x in ("q", "kv")]
    is_real = [
        type(x) is Tensor and not x.is_meta if isinstance(x, Tensor) else hasattr(x, "tolist")
        for x in given
    ]
    return all(real or not hasattr(x, "shape") for x, real in zip(given, is_real, strict=True))


def _check_ends(call: Call) -> None:
    lists = {"query": "actual_seq_qlen", "key": "actual_seq_kvlen"}
    for tensor, name in lists.items():
        ends = ends_of(call, name)
        fits = ends and ends == sorted(ends) and ends[-1] == call[tensor].shape[0]
        if not fits or len(ends) != len(ends_of(call, "actual_seq_qlen")):
            raise ValueError(
                f"'{name}' is {ends}. Pass the cumulative end of each sequence in '{tensor}'."
            )


def uncovered(**call: Any) -> str | None:
    """Name the feature of a call that neither the spec nor the reference covers."""
    features = {
        "dropout": call["keep_prob"] != 1 or call.get("dropout_mask") is not None,
        "padding_mask": call.get("padding_mask") is not None,
        "prefix": bool(call.get("prefix")),
        "sparse_mode above 4": call["sparse_mode"] > 4,
        "pse with TND": call.get("pse") is not None and call["input_layout"].upper() == "TND",
    }
    return next((name for name, used in features.items() if used), None)


def is_head_major(call: Call) -> bool:
    return bool(call["input_layout"].upper() == "TND" and call.get("softmax_layout") != "TND")


def _head_major_rows(statistics: Tensor, call: Call) -> Tensor:
    """For each (token, head), the row of memory that holds its statistic."""
    tokens, heads, _ = statistics.shape
    edges = torch.tensor([0, *ends_of(call, "actual_seq_qlen")], device=statistics.device)
    token = torch.arange(tokens, device=edges.device).unsqueeze(1)
    sequence = torch.searchsorted(edges, token, right=True)
    start, length = edges[sequence - 1], edges[sequence] - edges[sequence - 1]
    return (
        start * (heads - 1) + token + length * torch.arange(heads, device=edges.device)
    ).flatten()


def by_token(statistics: Tensor, call: Call) -> Tensor:
    return statistics.flatten(0, 1)[_head_major_rows(statistics, call)].view(statistics.shape)


def by_head(statistics: Tensor, call: Call) -> Tensor:
    rows = inverse(_head_major_rows(statistics, call))
    return statistics.flatten(0, 1)[rows].view(statistics.shape)


def _sequences(call: Call) -> Iterator[tuple[slice, slice]]:
    """Yield the queries and the keys that attend to each other."""
    if call["input_layout"].upper() != "TND":
        yield slice(None), slice(None)
        return
    queries, keys = (pairwise([0, *ends_of(call, f"actual_seq_{x}len")]) for x in ("q", "kv"))
    yield from ((slice(*q), slice(*k)) for q, k in zip(queries, keys, strict=True) if q[0] < q[1])


def score_count(call: Call) -> int:
    layout, q, k = call["input_layout"].upper(), call["query"].shape, call["key"].shape
    if layout == "TND":
        pairs = sum((a.stop - a.start) * (b.stop - b.start) for a, b in _sequences(call))
    else:
        pairs = q[layout.index("B")] * q[layout.index("S")] * k[layout.index("S")]
    return int(call["head_num"] * pairs)


def _hidden(call: Call, queries: int, keys: int) -> Tensor | None:
    """Return where a query may not look. Without a mask it sees all, whatever the mode."""
    mask, mode = call.get("atten_mask"), call["sparse_mode"]
    if mask is None:
        return None
    ahead = (
        torch.arange(keys, device=mask.device) - torch.arange(queries, device=mask.device)[:, None]
    )
    ahead = ahead - (keys - queries) if mode in (3, 4) else ahead
    outside = (ahead > call["next_tockens"]) | (ahead < -call["pre_tockens"])
    if mode >= 2:
        if mask.shape not in ((2048, 2048), (1, 1, 2048, 2048)):
            raise ValueError(f"sparse_mode {mode} takes the [2048, 2048] causal 'atten_mask'.")
        return outside if mode == 4 else ahead > 0
    mask = mask[:queries, :keys].bool() if call["input_layout"].upper() == "TND" else mask.bool()
    if mask.shape[-2:] != (queries, keys):
        raise ValueError(f"'atten_mask' is {list(mask.shape)}. End it in [{queries}, {keys}].")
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
    shape = Shape.of(call)
    if feature := uncovered(**call):
        raise NotImplementedError(f"the reference of fused attention does not cover {feature}.")
    group = shape.heads // shape.key_heads
    k, v = (
        shape.to_heads(call[x], shape.key_heads).repeat_interleave(group, 1)
        for x in ("key", "value")
    )
    return shape, shape.to_heads(call["query"], shape.heads), k, v


def _dropout_state(is_v3: bool, query: Tensor, count: int) -> Any:
    """Return the seed and the offset, which are CPU tensors in v3; before it, the count too."""
    if not is_v3:
        return 0, 0, count
    device = "meta" if query.is_meta else "cpu"
    return [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2)]


def forward(is_v3: bool, **call: Any) -> Any:
    shape, q, k, v = _operands(call)
    sink = q.new_full((1,), -torch.inf) if call.get("sink") is None else call["sink"]
    sink = sink.view(-1, 1, 1)
    y = q.new_empty(*q.shape[:3], v.shape[3])
    largest, total = q.new_empty(2, *q.shape[:3], 1)
    for i, j in _sequences(call):
        scores = _scores(call, q[:, :, i], k[:, :, j], call["scale"])
        top = scores.amax(3, keepdim=True).maximum(sink).clamp(min=torch.finfo(q.dtype).min)
        weights = scores.sub_(top).exp_()
        largest[:, :, i], total[:, :, i] = top, weights.sum(3, keepdim=True) + (sink - top).exp()
        y[:, :, i] = weights @ v[:, :, j] / total[:, :, i].clamp(min=1)
    statistics = [s.repeat(1, 1, 1, 8) for s in (largest, total)]
    if shape.layout == "TND":
        statistics = [s[0].transpose(0, 1).contiguous() for s in statistics]
        statistics = [by_head(s, call) if is_head_major(call) else s for s in statistics]
    query = call["query"]
    return (
        shape.from_heads(y, query),
        *statistics,
        query.new_empty(0),
        *_dropout_state(is_v3, query, score_count(call)),
    )


def backward(**call: Any) -> Any:
    shape, q, k, v = _operands(call)
    if any(call[name] is None for name in ("softmax_max", "softmax_sum", "attention_in")):
        raise ValueError(
            "pass 'softmax_max', 'softmax_sum' and 'attention_in' from the forward op."
        )
    statistics = [call["softmax_max"], call["softmax_sum"]]
    if shape.layout == "TND":
        statistics = [by_token(s, call) if is_head_major(call) else s for s in statistics]
        statistics = [s.transpose(0, 1).unsqueeze(0) for s in statistics]
    largest, total = statistics[0][..., :1], statistics[1][..., :1].clamp(min=1)
    dy, y = (shape.to_heads(call[name], shape.heads) for name in ("dy", "attention_in"))
    mean = (dy * y).sum(3, keepdim=True)
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    pse, sink, scale = call["pse"], call.get("sink"), call["scale_value"]
    dpse, dsink = None, q.new_empty(0)
    for i, j in _sequences(call):
        weights = _scores(call, q[:, :, i], k[:, :, j], scale)
        weights.sub_(largest[:, :, i]).exp_().div_(total[:, :, i])
        dscores = (dy[:, :, i] @ v[:, :, j].mT).sub_(mean[:, :, i]).mul_(weights).mul_(scale)
        dq[:, :, i], dk[:, :, j] = dscores @ k[:, :, j], dscores.mT @ q[:, :, i]
        dv[:, :, j] = weights.mT @ dy[:, :, i]
        dpse = None if pse is None else like(dscores.sum_to_size(pse.shape), pse)
    if sink is not None:
        dsink = -((sink.view(-1, 1, 1) - largest).exp() / total * mean).sum((0, 2, 3))
    dk, dv = (t.unflatten(1, (shape.key_heads, -1)).sum(2) for t in (dk, dv))
    return *(shape.from_heads(t, call["query"]) for t in (dq, dk, dv)), dpse, dsink


def forward_fake(is_v3: bool, **call: Any) -> Any:
    shape, q, v = Shape.of(call), call["query"], call["value"]
    width = v.shape[-1] * (shape.heads // shape.key_heads if "H" in shape.layout else 1)
    if shape.layout == "TND":
        rows = list(q.shape[:2])
    else:
        rows = [q.shape[shape.layout.index("B")], shape.heads, q.shape[shape.layout.index("S")]]
    statistics = [q.new_empty(*rows, 8, dtype=wide_dtype(q.dtype)) for _ in range(2)]
    return (
        q.new_empty(*q.shape[:-1], width),
        *statistics,
        q.new_empty(0),
        *_dropout_state(is_v3, q, 0),
    )


def backward_fake(**call: Any) -> Any:
    shape, q, pse = Shape.of(call), call["query"], call["pse"]
    dsink = q.new_empty(0 if call["sink"] is None else shape.heads, dtype=wide_dtype(q.dtype))
    return (
        *(
            None if x is None else x.new_empty(x.shape)
            for x in (q, call["key"], call["value"], pse)
        ),
        dsink,
    )
