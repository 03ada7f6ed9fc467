"""From the caller's tokens, ids and probs to this rank's [tokens, ...] matrices, and back.

Along `tp_mesh`, every rank has the same tokens. Its sums, and its gradients of the tokens and
probs, are terms of a `Partial(sum)`, which is reduced only where the tokens came from.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ._dtensors import from_local, to_local


def count_common_ranks(mesh: DeviceMesh, m: int, other: DeviceMesh | None) -> int:
    """Count the ranks that lie both along dim `m` of `mesh` and on the 1-D `other`."""
    if other is None:
        return 0
    peers = dist.get_process_group_ranks(mesh.get_group(m))
    return len(set(peers) & set(dist.get_process_group_ranks(other.get_group())))


class TokenSharding:
    """How the tokens were shaped and placed. Its methods raise ValueError for a bad call."""

    def __init__(self, tokens: Tensor, mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None) -> None:
        self.shape = self.local_shape = tokens.shape[:-1]
        self.mesh = tokens.device_mesh if isinstance(tokens, DTensor) else None
        self.given = tokens.placements if isinstance(tokens, DTensor) else ()
        self.tp_mesh = tp_mesh  # None once it is found among the dims of `self.mesh`
        self.terms = [self._placement(m, mesh, tp_mesh) for m in range(len(self.given))]

    def _placement(self, m: int, experts: DeviceMesh | None, tp_mesh: Any) -> Any:
        assert self.mesh is not None
        placement = self.given[m]
        if placement.is_partial() or getattr(placement, "dim", None) in (len(self.shape), -1):
            raise ValueError(
                f"'tokens' is {placement} on mesh dim {m}. Redistribute it to be sharded by token."
            )
        if (shared := count_common_ranks(self.mesh, m, tp_mesh)) > 1:
            if shared != tp_mesh.size() or shared != self.mesh.size(m):
                raise ValueError("'tp_mesh' cuts across the mesh of 'tokens'. Pass a dim of that.")
            self.tp_mesh = None
            return Partial()
        # Replicas that share experts would count each token's weight gradient several times.
        is_repeated = placement.is_replicate() and count_common_ranks(self.mesh, m, experts) > 1
        return Shard(0) if is_repeated else placement

    def unwrap(
        self, tokens: Tensor, ids: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Probs come back in fp32 or wider, so ranks may differ in theirs, or have none."""
        if tokens.ndim < 2 or not tokens.is_floating_point():
            raise ValueError(
                f"'tokens' is {tokens.dtype} {list(tokens.shape)}. Pass floats [T, H]."
            )
        is_integer = ids.dtype in (torch.int32, torch.int64)
        if not is_integer or self.shape != ids.shape[: len(self.shape)] or ids.ndim > tokens.ndim:
            raise ValueError(
                f"'expert_ids' is {ids.dtype} {list(ids.shape)}, and 'tokens' "
                f"{list(tokens.shape)}. Pass int32 or int64 [T, K]."
            )
        if probs is not None and (probs.shape != ids.shape or not probs.is_floating_point()):
            raise ValueError(
                f"'probs' is {probs.dtype} {list(probs.shape)}. Pass floats, one for each id."
            )
        top_k = ids.shape[-1] if ids.ndim == tokens.ndim else 1
        tokens, ids = self._local("tokens", tokens), self._local("expert_ids", ids)
        probs = tokens.new_ones(ids.shape) if probs is None else self._local("probs", probs)
        wide = torch.float64 if torch.float64 in (tokens.dtype, probs.dtype) else torch.float32
        self.local_shape = tokens.shape[:-1]
        return (
            tokens.flatten(0, -2),
            ids.reshape(self.local_shape.numel(), top_k),
            probs.reshape(self.local_shape.numel(), top_k).to(wide),
        )

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        if (tensor.device_mesh if isinstance(tensor, DTensor) else None) != self.mesh:
            raise ValueError(
                f"'{name}' is not placed like 'tokens'. Pass DTensors on one mesh, or none."
            )
        label = "moe.dispatch", name
        if isinstance(tensor, DTensor):
            tensor = to_local(tensor, self.terms, label)
        if self.tp_mesh is None:
            return tensor
        return to_local(DTensor.from_local(tensor, self.tp_mesh, [Replicate()]), [Partial()], label)

    def wrap(self, sums: Tensor) -> Tensor:
        width, label = sums.shape[-1], ("moe.combine", "the result")
        sums = sums.view(*self.local_shape, width)
        if self.tp_mesh is not None:
            total = from_local(sums, self.tp_mesh, sums.shape, [Partial()], [Replicate()], label)
            sums = total.to_local()
        if self.mesh is None:
            return sums
        return from_local(sums, self.mesh, (*self.shape, width), self.terms, self.given, label)
