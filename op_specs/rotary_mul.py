"""Rotary position embedding: y = P(x) * cos + Q(x) * sin.

Every leading dim splits, and a table is replicated along those that it broadcasts. The last dim
stays whole, since P and Q pair elements across it. No layout is assumed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form, TensorInfo
from npu_sharding.library import declare

from ._common import blank, leaf, like, require_float, wide

rotary_mul = declare(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor",
    "y",
)
rotary_mul_backward = declare(
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2,"
    " str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    "dx dr1 dr2",
)

#: The modes, each with the number that must divide the last dim.
_MODES = {"half": 2, "interleave": 2, "quarter": 4, "interleave-half": 2}
_NO_GRADIENT = (
    "'rotate' has no gradient, since the device's backward op ignores the matrix. Use a "
    "rotary_mode, or call the op under torch.no_grad()."
)


def _forward_form(input: Any, r1: Any, r2: Any, rotary_mode: str, rotate: Any = None) -> Form:
    _check(input, r1, r2, rotary_mode, rotate)
    return Form(
        "input: *b d, r1: *#b d, r2: *#b d, rotate?: d d -> y: *b d",
        split="b",
        linear=["input", "r1 r2"],
        where=_tiles if rotary_mode == "half" and _may_stop_tiling(input, r1) else None,
    )


def _backward_form(input: Any, r1: Any, r2: Any, rotary_mode: str) -> Form:
    _check(input, r1, r2, rotary_mode)
    return Form(
        "grad: *b d, input: *b d, r1: *#b d, r2: *#b d -> grad(input), grad(r1), grad(r2)",
        split="b",
        linear=["grad", "input -> grad(r1) grad(r2)", "r1 r2 -> grad(input)"],
        where=_tiles if rotary_mode == "half" and _may_stop_tiling(input, r1) else None,
        kernel=_backward_with_tables if r1.requires_grad or r2.requires_grad else None,
    )


def _samples() -> list[Any]:
    return [
        (leaf(2, 6, 3, 8), leaf(1, 6, 1, 8), leaf(1, 6, 1, 8), "half"),
        (leaf(5, 4, 8), leaf(5, 1, 8), leaf(5, 1, 8), "interleave"),
    ]


def _backward_samples() -> list[Any]:
    return [(torch.randn_like(x), x.detach(), *rest) for x, *rest in _samples()]


rotary_mul.spec(_forward_form, samples=_samples)
rotary_mul_backward.spec(_backward_form, samples=_backward_samples)


def _may_stop_tiling(input: TensorInfo, r1: TensorInfo) -> bool:
    """Whether the call is BNSD with tables shared by the heads, and the device accepts it."""
    if input.ndim != 4 or r1.ndim != 4 or r1.shape[1] != 1 or r1.shape[2] != input.shape[2]:
        return False
    return (input.shape[1] > 1 or input.shape[2] > 1) and _tiles(input, r1)


def _tiles(input: TensorInfo, r1: TensorInfo) -> bool:
    """The device refuses BNSD with 11SD tables when the sequence is short for its B * N."""
    batch, heads, length, width = input.shape
    if r1.shape[0] != 1 or batch * heads == 1:
        return True
    if width // 2 * input.dtype.itemsize % 32 == 0:
        return batch * heads <= 8 * length
    return width >= 80 or 2 * batch * heads <= (length + 47) // 48  # 48 vector cores at most


@torch.library.custom_op("npu_sharding::rotary_mul_backward_with_tables", mutates_args=())
def _with_tables(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The device writes dr1 and dr2 only if the tables that it is handed have `requires_grad`.

    Local tensors lose that flag, and so does any tensor in a compiled graph: hence an opaque op.
    """
    r1, r2 = r1.detach().requires_grad_(), r2.detach().requires_grad_()
    with torch.no_grad():
        return rotary_mul_backward(grad, input, r1, r2, rotary_mode)


def _backward_with_tables(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> Any:
    return _with_tables(grad, input, r1, r2, rotary_mode)


def _check(input: Any, r1: Any, r2: Any, mode: str, rotate: Any = None) -> None:
    require_float(input=input, r1=r1, r2=r2)
    if mode not in _MODES:
        raise ValueError(f"'rotary_mode' is '{mode}'. Choose from: {', '.join(_MODES)}.")
    if input.ndim == 0 or input.shape[-1] % _MODES[mode] != 0:
        raise ValueError(
            f"'input' is {list(input.shape)}. Make its last dim a multiple of {_MODES[mode]}."
        )
    pairs = zip(r1.shape[::-1], input.shape[::-1], strict=False)
    fits = 0 < r1.ndim <= input.ndim and all(n == 1 or n == m for n, m in pairs)
    if not fits or r1.shape[-1] != input.shape[-1] or r1.shape != r2.shape:
        raise ValueError(
            f"'r1' is {list(r1.shape)} and 'r2' {list(r2.shape)}, but 'input' is "
            f"{list(input.shape)}. Pass tables of one shape that broadcasts to the input's, with "
            "its whole last dim. On DTensors these are global shapes."
        )
    if rotate is not None:
        if tuple(rotate.shape) != (input.shape[-1],) * 2 or rotate.dtype != input.dtype:
            raise ValueError(
                f"'rotate' must be a square {input.dtype} matrix of the last dim's size."
            )
        # torch_npu's formula would give a wrong gradient, and leaves grad mode on; ours raises.
        if torch.is_grad_enabled() and any(t.requires_grad for t in (input, r1, r2)):
            raise ValueError(_NO_GRADIENT)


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


@rotary_mul.reference
def _forward(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Any = None) -> Tensor:
    _check(input, r1, r2, rotary_mode, rotate)
    cos, sin = wide(r1.to(input.dtype)), wide(r2.to(input.dtype))
    x = _reorder(wide(input), rotary_mode) if rotate is None else wide(input)
    turned = _turn(x, rotary_mode) if rotate is None else x @ wide(rotate)
    return like(turned.mul_(sin).addcmul_(x, cos), input)


@rotary_mul_backward.reference
def _backward(grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    _backward_fake(grad, input, r1, r2, rotary_mode)
    g, cos, sin = (wide(t.to(input.dtype)) for t in (grad, r1, r2))
    x = _reorder(wide(input), rotary_mode)
    dx = _reorder(g * cos - _turn(g * sin, rotary_mode), rotary_mode, undo=True)
    dr1, dr2 = (g * x).sum_to_size(r1.shape), (g * _turn(x, rotary_mode)).sum_to_size(r2.shape)
    return like(dx, input), like(dr1, input), like(dr2, input)


@rotary_mul.fake
def _forward_fake(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Any) -> Tensor:
    _check(input, r1, r2, rotary_mode, rotate)
    return blank(input)


@rotary_mul_backward.fake
def _backward_fake(grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    _check(input, r1, r2, rotary_mode)
    if grad.shape != input.shape:
        raise ValueError(f"'grad' is {list(grad.shape)}. Give it the shape of 'input'.")
    return blank(input), blank(r1, input.dtype), blank(r2, input.dtype)


_with_tables.register_fake(_backward_fake)


@rotary_mul.derivative
def _derivative(
    grad_y: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Any = None
) -> Any:
    if rotate is not None:
        raise NotImplementedError(f"npu::npu_rotary_mul: {_NO_GRADIENT}")
    dx, dr1, dr2 = rotary_mul_backward(grad_y, input, r1, r2, rotary_mode)
    return {"input": dx, "r1": dr1, "r2": dr2}


rotary_mul_backward.no_derivative()
