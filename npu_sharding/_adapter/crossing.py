"""Take a call from DTensors to this rank's shards and back, with autograd running in between.

The gradients' placements follow from the plan. Along a mesh dim where the ranks do different work,
each rank's copy of a replicated tensor counts as a tensor of its own, so its gradient is a term
of a sum. That holds for inputs, for `same` outputs, and for what a body all-reduces.

An empty `token` is threaded from the way in, through each collective, to the way out. So all ranks
run the same collectives in the backward pass, in one order, whatever their shards made them skip.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.rules import PARTIAL, REPLICATE, Place, Places
from .._notation.signature import Arguments, put
from .._planning.plan import Plan, Transfer
from .._planning.routes import LINEAR_OPS, all_reduce_bytes
from .._runtime.rank import Output
from . import collectives, dtensors, internals, moves
from .prepared import PreparedCall


class Crossing:
    """One call. It is also the `Collectives` of its body, which are differentiable."""

    def __init__(self, prepared: PreparedCall, token: Any = None) -> None:
        assert prepared.plan is not None
        self.prepared, self.plan, self.token = prepared, prepared.plan, token
        self.name, self.mesh = prepared.signature.name, prepared.mesh
        self._twins: list[tuple[Tensor, int, Tensor]] = []

    def enter(self, arguments: Arguments) -> Arguments:
        """Return the arguments with this rank's shards, moved as the plan says."""
        found = list(self.prepared.signature.each_tensor(arguments))
        self.token, *shards = _Enter.apply(self.prepared, arguments, *(t for _, _, t in found))
        local = dict(arguments)
        for (name, index, tensor), shard in zip(found, shards, strict=True):
            put(local, name, index, shard)
            self._watch(tensor, shard)
        return local

    def leave(self, outputs: Sequence[Output]) -> Sequence[DTensor]:
        placed = [(output.places, output.shape) for output in outputs]
        shards = [output.local for output in outputs]
        results = _Leave.apply(self.prepared, placed, self._twins, self.token, *shards)
        for result, shard in zip(results, shards, strict=True):
            self._watch(result, shard)
        return results

    def _watch(self, tensor: Tensor, shard: Tensor) -> None:
        """A write to a DTensor leaves its shard's version alone, which is the one that autograd
        checks. Keep both counters, and none of the data, to pass such a write on."""
        if self.token.requires_grad and not (internals.is_tracing() or tensor.is_inference()):
            outer: Any = tensor.detach()
            inner = shard.detach()
            inner.data = shard.new_empty(0)
            if isinstance(outer, DTensor):
                outer._local_tensor = inner
            self._twins.append((outer, outer._version, inner))

    def all_gather(self, tensor: Tensor, m: int) -> Tensor:
        return collectives.every_copy(tensor.detach(), self.mesh, m)

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor:
        if self.token.requires_grad and not internals.forward_mode_is_on():
            raise ShardingError(
                f"{self.name}: its body all-reduces inside an autograd.Function, where its "
                "gradient is lost. Call part.all_reduce between such functions."
            )
        may_need = tensor.requires_grad or (self.plan.empties and tensor.is_floating_point())
        if not (may_need and torch.is_grad_enabled()):
            return collectives.all_reduce(tensor.detach(), op, self.mesh, m)
        self.token, total = _AllReduce.apply(self.prepared, op, m, self.token, tensor)
        return total


def _gradient_places(plan: Plan, places: Places) -> Places:
    def along(m: int, place: Place) -> Place:
        column = [inputs[m] for inputs in plan.inputs]
        if place.kind != "R":
            return place if place.kind == "S" else REPLICATE
        if all(other == REPLICATE for other in column):
            return REPLICATE
        return next((other for other in column if other.kind == "P"), PARTIAL)

    return tuple(along(m, place) for m, place in enumerate(places))


def _reduce(prepared: PreparedCall, tensor: Tensor, op: str, m: int) -> Tensor:
    size = all_reduce_bytes(tensor.numel() * tensor.element_size(), prepared.mesh.size(m))
    moves.announce(prepared.signature.name, Transfer("(a gradient)", "all-reduce", m, size))
    return collectives.all_reduce(tensor, op, prepared.mesh, m)


