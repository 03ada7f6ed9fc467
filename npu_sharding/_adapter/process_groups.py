"""The process group that `Part.group` gives to a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ShardingError
from .._planning.neighbours import ShardOrder
from . import collectives, internals


def group_of(mesh: DeviceMesh, order: ShardOrder) -> dist.ProcessGroup:
    """Return a group of the ranks that split a dim with this one, in the order of their shards.

    It is the mesh's own if that fits, or else any that this rank has, or else a new one.
    """
    coordinate = mesh.get_coordinate() or ()
    with internals.without_modes():
        grid = mesh.mesh
        ranks = [int(grid[order.coordinate_at(at, coordinate)]) for at in order.positions]
        of_mesh = mesh.get_group(order.mesh_dims[0] if order.mesh_dims else 0)
        backend = dist.get_backend(of_mesh)
        for group in (of_mesh, *internals.process_groups()):
            if dist.get_backend(group) == backend and dist.get_process_group_ranks(group) == ranks:
                return group
        _require_equally_many_groups(mesh, order.mesh_dims, ranks)
        return _new_group(ranks, backend)


def _require_equally_many_groups(
    mesh: DeviceMesh, mesh_dims: Sequence[int], ranks: list[int]
) -> None:
    """torch names a group that only its members make by how many groups each has. With different
    names they would wait for each other for ever."""
    counts = collectives.all_gather_object(len(internals.process_groups()), mesh, mesh_dims)
    if len(set(counts)) > 1:
        raise ShardingError(
            f"part.group cannot make a process group of the ranks {ranks}, since some are in more "
            "groups than others. Make it beforehand, with torch.distributed.new_group."
        )


def _new_group(ranks: list[int], backend: str) -> dist.ProcessGroup:
    """Only the members take part, since the other ranks of the job may not make this call."""
    if ranks == sorted(ranks):
        return dist.new_group(ranks, backend=backend, use_local_synchronization=True)
    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        raise ShardingError(
            f"part.group needs a process group of the ranks {ranks} in that order, which this "
            "torch cannot make. Upgrade torch, or shard the dim on one mesh dim."
        )
    return dist.new_group(ranks, backend=backend, use_local_synchronization=True, sort_ranks=False)
