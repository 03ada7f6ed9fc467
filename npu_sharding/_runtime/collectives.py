"""How a rank reaches the others, and how a collective is kept in a compiled graph.

The interfaces have three implementations: real process groups, the simulated ranks of `check`, and
the planner's, which only counts bytes.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

if TYPE_CHECKING:
    from .._planning.neighbours import Hop, ShardOrder
    from .._planning.redistribution import Transfer


class NoRealRanks(Exception):
    """A body has asked for a process group where the ranks are simulated."""


class _SharedCollectives(Protocol):
    """Each runs among the ranks along one mesh dim, which all pass tensors of one shape."""

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int, /) -> Tensor: ...

    def all_gather(self, tensor: Tensor, mesh_dim: int, /) -> Tensor:
        """Return the ranks' tensors along a new first dim."""


class Collectives(_SharedCollectives, Protocol):
    """What a body needs."""

    def announce(self, transfer: Transfer, /) -> None:
        """`Part` calls this before each collective that it makes."""

    def shift(self, rows: Tensor, hop: Hop, /) -> Tensor:
        """Exchange rows as the hop counts them. Return those that arrive, by their senders."""

    def group(self, order: ShardOrder, /) -> torch.distributed.ProcessGroup:
        """Return the process group of these ranks, or raise `NoRealRanks`."""


class RedistributionCollectives(_SharedCollectives, Protocol):
    """What a redistribution needs. The first dim of `pieces` has one item for each rank."""

    def reduce_scatter(self, pieces: Tensor, op: str, mesh_dim: int, /) -> Tensor: ...

    def all_to_all(self, pieces: Tensor, mesh_dim: int, /) -> Tensor: ...


def identity_like(tensor: Tensor, op: str) -> Tensor:
    """Return the reduction's identity in the shape of `tensor`: 0 for a sum, -inf for a max.

    The result stays in the tensor's autograd graph.
    """
    value: float
    if op not in ("max", "min"):
        value = 0
    elif tensor.dtype == torch.bool:
        value = op == "min"
    elif tensor.is_floating_point():
        value = math.inf if op == "min" else -math.inf
    else:
        limits = torch.iinfo(tensor.dtype)
        value = limits.max if op == "min" else limits.min
    return tensor.clone().fill_(value)


def depending_on(tensor: Tensor, dependencies: list[Tensor]) -> Tensor:
    """Return `tensor`. In a graph that is being traced, it also depends on `dependencies`.

    Each rank compiles its own graph. One with an empty shard reads none of the inputs that were
    gathered for it, one that lends a slice does not read the gathered slices, and the first rank of
    a scan reads no other's state. If the compiler dropped those collectives as dead code, the other
    ranks would wait for ever.
    """
    if get_proxy_mode() is None:
        return tensor
    return torch.ops.npu_sharding.depending_on(tensor, [x.detach() for x in dependencies])
