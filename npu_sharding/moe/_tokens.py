"""From the caller's tokens, ids and probabilities to this rank's 2-D local tensors, and back.

Along `tp_mesh`, every rank works on the same tokens. Its results, and its gradients of the tokens
and probabilities, are `Partial(sum)`. They are reduced only here, where they are smallest.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._dtensors import count_common_ranks, from_local, mesh_of, to_local


class TokenSharding:
    """How the caller's tokens were shaped and placed, which `combine` restores.

    A bad argument raises ValueError, which `dispatch` turns into an error on all ranks.

    Attributes:
        leading_shape: the tokens' global shape without the hidden dim.
        local_leading_shape: the same of the local tensor that `unwrap` flattened.
        mesh: the tokens' mesh, or None for a plain tensor.
        placements: the tokens' placements.
        working_placements: the placements in which the ranks dispatch them. `Partial` marks the
            mesh dim that is `tp_mesh`.
        separate_tp_mesh: `tp_mesh`, unless that is a dim of `mesh`.
    """

    def __init__(
        self, tokens: Tensor, expert_mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None
    ) -> None:
        self.leading_shape = tokens.shape[:-1]
        self.local_leading_shape = self.leading_shape
        self.mesh = mesh_of(tokens)
        self.placements = tokens.placements if isinstance(tokens, DTensor) else ()
        self.working_placements = _working_placements(tokens, expert_mesh, tp_mesh)
        includes_tp_mesh = any(placement.is_partial() for placement in self.working_placements)
        self.separate_tp_mesh = None if includes_tp_mesh else tp_mesh

    def unwrap(
        self, tokens: Tensor, ids: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return this rank's [tokens, hidden], and its ids and probabilities as [tokens, top_k].

        The probabilities are in fp32 or wider, so ranks may pass them in different dtypes, or none.
        """
        _check_shapes_and_dtypes(tokens, ids, probs)
        top_k = ids.shape[-1] if ids.ndim == tokens.ndim else 1
        tokens = self._to_local("tokens", tokens)
        ids = self._to_local("expert_ids", ids)
        probs = tokens.new_ones(ids.shape) if probs is None else self._to_local("probs", probs)
        has_fp64 = torch.float64 in (tokens.dtype, probs.dtype)
        probs_dtype = torch.float64 if has_fp64 else torch.float32

        self.local_leading_shape = tokens.shape[:-1]
        num_tokens = self.local_leading_shape.numel()
        return (
            tokens.flatten(0, -2),
            ids.reshape(num_tokens, top_k),
            probs.reshape(num_tokens, top_k).to(probs_dtype),
        )

    def wrap(self, sums: Tensor) -> Tensor:
        """Return this rank's [tokens, width] results, shaped and placed as the tokens were."""
        label = "moe.combine", "the result"
        width = sums.shape[-1]
        sums = sums.view(*self.local_leading_shape, width)
        tp_mesh = self.separate_tp_mesh
        if tp_mesh is not None:
            reduced = from_local(sums, tp_mesh, sums.shape, [Partial()], [Replicate()], label)
            sums = reduced.to_local()
        if self.mesh is None:
            return sums
        shape = *self.leading_shape, width
        return from_local(sums, self.mesh, shape, self.working_placements, self.placements, label)

    def _to_local(self, name: str, tensor: Tensor) -> Tensor:
        if mesh_of(tensor) != self.mesh:
            raise ValueError(
                f"'{name}' is not placed like 'tokens'. Pass DTensors on one mesh, or none."
            )
        label = "moe.dispatch", name
        if isinstance(tensor, DTensor):
            tensor = to_local(tensor, self.working_placements, label)
        if self.separate_tp_mesh is None:
            return tensor
        # This changes no value. It all-reduces the gradient along `tp_mesh`.
        replicated = DTensor.from_local(tensor, self.separate_tp_mesh, [Replicate()])
        return to_local(replicated, [Partial()], label)


def _working_placements(
    tokens: Tensor, expert_mesh: DeviceMesh | None, tp_mesh: DeviceMesh | None
) -> list[Placement]:
    if not isinstance(tokens, DTensor):
        return []
    mesh = tokens.device_mesh
    placements: list[Placement] = []
    for mesh_dim, placement in enumerate(tokens.placements):
        splits_hidden_dim = getattr(placement, "dim", None) in (tokens.ndim - 1, -1)
        if placement.is_partial() or splits_hidden_dim:
            raise ValueError(
                f"'tokens' is {placement} on mesh dim {mesh_dim}. Redistribute it to be sharded by "
                "token."
            )
        num_tp_ranks = count_common_ranks(mesh, mesh_dim, tp_mesh)
        if tp_mesh is not None and num_tp_ranks > 1:
            if num_tp_ranks != tp_mesh.size() or num_tp_ranks != mesh.size(mesh_dim):
                raise ValueError("'tp_mesh' cuts across the mesh of 'tokens'. Pass a dim of that.")
            placements.append(Partial())
        elif placement.is_replicate() and count_common_ranks(mesh, mesh_dim, expert_mesh) > 1:
            # If each replica sent every token, an expert's weight gradient would count it as often.
            placements.append(Shard(0))
        else:
            placements.append(placement)
    return placements


def _check_shapes_and_dtypes(tokens: Tensor, ids: Tensor, probs: Tensor | None) -> None:
    if tokens.ndim < 2 or not tokens.is_floating_point():
        raise ValueError(f"'tokens' is {tokens.dtype} {list(tokens.shape)}. Pass floats [T, H].")
    # With a top-k of 1, the ids may lack their last dim.
    fits_tokens = ids.ndim <= tokens.ndim and ids.shape[: tokens.ndim - 1] == tokens.shape[:-1]
    if ids.dtype not in (torch.int32, torch.int64) or not fits_tokens:
        raise ValueError(
            f"'expert_ids' is {ids.dtype} {list(ids.shape)}, and 'tokens' {list(tokens.shape)}. "
            "Pass int32 or int64 [T, K]."
        )
    if probs is not None and (probs.shape != ids.shape or not probs.is_floating_point()):
        raise ValueError(
            f"'probs' is {probs.dtype} {list(probs.shape)}. Pass floats, one for each id."
        )
