"""`scaled_dot_product_attention` on the device, which becomes fused attention as on a chip."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import Tensor

from ..machine import settings
from . import internals

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEADS = 2048
#: The side of the one mask that stands for every causal call.
_TEMPLATE_SIZE = 2048
_CAUSAL_FROM_TOP_LEFT = 2
#: Tells the kernel that a mask may hide all keys from a query.
_MAY_MASK_WHOLE_ROWS = 2

_aten = torch.library.Library("aten", "IMPL")


def register() -> None:
    # At the autograd key too, so that DTensor and autograd see the fused op.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _aten.impl(_SDPA, _attention, key)


@internals.never_compiled
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal and attn_mask is not None:
        raise RuntimeError("scaled_dot_product_attention takes attn_mask or is_causal, not both.")
    # A chip fuses dropout too, but the fused op's reference has none.
    if dropout_p or not _chip_fuses(query, key, value, attn_mask):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _SDPA.decompose(query, key, value, attn_mask, dropout_p, is_causal, **options)

    fused: dict[str, Any] = {"scale": 1 / math.sqrt(query.shape[-1]) if scale is None else scale}
    if is_causal:
        size = (_TEMPLATE_SIZE, _TEMPLATE_SIZE)
        template = torch.ones(size, dtype=torch.bool, device=query.device).triu_(1)
        fused |= {"atten_mask": template, "sparse_mode": _CAUSAL_FROM_TOP_LEFT, "next_tockens": 0}
    elif attn_mask is not None:
        fused["atten_mask"] = _in_a_shape_for_the_chip(~attn_mask, query, key)
        if query.shape[2] > 1:
            fused["inner_precise"] = _MAY_MASK_WHOLE_ROWS
    npu = torch.ops.npu
    op = npu.npu_fusion_attention if settings.chip == "950" else npu.npu_fusion_attention_v3
    return op(query, key, value, query.shape[1], "BNSD", **fused)[0]


def _chip_fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if any(tensor.ndim != 4 or tensor.dtype not in _DTYPES for tensor in (query, key, value)):
        return False
    if mask is not None and mask.dtype != torch.bool:
        return False
    heads, key_heads, width = query.shape[1], key.shape[1], query.shape[3]
    if query.dtype == torch.float32 and width % 4:
        return False
    widest = 256 if os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1" else 512
    return width <= widest and heads <= _MOST_HEADS and key_heads > 0 and heads % key_heads == 0


def _in_a_shape_for_the_chip(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    batch, heads, queries, _ = query.shape
    scores = (queries, key.shape[2])
    taken = (scores, (1, 1, *scores), (batch, 1, *scores), (batch, heads, *scores))
    return mask if tuple(mask.shape) in taken else mask.expand(batch, heads, *scores)
