"""The one way in which this package redistributes a tensor under autograd.

The input and the result may each be a DTensor or a plain tensor. Its bytes are shown to the hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._notation.rules import PARTIAL, REPLICATE, PlacementInfos
from .._planning.redistribution import Redistribution, Repeat
from .._runtime.collectives import depending_on
from .._runtime.redistribution import sum_repeats
from . import collectives, dtensors, hooks, internals
from .internals import DTensorSpec


def _gradient_target(source: PlacementInfos, gradient: PlacementInfos) -> PlacementInfos:
    """Return where to put the gradient, now in `gradient`, of a tensor that was in `source`.

    It goes back to that tensor's shards. On other mesh dims, a pending sum stays pending.
    """
    target = []
    for of_tensor, of_gradient in zip(source, gradient, strict=True):
        if of_tensor.kind == "S":
            target.append(of_tensor)
        elif of_gradient.kind == "P":
            target.append(of_gradient)
        else:
            target.append(REPLICATE)
    return tuple(target)


@dataclass(frozen=True)
class DifferentiableRedistribution:
    """How the tensor `name` of a call to `op` is redistributed, and how its gradient comes back.

    Attributes:
        like: as for `make_dtensor_spec`.
        is_reported: whether the hooks are told of the forward pass. A plan tells them itself.
        is_differentiable: whether the result gets a gradient.
        redistributes_gradient: if not, the result's gradient is the input's, as it comes.
        is_view: whether the result is a view of another tensor, which autograd cannot see.
        depends_on_token: whether to tie the gradient's collectives to the tokens' gradients. On a
            rank that has an empty shard, or ignores what a body received, they may depend on
            nothing else, and the compiler would drop them or move them into the forward pass.
        result_gradient: if given, the result is a plain local tensor, whose gradient has these
            placements.
        input_gradient: the placements that the input's gradient must have. By default it goes to
            the shards that the input came from.
        read_gradient: adds the head-tail order, which DTensor does not know, to the placements of
            the result's gradient. By default that is in the order in which the result was.
    """

    op: str
    name: str
    mesh: DeviceMesh
    redistribution: Redistribution
    like: Sequence[DTensorSpec] = ()
    is_reported: bool = True
    is_differentiable: bool = True
    redistributes_gradient: bool = True
    is_view: bool = False
    depends_on_token: bool = False
    result_gradient: PlacementInfos | None = None
    input_gradient: PlacementInfos | None = None
    read_gradient: Callable[[PlacementInfos], PlacementInfos] | None = None

    def __call__(
        self, tensor: Tensor, before_backward: Callable[[], None] | None = None
    ) -> DTensor:
        """Redistribute one tensor to a DTensor."""
        _, (result,) = redistribute_together([self], [tensor], None, before_backward)
        assert isinstance(result, DTensor)
        return result

    @property
    def may_send_gradient(self) -> bool:
        stays = self.input_gradient is not None and self.input_gradient == self.result_gradient
        return not stays or self.redistribution.repeat is not None

    @property
    def _gradient_name(self) -> str:
        return f"the gradient of {self.name}"

    def forward(self, tensor: Tensor) -> Tensor:
        forward = self.redistribution
        local = dtensors.local_of(tensor)
        if not forward.changes_nothing:
            local = self._run(local, forward, self.name if self.is_reported else None)
        if self.result_gradient is not None:
            # Both have a version counter of their own, which shows if the function writes to it.
            return local.clone() if internals.is_tracing() else local.data
        result = self._wrap(local.detach(), forward.target, forward.final_shape)
        # Autograd refuses a write to a view that a Function returns, which is what we want here.
        return result.view_as(result) if self.is_view and tensor.requires_grad else result

    def backward(self, grad: Tensor, input_is_dtensor: bool, token: Tensor | None) -> Tensor:
        forward = self.redistribution
        local, placements = self._local_gradient(grad)
        if self.depends_on_token and token is not None:
            local = depending_on(local, [token])
        if forward.repeat:
            local, placements = self._sum_repeats(local, placements, forward.repeat)
        target = self.input_gradient or _gradient_target(forward.source, placements)
        back = Redistribution(forward.shape, placements, target, forward.mesh)
        local = self._run(local, back, self._gradient_name)
        return self._wrap(local, target, forward.shape) if input_is_dtensor else local

    def _sum_repeats(
        self, local: Tensor, placements: PlacementInfos, repeat: Repeat
    ) -> tuple[Tensor, PlacementInfos]:
        """Add up the gradients of each slice's copies. Return the sum, and its placements."""
        # Where the input was replicated, each rank's copies give a term. That spares an all-gather.
        usual = _gradient_target(repeat.placements, placements)
        target = tuple(
            PARTIAL if wanted.kind == "R" and found.kind == "S" else wanted
            for wanted, found in zip(usual, placements, strict=True)
        )
        forward = self.redistribution
        back = Redistribution(forward.final_shape, placements, target, forward.mesh, pads=True)
        local = self._run(local, back, self._gradient_name)
        if self.mesh.get_coordinate() is not None:
            local = sum_repeats(local, repeat)
        return local, target

    def differentiable_backward(self, grad: Tensor, input_is_dtensor: bool) -> Tensor:
        """The backward pass under `create_graph=True`."""
        forward = self.redistribution
        is_reordered = any(placement.head_tail for placement in (*forward.source, *forward.target))
        if not (input_is_dtensor and isinstance(grad, DTensor)) or forward.repeat or is_reordered:
            raise NotImplementedError(
                f"{self.op} has no second derivative on DTensors. Drop create_graph."
            )
        placements = dtensors.placement_infos_of(dtensors.dtensor_spec_of(grad))
        target = _gradient_target(forward.source, placements)
        return redistribute(grad, target, self.op, self._gradient_name)

    def _local_gradient(self, grad: Tensor) -> tuple[Tensor, PlacementInfos]:
        """Return this rank's part of the result's gradient, and its placements with their order."""
        forward, local = self.redistribution, internals.wait(dtensors.local_of(grad))
        if self.result_gradient is not None:
            return local, self.result_gradient
        placements = (REPLICATE,) * self.mesh.ndim
        if isinstance(grad, DTensor):
            placements = dtensors.placement_infos_of(dtensors.dtensor_spec_of(grad))
        if self.read_gradient:
            return local, self.read_gradient(placements)
        as_dtensor_sees = tuple(p._replace(head_tail=False) for p in forward.target)
        if as_dtensor_sees == forward.target:
            return local, placements
        # DTensor took the head-tail shards for ordinary ones when it redistributed the gradient.
        # To undo that in the same way gives each rank the gradient of its own shard.
        target = _gradient_target(as_dtensor_sees, placements)
        back = Redistribution(forward.final_shape, placements, target, forward.mesh)
        local = self._run(local, back, self._gradient_name)
        return local, _gradient_target(forward.target, placements)

    def _run(self, local: Tensor, redistribution: Redistribution, report_as: str | None) -> Tensor:
        if (coordinate := self.mesh.get_coordinate()) is None or redistribution.changes_nothing:
            return local
        if hooks.call_hooks and report_as:
            for transfer in redistribution.transfers(report_as, local.dtype.itemsize):
                hooks.report_transfer(self.op, transfer)
        return collectives.redistribute_local(local, redistribution, self.mesh, coordinate)

    def _wrap(self, local: Tensor, placements: PlacementInfos, shape: Sequence[int]) -> DTensor:
        dtensor_spec = dtensors.make_dtensor_spec(
            self.mesh, placements, shape, local.dtype, self.like
        )
        return dtensors.wrap(local.contiguous(), dtensor_spec)


