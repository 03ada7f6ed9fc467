"""Which part of a tensor a rank holds. Mesh dims cut it from left to right, as `torch.chunk` does.

Nothing here loops over ranks, and nothing branches on a size unless a shard is strided, so a
symbolic size adds no guard.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from .._notation.rules import PlacementInfo

MeshShape = tuple[int, ...]


def ceil_div(size: int, parts: int) -> int:
    return (size + parts - 1) // parts


def chunk(size: int, parts: int, rank: int) -> tuple[int, int]:
    """Return where a rank's chunk starts, and its length."""
    step = ceil_div(size, parts)
    if isinstance(rank, int) and rank == 0:
        return 0, step
    least = min if isinstance(size, int) else torch.sym_min
    start = least(size, rank * step)
    return start, least(size, (rank + 1) * step) - start


def block_sizes(size: int, split_factor: int) -> tuple[int, int, int]:
    """Cut a strided dim into blocks. Return their length, how many are full, and the rest."""
    length = ceil_div(size, split_factor)
    full = size // length if length else 0
    return length, full, size - full * length


def shard_size(size: int, split_factor: int, parts: int, rank: int) -> int:
    if split_factor == 1:
        return chunk(size, parts, rank)[1]
    length, full, rest = block_sizes(size, split_factor)
    return full * chunk(length, parts, rank)[1] + chunk(rest, parts, rank)[1]


def local_shape(
    shape: Sequence[int],
    placements: Sequence[PlacementInfo],
    mesh: MeshShape,
    rank: Sequence[int] | None = None,
) -> list[int]:
    """Return the shape that a rank holds. The default is the first rank, which holds the most."""
    local = list(shape)
    for m, placement in enumerate(placements):
        if placement.kind == "S":
            local[placement.dim] = shard_size(
                local[placement.dim], placement.split_factor, mesh[m], rank[m] if rank else 0
            )
    return local


def distinct_sizes(size: int, splits: Sequence[tuple[int, int]]) -> list[int]:
    """Return every length that a shard can have after `cuts`, which are (blocks, parts)."""
    sizes = [size]
    for split_factor, parts in splits:
        sizes = [
            shard_size(n, split_factor, parts, r)
            for n in sizes
            for r in _edges(n, split_factor, parts)
        ]
        if isinstance(size, int):
            sizes = list(dict.fromkeys(sizes))
    return sizes


def nonempty_shards(size: int, splits: Sequence[tuple[int, int]]) -> int:
    """Return how many shards are not empty after `cuts`, without a visit to every rank."""
    groups = [(size, 1)]
    for split_factor, parts in splits:
        groups = [
            (shard_size(n, split_factor, parts, first), count * (end - first))
            for n, count in groups
            for first, end in pairwise([*sorted(_edges(n, split_factor, parts)), parts])
        ]
    return sum(count for n, count in groups if n > 0)


def _edges(size: int, split_factor: int, parts: int) -> list[int]:
    """Return the ranks at which the length of a shard can change."""
    if not isinstance(size, int) and split_factor == 1:
        return list(range(parts))
    length, _, rest = block_sizes(size, split_factor)
    short = [n // ceil_div(n, parts) for n in (length, rest) if n]
    return [0, *(rank + after for rank in short for after in (0, 1) if rank + after < parts)]


def ranges_of(size: int, splits: Sequence[tuple[PlacementInfo, int, int]]) -> list[tuple[int, int]]:
    """Return the start and length of each stretch of a dim that a rank holds, in its own order.

    The cuts are (place, parts, rank).
    """
    runs = [(0, size)]
    for placement, parts, rank in splits:
        size = sum(length for _, length in runs)
        if placement.is_contiguous and len(runs) == 1:
            start, length = chunk(size, parts, rank)
            runs = [(runs[0][0] + start, length)]
        else:
            runs = [
                run
                for own in own_ranges(size, placement, parts, rank)
                for run in _within(runs, *own)
            ]
    return runs


def own_ranges(size: int, placement: PlacementInfo, parts: int, rank: int) -> list[tuple[int, int]]:
    if placement.head_tail:
        return [
            (n * (size // parts // 2), size // parts // 2) for n in (rank, 2 * parts - 1 - rank)
        ]
    length, full, rest = block_sizes(size, placement.split_factor)
    chunks = [chunk(n, parts, rank) for n in [length] * full + [rest]]
    return [(block * length + start, n) for block, (start, n) in enumerate(chunks) if n]


def _within(runs: Sequence[tuple[int, int]], first: int, count: int) -> Iterator[tuple[int, int]]:
    """Yield where `count` items from the `first` lie, when the runs stand in a row."""
    for start, length in runs:
        if (n := min(first + count, length) - max(first, 0)) > 0:
            yield start + max(first, 0), n
        first -= length
