"""RMS norms: plain, of a sum, and with Gemma's 1 + gamma.

Rows are independent, so the leading dims `b` split freely. The normalised dims `n` split through
a body, which exchanges one statistic for each row and never the activations. The norms are
linear in gamma too, but to reduce gamma is always cheaper than to leave `y` partial.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Part
from npu_sharding.library import add, declare

from ._common import blank, leaf, like, require_float, wide, wide_dtype

rms_norm = declare(
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", "y rstd"
)
gemma_rms_norm = declare(
    "npu_gemma_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "y rstd",
)
add_rms_norm = declare(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)",
    "y rstd x",
)
rms_norm_backward = declare(
    "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "dx dgamma",
)


# Each formula serves as the reference, where `part` is None, and as the body.


def _row_mean(values: Tensor, gamma: Tensor, part: Part | None) -> Tensor:
    total = values.sum(tuple(range(-gamma.ndim, 0)), keepdim=True)
    return part.all_reduce(total, "n") / part.size("n") if part else total / gamma.numel()


def _norm(part: Part | None, input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x = wide(input)
    rstd = torch.rsqrt(_row_mean(x * x, gamma, part) + epsilon)
    return like((x * rstd).mul_(gamma), input), rstd.contiguous()


def _gemma_norm(part: Part | None, input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return _norm(part, input, 1 + wide(gamma), epsilon)


def _add_norm(part: Part | None, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Any:
    x = (x1 + x2).contiguous()
    return *_norm(part, x, gamma, epsilon), x


def _backward(part: Part | None, dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    normed, scaled = input * wide(rstd), wide(dy) * gamma
    dgamma = (dy * normed).sum_to_size(gamma.shape)
    dx = (scaled - normed * _row_mean(scaled * normed, gamma, part)).mul_(rstd)
    return like(dx, input), dgamma.contiguous()


def _hidden(run: Any) -> Body:
    return Body(run, split="n", all_reduces={"n": "*b"})


def _norm_samples() -> list[Any]:
    return [(leaf(4, 6, 8), leaf(8)), (leaf(5, 3, 4), leaf(3, 4))]


rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=_hidden(_norm),
    samples=_norm_samples,
)
gemma_rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=_hidden(_gemma_norm),
    samples=_norm_samples,
)
add_rms_norm.spec(
    "x1: *b *n, x2: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n, x: *b *n",
    split="b",
    body=_hidden(_add_norm),
    samples=lambda: [(leaf(*x.shape), x, gamma) for x, gamma in _norm_samples()],
)
rms_norm_backward.spec(
    "dy: *b *n, input: *b *n, gamma: *n, rstd: *b ones(n) -> grad(input), grad(gamma)",
    split="b",
    linear="dy",
    body=_hidden(_backward),
    samples=lambda: [(*torch.randn(2, 4, 6, 8), torch.randn(8), torch.rand(4, 6, 1) + 0.5)],
)


def _check(x: Tensor, gamma: Tensor, **twins: Tensor) -> None:
    require_float(input=x, gamma=gamma)
    if not 0 < gamma.ndim <= x.ndim or x.shape[-gamma.ndim :] != gamma.shape:
        raise ValueError(
            f"'gamma' is {list(gamma.shape)}, and the input {list(x.shape)}. Give gamma the "
            "input's last dims; it does not broadcast."
        )
    for name, twin in twins.items():
        if twin.shape != x.shape or twin.dtype != x.dtype:
            raise ValueError(f"'{name}' must be {x.dtype} {list(x.shape)}, like the first input.")


@rms_norm.fake
@gemma_rms_norm.fake
def _norm_fake(input: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    _check(input, gamma)
    shape = (*input.shape[: -gamma.ndim], *[1] * gamma.ndim)
    return blank(input), input.new_empty(shape, dtype=wide_dtype(input.dtype))


@add_rms_norm.fake
def _add_norm_fake(x1: Tensor, x2: Tensor, gamma: Tensor) -> Any:
    _check(x1, gamma, x2=x2)
    return *_norm_fake(x1, gamma), blank(x1)


@rms_norm_backward.fake
def _backward_fake(dy: Tensor, input: Tensor, gamma: Tensor) -> Any:
    _check(input, gamma, dy=dy)
    return blank(input), blank(gamma, wide_dtype(input.dtype))


@rms_norm.reference
def _norm_reference(input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    _check(input, gamma)
    return _norm(None, input, gamma, epsilon)


@gemma_rms_norm.reference
def _gemma_reference(input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    _check(input, gamma)
    return _gemma_norm(None, input, gamma, epsilon)


@add_rms_norm.reference
def _add_norm_reference(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Any:
    _check(x1, gamma, x2=x2)
    return _add_norm(None, x1, x2, gamma, epsilon)


@rms_norm_backward.reference
def _backward_reference(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    _check(input, gamma, dy=dy)
    if rstd.numel() != math.prod(input.shape[: -gamma.ndim]) or rstd.ndim != input.ndim:
        raise ValueError(
            f"'rstd' is {list(rstd.shape)}. Pass the one that the forward op returned."
        )
    return _backward(None, dy, input, gamma, rstd)


@rms_norm.derivative
def _norm_derivative(grad_y: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    dx, dgamma = rms_norm_backward(grad_y, input, gamma, rstd)
    return {"input": dx, "gamma": dgamma}


@gemma_rms_norm.missing_derivative
def _gemma_derivative(grad_y: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    return _norm_derivative(grad_y, input, add([wide(gamma)], 1.0), rstd)


@add_rms_norm.missing_derivative
def _add_norm_derivative(
    grad_y: Tensor | None, grad_x: Tensor | None, x: Tensor, gamma: Tensor, rstd: Tensor
) -> Any:
    if grad_y is None:
        return {"x1": grad_x, "x2": grad_x}
    dx, dgamma = rms_norm_backward(grad_y, x, gamma, rstd)
    dx = dx if grad_x is None else add([dx, grad_x], 0.0)
    return {"x1": dx, "x2": dx, "gamma": dgamma}


rms_norm_backward.no_derivative()
