"""The one interface through which a rank reaches the others: real, simulated or counting."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """Each runs among the ranks along mesh dim `m`, which all pass one shape."""

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor: ...

    def all_gather(self, tensor: Tensor, m: int) -> Tensor:
        """Return the ranks' tensors along a new first dim."""


class RedistributionCollectives(Collectives, Protocol):
    """What a redistribution needs too. `pieces` has one entry for each rank along its first dim."""

    def reduce_scatter(self, pieces: Tensor, op: str, m: int) -> Tensor: ...

    def all_to_all(self, pieces: Tensor, m: int) -> Tensor: ...
