"""From the caller's tokens, ids and probs to this rank's [tokens, ...] matrices, and back."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._errors import ShardingError


class Layout:
    """How the tokens were shaped and placed."""

    def __init__(self, tokens: Tensor, mesh: DeviceMesh | None) -> None:
        self.shape = self.local_shape = tokens.shape[:-1]
        self.mesh = tokens.device_mesh if isinstance(tokens, DTensor) else None
        if isinstance(tokens, DTensor):
            self.given = tokens.placements
            self.placements = [
                self._placement(tokens, m, mesh) for m in range(tokens.device_mesh.ndim)
            ]

    @staticmethod
    def _placement(tokens: DTensor, m: int, experts: DeviceMesh | None) -> Any:
        placement = tokens.placements[m]
        if placement.is_partial() or getattr(placement, "dim", None) in (tokens.ndim - 1, -1):
            raise ShardingError(
                f"moe.dispatch: 'tokens' is {placement} on mesh dim {m}. Redistribute it to be "
                "sharded by token."
            )
        if placement.is_replicate() and experts is not None:
            # Replicas that share experts would count each token's weight gradient several times.
            peers = dist.get_process_group_ranks(tokens.device_mesh.get_group(m))
            if len(set(peers) & set(dist.get_process_group_ranks(experts.get_group()))) > 1:
                return Shard(0)
        return placement

    def unwrap(
        self, tokens: Tensor, ids: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Raise ValueError for a fault that other ranks may not see."""
        if tokens.ndim < 2 or not tokens.is_floating_point():
            raise ValueError(
                f"'tokens' is {tokens.dtype} {list(tokens.shape)}. Pass floats [T, H]."
            )
        if self.shape not in (ids.shape, ids.shape[:-1]) or ids.dtype not in (
            torch.int32,
            torch.int64,
        ):
            raise ValueError(
                f"'expert_ids' is {ids.dtype} {list(ids.shape)}, and 'tokens' "
                f"{list(tokens.shape)}. "
                "Pass int32 or int64 [T, K]."
            )
        if probs is not None and (probs.shape != ids.shape or not probs.is_floating_point()):
            raise ValueError(
                f"'probs' is {probs.dtype} {list(probs.shape)}. Pass floats, one for each id."
            )
        top_k = 1 if ids.shape == self.shape else ids.shape[-1]
        tokens, ids = self._local("tokens", tokens), self._local("expert_ids", ids)
        probs = tokens.new_ones(ids.shape) if probs is None else self._local("probs", probs)
        self.local_shape = tokens.shape[:-1]
        count = self.local_shape.numel()
        return (
            tokens.reshape(count, tokens.shape[-1]),
            ids.reshape(count, top_k),
            probs.reshape(count, top_k),
        )

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        if (tensor.device_mesh if isinstance(tensor, DTensor) else None) != self.mesh:
            raise ValueError(
                f"'{name}' is not placed like 'tokens'. Pass DTensors on one mesh, or none."
            )
        if not isinstance(tensor, DTensor):
            return tensor
        if list(tensor.placements) != self.placements:
            tensor = tensor.redistribute(placements=self.placements)
        return tensor.to_local()

    def wrap(self, local: Tensor) -> Tensor:
        local = local.view(*self.local_shape, local.shape[-1])
        if self.mesh is None:
            return local
        model = torch.empty(*self.shape, local.shape[-1], device="meta")
        placed = DTensor.from_local(
            local, self.mesh, self.placements, shape=model.shape, stride=model.stride()
        )
        return (
            placed
            if tuple(self.placements) == self.given
            else placed.redistribute(placements=self.given)
        )
