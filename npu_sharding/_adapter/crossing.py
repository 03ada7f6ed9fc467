"""Take a function's call from DTensors to this rank's shards and back, with autograd in between.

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
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, PlacementInfos
from .._notation.signature import Arguments, set_item
from .._planning.plan import Plan
from .._planning.redistribution import LINEAR_OPS
from .._runtime.anchor import depending_on
from .._runtime.local_call import LocalCall, slot_number
from . import collectives, function_rules, hooks, internals
from . import redistribution as moves
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution
from .versions import VersionLinks, with_counter


class Crossing:
    """One call on this rank. It is also the `Collectives` of its body, which are differentiable.

    Attributes:
        inputs: the caller's tensors, in the order of the signature.
        shards: what the function gets in their places.
        first_token: the token that the way in made. `token` is the latest one.
    """

    def __init__(self, prepared: PreparedCall, arguments: Arguments) -> None:
        assert prepared.plan is not None
        self.prepared, self.plan, self.arguments = prepared, prepared.plan, arguments
        self.signature, self.mesh = prepared.signature, prepared.mesh
        self.run = LocalCall(self.plan, self.mesh.get_coordinate() or (), self)
        self.inputs = [tensor for _, _, tensor in self.signature.each_tensor(arguments)]
        self.shards: list[Tensor] = []
        self.first_token: Any = None
        self.token: Any = None
        self._versions = VersionLinks()

    def enter(self) -> Arguments:
        """Return the local arguments: this rank's shards, moved as the plan says, and its sizes."""
        prepared, slots = self.prepared, self.plan.call.expanded.inputs
        prepared.require_real_ranks(self.arguments)
        for i, move in prepared.moves.items():
            prepared.observe(i, move)
        if not prepared.entries:
            prepared.entries = [self._entry(i) for i in range(len(slots))]
        self.token, moved = moves.together(prepared.entries, self.inputs, None)
        self.first_token = self.token
        local = dict(self.arguments)
        for slot, shard in zip(slots, moved, strict=True):
            set_item(local, slot.key, slot.index, shard)
        self.run.localize(local)
        local = self.signature.map_tensors(with_counter, local)
        self.shards = [shard for _, _, shard in self.signature.each_tensor(local)]
        if self.token.requires_grad:
            for tensor, shard in zip(self.inputs, self.shards, strict=True):
                self._versions.link(tensor, shard)
        return local

    def _entry(self, i: int) -> DifferentiableRedistribution:
        plan, prepared = self.plan, self.prepared
        name, move = plan.call.expanded.inputs[i].name, plan.input_redistribution(i)
        gradient = _gradient_places(plan, plan.inputs[i])
        home: PlacementInfos | None = None
        if name not in prepared.dtensor_specs:
            home = (REPLICATE,) * self.mesh.ndim
        elif not (move.communicates or move.repeat or plan.is_balanced):
            home = gradient  # nothing was sent on the way in, so nothing is on the way back
        return DifferentiableRedistribution(
            self.signature.name,
            name,
            self.mesh,
            move,
            like=list(prepared.dtensor_specs.values()),
            is_announced=False,
            is_differentiable=plan.original_call.inputs[i].requires_grad,
            is_anchored=bool(self.run.empty),
            result_gradient=gradient,
            input_gradient=home,
        )

    def leave(self, results: Sequence[Any]) -> list[Any]:
        """Make DTensors of the tensors among the function's results, one for each return."""
        function_rules.refuse_writes(self.plan, self.shards)
        function_rules.refuse_captured_gradients(self.signature, results, self.first_token.grad_fn)
        placed = list(results)
        keys, exits, shards = [], [], []
        for position, (kind, value) in enumerate(zip(self.signature.returns, results, strict=True)):
            items: Any = enumerate(value) if kind == "tensors" else [(None, value)]
            for index, tensor in items:
                if not isinstance(tensor, Tensor):
                    continue
                if (original := self._input_that_is(tensor)) is not None:
                    self.run.describe_output(
                        position, index, tensor
                    )  # raises if the pattern disagrees
                    set_item(placed, position, index, original)
                    continue
                redistribution, shard = self._exit(position, index, tensor)
                keys.append((position, index))
                exits.append(redistribution)
                shards.append(shard)
        _, outputs = moves.together(exits, shards, self.token, self._versions.pass_on)
        for key, output, shard in zip(keys, outputs, shards, strict=True):
            set_item(placed, *key, output)
            if self.token.requires_grad:
                self._versions.link(output, shard)
        return placed

    def _input_that_is(self, result: Tensor) -> DTensor | None:
        """Return the caller's DTensor if the function returned its shard, as `x.float()` may."""
        if "run" in self.plan.empty_shard_actions.values():  # the ranks could disagree
            return None
        for tensor, shard in zip(self.inputs, self.shards, strict=True):
            if result is shard and isinstance(tensor, DTensor):
                return tensor
        return None

    def _exit(self, position: int, index: int | None, result: Tensor) -> tuple[Any, Tensor]:
        plan, name = self.plan, self.signature.name
        n = slot_number(plan, position, index)
        viewed = [
            tensor
            for tensor, shard in zip(self.inputs, self.shards, strict=True)
            if result is shard or result._base is shard
        ]
        for tensor in viewed:
            self._versions.forbid_writes(
                tensor,
                f"{name} returned a view of an input, which was then changed in place. Let it "
                "return a clone.",
            )
        shard, placements, shape = self.run.describe_output(position, index, result)
        # A rank with an empty shard may have made its result from nothing.
        is_differentiable = shard.requires_grad or bool(
            plan.empty_shard_actions and shard.is_floating_point()
        )
        extremes = [
            (p.reduce_op, m)
            for m, p in enumerate(placements)
            if p.reduce_op not in ("", *LINEAR_OPS)
        ]
        if extremes and is_differentiable and self.token.requires_grad:
            self.token, shard = _Extreme.apply(self.prepared, extremes, self.token, shard)
        redistribution = DifferentiableRedistribution(
            name,
            plan.call.expanded.outputs[n].name,
            self.mesh,
            plan.output_redistribution(n, shape, placements),
            like=list(self.prepared.dtensor_specs.values()),
            is_announced=False,
            is_differentiable=is_differentiable,
            is_view=bool(viewed),
            is_anchored=bool(self.run.empty),
            input_gradient=_gradient_places(plan, placements),
        )
        return redistribution, shard

    def all_gather(self, tensor: Tensor, m: int) -> Tensor:
        return collectives.all_gather(tensor.detach(), self.mesh, m)

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor:
        if self.token.requires_grad and not internals.forward_mode_is_on():
            raise ShardingError(
                f"{self.signature.name}: its body all-reduces inside an autograd.Function, where "
                "its gradient is lost. Call part.all_reduce between such functions."
            )
        if hooks.call_hooks and self.plan.why_unmeasured:
            moves.announce_all_reduce(self.signature.name, "(body)", tensor, self.mesh, m)
        may_need = tensor.requires_grad or (
            self.plan.empty_shard_actions and tensor.is_floating_point()
        )
        if not (may_need and torch.is_grad_enabled()):
            return collectives.all_reduce(tensor.detach(), op, self.mesh, m)
        self.token, total = _AllReduce.apply(self.prepared, op, m, self.token, tensor)
        return total


