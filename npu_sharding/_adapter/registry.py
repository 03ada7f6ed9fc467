"""The specs that are known, and whether DTensor uses them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from .._errors import SpecError
from .._notation.spec import Spec
from . import compiling, handler, internals, ops, strategy
from .record import OpRecord, Registration

entries: dict[ops.Op, OpRecord] = {}
_enabled = True


def register(specs: Sequence[tuple[ops.Op, Spec]]) -> None:
    """Register all of the specs or, if one is faulty, none."""
    for _, spec in specs:
        signature = spec.signature
        for name in signature.returned_inputs.values():
            if not signature.parameters[name].mutated:
                raise SpecError(
                    f"{signature.name} returns a view of '{name}', which a redistribution would "
                    "break. Let it return a new tensor."
                )
        spec.validate()
    replaced = [entries[op] for op, _ in specs if op in entries]
    if _enabled:
        _uninstall(replaced)
    for op, spec in specs:  # the reference belongs to the op, and outlives a spec
        old = entries.get(op)
        entries[op] = OpRecord(op, spec, old.reference, old.schema) if old else OpRecord(op, spec)
    if _enabled:
        _install(entries[op] for op, _ in specs)
    changed(replaced)


def unregister(op: ops.Op) -> None:
    entry = entries.pop(op)
    if _enabled:
        _uninstall([entry])
    changed([entry])


def enable() -> None:
    """Put every spec in force, also over a rule that was registered after ours."""
    global _enabled
    _install(entries.values())
    _enabled = True
    changed(entries.values())


def disable() -> None:
    """Give DTensor back exactly the rules that it had before. The ops stay defined."""
    global _enabled
    if _enabled:
        _uninstall(entries.values())
    _enabled = False
    changed(entries.values())


def changed(affected: Iterable[OpRecord]) -> None:
    """Drop everything that was derived from the rules as they were."""
    handler.forget_plans()
    internals.clear_propagator_caches()
    compiling.specs_changed(entries.values() if _enabled else (), affected)


def is_in_force(entry: OpRecord) -> bool:
    return getattr(Registration.read(entry.op).handler, "func", None) is handler.handle


def _install(chosen: Iterable[OpRecord]) -> None:
    for entry in chosen:
        if not is_in_force(entry):
            entry.previous = Registration.read(entry.op)
        ours = partial(handler.handle, entry), partial(strategy.strategy, entry)
        Registration(*ours, strategy.schema_info(entry)).write(entry.op)


def _uninstall(chosen: Iterable[OpRecord]) -> None:
    for entry in chosen:
        entry.previous.write(entry.op)
