"""Which part of the package may import which, read from the imports themselves."""

import ast
import re
import sys
from importlib.util import resolve_name

import pytest

from devtools.processes import ROOT
from npu_sharding._adapter import registry

PACKAGE = ROOT / "npu_sharding"
ENGINE = ["_errors", "_lazy", "_notation", "_planning", "_runtime", "_adapter"]
SURFACE = ["", "library"]  # "" is the names that the package itself exports
TOOLS = [*ENGINE, "", "_tools"]  # "_tools" is the modules that its products share
#: What each layer may import of the package, besides itself.
LAYERS = {
    **{layer: ENGINE[:n] for n, layer in enumerate(ENGINE)},
    "_tools": [*ENGINE, ""],
    "_tools.prove": [*TOOLS, "_api", "_sharded"],
    "_tools.watch": [*TOOLS, "_tools.prove", "debug"],
    "_tools.harness": [*TOOLS, "_tools.prove"],
    "_tools.cli": [
        *TOOLS,
        "_tools.prove",
        "_tools.watch",
        "_stand_in",
        "_sharded",
        "_entry_points",
        "op_specs",
    ],
    "_stand_in": [*ENGINE, "", "library", "op_specs"],
    "moe": [*ENGINE, "op_specs"],
    "op_specs": SURFACE,
}
#: What each layer must not import of torch.
BARRED = {
    "_notation": "torch.distributed",
    "_planning": "torch.distributed",
    "_runtime": "torch.distributed",
}
#: Names that only look private: a documented function, and Python's own.
PUBLIC = ("torch._check", "torch.__")


def sources():
    """Yield each module's name within the package, the package that it is in, and its tree."""
    files = [
        (PACKAGE, f) for f in PACKAGE.rglob("*.py") if "op_specs" not in str(f.relative_to(PACKAGE))
    ]
    for root, file in files + [(ROOT, f) for f in (ROOT / "op_specs").rglob("*.py")]:
        parts = file.relative_to(root).with_suffix("").parts
        yield ".".join(parts), ".".join(["npu_sharding", *parts[:-1]]), ast.parse(file.read_text())


def imports(package, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    """Return the layer of a dotted name within the package."""
    first, second, *_ = f"{name}.".split(".")
    if f"{first}.{second}" in LAYERS:
        return f"{first}.{second}"
    return first if first in LAYERS or (PACKAGE / f"{first}.py").exists() else ""


def forbidden_imports(layer, package, tree):
    for name in imports(package, tree):
        if name.startswith("npu_sharding."):
            if layer_of(name.removeprefix("npu_sharding.")) not in (layer, *LAYERS[layer]):
                yield name
        elif layer in BARRED and name.startswith(BARRED[layer]):
            yield name


def private_names(package, tree):
    chains = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for name in (*imports(package, tree), *chains):
        is_private = re.fullmatch(r"torch(\.\w+)*\._\w[\w.]*", name)
        if is_private and not name.startswith((*PUBLIC, "torch.ops.")):
            yield name


SOURCES = list(sources())


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_what_lies_below_it(layer):
    modules = [source for source in SOURCES if layer_of(source[0]) == layer]
    assert modules
    assert [(name, x) for name, *rest in modules for x in forbidden_imports(layer, *rest)] == []


def test_every_folder_is_a_layer():
    assert [name for name, *_ in SOURCES if "." in name and layer_of(name) not in LAYERS] == []
    assert {name.split(".")[1] for name, *_ in SOURCES if re.match(r"_tools\.\w+\.", name)} == {
        layer.removeprefix("_tools.") for layer in LAYERS if layer.startswith("_tools.")
    }


def test_private_names_of_torch_are_looked_up_in_one_place():
    """The engine has one such file, and the stand-in device another."""
    others = [source for source in SOURCES if not source[0].endswith(".internals")]
    assert [(name, x) for name, *rest in others for x in private_names(*rest)] == []


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests", "support"}),
        ("devtools", {"benchmarks", "tests", "support"}),
    ],
    ids=["tests", "benchmarks", "devtools"],
)
def test_tests_and_benchmarks_share_only_devtools(folder, barred):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        package = ".".join(file.relative_to(ROOT).parent.parts)
        imported = {name.split(".")[0] for name in imports(package, ast.parse(file.read_text()))}
        assert not imported & barred, file


def test_brute_force_imports_nothing_but_the_standard_library():
    tree = ast.parse((ROOT / "devtools" / "brute_force.py").read_text())
    assert {name.split(".")[0] for name in imports("devtools", tree)} <= sys.stdlib_module_names


def test_no_op_is_named_in_the_engine():
    names = {entry.schema.partition("(")[0] for entry in registry.entries.values() if entry.schema}
    texts = {name: ast.unparse(tree) for name, _, tree in SOURCES if layer_of(name) in ENGINE}
    assert names
    assert [(name, op) for name, text in texts.items() for op in names if op in text] == []


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("_planning", "from .._adapter import ops"),
        ("_planning", "def late():\n from .. import _runtime"),
        ("_runtime", "from torch import distributed"),
        ("op_specs", "import npu_sharding._notation.form"),
        ("moe", "from .._tools.prove import check"),
    ],
)
def test_forbidden_import_is_seen(layer, line):
    assert list(forbidden_imports(layer, f"npu_sharding.{layer}", ast.parse(line)))


@pytest.mark.parametrize("line", ["from torch.utils import _pytree", "torch._C._anything()"])
def test_private_name_is_seen(line):
    assert list(private_names("npu_sharding", ast.parse(line)))


#: For each of the engine's terms, the types that a parameter of that name may have.
MEANINGS = {
    "binding": {"ShapeBinding"},
    "coordinate": {"Coordinate", "Sequence[int]"},
    "entry": {"RegistryEntry"},
    "form": {"Form"},
    "mesh_dim": {"int"},
    "part": {"Part"},
    "plan": {"Plan", "ContextPlan"},
    "rank": {"int"},
    "rule": {"Rule"},
    "signature": {"Signature"},
    "spec": {"Spec"},
}


def test_each_term_names_one_kind_of_parameter():
    others = []
    for module, _, tree in SOURCES:
        for node in ast.walk(tree):
            if isinstance(node, ast.arg) and node.arg in MEANINGS and node.annotation:
                kind = ast.unparse(node.annotation).removesuffix(" | None")
                if kind not in MEANINGS[node.arg]:
                    others.append((module, node.arg, kind))
    assert others == []
