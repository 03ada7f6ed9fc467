"""What a command line may name: an op, a file, a module, or a member of one, as FILE.py:NAME."""

from __future__ import annotations

import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from ..._adapter import deferred, ops, registry
from ..._adapter.registry_entry import RegistryEntry
from ..._entry_points import GROUP
from ..._errors import SpecError, suggest
from ..names import entries_named, matches, split_names
from .importing import import_source, is_file

#: `SOURCE:NAME`, also with a full-width colon. It does not match `namespace::op`.
_MEMBER = re.compile(r"(.*[^:])[:\uff1a]([\w.]+)")


class UsageError(Exception):
    """The command cannot run as typed."""


def split_member(text: str) -> tuple[str, str]:
    """Return the two parts of `SOURCE:NAME`. For any other text, the source is empty."""
    match = _MEMBER.fullmatch(text.strip())
    if match is None or is_file(text):
        return "", text
    return match[1], match[2]


class TargetLoader:
    """Imports each file or module once for a command, and notes which specs it registers."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._registered_by: dict[ModuleType, list[RegistryEntry]] = {}
        # `import npu_sharding` has already loaded the entry points. Built-in ops have a `schema`,
        # so the entries without one came from there.
        self._from_entry_points = [entry for entry in registry.entries.values() if not entry.schema]

    def module(self, source: str) -> ModuleType:
        """Import a .py file, or a module by its dotted name."""
        if source in self._modules:
            return self._modules[source]
        entries_before = list(registry.entries.values())
        try:
            module = import_source(source)
            deferred.attach_defined()
        except SpecError:
            raise
        except SystemExit as error:
            raise UsageError(
                f"{source} calls sys.exit({error.code!r}) as it is imported. Put that part of it "
                'under if __name__ == "__main__".'
            ) from None
        except Exception as error:
            raise UsageError(f"cannot import {source}: {type(error).__name__}: {error}") from error
        self._modules[source] = module
        new_entries = [entry for entry in registry.entries.values() if entry not in entries_before]
        self._registered_by.setdefault(module, new_entries)
        return module

    def member(self, source: str, name: str) -> object:
        """Return an attribute of a file or module. The name may have dots, as `layer.forward`."""
        found: object = self.module(source)
        for attribute in name.split("."):
            if not hasattr(found, attribute):
                public = [known for known in dir(found) if not known.startswith("_")]
                raise UsageError(f"{source} has no '{name}'. {suggest(attribute, public)}")
            found = getattr(found, attribute)
        return found

    def entries_of_op(self, target: str) -> list[RegistryEntry]:
        """Return an entry for each overload of the op or function that `target` names."""
        source, name = split_member(target)
        is_member = bool(source) and hasattr(self.module(source), name.partition(".")[0])
        if not is_member:  # then it is the name of an op, which the source may have registered
            return entries_named(" ".join(split_names(name)))
        member = self.member(source, name)
        try:
            overloads = ops.overloads_of(member)
            entries = [registry.entries[op] for op in overloads if op in registry.entries]
        except SpecError:  # the member is no op, but may be the Python kernel of one of its name
            registered = self._registered_by[self.module(source)]
            entries = [entry for entry in registered if matches(name, entry.spec.signature.name)]
        if not entries:
            raise UsageError(f"'{name}' in {source} has no spec. Write one, or run `draft` on it.")
        return entries

    def entries_of_target(self, target: str) -> list[RegistryEntry]:
        """Return the entries of the ops that `target` names, or else of its file or module."""
        names = split_names(target)
        if not names:
            raise UsageError("a target is empty. Name an op, a .py file or a module.")
        source, _ = split_member(target)
        if source:
            return self.entries_of_op(target)
        if not is_file(target):
            try:
                return [entry for name in names for entry in entries_named(name)]
            except SpecError:
                if not _may_be_a_module(target):
                    raise
        return self._entries_of_source(target)

    def _entries_of_source(self, source: str) -> list[RegistryEntry]:
        module = self.module(source)
        if self._registered_by[module]:
            return self._registered_by[module]
        if self._from_entry_points and _has_an_entry_point(module):
            message = f"{source} was imported by an entry point, so the specs of all those count."
            print(message, file=sys.stderr)
            return self._from_entry_points
        raise UsageError(
            f"importing {source} registers no new spec, so nothing was checked. If another target "
            "has imported it already, name its ops instead."
        )


def _may_be_a_module(target: str) -> bool:
    """Return whether a target that names no op can be imported, and so is no misspelt op."""
    sys.path.insert(0, str(Path.cwd()))
    package = target.partition(".")[0]
    # `torch.ops.npu.NAME` and `torch_npu.NAME` are spellings of an op.
    if not package.isidentifier() or package in ("torch", "torch_npu"):
        return False
    return importlib.util.find_spec(package) is not None


def _has_an_entry_point(module: ModuleType) -> bool:
    """Return whether the module's top package declares an entry point for its specs."""
    package = module.__name__.partition(".")[0]
    entry_points = metadata.entry_points(group=GROUP)
    return any(point.module.partition(".")[0] == package for point in entry_points)
