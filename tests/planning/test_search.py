import math

import pytest
from support.plans import call_of, entry_of

from npu_sharding._adapter.meta_run import MetaRun
from npu_sharding._planning.search import choose


@pytest.mark.parametrize(
    ("places", "mesh", "expected"),
    [
        ("S2", (4,), [("all-to-all", 3 * 4096 // 16)]),
        ("P", (4,), [("reduce-scatter", 3 * 4096 // 4)]),
        ("P(max)", (4,), [("reduce-scatter", 3 * 4096 // 4)]),
        ("S0,S1", (2, 2), []),
    ],
)
def test_bytes_worked_out_on_paper(places, mesh, expected):
    plan = choose(call_of("npu_swiglu", f"input=8,8,16:{places}", mesh))
    assert [(t.collective, t.bytes) for t in plan.transfers] == expected


def test_partial_passes_through_only_where_the_later_reduction_is_no_larger():
    shrinks = call_of(
        "npu_moe_token_unpermute", "permuted_tokens=32,8:P sorted_indices=32:int32 probs=8,4", (4,)
    )
    grows = call_of("npu_moe_token_permute", "tokens=8,8:P indices=8,4:int32", (4,))
    assert [str(choose(call).outputs[0][0]) for call in (shrinks, grows)] == ["P", "S(1)"]


def test_condition_sees_the_smallest_shard():
    """On 4 ranks the shards of 7 are 2, 2, 2, 1, and B * N = 16 needs 2 or more."""
    for length, kept in ((8, True), (7, False)):
        words = f"input=2,8,{length},16:S2 r1=1,1,{length},16 r2=1,1,{length},16"
        assert (choose(call_of("npu_rotary_mul", words, (4,))).bytes == 0) == kept


def test_packed_heads_divide_among_all_mesh_dims_together():
    words = "query=2,8,64:S2,S2 key=2,8,16:S2,S2 value=2,8,16:S2,S2 head_num=8 input_layout=BSH"
    plan = choose(call_of("npu_fusion_attention", words, (2, 2)))
    assert math.prod(plan.call.mesh[m] for m in plan.splits.get("n", ())) <= 2


def test_four_mesh_dims_keep_their_placements():
    plan = choose(
        call_of("npu_rotary_mul", "input=4,8,4,8:S0,S0,S1,S2 r1=1,8,1,8 r2=1,8,1,8", (2,) * 4)
    )
    assert (plan.bytes, " ".join(map(str, plan.outputs[0]))) == (0, "S(0) S(0) S(1) S(2)")


def test_body_is_measured_once_for_many_shapes(monkeypatch):
    runs, run = [], MetaRun._run
    monkeypatch.setattr(MetaRun, "_run", lambda self, plan: runs.append(plan) or run(self, plan))
    entry_of("npu_rms_norm").body_results.clear()
    for rows in range(129, 256):
        plan = choose(call_of("npu_rms_norm", f"input={rows},512:S1 gamma=512", (4,)))
        assert plan.runs_body
    assert len(runs) == 1
