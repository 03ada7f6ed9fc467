"""Inputs that have broken libraries like this one, and the forms in which trainers call the ops.

The expected values are worked out on paper.
"""

import pytest
import torch
from support.calls import ids, leaf, npu, routing
from support.placing import P, R, S, assert_values, place, strided, torch_before, whole
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from devtools.wire import Wire
from npu_sharding import ShardingError
from npu_sharding.testing import assert_matches_whole


@pytest.fixture
def pair(make_mesh):
    return make_mesh(2, 2, names=("outer", "inner"))["inner"]


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def example(pair):
    tokens = torch.arange(4.0).unsqueeze(1).repeat(1, 8).requires_grad_()
    return place(pair, tokens, S(0)), place(
        pair, torch.tensor([[1, 0], [2, 1], [0, 2], [1, 0]]), S(0)
    )


@pytest.mark.parametrize(("shape", "dim", "total"), [((2, 4, 8), 1, 8), ((2, 4, 4, 8), 2, 32)])
def test_gamma_gradient_is_summed_over_ranks(pair, shape, dim, total):
    gamma = torch.nn.Parameter(place(pair, ones(8)))
    with Wire() as wire:
        y, _ = npu.npu_rms_norm(place(pair, ones(*shape), S(dim)), gamma, 1e-12)
    y.sum().backward()
    assert wire.sent == []
    assert_values(gamma.grad, total)
    torch.optim.SGD([gamma], lr=1).step()
    assert_values(gamma.to_local(), 1 - total)


@pytest.mark.parametrize("order", [1, -1])
def test_norm_is_taken_of_the_sum_and_counts_the_residual_once(pair, order):
    term = torch.tensor([[[1.0, 3.0]], [[2.0, 1.0]]])[pair.get_local_rank()]
    addends = DTensor.from_local(term, pair, [P]), place(pair, torch.tensor([[1.0, -1.0]]))
    y, rstd, x = npu.npu_add_rms_norm(*addends[::order], place(pair, torch.ones(2)))
    assert_values(x, [[4, 3]])
    assert_values(y, [[1.131, 0.849]], atol=1e-3, rtol=0)
    assert_values(rstd, [[0.283]], atol=1e-3, rtol=0)


def test_empty_shard_adds_zero_to_gamma_gradient(mesh):
    gamma = place(mesh, ones(8))
    y, rstd = npu.npu_rms_norm(place(mesh, ones(1, 5, 8), S(1)), gamma, 1e-12)
    y.sum().backward()
    assert (y.shape, rstd.shape) == ((1, 5, 8), (1, 5, 1))
    assert y.to_local().shape[1] == [2, 2, 1, 0][mesh.get_local_rank()]
    assert_values(gamma.grad, 5)


@pytest.mark.skipif(torch_before("2.13"), reason="torch's view gives no strided shard yet")
def test_strided_shard_from_a_view_survives_or_is_gathered(pair):
    gamma = place(pair, torch.rand(8))
    rows = place(pair, torch.randn(2, 4, 8), S(1)).view(8, 8)
    with Wire() as wire:
        y, _ = npu.npu_rms_norm(rows, gamma)
    assert (wire.sent, y.placements) == ([], (strided(0),))
    assert_values(y.view(2, 4, 8), npu.npu_rms_norm(whole(rows), whole(gamma))[0].view(2, 4, 8))
    assert_matches_whole(
        npu.npu_rms_norm, place(pair, torch.randn(2, 2, 4), S(2)).view(2, 8), gamma
    )


def test_absent_optional_tensor_does_not_collide_in_the_cache(pair):
    rows, slots, probs = (
        place(pair, ones(8, 4), S(1)),
        place(pair, routing(8)),
        place(pair, ones(4, 2)),
    )
    results = [npu.npu_moe_token_unpermute(rows, slots, probs=p) for p in (probs, None, probs)]
    assert [y.shape for y in results] == [(4, 4), (8, 4), (4, 4)]
    results[2].sum().backward()
    assert_values(probs.grad, 4)


def test_each_rank_rotates_by_its_own_positions(pair):
    x, cos = (
        place(pair, torch.ones(1, 8, 2, 4), S(1)),
        torch.arange(8.0).view(1, 8, 1, 1).repeat(1, 1, 1, 4),
    )
    with Wire() as wire:
        y = npu.npu_rotary_mul(x, place(pair, cos), place(pair, cos * 0))
    assert wire.sent == []
    assert y.to_local()[0, :, 0, 0].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]][pair.get_local_rank()]
    with implicit_replication():
        assert_values(npu.npu_rotary_mul(x, cos, cos * 0), whole(y))
        with pytest.raises(ShardingError, match="'r1' is"):
            npu.npu_rotary_mul(x, cos[:, :4], cos[:, :4])
    assert_values(npu.npu_rotary_mul(x, cos, cos * 0), whole(y))
    with pytest.raises(ShardingError, match="'r1' is a plain tensor"):
        npu.npu_rotary_mul(x, cos[:, :4], cos[:, :4])


