"""GELU, y = x * P(x), with the normal distribution's P or an approximation of it; and GeGLU.

The GELUs work element by element, so every dim splits. GeGLU multiplies one half of `dim` by the
GELU of the other, and splits as SwiGLU does: `dim` only as a strided shard.
"""

import math

import torch
from torch import Tensor

from npu_sharding.library import declare

from ._chips import float_dtypes, limits, ndim_between
from ._common import TensorLike, leaf, require_floats, upcast

fast_gelu = declare("fast_gelu(Tensor input) -> Tensor", "y")
npu_fast_gelu = declare("npu_fast_gelu(Tensor input) -> Tensor", "y")
fast_gelu_backward = declare("npu_fast_gelu_backward(Tensor grad, Tensor input) -> Tensor", "dx")
gelu = declare('npu_gelu(Tensor input, *, str approximate="none") -> Tensor', "y")
gelu_backward = declare(
    'npu_gelu_backward(Tensor grad_output, Tensor input, *, str approximate="none") -> Tensor',
    "dx",
    dx=lambda grad_output, input: torch.promote_types(grad_output.dtype, input.dtype),
)
geglu = declare(
    "npu_geglu(Tensor input, int dim=-1, int approximate=1, bool activate_left=False)"
    " -> (Tensor, Tensor)",
    "y gelu",
)
geglu_grad = declare(
    "npu_geglu_grad(Tensor grad_output, Tensor input, Tensor gelu, int dim=-1, int approximate=1,"
    " bool activate_left=False) -> Tensor",
    "dx",
)

#: The P that each value of `approximate` selects. GELU takes the strings, and GeGLU the numbers.
_APPROXIMATIONS = {"none": "erf", "tanh": "tanh", 0: "erf", 1: "tanh"}

# The specs


def _require_floats(input: TensorLike, grad: TensorLike | None = None) -> None:
    """The tensors are floats."""
    require_floats(input=input, grad=grad)


def _require_valid_call(
    input: TensorLike,
    approximate: str | int,
    grad_output: TensorLike | None = None,
    gelu: TensorLike | None = None,
) -> None:
    """The tensors are floats, and `approximate` selects erf or tanh."""
    require_floats(input=input, grad_output=grad_output, gelu=gelu)
    if approximate not in _APPROXIMATIONS:
        wanted = "'none' or 'tanh'" if isinstance(approximate, str) else "0 (erf) or 1 (tanh)"
        raise ValueError(f"'approximate' is {approximate!r}. Pass {wanted}.")


fast_gelu.spec(
    "input: *b -> y: *b",
    split="b",
    backward=fast_gelu_backward,
    requires=_require_floats,
    samples=lambda: [(leaf(4, 5),)],
)
npu_fast_gelu.spec(
    "input: *b -> y: *b",
    split="b",
    backward=fast_gelu_backward,
    requires=_require_floats,
    samples=lambda: [(leaf(4, 5),)],
)
gelu.spec(
    "input: *b -> y: *b",
    split="b",
    requires=_require_valid_call,
    samples=lambda: [
        {"input": leaf(4, 5), "approximate": "none"},
        {"input": leaf(4, 5), "approximate": "tanh"},
    ],
)
gelu.differentiate(gelu_backward)  # before that op's spec, which gets its samples from here
gelu_backward.spec(
    "grad_output: *#b, input: *#b -> dx: *b",
    split="b",
    linear="grad_output",
    requires=_require_valid_call,
)
geglu.spec(
    "input: *a (2 h)@dim *z -> y: *a h *z, gelu: *a h *z",
    split="a h z",
    backward=geglu_grad,
    requires=_require_valid_call,
    samples=lambda: [(leaf(4, 5, 8),), (leaf(3, 4, 6), 1, 0, True)],
)

# The formulas


def _probability(x: Tensor, kind: str) -> Tensor:
    """P(x). torch's own gelu will not do: on an NPU it always takes tanh."""
    if kind == "erf":
        return (x * -math.sqrt(0.5)).erfc() / 2
    if kind == "tanh":
        return (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return (1.702 * x).sigmoid()


def _slope(x: Tensor, kind: str) -> Tensor:
    """The derivative of x * P(x). It is flat beyond the clamp, where powers would overflow."""
    x = x.clamp(-500, 500)
    p = _probability(x, kind)
    if kind == "erf":
        return p + x * (x * x / -2).exp() / math.sqrt(2 * math.pi)
    if kind == "tanh":
        return p + x * p * (1 - p) * (math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x))
    return p + x * p * (1 - p) * 1.702


@fast_gelu.formula
@npu_fast_gelu.formula
def _fast_gelu(input: Tensor) -> Tensor:
    return input * _probability(upcast(input), "fast")


@fast_gelu_backward.formula
def _fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    return grad * _slope(upcast(input), "fast")


@gelu.formula
def _gelu(input: Tensor, approximate: str | int) -> Tensor:
    return input * _probability(upcast(input), _APPROXIMATIONS[approximate])


@gelu_backward.formula
def _gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    return grad_output * _slope(upcast(input), _APPROXIMATIONS[approximate])


def _value_and_gate(input: Tensor, dim: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    """Return GeGLU's two halves. The GELU is taken of the gate."""
    left, right = input.tensor_split(2, dim)
    return (right, left) if activate_left else (left, right)


@geglu.formula
def _geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    value, gate = _value_and_gate(input, dim, activate_left)
    activated = _gelu(gate, approximate)
    return value * activated, activated


@geglu_grad.formula
def _geglu_grad(
    grad_output: Tensor,
    input: Tensor,
    gelu: Tensor,
    dim: int,
    approximate: int,
    activate_left: bool,
) -> Tensor:
    grad = upcast(grad_output)
    value, gate = _value_and_gate(upcast(input), dim, activate_left)
    grad_value = grad * gelu
    grad_gate = grad * value * _slope(gate, _APPROXIMATIONS[approximate])
    halves = (grad_gate, grad_value) if activate_left else (grad_value, grad_gate)
    return torch.cat(halves, dim)


# The chips

limits(
    [fast_gelu, npu_fast_gelu, fast_gelu_backward],
    float_dtypes("input"),
    ndim_between("input", 0, 8),
)
limits([gelu, gelu_backward], float_dtypes("input", "grad_output"))
limits(geglu, float_dtypes("input"), ndim_between("input", 1, 8))
limits(geglu_grad, float_dtypes("input"), ndim_between("input", 1, 8, manual_only=True))
