"""DTensor support for fused Ascend NPU ops, from declarative specs. Importing it enables them."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

# This comes before torch is imported, which raises beside a torch_npu that cannot load.
if sys.argv[1:2] == ["run"]:
    importlib.import_module("._stand_in.launcher", __name__).exit_if_this_is_the_launcher()

from ._adapter import internals as _internals  # noqa: F401 (it imports all that we need of torch)
from ._garbage import gc_paused as _gc_paused

with _gc_paused():
    from ._adapter.missing_rule import explain_missing_rules as _explain_missing_rules
    from ._adapter.registry import disable, enable
    from ._adapter.registry import loading_built_ins as _loading_built_ins
    from ._api import spec
    from ._entry_points import load_entry_points as _load_entry_points
    from ._errors import ShardingError, SpecError
    from ._notation.form import Body, Form
    from ._notation.signature import TensorInfo
    from ._runtime.part import Part
    from ._sharded import sharded

if TYPE_CHECKING:
    from . import debug, moe, spmd
    from ._planning.redistribution import Transfer
    from ._stand_in.api import stand_in
    from ._tools.explain import Explanation, explain
    from ._tools.prove.check import check
    from ._tools.prove.draft import Draft, draft
    from ._tools.prove.findings import Failure, Report

__version__ = "0.2.0"
__all__ = [
    "Body",
    "Draft",
    "Explanation",
    "Failure",
    "Form",
    "Part",
    "Report",
    "ShardingError",
    "SpecError",
    "TensorInfo",
    "Transfer",
    "check",
    "debug",
    "disable",
    "draft",
    "enable",
    "explain",
    "moe",
    "sharded",
    "spec",
    "spmd",
    "stand_in",
]
#: The module of each name that is imported on first use.
_LAZY = {
    "Draft": "._tools.prove.draft",
    "Explanation": "._tools.explain",
    "Failure": "._tools.prove.findings",
    "Report": "._tools.prove.findings",
    "Transfer": "._planning.redistribution",
    "stand_in": "._stand_in.api",
    "check": "._tools.prove.check",
    "draft": "._tools.prove.draft",
    "explain": "._tools.explain",
}


def __getattr__(name: str) -> object:
    """Import the tools on first use."""
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name], __name__), name)
    if name in ("debug", "moe", "spmd", "testing"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


with _gc_paused(), _loading_built_ins():
    importlib.import_module(".op_specs", __name__)
_explain_missing_rules()
if _settings := getattr(sys.modules.get("torch_npu"), "_stand_in_settings", None):
    importlib.import_module("._stand_in.api", __name__).start_in_run(**_settings)
_load_entry_points()
if any(name.startswith("NPU_SHARDING_") for name in os.environ):
    importlib.import_module("._tools.watch.environment", __name__).apply()
