"""Redistribute a local tensor, with just the collectives that the planner has counted."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._notation.rules import PlacementInfo
from .._notation.signature import is_8_bit_float
from .._notation.sizes import ceil_div, dense_strides, guard_or_false
from .._planning.chunks import MeshShape, block_sizes, chunk, local_shape, shard_size
from .._planning.redistribution import Redistribution, Repeat, Step
from .collectives import RedistributionCollectives


def redistribute_local(
    tensor: Tensor,
    redistribution: Redistribution,
    coordinate: Sequence[int],
    collectives: RedistributionCollectives,
) -> Tensor:
    """Return the local tensor of the rank at `coordinate` after the redistribution."""
    mesh = redistribution.mesh
    if redistribution.repeat:
        steps, shape = redistribution.before_repeat, redistribution.shape
        tensor = run_steps(tensor, steps, shape, mesh, coordinate, collectives)
        tensor = repeat_slices(tensor, redistribution.repeat)
    steps, shape = redistribution.steps, redistribution.final_shape
    return run_steps(tensor, steps, shape, mesh, coordinate, collectives)


def in_dim_order(tensor: Tensor, dim_order: Sequence[int]) -> Tensor:
    """Return the tensor without gaps, with its dims in this order in memory. It may be a view."""
    strides = zip(tensor.stride(), dense_strides(tensor.shape, dim_order), strict=True)
    if all(guard_or_false(actual == wanted) for actual, wanted in strides):
        return tensor
    permuted = tensor.permute(tuple(dim_order))
    # `contiguous` alone would leave any stride to a dim of size 1, and the kernels read those too.
    dense = permuted.contiguous().flatten().view(permuted.shape)
    return dense.permute([dim_order.index(dim) for dim in range(tensor.ndim)])


def repeat_slices(tensor: Tensor, repeat: Repeat) -> Tensor:
    axis = repeat.axis
    slices = tensor.unflatten(axis, (tensor.shape[axis] // repeat.width, repeat.width))
    return slices.repeat_interleave(repeat.times, axis).flatten(axis, axis + 1)


def sum_repeats(grad: Tensor, repeat: Repeat) -> Tensor:
    """The derivative of `repeat_slices`."""
    axis, width, times = repeat.axis, repeat.width, repeat.times
    copies = grad.unflatten(axis, (grad.shape[axis] // width // times, times, width))
    return copies.sum(axis + 1).flatten(axis, axis + 1)


def run_steps(
    tensor: Tensor,
    steps: Sequence[Step],
    shape: Sequence[int],
    mesh: MeshShape,
    coordinate: Sequence[int],
    collectives: RedistributionCollectives,
) -> Tensor:
    """Return this rank's part of a tensor of global `shape` after the steps."""
    if is_8_bit_float(tensor.dtype):  # torch cannot pad or index it, so it moves as bytes
        moved = run_steps(tensor.view(torch.uint8), steps, shape, mesh, coordinate, collectives)
        return moved.view(tensor.dtype)
    for step in steps:
        ranks, rank = mesh[step.mesh_dim], coordinate[step.mesh_dim]
        if step.kind == "slice":
            tensor = _slice(tensor, step.new, ranks, rank)
        elif step.kind == "pad":
            size = local_shape(shape, step.after, mesh, coordinate)[step.old.dim]
            tensor = _pad_to_partial(tensor, step.old, size, ranks, rank)
        elif step.kind == "make-partial":
            tensor = _make_partial(tensor, step.old, step.new, ranks, rank)
        elif step.kind == "all-reduce":
            tensor = collectives.all_reduce(tensor, step.old.reduce_op, step.mesh_dim)
        else:
            new_shape = local_shape(shape, step.after, mesh, coordinate)
            tensor = _exchange(tensor, step, new_shape, ranks, collectives)
    return tensor.contiguous()


def _exchange(
    tensor: Tensor,
    step: Step,
    new_shape: list[int],
    ranks: int,
    collectives: RedistributionCollectives,
) -> Tensor:
    """All-gather, reduce-scatter or all-to-all, on chunks that are padded to one size."""
    old, new, mesh_dim = step.old, step.new, step.mesh_dim
    if old.kind == "S":
        tensor = _pad(tensor, old.dim, shard_size(new_shape[old.dim], old.split_factor, ranks, 0))
    if guard_or_false(tensor.numel() == 0):  # after padding, that is so on all of the ranks
        return tensor.new_empty(new_shape)
    if new.kind != "S":
        return _join_shards(collectives.all_gather(tensor, mesh_dim), old, new_shape[old.dim])
    pieces = _stack_shards(tensor, new, ranks)
    if old.kind == "P":
        tensor = collectives.reduce_scatter(pieces, old.reduce_op, mesh_dim)
    else:
        tensor = _join_shards(collectives.all_to_all(pieces, mesh_dim), old, new_shape[old.dim])
    return tensor.narrow(new.dim, 0, new_shape[new.dim])


