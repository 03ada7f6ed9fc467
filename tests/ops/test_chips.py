"""The strict kernels refuse what a chip refuses, warn of what only its manual forbids, and give NaN
where it writes nothing."""

import re
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
from support.calls import ENTRIES_WITH_RULES, is_quantised, leaf, npu, routing
from support.device_kernels import chip_kernels, stand_in_kernels
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import registry
from npu_sharding._stand_in.strict import reason_to_skip, reason_to_skip_op
from npu_sharding._tools.cli.commands import main
from npu_sharding._tools.prove.communication import alone
from npu_sharding._tools.prove.samples import samples_of
from npu_sharding.op_specs._chips import limits_of

ALL, BEFORE_950 = ("A2", "A3", "950"), ("A2", "A3")
TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX_TEMPLATE = torch.cat((TEMPLATE, (torch.arange(2048) >= 1024).expand(1024, -1)))
BF16, FP16 = torch.bfloat16, torch.float16


def t(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def bf(*shape):
    return t(*shape, dtype=torch.bfloat16)


def rotary(x, table, mode="half", **options):
    return npu.npu_rotary_mul(t(*x), t(*table), t(*table), mode, **options)


def rotary_backward(x, table, mode="half"):
    cos = t(*table).requires_grad_()
    return npu.npu_rotary_mul_backward(t(*x), t(*x), cos, cos, mode)


def grouped(x, weight, groups, kind=0, **options):
    groups = torch.tensor(groups)
    return npu.npu_grouped_matmul(
        [x], [weight], group_list=groups, split_item=2, group_type=kind, **options
    )[0]


def add_(total, x, groups=(3,), **options):
    return npu.npu_grouped_matmul_add_(total, x, x, torch.tensor(groups), **options)


def by_list(x, groups):
    weights = [x.new_ones(4, 3)] * len(groups)
    return npu.npu_grouped_matmul([x], weights, group_list=groups, split_item=2)


def attention(width=4, heads=3, **options):
    q = t(2, heads, 5, width)
    return npu.npu_fusion_attention(q, q, q, heads, "BNSD", **options)


def packed(query_ends, key_ends, **options):
    q, k = t(query_ends[-1], 1, 4), t(key_ends[-1], 1, 4)
    ends = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
    return npu.npu_fusion_attention(q, k, k, 1, "TND", **ends, **options)


def banded(queries, keys, mode, before, after):
    """One packed document, with a mask that agrees with its window."""
    given = TEMPLATE if mode >= 4 else ~mask(queries, keys)
    window = {"sparse_mode": mode, "pre_tockens": before, "next_tockens": after}
    return packed([queries], [keys], atten_mask=given, **window)


def prefixed(prefix, mode=6, given=PREFIX_TEMPLATE):
    """Sequences of 2 queries and 3 keys."""
    q, k = t(len(prefix), 2, 4), t(len(prefix), 3, 4)
    return npu.npu_fusion_attention(
        q, k, k, 1, "BSH", atten_mask=given, sparse_mode=mode, prefix=prefix
    )


def packed_alibi(ends, **options):
    options = {"sparse_mode": 2, "pse": t(1, 1, 1024, 2)} | options
    return packed(ends, ends, atten_mask=TEMPLATE, **options)


def attention_v3(use_v3):
    op = npu.npu_fusion_attention_v3 if use_v3 else npu.npu_fusion_attention
    return op(*t(3, 1, 1, 1, 4), 1, "BNSD")


def softmax(shape, mask_shape=None):
    return npu.npu_scaled_masked_softmax(t(*shape), mask(*(mask_shape or shape)))


def softmax_backward(shape, mask_shape):
    return npu.npu_scaled_masked_softmax_backward(t(*shape), t(*shape), mask(*mask_shape), 1, False)


def unpermute(*indices):
    return npu.npu_moe_token_unpermute(t(len(indices), 2), torch.tensor(indices).int())


def permute(ids):
    return npu.npu_moe_token_permute(t(len(ids), 2), ids)


def by_map(chosen):
    return npu.npu_moe_token_permute_with_routing_map(
        t(1, 2), chosen, num_out_tokens=chosen.numel()
    )


def by_map_with_probs(dtype):
    return npu.npu_moe_token_permute_with_routing_map(
        t(1, 2, dtype=dtype), ~mask(1, 1), probs=t(1, 1)
    )


def by_map_grad(dtype):
    routed = routing(1), ~mask(1, 1), 1, 1, False
    return npu.npu_moe_token_permute_with_routing_map_grad(t(1, 2, dtype=dtype), t(1), *routed)


def back_by_map_grad(dtype):
    rows = t(1, 2, dtype=dtype)
    return npu.npu_moe_token_unpermute_with_routing_map_grad(
        rows, routing(1), routing(1), ~mask(1, 1), rows, t(1, 1), False, [1, 2]
    )


def mask(*shape):
    return torch.zeros(shape, dtype=torch.bool)


def entropy(rows, weight=None):
    return npu.npu_cross_entropy_loss(t(rows, 2), t(rows, dtype=torch.int64), weight)


def unpermute_grad(rows, **options):
    return npu.npu_moe_token_unpermute_grad_v2(t(4, 2), routing(4), rows, torch.float32, **options)


def unpermute_grad_of(indices, probs=None):
    rows = t(len(indices), 2)
    grad = rows if probs is None else t(len(probs), 2)
    return npu.npu_moe_token_unpermute_grad(rows, grad, torch.as_tensor(indices).int(), probs)


@contextmanager
def caught_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


#: The limit's words, the chips whose code has it, a call, a value that keeps it, and one that
#: breaks it.
REFUSALS = [
    ("1 to 8 dims", ALL, lambda n: npu.npu_rms_norm(t(*[1] * n), t(1)), 8, 9),
    ("fp16, bf16 or fp32", ALL, lambda x: npu.npu_swiglu(x), t(2), t(2).double()),
    ("or in fp32", ALL, lambda g: npu.npu_rms_norm(bf(2, 4), g), t(4), t(4).half()),
    ("input's dtype", BEFORE_950, lambda g: npu.npu_gemma_rms_norm(bf(2, 4), g), bf(4), t(4)),
    ("input's dtype", ALL, lambda g: npu.npu_gemma_rms_norm(bf(2, 4), g), bf(4), t(4).half()),
    ("input's dtype", ALL, lambda g: npu.npu_add_rms_norm(bf(4), bf(4), g), bf(4), t(4)),
    ("3 to 4 dims", ALL, lambda s: rotary(s, s), (2, 2, 4), (2, 4)),
    ("the modes", BEFORE_950, lambda m: rotary((2, 2, 4), (2, 1, 4), m), "interleave", "quarter"),
    ("at most 896", BEFORE_950, lambda d: rotary((1, 1, d), (1, 1, d)), 896, 898),
    ("last dim", ALL, lambda d: rotary((1, 1, d), (1, 1, d)), 894, 1026),
    ("'rotate'", ("950",), lambda m: rotary((1, 1, 4), (1, 1, 4), rotate=m), None, t(4, 4)),
    ("these tables", BEFORE_950, lambda n: rotary((2, 2, 3, 4), (1, 2, n, 4)), 1, 3),
    ("these tables", BEFORE_950, lambda b: rotary((2, 3, 2, 4), (b, 3, 1, 4), "interleave"), 1, 2),
    ("these tables", BEFORE_950, lambda s: rotary((2, 3, 4), (s, 3, 4), "interleave"), 1, 2),
    ("these tables", BEFORE_950, lambda s: rotary_backward((2, 2, 2, 4), (1, s, 1, 4)), 2, 1),
    (
        "B * N below",
        BEFORE_950,
        lambda n: rotary_backward((2, 2, n, 2), (1, 2, 1, 2), "interleave"),
        499,
        500,
    ),
    ("8 * S", BEFORE_950, lambda n: rotary((2, n, 2, 16), (1, 1, 2, 16)), 8, 9),
    ("S / 48", BEFORE_950, lambda s: rotary((2, 2, s, 8), (1, 1, s, 8)), 337, 336),
    ("B < S", BEFORE_950, lambda s: rotary_backward((3, 2, s, 4), (3, 1, s, 4)), 4, 3),
    ("8 dims", ALL, lambda n: npu.npu_fast_gelu(t(*[1] * n)), 8, 9),
    ("8 dims", ALL, lambda n: npu.npu_geglu(t(*[2] * n)), 8, 9),
    ("fp16, bf16 or fp32", ALL, npu.npu_gelu, bf(2), t(2).double()),
    ("4-D mask", ("950",), lambda s: softmax((2, 2, 32, 32), (2, 1, s, 32)), 32, 1),
    ("4-D mask", ("950",), lambda s: softmax((2, 2, 32, 32), s), (1, 1, 32, 32), (32, 32)),
    ("4-D mask", ("950",), lambda s: softmax_backward((2, 2, 32, 32), (2, 1, s, 32)), 32, 1),
    ("8192", ("950",), lambda n: softmax((1, 1, 1, n)), 8192, 8193),
    ("top-k", BEFORE_950, lambda k: permute(t(1, k).int()), 512, 513),
    ("top-k", BEFORE_950, lambda k: unpermute_grad_of(range(k), t(1, k)), 512, 513),
    ("negative index", ALL, lambda i: unpermute(1, i), 0, -1),
    ("no empty", BEFORE_950, lambda n: unpermute_grad_of(range(n)), 1, 0),
    ("no dropped", ("950",), lambda r: unpermute_grad(r, permuted_tokens=t(r, 2)), 4, 3),
    ("also without", ("950",), lambda r: unpermute_grad(4, permuted_tokens=r), t(4, 2), None),
    ("at most 512", ALL, lambda k: by_map(t(1, k).bool()), 512, 513),
    ("bool or int8", ALL, by_map, t(1, 2, dtype=torch.int8), t(1, 2).int()),
    ("fp32 beside bf16", ALL, by_map_with_probs, BF16, FP16),
    ("fp32 beside bf16", ALL, by_map_grad, BF16, FP16),
    ("fp32 beside bf16", ALL, back_by_map_grad, BF16, FP16),
    ("bias", ALL, lambda b: grouped(bf(2, 4), bf(1, 4, 3), [2], bias=[b]), t(1, 3), bf(1, 3)),
    ("1024 groups", ALL, lambda g: grouped(t(1, 2), t(g, 2, 2), [1] * g), 1024, 1025),
    ("65536", ALL, lambda k: grouped(t(1, k), t(1, k, 1), [1]), 65535, 65536),
    ("transposed", ALL, lambda x: grouped(x, t(1, 4, 3), [2]), t(2, 4), t(4, 2).mT),
    ("'weight' for", ALL, lambda w: grouped(t(4, 2).mT, w, [4], 2), t(4, 3), t(3, 4).mT),
    ("strides", ALL, lambda x: grouped(x, t(4, 3), [4], 2), t(4, 1).mT, t(1, 4)),
    ("no fp32", ALL, lambda x: by_list(x, [1, 2]), bf(2, 4), t(2, 4)),
    ("128 tensors", ALL, lambda g: by_list(bf(2, 4), [2] * g), 128, 129),
    ("fp16 or bf16", ALL, lambda x: add_(t(1, 2, 2), x), bf(3, 2), t(3, 2)),
    ("fp32 input", ALL, lambda total: add_(total, bf(3, 2)), t(1, 2, 2), bf(1, 2, 2)),
    (
        "cumulative",
        BEFORE_950,
        lambda g: add_(t(len(g), 2, 2), bf(3, 2), g, group_list_type=1),
        [3],
        [1, 2],
    ),
    ("768", ALL, attention, 768, 772),
    ("a mask of", ALL, lambda b: attention(atten_mask=mask(b, 3, 5, 5)), 2, 1),
    (
        "own [Sq, Skv]",
        ALL,
        lambda m: attention(atten_mask=m, sparse_mode=2),
        TEMPLATE,
        TEMPLATE[None, None],
    ),
    ("holds a key", ALL, lambda n: attention(atten_mask=~mask(5, 5), next_tockens=n), -4, -5),
    (
        "holds a key",
        ALL,
        lambda n: attention(atten_mask=TEMPLATE, sparse_mode=4, pre_tockens=n, next_tockens=1),
        -1,
        -2,
    ),
    ("longest documents", ALL, lambda n: packed([2, 5], [2, 5], atten_mask=mask(n, n)), 3, 4),
    (
        "more queries than keys",
        ALL,
        lambda n: packed([2, 5], [2, n], atten_mask=TEMPLATE, sparse_mode=3),
        5,
        4,
    ),
    ("a window in TND", ALL, lambda n: banded(3, 3, 0, 3, n), 0, -1),
    ("a window in TND", ALL, lambda n: banded(4, 2, 0, n, 0), 2, 1),
    ("a window in TND", ALL, lambda n: banded(3, 3, 4, n, 2), 0, -1),
    ("a window in TND", ALL, lambda n: banded(4, 2, 4, 1, n), 2, 1),
    ("for the last document", ALL, lambda n: banded(2, 4, 7, n, 0), 4, 3),
    ("for the last document", ALL, lambda n: banded(2, 4, 7, 4, n), 0, 1),
    ("for the last document", ALL, lambda n: banded(2, 4, 7, 4, n), -2, -3),
    ("the first in", ALL, lambda n: banded(2, 4, 8, n, 1), 4, 3),
    ("the first in", ALL, lambda n: banded(4, 2, 8, 2, n), 2, 1),
    (
        "more queries than keys",
        ALL,
        lambda n: packed([2, 4], [n, 5], atten_mask=TEMPLATE, sparse_mode=7, next_tockens=0),
        2,
        1,
    ),
    ("a prefix in sparse_mode 6", ALL, prefixed, [1, 3], [0, 3]),
    ("a prefix in sparse_mode 6", ALL, prefixed, [1, 3], [1, 4]),
    ("in sparse_mode 5 of", ALL, lambda b: prefixed([3, 3], 5, mask(b, 1, 2, 3)), 2, 1),
    ("softmax_layout", ALL, lambda text: attention(softmax_layout=text), "", "TND"),
    ("only in TND", ALL, lambda e: attention(actual_seq_qlen=e, actual_seq_kvlen=e), [], [5, 10]),
    ("a pse of", ALL, lambda n: attention(pse=t(2, n, 5, 5)), 3, 1),
    ("a pse of", ALL, lambda pse: attention(pse=pse), t(1, 3, 5, 5), t(3, 5, 5)),
    ("use npu_fusion_attention", ("950",), attention_v3, False, True),
    ("no sink", ("950",), lambda sink: attention(sink=sink), None, t(3)),
    ("fp32 weight", ALL, lambda w: entropy(2, w), t(2), bf(2)),
]


@pytest.mark.parametrize(("words", "chips", "call", "kept", "broken"), REFUSALS)
def test_a_limit_of_the_code_raises_on_its_chips_only(words, chips, call, kept, broken):
    for chip in ALL:
        with stand_in_kernels(chip), caught_warnings():
            call(kept)
            if chip not in chips:
                call(broken)
                continue
            with pytest.raises(RuntimeError, match=f"Ascend {chip} refuses .*{re.escape(words)}"):
                call(broken)
    if words != "negative index":  # the reference refuses that too
        call(broken)


#: As `REFUSALS`, for the limits that only a manual has.
WARNINGS = [
    ("2 dims or more", ALL, lambda s: npu.npu_rms_norm(t(*s), t(4)), (1, 4), (4,)),
    ("no empty", ALL, lambda n: npu.npu_add_rms_norm(t(n, 4), t(n, 4), t(4)), 1, 0),
    ("no empty", ALL, lambda n: rotary((n, 2, 4), (n, 1, 4)), 1, 0),
    ("below 896", BEFORE_950, lambda d: rotary((1, 1, d), (1, 1, d)), 894, 896),
    ("111D", BEFORE_950, lambda b: rotary((b, 2, 2, 4), (1, 1, 1, 4)), 1, 2),
    ("B and N below", BEFORE_950, lambda n: rotary((2, n, 2), (2, 1, 2)), 999, 1000),
    (
        "B * N below",
        BEFORE_950,
        lambda n: rotary((2, 2, n, 2), (1, 2, 1, 2), "interleave"),
        499,
        500,
    ),
    ("up to 1024", BEFORE_950, lambda n: rotary_backward((2, 2, n, 2), (1, 2, 1, 2)), 512, 513),
    ("8 * S", BEFORE_950, lambda n: rotary((1, n, 2, 16), (1, 1, 2, 16)), 16, 17),
    ("S / 48", BEFORE_950, lambda s: rotary((1, 2, s, 8), (1, 1, s, 8)), 145, 144),
    ("contiguous", ALL, npu.npu_swiglu, t(4, 2), t(2, 4).mT),
    ("no empty", ALL, npu.npu_swiglu, t(1, 2), t(0, 2)),
    ("8 dims", ALL, lambda n: npu.npu_swiglu(t(*[2] * n)), 8, 9),
    ("64 bytes", ALL, lambda h: npu.npu_swiglu_backward(t(2, h), t(2, 2 * h)), 8, 4),
    ("of 32", ALL, lambda s: softmax((1, 1, s, 32)), 64, 48),
    ("of 32", ALL, lambda s: softmax_backward((1, 1, 32, s), (1, 1, 32, s)), 64, 7),
    ("4096", ALL, lambda s: softmax((1, 1, 32, s)), 4096, 4128),
    ("no empty", ALL, lambda b: softmax((b, 1, 32, 32)), 1, 0),
    ("no empty", ALL, lambda h: npu.npu_moe_token_permute(t(2, h), routing(2)), 1, 0),
    ("expert ids", ALL, lambda i: permute(torch.tensor([0, i]).int()), 2**31 - 1, -1),
    ("expert ids", ALL, lambda i: permute(torch.tensor([0, i])), 2**24 - 2, 2**24 - 1),
    ("once", ALL, lambda i: unpermute(1, i), 0, 1),
    ("no empty", ALL, lambda indices: unpermute(*indices), [0], []),
    ("top-k", ALL, lambda k: npu.npu_moe_token_unpermute(t(k, 2), routing(k), t(1, k)), 512, 513),
    ("below 512", ALL, lambda k: by_map(t(1, k).bool()), 511, 512),
    ("single group", ALL, lambda n: grouped(t(2, 4), t(1, 4, 3), [2], group_list_type=n), 0, 1),
    ("single group", ALL, lambda groups: by_list(bf(2, 4), groups), [1, 2], [2]),
    ("256 heads", ALL, lambda n: attention(heads=n), 256, 257),
    ("4 divides", ALL, attention, 4, 6),
    ("no empty", ALL, lambda b: npu.npu_fusion_attention(*t(3, b, 1, 2, 4), 1, "BNSD"), 1, 0),
    ("no empty", ALL, lambda s: npu.npu_fusion_attention(*t(3, 1, 1, s, 4), 1, "BNSD"), 1, 0),
    ("[1, N, 1, Skv]", ALL, lambda b: attention(pse=t(b, 3, 1, 5)), 2, 1),
    ("2-D mask", ALL, lambda s: packed([2, 5], [2, 5], atten_mask=mask(*s)), (3, 3), (1, 1, 3, 3)),
    ("a prefix in sparse_mode 5", ALL, lambda n: prefixed([n], 5, mask(2, 3)), 3, 4),
    ("32 sequences", ALL, lambda b: prefixed([1] * b), 32, 33),
    ("no pse in", ALL, lambda n: packed_alibi([2], sparse_mode=n, next_tockens=0), 3, 7),
    ("without queries", ALL, packed_alibi, [2, 4], [2, 2, 4]),
    ("200000 rows", ALL, entropy, 200000, 200001),
    ("no empty", ALL, entropy, 1, 0),
]


@pytest.mark.parametrize(("words", "chips", "call", "kept", "broken"), WARNINGS)
def test_a_limit_of_the_manual_warns_once_and_runs(words, chips, call, kept, broken):
    expected = tree_leaves(call(broken))[0]
    for chip in ALL:
        with stand_in_kernels(chip), caught_warnings() as caught:
            call(kept)
            assert not caught
            for _ in range(2):
                torch.testing.assert_close(tree_leaves(call(broken))[0], expected, equal_nan=True)
        assert len(caught) == (1 if chip in chips else 0)
        if chip in chips:
            text = f"Ascend {chip} may run this call, but its manual .*{re.escape(words)}"
            assert re.search(text, str(caught[0].message))
            with chip_kernels(chip), pytest.raises(RuntimeError, match=text):
                call(broken)


def test_each_op_and_each_limit_has_its_own_warning():
    with stand_in_kernels("A2"), caught_warnings() as caught:
        attention(heads=257, width=6)
        npu.npu_swiglu(t(0, 2))
        entropy(0)
    assert len(caught) == 4


def test_a_refusal_comes_before_any_warning():
    refused = pytest.raises(RuntimeError, match="768")
    with stand_in_kernels("A2"), caught_warnings() as caught, refused:
        attention(heads=257, width=772)
    assert not caught


def test_on_dtensors_a_limit_of_the_manual_warns_and_runs():
    with fake_mesh(2) as mesh, stand_in_kernels("A2"):
        q = placed(mesh, torch.arange(257.0).view(1, 257, 1, 1).repeat(1, 1, 1, 4), [Shard(0)])
        with pytest.warns(UserWarning, match="256 heads"):
            y = npu.npu_fusion_attention(q, q, q, 257, "BNSD")[0]
    assert torch.equal(y.to_local(), q.to_local())  # a single key has all the weight


def test_check_fails_a_spec_whose_shard_breaks_only_the_manual(capsys):
    """The spec is softmax's own without its `where=`, so it splits 32 rows."""
    sample = torch.randn(1, 1, 32, 32), torch.rand(1, 1, 32, 32) < 0.3
    pattern = "x: *b t, mask: *#b #t -> y: *b t"
    npu_sharding.spec(npu.npu_scaled_masked_softmax, pattern, split="b", samples=lambda: [sample])
    assert main(["check", "npu_scaled_masked_softmax"]) == 0
    with stand_in_kernels("A2"):
        with pytest.warns(UserWarning, match="of 32"):
            softmax((1, 1, 16, 32))  # that the process has warned already must not hide it
        assert main(["check", "npu_scaled_masked_softmax", "--chip", "A2"]) == 1
    assert re.search("a rank raises .* its manual .* multiples of 32", capsys.readouterr().out)


def test_a_shard_may_break_only_those_limits_of_the_manual_that_the_whole_call_breaks():
    """1000 heads are too many already. Half of the sequence would also be too short for them."""
    x, table = t(1, 1000, 64, 16), t(1, 1, 64, 16)
    with fake_mesh(2) as mesh, stand_in_kernels("A2"), caught_warnings() as caught:
        y = npu.npu_rotary_mul(*(placed(mesh, w, [Shard(2)]) for w in (x, table, table)))
    assert y.placements != (Shard(2),)
    assert not [warning for warning in caught if "8 * S" in str(warning.message)]


@pytest.mark.parametrize("chip", ALL)
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize("heads", [1, 3])
def test_3d_rotary_takes_tables_that_all_tokens_share(heads, mode, chip):
    x, (cos, sin) = leaf(5, 3, 2), torch.randn(2, 1, heads, 2)
    expected = x * cos + torch.stack((-x[..., 1], x[..., 0]), 2) * sin
    with chip_kernels(chip):
        y = npu.npu_rotary_mul(x, cos, sin, mode)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))


