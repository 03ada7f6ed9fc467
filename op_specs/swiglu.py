"""SwiGLU: y = silu(a) * b, where a and b are the halves of the input along `dim`.

Every other dim splits. `dim` stays whole, since a shard of it would pair the wrong columns. For
tensor parallelism, stack the gate and the value along a dim of their own, and pass that.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from ._common import blank, leaf, like, require_float, wide

swiglu = declare("npu_swiglu(Tensor input, int dim=-1) -> Tensor", "y")
swiglu_backward = declare(
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", "dx"
)


def _dims(input: Any, dim: int) -> tuple[str, str, str]:
    """Return the input's dims, the output's, and those that split."""
    _halved(input, dim)
    dims = [f"d{i}" for i in range(input.ndim)]
    dims[dim] = "{}"
    shape = " ".join(dims)
    return shape.format("(2 h)"), shape.format("h"), shape.format("")


def _forward_form(input: Any, dim: int) -> Form:
    x, y, others = _dims(input, dim)
    return Form(f"input: {x} -> y: {y}", split=others, kernel=_contiguous)


def _backward_form(input: Any, dim: int) -> Form:
    x, y, others = _dims(input, dim)
    pattern = f"grad_output: {y}, input: {x} -> grad(input)"
    return Form(pattern, split=others, linear="grad_output", kernel=_aligned)


swiglu.spec(_forward_form, samples=lambda: [(leaf(4, 5, 8),), (leaf(3, 2, 6), 1)])
swiglu_backward.spec(
    _backward_form,
    samples=lambda: [
        (torch.randn(4, 5, 4), torch.randn(4, 5, 8)),
        (torch.randn(3, 1, 6), torch.randn(3, 2, 6), 1),
    ],
)


def _contiguous(input: Tensor, dim: int) -> Any:
    """The device takes contiguous input only, and a shard can be a view of a padded buffer."""
    return swiglu(input.contiguous(), dim)


def _aligned(grad_output: Tensor, input: Tensor, dim: int) -> Any:
    """The device wants rows of whole 64 bytes, which a shard of the last dim may not have."""
    width = input.shape[-1]
    extra = 0 if dim in (-1, input.ndim - 1) else -width % (64 // input.element_size())
    if extra == 0:
        return swiglu_backward(grad_output.contiguous(), input.contiguous(), dim)
    grad_output, input = (F.pad(t, (0, extra)).contiguous() for t in (grad_output, input))
    return swiglu_backward(grad_output, input, dim)[..., :width]


def _halved(input: Any, dim: int) -> list[int]:
    require_float(input=input)
    shape = list(input.shape)
    if not -len(shape) <= dim < len(shape) or shape[dim] % 2 != 0:
        raise ValueError(f"'input' is {shape}, and 'dim' is {dim}. Name a dim of even size.")
    shape[dim] //= 2
    return shape


@swiglu.reference
def _forward(input: Tensor, dim: int) -> Tensor:
    _halved(input, dim)
    a, b = wide(input).tensor_split(2, dim)
    return like(F.silu(a).mul_(b), input)


@swiglu_backward.reference
def _backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    _backward_fake(grad_output, input, dim)
    a, b = wide(input).tensor_split(2, dim)
    s = a.sigmoid()
    gs = grad_output * s
    return like(torch.cat((gs * b * (1 + a * (1 - s)), gs * a), dim), input)


@swiglu.fake
def _forward_fake(input: Tensor, dim: int) -> Tensor:
    return input.new_empty(_halved(input, dim))


@swiglu_backward.fake
def _backward_fake(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    if list(grad_output.shape) != _halved(input, dim):
        raise ValueError(f"'grad_output' is {list(grad_output.shape)}. Give it the output's shape.")
    return blank(input)


@swiglu.derivative
def _derivative(grad_y: Tensor, input: Tensor, dim: int) -> Any:
    return {"input": swiglu_backward(grad_y, input, dim)}


swiglu_backward.no_derivative()
