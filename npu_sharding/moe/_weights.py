"""`Route.local`: this rank's experts of a DTensor weight.

The checks read only the weight's global shape, placements and mesh, so all ranks agree on them.
"""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._adapter.internals import without_modes
from .._errors import ShardingError
from ._dtensors import count_common_ranks, from_local, guard_against_writes, partial_to_replicate

_LABEL = "Route.local", "weight"
#: The name of a mesh that `dispatch` got, the dims of the weight's mesh that span it, and the ranks
#: of its process group. It is a bare tuple, which Dynamo can pass to an `allow_in_graph` function.
_RankOrder = tuple[str, tuple[int, ...], tuple[int, ...]]


def local_experts(
    weight: DTensor, experts_per_rank: int, mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None
) -> Tensor:
    """Return the experts whose rows `dispatch` sends to this rank."""
    weight_mesh = weight.device_mesh
    tp_mesh_dims = []
    expert_mesh_dims = []
    for mesh_dim in range(weight_mesh.ndim):
        if weight_mesh.size(mesh_dim) == 1:
            continue
        if count_common_ranks(weight_mesh, mesh_dim, tp_mesh) > 1:
            tp_mesh_dims.append(mesh_dim)
        else:
            expert_mesh_dims.append(mesh_dim)

    fits_mesh = _fits_mesh(weight, expert_mesh_dims, experts_per_rank, mesh)
    if not fits_mesh or not _fits_tp_mesh(weight, tp_mesh_dims):
        raise ShardingError(
            f"Route.local: the weight is {list(weight.shape)} {weight.placements}. Pass all "
            "the experts, Shard(0) on dispatch's 'mesh', with no other mesh dim than 'tp_mesh'."
        )

    orders = []
    if mesh is not None and expert_mesh_dims:
        orders.append(("mesh", tuple(expert_mesh_dims), _ranks_of(mesh)))
    if tp_mesh is not None and tp_mesh_dims:
        orders.append(("tp_mesh", tuple(tp_mesh_dims), _ranks_of(tp_mesh)))
    local = _check_orders_and_unwrap(weight, tuple(orders))

    if tp_mesh is not None:
        shape = experts_per_rank, *weight.shape[1:]
        placement = weight.placements[tp_mesh_dims[0]] if tp_mesh_dims else Replicate()
        local = from_local(local, tp_mesh, shape, [placement], [placement], _LABEL)
    return guard_against_writes(local, weight, _LABEL)


def _fits_mesh(
    weight: DTensor, mesh_dims: list[int], experts_per_rank: int, mesh: DeviceMesh | None
) -> bool:
    """Whether the weight has all the experts, and `mesh_dims` split them over `mesh`'s ranks."""
    for mesh_dim in mesh_dims:
        if not _splits_experts(weight.placements[mesh_dim], weight.ndim):
            return False
        if count_common_ranks(weight.device_mesh, mesh_dim, mesh) <= 1:
            return False
    # A weight on `tp_mesh` alone has only this rank's experts, as a plain one does.
    num_ranks = mesh.size() if mesh is not None and mesh_dims else 1
    return weight.shape[:1] == (experts_per_rank * num_ranks,)


def _fits_tp_mesh(weight: DTensor, mesh_dims: list[int]) -> bool:
    """Whether one placement on `tp_mesh` says the same as the weight's on `mesh_dims`."""
    if not mesh_dims:
        return True
    placement = weight.placements[mesh_dims[0]]
    if _splits_experts(placement, weight.ndim):
        return False
    if not all(weight.placements[mesh_dim] == placement for mesh_dim in mesh_dims):
        return False
    if len(mesh_dims) > 1 and isinstance(placement, Shard):
        # Nested shards are those of one flat mesh dim only if they are even.
        num_ranks = math.prod([weight.device_mesh.size(mesh_dim) for mesh_dim in mesh_dims])
        return weight.shape[placement.dim] % num_ranks == 0
    return True


def _splits_experts(placement: Placement, ndim: int) -> bool:
    return type(placement) is Shard and placement.dim in (0, -ndim)


def _ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(mesh.get_group()))


# If Dynamo traced this, it would guard on the identity of the weight's mesh. A mesh that is sliced
# anew in each step, as by `mesh["ep"]`, would then make a new graph each time.
@torch.compiler.allow_in_graph
def _check_orders_and_unwrap(weight: DTensor, orders: tuple[_RankOrder, ...]) -> Tensor:
    with without_modes():
        for name, mesh_dims, group_ranks in orders:
            _check_order(weight.device_mesh.mesh, name, mesh_dims, group_ranks)
    return weight.to_local(grad_placements=partial_to_replicate(weight.placements))


def _check_order(
    mesh_ranks: Tensor, name: str, mesh_dims: tuple[int, ...], group_ranks: tuple[int, ...]
) -> None:
    """Raise unless this rank's slice of `mesh_ranks` along `mesh_dims` lists `group_ranks`."""
    slice_size = math.prod(mesh_ranks.shape[mesh_dim] for mesh_dim in mesh_dims)
    last_dims = tuple(range(-len(mesh_dims), 0))
    slices = mesh_ranks.movedim(mesh_dims, last_dims).reshape(-1, slice_size).tolist()
    own_slice = next(ranks for ranks in slices if dist.get_rank() in ranks)
    # If only another slice is out of order, its ranks raise, and so this rank must too.
    orders_differ = any(_argsort(ranks) != _argsort(own_slice) for ranks in slices)
    if tuple(own_slice) != group_ranks or orders_differ:
        raise ShardingError(
            f"Route.local: the weight's mesh is {mesh_ranks.tolist()}, and the process group of "
            f"dispatch's '{name}' has the ranks {list(group_ranks)}. Put the weight on a mesh that "
            "lists the same ranks in that order."
        )


def _argsort(ranks: list[int]) -> list[int]:
    return sorted(range(len(ranks)), key=lambda index: ranks[index])
