import torch
from hypothesis import given
from hypothesis import strategies as st

from npu_sharding._notation.rules import PARTIAL, REPLICATE, PlacementInfo
from npu_sharding._planning.chunks import distinct_sizes, local_shape, nonempty_shards
from npu_sharding._planning.redistribution import redistribution_steps
from npu_sharding._tools.prove.shards import scatter

S0, S1 = PlacementInfo("S", 0), PlacementInfo("S", 1)
cuts = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5)), min_size=1, max_size=3)


@given(st.integers(0, 40), cuts)
def test_shard_sizes_are_those_of_torch_chunk(size, cuts):
    places, mesh = [PlacementInfo("S", 0, blocks) for blocks, _ in cuts], tuple(n for _, n in cuts)
    parts = scatter(torch.arange(size), places, mesh, torch.Generator())
    assert all(local_shape([size], places, mesh, rank) == [len(t)] for rank, t in parts.items())
    assert set(distinct_sizes(size, cuts)) == {len(part) for part in parts.values()}
    assert nonempty_shards(size, cuts) == sum(len(part) > 0 for part in parts.values())


def test_nested_shards_chunk_twice():
    sizes = [local_shape([6], [S0, S0], (2, 2), (i, j))[0] for i in (0, 1) for j in (0, 1)]
    assert sizes == [2, 1, 2, 1]


def test_outer_cut_first_gathers_the_inner_one():
    kinds = [step.kind for step in redistribution_steps((REPLICATE, S0), (S0, S0), (2, 2))]
    assert kinds == ["all-gather", "slice", "slice"]


places = st.tuples(*[st.sampled_from([REPLICATE, PARTIAL, S0, S1, PlacementInfo("S", 0, 2)])] * 3)


@given(places, places)
def test_route_arrives_and_touches_only_innermost_cuts(source, target):
    state = source
    for step in redistribution_steps(source, target, (2, 2, 2)):
        m = step.mesh_dim
        touched = {p.dim for p in (state[m], step.after[m]) if p.kind == "S"}
        assert step.before == state
        assert not touched & {place.dim for place in state[m + 1 :]}
        state = step.after
    assert state == target


def test_sequence_is_traded_for_heads_within_a_later_cut_by_one_all_to_all():
    steps = redistribution_steps((S0, S1), (PlacementInfo("S", 1, 2), S1), (2, 2), (8, 8))
    assert [(step.kind, step.mesh_dim) for step in steps] == [("all-to-all", 0)]
