"""Tensors on the device give what they give on the CPU, and keep to their device."""

import copy
import gc
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from npu_sharding.library import declare

NPU_1 = torch.device("npu:1")

#: Each takes two [4, 4] tensors. They cover views, writes, `out=`, lists and several results.
STEPS = [
    lambda x, y: x + y * 2,
    lambda x, y: 1 - x / 3,
    lambda x, y: x.t(),
    lambda x, y: x[:1].expand(4, 4),
    lambda x, y: x.flatten()[2:].unfold(0, 4, 3),
    lambda x, y: x @ y.t() / 4,
    lambda x, y: x.softmax(0),
    lambda x, y: x.clone().mul_(y).t_(),
    lambda x, y: x.sort(1)[0],
    lambda x, y: torch.cat([x[:1], y[1:]]),
    lambda x, y: x[[3, 0, 0, 1]],
    lambda x, y: x.clone().index_put_((y > 0,), x.new_tensor(1.0)),
    lambda x, y: torch.where(y > 0, x, 0.5),
    lambda x, y: x.detach().remainder(0.75) + y,
    lambda x, y: F.layer_norm(x, [4], y[0]),
    lambda x, y: F.conv2d(x[None, None], y[None, None, :3, :3], padding=1)[0, 0],
    lambda x, y: torch.complex(x, y).conj().mm(torch.complex(y, x)).conj().imag / 4,
    lambda x, y: torch.add(x.detach(), 1, out=x.new_empty(0)) + y,
    lambda x, y: torch.lgamma(x.abs() + 1),
    lambda x, y: torch._foreach_mul([x, y], 0.5)[0],
    lambda x, y: x.double().cumsum(1).float(),
]


@pytest.mark.parametrize("seed", range(60))
def test_chain_of_ops_equals_the_cpus_with_its_gradients(seed):
    steps = random.Random(seed).choices(STEPS, k=5)
    start = torch.randn(2, 4, 4)

    def run(device):
        leaf = start.to(device, copy=True).requires_grad_()
        x, y = leaf
        for step in steps:
            x = step(x, y)
        x.square().sum().backward()
        return x.detach(), leaf.grad

    for ours, expected in zip(run("npu"), run("cpu"), strict=True):
        assert ours.device == NPU_1
        assert ours.stride() == expected.stride()
        torch.testing.assert_close(ours.cpu(), expected)


def test_solver_that_leaves_a_lazy_conjugate():
    a, b = torch.randn(2, 3, 3, dtype=torch.complex64)
    solved = torch.linalg.lu_solve(*torch.linalg.lu_factor(a.npu()), b.npu(), left=False)
    torch.testing.assert_close(solved.cpu() @ a, b, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="npu"),
        lambda: torch.tensor([1.0], device="npu"),
        lambda: torch.as_tensor(torch.ones(2), device="npu"),
        lambda: torch.ones(2).to("npu"),
        lambda: torch.ones(2).to(device="npu", dtype=torch.float16),
        lambda: torch.ones(2).npu(),
        lambda: torch.ones(2, device="npu:0").to("npu"),
        lambda: torch.ones_like(torch.ones(2), device="npu"),
        lambda: nn.Linear(2, 2).to("npu").weight,
        lambda: nn.Linear(2, 2, device="meta").to_empty(device="npu").weight,
        lambda: torch.UntypedStorage(8, device="npu"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_device_without_an_index_is_the_current_one(make, mode):
    with mode():
        assert make().device == NPU_1


def test_device_with_an_index_is_that_one():
    x = torch.ones(2).to("npu:0")
    assert (x.device.index, x.to(3).device.index, x.to("npu:0") is x) == (0, 3, True)
    with torch.npu.device(2):
        assert torch.accelerator.current_device_index() == 2
        with torch.accelerator.device_index(4):
            assert torch.ones(1, device="npu").device.index == 4
    assert torch.npu.current_device() == 1
    with pytest.raises(RuntimeError, match=r"npu:8 does not exist.*--devices"):
        torch.ones(1, device="npu:8")


@pytest.mark.parametrize(
    "mix",
    [
        lambda npu, other: npu + other,
        lambda npu, other: other * npu,
        lambda npu, other: npu @ other,
        lambda npu, other: torch.cat([npu, other]),
        lambda npu, other: other.add_(npu),
        lambda npu, other: torch.exp(npu, out=other),
        lambda npu, other: F.embedding(other.long(), npu),
        lambda npu, other: torch.ops.npu.npu_rms_norm(npu, other[0]),
    ],
)
@pytest.mark.parametrize("other", ["cpu", "npu:0"])
def test_mixing_devices_raises(mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2, device="npu"), torch.ones(2, 2, device=other))