def redistribute(
    tensor: DTensor, target: PlacementInfos, op: str, name: str, is_reported: bool = True
) -> DTensor:
    """Return the tensor in these placements. Its gradient goes back to the shards that it had.

    `op` and `name` are what the hooks are told.
    """
    if any(map(dtensors.is_masked, tensor.placements)):
        dtensors.unmask(tensor)
    dtensor_spec = dtensors.dtensor_spec_of(tensor)
    if (source := dtensors.placement_infos_of(dtensor_spec)) == target:
        return tensor
    forward = Redistribution(dtensor_spec.shape, source, target, tuple(dtensor_spec.mesh.shape))
    return DifferentiableRedistribution(
        op, name, dtensor_spec.mesh, forward, [dtensor_spec], is_reported
    )(tensor)


def redistribute_together(
    redistributions: Sequence[DifferentiableRedistribution],
    tensors: Sequence[Tensor],
    token: Tensor | None,
    before_backward: Callable[[], None] | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Redistribute tensors in one autograd node, and return a new token with the results.

    A token is an empty tensor that orders the backward pass. The node that takes the new one runs
    before this node, and the node that made `token` runs after it.
    """
    new_token, *results = _Redistribute.apply(redistributions, before_backward, token, *tensors)
    return new_token, results


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        redistributions: Sequence[DifferentiableRedistribution],
        before_backward: Callable[[], None] | None,
        token: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        results, constants, ctx.infos = [], [], []
        for redistribution, tensor in zip(redistributions, tensors, strict=True):
            result = redistribution.forward(tensor)
            results.append(result)
            ctx.infos.append((isinstance(tensor, DTensor), result.shape, result.dtype))
            if not redistribution.is_differentiable:
                constants.append(result)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.redistributions, ctx.before_backward = redistributions, before_backward
        ctx.has_token = token is not None
        first = tensors[0] if tensors else token
        assert first is not None
        ctx.device = first.device
        return torch.empty(0, device=ctx.device), *results

    @staticmethod
    def backward(
        ctx: Any, token: Tensor | None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if ctx.before_backward:
            ctx.before_backward()
        _, _, token_needs_grad, *tensors_need_grad = ctx.needs_input_grad
        # Without a token the tensors are the caller's, so all ranks' passes ask for the same ones.
        are_wanted = [True] * len(grads) if ctx.has_token else internals.wanted_gradients(ctx)
        results: list[Tensor | None] = []
        dependencies = []
        for redistribution, (is_dtensor, shape, dtype), grad, needs_grad, is_wanted in zip(
            ctx.redistributions, ctx.infos, grads, tensors_need_grad, are_wanted, strict=True
        ):
            if needs_grad and not is_wanted:
                results.append(None)
                continue
            # A rank with an empty shard may lack a gradient, or need none. The others would wait
            # for it in the collectives, so it runs them all the same.
            if needs_grad and grad is None and redistribution.result_gradient is not None:
                grad = torch.zeros(shape, dtype=dtype, device=ctx.device)
            if grad is not None and redistribution.redistributes_gradient:
                if torch.is_grad_enabled():
                    grad = redistribution.differentiable_backward(grad, is_dtensor)
                else:
                    grad = redistribution.backward(grad, is_dtensor, token)
                if redistribution.depends_on_token:
                    dependencies.append(dtensors.local_of(grad))
            results.append(grad if needs_grad else None)
        token_grad = None
        if dependencies and token_needs_grad:
            token_grad = depending_on(torch.empty(0, device=ctx.device), dependencies)
        return None, None, token_grad, *results
