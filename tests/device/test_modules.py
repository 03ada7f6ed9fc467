"""`torch_npu` and `torch.npu`, and what a run counts."""

import importlib.metadata
import importlib.util
import re
import sys

import pytest
import torch

import npu_sharding
from npu_sharding.library import declare


def test_trainers_find_an_npu():
    import torch_npu

    assert torch_npu.npu is torch.npu
    assert importlib.metadata.version("torch-npu") == torch_npu.__version__
    assert torch.accelerator.current_accelerator(check_available=True).type == "npu"
    assert (torch.accelerator.device_count(), torch.npu.get_device_name(0)) == (8, "Ascend910B3")
    assert pytest.importorskip("transformers.utils").is_torch_npu_available()


def test_visible_devices(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    assert torch.npu.device_count() == 2


@pytest.mark.parametrize(
    ("code", "error", "name"),
    [
        ("torch_npu.npu_lacking", AttributeError, "torch_npu.npu_lacking"),
        ("torch.npu.NPUGraph", AttributeError, "torch_npu.npu.NPUGraph"),
        ("torch.npu.memory._snapshot", AttributeError, "torch_npu.npu.memory._snapshot"),
        ("from torch_npu import npu_lacking", ImportError, "torch_npu.npu_lacking"),
        ("import torch_npu.profiler", ImportError, "torch_npu.profiler"),
        ("from torch_npu.contrib.module import X", ImportError, "torch_npu.contrib.module"),
    ],
)
def test_missing_name_raises_an_error_that_says_so(code, error, name):
    with pytest.raises(error, match=f"stand-in has no {name}. .* needs the torch_npu wheel"):
        exec(f"import torch, torch_npu; {code}")
    assert importlib.util.find_spec("torch_npu.profiler") is None


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        ("torch.npu.current_stream()", "npu_stream"),
        ("torch.Event()", "npu_event"),
        ("torch.npu.Event", "recorded_time"),
        ("torch.npu.get_device_properties(0)", "cube_core_num"),
        ("torch.npu.config", "lacking"),
        ("torch.npu.matmul", "cube_math_type"),
        ("torch.Generator('npu')", "lacking"),
        ("torch.npu.amp.GradScaler()", "get_npu_overflow_flag"),
        ("torch.distributed.ProcessGroupHCCL", "get_hccl_comm"),
        ("torch.distributed.ProcessGroupHCCL.Options()", "op_timeout"),
    ],
)
def test_missing_attribute_raises_an_error_that_says_so(owner, attribute):
    value = eval(owner)
    assert not hasattr(value, attribute)
    with pytest.raises(AttributeError, match=rf"stand-in has no \S+\.{attribute}\. .* wheel"):
        getattr(value, attribute)


def test_every_class_of_torch_npu_says_what_it_lacks():
    modules = [module for name, module in sys.modules.items() if re.match(r"torch_npu\b", name)]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    assert torch.npu.Stream in classes
    for cls in classes:
        with pytest.raises(AttributeError, match="stand-in has no"):
            _ = cls.lacking


def test_torch_npu_has_the_vendors_dtype_codes():
    import torch_npu

    assert (torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2) == (290, 296)


def test_users_op_appears_on_torch_npu(counted):
    import torch_npu

    cube = declare("npu_cube(Tensor input) -> Tensor", "y")
    cube.spec("input: *b -> y: *b", split="b")
    assert not hasattr(torch_npu, "npu_cube")
    cube.formula(lambda input: input**3)
    cube.derivative(lambda grad_y, input: {"input": 3 * grad_y * input**2})
    x = torch.tensor([2.0], device="npu", requires_grad=True)
    y = torch_npu.npu_cube(x)
    y.backward()
    assert (y.item(), x.grad.item(), counted("ops")) == (8, 12, {"npu::npu_cube": 1})


def test_users_op_without_a_cpu_kernel_runs_its_reference():
    import torch_npu

    library = torch.library.Library("npu", "FRAGMENT")
    library.define("npu_twice(Tensor x) -> Tensor")
    x = torch.ones(1, device="npu")
    with pytest.raises(NotImplementedError, match="no kernel for npu::npu_twice"):
        torch.ops.npu.npu_twice(x)
    npu_sharding.spec(torch.ops.npu.npu_twice, "x: *b -> y: *b", reference=lambda x: 2 * x)
    assert torch_npu.npu_twice(x).item() == 2


def test_users_custom_op_is_counted(counted):
    import torch_npu

    @torch.library.custom_op("npu::npu_halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    npu_sharding.spec(halve, "x: *b -> y: *b", reference=lambda x: x * 0.5)
    assert torch_npu.npu_halve(torch.ones(1, device="npu")).item() == 0.5
    assert counted("ops") == {"npu::npu_halve": 1}


def test_streams_and_events(counted):
    stream, default = torch.npu.Stream(), torch.npu.current_stream()
    start, end = torch.npu.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    with torch.npu.stream(stream):
        assert torch.accelerator.current_stream() == stream != default
        stream.wait_stream(default)
        torch.ones(1, device="npu").record_stream(default)
        stream.record_event(end).synchronize()
    assert (torch.npu.current_stream(), stream.device.index) == (default, 1)
    assert start.elapsed_time(end) == -end.elapsed_time(start) != 0
    assert counted("host_synchronizations") == {"Event.synchronize": 1}


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: x.sum().item(), "item"),
        (lambda x: bool(x[0]), "item"),
        (lambda x: x.tolist(), "copy to the host"),
        (lambda x: x.copy_(torch.ones(3)), "copy to the device"),
        (lambda x: x[x > 0], "index by a mask"),
        (lambda x: x.nonzero(), "aten::nonzero"),
        (lambda x: x.repeat_interleave(x), "aten::repeat_interleave"),
        (lambda x: torch.npu.synchronize(), "synchronize"),
        (lambda x: x.repeat_interleave(x, output_size=3), None),
        (lambda x: x.to("cpu", non_blocking=True), None),
        (lambda x: (x[x] + 1).float().softmax(0), None),
    ],
)
def test_host_synchronisations_are_counted(work, cause, counted):
    work(torch.arange(3, device="npu"))
    assert counted("host_synchronizations") == ({cause: 1} if cause else {})


def test_ops_that_the_wheel_has_no_kernel_for_are_counted(counted):
    x = torch.ones(2, device="npu")
    assert (torch.lgamma(x) + x.exp().log()).tolist() == pytest.approx([1, 1])
    assert counted("cpu_fallbacks") == {"aten::lgamma.out": 1}
