"""The examples, and those scripts of the manual that need processes of their own."""

import importlib.util
import re
import shlex
import sys

import pytest
from support.marks import needs_stand_in_device, only_with_full
from support.placing import torch_before

from devtools.manual import code_blocks
from devtools.processes import launcher, python, torchrun

pytestmark = pytest.mark.slow
INTERPRET = {"TRITON_INTERPRET": "1"}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def test_readmes_first_script_runs_as_printed(tmp_path):
    """The other tests fork their ranks. This one starts torchrun as a user does."""
    _, _, script, command, shown, *_ = code_blocks("README.md")
    program, *arguments = shlex.split(command)
    assert program == "torchrun"
    (tmp_path / arguments[-1]).write_text(script)
    # The module behind `torchrun`. The command on PATH may belong to another environment.
    assert python("-m", "torch.distributed.run", *arguments, cwd=tmp_path).stdout == shown


@needs_stand_in_device
def test_chips_pages_first_run_and_ci_job_run_as_printed(tmp_path):
    _, script, command, summary, job, *_ = code_blocks("docs/chips.md")
    (tmp_path / "train.py").write_text(script)
    _, same_command, assertion = re.findall(r"- run: (.*)", job)
    assert same_command == command.strip()
    words = shlex.split(command.replace("torchrun", f"{sys.executable} -m torch.distributed.run"))
    assert python("-m", "npu_sharding", *words[1:], cwd=tmp_path).stderr.endswith(summary)
    python(*shlex.split(assertion)[1:], cwd=tmp_path)


@needs_stand_in_device
@pytest.mark.skipif("torch_npu._C" in sys.modules, reason="the wheel has taken the name `npu`")
def test_chips_page_fails_as_it_shows():
    """The device stays for good, so this needs a process of its own."""
    *_, script, error = (b for b in code_blocks("docs/chips.md") if "npu_rotary_mul" in b)
    assert error in python("-c", script, check=False).stderr


@needs_stand_in_device
def test_block_on_the_stand_in_device():
    command = sys.executable, *launcher(4), "examples/train_block.py", "--device", "npu"
    assert (
        "Losses and gradients equal" in python("-m", "npu_sharding", "run", "--", *command).stdout
    )


@pytest.mark.skipif(torch_before("2.13"), reason="nn.Linear takes no sharded sequence")
def test_qwen3_moe():
    lines = torchrun(4, "examples/qwen3_moe.py").stdout.splitlines()
    assert "The loss curves match" in lines[-1]
    assert float(lines[-2].split()[1]) < float(lines[-21].split()[1]) / 4


@pytest.mark.skipif(torch_before("2.13"), reason="nn.Linear takes no sharded sequence")
def test_mxfp8_moe():
    lines = torchrun(4, "examples/mxfp8_moe.py").stdout.splitlines()
    assert "the gradients are those of one process" in lines[-1]
    assert float(lines[-2].split()[1]) < float(lines[-11].split()[1]) / 10


@needs("transformers")
def test_llama():
    assert "logits match" in torchrun(3, "examples/smollm2.py", "--seeded", "--tokens", 4).stdout


@needs("transformers")
@pytest.mark.skipif(torch_before("2.13"), reason="nn.Linear takes no sharded sequence")
@pytest.mark.parametrize(
    "options",
    [("--seeded", "--tokens", 2501), only_with_full(("--tokens", 4096))],
    ids=["seeded", "pretrained"],
)
def test_long_text_on_more_ranks_than_key_heads(options):
    out = torchrun(6, "examples/smollm2_long.py", *options, timeout=900).stdout
    assert f"{options[-1]} tokens on 2 x 3 ranks" in out
    assert "logits match" in out


KERNEL_CHECKS = """
import torch, npu_sharding
from examples import triton_gate as example

x, gate = (torch.randn(7, 900, requires_grad=True) for _ in range(2))
results = example.silu_gate(x, gate), torch.nn.functional.silu(x) * gate
torch.testing.assert_close(*results)
torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, gate)) for y in results))

@torch.library.triton_op("example::as_triton_op", mutates_args=())
def as_triton_op(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return example.launch(example.forward_kernel, [x, gate], 1)[0]

npu_sharding.spec(as_triton_op, "x: b d, gate: b d -> y: b d", split="b d")
for op in (example.silu_gate, as_triton_op):
    print(npu_sharding.check(op, torch.randn(3, 4), torch.randn(3, 4)))
"""


@needs("triton")
def test_triton_kernel_and_its_spec():
    out = python("-c", KERNEL_CHECKS, env=INTERPRET).stdout
    assert "silu_gate: ok" in out
    assert "as_triton_op: ok" in out


@needs("triton")
def test_tutorial_runs(tmp_path):
    """Its Python blocks are one test module, and its text blocks are what that prints."""
    module = tmp_path / "test_tutorial.py"
    module.write_text("".join(code_blocks("docs/tutorial.md", "python")))
    out = torchrun(
        2, "--redirects", "1:3", "-m", "pytest", "-qs", module, env=INTERPRET, cwd=tmp_path
    ).stdout
    assert "1 passed" in out
    for shown in code_blocks("docs/tutorial.md", "text"):
        assert shown in out
