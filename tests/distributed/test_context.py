"""Attention over a sharded sequence, against the same call in one process."""

import itertools
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import device_kernels, replaced_kernels
from support.generated import balancer
from support.marks import only_with_full
from support.placing import P, R, S, assert_values, first_two_ranks, place, torch_before, whole
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import npu_sharding
from devtools.attention_cases import CASES, round_trip
from devtools.wire import Wire
from npu_sharding import ShardingError, debug
from npu_sharding._adapter import internals
from npu_sharding.testing import assert_matches_whole

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
#: From BSND to each layout, with the axis of its sequence.
LAYOUTS = {
    "BSND": (lambda t: t, 1),
    "BNSD": (lambda t: t.transpose(1, 2), 2),
    "BSH": (lambda t: t.flatten(2), 1),
    "SBH": (lambda t: t.flatten(2).transpose(0, 1), 0),
    "TND": (lambda t: t[0], 0),
}
MODES = {
    "no mask": {},
    "given": {"sparse_mode": 0},
    "top left": {"sparse_mode": 2},
    "bottom right": {"sparse_mode": 3},
    "window": {"sparse_mode": 4, "pre_tockens": 3, "next_tockens": 1},
}


def call_of(layout, heads, key_heads, mode, length=12, extra=0, ends=None, v3=False, **options):
    """Return attention as a function of q, k, v and a sink, and those. Its mask stays plain."""
    shapes = (length, heads), (length + extra, key_heads), (length + extra, key_heads)
    tensors = [
        LAYOUTS[layout][0](torch.randn(1, *s, 4)).contiguous().requires_grad_() for s in shapes
    ]
    rows, columns = length, length + extra
    if layout == "TND":
        ends = ends or [2, 7, 8, length]
        lists = {"actual_seq_qlen": ends, "actual_seq_kvlen": [*ends[:-1], ends[-1] + extra]}
        rows, columns = (max(b - a for a, b in itertools.pairwise([0, *e])) for e in lists.values())
        options |= {k: torch.tensor(e, device="cpu") if v3 else [*e, 0] for k, e in lists.items()}
    if mode != "no mask":
        given = (torch.rand(rows, columns) < 0.4).index_fill(1, torch.tensor([0]), False)
        options["atten_mask"] = given if mode == "given" else TEMPLATE.to(given.device)
    op = npu.npu_fusion_attention_v3 if v3 else npu.npu_fusion_attention

    def attend(q, k, v, sink=None):
        return op(q, k, v, heads, layout, scale=0.5, sink=sink, **MODES[mode], **options)[:3]

    return attend, tensors, LAYOUTS[layout][1]


def assert_stays(mesh, attend, tensors, placements, *others):
    args = [place(mesh, t, *placements) for t in tensors]
    assert assert_matches_whole(attend, *args, *others)[0].placements == tuple(placements)
    y = attend(*args, *others)[0]
    grads = torch.autograd.grad(y, args, y.detach())
    assert [grad.placements for grad in grads] == [tuple(placements)] * 3


#: The query's and the key's heads that lead to each kind of plan.
HEADS = {"trade": (4, 4), "repeat or gather": (16, 2), "gather": (3, 1)}


def layouts_plans_and_modes():
    """Without --full, two modes in five: each mode still meets each layout and each plan."""
    axes = enumerate(LAYOUTS), enumerate(HEADS), enumerate(MODES)
    for (i, layout), (j, plan), (k, mode) in itertools.product(*axes):
        is_usual = (i + 2 * j + k) % 5 < 2
        yield (layout, plan, mode) if is_usual else only_with_full(layout, plan, mode)


