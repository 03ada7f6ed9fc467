"""The strict kernels refuse what a chip refuses, and give NaN where it writes nothing."""

import re
import sys

import pytest
import torch
from support.calls import leaf, npu, routing
from support.device_kernels import chip_kernels
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import registry
from npu_sharding._stand_in.strict import reason_to_skip
from npu_sharding._tools.cli.commands import main
from npu_sharding._tools.prove.samples import samples_of
from npu_sharding.op_specs._chips import limits_of

ALL, BEFORE_950 = ("A2", "A3", "950"), ("A2", "A3")
CAUSAL = torch.ones(1, 1, 2048, 2048, dtype=torch.bool).triu(1)


def t(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def bf(*shape):
    return t(*shape, dtype=torch.bfloat16)


def rotary(x, table, mode="half", **options):
    return npu.npu_rotary_mul(t(*x), t(*table), t(*table), mode, **options)


def rotary_backward(x, table):
    return npu.npu_rotary_mul_backward(t(*x), t(*x), leaf(*table), leaf(*table))


def grouped(x, weight, groups, kind=0, **options):
    groups = torch.tensor(groups)
    return npu.npu_grouped_matmul(
        [x], [weight], group_list=groups, split_item=2, group_type=kind, **options
    )[0]


def add_(total, x, **options):
    return npu.npu_grouped_matmul_add_(total, x, x, torch.tensor([3]), **options)


def by_list(x, groups):
    weights = [x.new_ones(4, 3)] * len(groups)
    return npu.npu_grouped_matmul([x], weights, group_list=groups, split_item=2)


def attention(width=4, heads=3, **options):
    q = t(2, heads, 5, width)
    return npu.npu_fusion_attention(q, q, q, heads, "BNSD", **options)


def permute(ids):
    return npu.npu_moe_token_permute(t(len(ids), 2), ids)


def by_map(chosen):
    return npu.npu_moe_token_permute_with_routing_map(
        t(1, 2), chosen, num_out_tokens=chosen.numel()
    )


def by_map_grad(probs_grad):
    routed = routing(1), t(1, 1).bool(), 1, 1, False
    return npu.npu_moe_token_permute_with_routing_map_grad(t(1, 2), probs_grad, *routed)


def mask(*shape):
    return torch.zeros(shape, dtype=torch.bool)


def entropy(rows, weight=None):
    return npu.npu_cross_entropy_loss(t(rows, 2), t(rows, dtype=torch.int64), weight)


def unpermute_grad(rows, **options):
    return npu.npu_moe_token_unpermute_grad_v2(t(4, 2), routing(4), rows, torch.float32, **options)


#: The limit's words, the chips that have it, a call, a value that keeps it, and one that breaks it.
LIMITS = [
    ("2 to 8 dims", ALL, lambda s: npu.npu_rms_norm(t(*s), t(4)), (1, 4), (4,)),
    ("fp16, bf16 or fp32", ALL, lambda x: npu.npu_swiglu(x), t(2), t(2).double()),
    ("or in fp32", ALL, lambda g: npu.npu_rms_norm(bf(2, 4), g), t(4), t(4).half()),
    ("input's dtype", ALL, lambda g: npu.npu_gemma_rms_norm(bf(2, 4), g), bf(4), t(4)),
    ("input's dtype", ALL, lambda g: npu.npu_add_rms_norm(bf(4), bf(4), g), bf(4), t(4)),
    ("no empty", ALL, lambda n: npu.npu_add_rms_norm(t(n, 4), t(n, 4), t(4)), 1, 0),
    ("3 to 4 dims", ALL, lambda s: rotary(s, s), (2, 2, 4), (2, 4)),
    ("the modes", BEFORE_950, lambda m: rotary((2, 2, 4), (2, 1, 4), m), "interleave", "quarter"),
    ("below 896", BEFORE_950, lambda d: rotary((1, 1, d), (1, 1, d)), 894, 896),
    ("last dim", ALL, lambda d: rotary((1, 1, d), (1, 1, d)), 894, 1026),
    ("'rotate'", ("950",), lambda m: rotary((1, 1, 4), (1, 1, 4), rotate=m), None, t(4, 4)),
    ("these tables", BEFORE_950, lambda s: rotary((2, 3, 4), s), (2, 1, 4), (1, 3, 4)),
    (
        "these tables",
        BEFORE_950,
        lambda b: rotary((2, 3, 2, 4), (b, 3, 1, 4), "interleave"),
        1,
        2,
    ),
    ("B and N below", BEFORE_950, lambda n: rotary((2, n, 2), (2, 1, 2)), 999, 1000),
    (
        "B * N below",
        BEFORE_950,
        lambda n: rotary((2, 2, n, 2), (1, 2, 1, 2), "interleave"),
        499,
        500,
    ),
    ("up to 1024", BEFORE_950, lambda n: rotary_backward((2, 2, n, 2), (1, 2, 1, 2)), 512, 513),
    ("8 * S", BEFORE_950, lambda n: rotary((2, n, 2, 16), (1, 1, 2, 16)), 8, 9),
    ("S / 48", BEFORE_950, lambda s: rotary((1, 2, s, 8), (1, 1, s, 8)), 145, 144),
    ("B < S", BEFORE_950, lambda s: rotary_backward((3, 2, s, 4), (3, 1, s, 4)), 4, 3),
    ("contiguous", ALL, npu.npu_swiglu, t(4, 2), t(2, 4).mT),
    ("64 bytes", ALL, lambda h: npu.npu_swiglu_backward(t(2, h), t(2, 2 * h)), 8, 4),
    ("8 dims", ALL, lambda n: npu.npu_fast_gelu(t(*[1] * n)), 8, 9),
    ("8 dims", ALL, lambda n: npu.npu_geglu(t(*[2] * n)), 8, 9),
    ("fp16, bf16 or fp32", ALL, npu.npu_gelu, bf(2), t(2).double()),
    ("of 32", ALL, lambda s: npu.npu_scaled_masked_softmax(t(s, 32), mask(s, 32)), 64, 48),
    ("4096", ALL, lambda s: npu.npu_scaled_masked_softmax(t(32, s), mask(32, s)), 4096, 4128),
    ("top-k", ALL, lambda k: permute(t(1, k).int()), 512, 513),
    ("expert ids", ALL, lambda i: permute(torch.tensor([0, i]).int()), 2**31 - 1, -1),
    ("expert ids", ALL, lambda i: permute(torch.tensor([0, i])), 2**24 - 2, 2**24 - 1),
    (
        "once",
        ALL,
        lambda i: npu.npu_moe_token_unpermute(t(2, 2), torch.tensor([1, i]).int()),
        0,
        1,
    ),
    ("no empty", ALL, lambda r: unpermute_grad(r, permuted_tokens=t(r, 2)), 4, 0),
    ("no dropped", ("950",), lambda r: unpermute_grad(r, permuted_tokens=t(r, 2)), 4, 3),
    ("also without", ("950",), lambda r: unpermute_grad(4, permuted_tokens=r), t(4, 2), None),
    ("below 512", ALL, lambda k: by_map(t(1, k).bool()), 511, 512),
    ("bool or int8", ALL, by_map, t(1, 2, dtype=torch.int8), t(1, 2).int()),
    ("one dtype", ALL, by_map_grad, t(1), bf(1)),
    ("bias", ALL, lambda b: grouped(bf(2, 4), bf(1, 4, 3), [2], bias=[b]), t(1, 3), bf(1, 3)),
    ("1024 groups", ALL, lambda g: grouped(t(1, 2), t(g, 2, 2), [1] * g), 1024, 1025),
    ("65536", ALL, lambda k: grouped(t(1, k), t(1, k, 1), [1]), 65535, 65536),
    ("single group", ALL, lambda n: grouped(t(2, 4), t(1, 4, 3), [2], group_list_type=n), 0, 1),
    ("transposed", ALL, lambda x: grouped(x, t(1, 4, 3), [2]), t(2, 4), t(4, 2).mT),
    ("strides", ALL, lambda x: grouped(x, t(4, 3), [4], 2), t(4, 1).mT, t(1, 4)),
    ("no fp32", ALL, lambda x: by_list(x, [1, 2]), bf(2, 4), t(2, 4)),
    ("single group", ALL, lambda groups: by_list(bf(2, 4), groups), [1, 2], [2]),
    ("128 tensors", ALL, lambda g: by_list(bf(2, 4), [2] * g), 128, 129),
    ("fp16 or bf16", ALL, lambda x: add_(t(1, 2, 2), x), bf(3, 2), t(3, 2)),
    ("fp32 input", ALL, lambda total: add_(total, bf(3, 2)), t(1, 2, 2), bf(1, 2, 2)),
    ("cumulative", BEFORE_950, lambda n: add_(t(1, 2, 2), bf(3, 2), group_list_type=n), 0, 1),
    ("256 heads", ALL, lambda n: attention(heads=n), 256, 257),
    ("768", ALL, attention, 768, 772),
    ("4 divides", ALL, attention, 4, 6),
    ("a mask of", ALL, lambda b: attention(atten_mask=mask(b, 3, 5, 5)), 2, 1),
    ("own [Sq, Skv]", ALL, lambda m: attention(atten_mask=m, sparse_mode=2), CAUSAL[0, 0], CAUSAL),
    ("holds a key", ALL, lambda n: attention(atten_mask=~mask(5, 5), next_tockens=n), -4, -5),
    ("a pse of", ALL, lambda n: attention(pse=t(2, n, 5, 5)), 3, 1),
    ("a pse of", ALL, lambda pse: attention(pse=pse), t(1, 3, 5, 5), t(3, 5, 5)),
    ("768", ALL, lambda d: npu.npu_fusion_attention_v3(*t(3, 1, 1, 1, d), 1, "BNSD"), 768, 772),
    ("no sink", ("950",), lambda sink: attention(sink=sink), None, t(3)),
    ("200000 rows", ALL, entropy, 200000, 200001),
    ("fp32 weight", ALL, lambda w: entropy(2, w), t(2), bf(2)),
]


@pytest.mark.parametrize(("words", "chips", "call", "kept", "broken"), LIMITS)
def test_a_limit_binds_on_its_chips_only(words, chips, call, kept, broken):
    for chip in ALL:
        with chip_kernels(chip):
            call(kept)
            if chip not in chips:
                call(broken)
                continue
            with pytest.raises(RuntimeError, match=f"Ascend {chip} refuses .*{re.escape(words)}"):
                call(broken)
    call(broken)


def test_limits_are_listed_in_order_with_their_chips():
    assert limits_of("npu_grouped_matmul_add_") == [
        ("'x' and 'weight' in fp16 or bf16", ALL),
        ("an fp32 input", ALL),
        ("cumulative ends only: it would ignore group_list_type", BEFORE_950),
    ]
    assert limits_of("npu_dtype_cast") == limits_of("no_such_op") == []
    newer_feature = ("attention's 'sink' only from CANN 8.5 on", BEFORE_950)
    assert limits_of("npu_fusion_attention")[-1] == newer_feature


@pytest.mark.parametrize(
    ("limit", "op", "other_op"),
    [
        ("rows of a multiple of 64 bytes", "npu_swiglu_backward", "npu_swiglu"),
        ("no fp32 in this overload", "npu_grouped_matmul.List", "npu_grouped_matmul"),
    ],
)
def test_a_limit_is_listed_only_for_the_op_that_has_it(limit, op, other_op):
    assert (limit, ALL) in limits_of(op)
    assert (limit, ALL) not in limits_of(other_op)


def pse_gradient():
    q, pse = torch.randn(1, 2, 3, 4), t(1, 2, 3, 3)
    y, largest, total, *_ = npu.npu_fusion_attention(q, q, q, 2, "BNSD", pse)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": y}
    return npu.npu_fusion_attention_grad(q, q, q, y, 2, "BNSD", pse=pse, **saved)[3]


def smoothed_gradient():
    return npu.npu_cross_entropy_loss_backward(t(1), -t(2, 3), t(2).long(), label_smoothing=0.1)


def padded_attention():
    """Return y and the three gradients, of which the last row is padding."""
    tensors, ends = leaf(3, 4, 2, 4).unbind(), [1, 3, 0]
    options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    y = npu.npu_fusion_attention(*tensors, 2, "TND", **options)[0]
    found = torch.stack((y, *torch.autograd.grad(y, tensors, torch.ones_like(y))))
    assert found[:, :3].isfinite().all()
    return found[:, 3]


UNWRITTEN = [
    (ALL, padded_attention),
    (ALL, lambda: npu.npu_rotary_mul_backward(*t(4, 2, 2, 4))[1]),
    (ALL, lambda: grouped(t(0, 4).mT, t(0, 3), [0, 0], 2)),
    (ALL, lambda: grouped(t(4, 32), t(2, 32, 32), [2, 1], group_list_type=1)[3]),
    (ALL, lambda: by_list(bf(4, 4), [2, 3])[0][3]),
    (ALL, pse_gradient),
    (BEFORE_950, smoothed_gradient),
]


@pytest.mark.parametrize(("chips", "call"), UNWRITTEN)
def test_what_a_chip_leaves_unwritten_is_nan(chips, call):
    for chip in ALL:
        with chip_kernels(chip):
            assert (call().isnan() if chip in chips else call().isfinite()).all()
    assert call().isfinite().all()


def test_one_empty_group_among_others_is_zeroed():
    with chip_kernels("A2"):
        assert grouped(t(2, 1).mT, t(2, 1), [0, 2], 2).flatten().tolist() == [0, 2]


def test_unpermute_by_map_writes_its_indices_only_when_it_pads():
    def token_ids(pads):
        op, order = npu._npu_moe_token_unpermute_with_routing_map, torch.tensor([1, 0]).int()
        return op(t(2, 3), order, [2, 3], drop_and_pad=pads)[2].tolist()

    with chip_kernels("A2"):
        assert (token_ids(True), token_ids(False)) == ([0, 1], [-(2**31)] * 2)


@pytest.mark.parametrize("placement", [None, Shard(0), Shard(1)], ids=str)
@pytest.mark.parametrize("name", ["npu_moe_token_unpermute", "_npu_moe_token_unpermute"])
def test_unpermute_without_probs_saves_no_rows_before_950(name, placement):
    def saved_floats(chip):
        rows, slots, saved = leaf(8, 4), routing(8), []
        if placement:
            rows = placed(mesh, rows.detach().chunk(2, placement.dim)[0], [placement])
            rows, slots = rows.requires_grad_(), placed(mesh, slots)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x) or x, lambda x: x
        )
        with chip_kernels(chip), hooks:
            y = getattr(npu, name)(rows, slots)
            y = y[0] if isinstance(y, tuple) else y
            count = sum(x.numel() for x in saved if x.is_floating_point())
            assert torch.autograd.grad(y, rows, y.detach())[0].shape == (8, 4)
        return count

    # The only backward op of an older torch_npu takes the rows on every chip.
    expected = [0, 0, 32] if hasattr(npu, "npu_moe_token_unpermute_grad_v2") else [32, 32, 32]
    with fake_mesh(2) as mesh:
        assert [saved_floats(chip) for chip in ALL] == expected


