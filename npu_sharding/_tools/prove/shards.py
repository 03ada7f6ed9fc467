"""Cut a whole tensor into every rank's local tensor, and put those together, in one process."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..._notation.rules import Place
from ..._planning.chunks import Mesh
from .compare import is_inexact

Rank = tuple[int, ...]


class Misshapen(Exception):
    """Local tensors do not have the shapes that their placements call for."""


def ranks_of(mesh: Mesh) -> list[Rank]:
    return list(itertools.product(*map(range, mesh)))


def scatter(
    tensor: Tensor, places: Sequence[Place], mesh: Mesh, generator: torch.Generator
) -> dict[Rank, Tensor]:
    """The terms of a partial tensor differ from rank to rank."""
    parts: dict[Rank, Tensor] = {(): tensor}
    for place, count in zip(places, mesh, strict=True):
        parts = {
            (*rank, i): piece
            for rank, part in parts.items()
            for i, piece in enumerate(_pieces(part, place, count, generator))
        }
    return parts


def _indices(size: int, place: Place, count: int) -> list[Tensor]:
    def chunks(index: Tensor, parts: int) -> list[Tensor]:
        return [*index.chunk(parts), *[index[:0]] * parts][:parts]

    blocks = [chunks(block, count) for block in chunks(torch.arange(size), place.blocks)]
    return [torch.cat(own) for own in zip(*blocks, strict=True)]


def _pieces(tensor: Tensor, place: Place, count: int, generator: torch.Generator) -> list[Tensor]:
    if place.kind == "S":
        indices = _indices(tensor.shape[place.dim], place, count)
        return [tensor.index_select(place.dim, index.to(tensor.device)) for index in indices]
    if place.kind == "R" or count == 1:
        return [tensor] * count
    noise = torch.randn(count, *tensor.shape, generator=generator)
    size = tensor.detach().abs().nan_to_num(0, 0) if is_inexact(tensor) else 3
    noise = (noise.to(tensor.device) * size / 2).to(tensor.dtype)
    if place.op in ("max", "min"):
        holder = torch.randint(count, tensor.shape, generator=generator).to(tensor.device)
        sign = 1 if place.op == "min" else -1
        return [tensor + sign * noise[i].abs() * (holder != i) for i in range(count)]
    if place.op not in ("sum", "avg"):
        raise ValueError(f"cannot make terms for Partial('{place.op}'). Use sum, avg, max or min.")
    total = tensor * count if place.op == "avg" else tensor
    return [total - noise[1:].sum(0, dtype=tensor.dtype), *noise[1:]]


def assemble(
    parts: Mapping[Rank, Tensor], places: Sequence[Place], mesh: Mesh, shape: Sequence[int]
) -> Iterator[Tensor]:
    """Yield the whole tensor once for each replica, since those may disagree."""

    def join(rank: Rank, size: list[int], replica: Rank) -> Tensor:
        m = len(rank)
        if m == len(mesh):
            if list(parts[rank].shape) != size:
                raise Misshapen(f"rank {list(rank)} holds {list(parts[rank].shape)}, not {size}")
            return parts[rank]
        place, dim = places[m], places[m].dim
        if place.kind == "R":
            return join((*rank, replica[m]), size, replica)
        if place.kind == "P":
            return reduce([join((*rank, i), size, replica) for i in range(mesh[m])], place.op)
        indices = _indices(size[dim], place, mesh[m])
        sizes = [[*size[:dim], len(index), *size[dim + 1 :]] for index in indices]
        whole = torch.cat([join((*rank, i), own, replica) for i, own in enumerate(sizes)], dim)
        return whole.index_select(dim, torch.cat(indices).argsort().to(whole.device))

    copies = tuple(n if place.kind == "R" else 1 for n, place in zip(mesh, places, strict=True))
    return (join((), list(shape), replica) for replica in ranks_of(copies))


def magnitudes(
    parts: Mapping[Rank, Tensor], places: Sequence[Place], mesh: Mesh, shape: Sequence[int]
) -> Tensor | None:
    """Return the sum of the terms' absolute values, if the tensor is partial."""
    if all(place.kind != "P" for place in places):
        return None
    return next(assemble({r: t.detach().abs() for r, t in parts.items()}, places, mesh, shape))


def reduce(terms: Sequence[Tensor], op: str) -> Tensor:
    stacked = torch.stack(list(terms))
    if op == "gather":
        return stacked
    if op.startswith("norm"):
        return torch.linalg.vector_norm(stacked, float(op.split()[1]), 0)
    method = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(op, op)
    return getattr(stacked, method)(0).to(stacked.dtype)
