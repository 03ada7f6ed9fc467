"""Convert between DTensor's classes and our plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._errors import ShardingError
from .._notation.rules import REPLICATE, PlacementInfo, PlacementInfos
from . import internals
from .internals import DTensorSpec, StridedShard, TensorMeta

#: The fields of a `DTensorSpec` with these placements. To copy them takes a fraction of the time
#: that its constructor does.
_spec_fields: dict[PlacementInfos, dict[str, object]] = {}


def to_placement_info(placement: Any, ndim: int) -> PlacementInfo:
    """The error's text lacks its subject: the caller puts the tensor's name before it."""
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


def to_placement(info: PlacementInfo) -> Placement:
    if info.kind == "S":
        if info.split_factor == 1:
            return Shard(info.dim)
        return StridedShard(info.dim, split_factor=info.split_factor)
    return Partial(info.reduce_op) if info.kind == "P" else Replicate()


def placement_infos_of(dtensor_spec: DTensorSpec) -> PlacementInfos:
    """Return a spec's placements. A `shard_order` of its own becomes strided shards."""
    placements = dtensor_spec.placements
    if len(placements) > 1 and internals.has_own_shard_order(dtensor_spec):
        placements = internals.order_as_strides(
            dtensor_spec.shard_order, placements, dtensor_spec.mesh
        )
    ndim = len(dtensor_spec.shape)
    return tuple([to_placement_info(placement, ndim) for placement in placements])


def dtensor_spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def local_of(tensor: Tensor) -> Tensor:
    """Return a DTensor's local tensor, outside autograd; or a plain tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def has_dtensor(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    if args and type(args[0]) is DTensor:
        return True
    return any(isinstance(x, DTensor) for x in internals.pytree.tree_leaves((args, kwargs)))


@lru_cache(maxsize=1024)
def has_strided_shard(placements: PlacementInfos) -> bool:
    return any(placement.split_factor > 1 for placement in placements)


def make_dtensor_spec(
    mesh: DeviceMesh,
    placements: PlacementInfos,
    shape: Sequence[int],
    dtype: torch.dtype,
    like: Iterable[DTensorSpec] = (),
) -> DTensorSpec:
    """Describe a contiguous DTensor.

    torch has several ways to express a strided shard. It is expressed as in the specs `like`.
    """
    meta = _contiguous_meta(shape, dtype)
    if fields := _spec_fields.get(placements):
        dtensor_spec = object.__new__(DTensorSpec)
        object.__setattr__(dtensor_spec, "__dict__", fields | {"mesh": mesh, "tensor_meta": meta})
        return dtensor_spec
    if has_strided_shard(placements):
        return _strided_spec(mesh, placements, meta, like)
    dtensor_spec = DTensorSpec(mesh, tuple(map(to_placement, placements)), meta)
    if len(_spec_fields) < 4096:
        cleared = {"mesh": None, "tensor_meta": None, "_hash": None}
        _spec_fields[placements] = dtensor_spec.__dict__ | cleared
    return dtensor_spec


def _contiguous_meta(shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
    strides, stride = [], 1
    for size in shape[:0:-1]:
        stride = stride * (size or 1 if type(size) is int else size)
        strides.append(stride)
    return TensorMeta(torch.Size(shape), (*strides[::-1], 1) if shape else (), dtype)


def models_for_strided_shards(dtensor_specs: Iterable[DTensorSpec]) -> list[DTensorSpec]:
    """Return those specs that matter in `like`: one for each way of placing shards in an order."""
    models: dict[object, DTensorSpec] = {}
    for model in dtensor_specs:
        is_strided = any(isinstance(placement, StridedShard) for placement in model.placements)
        has_own_order = internals.has_own_shard_order(model)
        if is_strided or has_own_order:
            strides_are_order = getattr(model, internals.STRIDES_ARE_ORDER, None)
            models.setdefault((has_own_order, strides_are_order), model)
    return list(models.values())


def _strided_spec(
    mesh: DeviceMesh, infos: PlacementInfos, meta: TensorMeta, like: Iterable[DTensorSpec]
) -> DTensorSpec:
    placements = tuple(map(to_placement, infos))
    for model in like:
        if internals.has_own_shard_order(model) and (
            order := internals.strides_as_order(placements, mesh)
        ):
            unstrided = tuple(to_placement(info._replace(split_factor=1)) for info in infos)
            return DTensorSpec(mesh, unstrided, meta, shard_order=order)
        is_strided = any(isinstance(placement, StridedShard) for placement in model.placements)
        if is_strided and getattr(model, internals.STRIDES_ARE_ORDER, None) is False:
            return DTensorSpec(mesh, placements, meta, use_strided_shard_as_shard_order=False)
    return DTensorSpec(mesh, placements, meta)


def wrap(local: Tensor, dtensor_spec: DTensorSpec) -> DTensor:
    # __init__ does nothing, at twice the cost of __new__.
    return internals.new_dtensor(DTensor, local, dtensor_spec, False)


def is_masked(placement: Placement) -> bool:
    """Whether this is the `_MaskPartial` that a lookup in a row-sharded embedding returns."""
    return type(placement) not in (Replicate, Shard) and hasattr(placement, "mask_buffer")


def unmask(tensor: DTensor) -> None:
    """Turn a `_MaskPartial` into an ordinary `Partial`, in place.

    Lookups share a mask, and count its uses. So it is applied once, to the lookup's own output,
    and all views of that see the change.
    """
    base = tensor._base
    lookup = base if isinstance(base, DTensor) else tensor
    local = lookup._local_tensor
    masked: list[Any] = [p for p in dtensor_spec_of(lookup).placements if is_masked(p)]
    buffers = [placement.mask_buffer for placement in masked]
    if any(b.data is None or b.data.shape != local.shape[: b.data.ndim] for b in buffers):
        raise ShardingError(
            "comes from a lookup in a sharded table, whose mask is used up or no longer fits. "
            "Redistribute the lookup's output once, right after the lookup, and use the result."
        )
    with torch.no_grad():
        for buffer in buffers:
            buffer.apply_mask(local)
            buffer.release_mask()
    for changed in (lookup, tensor):
        dtensor_spec = dtensor_spec_of(changed)
        placements = tuple(
            Partial(p.reduce_op) if isinstance(p, Partial) and is_masked(p) else p
            for p in dtensor_spec.placements
        )
        changed._spec = DTensorSpec(dtensor_spec.mesh, placements, dtensor_spec.tensor_meta)


def may_be_plain(tensor: Tensor) -> bool:
    """Whether DTensor itself takes this plain tensor beside DTensors, as a replicated one."""
    return bool(internals.dispatcher._allow_implicit_replication or tensor.numel() == 1)


def values_of(tensor: Tensor | None) -> tuple[int, ...] | None:
    """Return the values of a whole 1-D tensor on the CPU.

    Return None for any other, which would need a collective or a wait for the device.
    """
    if tensor is None:
        return None
    local = local_of(tensor)
    is_whole = all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))
    if not (type(local) is Tensor and local.is_cpu and local.ndim == 1 and is_whole):
        return None
    return tuple(local.tolist())
