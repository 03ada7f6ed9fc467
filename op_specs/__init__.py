"""The built-in ops, one family to a file. Import this as `npu_sharding.op_specs` only."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
