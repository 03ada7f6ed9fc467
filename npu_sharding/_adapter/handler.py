"""The function that DTensor calls for every op with a spec. Its host time counts in each call."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable
from functools import partial

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments
from . import compiling, dtensors, hooks, ops, plan_cache, sequence_order
from .call_site import call_site
from .internals import STRIDES_ARE_ORDER, is_tracing, strategies
from .plan_cache import ATTRIBUTE
from .prepared import PreparedCall
from .registry_entry import RegistryEntry
from .sequence_order import Order

_log = logging.getLogger("npu_sharding")


def handle(entry: RegistryEntry, op: ops.Op, args: tuple[object, ...], kwargs: Arguments) -> object:
    # While tracing, symbolic sizes do not hash, and a cached plan would skip their guards.
    prepared = prepare(entry, args, kwargs, cached=not is_tracing())
    try:
        if prepared.is_direct and not hooks.call_hooks:
            return prepared.run_direct(args, kwargs)
        arguments = prepared.signature.name_arguments(args, kwargs)
        if prepared.plan is None:
            proceed = partial(prepared.run_other_registration, args, kwargs)
        else:
            proceed = partial(prepared.run, arguments)
        return hooks.call_through_hooks(prepared, arguments, proceed)
    except (SpecError, RuntimeError):
        # Shards are checked only when a call is first planned. If one is wrong now, say that.
        prepared.require_chunks(prepared.signature.name_arguments(args, kwargs))
        raise


def prepare(
    entry: RegistryEntry, args: tuple[object, ...], kwargs: Arguments, cached: bool
) -> PreparedCall:
    """Plan a call, or with `cached` find the plan of an earlier call like it."""
    order = sequence_order.current() if entry.spec.may_have_sequence else None
    if not cached:
        return _prepare(entry, args, kwargs, order, None)
    # With the strategy in the key, a rule that is registered later is noticed.
    key: list[Hashable] = [entry, strategies.get(entry.op), torch.is_grad_enabled(), order]
    values, mesh = args, None
    if kwargs:
        key += kwargs
        values = (*args, *kwargs.values())
    for value in values:
        if type(value) is DTensor:  # `_key_of`, inlined
            dtensor_spec = value._spec
            key += dtensor_spec, getattr(dtensor_spec, STRIDES_ARE_ORDER, None), value.requires_grad
            mesh = dtensor_spec.mesh if mesh is None else mesh
        else:
            key.append(_key_of(value))
    if entry.spec.reads:
        arguments = entry.spec.signature.name_arguments(args, kwargs)
        key += [dtensors.values_of(arguments.get(name)) for name in entry.spec.reads.split()]
    if mesh is None:
        mesh = _first_mesh(values)
    cache_owner = entry if type(entry.op) is ops.Function else mesh
    try:
        prepared: PreparedCall = vars(cache_owner)[ATTRIBUTE][tuple(key)]
    except KeyError:
        pass  # plan outside this block, so that an error is not chained to the KeyError
    else:
        prepared.hits += 1
        return prepared
    return _prepare(entry, args, kwargs, order, tuple(key))


def _key_of(value: object) -> Hashable:
    if isinstance(value, DTensor):  # two specs that are equal may differ in STRIDES_ARE_ORDER
        return value._spec, getattr(value._spec, STRIDES_ARE_ORDER, None), value.requires_grad
    if isinstance(value, torch.Tensor):
        layout = value.shape, value.stride(), value.dtype
        return layout, value.requires_grad, dtensors.may_be_plain(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key_of, value))
    return type(value), value  # 1 == 1.0 == True


def _first_mesh(values: Iterable[object]) -> DeviceMesh | None:
    for value in values:
        if isinstance(value, DTensor):
            return value._spec.mesh
        if isinstance(value, (list, tuple)) and (mesh := _first_mesh(value)) is not None:
            return mesh
    return None


def _prepare(
    entry: RegistryEntry,
    args: tuple[object, ...],
    kwargs: Arguments,
    order: Order | None,
    key: Hashable | None,
) -> PreparedCall:
    signature, generation = entry.spec.signature, plan_cache.generation
    arguments = signature.name_arguments(args, kwargs)
    if key is None and is_tracing():
        compiling.note_trace(entry, arguments, order)
    for name, _, tensor in signature.each_tensor(arguments):
        if isinstance(tensor, DTensor) and any(map(dtensors.is_masked, tensor.placements)):
            try:
                dtensors.unmask(tensor)
            except ShardingError as error:
                raise ShardingError(f"{signature.name}: '{name}' {error}") from None
            # The tensor now has other placements, so the key must be made again.
            return prepare(entry, args, kwargs, cached=key is not None)
    prepared = PreparedCall(entry, arguments, order)
    prepared.require_chunks(arguments)
    if key is not None:
        plan_cache.store(key, prepared, generation)
    if _log.isEnabledFor(logging.INFO):
        summary = prepared.plan.summary() if prepared.plan else prepared.why_not_ours
        _log.info("%s at %s: %s", signature.name, call_site(), summary)
    return prepared
