"""The three differentiable steps of expert parallelism: permute, all-to-all and unpermute.

A rank without rows builds the same autograd graph, and saves the same tensors, as the others. So
all ranks make the same collectives in the backward pass, under checkpointing too.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._adapter.collectives import all_to_all
from ._permute import Permutation, permute, unpermute, unpermute_backward


class Permute(torch.autograd.Function):
    """`permute`, with a gradient for the tokens."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, keys: Tensor, num_real_rows: int, num_rows: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, slot_to_row, row_to_slot = permute(tokens, keys, num_real_rows, num_rows)
        ctx.save_for_backward(slot_to_row)
        ctx.mark_non_differentiable(slot_to_row, row_to_slot)
        ctx.num_real_rows = num_real_rows
        return rows, slot_to_row, row_to_slot

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (slot_to_row,) = ctx.saved_tensors
        with torch.no_grad():
            grad_tokens = unpermute(grad, slot_to_row, ctx.num_real_rows, None)
        return _forbid_second_derivative(grad_tokens, grad), None, None, None


class Unpermute(torch.autograd.Function):
    """`unpermute`, with gradients for the rows and their probabilities.

    `row_probs` is an input even without `apply_probs`. A rank that skips its experts may pass rows
    that do not depend on `dispatch`. Its backward pass then reaches the all-to-all of `dispatch`
    through `row_probs`, and the other ranks do not wait for ever.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        permutation: Permutation,
        row_probs: Tensor | None,
        apply_probs: bool,
        probs_need_grad: bool,
    ) -> Tensor:
        slot_to_row, row_to_slot, num_real_rows = permutation
        ctx.num_real_rows = num_real_rows
        ctx.top_k = slot_to_row.shape[1]
        ctx.num_rows = rows.shape[0]
        applied_probs = row_probs if apply_probs else None
        # Only the gradient of the probabilities needs the rows.
        saved_rows = rows if apply_probs and probs_need_grad else None
        ctx.save_for_backward(row_to_slot, applied_probs, saved_rows)
        return unpermute(rows, slot_to_row, num_real_rows, applied_probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row_to_slot, row_probs, rows = ctx.saved_tensors
        with torch.no_grad():
            grad_rows, grad_probs = unpermute_backward(
                grad, row_to_slot, row_probs, rows, ctx.num_real_rows, ctx.top_k, ctx.num_rows
            )
        grad_rows = _forbid_second_derivative(grad_rows, grad, row_probs)
        if rows is None:
            return grad_rows, None, None, None, None
        grad_probs = _forbid_second_derivative(grad_probs, grad, rows)
        return grad_rows, None, grad_probs, None, None


class AllToAll(torch.autograd.Function):
    """Send rows, and their probabilities if given, to the ranks of `mesh`.

    Both go through one autograd node, so that all ranks send their gradients in the same order.
    `forward` takes no `*tensors`, which Dynamo binds wrongly when nothing needs a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        mesh: DeviceMesh,
        receive_counts: list[int],
        send_counts: list[int],
        rows: Tensor,
        probs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        tensors = [rows] if probs is None else [rows, probs]
        ctx.reverse_arguments = send_counts, receive_counts, mesh
        ctx.requires_grad_flags = [tensor.requires_grad for tensor in tensors]
        return tuple(all_to_all(tensor, receive_counts, send_counts, mesh) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads: list[Tensor | None] = [None, None]  # of the rows and the probabilities
        for index, grad in enumerate(grads):
            if ctx.requires_grad_flags[index]:
                with torch.no_grad():
                    received = all_to_all(grad, *ctx.reverse_arguments)
                input_grads[index] = _forbid_second_derivative(received, *grads)
        return None, None, None, *input_grads


def ensure_requires_grad(tensor: Tensor, any_rank_needs_grad: bool) -> Tensor:
    """If one rank needs a gradient, all must join the all-to-all that sends it."""
    if any_rank_needs_grad and not tensor.requires_grad:
        return tensor + tensor.new_zeros((), requires_grad=True)
    return tensor


def _forbid_second_derivative(grad: Tensor, *computed_from: Tensor | None) -> Tensor:
    """Under `create_graph=True`, make a backward pass through `grad` raise.

    torch's `once_differentiable` looks at the incoming gradients alone. Where only a saved tensor
    requires a gradient, it would drop that term of the second derivative with no error.
    """
    if torch.is_grad_enabled():
        return _NoSecondDerivative.apply(grad, *computed_from)
    return grad


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, *computed_from: Tensor | None) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError(
            "moe.dispatch and moe.combine have no second derivative. Detach the gradients that "
            "passed through them."
        )
