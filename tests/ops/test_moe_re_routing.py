"""`npu_moe_re_routing` against an order worked out on paper, and against moving group by group."""

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, stand_in_kernels
from support.placing import P, R, S
from support.wheels import WHEEL

from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire
from npu_sharding import ShardingError

#: Rows 0 to 3 come from the first rank, and rows 4 to 9 from the second.
COUNTS = torch.tensor([[2, 1, 1], [1, 3, 2]])
OLD_INDICES = [0, 1, 4, 2, 5, 6, 7, 3, 8, 9]
HIFLOAT8 = 290
needs_tokens_dtype = pytest.mark.skipif(bool(WHEEL) and WHEEL < (2, 12), reason="an older schema")


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def re_route(tokens=None, counts=COUNTS, **options):
    return npu.npu_moe_re_routing(ones(10, 4) if tokens is None else tokens, counts, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_rows_go_by_expert_and_then_by_sender(dtype):
    tokens, scales = torch.randn(10, 4).bfloat16(), torch.rand(10)
    rows, new_scales, indices, counts = re_route(tokens, COUNTS.to(dtype), per_token_scales=scales)
    assert (indices.tolist(), indices.dtype) == (OLD_INDICES, torch.int32)
    assert (counts.tolist(), counts.dtype) == ([3, 4, 3], dtype)
    torch.testing.assert_close((rows, new_scales), (tokens[OLD_INDICES], scales[OLD_INDICES]))


def test_the_other_kinds_of_indices_and_counts():
    _, _, indices, counts = re_route(idx_type=1, expert_token_num_type=0)
    assert indices.tolist() == [0, 1, 3, 7, 2, 4, 5, 6, 8, 9]
    assert counts.tolist() == [3, 7, 10]


@pytest.mark.parametrize("most", [0, 1, 40])
def test_empty_groups_and_no_rows_at_all(most):
    counts = torch.randint(most + 1, (4, 3))
    tokens = torch.randn(int(counts.sum()), 2)
    groups = tokens.split(counts.flatten().tolist())
    expected = torch.cat([group for expert in range(3) for group in groups[expert::3]])
    assert torch.equal(re_route(tokens, counts)[0], expected)


def test_unpermute_takes_the_rows_back():
    tokens = torch.randn(10, 4)
    rows, _, indices, _ = re_route(tokens)
    assert torch.equal(npu.npu_moe_token_unpermute(rows, indices.argsort().int()), tokens)


def test_fp8_rows_and_their_block_scales_keep_their_bits():
    bits, exponents = torch.randint(256, (2, 10, 4), dtype=torch.uint8)
    tokens, scales = bits.view(torch.float8_e4m3fn), exponents.view(torch.float8_e8m0fnu)
    with chip_kernels("950"):
        rows, new_scales, _, _ = re_route(tokens, per_token_scales=scales)
    assert (rows.dtype, new_scales.dtype) == (tokens.dtype, scales.dtype)
    assert torch.equal(rows.view(torch.uint8), bits[OLD_INDICES])
    assert torch.equal(new_scales.view(torch.uint8), exponents[OLD_INDICES])


@needs_tokens_dtype
def test_tokens_dtype_is_for_bytes_on_950():
    bits = torch.randint(256, (10, 4), dtype=torch.uint8)
    with chip_kernels("950"):
        assert torch.equal(re_route(bits, tokens_dtype=HIFLOAT8)[0], bits[OLD_INDICES])
    with chip_kernels("A3"), pytest.raises(RuntimeError, match="fp16, bf16 or int8"):
        re_route(bits, tokens_dtype=HIFLOAT8)
    for tokens, code in (ones(10, 4), HIFLOAT8), (bits, 5):
        with pytest.raises(ValueError, match="stored as bytes"):
            re_route(tokens, tokens_dtype=code)


@pytest.mark.parametrize("placement", [S(1), P], ids=str)
def test_columns_and_partial_sums_stay_in_place(placement):
    tokens = torch.randn(10, 4)
    with fake_mesh(2) as mesh, Wire() as wire:
        results = re_route(placed(mesh, tokens, [placement]))
    assert wire.sent == []
    assert [y.placements for y in results] == [(placement,), (R,), (R,), (R,)]
    assert torch.equal(results[0].to_local(), tokens[OLD_INDICES])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": COUNTS.float()}, "Cast it to int32 or int64"),
        ({"counts": COUNTS.flatten()}, "has 1 dims"),
        ({"idx_type": 2}, "'idx_type' is 2"),
        ({"expert_token_num_type": 2}, "'expert_token_num_type' is 2"),
    ],
)
def test_a_bad_call_raises_before_any_collective(options, message):
    with pytest.raises(ValueError, match=message):
        re_route(**options)
    with fake_mesh(2) as mesh, Wire() as wire, pytest.raises(ShardingError, match=message):
        re_route(placed(mesh, ones(5, 4), [S(0)]), **options)
    assert wire.sent == []


@pytest.mark.parametrize("counts", [[[4, 5]], [[11, -1]]])
def test_the_counts_must_describe_the_rows(counts):
    with pytest.raises(ValueError, match="counts of 0 or more that add up to the rows"):
        re_route(counts=torch.tensor(counts))


def test_it_has_no_derivative():
    with pytest.raises((NotImplementedError, RuntimeError), match="derivative"):
        re_route(ones(10, 4).requires_grad_())[0].sum().backward()


@pytest.mark.parametrize(
    ("chip", "options", "limit"),
    [
        ("A2", {"tokens": ones(10, 4, dtype=torch.float8_e5m2)}, "fp16, bf16 or int8"),
        ("950", {"tokens": torch.ones(10, 4)}, "fp8, hifloat8 or fp4"),
        ("950", {"expert_token_num_type": 0}, "expert_token_num_type=1"),
        ("A3", {"idx_type": 1}, "idx_type=0"),
        ("A2", {"tokens": ones(10, 16385)}, "at most 16384"),
        ("950", {"tokens": ones(10, 0)}, "no empty rows"),
        ("950", {"tokens": ones(0, 4), "counts": COUNTS[:0]}, "one sender and one expert"),
        ("A2", {"per_token_scales": ones(10)}, "fp32 scales"),
        ("950", {"per_token_scales": ones(10)}, "or in e8m0"),
        ("950", {"per_token_scales": torch.ones(10, 2, 2)}, "1 or 2 dims"),
    ],
)
def test_what_a_chip_refuses(chip, options, limit):
    with stand_in_kernels(chip), pytest.raises(RuntimeError, match=f"refuses .*{limit}"):
        re_route(**options)


@pytest.mark.parametrize(
    ("chip", "options", "limit"),
    [
        ("950", {"idx_type": 1}, "idx_type=0"),
        ("A2", {"tokens": ones(10, 16384)}, "fewer than 16384"),
        ("A2", {"counts": torch.tensor([[10, 0]])}, "a count above 0"),
        ("A3", {"per_token_scales": torch.ones(10, 2)}, "one scale for each row"),
    ],
)
def test_what_only_the_manual_forbids(chip, options, limit):
    with stand_in_kernels(chip), pytest.warns(UserWarning, match=limit):
        re_route(**options)


def test_without_scales_a_chip_leaves_the_second_result_unwritten():
    assert re_route()[1].tolist() == [0] * 10
    with chip_kernels("A2"):
        scales = re_route()[1]
    assert (scales.shape, scales.dtype) == ((10,), torch.float32)
    assert scales.isnan().all()
