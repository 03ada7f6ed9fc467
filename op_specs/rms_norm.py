"""RMS norm, y = x * rstd * gamma with rstd = (mean(x * x) + epsilon) ** -0.5; the same of a sum
x1 + x2; and the same with Gemma's 1 + gamma.

Rows are independent, so the leading dims `b` split freely. The normalised dims `n` split through
a body, which exchanges one statistic for each row and never the activations. The norms are
linear in gamma too, but to reduce gamma is always cheaper than to leave `y` partial.

A body runs the fused kernel on its shard, and corrects the result. In bf16 that adds one rounding
to `y`, and one to each of the two terms of `dx`. fp16 could overflow in between, so there a body
uses the formula, in fp32. The backward op's body uses the kernel in bf16 alone, where the formula's
casts cost most. There it counts on the forward op's `rstd`: one that is thousands of times too
large for its row would cost it more than a rounding.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import add, declare

from ._chips import A2_AND_A3, ONLY_950, Limit, float_dtypes, limits, ndim_between, not_empty
from ._common import Gradients, Samples, TensorLike, leaf, require_floats, round_like, upcast

rms_norm = declare(
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "y rstd",
    rstd=torch.float32,
)
gemma_rms_norm = declare(
    "npu_gemma_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "y rstd",
    rstd=torch.float32,
)
add_rms_norm = declare(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)",
    "y rstd x",
    rstd=torch.float32,
)
rms_norm_backward = declare(
    "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "dx dgamma",
    dgamma=torch.float32,
)

_Pair = tuple[Tensor, Tensor]
_LEAST_EPSILON = 1e-30
#: A power of 2, so that it rounds nothing. In bf16, a term divided by its square can be ignored.
_SCALE = 2.0**16

# The specs


def _require_dims(gamma: TensorLike) -> None:
    if gamma.ndim == 0:
        raise ValueError("'gamma' has no dims. Give it the input's last ones.")


def _require_valid_call(input: TensorLike, gamma: TensorLike) -> None:
    """The tensors are floats, and `gamma` has at least one dim."""
    require_floats(input=input, gamma=gamma)
    _require_dims(gamma)


def _require_valid_sum(x1: TensorLike, x2: TensorLike, gamma: TensorLike) -> None:
    """The tensors are floats, both terms have one dtype, and `gamma` has at least one dim."""
    require_floats(x1=x1, gamma=gamma)
    _require_dims(gamma)
    if x2.dtype != x1.dtype:
        raise ValueError(f"'x2' is {x2.dtype}. Give it the dtype of 'x1'.")


def _require_valid_backward(
    dy: TensorLike, input: TensorLike, gamma: TensorLike, rstd: TensorLike
) -> None:
    """The tensors are floats, `dy` has the input's dtype, and `rstd` one value for each row."""
    require_floats(input=input, gamma=gamma, rstd=rstd)
    _require_dims(gamma)
    if dy.dtype != input.dtype:
        raise ValueError(f"'dy' is {dy.dtype}. Give it the dtype of 'input'.")
    rows = tuple(input.shape[: -gamma.ndim])
    unmatched_sizes = (*rstd.shape[len(rows) :], *rows[rstd.ndim :])
    if any(size != 1 for size in unmatched_sizes):
        raise ValueError(f"'rstd' is {list(rstd.shape)}. Pass one value for each of {list(rows)}.")


def _rstd_has_all_dims(input: TensorLike, rstd: TensorLike) -> bool:
    """`rstd` has as many dims as the input, as the forward op returns it."""
    return rstd.ndim == input.ndim


def _rstd_lacks_row_dims(input: TensorLike, gamma: TensorLike, rstd: TensorLike) -> bool:
    """`rstd` lacks the rows' last dims, which the device allows if they have size 1."""
    return rstd.ndim < input.ndim - gamma.ndim


def _can_use_kernel(x: Tensor, epsilon: float) -> bool:
    """Without an epsilon, a shard of zeros would get an infinite `rstd` from the kernel."""
    return x.dtype != torch.float16 and 0 not in x.shape and epsilon >= _LEAST_EPSILON


def _rescaled(part: Part, gamma: Tensor, y: Tensor, rstd: Tensor) -> _Pair:
    """Turn the kernel's results for a rank's columns into those for the whole rows.

    rstd ** -2 is a mean of squares plus epsilon, so the whole row's is the ranks' average.
    """
    fraction = gamma.numel() / part.size("n")
    whole_rstd = part.all_reduce(rstd.pow(-2) * fraction, "n").rsqrt()
    return y.mul_(torch.where(rstd == 0, 0, whole_rstd / rstd)), whole_rstd


