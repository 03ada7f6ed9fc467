"""Fused attention, in five layouts and with grouped-query heads. docs/attention.md has examples.

- The batch `b` splits freely.
- So do the key heads `n`, each with its group `g` of query heads. A single key head is shared
  instead, and `g` splits. `head_num` is made local.
- The queries `s` split through a body, which needs all the keys `t` that they look at. Packed
  documents that end where the shards do need only their own: there `s+t` split together.

Dropout, compressed ALiBi and the prefix and split-query modes are not covered. The checks are in
`_attention_call.py`, the formula is in `_attention.py`, and the bodies are in
`_attention_shards.py`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from npu_sharding import Body, Form

from . import formula, shards
from .call import has_compressed_alibi, requires, uncovered
from .pieces import has_its_keys
from .schemas import attention, attention_grad, attention_grad_v3, attention_v3

_DENSE = {
    "input_layout": {"BSND": "B S N D", "BNSD": "B N S D", "BSH": "B S (N D)", "SBH": "S B (N D)"}
}
_PACKED = {"input_layout": {"TND": "T N D"}}

_FORWARD = """query: <{b} s (n g) d>, key: <{b} t n d>, value: <{b} t n e>, sink?: (n g), {masks}
    -> y: <{b} s (n g) e>, softmax_max: {rows}{how}, softmax_sum: {rows}{how}, softmax_in: -"""
_BACKWARD = """query: <{b} s (n g) d>, key: <{b} t n d>, value: <{b} t n e>, sink?: (n g), {masks},
    dy: <{b} s (n g) e>, attention_in?: <{b} s (n g) e>, softmax_max?: {rows}, softmax_sum?: {rows},
    softmax_in?: - -> grad(query), grad(key), grad(value), {dpse}, grad(sink)"""
#: What a rank takes whole. An op that lacks one of these tensors passes it over.
_WHOLE = "padding_mask?: -, dropout_mask?: -"
_WHOLE_V3 = "padding_mask?: -, actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -"


def _cases(pattern: str, whole: str, body: Any) -> list[Form]:
    def dense(mask: str, when: Any, pse: str = "#b #(n g) #s #t") -> Form:
        masks = f"pse?: {pse}, atten_mask?: {mask}, {whole}"
        text = pattern.format(b="b", masks=masks, rows="b (n g) s 8", how="", dpse="grad(pse)")
        return Form(
            text, when=when, layouts=_DENSE, split="b n g", body=Body(body, split="s", strided=True)
        )

    def packed(rows: str, how: str, when: Any, split: str, by_body: str) -> Form:
        masks, dpse = f"pse?: -, atten_mask?: -, {whole}", "dpse?: *? | same n g s"
        text = pattern.format(b="", masks=masks, rows=rows, how=how, dpse=dpse)
        own = Body(body, split=by_body, strided=True, where=has_its_keys)
        return Form(text, when=when, layouts=_PACKED, split=split, body=own)

    return [
        # `unless=` keeps this case from being split. It only tells where the sequence is.
        dense("-", when=has_compressed_alibi, pse="#b (n g) ? t"),
        dense("#b #(n g) s t", when={"sparse_mode": (0, 1)}),
        dense("-", when=None),  # the causal modes take one fixed template
        packed("s (n g) 8", "", lambda softmax_layout="": softmax_layout == "TND", "n g", "s s+t"),
        # By default these statistics lie head by head within each document.
        packed("s ? 8", " | same n g", None, "", "n g s s+t"),
    ]


def _samples(ends: Any) -> list[dict[str, Any]]:
    def sample(layout: str, heads: int, q: Any, k: Any, **rest: Any) -> dict[str, Any]:
        tensors = (torch.randn(shape).bfloat16().requires_grad_() for shape in (q, k, k))
        call = {"head_num": heads, "input_layout": layout, "scale": 0.5}
        return dict(zip(("query", "key", "value"), tensors, strict=True)) | call | rest

    window = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1), "sparse_mode": 4}
    packed = {"actual_seq_qlen": ends([2, 4]), "actual_seq_kvlen": ends([3, 6])}
    return [
        sample(
            "BSH", 4, (2, 3, 16), (2, 3, 8), atten_mask=torch.rand(2, 1, 3, 3) < 0.3, sparse_mode=1
        ),
        sample("BNSD", 3, (1, 3, 4, 4), (1, 1, 5, 4), pre_tockens=1, next_tockens=0, **window),
        sample("TND", 2, (4, 2, 4), (6, 2, 4), **packed),
        sample("BSND", 2, (1, 2, 2, 4), (1, 2, 2, 4), sink=torch.randn(2, requires_grad=True)),
    ]


_OPTIONS: dict[str, Any] = {
    "sizes": {"head_num": "(n g)"},
    "sequence": "s t",
    "requires": requires,
    "unless": uncovered,
}
for _forward, _backward, _is_v3 in (
    (attention, attention_grad, False),
    (attention_v3, attention_grad_v3, True),
):
    _whole = _WHOLE_V3 if _is_v3 else _WHOLE
    _reads = "actual_seq_qlen actual_seq_kvlen" * _is_v3
    # A mask's size of 1 on the axis of heads is a broadcast, also with one head on each rank.
    _plain = dict.fromkeys(["atten_mask", *_reads.split()], lambda: (-3,))
    _forward.spec(
        _cases(
            _FORWARD + ", used_seed: -, used_offset: -" * _is_v3,
            _whole,
            partial(shards.forward, _forward),
        ),
        linear="value -> y",
        kernel=None if _is_v3 else partial(shards.with_global_count, _forward),
        samples=partial(_samples, torch.tensor if _is_v3 else list),
        plain=_plain,
        reads=_reads,
        **_OPTIONS,
    )
    _forward.differentiate(
        _backward, of="query key value pse sink", attention_in="y", scale_value="scale",
        seed="used_seed", offset="used_offset",
    )  # fmt: skip
    _backward.amend(
        lambda pse: pse is not None and pse.requires_grad,
        kernel=partial(shards.with_pse_gradient, _backward),
    )
    _backward.spec(
        _cases(_BACKWARD, _whole, partial(shards.backward, _backward)),
        linear="dy",
        plain=_plain,
        reads=_reads,
        **_OPTIONS,
    )
    _forward.reference(partial(formula.forward, _is_v3))
    _forward.fake(partial(formula.forward_fake, _is_v3))
    _backward.reference(formula.backward)
    _backward.fake(formula.backward_fake)
