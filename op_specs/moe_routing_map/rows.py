"""Find each row's token and expert from the indices and the routing map, and check those."""

from __future__ import annotations

import torch
from torch import Tensor

from .._chips import Limit
from .._common import TensorLike

MAP_DTYPE_LIMIT = Limit(
    "a bool or int8 routing_map",
    lambda routing_map: routing_map is None or routing_map.dtype in (torch.bool, torch.int8),
)


def require_integers(**indices: TensorLike) -> None:
    for name, given in indices.items():
        if given.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"'{name}' is {given.dtype}. Pass the int32 one from the forward op.")


def require_even_rows(rows: int, tokens: int, experts: int | None, drop_and_pad: bool) -> None:
    """Each token must have as many rows; with `drop_and_pad`, each expert.

    `experts` is None for a call that has no probabilities, and so needs no row's expert.
    """
    if tokens == 0:
        raise ValueError(f"there are {rows} rows. Pass as many for each of 1 or more tokens.")
    count, what = (experts, "experts") if drop_and_pad else (tokens, "tokens")
    if count is not None and (count == 0 or rows % count):
        raise ValueError(f"there are {rows} rows. Pass as many for each of {count} {what}.")


def checked_inverse(permutation: Tensor) -> Tensor:
    rows, inverse = permutation.sort()
    if (rows != torch.arange(len(rows), device=rows.device)).any():
        raise ValueError("the indices do not name each row once. Check 'drop_and_pad'.")
    return inverse


def token_of_each_row(sorted_indices: Tensor, tokens: int, drop_and_pad: bool) -> Tensor:
    if drop_and_pad:
        return sorted_indices.long()
    top_k = len(sorted_indices) // tokens
    return checked_inverse(sorted_indices) // top_k


def expert_of_each_row(
    rows: int, routing_map: Tensor | None, experts: int, drop_and_pad: bool, device: torch.device
) -> Tensor:
    if drop_and_pad:
        return torch.arange(rows, device=device) // (rows // experts)
    assert routing_map is not None  # by the spec's `requires=`
    top_k = rows // len(routing_map)
    if ((routing_map != 0).sum(1) != top_k).any():
        raise ValueError(
            f"{rows} rows mean {top_k} experts for each token, but 'routing_map' marks another "
            "number. Give every token as many, and permute with num_out_tokens = tokens * top-k."
        )
    return routing_map.T.nonzero()[:, 0]
