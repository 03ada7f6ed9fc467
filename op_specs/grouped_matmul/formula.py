"""The reference and the derivative of grouped matmul. `call` holds the op's arguments by name.

The groups may end before the rows do. The padding rows after them give zeros, and get no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_sharding.library import transposable

from .._common import round_like, upcast
from .._device.workarounds import inner_product, zero_padding_rows
from .._schemas import grouped_matmul
from .call import (
    Call,
    group_count,
    group_sizes,
    groups_inner_dim,
    has_one_output,
    is_quantised,
    requires,
    sizes_of,
    uncovered,
)


def _output_shapes(call: Call) -> list[list[int]]:
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if groups_inner_dim(call):
        return [[group_count(groups), x[0].shape[0], weight[0].shape[1]]]
    if has_one_output(call):
        return [[sum(t.shape[0] for t in x), weight[0].shape[-1]]]
    if isinstance(groups, list) and len(x) == 1:
        sizes = group_sizes(groups, x[0].shape[0], are_ends=True)
        return [[size, w.shape[-1]] for size, w in zip(sizes, _each(weight, 2), strict=True)]
    if len(x) == len(weight) and weight[0].ndim == 2:
        return [[*a.shape[:-1], b.shape[-1]] for a, b in zip(x, weight, strict=True)]
    raise NotImplementedError("the reference of grouped matmul needs split_item=2 for this call.")


def split_groups(tensor: Tensor, sizes: list[int], dim: int = 0) -> tuple[Tensor, ...]:
    """The rows after the last group are padding, and are left out."""
    return tensor.split([*sizes, tensor.shape[dim] - sum(sizes)], dim)[:-1]


def _joined(groups: list[Tensor], rows: int) -> Tensor:
    """Return the groups' rows, then zeros up to `rows`."""
    padding = rows - sum(group.shape[0] for group in groups)
    if padding:
        groups = [*groups, groups[0].new_zeros(padding, groups[0].shape[1])]
    return torch.cat(groups)


def _each(tensors: list[Tensor], ndim: int) -> list[Tensor]:
    return list(tensors[0]) if tensors[0].ndim > ndim else tensors


def reference(**call: Any) -> list[Tensor]:
    """One matmul for each group. Padding them to one batched product is slower on uneven groups."""
    requires(**call)
    if name := uncovered(call):
        raise NotImplementedError(f"the reference of grouped matmul does not cover this '{name}'.")
    shapes, x, weight = _output_shapes(call), call["x"], call["weight"]
    if groups_inner_dim(call):
        sizes = sizes_of(call, x[0].shape[1])
        y = x[0].new_empty(shapes[0])
        operands = split_groups(x[0], sizes, 1), split_groups(weight[0], sizes)
        for a, b, out in zip(*operands, y, strict=True):
            torch.mm(a, b, out=out)
        return [y]
    rows = x if len(x) > 1 else split_groups(x[0], sizes_of(call, x[0].shape[0]))
    pairs = zip(rows, _each(weight, 2), strict=True)
    if call["bias"]:
        terms = zip(pairs, _each(call["bias"], 1), strict=True)
        products = [round_like(upcast(a) @ upcast(b) + bias, a) for (a, b), bias in terms]
    else:
        products = [a @ b for a, b in pairs]
    return [_joined(products, shapes[0][0])] if has_one_output(call) else products


def fake(**call: Any) -> list[Tensor]:
    requires(**call)
    if is_quantised(call):
        raise NotImplementedError("the reference of grouped matmul does not cover quantisation.")
    return [call["x"][0].new_empty(shape) for shape in _output_shapes(call)]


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
        (product,) = grouped_matmul([a.contiguous()], b, group_type=0, split_item=2, **groups)
        return zero_padding_rows(product, **groups)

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
    rows: Sequence[Tensor] = x
    if len(x) == 1 and ends is not None:
        rows = split_groups(x[0], group_sizes(ends, x[0].shape[0], are_ends=True))
    grads = split_groups(grad_y[0], [len(a) for a in rows]) if len(grad_y) == 1 else grad_y
    dx, dweight, dbias = [], [], []
    for a, w, grad in zip(rows, matrices, grads, strict=True):
        grad = a.new_zeros(*a.shape[:-1], w.shape[1]) if grad is None else grad
        dx.append(grad @ w.mT)
        dweight.append(a.flatten(0, -2).mT @ grad.flatten(0, -2))
        dbias.append(upcast(grad).flatten(0, -2).sum(0))
    return {
        "x": dx if rows is x else [_joined(dx, x[0].shape[0])],
        "weight": dweight if weight[0].ndim == 2 else [torch.stack(dweight)],
        "bias": (dbias if bias[0].ndim == 1 else [torch.stack(dbias)]) if bias else None,
    }
