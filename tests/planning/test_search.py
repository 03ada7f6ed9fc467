import math

import pytest
import torch
from support.placing import S
from support.plans import call_of

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import registry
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


@pytest.fixture
def body_runs(monkeypatch):
    runs, run = [], MetaRun._run
    monkeypatch.setattr(MetaRun, "_run", lambda self, plan: runs.append(plan) or run(self, plan))
    for entry in registry.entries.values():
        entry.body_results.clear()
    return runs


def test_body_is_measured_once_for_many_shapes(body_runs):
    for rows in range(129, 256):
        plan = choose(call_of("npu_rms_norm", f"input={rows},512:S1 gamma=512", (4,)))
        assert plan.runs_body
    assert len(body_runs) == 1


@pytest.mark.parametrize("name", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_body_is_measured_once_for_many_packed_documents(body_runs, name):
    for shard in range(33, 64):
        tensors = " ".join(f"{x}={2 * shard},4,64:S0" for x in ("query", "key", "value"))
        ends = f"{shard // 2},{shard},{2 * shard}"
        options = f"head_num=4 input_layout=TND actual_seq_qlen={ends} actual_seq_kvlen={ends}"
        plan = choose(call_of(name, f"{tensors} {options}", (2,)))
        assert plan.rules[0].name == "split s+t (body)"
    assert len(body_runs) == 1


def test_body_that_reads_a_list_is_measured_on_the_calls_own():
    """With 1 kept row it sends less than a trade of `s` for `d`, and with 64 it sends more."""

    def body(part, x, kept):
        part.all_gather(x.new_empty(kept[0], 8), "s")
        return x

    @npu_sharding.sharded(
        "x: s d -> y: s d", sequence="s", split="d", body=npu_sharding.Body(body, split="s")
    )
    def mix(x, kept):
        return x

    with fake_mesh(2) as mesh:
        x = placed(mesh, torch.ones(8, 8), [S(0)])
        rules = [npu_sharding.explain(mix, x, [kept]).rules for kept in (1, 64)]
    assert rules == [["split s (body)"], ["split d"]]
