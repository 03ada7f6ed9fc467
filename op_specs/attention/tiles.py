"""The reference works on one tile of scores at a time, so its memory is linear in the length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._common import Call
from .call import Block, Sizes, blocks

#: About the most elements that a tensor of scores may have.
MOST_SCORES = 2**22


class Tile(NamedTuple):
    """Some queries and some keys of a block, counted from the block's first."""

    block: Block
    rows: slice
    keys: slice

    @property
    def rows_in_call(self) -> slice:
        return moved(self.rows, self.block.rows.start)

    @property
    def keys_in_call(self) -> slice:
        return moved(self.keys, self.block.keys.start)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.keys.stop - self.keys.start

    @property
    def meets_window(self) -> bool:
        most_ahead = self.keys.stop - 1 - self.rows.start
        least_ahead = self.keys.start - (self.rows.stop - 1)
        return least_ahead <= self.block.window.after and most_ahead >= -self.block.window.before


def moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def spans(count: int, length: int) -> Iterator[slice]:
    """Divide `count` indices into slices of this length, but of at least 1."""
    step = max(length, 1)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def tiles_of(block: Block, sizes: Sizes) -> Iterator[Tile]:
    side = math.isqrt(MOST_SCORES // max(sizes.batch * sizes.heads, 1))
    for rows in spans(block.query_count, side):
        for keys in spans(block.key_count, side):
            yield Tile(block, rows, keys)


def visible_tiles(call: Call, sizes: Sizes) -> Iterator[Tile]:
    """Yield the tiles of all blocks, but for those that a causal mode hides altogether.

    Mode 0 has a window too. Its mask must agree with that, so all of its tiles are looked at.
    """
    for block in blocks(call):
        for tile in tiles_of(block, sizes):
            if call["sparse_mode"] == 0 or tile.meets_window:
                yield tile
