"""What really goes over the wire."""

import random

import pytest
import torch
from support.calls import (
    CALLS,
    MAIN_CALLS,
    accepted_placements,
    communicates,
    ids,
    is_refused_by_chip,
    leaf,
    npu,
    routing,
    usual_placements,
)
from support.placing import P, R, S, place, strided, whole

import npu_sharding
from devtools.byte_cases import CASES, measure
from devtools.wire import Wire
from npu_sharding import debug
from npu_sharding.testing import assert_matches_whole


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_byte_targets(mesh, case):
    assert measure(case, mesh) <= case.target


def sent_both_ways(function, *args):
    with Wire() as wire:
        y = function(*args)
        y = y[0] if isinstance(y, (tuple, list)) else y
        y.backward(torch.ones_like(y))
    return wire.sent, y


@pytest.mark.parametrize("placement", [S(0), S(1), S(2), strided(1)], ids=str)
def test_leading_dims_of_norms_and_rotary_are_free(mesh, placement):
    x, gamma = place(mesh, leaf(2, 8, 5, 8), placement), place(mesh, leaf(8))
    tables = [place(mesh, leaf(1, 8, 1, 8)) for _ in range(2)]
    calls = [
        (npu.npu_rms_norm, x, gamma),
        (npu.npu_add_rms_norm, x, x, gamma),
        (npu.npu_rotary_mul, x, *tables),
    ]
    for call in calls:
        x.grad = gamma.grad = None
        sent, y = sent_both_ways(*call)
        assert (sent, y.placements) == ([], (placement,))


def test_hidden_dim_of_moe_is_free(mesh):
    def there_and_back(tokens, experts, probs):
        return npu.npu_moe_token_unpermute(*npu.npu_moe_token_permute(tokens, experts), probs)

    sent, y = sent_both_ways(
        there_and_back,
        place(mesh, leaf(5, 6), S(1)),
        place(mesh, ids(5, 2)),
        place(mesh, leaf(5, 2)),
    )
    assert (sent, y.placements) == ([], (S(1),))


@pytest.mark.parametrize("dim", [0, 2])
def test_batch_and_heads_of_attention_are_free(mesh, dim):
    q, k, v = (place(mesh, leaf(4, 3, width), S(dim)) for width in (32, 16, 16))
    sent, y = sent_both_ways(npu.npu_fusion_attention, q, k, v, 8, "BSH")
    assert (sent, y.placements) == ([], (S(dim),))


def test_vocabulary_is_never_gathered(mesh):
    logits, target = place(mesh, leaf(16, 1001), S(1)), place(mesh, torch.randint(1001, (16,)))
    sent, _ = sent_both_ways(npu.npu_cross_entropy_loss, logits, target)
    assert sent == [("all-reduce", 16 * 4 * 3 // 2), ("all-reduce", 2 * 16 * 4 * 3 // 2)]
    assert logits.grad.placements == (S(1),)


@pytest.mark.parametrize("gamma_placement", [R, S(0)], ids=str)
@pytest.mark.parametrize("addends", [1, 2])
def test_sharded_hidden_dim_sends_one_statistic_and_adds_one_rounding(
    mesh, addends, gamma_placement
):
    op = [npu.npu_rms_norm, npu.npu_add_rms_norm][addends - 1]
    x, gamma = leaf(6, 1022).bfloat16(), leaf(1022).bfloat16()
    args = [*[place(mesh, x, S(1))] * addends, place(mesh, gamma, gamma_placement)]
    sent, y = sent_both_ways(op, *args)
    assert sent == [("all-reduce", 6 * 4 * 3 // 2)] * 2
    exact = torch.nn.functional.rms_norm(x.double() * addends, [1022], gamma.double(), 1e-6)
    unsharded = op(*[x] * addends, gamma)[0]
    # Two independent roundings are about 1.4 times as far off as one.
    assert (whole(y) - exact).abs().mean() <= 1.5 * (unsharded - exact).abs().mean()


def test_row_sharded_unpermute_combines_its_own_rows(mesh):
    args = place(mesh, leaf(64, 32), S(0)), place(mesh, routing(64)), place(mesh, leaf(8, 8))
    assert assert_matches_whole(npu.npu_moe_token_unpermute, *args).placements == (P,)


@pytest.mark.parametrize("shape", [(4,), pytest.param((2, 2), marks=pytest.mark.slow)], ids=str)
def test_planned_bytes_are_the_bytes_sent(make_mesh, shape):
    mesh, rng = make_mesh(*shape), random.Random(0)
    total = 0
    for name, (function, make) in CALLS.items():
        if communicates(name) or is_refused_by_chip(name):  # a reference sends its sums in fp32
            continue
        for _ in range(2 if name in MAIN_CALLS else 1):
            tensors = make()
            placements = [rng.choices(usual_placements(t), k=mesh.ndim) for t in tensors]
            placements = accepted_placements(name, placements)
            args = [place(mesh, t.detach(), *p) for t, p in zip(tensors, placements, strict=True)]
            with Wire() as wire, debug.traffic() as planned:
                function(*args)
            is_busiest = not any(mesh.get_coordinate())
            assert wire.bytes == planned.total or not is_busiest, (
                name,
                [a.placements for a in args],
            )
            if isinstance(function, torch._ops.OpOverloadPacket):
                with Wire() as silent:
                    assert npu_sharding.explain(function, *args).bytes == planned.total
                assert silent.sent == []
            total += planned.total
    assert total > 0
