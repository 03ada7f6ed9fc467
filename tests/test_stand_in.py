"""`stand_in()`, without the torch_npu wheel and beside it."""

import copy
import importlib.util
import sys

import pytest
import torch
from support.device_kernels import replaced_kernels
from torch.utils.checkpoint import checkpoint

import npu_sharding

HAS_WHEEL = "torch_npu._C" in sys.modules
without_wheel = pytest.mark.skipif(HAS_WHEEL, reason="the real torch_npu is installed")


@pytest.fixture(autouse=True)
def _undone():
    had_one = "torch_npu" in sys.modules
    with replaced_kernels({}):
        yield
    if not had_one and sys.modules.pop("torch_npu", None):
        del sys.modules["torch_npu.npu"], torch.npu


@without_wheel
def test_importing_the_package_adds_no_module():
    assert importlib.util.find_spec("torch_npu") is None


def test_torch_npu_has_the_ops_and_no_device():
    before = sys.modules.get("torch_npu")
    npu_sharding.stand_in()
    import torch_npu
    from torch_npu import npu_swiglu

    assert before in (None, torch_npu)
    assert npu_swiglu(torch.tensor([100.0, 2.0])).tolist() == [200]
    assert torch_npu.npu_rms_norm is torch.ops.npu.npu_rms_norm
    assert (torch.npu.is_available(), torch_npu.npu.device_count()) == (False, 0)
    npu_sharding.stand_in()
    assert sys.modules["torch_npu"] is torch_npu


@without_wheel
def test_an_op_that_we_lack_is_named():
    npu_sharding.stand_in()
    import torch_npu

    assert not hasattr(torch_npu, "npu_quant_matmul")
    with pytest.raises(AttributeError, match=r"stand-in has no torch_npu\.npu_quant_matmul"):
        torch_npu.npu_quant_matmul()
    with pytest.raises(ImportError, match="npu_quant_matmul"):
        from torch_npu import npu_quant_matmul  # noqa: F401


@pytest.mark.slow
def test_transformers_finds_no_npu():
    npu_sharding.stand_in()
    probe = pytest.importorskip("transformers.utils").is_torch_npu_available.__wrapped__
    assert not probe()
    assert not probe(check_device=True)


def test_the_last_call_decides_the_chip():
    def call():
        return torch.ops.npu.npu_rotary_mul(*torch.ones(3, 1, 1, 4), "quarter")

    npu_sharding.stand_in(chip="A3")
    with pytest.raises(ValueError, match="chip='910' is unknown"):
        npu_sharding.stand_in(chip="910")
    with pytest.raises(RuntimeError, match="Ascend A3 refuses"):
        call()
    for chip in ("950", None):
        npu_sharding.stand_in(chip)
        assert call().tolist() == [[[0, 2, 0, 2]]]


def test_optimizers_checkpoints_and_compiled_attention_work():
    npu_sharding.stand_in()
    import torch_npu

    def attend(q):
        return torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD")[0]

    q = torch.randn(1, 2, 3, 4, requires_grad=True)
    twin = copy.deepcopy(q)
    torch.nn.functional.scaled_dot_product_attention(twin, twin, twin, scale=1).sum().backward()
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    checkpoint(compiled, q, use_reentrant=False).sum().backward()
    torch.optim.SGD([q], lr=1).step()
    torch.testing.assert_close(q, twin - twin.grad)
