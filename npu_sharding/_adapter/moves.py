"""Redistribution above autograd, by our own routes, with its bytes shown to the hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._notation.rules import REPLICATE, Places
from .._planning.plan import Transfer
from .._planning.routes import route, step_bytes
from . import collectives, dtensors
from .record import hooks


def announce(op: str, transfer: Transfer) -> None:
    """Tell `traffic()` and `strict()` of a collective that no plan counts, before it runs."""
    for hook in hooks:
        if on_move := getattr(hook, "on_move", None):
            on_move(op, transfer)


def carry(
    local: Tensor,
    shape: Sequence[int],
    mesh: DeviceMesh,
    source: Places,
    target: Places,
    label: tuple[str, str],
) -> Tensor:
    """Move a shard of a tensor of global `shape`. `label` names the op and the tensor."""
    sizes, rank = tuple(mesh.shape), mesh.get_coordinate()
    if rank is None or not (steps := route(source, target, sizes)):
        return local
    for step in steps:
        if hooks and step.communicates:
            size = step_bytes(step, shape, local.dtype.itemsize, sizes)
            announce(label[0], Transfer(label[1], step.kind, step.mesh_dim, size))
    return collectives.follow(local, steps, shape, mesh, rank)


def home_of(source: Places, gradient: Places) -> Places:
    """Return where a gradient goes for a tensor that came from `source`. A sum can wait."""
    pairs = zip(source, gradient, strict=True)
    return tuple(s if s.kind == "S" else g if g.kind == "P" else REPLICATE for s, g in pairs)


def redistribute(tensor: DTensor, places: Places, op: str, name: str) -> DTensor:
    """Return the tensor in these places. Its gradient goes back to the shards that it came from."""
    if dtensors.places_of(dtensors.spec_of(tensor)) == places:
        return tensor
    return _Redistribute.apply(tensor, places, op, name)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, places: Places, op: str, name: str) -> DTensor:
        if any(map(dtensors.is_masked, tensor.placements)):
            dtensors.unmask(tensor)
        spec = dtensors.spec_of(tensor)
        ctx.source, ctx.label = dtensors.places_of(spec), (op, f"the gradient of {name}")
        own = dtensors.local_of(tensor)
        local = carry(own, spec.shape, spec.mesh, ctx.source, places, (op, name))
        moved = dtensors.make_spec(spec.mesh, places, spec.shape, tensor.dtype, [spec])
        return dtensors.wrap(local.detach().contiguous(), moved)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Any, ...]:
        home = home_of(ctx.source, dtensors.places_of(dtensors.spec_of(grad)))
        return redistribute(grad, home, *ctx.label), None, None, None
