"""The function that DTensor calls for every op with a spec, and its bounded cache of plans."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._notation.signature import Arguments
from . import compiling, dtensors, internals
from .call_site import call_site
from .prepared import PreparedCall
from .record import OpRecord

CACHE_SIZE = 512

#: A tool's way around each call: hook(prepared, arguments, proceed) returns what proceed() does.
Hook = Callable[[PreparedCall, Arguments, Callable[[], Any]], Any]
hooks: list[Hook] = []

_cache: dict[tuple[Any, ...], PreparedCall] = {}
_log = logging.getLogger("npu_sharding")


def forget_plans() -> None:
    _cache.clear()


def handle(entry: OpRecord, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    key = prepared = None
    if not internals.is_tracing():  # symbolic sizes do not hash; a cached plan would skip guards
        key = _key_of_call(entry, args, kwargs)
        prepared = _cache.get(key)
    if prepared is None:
        prepared = _prepare(entry, args, kwargs, key)
    if prepared.is_direct and not hooks:
        return prepared.run_direct(args, kwargs)
    arguments = prepared.signature.name_arguments(args, kwargs)
    proceed = partial(prepared.run, arguments)
    for hook in hooks:
        proceed = partial(hook, prepared, arguments, proceed)
    return proceed()


def _key_of_call(entry: OpRecord, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    key = (entry, torch.is_grad_enabled(), *map(_key, args))
    return (*key, *kwargs, *map(_key, kwargs.values())) if kwargs else key


def _key(value: Any) -> Any:
    if isinstance(value, DTensor):
        spec = value._spec
        # Equal specs may differ in this flag, and equal meshes in their process groups.
        flag = getattr(spec, "use_strided_shard_as_shard_order", None)
        return spec, flag, id(spec.mesh), value.requires_grad
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad, dtensors.may_be_plain(value)
    if isinstance(value, list):
        return tuple(map(_key, value))
    return type(value), value  # 1 == 1.0 == True


def _prepare(
    entry: OpRecord, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any
) -> PreparedCall:
    arguments = entry.spec.signature.name_arguments(args, kwargs)
    if key is None:
        compiling.note_trace(entry, arguments)
    for _, _, tensor in entry.spec.signature.each_tensor(arguments):
        if isinstance(tensor, DTensor) and any(map(dtensors.is_masked, tensor.placements)):
            dtensors.unmask(tensor)
            # The old key names the mask, which the next such call must apply too.
            key = key and _key_of_call(entry, args, kwargs)
            if key in _cache:
                return _cache[key]
    prepared = PreparedCall(entry, arguments)
    if key is not None:
        if len(_cache) >= CACHE_SIZE:
            _cache.pop(next(iter(_cache)), None)
        _cache[key] = prepared
    if _log.isEnabledFor(logging.INFO):
        what = prepared.plan.summary() if prepared.plan else "left to the previous rule"
        _log.info("%s at %s: %s", entry.spec.signature.name, call_site(), what)
    return prepared
