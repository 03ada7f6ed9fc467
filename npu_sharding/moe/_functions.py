"""The three differentiable steps of expert parallelism.

A rank without rows calls no kernel, but builds the same graph and saves the same tensors as the
others. So all ranks make the same collectives in the backward pass, under checkpointing too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._adapter.collectives import all_to_all
from ..op_specs.moe_permute import permute
from ..op_specs.moe_unpermute import kept_rows_grad, unpermute


def _add_rows(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    if rows.numel() == 0:
        return rows.new_zeros(weights.shape[0], rows.shape[1])
    return unpermute(rows.contiguous(), slots, weights)


class Spread(torch.autograd.Function):
    """Sort the slots by `keys`, and copy out the tokens of the first `count`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count == 0:
            rows, slots = tokens.new_empty(0, tokens.shape[1]), keys.new_empty(0)
        else:
            rows, slots = permute(tokens, keys, count)
        ctx.save_for_backward(slots)
        ctx.mark_non_differentiable(slots)
        ctx.shape = keys.shape
        return rows, slots

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor, None, None]:
        return _add_rows(grad, ctx.saved_tensors[0], grad.new_ones(ctx.shape)), None, None


class Collect(torch.autograd.Function):
    """Undo `Spread`: each token gets the weighted sum of its rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, slots, weights)
        return _add_rows(rows, slots, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        rows, slots, weights = ctx.saved_tensors
        if rows.numel() == 0:
            return torch.zeros_like(rows), None, torch.zeros_like(weights)
        grad_rows, grad_weights = kept_rows_grad(rows, grad, slots, weights)
        return grad_rows, None, grad_weights


class Sum(torch.autograd.Function):
    """`Collect` with weights of one, which need not keep the rows for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, slots: Tensor, sources: Tensor, shape: torch.Size
    ) -> Tensor:
        ctx.save_for_backward(sources)
        return _add_rows(rows, slots, rows.new_ones(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None, None


class Exchange(torch.autograd.Function):
    """All-to-all of several tensors. One node for all keeps their backward order fixed."""

    @staticmethod
    def forward(ctx: Any, mesh: Any, receive: list[int], send: list[int], *tensors: Tensor) -> Any:
        ctx.way_back = send, receive, mesh
        return tuple(all_to_all(tensor, receive, send, mesh) for tensor in tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        pairs = zip(grads, ctx.needs_input_grad[3:], strict=True)
        return (
            None,
            None,
            None,
            *(all_to_all(g, *ctx.way_back) if needed else None for g, needed in pairs),
        )
