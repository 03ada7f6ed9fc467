"""A hash of a spec that is equal in two processes if, and only if, the spec does the same in both.

It covers the user's code and data that the spec's functions can reach. Where those cannot be read,
the hash is random, so that no graph of an earlier process is used.
"""

from __future__ import annotations

import dataclasses
import dis
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace

import torch

from .registry_entry import RegistryEntry

_PACKAGE = Path(__file__).parents[1]
#: The code of these is not followed. torch's version is in the key already.
_LIBRARIES = ("npu_sharding", "numpy", "torch", "torch_npu", "triton")
#: Where partials, methods, properties and caches keep the code that they run.
_WRAPPED_ATTRIBUTES = ("func", "args", "keywords", "__func__", "__self__", "fget", "__wrapped__")


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def of_spec(entry: RegistryEntry, with_imports: bool) -> str:
    """Return the digest of an op's spec, which is cached in its entry.

    `with_imports` also covers the modules that its functions import as they run, and so imports
    them. That is left until a graph is traced, so that declaring a spec imports nothing.
    """
    if not entry.digest or (with_imports and not entry.digest_has_imports):
        spec, left_out = entry.spec, ("signature", "samples", "cases", "derive_cases")
        parts = [getattr(spec, f.name) for f in dataclasses.fields(spec) if f.name not in left_out]
        parts.append(spec.own_cases)
        try:
            entry.digest = of_text(_Describer(with_imports).describe([spec.signature.name, *parts]))
        except RecursionError:
            entry.digest = os.urandom(16).hex()
        entry.digest_has_imports = with_imports
    return entry.digest


@cache
def of_package() -> str:
    """Return a digest of this package's code, with the built-in specs and without the tools."""
    paths = []
    for folder, subfolders, names in os.walk(_PACKAGE, followlinks=True):
        subfolders[:] = set(subfolders) - {"__pycache__", "_stand_in", "_tools"}
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return str([_of_file(path) for path in sorted(paths)])


def _of_file(path: str | None) -> str:
    try:
        with open(path or "", "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:  # code from a prompt or a notebook
        return ""


def _is_users(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    return top not in sys.stdlib_module_names and top not in _LIBRARIES


class _Describer:
    """Writes a value out as text, with all of the user's code and data that it can reach."""

    def __init__(self, with_imports: bool) -> None:
        self._with_imports = with_imports
        #: The number of each object that was described, and the object, so that its `id` stays.
        self._seen: dict[object, tuple[int, object]] = {}

    def describe(self, value: object, names: tuple[str, ...] = ()) -> str:
        """`names` are the globals and attributes that the function at hand uses.

        Of a module, only its file and those attributes count.
        """
        if value is None or isinstance(value, (str, bytes, int, float)):
            return repr(value)
        key = id(value), names if isinstance(value, ModuleType) else ()
        if key in self._seen:
            return f"#{self._seen[key][0]}"
        self._seen[key] = len(self._seen), value
        if isinstance(value, FunctionType):
            names = _names_in(value.__code__)
        return f"[{','.join(self.describe(part, names) for part in self._parts(value, names))}]"

    def _parts(self, value: object, names: tuple[str, ...]) -> Iterable[object]:
        if isinstance(value, (list, tuple)):
            return value
        if isinstance(value, Mapping):
            return [part for item in value.items() for part in item]
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=repr)
        if isinstance(value, FunctionType):
            return self._function_parts(value, names)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, ModuleType):
            if not _is_users(value.__name__):
                return [value.__name__]
            return [_of_file(vars(value).get("__file__")), *map(vars(value).get, names)]
        if isinstance(value, type):
            if not _is_users(value.__module__):
                return [value.__qualname__]
            own = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
            return [value.__bases__, own]
        if isinstance(value, torch.Tensor):
            is_small = type(value) is torch.Tensor and value.is_cpu and value.numel() <= 4096
            return [str(value.shape), str(value.tolist() if is_small else value.dtype)]
        if dataclasses.is_dataclass(value):
            return [type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))]
        if _is_users(type(value).__module__) or isinstance(value, SimpleNamespace):
            without_address = getattr(value, "__dict__", None) or repr(value).partition(" at 0x")[0]
            return [type(value), without_address]
        wrapped = [getattr(value, name) for name in _WRAPPED_ATTRIBUTES if name in dir(value)]
        return [getattr(value, "__name__", ""), *wrapped] if wrapped else [repr(value)]

    def _function_parts(self, function: FunctionType, names: tuple[str, ...]) -> list[object]:
        closure = [_contents(cell) for cell in function.__closure__ or ()]
        parts: list[object] = [
            function.__qualname__,
            function.__defaults__,
            function.__kwdefaults__,
            closure,
        ]
        code, scope = function.__code__, function.__globals__
        if not _is_users(scope.get("__name__")):
            return parts
        used_globals = [scope.get(name) for name in names]
        imported = list(_imports(code, scope)) if self._with_imports else []
        return [*parts, _of_file(code.co_filename), code, used_globals, imported]


def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that the code, or a function within it, uses."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return sum(inner, code.co_names)


def _imports(code: CodeType, scope: dict[str, object]) -> Iterator[object]:
    """Yield the user's modules that a function imports as it runs."""
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for n, instruction in enumerate(instructions):
        if isinstance(instruction.argval, CodeType):
            yield from _imports(instruction.argval, scope)
        elif instruction.opname == "IMPORT_NAME":
            # The two instructions before it load the `level` and the `fromlist` of `__import__`.
            level, fromlist = instructions[n - 2].argval, instructions[n - 1].argval
            if level or _is_users(instruction.argval):
                try:
                    yield __import__(instruction.argval, scope, None, fromlist, level)
                except Exception:  # it cannot be imported yet
                    yield os.urandom(16)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
