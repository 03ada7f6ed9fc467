"""The built-in ops, one family to a page. Import this as `npu_sharding.op_specs` only."""

import importlib
import pkgutil

from ._device import conditions, workarounds  # noqa: F401  (they amend the specs, so they come first)

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