def test_cpu_scalars_and_indices_may_join_npu_tensors():
    x = torch.arange(4.0, device="npu")
    assert (torch.tensor(2.0) * x)[torch.tensor([3, 1])].tolist() == [6, 2]
    with pytest.raises(RuntimeError, match="same device"):
        torch.arange(4.0)[x.long()]
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(2.0).add_(x[0])
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([x[0], torch.tensor(2.0)])
    with pytest.raises(TypeError, match="npu:1"):
        x.numpy()


def test_views_share_memory_and_copies_do_not():
    host = torch.zeros(4)
    x = host.npu()
    view, back = x[1:3], x.cpu()
    view += 1
    assert (x.tolist(), host.tolist(), back.tolist()) == ([0, 1, 1, 0], [0] * 4, [0] * 4)


def test_storage_that_is_resized_serves_its_views_again():
    x = torch.arange(4.0, device="npu")
    view = x[2:]
    x.untyped_storage().resize_(0)
    assert view.untyped_storage().nbytes() == 0
    with pytest.raises(RuntimeError, match="has no memory"):
        view.sum()
    assert torch.ones_like(view).tolist() == [1, 1]
    x.untyped_storage().resize_(16)
    x.fill_(7)
    assert view.tolist() == [7, 7]
    assert x.resize_(6)[:4].tolist() == [7] * 4
    assert view.data_ptr() == x.data_ptr() + 8


def test_memory_counts_storages_until_they_are_freed():
    gc.collect()
    start = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    x = torch.ones(1000, device="npu")
    view = (x + x)[:10]
    assert torch.npu.memory_allocated() - start == 8000
    x.untyped_storage().resize_(400)
    assert torch.accelerator.memory_allocated() - start == 4400
    del x, view
    assert torch.npu.memory_allocated() == start
    assert torch.npu.memory_stats()["active_bytes.all.peak"] - start == 8400  # within `resize_`


@pytest.mark.parametrize("how", ["save", "legacy save", "pickle", "deepcopy"])
def test_tensors_are_stored_with_their_device_and_views(how):
    x = torch.arange(6.0, device="npu")
    tensors = [x, x[2:].view(2, 2).t()]
    if how == "deepcopy":
        loaded = copy.deepcopy(tensors)
    elif how == "pickle":
        loaded = pickle.loads(pickle.dumps(tensors))
    else:
        file = io.BytesIO()
        torch.save(tensors, file, _use_new_zipfile_serialization=how == "save")
        assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert [tensor.device for tensor in loaded] == [NPU_1, NPU_1]
    assert loaded[1].tolist() == [[2, 4], [3, 5]]
    loaded[0].zero_()
    assert x.sum() == 15
    assert how == "pickle" or not loaded[1].any()


def test_moving_a_module_keeps_tied_weights_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.to("npu")
    assert model[0].weight is weight is model[1].weight
    assert weight.device == NPU_1
    assert model.cpu()[1].weight is weight


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.empty((), device=device),
        lambda device: torch.empty(2, 0, 3, dtype=torch.int8, device=device),
        lambda device: torch.empty(2, 3, 4, 5, memory_format=torch.channels_last, device=device),
        lambda device: torch.empty_strided((2, 3), (1, 4), device=device),
        lambda device: torch.zeros(2, 1, 3, dtype=torch.bfloat16, device=device),
        lambda device: torch.ones(3, 1, device=device).t().half(),
        lambda device: torch.ones(3, 2, device=device).t().half(),
        lambda device: torch.ones(3, 2, device=device)[1:].double(),
    ],
)
def test_new_tensor_is_laid_out_as_on_the_meta_device(make, device):
    def layout(x):
        return x.dtype, x.shape, x.stride(), x.untyped_storage().nbytes()

    assert layout(make(device)) == layout(make("meta"))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_allocation_keeps_torchs_errors_and_deterministic_mode(device):
    with pytest.raises(RuntimeError, match="negative dimension -1"):
        torch.empty(-1, 2, device=device)
    with pytest.raises(RuntimeError, match="must match dimensionality of strides"):
        torch.empty_strided((2, 2), (1,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3, device=device).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


ONE_BYTE_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]


