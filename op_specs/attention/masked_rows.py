"""What a chip gives for a row whose keys are all masked, where the reference gives zeros.

It gives a masked key the lowest finite logit in place of -inf, so all keys of such a row get the
same weight. Where `zeroes_masked_rows`, it then takes that back.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._common import Call, upcast
from . import dropout, scores
from .call import Block, Sizes, blocks, zeroes_masked_rows
from .formula import Operands, sum_over_groups
from .layouts import from_bnsd, from_statistic, to_bnsd, to_statistic
from .tiles import Tile, tiles_of

#: The sum that a chip notes for a row that it zeroes, so that its backward op finds weights of 0.
ZEROED_ROW_SUM = torch.finfo(torch.float32).max


def fill_masked_rows(call: Call, y: Tensor, softmax_sum: Tensor) -> tuple[Tensor, Tensor]:
    """Turn these two results of the reference into a chip's. `call` has the seed that it drew."""
    if call["atten_mask"] is None or softmax_sum.all():  # a sink leaves no sum of 0 either
        return y, softmax_sum
    operands = Operands.of(call)
    sizes = operands.sizes
    y = upcast(to_bnsd(y, sizes.layout, sizes.heads))
    total = from_statistic(softmax_sum, call)
    for block, is_masked in _fully_masked_rows(call, sizes, total == 0):
        if zeroes_masked_rows(call):
            total[:, :, block.rows].masked_fill_(is_masked, ZEROED_ROW_SUM)
            continue
        total[:, :, block.rows].masked_fill_(is_masked, block.key_count)
        y[:, :, block.rows].masked_fill_(is_masked, 0)
        for tile in tiles_of(block, sizes):
            _, _, v = operands.of_tile(tile)
            term_of_mean = _weights_of_mean(call, tile, y) @ v
            y[:, :, tile.rows_in_call].add_(term_of_mean.where(is_masked[:, :, tile.rows], 0))
    return from_bnsd(y, sizes.layout, call["query"]), to_statistic(total, call)


def add_masked_rows_gradient(call: Call, dv: Tensor) -> Tensor:
    """Add what the rows that are a mean give to the values. A mean reads no query and no key."""
    lowest = torch.finfo(torch.float32).min
    if call["atten_mask"] is None or not (call["softmax_max"] == lowest).any():
        return dv
    sizes = Sizes.of(call)
    largest, total = (from_statistic(call[name], call) for name in ("softmax_max", "softmax_sum"))
    dy = to_bnsd(call["dy"], sizes.layout, sizes.heads)
    dv = upcast(to_bnsd(dv, sizes.layout, sizes.key_heads))
    for block, is_masked in _fully_masked_rows(call, sizes, largest == lowest):
        is_mean = is_masked & (total[:, :, block.rows] == block.key_count)
        for tile in tiles_of(block, sizes):
            dy_of_means = upcast(dy[:, :, tile.rows_in_call]).where(is_mean[:, :, tile.rows], 0)
            for_each_head = _weights_of_mean(call, tile, dy_of_means).mT @ dy_of_means
            dv[:, :, tile.keys_in_call].add_(sum_over_groups(for_each_head, sizes))
    return from_bnsd(dv, sizes.layout, call["query"])


def _fully_masked_rows(call: Call, sizes: Sizes, among: Tensor) -> Iterator[tuple[Block, Tensor]]:
    """Yield each block with a row `among` these, and which of those see none of its keys."""
    for block in blocks(call):
        is_masked = among[:, :, block.rows].clone()
        if not is_masked.any():
            continue
        for tile in tiles_of(block, sizes):
            masked = scores.masked(call, tile)
            assert masked is not None  # the callers have seen a mask
            is_masked[:, :, tile.rows].logical_and_(masked.all(-1, keepdim=True))
        yield block, is_masked


def _weights_of_mean(call: Call, tile: Tile, y: Tensor) -> Tensor:
    """Return a tile of equal weights for all of its block's keys, after dropout. `y` is in BNSD."""
    weights = y.new_full((*y.shape[:2], *tile.shape), 1 / tile.block.key_count)
    return dropout.dropped(weights, dropout.factors(call, tile, weights))
