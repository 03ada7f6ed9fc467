"""Load the specs that other packages ship."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from importlib.machinery import ModuleSpec

GROUP = "npu_sharding.specs"


def load_entry_points() -> None:
    """Import each module, or call each function, that a package lists under `GROUP`."""
    for point in metadata.entry_points(group=GROUP):
        _load(point)


def _load(point: metadata.EntryPoint) -> None:
    # The package may be importing us right now. Its entry point needs the rest of it.
    package = point.module.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            module_spec = getattr(module, "__spec__", None)
            if module_spec is not None and getattr(module_spec, "_initializing", False):
                _after_import(module_spec, lambda: _load(point))
                return
    try:
        if callable(loaded := point.load()):
            loaded()
    except Exception as error:  # one broken package must not take the other specs with it
        warnings.warn(f"npu_sharding skips the specs of {point.value}: {error!r}", stacklevel=2)


def _after_import(module_spec: ModuleSpec, then: Callable[[], None]) -> None:
    """Call `then` once a module has run to its end without an error.

    Python has no hook for that. But its last step is to clear `module_spec._initializing`.
    """
    base = type(module_spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        base.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", base)
            if self.name in sys.modules:
                then()

    module_spec.__class__ = type(base.__name__, (base,), {"__setattr__": set_attribute})
