"""Find an op's entry in the registry, from the op itself or from its name as a user typed it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence

from .._adapter import ops, registry
from .._adapter.registry_entry import RegistryEntry
from .._errors import ShardingError, SpecError, suggest
from .._notation.signature import Arguments

#: A name in a list. Spaces, commas, semicolons, quotes and brackets all separate names.
_NAME = re.compile(r"[^\s,;'\"\[\]()]+")
#: What a name can do without: `torch.ops.`, the `torch_` of `torch_npu.`, and `.default`.
_NEEDLESS_PARTS = re.compile(r"^torch\.ops\.|^torch_(?=npu\.)|\.default$", re.IGNORECASE)


def entry_for_call(
    op: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[RegistryEntry, Arguments]:
    """Return the entry of the first overload that takes this call, and the arguments by name."""
    overloads = ops.overloads_of(op)
    if inspect.ismethod(op):
        args = (op.__self__, *args)
    errors = []
    for overload in overloads:
        if overload not in registry.entries:
            continue
        entry = registry.entries[overload]
        try:
            return entry, entry.spec.signature.bind(args, kwargs)
        except ShardingError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise SpecError(f"{overloads[0].name()} has no spec. Give it one with npu_sharding.spec.")


def split_names(typed: str | Iterable[object]) -> list[str]:
    """Return the names in a string, or in a list of strings and ops.

    Each comes back as `op`, `namespace.op` or `namespace.op.overload`.
    """
    items = [typed] if isinstance(typed, str) else typed
    names = []
    for item in items:
        text = item if isinstance(item, str) else ops.overload_of(item).name()
        for name in _NAME.findall(text.replace("::", ".")):
            names.append(_NEEDLESS_PARTS.sub("", name))
    return names


def matches(typed: str, name: str) -> bool:
    """Return whether `typed`, from `split_names`, means the op `namespace::op.overload`.

    `all` means every op, and `op` means each of its overloads. It also means `_op`, since some of
    torch_npu's ops only call another of that name.
    """
    typed = typed.lower()
    if typed == "all":
        return True
    namespace, _, with_overload = name.lower().partition("::")
    without_overload = with_overload.partition(".")[0]
    spellings = (with_overload, without_overload, without_overload.removeprefix("_"))
    return typed.removeprefix(f"{namespace}.") in spellings


def entries_named(typed: str) -> list[RegistryEntry]:
    """Return the entries that a name from `split_names` means. Raise `SpecError` for none."""
    entries = list(registry.entries.values())
    matching = [entry for entry in entries if matches(typed, entry.spec.signature.name)]
    if not matching:
        known = [entry.spec.signature.name.removeprefix("npu::") for entry in entries]
        hint = suggest(typed.lower().removeprefix("npu."), known)
        raise SpecError(f"no op named '{typed}' has a spec. {hint}")
    return matching
