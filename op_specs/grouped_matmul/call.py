"""What a grouped matmul's shapes and scalars say. `call` holds the op's arguments by name."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._common import DTYPES, floats, is_float

Call = dict[str, Any]
_PLAIN = (
    "x",
    "weight",
    "bias",
    "group_list",
    "split_item",
    "group_type",
    "group_list_type",
    "tuning_config",
)


def is_quantised(call: Call) -> bool:
    """Such operands may be packed, and their groups pairs, so that no shape here applies."""
    operands = *call["x"], *call["weight"]
    return not all(is_float(t.dtype) for t in operands) or call["group_list_type"] == 2


def uncovered(call: Call) -> str | None:
    """Name the first argument that asks for more than a plain product."""
    if is_quantised(call):
        return "group_list_type" if call["group_list_type"] == 2 else "x"
    if (
        call["output_dtype"] is not None
        and call["x"]
        and DTYPES.get(call["output_dtype"], call["output_dtype"]) != call["x"][0].dtype
    ):
        return "output_dtype"
    return next((k for k, v in call.items() if k not in (*_PLAIN, "output_dtype") and v), None)


def has_one_output(call: Call) -> bool:
    return call["split_item"] in (2, 3)


def groups_inner_dim(call: Call) -> bool:
    return bool(call["group_type"] == 2 and "tuning_config" in call)  # .List ignores the type


def has_unequal_inner_dims(call: Call) -> bool:
    return any(t.shape[-1] != call["x"][0].shape[-1] for t in call["x"][1:])


def requires(**call: Any) -> None:
    """Raise ValueError for a call that the device would refuse too."""
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if not x or not weight:
        raise ValueError("'x' or 'weight' is an empty list. Pass at least one tensor in each.")
    if "tuning_config" in call and call["group_type"] not in (-1, 0, 2):
        raise ValueError(
            f"'group_type' is {call['group_type']}. Pass 0 (rows), 2 (inner dim) or -1."
        )
    if call["split_item"] not in (None, 0, 1, 2, 3):
        raise ValueError(f"'split_item' is {call['split_item']}. Pass 0 (a list) or 2 (one).")
    if not is_quantised(call):
        _require_operands(call)
        _require_groups(call)
        _require_bias(call)
        if isinstance(groups, (list, tuple)) and len(x) == 1:
            group_sizes(groups, x[0].shape[0], are_ends=True)


def _require_operands(call: Call) -> None:
    x, weight = call["x"], call["weight"]
    if any(t.dtype != x[0].dtype for t in (*x, *weight)):
        raise ValueError("'x' and 'weight' must be lists of tensors of one dtype.")
    takes_any_rank = call["group_list"] is None and not has_one_output(call)
    is_stacked = len(weight) == 1 and weight[0].ndim == 3
    fits = all(t.ndim == 2 or (takes_any_rank and t.ndim > 2) for t in x)
    fits = fits and (is_stacked or all(w.ndim == 2 for w in weight))
    pairs = zip_longest(x, weight, fillvalue=x[0] if len(x) == 1 else weight[0])
    fits = fits and all(a.shape[-1] == w.shape[-2] for a, w in pairs)
    if fits and has_one_output(call):
        fits = all(w.shape[-1] == weight[0].shape[-1] for w in weight)
    if not fits:
        raise ValueError(
            f"'x' is {[list(t.shape) for t in x]} and 'weight' {[list(t.shape) for t in weight]}. "
            "Pass [M, K] with [G, K, N] or [K, N]."
        )


def group_count(groups: Any) -> int:
    return len(groups) if isinstance(groups, (list, tuple)) else groups.shape[0]


def _require_groups(call: Call) -> None:
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if hasattr(groups, "dtype") and (groups.ndim != 1 or groups.dtype != torch.int64):
        raise ValueError("'group_list' must be 1-D and int64. Cast it.")
    if groups is not None and group_count(groups) == 0:
        raise ValueError("'group_list' is empty. Pass at least one group.")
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
    def rows(shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        is_stacked = len(shapes) == 1 and len(shapes[0]) == 2
        return [shapes[0][1:]] * shapes[0][0] if is_stacked else shapes

    if not call["bias"]:
        return
    for bias in call["bias"]:
        floats("bias")(bias=bias)
    given = [tuple(bias.shape) for bias in call["bias"]]
    wanted = [(*w.shape[:-2], w.shape[-1]) for w in call["weight"]]
    if rows(given) != rows(wanted):
        raise ValueError(f"'bias' is {[*map(list, given)]}. Pass {[*map(list, wanted)]}.")


def sizes_of(call: Call, total: int) -> list[int]:
    """Return the size of each group of the one `x`, whose grouped dim is `total` long."""
    groups = call["group_list"]
    if groups is None:
        return [total]
    are_ends = isinstance(groups, list) or not call["group_list_type"] or not has_one_output(call)
    return group_sizes(groups, total, are_ends)


def group_sizes(groups: Tensor | Sequence[int], total: int, are_ends: bool) -> list[int]:
    sizes = groups.tolist() if isinstance(groups, Tensor) else list(groups)
    if are_ends:
        sizes = [end - start for start, end in pairwise([0, *sizes])]
    if sum(sizes) > total or min(sizes, default=0) < 0:
        raise ValueError(
            f"'group_list' gives groups of {sizes}, which do not fit in {total} rows. Pass "
            "cumulative ends, or sizes with group_list_type=1."
        )
    return sizes
