"""The built-in ops. Import this as `npu_sharding.op_specs` only.

Each op family has a page: a module, or a folder where one module would be too long. A page holds
the schemas, the specs with their samples, the formulas, the derivatives and the chips' limits, in
that order. The functions that a spec names stand just before it. `swiglu.py` is a short example.

Every module here is imported, so a new page needs no entry in any list.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
