"""Each call that a rank makes for its queries is one that the chip takes, with the right values.

The ranks are simulated. What the chip takes is written out here again, by counting keys.
"""

import itertools
import random

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, replaced_kernels, stand_in_kernels
from support.placing import S
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import registry
from npu_sharding._adapter.planner import global_call
from npu_sharding._notation.rules import REPLICATE, rules_of
from npu_sharding._planning.plan import Plan
from npu_sharding._tools.prove.simulate import Simulation
from npu_sharding.op_specs._chips import broken_limits, run_strictly
from npu_sharding.op_specs.attention.call import documents_in
from npu_sharding.op_specs.attention.layouts import to_head_major

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FORWARD, BACKWARD = npu.npu_fusion_attention.default, npu.npu_fusion_attention_grad.default
ANY = 2**31 - 1


def in_window(call, queries, keys):
    """[queries, keys], true where the mode alone lets a query look."""
    mode, seen = call["sparse_mode"], torch.ones(queries, keys, dtype=torch.bool)
    if call["atten_mask"] is None or mode == 1:
        return seen
    shift = keys - queries if mode in (3, 4) else 0
    if mode in (2, 3):
        return seen.tril(shift)
    return seen.tril(shift + call["next_tockens"]).triu(shift - call["pre_tockens"])


def sequences(call):
    if call["input_layout"] != "TND":
        return [(slice(0, call["query"].shape[1]), slice(0, call["key"].shape[1]))]
    ends = (itertools.accumulate([0, *call[f"actual_seq_{x}len"]], max) for x in ("q", "kv"))
    pairs = zip(*map(itertools.pairwise, ends), strict=True)
    return [(slice(*q), slice(*k)) for q, k in pairs if q[0] < q[1]]


def windows(call):
    return [in_window(call, q.stop - q.start, k.stop - k.start) for q, k in sequences(call)]


def chip_takes(call):
    """In TND it wants a key for the first query in the causal modes, and for all in mode 0."""
    mode, found = call["sparse_mode"], [w for w in windows(call) if w.numel()]
    if not any(w.any() for w in found):
        return False
    if call["input_layout"] != "TND" or call["atten_mask"] is None or mode in (1, 2):
        return True
    if mode == 0:
        return call["next_tockens"] >= 0 and all(w[-1].any() for w in found)
    return all(w[0].any() for w in found) and (mode == 3 or call["pre_tockens"] >= 0)


def as_the_chip(name, calls):
    """The strict kernel. It raises for the manual's limits too."""

    def run(reference, call):
        assert chip_takes(call), call
        calls.append(call)
        return run_strictly("A2", name, reference, call, manual_raises=True)

    return run


def chip(calls):
    names = "npu_fusion_attention", "npu_fusion_attention_grad"
    return replaced_kernels({name: as_the_chip(name, calls) for name in names})


def formula(call):
    """Return y and the gradients of q, k, v and the sink for `dy`, document by document."""
    inputs = [call[name].detach().requires_grad_() for name in ("query", "key", "value", "sink")]
    q, k, v = (t.flatten(0, -3).transpose(0, 1) for t in inputs[:3])
    y = torch.zeros_like(q)
    for (i, j), seen in zip(sequences(call), windows(call), strict=True):
        if call["atten_mask"] is not None and call["sparse_mode"] < 2:
            seen = ~call["atten_mask"][: seen.shape[0], : seen.shape[1]]
        scores = (q[:, i] @ k[:, j].mT).masked_fill(~seen, -torch.inf)
        sink = inputs[3].view(-1, 1, 1).expand(-1, seen.shape[0], 1)
        y[:, i] = torch.cat((scores, sink), 2).softmax(2)[..., :-1] @ v[:, j]
    y = y.transpose(0, 1).reshape(call["query"].shape)
    return y.detach(), *torch.autograd.grad(y, inputs, call["dy"])


def call_of(queries, keys, layout="BSND", **options):
    batch = () if layout == "TND" else (1,)
    q, dy = torch.randn(2, *batch, queries, 2, 4)
    k, v = torch.randn(2, *batch, keys, 2, 4)
    tensors = {"query": q, "key": k, "value": v, "dy": dy, "sink": torch.randn(2)}
    defaults = {"sparse_mode": 0, "pre_tockens": ANY, "next_tockens": ANY, "atten_mask": None}
    return tensors | defaults | {"head_num": 2, "input_layout": layout} | options


def bound(call):
    """Return all arguments of the forward op."""
    signature = registry.entries[FORWARD].spec.signature
    return signature.bind((), {name: call[name] for name in call if name != "dy"})


