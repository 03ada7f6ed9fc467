"""Redistribution above autograd, by our own routes, with its bytes shown to the hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.rules import HEAD_TAIL, PARTIAL, REPLICATE, Places
from .._planning.plan import Transfer
from .._planning.routes import route, step_bytes
from . import collectives, dtensors, internals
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
    pads: bool = False,
) -> Tensor:
    """Move a shard of a tensor of global `shape`. `label` names the op and the tensor."""
    sizes, rank = tuple(mesh.shape), mesh.get_coordinate()
    if rank is None or not (steps := route(source, target, sizes, shape, pads)):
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


def redistribute(
    tensor: DTensor,
    target: Places,
    op: str,
    name: str,
    source: Places | None = None,
    pads: bool = False,
) -> DTensor:
    """Return the tensor in these places. Its gradient goes back to the shards that it came from.

    `source` tells how it lies where its placements do not. With `pads`, the gradient of a
    replicated tensor comes back as a Partial, with no gather.
    """
    source = source or dtensors.places_of(dtensors.spec_of(tensor))
    is_balanced = any(place.blocks == HEAD_TAIL for place in source)
    if source == target and not is_balanced:
        return tensor
    return _Redistribute.apply(tensor, source, target, (op, name), pads)


def _labels(places: Places) -> Places:
    return tuple(p._replace(blocks=1) if p.blocks == HEAD_TAIL else p for p in places)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: DTensor, source: Places, target: Places, label: Any, pads: bool
    ) -> DTensor:
        if any(map(dtensors.is_masked, tensor.placements)):
            dtensors.unmask(tensor)
        ctx.way = source, target, (label[0], f"the gradient of {label[1]}"), pads
        return _moved(tensor, source, target, label, pads)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Any, ...]:
        source, target, label, pads = ctx.way
        places = dtensors.places_of(dtensors.spec_of(grad))
        if target != _labels(target):  # what DTensor did with the gradient went by the label
            if not internals.balances_context():
                raise ShardingError(
                    f"{label[0]}: torch's context parallelism was on in the forward pass, and is "
                    "off now. Run the backward pass inside it too."
                )
            grad, places = _moved(grad, places, _labels(target), label), target
        home = home_of(source, places)
        if pads:
            home = tuple(
                PARTIAL if (h.kind, g.kind) == ("R", "S") else h
                for h, g in zip(home, places, strict=True)
            )
        return _Redistribute.apply(grad, places, home, label, pads), None, None, None, None


def _moved(
    tensor: DTensor, source: Places, target: Places, label: Any, pads: bool = False
) -> DTensor:
    spec = dtensors.spec_of(tensor)
    local = carry(dtensors.local_of(tensor), spec.shape, spec.mesh, source, target, label, pads)
    moved = dtensors.make_spec(spec.mesh, target, spec.shape, tensor.dtype, [spec])
    return dtensors.wrap(local.detach().contiguous(), moved)
