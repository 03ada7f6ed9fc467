"""Find each row's token and expert from the indices and the routing map, and check those.

Without `drop_and_pad`, each token has top-k slots in the indices. A token with fewer experts has
`UNUSED` in its last slots, and as many rows at the end are spare: they belong to no token.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._chips import Limit
from .._common import TensorLike

UNUSED = -1
MAP_DTYPE_LIMIT = Limit(
    "a bool or int8 routing_map",
    lambda routing_map: routing_map is None or routing_map.dtype in (torch.bool, torch.int8),
)


def top_k_limits(rows_and_tokens: Callable[..., tuple[int, int]]) -> tuple[Limit, Limit]:
    """`rows_and_tokens` counts those of a call. It gets all of the call's arguments."""

    def top_k(**call: object) -> int:
        rows, tokens = rows_and_tokens(**call)
        return 0 if call["drop_and_pad"] else rows // max(tokens, 1)

    return (
        Limit("a top-k of at most 512", lambda **call: top_k(**call) <= 512),
        Limit("a top-k below 512", lambda **call: top_k(**call) < 512, manual_only=True),
    )


def probs_dtype_limit(probs: str, rows: str) -> Limit:
    """The two arguments are the names of the op's own."""

    def is_kept(**call: TensorLike | None) -> bool:
        of_probs, of_rows = call[probs], call[rows]
        if of_probs is None or of_rows is None or of_probs.dtype == of_rows.dtype:
            return True
        return (of_probs.dtype, of_rows.dtype) == (torch.float32, torch.bfloat16)

    return Limit(f"'{probs}' in the dtype of '{rows}', or in fp32 beside bf16", is_kept)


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
    """The result leaves out the spare rows."""
    if drop_and_pad:
        return sorted_indices.long()
    top_k = len(sorted_indices) // tokens
    slots = (sorted_indices != UNUSED).nonzero()[:, 0]
    return slots[checked_inverse(sorted_indices[slots])] // top_k


def expert_of_each_row(
    token: Tensor, routing_map: Tensor | None, experts: int, drop_and_pad: bool
) -> Tensor:
    """`token` has the token of each row that is not spare."""
    if drop_and_pad:
        return torch.arange(len(token), device=token.device) // (len(token) // experts)
    assert routing_map is not None  # by the spec's `requires=`
    if (token.bincount(minlength=len(routing_map)) != (routing_map != 0).sum(1)).any():
        raise ValueError(
            "the indices give a token some rows, but 'routing_map' marks another number of "
            "experts for it. Pass the map that was permuted by."
        )
    return routing_map.T.nonzero()[:, 0]


def with_spare_rows(used: Tensor, rows: int) -> Tensor:
    """Add zeros along the first dim, up to this number of rows."""
    if len(used) == rows:
        return used
    return F.pad(used, (0, 0) * (used.ndim - 1) + (0, rows - len(used)))
