"""`npu-sharding run`, and what needs a process of its own. tests/device has the rest."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from support.marks import needs_stand_in_device

import npu_sharding
from devtools.manual import code_blocks
from devtools.processes import ROOT, launcher, python
from npu_sharding._stand_in import machine
from npu_sharding._tools.cli import main

IS_TOO_OLD = torch.__version__ < "2.13"
HAS_WHEEL = "torch_npu._C" in sys.modules
without_wheel = pytest.mark.skipif(HAS_WHEEL, reason="the wheel has taken the name `npu`")
RUN = "-m", "npu_sharding", "run"


@pytest.fixture
def temporary(tmp_path):
    """The launcher's folder for temporary files, which must be empty in the end."""
    folder = tmp_path / "temporary files"
    folder.mkdir()
    yield folder
    assert [path.name for path in folder.glob("npu-sharding*")] == []


TRAINER = """
import os, torch, torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
assert (torch.npu.device_count(), torch.npu.get_device_name()[:9]) == (2, "Ascend950")
torch.npu.set_device(rank)
dist.init_process_group("hccl")
kept = torch.empty(10_000 * (rank + 1), dtype=torch.uint8, device="npu")
x = torch.ones(256, device="npu")
dist.all_reduce(x)
torch.ops.npu.npu_swiglu(x.lgamma_())[0].item()
if os.fork() == 0:  # the counts of a worker that is killed must not be lost
    torch.ops.npu.npu_swiglu(x)
    os.kill(os.getpid(), 9)
os.wait()
dist.destroy_process_group()
"""


@needs_stand_in_device
def test_report_of_two_ranks_beside_a_wheel_that_cannot_load(tmp_path, temporary):
    wheel = {
        "torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open shared object file')",
        "torch_npu-2.1.dist-info/METADATA": "Name: torch-npu\nVersion: 2.1",
        "torch_npu-2.1.dist-info/entry_points.txt": "[torch.backends]\nx = torch_npu:_autoload",
        "train.py": TRAINER,
    }
    for name, text in wheel.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}", "TMPDIR": str(temporary)}
    command = [sys.executable, *map(str, launcher(2)), str(tmp_path / "train.py")]
    options = "--chip", "Ascend 950", "--devices=2", "--report", tmp_path / "report.json"
    done = python(*RUN, *options, "--", *command, env=env)
    assert json.loads((tmp_path / "report.json").read_text()) == {
        "chip": "950",
        "command": command,
        "exit_code": 0,
        "ops": {"npu::npu_swiglu": 4},
        "cpu_fallbacks": {"aten::lgamma.out": 2},
        "host_synchronizations": {"item": 2},
        "collective_bytes": {"all_reduce": 2 * 1024},
        "peak_memory_bytes": {"0": 10_000 + 1024 + 512, "1": 20_000 + 1024 + 512},
    }
    assert "on a stand-in for Ascend 950" in done.stderr
    assert "npu_swiglu x4" in done.stderr


@needs_stand_in_device
@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "autoload"),
    [("npu_sharding, torch, torch_npu", "1"), ("torch_npu, torch", "1"), ("torch, torch_npu", "0")],
)
def test_any_order_of_imports_gives_the_device(imports, autoload):
    code = f"import {imports}; print(torch_npu.npu_swiglu(torch.zeros(2, device='npu')))"
    env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    done = python(*RUN, "--", sys.executable, "-c", code, env=env)
    assert done.stdout == "tensor([0.], device='npu:0')\n"


@needs_stand_in_device
@pytest.mark.parametrize(
    ("script", "exit_code", "blames_ops"),
    [("exit 7", 7, False), ("kill -KILL $$", 137, False), ("true", 1, True)],
)
def test_exit_code(script, exit_code, blames_ops, temporary):
    done = python(*RUN, "sh", "-c", script, env={"TMPDIR": str(temporary)}, check=False)
    assert (done.returncode, "no NPU op ran" in done.stderr) == (exit_code, blames_ops)


@needs_stand_in_device
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_signal_reaches_the_command(name, temporary):
    code = (
        f"import signal, sys, time; signal.signal(signal.{name}, lambda *_: sys.exit(42)); "
        "print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, *RUN, "--", sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        start_new_session=True,  # in a terminal's foreground, Ctrl-C reaches the command by itself
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.Signals[name])
        assert process.wait(30) == 42


