"""What a fused matmul's shapes and scalars say, and which calls are valid.

`call` holds an op's arguments by name, with tensors or with `TensorInfo`. The quantised twins have
arguments that the base ops lack, and an older torch_npu lacks some too.
"""

from __future__ import annotations

from typing import Any

import torch

from .._common import Call, TensorLike, is_float, require_floats
from ..quant.formats import FP4, INT8
from ..quant_matmul.operands import (
    Operand,
    Scaling,
    dtype_named,
    packed_dims,
    product_shape,
    scaling_of,
)

# What a call says


def operands_of(call: Call) -> tuple[Operand[Any], Operand[Any]]:
    x1 = Operand(call["input"], call["x1_scale"], call.get("x1_dtype"), call.get("x1_scale_dtype"))
    x2 = Operand(call["x2"], call["x2_scale"], call.get("x2_dtype"), call.get("x2_scale_dtype"))
    return x1, x2


def scaling_in(call: Call) -> Scaling | None:
    """Return None for floats. int8 has a scale for each column, and may have one for each row."""
    x1, x2 = operands_of(call)
    if is_float(x1.values.dtype):
        return None
    if x1.format == INT8:
        return Scaling.ROWS
    return scaling_of(x1, x2, call.get("group_sizes"))


def is_fp4(call: Call) -> bool:
    return scaling_in(call) is Scaling.MX and operands_of(call)[0].format in FP4


def sizes_of(call: Call) -> tuple[int, int, int]:
    """Return m, k and n, counted in values. fp4 has two in each byte."""
    (m, k), n = call["input"].shape, call["x2"].shape[1]
    if is_fp4(call):
        return m, 2 * k, product_shape(*operands_of(call))[1]
    return m, k, n


def result_dtype(call: Call) -> torch.dtype:
    if (code := call.get("y_dtype")) is not None:
        dtype = dtype_named(code)
        if dtype is None or not is_float(dtype):
            raise ValueError(f"'y_dtype' is {code}. Pass torch.bfloat16, float16 or float32.")
        return dtype
    if call["x2_scale"] is None:
        return call["input"].dtype
    if call["x2_scale"].dtype == torch.int64:
        return torch.float16
    return call.get("output_dtype") or torch.bfloat16


def has_bias_for_each_rank(call: Call) -> bool:
    return call["bias"] is not None and call["bias"].shape[0] != call["x2"].shape[1]


def has_scales_for_each_rank(call: Call) -> bool:
    x1_scale, x2_scale = call["x1_scale"], call["x2_scale"]
    if x1_scale is not None and x1_scale.shape[1] != 1:
        return True
    return x2_scale is not None and x2_scale.shape[0] != 1


# Which calls are valid


def require_valid_base_call(**call: Any) -> None:
    """The operands are 2-D floats of one dtype, or int8 with scales for their rows and columns."""
    _require_common(call)
    if is_float(call["input"].dtype):
        _require_float_operands(call)
    else:
        _require_int8_operands(call)
    # Only the scatter has each rank's own part of k, and so its own scales and bias.
    parts = {1, call["world_size"]} if "reduce_op" in call else {1}
    _require_rows_and_columns(call, sorted(parts))
    if not is_float(dtype := result_dtype(call)):
        raise ValueError(f"'output_dtype' is {dtype}. Pass torch.bfloat16 or torch.float16.")


def require_valid_quant_call(**call: Any) -> None:
    """The operands are 2-D floats of one dtype, or quantised, with scales that fit them."""
    _require_common(call)
    if call["quant_scale"] is not None or call["block_size"] != 0 or call["amax_output"]:
        raise ValueError(
            "no chip quantises the result. Leave out 'quant_scale', 'block_size' and 'amax_output'."
        )
    scaling = scaling_in(call)
    if scaling is not None and call["y_dtype"] is None:
        raise ValueError("the operands are quantised. Pass 'y_dtype', such as torch.bfloat16.")
    result_dtype(call)
    if scaling is None:
        _require_float_operands(call)
        _require_rows_and_columns(call, [1])
    elif operands_of(call)[0].format == INT8:
        _require_int8_operands(call)
        _require_rows_and_columns(call, [1])
    else:
        _require_8_or_4_bit_floats(call, scaling)


