"""Take the call of a `sharded` function from DTensors to local tensors and back, under autograd.

The gradients' placements follow from the plan. Along a mesh dim where the ranks do different work,
each rank's copy of a replicated tensor counts as a tensor of its own, so its gradient is a term
of a sum. That holds for inputs, for `same` outputs, and for what a body all-reduces or gathers.

A `token` is an empty tensor that `to_local` makes, and that each collective and `from_local` take
as an input. So in the backward pass all ranks run the same collectives in the same order, even
if one of them has skipped a part of the function, or ignored what a collective gave it.

Where no such order is at stake, each input has an autograd node of its own. A backward pass that
asks for one input's gradient then skips the steps of the function that lead only to the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._notation.rules import PARTIAL, REPLICATE, PlacementInfos
from .._notation.signature import Arguments, set_items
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
        input_tokens: one for each node that `to_local` made.
    """

    input_tokens: list[Tensor]

    def __init__(
        self, prepared: PreparedCall, arguments: Arguments, needs_one_token: bool = False
    ) -> None:
        """A graph of Dynamo's passes one token on, so it sets `needs_one_token`."""
        assert prepared.plan is not None
        self.prepared, self.plan, self.arguments = prepared, prepared.plan, arguments
        self.signature, self.mesh = prepared.signature, prepared.mesh
        self.collectives = DifferentiableCollectives(prepared.collectives)
        self.local_call = LocalCall(self.plan, self.mesh.get_coordinate() or (), self.collectives)
        self._depends_on_token = bool(self.local_call.empty_dims) or self.plan.runs_body
        has_empty_shards = bool(self.plan.empty_shard_actions)
        self._needs_one_token = needs_one_token or self.plan.runs_body or has_empty_shards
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
        local, self.input_tokens, items = dict(self.arguments), [], []
        for group in self._input_groups():
            redistributions = [prepared.function_inputs[i] for i in group]
            tensors = [self.inputs[i] for i in group]
            token, shards = redistribute_together(redistributions, tensors, None)
            self.input_tokens.append(token)
            for i, shard in zip(group, shards, strict=True):
                items.append((slots[i].key, slots[i].index, shard))
        set_items(local, items)
        self.collectives.token = self.input_tokens[0]
        self.local_call.localize(local)
        local = self.signature.map_tensors(with_version_counter, local)
        self.shards = [shard for _, _, shard in self.signature.each_tensor(local)]
        if self._is_recorded:
            for tensor, shard in zip(self.inputs, self.shards, strict=True):
                self._versions.link(tensor, shard)
        return local

    @property
    def _is_recorded(self) -> bool:
        tokens = self.collectives.token, *self.input_tokens
        return any(token.requires_grad for token in tokens)

    def _input_groups(self) -> list[list[int]]:
        """Return the inputs of each node. Those whose gradients may be sent keep to one order."""
        with_gradient = [i for i, tensor in enumerate(self.inputs) if tensor.requires_grad]
        if self._needs_one_token or len(with_gradient) < 2 or not torch.is_grad_enabled():
            return [list(range(len(self.inputs)))]
        redistributions = self.prepared.function_inputs
        alone = [i for i in with_gradient if not redistributions[i].may_send_gradient]
        together = sorted(set(range(len(self.inputs))) - set(alone))
        return [group for group in (together, *([i] for i in alone)) if group]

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
            like=prepared.like,
            is_reported=False,
            is_differentiable=plan.original_call.inputs[i].requires_grad,
            depends_on_token=self._depends_on_token,
            result_gradient=shard_gradient,
            input_gradient=input_gradient,
        )

    def from_local(self, results: Sequence[Any]) -> list[object]:
        """Make DTensors of the tensors among the function's results, one for each return."""
        function_checks.refuse_writes(self.plan, self.shards)
        nodes = {token.grad_fn for token in self.input_tokens}
        reached = function_checks.input_nodes_reached(self.signature, results, nodes)
        is_recorded = self._is_recorded
        if len(self.input_tokens) > 1:
            # A token leads to each node that no result does, so that this rank runs it too. One to
            # any other would have a pass for the weights go through the whole function again.
            unreached = [token for token in self.input_tokens if token.grad_fn not in reached]
            self.collectives.token = torch.cat([self.input_tokens[0].detach(), *unreached])
        outputs = list(results)
        keys, redistributions, shards = [], [], []
        items: list[tuple[int, int | None, Tensor]] = []
        for position, (kind, value) in enumerate(zip(self.signature.returns, results, strict=True)):
            for index, tensor in enumerate(value) if kind == "tensors" else [(None, value)]:
                if not isinstance(tensor, Tensor):
                    continue
                if (original := self._input_returned_as(tensor)) is not None:
                    self.local_call.describe_output(position, index, tensor)  # checks the shape
                    items.append((position, index, original))
                    continue
                redistribution, shard = self._output_redistribution(position, index, tensor)
                keys.append((position, index))
                redistributions.append(redistribution)
                shards.append(shard)
        _, dtensors = redistribute_together(
            redistributions, shards, self.collectives.token, self._versions.propagate
        )
        for (position, index), dtensor, shard in zip(keys, dtensors, shards, strict=True):
            items.append((position, index, dtensor))
            if is_recorded:
                self._versions.link(dtensor, shard)
        set_items(outputs, items)
        return outputs

    def _input_returned_as(self, result: Tensor) -> DTensor | None:
        """Return the caller's DTensor if the function returned its shard, as `x.float()` may."""
        tensor = self._inputs_by_shard.get(id(result))
        if not isinstance(tensor, DTensor):
            return None
        could_ranks_disagree = "run" in self.plan.empty_shard_actions.values()
        return None if could_ranks_disagree else tensor

    @cached_property
    def _inputs_by_shard(self) -> dict[int, Tensor]:
        return dict(zip(map(id, self.shards), self.inputs, strict=True))

    def _output_redistribution(
        self, position: int, index: int | None, result: Tensor
    ) -> tuple[DifferentiableRedistribution, Tensor]:
        """Return how a local result becomes the caller's DTensor, and the tensor to start from."""
        plan, name = self.plan, self.signature.name
        output = slot_number(plan, position, index)
        inputs = self._inputs_by_shard
        viewed = inputs.get(id(result), inputs.get(id(result._base)))
        if viewed is not None:
            self._versions.forbid_writes(
                viewed,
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
        if extremes and is_differentiable and self._is_recorded:
            shard = self.collectives.term_of_extreme(shard, extremes)
        redistribution = DifferentiableRedistribution(
            name,
            plan.call.expanded.outputs[output].name,
            self.mesh,
            plan.output_redistribution(output, shape, placements),
            like=self.prepared.like,
            is_reported=False,
            is_differentiable=is_differentiable,
            is_view=viewed is not None,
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
        elif placement.kind == "P" or rule.is_replicated:
            gradient.append(REPLICATE)
        else:  # a replicated tensor, on ranks that do different work
            gradient.append(rule.first_partial_input or PARTIAL)
    return tuple(gradient)
