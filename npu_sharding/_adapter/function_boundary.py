"""Take the call of a `sharded` function from DTensors to local tensors and back, under autograd.

The gradients' placements follow from the plan. Along a mesh dim where the ranks do different work,
each rank's copy of a replicated tensor counts as a tensor of its own, so its gradient is a term
of a sum. That holds for inputs, for `same` outputs, and for what a body all-reduces.

A `token` is an empty tensor that `to_local` makes, and that each all-reduce and `from_local` take
as an input. So in the backward pass all ranks run the same collectives in the same order, even
if an empty shard has made one of them skip a part of the function.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfos
from .._notation.signature import Arguments, set_item
from .._planning.plan import Plan
from .._planning.redistribution import LINEAR_OPS
from .._runtime.collectives import depending_on
from .._runtime.local_call import LocalCall, slot_number
from . import collectives, function_checks, hooks, internals
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution, redistribute_together
from .version_counters import VersionLinks, with_version_counter


class FunctionBoundary:
    """One call on this rank. It is also the body's `Collectives`, which are differentiable.

    Attributes:
        inputs: the caller's tensors, in the order of the signature.
        shards: the local tensor that the function gets for each of them.
        first_token: the token that `to_local` made. `token` is the latest one.
    """

    first_token: Tensor
    token: Tensor

    def __init__(self, prepared: PreparedCall, arguments: Arguments) -> None:
        assert prepared.plan is not None
        self.prepared, self.plan, self.arguments = prepared, prepared.plan, arguments
        self.signature, self.mesh = prepared.signature, prepared.mesh
        self.local_call = LocalCall(self.plan, self.mesh.get_coordinate() or (), self)
        self.inputs = [tensor for _, _, tensor in self.signature.each_tensor(arguments)]
        self.shards: list[Tensor] = []
        self._versions = VersionLinks()

    def to_local(self) -> Arguments:
        """Return the local arguments: the redistributed shards, and this rank's sizes."""
        prepared, slots = self.prepared, self.plan.call.expanded.inputs
        prepared.require_real_ranks(self.arguments)
        for i, redistribution in prepared.redistributions.items():
            prepared.report_to_torch(i, redistribution)
        if not prepared.function_inputs:
            prepared.function_inputs = [self._input_redistribution(i) for i in range(len(slots))]
        self.token, shards = redistribute_together(prepared.function_inputs, self.inputs, None)
        self.first_token = self.token
        local = dict(self.arguments)
        for slot, shard in zip(slots, shards, strict=True):
            set_item(local, slot.key, slot.index, shard)
        self.local_call.localize(local)
        local = self.signature.map_tensors(with_version_counter, local)
        self.shards = [shard for _, _, shard in self.signature.each_tensor(local)]
        if self.token.requires_grad:
            for tensor, shard in zip(self.inputs, self.shards, strict=True):
                self._versions.link(tensor, shard)
        return local

    def _input_redistribution(self, i: int) -> DifferentiableRedistribution:
        plan, prepared = self.plan, self.prepared
        name, forward = plan.call.expanded.inputs[i].name, plan.input_redistribution(i)
        shard_gradient = _gradient_placements(plan, plan.inputs[i])
        input_gradient: PlacementInfos | None = None
        if name not in prepared.dtensor_specs:  # a plain tensor gets the whole gradient
            input_gradient = (REPLICATE,) * self.mesh.ndim
        elif not (forward.communicates or forward.repeat or plan.is_balanced):
            input_gradient = shard_gradient  # nothing was sent forward, so nothing is sent back
        return DifferentiableRedistribution(
            self.signature.name,
            name,
            self.mesh,
            forward,
            like=list(prepared.dtensor_specs.values()),
            is_reported=False,
            is_differentiable=plan.original_call.inputs[i].requires_grad,
            depends_on_token=bool(self.local_call.empty_dims),
            result_gradient=shard_gradient,
            input_gradient=input_gradient,
        )

    def from_local(self, results: Sequence[Any]) -> list[object]:
        """Make DTensors of the tensors among the function's results, one for each return."""
        function_checks.refuse_writes(self.plan, self.shards)
        function_checks.refuse_captured_gradients(self.signature, results, self.first_token.grad_fn)
        outputs = list(results)
        keys, redistributions, shards = [], [], []
        for position, (kind, value) in enumerate(zip(self.signature.returns, results, strict=True)):
            items = list(enumerate(value)) if kind == "tensors" else [(None, value)]
            for index, tensor in items:
                if not isinstance(tensor, Tensor):
                    continue
                if (original := self._input_returned_as(tensor)) is not None:
                    self.local_call.describe_output(position, index, tensor)  # checks the shape
                    set_item(outputs, position, index, original)
                    continue
                redistribution, shard = self._output_redistribution(position, index, tensor)
                keys.append((position, index))
                redistributions.append(redistribution)
                shards.append(shard)
        _, dtensors = redistribute_together(
            redistributions, shards, self.token, self._versions.propagate
        )
        for (position, index), dtensor, shard in zip(keys, dtensors, shards, strict=True):
            set_item(outputs, position, index, dtensor)
            if self.token.requires_grad:
                self._versions.link(dtensor, shard)
        return outputs

    def _input_returned_as(self, result: Tensor) -> DTensor | None:
        """Return the caller's DTensor if the function returned its shard, as `x.float()` may."""
        if "run" in self.plan.empty_shard_actions.values():  # the ranks could disagree
            return None
        for tensor, shard in zip(self.inputs, self.shards, strict=True):
            if result is shard and isinstance(tensor, DTensor):
                return tensor
        return None

    def _output_redistribution(
        self, position: int, index: int | None, result: Tensor
    ) -> tuple[DifferentiableRedistribution, Tensor]:
        """Return how a local result becomes the caller's DTensor, and the tensor to start from."""
        plan, name = self.plan, self.signature.name
        output = slot_number(plan, position, index)
        is_view = False
        for tensor, shard in zip(self.inputs, self.shards, strict=True):
            if result is shard or result._base is shard:
                is_view = True
                self._versions.forbid_writes(
                    tensor,
                    f"{name} returned a view of an input, which was then changed in place. Let it "
                    "return a clone.",
                )
        shard, placements, shape = self.local_call.describe_output(position, index, result)
        is_differentiable = self._may_need_gradient(shard)
        extremes = [
            (placement.reduce_op, mesh_dim)
            for mesh_dim, placement in enumerate(placements)
            if placement.kind == "P" and placement.reduce_op not in LINEAR_OPS
        ]
        if extremes and is_differentiable and self.token.requires_grad:
            self.token, shard = _PartialExtreme.apply(self.prepared, extremes, self.token, shard)
        redistribution = DifferentiableRedistribution(
            name,
            plan.call.expanded.outputs[output].name,
            self.mesh,
            plan.output_redistribution(output, shape, placements),
            like=list(self.prepared.dtensor_specs.values()),
            is_reported=False,
            is_differentiable=is_differentiable,
            is_view=is_view,
            depends_on_token=bool(self.local_call.empty_dims),
            input_gradient=_gradient_placements(plan, placements),
        )
        return redistribution, shard

    def _may_need_gradient(self, tensor: Tensor) -> bool:
        """A rank with an empty shard may make a tensor from nothing, which on the other ranks
        requires a gradient. All of them must then take part in its backward pass."""
        has_empty_shards = bool(self.plan.empty_shard_actions)
        return tensor.requires_grad or (has_empty_shards and tensor.is_floating_point())

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        return collectives.all_gather(tensor.detach(), self.mesh, mesh_dim)

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        if self.token.requires_grad and internals.is_in_function_forward():
            raise ShardingError(
                f"{self.signature.name}: its body all-reduces inside an autograd.Function, where "
                "its gradient is lost. Call part.all_reduce between such functions."
            )
        if hooks.call_hooks and self.plan.why_unmeasured:
            hooks.report_all_reduce(self.signature.name, "(body)", tensor, self.mesh, mesh_dim)
        if not (self._may_need_gradient(tensor) and torch.is_grad_enabled()):
            return collectives.all_reduce(tensor.detach(), op, self.mesh, mesh_dim)
        self.token, total = _AllReduce.apply(self.prepared, op, mesh_dim, self.token, tensor)
        return total


