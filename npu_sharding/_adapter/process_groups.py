"""The process group that `Part.group` gives to a kernel."""

from __future__ import annotations

import inspect
import uuid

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
        # torch would name the group by counts that differ between ranks, which would then wait for
        # each other for ever. So the first member chooses the name.
        name, *_ = collectives.all_gather_object(uuid.uuid4().hex, mesh, order.mesh_dims)
        with internals.naming_new_group(name):
            return _new_group(ranks, backend)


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
