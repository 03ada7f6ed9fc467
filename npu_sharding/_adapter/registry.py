"""The specs that are known, and whether DTensor uses them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._errors import SpecError
from .._notation.backward import backward_spec
from .._notation.signature import by_name
from .._notation.spec import Spec
from . import compiling, handler, internals, ops, plan_cache, ring_attention, sequence, strategy
from .registry_entry import Registration, RegistryEntry, in_other_handler


class _Entries(MutableMapping[ops.Op, RegistryEntry]):
    """The record of each op, in the order of registration. A function's does not keep it alive."""

    def __init__(self) -> None:
        self._ops: dict[ops.Op, RegistryEntry] = {}
        self._functions: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def __getitem__(self, op: ops.Op) -> RegistryEntry:
        if isinstance(op, ops.Function) and op.record is not None:
            return op.record
        return self._ops[op]

    def __setitem__(self, op: ops.Op, entry: RegistryEntry) -> None:
        if isinstance(op, ops.Function):
            op.record, self._functions[op] = entry, None
        else:
            self._ops[op] = entry

    def __delitem__(self, op: ops.Op) -> None:
        if isinstance(op, ops.Function):
            del self._functions[op]
            op.record = None
        else:
            del self._ops[op]

    def __iter__(self) -> Iterator[ops.Op]:
        return iter([*self._ops, *self._functions])

    def __len__(self) -> int:
        return len(self._ops) + len(self._functions)

    def of_ops(self) -> Iterable[RegistryEntry]:
        return self._ops.values()


entries = _Entries()
_enabled = True
_lock = threading.RLock()


def declare(
    op: ops.Op,
    spec: Spec,
    backward: ops.Op | None = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    """Register a spec with the op's formula, and derive the spec of its backward op."""
    if reference is not None and not callable(reference):
        raise SpecError(f"{spec.signature.name}: reference= takes the op's formula, as a function.")
    specs = [(op, spec)]
    if backward is not None:
        spec.validate()
        specs.append((backward, backward_spec(spec, ops.signature_of(backward))))
    register(specs)
    if reference is not None:
        entries[op].reference = by_name(spec.signature, reference)


def register(specs: Sequence[tuple[ops.Op, Spec]]) -> None:
    """Register all of the specs or, if one is faulty, none."""
    for op, spec in specs:
        signature = spec.signature
        for name in signature.returned_inputs.values():
            if not signature.parameters[name].mutated:
                raise SpecError(
                    f"{signature.name} returns a view of '{name}', which a redistribution would "
                    "break. Let it return a new tensor."
                )
        if ops.is_composite_implicit(op):
            raise SpecError(
                f"{signature.name} is CompositeImplicitAutograd: torch takes it apart before "
                "DTensor sees it, so a spec would never run. Call it from a function under "
                "@npu_sharding.sharded, or define it with torch.library.custom_op."
            )
        spec.validate()
    with _lock:
        replaced = [entries[op] for op, _ in specs if op in entries]
        for op, spec in specs:  # the reference belongs to the op, and outlives a spec
            old = entries.get(op) or RegistryEntry(op, spec)
            entry = replace(old, spec=spec, traced=False, digest="", digest_has_imports=False)
            if _enabled:
                _install(entry)
            entries[op] = entry
            old.is_installed = False  # a call that is on its way to it is not taken for superseded
        # Nothing is derived yet from a new function, and nothing else depends on it.
        if replaced or not all(isinstance(op, ops.Function) for op, _ in specs):
            changed(replaced)


def unregister(op: ops.Op) -> None:
    with _lock:
        _uninstall(entry := entries.pop(op))
        changed([entry])


def enable() -> None:
    """Put every spec in force, also over a rule that was registered after ours."""
    _switch(True)


def disable() -> None:
    """Leave DTensor with exactly the rules that it would have without us. The ops stay defined."""
    _switch(False)


def _switch(on: bool) -> None:
    global _enabled
    with _lock:
        for entry in entries.values():
            (_install if on else _uninstall)(entry)
        _enabled = on
        changed(entries.values())


def changed(affected: Iterable[RegistryEntry]) -> None:
    """Drop everything that was derived from the rules as they were."""
    with _lock:
        plan_cache.forget_plans()
        internals.clear_propagator_caches()
        compiling.specs_changed(entries.of_ops() if _enabled else (), affected)


def is_active(entry: RegistryEntry) -> bool:
    return entry.is_installed and not entry.is_superseded


def _strategy(op: ops.Op, schema: Any) -> Any:
    """Others save a strategy and put it back later, so an op keeps this one through all changes."""
    entry = entries.get(op)
    if entry and entry.is_installed and not in_other_handler.get():
        return strategy.strategy(entry, schema)
    return strategy.earlier(entry.previous if entry else Registration(), schema)


def _beside_ring_attention(op: ops.Op) -> None:
    if (entry := entries.get(op)) and entry.is_installed:
        ring_attention.before_call(entry)


def _prepare_ahead(op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    entry = entries.get(op)
    return (
        handler.prepare(entry, args, kwargs, not internals.is_tracing())
        if entry and is_active(entry)
        else None
    )


def _install(entry: RegistryEntry) -> None:
    if isinstance(entry.op, ops.Function):  # its wrapper asks us, and DTensor never sees it
        entry.is_installed = True
        return
    if entry.spec.has_sequence:
        op = entry.op
        sequence.intercept(op, partial(_prepare_ahead, op), partial(_beside_ring_attention, op))
    entry.previous = entry.beneath()
    kept = entry.ours or Registration(
        None, partial(_strategy, entry.op), strategy.schema_info(entry)
    )
    entry.ours = kept._replace(handler=partial(handler.handle, entry))
    entry.ours.write(entry.op)
    entry.is_installed = True


def _uninstall(entry: RegistryEntry) -> None:
    if entry.is_installed:
        entry.previous = entry.beneath()
        entry.previous.write(entry.op)
        entry.is_installed = False
