"""The package as users install it."""

import functools
import os
import shutil
import subprocess
import zipfile

import pytest
from support.placing import torch_before

from devtools.processes import ROOT, python

USE = """
import op_specs, torch, npu_sharding
assert op_specs.MINE and "site" in npu_sharding.__file__
print(npu_sharding.check(torch.ops.npu.npu_swiglu, torch.randn(4, 6)))
print(npu_sharding.check(torch.ops.plugin.twice, torch.randn(4)))
"""
PLUGIN = """
import torch, npu_sharding

@torch.library.custom_op("plugin::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

npu_sharding.spec(twice, "x: b -> y: b", split="b")
"""


OFFLINE = "-q", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
pytestmark = pytest.mark.slow


def git(folder, *words):
    user = "-c", "user.name=test", "-c", "user.email=test@localhost"
    subprocess.run(["git", *user, *map(str, words)], cwd=folder, check=True, capture_output=True)


def pip(*words, cwd):
    python("-m", "pip", *words, *OFFLINE, cwd=cwd, env={"PYTHONPATH": ""})


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "copy"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    for command in ("init", "add .", "commit -m all"):
        git(copy, *command.split())
    return copy


@pytest.fixture(scope="module")
def wheel_from(repository, tmp_path_factory):
    @functools.cache
    def build(source):
        folder = tmp_path_factory.mktemp(source)
        target = f"git+{repository.as_uri()}"
        if source == "zip":
            git(repository, "archive", "-o", target := folder / "source.zip", "HEAD")
        if source == "sdist":
            code = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
            python("-c", code, cwd=repository, env={"PYTHONPATH": ""})
            (target,) = folder.glob("*.tar.gz")
        pip("wheel", "-w", folder, target, cwd=folder)
        return next(folder.glob("*.whl"))

    return build


@pytest.mark.parametrize("source", ["git", "zip", "sdist"])
def test_pip_builds_the_whole_package_from(source, wheel_from, repository):
    """pip installs any source by way of its wheel, so one that runs stands for all three."""
    expected = {"npu_sharding/py.typed": b""}
    for top, prefix in (("npu_sharding", ""), ("op_specs", "npu_sharding/")):
        for file in (*(repository / top).rglob("*.py"), *(repository / top).rglob("*.txt")):
            expected[prefix + file.relative_to(repository).as_posix()] = file.read_bytes()
    with zipfile.ZipFile(wheel_from(source)) as wheel:
        found = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    assert sorted(found) == sorted(expected)
    assert found == expected


def test_runs_from_a_checkout_without_symbolic_links(repository, tmp_path):
    git(tmp_path, "clone", "-c", "core.symlinks=false", repository, "clone")
    assert (tmp_path / "clone" / "npu_sharding" / "op_specs").is_file()
    words = "-m", "npu_sharding", "check", "npu_swiglu"
    assert (
        "1 of 1 specs hold" in python(*words, cwd=tmp_path / "clone", env={"PYTHONPATH": ""}).stdout
    )


def test_installed_beside_a_plugin_and_the_users_own_op_specs(wheel_from, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    pip("install", "--no-compile", "--target", site, wheel_from("zip"), cwd=tmp_path)
    assert sorted(p.name for p in site.iterdir() if "." not in p.name) == ["bin", "npu_sharding"]

    (site / "plugin_specs.py").write_text(PLUGIN)
    (info := site / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[npu_sharding.specs]\na = no_such_module\nb = plugin_specs\n"
    )
    (home / "op_specs").mkdir(parents=True)
    (home / "op_specs" / "__init__.py").write_text("MINE = True\n")
    done = python("-c", USE, cwd=home, env={"PYTHONPATH": str(site)})
    assert done.stdout.count(": ok (") == 2
    assert "skips the specs of no_such_module" in done.stderr

    if not torch_before("2.13"):  # the installed command starts beside a wheel that cannot load
        (site / "torch_npu.py").write_text("raise ImportError")
        command = site / "bin" / "npu-sharding", "run", "--", "true"
        done = python(*command, cwd=home, env={"PYTHONPATH": str(site)}, check=False)
        assert "no NPU op ran" in done.stderr


@pytest.mark.slow
def test_package_that_imports_us_before_it_defines_its_ops(tmp_path):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "__init__.py").write_text(
        "import npu_sharding, torch\n"
        "@torch.library.custom_op('kit::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x\n"
    )
    (tmp_path / "kit" / "specs.py").write_text(
        "import npu_sharding\nfrom kit import twice\n"
        "npu_sharding.spec(twice, 'x: b -> y: b', split='b')\n"
    )
    (info := tmp_path / "kit-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kit\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[npu_sharding.specs]\nkit = kit.specs\n")
    code = "import kit, npu_sharding, torch\n"
    code += "print(npu_sharding.check(kit.twice, torch.ones(4)).ok)"
    done = python("-c", code, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"})
    assert (done.stdout.strip(), "skips" in done.stderr) == ("True", False)


def test_unknown_torch_is_named():
    code = "import torch.distributed.tensor as t; del t.DTensor._op_dispatcher; import npu_sharding"
    assert "does not recognise the internals of torch" in python("-c", code, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("action", ["enable", "disable"])
def test_import_leaves_the_garbage_collector_as_it_was(action):
    code = f"import gc; gc.{action}(); import npu_sharding; print(gc.isenabled())"
    assert python("-c", code).stdout.split()[-1] == str(action == "enable")


@pytest.mark.slow
def test_import_leaves_frozen_objects_frozen():
    code = "import gc, torch; gc.freeze(); import npu_sharding; print(gc.get_freeze_count())"
    assert int(python("-c", code).stdout.split()[-1]) > 10_000


@pytest.mark.slow
def test_import_leaves_out_the_parser_the_planner_and_the_tools():
    modules = python("-c", "import sys, npu_sharding; print(*sys.modules)").stdout.split()
    parts = "_notation.parser", "_planning.", "_adapter.handler", "_tools"
    parts += ("op_specs.attention.chips",)
    later = tuple(f"npu_sharding.{part}" for part in parts)
    assert "npu_sharding.op_specs.swiglu" in modules
    assert [name for name in modules if name.startswith(later)] == []
