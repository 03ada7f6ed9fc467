"""The real collectives, on the process groups of a `DeviceMesh`. Each waits for its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._notation.signature import is_8_bit_float
from .._notation.sizes import guard_or_false
from .._planning.redistribution import Redistribution
from .._runtime import redistribution as runtime
from . import internals
from .internals import wait

T = TypeVar("T")


def all_reduce(tensor: Tensor, op: str, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    if guard_or_false(tensor.numel() == 0):
        return tensor
    terms, backend_op = _before_reduction(tensor, op)
    total = wait(internals.all_reduce(terms, backend_op, (mesh, mesh_dim)))
    return _after_reduction(total, op, mesh.size(mesh_dim))


def _reduce_scatter(pieces: Tensor, op: str, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    terms, backend_op = _before_reduction(pieces, op)
    if backend_op != "sum" and terms.is_cpu and internals.GLOO_SCATTERS_ONLY_SUMS:
        return all_reduce(pieces, op, mesh, mesh_dim)[mesh.get_local_rank(mesh_dim)]
    total = wait(internals.reduce_scatter(terms, backend_op, 0, (mesh, mesh_dim)))
    return _after_reduction(total[0], op, mesh.size(mesh_dim))


def all_to_all(
    tensor: Tensor, receive: list[int], send: list[int], mesh: DeviceMesh, mesh_dim: int = 0
) -> Tensor:
    """Exchange rows. `receive` and `send` count them for each rank."""
    return _send(lambda x: internals.all_to_all(x, receive, send, (mesh, mesh_dim)), tensor)


def all_gather(tensor: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    """Stack the tensors of one shape that the ranks along a mesh dim hold."""
    return _send(lambda x: internals.all_gather(x, 0, (mesh, mesh_dim)), tensor.unsqueeze(0))


def _send(collective: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Run a collective that adds nothing. 8-bit floats travel as bytes, which all backends take."""
    if is_8_bit_float(tensor.dtype):
        return _send(collective, tensor.view(torch.uint8)).view(tensor.dtype)
    return wait(collective(tensor.contiguous()))


def all_gather_object(
    value: T, mesh: DeviceMesh, mesh_dims: Sequence[int] | None = None
) -> list[T]:
    """Return the value of every rank along these mesh dims, or all, in the order of the mesh."""
    values = [value]
    for mesh_dim in reversed(range(mesh.ndim) if mesh_dims is None else mesh_dims):
        gathered: list[list[T]] = [[] for _ in range(mesh.size(mesh_dim))]
        dist.all_gather_object(gathered, values, mesh.get_group(mesh_dim))
        values = [item for items in gathered for item in items]
    return values


def _before_reduction(tensor: Tensor, op: str) -> tuple[Tensor, str]:
    """Return what to reduce, and how. Not every backend has "avg", and none has "norm 2"."""
    if op.startswith("norm"):
        return (tensor ** _norm_order(op)).contiguous(), "sum"
    return tensor.contiguous(), "sum" if op == "avg" else op


def _after_reduction(total: Tensor, op: str, ranks: int) -> Tensor:
    if op.startswith("norm"):
        return total ** (1 / _norm_order(op))
    return total / ranks if op == "avg" else total


def _norm_order(op: str) -> float:
    return float(op.split()[1])


class MeshCollectives:
    """The runtime's `RedistributionCollectives`, on a real mesh."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        return all_reduce(tensor, op, self.mesh, mesh_dim)

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        return all_gather(tensor, self.mesh, mesh_dim)

    def reduce_scatter(self, pieces: Tensor, op: str, mesh_dim: int) -> Tensor:
        return _reduce_scatter(pieces, op, self.mesh, mesh_dim)

    def all_to_all(self, pieces: Tensor, mesh_dim: int) -> Tensor:
        one_each = [1] * self.mesh.size(mesh_dim)
        return all_to_all(pieces, one_each, one_each, self.mesh, mesh_dim)


def redistribute_local(
    tensor: Tensor, redistribution: Redistribution, mesh: DeviceMesh, coordinate: Sequence[int]
) -> Tensor:
    """Return this rank's local tensor after the redistribution. Autograd does not see it."""
    return runtime.redistribute_local(tensor, redistribution, coordinate, MeshCollectives(mesh))
