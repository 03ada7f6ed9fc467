"""The reference and the fake kernel of grouped matmul. `call` holds the op's arguments by name.

The groups may end before the rows do. The padding rows after them give zeros.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._common import Call, round_like, upcast
from ..quant_matmul.operands import product_shape
from .call import (
    group_count,
    group_sizes,
    group_sizes_of,
    groups_inner_dim,
    has_one_output,
    is_quantised,
    operands_of,
    require_valid_call,
    result_dtype,
    scaling_in,
    uncovered_argument,
)
from .quantised import inner_products, row_products


def reference(**call: Any) -> list[Tensor]:
    """One matmul for each group. Padding them to one batched product is slower on uneven groups."""
    require_valid_call(**call)
    if name := uncovered_argument(call):
        raise NotImplementedError(f"the reference of grouped matmul does not cover this '{name}'.")
    if is_quantised(call):
        return [_quantised_product(call).to(result_dtype(call))]
    shapes = _output_shapes(call)
    x, weight = call["x"], call["weight"]
    if groups_inner_dim(call):
        sizes = group_sizes_of(call, x[0].shape[1])
        y = x[0].new_empty(shapes[0])
        lefts, rights = split_groups(x[0], sizes, dim=1), split_groups(weight[0], sizes)
        for left, right, out in zip(lefts, rights, y, strict=True):
            torch.mm(left, right, out=out)
        return [y]

    groups = x if len(x) > 1 else split_groups(x[0], group_sizes_of(call, x[0].shape[0]))
    matrices = unstack(weight, ndim=2)
    if call["bias"]:
        products = [
            round_like(upcast(rows) @ upcast(matrix) + bias, rows)
            for rows, matrix, bias in zip(groups, matrices, unstack(call["bias"], 1), strict=True)
        ]
    else:
        products = [rows @ matrix for rows, matrix in zip(groups, matrices, strict=True)]
    return [cat_groups(products, shapes[0][0])] if has_one_output(call) else products


def _quantised_product(call: Call) -> Tensor:
    x, weight = operands_of(call)
    rows, inner = x.values.shape
    if groups_inner_dim(call):
        return inner_products(x, weight, scaling_in(call), group_sizes_of(call, inner))
    bias = call["bias"][0] if call["bias"] else None
    products = row_products(x, weight, scaling_in(call), group_sizes_of(call, rows), bias)
    return cat_groups(products, rows)


def fake(**call: Any) -> list[Tensor]:
    require_valid_call(**call)
    x = call["x"][0]
    if not is_quantised(call):
        return [x.new_empty(shape) for shape in _output_shapes(call)]
    if name := uncovered_argument(call):
        raise NotImplementedError(f"the reference of grouped matmul does not cover this '{name}'.")
    shape = product_shape(*operands_of(call))[-2:]
    if groups_inner_dim(call):
        shape = [group_count(call["group_list"]), *shape]
    return [x.new_empty(shape, dtype=result_dtype(call))]


def _output_shapes(call: Call) -> list[list[int]]:
    x, weight, groups = call["x"], call["weight"], call["group_list"]
    if groups_inner_dim(call):
        return [[group_count(groups), x[0].shape[0], weight[0].shape[1]]]
    if has_one_output(call):
        return [[sum(t.shape[0] for t in x), weight[0].shape[-1]]]
    if isinstance(groups, list) and len(x) == 1:
        sizes = group_sizes(groups, x[0].shape[0], are_ends=True)
        return [[size, w.shape[-1]] for size, w in zip(sizes, unstack(weight, 2), strict=True)]
    if len(x) == len(weight) and weight[0].ndim == 2:
        return [[*a.shape[:-1], b.shape[-1]] for a, b in zip(x, weight, strict=True)]
    raise NotImplementedError("the reference of grouped matmul needs split_item=2 for this call.")


def split_groups(tensor: Tensor, sizes: list[int], dim: int = 0) -> tuple[Tensor, ...]:
    """The rows after the last group are padding, and are left out."""
    return tensor.split([*sizes, tensor.shape[dim] - sum(sizes)], dim)[:-1]


def cat_groups(groups: list[Tensor], rows: int) -> Tensor:
    """Return the groups' rows, then zeros up to `rows`."""
    padding = rows - sum(group.shape[0] for group in groups)
    if padding:
        groups = [*groups, groups[0].new_zeros(padding, groups[0].shape[1])]
    return torch.cat(groups)


def unstack(tensors: list[Tensor], ndim: int) -> list[Tensor]:
    """Return a tensor of `ndim` dims for each group, also from a list of one stacked tensor."""
    if tensors[0].ndim == ndim:
        return tensors
    (stacked,) = tensors
    if not isinstance(stacked, DTensor):
        return list(stacked)
    # DTensor has no `unbind` before torch 2.10, and in 2.7 no `split` of a `Partial`.
    return [stacked[group : group + 1].squeeze(0) for group in range(len(stacked))]
