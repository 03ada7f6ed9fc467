"""Casts. Every dim splits, and a cast between float types passes a partial sum on, as torch's does.

torch_npu's own type codes, some of which pack two elements into a byte, are not covered.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form, TensorInfo
from npu_sharding.library import declare

from ._common import DTYPES, blank, leaf

cast = declare("npu_dtype_cast(Tensor input, int dtype, int? input_dtype=None) -> Tensor", "y")
inner_cast = declare("_npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor", "y")
cast_backward = declare(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None,"
    " int? input_dtype=None) -> Tensor",
    "dx",
)
inner_cast_backward = declare(
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", "dx"
)
cast_into = declare("npu_dtype_cast_(Tensor(a!) input, Tensor src) -> Tensor(a!)", "y")


def _form(dtype: Any, **call: Any) -> Form | None:
    name, target = _source(call), _target(dtype, call)
    if target is None:
        return None
    adds_up = all(t.is_floating_point and t.itemsize > 1 for t in (call[name].dtype, target))
    return Form(f"{name}: *b -> y: *b", split="b", linear=name if adds_up else ())


for _op in (cast, inner_cast):
    _op.spec(
        _form, samples=lambda: [(leaf(4, 5), torch.bfloat16), (torch.randn(6) * 9, torch.int32)]
    )
for _op in (cast_backward, inner_cast_backward):
    _op.spec(
        _form,
        samples=lambda: [
            (torch.randn(4, 5).half(), torch.float32),
            (torch.randn(6) * 9, torch.int32),
        ],
    )
cast_into.spec(
    "input: *b, src: *b -> y: *b",
    split="b",
    samples=lambda: [(torch.zeros(4, 5, dtype=torch.int32), torch.randn(4, 5) * 9)],
)


def _source(call: dict[str, Any]) -> str:
    return "input" if "input" in call else "grad"


def _target(dtype: Any, call: dict[str, Any]) -> torch.dtype | None:
    """Return the output's dtype, or None if the call names a type that torch lacks."""
    if any(call.get(name) not in (None, *DTYPES) for name in ("input_dtype", "grad_dtype")):
        return None
    return dtype if isinstance(dtype, torch.dtype) else DTYPES.get(dtype)


def _fake(dtype: Any, **call: Any) -> Tensor:
    if (target := _target(dtype, call)) is None:
        raise NotImplementedError("the reference of the casts covers torch's own dtypes only.")
    return blank(call[_source(call)], target)


def _reference(**call: Any) -> Tensor:
    return _fake(**call).copy_(call[_source(call)])


for _op in (cast, inner_cast, cast_backward, inner_cast_backward):
    _op.reference(_reference)
    _op.fake(_fake)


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


for _op in (cast_backward, inner_cast_backward, cast_into):
    _op.no_derivative()
