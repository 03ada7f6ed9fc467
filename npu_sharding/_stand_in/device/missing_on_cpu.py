"""Calls of torch's ops that a chip takes, and that torch's CPU kernels do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._notation.form import Kernel


def _histc(tensor: Tensor, *args: Any) -> Tensor:
    if tensor.is_floating_point():
        return torch.histc(tensor, *args)
    return torch.histc(tensor.double(), *args).to(tensor.dtype)


def _half_to_float(function: Callable[..., Tensor]) -> Kernel:
    def run(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return function(tensor.float() if half_to_float else tensor, dim)

    return run


def _with_out_dtype(function: Callable[..., Tensor]) -> Kernel:
    def run(*args: Any, **kwargs: object) -> Tensor:
        *tensors, out_dtype = args
        return function(*(tensor.to(out_dtype) for tensor in tensors), **kwargs)

    return run


#: Each runs on CPU tensors, in place of the op's CPU kernel.
ON_CPU_TENSORS: dict[str, Kernel] = {
    "aten::_log_softmax": _half_to_float(torch.log_softmax),
    "aten::_softmax": _half_to_float(torch.softmax),
    "aten::addmm.dtype": _with_out_dtype(torch.addmm),
    "aten::baddbmm.dtype": _with_out_dtype(torch.baddbmm),
    "aten::bmm.dtype": _with_out_dtype(torch.bmm),
    "aten::histc": _histc,
    "aten::mm.dtype": _with_out_dtype(torch.mm),
}


# torch's RNNs call these two on every device but the CPU. Their last result is a workspace for
# their own backward ops, which autograd does not need here.


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    let_in, keep, candidate, let_out = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * candidate.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    return candidate + keep * (hidden - candidate), candidate


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


#: Each runs on `npu` tensors, and autograd goes through it.
DECOMPOSED: dict[str, Kernel] = {
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
}
