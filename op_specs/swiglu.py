"""SwiGLU: y = silu(a) * b, where a and b are the halves of the input along `dim`.

The other dims split freely. A plain shard of `dim` would pair the wrong columns, so that dim
splits only as a strided shard, in which each rank holds its part `h` of both halves.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._common import floats, leaf, upcast
from ._schemas import swiglu, swiglu_backward

swiglu.spec(
    "input: *a (2 h)@dim *z -> y: *a h *z",
    split="a h z",
    requires=floats("input", "grad_output"),
    backward=swiglu_backward,
    samples=lambda: [(leaf(4, 5, 64),), (leaf(3, 2, 32), 1)],
)


@swiglu.formula
def _forward(input: Tensor, dim: int) -> Tensor:
    a, b = upcast(input).tensor_split(2, dim)
    return F.silu(a).mul_(b)


@swiglu_backward.formula
def _backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    a, b = upcast(input).tensor_split(2, dim)
    s = a.sigmoid()
    gs = grad_output * s
    return torch.cat((gs * b * (1 + a * (1 - s)), gs * a), dim)
