"""The function that DTensor calls for every op with a spec. Its host time counts in each call."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import is_grad_enabled
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments, Signature
from . import compiling, dtensors, hooks, ops, plan_cache, sequence_order
from .call_site import call_site
from .internals import (
    ABOVE_PYTHON_KEYS,
    STRIDES_ARE_ORDER,
    DTensorSpec,
    dispatcher,
    is_tracing,
    strategies,
    without_keys,
)
from .plan_cache import ATTRIBUTE
from .prepared import PreparedCall, outer_call
from .registry_entry import RegistryEntry
from .sequence_order import Order

_log = logging.getLogger("npu_sharding")


#: The op of a call that autograd is recording. An `autograd.Function` has turned grad mode off by
#: the time that the handler runs, which would then plan the call a second time.
recorded: ContextVar[RegistryEntry | None] = ContextVar("recorded", default=None)
_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))
_NO_CALLS: Mapping[Hashable, PreparedCall] = {}
_ONLY_INT = frozenset([int])


def handle(entry: RegistryEntry, args: tuple[object, ...], kwargs: Arguments) -> object:
    # While tracing, symbolic sizes do not hash, and a cached plan would skip their guards.
    return run(prepare(entry, args, kwargs, not is_tracing()), args, kwargs)


def run(
    prepared: PreparedCall,
    args: tuple[object, ...],
    kwargs: Arguments,
    local_keys: torch.DispatchKeySet | None = None,
) -> object:
    """Run a call. One from outside `__torch_dispatch__` comes with its local tensors' keys."""
    if prepared.direct is not None and not hooks.call_hooks:
        return prepared.direct.run(local_keys, args, kwargs)
    arguments = prepared.signature.name_arguments(args, kwargs)
    try:
        if prepared.plan is None:
            proceed = partial(prepared.run_other_registration, args, kwargs)
        else:
            proceed = partial(prepared.run, arguments)
        if local_keys is None:
            return hooks.call_through_hooks(prepared, arguments, proceed)
        with without_keys(ABOVE_PYTHON_KEYS):
            return hooks.call_through_hooks(prepared, arguments, proceed)
    except (SpecError, RuntimeError):
        # Shards are checked only when a call is first planned. If one is wrong now, say that.
        prepared.require_chunks(arguments)
        raise


def prepare(
    entry: RegistryEntry, args: tuple[object, ...], kwargs: Arguments, cached: bool
) -> PreparedCall:
    """Plan a call, or with `cached` find the plan of an earlier call like it."""
    op = entry.op
    may_have_sequence, read_positions, lists_hold_only_ints = entry.for_cache_key
    order = sequence_order.current() if may_have_sequence else None
    grad_mode = is_grad_enabled() or recorded.get() is entry
    if not cached:
        return _prepare(entry, args, kwargs, order, grad_mode, None)
    # With the strategy in the key, a rule that is registered later is noticed.
    key: list[object] = [entry, strategies.get(op), grad_mode, order, outer_call.get()]
    values: tuple[Any, ...] = args
    mesh = None
    if kwargs:
        key += kwargs
        values = (*args, *kwargs.values())
    for value in values:  # the commonest cases of `_key_of`, inlined
        kind = type(value)
        if kind is DTensor:
            dtensor_spec = value._spec
            key += dtensor_spec, getattr(dtensor_spec, STRIDES_ARE_ORDER, None), value.requires_grad
            mesh = dtensor_spec.mesh if mesh is None else mesh
        elif kind in _SCALARS:
            key += kind, value
        elif kind is list and lists_hold_only_ints:
            key.append(tuple(value))
        else:
            key.append(_key_of(value))
    for name, position in read_positions:
        tensor: Any = args[position] if position < len(args) else kwargs.get(name)
        key.append(dtensors.values_of(tensor))
    if mesh is None:
        mesh = _first_mesh(values)
    cache_owner = entry if type(op) is ops.Function else mesh
    cache = getattr(cache_owner, ATTRIBUTE, _NO_CALLS)
    if (prepared := cache.get(tuple(key))) is None:
        return _prepare(entry, args, kwargs, order, grad_mode, tuple(key), cache)
    prepared.hits += 1
    if prepared.hits == 1 and cache_owner is mesh:  # many shapes never come a second time
        prepared.prepare_direct_call(args, kwargs)
    return prepared


def _key_of(value: Any) -> Hashable:
    kind: Any = type(value)
    if issubclass(kind, (list, tuple)):
        if _ONLY_INT.issuperset(map(type, value)):
            return tuple(value)  # such as the ends of thousands of documents
        return tuple(map(_key_of, value))
    if issubclass(kind, DTensor):  # two specs that are equal may differ in STRIDES_ARE_ORDER
        return value._spec, getattr(value._spec, STRIDES_ARE_ORDER, None), value.requires_grad
    if issubclass(kind, torch.Tensor):
        layout = value.shape, value.stride(), value.dtype
        return layout, value.requires_grad, dispatcher._allow_implicit_replication
    return kind, value  # 1 == 1.0 == True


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
    grad_mode: bool,
    key: tuple[object, ...] | None,
    cache: Mapping[Hashable, PreparedCall] = _NO_CALLS,
) -> PreparedCall:
    signature, generation = entry.spec.signature, plan_cache.generation
    arguments = signature.name_arguments(args, kwargs)
    if key is None and is_tracing():
        compiling.note_trace(entry, arguments, order)
    kind = key and _without_sizes(key)
    earlier = cache.get(kind)
    model = earlier.plan_for_any_size if earlier else None
    if model is None and _unmask(signature, arguments):
        # A tensor now has other placements, so the key must be made again.
        return prepare(entry, args, kwargs, cached=key is not None)
    prepared = PreparedCall(entry, arguments, order, grad_mode, model)
    prepared.require_chunks(arguments)
    if key is not None:
        plan_cache.store(key, prepared, generation)
        if prepared.plan_for_any_size:
            plan_cache.store(kind, prepared, generation)
    if _log.isEnabledFor(logging.INFO) and not hooks.have_seen_call.get():
        summary = prepared.plan.summary() if prepared.plan else prepared.why_not_ours
        _log.info("%s at %s: %s", signature.name, call_site(), summary)
    return prepared


def _without_sizes(key: tuple[Any, ...]) -> Hashable:
    """Return a key that calls share if only the sizes of their DTensors, outside lists, differ."""
    kind = list(key)
    for position, item in enumerate(key):
        if type(item) is DTensorSpec and item.tensor_meta:
            order = getattr(item, "shard_order", None)
            # The cached call keeps the mesh alive, so its `id` stays its own.
            kind[position] = id(item.mesh), item.placements, order, item.tensor_meta.dtype
    return tuple(kind)


def _unmask(signature: Signature, arguments: Arguments) -> bool:
    """Turn the first input that is a `_MaskPartial` into a `Partial`. Return whether one was."""
    for name, _, tensor in signature.each_tensor(arguments):
        if isinstance(tensor, DTensor) and any(map(dtensors.is_masked, tensor._spec.placements)):
            try:
                dtensors.unmask(tensor)
            except ShardingError as error:
                raise ShardingError(f"{signature.name}: '{name}' {error}") from None
            return True
    return False
