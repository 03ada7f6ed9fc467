import pytest
import torch

from npu_sharding._tools.prove.compare import compare
from npu_sharding._tools.prove.tolerance import gradient_tolerance, result_tolerance
from npu_sharding._tools.watch.diagnosis import Tolerance, worst_difference


def agree(actual, expected, **options):
    return compare(actual, expected, result_tolerance(expected), **options).ok


def test_differences_are_located_and_nan_equals_nan():
    expected = torch.tensor([[1.0, 100, torch.nan], [torch.inf, 0.5, 1]])
    assert compare(expected.clone(), expected, 0.0).ok
    d = compare(expected + torch.tensor([[0, 2, 0], [0, 1, 0]]), expected, 1e-5)
    assert (d.differing, d.total) == (2, 6)
    assert (d.absolute, d.absolute_at) == (2, (0, 1))
    assert (d.relative, d.relative_at) == (2, (1, 1))
    assert compare(expected.nan_to_num(0, torch.inf), expected, 0.5).differing == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38])
@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.9])
def test_mask_does_not_widen_the_tolerance_of_the_rest(dtype, fill, fraction):
    scores, mask = torch.randn(4, 32, 32, dtype=dtype), torch.rand(4, 32, 32) < fraction
    for masked in (lambda t: t.masked_fill(mask, fill), lambda t: t + mask.to(dtype) * fill):
        wrong = compare(masked(scores + ~mask), masked(scores), result_tolerance(scores))
        assert wrong.differing == (~mask).sum()


def test_outliers_of_many_sizes_do_not_widen_the_tolerance():
    expected = torch.randn(8, 8)
    expected.diagonal().copy_(torch.logspace(3, 20, 8))
    assert compare(expected + 0.01, expected, 5e-5).differing == 56


def test_rounding_of_a_cancelled_sum_passes_in_small_and_in_huge_rows():
    expected = torch.randn(16, 32)
    expected[3] *= 1e6
    expected[:, 0] = 0
    assert agree(expected + 1e-6 * expected.std(1, keepdim=True), expected)


def test_tolerance_follows_the_coarsest_dtype_except_for_an_8_bit_input():
    fp32, bf16, fp8 = (
        torch.ones(4).to(d) for d in (torch.float, torch.bfloat16, torch.float8_e5m2)
    )
    assert result_tolerance(fp32, [fp8, 3, None]) == 5e-5
    assert result_tolerance(fp32, [fp8, bf16]) == 2e-2
    assert result_tolerance(fp8, [fp32]) == 0.25
    assert gradient_tolerance(fp32, [fp32, fp8], [bf16]) == 4e-2
    assert not worst_difference({"y": 1.05 * fp32}, {"y": fp32}, {"x": fp8}, Tolerance())[1].ok


def test_write_in_place_is_compared_relative_to_the_change():
    before, step = torch.rand(64) + 1, 1e-5 * (torch.rand(64) + 1)
    assert agree(before + 2 * step, before + step)
    assert not agree(before + 2 * step, before + step, before=before)
    assert agree(before + step / 2 + step / 2, before + step, before=before)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_every_kind_of_dtype_compares(dtype, shape):
    ones, zeros = torch.ones(shape).to(dtype), torch.zeros(shape).to(dtype)
    assert agree(ones.clone(), ones)
    assert not agree(zeros, ones)
    assert not agree(ones, zeros)
