"""`npu_apply_adam_w` on DTensors, against `torch.optim.AdamW` on the whole tensors."""

import pytest
import torch
from support.calls import npu
from support.placing import P, R, S, assert_values, place, torch_before
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from devtools.wire import Wire

LR, DECAY, BETAS, EPS = 0.1, 0.2, (0.8, 0.6), 1e-3


def compare_three_steps(param, place_gradient, amsgrad=False):
    """Return the collectives that the op ran in its last step."""
    whole = param.full_tensor().clone()
    optimizer = torch.optim.AdamW([whole], LR, BETAS, EPS, DECAY, amsgrad)
    out = param, torch.zeros_like(param), torch.zeros_like(param)
    v_max = torch.zeros_like(param) if amsgrad else None
    placements = param.placements
    for number in range(3):
        whole.grad = torch.randn_like(whole) / (number + 1) ** 2
        optimizer.step()
        scalars = BETAS[0] ** number, BETAS[1] ** number, LR, DECAY, *BETAS, EPS
        grad = place_gradient(whole.grad)
        with Wire() as wire:
            results = npu.npu_apply_adam_w(*scalars, grad, v_max, amsgrad, False, out=out)
        for result, state in zip(results, out, strict=True):
            assert torch.equal(result.to_local(), state.to_local())
        if amsgrad:
            v_max = torch.maximum(v_max, out[2])
    state = optimizer.state[whole]
    for actual, expected in zip(out, (whole, state["exp_avg"], state["exp_avg_sq"]), strict=True):
        assert actual.placements == placements
        assert_values(actual, expected)
    return [collective for collective, _ in wire.sent]


@pytest.mark.parametrize(
    ("of_states", "of_gradient", "collectives"),
    [
        (S(0), S(0), []),
        (S(1), R, []),
        (S(0), P, ["reduce-scatter"]),
        (S(1), S(0), ["all-to-all"]),
        (R, P, ["all-reduce"]),
        (R, S(1), ["all-gather"]),
    ],
    ids=str,
)
def test_only_the_gradient_moves(mesh, of_states, of_gradient, collectives):
    """The shards are uneven, and the last rank has none of the 5 rows."""
    param = place(mesh, torch.randn(5, 7), of_states)
    sent = compare_three_steps(param, lambda grad: place(mesh, grad, of_gradient), amsgrad=True)
    assert sent == collectives


@pytest.mark.parametrize("rows", [8, 6, 2])
def test_a_weight_under_fsdp2_and_tensor_parallelism(make_mesh, rows):
    """Its rows are a strided shard. 6 rows leave that uneven, and 2 leave two ranks none."""
    if rows % 4 and torch_before("2.13"):
        pytest.skip("this torch refuses or misplaces an uneven strided shard")
    mesh = make_mesh(2, 2, names=("dp", "tp"))
    layer = parallelize_module(nn.Linear(3, rows, bias=False), mesh["tp"], ColwiseParallel())
    param = fully_shard(layer, mesh=mesh["dp"]).weight.detach()
    assert param.placements[0].split_factor == 2

    def like_the_parameter(grad):
        return place(param.device_mesh, grad).redistribute(placements=param.placements)

    assert compare_three_steps(param, like_the_parameter) == []
    assert compare_three_steps(param, lambda grad: place(param.device_mesh, grad, P, S(0)))