def _gradient_placements(plan: Plan, placements: PlacementInfos) -> PlacementInfos:
    """Return the placements of the gradient of a local tensor that is in `placements`."""
    gradient = []
    for placement, rule in zip(placements, plan.rules, strict=True):
        if placement.kind == "S":
            gradient.append(placement)
        elif placement.kind == "P" or all(other == REPLICATE for other in rule.inputs):
            gradient.append(REPLICATE)
        else:  # a replicated tensor, on ranks that do different work
            gradient.append(next((other for other in rule.inputs if other.kind == "P"), PARTIAL))
    return tuple(gradient)


def _all_reduce_in_backward(
    prepared: PreparedCall, tensor: Tensor, op: str, mesh_dim: int
) -> Tensor:
    mesh = prepared.mesh
    hooks.report_all_reduce(prepared.signature.name, "(a gradient)", tensor, mesh, mesh_dim)
    return collectives.all_reduce(tensor, op, mesh, mesh_dim)


def _split_among_ties(
    prepared: PreparedCall, grad: Tensor, is_extreme: Tensor, mesh_dims: list[int]
) -> Tensor:
    """Divide the gradient of a maximum or a minimum among the ranks that hold it."""
    ties = is_extreme.float()
    for mesh_dim in mesh_dims:
        ties = _all_reduce_in_backward(prepared, ties, "sum", mesh_dim)
    return torch.where(is_extreme, grad / ties, 0).to(grad.dtype)


