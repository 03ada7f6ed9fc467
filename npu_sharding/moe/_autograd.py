"""The three differentiable steps of expert parallelism.

A rank without rows builds the same graph and saves the same tensors as the others. So all ranks
make the same collectives in the backward pass, under checkpointing too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._adapter.collectives import all_to_all
from ._permute import permute, unpermute, unpermute_backward


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to what they depend on, so that a second derivative raises."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise NotImplementedError(
            "moe.dispatch and moe.combine have no second derivative. Detach the gradients that "
            "passed through them."
        )


def _forbid_second_derivative(grad: Tensor | None, *sources: Any) -> Any:
    """`once_differentiable` would lose the term where only a saved tensor needs a gradient."""
    is_recorded = grad is not None and torch.is_grad_enabled()
    return _NoSecondDerivative.apply(grad, *sources) if is_recorded else grad


class Permute(torch.autograd.Function):
    """`permute`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keys: Tensor, count: int, size: int) -> Any:
        rows, slot_to_row, row_to_slot = permute(tokens, keys, count, size)
        ctx.save_for_backward(slot_to_row)
        ctx.mark_non_differentiable(slot_to_row, row_to_slot)
        ctx.count = count
        return rows, slot_to_row, row_to_slot

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        with torch.no_grad():
            sums = unpermute(grad, ctx.saved_tensors[0], ctx.count, None)
        return _forbid_second_derivative(sums, grad), None, None, None


class Unpermute(torch.autograd.Function):
    """`unpermute`. Unused `probs` still tie a rank whose rows are cut off to `dispatch`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, order: Any, probs: Any, weighs: bool, learns: bool
    ) -> Tensor:
        slot_to_row, row_to_slot, ctx.count = order
        ctx.top_k, ctx.length = slot_to_row.shape[1], rows.shape[0]
        probs = probs if weighs else None
        ctx.save_for_backward(row_to_slot, probs, rows if weighs and learns else None)
        return unpermute(rows, slot_to_row, ctx.count, probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        row_to_slot, probs, rows = ctx.saved_tensors
        with torch.no_grad():
            sizes = ctx.count, ctx.top_k, ctx.length
            grad_rows, grad_probs = unpermute_backward(grad, row_to_slot, probs, rows, *sizes)
        if rows is None:
            return _forbid_second_derivative(grad_rows, grad, probs), None, None, None, None
        return (
            _forbid_second_derivative(grad_rows, grad, probs),
            None,
            _forbid_second_derivative(grad_probs, grad, rows),
            None,
            None,
        )


class AllToAll(torch.autograd.Function):
    """All-to-all of rows, and of probs if given. One node keeps their backward order fixed."""

    @staticmethod
    def forward(ctx: Any, mesh: Any, receive: Any, send: Any, rows: Tensor, probs: Any) -> Any:
        tensors = [rows] if probs is None else [rows, probs]
        ctx.way_back, ctx.needed = (send, receive, mesh), [t.requires_grad for t in tensors]
        return tuple(all_to_all(tensor, receive, send, mesh) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        with torch.no_grad():
            pairs = zip(grads, ctx.needed, strict=True)
            back = [all_to_all(grad, *ctx.way_back) if needed else None for grad, needed in pairs]
        return (
            None,
            None,
            None,
            *(_forbid_second_derivative(grad, *grads) for grad in [*back, None][:2]),
        )
