"""`npu_apply_adam_w` against `torch.optim.AdamW`."""

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, stand_in_kernels
from support.placing import P, R, S

from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire
from npu_sharding import ShardingError

LR, DECAY, BETAS, EPS = 0.1, 0.2, (0.8, 0.6), 1e-3


def step(grad, out, number=1, v_max=None, amsgrad=None, maximize=None, betas=BETAS):
    powers = [beta ** (number - 1) for beta in betas]
    scalars = *powers, LR, DECAY, *betas, EPS
    return npu.npu_apply_adam_w(*scalars, grad, v_max, amsgrad, maximize, out=out)


def states_for(param):
    return param.detach().clone(), torch.zeros_like(param), torch.zeros_like(param)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_steps_are_those_of_torchs_optimizer(amsgrad, maximize):
    """The gradients shrink, so that the running maximum differs from the second moment."""
    param = torch.randn(6, 5).T
    optimizer = torch.optim.AdamW([param], LR, BETAS, EPS, DECAY, amsgrad, maximize=maximize)
    out, v_max = states_for(param), torch.zeros(5, 6)
    for number in range(1, 6):
        param.grad = torch.randn(5, 6) / number**2
        optimizer.step()
        before = v_max.clone()
        results = step(param.grad, out, number, v_max, amsgrad, maximize)
        assert all(result is state for result, state in zip(results, out, strict=True))
        assert torch.equal(v_max, before)
        v_max = torch.maximum(v_max, out[2])
        state = optimizer.state[param]
        torch.testing.assert_close(out, (param, state["exp_avg"], state["exp_avg_sq"]))


def test_a_parameter_is_updated_under_no_grad():
    param = torch.nn.Parameter(torch.ones(3))
    with torch.no_grad():
        step(torch.ones(3), (param, torch.zeros(3), torch.zeros(3)))
    assert param.tolist() == pytest.approx([1 - LR * DECAY - LR / (1 + EPS)] * 3)


def test_16_bit_states_are_computed_in_fp32():
    """The square of this gradient overflows fp16, though the second moment does not."""
    out = states_for(torch.ones(3).half())
    step(torch.full((3,), 300.0).half(), out)
    expected = torch.tensor([1 - LR * DECAY - LR, 60, 36000]).half()
    torch.testing.assert_close(torch.stack(out)[:, 0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: step(x, (x, x)), "'out' has 2 tensors"),
        (lambda x: step(x, (x, x, x), amsgrad=True), "'amsgrad' needs 'max_grad_norm'"),
        (lambda x: step(x, (x, x.long(), x)), r"'out\[1\]' is torch.int64"),
        (lambda x: step(x[None], (x, x, x)), "Give it the parameter's shape"),
    ],
)
def test_a_bad_call_raises_before_any_collective(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4))
    with fake_mesh(2) as mesh, Wire() as wire, pytest.raises(ShardingError, match=message):
        call(placed(mesh, torch.ones(4), [S(0)]))
    assert wire.sent == []


@pytest.mark.parametrize("placements", [(S(0), S(1), S(0)), (S(0), S(0), R), (P, P, P)], ids=str)
def test_states_that_would_have_to_move_are_refused(placements):
    with fake_mesh(2) as mesh, Wire() as wire:
        shapes = {S(0): (2, 4), S(1): (4, 2), R: (4, 4), P: (4, 4)}
        out = [placed(mesh, torch.ones(shapes[p]), [p]) for p in placements]
        with pytest.raises(ShardingError, match="never redistributed"):
            step(placed(mesh, torch.ones(4, 4), [P]), out)
    assert wire.sent == []
    assert all(state.to_local().eq(1).all() for state in out)


def test_a_chip_takes_one_float_dtype():
    with chip_kernels("A2"):
        with pytest.raises(RuntimeError, match="one dtype for all tensors"):
            step(torch.ones(3).bfloat16(), states_for(torch.ones(3)))
        with pytest.raises(RuntimeError, match="fp16, bf16 or fp32"):
            step(torch.ones(3).double(), states_for(torch.ones(3).double()))
    with stand_in_kernels("950"), pytest.warns(UserWarning, match="1 to 8 dims"):
        step(torch.ones(()), states_for(torch.ones(())))


def test_a_chip_rounds_the_scalars_to_the_tensors_dtype():
    """The nearest bf16 to 0.99 is 253 / 256, and to 0.999 it is 1."""
    grad = torch.ones(3).bfloat16()
    with chip_kernels("A3"):
        _, _, v = step(grad, states_for(grad), betas=(0.9, 0.99))
        assert v.tolist() == [3 / 256] * 3
        with pytest.raises(RuntimeError, match="does not round to 1"):
            step(grad, states_for(grad), betas=(0.9, 0.999))
        _, _, v = step(grad.half(), states_for(grad.half()), betas=(0.9, 0.999))
        assert v.tolist() == [2 / 2048] * 3
