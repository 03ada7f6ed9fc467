"""The quantisers on DTensors give the whole call's bits, and send no more than they must."""

import itertools
import math
import random

import pytest
import torch
from support.calls import npu
from support.device_kernels import device_kernels
from support.marks import refused_on
from support.placing import P, R, S, place, strided, torch_before

from devtools import quantised_layers
from devtools.wire import Wire
from examples import mxfp8
from npu_sharding import ShardingError
from npu_sharding._tools.watch.diagnosis import gather

pytestmark = refused_on("A2 A3", "quantised floats")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HIFLOAT8, E2M1, E1M2 = 290, 296, 297


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


#: Each takes a tensor of 2 dims, and returns the values and the scales.
QUANTISERS = {
    "MX, e4m3": lambda x: npu.npu_dynamic_mx_quant(x, dst_type=E4M3, scale_alg=1),
    "MX along the rows, e5m2": lambda x: npu.npu_dynamic_mx_quant(x, axis=0, dst_type=E5M2),
    "MX, e2m1": lambda x: npu.npu_dynamic_mx_quant(x),
    "MX along the rows, e1m2": lambda x: npu.npu_dynamic_mx_quant(x, axis=-2, dst_type=E1M2),
    "MX in blocks of 64": lambda x: npu.npu_dynamic_mx_quant(x, dst_type=E4M3, block_size=64),
    "MX along both dims": lambda x: npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E4M3),
    "MX in tiles, e2m1": npu.npu_dynamic_block_mx_quant,
    "MX by groups": lambda x: npu.npu_grouped_dynamic_mx_quant(x, ends(3, len(x)), dst_type=E4M3),
    "each row, int8": npu.npu_dynamic_quant,
    "each column": lambda x: npu.npu_dynamic_quant(x, dst_type=E4M3, quant_mode="perchannel"),
    "one scale": lambda x: npu.npu_dynamic_quant(x, dst_type=HIFLOAT8, quant_mode="pertensor"),
    "tiles, int8": npu.npu_dynamic_block_quant,
    "tiles, e4m3": lambda x: npu.npu_dynamic_block_quant(x, dst_type=E4M3, row_block_size=128),
    "a given scale": lambda x: [npu.npu_quantize(x, torch.full([1], 0.25), None, E4M3)],
}


