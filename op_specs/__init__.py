"""The built-in ops. Import this as `npu_sharding.op_specs` only.

Each op family has a page: a module, or a folder where one module would be too long. A page holds
the schemas, the specs with their samples, the formulas, the derivatives and the chips' limits, in
that order. The functions that a spec names stand just before it. `swiglu.py` is a short example.

Every module here is imported, so a new page needs no entry in any list. A folder's modules whose
names end in `chips.py` hold only limits, and `_chips` imports them when a limit is first asked for.
"""

import importlib
import os
from collections.abc import Iterator


def _modules_in(package: str, folder: str) -> Iterator[str]:
    """`pkgutil.walk_packages` would take twice as long."""
    for file in sorted(os.listdir(folder)):
        name, extension = os.path.splitext(file)
        if name.startswith("_") or not name.isidentifier():
            continue
        if extension == ".py":
            yield f"{package}.{name}"
        elif os.path.isdir(path := os.path.join(folder, file)):
            yield from _modules_in(f"{package}.{name}", path)


MODULES_OF_LIMITS: list[str] = []
for _name in _modules_in(__name__, __path__[0]):
    if _name.endswith("chips"):
        MODULES_OF_LIMITS.append(_name)
    else:
        importlib.import_module(_name)
