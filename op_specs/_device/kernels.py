"""An op's reference, made as strict as a chip: it raises where that would, and gives NaN where
that writes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..grouped_matmul.call import groups_inner_dim, has_one_output, sizes_of
from .limits import refusal

Call = dict[str, Any]
Reference = Callable[..., Any]


def run_strictly(chip: str, op: str, reference: Reference, call: Call) -> Any:
    """`op` is a name in `torch.ops.npu`, and `call` holds all of its arguments."""
    if problem := refusal(chip, op, call):
        raise RuntimeError(problem)
    return _QUIRKS[op](chip, reference, call) if op in _QUIRKS else reference(**call)


def _unwritten(tensor: Tensor) -> Tensor:
    stale = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min
    return torch.full_like(tensor, stale)


def _rotary_backward(chip: str, reference: Reference, call: Call) -> Any:
    dx, *tables = reference(**call)
    learns = call["r1"].requires_grad or call["r2"].requires_grad
    return dx, *(tables if learns else map(_unwritten, tables))


def _inner_unpermute(chip: str, reference: Reference, call: Call) -> Any:
    y, saved = reference(**call)
    return y, None if call["probs"] is None and chip != "950" else saved


def _unpermute_grad(chip: str, reference: Reference, call: Call) -> Any:
    rows, probs = reference(**call)
    rows[len(call["sorted_indices"]) :] = torch.nan  # no slot points at these
    return rows, call["grad_unpermuted_tokens"].new_full((), torch.nan) if probs is None else probs


def _inner_unpermute_by_map(chip: str, reference: Reference, call: Call) -> Any:
    y, *indices, probs = reference(**call)
    return y, *(indices if call["drop_and_pad"] else map(_unwritten, indices)), probs


def _grouped_matmul(chip: str, reference: Reference, call: Call) -> Any:
    y = reference(**call)
    if len(call["x"]) == 1 and has_one_output(call) and not groups_inner_dim(call):
        y[0][sum(sizes_of(call, len(y[0]))) :] = torch.nan  # the rows after the last group
    return y if any(x.numel() for x in call["x"]) else [*map(_unwritten, y)]


def _without_padding(tensor: Tensor, call: Call, ends: str) -> Tensor:
    """In TND the chip writes no row after the last document's end."""
    if call["input_layout"].upper() == "TND":
        tensor[int(max(call[ends])) :] = torch.nan
    return tensor


def _attention(chip: str, reference: Reference, call: Call) -> Any:
    outputs = reference(**call)
    return *(_without_padding(t, call, "actual_seq_qlen") for t in outputs[:3]), *outputs[3:]


def _attention_v3(chip: str, reference: Reference, call: Call) -> Any:
    *outputs, seed, offset = _attention(chip, reference, call)  # only dropout writes these two
    return *outputs, _unwritten(seed), _unwritten(offset)


def _attention_grad(chip: str, reference: Reference, call: Call) -> Any:
    dq, dk, dv, _, dsink = reference(**call)
    return (
        _without_padding(dq, call, "actual_seq_qlen"),
        _without_padding(dk, call, "actual_seq_kvlen"),
        _without_padding(dv, call, "actual_seq_kvlen"),
        None if call["pse"] is None else _unwritten(call["pse"]).contiguous(),
        dsink,
    )


def _cross_entropy_backward(chip: str, reference: Reference, call: Call) -> Any:
    grad = reference(**call)
    return _unwritten(grad) if call["label_smoothing"] and chip != "950" else grad


def _cast_into(chip: str, reference: Reference, call: Call) -> Any:
    return call["input"] if call["input"].dtype == call["src"].dtype else reference(**call)


_QUIRKS: dict[str, Callable[[str, Reference, Call], Any]] = {
    "npu_rotary_mul_backward": _rotary_backward,
    "_npu_moe_token_unpermute": _inner_unpermute,
    "npu_moe_token_unpermute_grad": _unpermute_grad,
    "npu_moe_token_unpermute_grad_v2": _unpermute_grad,
    "_npu_moe_token_unpermute_with_routing_map": _inner_unpermute_by_map,
    "npu_grouped_matmul": _grouped_matmul,
    "npu_grouped_matmul.List": _grouped_matmul,
    "npu_fusion_attention": _attention,
    "npu_fusion_attention_v3": _attention_v3,
    "npu_fusion_attention_grad": _attention_grad,
    "npu_fusion_attention_grad_v3": _attention_grad,
    "npu_cross_entropy_loss_backward": _cross_entropy_backward,
    "npu_dtype_cast_": _cast_into,
}
