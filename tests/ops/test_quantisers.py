"""The quantisers' references: against torchao, against numpy with ml_dtypes, and on paper."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.calls import npu
from support.device_kernels import chip_kernels
from torch.utils._python_dispatch import TorchDispatchMode

from devtools.processes import python
from npu_sharding._adapter import registry

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HIFLOAT8, E2M1, E1M2 = 290, 296, 297
#: `./dev test` installs it there.
TORCHAO = Path(sys.prefix, "torchao")


def wide_range(*shape):
    return (torch.randn(shape) * 2.0 ** torch.randint(-12, 12, (*shape[:-1], 1))).bfloat16()


def bits(tensor):
    return tensor.view(torch.uint8)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert torch.equal(bits(ours), bits(theirs))


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


# MX


@pytest.fixture(scope="module")
def by_torchao(tmp_path_factory):
    if not TORCHAO.exists():
        pytest.skip("needs torchao")
    folder = tmp_path_factory.mktemp("torchao")
    torch.manual_seed(0)
    x = wide_range(512, 256)
    torch.save(x, folder / "x.pt")
    script = Path(__file__).with_name("torchao_blocks.py")
    python(script, folder / "x.pt", folder / "results.pt", env={"PYTHONPATH": str(TORCHAO)})
    return x, torch.load(folder / "results.pt")


@pytest.mark.parametrize("block_size", [32, 64])
@pytest.mark.parametrize(
    ("dst_type", "scale_alg", "mode"),
    [
        (E4M3, 0, "FLOOR"),
        (E4M3, 1, "RCEIL"),
        (E5M2, 0, "FLOOR"),
        (E5M2, 1, "RCEIL"),
        (E2M1, 0, "FLOOR"),
        (E2M1, 2, "RCEIL"),
    ],
)
def test_mx_blocks_are_torchaos(by_torchao, dst_type, scale_alg, mode, block_size):
    x, results = by_torchao
    name = "torch.float4_e2m1fn_x2" if dst_type == E2M1 else str(dst_type)
    y, scale = npu.npu_dynamic_mx_quant(
        x, dst_type=dst_type, scale_alg=scale_alg, block_size=block_size
    )
    assert_same_bits((y, scale.flatten(1)), results[name, mode, block_size])


def test_mx_on_paper():
    """448 is 1.75 * 2**8. The second block has one value, and the third only fills the pair."""
    x = torch.zeros(2, 65)
    x[0, [0, 1, 64]] = torch.tensor([480.0, -1, 3])
    y, scale = npu.npu_dynamic_mx_quant(x.bfloat16(), dst_type=E4M3)
    assert y.float()[0, [0, 1, 64]].tolist() == [448, -1, 384]
    assert scale.tolist() == [[[127, 0], [120, 0]], [[0, 0], [0, 0]]]
    y, scale = npu.npu_dynamic_mx_quant(x.bfloat16(), dst_type=E4M3, scale_alg=1)
    assert (y.float()[0, :2].tolist(), scale[0, 0, 0]) == ([240, -0.5], 128)


def test_fp4_holds_the_first_value_in_the_low_nibble():
    y, scale = npu.npu_dynamic_mx_quant(torch.tensor([[6.0, -0.5, 2.5, 1.25]]).bfloat16())
    assert (y.tolist(), scale.tolist()) == ([[0x97, 0x24]], [[[127, 0]]])


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
def test_a_block_that_is_not_finite_gets_the_scale_nan(special):
    x = torch.ones(1, 64).bfloat16()
    x[0, 40] = special
    assert npu.npu_dynamic_mx_quant(x, dst_type=E4M3)[1].tolist() == [[[119, 255]]]


def test_another_axis_gives_the_transposed_blocks():
    x = wide_range(3, 100, 6)
    y, scale = npu.npu_dynamic_mx_quant(x.mT, dst_type=E4M3)
    along_rows = npu.npu_dynamic_mx_quant(x, axis=-2, dst_type=E4M3)
    assert_same_bits(along_rows, (y.mT.contiguous(), scale.transpose(1, 2).contiguous()))


@pytest.mark.parametrize("dst_type", [E4M3, E2M1])
def test_both_dims_are_each_dim_alone(dst_type):
    x = wide_range(2, 70, 130)
    each = (npu.npu_dynamic_mx_quant(x, axis=axis, dst_type=dst_type) for axis in (-1, -2))
    expected = [result for results in each for result in results]
    assert_same_bits(npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=dst_type), expected)


def test_a_tile_is_one_block_of_1024():
    x = wide_range(64, 128)
    tiles = x.view(2, 32, 4, 32).transpose(1, 2).reshape(2, 4096)
    values, scales = npu.npu_dynamic_mx_quant(tiles, dst_type=E4M3, block_size=1024)
    y, of_rows, of_columns = npu.npu_dynamic_block_mx_quant(x, dst_type=E4M3)
    assert torch.equal(bits(y), bits(values).view(2, 4, 32, 32).transpose(1, 2).reshape(64, 128))
    assert torch.equal(of_rows, scales.repeat_interleave(32, 0))
    assert torch.equal(of_columns[0], scales.flatten(1).repeat_interleave(32, 1).t())


@pytest.mark.parametrize("dst_type", [E5M2, E2M1])
def test_each_group_is_quantised_alone(dst_type):
    """Group g, which starts at row s, has its scales from row s // 64 + g on."""
    x = wide_range(200, 4)
    call = x, ends(3, 3, 140, 200)
    y, scale = npu.npu_grouped_dynamic_mx_quant(*call, dst_type=dst_type)
    assert scale.shape == (200 // 64 + 4, 4, 2)
    for rows, pairs in (slice(3), slice(1)), (slice(3, 140), slice(2, 5)), (slice(140, 200), [5]):
        expected = npu.npu_dynamic_mx_quant(x[rows], axis=0, dst_type=dst_type)
        assert_same_bits((y[rows], scale[pairs]), expected)
    with chip_kernels("950"):
        _, on_chip = npu.npu_grouped_dynamic_mx_quant(*call, dst_type=dst_type)
    assert (on_chip == 255).flatten(1).all(1).tolist() == [0, 1, 0, 0, 0, 0, 1]


# A float scale


def cast(values, package, name):
    dtype = getattr(pytest.importorskip(package), name)
    values = np.rint(values) if name == "int8" else values
    return torch.from_numpy(values.astype(dtype).view(np.uint8))


FORMATS = [
    (torch.int8, 127, ("numpy", "int8")),
    (E4M3, 448, ("ml_dtypes", "float8_e4m3fn")),
    (HIFLOAT8, 32768, ("en_dtypes", "hifloat8")),
]
each_format = pytest.mark.parametrize(("dst_type", "top", "theirs"), FORMATS, ids=str)


@each_format
@pytest.mark.parametrize(
    ("mode", "axis"), [("pertoken", 2), ("perchannel", 1), ("pertensor", None)]
)
def test_dynamic_quant(dst_type, top, theirs, mode, axis):
    x, smooth_scales = wide_range(3, 6, 16), wide_range(6 if mode == "perchannel" else 16)
    y, scale = npu.npu_dynamic_quant(
        x, smooth_scales=smooth_scales, dst_type=dst_type, quant_mode=mode
    )
    factors = smooth_scales[:, None] if mode == "perchannel" else smooth_scales
    z = (x.float() * factors.float()).numpy()
    largest = np.abs(z).max(axis, keepdims=True)
    assert scale.shape == {"pertoken": (3, 6), "perchannel": (3, 16), "pertensor": (1,)}[mode]
    scale = scale.numpy().reshape(largest.shape)
    np.testing.assert_allclose(scale, largest / top, rtol=2e-7)
    assert torch.equal(bits(y), cast((z / scale).clip(-top, top), *theirs))


def test_each_group_of_rows_has_its_own_smoothing():
    x, smooth_scales = wide_range(5, 8), wide_range(3, 8)
    y, scale = npu.npu_dynamic_quant(x, smooth_scales=smooth_scales, group_index=ends(2, 2, 5))
    for rows, group in (slice(2), 0), (slice(2, 5), 2):
        expected = npu.npu_dynamic_quant(x[rows], smooth_scales=smooth_scales[group])
        assert_same_bits((y[rows], scale[rows]), expected)


def test_int4_holds_eight_values_in_an_int32():
    x = torch.tensor([[14.0, -14, 2, 0, 0, 0, 0, -2]]).half()
    y, scale = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
    assert (y.item() & 0xFFFFFFFF, scale.item()) == (0xF0000197, pytest.approx(2))


@each_format
def test_block_quant(dst_type, top, theirs):
    x = wide_range(130, 70)
    round_mode = "round" if dst_type == HIFLOAT8 else "rint"
    y, scale = npu.npu_dynamic_block_quant(
        x, dst_type=dst_type, round_mode=round_mode, row_block_size=128, col_block_size=64
    )
    expected = F.max_pool2d(x.float().abs()[None], (128, 64), ceil_mode=True)[0] / top
    torch.testing.assert_close(scale, expected)
    of_each_value = np.kron(scale.numpy(), np.ones((128, 64), np.float32))[:130, :70]
    assert torch.equal(bits(y), cast((x.float().numpy() / of_each_value).clip(-top, top), *theirs))


def test_min_scale_caps_the_scale_at_its_reciprocal():
    x = torch.tensor([[1270.0, 40], [127, 40]]).half()
    y, scale = npu.npu_dynamic_block_quant(x, min_scale=0.25)
    assert (y.tolist(), scale.tolist()) == ([[127, 10], [127, 40]], [[4], [1]])


def test_quantize_on_paper():
    x = torch.tensor([[1.0, 5, 900], [3, -7, -900]])
    by_row, by_column = torch.tensor([2.0, 0.5]), torch.tensor([2.0, 2, 1])
    zero_points = torch.tensor([0, 10, 0], dtype=torch.int32)
    assert npu.npu_quantize(x, by_row, None, torch.qint8, 0).tolist() == [
        [0, 2, 127],
        [6, -14, -128],
    ]
    assert npu.npu_quantize(x, by_column, zero_points, torch.quint8).tolist() == [
        [0, 12, 255],
        [2, 6, 0],
    ]
    y = npu.npu_quantize(x, by_column, None, E4M3, -1, False)
    assert y.float().tolist() == [[2, 10, 448], [6, -14, -448]]


# All of them

CALLS = {
    "mx": lambda x, **options: npu.npu_dynamic_mx_quant(x, **options),
    "dual axis": lambda x, **options: npu.npu_dynamic_mx_quant_with_dual_axis(x, **options),
    "mx tiles": lambda x, **options: npu.npu_dynamic_block_mx_quant(x, **options),
    "groups": lambda x, **options: npu.npu_grouped_dynamic_mx_quant(x, ends(3, len(x)), **options),
    "dynamic": lambda x, **options: npu.npu_dynamic_quant(x, **options),
    "tiles": lambda x, **options: npu.npu_dynamic_block_quant(x, **options),
    "static": lambda x, dst_type=1: npu.npu_quantize(x, torch.ones(1), None, dst_type),
}


class StepCounter(TorchDispatchMode):
    """Counts the ATen ops within the references of `torch.ops.npu`."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "npu":
            self.count += 1
            return func(*args, **(kwargs or {}))
        with self:
            return registry.entries[func].reference(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS)
def test_no_reference_loops_over_values_or_blocks(name):
    counts = []
    for size in (130, 700):
        x = wide_range(size, size)
        with StepCounter() as counter:
            CALLS[name](x)
        counts.append(counter.count)
    assert counts[0] == counts[1] > 5


@pytest.mark.parametrize(
    ("chips", "name", "dtype", "options", "message"),
    [
        *(("A2 A3", name, torch.bfloat16, {}, "no call of this op") for name in list(CALLS)[:4]),
        ("950", "mx", torch.float32, {"block_size": 64}, "fp32 only in blocks of 32"),
        ("950", "mx", torch.float16, {"scale_alg": 1}, "scale_alg=1 only for fp8"),
        ("950", "dual axis", torch.float32, {}, "fp16 or bf16"),
        ("950", "mx tiles", torch.float16, {"dst_type": E4M3, "scale_alg": 1}, "no scale_alg=1"),
        ("950", "groups", torch.float32, {}, "fp16 or bf16"),
        ("A2 A3", "dynamic", torch.float16, {"quant_mode": "pertensor"}, "only 'pertoken'"),
        ("A2 A3 950", "dynamic", torch.float32, {}, "fp16 or bf16"),
        ("A2 A3", "tiles", torch.float16, {"row_block_size": 128}, "tiles of 1 x 128"),
        ("950", "tiles", torch.float16, {"col_block_size": 32}, "192 or 256 columns"),
        ("A2 A3", "static", torch.float16, {"dst_type": E4M3}, "only integer results"),
    ],
)
def test_a_chip_refuses_what_the_reference_takes(chips, name, dtype, options, message):
    x = torch.randn(8, 64, dtype=dtype)
    CALLS[name](x, **options)
    for chip in chips.split():
        with chip_kernels(chip), pytest.raises(RuntimeError, match=f"{chip} refuses .*{message}"):
            CALLS[name](x, **options)


@pytest.mark.parametrize(
    ("name", "width", "options", "message"),
    [
        ("mx", 63, {}, "Pad it to a multiple of 2"),
        ("mx", 64, {"block_size": 48}, "Pass a multiple of 32"),
        ("mx", 64, {"dst_type": E4M3, "round_mode": "floor"}, "For e4m3, pass 'rint'"),
        ("mx", 64, {"dst_type": torch.int8}, "has no MX form"),
        ("dynamic", 64, {"dst_type": torch.float16}, "is no quantised format"),
        ("dynamic", 64, {"quant_mode": "perrow"}, "Pass pertoken or"),
        ("groups", 64, {"blocksize": 64}, "Pass 32"),
        ("tiles", 64, {"dst_type": HIFLOAT8}, "For hifloat8, pass 'round'"),
    ],
)
def test_a_bad_call_names_the_fix(name, width, options, message):
    with pytest.raises(ValueError, match=message):
        CALLS[name](torch.ones(8, width).bfloat16(), **options)