def _first_order_only(prepared: PreparedCall) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{prepared.signature.name} has no second derivative on DTensors. Drop create_graph."
        )


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: PreparedCall, arguments: Arguments, *tensors: Tensor) -> Any:
        found = prepared.signature.each_tensor(prepared.shards(arguments))
        # `data` has a version of its own, so that `_watch` disturbs no other user of the shard.
        shards = [t.view_as(t) if internals.is_tracing() else t.data for _, _, t in found]
        needs = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(t for t, need in zip(shards, needs, strict=True) if not need))
        ctx.set_materialize_grads(False)
        ctx.prepared, ctx.device = prepared, shards[0].device
        ctx.shapes = [shard.shape for shard in shards]
        return torch.empty(0, device=ctx.device), *shards

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: Any) -> tuple[Any, ...]:
        prepared, plan = ctx.prepared, ctx.prepared.plan
        call, mesh, results = plan.call, prepared.mesh, [None] * len(grads)
        for i, (slot, info, grad) in enumerate(
            zip(call.expanded.inputs, call.inputs, grads, strict=True)
        ):
            if not ctx.needs_input_grad[2 + i]:
                continue
            if grad is None:  # perhaps on this rank only
                grad = torch.zeros(ctx.shapes[i], dtype=info.dtype, device=ctx.device)
            home = found = _gradient_places(plan, plan.inputs[i])
            if slot.name not in prepared.specs:
                home = (REPLICATE,) * mesh.ndim
            elif any(step.communicates for step in plan.routes[i]):
                home = moves.home_of(call.places[i], found)
            label = prepared.signature.name, f"the gradient of {slot.name}"
            grad = moves.carry(grad, info.shape, mesh, found, home, label)
            if slot.name in prepared.specs:
                spec = dtensors.make_spec(
                    mesh, home, info.shape, info.dtype, prepared.specs.values()
                )
                grad = dtensors.wrap(grad.contiguous(), spec)
            results[i] = grad
        return None, None, *results


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, placed: Any, twins: Any, _: Any, *shards: Tensor) -> Any:
        ctx.prepared, ctx.placed, ctx.twins = prepared, placed, twins
        results, constant, extremes = [], [], []
        for (places, shape), shard in zip(placed, shards, strict=True):
            like = prepared.specs.values()
            spec = dtensors.make_spec(prepared.mesh, places, shape, shard.dtype, like)
            results.append(dtensors.wrap(shard.detach(), spec))
            if not (shard.requires_grad or (prepared.plan.empties and shard.is_floating_point())):
                constant.append(results[-1])
            extremes.append(shard if any(p.op not in ("", *LINEAR_OPS) for p in places) else None)
        ctx.mark_non_differentiable(*constant)
        ctx.save_for_backward(*extremes)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        prepared, results = ctx.prepared, []
        _first_order_only(prepared)
        for outer, version, inner in ctx.twins:
            if outer._version != version:
                torch.autograd.graph.increment_version(inner)
        for (places, shape), grad, shard in zip(ctx.placed, grads, ctx.saved_tensors, strict=True):
            if grad is not None:
                wanted = _gradient_places(prepared.plan, places)
                found = (REPLICATE,) * len(places)
                if isinstance(grad, DTensor):
                    found = dtensors.places_of(dtensors.spec_of(grad))
                label = prepared.signature.name, "the gradient of an output"
                local = collectives.waited(dtensors.local_of(grad))
                grad = moves.carry(local, shape, prepared.mesh, found, wanted, label)
            if grad is not None and shard is not None:
                over = [(p.op, m) for m, p in enumerate(places) if p.op]
                total = shard
                for op, m in over:
                    total = _reduce(prepared, total, op, m)
                grad = _for_the_holders(prepared, grad, shard == total, [m for _, m in over])
            results.append(grad)
        return None, None, None, None, *results


def _for_the_holders(
    prepared: PreparedCall, grad: Tensor, holds: Tensor, over: list[int]
) -> Tensor:
    """Share the gradient of a maximum or a minimum among the ranks that hold it."""
    holders = holds.float()
    for m in over:
        holders = _reduce(prepared, holders, "sum", m)
    return torch.where(holds, grad / holders, 0).to(grad.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, op: str, m: int, token: Tensor, tensor: Tensor) -> Any:
        total = collectives.all_reduce(tensor, op, prepared.mesh, m)
        ctx.prepared, ctx.m = prepared, m
        ctx.save_for_backward(None if op == "sum" else tensor == total)
        return token.clone(), total.clone() if total is tensor else total

    @staticmethod
    def backward(ctx: Any, token: Tensor, grad: Tensor) -> tuple[Any, ...]:
        grad, (holds,) = _reduce(ctx.prepared, grad, "sum", ctx.m), ctx.saved_tensors
        if holds is not None:
            grad = _for_the_holders(ctx.prepared, grad, holds, [ctx.m])
        return None, None, None, token, grad