@pytest.mark.parametrize("chip", ALL)
@pytest.mark.parametrize("shape", [(0,), (0, 2)])
def test_a_permute_of_no_tokens_runs_forward_and_backward(shape, chip):
    tokens = leaf(0, 4)
    with chip_kernels(chip):
        rows, indices = npu.npu_moe_token_permute(tokens, torch.zeros(shape, dtype=torch.int64))
        (grad,) = torch.autograd.grad(rows.sum(), tokens)
    assert (rows.shape, indices.shape, grad.shape) == ((0, 4), (0,), (0, 4))


def test_unpermute_backward_refuses_indices_that_repeat():
    with stand_in_kernels("A2"), pytest.raises(RuntimeError, match="wrong gradient"):
        unpermute_grad_of([1, 1])


def test_attention_v3_refuses_every_call_on_950_and_check_knows_why():
    ops = npu.npu_fusion_attention_v3.default, npu.npu_fusion_attention_grad_v3.default
    for op in ops:
        for sample in samples_of(registry.entries[op]):
            assert reason_to_skip("950", "cpu", op, sample) == "the op needs Ascend A2 or A3."
            with stand_in_kernels("950"), pytest.raises(RuntimeError, match="no call of this op"):
                op(**sample)


def test_check_skips_the_ops_that_950_lacks(capsys):
    v3_ops = "npu_fusion_attention_v3", "npu_fusion_attention_grad_v3"
    assert main(["check", *v3_ops, "npu_gelu", "--chip", "950"]) == 0
    out = capsys.readouterr().out
    assert "npu::npu_fusion_attention_v3: skipped: the op needs Ascend A2 or A3." in out
    assert "1 of 1 specs hold" in out
    assert main(["check", *v3_ops, "--chip", "950"]) == 1  # nothing was checked


