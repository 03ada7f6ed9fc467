"""`group_index`, which two quantisers take: the cumulative end of each group of rows, in int32."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._common import TensorLike


def require_group_index(group_index: TensorLike) -> None:
    if group_index.dtype != torch.int32:
        raise ValueError(f"'group_index' is {group_index.dtype}. Cast it to int32.")
    if group_index.ndim != 1 or group_index.shape[0] == 0:
        raise ValueError(
            f"'group_index' is {list(group_index.shape)}. Pass the end of each group, at least one."
        )


def require_cumulative_ends(group_index: Tensor, rows: int) -> None:
    """Raise ValueError unless the ends ascend, within the rows. This reads the tensor's values."""
    ends = group_index.tolist()
    bounds = [0, *ends, rows]
    if bounds != sorted(bounds):
        raise ValueError(f"'group_index' is {ends}, for {rows} rows. Pass cumulative ends.")


def ends_at_last_row(input: TensorLike, group_index: TensorLike | None) -> bool:
    """Whether every row has a group. A `TensorInfo` has no values, and passes."""
    if not isinstance(group_index, Tensor) or group_index.numel() == 0:
        return True
    return int(group_index.flatten()[-1]) == math.prod(input.shape[:-1])


def group_of_each_row(group_index: Tensor, rows: int) -> Tensor:
    """A row after the last group's end counts as the last group's."""
    positions = torch.arange(rows, dtype=torch.int32, device=group_index.device)
    return torch.searchsorted(group_index[:-1].contiguous(), positions, right=True)
