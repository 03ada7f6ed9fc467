"""Keep torch.compile from serving a graph that was traced under other specs.

Its on-disk caches do not see our rules, so a digest of them goes into their key.
"""

from __future__ import annotations

import dataclasses
import dis
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.compiler.config
from torch.fx.experimental import proxy_tensor

from .._notation.signature import Arguments
from . import dtensors, guards
from .order import Order
from .registry_entry import RegistryEntry

_OURS = re.compile(r"\|npu_sharding:\w+")
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("npu_sharding", "numpy", "torch", "torch_npu", "triton")
#: Where partials, methods, properties and caches keep the code that they run.
_HELD = ("func", "args", "keywords", "__func__", "__self__", "fget", "__wrapped__")
_in_force: list[RegistryEntry] = []
_tag = ""


def specs_changed(in_force: Iterable[RegistryEntry], changed: Iterable[RegistryEntry]) -> None:
    """Functions are not among `in_force`. The compiler reads their code itself."""
    _in_force[:] = in_force
    _write_tag(_specs_tag(with_imports=False))
    if any(entry.traced for entry in changed) and "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def note_trace(entry: RegistryEntry, arguments: Arguments, order: Order | None) -> None:
    entry.traced = True
    # The same graph means something else under the balancer.
    is_balanced = _tag.endswith("_balanced") if order is None else order is Order.HEAD_TAIL
    # The user may also have set a tag of their own since it was last written.
    _write_tag(_specs_tag(with_imports=True) + ("_balanced" if is_balanced else ""))
    guards.guard_call(has_sequence=order is not None)
    tensors = [tensor for _, _, tensor in entry.spec.signature.each_tensor(arguments)]
    if mode := proxy_tensor.get_proxy_mode():
        for tensor in tensors:
            for size in (*tensor.shape, *dtensors.local_of(tensor).shape):
                _pin(size, mode.tracer)


def _specs_tag(with_imports: bool) -> str:
    texts = [f"{entry.is_replicated} {_digest_of(entry, with_imports)}" for entry in _in_force]
    return f"|npu_sharding:{_digest(_engine() + str(texts))}" if texts else ""


def _pin(size: Any, tracer: Any) -> None:
    """The tracer finds a copy of a size by its symbol. `1 * size` takes that symbol over, and is
    then defined by itself. So tie the copy to the graph's input before any arithmetic."""
    if isinstance(size, torch.SymInt) and (slot := proxy_tensor.get_proxy_slot(size, tracer, None)):
        proxy_tensor.set_proxy_slot(size, tracer, slot)


def _write_tag(tag: str) -> None:
    global _tag
    _tag = tag
    config: Any = torch.compiler.config
    if not (tag and config.cache_key_tag.endswith(tag)):
        config.cache_key_tag = _OURS.sub("", config.cache_key_tag) + tag


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest_of(entry: RegistryEntry, with_imports: bool) -> str:
    """A function may import a module as it runs. That is left until a graph is traced, so that
    declaring a spec imports nothing."""
    if not entry.digest or (with_imports and not entry.digest_has_imports):
        spec = entry.spec
        left_out = ("signature", "samples")
        parts = [getattr(spec, f.name) for f in dataclasses.fields(spec) if f.name not in left_out]
        reading = _Reading({}, with_imports)
        try:
            entry.digest = _digest(_describe([spec.signature.name, *parts], reading))
        except RecursionError:  # too much to spell out, so match no earlier process
            entry.digest = os.urandom(16).hex()
        entry.digest_has_imports = with_imports
    return entry.digest


@cache
def _engine() -> str:
    """The package's own code, the built-in specs included."""
    paths = [path for depth in range(3) for path in _PACKAGE.glob("*/" * depth + "*.py")]
    return str([_file(str(path)) for path in sorted(paths) if "_tools" not in path.parts[-3:]])


def _file(path: str | None) -> str:
    try:
        return hashlib.sha256(Path(path or "").read_bytes()).hexdigest()
    except OSError:  # code from a prompt or a notebook
        return ""


def _is_users(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    return top not in sys.stdlib_module_names and top not in _LIBRARIES


class _Reading(NamedTuple):
    seen: dict[Any, Any]
    with_imports: bool


def _describe(value: Any, reading: _Reading, names: tuple[str, ...] = ()) -> str:
    """Spell a value out, with all of the user's code and data that it can reach.

    Of a module, that is its file and those of its attributes that the code at hand `names`.
    """
    if value is None or isinstance(value, (str, bytes, int, float)):
        return repr(value)
    seen = reading.seen
    key = id(value), names if isinstance(value, ModuleType) else ()
    if key in seen:
        return f"#{seen[key][0]}"
    seen[key] = len(seen), value  # held, so that no other object takes its id
    if isinstance(value, FunctionType):
        names = _names(value.__code__)
    parts = _parts(value, names, reading.with_imports)
    return f"[{','.join(_describe(part, reading, names) for part in parts)}]"


def _parts(value: Any, names: tuple[str, ...], with_imports: bool) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if isinstance(value, FunctionType):
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        parts = [value.__qualname__, value.__defaults__, value.__kwdefaults__, cells]
        if not _is_users(value.__globals__.get("__name__")):
            return parts
        code, used = value.__code__, [value.__globals__.get(name) for name in names]
        imported = list(_imports(code, value.__globals__)) if with_imports else []
        return [*parts, _file(code.co_filename), code, used, imported]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, ModuleType):
        if not _is_users(value.__name__):
            return [value.__name__]
        return [_file(vars(value).get("__file__")), *map(vars(value).get, names)]
    if isinstance(value, type):
        if not _is_users(value.__module__):
            return [value.__qualname__]
        own = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return [value.__bases__, own]
    if isinstance(value, torch.Tensor):
        is_table = type(value) is torch.Tensor and value.is_cpu and value.numel() <= 4096
        return [str(value.shape), str(value.tolist() if is_table else value.dtype)]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))]
    if _is_users(type(value).__module__) or isinstance(value, SimpleNamespace):
        return [type(value), getattr(value, "__dict__", None) or repr(value).partition(" at 0x")[0]]
    held = [getattr(value, name) for name in _HELD if name in dir(value)]
    return [getattr(value, "__name__", ""), *held] if held else [repr(value)]


def _names(code: CodeType) -> tuple[str, ...]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return sum(inner, code.co_names)


def _imports(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """Yield the user's modules that a function imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for n, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            yield from _imports(step.argval, scope)
        elif step.opname == "IMPORT_NAME":
            level, wanted = steps[n - 2].argval, steps[n - 1].argval
            if level or _is_users(step.argval):
                try:
                    yield __import__(step.argval, scope, None, wanted, level)
                except Exception:  # it cannot be read yet, so match no earlier process
                    yield os.urandom(16)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
