"""The reference and the derivative of grouped matmul. `call` holds the op's arguments by name."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_sharding.library import transposable

from ._common import DTYPES, floats, like, wide
from ._device.workarounds import inner_product
from ._schemas import grouped_matmul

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


def uncovered(call: Call) -> str | None:
    """Name the first argument that asks for more than a plain product."""
    if not all(
        t.dtype.is_floating_point and t.dtype.itemsize > 1 for t in call["x"] + call["weight"]
    ):
        return "x"
    if call["group_list_type"] == 2:
        return "group_list_type"
    if (
        call["output_dtype"] is not None
        and call["x"]
        and DTYPES.get(call["output_dtype"], call["output_dtype"]) != call["x"][0].dtype
    ):
        return "output_dtype"
    return next((k for k, v in call.items() if k not in (*_PLAIN, "output_dtype") and v), None)


def has_one_output(call: Call) -> bool:
    return call["split_item"] in (2, 3)


def _groups_inner_dim(call: Call) -> bool:
    return bool(call["group_type"] == 2 and "tuning_config" in call)  # .List ignores the type


def output_shapes(call: Call) -> list[list[int]]:
    """Raise ValueError for a call that the device would refuse too."""
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if not x or not weight or any(t.dtype != x[0].dtype for t in (*x, *weight)):
        raise ValueError("'x' and 'weight' must be lists of tensors of one dtype.")
    floats("x")(x=x[0])
    if "tuning_config" in call and call["group_type"] not in (-1, 0, 2):
        raise ValueError(
            f"'group_type' is {call['group_type']}. Pass 0 (rows), 2 (inner dim) or -1."
        )
    if any(
        w.ndim < 2 or w.shape[-2] != x[min(i, len(x) - 1)].shape[-1] for i, w in enumerate(weight)
    ):
        raise ValueError(
            f"'x' is {[list(t.shape) for t in x]} and 'weight' {[list(t.shape) for t in weight]}. "
            "Pass [M, K] with [G, K, N] or [K, N]."
        )
    count = None if groups is None else len(groups) if isinstance(groups, list) else groups.shape[0]
    if (
        count is not None
        and not isinstance(groups, list)
        and (groups.ndim != 1 or groups.dtype != torch.int64)
    ):
        raise ValueError("'group_list' must be 1-D and int64. Cast it.")
    if _groups_inner_dim(call):
        if (
            count is None
            or len(x) != 1
            or weight[0].ndim != 2
            or call["bias"]
            or not has_one_output(call)
        ):
            raise ValueError(
                "group_type=2 takes one 'x', one 2-D 'weight', a 'group_list' and split_item=2."
            )
        return [[count, x[0].shape[0], weight[0].shape[1]]]
    wanted = weight[0].shape[0] if weight[0].ndim == 3 else len(weight)
    given = len(x) if len(x) > 1 or count is None else count
    if given != wanted:
        raise ValueError(
            f"'weight' has {wanted} groups, but 'x' or 'group_list' has {given}. Make them agree."
        )
    if has_one_output(call):
        return [[sum(t.shape[0] for t in x), weight[0].shape[-1]]]
    if len(x) == len(weight) and weight[0].ndim == 2:
        return [[*a.shape[:-1], b.shape[-1]] for a, b in zip(x, weight, strict=True)]
    if isinstance(groups, list):
        return [
            [b - a, w.shape[-1]] for (a, b), w in zip(pairwise([0, *groups]), weight, strict=True)
        ]
    raise NotImplementedError("the reference of grouped matmul needs split_item=2 for this call.")


def _sizes(call: Call, total: int) -> list[int]:
    groups = call["group_list"]
    if groups is None:
        return [total]
    are_ends = isinstance(groups, list) or not call["group_list_type"] or not has_one_output(call)
    return group_sizes(groups, total, are_ends)


def group_sizes(groups: Tensor | list[int], total: int, are_ends: bool) -> list[int]:
    sizes = groups if isinstance(groups, list) else groups.tolist()
    if are_ends:
        sizes = [end - start for start, end in pairwise([0, *sizes])]
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise ValueError(
            f"'group_list' gives groups of {sizes}, which do not cover {total} rows. Pass "
            "cumulative ends, or sizes with group_list_type=1."
        )
    return sizes


def _each(tensors: list[Tensor], ndim: int) -> list[Tensor]:
    return list(tensors[0]) if tensors[0].ndim > ndim else tensors


def reference(**call: Any) -> list[Tensor]:
    """One matmul for each group. Padding them to one batched product is slower on uneven groups."""
    if name := uncovered(call):
        raise NotImplementedError(f"the reference of grouped matmul does not cover this '{name}'.")
    shapes, x, weight = output_shapes(call), call["x"], call["weight"]
    if _groups_inner_dim(call):
        sizes = _sizes(call, x[0].shape[1])
        y = x[0].new_empty(shapes[0])
        for a, b, out in zip(x[0].split(sizes, 1), weight[0].split(sizes), y, strict=True):
            torch.mm(a, b, out=out)
        return [y]
    rows = x if len(x) > 1 else x[0].split(_sizes(call, x[0].shape[0]))
    pairs = zip(rows, _each(weight, 2), strict=True)
    if call["bias"]:
        terms = zip(pairs, _each(call["bias"], 1), strict=True)
        products = [like(wide(a) @ wide(b) + bias, a) for (a, b), bias in terms]
    else:
        products = [a @ b for a, b in pairs]
    return [torch.cat(products)] if has_one_output(call) else products


def fake(**call: Any) -> list[Tensor]:
    return [call["x"][0].new_empty(shape) for shape in output_shapes(call)]


def derivative(
    grad_y: list[Any], x: list[Tensor], weight: list[Tensor], bias: Any, group_list: Any,
    split_item: int, group_type: int, group_list_type: int, scale: Any, antiquant_scale: Any,
    act_type: int,
) -> Any:  # fmt: skip
    if scale or antiquant_scale or act_type:
        raise NotImplementedError(
            "a quantised grouped matmul has no derivative. Detach its inputs."
        )
    needs_x, needs_weight = x[0].requires_grad, any(w.requires_grad for w in weight)
    grad_y, x, weight = ([*map(transposable, tensors)] for tensors in (grad_y, x, weight))
    if len(x) > 1 or split_item not in (2, 3) or not isinstance(group_list, Tensor):
        return _group_by_group(grad_y, x, weight, bias, group_list)
    groups: Call = {"group_list": group_list, "group_list_type": group_list_type or 0}

    def by_rows(a: Tensor, b: list[Tensor]) -> Tensor:
        return grouped_matmul([a.contiguous()], b, group_type=0, split_item=2, **groups)[0]

    grad = grad_y[0].contiguous()
    if group_type == 2:
        return {"x": [by_rows(weight[0], [grad.mT]).mT], "weight": [by_rows(x[0].mT, [grad])]}
    grads = {}
    if needs_x:
        grads["x"] = [by_rows(grad, [w.mT for w in weight])]
    if needs_weight:
        stacked = inner_product(x[0].mT, grad, **groups)
        grads["weight"] = [stacked] if weight[0].ndim == 3 else _each([stacked], 2)
    if bias:
        ones = grad.new_ones(grad.shape[0], 2, dtype=bias[0].dtype).mT  # one row is no transpose
        stacked = inner_product(ones, grad.to(ones.dtype), **groups).mean(1)
        grads["bias"] = [stacked] if bias[0].ndim == 2 else _each([stacked], 1)
    return grads


def _group_by_group(
    grad_y: list[Any], x: list[Tensor], weight: list[Tensor], bias: Any, ends: Any
) -> Any:
    """The gradients of a call whose groups are known on the host, by ordinary matmuls."""
    matrices = _each(weight, 2)
    rows = x if len(x) == len(matrices) else x[0].split([b - a for a, b in pairwise([0, *ends])])
    grads = grad_y if len(grad_y) == len(rows) else grad_y[0].split([len(a) for a in rows])
    dx, dweight, dbias = [], [], []
    for a, w, grad in zip(rows, matrices, grads, strict=True):
        grad = a.new_zeros(*a.shape[:-1], w.shape[1]) if grad is None else grad
        dx.append(grad @ w.mT)
        dweight.append(a.flatten(0, -2).mT @ grad.flatten(0, -2))
        dbias.append(wide(grad).flatten(0, -2).sum(0))
    return {
        "x": dx if len(dx) == len(x) else [torch.cat(dx)],
        "weight": dweight if weight[0].ndim == 2 else [torch.stack(dweight)],
        "bias": (dbias if bias[0].ndim == 1 else [torch.stack(dbias)]) if bias else None,
    }
