"""`stand_in()`, without the torch_npu wheel and beside it."""

import copy
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from support.device_kernels import replaced_kernels
from support.placing import torch_before
from torch.utils.checkpoint import checkpoint

import npu_sharding
from devtools.processes import torchrun
from npu_sharding._stand_in import machine
from npu_sharding._stand_in.strict import reason_to_skip
from npu_sharding._tools.cli.commands import main
from npu_sharding.op_specs._chips import CHIPS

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
def test_torch_npu_has_the_vendors_dtype_codes():
    npu_sharding.stand_in()
    import torch_npu

    assert (torch_npu.int4, torch_npu.float8_e8m0fnu) == (285, 293)


@without_wheel
def test_an_op_that_we_lack_is_named():
    npu_sharding.stand_in()
    import torch_npu

    assert not hasattr(torch_npu, "npu_lacking")
    with pytest.raises(AttributeError, match=r"stand-in has no torch_npu\.npu_lacking"):
        torch_npu.npu_lacking()
    with pytest.raises(ImportError, match="npu_lacking"):
        from torch_npu import npu_lacking  # noqa: F401


@pytest.mark.slow
def test_transformers_finds_no_npu():
    npu_sharding.stand_in()
    probe = pytest.importorskip("transformers.utils").is_torch_npu_available.__wrapped__
    assert not probe()
    assert not probe(check_device=True)


def test_stand_in_knows_the_chips_of_the_ops_pages_by_their_devices_names():
    assert tuple(machine.DEVICE_NAMES) == CHIPS
    assert tuple(map(machine.chip_name, machine.DEVICE_NAMES.values())) == CHIPS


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


def test_check_runs_on_the_chips_kernels(capsys):
    rotary = torch.ops.npu.npu_rotary_mul
    pattern = "input: t n d, r1: t n d, r2: t n d, rotate?: d d -> y: t n d"
    sample = *torch.randn(3, 2, 1, 4), "quarter"
    npu_sharding.spec(rotary, pattern, split="t", samples=lambda: [sample])
    assert main(["check", "npu_rotary_mul", "--chip", "A2"]) == 1
    assert "Ascend A2 refuses" in capsys.readouterr().out
    assert main(["check", "npu_rotary_mul", "--chip", "950"]) == 0
    assert "as strict as Ascend 950" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "cann", "reason"),
    [
        ("Ascend910B3", "8.3.RC1", "attention's 'sink' needs CANN 8.5, and this is 8.3."),
        ("Ascend910B3", "8.5.0", None),
        ("Ascend910B3", "", None),
        ("Ascend910_957b", "9.0.0", "attention's 'sink' needs Ascend A2 or A3."),
        ("Ascend950PR", "9.0.0", "attention's 'sink' needs Ascend A2 or A3."),
    ],
)
def test_a_sample_is_skipped_for_the_npu_and_cann_at_hand(monkeypatch, model, cann, reason):
    utils = SimpleNamespace(get_cann_version=lambda: cann)
    device = SimpleNamespace(get_device_name=lambda: model, utils=utils)
    op = torch.ops.npu.npu_fusion_attention.default
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=device))
        assert reason_to_skip(None, "npu:0", op, {"sink": torch.ones(2)}) == reason
        assert reason_to_skip(None, "npu:0", op, {"sink": None}) is None


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.skipif(torch_before("2.13"), reason="nn.Linear takes no sharded sequence")
def test_stock_models_train_as_the_unpatched_ones():
    out = torchrun(4, "examples/stock_models.py", "--chip", "A2").stdout
    assert "Llama: losses and gradients match" in out
    assert "Qwen3-MoE: losses and gradients match" in out
