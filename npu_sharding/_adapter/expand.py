"""`Tensor.expand` along dims of size 1 that are not sharded, with no collective in either pass.

In older versions of torch, DTensor's own `expand` and `sum` lose a strided shard, or raise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._notation.rules import PARTIAL, REPLICATE
from . import dtensors, internals
from .redistribution import redistribute


def expand(tensor: Tensor, sizes: Mapping[int, int], op: str, name: str) -> Tensor:
    """Give each of these axes its new size. The result shares the tensor's memory.

    `op` and `name` are as for `redistribute`.
    """
    if isinstance(tensor, DTensor):
        return _Expand.apply(tensor, sizes, op, name)
    return tensor.expand(_new_shape(tensor, sizes))


def _new_shape(tensor: Tensor, sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(axis, size) for axis, size in enumerate(tensor.shape)]


def _sum(grad: Tensor, axes: list[int], op: str, name: str) -> Tensor:
    """Sum a gradient, and keep the axes. A sharded one makes the result `Partial`."""
    if not isinstance(grad, DTensor):
        return grad.sum(axes, keepdim=True)
    if torch.is_grad_enabled():
        # create_graph=True needs torch's own sum, which is right for a replicated tensor.
        replicated = (REPLICATE,) * grad.device_mesh.ndim
        return redistribute(grad, replicated, op, f"the gradient of {name}").sum(axes, keepdim=True)
    old, local = dtensors.dtensor_spec_of(grad), internals.wait(dtensors.local_of(grad))
    if old.mesh.get_coordinate() is not None:
        local = local.sum(axes, keepdim=True)
    placements = tuple(PARTIAL if p.dim in axes else p for p in dtensors.placement_infos_of(old))
    shape = _new_shape(grad, dict.fromkeys(axes, 1))
    new = dtensors.make_dtensor_spec(old.mesh, placements, shape, grad.dtype, [old])
    return dtensors.wrap(local, new)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, sizes: Mapping[int, int], op: str, name: str) -> DTensor:
        ctx.axes, ctx.op, ctx.name = list(sizes), op, name
        ctx.set_materialize_grads(False)
        old, local = dtensors.dtensor_spec_of(tensor), dtensors.local_of(tensor).detach()
        if old.mesh.get_coordinate() is not None:
            local = local.expand(_new_shape(local, sizes))
        placements, shape = dtensors.placement_infos_of(old), _new_shape(tensor, sizes)
        new = dtensors.make_dtensor_spec(old.mesh, placements, shape, tensor.dtype, [old])
        return dtensors.wrap(local, new)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        total = None if grad is None else _sum(grad, ctx.axes, ctx.op, ctx.name)
        return total, None, None, None
