"""The `Collectives` of a body on real ranks: an op's, and the differentiable ones of a function."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ShardingError
from .._notation.signature import is_8_bit_float
from .._planning.neighbours import Hop, ShardOrder
from .._planning.plan import Plan
from .._planning.redistribution import Transfer, all_reduce_bytes
from .._runtime.collectives import depending_on
from . import collectives, hooks, internals, process_groups
from .collectives import MeshCollectives

_GRADIENT = "(a gradient)"
#: For each collective of a body: what the body does, and by which method of `Part`.
_IN_WORDS = {
    "all-reduce": ("all-reduces", "all_reduce"),
    "all-gather": ("gathers", "all_gather"),
    "shift": ("shifts", "shift"),
}
_Send = Callable[[Tensor], Tensor]


class BodyCollectives(MeshCollectives):
    """They tell the hooks of whatever the plan's bytes leave out."""

    def __init__(self, mesh: DeviceMesh, plan: Plan) -> None:
        super().__init__(mesh)
        self.plan, self.op_name = plan, plan.call.signature.name
        self._groups: dict[ShardOrder, ProcessGroup] = {}

    def announce(self, transfer: Transfer) -> None:
        if hooks.call_hooks and not self.plan.counts(transfer):
            hooks.report_transfer(self.op_name, transfer)

    def shift(self, rows: Tensor, hop: Hop) -> Tensor:
        return collectives.all_to_all(rows, hop.receive, hop.send, self.mesh, hop.mesh_dim)

    def group(self, order: ShardOrder) -> ProcessGroup:
        if hooks.call_hooks and order.mesh_dims:
            declared = {transfer.mesh_dim for transfer in self.plan.body_transfers()}
            hooks.report_group(self.op_name, is_counted=declared.issuperset(order.mesh_dims))
        if order not in self._groups:
            self._groups[order] = process_groups.group_of(self.mesh, order)
        return self._groups[order]


class DifferentiableCollectives:
    """Those of one call of a `sharded` function. `function_boundary.py` explains the token.

    Attributes:
        token: the latest one.
    """

    token: Tensor

    def __init__(self, plain: BodyCollectives) -> None:
        self._plain = plain

    def announce(self, transfer: Transfer) -> None:
        if self.token.requires_grad and internals.is_in_function_forward():
            does, method = _IN_WORDS[transfer.collective]
            raise ShardingError(
                f"{self._plain.op_name}: its body {does} inside an autograd.Function, where its "
                f"gradient is lost. Call part.{method} between such functions."
            )
        self._plain.announce(transfer)

    def group(self, order: ShardOrder) -> ProcessGroup:
        return self._plain.group(order)

    def may_need_gradient(self, tensor: Tensor) -> bool:
        """A rank with an empty shard may make a tensor from nothing, which on the other ranks
        requires a gradient. All of them must then take part in its backward pass."""
        has_empty_shards = bool(self._plain.plan.empty_shard_actions)
        return tensor.requires_grad or (has_empty_shards and tensor.is_floating_point())

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        if not (self.may_need_gradient(tensor) and torch.is_grad_enabled()):
            return self._plain.all_reduce(tensor.detach(), op, mesh_dim)
        self.token, total = _AllReduce.apply(self._plain, op, mesh_dim, self.token, tensor)
        return total

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        plain = self._plain

        def backward(grads: Tensor) -> Tensor:
            sent = (len(grads) - 1) * grads[0].numel() * grads.element_size()
            hooks.report_transfer(
                plain.op_name, Transfer(_GRADIENT, "reduce-scatter", mesh_dim, sent)
            )
            return plain.reduce_scatter(grads, "sum", mesh_dim)

        return self._move(partial(plain.all_gather, mesh_dim=mesh_dim), backward, tensor)

    def shift(self, rows: Tensor, hop: Hop) -> Tensor:
        plain = self._plain

        def backward(grads: Tensor) -> Tensor:
            hooks.report_transfer(plain.op_name, hop.transfer(_GRADIENT, grads))
            return plain.shift(grads, hop._replace(send=hop.receive, receive=hop.send))

        return self._move(partial(plain.shift, hop=hop), backward, rows)

    def _move(self, forward: _Send, backward: _Send, tensor: Tensor) -> Tensor:
        """Some ranks may pass a constant, such as a first state of zeros, where the others pass a
        tensor that requires a gradient. So every float takes part in the backward pass."""
        is_real = tensor.is_floating_point() and not is_8_bit_float(tensor.dtype)
        if not ((is_real or tensor.is_complex()) and torch.is_grad_enabled()):
            return forward(tensor.detach())
        self.token, moved = _Move.apply(forward, backward, self.token, tensor)
        return moved

    def term_of_extreme(self, term: Tensor, reductions: list[tuple[str, int]]) -> Tensor:
        """Return a term of a `Partial` maximum or minimum, by the op and mesh dim of each."""
        self.token, term = _PartialExtreme.apply(self._plain, reductions, self.token, term)
        return term


