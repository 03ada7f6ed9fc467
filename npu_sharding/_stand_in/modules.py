"""Make the modules that stand in for the wheel's. They and their classes name what they lack."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NoReturn, TypeVar

import torch

from .._adapter import registry
from ..op_specs.quant.formats import VENDOR_DTYPE_CODES
from .strict import built_in_ops

T = TypeVar("T")

#: With the device, this ends the error for a missing name.
HAS = "It has the ops that `npu-sharding list` shows, and the parts of torch.npu in docs/chips.md."


def add_torch_npu_without_device() -> None:
    """Make `import torch_npu` and `torch.npu` work, with our ops and no device."""
    has = "It has the ops that `npu-sharding list` shows, and no device."
    add_torch_npu(has)
    npu = add_module("torch_npu.npu", has, is_available=lambda: False, device_count=lambda: 0)
    vars(torch).setdefault("npu", npu)


def add_torch_npu(has: str, **members: object) -> ModuleType:
    """Add the module `torch_npu`, with each `npu::` op that has a reference, now or later."""
    names = {name.partition(".")[0] for name in built_in_ops()}
    packets = {name: getattr(torch.ops.npu, name) for name in names}
    version = torch.__version__.partition("+")[0]
    members |= {"__version__": version, **packets, **VENDOR_DTYPE_CODES}
    return add_module("torch_npu", has, **members)


def add_module(name: str, has: str, /, **members: object) -> ModuleType:
    """Add a module to `sys.modules` and to its parent. `has` ends the error for a missing name."""

    def look_up(attribute: str) -> object:
        if name == "torch_npu" and _has_reference(attribute):
            return getattr(torch.ops.npu, attribute)
        raise AttributeError(_lacks(f"{name}.{attribute}", has))

    module = sys.modules.get(name)
    if module is None:
        module_spec = importlib.machinery.ModuleSpec(name, None, origin="stand-in", is_package=True)
        module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    vars(module).update(members, __getattr__=look_up)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def says_what_it_lacks(name: str) -> Callable[[type[T]], type[T]]:
    """Decorate the class that stands in for `name`, so that it and its objects raise as modules do.

    A class takes its own missing names to its metaclass, so this returns a subclass with a new one.
    """

    def look_up(owner: object, attribute: str) -> NoReturn:
        raise AttributeError(_lacks(f"{name}.{attribute}", HAS))

    def decorate(cls: type[T]) -> type[T]:
        metaclass = type("StandInClass", (type(cls),), {"__getattr__": look_up})
        names = {key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")}
        return metaclass(cls.__name__, (cls,), {**names, "__getattr__": look_up})

    return decorate


def _has_reference(name: str) -> bool:
    return any(
        op.name().partition(".")[0] == f"npu::{name}" and entry.reference
        for op, entry in registry.entries.items()
    )


def _lacks(name: str, has: str) -> str:
    return f"npu_sharding's stand-in has no {name}. {has} The rest needs the torch_npu wheel."


class Finder:
    """The last entry of `sys.meta_path`, which sees each import that nothing else can serve.

    Args:
        has: ends the error for a missing submodule of `torch_npu`.
        on_import: the submodules whose import only runs a function.
    """

    def __init__(self, has: str, on_import: Mapping[str, Callable[[], None]]) -> None:
        self.has, self.on_import = has, on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in self.on_import:
            return importlib.util.spec_from_loader(name, _Loader(self.on_import[name]))
        # `importlib.util.find_spec` only asks whether a module exists, and must get None.
        is_import = sys._getframe(2).f_code is not importlib.util.find_spec.__code__
        if name.startswith("torch_npu.") and is_import:
            raise ModuleNotFoundError(_lacks(name, self.has))
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, run: Callable[[], None]) -> None:
        self.run = run

    def exec_module(self, module: ModuleType) -> None:
        self.run()
