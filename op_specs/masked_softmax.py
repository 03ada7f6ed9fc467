"""Scaled masked softmax over the last dim: y = softmax(-10000 where masked, else scale * x).

Rows are independent, so every leading dim `b` splits, and the mask is replicated along those that
it broadcasts. The last dim stays whole.
"""

from typing import Any

import torch
from torch import Tensor

from ._common import floats, leaf, upcast
from ._schemas import masked_softmax, masked_softmax_backward


def _requires(mask: Any, fixed_triu_mask: bool, **call: Any) -> None:
    floats("x", "y", "y_grad")(**call)
    if mask.dtype != torch.bool:
        raise ValueError(f"'mask' is {mask.dtype}. Pass a bool tensor that is True where hidden.")
    if fixed_triu_mask:
        raise ValueError("the device refuses 'fixed_triu_mask'=True. Pass the mask itself.")


masked_softmax.spec(
    "x: *b t, mask: *#b #t -> y: *b t",
    split="b",
    plain="mask",
    requires=_requires,
    backward=masked_softmax_backward,
    samples=lambda: [(leaf(2, 2, 64, 64), torch.rand(2, 1, 64, 64) < 0.3, 0.5)],
)


@masked_softmax.formula
def _forward(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (upcast(x) * scale).masked_fill_(mask, -10000).softmax(-1)


@masked_softmax_backward.formula
def _backward(y_grad: Tensor, y: Tensor, mask: Tensor, scale: float) -> Tensor:
    weighted = upcast(y_grad) * y
    return (weighted - y * weighted.sum(-1, keepdim=True)).mul_(scale).masked_fill_(mask, 0)