def _require_common(call: Call) -> None:
    world_size = call["world_size"]
    if world_size < 1:
        raise ValueError(f"'world_size' is {world_size}. Pass the number of ranks in 'hcom'.")
    for name in ("input", "x2"):
        if call[name].ndim != 2:
            raise ValueError(f"'{name}' is {list(call[name].shape)}. Flatten it to 2 dims.")
    require_floats(bias=call["bias"])
    if call.get("gather_index", 0) != 0:
        raise ValueError("the kernel gathers only 'input'. Pass gather_index=0.")
    if "reduce_op" in call:
        _require_sum(call["reduce_op"])
        if (rows := call["input"].shape[0]) % world_size != 0:
            raise ValueError(
                f"'input' has {rows} rows, and each of {world_size} ranks must get as many. "
                f"Pad it to a multiple of {world_size}."
            )


def _require_sum(reduce_op: str) -> None:
    if reduce_op != "sum":
        raise ValueError(f"'reduce_op' is {reduce_op!r}. Pass 'sum', and scale the result.")


def _require_one_dtype(left: TensorLike, right: TensorLike) -> None:
    if left.dtype != right.dtype:
        raise ValueError(f"the operands are {left.dtype} and {right.dtype}. Cast them to one.")


def _require_float_operands(call: Call) -> None:
    _require_one_dtype(call["input"], call["x2"])
    if call["x1_scale"] is not None or call["x2_scale"] is not None:
        raise ValueError(f"the operands are {call['input'].dtype}, and take no scales. Pass None.")


def _require_int8_operands(call: Call) -> None:
    x1, x2 = operands_of(call)
    if {x1.values.dtype, x2.values.dtype} != {torch.int8} or x2.format != INT8:
        raise ValueError(
            f"the operands are {x1.values.dtype} and {x2.values.dtype}. Pass two of int8, or two "
            "floats of one dtype. fp8 and fp4 are for the ops with 'quant' in their names."
        )
    if x2.scale is None:
        raise ValueError("the operands are int8. Pass 'x2_scale', of [1, n].")
    require_floats(x1_scale=x1.scale)
    if x2.scale.dtype != torch.int64:
        require_floats(x2_scale=x2.scale)


def _require_rows_and_columns(call: Call, parts: list[int]) -> None:
    """Check the shapes of the bias and of int8's scales, for one of these numbers of parts of k."""
    m, _, n = sizes_of(call)
    _require_shape(call, "bias", [[count * n] for count in parts])
    _require_shape(call, "x1_scale", [[m, count] for count in parts])
    _require_shape(call, "x2_scale", [[count, n] for count in parts])
    if any(call.get("group_sizes") or ()):
        raise ValueError("'group_sizes' is for scales in blocks, beside fp8 or fp4. Pass None.")


def _require_8_or_4_bit_floats(call: Call, scaling: Scaling) -> None:
    x1, x2 = operands_of(call)
    is_one_scale_each = x1.scale_shape == x2.scale_shape == [1]
    if not (is_one_scale_each or scaling in (Scaling.SQUARE_BLOCKS, Scaling.MX)):
        raise ValueError(
            f"the scales are {x1.scale_shape} and {x2.scale_shape}. Beside {x1.format.name}, pass "
            "two of [1], or scales for blocks of 128 by 128, or MX scales."
        )
    if x1.format in FP4 and packed_dims(x1, x2)[0] != -1:
        raise ValueError("'input' is fp4 that is packed along its rows. Quantise it along k.")
    _require_shape(call, "bias", [[sizes_of(call)[2]]])


def _require_shape(call: Call, name: str, shapes: list[list[int]]) -> None:
    if call[name] is not None and list(call[name].shape) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"'{name}' is {list(call[name].shape)}. Pass one of {wanted}.")


# The all-reduce

_SCALES_OF_ALL_REDUCE = (
    "antiquant_scale",
    "antiquant_offset",
    "dequant_scale",
    "pertoken_scale",
    "comm_quant_scale_1",
    "comm_quant_scale_2",
)


def quantised_all_reduce(x1: TensorLike, x2: TensorLike, **call: object) -> str | None:
    """The call has quantised operands or scales, which are for inference."""
    for name in _SCALES_OF_ALL_REDUCE:
        if call[name] is not None:
            return f"'{name}'"
    if not (is_float(x1.dtype) and is_float(x2.dtype)):
        return "quantised operands"
    return None


def require_valid_all_reduce(
    x1: TensorLike, x2: TensorLike, reduce_op: str, bias: TensorLike | None, x3: TensorLike | None
) -> None:
    """The tensors are floats, the operands have one dtype, and the ranks add their results."""
    _require_sum(reduce_op)
    _require_one_dtype(x1, x2)
    require_floats(x1=x1, bias=bias, x3=x3)
    if x1.ndim < 2:
        raise ValueError(f"'x1' is {list(x1.shape)}. Pass one of 2 or 3 dims.")
