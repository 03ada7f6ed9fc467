"""The one way in which a tensor is redistributed under autograd, by our own routes.

Either side of it is a DTensor or a plain tensor. Its bytes are shown to the hooks.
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
from .._planning.redistribution import Redistribution, Transfer, all_reduce_bytes
from .._runtime.anchor import depending_on
from .._runtime.redistribution import sum_repeats
from . import collectives, dtensors, hooks, internals


def announce(op: str, transfer: Transfer) -> None:
    """Tell `traffic()` and `strict()` of a collective that no plan counts, before it runs."""
    for hook in hooks.call_hooks:
        if on_move := getattr(hook, "on_move", None):
            on_move(op, transfer)


class Announcing(collectives.MeshCollectives):
    """The collectives of a body whose bytes no plan counts. Each is announced as it comes."""

    def __init__(self, mesh: DeviceMesh, op: str) -> None:
        super().__init__(mesh)
        self.op = op

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor:
        announce_all_reduce(self.op, "(body)", tensor, self.mesh, m)
        return super().all_reduce(tensor, op, m)


def announce_all_reduce(op: str, name: str, tensor: Tensor, mesh: DeviceMesh, m: int) -> None:
    if hooks.call_hooks:
        size = all_reduce_bytes(tensor.numel() * tensor.element_size(), mesh.size(m))
        announce(op, Transfer(name, "all-reduce", m, size))


def home_of(source: PlacementInfos, gradient: PlacementInfos) -> PlacementInfos:
    """Return where a gradient goes for a tensor that came from `source`. A sum can wait."""
    pairs = zip(source, gradient, strict=True)
    return tuple(s if s.kind == "S" else g if g.kind == "P" else REPLICATE for s, g in pairs)


def _as_labelled(placements: PlacementInfos) -> PlacementInfos:
    """Return the places that DTensor takes these for. It does not know the head-tail order."""
    return tuple(placement._replace(head_tail=False) for placement in placements)


@dataclass(frozen=True)
class DifferentiableRedistribution:
    """How the tensor `name` of a call to `op` moves, and how its gradient comes back.

    Attributes:
        like: specs whose spelling of strided shards the new DTensors take.
        is_announced: whether the hooks hear of the forward move. A plan tells them itself.
        is_differentiable: whether the result gets a gradient.
        is_view: whether the result is a view of another tensor, which autograd cannot see.
        is_anchored: whether to tie the gradient's collectives to the tokens' gradients. On a rank
            with an empty shard they may depend on nothing, and the compiler would drop them, or
            move them into the forward pass.
        result_gradient: makes the result a plain local tensor, whose gradient lies so.
        input_gradient: where the input's gradient must lie, as that of a plain tensor must. By
            default it goes to the shards that the input came from.
        read_gradient: gives the true places of a gradient from those of its placements. By
            default the gradient is in the order in which the result was.
    """

    op: str
    name: str
    mesh: DeviceMesh
    move: Redistribution
    like: Sequence[Any] = ()
    is_announced: bool = True
    is_differentiable: bool = True
    is_view: bool = False
    is_anchored: bool = False
    result_gradient: PlacementInfos | None = None
    input_gradient: PlacementInfos | None = None
    read_gradient: Callable[[PlacementInfos], PlacementInfos] | None = None

    def __call__(self, tensor: Tensor, before_backward: Callable[[], None] | None = None) -> Any:
        return together([self], [tensor], None, before_backward)[1][0]

    def forward(self, tensor: Tensor) -> Tensor:
        local = dtensors.local_of(tensor)
        if not self.move.changes_nothing:
            local = self._carry(local, self.move, self.name if self.is_announced else None)
        if self.result_gradient is not None:
            # A version counter of its own shows whether the code that gets it writes to it.
            return local.clone() if internals.is_tracing() else local.data
        result = self._wrap(local.detach(), self.move.target, self.move.final_shape)
        # Autograd refuses a write to a view that a Function returns.
        return result.view_as(result) if self.is_view and tensor.requires_grad else result

    def backward(self, grad: Tensor, input_is_dtensor: bool, token: Tensor | None) -> Tensor:
        move, name = self.move, f"the gradient of {self.name}"
        local, placements = self._unwrapped(grad, name)
        if self.is_anchored and token is not None:
            local = depending_on(local, [token])
        if repeat := move.repeat:
            # Where the input was replicated, each rank's copies give a term. That spares a gather.
            summed_in = tuple(
                PARTIAL if (home.kind, found.kind) == ("R", "S") else home
                for home, found in zip(
                    home_of(repeat.placements, placements), placements, strict=True
                )
            )
            to_copies = Redistribution(
                move.final_shape, placements, summed_in, move.mesh, pads=True
            )
            local, placements = self._carry(local, to_copies, name), summed_in
            if self.mesh.get_coordinate() is not None:
                local = sum_repeats(local, repeat)
        home = self.input_gradient or home_of(move.source, placements)
        local = self._carry(local, Redistribution(move.shape, placements, home, move.mesh), name)
        return self._wrap(local, home, move.shape) if input_is_dtensor else local

    def differentiable_backward(self, grad: Tensor, input_is_dtensor: bool) -> Tensor:
        """The backward pass under `create_graph=True`."""
        move = self.move
        is_reordered = any(placement.head_tail for placement in (*move.source, *move.target))
        if not (input_is_dtensor and isinstance(grad, DTensor)) or move.repeat or is_reordered:
            raise NotImplementedError(
                f"{self.op} has no second derivative on DTensors. Drop create_graph."
            )
        home = home_of(move.source, dtensors.placement_infos_of(dtensors.dtensor_spec_of(grad)))
        return redistribute(grad, home, self.op, f"the gradient of {self.name}")

    def _unwrapped(self, grad: Tensor, name: str) -> tuple[Tensor, PlacementInfos]:
        """Return this rank's part of the result's gradient, and its true places."""
        move, local = self.move, collectives.wait(dtensors.local_of(grad))
        if self.result_gradient is not None:
            return local, self.result_gradient
        placements = (REPLICATE,) * self.mesh.ndim
        if isinstance(grad, DTensor):
            placements = dtensors.placement_infos_of(dtensors.dtensor_spec_of(grad))
        if self.read_gradient:
            return local, self.read_gradient(placements)
        if (labels := _as_labelled(move.target)) == move.target:
            return local, placements
        # Whatever DTensor did with the gradient went by the labels. Undo that first.
        home = home_of(labels, placements)
        local = self._carry(
            local, Redistribution(move.final_shape, placements, home, move.mesh), name
        )
        return local, home_of(move.target, placements)

    def _carry(self, local: Tensor, move: Redistribution, name: str | None) -> Tensor:
        if (rank := self.mesh.get_coordinate()) is None or move.changes_nothing:
            return local
        if hooks.call_hooks and name:
            for transfer in move.transfers(name, local.dtype.itemsize):
                announce(self.op, transfer)
        return collectives.redistribute_local(local, move, self.mesh, rank)

    def _wrap(self, local: Tensor, placements: PlacementInfos, shape: Sequence[int]) -> DTensor:
        spec = dtensors.make_dtensor_spec(self.mesh, placements, shape, local.dtype, self.like)
        return dtensors.wrap(local.contiguous(), spec)


def redistribute(
    tensor: DTensor, target: PlacementInfos, op: str, name: str, is_announced: bool = True
) -> DTensor:
    """Return the tensor in these places. Its gradient goes back to the shards that it came from."""
    if any(map(dtensors.is_masked, tensor.placements)):
        dtensors.unmask(tensor)
    spec = dtensors.dtensor_spec_of(tensor)
    if (source := dtensors.placement_infos_of(spec)) == target:
        return tensor
    move = Redistribution(spec.shape, source, target, tuple(spec.mesh.shape))
    return DifferentiableRedistribution(op, name, spec.mesh, move, [spec], is_announced)(tensor)


def together(
    redistributions: Sequence[DifferentiableRedistribution],
    tensors: Sequence[Tensor],
    token: Tensor | None,
    before_backward: Callable[[], None] | None = None,
) -> tuple[Tensor, Sequence[Any]]:
    """Redistribute tensors in one autograd node, and return a token with the results.

    A token is an empty tensor. Whatever takes this one runs earlier in the backward pass than
    this node, and whatever made `token` runs later.
    """
    token, *results = _Redistribute.apply(redistributions, before_backward, token, *tensors)
    assert token is not None
    return token, results


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, redistributions: Any, before_backward: Any, token: Any, *tensors: Tensor
    ) -> Any:
        results = [r.forward(tensor) for r, tensor in zip(redistributions, tensors, strict=True)]
        pairs = zip(redistributions, results, strict=True)
        ctx.mark_non_differentiable(*(result for r, result in pairs if not r.is_differentiable))
        ctx.set_materialize_grads(False)
        ctx.redistributions, ctx.before_backward = redistributions, before_backward
        ctx.tensors = [
            (isinstance(tensor, DTensor), result.shape, result.dtype)
            for tensor, result in zip(tensors, results, strict=True)
        ]
        ctx.device = (tensors[0] if tensors else token).device
        return torch.empty(0, device=ctx.device), *results

    @staticmethod
    def backward(ctx: Any, token: Any, *grads: Any) -> tuple[Any, ...]:
        if ctx.before_backward:
            ctx.before_backward()
        results, needs = [], []
        for redistribution, (is_dtensor, shape, dtype), grad, is_needed in zip(
            ctx.redistributions, ctx.tensors, grads, ctx.needs_input_grad[3:], strict=True
        ):
            # A rank with an empty shard may lack a gradient, or need none. The others would wait
            # for it in the collectives, so it runs them all the same.
            if is_needed and grad is None and redistribution.result_gradient is not None:
                grad = torch.zeros(shape, dtype=dtype, device=ctx.device)
            if grad is not None and torch.is_grad_enabled():
                grad = redistribution.differentiable_backward(grad, is_dtensor)
            elif grad is not None:
                grad = redistribution.backward(grad, is_dtensor, token)
            if grad is not None and redistribution.is_anchored:
                needs.append(dtensors.local_of(grad))
            results.append(grad if is_needed else None)
        has_token = needs and ctx.needs_input_grad[2]
        token = depending_on(torch.empty(0, device=ctx.device), needs) if has_token else None
        return None, None, token, *results
