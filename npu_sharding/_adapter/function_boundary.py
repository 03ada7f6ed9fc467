"""Take the call of a `sharded` function from DTensors to local tensors and back, under autograd.

The gradients' placements follow from the plan. Along a mesh dim where the ranks do different work,
each rank's copy of a replicated tensor counts as a tensor of its own, so its gradient is a term
of a sum. That holds for inputs, for `same` outputs, and for what a body all-reduces or gathers.

A `token` is an empty tensor that `to_local` makes, and that each collective and `from_local` take
as an input. So in the backward pass all ranks run the same collectives in the same order, even
if one of them has skipped a part of the function, or ignored what a collective gave it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._notation.rules import PARTIAL, REPLICATE, PlacementInfos
from .._notation.signature import Arguments, set_item
from .._planning.plan import Plan
from .._planning.redistribution import LINEAR_OPS
from .._runtime.local_call import LocalCall, slot_number
from . import function_checks
from .body_collectives import DifferentiableCollectives
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution, redistribute_together
from .version_counters import VersionLinks, with_version_counter


class FunctionBoundary:
    """One call on this rank.

    Attributes:
        inputs: the caller's tensors, in the order of the signature.
        shards: the local tensor that the function gets for each of them.
        collectives: the body's, which hold the latest token.
        first_token: the token that `to_local` made.
    """

    first_token: Tensor

    def __init__(self, prepared: PreparedCall, arguments: Arguments) -> None:
        assert prepared.plan is not None
        self.prepared, self.plan, self.arguments = prepared, prepared.plan, arguments
        self.signature, self.mesh = prepared.signature, prepared.mesh
        self.collectives = DifferentiableCollectives(prepared.collectives)
        self.local_call = LocalCall(self.plan, self.mesh.get_coordinate() or (), self.collectives)
        self._depends_on_token = bool(self.local_call.empty_dims) or self.plan.runs_body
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
        self.collectives.token, shards = redistribute_together(
            prepared.function_inputs, self.inputs, None
        )
        self.first_token = self.collectives.token
        local = dict(self.arguments)
        for slot, shard in zip(slots, shards, strict=True):
            set_item(local, slot.key, slot.index, shard)
        self.local_call.localize(local)
        local = self.signature.map_tensors(with_version_counter, local)
        self.shards = [shard for _, _, shard in self.signature.each_tensor(local)]
        if self.collectives.token.requires_grad:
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
            depends_on_token=self._depends_on_token,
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
            redistributions, shards, self.collectives.token, self._versions.propagate
        )
        for (position, index), dtensor, shard in zip(keys, dtensors, shards, strict=True):
            set_item(outputs, position, index, dtensor)
            if self.collectives.token.requires_grad:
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
        is_differentiable = self.collectives.may_need_gradient(shard)
        extremes = [
            (placement.reduce_op, mesh_dim)
            for mesh_dim, placement in enumerate(placements)
            if placement.kind == "P" and placement.reduce_op not in LINEAR_OPS
        ]
        if extremes and is_differentiable and self.collectives.token.requires_grad:
            shard = self.collectives.term_of_extreme(shard, extremes)
        redistribution = DifferentiableRedistribution(
            name,
            plan.call.expanded.outputs[output].name,
            self.mesh,
            plan.output_redistribution(output, shape, placements),
            like=list(self.prepared.dtensor_specs.values()),
            is_reported=False,
            is_differentiable=is_differentiable,
            is_view=is_view,
            depends_on_token=self._depends_on_token,
            input_gradient=_gradient_placements(plan, placements),
        )
        return redistribution, shard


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
