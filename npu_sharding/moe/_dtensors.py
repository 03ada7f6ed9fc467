"""Between DTensors and local tensors. All data moves by our own routes, in both directions.

`to_local` and `from_local` would call torch's `redistribute` for a gradient with other placements
than they expect, so each is paired with a `_Redistribute` that delivers the expected ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._adapter.dtensors import to_placement_info
from .._adapter.redistribution import redistribute
from .._adapter.versions import VersionLinks
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, PlacementInfos

Placements = Sequence[Placement]
Label = tuple[str, str]  # the call and its argument, as errors name them


def to_local(tensor: DTensor, placements: Placements, label: Label) -> Tensor:
    """Return this rank's part under `placements`.

    Where they say `Partial`, the part is a replica, and its gradient is one term of a sum.
    """
    moved = _redistribute(tensor, _reduced(placements), _reduced(tensor.placements), label)
    return moved.to_local(grad_placements=placements)


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    shape: Sequence[int],
    source: Placements,
    target: Placements,
    label: Label,
) -> DTensor:
    """Return the DTensor of which `local` is a part under `source`, redistributed to `target`."""
    return _redistribute(_wrapped(local, mesh, source, shape), target, _reduced(source), label)


def term(tensor: DTensor, label: Label) -> Tensor:
    """Return this rank's term of a DTensor on a 1-D mesh. The ranks' terms add up to it."""
    return _as_partial(tensor, label).to_local(grad_placements=[Replicate()])


class FromLocalReplicated(torch.autograd.Function):
    """`from_local` as `Replicate`, whose gradient stays a term where that would reduce it."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh) -> Tensor:
        return DTensor.from_local(local.detach(), mesh, [Replicate()])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if not isinstance(grad, DTensor):  # the zeros that autograd makes for an unused output
            return grad, None
        return term(grad, ("moe.dispatch", "the gradient of its result")), None


def guard_against_writes(result: Tensor, source: Tensor, label: Label) -> Tensor:
    """Make the backward pass through `result` raise if the DTensor `source` was changed in place.

    Autograd misses that where it saved the local tensor, which has a version counter of its own.
    """
    if torch.compiler.is_compiling() or not (isinstance(source, DTensor) and result.requires_grad):
        return result
    call, name = label
    versions = VersionLinks()
    versions.forbid_writes(
        source,
        f"{call}: '{name}' is needed for the backward pass, and has been modified by an inplace "
        "operation since. Change a clone of it.",
    )
    return _BeforeBackward.apply(result, versions.propagate)


class _BeforeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, check: Callable[[], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.check = check
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        ctx.check()
        return grad, None


def _reduced(placements: Placements) -> list[Placement]:
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def _wrapped(
    local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
) -> DTensor:
    model = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=model.shape, stride=model.stride())


def _redistribute(
    tensor: DTensor, target: Placements, grad_target: Placements, label: Label
) -> DTensor:
    # An argument in a graph may be a tuple of constants, but no placement object.
    fields = [
        tuple(tuple(to_placement_info(placement, tensor.ndim)) for placement in placements)
        for placements in (target, grad_target)
    ]
    return _redistribute_in_graph(tensor, fields[0], fields[1], label)


@torch.compiler.allow_in_graph
def _redistribute_in_graph(tensor: DTensor, target: Any, grad_target: Any, label: Label) -> DTensor:
    places = [tuple(PlacementInfo(*fields) for fields in side) for side in (target, grad_target)]
    return _Redistribute.apply(tensor, *places, label)


@torch.compiler.allow_in_graph
def _as_partial(tensor: DTensor, label: Label) -> DTensor:
    """A shard is padded with zeros, so that no rank waits for one whose rows are placed wrongly."""
    mesh, (placement,) = tensor.device_mesh, tensor.placements
    if type(placement) is Shard:
        local, dim = to_local(tensor, [placement], label), placement.dim % tensor.ndim
        size = tensor.shape[dim]
        before = torch.sym_min(-(-size // mesh.size()) * mesh.get_local_rank(), size)
        after = size - before - local.shape[dim]
        padded = F.pad(local, [0, 0] * (tensor.ndim - 1 - dim) + [before, after])
        tensor = _wrapped(padded, mesh, [Partial()], tensor.shape)
    return _Redistribute.apply(tensor, (PARTIAL,), (REPLICATE,), label)


class _Redistribute(torch.autograd.Function):
    """`redistribute`, with given places for the gradient too, even if the tensor does not move.

    To communicate is what `moe` is called for, so `strict()` and `traffic()` do not hear of it.
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: DTensor, target: PlacementInfos, grad_target: PlacementInfos, label: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.grad_target, ctx.label = grad_target, label
        call, name = label
        moved = redistribute(tensor, target, call, name, is_reported=False)
        # Autograd would take a returned input for a view, and forbid changing it in place.
        return tensor.detach() if moved is tensor else moved

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> Any:
        call, name = ctx.label
        if grad is not None:
            name = f"the gradient of {name}"
            grad = redistribute(grad, ctx.grad_target, call, name, is_reported=False)
        return grad, None, None, None
