"""RMS norms: plain, of a sum, and with Gemma's 1 + gamma.

Rows are independent, so the leading dims `b` split freely. The normalised dims `n` split through
a body, which exchanges one statistic for each row and never the activations. The norms are
linear in gamma too, but to reduce gamma is always cheaper than to leave `y` partial.

Each formula is also the body: `part` is None when it has the whole rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import add

from ._common import floats, leaf, round_like, upcast
from ._schemas import add_rms_norm, gemma_rms_norm, rms_norm, rms_norm_backward


def _row_mean(values: Tensor, gamma: Tensor, part: Part | None) -> Tensor:
    total = values.sum(tuple(range(-gamma.ndim, 0)), keepdim=True)
    return part.all_reduce(total, "n") / part.size("n") if part else total / gamma.numel()


def _norm(part: Part | None = None, *, input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    x = upcast(input)
    rstd = torch.rsqrt(_row_mean(x * x, gamma, part) + epsilon)
    return round_like((x * rstd).mul_(gamma), input), rstd


def _gemma_norm(part: Part | None = None, *, input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return _norm(part, input=input, gamma=1 + upcast(gamma), epsilon=epsilon)


def _add_norm(
    part: Part | None = None, *, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float
) -> Any:
    x = x1 + x2  # the device too rounds the sum before it normalises
    return *_norm(part, input=x, gamma=gamma, epsilon=epsilon), x


def _backward(
    part: Part | None = None, *, dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor
) -> Any:
    rstd = rstd.reshape(*input.shape[: -gamma.ndim], *[1] * gamma.ndim)
    normed, scaled = input * upcast(rstd), upcast(dy) * gamma
    dx = (scaled - normed * _row_mean(scaled * normed, gamma, part)).mul_(rstd)
    return round_like(dx, input), (dy * normed).sum_to_size(gamma.shape)


def _requires(gamma: Any, **call: Any) -> None:
    floats("input", "x1", "gamma", "rstd")(gamma=gamma, **call)
    if gamma.ndim == 0:
        raise ValueError("'gamma' has no dims. Give it the input's last ones.")
    for name, first in (("x2", "x1"), ("dy", "input")):
        if name in call and call[name].dtype != call[first].dtype:
            raise ValueError(f"'{name}' is {call[name].dtype}. Give it the dtype of '{first}'.")
    if "rstd" in call:
        rows = tuple(call["input"].shape[: -gamma.ndim])
        extra_dims = (*call["rstd"].shape[len(rows) :], *rows[call["rstd"].ndim :])
        if any(size != 1 for size in extra_dims):
            raise ValueError(
                f"'rstd' is {list(call['rstd'].shape)}. Pass one value for each of {list(rows)}."
            )


def _samples() -> list[Any]:
    return [(leaf(4, 6, 8), leaf(8)), (leaf(5, 3, 4), leaf(3, 4))]


rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=Body(_norm, split="n", empty=True),
    requires=_requires,
    samples=_samples,
)
rms_norm.differentiate(rms_norm_backward)
_BACKWARD = "dy: *b *n, input: *b *n, gamma: *n, rstd: {} -> grad(input), grad(gamma)"
rms_norm_backward.spec(
    [
        Form(_BACKWARD.format("*b ones(n)"), when=lambda input, rstd: rstd.ndim == input.ndim),
        Form(  # the device lets `rstd` lack the rows' last dims `u`, if those have size 1
            "dy: *b *u *n, input: *b *u *n, gamma: *n, rstd: *b -> grad(input), grad(gamma)",
            when=lambda input, gamma, rstd: rstd.ndim < input.ndim - gamma.ndim,
        ),
        Form(_BACKWARD.format("*b *?")),  # the device takes `rstd` with any number of ones
    ],
    split="b",
    linear="dy",
    body=Body(_backward, split="n", empty=True),
    requires=_requires,
)
gemma_rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=Body(_gemma_norm, split="n", empty=True),
    requires=_requires,
    samples=_samples,
)
add_rms_norm.spec(
    "x1: *b *n, x2: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n, x: *b *n",
    split="b",
    body=Body(_add_norm, split="n", empty=True),
    requires=_requires,
    samples=lambda: [(leaf(*x.shape), x, gamma) for x, gamma in _samples()],
)

rms_norm.formula(_norm)
gemma_rms_norm.formula(_gemma_norm)
add_rms_norm.formula(_add_norm)
rms_norm_backward.formula(_backward)


def _gradients(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    if x.ndim > 1:
        return rms_norm_backward(dy, x, gamma, rstd)
    dx, dgamma = rms_norm_backward(dy[None], x[None], gamma, rstd[None])  # it wants two dims
    return dx[0], dgamma


@gemma_rms_norm.missing_derivative
def _gemma_derivative(grad_y: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    dx, dgamma = _gradients(grad_y, input, add([upcast(gamma)], 1.0), rstd)
    return {"input": dx, "gamma": dgamma}


@add_rms_norm.missing_derivative
def _add_norm_derivative(grad_y: Any, grad_x: Any, x: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    if grad_y is None:
        return {"x1": grad_x, "x2": grad_x}
    dx, dgamma = _gradients(grad_y, x, gamma, rstd)
    dx = dx if grad_x is None else add([dx, grad_x])
    return {"x1": dx, "x2": dx, "gamma": dgamma}
