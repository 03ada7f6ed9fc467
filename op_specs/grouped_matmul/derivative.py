"""The derivative of grouped matmul, which torch_npu lacks. Padding rows get a gradient of zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from npu_sharding import spec
from npu_sharding.library import helper_op, transposable

from .._common import Gradients, upcast
from .call import group_sizes
from .formula import cat_groups, split_groups, unstack
from .spec import grouped_matmul, grouped_matmul_by_list, inner_product


@grouped_matmul_by_list.missing_derivative
@grouped_matmul.missing_derivative
def _derivative(
    grad_y: list[Tensor],
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    group_list: Tensor | list[int] | None,
    split_item: int,
    group_type: int,
    group_list_type: int | None,
    scale: list[Tensor] | None,
    antiquant_scale: list[Tensor] | None,
    act_type: int,
    x_needs_grad: bool,
    weight_needs_grad: bool,
    bias_needs_grad: bool,
) -> Gradients:
    if scale or antiquant_scale or act_type:
        raise NotImplementedError(
            "a quantised grouped matmul has no derivative. Detach its inputs."
        )
    grad_y = [transposable(tensor) for tensor in grad_y]
    x = [transposable(tensor) for tensor in x]
    weight = [transposable(tensor) for tensor in weight]
    has_stacked_rows = len(x) == 1 and split_item in (2, 3)
    if has_stacked_rows and isinstance(group_list, list) and isinstance(x[0], DTensor):
        # The specs take every placement, which DTensor's own split, matmul and cat do not.
        # `.List` always takes the ends of groups of rows, whatever the other two arguments say.
        group_list = torch.tensor(group_list, device=x[0].device)
        group_type, group_list_type = 0, 0
    if not has_stacked_rows or not isinstance(group_list, Tensor):
        needs_grad = x_needs_grad, weight_needs_grad, bias_needs_grad
        return _group_by_group(grad_y, x, weight, bias, group_list, *needs_grad)

    groups = group_list, group_list_type or 0
    grad = grad_y[0].contiguous()
    grads = {}
    if group_type == 2:
        if x_needs_grad:
            grads["x"] = [_row_product(weight[0], [grad.mT], *groups).mT]
        if weight_needs_grad:
            grads["weight"] = [_row_product(x[0].mT, [grad], *groups)]
        return grads
    if x_needs_grad:
        grads["x"] = [_row_product(grad, [w.mT for w in weight], *groups)]
    if weight_needs_grad:
        stacked = inner_product(x[0].mT, grad, *groups)
        grads["weight"] = [stacked] if weight[0].ndim == 3 else unstack([stacked], 2)
    if bias and bias_needs_grad:
        # Ones times the gradient add up each group's rows. A single row of ones would not count as
        # the transposed view that the chips want, so there are two.
        ones = grad.new_ones(grad.shape[0], 2, dtype=bias[0].dtype).mT
        stacked = inner_product(ones, grad.to(ones.dtype), *groups).mean(1)
        grads["bias"] = [stacked] if bias[0].ndim == 2 else unstack([stacked], 1)
    return grads


def _row_product(
    rows: Tensor, matrices: list[Tensor], group_list: Tensor, group_list_type: int
) -> Tensor:
    """Multiply each group of rows by its matrix."""
    (product,) = grouped_matmul(
        [rows.contiguous()],
        matrices,
        group_list=group_list,
        group_list_type=group_list_type,
        group_type=0,
        split_item=2,
    )
    return _zero_padding_rows(product, group_list, group_list_type)


def _group_by_group(
    grad_y: Sequence[Tensor | None],
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    ends: Tensor | list[int] | None,
    x_needs_grad: bool,
    weight_needs_grad: bool,
    bias_needs_grad: bool,
) -> Gradients:
    """The gradients of a call whose groups are known on the host, by ordinary matmuls."""
    matrices = unstack(weight, 2)
    groups: Sequence[Tensor] = x
    if len(x) == 1 and ends is not None:
        groups = split_groups(x[0], group_sizes(ends, x[0].shape[0], are_ends=True))
    if len(grad_y) == 1:
        assert grad_y[0] is not None  # autograd calls this with at least one gradient
        grad_y = split_groups(grad_y[0], [len(rows) for rows in groups])

    grad_x, grad_weight, grad_bias = [], [], []
    for rows, matrix, grad in zip(groups, matrices, grad_y, strict=True):
        if grad is None:
            grad = rows.new_zeros(*rows.shape[:-1], matrix.shape[1])
        if x_needs_grad:
            grad_x.append(grad @ matrix.mT)
        if weight_needs_grad:
            grad_weight.append(rows.flatten(0, -2).mT @ grad.flatten(0, -2))
        if bias_needs_grad:
            grad_bias.append(upcast(grad).flatten(0, -2).sum(0))

    grads = {}
    if x_needs_grad:
        grads["x"] = grad_x if groups is x else [cat_groups(grad_x, x[0].shape[0])]
    if weight_needs_grad:
        grads["weight"] = grad_weight if weight[0].ndim == 2 else [torch.stack(grad_weight)]
    if bias and bias_needs_grad:
        grads["bias"] = grad_bias if bias[0].ndim == 1 else [torch.stack(grad_bias)]
    return grads


# The way around the rows that the chips leave unwritten


def _zero_padding_rows(rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    """The chips do not write a product's rows after the last group. As a gradient, that stale
    memory would reach whatever made those rows."""
    if isinstance(rows, DTensor):
        return _zero_padding_op(rows, group_list, group_list_type)
    return _zero_local_padding_rows(rows, group_list, group_list_type)


def _zero_local_padding_rows(rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    end = group_list.sum() if group_list_type else group_list[-1]
    numbers = rows.new_ones(rows.shape[0], 1, dtype=torch.int32).cumsum(0, dtype=torch.int32)
    return rows.masked_fill(numbers > end, 0)


def _save_groups(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    _, group_list, ctx.group_list_type = inputs
    ctx.save_for_backward(group_list)


def _zero_padding_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (group_list,) = ctx.saved_tensors
    return _zero_padding_rows(grad, group_list, ctx.group_list_type), None, None


# An op with a spec, since older versions of torch gather a strided `group_list` in the wrong order.
_zero_padding_op = helper_op(
    "zero_padding_rows(Tensor rows, Tensor group_list, SymInt group_list_type) -> Tensor",
    _zero_local_padding_rows,
    backward=_zero_padding_backward,
    setup_context=_save_groups,
)
spec(
    _zero_padding_op,
    "rows: m n, group_list: g -> y: m n",
    split="n",
    linear="rows",
    plain="group_list",
    samples=lambda: [(torch.randn(5, 4), torch.tensor([1, 3]), 0)],
)
