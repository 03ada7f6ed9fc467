"""How far a result may be off, for `check`, `draft`, the pytest helpers and the accuracy watch."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .compare import is_inexact

_BY_DTYPE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def result_tolerance(result: object, inputs: Iterable[object] = ()) -> float:
    """Return the relative tolerance of the least precise float dtype among a result and its inputs.

    An 8-bit input does not count: a kernel upcasts it without loss before it computes.
    """
    counted_inputs = [x for x in inputs if isinstance(x, Tensor) and x.itemsize > 1]
    tolerance = 0.0
    for value in (result, *counted_inputs):
        if isinstance(value, Tensor) and is_inexact(value):
            dtype = value.dtype.to_real()
            tolerance = max(tolerance, _BY_DTYPE.get(dtype) or torch.finfo(dtype).eps)
    return tolerance


def gradient_tolerance(
    gradient: object, inputs: Iterable[object], outputs: Iterable[object]
) -> float:
    """Return twice a result's tolerance, since both the forward and the backward pass round.

    The outputs' dtypes count too, because the incoming gradients have them.
    """
    return 2 * result_tolerance(gradient, [*inputs, *outputs])


def replica_tolerance(tensor: Tensor) -> float:
    """Return how far the ranks' copies of a replicated tensor may differ.

    A kernel that is not deterministic may round an activation's last bit either way. The copies of
    a parameter must be equal.
    """
    if isinstance(tensor, torch.nn.Parameter) or not is_inexact(tensor):
        return 0.0
    return torch.finfo(tensor.dtype).eps
