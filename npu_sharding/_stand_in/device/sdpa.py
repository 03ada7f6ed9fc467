"""`scaled_dot_product_attention` on the device, which becomes fused attention as on a chip.

Fused attention's dropout gets the device's generator here too.
"""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._adapter import ops
from ..._adapter.internals import is_tracing
from ..machine import settings
from . import internals, memory, random

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEADS = 2048
#: The side of the one mask that stands for every causal call.
_TEMPLATE_SIZE = 2048
_CAUSAL_FROM_TOP_LEFT = 2
#: Tells the kernel that a mask may hide all keys from a query.
_MAY_MASK_WHOLE_ROWS = 2

_aten = torch.library.Library("aten", "IMPL")
_npu = torch.library.Library("npu", "IMPL")


def register() -> None:
    # At the autograd key too, so that DTensor and autograd see the fused op.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _aten.impl(_SDPA, _attention, key)
    for version in ("", "_v2", "_v3"):
        _use_device_generator(getattr(torch.ops.npu, f"npu_fusion_attention{version}").default)


def _use_device_generator(op: ops.Op) -> None:
    """The reference draws from the CPU's generator. A chip moves its own on only with dropout."""
    signature = ops.signature_of(op)
    run = torch.library.get_kernel(op, "PrivateUse1").call_boxed

    @internals.never_compiled
    def kernel(
        keys: torch.DispatchKeySet, query: Tensor, *args: object, **kwargs: object
    ) -> object:
        call = partial(run, keys, query, *args, **kwargs)
        keep_prob = signature.name_arguments((query, *args), kwargs).get("keep_prob", 1)
        if keep_prob == 1 or query.device.type != "npu":
            return call()
        generator = random.generator_for_op(None, memory.device_of(query.device))
        return random.with_default_generator(generator, call)

    _npu.impl(op, kernel, "PrivateUse1", with_keyset=True)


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
    is_unfused_here = dropout_p != 0 and _dropout_stays_unfused(query, is_causal)
    if is_unfused_here or not _chip_fuses(query, key, value, attn_mask):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _SDPA.decompose(query, key, value, attn_mask, dropout_p, is_causal, **options)

    fused: dict[str, Any] = {"scale": 1 / math.sqrt(query.shape[-1]) if scale is None else scale}
    if is_causal:
        template = _causal_template(query.device)
        fused |= {"atten_mask": template, "sparse_mode": _CAUSAL_FROM_TOP_LEFT, "next_tockens": 0}
    elif attn_mask is not None:
        fused["atten_mask"] = _in_a_shape_for_the_chip(~attn_mask, query, key)
        if query.shape[2] > 1:
            fused["inner_precise"] = _MAY_MASK_WHOLE_ROWS
    npu = torch.ops.npu
    op = npu.npu_fusion_attention if settings.chip == "950" else npu.npu_fusion_attention_v3
    return op(query, key, value, query.shape[1], "BNSD", keep_prob=1 - dropout_p, **fused)[0]


def _causal_template(device: torch.device) -> Tensor:
    """True above the diagonal. Its rows are windows on one vector, which is faster than `triu`."""
    is_ahead = torch.arange(2 * _TEMPLATE_SIZE - 1, device=device) >= _TEMPLATE_SIZE
    return is_ahead.unfold(0, _TEMPLATE_SIZE, 1).flip(0)


def _dropout_stays_unfused(query: Tensor, is_causal: bool) -> bool:
    """Whether the fused op would fail or be wrong here, on a call that a chip fuses."""
    # A compiled graph loses the seed that npu_fusion_attention returns as a number, and under
    # activation checkpointing it runs v3 again with a new seed.
    if is_tracing():
        return True
    # A chip has torch_npu's rule for DTensors, and here the fused op refuses dropout on them. A
    # causal call gets that error, since the unfused ops would fail on their plain mask.
    return isinstance(query, DTensor) and not is_causal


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
