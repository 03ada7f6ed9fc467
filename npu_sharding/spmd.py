"""Let the checker of `spmd_types` type each op and `sharded` function by its spec."""

from __future__ import annotations

import importlib.util
import sys

__all__ = ["disable", "enable"]

_BRIDGE = f"{__package__}._adapter.spmd_bridge"


def enable() -> None:
    """Make `spmd_types.checker.typecheck` use the specs, those that are registered later included.

    This imports `spmd_types`. It changes only how calls are checked, and not what they compute.

    Raises:
        ImportError: If `spmd_types` is not installed, or is a version with other internals.
    """
    if importlib.util.find_spec("spmd_types") is None:
        raise ImportError(
            "npu_sharding.spmd needs spmd_types. Run: pip install 'npu_sharding[spmd]'"
        )
    importlib.import_module(_BRIDGE).install()


def disable() -> None:
    """Undo `enable`. It does nothing if that was not called."""
    if bridge := sys.modules.get(_BRIDGE):
        bridge.uninstall()
