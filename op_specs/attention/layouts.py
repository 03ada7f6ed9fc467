"""Between the ops' layouts and BNSD, in which the reference works."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import Call, invert_permutation, round_like
from .call import documents, is_head_major, is_packed, padding_start

#: Where each layout has its batch, heads and sequence, once its H is unflattened into N and D.
_DIMS = {
    "BSH": (0, 2, 1),
    "SBH": (1, 2, 0),
    "BSND": (0, 2, 1),
    "BNSD": (0, 1, 2),
    "TND": (0, 2, 1),
}


def to_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view of [batch, heads, sequence, width]. TND becomes a batch of one."""
    if layout == "TND":
        tensor = tensor.unsqueeze(0)
    if "H" in layout:
        tensor = tensor.unflatten(2, (heads, -1))
    return tensor.permute(*_DIMS[layout], 3)


def from_bnsd(tensor: Tensor, layout: str, query: Tensor) -> Tensor:
    tensor = tensor.movedim((0, 1, 2), _DIMS[layout])
    if "H" in layout:
        tensor = tensor.flatten(2)
    if layout == "TND":
        tensor = tensor.squeeze(0)
    return round_like(tensor, query)


def to_statistic(values: Tensor, call: Call) -> Tensor:
    """Turn [batch, heads, queries, 1] into a statistic as the op returns it."""
    statistic = values.repeat(1, 1, 1, 8)
    if not is_packed(call["input_layout"]):
        return statistic
    statistic = statistic[0].transpose(0, 1).contiguous()
    statistic[padding_start(call) :] = 0
    return to_head_major(statistic, call) if is_head_major(call) else statistic


def from_statistic(statistic: Tensor, call: Call) -> Tensor:
    if is_head_major(call):
        statistic = to_token_major(statistic, call)
    if is_packed(call["input_layout"]):
        statistic = statistic.transpose(0, 1).unsqueeze(0)
    return statistic[..., :1]


def to_token_major(statistics: Tensor, call: Call) -> Tensor:
    """Reorder statistics that lie head by head within each document into [tokens, heads, ...]."""
    return statistics.flatten(0, 1)[_head_major_rows(statistics, call)].view(statistics.shape)


def to_head_major(statistics: Tensor, call: Call) -> Tensor:
    rows = invert_permutation(_head_major_rows(statistics, call))
    return statistics.flatten(0, 1)[rows].view(statistics.shape)


def _head_major_rows(statistics: Tensor, call: Call) -> Tensor:
    """For each (token, head), the row of memory that holds its statistic.

    The padding counts as one more document. Each token's document is found on the host, since the
    device would search for it on its slow AI CPU.
    """
    tokens, heads, device = int(statistics.shape[0]), statistics.shape[1], statistics.device
    ranges = [queries for queries, _ in documents(call)] + [range(padding_start(call), tokens)]
    table = torch.tensor([(queries.start, len(queries)) for queries in ranges], device="cpu")
    table = table.repeat_interleave(table[:, 1], 0, output_size=tokens).to(device)
    start, length = table[:, :1], table[:, 1:]
    token = torch.arange(tokens, device=device).unsqueeze(1)
    head = torch.arange(heads, device=device)
    # The document begins at row start * heads, and the token is (token - start) into each head.
    return (start * (heads - 1) + token + length * head).flatten()
