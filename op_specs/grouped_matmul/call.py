"""What a grouped matmul's shapes and scalars say, and which calls are valid.

`call` holds the op's arguments by name, with tensors or with `TensorInfo`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._common import DTYPES, Call, TensorLike, is_float, require_floats
from ..quant_matmul.formula import require_bias_fits
from ..quant_matmul.operands import Operand, Scaling, dtype_named, has_other_formats, product_shape
from .quantised import inner_scaling, row_scaling

#: The arguments that the spec and the reference understand. Any other must be left unset.
_COVERED = (
    "x",
    "weight",
    "bias",
    "group_list",
    "split_item",
    "group_type",
    "group_list_type",
    "tuning_config",
    "output_dtype",
)
#: In a quantised call, they understand these too. An older torch_npu lacks the dtypes.
_COVERED_IF_QUANTISED = (
    *_COVERED,
    "scale",
    "per_token_scale",
    "x_dtype",
    "weight_dtype",
    "scale_dtype",
    "per_token_scale_dtype",
)


def is_quantised(call: Call) -> bool:
    """Then an operand may be packed, or `group_list` hold pairs, and no shape here applies."""
    operands = *call["x"], *call["weight"]
    return not all(is_float(t.dtype) for t in operands) or call["group_list_type"] == 2


def uncovered_argument(call: Call) -> str | None:
    """Name the first argument that asks for more than a product, its scales and a bias."""
    if is_quantised(call):
        return _uncovered_in_quantised(call)
    output_dtype = DTYPES.get(call["output_dtype"], call["output_dtype"])
    if output_dtype is not None and call["x"] and output_dtype != call["x"][0].dtype:
        return "output_dtype"
    for name, value in call.items():
        if name not in _COVERED and value:
            return name
    return None


def _uncovered_in_quantised(call: Call) -> str | None:
    """Covered are one `x` and one `weight`, both quantised, with a scale and one float result."""
    if call["group_list_type"] == 2:
        return "group_list_type"
    for name in ("x", "weight"):
        if len(call[name]) != 1 or call[name][0].dtype.itemsize != 1:
            return name
    for name, value in call.items():
        if name not in _COVERED_IF_QUANTISED and value:
            return name
    if not _reads_group_type(call) or call["group_list"] is None or call["group_type"] == -1:
        return "group_list"
    if not has_one_output(call):
        return "split_item"
    if not is_float(result_dtype(call)):
        return "output_dtype"
    if not call["scale"] or has_other_formats(*operands_of(call)):
        return "scale"
    return None


def is_covered_and_quantised(call: Call) -> bool:
    return is_quantised(call) and _uncovered_in_quantised(call) is None


def result_dtype(call: Call) -> torch.dtype:
    """For a quantised call. The dtypes that torch has no number for are stored as uint8."""
    if call["output_dtype"] is None:
        return call["x"][0].dtype
    return dtype_named(call["output_dtype"]) or torch.uint8


def operands_of(call: Call) -> tuple[Operand[Any], Operand[Any]]:
    """For a quantised call. `per_token_scale` belongs to `x`, and `scale` to `weight`."""
    x_scale = call["per_token_scale"][0] if call["per_token_scale"] else None
    x_dtypes = call.get("x_dtype"), call.get("per_token_scale_dtype")
    weight_dtypes = call.get("weight_dtype"), call.get("scale_dtype")
    x = Operand(call["x"][0], x_scale, *x_dtypes)
    return x, Operand(call["weight"][0], call["scale"][0], *weight_dtypes)


def scaling_in(call: Call) -> Scaling:
    """For a quantised call that is covered."""
    scaling = inner_scaling if groups_inner_dim(call) else row_scaling
    return scaling(*operands_of(call), group_count(call["group_list"]))


def has_one_output(call: Call) -> bool:
    return call["split_item"] in (2, 3)


def _reads_group_type(call: Call) -> bool:
    """The overload `.List` ignores `group_type`. It is the one without `tuning_config`."""
    return "tuning_config" in call


def groups_inner_dim(call: Call) -> bool:
    return bool(call["group_type"] == 2 and _reads_group_type(call))


def has_unequal_inner_dims(call: Call) -> bool:
    return any(t.shape[-1] != call["x"][0].shape[-1] for t in call["x"][1:])


def group_count(group_list: TensorLike | Sequence[int]) -> int:
    return len(group_list) if isinstance(group_list, Sequence) else group_list.shape[0]


def group_sizes_of(call: Call, total: int) -> list[int]:
    """Return the size of each group of the one `x`, whose grouped dim is `total` long."""
    groups = call["group_list"]
    if groups is None:
        return [total]
    are_ends = isinstance(groups, list) or not call["group_list_type"] or not has_one_output(call)
    return group_sizes(groups, total, are_ends)


def group_sizes(group_list: Tensor | Sequence[int], total: int, are_ends: bool) -> list[int]:
    sizes = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    if are_ends:
        sizes = [end - start for start, end in pairwise([0, *sizes])]
    if sum(sizes) > total or min(sizes, default=0) < 0:
        raise ValueError(
            f"'group_list' gives groups of {sizes}, which do not fit in {total} rows. Pass "
            "cumulative ends, or sizes with group_list_type=1."
        )
    return sizes


def require_valid_call(**call: Any) -> None:
    """The operands, their scales, `bias` and `group_list` agree in dtypes, shapes and groups."""
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if not x or not weight:
        raise ValueError("'x' or 'weight' is an empty list. Pass at least one tensor in each.")
    if _reads_group_type(call) and call["group_type"] not in (-1, 0, 2):
        raise ValueError(
            f"'group_type' is {call['group_type']}. Pass 0 (rows), 2 (inner dim) or -1."
        )
    if call["split_item"] not in (None, 0, 1, 2, 3):
        raise ValueError(f"'split_item' is {call['split_item']}. Pass 0 (a list) or 2 (one).")
    if is_quantised(call):
        if _uncovered_in_quantised(call) is None:
            _require_quantised(call)
        return
    _require_operands(call)
    _require_groups(call)
    _require_bias(call)
    if isinstance(groups, (list, tuple)) and len(x) == 1:
        group_sizes(groups, x[0].shape[0], are_ends=True)  # it raises if they do not fit


def _require_quantised(call: Call) -> None:
    _require_group_list(call["group_list"])
    for name in ("scale", "per_token_scale", "bias"):
        if len(call[name] or ()) > 1:
            raise ValueError(f"'{name}' has {len(call[name])} tensors. Stack them into one.")
    scaling = scaling_in(call)
    if not call["bias"]:
        return
    if groups_inner_dim(call):
        raise ValueError("group_type=2 takes no 'bias'. Pass None.")
    (bias,) = call["bias"]
    groups, _, columns = product_shape(*operands_of(call))
    if list(bias.shape) != [groups, columns]:
        raise ValueError(f"'bias' is {list(bias.shape)}. Pass {[groups, columns]}.")
    require_bias_fits(scaling, bias.dtype)


def _require_operands(call: Call) -> None:
    x, weight = call["x"], call["weight"]
    if any(t.dtype != x[0].dtype for t in (*x, *weight)):
        raise ValueError("'x' and 'weight' must be lists of tensors of one dtype.")
    if not _shapes_fit(call):
        raise ValueError(
            f"'x' is {[list(t.shape) for t in x]} and 'weight' {[list(t.shape) for t in weight]}. "
            "Pass [M, K] with [G, K, N] or [K, N]."
        )


def _shapes_fit(call: Call) -> bool:
    x, weight = call["x"], call["weight"]
    takes_batch_dims = call["group_list"] is None and not has_one_output(call)
    if not all(t.ndim == 2 or (takes_batch_dims and t.ndim > 2) for t in x):
        return False
    is_stacked = len(weight) == 1 and weight[0].ndim == 3
    if not is_stacked and any(w.ndim != 2 for w in weight):
        return False
    pairs = zip_longest(x, weight, fillvalue=x[0] if len(x) == 1 else weight[0])
    if any(a.shape[-1] != w.shape[-2] for a, w in pairs):
        return False
    return not has_one_output(call) or all(w.shape[-1] == weight[0].shape[-1] for w in weight)


def _require_group_list(groups: TensorLike | Sequence[int]) -> None:
    if not isinstance(groups, Sequence) and (groups.ndim != 1 or groups.dtype != torch.int64):
        raise ValueError("'group_list' must be 1-D and int64. Cast it.")
    if group_count(groups) == 0:
        raise ValueError("'group_list' is empty. Pass at least one group.")


def _require_groups(call: Call) -> None:
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if groups is not None:
        _require_group_list(groups)
    if groups_inner_dim(call):
        has_one_pair = len(x) == len(weight) == 1 and weight[0].ndim == 2
        if groups is None or call["bias"] or not (has_one_pair and has_one_output(call)):
            raise ValueError(
                "group_type=2 takes one 'x', one 2-D 'weight', a 'group_list' and split_item=2."
            )
        return
    wanted = weight[0].shape[0] if weight[0].ndim == 3 else len(weight)
    given = len(x) if len(x) > 1 or groups is None else group_count(groups)
    if given != wanted:
        raise ValueError(
            f"'weight' has {wanted} groups, but 'x' or 'group_list' has {given}. Make them agree."
        )


def _require_bias(call: Call) -> None:
    def for_each_group(shapes: list[list[int]]) -> list[list[int]]:
        """Take one stacked [G, N] as G shapes of [N]."""
        is_stacked = len(shapes) == 1 and len(shapes[0]) == 2
        return [shapes[0][1:]] * shapes[0][0] if is_stacked else shapes

    if not call["bias"]:
        return
    for bias in call["bias"]:
        require_floats(bias=bias)
    given = [list(bias.shape) for bias in call["bias"]]
    wanted = [[*w.shape[:-2], w.shape[-1]] for w in call["weight"]]
    if for_each_group(given) != for_each_group(wanted):
        raise ValueError(f"'bias' is {given}. Pass {wanted}.")
