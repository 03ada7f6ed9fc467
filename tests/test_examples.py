import importlib.util

import pytest
from support.placing import torch_before

from devtools.processes import ROOT, launcher, python, torchrun

pytestmark = pytest.mark.slow
INTERPRET = {"TRITON_INTERPRET": "1"}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def test_block():
    """This one runs under plain torchrun, as the README has it."""
    done = python(*launcher(4, fork=False), "examples/train_block.py")
    assert "Losses and gradients equal" in done.stdout


@pytest.mark.skipif(torch_before("2.13"), reason="nn.Linear takes no sharded sequence")
def test_qwen3_moe():
    lines = torchrun(4, "examples/qwen3_moe.py").stdout.splitlines()
    assert "The loss curves match" in lines[-1]
    assert float(lines[-2].split()[1]) < float(lines[-21].split()[1]) / 4


@needs("transformers")
def test_llama():
    assert "logits match" in torchrun(3, "examples/smollm2.py", "--seeded", "--tokens", 4).stdout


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
    blocks = (ROOT / "docs" / "tutorial.md").read_text().split("```")[1::2]
    code = [block.removeprefix("python") for block in blocks if block.startswith("python")]
    (module := tmp_path / "test_tutorial.py").write_text("".join(code))
    out = torchrun(
        2, "--redirects", "1:3", "-m", "pytest", "-qs", module, env=INTERPRET, cwd=tmp_path
    ).stdout
    assert "1 passed" in out
    for block in (block.removeprefix("text\n") for block in blocks if block.startswith("text")):
        assert block in out
