"""The specs that are known, and whether DTensor uses them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from .. import _adapter
from .._errors import SpecError
from .._notation.backward import backward_spec
from .._notation.form import Kernel
from .._notation.signature import by_name
from .._notation.spec import Spec
from . import compile_cache, hooks, internals, ops, plan_cache
from .registry_entry import Registration, RegistryEntry, in_other_handler


class _Entries(MutableMapping[ops.Op, RegistryEntry]):
    """The entry of each op, in the order of registration. It keeps no `sharded` function alive."""

    def __init__(self) -> None:
        self._ops: dict[ops.Op, RegistryEntry] = {}
        self._functions: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def __getitem__(self, op: ops.Op) -> RegistryEntry:
        if isinstance(op, ops.Function) and op.entry is not None:
            return op.entry
        return self._ops[op]

    def __setitem__(self, op: ops.Op, entry: RegistryEntry) -> None:
        if isinstance(op, ops.Function):
            op.entry = entry
            self._functions[op] = None
        else:
            self._ops[op] = entry

    def __delitem__(self, op: ops.Op) -> None:
        if isinstance(op, ops.Function):
            del self._functions[op]
            op.entry = None
        else:
            del self._ops[op]

    def __iter__(self) -> Iterator[ops.Op]:
        return iter([*self._ops, *self._functions])

    def __len__(self) -> int:
        return len(self._ops) + len(self._functions)

    def without_functions(self) -> Iterable[RegistryEntry]:
        return self._ops.values()


entries = _Entries()
_enabled = True
_lock = threading.RLock()
_is_loading_built_ins = False
#: For each op that has our kernel above autograd, by name: the entry that was installed last.
_latest_entries: dict[str, RegistryEntry] = {}


@contextmanager
def loading_built_ins() -> Iterator[None]:
    """Register the specs of this block without parsing them, which is then left to their first use.

    To validate them takes longer than all the rest of the import, and the tests do that.
    """
    global _is_loading_built_ins
    with _lock:
        _is_loading_built_ins = True
        try:
            yield
        finally:
            _is_loading_built_ins = False
        changed([])


def declare(
    op: ops.Op,
    spec: Spec,
    backward: ops.Op | None = None,
    reference: Kernel | None = None,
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
        if not _is_loading_built_ins:
            spec.validate()
        _require_shardable(op, spec)
    with _lock:
        replaced = [entries[op] for op, _ in specs if op in entries]
        for op, spec in specs:
            # The reference and the previous rule belong to the op, and outlive a spec.
            old = entries.get(op) or RegistryEntry(op, spec)
            entry = replace(old, spec=spec, was_traced=False, digest="", digest_has_imports=False)
            if _is_loading_built_ins:  # the digest of the package covers its code
                entry.digest, entry.digest_has_imports = spec.signature.name, True
            if _enabled:
                _install(entry)
            entries[op] = entry
            # Another thread may be in a call with the old entry. That must not look superseded.
            old.is_installed = False
            for hook in hooks.registration_hooks:
                hook(op)
        # No cache can hold anything that depends on a new `sharded` function.
        are_new_functions = not replaced and all(isinstance(op, ops.Function) for op, _ in specs)
        if not (are_new_functions or _is_loading_built_ins):
            changed(replaced)


def _require_shardable(op: ops.Op, spec: Spec) -> None:
    signature = spec.signature
    for name in signature.returned_inputs.values():
        if not signature.parameters[name].mutated:
            raise SpecError(
                f"{signature.name} returns a view of '{name}', which a redistribution would "
                "break. Let it return a new tensor."
            )
    if isinstance(op, ops.Function) and spec.has_summed_input_or_collective:
        raise SpecError(
            f"{signature.name}: sharded cannot tell the gradients of an input that says '| sum', "
            "or of a kernel's own collective. Define it with torch.library.custom_op, and use spec."
        )
    if ops.is_composite_implicit(op):
        raise SpecError(
            f"{signature.name} is CompositeImplicitAutograd: torch takes it apart before "
            "DTensor sees it, so a spec would never run. Call it from a function under "
            "@npu_sharding.sharded, or define it with torch.library.custom_op."
        )


def unregister(op: ops.Op) -> None:
    with _lock:
        entry = entries.pop(op)
        _uninstall(entry)
        changed([entry])


def enable() -> None:
    """Make DTensor use every spec, also in place of a rule that was registered later.

    Importing the package does this. Call it again after `disable`.
    """
    _set_enabled(True)


def disable() -> None:
    """Leave DTensor with exactly the rules that it would have without this package.

    The ops stay defined.
    """
    _set_enabled(False)


def _set_enabled(enabled: bool) -> None:
    global _enabled
    with _lock:
        for entry in entries.values():
            if enabled:
                _install(entry)
            else:
                _uninstall(entry)
        _enabled = enabled
        changed(entries.values())


def changed(affected: Iterable[RegistryEntry]) -> None:
    """Drop everything that was derived from the rules as they were."""
    with _lock:
        plan_cache.forget_plans()
        internals.clear_propagator_caches()
        compile_cache.specs_changed(entries.without_functions() if _enabled else (), affected)


def is_active(entry: RegistryEntry) -> bool:
    return entry.is_installed and not entry.is_superseded


def _strategy(op: ops.Op, schema: internals.OpSchema) -> object:
    """The op's strategy in DTensor's propagator.

    Other libraries save a strategy and put it back later. So an op keeps this one function through
    all changes of its spec, and it looks up the current entry each time.
    """
    entry = entries.get(op)
    if entry and entry.is_installed and not in_other_handler.get():
        return _adapter.strategy.strategy(entry, schema)
    return _adapter.strategy.previous_strategy(entry.previous if entry else Registration(), schema)


def _schema_info(entry: RegistryEntry) -> object:
    """Make every argument part of the propagator's cache key."""
    parameters = entry.spec.signature.parameters.values()
    keywords = [p.name for p in parameters if p.keyword_only]
    return internals.RuntimeSchemaInfo(0, keywords, any(p.kind == "tensors" for p in parameters))


def _register_above_autograd(entry: RegistryEntry) -> None:
    """Give the op a kernel on the key of tensor subclasses, which plain tensors never reach.

    It is registered once for each name, and stays: a thread may be running it.
    """
    name = entry.op.name()

    @internals.never_compiled
    def kernel(keys: torch.DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        return _adapter.above_autograd.run(_latest_entries[name], keys, args, kwargs)

    is_new = name not in _latest_entries
    _latest_entries[name] = entry
    if is_new:
        library = _library_of(entry.op.namespace)
        library.impl(entry.op, kernel, internals.SUBCLASS_KEY, with_keyset=True)


@cache
def _library_of(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def _install(entry: RegistryEntry) -> None:
    op = entry.op
    if isinstance(op, ops.Function):  # DTensor never sees it; its wrapper reads this flag
        entry.is_installed = True
        return
    _register_above_autograd(entry)
    entry.previous = entry.registration_without_ours()
    ours = entry.installed
    if ours is None:
        ours = Registration(None, partial(_strategy, op), _schema_info(entry))
    entry.installed = ours._replace(handler=entry.handler)
    entry.installed.write(op)
    entry.is_installed = True


def _uninstall(entry: RegistryEntry) -> None:
    if entry.is_installed:
        entry.previous = entry.registration_without_ours()
        entry.previous.write(entry.op)
        entry.is_installed = False
