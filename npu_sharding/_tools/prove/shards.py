"""Cut a whole tensor into every rank's local tensor, and put those together, in one process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..._notation.rules import PlacementInfo
from ..._planning.chunks import MeshShape, chunk, shard_size
from .compare import abs_values, is_inexact

Rank = tuple[int, ...]


class ShapeMismatch(Exception):
    """Local tensors do not have the shapes that their placements call for."""


def ranks_of(mesh: MeshShape) -> list[Rank]:
    return list(itertools.product(*map(range, mesh)))


def scatter(
    tensor: Tensor, placements: Sequence[PlacementInfo], mesh: MeshShape, generator: torch.Generator
) -> dict[Rank, Tensor]:
    """The terms of a partial tensor differ from rank to rank."""
    parts: dict[Rank, Tensor] = {(): tensor}
    for placement, count in zip(placements, mesh, strict=True):
        parts = {
            (*rank, i): piece
            for rank, part in parts.items()
            for i, piece in enumerate(_pieces(part, placement, count, generator))
        }
    return parts


def _indices(size: int, placement: PlacementInfo, count: int) -> list[Tensor]:
    def chunks(index: Tensor, parts: int) -> list[Tensor]:
        return [*index.chunk(parts), *[index[:0]] * parts][:parts]

    if placement.head_tail:
        pieces = chunks(torch.arange(size, device="cpu"), 2 * count)
        return [torch.cat((pieces[i], pieces[-1 - i])) for i in range(count)]
    blocks = [
        chunks(block, count)
        for block in chunks(torch.arange(size, device="cpu"), placement.split_factor)
    ]
    return [torch.cat(own) for own in zip(*blocks, strict=True)]


def _pieces(
    tensor: Tensor, placement: PlacementInfo, count: int, generator: torch.Generator
) -> list[Tensor]:
    if placement.kind == "S" and placement.is_contiguous:
        lengths = [chunk(tensor.shape[placement.dim], count, i)[1] for i in range(count)]
        return [piece.contiguous() for piece in tensor.split(lengths, placement.dim)]
    if placement.kind == "S":
        indices = _indices(tensor.shape[placement.dim], placement, count)
        return [tensor.index_select(placement.dim, index.to(tensor.device)) for index in indices]
    if placement.kind == "R" or count == 1:
        return [tensor] * count
    if (
        tensor.itemsize == 1 and placement.reduce_op == "sum"
    ):  # any other terms could overflow or round
        holder = torch.randint(count, tensor.shape, generator=generator, device="cpu").to(
            tensor.device
        )
        return [(tensor.float() * (holder == i)).to(tensor.dtype) for i in range(count)]
    noise = torch.randn(count, *tensor.shape, generator=generator, device="cpu").to(tensor.device)
    size = tensor.detach().abs().nan_to_num_(0, 0).div_(2) if is_inexact(tensor) else 1.5
    noise = (noise * size).to(tensor.dtype)
    if placement.reduce_op in ("max", "min"):
        holder = torch.randint(count, tensor.shape, generator=generator, device="cpu").to(
            tensor.device
        )
        sign = 1 if placement.reduce_op == "min" else -1
        return [tensor + sign * noise[i].abs() * (holder != i) for i in range(count)]
    if placement.reduce_op not in ("sum", "avg"):
        raise ValueError(
            f"cannot make terms for Partial('{placement.reduce_op}'). Use sum, avg, max or min."
        )
    total = tensor * count if placement.reduce_op == "avg" else tensor
    return [total - noise[1:].sum(0, dtype=tensor.dtype), *noise[1:]]


def assemble(
    parts: Mapping[Rank, Tensor],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    shape: Sequence[int],
) -> Iterator[Tensor]:
    """Yield the whole tensor once for each replica, since those may disagree."""
    copies = tuple(
        n if placement.kind == "R" else 1 for n, placement in zip(mesh, placements, strict=True)
    )
    for replica in ranks_of(copies):
        yield _join(
            parts.__getitem__, list(zip(placements, mesh, replica, strict=True)), (), list(shape)
        )


def _join(
    part_of: Callable[[Rank], Tensor],
    cuts: Sequence[tuple[PlacementInfo, int, int]],
    rank: Rank,
    size: list[int],
) -> Tensor:
    """`cuts` has the place, the size and the chosen replica of each mesh dim that is left."""
    if not cuts:
        if list((part := part_of(rank)).shape) != size:
            raise ShapeMismatch(f"rank {list(rank)} holds {list(part.shape)}, not {size}")
        return part
    (placement, count, replica), *rest = cuts
    if placement.kind == "R":
        return _join(part_of, rest, (*rank, replica), size)
    if placement.kind == "P":
        return reduce(
            (_join(part_of, rest, (*rank, i), size) for i in range(count)), placement.reduce_op
        )
    dim = placement.dim
    lengths = [shard_size(size[dim], placement.split_factor, count, i) for i in range(count)]
    sizes = [[*size[:dim], length, *size[dim + 1 :]] for length in lengths]
    whole = torch.cat([_join(part_of, rest, (*rank, i), own) for i, own in enumerate(sizes)], dim)
    if placement.is_contiguous:
        return whole
    order = torch.cat(_indices(size[dim], placement, count)).argsort()
    return whole.index_select(dim, order.to(whole.device))


def magnitudes(
    parts: Mapping[Rank, Tensor],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    shape: Sequence[int],
) -> Tensor | None:
    """Return the sum of the terms' absolute values, if the tensor is a partial sum."""
    if all(placement.reduce_op in ("", "max", "min") for placement in placements):
        return None
    cuts = [(placement, count, 0) for placement, count in zip(placements, mesh, strict=True)]
    return _join(lambda rank: abs_values(parts[rank]), cuts, (), list(shape))


def reduce(terms: Iterable[Tensor], op: str) -> Tensor:
    if op == "sum":  # term by term, to save memory
        total = next(terms := iter(terms))
        dtype, is_narrow = total.dtype, total.is_floating_point() and total.itemsize < 4
        for term in terms:
            total = total.float() + term.float() if is_narrow else total + term
        return total.to(dtype)
    stacked = torch.stack(list(terms))
    if op == "gather":
        return stacked
    if op.startswith("norm"):
        return torch.linalg.vector_norm(stacked, float(op.split()[1]), 0)
    method = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(op, op)
    wide = stacked.float() if stacked.itemsize == 1 and is_inexact(stacked) else stacked
    return getattr(wide, method)(0).to(stacked.dtype)
