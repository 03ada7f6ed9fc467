"""The function that DTensor calls for every op with a spec."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments
from . import compiling, dtensors, hooks, ops, order, plan_cache
from .call_site import call_site
from .internals import is_tracing, strategies
from .plan_cache import ATTRIBUTE
from .prepared import PreparedCall
from .registry_entry import RegistryEntry

_log = logging.getLogger("npu_sharding")


def handle(entry: RegistryEntry, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Symbolic sizes do not hash, and a cached plan would skip guards.
    prepared = prepare(entry, args, kwargs, not is_tracing())
    try:
        if prepared.is_direct and not hooks.call_hooks:
            return prepared.run_direct(args, kwargs)
        arguments = prepared.signature.name_arguments(args, kwargs)
        if prepared.plan is None:
            return through_hooks(prepared, arguments, partial(prepared.run_other, args, kwargs))
        return through_hooks(prepared, arguments, partial(prepared.run, arguments))
    except (SpecError, RuntimeError):
        prepared.require_chunks(prepared.signature.name_arguments(args, kwargs))
        raise


def through_hooks(prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]) -> Any:
    for hook in hooks.call_hooks:
        proceed = partial(hook, prepared, arguments, proceed)
    return proceed()


def prepare(
    entry: RegistryEntry, args: tuple[Any, ...], kwargs: dict[str, Any], cached: bool
) -> PreparedCall:
    sequence_order = order.current() if entry.spec.may_have_sequence else None
    if not cached:
        return _prepare(entry, args, kwargs, sequence_order, None)
    # With the strategy in the key, a rule that is registered later is noticed.
    key, mesh = [entry, strategies.get(entry.op), torch.is_grad_enabled(), sequence_order], None
    if kwargs:
        key += kwargs
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is DTensor:  # as `_key` does, less the time of calling it
            spec = value._spec
            key += spec, getattr(spec, _STRIDES_ARE_ORDER, None), value.requires_grad
            mesh = spec.mesh if mesh is None else mesh
        else:
            key.append(_key(value))
    if entry.spec.reads:
        given = entry.spec.signature.name_arguments(args, kwargs)
        key += [dtensors.values_of(given.get(name)) for name in entry.spec.reads.split()]
    if mesh is None:
        mesh = _first_mesh((*args, *kwargs.values()))
    owner = entry if type(entry.op) is ops.Function else mesh
    try:
        prepared: PreparedCall = vars(owner)[ATTRIBUTE][tuple(key)]
    except KeyError:
        pass
    else:
        prepared.hits += 1
        return prepared
    return _prepare(entry, args, kwargs, sequence_order, tuple(key))


_STRIDES_ARE_ORDER = "use_strided_shard_as_shard_order"  # equal specs may differ in it


def _key(value: Any) -> Any:
    if isinstance(value, DTensor):
        return value._spec, getattr(value._spec, _STRIDES_ARE_ORDER, None), value.requires_grad
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad, dtensors.may_be_plain(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return type(value), value  # 1 == 1.0 == True


def _first_mesh(values: Any) -> Any:
    for value in values:
        if isinstance(value, DTensor):
            return value._spec.mesh
        if isinstance(value, (list, tuple)) and (mesh := _first_mesh(value)) is not None:
            return mesh
    return None


def _prepare(
    entry: RegistryEntry,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    sequence_order: order.Order | None,
    key: Any,
) -> PreparedCall:
    signature, generation = entry.spec.signature, plan_cache.generation
    arguments = signature.name_arguments(args, kwargs)
    if key is None and is_tracing():
        compiling.note_trace(entry, arguments, sequence_order)
    for name, _, tensor in signature.each_tensor(arguments):
        if isinstance(tensor, DTensor) and any(map(dtensors.is_masked, tensor.placements)):
            try:
                dtensors.unmask(tensor)
            except ShardingError as error:
                raise ShardingError(f"{signature.name}: '{name}' {error}") from None
            return prepare(entry, args, kwargs, key is not None)  # the old key names the mask
    prepared = PreparedCall(entry, arguments, sequence_order)
    prepared.require_chunks(arguments)
    if key is not None:
        plan_cache.keep(key, prepared, generation)
    if _log.isEnabledFor(logging.INFO):
        what = prepared.plan.summary() if prepared.plan else prepared.why_not_ours
        _log.info("%s at %s: %s", signature.name, call_site(), what)
    return prepared
