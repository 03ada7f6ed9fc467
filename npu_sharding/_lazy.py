"""Leave out of `import npu_sharding` the modules that only a call, or a user's spec, needs."""

import importlib
from collections.abc import Callable


def submodules(package: str, *names: str) -> Callable[[str], object]:
    """Return a `__getattr__` for a package, which imports each of these when it is first used.

    A module that `import npu_sharding` loads must reach them as attributes of the package.
    """

    def import_submodule(name: str) -> object:
        if name in names:
            return importlib.import_module(f".{name}", package)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_submodule