def _pad_to_partial(
    tensor: Tensor, shard: PlacementInfo, size: int, ranks: int, rank: int
) -> Tensor:
    """Turn a shard of a dim of `size` into a term of a sum, with zeros for the other shards."""
    own = _pad(tensor, shard.dim, shard_size(size, shard.split_factor, ranks, 0)).unsqueeze(0)
    pieces = F.pad(own, [0, 0] * tensor.ndim + [rank, ranks - 1 - rank])
    return _join_shards(pieces, shard, size)


def _make_partial(
    tensor: Tensor, old: PlacementInfo, new: PlacementInfo, ranks: int, rank: int
) -> Tensor:
    if old.kind == "P":  # from a sum to a mean, or back
        return tensor * ranks if new.reduce_op == "avg" else tensor / ranks
    if new.reduce_op in ("avg", "max", "min"):
        return tensor
    return zeros_unless_first(tensor, rank)


def zeros_unless_first(tensor: Tensor, rank: int) -> Tensor:
    if is_8_bit_float(tensor.dtype):
        return zeros_unless_first(tensor.view(torch.uint8), rank).view(tensor.dtype)
    if get_proxy_mode() is None:
        return tensor if rank == 0 else torch.zeros_like(tensor)
    # In a graph, the result must depend on `tensor` on every rank. Otherwise the compiler could
    # put the ranks' collectives in different orders.
    is_first = tensor.new_full((), rank == 0, dtype=torch.bool)
    return tensor.where(is_first, torch.zeros_like(tensor))


def _slice(tensor: Tensor, placement: PlacementInfo, ranks: int, rank: int) -> Tensor:
    size = tensor.size(placement.dim)
    if placement.is_contiguous:
        return tensor.narrow(placement.dim, *chunk(size, ranks, rank))
    length = shard_size(size, placement.split_factor, ranks, rank)
    return _stack_shards(tensor, placement, ranks)[rank].narrow(placement.dim, 0, length)


def _pad(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Append zeros along `dim`, up to `size`."""
    extra = size - tensor.size(dim)
    if isinstance(extra, int) and extra == 0:
        return tensor
    if guard_or_false(tensor.numel() == 0):  # older versions of torch refuse to pad it
        return tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, extra])


def _stack_shards(tensor: Tensor, placement: PlacementInfo, ranks: int) -> Tensor:
    """Return every rank's shard, padded to one size, along a new first dim."""
    dim, size = placement.dim, tensor.size(placement.dim)
    width = shard_size(size, placement.split_factor, ranks, 0)
    if placement.is_contiguous:
        padded = _pad(tensor, dim, ranks * width)
    else:
        zeros = tensor.new_zeros((*tensor.shape[:dim], ranks * width, *tensor.shape[dim + 1 :]))
        padded = zeros.index_copy(dim, _positions(size, placement, ranks, tensor.device), tensor)
    return padded.unflatten(dim, (ranks, width)).movedim(dim, 0)


def _join_shards(pieces: Tensor, placement: PlacementInfo, size: int) -> Tensor:
    """Undo `_stack_shards`."""
    dim = placement.dim
    padded = pieces.movedim(0, dim).flatten(dim, dim + 1)
    if placement.is_contiguous:
        return padded.narrow(dim, 0, size)
    return padded.index_select(dim, _positions(size, placement, pieces.size(0), pieces.device))


def _positions(size: int, placement: PlacementInfo, ranks: int, device: torch.device) -> Tensor:
    """For each index of a strided or head-tail dim, return its position in the concatenation of
    the ranks' padded shards."""
    index = torch.arange(size, device=device)
    if placement.head_tail:
        length = size // ranks // 2
        # Chunk c is the first of rank c, or else the second of rank 2 * ranks - 1 - c.
        number = index // length
        new_number = torch.where(number < ranks, 2 * number, 4 * ranks - 1 - 2 * number)
        return new_number * length + index % length
    length, full_blocks, rest = block_sizes(size, placement.split_factor)
    block, in_block = index // max(length, 1), index % max(length, 1)
    full_step = ceil_div(length, ranks)
    step = torch.where(block < full_blocks, full_step, ceil_div(rest, ranks))
    owner = in_block // step
    owned_per_block = (length - owner * full_step).clamp(0, full_step)
    width = shard_size(size, placement.split_factor, ranks, 0)
    return owner * width + block * owned_per_block + in_block % step
