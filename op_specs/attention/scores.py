"""What the mask and the bias `pse` mean for one tile of scores, in the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import Call, compute_dtype
from .call import (
    ALIBI_ROWS,
    Window,
    has_compressed_pse,
    has_slopes,
    is_packed,
    is_prefix_valid,
)
from .tiles import Tile


def _positions(tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return those of the queries in their block as a column, and those of the keys as a row."""
    rows = torch.arange(tile.rows.start, tile.rows.stop, device=device)
    return rows[:, None], torch.arange(tile.keys.start, tile.keys.stop, device=device)


def _of_document(call: Call, tile: Tile, tensor: Tensor) -> Tensor:
    """In TND, a first dim other than 1 counts the documents. Return a view of this one's."""
    if is_packed(call["input_layout"]) and len(tensor) > 1:
        return tensor.narrow(0, tile.block.number, 1)
    return tensor


# The mask


def masked(call: Call, tile: Tile) -> Tensor | None:
    """Return where a query may not look."""
    mask, mode = call["atten_mask"], call["sparse_mode"]
    if mask is None:
        return None
    if mode == 6:
        return _outside_prefix_and_past(call, tile)
    outside = _outside(tile.block.window, tile, mask.device)
    if mode not in (0, 1, 5):  # the mask is a template
        return outside

    # A chip skips the keys that the other arguments rule out, whatever the mask says.
    mask = mask[..., tile.rows, tile.keys].bool()
    if mode == 0 and (outside & ~mask).any():
        before, after = Window.argument_names(call)
        raise ValueError(
            f"'atten_mask' leaves keys open outside {before} and {after}. Make them agree, or pass "
            "sparse_mode=1."
        )
    has_prefix = mode == 5 and is_prefix_valid(call)
    if has_prefix and (_outside_prefix_and_past(call, tile) & ~mask).any():
        raise ValueError(
            "'atten_mask' leaves keys open that are in neither 'prefix' nor a query's past. Make "
            "them agree, or pass sparse_mode=1."
        )
    return mask


def _outside(window: Window, tile: Tile, device: torch.device) -> Tensor:
    rows, keys = _positions(tile, device)
    ahead = keys - rows
    return (ahead > window.after) | (ahead < -window.before)


def _outside_prefix_and_past(call: Call, tile: Tile) -> Tensor:
    """A query sees its sequence's first `prefix` keys, and those that it sees in sparse_mode 3."""
    device = call["atten_mask"].device
    past = Window.of(call | {"sparse_mode": 3}, tile.block.query_count, tile.block.key_count)
    prefix = torch.tensor(call["prefix"], device=device).view(-1, 1, 1, 1)
    _, keys = _positions(tile, device)
    return _outside(past, tile, device) & (keys >= _of_document(call, tile, prefix))


# The bias


def is_bias_scaled(call: Call) -> bool:
    """Whether `pse` is added before the scale is applied. Only v2 can add it afterwards."""
    return bool(call.get("pse_type", 1) == 1)


def bias(call: Call, tile: Tile) -> Tensor:
    """Return what `pse` adds to the tile's scores."""
    pse = call["pse"]
    if has_slopes(call):
        return _slopes(call, tile, pse) * _bias_of_slope_1(call, tile)
    if has_compressed_pse(call):
        return _of_document(call, tile, pse).flatten(2)[:, :, _alibi_positions(pse, tile)]
    return _of_tile(pse, tile)


def add_bias_gradient(call: Call, tile: Tile, dbias: Tensor, dpse: Tensor) -> None:
    """Add a tile's term to `dpse`, which is contiguous."""
    if has_slopes(call):
        dslopes = _slopes(call, tile, dpse)
        dslopes += (dbias * _bias_of_slope_1(call, tile)).sum_to_size(dslopes.shape)
    elif has_compressed_pse(call):
        dpse = _of_document(call, tile, dpse)
        dbias = dbias.sum_to_size(*dpse.shape[:2], *dbias.shape[2:])
        dpse.flatten(2).index_add_(2, _alibi_positions(dpse, tile).flatten(), dbias.flatten(2))
    else:
        dpse = _of_tile(dpse, tile)
        dpse += dbias.sum_to_size(dpse.shape)


def _of_tile(pse: Tensor, tile: Tile) -> Tensor:
    """Return a view of the tile's part. A dim of size 1 is a broadcast."""
    pse = torch.atleast_2d(pse)
    if pse.shape[-2] > 1:
        pse = pse[..., tile.rows, :]
    return pse[..., tile.keys] if pse.shape[-1] > 1 else pse


def _alibi_positions(pse: Tensor, tile: Tile) -> Tensor:
    """Return where each score has its bias, in the last two dims of a compressed `pse`, flattened.

    That holds the rows of the last 1024 queries. ALiBi depends only on how far back a key is, so an
    earlier query takes the first of those rows, shifted. The keys ahead of a query are masked.
    """
    width = pse.shape[3]
    rows, keys = _positions(tile, pse.device)
    rows = rows - max(0, width - ALIBI_ROWS)
    columns = keys + (-rows).clamp(min=0)
    return rows.clamp(min=0) * width + columns.clamp(max=width - 1)


def _slopes(call: Call, tile: Tile, pse: Tensor) -> Tensor:
    """Return a view of [N] or [B, N] that broadcasts with the tile's scores."""
    return _of_document(call, tile, torch.atleast_2d(pse))[..., None, None]


def _bias_of_slope_1(call: Call, tile: Tile) -> Tensor:
    """Minus the distance between a query and a key; with `pse_type` 3, minus its square root."""
    rows, keys = _positions(tile, call["pse"].device)
    if call["sparse_mode"] != 8 or tile.block.number == 0:  # mode 8 divides only that document
        rows = rows + (call["q_start_idx"] or [0])[0]
        keys = keys + (call["kv_start_idx"] or [0])[0]
    distance = (keys - rows).abs().to(compute_dtype(call["query"].dtype))
    return -(distance.sqrt() if call["pse_type"] == 3 else distance)
