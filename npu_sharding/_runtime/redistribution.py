"""Carry out a route on a local tensor, with the collectives that the cost model counts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._notation.binding import guard_or_false
from .._notation.rules import PlacementInfo
from .._planning.chunks import MeshShape, block_sizes, ceil_div, chunk, local_shape, shard_size
from .._planning.redistribution import Redistribution, Repeat, Step
from .collectives import RedistributionCollectives


def redistribute_local(
    tensor: torch.Tensor,
    move: Redistribution,
    rank: Sequence[int],
    peers: RedistributionCollectives,
) -> torch.Tensor:
    """Return this rank's part of a tensor after the move."""
    if move.repeat:
        tensor = run_steps(tensor, move.before_repeat, move.shape, move.mesh, rank, peers)
        tensor = repeat_slices(tensor, move.repeat)
    return run_steps(tensor, move.steps, move.final_shape, move.mesh, rank, peers)


def repeat_slices(tensor: torch.Tensor, repeat: Repeat) -> torch.Tensor:
    axis = repeat.axis
    slices = tensor.unflatten(axis, (tensor.shape[axis] // repeat.width, repeat.width))
    return slices.repeat_interleave(repeat.times, axis).flatten(axis, axis + 1)


def sum_repeats(grad: torch.Tensor, repeat: Repeat) -> torch.Tensor:
    """The derivative of `repeat_slices`."""
    axis, width, times = repeat.axis, repeat.width, repeat.times
    copies = grad.unflatten(axis, (grad.shape[axis] // width // times, times, width))
    return copies.sum(axis + 1).flatten(axis, axis + 1)


def run_steps(
    tensor: torch.Tensor,
    steps: Sequence[Step],
    shape: Sequence[int],
    mesh: MeshShape,
    rank: Sequence[int],
    peers: RedistributionCollectives,
) -> torch.Tensor:
    """Return this rank's part of a tensor of global `shape` after the steps."""
    for step in steps:
        m, old, new = step.mesh_dim, step.old, step.new
        ranks = mesh[m]
        if step.kind == "slice":
            tensor = _slice(tensor, new, ranks, rank[m])
        elif step.kind == "pad":
            size = local_shape(shape, step.after, mesh, rank)[old.dim]
            own = _pad(tensor, old.dim, shard_size(size, old.split_factor, ranks, 0)).unsqueeze(0)
            tensor = _join(
                torch.nn.functional.pad(own, [0, 0] * tensor.ndim + [rank[m], ranks - 1 - rank[m]]),
                old,
                size,
            )
        elif step.kind == "make-partial":
            tensor = _make_partial(tensor, old, new, ranks, rank[m])
        elif step.kind == "all-reduce":
            tensor = peers.all_reduce(tensor, old.reduce_op, m)
        else:
            wanted = local_shape(shape, step.after, mesh, rank)
            tensor = _exchange(tensor, old, new, wanted, ranks, m, peers)
    return tensor.contiguous()


def _exchange(
    tensor: torch.Tensor,
    old: PlacementInfo,
    new: PlacementInfo,
    wanted: list[int],
    ranks: int,
    m: int,
    peers: RedistributionCollectives,
) -> torch.Tensor:
    """All-gather, reduce-scatter or all-to-all, on chunks that are padded to one size."""
    if old.kind == "S":
        tensor = _pad(tensor, old.dim, shard_size(wanted[old.dim], old.split_factor, ranks, 0))
    if guard_or_false(tensor.numel() == 0):  # then it is on every rank of the group
        return tensor.new_empty(wanted)
    pieces = _cut(tensor, new, ranks) if new.kind == "S" else tensor.unsqueeze(0)
    if old.kind == "P":
        tensor = peers.reduce_scatter(pieces, old.reduce_op, m)
    elif new.kind == "S":
        tensor = _join(peers.all_to_all(pieces, m), old, wanted[old.dim])
    else:
        tensor = _join(peers.all_gather(tensor, m), old, wanted[old.dim])
    return tensor.narrow(new.dim, 0, wanted[new.dim]) if new.kind == "S" else tensor


def _make_partial(
    tensor: torch.Tensor, old: PlacementInfo, new: PlacementInfo, ranks: int, rank: int
) -> torch.Tensor:
    if old.kind == "P":
        return tensor * ranks if new.reduce_op == "avg" else tensor / ranks
    if new.reduce_op in ("avg", "max", "min"):
        return tensor
    if get_proxy_mode() is None:
        return tensor if rank == 0 else torch.zeros_like(tensor)
    # Ranks whose graphs differ in what depends on what would order their collectives differently.
    is_first = tensor.new_full((), rank == 0, dtype=torch.bool)
    return tensor.where(is_first, torch.zeros_like(tensor))


def _slice(tensor: torch.Tensor, placement: PlacementInfo, ranks: int, rank: int) -> torch.Tensor:
    size = tensor.size(placement.dim)
    if placement.is_contiguous:
        return tensor.narrow(placement.dim, *chunk(size, ranks, rank))
    length = shard_size(size, placement.split_factor, ranks, rank)
    return _cut(tensor, placement, ranks)[rank].narrow(placement.dim, 0, length)


def _pad(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    extra = size - tensor.size(dim)
    if isinstance(extra, int) and extra == 0:
        return tensor
    if guard_or_false(tensor.numel() == 0):  # older versions of torch refuse to pad it
        return tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, extra])


def _cut(tensor: torch.Tensor, placement: PlacementInfo, ranks: int) -> torch.Tensor:
    """Return every rank's shard, padded, along a new first dim."""
    dim, size = placement.dim, tensor.size(placement.dim)
    width = shard_size(size, placement.split_factor, ranks, 0)
    if placement.is_contiguous:
        padded = _pad(tensor, dim, ranks * width)
    else:
        blank = tensor.new_zeros((*tensor.shape[:dim], ranks * width, *tensor.shape[dim + 1 :]))
        padded = blank.index_copy(dim, _positions(size, placement, ranks, tensor.device), tensor)
    return padded.unflatten(dim, (ranks, width)).movedim(dim, 0)


def _join(pieces: torch.Tensor, placement: PlacementInfo, size: int) -> torch.Tensor:
    """Undo `_cut`."""
    dim = placement.dim
    padded = pieces.movedim(0, dim).flatten(dim, dim + 1)
    if placement.is_contiguous:
        return padded.narrow(dim, 0, size)
    return padded.index_select(dim, _positions(size, placement, pieces.size(0), pieces.device))


def _positions(
    size: int, placement: PlacementInfo, ranks: int, device: torch.device
) -> torch.Tensor:
    """Return where each index of a strided dim lies when the padded shards stand in a row."""
    index = torch.arange(size, device=device)
    if placement.head_tail:
        half = size // ranks // 2
        own = index // half
        return torch.where(own < ranks, 2 * own, 4 * ranks - 1 - 2 * own) * half + index % half
    length, full, rest = block_sizes(size, placement.split_factor)
    block, within = index // max(length, 1), index % max(length, 1)
    full_step = ceil_div(length, ranks)
    step = torch.where(block < full, full_step, ceil_div(rest, ranks))
    owner = within // step
    per_block = (length - owner * full_step).clamp(0, full_step)
    return (
        owner * shard_size(size, placement.split_factor, ranks, 0)
        + block * per_block
        + within % step
    )
