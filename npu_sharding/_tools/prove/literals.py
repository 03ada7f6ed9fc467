"""Write values as Python source, for a draft that is pasted into the op's file."""

from __future__ import annotations

import enum
import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping

import torch

#: The public modules in which a function is looked up. Its own `__module__` may be a private one,
#: as that of `F.gelu` is.
_NAMESPACES = (torch.nn.functional, torch.nn, torch, math)
_WRITTEN_BY_REPR = (int, complex, type(None), torch.dtype, torch.layout, torch.memory_format)


def literal(value: object) -> str | None:
    """Return an expression for a value, or None if there is none, as for a lambda or a module."""
    if isinstance(value, enum.Enum):
        enum_name = literal(type(value))
        return None if enum_name is None else f"{enum_name}.{value.name}"
    if isinstance(value, dict):
        return _dict_literal(value)
    if isinstance(value, (list, tuple)):
        return _sequence_literal(value)
    if isinstance(value, str):
        return json.dumps(value)  # for double quotes
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, _WRITTEN_BY_REPR):
        return repr(value)
    if inspect.ismethod(value):  # its name would not say to which object it is bound
        return None
    if callable(value) and (inspect.isroutine(value) or inspect.isclass(value)):
        return _public_name(value) or own_name(value)
    return None


def _literals(values: Iterable[object]) -> list[str] | None:
    """Return an expression for each value, or None if one of them has none."""
    texts = []
    for value in values:
        text = literal(value)
        if text is None:
            return None
        texts.append(text)
    return texts


def _dict_literal(mapping: Mapping[object, object]) -> str | None:
    keys = _literals(mapping.keys())
    values = _literals(mapping.values())
    if keys is None or values is None:
        return None
    items = [f"{key}: {value}" for key, value in zip(keys, values, strict=True)]
    return "{" + ", ".join(items) + "}"


def _sequence_literal(values: list[object] | tuple[object, ...]) -> str | None:
    items = _literals(values)
    if items is None:
        return None
    if isinstance(values, list):
        return f"[{', '.join(items)}]"
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"


def _public_name(function: Callable[..., object]) -> str | None:
    name = function.__name__
    for namespace in _NAMESPACES:
        if vars(namespace).get(name) is function:
            return f"{namespace.__name__}.{name}"
    return None


def own_name(function: Callable[..., object]) -> str | None:
    """Return the name of a function or a class in its own scope, or None for a lambda."""
    qualified_name = getattr(function, "__qualname__", function.__name__)
    name = qualified_name.rpartition("<locals>.")[2]
    return name if all(part.isidentifier() for part in name.split(".")) else None
