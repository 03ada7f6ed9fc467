"""Carry out a route on a local tensor, with the collectives that the cost model counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh

from .._notation.binding import surely
from .._notation.rules import Place
from .._planning.layout import block_sizes, ceil_div, chunk, local_shape, shard_size
from .._planning.routes import Step
from . import versions

T = TypeVar("T")


def waited(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def all_reduce(tensor: torch.Tensor, op: str, mesh: DeviceMesh, m: int) -> torch.Tensor:
    if surely(tensor.numel() == 0):
        return tensor
    terms, reduction = _as_terms(tensor, op)
    return _from_terms(waited(funcol.all_reduce(terms, reduction, (mesh, m))), op, mesh.size(m))


def _reduce_scatter(pieces: torch.Tensor, op: str, mesh: DeviceMesh, m: int) -> torch.Tensor:
    terms, reduction = _as_terms(pieces, op)
    if reduction != "sum" and terms.is_cpu and versions.GLOO_SCATTERS_ONLY_SUMS:
        return all_reduce(pieces, op, mesh, m)[mesh.get_local_rank(m)]
    total = waited(versions.reduce_scatter(terms, reduction, 0, (mesh, m)))
    return _from_terms(total[0], op, mesh.size(m))


def all_to_all(
    tensor: torch.Tensor, receive: list[int], send: list[int], mesh: DeviceMesh, m: int = 0
) -> torch.Tensor:
    return waited(funcol.all_to_all_single(tensor.contiguous(), receive, send, (mesh, m)))


def every_copy(tensor: torch.Tensor, mesh: DeviceMesh, m: int) -> torch.Tensor:
    """Stack the tensors of one shape that the ranks along a mesh dim hold."""
    return waited(versions.all_gather(tensor.unsqueeze(0).contiguous(), 0, (mesh, m)))


def every_object(value: T, mesh: DeviceMesh) -> list[T]:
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


def follow(
    tensor: torch.Tensor,
    steps: Sequence[Step],
    shape: Sequence[int],
    mesh: DeviceMesh,
    rank: Sequence[int],
) -> torch.Tensor:
    """Return this rank's part of a tensor of global `shape` after the steps."""
    for step in steps:
        m = step.mesh_dim
        old, new = step.before[m], step.after[m]
        ranks = mesh.size(m)
        if step.kind == "slice":
            tensor = _slice(tensor, new, ranks, rank[m])
        elif step.kind == "make-partial":
            tensor = _make_partial(tensor, old, new, ranks, rank[m])
        elif step.kind == "all-reduce":
            tensor = all_reduce(tensor, old.op, mesh, m)
        else:
            wanted = local_shape(shape, step.after, tuple(mesh.shape), rank)
            tensor = _exchange(tensor, old, new, wanted, mesh, m)
    return tensor.contiguous()


def _exchange(
    tensor: torch.Tensor, old: Place, new: Place, wanted: list[int], mesh: DeviceMesh, m: int
) -> torch.Tensor:
    """All-gather, reduce-scatter or all-to-all, on chunks that are padded to one size."""
    ranks = mesh.size(m)
    if old.kind == "S":
        tensor = _pad(tensor, old.dim, shard_size(wanted[old.dim], old.blocks, ranks, 0))
    if surely(tensor.numel() == 0):  # then it is on every rank of the group
        return tensor.new_empty(wanted)
    pieces = _cut(tensor, new, ranks) if new.kind == "S" else tensor.unsqueeze(0)
    if old.kind == "P":
        tensor = _reduce_scatter(pieces, old.op, mesh, m)
    elif new.kind == "S":
        tensor = _join(all_to_all(pieces, [1] * ranks, [1] * ranks, mesh, m), old, wanted[old.dim])
    else:
        tensor = _join(every_copy(tensor, mesh, m), old, wanted[old.dim])
    return tensor.narrow(new.dim, 0, wanted[new.dim]) if new.kind == "S" else tensor


def _make_partial(
    tensor: torch.Tensor, old: Place, new: Place, ranks: int, rank: int
) -> torch.Tensor:
    if old.kind == "P":
        return tensor * ranks if new.op == "avg" else tensor / ranks
    return tensor if new.op == "avg" or rank == 0 else torch.zeros_like(tensor)


def _slice(tensor: torch.Tensor, place: Place, ranks: int, rank: int) -> torch.Tensor:
    size = tensor.size(place.dim)
    if place.blocks == 1:
        return tensor.narrow(place.dim, *chunk(size, ranks, rank))
    length = shard_size(size, place.blocks, ranks, rank)
    return _cut(tensor, place, ranks)[rank].narrow(place.dim, 0, length)


def _pad(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    extra = size - tensor.size(dim)
    if isinstance(extra, int) and extra == 0:
        return tensor
    if surely(tensor.numel() == 0):  # older versions of torch refuse to pad it
        return tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, extra])


def _cut(tensor: torch.Tensor, place: Place, ranks: int) -> torch.Tensor:
    """Return every rank's shard, padded, along a new first dim."""
    dim, size = place.dim, tensor.size(place.dim)
    width = shard_size(size, place.blocks, ranks, 0)
    if place.blocks == 1:
        padded = _pad(tensor, dim, ranks * width)
    else:
        blank = tensor.new_zeros((*tensor.shape[:dim], ranks * width, *tensor.shape[dim + 1 :]))
        padded = blank.index_copy(dim, _positions(size, place.blocks, ranks, tensor.device), tensor)
    return padded.unflatten(dim, (ranks, width)).movedim(dim, 0)


def _join(pieces: torch.Tensor, place: Place, size: int) -> torch.Tensor:
    """Undo `_cut`."""
    dim = place.dim
    padded = pieces.movedim(0, dim).flatten(dim, dim + 1)
    if place.blocks == 1:
        return padded.narrow(dim, 0, size)
    return padded.index_select(dim, _positions(size, place.blocks, pieces.size(0), pieces.device))


def _positions(size: int, blocks: int, ranks: int, device: torch.device) -> torch.Tensor:
    """Return where each index of a strided dim lies when the padded shards stand in a row."""
    length, full, rest = block_sizes(size, blocks)
    index = torch.arange(size, device=device)
    block, within = index // max(length, 1), index % max(length, 1)
    full_step = ceil_div(length, ranks)
    step = torch.where(block < full, full_step, ceil_div(rest, ranks))
    owner = within // step
    per_block = (length - owner * full_step).clamp(0, full_step)
    return owner * shard_size(size, blocks, ranks, 0) + block * per_block + within % step