def test_attention_ignores_what_the_chip_ignores():
    q = torch.randn(1, 2, 3, 4, requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=1)
    ignored = {"padding_mask": ~mask(1, 3), "prefix": [1], "actual_seq_qlen": [1]}
    with stand_in_kernels("A2"), caught_warnings() as caught:
        y = npu.npu_fusion_attention(q, q, q, 2, "BNSD", **ignored)[0]
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), q) for z in (y, expected)))
    torch.testing.assert_close(y, expected)
    assert "no padding_mask" in str(caught[0].message)


@pytest.mark.parametrize("mode", [2, 3, 4])
def test_an_inverted_template_warns_and_gives_nan(mode):
    q = leaf(1, 2, 3, 4)
    with stand_in_kernels("A2"), caught_warnings() as caught:
        y = npu.npu_fusion_attention(q, q, q, 2, "BNSD", atten_mask=~TEMPLATE, sparse_mode=mode)[0]
        (grad,) = torch.autograd.grad(y.sum(), q)
    assert "True above the diagonal" in str(caught[0].message)
    assert y.isnan().all()
    assert grad.isnan().all()


@pytest.mark.parametrize(
    ("rows", "words"), [(slice(2048), "above the diagonal"), (slice(2048, None), "right half")]
)
def test_a_wrong_prefix_template_warns_and_gives_nan(rows, words):
    template = PREFIX_TEMPLATE.clone()
    template[rows].logical_not_()
    with stand_in_kernels("A2"), caught_warnings() as caught:
        assert prefixed([2], given=template)[0].isnan().all()
    assert words in str(caught[0].message)


