"""The three differentiable steps of expert parallelism.

A rank without rows builds the same graph and saves the same tensors as the others. So all ranks
make the same collectives in the backward pass, under checkpointing too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._adapter.collectives import all_to_all
from ._permute import add_rows, add_rows_backward, sort_rows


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


def _last(grad: Tensor | None, *sources: Any) -> Any:
    """`once_differentiable` would lose the term where only a saved tensor needs a gradient."""
    is_recorded = grad is not None and torch.is_grad_enabled()
    return _NoSecondDerivative.apply(grad, *sources) if is_recorded else grad


class Spread(torch.autograd.Function):
    """`sort_rows`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keys: Tensor, count: int, size: int) -> Any:
        rows, slots, taken = sort_rows(tokens, keys, count, size)
        ctx.save_for_backward(slots)
        ctx.mark_non_differentiable(slots, taken)
        ctx.count = count
        return rows, slots, taken

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        with torch.no_grad():
            sums = add_rows(grad, ctx.saved_tensors[0], ctx.count, None)
        return _last(sums, grad), None, None, None


class Collect(torch.autograd.Function):
    """`add_rows`. Unused `probs` still tie a rank whose rows are cut off to `dispatch`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, order: Any, probs: Any, weighs: bool, learns: bool
    ) -> Tensor:
        slots, taken, ctx.count = order
        ctx.top_k, ctx.length = slots.shape[1], rows.shape[0]
        probs = probs if weighs else None
        ctx.save_for_backward(taken, probs, rows if weighs and learns else None)
        return add_rows(rows, slots, ctx.count, probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        taken, probs, rows = ctx.saved_tensors
        with torch.no_grad():
            sizes = ctx.count, ctx.top_k, ctx.length
            grad_rows, grad_probs = add_rows_backward(grad, taken, probs, rows, *sizes)
        if rows is None:
            return _last(grad_rows, grad, probs), None, None, None, None
        return _last(grad_rows, grad, probs), None, _last(grad_probs, grad, rows), None, None


class Exchange(torch.autograd.Function):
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
        return None, None, None, *(_last(grad, *grads) for grad in [*back, None][:2])