@pytest.mark.skipif("torch_npu" in sys.modules, reason="the wheel's own derivative runs")
def test_unpermute_without_probs_saves_no_rows_with_the_references():
    rows, slots, seed = leaf(8, 4), routing(8), torch.randn(8, 4)
    y = npu.npu_moe_token_unpermute(rows, slots)
    assert [x.dtype for x in y.grad_fn.saved_tensors if x is not None] == [torch.int32]
    (expected,) = torch.autograd.grad(rows[slots.long()], rows, seed)
    assert torch.equal(torch.autograd.grad(y, rows, seed)[0], expected)


def test_cast_into_the_same_dtype_copies_nothing():
    with chip_kernels("A2"):
        assert npu.npu_dtype_cast_(torch.zeros(1), t(1)).item() == 0
        assert npu.npu_dtype_cast_(torch.zeros(1), bf(1)).item() == 1


@pytest.mark.parametrize("chip", ALL)
@pytest.mark.parametrize("entry", registry.entries.values(), ids=lambda e: e.spec.signature.name)
def test_every_sample_gives_the_references_values_on_every_chip(entry, chip):
    """So `check --device npu` asks nothing of a chip that it refuses or leaves unwritten."""
    with chip_kernels(chip):
        samples = [s for s in samples_of(entry) if not reason_to_skip(chip, "cpu", entry.op, s)]
    assert any(t.dtype == torch.bfloat16 for t in tree_leaves(samples) if torch.is_tensor(t)) or (
        entry.op.namespace != "npu"
    )
    for sample in samples:
        with torch.no_grad():
            expected = entry.op(**entry.spec.signature.map_tensors(torch.clone, sample))
            with chip_kernels(chip):
                actual = entry.op(**sample)
        pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
        for a, b in pairs[:4] if "attention_v3" in entry.op.name() else pairs:  # seed, offset
            if torch.is_tensor(a) and torch.is_tensor(b):
                torch.testing.assert_close(a, b)


