"""The built-in ops. Import this as `npu_sharding.op_specs` only.

Each op family has a page: a module, or a folder where one module would be too long. A page holds
the schemas, the specs with their samples, the formulas, the derivatives and the chips' limits, in
that order. The functions that a spec names stand just before it. `swiglu.py` is a short example.

Every module here is imported, so a new page needs no entry in any list. A folder's modules whose
names end in `chips.py` hold only limits, and `_chips` imports them when a limit is first asked for.
"""

import importlib
import pkgutil

MODULES_OF_LIMITS: list[str] = []
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    _is_in_folder = "." in _module.name.removeprefix(f"{__name__}.")
    if _is_in_folder and _module.name.endswith("chips"):
        MODULES_OF_LIMITS.append(_module.name)
    else:
        importlib.import_module(_module.name)