def on_ranks(op, call, rule, ranks):
    """Return the whole outputs under the rule of this name; None if the spec refuses it."""
    entry = registry.entries[op]
    signature = entry.spec.signature
    call = signature.bind((), {k: v for k, v in call.items() if k in signature.parameters})
    places = ((REPLICATE,),) * len(list(signature.each_tensor(call)))
    bound = global_call(entry, entry.spec.infos(call), (ranks,), places)
    (chosen,) = (r for r in rules_of(bound.binding) if r.dims == tuple(rule.split("+")))
    if (plan := Plan(bound, [chosen])).why_invalid():
        return None
    with torch.no_grad():
        simulation = Simulation(op, plan, call)
    return [simulation.whole((n, None)) for n in range(len(signature.returns))]


def assert_right(call, rule="s", ranks=2):
    """Return the calls that the ranks made, or None if the rule does not apply."""
    with chip(calls := []):
        if (outputs := on_ranks(FORWARD, call, rule, ranks)) is None:
            return None
        y, largest, total, *_, count = outputs
        saved = {"attention_in": y, "softmax_max": largest, "softmax_sum": total}
        dq, dk, dv, _, dsink = on_ranks(BACKWARD, call | saved, rule, ranks)
    assert_close((y, dq, dk, dv, dsink), formula(call), atol=1e-4, rtol=1e-4)
    assert_close((largest, total), FORWARD(**{k: v for k, v in call.items() if k != "dy"})[1:3])
    assert count == 2 * sum(w.numel() for w in windows(call))
    return calls


def test_a_rank_whose_queries_see_no_key_runs_no_kernel():
    calls = assert_right(call_of(8, 2, atten_mask=TEMPLATE, sparse_mode=3))
    assert [call["query"].shape[1] for call in calls] == [2, 2]  # rank 1, forward and backward


def test_pieces_get_a_4d_template_as_2d():
    call = call_of(2048, 2048, atten_mask=TEMPLATE[None, None], sparse_mode=4, next_tockens=0)
    with chip(calls := []):
        y = on_ranks(FORWARD, call | {"pre_tockens": 0, "sink": None}, "s", 16)[0]
    assert_close(y, call["value"])  # each query sees its own key only
    assert {call["atten_mask"].shape for call in calls} == {(2048, 2048)}


def test_mode_0_keeps_its_window_and_its_rows_of_zeros():
    mask = torch.ones(8, 8, dtype=torch.bool).triu()
    mask[5] = True
    calls = assert_right(call_of(8, 8, atten_mask=mask, next_tockens=-1))
    assert [(call["sparse_mode"], call["next_tockens"]) for call in calls[:2]] == [(0, 0), (0, 3)]


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize(
    ("ends", "rule"), [([5, 13, 0], "s"), ([5, 0], "s"), ([8, 13, 0], "s+t"), ([3, 8, 0], "s+t")]
)
def test_padding_rows_give_zeros_and_get_no_gradient(ends, rule, softmax_layout):
    lists = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "softmax_layout": softmax_layout}
    assert assert_right(call_of(16, 16, "TND", atten_mask=TEMPLATE, sparse_mode=3, **lists), rule)


def random_call(rng):
    mode = rng.choice([None, 0, 0, 1, 2, 3, 4, 4])
    options = {name: rng.choice([ANY, *range(-3, 6)]) for name in ("pre_tockens", "next_tockens")}
    if rng.random() < 0.5:
        call = call_of(rng.randint(2, 9), rng.randint(1, 9), **options)
    else:
        counts = [(rng.randint(0, 5), rng.randint(0, 6)) for _ in range(rng.randint(1, 3))]
        ends = [[*itertools.accumulate(side), 0] for side in zip((2, 3), *counts, strict=True)]
        options |= {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1]}
        options["softmax_layout"] = rng.choice(["", "TND"])
        call = call_of(*(e[-2] + rng.choice([0, 0, 1, 5]) for e in ends), "TND", **options)
    if mode is None:
        return call
    call |= {"sparse_mode": mode, "atten_mask": TEMPLATE}
    if mode < 2:
        longest = (max(sizes) for sizes in zip(*(w.shape for w in windows(call)), strict=True))
        call["atten_mask"] = ~in_window(call, *longest)
    return call


def test_ranks_make_only_calls_that_the_chip_takes_if_it_takes_the_whole():
    rng, ran = random.Random(0), 0
    while ran < 40:
        call = random_call(rng)
        if chip_takes(call):
            rule = rng.choice(["s", "s", "s+t", "n"]) if call["input_layout"] == "TND" else "s"
            if rule != "n" or not call["softmax_layout"]:  # else the kernel sees the padding
                ran += assert_right(call, rule, rng.randint(2, 4)) is not None


def assert_ranks_give_the_whole_calls_results(call, rule, ranks):
    """Return False if the rule does not apply."""
    if (outputs := on_ranks(FORWARD, call, rule, ranks)) is None:
        return False
    y, largest, total = FORWARD(**bound(call))[:3]
    assert_close(outputs[:3], [y, largest, total])
    call = call | {"attention_in": y, "softmax_max": largest, "softmax_sum": total}
    assert_close(on_ranks(BACKWARD, call, rule, ranks)[:3], list(BACKWARD(**call)[:3]))
    return True


