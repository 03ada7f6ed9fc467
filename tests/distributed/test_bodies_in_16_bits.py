"""The bodies that keep 16 bits between their steps add a rounding, and never leave the range."""

import pytest
import torch
import torch.nn.functional as F
from support.calls import npu
from support.placing import S, place, whole

#: A result is rounded once. A body may add one rounding to each of its terms.
ROUNDINGS = 3


def assert_near(actual, exact, scale, dtype):
    """`scale` is the size of the terms that each exact value is made of."""
    limits = torch.finfo(dtype)
    allowed = ROUNDINGS * limits.eps / 2 * scale + limits.smallest_normal * limits.eps
    error = (whole(actual).detach().cpu().double() - exact.detach()).abs()
    is_off = ~((error <= allowed) | (whole(actual).cpu() == exact))
    assert not is_off.any(), (exact[is_off], error[is_off])


def hard_rows(dtype):
    """One shard holds an outlier; one is zeros; one is far smaller than the rest; all are large."""
    x = torch.randn(5, 64)
    x[0, 3] = 3000
    x[1, 16:32] = 0
    x[2, :16] *= 1e-4
    x[3] *= 1e4 if dtype == torch.float16 else 1e15
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("epsilon", [1e-6, 0.0])
def test_norm_over_a_sharded_hidden_dim(mesh, dtype, epsilon):
    tensors = hard_rows(dtype), (torch.rand(64) + 0.5).to(dtype)
    dy = (torch.randn(5, 64) * 100).to(dtype)
    x, gamma = (place(mesh, t.clone().requires_grad_(), S(t.ndim - 1)) for t in tensors)
    y, _ = npu.npu_rms_norm(x, gamma, epsilon)
    y.backward(place(mesh, dy, S(1)))

    exact_x, exact_gamma = (t.cpu().double().requires_grad_() for t in tensors)
    rstd = (exact_x.square().mean(1, keepdim=True) + epsilon).rsqrt()
    exact = exact_x * rstd * exact_gamma
    exact.backward(dy := dy.cpu().double())
    assert_near(y, exact, exact.abs(), dtype)
    first = (dy * exact_gamma * rstd).abs()
    second = exact_x.abs() * rstd**2 * (first * exact_x.abs()).mean(1, keepdim=True)
    assert_near(x.grad, exact_x.grad, first + second, dtype)
    assert_near(gamma.grad, exact_gamma.grad, (dy * exact_x * rstd).abs().sum(0), dtype)


@pytest.mark.parametrize(
    ("dtype", "factor", "tolerance"), [(torch.float32, 1e9, 1e-4), (torch.bfloat16, 1e3, 2e-2)]
)
def test_backward_op_takes_an_rstd_that_is_far_too_large(mesh, dtype, factor, tolerance):
    dy, x, gamma = (t.to(dtype) for t in (*torch.randn(2, 5, 64), torch.randn(64)))
    rstd = torch.full((5, 1), factor)
    sharded = place(mesh, dy, S(1)), place(mesh, x, S(1)), place(mesh, gamma, S(0))
    dx, _ = npu.npu_rms_norm_backward(*sharded, place(mesh, rstd))
    first = dy.float() * gamma * rstd
    exact = first - x * rstd**2 * (first * x).mean(1, keepdim=True)
    allowed = tolerance * exact.abs().max().item()
    torch.testing.assert_close(whole(dx).float(), exact, rtol=0, atol=allowed)


def hard_logits(dtype):
    """A sure and right row; a masked shard; large equal logits; a wide spread; a plain row."""
    x = torch.randn(5, 64)
    x[0, 7] = 12
    x[1, 48:] = -torch.inf
    x[2] = 3e4 if dtype == torch.float16 else 1e20
    x[3] *= 30
    return x.to(dtype), torch.tensor([7, 2, 40, 63, -100])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("placement", "reduction"), [(S(1), "none"), (S(0), "mean")], ids=str)
def test_loss_over_sharded_classes_or_rows(mesh, dtype, placement, reduction):
    logits, target = hard_logits(dtype)
    x = place(mesh, logits.clone().requires_grad_(), placement)
    loss, log_prob, *_ = npu.npu_cross_entropy_loss(x, place(mesh, target), reduction=reduction)
    loss.backward(torch.full_like(loss, 1000))

    exact_log_prob, target = logits.cpu().double().log_softmax(1), target.cpu()
    exact = F.nll_loss(exact_log_prob, target, reduction=reduction)
    # The log of a sum near 1 is no finer than fp32's step there, on whole tensors too.
    floor = torch.finfo(torch.float32).eps / torch.finfo(dtype).eps
    assert_near(loss, exact, exact.abs() + floor, dtype)
    assert_near(log_prob, exact_log_prob, exact_log_prob.abs().nan_to_num(posinf=0) + floor, dtype)
    # The backward op starts from the rounded log-probabilities, on whole tensors too.
    probabilities = whole(log_prob).detach().cpu().double().exp()
    grad = (probabilities - F.one_hot(target.clamp(min=0), 64)) * (target >= 0).unsqueeze(1)
    grad *= 1000 if reduction == "none" else 1000 / 4
    # A probability below 1e-38 is lost in fp32 too.
    assert_near(x.grad, grad, grad.abs() + 1e-32, dtype)


@pytest.mark.parametrize("size", [1.0, 1e-36, 1e30])
def test_smoothed_quantiser_of_wide_rows_gives_the_whole_calls_bits(mesh, size):
    x, scales = (torch.randn(64, 512) * size).bfloat16(), torch.rand(512).bfloat16()
    expected = npu.npu_dynamic_quant(x, smooth_scales=scales)
    results = npu.npu_dynamic_quant(place(mesh, x, S(1)), smooth_scales=place(mesh, scales))
    assert results[0].placements == (S(1),)
    for result, whole_result in zip(results, expected, strict=True):
        assert whole(result).equal(whole_result)
