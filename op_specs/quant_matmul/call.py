"""Which calls of npu_quant_matmul are valid and covered, and what they give.

`call` holds the op's arguments by name, with tensors or with `TensorInfo`. An older torch_npu lacks
some of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common import Call, TensorLike, is_float
from ..quant.formats import INT8, encode
from .formula import require_bias_fits, scaled_product, unscaled_product
from .operands import Operand, Scaling, dtype_named, has_other_formats, product_shape, scaling_of


def operands_of(call: Call) -> tuple[Operand[Any], Operand[Any]]:
    """`pertoken_scale` belongs to `x1`, and `scale` to `x2`."""
    x1_dtypes = call.get("x1_dtype"), call.get("pertoken_scale_dtype")
    x2_dtypes = call.get("x2_dtype"), call.get("scale_dtype")
    x1 = Operand(call["x1"], call["pertoken_scale"], *x1_dtypes)
    return x1, Operand(call["x2"], call["scale"], *x2_dtypes)


def scaling_in(call: Call) -> Scaling:
    return scaling_of(*operands_of(call), call.get("group_sizes"))


def result_dtype(call: Call) -> torch.dtype | None:
    return torch.int8 if call["output_dtype"] is None else dtype_named(call["output_dtype"])


def uncovered_feature(call: Call) -> str | None:
    """Name the first thing that a call asks for and the reference lacks."""
    for name in ("offset", "y_scale"):
        if call.get(name) is not None:
            return f"'{name}'"
    dtype = result_dtype(call)
    if dtype is None or not (is_float(dtype) or dtype in (torch.int8, torch.int32)):
        return "this 'output_dtype'"
    if has_other_formats(*operands_of(call)):
        return "int4, fp4 beside fp8, or 64-bit scales"
    return None


def require_valid_call(**call: Any) -> None:
    """The scales fit the operands in one of five ways, and the bias and the result fit those."""
    if uncovered_feature(call):
        return
    x1, x2 = operands_of(call)
    scaling, bias = scaling_in(call), call["bias"]
    shape = product_shape(x1, x2)
    if bias is not None:
        _require_bias_shape(bias, shape)
        require_bias_fits(scaling, bias.dtype)
    if result_dtype(call) in (torch.int8, torch.int32):
        is_static = x1.format == x2.format == INT8 and x1.scale is None
        if not is_static or (bias is not None and bias.dtype != torch.int32):
            raise ValueError(
                "an integer result takes int8 operands, no 'pertoken_scale' and no float 'bias'. "
                "The result is int8 by default: pass output_dtype=torch.bfloat16 for floats."
            )


def _require_bias_shape(bias: TensorLike, result_shape: list[int]) -> None:
    shapes = [result_shape[-1:]]
    if len(result_shape) == 3:
        shapes.append([result_shape[0], 1, result_shape[2]])
    if list(bias.shape) not in shapes:
        raise ValueError(f"'bias' is {list(bias.shape)}. Pass {' or '.join(map(str, shapes))}.")


def _require_covered_call(call: Call) -> None:
    if feature := uncovered_feature(call):
        raise NotImplementedError(f"the reference of npu_quant_matmul does not cover {feature}.")
    require_valid_call(**call)


def reference(**call: Any) -> Tensor:
    """An int32 result is the sum itself, to which the chips apply no scale."""
    _require_covered_call(call)
    x1, x2 = operands_of(call)
    dtype = result_dtype(call)
    if dtype == torch.int32:
        return unscaled_product(x1, x2, call["bias"]).to(dtype).contiguous()
    y = scaled_product(x1, x2, scaling_in(call), call["bias"])
    return (encode(y, INT8) if dtype == torch.int8 else y.to(dtype)).contiguous()


def fake(**call: Any) -> Tensor:
    _require_covered_call(call)
    return call["x1"].new_empty(product_shape(*operands_of(call)), dtype=result_dtype(call))