def test_ranks_give_a_fully_masked_row_what_the_whole_call_gives_it():
    """Without a sink, which would keep a row from being fully masked, and with left padding."""
    rng, ran, means, zeroed = random.Random(1), 0, 0, 0
    while ran < 40:
        call = random_call(rng) | {"sink": None, "inner_precise": rng.choice([0, 0, 0, 2])}
        if call["sparse_mode"] in (2, 3):  # these seldom have such a row, and never a mean
            continue
        if call["atten_mask"] is None or broken_limits("A2", "npu_fusion_attention", bound(call)):
            continue
        if call["sparse_mode"] < 2:
            call["atten_mask"][:, : rng.randint(1, 4)] = True
        if call["input_layout"] == "TND":  # the kernel leaves padding rows unwritten
            for tensor in ("query", "dy"):
                call[tensor] = call[tensor][: max(call["actual_seq_qlen"])]
            for tensor in ("key", "value"):
                call[tensor] = call[tensor][: max(call["actual_seq_kvlen"])]
        rule = rng.choice(["s", "s", "s+t", "n"] if call["input_layout"] == "TND" else ["s"])
        with chip_kernels("A2"):
            if assert_ranks_give_the_whole_calls_results(call, rule, rng.randint(2, 4)):
                largest, total = FORWARD(**bound(call))[1:3]
                sums = total[largest == torch.finfo().min]
                ran += 1
                means += bool(((sums > 0) & (sums < 100)).any())
                zeroed += bool((sums > 100).any())
    assert min(means, zeroed) >= 4


def test_pieces_take_a_4d_mask_of_packed_documents():
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(1)
    ends = {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8]}
    call = call_of(8, 8, "TND", atten_mask=mask, **ends)
    expected = formula(call | {"atten_mask": mask[0, 0]})[0]
    with stand_in_kernels("A2"), pytest.warns(UserWarning, match="a 2-D mask"):
        assert_close(on_ranks(FORWARD, call, "s", 2)[0], expected)


def test_statistics_are_reordered_without_a_search_on_the_device():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if any(isinstance(x, torch.Tensor) and x.is_meta for x in args):
                names.add(op.name())
            return op(*args, **kwargs or {})

    names, ends = set(), {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
    with Seen():
        to_head_major(torch.empty(5, 2, 8, device="meta"), ends)
    assert names
    assert not [name for name in names if "searchsorted" in name or "repeat_interleave" in name]


def test_compressed_alibi_is_not_covered():
    q, pse = torch.empty(1, 2048, 2, 4, device="meta"), torch.empty(1, 2, 1024, 2048, device="meta")
    with fake_mesh(2) as mesh:
        sharded = [placed(mesh, q[:, :1024], [S(1)])] * 3
        args = *sharded, 2, "BSND", placed(mesh, pse)
        assert "does not cover" in str(npu_sharding.explain(FORWARD, *args))
    q, pse = torch.zeros(q.shape), torch.zeros(1).expand(pse.shape)
    with pytest.raises(NotImplementedError, match="ALiBi outside causal attention"):
        FORWARD(q, q, q, 2, "BSND", pse)
    with chip_kernels("A2"), pytest.raises(RuntimeError, match="only in causal attention"):
        FORWARD(q, q, q, 2, "BSND", pse)


@pytest.mark.parametrize("is_alibi", [False, True], ids=["prefix", "compressed ALiBi"])
def test_an_uncovered_call_refuses_a_plain_mask_that_may_be_the_ranks_own(is_alibi):
    q = torch.empty(1, 1025, 4, device="meta")
    mask = torch.empty(1, 1, 1025, 1025, dtype=torch.bool, device="meta")
    with fake_mesh(2) as mesh:
        options = {"sparse_mode": 5, "prefix": [1, 2]}
        if is_alibi:
            options = {"pse": placed(mesh, q.new_empty(1, 1, 1024, 1025)), "next_tockens": 0}
        with pytest.raises(npu_sharding.ShardingError, match="Each rank holds 1 of dim 0"):
            FORWARD(*[placed(mesh, q, [S(0)])] * 3, 1, "BSH", atten_mask=mask, **options)


def test_documents_in_a_range_are_those_with_a_query_there():
    rng = random.Random(0)
    for _ in range(200):
        query_ends, key_ends = (sorted(rng.choices(range(1, 12), k=5)) for _ in range(2))
        start, stop = sorted(rng.choices(range(13), k=2))
        queries, keys = (
            [*itertools.starmap(range, itertools.pairwise([0, *ends]))]
            for ends in (query_ends, key_ends)
        )
        pairs = zip(queries, keys, strict=True)
        expected = [pair for pair in pairs if set(pair[0]) & set(range(start, stop))]
        call = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
        assert documents_in(call, start, stop) == expected