def _norm_of_shard(part: Part, input: Tensor, gamma: Tensor, epsilon: float) -> _Pair:
    """Normalise a rank's columns, with an all-reduce of each row's mean of squares."""
    if not _can_use_kernel(input, epsilon):
        return _norm(input, gamma, epsilon, part)
    return _rescaled(part, gamma, *rms_norm(input, gamma, epsilon))


def _gemma_norm_of_shard(part: Part, input: Tensor, gamma: Tensor, epsilon: float) -> _Pair:
    """Normalise a rank's columns, with an all-reduce of each row's mean of squares."""
    if not _can_use_kernel(input, epsilon):
        return _gemma_norm(input, gamma, epsilon, part)
    return _rescaled(part, gamma, *gemma_rms_norm(input, gamma, epsilon))


def _add_norm_of_shard(
    part: Part, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Add and normalise a rank's columns, with an all-reduce of each row's mean of squares."""
    if not _can_use_kernel(x1, epsilon):
        return _add_norm(x1, x2, gamma, epsilon, part)
    y, rstd, x = add_rms_norm(x1, x2, gamma, epsilon)
    return *_rescaled(part, gamma, y, rstd), x


def _backward_of_shard(part: Part, dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> _Pair:
    """Differentiate a rank's columns, with an all-reduce of one dot product for each row."""
    is_bf16 = input.dtype == torch.bfloat16 and torch.float16 not in (gamma.dtype, rstd.dtype)
    if not is_bf16 or 0 in input.shape:
        return _backward(dy, input, gamma, rstd, part)
    # dx = t - x * rstd**2 * mean(t * x), where t = dy * gamma * rstd. The kernel would take that
    # mean over the shard alone. With a tiny `rstd` and a huge gamma, it gives just `t`.
    dx, dgamma = rms_norm_backward(dy, input, gamma * _SCALE, rstd / _SCALE)
    # Half of the rows at a time, so that the products take half as much memory.
    halves = (tensor.reshape(-1, gamma.numel()).tensor_split(2) for tensor in (dx, input))
    sums = [(t * x).sum(1, dtype=torch.float32) for t, x in zip(*halves, strict=True)]
    rstd = rstd.reshape(*input.shape[: -gamma.ndim], *[1] * gamma.ndim)
    mean = part.all_reduce(torch.cat(sums).view(rstd.shape) / part.size("n"), "n")
    return dx.addcmul_(input, mean * rstd * rstd, value=-1), dgamma * _SCALE


def _samples() -> list[tuple[Tensor, Tensor]]:
    return [(leaf(4, 6, 8), leaf(8)), (leaf(5, 3, 4), leaf(3, 4))]


def _sum_samples() -> Samples:
    return [(leaf(*x.shape), x, gamma) for x, gamma in _samples()]


rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=Body(_norm_of_shard, split="n", empty=True),
    requires=_require_valid_call,
    samples=_samples,
)
rms_norm.differentiate(rms_norm_backward)  # before that op's spec, which gets its samples from here
rms_norm_backward.spec(
    [
        Form(
            "dy: *b *n, input: *b *n, gamma: *n, rstd: *b ones(n) -> grad(input), grad(gamma)",
            when=_rstd_has_all_dims,
        ),
        Form(
            "dy: *b *u *n, input: *b *u *n, gamma: *n, rstd: *b -> grad(input), grad(gamma)",
            when=_rstd_lacks_row_dims,
        ),
        # The device takes an `rstd` that ends in any number of ones.
        Form("dy: *b *n, input: *b *n, gamma: *n, rstd: *b *? -> grad(input), grad(gamma)"),
    ],
    split="b",
    linear="dy",
    body=Body(_backward_of_shard, split="n", empty=True),
    requires=_require_valid_backward,
)
gemma_rms_norm.spec(
    "input: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n",
    split="b",
    body=Body(_gemma_norm_of_shard, split="n", empty=True),
    requires=_require_valid_call,
    samples=_samples,
)
add_rms_norm.spec(
    "x1: *b *n, x2: *b *n, gamma: *n -> y: *b *n, rstd: *b ones(n) | same n, x: *b *n",
    split="b",
    body=Body(_add_norm_of_shard, split="n", empty=True),
    requires=_require_valid_sum,
    samples=_sum_samples,
)