@pytest.mark.parametrize("dtype", ONE_BYTE_FLOATS)
def test_fp8_casts_equal_the_cpus(dtype):
    x = torch.tensor([[0.3, 1.0, 7.0], [20.0, 0.06, 3.0]])
    expected = x.to(dtype).float()
    for cast in (x.npu().to(dtype), x.to("npu", dtype), x.npu().t().to(dtype).t()):
        assert (cast.dtype, cast.device) == (dtype, NPU_1)
        assert torch.equal(cast.float().cpu(), expected)


@pytest.mark.parametrize("dtype", [*ONE_BYTE_FLOATS, torch.float4_e2m1fn_x2])
def test_one_byte_floats_keep_their_bytes_and_strides(dtype):
    codes = torch.arange(6, dtype=torch.uint8).view(2, 3)
    x = codes.npu().view(dtype).t()
    moved = [x, x.contiguous(), x.clone(), x.new_empty(3, 2).copy_(x), x.cpu().npu(), x.to(2)]
    assert [y.stride() for y in moved] == [(1, 3), (2, 1), (1, 3), (2, 1), (1, 3), (1, 3)]
    for y in moved:
        assert y.dtype == dtype
        assert torch.equal(y.view(torch.uint8).cpu(), codes.t())


def test_fused_op_gets_and_gives_the_strides_of_fp8_tensors():
    seen = []

    def reference(x):
        seen.append(x.stride())
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)

    op = declare("npu_fp8_copy(Tensor x) -> Tensor", "y")
    op.spec("x: *b -> y: *b", split="b")
    op.reference(reference)
    x = torch.ones(4, 3, device="npu").to(torch.float8_e4m3fn)
    # The stride of a dim of size 1 tells a kernel whether its operand is transposed.
    results = [torch.ops.npu.npu_fp8_copy(view) for view in (x.t(), x[:1].t(), x[:, :1].t())]
    assert seen == [y.stride() for y in results] == [(1, 3)] * 3
    assert results[0].float().sum() == 12


def test_pinned_memory():
    plain = torch.ones(3)
    pinned = [plain.pin_memory(), torch.zeros(3, pin_memory=True)[1:]]
    pinned += list(torch.utils.data.DataLoader([plain], pin_memory=True))
    assert [x.is_pinned() for x in (plain, *pinned)] == [False, True, True, True]
    assert pinned[0].to("npu", non_blocking=True).to("cpu", non_blocking=True).tolist() == [1] * 3


def test_what_a_chip_takes_and_the_cpu_does_not():
    counts = torch.histc(torch.tensor([0, 2, 2], device="npu"), bins=3, min=0, max=3)
    assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int64)
    x = torch.full((1, 1), 257.0, dtype=torch.float16, device="npu")
    assert torch.mm(x, x, out_dtype=torch.float32).item() == 257**2  # too large for fp16


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_equal_the_cpus(kind, bias):
    layer, x = kind(4, 3, bias=bias), torch.randn(5, 2, 4)

    def run(device):
        moved = copy.deepcopy(layer).to(device)
        y, _ = moved(x.to(device))
        return [t.cpu() for t in (y, *torch.autograd.grad(y.sum(), list(moved.parameters())))]

    torch.testing.assert_close(run("npu"), run("cpu"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.to_sparse(),
        lambda x: torch.sparse_coo_tensor(x.long(), x[0], (2, 2), check_invariants=False),
        lambda x: torch.batch_norm_stats(x, 1e-5),
        lambda x: x.new_empty(2, dtype=torch.uint4),
    ],
)
def test_what_the_stand_in_lacks_raises_an_error_that_says_so(call):
    with pytest.raises(NotImplementedError, match="npu_sharding's stand-in has no"):
        call(torch.ones(2, 2, device="npu"))
