"""From an op, or from its name as someone typed it, to its entry in the registry."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._adapter import ops, registry
from .._adapter.registry_entry import RegistryEntry
from .._errors import ShardingError, SpecError, suggest
from .._notation.signature import Arguments


def entry_for_call(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[RegistryEntry, Arguments]:
    """Return the first overload with a spec that takes these arguments, and them by name."""
    overloads = ops.overloads_of(op)
    if inspect.ismethod(op):
        args = (op.__self__, *args)
    errors: list[Exception] = []
    for entry in (registry.entries[o] for o in overloads if o in registry.entries):
        try:
            return entry, entry.spec.signature.bind(args, kwargs)
        except ShardingError as error:
            errors.append(error)
    name = overloads[0].name()
    raise (
        errors[0]
        if errors
        else SpecError(f"{name} has no spec. Give it one with npu_sharding.spec.")
    )


def split_names(typed: str | Iterable[Any]) -> list[str]:
    """Return names as `op`, `namespace.op` or `namespace.op.overload`."""
    items = [typed] if isinstance(typed, str) else typed
    text = ",".join(i if isinstance(i, str) else ops.overload_of(i).name() for i in items)
    names = re.findall(r"[^\s,;'\"\[\]()]+", text.replace("::", "."))
    return [re.sub(r"(?i)^torch\.ops\.|^torch_(?=npu\.)|\.default$", "", name) for name in names]


def matches(typed: str, name: str) -> bool:
    """A name also stands for its overloads, and for the `_op` that a vendor's `op` calls."""
    namespace, _, rest = name.lower().partition("::")
    base = rest.partition(".")[0]
    spellings = {rest, base, base.removeprefix("_")}
    return typed.lower() == "all" or typed.lower().removeprefix(f"{namespace}.") in spellings


def entries_named(typed: str) -> list[RegistryEntry]:
    found = [e for e in registry.entries.values() if matches(typed, e.spec.signature.name)]
    if not found:
        known = [e.spec.signature.name.removeprefix("npu::") for e in registry.entries.values()]
        hint = suggest(typed.lower().removeprefix("npu."), known)
        raise SpecError(f"no op named '{typed}' has a spec. {hint}")
    return found
