"""Convert between DTensors and local tensors, with this package's redistribution in both passes.

torch's `redistribute` gives wrong values for nested uneven shards once a mesh has been flattened.
`DTensor.to_local` and `DTensor.from_local` call it when a gradient arrives in other placements than
they expect. So each is paired here with a `_Redistribute`, which delivers the expected ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._adapter.dtensors import to_placement_info
from .._adapter.redistribution import redistribute
from .._adapter.version_counters import VersionLinks
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, PlacementInfos

Placements = Sequence[Placement]
#: A function and one of its tensors, as errors name them: ("moe.combine", "rows").
Label = tuple[str, str]
#: The fields of a `PlacementInfo` for each mesh dim.
_PlacementFields = tuple[tuple[object, ...], ...]


def mesh_of(tensor: Tensor) -> DeviceMesh | None:
    return tensor.device_mesh if isinstance(tensor, DTensor) else None


def count_common_ranks(mesh: DeviceMesh, mesh_dim: int, other: DeviceMesh | None) -> int:
    """Count the ranks that lie both along `mesh_dim` of `mesh` and on the 1-D mesh `other`.

    This rank lies on both, so they overlap if the count is more than 1.
    """
    if other is None:
        return 0
    ranks = dist.get_process_group_ranks(mesh.get_group(mesh_dim))
    other_ranks = dist.get_process_group_ranks(other.get_group())
    return len(set(ranks) & set(other_ranks))


def partial_to_replicate(placements: Placements) -> list[Placement]:
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def to_local(tensor: DTensor, placements: Placements, label: Label) -> Tensor:
    """Redistribute to `placements`, and return the local tensor.

    `Partial` there means that the tensor is replicated, and that its gradient is partial.
    """
    target = partial_to_replicate(placements)
    grad_target = partial_to_replicate(tensor.placements)
    return _redistribute(tensor, target, grad_target, label).to_local(grad_placements=placements)


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    shape: Sequence[int],
    source: Placements,
    target: Placements,
    label: Label,
) -> DTensor:
    """Make a DTensor of the global `shape` that is placed as `source`, and move it to `target`."""
    tensor = _from_local_with_shape(local, mesh, source, shape)
    return _redistribute(tensor, target, partial_to_replicate(source), label)


def to_local_partial(tensor: DTensor, label: Label) -> Tensor:
    """Return the local tensor of a DTensor on a 1-D mesh, as if that were `Partial(sum)`."""
    return _to_partial(tensor, label).to_local(grad_placements=[Replicate()])


class FromLocalReplicated(torch.autograd.Function):
    """`DTensor.from_local` as `Replicate`, but the local gradient is this rank's term of a sum.

    torch's would all-reduce the gradient of the rows. It is cheaper to reduce that of the tokens.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh) -> DTensor:
        return DTensor.from_local(local.detach(), mesh, [Replicate()])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not isinstance(grad, DTensor):  # the zeros that autograd makes for an unused output
            return grad, None
        return to_local_partial(grad, ("moe.dispatch", "the gradient of its result")), None


def guard_against_writes(result: Tensor, source: Tensor, label: Label) -> Tensor:
    """Make the backward pass through `result` raise if the DTensor `source` was changed in place.

    Autograd misses that where it saved the local tensor, which has a version counter of its own.
    """
    if torch.compiler.is_compiling() or not isinstance(source, DTensor) or not result.requires_grad:
        return result
    function, name = label
    versions = VersionLinks()
    versions.forbid_writes(
        source,
        f"{function}: '{name}' is needed for the backward pass, and has been modified by an "
        "inplace operation since. Change a clone of it.",
    )
    return _CheckBeforeBackward.apply(result, versions.propagate)


class _CheckBeforeBackward(torch.autograd.Function):
    """The identity, whose backward pass first calls `check`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, check: Callable[[], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.check = check
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.check()
        return grad, None


def _from_local_with_shape(
    local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
) -> DTensor:
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def _redistribute(
    tensor: DTensor, target: Placements, grad_target: Placements, label: Label
) -> DTensor:
    # Dynamo can pass tuples of constants to an `allow_in_graph` function, but no placements.
    target_fields = _to_fields(target, tensor.ndim)
    grad_fields = _to_fields(grad_target, tensor.ndim)
    return _redistribute_in_graph(tensor, target_fields, grad_fields, label)


def _to_fields(placements: Placements, ndim: int) -> _PlacementFields:
    return tuple(tuple(to_placement_info(placement, ndim)) for placement in placements)


@torch.compiler.allow_in_graph
def _redistribute_in_graph(
    tensor: DTensor, target_fields: _PlacementFields, grad_fields: _PlacementFields, label: Label
) -> DTensor:
    target = tuple(map(PlacementInfo._make, target_fields))
    grad_target = tuple(map(PlacementInfo._make, grad_fields))
    return _Redistribute.apply(tensor, target, grad_target, label)


@torch.compiler.allow_in_graph
def _to_partial(tensor: DTensor, label: Label) -> DTensor:
    mesh = tensor.device_mesh
    (placement,) = tensor.placements
    if type(placement) is Shard:
        # A shard becomes a term by padding it with zeros. That takes no collective, so no rank
        # hangs if another one passed rows in a different placement.
        local = to_local(tensor, [placement], label)
        dim = placement.dim % tensor.ndim
        size = tensor.shape[dim]
        chunk_size = -(-size // mesh.size())  # rounded up, as in torch.chunk
        before = torch.sym_min(chunk_size * mesh.get_local_rank(), size)
        after = size - before - local.shape[dim]
        num_later_dims = tensor.ndim - 1 - dim
        padded = F.pad(local, [0, 0] * num_later_dims + [before, after])
        tensor = _from_local_with_shape(padded, mesh, [Partial()], tensor.shape)
    return _Redistribute.apply(tensor, (PARTIAL,), (REPLICATE,), label)


class _Redistribute(torch.autograd.Function):
    """Redistribute a tensor to `target`, and its gradient to `grad_target`.

    Users call `moe` in order to communicate, so `debug.strict()` and `debug.traffic()` ignore this.
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: DTensor, target: PlacementInfos, grad_target: PlacementInfos, label: Label
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grad_target = grad_target
        ctx.label = label
        function, name = label
        result = redistribute(tensor, target, function, name, is_reported=False)
        # Autograd would take a returned input for a view, and forbid changing it in place.
        return tensor.detach() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[DTensor | None, ...]:
        function, name = ctx.label
        if grad is not None:
            name = f"the gradient of {name}"
            grad = redistribute(grad, ctx.grad_target, function, name, is_reported=False)
        return grad, None, None, None