class _PartialExtreme(torch.autograd.Function):
    """A term of a `Partial` maximum or minimum gets a gradient only where it is the extreme."""

    @staticmethod
    def forward(
        ctx: Any,
        prepared: PreparedCall,
        reductions: list[tuple[str, int]],
        token: Tensor,
        term: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.prepared, ctx.reductions = prepared, reductions
        ctx.save_for_backward(term)
        ctx.set_materialize_grads(False)
        return token.clone(), term.clone()

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            (term,) = ctx.saved_tensors
            extreme = term
            for op, mesh_dim in ctx.reductions:
                extreme = _all_reduce_in_backward(ctx.prepared, extreme, op, mesh_dim)
            mesh_dims = [mesh_dim for _, mesh_dim in ctx.reductions]
            grad = _split_among_ties(ctx.prepared, grad, term == extreme, mesh_dims)
        return None, None, token, grad


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, prepared: PreparedCall, op: str, mesh_dim: int, token: Tensor, tensor: Tensor
    ) -> tuple[Tensor, Tensor]:
        total = collectives.all_reduce(tensor, op, prepared.mesh, mesh_dim)
        ctx.prepared, ctx.mesh_dim = prepared, mesh_dim
        ctx.save_for_backward(None if op == "sum" else tensor == total)
        return token.clone(), total.clone() if total is tensor else total

    @staticmethod
    def backward(ctx: Any, token: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        # `DifferentiableRedistribution.depends_on_token` says why empty shards need the token.
        has_empty_shards = bool(ctx.prepared.plan.empty_shard_actions)
        if has_empty_shards:
            grad = depending_on(grad, [token])
        grad = _all_reduce_in_backward(ctx.prepared, grad, "sum", ctx.mesh_dim)
        (is_extreme,) = ctx.saved_tensors
        if is_extreme is not None:
            grad = _split_among_ties(ctx.prepared, grad, is_extreme, [ctx.mesh_dim])
        if has_empty_shards:
            token = depending_on(token, [grad])
        return None, None, None, token, grad
