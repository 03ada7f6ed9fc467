"""Split a whole tensor into every rank's local tensor, and put those together, in one process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._notation.rules import PlacementInfo
from ..._planning.chunks import MeshShape, chunk, shard_size
from .compare import abs_values, is_inexact

#: A rank's coordinate on each mesh dim.
Coordinate = tuple[int, ...]

_METHOD_BY_REDUCE_OP = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}


class ShapeMismatch(Exception):
    """Local tensors do not have the shapes that their placements call for."""


def coordinates_of(mesh: MeshShape) -> list[Coordinate]:
    return list(itertools.product(*map(range, mesh)))


def scatter(
    tensor: Tensor, placements: Sequence[PlacementInfo], mesh: MeshShape, generator: torch.Generator
) -> dict[Coordinate, Tensor]:
    """Return each rank's local tensor.

    The terms of a `Partial` are drawn from `generator`, since equal terms would hide wrong rules.
    """
    local_tensors: dict[Coordinate, Tensor] = {(): tensor}
    for placement, num_ranks in zip(placements, mesh, strict=True):
        split_further = {}
        state = generator.get_state()
        for coordinate, local in local_tensors.items():
            # Each draws the same, so that replicas are equal and terms add up along any mesh dim.
            generator.set_state(state)
            for i, piece in enumerate(_scatter_on_mesh_dim(local, placement, num_ranks, generator)):
                split_further[(*coordinate, i)] = piece
        local_tensors = split_further
    return local_tensors


def _scatter_on_mesh_dim(
    tensor: Tensor, placement: PlacementInfo, num_ranks: int, generator: torch.Generator
) -> list[Tensor]:
    if placement.kind == "S":
        return _shards(tensor, placement, num_ranks)
    if placement.kind == "R" or num_ranks == 1:
        return [tensor] * num_ranks
    return _partial_terms(tensor, placement.reduce_op, num_ranks, generator)


def _shards(tensor: Tensor, placement: PlacementInfo, num_ranks: int) -> list[Tensor]:
    size = tensor.shape[placement.dim]
    if placement.is_contiguous:
        lengths = [chunk(size, num_ranks, i)[1] for i in range(num_ranks)]
        return [shard.contiguous() for shard in tensor.split(lengths, placement.dim)]
    return [
        tensor.index_select(placement.dim, indices.to(tensor.device))
        for indices in _shard_indices(size, placement, num_ranks)
    ]


def _shard_indices(size: int, placement: PlacementInfo, num_ranks: int) -> list[Tensor]:
    """Return the indices along the sharded dim that each rank holds."""
    indices = torch.arange(size, device="cpu")
    if placement.head_tail:
        chunks = _chunks(indices, 2 * num_ranks)
        return [torch.cat((chunks[i], chunks[-1 - i])) for i in range(num_ranks)]
    blocks = _chunks(indices, placement.split_factor)
    chunks_by_block = [_chunks(block, num_ranks) for block in blocks]
    return [torch.cat(chunks_of_rank) for chunks_of_rank in zip(*chunks_by_block, strict=True)]


def _chunks(indices: Tensor, count: int) -> list[Tensor]:
    """Return `count` chunks. `Tensor.chunk` may return fewer, so empty ones follow its last."""
    chunks = list(indices.chunk(count))
    return chunks + [indices[:0]] * (count - len(chunks))


def _partial_terms(
    tensor: Tensor, reduce_op: str, num_ranks: int, generator: torch.Generator
) -> list[Tensor]:
    """Return a random term for each rank, such that the terms reduce to `tensor`."""

    def random_owners() -> Tensor:
        """Return for each element the rank whose term holds its value."""
        owners = torch.randint(num_ranks, tensor.shape, generator=generator, device="cpu")
        return owners.to(tensor.device)

    if tensor.itemsize == 1 and reduce_op == "sum":
        # The other ranks hold 0, since any other 8-bit terms could overflow or round.
        owners = random_owners()
        return [(tensor.float() * (owners == i)).to(tensor.dtype) for i in range(num_ranks)]

    if tensor.itemsize == 2 and tensor.is_floating_point() and reduce_op in ("sum", "avg"):
        # Twice the value, minus the value and zeros add up exactly in any order. A sum that rounds
        # would depend on the backend, and one bit of it can change what a quantiser gives.
        owners = random_owners()
        total = tensor * num_ranks if reduce_op == "avg" else tensor
        may_double = (2 * total).isfinite()
        terms = []
        for i in range(num_ranks):
            negative = torch.where(may_double & (owners == (i + 1) % num_ranks), -total, 0)
            terms.append(torch.where(owners == i, total * (1 + may_double), negative))
        return terms

    noise = torch.randn(num_ranks, *tensor.shape, generator=generator, device="cpu")
    scale: Tensor | float = 1.5
    if is_inexact(tensor):
        scale = tensor.detach().abs().nan_to_num_(nan=0, posinf=0).div_(2)
    noise = (noise.to(tensor.device) * scale).to(tensor.dtype)

    if reduce_op in ("max", "min"):
        owners = random_owners()
        sign = 1 if reduce_op == "min" else -1
        return [tensor + sign * noise[i].abs() * (owners != i) for i in range(num_ranks)]
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f"cannot make terms for Partial('{reduce_op}'). Use sum, avg, max or min.")
    total = tensor * num_ranks if reduce_op == "avg" else tensor
    return [total - noise[1:].sum(0, dtype=tensor.dtype), *noise[1:]]


class _MeshDim(NamedTuple):
    placement: PlacementInfo
    num_ranks: int
    replica: int  # the rank whose copy is taken, if the placement is `Replicate`


def assemble(
    local_tensors: Mapping[Coordinate, Tensor],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    shape: Sequence[int],
) -> Iterator[Tensor]:
    """Yield the whole tensor once for each replica, since the replicas may disagree.

    Raises:
        ShapeMismatch: if a local tensor's shape does not follow from `shape`.
    """
    replica_counts = tuple(
        num_ranks if placement.kind == "R" else 1
        for placement, num_ranks in zip(placements, mesh, strict=True)
    )
    for replica in coordinates_of(replica_counts):
        mesh_dims = [_MeshDim(*fields) for fields in zip(placements, mesh, replica, strict=True)]
        yield _join(local_tensors.__getitem__, mesh_dims, (), list(shape))


def sum_of_abs_terms(
    local_tensors: Mapping[Coordinate, Tensor],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    shape: Sequence[int],
) -> Tensor | None:
    """Return the `terms` that `compare` takes, or None if the tensor is not a `Partial` sum."""
    if all(placement.reduce_op in ("", "max", "min") for placement in placements):
        return None
    mesh_dims = [
        _MeshDim(placement, num_ranks, replica=0)
        for placement, num_ranks in zip(placements, mesh, strict=True)
    ]
    return _join(
        lambda coordinate: abs_values(local_tensors[coordinate]), mesh_dims, (), list(shape)
    )


def _join(
    local_tensor_of: Callable[[Coordinate], Tensor],
    mesh_dims: Sequence[_MeshDim],
    coordinate: Coordinate,
    shape: list[int],
) -> Tensor:
    """Join the local tensors of the ranks whose coordinates start with `coordinate`.

    `mesh_dims` are the mesh dims for which `coordinate` has no index yet.
    """
    if not mesh_dims:
        local = local_tensor_of(coordinate)
        if list(local.shape) != shape:
            raise ShapeMismatch(f"rank {list(coordinate)} holds {list(local.shape)}, not {shape}")
        return local

    (placement, num_ranks, replica), *later_mesh_dims = mesh_dims

    def piece(i: int, piece_shape: list[int]) -> Tensor:
        return _join(local_tensor_of, later_mesh_dims, (*coordinate, i), piece_shape)

    if placement.kind == "R":
        return piece(replica, shape)
    if placement.kind == "P":
        return reduce((piece(i, shape) for i in range(num_ranks)), placement.reduce_op)

    dim = placement.dim
    shard_shapes = []
    for i in range(num_ranks):
        length = shard_size(shape[dim], placement.split_factor, num_ranks, i)
        shard_shapes.append([*shape[:dim], length, *shape[dim + 1 :]])
    whole = torch.cat([piece(i, shard_shapes[i]) for i in range(num_ranks)], dim)
    if placement.is_contiguous:
        return whole
    order = torch.cat(_shard_indices(shape[dim], placement, num_ranks)).argsort()
    return whole.index_select(dim, order.to(whole.device))


def reduce(terms: Iterable[Tensor], reduce_op: str) -> Tensor:
    """Combine the ranks' tensors as a collective does. "gather" stacks them."""
    if reduce_op == "sum":
        return _sum(iter(terms))
    stacked = torch.stack(list(terms))
    if reduce_op == "gather":
        return stacked
    if reduce_op.startswith("norm"):  # as in "norm 2"
        order = float(reduce_op.split()[1])
        return torch.linalg.vector_norm(stacked, order, dim=0)
    dtype = stacked.dtype
    if stacked.itemsize == 1 and is_inexact(stacked):  # the 8-bit floats have no reductions
        stacked = stacked.float()
    method = getattr(stacked, _METHOD_BY_REDUCE_OP.get(reduce_op, reduce_op))
    return method(0).to(dtype)


def _sum(terms: Iterator[Tensor]) -> Tensor:
    """Add one term at a time, to save memory. Floats of under 32 bits are added in fp32."""
    total = next(terms)
    dtype = total.dtype
    needs_fp32 = total.is_floating_point() and total.itemsize < 4
    for term in terms:
        total = total.float() + term.float() if needs_fp32 else total + term
    return total.to(dtype)