def test_rotated_dim_is_never_split_and_the_mode_is_in_the_cache_key(pair):
    x = place(pair, torch.tensor([[[[1.0, 2, 3, 4]]]]), S(3))
    tables = place(pair, torch.zeros(1, 1, 1, 4)), place(pair, torch.ones(1, 1, 1, 4))
    assert_values(npu.npu_rotary_mul(x, *tables, "half"), [[[[-3, -4, 1, 2]]]])
    assert_values(npu.npu_rotary_mul(x, *tables, "interleave"), [[[[-2, 1, -4, 3]]]])


def test_permute_sorts_all_ranks_tokens(pair):
    rows, slots = npu.npu_moe_token_permute(*example(pair))
    assert whole(rows)[:, 0].tolist() == [0, 2, 3, 0, 1, 3, 1, 2]
    assert whole(slots).tolist() == [3, 0, 6, 4, 1, 7, 5, 2]


def test_dropped_slots_are_counted_over_all_ranks(pair):
    tokens, experts = example(pair)
    rows, slots = npu.npu_moe_token_permute(tokens, experts, 5, False)
    rows.sum().backward()
    assert (whole(rows)[:, 0].tolist(), slots.shape) == ([0, 2, 3, 0, 1], (8,))
    assert whole(tokens.grad)[:, 0].tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize(
    "context",
    [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
)
def test_dtypes_with_a_cast_weight(pair, context):
    x, gamma = place(pair, torch.randn(2, 4, 8).bfloat16(), S(1)), place(pair, ones(8))
    with context():
        y, rstd = npu.npu_rms_norm(x, npu.npu_dtype_cast(gamma, torch.bfloat16))
    assert (y.dtype, y.to_local().dtype) == (torch.bfloat16,) * 2
    assert (rstd.dtype, rstd.to_local().dtype) == (torch.float32,) * 2
    if y.requires_grad:
        y.sum().backward()
        assert (gamma.grad.dtype, gamma.grad.to_local().dtype) == (torch.float32,) * 2


FORMS = {
    "a piece of the last dim": lambda x, g: npu.npu_rms_norm(
        x[..., :6], 1 + g[:6], torch.finfo(x.dtype).eps
    )[0],
    "a transposed input": lambda x, g: npu.npu_rms_norm(x.transpose(0, 1), gamma=g, epsilon=1e-5)[
        0
    ],
    "bf16 with fp32 gamma": lambda x, g: npu.npu_rms_norm(x.bfloat16(), g)[0],
    "one tensor twice": lambda x, g: npu.npu_add_rms_norm(x, x, g, 1e-5)[::2],
    "only the sum": lambda x, g: npu.npu_add_rms_norm(x, x * 2, g)[2],
    "halves of one cache": lambda x, g: npu.npu_rotary_mul(x, *g.repeat(1, 4, 1, 2).chunk(2, -1)),
    "part of the last dim": lambda x, g: npu.npu_rotary_mul(
        x[..., :4].float(), *[g[:4].expand(1, 4, 1, 4)] * 2, rotary_mode="interleave"
    ),
}


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_call_forms(pair, form, dim):
    assert_matches_whole(FORMS[form], place(pair, leaf(2, 4, 2, 8), S(dim)), place(pair, leaf(8)))


def test_all_keyword_moe_calls_pass_partial_rows_through(pair):
    y = assert_matches_whole(
        npu.npu_moe_token_unpermute,
        permuted_tokens=place(pair, leaf(8, 6).bfloat16(), P),
        sorted_indices=place(pair, routing(8)),
        probs=place(pair, leaf(4, 2)),
    )
    assert y.placements == (P,)
    assert_matches_whole(
        npu.npu_moe_token_permute,
        tokens=place(pair, leaf(0, 4), S(0)),
        indices=place(pair, ids(0)),
        num_out_tokens=None,
    )


def test_masked_partial_from_an_embedding(mesh):
    table, words = torch.randn(12, 8), torch.randint(12, (4, 3))
    x = torch.nn.functional.embedding(place(mesh, words), place(mesh, table, S(0)))
    expected = torch.nn.functional.rms_norm(table[words], [8], eps=1e-6)
    for _ in range(2):
        assert_values(npu.npu_rms_norm(x, place(mesh, torch.ones(8)))[0], expected)
    assert_values(x, table[words])


@pytest.mark.parametrize(
    "placements", [(S(0), S(0)), (S(1), S(0)), (R, S(1)), (strided(0), S(0))], ids=str
)
def test_the_harness_places_tensors_as_torch_does(make_mesh, placements):
    mesh, tensor = make_mesh(2, 2), torch.randn(8 if strided(0) == placements[0] else 6, 5)
    torch.testing.assert_close(place(mesh, tensor, *placements).full_tensor(), tensor)
    if placements[0] != strided(0):
        torch.testing.assert_close(
            place(mesh, tensor, *placements).to_local(),
            distribute_tensor(tensor, mesh, placements).to_local(),
        )
