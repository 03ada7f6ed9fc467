"""The quantised matmuls on plain tensors and on a fake mesh: values, refusals, limits and bytes."""

import re

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, stand_in_kernels
from support.placing import P, R, S
from support.quantised_products import (
    BF16,
    E8M0_CODE,
    EXAMPLES,
    FP16,
    FP32,
    HIFLOAT8_CODE,
    INT32,
    SIZES,
    added,
    assert_result,
    by_inner_dim,
    by_rows,
    matmul,
    op_for,
    run,
)
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire
from npu_sharding import ShardingError
from npu_sharding._adapter import registry

F32, I32, B16 = torch.float32, torch.int32, torch.bfloat16
ALL, BEFORE_950, ONLY_950 = ("A2", "A3", "950"), ("A2", "A3"), ("950",)


def changed(example, **changes):
    """Return its call, with these arguments replaced, or passed through these functions."""
    call = dict(example.call)
    for name, change in changes.items():
        if not callable(change):
            call[name] = change
        elif isinstance(call[name], list):
            call[name] = [change(call[name][0])]
        else:
            call[name] = change(call[name])
    return call


def example(name, **changes):
    return changed(EXAMPLES[name](), **changes)


# Values


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_result_is_the_product_of_the_dequantised_values(name):
    call, expected = EXAMPLES[name]()
    on_meta = run(tree_map_only(torch.Tensor, lambda t: t.to("meta"), call))
    with chip_kernels("950"):
        y = run(call)
    assert_result(y, expected)
    assert y.dtype == {FP32: F32, BF16: B16, FP16: torch.float16}[call.get("output_dtype", FP32)]
    assert (on_meta.shape, on_meta.dtype, y.is_contiguous()) == (y.shape, y.dtype, True)
    assert y is call.get("input", y)


def test_mx_on_paper():
    """The second scale of a pair serves values 32 to 63, and the next pair starts at 64."""
    x = torch.zeros(1, 65)
    x[0, [0, 32, 64]] = 1
    y = npu.npu_quant_matmul(
        x.to(torch.float8_e4m3fn),
        torch.full((65, 1), 3).to(torch.float8_e5m2),
        torch.tensor([[[127, 127]], [[126, 255]]], dtype=torch.uint8),  # the filler is unused
        pertoken_scale=torch.tensor([[[127, 131], [135, 0]]], dtype=torch.uint8),
        output_dtype=F32,
        scale_dtype=E8M0_CODE,
        pertoken_scale_dtype=E8M0_CODE,
        group_sizes=[1, 1, 32],
    )
    assert y.item() == 3 * (1 + 16 + 256 / 2)


def test_integer_results_on_paper():
    """The first sum is odd and above 2**24, so that fp32 cannot hold it."""
    x1, x2 = torch.full((1, 1101), 127, dtype=torch.int8), torch.zeros(1101, 3, dtype=torch.int8)
    x2[:, 0], x2[0, 1] = 127, -1
    call = {
        "x1": x1,
        "x2": x2,
        "scale": torch.tensor([0.25]),
        "bias": torch.tensor([0, 4, 9]).int(),
    }
    assert run(call | {"output_dtype": INT32}).tolist() == [[1101 * 127 * 127, -123, 9]]
    y = run(call)
    assert (y.dtype, y.tolist()) == (torch.int8, [[127, -31, 2]])


def test_a_bias_for_each_batch():
    call, expected = matmul((5, 4), "e4m3", 5, 7, 4, batch=((2,), ()))
    bias = torch.randn(2, 1, 4)
    assert_result(run(call | {"bias": bias}), expected + bias)


@pytest.mark.parametrize("scaling", ["mx", "blocks", "squares"])
@pytest.mark.parametrize("group_sizes", [None, [0, 0, 0]])
def test_group_sizes_follow_from_whole_blocks(scaling, group_sizes):
    call, expected = matmul(scaling, "e4m3", 256, 128, 128)
    assert_result(run(call | {"group_sizes": group_sizes}), expected)


@pytest.mark.parametrize("name", ["experts, MX", "gradient, MX", "add by groups, MX"])
def test_groups_may_be_given_by_their_sizes(name):
    call, expected = EXAMPLES[name]()
    sizes = call["group_list"].diff(prepend=torch.zeros(1).long())
    assert_result(run(call | {"group_list": sizes, "group_list_type": 1}), expected)


def test_rows_after_the_last_group_are_zero_and_on_a_chip_unwritten():
    call, expected = EXAMPLES["experts, MX"]()
    call["group_list"] = torch.tensor([3, 3, 4])
    assert_result(run(call), expected * torch.tensor([1, 1, 1, 1, 0])[:, None])
    with stand_in_kernels("950"):
        assert run(call).isnan().all(1).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("name", ["rows", "experts, hifloat8", "add, hifloat8", "add by groups"])