def test_a_pse_for_packed_documents_must_be_compressed_alibi():
    with chip_kernels("A2"):
        with pytest.raises(RuntimeError, match=r"refuses .* a pse in TND of"):
            packed_alibi([2], pse=t(1, 1, 2, 2))
        with pytest.raises(RuntimeError, match=r"refuses .* only in causal attention"):
            packed_alibi([2], sparse_mode=4, next_tockens=1)


def test_a_mask_over_all_packed_documents_is_refused_with_and_without_a_chip():
    with pytest.raises(ValueError, match=r"over all documents.*Pass one of \[3, 3\]"):
        packed([2, 5], [2, 5], atten_mask=mask(5, 5))
    for chip in ALL:
        with stand_in_kernels(chip), pytest.raises(RuntimeError, match="longest documents"):
            packed([2, 5], [2, 5], atten_mask=mask(5, 5))


def test_limits_are_listed_in_order_with_their_chips():
    assert limits_of("npu_grouped_matmul_add_") == [
        ("'x' and 'weight' in fp16 or bf16", ALL, False),
        ("an fp32 input", ALL, False),
        ("cumulative ends only: it would ignore group_list_type", BEFORE_950, False),
    ]
    assert limits_of("npu_dtype_cast") == limits_of("no_such_op") == []
    newer_feature = ("attention's 'sink' only from CANN 8.5 on", BEFORE_950, False)
    assert limits_of("npu_fusion_attention")[-1] == newer_feature


