"""GELU, y = x * P(x), with the normal distribution's P or an approximation of it; and GeGLU.

The GELUs work element by element, so every dim splits. GeGLU multiplies one half of `dim` by the
GELU of the other, and splits as SwiGLU does: `dim` only as a strided shard.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._common import floats, leaf, upcast
from ._schemas import (
    fast_gelu,
    fast_gelu_backward,
    geglu,
    geglu_grad,
    gelu,
    gelu_backward,
    npu_fast_gelu,
)

_KINDS = {"none": "erf", "tanh": "tanh", 0: "erf", 1: "tanh"}


def _requires(approximate: Any, **call: Any) -> None:
    floats("input", "grad_output", "gelu")(**call)
    if approximate not in _KINDS:
        wanted = "'none' or 'tanh'" if isinstance(approximate, str) else "0 (erf) or 1 (tanh)"
        raise ValueError(f"'approximate' is {approximate!r}. Pass {wanted}.")


for _op in (fast_gelu, npu_fast_gelu):
    _op.spec(
        "input: *b -> y: *b",
        split="b",
        requires=floats("input", "grad"),
        backward=fast_gelu_backward,
        samples=lambda: [(leaf(4, 5),)],
    )
gelu.spec(
    "input: *b -> y: *b",
    split="b",
    requires=_requires,
    samples=lambda: [{"input": leaf(4, 5), "approximate": kind} for kind in ("none", "tanh")],
)
gelu.differentiate(gelu_backward)
gelu_backward.spec(
    "grad_output: *#b, input: *#b -> dx: *b", split="b", linear="grad_output", requires=_requires
)
geglu.spec(
    "input: *a (2 h)@dim *z -> y: *a h *z, gelu: *a h *z",
    split="a h z",
    requires=_requires,
    backward=geglu_grad,
    samples=lambda: [(leaf(4, 5, 8),), (leaf(3, 4, 6), 1, 0, True)],
)


def _share(x: Tensor, kind: str) -> Tensor:
    """P(x). torch's own gelu will not do: on an NPU it always takes tanh."""
    if kind == "erf":
        return (x * -math.sqrt(0.5)).erfc() / 2
    return (
        1.702 * x if kind == "fast" else math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    ).sigmoid()


def _slope(x: Tensor, kind: str) -> Tensor:
    """The derivative of x * P(x). It is flat beyond the clamp, where powers would overflow."""
    x = x.clamp(-500, 500)
    p = _share(x, kind)
    if kind == "erf":
        return p + x * (x * x / -2).exp() / math.sqrt(2 * math.pi)
    inner = 1.702 if kind == "fast" else math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return p + x * p * (1 - p) * inner


@fast_gelu.formula
@npu_fast_gelu.formula
@gelu.formula
def _gelu(input: Tensor, approximate: Any = None) -> Tensor:
    return input * _share(upcast(input), _KINDS.get(approximate, "fast"))


fast_gelu_backward.formula(lambda grad, input: grad * _slope(upcast(input), "fast"))


@gelu_backward.formula
def _gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    return grad_output * _slope(upcast(input), _KINDS[approximate])


@geglu.formula
def _geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> Any:
    plain, gated = input.tensor_split(2, dim)[:: -1 if activate_left else 1]
    factor = _gelu(gated, approximate)
    return plain * factor, factor


@geglu_grad.formula
def _geglu_grad(
    grad_output: Tensor,
    input: Tensor,
    gelu: Tensor,
    dim: int,
    approximate: int,
    activate_left: bool,
) -> Tensor:
    order, grad = -1 if activate_left else 1, upcast(grad_output)
    plain, gated = upcast(input).tensor_split(2, dim)[::order]
    return torch.cat((grad * gelu, grad * plain * _slope(gated, _KINDS[approximate]))[::order], dim)
