"""What a command line may name: an op, a file, a module, or a member of one, as FILE.py:NAME."""

from __future__ import annotations

import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._adapter import ops, registry
from ..._adapter.registry_entry import RegistryEntry
from ..._entry_points import GROUP
from ..._errors import SpecError, suggest
from ..names import entries_named, matches, split_names
from .importing import import_source, is_file


class UsageError(Exception):
    """The command cannot run as typed."""


def split_member(text: str) -> tuple[str, str]:
    """Return the two parts of `SOURCE:NAME`. For any other text, the source is empty."""
    found = re.fullmatch(r"(.*[^:])[:\uff1a]([\w.]+)", text.strip())
    return (found[1], found[2]) if found and not is_file(text) else ("", text)


class TargetLoader:
    """Imports each file or module once for a command, and keeps the specs that it registers."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._registered: dict[ModuleType, list[RegistryEntry]] = {}
        #: The package imports its entry points before any command runs.
        self._from_entry_points = [e for e in registry.entries.values() if not e.schema]

    def module(self, source: str) -> ModuleType:
        if source in self._modules:
            return self._modules[source]
        before = list(registry.entries.values())
        try:
            self._modules[source] = module = import_source(source)
        except SpecError:
            raise
        except SystemExit as error:
            raise UsageError(
                f"{source} calls sys.exit({error.code!r}) as it is imported. Put that part of it "
                'under if __name__ == "__main__".'
            ) from None
        except Exception as error:
            raise UsageError(f"cannot import {source}: {type(error).__name__}: {error}") from error
        self._registered.setdefault(
            module, [e for e in registry.entries.values() if e not in before]
        )
        return module

    def member(self, source: str, name: str) -> Any:
        """A name may have dots, as a method's does."""
        found: Any = self.module(source)
        for part in name.split("."):
            if not hasattr(found, part):
                public = [known for known in dir(found) if not known.startswith("_")]
                raise UsageError(f"{source} has no '{name}'. {suggest(part, public)}")
            found = getattr(found, part)
        return found

    def ops(self, target: str) -> list[RegistryEntry]:
        """Return the overloads that have a spec, of the op or function that `target` names."""
        source, name = split_member(target)
        if not (source and hasattr(self.module(source), name.partition(".")[0])):
            return entries_named(" ".join(split_names(name)))
        member = self.member(source, name)
        try:
            overloads = ops.overloads_of(member)
            found = [registry.entries[op] for op in overloads if op in registry.entries]
        except SpecError:  # it may be the Python kernel of an op of the same name
            own = self._registered[self.module(source)]
            found = [entry for entry in own if matches(name, entry.spec.signature.name)]
        if not found:
            raise UsageError(f"'{name}' in {source} has no spec. Write one, or run `draft` on it.")
        return found

    def specs(self, target: str) -> list[RegistryEntry]:
        """A target names ops, or else a file or a module."""
        if not split_names(target):
            raise UsageError("a target is empty. Name an op, a .py file or a module.")
        if split_member(target)[0]:
            return self.ops(target)
        if not is_file(target):
            try:
                return [entry for name in split_names(target) for entry in entries_named(name)]
            except SpecError:
                if not _may_be_a_module(target):
                    raise
        module = self.module(target)
        if entries := self._registered[module]:
            return entries
        if self._from_entry_points and _has_an_entry_point(module):
            message = f"{target} was imported by an entry point, so the specs of all those count."
            print(message, file=sys.stderr)
            return self._from_entry_points
        raise UsageError(
            f"importing {target} registers no new spec, so nothing was checked. If another target "
            "has imported it already, name its ops instead."
        )


def _may_be_a_module(target: str) -> bool:
    sys.path.insert(0, str(Path.cwd()))
    top = target.partition(".")[0]
    if not top.isidentifier() or top in ("torch", "torch_npu"):
        return False
    return importlib.util.find_spec(top) is not None


def _has_an_entry_point(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    points = metadata.entry_points(group=GROUP)
    return any(point.module.partition(".")[0] == package for point in points)
