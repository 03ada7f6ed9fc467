"""The references and the fake kernels. Both work on one rank's tensors.

The references multiply and add up in fp32, and round once. A float bias is added after the scales.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_sharding.library import communicator

from .._common import Call, upcast
from ..quant_matmul.formula import scaled_product
from ..quant_matmul.operands import Operand, Scaling
from .call import (
    has_bias_for_each_rank,
    has_scales_for_each_rank,
    operands_of,
    require_valid_base_call,
    require_valid_quant_call,
    result_dtype,
    scaling_in,
    sizes_of,
)
from .spec import gather_mm, gather_quant_mm, mm_all_reduce, mm_scatter, quant_mm_scatter


def _product(call: Call) -> Tensor:
    """Return (input * its scale) @ (x2 * its scale) + bias."""
    scaling, bias = scaling_in(call), call["bias"]
    if scaling is None:
        y = upcast(call["input"]) @ upcast(call["x2"])
        return y if bias is None else y + bias
    x1, x2 = operands_of(call)
    if scaling is Scaling.ROWS:
        x1, x2 = _with_1d_scale(x1), _with_1d_scale(x2)
    return scaled_product(x1, x2, scaling, bias)


def _with_1d_scale(operand: Operand[Tensor]) -> Operand[Tensor]:
    if (scale := operand.scale) is None:
        return operand
    if scale.dtype == torch.int64:  # npu_trans_quant_param puts an fp32 in the low 32 bits
        scale = scale.int().view(torch.float32)
    return replace(operand, scale=scale.flatten())


def _no_amax(y: Tensor) -> Tensor:
    return y.new_empty(0, dtype=torch.float32)


# The gathers


def _gather_and_multiply(call: Call) -> tuple[Tensor, Tensor]:
    ranks = communicator(call["hcom"], call["world_size"])
    scaling, rows = scaling_in(call), len(call["input"])
    if scaling is Scaling.SQUARE_BLOCKS and ranks.size > 1 and rows % 128 != 0:
        raise ValueError(
            f"'input' has {rows} rows, so the ranks' blocks would not join up. Pad it to a "
            "multiple of 128."
        )
    gathered = {"input": ranks.all_gather(call["input"])}
    if call["x1_scale"] is not None and scaling is not Scaling.TENSOR:
        gathered["x1_scale"] = ranks.all_gather(call["x1_scale"])
    y = _product(call | gathered)
    return y, gathered["input"] if call["gather_output"] else call["input"].new_empty(0)


def _empty_gather_results(call: Call) -> tuple[Tensor, Tensor]:
    input, (m, _, n) = call["input"], sizes_of(call)
    rows = m * call["world_size"]
    gathered = input.new_empty((rows, input.shape[1]) if call["gather_output"] else (0,))
    return input.new_empty(rows, n, dtype=result_dtype(call)), gathered


@gather_mm.fake
def _gather_fake(**call: object) -> tuple[Tensor, Tensor]:
    require_valid_base_call(**call)
    return _empty_gather_results(call)


@gather_mm.formula
def _gather(**call: object) -> tuple[Tensor, Tensor]:
    return _gather_and_multiply(call)


@gather_quant_mm.fake
def _quant_gather_fake(**call: object) -> tuple[Tensor, Tensor, Tensor]:
    require_valid_quant_call(**call)
    y, gathered = _empty_gather_results(call)
    return y, gathered, _no_amax(y)


@gather_quant_mm.formula
def _quant_gather(**call: object) -> tuple[Tensor, Tensor, Tensor]:
    y, gathered = _gather_and_multiply(call)
    return y, gathered, _no_amax(y)


# The scatters


def _sum_over_parts_of_k(call: Call) -> Tensor:
    """Return the whole result of a call that has a bias or scales for each rank's part of k."""
    parts, (m, k, n) = call["world_size"], sizes_of(call)
    width = (k + parts - 1) // parts  # as in torch.chunk
    terms = []
    for part in range(parts):
        inner = slice(part * width, (part + 1) * width)
        own = {"input": call["input"][:, inner], "x2": call["x2"][inner], "bias": None}
        if call["x1_scale"] is not None:
            own["x1_scale"] = call["x1_scale"].expand(m, parts)[:, part]
        if call["x2_scale"] is not None:
            own["x2_scale"] = call["x2_scale"].expand(parts, n)[part]
        terms.append(_product(call | own))
    y = torch.stack(terms).sum(0)
    if call["bias"] is None:
        return y
    return y + upcast(call["bias"]).reshape(-1, n).sum(0)


def _empty_scatter_result(call: Call) -> Tensor:
    m, _, n = sizes_of(call)
    return call["input"].new_empty(m // call["world_size"], n, dtype=result_dtype(call))


@mm_scatter.fake
def _scatter_fake(**call: object) -> Tensor:
    require_valid_base_call(**call)
    return _empty_scatter_result(call)


@mm_scatter.formula
def _scatter(**call: Any) -> Tensor:
    ranks = communicator(call["hcom"], call["world_size"])
    if not (has_bias_for_each_rank(call) or has_scales_for_each_rank(call)):
        return ranks.reduce_scatter(_product(call))
    if ranks.size > 1:
        raise ValueError(
            "the bias or a scale is that of all ranks, as only a DTensor may be. Pass this "
            "rank's own: [n], [m, 1] and [1, n]."
        )
    return _sum_over_parts_of_k(call)


@quant_mm_scatter.fake
def _quant_scatter_fake(**call: object) -> tuple[Tensor, Tensor]:
    require_valid_quant_call(**call)
    y = _empty_scatter_result(call)
    return y, _no_amax(y)


@quant_mm_scatter.formula
def _quant_scatter(**call: Any) -> tuple[Tensor, Tensor]:
    y = communicator(call["hcom"], call["world_size"]).reduce_scatter(_product(call))
    return y, _no_amax(y)


# The all-reduce. Its shapes are the same on one rank and on all, so the pattern gives its fake.


@mm_all_reduce.formula
def _all_reduce(
    x1: Tensor, x2: Tensor, hcom: str, bias: Tensor | None, x3: Tensor | None
) -> Tensor:
    y = upcast(x1) @ upcast(x2)
    if bias is not None:
        y = y + bias
    if x3 is not None:
        y = y + x3
    return communicator(hcom).all_reduce(y)


for _op in (gather_mm, gather_quant_mm, mm_scatter, quant_mm_scatter, mm_all_reduce):
    _op.no_derivative()
