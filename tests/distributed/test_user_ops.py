import pytest
import torch
from support import user_ops as my
from support.calls import leaf, npu
from support.placing import P, R, S, assert_values, place

import npu_sharding
from devtools.wire import Wire
from npu_sharding import ShardingError, spec
from npu_sharding._adapter import internals
from npu_sharding.testing import assert_matches_whole

PLACEMENTS = [R, S(0), S(1), P]


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_one_spec_serves_forward_and_backward(mesh, placement):
    spec(
        my.scale_rows,
        "x: *b d, w: d -> y: *b d",
        split="b d",
        linear="x",
        backward=my.scale_rows_backward,
    )
    y = assert_matches_whole(
        my.scale_rows, place(mesh, leaf(5, 3), placement), place(mesh, leaf(3))
    )
    assert y.placements == (placement,)


@pytest.mark.parametrize("placement", [R, S(0), P, None], ids=str)
def test_keyword_only_tensor_with_optional_and_non_tensor_outputs(mesh, placement):
    spec(my.biased, "x: b d, bias?: d -> y: b d, twice?: d | same b, width", split="b")
    bias = placement and place(mesh, torch.randn(6), placement)
    y, _, width = assert_matches_whole(my.biased, place(mesh, torch.randn(5, 6), S(0)), bias=bias)
    assert (y.placements, width) == ((S(0),), 6)


def test_tensor_lists(mesh):
    spec(my.doubles, "xs: b d, shift?: d -> ys: b d", split="b d")
    xs = [place(mesh, torch.randn(5, 6), p) for p in PLACEMENTS]
    assert len(assert_matches_whole(my.doubles, xs, place(mesh, torch.randn(6), S(0)))) == 4


def test_sizes_are_made_local_and_packed_dims_split_evenly_only(mesh):
    spec(my.head_means, "x: b (n d) -> y: b n", split="n", sizes={"heads": "n"})
    x = place(mesh, torch.randn(3, 16), S(1))
    assert assert_matches_whole(my.head_means, x, 8).placements == (S(1),)
    assert assert_matches_whole(my.head_means, x, 2).placements == (R,)


def test_mutated_input_stays_where_it_is(mesh):
    spec(my.accumulate, "total: b d, x: b d ->", split="b")
    total = place(mesh, torch.ones(5, 4), S(0))
    my.accumulate(total, place(mesh, torch.ones(5, 4), P))
    assert_values(total, 2)
    with Wire() as wire, pytest.raises(ShardingError, match="writes to 'total'"):
        my.accumulate(place(mesh, torch.ones(5, 4), S(1)), total)
    assert wire.sent == []


def test_in_place_cast_returns_its_input(mesh):
    target, source = place(mesh, torch.zeros(5, 4).half(), S(0)), torch.randn(5, 4)
    assert npu.npu_dtype_cast_(target, place(mesh, source, S(1))) is target
    assert_values(target, source.half())


def test_registering_again_replaces_the_rule(mesh):
    x = place(mesh, torch.randn(8, 4), S(0))
    for split, placement in (("b", S(0)), ("", R)):
        spec(my.softmax, "x: b d -> y: b d", split=split)
        assert assert_matches_whole(my.softmax, x).placements == (placement,)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_strategy_alone_is_right_under_stock_dispatch(mesh, placement):
    for op in (npu.npu_rms_norm, npu.npu_rms_norm_backward):
        del internals.dispatcher._custom_op_handlers[op.default]
    try:
        assert_matches_whole(
            npu.npu_rms_norm, place(mesh, leaf(8, 12), placement), place(mesh, leaf(12), S(0))
        )
    finally:
        npu_sharding.enable()


def test_assertion_catches_a_wrong_spec(mesh):
    spec(my.softmax, "x: b d -> y: b d", split="d")
    with pytest.raises(AssertionError, match=r"output: \d+ of 32 elements differ"):
        assert_matches_whole(my.softmax, place(mesh, torch.randn(4, 8), S(1)))


def test_assertion_catches_a_wrong_gradient(mesh):
    spec(my.scale_rows, "x: b d, w: d -> y: b d", split="b")
    spec(my.scale_rows_backward, "dy: b d, x: b d, w: d -> dx: b d, dw: d | same b", split="b")
    with pytest.raises(AssertionError, match=r"the gradient of args\[1\]"):
        assert_matches_whole(my.scale_rows, place(mesh, leaf(4, 8), S(0)), place(mesh, leaf(8)))


def test_assertion_raises_one_ranks_error_on_all(mesh):
    def fails_on_one(x):
        if mesh.get_local_rank() == 2:
            raise KeyError("only here")
        return x

    with pytest.raises(AssertionError, match=r"(?s)rank 2: .*only here"):
        assert_matches_whole(fails_on_one, place(mesh, torch.ones(4), S(0)))


@pytest.mark.parametrize("view_first", [True, False])
def test_two_lookups_and_a_view_share_one_mask(mesh, view_first):
    words, table, gamma = torch.tensor([[0, 3, 5], [7, 2, 4]]), torch.randn(8, 4), torch.ones(4)
    ids, sharded_table = place(mesh, words), place(mesh, table, S(0))
    a, b = (torch.nn.functional.embedding(ids, sharded_table) for _ in range(2))
    expected = torch.nn.functional.rms_norm(table[words], [4], eps=1e-6)
    for x in (a.view(6, 4), a, b) if view_first else (a, a.view(6, 4), b):
        y = npu.npu_rms_norm(x, place(mesh, gamma))[0]
        assert_values(y, expected.view(y.shape))


def test_lookup_whose_mask_is_used_up_raises(mesh):
    ids, table = place(mesh, torch.tensor([0, 3, 5])), place(mesh, torch.randn(8, 4), S(0))
    a, b = (torch.nn.functional.embedding(ids, table) for _ in range(2))
    a.full_tensor(), a.full_tensor()
    with pytest.raises(ShardingError, match="mask is used up"):
        npu.npu_rms_norm(b, place(mesh, torch.ones(4)))


def test_heads_are_not_repeated_if_an_output_has_one_value_for_each_group(mesh):
    @torch.library.custom_op("tests::by_group", mutates_args=())
    def op(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        groups = q.unflatten(1, (k.shape[1], -1)) * k.sum(0)[:, None]
        return groups.flatten(1), groups.sum((0, 2))

    pattern = "q: s (n g), k: t n -> y: s (n g), z: n | sum g"
    npu_sharding.spec(op, pattern, split="n g", sequence="s t")
    q, k = place(mesh, torch.randn(8, 4), S(0)), place(mesh, torch.randn(8, 2), S(0))
    assert assert_matches_whole(op, q, k)[1].shape == (2,)
