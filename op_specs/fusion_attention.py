"""Fused attention, in five layouts and with grouped-query heads.

The batch `b` splits, and so do the key heads `n`, each with its group `g` of query heads;
`head_num` is made local. A single key head is shared instead, and the query heads split.
Dropout and the prefix and split-query modes are not covered. The maths is in `_attention.py`.
"""

from __future__ import annotations

from typing import Any

import torch

from npu_sharding import Body, Form, Part

from . import _attention as maths
from ._common import leaf
from ._schemas import attention, attention_grad

_DENSE = {"BSND": "B S N D", "BNSD": "B N S D", "BSH": "B S (N D)", "SBH": "S B (N D)"}


def _cases(rest: str, heads: Any) -> list[Form]:
    dense = """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b #(n g) ? ?, atten_mask?: #b #(n g) ? ?"""
    packed = "query: s (n g) d, key: t n d, value: t n e, sink?: (n g), atten_mask?: ? ?"
    tnd = {"input_layout": {"TND": "T N D"}}
    return [
        Form(
            dense + rest.format(y="<b s (n g) e>", stat="b (n g) s 8", how="", dpse="grad(pse)"),
            layouts={"input_layout": _DENSE},
            split="b n g",
        ),
        Form(
            packed
            + rest.format(y="s (n g) e", stat="s (n g) 8", how="", dpse="dpse?: *? | same n g"),
            layouts=tnd,
            when=lambda softmax_layout="": softmax_layout == "TND",
            split="n g",
        ),
        Form(
            packed
            + rest.format(
                y="s (n g) e", stat="s ? 8", how=" | same n g", dpse="dpse?: *? | same n g"
            ),
            layouts=tnd,
            body=Body(heads, split="n g"),
        ),
    ]


def _with_global_count(whole: Any, **local: Any) -> Any:
    *outputs, count = attention(**local)
    return *outputs, maths.score_count(whole) if count or local["query"].is_meta else 0


def _first_head(part: Part) -> int:
    return part.offset("n") * part.size("g") + part.offset("g")


def _own_heads(part: Part, whole: Any, **local: Any) -> Any:
    y, *statistics, unused, seed, offset, count = _with_global_count(whole, **local)
    own = torch.stack([maths.by_token(values, local)[..., 0] for values in statistics])
    first = _first_head(part)
    padded = torch.nn.functional.pad(own, (first, whole["head_num"] - first - own.shape[2]))
    joined = part.all_reduce(part.all_reduce(padded, "n"), "g").unsqueeze(3).expand(-1, -1, -1, 8)
    return y, *(maths.by_head(values, local) for values in joined), unused, seed, offset, count


def _own_heads_grad(part: Part, **local: Any) -> Any:
    for name in ("softmax_max", "softmax_sum"):
        own = maths.by_token(local[name], local).narrow(1, _first_head(part), local["head_num"])
        local[name] = maths.by_head(own, local)
    return attention_grad(**local)


def _with_pse_gradient(**local: Any) -> Any:
    dq, dk, dv, _, dsink = attention_grad(**local)
    return dq, dk, dv, maths.backward(**local)[3], dsink


def _samples() -> list[dict[str, Any]]:
    def sample(layout: str, heads: int, q: Any, k: Any, **rest: Any) -> dict[str, Any]:
        tensors = {"query": leaf(*q), "key": leaf(*k), "value": leaf(*k)}
        return tensors | {"head_num": heads, "input_layout": layout, "scale": 0.5} | rest

    mask = torch.rand(3, 1, 2, 3) < 0.3
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 6]}
    return [
        sample("BSH", 8, (3, 2, 32), (3, 3, 16), atten_mask=mask, sparse_mode=1, sink=leaf(8)),
        sample("BNSD", 3, (2, 3, 2, 4), (2, 1, 3, 4), pse=torch.randn(1, 3, 2, 3)),
        sample("TND", 3, (5, 3, 4), (6, 3, 4), **ends),
    ]


_OPTIONS: dict[str, Any] = {
    "sizes": {"head_num": "(n g)"},
    "requires": lambda **call: maths.Shape.of(call),
    "unless": maths.uncovered,
    "plain": {"atten_mask": lambda: (-3,)},
}
attention.spec(
    _cases(
        " -> y: {y}, softmax_max: {stat}{how}, softmax_sum: {stat}{how}, softmax_in: -", _own_heads
    ),
    linear="value -> y",
    kernel=_with_global_count,
    samples=_samples,
    **_OPTIONS,
)
attention.differentiate(
    attention_grad, of="query key value pse sink", attention_in="y", scale_value="scale",
    seed="used_seed", offset="used_offset",
)  # fmt: skip
attention_grad.amend(lambda pse: pse is not None and pse.requires_grad, kernel=_with_pse_gradient)
attention_grad.spec(
    _cases(
        ", dy: {y}, attention_in?: {y}, softmax_max?: {stat}, softmax_sum?: {stat}, softmax_in?: -"
        " -> grad(query), grad(key), grad(value), {dpse}, grad(sink)",
        _own_heads_grad,
    ),
    linear="dy",
    **_OPTIONS,
)
attention.reference(maths.forward)
attention.fake(maths.forward_fake)
attention_grad.reference(maths.backward)
attention_grad.fake(maths.backward_fake)
