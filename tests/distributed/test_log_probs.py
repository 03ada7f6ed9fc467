"""The worked example of an op with a body, against plain PyTorch."""

import importlib
from functools import cache

import pytest
import torch
from support.placing import R, S, assert_values, place

from devtools.wire import Wire
from npu_sharding._adapter import registry


@cache
def module_and_specs():
    """Import it only once: torch can lose track of an op that is defined a second time."""
    module = importlib.import_module("examples.log_probs")
    ops = torch.ops.example.log_probs.default, torch.ops.example.log_probs_backward.default
    return module, [(op, registry.entries[op].spec) for op in ops]


@pytest.fixture
def example():
    """Its specs are removed after each test."""
    module, specs = module_and_specs()
    registry.register(specs)
    return module


def formula(logits, labels):
    logits = logits.clamp(min=-1e4)  # the same weight as -inf, whose gradient here would be NaN
    policy = torch.distributions.Categorical(logits=logits)
    return (
        policy.log_prob(labels.clamp(min=0)) * (labels >= 0),
        policy.entropy(),
        logits.logsumexp(-1),
    )


@pytest.mark.parametrize("words", [3, 1001], ids=["an empty shard", "uneven shards"])
def test_statistics_and_gradient_cost_four_numbers_a_row(example, make_mesh, words):
    logits, labels = 3 * torch.randn(2, 5, words) + 100, torch.randint(-1, words - 1, (2, 5))
    logits[0, :, -1] = -torch.inf
    seeds, expected = list(torch.randn(3, 2, 5)), formula(logits.requires_grad_(), labels)
    expected += torch.autograd.grad(expected, logits, seeds)
    # A ring all-reduce on W ranks sends 2 (W - 1) / W of the 4 fp32 numbers of each local row.
    cases = (make_mesh(4), [], 10 * 16 * 3 // 2), (make_mesh(2, 2), [S(0)], 5 * 16)
    for mesh, by_row, forward_bytes in cases:
        sharded = place(mesh, logits, *by_row, S(2))
        own_labels, *own_seeds = (place(mesh, t, *by_row, R) for t in (labels, *seeds))
        with Wire() as forward:
            outputs = example.log_probs(sharded, own_labels)
        with Wire() as backward:
            outputs += torch.autograd.grad(outputs, sharded, own_seeds)
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_values(actual, wanted.detach(), atol=1e-4, rtol=1e-4)
        if words > 3:  # so few logits are cheaper to move
            assert (forward.bytes, backward.bytes) == (forward_bytes, 0)
            assert outputs[3].placements == sharded.placements


def test_the_script_runs(example, mesh, capsys):
    example.main(mesh.device_type)
    assert mesh.get_rank() or "Shard(dim=2), and equals" in capsys.readouterr().out
