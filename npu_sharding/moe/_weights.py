"""This rank's experts of a DTensor weight.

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
from ._dtensors import from_local, guard_against_writes
from ._tokens import count_common_ranks

_LABEL = "Route.local", "weight"
#: An argument of `dispatch`, the dims of the weight's mesh that stand for it, and its ranks.
_Group = tuple[str, tuple[int, ...], tuple[int, ...]]


def local_experts(
    weight: DTensor, per_rank: int, mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None
) -> Tensor:
    """Return the `per_rank` experts that `dispatch` sends this rank the rows for."""
    grid = weight.device_mesh
    dims = [m for m in range(grid.ndim) if grid.size(m) > 1]
    tp_dims = [m for m in dims if count_common_ranks(grid, m, tp_mesh) > 1]
    expert_dims = [m for m in dims if m not in tp_dims]
    on_tp = weight.placements[tp_dims[0]] if tp_dims else Replicate()

    # A weight on `tp_mesh` alone has only this rank's experts, as a plain one does.
    experts = per_rank * (mesh.size() if expert_dims and mesh is not None else 1)
    tp_ranks = math.prod([grid.size(m) for m in tp_dims])
    is_nested_unevenly = (
        len(tp_dims) > 1 and isinstance(on_tp, Shard) and weight.shape[on_tp.dim] % tp_ranks != 0
    )
    fits = (
        weight.shape[:1] == (experts,)
        and all(_is_by_expert(weight.placements[m], weight.ndim) for m in expert_dims)
        and all(count_common_ranks(grid, m, mesh) > 1 for m in expert_dims)
        and all(weight.placements[m] == on_tp for m in tp_dims)
        and not (_is_by_expert(on_tp, weight.ndim) or is_nested_unevenly)
    )
    if not fits:
        raise ShardingError(
            f"Route.local: the weight is {list(weight.shape)} {weight.placements}. Pass all "
            "the experts, Shard(0) on dispatch's 'mesh', with no other mesh dim than 'tp_mesh'."
        )
    groups = [
        (name, tuple(own_dims), tuple(dist.get_process_group_ranks(line.get_group())))
        for name, line, own_dims in (("mesh", mesh, expert_dims), ("tp_mesh", tp_mesh, tp_dims))
        if own_dims and line is not None
    ]
    local = _to_local_in_order(weight, tuple(groups))
    if tp_mesh is not None:
        shape = per_rank, *weight.shape[1:]
        local = from_local(local, tp_mesh, shape, [on_tp], [on_tp], _LABEL)
    return guard_against_writes(local, weight, _LABEL)


def _is_by_expert(placement: Placement, ndim: int) -> bool:
    return type(placement) is Shard and placement.dim in (0, -ndim)


@torch.compiler.allow_in_graph  # Dynamo cannot read a mesh's ranks without a guard on its identity
def _to_local_in_order(weight: DTensor, groups: tuple[_Group, ...]) -> Tensor:
    with without_modes():
        for group in groups:
            _check_order(weight.device_mesh.mesh, *group)
    gradient = [Replicate() if p.is_partial() else p for p in weight.placements]
    return weight.to_local(grad_placements=gradient)


def _check_order(grid: Tensor, name: str, dims: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Raise unless the slice of `grid` along `dims` through this rank lists the `wanted` ranks."""
    size = math.prod(grid.shape[m] for m in dims)
    slices = grid.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size).tolist()
    own = next(ranks for ranks in slices if dist.get_rank() in ranks)
    # If only another slice is out of order, its ranks raise, and so these must too.
    if tuple(own) != wanted or any(_order(ranks) != _order(own) for ranks in slices):
        raise ShardingError(
            f"Route.local: the weight's mesh is {grid.tolist()}, and the process group of "
            f"dispatch's '{name}' has the ranks {list(wanted)}. Put the weight on a mesh that "
            "lists the same ranks in that order."
        )


def _order(ranks: list[int]) -> list[int]:
    return sorted(range(len(ranks)), key=ranks.__getitem__)
