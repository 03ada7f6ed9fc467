"""The real collectives, on the process groups of a `DeviceMesh`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._notation.binding import guard_or_false
from .._planning.redistribution import Redistribution
from .._runtime import redistribution
from . import internals

T = TypeVar("T")


def wait(tensor: Any) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, internals.AsyncTensor) else tensor


def all_reduce(tensor: torch.Tensor, op: str, mesh: DeviceMesh, m: int) -> torch.Tensor:
    if guard_or_false(tensor.numel() == 0):
        return tensor
    terms, reduction = _as_terms(tensor, op)
    return _from_terms(wait(internals.all_reduce(terms, reduction, (mesh, m))), op, mesh.size(m))


def _reduce_scatter(pieces: torch.Tensor, op: str, mesh: DeviceMesh, m: int) -> torch.Tensor:
    terms, reduction = _as_terms(pieces, op)
    if reduction != "sum" and terms.is_cpu and internals.GLOO_SCATTERS_ONLY_SUMS:
        return all_reduce(pieces, op, mesh, m)[mesh.get_local_rank(m)]
    total = wait(internals.reduce_scatter(terms, reduction, 0, (mesh, m)))
    return _from_terms(total[0], op, mesh.size(m))


def all_to_all(
    tensor: torch.Tensor, receive: list[int], send: list[int], mesh: DeviceMesh, m: int = 0
) -> torch.Tensor:
    return wait(internals.all_to_all(tensor.contiguous(), receive, send, (mesh, m)))


def all_gather(tensor: torch.Tensor, mesh: DeviceMesh, m: int) -> torch.Tensor:
    """Stack the tensors of one shape that the ranks along a mesh dim hold."""
    return wait(internals.all_gather(tensor.unsqueeze(0).contiguous(), 0, (mesh, m)))


def all_gather_object(value: T, mesh: DeviceMesh) -> list[T]:
    """Return every rank's value, in the order of the mesh."""
    values = [value]
    for m in reversed(range(mesh.ndim)):
        lists: list[Any] = [None] * mesh.size(m)
        torch.distributed.all_gather_object(lists, values, mesh.get_group(m))
        values = [item for items in lists for item in items]
    return values


def _as_terms(tensor: torch.Tensor, op: str) -> tuple[torch.Tensor, str]:
    """Not every backend averages, and none takes norms: make sums of those."""
    if op.startswith("norm"):
        tensor = tensor ** float(op.split()[1])
    return tensor.contiguous(), "sum" if op == "avg" or op.startswith("norm") else op


def _from_terms(total: torch.Tensor, op: str, ranks: int) -> torch.Tensor:
    if op.startswith("norm"):
        return total ** (1 / float(op.split()[1]))
    return total / ranks if op == "avg" else total


class MeshCollectives:
    """The runtime's `Exchanges`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def all_reduce(self, tensor: torch.Tensor, op: str, m: int) -> torch.Tensor:
        return all_reduce(tensor, op, self.mesh, m)

    def all_gather(self, tensor: torch.Tensor, m: int) -> torch.Tensor:
        return all_gather(tensor, self.mesh, m)

    def reduce_scatter(self, pieces: torch.Tensor, op: str, m: int) -> torch.Tensor:
        return _reduce_scatter(pieces, op, self.mesh, m)

    def all_to_all(self, pieces: torch.Tensor, m: int) -> torch.Tensor:
        one_each = [1] * self.mesh.size(m)
        return all_to_all(pieces, one_each, one_each, self.mesh, m)


def redistribute_local(
    tensor: torch.Tensor, move: Redistribution, mesh: DeviceMesh, rank: Sequence[int]
) -> torch.Tensor:
    """Return this rank's part of a tensor after the move."""
    return redistribution.redistribute_local(tensor, move, rank, MeshCollectives(mesh))