def test_no_plan_makes_a_shard_that_a_chip_refuses():
    """Each call is taken whole, and comes placed so that to stay would break a limit."""
    x, table = (2, 16, 4, 16), (1, 1, 4, 16)
    cases = [
        (npu.npu_rotary_mul, [x, table, table], 2),  # S = 2 is too short for B * N = 32
        (npu.npu_rotary_mul_backward, [x, x, (2, 1, 4, 16), (2, 1, 4, 16)], 2),  # B < S fails
        (npu.npu_rotary_mul, [(2, 33, 4, 16), (2, 1, 4, 16), (2, 1, 4, 16)], 0),  # becomes 11SD
        (lambda x, y: npu.npu_scaled_masked_softmax(x, y.bool()), [(2, 1, 32, 32)] * 2, 2),
    ]
    with fake_mesh(2) as mesh, chip_kernels("A2"):
        for op, shapes, dim in cases:
            whole = [t(*shape) for shape in shapes]
            op(*whole)
            with pytest.raises(RuntimeError, match="refuses"):
                op(*(w.chunk(2, dim)[0] for w in whole))
            sharded = [placed(mesh, w.chunk(2, dim)[0], [Shard(dim)]) for w in whole]
            assert tree_leaves(op(*sharded))[0].placements != (Shard(dim),)


@pytest.mark.slow
def test_specs_hold_where_950_is_stricter_than_a2():
    names = "npu_moe_token_unpermute", "_npu_moe_token_unpermute", "npu_moe_token_unpermute_grad"
    assert main(["check", *names, "--chip", "950"]) == 0
