"""Rotary position embedding: y = P(x) * cos + Q(x) * sin, with the tables `r1` and `r2`.

Every leading dim `b` splits, and a table is replicated along those that it broadcasts. The last
dim stays whole, since P and Q pair elements across it. No layout is assumed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._common import floats, leaf, upcast
from ._schemas import rotary_mul, rotary_mul_backward

#: The modes, each with the number that must divide the last dim.
_MODES = {"half": 2, "interleave": 2, "quarter": 4, "interleave-half": 2}
_NO_GRADIENT = (
    "'rotate' has no gradient, since the device's backward op ignores the matrix. Use a "
    "rotary_mode, or call the op under torch.no_grad()."
)


def _requires(input: Any, r1: Any, r2: Any, rotary_mode: str, rotate: Any = None) -> None:
    floats("input", "r1", "r2")(input=input, r1=r1, r2=r2)
    if rotary_mode not in _MODES:
        raise ValueError(f"'rotary_mode' is '{rotary_mode}'. Choose from: {', '.join(_MODES)}.")
    if input.ndim == 0 or input.shape[-1] % _MODES[rotary_mode] != 0:
        raise ValueError(
            f"'input' is {list(input.shape)}. Make {_MODES[rotary_mode]} divide its last dim."
        )
    if r1.shape != r2.shape:
        raise ValueError(f"'r1' is {list(r1.shape)} and 'r2' {list(r2.shape)}. Pass one shape.")
    if rotate is not None and rotate.dtype != input.dtype:
        raise ValueError(f"'rotate' is {rotate.dtype}. Give it the dtype of 'input'.")
    # torch_npu's formula would give a wrong gradient, and leaves grad mode on; ours raises.
    if (
        rotate is not None
        and torch.is_grad_enabled()
        and any(t.requires_grad for t in (input, r1, r2))
    ):
        raise ValueError(_NO_GRADIENT)


def _head_axis(r1: Any) -> tuple[int, ...]:
    """Where a plain table's size of 1 can only stand for the heads: TND, BSND or BNSD."""
    return (1,) if r1.ndim == 3 else (1, 2) if r1.ndim == 4 and max(r1.shape[1:3]) > 1 else ()


def _samples() -> list[Any]:
    return [
        (leaf(2, 6, 3, 8), leaf(1, 6, 1, 8), leaf(1, 6, 1, 8), "half"),
        (leaf(5, 2, 4, 8), leaf(5, 1, 1, 8), leaf(5, 1, 1, 8), "interleave"),
    ]


rotary_mul.spec(
    "input: *b d, r1: *#b d, r2: *#b d, rotate?: d d -> y: *b d",
    split="b",
    linear=["input", "r1 r2"],
    plain={"r1": _head_axis, "r2": _head_axis},
    requires=_requires,
    samples=_samples,
)
rotary_mul_backward.spec(
    "grad: *b d, input: *b d, r1: *#b d, r2: *#b d -> grad(input), grad(r1), grad(r2)",
    split="b",
    linear=["grad", "input -> grad(r1) grad(r2)", "r1 r2 -> grad(input)"],
    plain={"r1": _head_axis, "r2": _head_axis},
    requires=_requires,
    samples=lambda: [(torch.randn_like(x), x.detach(), *rest) for x, *rest in _samples()],
)


def _reorder(x: Tensor, mode: str, undo: bool = False) -> Tensor:
    """P, or its inverse. Only interleave-half has one: even elements first, then odd ones."""
    if mode != "interleave-half":
        return x
    half = x.shape[-1] // 2
    return x.unflatten(-1, (2, half) if undo else (half, 2)).mT.flatten(-2)


def _turn(x: Tensor, mode: str) -> Tensor:
    """Q after P: each pair (a, b) becomes (-b, a)."""
    groups = {"interleave": x.shape[-1] // 2, "quarter": 2}.get(mode, 1)
    a, b = x.unflatten(-1, (groups, 2, x.shape[-1] // 2 // max(groups, 1))).unbind(-2)
    return torch.stack((-b, a), -2).flatten(-3)


@rotary_mul.formula
def _forward(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Any = None) -> Tensor:
    cos, sin = upcast(r1.to(input.dtype)), upcast(r2.to(input.dtype))
    x = _reorder(upcast(input), rotary_mode) if rotate is None else upcast(input)
    turned = _turn(x, rotary_mode) if rotate is None else x @ upcast(rotate)
    return turned.mul_(sin).addcmul_(x, cos)


@rotary_mul_backward.formula
def _backward(grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    g, cos, sin = (upcast(t.to(input.dtype)) for t in (grad, r1, r2))
    x = _reorder(upcast(input), rotary_mode)
    dx = _reorder(g * cos - _turn(g * sin, rotary_mode), rotary_mode, undo=True)
    return dx, (g * x).sum_to_size(r1.shape), (g * _turn(x, rotary_mode)).sum_to_size(r2.shape)


@rotary_mul.derivative
def _derivative(
    grad_y: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Any = None
) -> Any:
    if rotate is not None:
        raise NotImplementedError(f"npu::npu_rotary_mul: {_NO_GRADIENT}")
    dx, dr1, dr2 = rotary_mul_backward(grad_y, input, r1, r2, rotary_mode)
    return {"input": dx, "r1": dr1, "r2": dr2}


rotary_mul_backward.no_derivative()
