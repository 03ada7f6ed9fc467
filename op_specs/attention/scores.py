"""What the mask and the bias `pse` mean for one block of scores, in the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import Call
from .call import ALIBI_ROWS, Block, Window, has_compressed_pse, is_packed, is_prefix_valid

# The mask


def masked(call: Call, block: Block) -> Tensor | None:
    """Return where a query may not look."""
    mask, mode = call["atten_mask"], call["sparse_mode"]
    if mask is None:
        return None
    if mode == 6:
        return _outside_prefix_and_past(call, block)
    outside = _outside(block.window, block, mask.device)
    if mode not in (0, 1, 5):  # the mask is a template
        return outside

    # A chip skips the keys that the other arguments rule out, whatever the mask says.
    mask = mask[..., : block.query_count, : block.key_count].bool()
    if mode == 0 and (outside & ~mask).any():
        raise ValueError(
            "'atten_mask' leaves keys open outside pre_tockens and next_tockens. Make them "
            "agree, or pass sparse_mode=1."
        )
    has_prefix = mode == 5 and is_prefix_valid(call)
    if has_prefix and (_outside_prefix_and_past(call, block) & ~mask).any():
        raise ValueError(
            "'atten_mask' leaves keys open that are in neither 'prefix' nor a query's past. Make "
            "them agree, or pass sparse_mode=1."
        )
    return mask


def _outside(window: Window, block: Block, device: torch.device) -> Tensor:
    key_positions = torch.arange(block.key_count, device=device)
    query_positions = torch.arange(block.query_count, device=device)
    ahead = key_positions - query_positions[:, None]
    return (ahead > window.after) | (ahead < -window.before)


def _outside_prefix_and_past(call: Call, block: Block) -> Tensor:
    """A query sees its sequence's first `prefix` keys, and those that it sees in sparse_mode 3."""
    device = call["atten_mask"].device
    past = Window.of(call | {"sparse_mode": 3}, block.query_count, block.key_count)
    prefix = torch.tensor(call["prefix"], device=device).view(-1, 1, 1, 1)
    in_prefix = torch.arange(block.key_count, device=device) < _of_block(call, block, prefix)
    return _outside(past, block, device) & ~in_prefix


def _of_block(call: Call, block: Block, tensor: Tensor) -> Tensor:
    """In TND, a first dim other than 1 counts the documents. Return a view of this one's."""
    if is_packed(call["input_layout"]) and len(tensor) > 1:
        return tensor.narrow(0, block.number, 1)
    return tensor


# The bias


def bias(call: Call, block: Block) -> Tensor | None:
    """Return what `pse` adds to the block's scores."""
    pse = call["pse"]
    if not has_compressed_pse(call):
        return pse
    return _of_block(call, block, pse).flatten(2)[:, :, _alibi_positions(pse, block)]


def add_bias_gradient(call: Call, block: Block, dscores: Tensor, dpse: Tensor) -> None:
    """Add a block's term to `dpse`, which is contiguous."""
    if not has_compressed_pse(call):
        dpse += dscores.sum_to_size(dpse.shape)
        return
    dpse = _of_block(call, block, dpse)
    dbias = dscores.sum_to_size(*dpse.shape[:2], *dscores.shape[2:])
    dpse.flatten(2).index_add_(2, _alibi_positions(dpse, block).flatten(), dbias.flatten(2))


def _alibi_positions(pse: Tensor, block: Block) -> Tensor:
    """Return where each score has its bias, in the last two dims of a compressed `pse`, flattened.

    That holds the rows of the last 1024 queries. ALiBi depends only on how far back a key is, so an
    earlier query takes the first of those rows, shifted. The keys ahead of a query are masked.
    """
    width = pse.shape[3]
    rows = torch.arange(block.query_count, device=pse.device) - max(0, width - ALIBI_ROWS)
    shift = (-rows).clamp(min=0)
    columns = torch.arange(block.key_count, device=pse.device) + shift[:, None]
    return rows.clamp(min=0)[:, None] * width + columns.clamp(max=width - 1)
