"""Between DTensor's classes and our plain data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._errors import ShardingError
from .._notation.rules import REPLICATE, PlacementInfo, PlacementInfos
from . import internals
from .internals import DTensorSpec, StridedShard, TensorMeta

_fields: dict[PlacementInfos, dict[str, Any]] = {}


def to_placement_info(placement: Any, ndim: int) -> PlacementInfo:
    if type(placement) is Replicate:
        return REPLICATE
    if type(placement) is Shard:
        return PlacementInfo("S", placement.dim % ndim)
    if isinstance(placement, StridedShard):
        return PlacementInfo("S", placement.dim % ndim, int(placement.split_factor))
    if type(placement) is Partial or is_masked(placement):
        return PlacementInfo("P", reduce_op=placement.reduce_op)
    if isinstance(placement, Partial) and hasattr(placement, "norm_type"):
        return PlacementInfo("P", reduce_op=f"norm {placement.norm_type}")
    raise ShardingError(
        f"has the placement {placement}, which npu_sharding does not know. Redistribute it to "
        "Replicate or Shard first."
    )


def to_placement(place: PlacementInfo) -> Placement:
    if place.kind == "S":
        if place.split_factor == 1:
            return Shard(place.dim)
        return StridedShard(place.dim, split_factor=place.split_factor)
    return Partial(place.reduce_op) if place.kind == "P" else Replicate()


def placement_infos_of(spec: Any) -> PlacementInfos:
    """Return a spec's places. An order of cuts other than left to right becomes strided shards."""
    placements = spec.placements
    if len(placements) > 1 and internals.shard_order_style(spec)[0]:
        placements = internals.order_as_strides(spec.shard_order, placements, spec.mesh)
    ndim = len(spec.shape)
    return tuple([to_placement_info(placement, ndim) for placement in placements])


def dtensor_spec_of(tensor: DTensor) -> Any:
    return tensor._spec


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def make_dtensor_spec(
    mesh: DeviceMesh,
    places: PlacementInfos,
    shape: Sequence[int],
    dtype: torch.dtype,
    like: Iterable[Any] = (),
) -> Any:
    """Describe a contiguous DTensor. Strided shards are spelled as they are in the specs `like`."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        strides[dim - 1] = strides[dim] * (max(size, 1) if isinstance(size, int) else size)
    meta = TensorMeta(torch.Size(shape), tuple(strides), dtype)
    # To copy the fields of a spec with these places takes a fraction of the time of making one.
    if fields := _fields.get(places):
        spec = object.__new__(DTensorSpec)
        spec.__dict__.update(fields, mesh=mesh, tensor_meta=meta)
        return spec
    if any(place.split_factor > 1 for place in places):
        return _strided_spec(mesh, places, meta, like)
    spec = DTensorSpec(mesh, tuple(map(to_placement, places)), meta)
    if len(_fields) < 4096:
        _fields[places] = spec.__dict__ | {"mesh": None, "tensor_meta": None, "_hash": None}
    return spec


def _strided_spec(mesh: DeviceMesh, places: PlacementInfos, meta: Any, like: Iterable[Any]) -> Any:
    placements = tuple(map(to_placement, places))
    for spec in like:
        explicit, strides_are_order = internals.shard_order_style(spec)
        if explicit and (order := internals.strides_as_order(placements, mesh)):
            plain = tuple(to_placement(place._replace(split_factor=1)) for place in places)
            return DTensorSpec(mesh, plain, meta, shard_order=order)
        if strides_are_order is False and any(isinstance(p, StridedShard) for p in spec.placements):
            return DTensorSpec(mesh, placements, meta, use_strided_shard_as_shard_order=False)
    return DTensorSpec(mesh, placements, meta)


def wrap(local: torch.Tensor, spec: Any) -> DTensor:
    # __init__ does nothing, at twice the cost of __new__.
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def is_masked(placement: Any) -> bool:
    return type(placement) not in (Replicate, Shard) and hasattr(placement, "mask_buffer")


def unmask(tensor: DTensor) -> None:
    """Turn the masked partial that an embedding leaves into a plain one, in place.

    Lookups share a mask, and count its uses. So it is applied once, to the lookup's own output,
    and all views of that see the change.
    """
    base = tensor._base
    owner = base if isinstance(base, DTensor) else tensor
    local = owner._local_tensor
    buffers: list[Any] = [p.mask_buffer for p in dtensor_spec_of(owner).placements if is_masked(p)]
    if any(b.data is None or b.data.shape != local.shape[: b.data.ndim] for b in buffers):
        raise ShardingError(
            "comes from a lookup in a sharded table, whose mask is used up or no longer fits. "
            "Redistribute the lookup's output once, right after the lookup, and use the result."
        )
    with torch.no_grad():
        for buffer in buffers:
            buffer.apply_mask(local)
            buffer.release_mask()
    for changed in (owner, tensor):
        spec = dtensor_spec_of(changed)
        placements = tuple(Partial(p.reduce_op) if is_masked(p) else p for p in spec.placements)
        changed._spec = DTensorSpec(spec.mesh, placements, spec.tensor_meta)


def may_be_plain(tensor: torch.Tensor) -> bool:
    """DTensor's convention for a plain tensor beside DTensors, which then counts as replicated."""
    return bool(internals.dispatcher._allow_implicit_replication or tensor.numel() == 1)


def values_of(tensor: Any) -> tuple[Any, ...] | None:
    """Return the values of a whole 1-D tensor on the CPU. Any other cannot be read for nothing."""
    local = local_of(tensor)
    is_whole = all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))
    if not (type(local) is torch.Tensor and local.is_cpu and local.ndim == 1 and is_whole):
        return None
    return tuple(local.tolist())