@needs_stand_in_device
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no command"),
        (["--"], "there is no command"),
        (["--", "python train.py"], "cannot start 'python train.py'"),
        (["--devices", "0", "--", "true"], "--devices is 0. Pass a number from 1 to 127"),
        (["--report", "no/folder/r.json", "--", "true"], "--report cannot write"),
        (["--report", ".", "--", "true"], "--report cannot write"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_refuses_beside_a_real_npu(tmp_path, monkeypatch, capsys):
    (tmp_path / "davinci3").touch()
    monkeypatch.setattr(machine, "DRIVER_FILES", tmp_path)
    assert main(["run", "--", "touch", str(tmp_path / "ran")]) == 2
    assert "this machine has a real NPU" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    with pytest.raises(RuntimeError, match="this machine has a real NPU"):
        npu_sharding.stand_in(device=True)


def test_refuses_on_a_torch_that_is_too_old(monkeypatch, capsys):
    if not IS_TOO_OLD:
        monkeypatch.setattr("importlib.metadata.version", lambda name: "2.12.1+cpu")
        monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    assert main(["run", "--", "true"]) == 2
    assert "is too old, since it cannot run FSDP2" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match=r"Install torch 2\.13 or later"):
        npu_sharding.stand_in(device=True)


@needs_stand_in_device
@pytest.mark.skipif(not HAS_WHEEL, reason="needs the torch_npu wheel")
def test_device_beside_the_imported_wheel_points_to_run():
    with pytest.raises(RuntimeError, match="Start the program with `npu-sharding run"):
        npu_sharding.stand_in(device=True)


def test_readmes_ci_job_is_the_start_of_the_one_that_test_examples_runs():
    (job,) = code_blocks("README.md", "yaml")
    assert "npu-sharding run" in job
    assert code_blocks("docs/chips.md", "yaml")[0].startswith(job)


PATCHES = """
import importlib, re, sys
import torch, torch.distributed.pipelining, torch.distributed.tensor
import npu_sharding
assert "npu_sharding._stand_in" not in sys.modules
from npu_sharding._adapter.internals import find
from npu_sharding._stand_in import patches, strict

def snapshot():
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    owners += [x for module in owners for x in vars(module).values() if type(x) is not list
               and issubclass(type(x), type)]
    # torch itself changes how these two print, when it is told a backend's name.
    enums = torch.autograd.DeviceType, torch.profiler.ProfilerActivity
    owners = [owner for owner in owners if not any(owner is enum for enum in enums)]
    return {(id(owner), name): (owner, x) for owner in owners for name, x in vars(owner).items()
            if callable(x) or isinstance(x, (property, staticmethod))}

def require_listed(before, table, at_least):
    owner_of = lambda text: find(text) if ":" in text else importlib.import_module(text)
    listed = {(id(owner_of(patch.owner)), name) for patch in table
              if isinstance(patch, patches.Patch) and patch.reason for name in patch.names.split()}
    replaced = {key for key, (owner, x) in before.items() if vars(owner).get(key[1]) is not x}
    assert len(replaced) >= at_least
    assert replaced <= listed, [(before[key][0], key[1]) for key in replaced - listed]

def replaced_kernels():
    return {(op, key) for op in torch._C._dispatch_get_all_op_names()
            for key in re.findall(r"^(\\w+)\\S* \\(inactive\\)", torch._C._dispatch_dump(op), re.M)}

npu_sharding.stand_in()
before, kernels_before = snapshot(), replaced_kernels()
npu_sharding.stand_in("A2", device=True)
require_listed(before, patches.for_device(), 10)
table = [*patches.for_device(), patches.for_strict_kernels(strict.built_in_ops(), None)]
listed = {(f"{patch.namespace}::{op}", key) for patch in table
          if isinstance(patch, patches.KernelPatch) and patch.reason
          for op in patch.ops.split() for key in patch.keys.split()}
replaced = replaced_kernels() - kernels_before
assert {op.partition("::")[0] for op, _ in replaced} == {"aten", "c10d", "npu"}
assert replaced <= listed, replaced - listed

before = snapshot()
from torch_npu.contrib import transfer_to_npu
require_listed(before, patches.for_transfer_to_npu(), 50)

# A program that was written for CUDA.
assert torch.cuda.is_available()
torch.cuda.set_device(torch.device("cuda:2"))
dist = torch.distributed
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
mesh = dist.init_device_mesh("cuda", (1,))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda(), [2])
x = torch.randn(1, 2, device="cuda", generator=torch.Generator("cuda"))
with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(torch.cuda.Stream()):
    y = model(x + torch.ones(2).to("cuda") + torch.tensor([1]).to(torch.device("cuda", 2)))
y.sum().backward()
with torch.device("cuda"):
    z = torch.zeros(1)
add_ones = lambda x: x + torch.ones(2, device="cuda")
compiled = torch.compile(add_ones, backend="aot_eager", fullgraph=True)
print(y.dtype, y.is_cuda, z.device, compiled(x).device, mesh.device_type, dist.get_backend())
print(model.module.bias.grad)
"""


@needs_stand_in_device
@without_wheel
@pytest.mark.slow
def test_every_patch_is_listed_and_transfer_to_npu_runs_cuda_code():
    assert python("-c", PATCHES).stdout.splitlines() == [
        "torch.bfloat16 True npu:2 npu:2 npu hccl",
        "tensor([1., 1.], device='npu:2')",
    ]