def test_there_is_no_derivative(name):
    scale = "x2_scale" if name.startswith("add") else "scale"
    with pytest.raises((NotImplementedError, RuntimeError), match="no derivative"):
        run(example(name, **{scale: torch.Tensor.requires_grad_})).sum().backward()


# Calls that are refused, or not covered

REFUSED = [
    ("Quantise it", "rows", {"x1": torch.Tensor.bfloat16}),
    ("does not tell its quantised format", "tensor", {"x1_dtype": None}),
    ("does not tell its quantised format", "MX", {"scale_dtype": None}),
    ("only one of the operands has an e8m0", "MX", {"pertoken_scale": None}),
    ("its dtype argument 293", "rows", {"scale_dtype": E8M0_CODE}),
    ("Pass 2 dims or more", "tensor", {"x1": lambda x: x[0]}),
    ("Pass [M, K] and [K, N]", "rows", {"x1": lambda x: x[..., 1:]}),
    ("batch dims that broadcast", "rows", {"x1": lambda x: torch.cat([x, x[1:]])}),
    ("Pass a scale of [4] or [1]", "rows", {"scale": torch.ones(5)}),
    ("Pass a scale of [4, 6, 2]", "MX", {"scale": lambda s: s.transpose(0, 1)}),
    ("Pass a scale of [4, 1, 3, 2, 2]", "MX, batches", {"pertoken_scale": lambda s: s[:1]}),
    ("pass [1, 1, 32]", "MX", {"group_sizes": None}),  # K is ragged
    ("pass [1, 1, 32]", "MX, batches", {"group_sizes": [1, 1, 64]}),
    ("three sizes", "MX", {"group_sizes": [32]}),
    ("a scale is not in blocks", "rows", {"group_sizes": [1, 1, 32]}),
    ("innermost in memory", "fp4 NT", {"x2": torch.Tensor.contiguous}),
    ("'bias' is [5]", "MX", {"bias": lambda b: b[1:]}),
    ("'bias' is torch.int64", "rows", {"bias": torch.Tensor.long}),
    ("added before scaling", "MX", {"bias": torch.Tensor.int}),
    ("int8 by default", "MX", {"output_dtype": None}),
    ("For 2 groups", "experts, MX", {"group_list": lambda g: g[1:]}),
    ("1-D and int64", "experts, MX", {"group_list": torch.Tensor.int}),
    ("Pass a scale of [3, 4, 6, 2]", "experts, MX", {"scale": lambda s: s[:, 1:]}),
    ("Pass a scale of [5] or [3]", "experts, int8", {"per_token_scale": lambda s: s[1:]}),
    ("Stack them", "experts, int8", {"scale": [torch.ones(4)] * 3}),
    ("Pass [3, 4]", "experts, int8", {"bias": lambda b: b[0]}),
    ("Pass a scale of [7, 4, 2]", "gradient, MX", {"scale": lambda s: s[:4]}),
    ("takes no 'bias'", "gradient, MX", {"bias": [torch.ones(4, 4)]}),
    ("View it as [5, 4]", "add, MX", {"input": torch.Tensor.t}),
    ("each have a scale", "add, hifloat8", {"x1_scale": None}),
    ("refuses any 'group_sizes'", "add by groups, MX", {"group_sizes": [1, 1, 32]}),
    ("View it as [3, 5, 4]", "add by groups", {"input": lambda t: t.flatten(0, 1)}),
]


@pytest.mark.parametrize(("words", "name", "changes"), REFUSED)
def test_a_bad_call_is_refused_before_any_collective(words, name, changes):
    call = example(name, **changes)
    with stand_in_kernels("950"), pytest.raises(ValueError, match=re.escape(words)):
        run(call)
    with fake_mesh(1) as mesh, Wire() as wire, pytest.raises(ShardingError, match=re.escape(words)):
        run(tree_map_only(torch.Tensor, lambda t: placed(mesh, t, [S(0)]), call))
    assert wire.sent == []


UNCOVERED = [
    ("rows, int8", {"offset": torch.ones(1)}),
    ("rows, int8", {"y_scale": torch.ones(1, 4).long()}),
    ("rows, int8", {"scale": torch.Tensor.long}),
    ("rows, int8", {"x2": torch.Tensor.int}),
    ("rows", {"output_dtype": HIFLOAT8_CODE}),
    ("fp4 NT", {"x1": lambda x: x.view(torch.float8_e4m3fn), "x1_dtype": None}),
    ("experts, int8", {"act_type": 1}),
    ("experts, int8", {"offset": [torch.ones(3, 4)]}),
    ("experts, int8", {"output_dtype": INT32}),
    ("experts, int8", {"scale": torch.Tensor.long}),
    ("experts, int8", {"x": torch.Tensor.bfloat16}),
    ("experts, int8", {"group_list": torch.tensor([[0, 5]]), "group_list_type": 2}),
]