def _gradient_places(plan: Plan, placements: PlacementInfos) -> PlacementInfos:
    def along(m: int, placement: PlacementInfo) -> PlacementInfo:
        column = [inputs[m] for inputs in plan.inputs]
        if placement.kind != "R":
            return placement if placement.kind == "S" else REPLICATE
        if all(other == REPLICATE for other in column):
            return REPLICATE
        return next((other for other in column if other.kind == "P"), PARTIAL)

    return tuple(along(m, placement) for m, placement in enumerate(placements))


def _reduce(prepared: PreparedCall, tensor: Tensor, op: str, m: int) -> Tensor:
    moves.announce_all_reduce(prepared.signature.name, "(a gradient)", tensor, prepared.mesh, m)
    return collectives.all_reduce(tensor, op, prepared.mesh, m)


def _split_among_ties(
    prepared: PreparedCall, grad: Tensor, holds: Tensor, over: list[int]
) -> Tensor:
    """Share the gradient of a maximum or a minimum among the ranks that hold it."""
    holders = holds.float()
    for m in over:
        holders = _reduce(prepared, holders, "sum", m)
    return torch.where(holds, grad / holders, 0).to(grad.dtype)


class _Extreme(torch.autograd.Function):
    """A term of a Partial maximum or minimum gets a gradient only where it is the extreme."""

    @staticmethod
    def forward(ctx: Any, prepared: Any, reductions: Any, token: Tensor, term: Tensor) -> Any:
        ctx.prepared, ctx.reductions = prepared, reductions
        ctx.save_for_backward(term)
        ctx.set_materialize_grads(False)
        return token.clone(), term.clone()

    @staticmethod
    def backward(ctx: Any, token: Any, grad: Any) -> tuple[Any, ...]:
        if grad is not None:
            (term,) = ctx.saved_tensors
            extreme = term
            for op, m in ctx.reductions:
                extreme = _reduce(ctx.prepared, extreme, op, m)
            over = [m for _, m in ctx.reductions]
            grad = _split_among_ties(ctx.prepared, grad, term == extreme, over)
        return None, None, token, grad


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, op: str, m: int, token: Tensor, tensor: Tensor) -> Any:
        total = collectives.all_reduce(tensor, op, prepared.mesh, m)
        ctx.prepared, ctx.m = prepared, m
        ctx.save_for_backward(None if op == "sum" else tensor == total)
        return token.clone(), total.clone() if total is tensor else total

    @staticmethod
    def backward(ctx: Any, token: Tensor, grad: Tensor) -> tuple[Any, ...]:
        if ctx.prepared.plan.empty_shard_actions:  # as `Redistribution.is_anchored` explains
            grad = depending_on(grad, [token])
        grad, (holds,) = _reduce(ctx.prepared, grad, "sum", ctx.m), ctx.saved_tensors
        if holds is not None:
            grad = _split_among_ties(ctx.prepared, grad, holds, [ctx.m])
        if ctx.prepared.plan.empty_shard_actions:
            token = depending_on(token, [grad])
        return None, None, None, token, grad
