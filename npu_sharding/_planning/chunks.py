"""Which part of a tensor a rank holds. Mesh dims split it from left to right, by `torch.chunk`.

A strided shard first chunks the dim into `split_factor` blocks, and takes its chunk of each.

Nothing here loops over ranks, and nothing branches on a size unless a shard is strided, so a
symbolic size adds no guard.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from .._notation.rules import PlacementInfo
from .._notation.sizes import ceil_div, guard_or_false

#: The number of ranks along each mesh dim.
MeshShape = tuple[int, ...]
#: Indices in a row: the first one, and how many.
Range = tuple[int, int]


def chunk(size: int, ranks: int, rank: int) -> Range:
    """Return where a rank's chunk starts, and its length."""
    if type(size) is int and size % ranks == 0:
        return rank * (size // ranks), size // ranks
    step = ceil_div(size, ranks)
    if isinstance(rank, int) and rank == 0:
        return 0, step
    minimum = min if isinstance(size, int) else torch.sym_min
    start = minimum(size, rank * step)
    return start, minimum(size, (rank + 1) * step) - start


def block_sizes(size: int, split_factor: int) -> tuple[int, int, int]:
    """Return the length of a strided dim's blocks, how many are full, and the length left over."""
    length = ceil_div(size, split_factor)
    full_blocks = size // length if length else 0
    return length, full_blocks, size - full_blocks * length


def shard_size(size: int, split_factor: int, ranks: int, rank: int) -> int:
    if split_factor == 1:
        if type(size) is int and size % ranks == 0:
            return size // ranks
        return chunk(size, ranks, rank)[1]
    length, full_blocks, rest = block_sizes(size, split_factor)
    return full_blocks * chunk(length, ranks, rank)[1] + chunk(rest, ranks, rank)[1]


def local_shape(
    shape: Sequence[int],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    coordinate: Sequence[int] | None = None,
) -> list[int]:
    """Return the shape that a rank holds. The default is the first rank, which holds the most."""
    local = list(shape)
    for mesh_dim, placement in enumerate(placements):
        if placement.kind == "S":
            dim, rank = placement.dim, coordinate[mesh_dim] if coordinate else 0
            local[dim] = shard_size(local[dim], placement.split_factor, mesh[mesh_dim], rank)
    return local


def distinct_sizes(size: int, splits: Sequence[tuple[int, int]]) -> list[int]:
    """Return every length that a shard can have. Each split is (split factor, ranks)."""
    sizes = [size]
    for split_factor, ranks in splits:
        sizes = [
            shard_size(outer, split_factor, ranks, rank)
            for outer in sizes
            for rank in _ranks_where_size_changes(outer, split_factor, ranks)
        ]
        if isinstance(size, int):  # a symbolic size does not hash
            sizes = list(dict.fromkeys(sizes))
    return sizes


def starts_at_blocks(size: int, splits: Sequence[tuple[int, int]], block: int) -> bool:
    """Whether each shard starts at a multiple of `block`. Each split is (split factor, ranks).

    A dim that counts the blocks then splits into just the counts of those shards, since
    ceil(ceil(size / block) / ranks) is ceil(size / ranks) / block.
    """
    for position, (split_factor, ranks) in enumerate(splits):
        for outer in distinct_sizes(size, splits[:position]):
            if split_factor == 1:
                rest = ceil_div(outer, ranks) % block
            else:
                rest = outer % (split_factor * ranks * block)
            if not guard_or_false(rest == 0):
                return False
    return True


def nonempty_shards(size: int, splits: Sequence[tuple[int, int]]) -> int:
    """Return how many shards are not empty. Each split is (split factor, ranks)."""
    groups = [(size, 1)]  # each is a length, and the number of shards that have it
    for split_factor, ranks in splits:
        inner_groups = []
        for outer, count in groups:
            starts = sorted(_ranks_where_size_changes(outer, split_factor, ranks))
            for first, end in pairwise([*starts, ranks]):
                length = shard_size(outer, split_factor, ranks, first)
                inner_groups.append((length, count * (end - first)))
        groups = inner_groups
    return sum(count for length, count in groups if length > 0)


def _ranks_where_size_changes(size: int, split_factor: int, ranks: int) -> list[int]:
    """Return rank 0, and each rank whose shard may be shorter than that of the rank before it."""
    if not isinstance(size, int) and split_factor == 1:
        return list(range(ranks))
    length, _, rest = block_sizes(size, split_factor)
    found = [0]
    for block in (length, rest):
        if block:
            first_short = block // ceil_div(block, ranks)
            found += [rank for rank in (first_short, first_short + 1) if rank < ranks]
    return found


def ranges_of(size: int, splits: Sequence[tuple[PlacementInfo, int, int]]) -> list[Range]:
    """Return the global ranges of a dim that a rank holds, in the order of its local tensor.

    Each split is (placement, ranks, rank), and applies to what the earlier ones have left.
    """
    ranges = [(0, size)]
    for placement, ranks, rank in splits:
        size = sum(length for _, length in ranges)
        if placement.is_contiguous and len(ranges) == 1:
            start, length = chunk(size, ranks, rank)
            ranges = [(ranges[0][0] + start, length)]
        else:
            inner = _ranges_of_one_split(size, placement, ranks, rank)
            ranges = [found for start, length in inner for found in _narrow(ranges, start, length)]
    return ranges


def _ranges_of_one_split(size: int, placement: PlacementInfo, ranks: int, rank: int) -> list[Range]:
    if placement.head_tail:
        length = size // ranks // 2
        return [(rank * length, length), ((2 * ranks - 1 - rank) * length, length)]
    block_length, full_blocks, rest = block_sizes(size, placement.split_factor)
    ranges = []
    for number, block in enumerate([block_length] * full_blocks + [rest]):
        start, length = chunk(block, ranks, rank)
        if length:
            ranges.append((number * block_length + start, length))
    return ranges


def _narrow(ranges: Sequence[Range], first: int, count: int) -> Iterator[Range]:
    """Yield the global ranges of `count` items from item `first` of the concatenated `ranges`."""
    for start, length in ranges:
        overlap = min(first + count, length) - max(first, 0)
        if overlap > 0:
            yield start + max(first, 0), overlap
        first -= length