def _all_reduce_in_backward(
    plain: BodyCollectives, tensor: Tensor, op: str, mesh_dim: int
) -> Tensor:
    if hooks.call_hooks:
        sent = all_reduce_bytes(tensor.numel() * tensor.element_size(), plain.mesh.size(mesh_dim))
        hooks.report_transfer(plain.op_name, Transfer(_GRADIENT, "all-reduce", mesh_dim, sent))
    return plain.all_reduce(tensor, op, mesh_dim)


def _split_among_ties(
    plain: BodyCollectives, grad: Tensor, is_extreme: Tensor, mesh_dims: list[int]
) -> Tensor:
    """Divide the gradient of a maximum or a minimum among the ranks that hold it."""
    ties = is_extreme.float()
    for mesh_dim in mesh_dims:
        ties = _all_reduce_in_backward(plain, ties, "sum", mesh_dim)
    return torch.where(is_extreme, grad / ties, 0).to(grad.dtype)


def _between_tokens(send: _Send, token: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Send a gradient. `DifferentiableRedistribution.depends_on_token` says why it needs tokens."""
    grad = send(depending_on(grad, [token]))
    return depending_on(token, [grad]), grad


class _PartialExtreme(torch.autograd.Function):
    """A term of a `Partial` maximum or minimum gets a gradient only where it is the extreme."""

    @staticmethod
    def forward(
        ctx: Any,
        plain: BodyCollectives,
        reductions: list[tuple[str, int]],
        token: Tensor,
        term: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.plain, ctx.reductions = plain, reductions
        ctx.save_for_backward(term)
        ctx.set_materialize_grads(False)
        return token.clone(), term.clone()

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            (term,) = ctx.saved_tensors
            extreme = term
            for op, mesh_dim in ctx.reductions:
                extreme = _all_reduce_in_backward(ctx.plain, extreme, op, mesh_dim)
            mesh_dims = [mesh_dim for _, mesh_dim in ctx.reductions]
            grad = _split_among_ties(ctx.plain, grad, term == extreme, mesh_dims)
        return None, None, token, grad


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plain: BodyCollectives, op: str, mesh_dim: int, token: Tensor, tensor: Tensor
    ) -> tuple[Tensor, Tensor]:
        total = plain.all_reduce(tensor, op, mesh_dim)
        ctx.plain, ctx.mesh_dim = plain, mesh_dim
        ctx.save_for_backward(None if op == "sum" else tensor == total)
        return token.clone(), total.clone() if total is tensor else total

    @staticmethod
    def backward(ctx: Any, token: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (is_extreme,) = ctx.saved_tensors

        def send(grad: Tensor) -> Tensor:
            grad = _all_reduce_in_backward(ctx.plain, grad, "sum", ctx.mesh_dim)
            if is_extreme is None:
                return grad
            return _split_among_ties(ctx.plain, grad, is_extreme, [ctx.mesh_dim])

        return None, None, None, *_between_tokens(send, token, grad)


class _Move(torch.autograd.Function):
    """A collective that adds nothing, with the one that takes its gradient back."""

    @staticmethod
    def forward(
        ctx: Any, forward: _Send, backward: _Send, token: Tensor, tensor: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.send_back = backward
        return token.clone(), forward(tensor)

    @staticmethod
    def backward(ctx: Any, token: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_between_tokens(ctx.send_back, token, grad)
