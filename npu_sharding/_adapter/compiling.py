"""Keep torch.compile from serving a graph that was traced under other specs.

Its on-disk caches do not see our rules, so a digest of them goes into their key.
"""

from __future__ import annotations

import dataclasses
import hashlib
import re
import sys
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch.compiler.config
from torch.fx.experimental import proxy_tensor

from .._notation.signature import Arguments
from . import dtensors
from .record import OpRecord

_OURS = re.compile(r"\|npu_sharding:\w+")
_tag = ""


def specs_changed(in_force: Iterable[OpRecord], changed: Iterable[OpRecord]) -> None:
    global _tag
    texts = [f"{entry.is_replicated} {_digest_of(entry)}" for entry in in_force]
    _tag = f"|npu_sharding:{_digest(_engine() + str(texts))}" if texts else ""
    _write_tag()
    if any(entry.traced for entry in changed) and "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def note_trace(entry: OpRecord, arguments: Arguments) -> None:
    entry.traced = True
    _write_tag()  # the user may have set a tag of their own since
    if mode := proxy_tensor.get_proxy_mode():
        for _, _, tensor in entry.spec.signature.each_tensor(arguments):
            for size in (*tensor.shape, *dtensors.local_of(tensor).shape):
                _pin(size, mode.tracer)


def _pin(size: Any, tracer: Any) -> None:
    """The tracer finds a copy of a size by its symbol. `1 * size` takes that symbol over, and is
    then defined by itself. So tie the copy to the graph's input before any arithmetic."""
    if isinstance(size, torch.SymInt) and (slot := proxy_tensor.get_proxy_slot(size, tracer, None)):
        proxy_tensor.set_proxy_slot(size, tracer, slot)


def _write_tag() -> None:
    config: Any = torch.compiler.config
    if not (_tag and config.cache_key_tag.endswith(_tag)):
        config.cache_key_tag = _OURS.sub("", config.cache_key_tag) + _tag


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest_of(entry: OpRecord) -> str:
    if not entry.digest:
        spec = entry.spec
        entry.digest = _digest(_describe([spec.signature.name, spec.form, spec.function], set()))
    return entry.digest


@cache
def _engine() -> str:
    return str([_file(str(path)) for path in sorted(Path(__file__).parents[1].glob("_*/*.py"))])


@cache
def _file(path: str) -> str:
    try:
        return _digest(Path(path).read_text(errors="replace"))
    except OSError:  # code from a prompt or a notebook
        return ""


def _describe(value: Any, seen: set[int]) -> str:
    """Spell a value out, with the code, closure and constants of each function in it."""
    if isinstance(value, FunctionType):
        if id(value) in seen:
            return value.__qualname__
        seen.add(id(value))
        code = value.__code__
        used = [value.__globals__.get(name) for name in code.co_names]
        near = [v for v in used if isinstance(v, (str, int, float, tuple)) or
                (isinstance(v, FunctionType) and v.__globals__ is value.__globals__)]  # fmt: skip
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        value = [_file(code.co_filename), code, value.__defaults__, cells, near]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        value = list(value.items())
    elif isinstance(value, (set, frozenset)):
        value = sorted(map(repr, value))
    if isinstance(value, (list, tuple)):
        return f"[{','.join(_describe(item, seen) for item in value)}]"
    return repr(value)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
