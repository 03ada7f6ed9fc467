"""The package as users install it, and the rules of its layout."""

import shutil
import subprocess

import pytest
from support.processes import ROOT, python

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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_beside_a_plugin_and_the_users_own_op_specs(tmp_path, source):
    copy, site, home = tmp_path / "copy", tmp_path / "site", tmp_path / "home"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "__pycache__")
    )
    offline = "-q", "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "-w", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -m all",
        ):
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        target = f"git+{copy.as_uri()}"
    python(
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        site,
        target,
        cwd=tmp_path,
        env={"PYTHONPATH": ""},
    )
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


@pytest.mark.slow
def test_unknown_torch_is_named():
    code = "import torch.distributed.tensor as t; del t.DTensor._op_dispatcher; import npu_sharding"
    assert "does not recognise the internals of torch" in python("-c", code, check=False).stderr