@pytest.mark.parametrize(
    ("limit", "manual_only", "op", "other_op"),
    [
        ("rows of a multiple of 64 bytes", True, "npu_swiglu_backward", "npu_swiglu"),
        ("no fp32 in this overload", False, "npu_grouped_matmul.List", "npu_grouped_matmul"),
    ],
)
def test_a_limit_is_listed_only_for_the_op_that_has_it(limit, manual_only, op, other_op):
    assert (limit, ALL, manual_only) in limits_of(op)
    assert limit not in [listed.text for listed in limits_of(other_op)]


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
@pytest.mark.parametrize("entry", ENTRIES_WITH_RULES, ids=lambda e: e.spec.signature.name)
def test_every_sample_gives_the_references_values_on_every_chip(entry, chip):
    """So `check --device npu` asks nothing of a chip that it refuses or leaves unwritten."""
    if reason_to_skip_op(chip, "cpu", entry.op):
        pytest.skip("the chip lacks this op")
    with chip_kernels(chip):
        samples = [s for s in samples_of(entry) if not reason_to_skip(chip, "cpu", entry.op, s)]
    tensors = [t for t in tree_leaves(samples) if torch.is_tensor(t)]
    has_trainers_dtype = is_quantised(tensors) or any(t.dtype == torch.bfloat16 for t in tensors)
    # An optimizer's state is fp32, and by their manual A2 and A3 transpose no bf16.
    assert has_trainers_dtype or re.search("^npu_sharding|adam_w|confusion", entry.op.name())
    for sample in samples:
        with torch.no_grad(), alone():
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
            with pytest.raises(RuntimeError, match="Ascend A2"):
                op(*(w.chunk(2, dim)[0] for w in whole))
            sharded = [placed(mesh, w.chunk(2, dim)[0], [Shard(dim)]) for w in whole]
            assert tree_leaves(op(*sharded))[0].placements != (Shard(dim),)


@pytest.mark.slow
def test_specs_hold_where_950_is_stricter_than_a2():
    names = "npu_moe_token_unpermute", "_npu_moe_token_unpermute", "npu_moe_token_unpermute_grad"
    assert main(["check", *names, "--chip", "950"]) == 0