def wide_range(*shape):
    """Neighbouring blocks get different scales, so a cut in the wrong place changes the bits."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-6, 6, shape)).bfloat16()


def assert_same_bits(results, expected):
    for result, whole in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (whole.shape, whole.dtype)
        assert not any(placement.is_partial() for placement in result.placements)
        assert torch.equal(gather(result).view(torch.uint8), whole.view(torch.uint8))


@pytest.mark.parametrize("name", QUANTISERS)
def test_bits_are_those_of_the_whole_call(make_mesh, name, seeds):
    """On 2 ranks, 192 would cut a pair of blocks and 130 a block. 254 leaves a short last one."""
    quantise, rng = QUANTISERS[name], random.Random(name)
    choices = [R, S(0), S(1), P, strided(1)]
    for _ in seeds(6):
        mesh = make_mesh(*rng.choice([(4,), (2, 2)]))
        x = wide_range(rng.choice([6, 130, 256]), rng.choice([130, 192, 254, 512]))
        placements = [rng.choice(choices[1:]), *rng.choices(choices[:4], k=mesh.ndim - 1)]
        assert_same_bits(quantise(place(mesh, x, *placements)), quantise(x))


@pytest.mark.parametrize(("width", "sent"), [(256, []), (254, []), (128, ["all-to-all"])])
def test_a_shard_is_moved_only_if_it_would_cut_a_pair_of_blocks(mesh, width, sent):
    x = wide_range(8, width)
    with Wire() as wire:
        results = QUANTISERS["MX, e4m3"](place(mesh, x, S(1)))
    assert [collective for collective, _ in wire.sent] == sent
    assert [result.placements for result in results] == [(S(0 if sent else 1),)] * 2
    assert_same_bits(results, QUANTISERS["MX, e4m3"](x))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("special", [None, torch.inf, torch.nan])
def test_one_scale_for_a_sharded_tensor_costs_one_all_reduce_of_one_number(mesh, dim, special):
    """The last rank has none of the 5 rows."""
    x = wide_range(5, 30)
    if special is not None:
        x[2, 17] = special
    with Wire() as wire:
        y, scale = QUANTISERS["one scale"](place(mesh, x, S(dim)))
    assert wire.sent == [("all-reduce", 2 * 4 * 3 // 4)]
    assert (y.placements, scale.placements) == ((S(dim),), (R,))
    assert_same_bits((y, scale), QUANTISERS["one scale"](x))


@pytest.mark.parametrize("quant_mode", ["pertoken", "perchannel", "pertensor"])
def test_smoothing_gives_the_same_bits_on_every_shard(mesh, quant_mode):
    x = wide_range(12, 12)
    smooth_scales = wide_range(12)

    def quantise(x, smooth_scales):
        return npu.npu_dynamic_quant(x, smooth_scales=smooth_scales, quant_mode=quant_mode)

    for dim, placement in itertools.product((0, 1), (R, S(0))):
        results = quantise(place(mesh, x, S(dim)), place(mesh, smooth_scales, placement))
        assert_same_bits(results, quantise(x, smooth_scales))


@pytest.mark.parametrize("smooths", [False, True])
@pytest.mark.parametrize("dst_type", [torch.int8, torch.quint4x2], ids=str)
@pytest.mark.parametrize("quant_mode", ["pertoken", "perchannel", "pertensor"])
def test_a_long_shard_gives_the_same_bits_in_its_two_calls(mesh, quant_mode, dst_type, smooths):
    """The maxima lie at both ends of the shards, and in between."""
    length = 4 * 2056
    x = torch.randn(8, length)
    x[range(8), [0, 2040, 2055, 2056, 3000, 4111, 8000, length - 1]] = torch.arange(-4, 4) * 9 + 5.0
    dim = 0 if quant_mode == "perchannel" else 1
    x = x.movedim(1, dim).contiguous().bfloat16()
    smooth_scales = (torch.rand(length) + 0.5).bfloat16() if smooths else None

    def quantise(x, smooth_scales):
        options = {"quant_mode": quant_mode, "dst_type": dst_type}
        return npu.npu_dynamic_quant(x, smooth_scales=smooth_scales, **options)

    y, scale = quantise(place(mesh, x, S(dim)), place(mesh, smooth_scales) if smooths else None)
    assert y.placements == (S(dim),)
    assert_same_bits((y, scale), quantise(x, smooth_scales))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [8, 256, 320])
@pytest.mark.parametrize("quant_mode", ["pertoken", "pertensor"])
def test_smoothing_gives_the_same_bits_over_the_whole_range(mesh, quant_mode, width, dtype):
    """Products underflow and overflow fp32, and some factors are 0, inf or NaN."""
    info = torch.finfo(dtype)
    lowest, highest = math.log2(info.tiny * info.eps), math.log2(info.max) - 3

    def around(exponents, *shape):
        return (torch.randn(shape) * 2.0**exponents).to(dtype)

    def quantise(x, smooth_scales):
        return npu.npu_dynamic_quant(x, smooth_scales=smooth_scales, quant_mode=quant_mode)

    x = around(torch.linspace(lowest, highest, 200).unsqueeze(1), 200, width)
    exponents = lowest + 3, lowest / 2, 0, highest
    for exponent, special in itertools.product(exponents, (1, 0, math.inf, math.nan)):
        smooth_scales = around(exponent, width)
        smooth_scales[5] *= special
        results = quantise(place(mesh, x, S(1)), place(mesh, smooth_scales))
        assert_same_bits(results, quantise(x, smooth_scales))


def test_a_partial_operand_in_fp8_is_refused(mesh):
    x, scale = QUANTISERS["MX, e4m3"](wide_range(4, 64))
    call = place(mesh, x, P), place(mesh, x.t()), place(mesh, scale.transpose(0, 1))
    options = {"scale_dtype": 293, "pertoken_scale_dtype": 293, "output_dtype": torch.bfloat16}
    with pytest.raises(ShardingError, match="Redistribute the tensor before you quantise it"):
        npu.npu_quant_matmul(*call, pertoken_scale=place(mesh, scale), **options)


@pytest.mark.parametrize("name", quantised_layers.LAYERS)
def test_a_quantised_layer_sends_what_its_bf16_twin_does(mesh, name):
    layer = quantised_layers.LAYERS[name]
    (twin_sent, twins), (sent, results) = (
        quantised_layers.run(layer, product, mesh) for product in layer.product
    )
    assert sent == twin_sent
    assert [collective for collective, _ in sent] == ["all-reduce"] * 2
    for result, twin in zip(results, twins, strict=True):
        error = (result.to_local() - twin.to_local()).float().norm()
        assert error < 0.1 * twin.to_local().float().norm()  # e4m3 has 3 bits of mantissa


@pytest.mark.skipif(torch_before("2.9"), reason="it cannot trace a DTensor's transposed view")
@pytest.mark.parametrize("width", [256, 128], ids=["whole blocks", "moved"])
def test_a_compiled_layer_gives_the_eager_results(mesh, width):
    torch.compiler.reset()
    x, weight = (place(mesh, wide_range(256, width).requires_grad_(), S(1)) for _ in range(2))
    compiled = torch.compile(mxfp8.LinearProduct.apply, backend="aot_eager", fullgraph=True)
    results = []
    with device_kernels(chip="950"):
        for layer in (mxfp8.LinearProduct.apply, compiled):
            y = layer(x, weight).redistribute(placements=[R])
            grads = torch.autograd.grad(y, (x, weight), y.detach())
            results.append([result.full_tensor() for result in (y, *grads)])
    torch.testing.assert_close(*results)
