"""Import a user's file or module, as they would from their own program.

A "source" is the path of a .py file, or the dotted name of a module.
"""

from __future__ import annotations

import ast
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..._stand_in.api import stand_in


def is_file(source: str) -> bool:
    return source.lower().endswith(".py")


def import_source(source: str) -> ModuleType:
    """Import a source. If it needs torch_npu and that is not installed, it gets the stand-in."""
    try:
        return _import(source)
    except ModuleNotFoundError as error:
        if error.name != "torch_npu":
            raise
    print(f"torch_npu is not installed, so {source} gets the stand-in for it.", file=sys.stderr)
    stand_in()
    return _import(source)


def _import(source: str) -> ModuleType:
    if not is_file(source):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)

    # A file may import its neighbours by their own names or through their package, so both its
    # folder and the folder above its package go on `sys.path`.
    path = Path(source).expanduser().absolute()
    depth = _relative_import_depth(path)
    root = _folder_above_package(path, depth)
    if depth > 0:
        sys.path.insert(0, str(root))
        sys.path.append(str(path.parent))
        return _import_within_package(path, root)
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(root))
    # A file such as `json.py` must not replace the module that has its name.
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    return _run_file(name, path)


def _relative_import_depth(path: Path) -> int:
    """Return the most leading dots of any `from ... import` in the file; 0 if it has none."""
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _folder_above_package(path: Path, depth: int) -> Path:
    """Return the folder that holds the file's top package, or the file itself if it has none.

    The `depth` folders that its relative imports reach are packages even without `__init__.py`.
    """
    folder = path.parents[min(depth, len(path.parents) - 1)]
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def _import_within_package(path: Path, root: Path) -> ModuleType:
    """Import a file under its full dotted name, which its relative imports need."""
    package = importlib.import_module(".".join(path.parent.relative_to(root).parts))
    package_folders = [Path(folder).resolve() for folder in getattr(package, "__path__", ())]
    if path.parent.resolve() not in package_folders:
        raise ImportError(f"its package has the name of another, '{package.__name__}'")
    if path.stem == "__init__":
        return package
    name = f"{package.__name__}.{path.stem}"
    return sys.modules.get(name) or _run_file(name, path)


def _run_file(name: str, path: Path) -> ModuleType:
    """Run a file as the module `name`."""
    # Left to itself, importlib finds no loader for a suffix such as `.PY`.
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module_spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert module_spec is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
