"""The first kernel that a call with a spec reaches, if it has a tensor subclass or a dispatch mode.

Where autograd records the call, its inputs are redistributed here, before they are saved. Where it
records nothing, the call goes straight to the handler. If the plan is a `DirectCall` and the op's
autograd kernel is ours, that kernel is called from here, without the dispatcher.

This module's host time counts in each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor

from .._notation.signature import Arguments
from . import handler, hooks, internals, ops, own_autograd, ring_attention, saved_inputs, sequence
from .dtensors import has_dtensor
from .internals import SUBCLASS_KEYS, count_modes, dispatcher, without_keys
from .prepared import PreparedCall
from .registry_entry import RegistryEntry

#: By each key set's bits: its keys below this kernel, the first of those, and those below DTensor.
_derived_keys: dict[int, tuple[torch.DispatchKeySet, str, torch.DispatchKeySet | None]] = {}


def run(
    entry: RegistryEntry, keys: torch.DispatchKeySet, args: tuple[object, ...], kwargs: Arguments
) -> object:
    try:
        lower_keys, next_key, local_keys = _derived_keys[keys.raw_repr()]
    except KeyError:
        lower_keys, next_key, local_keys = _derived_keys[keys.raw_repr()] = (
            keys & internals.BELOW_SUBCLASS_KEYS,
            internals.next_key(keys),
            internals.keys_below_dtensor(keys),
        )
    # The first subclass among the arguments gets the call, unless a dispatch mode does.
    first = type(args[0]) if args else None
    if first is not DTensor:
        first = _first_subclass(args) or _first_subclass(kwargs.values())
    is_next = first is DTensor and local_keys is not None and not count_modes()
    has_sequence = entry.spec.has_sequence
    is_ours = is_next and dispatcher._custom_op_handlers.get(entry.op) is entry.handler
    # Ring attention matters if it has replaced our handler, or in a backward pass.
    may_concern_ring = has_sequence and (not is_ours or internals.current_node() is not None)
    if may_concern_ring and entry.is_installed and (is_next or has_dtensor(args, kwargs)):
        ring_attention.before_call(entry)
    if not is_ours:
        return _run_below(entry, keys, args, kwargs, None, is_next)

    prepared = handler.prepare(entry, args, kwargs, True)
    direct = None if hooks.call_hooks else prepared.direct
    if forward_ad._current_level >= 0:  # the autograd kernel must see the tangents
        return _run_below(entry, keys, args, kwargs, prepared, True)
    is_below_autograd = next_key == "Python"  # as when an autograd kernel calls the op anew
    if is_below_autograd or not prepared.is_recorded:
        if direct:
            return direct.run(local_keys, args, kwargs)
        return handler.run(prepared, args, kwargs, local_keys)
    if direct and not (has_sequence and prepared.needs_sequence_nodes):
        if kernel := own_autograd.find(prepared.signature.name, next_key):
            # The op has our handler, so ring attention does not run it.
            on_node = prepared.forward_state.store_on if has_sequence else None
            return kernel.record(args, kwargs, partial(direct.run, local_keys), on_node)
        if not (has_sequence or internals.NEEDS_SUBCLASS_KERNEL):
            token = handler.recorded.set(entry)
            try:
                return entry.op._handle.redispatch_boxed(lower_keys, *args, **kwargs)
            finally:
                handler.recorded.reset(token)
    return _run_below(entry, keys, args, kwargs, prepared, True)


def _run_below(
    entry: RegistryEntry,
    keys: torch.DispatchKeySet,
    args: tuple[object, ...],
    kwargs: Arguments,
    prepared: PreparedCall | None,
    is_dtensor_next: bool,
) -> object:
    """Pass the call on through the dispatcher. `is_dtensor_next` leaves autograd out of account."""
    if not is_dtensor_next and internals.goes_to_autocast(keys):
        # The plan is for the dtypes that autocast gives, and the call comes back here with those.
        return _in_torchs_kernel(args, kwargs, partial(_redispatch, entry.op, keys, args, kwargs))
    needs_torchs_kernel = internals.NEEDS_SUBCLASS_KERNEL or not is_dtensor_next
    call_below = _call_below_in_torchs_kernel if needs_torchs_kernel else _call_below

    if prepared is not None:
        is_recorded = prepared.is_recorded
    else:
        requires_grad = torch.is_grad_enabled() and internals.any_requires_grad(*args, **kwargs)
        is_recorded = requires_grad and has_dtensor(args, kwargs)
        if is_recorded and entry.is_installed and not entry.is_superseded:
            prepared = handler.prepare(entry, args, kwargs, not internals.is_tracing())
    if not is_recorded:
        return call_below(entry.op, args, kwargs)
    token = handler.recorded.set(entry)
    try:
        if entry.spec.has_sequence:
            return sequence.run(entry, prepared, args, kwargs, call_below)
        if prepared is None or prepared.direct:
            return call_below(entry.op, args, kwargs)
        return saved_inputs.run(prepared, args, kwargs, call_below)
    finally:
        handler.recorded.reset(token)


def _first_subclass(values: Iterable[object]) -> type | None:
    """Return the class of the first tensor that has its own `__torch_dispatch__`."""
    for value in values:
        if type(value) is list:
            if found := _first_subclass(value):
                return found
        elif isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter):
            return type(value)
    return None


def _call_below(op: ops.Op, args: tuple[object, ...], kwargs: Arguments) -> object:
    with without_keys(SUBCLASS_KEYS):
        return op._op(*args, **kwargs)


def _call_below_in_torchs_kernel(op: ops.Op, args: tuple[object, ...], kwargs: Arguments) -> object:
    return _in_torchs_kernel(args, kwargs, partial(_call_below, op, args, kwargs))


def _redispatch(
    op: ops.Op, keys: torch.DispatchKeySet, args: tuple[object, ...], kwargs: Arguments
) -> object:
    return op.redispatch(keys & internals.BELOW_SUBCLASS_KEYS, *args, **kwargs)


@dataclass
class _PendingCall:
    call: Callable[[], object]
    result: object = None


_pending: ContextVar[_PendingCall] = ContextVar("pending")


def _in_torchs_kernel(
    args: tuple[object, ...], kwargs: Arguments, call: Callable[[], object]
) -> object:
    """Make a call with these arguments from within torch's own kernel for the subclasses' key.

    That kernel saves the thread's dispatch state, which `__torch_dispatch__` may need. Ours has
    replaced it for this op, but a dummy op still has it.
    """
    tensors = ops.tensors_in((args, kwargs))
    if not tensors:
        return call()
    pending = _PendingCall(call)
    token = _pending.set(pending)
    try:
        tensor = next((x for x in tensors if _first_subclass([x])), tensors[0])
        torch.ops.npu_sharding.redispatch(tensor)
    finally:
        _pending.reset(token)
    return pending.result


def _run_pending_call(tensor: Tensor) -> None:
    pending = _pending.get()
    pending.result = pending.call()


_library = torch.library.Library("npu_sharding", "FRAGMENT")
_library.define("redispatch(Tensor tensor) -> ()")
for _key in ("Autograd", "Python", "CompositeExplicitAutograd"):  # whichever comes first
    _library.impl("redispatch", _run_pending_call, _key)
