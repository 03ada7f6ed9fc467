"""Fused attention, in five layouts and with grouped-query heads.

The batch `b` splits, and so do the key heads `n`, each with its group `g` of query heads;
`head_num` is made local. A single key head is shared instead, and the query heads split.
Dropout and the prefix and split-query modes are not covered. The maths is in `_attention.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from . import _attention as maths
from ._common import leaf

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_WINDOW = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0"
)
_MODES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    ' int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="",'
    " Tensor? sink=None"
)
attention = declare(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    f" {_MASKS}, float scale=1., {_WINDOW}, {_MODES}, Tensor? dropout_mask=None, int seed=0,"
    " int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "y softmax_max softmax_sum softmax_in used_seed used_offset numels",
)
attention_grad = declare(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,"
    f" str input_layout, *, {_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None,"
    f" Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., {_WINDOW},"
    f" int seed=0, int offset=0, int numels=0, {_MODES})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "dq dk dv dpse dsink",
)

_LAYOUTS = {
    "BSH": "b {length} ({heads} {width})",
    "SBH": "{length} b ({heads} {width})",
    "BSND": "b {length} ({heads}) {width}",
    "BNSD": "b ({heads}) {length} {width}",
    "TND": "{length} ({heads}) {width}",
}


def _form(call: dict[str, Any], pattern: str, body: Body, **options: Any) -> Form | None:
    shape = maths.Shape.of(call)
    if maths.uncovered(call):
        return None
    heads = "n" if shape.key_heads in (1, shape.heads) else "n g"
    key_heads = "1" if shape.key_heads == 1 else "n"
    layout, batch = _LAYOUTS[shape.layout].format, "" if shape.layout == "TND" else "b"
    statistics = f"b ({heads}) s 8" if batch else f"s ({heads}) 8"
    in_body = maths.is_head_major(call)
    inputs = (
        f"query: {layout(length='s', heads=heads, width='d')},"
        f" key: {layout(length='t', heads=key_heads, width='d')},"
        f" value: {layout(length='t', heads=key_heads, width='e')}, sink?: ({heads}),"
    )
    if batch:
        inputs += f" pse?: #b #({heads}) pse_s pse_t, atten_mask?: #b #({heads}) mask_s mask_t"
    else:
        inputs += " atten_mask?: mask_s mask_t"
    return Form(
        pattern.format(
            inputs=inputs,
            y=layout(length="s", heads=heads, width="e"),
            statistics=f"s {shape.heads} 8" if in_body else statistics,
            same=" | same n" if in_body else "",
            batch=batch,
        ),
        split="" if in_body else f"{batch} n",
        sizes={"head_num": f"({heads})"},
        body=body if in_body else None,
        **options,
    )


def _forward_form(**call: Any) -> Form | None:
    def with_global_count(**local: Any) -> Any:
        *outputs, count = attention(**local)
        return *outputs, count and maths.score_count(call)  # fake kernels give 0

    def own_heads(part: Part, **local: Any) -> Any:
        y, *statistics, unused, seed, offset, count = with_global_count(**local)
        return y, *_all_heads(part, statistics, call), unused, seed, offset, count

    return _form(
        call,
        "{inputs} -> y: {y}, softmax_max: {statistics}{same}, softmax_sum: {statistics}{same},"
        " softmax_in: *unused | same {batch} n",
        Body(own_heads, split="n", all_reduces={"n": f"2 s {call['head_num']}"}),
        linear="value -> y",
        kernel=with_global_count,
    )


def _grad_form(**call: Any) -> Form | None:
    def own_heads(part: Part, **local: Any) -> Any:
        first = part.offset("n") * (call["head_num"] // part.size("n"))
        for name in ("softmax_max", "softmax_sum"):
            own = maths.by_token(local[name], call).narrow(1, first, local["head_num"])
            local[name] = maths.by_head(own, call)
        return attention_grad(**local)

    dpse = "dpse?: *unused_pse | same n" if call["input_layout"].upper() == "TND" else "grad(pse)"
    return _form(
        call,
        "{inputs}, dy: {y}, attention_in?: {y}, softmax_max?: {statistics},"
        " softmax_sum?: {statistics}, softmax_in?: *unused"
        f" -> grad(query), grad(key), grad(value), {dpse}" + ", grad(sink)" * ("sink" in call),
        Body(own_heads, split="n"),
        linear="dy",
    )


def _all_heads(part: Part, statistics: list[Tensor], call: dict[str, Any]) -> Any:
    """TND statistics lie head by head within each sequence, which no shard of a dim describes."""
    own = torch.stack([maths.by_token(values, call)[..., 0] for values in statistics])
    first = part.offset("n") * (call["head_num"] // part.size("n"))
    padded = torch.nn.functional.pad(own, (first, call["head_num"] - first - own.shape[2]))
    whole = part.all_reduce(padded, "n").unsqueeze(3).expand(-1, -1, -1, 8)
    return [maths.by_head(values, call) for values in whole]


def _samples() -> list[dict[str, Any]]:
    def sample(layout: str, heads: int, q: Any, k: Any, **rest: Any) -> dict[str, Any]:
        tensors = {"query": leaf(*q), "key": leaf(*k), "value": leaf(*k)}
        return tensors | {"head_num": heads, "input_layout": layout, "scale": 0.5} | rest

    mask = torch.rand(3, 1, 2, 3) < 0.3
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 6]}
    return [
        sample("BSH", 8, (3, 2, 16), (3, 3, 8), atten_mask=mask, sparse_mode=1, sink=leaf(8)),
        sample("BNSD", 3, (2, 3, 2, 4), (2, 1, 3, 4), pse=torch.randn(1, 3, 2, 3)),
        sample("TND", 3, (5, 3, 4), (6, 3, 4), **ends),
    ]


def _grad_samples() -> list[dict[str, Any]]:
    samples = []
    for call in _samples():
        with torch.no_grad():
            y, largest, total, *_ = maths.forward(**maths.DEFAULTS | call)
        saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": y}
        call |= saved | {"dy": torch.randn_like(y), "scale_value": call.pop("scale")}
        samples.append({k: v.detach() if isinstance(v, Tensor) else v for k, v in call.items()})
    return samples


attention.spec(_forward_form, samples=_samples)
attention_grad.spec(_grad_form, samples=_grad_samples)
attention.reference(maths.forward)
attention.fake(maths.forward_fake)
attention_grad.reference(maths.backward)
attention_grad.fake(maths.backward_fake)


@attention.derivative
def _derivative(
    grad_y: Tensor, query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str,
    pse: Any, atten_mask: Any, scale: float, pre_tockens: int, next_tockens: int,
    actual_seq_qlen: Any, actual_seq_kvlen: Any, sparse_mode: int, y: Tensor, softmax_max: Tensor,
    softmax_sum: Tensor, softmax_layout: str = "", sink: Any = None,
) -> Any:  # fmt: skip
    newer = (
        {"softmax_layout": softmax_layout, "sink": sink}
        if softmax_layout or sink is not None
        else {}
    )
    grads = attention_grad(
        query, key, value, grad_y, head_num, input_layout, pse=pse, atten_mask=atten_mask,
        softmax_max=softmax_max, softmax_sum=softmax_sum, attention_in=y, scale_value=scale,
        pre_tockens=pre_tockens, next_tockens=next_tockens, actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen, sparse_mode=sparse_mode, **newer,
    )  # fmt: skip
    return dict(zip(("query", "key", "value", "pse", "sink"), grads, strict=False))


attention_grad.no_derivative()