@pytest.mark.parametrize(("layout", "plan", "mode"), list(layouts_plans_and_modes()))
def test_output_and_gradients_lie_where_the_query_did(mesh, layout, plan, mode):
    """Lengths of 9 leave a rank empty, and of 10 uneven shards. TND documents cross ranks."""
    (heads, key_heads), n = HEADS[plan], list(MODES).index(mode)
    attend, tensors, axis = call_of(
        layout, heads, key_heads, mode, [12, 10, 9][n % 3], extra=n % 2 * 3, v3=n == 3
    )
    with device_kernels():
        assert_stays(mesh, attend, tensors, [S(axis)], place(mesh, leaf(heads)))


@pytest.mark.parametrize("v3", [False, True])
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_documents_that_end_with_the_shards_send_nothing(mesh, softmax_layout, v3):
    attend, tensors, _ = call_of(
        "TND", 4, 2, "bottom right", ends=[1, 3, 6, 9, 11, 12], v3=v3, softmax_layout=softmax_layout
    )
    assert_stays(mesh, attend, tensors, [S(0)])
    with Wire() as wire:
        y = attend(*(place(mesh, t, S(0)) for t in tensors))[0]
        y.backward(y.detach())
    assert wire.sent == []


@pytest.mark.parametrize("key_heads", [8, 2, 1])
@pytest.mark.parametrize("placements", [(S(1), S(1)), (S(1), S(2)), (S(2), S(1))], ids=str)
def test_two_mesh_dims(make_mesh, placements, key_heads):
    grid = make_mesh(2, 2)
    attend, (q, k, v), _ = call_of("BSND", 8, key_heads, "top left")
    for_keys = [R if p == S(2) and key_heads == 1 else p for p in placements]
    args = place(grid, q, *placements), place(grid, k, *for_keys), place(grid, v, *for_keys)
    assert assert_matches_whole(attend, *args)[0].placements == placements
    plan = npu_sharding.explain(npu.npu_fusion_attention, *args, 8, "BSND")
    with Wire() as wire:
        npu.npu_fusion_attention(*args, 8, "BSND")
    assert (plan.share, plan.working, plan.bytes) == (0.25, 4, wire.bytes)
    if key_heads == 8:  # four all-to-alls of half a shard, on each mesh dim of the sequence
        assert wire.bytes == 4 * q.nbytes // 8 * placements.count(S(1))


@pytest.mark.parametrize("for_keys", [R, S(2), P], ids=str)
@pytest.mark.parametrize("layout", ["BSND", "BSH"])
def test_query_heads_split_though_key_heads_are_fewer_than_ranks(mesh, layout, for_keys):
    attend, (q, k, v), _ = call_of(layout, 8, 2, "top left")
    args = place(mesh, q, S(2)), place(mesh, k, for_keys), place(mesh, v, for_keys)
    assert assert_matches_whole(attend, *args)[0].placements == (S(2),)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_byte_targets_and_each_ranks_share_of_the_scores(mesh, case):
    seen = []

    def counting(reference, call):
        if not call["query"].is_meta:
            seen.append(call["query"].numel() * call["key"].shape[-3])
        return reference(**call)

    with replaced_kernels({"npu_fusion_attention": counting}), debug.traffic() as totals:
        ratio, (q, k, _) = round_trip(case, mesh, length=16)
    assert ratio <= case.target
    assert totals.total == ratio * q.numel() * 4 or not case.by_sequence
    assert 0 < sum(seen) <= q.numel() * k.shape[-3] / 4