@pytest.mark.parametrize(("name", "changes"), UNCOVERED)
def test_a_form_for_inference_is_not_covered(name, changes):
    call = example(name, **changes)
    with pytest.raises(NotImplementedError, match="does not cover"):
        run(call)
    spec = registry.entries[op_for(call).default].spec
    assert spec.form_for(spec.infos(spec.signature.defaults | call)) is None


# The chips


def copied(tensor):
    return tensor.contiguous()


def int8_blocks(k=512, n=256, layout="NT", bias=F32, result=BF16):
    return matmul("blocks", "int8", 2, k, n, layout, bias=bias, result=result).call


def int8_rows(k=7, scales=(2, 3), **options):
    return matmul(scales, "int8", 2, k, 3, **{"result": BF16} | options).call


def int8_experts(scales=((5,), (3, 4)), k=7, bias=None, **changes):
    call = by_rows(scales, "int8", SIZES, k, 4, bias=bias, result=FP16)
    return changed(call, **changes)


def with_gaps(batches):
    return batches.mT.repeat_interleave(2, 0)[::2].mT


LIMITS = [
    ("int8 operands", BEFORE_950, lambda: example("rows")),
    ("two operands in int8, fp8", ONLY_950, lambda: matmul((1, 1), "e4m3 hifloat8", 2, 2, 2).call),
    ("with MX scales, in fp8", ONLY_950, lambda: matmul("mx", "hifloat8", 2, 64, 2).call),
    ("up to 6 dims", ALL, lambda: int8_rows(batch=((1,) * 5, ()))),
    ("no empty operand", ALL, lambda: int8_rows(k=0)),
    ("below 65536", BEFORE_950, lambda: int8_rows(65536, (None, 3))),
    ("transposed as its scale", ONLY_950, lambda: example("MX", scale=copied)),
    ("transposed as its scale", ONLY_950, lambda: example("squares", x1=copied)),
    ("only as a transposed view", ONLY_950, lambda: example("fp4 TT", x2=with_gaps)),
    ("K above 2", ONLY_950, lambda: matmul("mx", "e2m1", 2, 2, 2, "NN").call),
    ("fp16, bf16, int8 or int32 result", ALL, lambda: int8_rows(result=FP32)),
    (
        "a bf16 'scale' for a bf16",
        ALL,
        lambda: int8_rows(result=FP16) | {"scale": torch.ones(3, dtype=B16)},
    ),
    ("a bias in int32", ALL, lambda: int8_rows(bias=torch.float16)),
    ("only for each row", ALL, lambda: int8_rows(scales=(1, 3))),
    ("and a bf16 result", BEFORE_950, lambda: int8_blocks(result=FP16)),
    ("with a bias and", BEFORE_950, lambda: int8_blocks(bias=None)),
    ("just 'x2' is a transposed", BEFORE_950, lambda: int8_blocks(layout="NN")),
    ("512 divides", BEFORE_950, lambda: int8_blocks(k=256)),
    ("256 divides", BEFORE_950, lambda: int8_blocks(n=128)),
    ("fp32 scales for", ONLY_950, lambda: example("rows", scale=torch.Tensor.bfloat16)),
    ("an fp32 bias", ONLY_950, lambda: example("MX", bias=torch.Tensor.half)),
    ("no bias in blocks", ONLY_950, lambda: matmul("blocks", "e4m3", 2, 8, 2, bias=F32).call),
    ("only in int8", BEFORE_950, lambda: example("experts, MX")),
    ("two operands in", ONLY_950, lambda: by_rows("mx", "int8", SIZES, 64, 2).call),
    ("below 65536", BEFORE_950, lambda: int8_experts(k=65536)),
    ("K above 0", ONLY_950, lambda: int8_experts(k=0)),
    ("K other than 2", ONLY_950, lambda: by_rows("mx", "e2m1", SIZES, 2, 2).call),
    ("and only then", ALL, lambda: int8_experts(x=lambda x: x.T.contiguous().T)),
    ("and only then", ONLY_950, lambda: example("gradient, hifloat8", x=copied)),
    (
        "no transposed 'weight'",
        ONLY_950,
        lambda: by_inner_dim("mx", "e4m3", SIZES, 2, 2, "TT").call,
    ),
    ("transposed as its scale", ONLY_950, lambda: example("experts, MX transposed", scale=copied)),
    (
        "only as a transposed",
        ONLY_950,
        lambda: example("experts, fp4 transposed", weight=with_gaps),
    ),
    ("group_type=0", ALL, lambda: by_inner_dim(((3,), (3, 4)), "int8", SIZES, 2, 4).call),
    ("only for each row", ALL, lambda: int8_experts(((3,), (3, 4)))),
    ("'scale' of [G, N]", BEFORE_950, lambda: int8_experts(((5,), (3,)))),
    ("fp32 'per_token_scale'", ALL, lambda: int8_experts(per_token_scale=torch.Tensor.half)),
    ("an fp16 result", BEFORE_950, lambda: int8_experts(output_dtype=BF16)),
    ("bf16 'scale' and result", ALL, lambda: int8_experts(output_dtype=FP32)),
    ("int32 or bf16 bias", BEFORE_950, lambda: int8_experts(bias=F32)),
    ("or the result's dtype", ONLY_950, lambda: int8_experts(bias=B16)),
    ("fp32 scales for", ONLY_950, lambda: example("experts, hifloat8", scale=torch.Tensor.half)),
    ("no bias beside fp8", ONLY_950, lambda: by_rows("mx", "e4m3", SIZES, 64, 2, bias=F32).call),
    ("no call of this op", BEFORE_950, lambda: example("add, MX")),
    ("no call of this op", BEFORE_950, lambda: example("add by groups")),
    ("an fp32 input", ONLY_950, lambda: example("add, MX", input=torch.Tensor.bfloat16)),
    ("or hifloat8 with", ONLY_950, lambda: added(matmul((1, 1), "e4m3", 2, 3, 2, "TN")).call),
    ("a transposed view as 'x1'", ONLY_950, lambda: example("add by groups", x1=copied)),
    ("transposed as its scale", ONLY_950, lambda: example("add by groups, MX", x1_scale=copied)),
    ("one scale for each hif", ONLY_950, lambda: example("add, hifloat8", x2_scale=torch.ones(4))),
    ("for each group of", ONLY_950, lambda: example("add by groups", x1_scale=torch.ones(3, 5))),
]


