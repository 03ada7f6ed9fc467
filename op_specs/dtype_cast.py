"""Casts. Every dim splits, and a cast between float types passes a partial sum on, as torch's does.

torch_npu's own type codes, some of which pack two elements into a byte, are not covered.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form, TensorInfo

from ._common import DTYPES, leaf, randn_bf16
from ._schemas import cast, cast_backward, cast_into, cast_target, inner_cast, inner_cast_backward


def _foreign_codes(dtype: Any, **call: Any) -> str | None:
    codes = dtype, call.get("input_dtype"), call.get("grad_dtype")
    is_known = all(isinstance(code, torch.dtype) or code in (None, *DTYPES) for code in codes)
    return None if is_known else "types beyond torch's own dtypes"


def _source(call: dict[str, Any]) -> Any:
    return call["input"] if "input" in call else call["grad"]


def _between_floats(dtype: Any, **call: Any) -> bool:
    source = _source(call)
    return all(t.is_floating_point and t.itemsize > 1 for t in (source.dtype, cast_target(dtype)))


def _copy(**call: Any) -> Tensor:
    return _source(call).to(cast_target(call["dtype"]), copy=True)


for _ops, _x, _samples in (
    (
        (cast, inner_cast),
        "input",
        lambda: [(leaf(4, 5), torch.float32), (randn_bf16(6) * 9, torch.int32)],
    ),
    (
        (cast_backward, inner_cast_backward),
        "grad",
        lambda: [(randn_bf16(4, 5), torch.float32), (randn_bf16(6) * 9, torch.int32)],
    ),
):
    for _op in _ops:
        _op.spec(
            [
                Form(f"{_x}: *b -> y: *b", when=_between_floats, linear=_x),
                Form(f"{_x}: *b -> y: *b"),
            ],
            split="b",
            unless=_foreign_codes,
            samples=_samples,
        )
        _op.formula(_copy)
cast_into.spec(
    "input: *b, src: *b -> y: *b",
    split="b",
    samples=lambda: [(torch.zeros(4, 5, dtype=torch.int32), randn_bf16(4, 5) * 9)],
)


@cast_into.reference
@cast_into.fake
def _cast_into(input: Tensor, src: Tensor) -> Tensor:
    if input.shape != src.shape:
        raise ValueError(f"'src' is {list(src.shape)}. Give it the shape of 'input'.")
    return input.copy_(src.detach())


@cast.derivative
def _derivative(grad_y: Tensor, input_info: TensorInfo) -> Any:
    return {"input": cast_backward(grad_y, input_info.dtype)}


@inner_cast.derivative
def _inner_derivative(grad_y: Tensor, input_info: TensorInfo) -> Any:
    return {"input": inner_cast_backward(grad_y, input_info.dtype)}


@cast_backward.derivative
@inner_cast_backward.derivative
def _second_derivative(grad_dx: Tensor, grad_info: TensorInfo) -> Any:
    return {"grad": cast_backward(grad_dx, grad_info.dtype)}


cast_into.no_derivative()