@pytest.mark.parametrize("key_heads", [8, 1])
def test_a_rank_keeps_only_its_share_for_the_backward_pass(mesh, key_heads):
    attend, tensors, _ = call_of("BSND", 8, key_heads, "no mask", 16)
    kept = []

    def note(tensor):
        kept.append((tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes)
        return tensor

    for args in (tensors, [place(mesh, t, S(1)) for t in tensors]):
        kept.append(None)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            attend(*args)
    middle = kept.index(None, 1)
    assert sum(kept[middle + 1 :]) == sum(kept[1:middle]) / 4


@pytest.mark.parametrize("key_heads", [4, only_with_full(2), 1])
@pytest.mark.parametrize("how", ["checkpoint", "selective", "compile", "inference", "fallback"])
def test_with_the_rest_of_torch(mesh, how, key_heads):
    attend, tensors, _ = call_of("BSND", 4, key_heads, "top left")

    def function(*args):
        if how == "inference":
            with torch.inference_mode():
                return attend(*args)[0].clone()
        if how == "checkpoint":
            return checkpoint(attend, *args, use_reentrant=False)[0]
        if how == "selective" and isinstance(args[0], DTensor):
            saving = partial(
                create_selective_checkpoint_contexts, [npu.npu_fusion_attention.default]
            )
            return checkpoint(attend, *args, use_reentrant=False, context_fn=saving)[0]
        if how == "compile" and isinstance(args[0], DTensor):
            torch.compiler.reset()
            return torch.compile(lambda *t: attend(*t)[0], fullgraph=True, backend="aot_eager")(
                *args
            )
        return attend(*args)[0]

    with debug.fallback(*["all"] * (how == "fallback")):
        assert assert_matches_whole(
            function, *(place(mesh, t, S(1)) for t in tensors)
        ).placements == (S(1),)


@pytest.mark.parametrize("placement", [R, S(1), S(2)], ids=str)
def test_pse_gets_its_gradient_though_the_device_never_writes_it(mesh, placement):
    given = leaf(1, 2, 8, 4), leaf(1, 2, 8, 4), leaf(1, 2, 8, 4), leaf(1, 2, 8, 8)
    q, k, v, pse = given
    seen = torch.ones(8, 8, dtype=torch.bool).tril()
    expected = (q @ k.mT + pse).masked_fill(~seen, -torch.inf).softmax(3) @ v
    args = [place(mesh, t, placement) for t in given]
    with device_kernels():
        y = npu.npu_fusion_attention(
            *args[:3], 2, "BNSD", args[3], None, TEMPLATE.to(q.device), sparse_mode=2
        )[0]
        whole(y).square().sum().backward()
    assert_values(args[3].grad, torch.autograd.grad(expected.square().sum(), pse)[0])


@contextmanager
def context_parallelism(mesh, balanced):
    """As torchtitan sets it up. Yields the way to shard a tensor, and the style for a module."""
    from torch.distributed.tensor.experimental import _attention as cp

    def shard(tensor, axis, length):
        balancer = (
            cp._HeadTailLoadBalancer(length, mesh.size(), mesh.device_type) if balanced else None
        )
        return cp._context_parallel_shard(mesh, [tensor.detach()], [axis], balancer)[0]

    cp._enable_context_parallel_dispatcher()
    try:
        yield shard, lambda axis: cp._ContextParallel(axis, cp._ContextParallel.AttentionType.SDPA)
    finally:
        cp._disable_context_parallel_dispatcher()


needs_style = pytest.mark.skipif(torch_before("2.13"), reason="torch has no such style yet")


@needs_style
@pytest.mark.parametrize(
    ("layout", "key_heads", "balanced"),
    [
        ("BNSD", 4, True),
        ("BNSD", 1, True),
        ("BSH", 2, True),
        ("TND", 4, True),
        ("TND", 1, True),
        ("BSH", 2, False),
        only_with_full("BNSD", 4, False),
        only_with_full("BNSD", 1, False),
        only_with_full("TND", 4, False),
        only_with_full("TND", 1, False),
    ],
)
def test_under_torchs_context_parallelism(mesh, layout, key_heads, balanced):
    for mode in ("top left", "window", "given"):
        attend, tensors, axis = call_of(layout, 4, key_heads, mode, 16)
        expected = attend(*tensors)[0]
        seed = torch.randn_like(expected)
        expected = expected, *torch.autograd.grad(expected, tensors, seed)
        module = type(
            "Attention", (torch.nn.Module,), {"forward": lambda _, *t, f=attend: f(*t)[0]}
        )()
        with context_parallelism(mesh, balanced) as (shard, style):
            torch.distributed.tensor.parallel.parallelize_module(module, mesh, style(axis))
            own = [shard(t, axis, 16).requires_grad_() for t in tensors]
            y = module(*own)
            found = y, *torch.autograd.grad(y, own, shard(seed, axis, 16))
            torch.testing.assert_close(found, [shard(t, axis, 16) for t in expected])
            with torch.no_grad():
                torch.testing.assert_close(module(*own), y)
            if (layout, mode, balanced) == ("BNSD", "top left", True):
                torch.compiler.reset()
                y = torch.compile(lambda *t, m=module: m(*t), backend="aot_eager", fullgraph=True)(
                    *own
                )
                torch.testing.assert_close(
                    (y, *torch.autograd.grad(y, own, shard(seed, axis, 16))), found
                )


def balanced_call(mesh, shard):
    """Return attention, balanced inputs, and the query's gradient for a sum of the output."""
    attend, tensors, _ = call_of("BSND", 2, 1, "top left", 16)
    (expected,) = torch.autograd.grad(attend(*tensors)[0].sum(), tensors[0])
    args = [DTensor.from_local(shard(t, 1, 16), mesh, [S(1)]).requires_grad_() for t in tensors]
    return attend, args, shard(expected, 1, 16)


@needs_style
@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_pass_keeps_the_order_of_the_forward_pass(mesh, reentrant, is_balanced):
    """Checkpointing makes the call anew, and then can only notice that the order has changed."""
    with context_parallelism(mesh, is_balanced) as (shard, _):
        attend, args, expected = balanced_call(mesh, shard)

    def checkpointed(*args):
        return checkpoint(lambda *t: attend(*t)[0].sin(), *args, use_reentrant=reentrant)

    with balancer(is_balanced):
        loss = (attend(*args)[0] if reentrant is None else checkpointed(*args)).to_local().sum()
    with balancer(not is_balanced):
        if reentrant is not None:
            with pytest.raises(ShardingError, match="turned on or off since the forward pass"):
                loss.backward()
            return
        loss.backward()
    torch.testing.assert_close(args[0].grad.to_local(), expected)


@needs_style
def test_repeated_call_keeps_its_order_for_the_backward_pass(mesh):
    """By head, it is a direct call from the second time on. Only its gradient has an order."""
    attend, tensors, _ = call_of("BSND", 4, 4, "top left", 16)
    (expected,) = torch.autograd.grad(attend(*tensors)[0].sum(), tensors[0])
    for _ in range(3):
        args = [place(mesh, tensor, S(2)) for tensor in tensors]
        y = attend(*args)[0]
        with balancer(True):
            y.backward(place(mesh, torch.ones(y.shape), S(1)))
        torch.testing.assert_close(args[0].grad.full_tensor(), expected)


@needs_style
def test_compiled_call_follows_the_balancer(mesh):
    torch.compiler.reset()
    attend, tensors, _ = call_of("BSND", 2, 1, "top left", 16)
    compiled = torch.compile(lambda *t: attend(*t)[0], backend="aot_eager", fullgraph=True)
    args = [place(mesh, t.detach(), S(1)) for t in tensors]
    for is_on in (False, True):
        with balancer(is_on):
            torch.testing.assert_close(compiled(*args).to_local(), attend(*args)[0].to_local())


@needs_style
@pytest.mark.parametrize("key_heads", [4, 1])
@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize("written", ["mask", "query", "output"])
def test_write_before_the_backward_pass_raises(mesh, written, is_balanced, key_heads):
    q, k = (place(mesh, leaf(1, 8, heads, 4), S(1)) * 1 for heads in (4, key_heads))
    mask = torch.ones(8, 8, dtype=torch.bool).triu(1)
    with balancer(is_balanced):
        y = npu.npu_fusion_attention(q, k, k, 4, "BSND", atten_mask=mask)[0]
        {"mask": mask, "query": q, "output": y}[written].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.to_local().sum().backward()


@needs_style
def test_balancer_that_cannot_be_read_is_refused(mesh, monkeypatch):
    attend, tensors, _ = call_of("BSND", 2, 1, "top left", 12)
    args = [place(mesh, t, S(1)) for t in tensors]
    with balancer():
        with pytest.raises(ShardingError, match="not cut in 8 equal chunks"):
            attend(*args)
        for name in internals._CONTEXT_PARALLEL:
            monkeypatch.delattr(f"{name}._cp_options", raising=False)
        with pytest.raises(ShardingError, match="has no _cp_options"):
            attend(*args)


@needs_style
def test_derivative_that_cannot_know_the_order_is_refused(mesh):
    @torch.library.custom_op("tests::running_total", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)

    op.register_autograd(lambda ctx, grad: grad.flip(0).cumsum(0).flip(0))
    npu_sharding.spec(op, "x: s d -> y: s d", split="d", sequence="s")
    with balancer(), pytest.raises(ShardingError, match="calls no op that knows its order"):
        op(place(mesh, leaf(8, 4), S(0))).to_local().sum().backward()


@needs_style
def test_call_without_a_case_is_refused_under_the_balancer(mesh):
    options = {"split": "d", "sequence": "s", "when": lambda x: x.shape[1] > 1}
    function = npu_sharding.sharded("x: s d -> y: s d", **options)(lambda x: x.cumsum(0))
    with balancer(), pytest.raises(ShardingError, match="no case of the spec covers"):
        function(place(mesh, torch.ones(8, 1), S(0)))


def test_each_ranks_plain_mask_stays_with_its_one_head(mesh):
    q, k, v = (leaf(4, 6, 4, 4) for _ in range(3))
    masks = (torch.rand(4, 4, 6, 6) < 0.5).index_fill(3, torch.tensor([0]), False)
    own = masks[:, mesh.get_local_rank()].unsqueeze(1)

    def attend(q, k, v):
        mask = own if isinstance(q, DTensor) else masks
        return npu.npu_fusion_attention(q, k, v, 4, "BSND", atten_mask=mask)[0]

    args = place(mesh, q, S(2)), place(mesh, k, S(0)), place(mesh, v, S(0))
    assert_matches_whole(attend, *args)
    with debug.fallback("all"), pytest.raises(ShardingError, match="'query' has to move"):
        attend(*args)


@pytest.mark.slow
@pytest.mark.skipif(torch_before("2.13"), reason="DTensor's own ops fail too")
def test_compiled_at_a_second_length(make_mesh):
    mesh = first_two_ranks(make_mesh)
    torch.compiler.reset()

    def attend(q, k, v):
        return npu.npu_fusion_attention(q, k, v, 4, "BSND")[0]

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for length in (8, 12):
        args = [place(mesh, leaf(1, length, 4, 4), S(1)) for _ in "qkv"]
        assert_matches_whole(lambda *t: (compiled if type(t[0]) is DTensor else attend)(*t), *args)


def test_explain_says_that_ranks_are_idle(mesh):
    args = [place(mesh, torch.ones(2, 4, 2, 4), S(0))] * 3
    text = str(npu_sharding.explain(npu.npu_fusion_attention, *args, 2, "BSND"))
    assert "the busiest rank does 50% of the work; 2 of 4 ranks are idle" in text


@needs_style
def test_watch_raises_no_false_alarm_under_the_balancer(mesh, tmp_path):
    attend, tensors, _ = call_of("BSND", 2, 1, "top left", 16)
    with context_parallelism(mesh, True), debug.check_accuracy(tmp_path) as watch:
        attend(*(place(mesh, t, S(1)) for t in tensors))
    assert watch.counts == {"SKIP": 1}


def test_mesh_dim_of_one_rank_keeps_its_label(make_mesh):
    attend, tensors, _ = call_of("BSND", 4, 4, "top left")
    assert_stays(make_mesh(1, 4), attend, tensors, [S(1), S(2)])