@pytest.mark.parametrize(("words", "chips", "make"), LIMITS)
def test_a_chip_refuses_what_the_reference_takes(words, chips, make):
    call = make()
    run(call)
    for chip in chips:
        refused = pytest.raises(RuntimeError, match=f"{chip} refuses .*{re.escape(words)}")
        with stand_in_kernels(chip), refused:
            run(call)


@pytest.mark.parametrize("chip", ALL)
def test_every_chip_takes_int8(chip):
    with chip_kernels(chip):
        for call in (int8_blocks(), int8_rows(65536), int8_experts(bias=I32)):
            assert run(call).isfinite().any()


# Plans


def plan(mesh, call, **placements):
    """Return the result's placements and what is sent, with the named inputs placed so."""

    def distribute(name, whole):
        placement = placements.get(name, R)
        local = whole.chunk(mesh.size(), placement.dim)[0] if placement.is_shard() else whole
        shape = {"shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(local, mesh, [placement], **shape)

    placed_call = {
        name: tree_map_only(torch.Tensor, lambda t, name=name: distribute(name, t), value)
        for name, value in call.items()
    }
    with Wire() as wire:
        y = run(placed_call)
    return y.placements[0], {kind for kind, _ in wire.sent}


BY_K = {"x1": S(1), "x2": S(0), "pertoken_scale": S(1), "scale": S(0)}


@pytest.mark.parametrize(
    ("make", "is_split"),
    [
        (lambda: matmul("mx", "e4m3", 2, 128, 2).call, True),
        (lambda: matmul("mx", "e4m3", 2, 192, 2).call, False),  # a shard would start at 96
        (lambda: matmul("blocks", "e4m3", 2, 384, 2).call, False),
        (lambda: int8_blocks(k=1024), True),
        (lambda: int8_blocks(k=512), False),  # A2 takes no K of 256
    ],
)
def test_the_inner_dim_splits_only_into_shards_that_the_chips_take(make, is_split):
    with fake_mesh(2) as mesh:
        placement, sent = plan(mesh, make(), **BY_K)
    assert (placement == P, not sent) == (is_split, is_split)


def test_an_integer_result_is_never_partial():
    call = matmul((None, 1), "int8", 4, 64, 4, result=None).call
    with fake_mesh(2) as mesh:
        placement, sent = plan(mesh, call, x1=S(1), x2=S(0))
    assert placement != P
    assert sent


def test_a_partial_scale_is_reduced():
    with fake_mesh(2) as mesh:
        assert plan(mesh, example("rows"), scale=P)[1] & {"all-reduce", "reduce-scatter"}


def test_a_shard_is_not_one_whose_scales_read_as_blocks():
    """[G, M] and [G, 1] are also [M, K // 128 + G] and [K // 128 + G, 1], if M is G."""
    with fake_mesh(4) as mesh:
        for rows, is_split in ((3, False), (2, True)):
            call = by_inner_dim(((3, rows), (3, 4)), "e4m3", SIZES, rows, 4).call
            placement, _ = plan(mesh, call, weight=S(1), scale=S(1))
            assert (placement == S(2)) == is_split
