"""The two quantised matmuls that add a weight's gradient in place: input += x1 @ x2.

`x1` is the transposed view of a layer's input or output gradient, so `k` counts tokens. The rows
`m` and the columns `n` split, with `input` placed to match. In `npu_add_quant_matmul_`, `k` splits
too if `input` is `Partial(sum)`. In `npu_add_quant_gmm_` the groups lie along `k`, which stays
whole, since `group_list` holds global positions along it.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from .._chips import ONLY_950, Limit, limits, only_on, passes
from .._common import Call, Samples, TensorLike, require_floats
from ..grouped_matmul.call import group_sizes as sizes_of_groups
from ..grouped_matmul.quantised import inner_products, require_inner_mx_or_vectors
from ..quant.formats import E4M3, FP4, HIFLOAT8
from .formula import scaled_product
from .operand_limits import (
    have_scales_transposed_alike,
    is_only_transposed,
    is_transposed,
    operand_limits,
)
from .operands import Operand, Scaling, scaling_of, with_ndims
from .samples import E8M0_CODE, HIFLOAT8_CODE, float_scale, mx_scale, quantised

_DTYPE_ARGUMENTS = (
    "int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None"
)
add_quant_matmul = declare(
    "npu_add_quant_matmul_(Tensor(a!) input, Tensor x1, Tensor x2, Tensor x2_scale, *,"
    f" Tensor? x1_scale=None, int[]? group_sizes=None, {_DTYPE_ARGUMENTS}) -> Tensor(a!)",
    "y",
)
add_quant_gmm = declare(
    "npu_add_quant_gmm_(Tensor(a!) input, Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list,"
    " *, Tensor? x1_scale=None, int? group_list_type=0, int[]? group_sizes=None,"
    f" {_DTYPE_ARGUMENTS}) -> Tensor(a!)",
    "y",
)

# The specs


def _operands_of(call: Call) -> tuple[Operand[Any], Operand[Any]]:
    x1 = Operand(call["x1"], call["x1_scale"], call["x1_dtype"], call["x1_scale_dtype"])
    return x1, Operand(call["x2"], call["x2_scale"], call["x2_dtype"], call["x2_scale_dtype"])


def _require_8_bit_matrices(call: Call, groups: list[int]) -> None:
    require_floats(input=call["input"])
    x1, x2 = _operands_of(call)
    if x1.values.ndim != 2 or x2.values.ndim != 2 or x1.format in FP4 or x1.scale is None:
        raise ValueError("'x1' and 'x2' must be 2-D and of 8 bits, and each have a scale.")
    wanted = [*groups, x1.values.shape[0], x2.values.shape[1]]
    if list(call["input"].shape) != wanted:
        raise ValueError(f"'input' is {list(call['input'].shape)}. View it as {wanted}.")


def _require_valid_matmul(**call: Any) -> None:
    """The operands are 8-bit matrices with MX or 1-D scales, and `input` fits their product."""
    _require_8_bit_matrices(call, groups=[])
    scaling = scaling_of(*_operands_of(call), call["group_sizes"])
    if scaling in (Scaling.BLOCKS, Scaling.SQUARE_BLOCKS):
        raise ValueError("the scales are floats in blocks. Pass MX scales, or 1-D ones.")


def _require_valid_gmm(group_list: TensorLike, **call: Any) -> None:
    """As for the ungrouped op, with 1-D int64 groups of ends or sizes, and no `group_sizes`."""
    if call["group_sizes"] is not None:
        raise ValueError("the device refuses any 'group_sizes'. Pass None.")
    if group_list.ndim != 1 or group_list.dtype != torch.int64 or group_list.numel() == 0:
        raise ValueError("'group_list' must be 1-D, int64 and not empty.")
    if call["group_list_type"] not in (None, 0, 1):
        raise ValueError("'group_list_type' must be 0 (cumulative ends) or 1 (sizes).")
    _require_8_bit_matrices(call, groups=[group_list.shape[0]])
    require_inner_mx_or_vectors(*_operands_of(call), group_list.shape[0])


def _has_mx_scales(x2_scale: TensorLike) -> bool:
    """The scales are e8m0."""
    return x2_scale.dtype.itemsize == 1


_MX = {"x1_scale_dtype": E8M0_CODE, "x2_scale_dtype": E8M0_CODE}
_HIFLOAT8 = {"x1_dtype": HIFLOAT8_CODE, "x2_dtype": HIFLOAT8_CODE}


def _matmul_samples() -> Samples:
    in_mx = {
        "input": torch.randn(4, 6),
        "x1": quantised(E4M3, 256, 4).mT,
        "x2": quantised(E4M3, 256, 6),
        "x1_scale": mx_scale(4, 4).transpose(0, 1),
        "x2_scale": mx_scale(4, 6),
        "group_sizes": [1, 1, 32],
    }
    return [in_mx | _MX]


def _gmm_samples() -> Samples:
    in_hifloat8 = {
        "input": torch.randn(3, 5, 6),
        "x1": quantised(HIFLOAT8, 7, 5).mT,
        "x2": quantised(HIFLOAT8, 7, 6),
        "x1_scale": float_scale(3),
        "x2_scale": float_scale(3, 6),
        "group_list": torch.tensor([2, 2, 7]),
    }
    return [in_hifloat8 | _HIFLOAT8]


add_quant_matmul.spec(
    [
        Form(
            "input: m n | sum k, x1: m k, x2: k n, x1_scale: m k/64 2, x2_scale: k/64 n 2"
            " -> y: m n | sum k",
            when=_has_mx_scales,
        ),
        Form(
            "input: m n | sum k, x1: m k, x2: k n, x1_scale: #m, x2_scale: #n -> y: m n | sum k",
        ),
    ],
    split="m n k",
    requires=_require_valid_matmul,
    samples=_matmul_samples,
)
add_quant_gmm.spec(
    [
        Form(
            "input: g m n, x1: m k, x2: k n, x1_scale: m s 2, x2_scale: s n 2, group_list: g"
            " -> y: g m n",
            when=_has_mx_scales,
        ),
        *(
            Form(
                f"input: g m n, x1: m k, x2: k n, x1_scale: {x1_scale}, x2_scale: {x2_scale},"
                " group_list: g -> y: g m n",
                when=with_ndims(x1_scale=len(x1_scale.split()), x2_scale=len(x2_scale.split())),
            )
            for x1_scale, x2_scale in product(("g", "g #m"), ("g", "g #n"))
        ),
    ],
    split="m n",
    plain="group_list",
    requires=_require_valid_gmm,
    samples=_gmm_samples,
)

# The formulas


@add_quant_matmul.formula
def _add(**call: Any) -> Tensor:
    x1, x2 = _operands_of(call)
    return call["input"].add_(scaled_product(x1, x2, scaling_of(x1, x2, call["group_sizes"])))


@add_quant_gmm.formula
def _add_by_groups(group_list: Tensor, group_list_type: int | None, **call: Any) -> Tensor:
    x1, x2 = _operands_of(call)
    sizes = sizes_of_groups(group_list, len(x2.values), are_ends=not group_list_type)
    scaling = Scaling.MX if x1.has_mx_scale else Scaling.ROWS
    return call["input"].add_(inner_products(x1, x2, scaling, sizes))


@add_quant_gmm.fake
@add_quant_matmul.fake
def _add_fake(input: Tensor) -> Tensor:
    return input


add_quant_matmul.no_derivative()
add_quant_gmm.no_derivative()

# The chips


def _is_valid(**call: Any) -> bool:
    return passes(_require_valid_gmm if "group_list" in call else _require_valid_matmul, call)


def _has_mxfp8_or_hifloat8(**call: object) -> bool:
    x1, _ = _operands_of(call)
    return x1.has_mx_scale or x1.format == HIFLOAT8


def _has_transposed_x1(x1: TensorLike, x2: TensorLike) -> bool:
    return is_transposed(x1) and not is_only_transposed(x2)


def _has_scales_transposed_alike(**call: object) -> bool:
    x1, x2 = _operands_of(call)
    return not x1.has_mx_scale or have_scales_transposed_alike((x1, x2))


only_on(ONLY_950, [add_quant_matmul, add_quant_gmm], "an unquantised matmul")
limits(
    [add_quant_matmul, add_quant_gmm],
    Limit("an fp32 input", lambda input: input.dtype == torch.float32, ONLY_950),
    *operand_limits(_operands_of),
    Limit("fp8 with MX scales, or hifloat8 with fp32 ones", _has_mxfp8_or_hifloat8, ONLY_950),
    Limit("a K above 0", lambda x1: x1.shape[1] > 0, ONLY_950),
    Limit("a transposed view as 'x1', and none as 'x2'", _has_transposed_x1, ONLY_950),
    Limit("each operand transposed as its scale is", _has_scales_transposed_alike, ONLY_950),
    when=_is_valid,
)
limits(
    add_quant_matmul,
    Limit(
        "one scale for each hifloat8 operand",
        lambda x1_scale, x2_scale: x1_scale.ndim > 1 or x1_scale.numel() == x2_scale.numel() == 1,
        ONLY_950,
    ),
    when=_is_valid,
)
limits(
    add_quant_gmm,
    Limit(
        "one scale for each group of a hifloat8 'x1'",
        lambda x1_scale: x1_scale.ndim != 2 or x1_scale.shape[1] == 1,
        ONLY_950,
    ),
    when=_is_valid,
)