# The formulas, for one rank's columns, or for whole rows if `part` is None


def _row_mean(values: Tensor, gamma: Tensor, part: Part | None, offset: float = 0.0) -> Tensor:
    """Return `offset` plus each row's mean. A rank all-reduces its term of that."""
    total = values.sum(tuple(range(-gamma.ndim, 0)), keepdim=True)
    if part is None:
        return total / gamma.numel() + offset
    return part.all_reduce((total + offset * gamma.numel()) / part.size("n"), "n")


@rms_norm.formula
def _norm(input: Tensor, gamma: Tensor, epsilon: float, part: Part | None = None) -> _Pair:
    x = upcast(input)
    rstd = torch.rsqrt(_row_mean(x * x, gamma, part, epsilon))
    return round_like((x * rstd).mul_(gamma), input), rstd


@gemma_rms_norm.formula
def _gemma_norm(input: Tensor, gamma: Tensor, epsilon: float, part: Part | None = None) -> _Pair:
    return _norm(input, 1 + upcast(gamma), epsilon, part)


@add_rms_norm.formula
def _add_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, part: Part | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    x = x1 + x2  # the device too rounds the sum before it normalises
    y, rstd = _norm(x, gamma, epsilon, part)
    return y, rstd, x


@rms_norm_backward.formula
def _backward(
    dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor, part: Part | None = None
) -> _Pair:
    rstd = rstd.reshape(*input.shape[: -gamma.ndim], *[1] * gamma.ndim)
    normed = input * upcast(rstd)
    scaled = upcast(dy) * gamma
    dx = (scaled - normed * _row_mean(scaled * normed, gamma, part)).mul_(rstd)
    return round_like(dx, input), (dy * normed).sum_to_size(gamma.shape)


# The derivatives that torch_npu lacks


def _gradients(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> _Pair:
    """The chips' backward op wants two dims or more, where these forward ops take one."""
    if x.ndim > 1:
        return rms_norm_backward(dy, x, gamma, rstd)
    dx, dgamma = rms_norm_backward(dy[None], x[None], gamma, rstd[None])
    return dx[0], dgamma


@gemma_rms_norm.missing_derivative
def _gemma_derivative(grad_y: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Gradients:
    dx, dgamma = _gradients(grad_y, input, add([upcast(gamma)], 1.0), rstd)
    return {"input": dx, "gamma": dgamma}


@add_rms_norm.missing_derivative
def _add_norm_derivative(
    grad_y: Tensor | None, grad_x: Tensor | None, x: Tensor, gamma: Tensor, rstd: Tensor
) -> Gradients:
    if grad_y is None:
        return {"x1": grad_x, "x2": grad_x}
    dx, dgamma = _gradients(grad_y, x, gamma, rstd)
    if grad_x is not None:
        dx = add([dx, grad_x])
    return {"x1": dx, "x2": dx, "gamma": dgamma}


# The chips


def _has_same_or_fp32_gamma(input: TensorLike, gamma: TensorLike) -> bool:
    return gamma.dtype in (input.dtype, torch.float32)


limits(
    [rms_norm, rms_norm_backward],
    float_dtypes("input"),
    ndim_between("input", 1, 8),
    Limit("an input of 2 dims or more", lambda input: input.ndim >= 2, manual_only=True),
    Limit("a gamma in the input's dtype, or in fp32", _has_same_or_fp32_gamma),
)
limits(
    rms_norm_backward,
    Limit("an fp32 rstd", lambda rstd: rstd.dtype == torch.float32),
    Limit("a gamma of at most 7 dims", lambda gamma: gamma.ndim <= 7, manual_only=True),
)
limits(
    gemma_rms_norm,
    float_dtypes("input"),
    ndim_between("input", 1, 8),
    Limit(
        "a gamma in the input's dtype", lambda input, gamma: gamma.dtype == input.dtype, A2_AND_A3
    ),
    Limit("a gamma in the input's dtype, or in fp32", _has_same_or_fp32_gamma, ONLY_950),
)
limits(
    add_rms_norm,
    float_dtypes("x1"),
    ndim_between("x1", 1, 8),
    Limit("a gamma in the input's dtype", lambda x1, gamma: gamma.dtype == x1.dtype),
    not_empty("x1"),
)
