"""The reference of fused attention against scaled_dot_product_attention."""

import re
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from support.attention_layouts import LAYOUTS, TEMPLATE
from support.calls import leaf, npu
from support.device_kernels import chip_kernels
from torch.testing import assert_close

from npu_sharding._adapter import registry

SEEN = torch.ones(3, 5, dtype=torch.bool)
MODES = {
    "full": ({"sparse_mode": 2}, SEEN),
    "given": ({"atten_mask": ~SEEN.triu(1)}, SEEN.triu(1)),
    "top left": ({"atten_mask": TEMPLATE, "sparse_mode": 2}, SEEN.tril()),
    "bottom right": ({"atten_mask": TEMPLATE, "sparse_mode": 3}, SEEN.tril(2)),
    "band": (
        {"atten_mask": TEMPLATE, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
        SEEN.tril(2).triu(1),
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_gradients(layout, mode):
    tensors, (options, seen) = (leaf(2, 4, 3, 6), leaf(2, 2, 5, 6), leaf(2, 2, 5, 4)), MODES[mode]
    if layout == "TND":
        options = options | {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]}
    y, *_, count = npu.npu_fusion_attention(
        *map(LAYOUTS[layout], tensors), 4, layout, scale=0.3, **options
    )
    expected = LAYOUTS[layout](
        F.scaled_dot_product_attention(*tensors, seen, scale=0.3, enable_gqa=True)
    )
    seed = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, tensors, seed) for t in (y, expected)))
    assert count == 2 * 4 * 3 * 5


def test_pse_sink_and_statistics():
    tensors = q, k, v, pse, sink = (
        leaf(2, 3, 4, 5),
        leaf(2, 3, 6, 5),
        leaf(2, 3, 6, 5),
        leaf(1, 3, 4, 6),
        leaf(3),
    )
    y, largest, total, *_ = npu.npu_fusion_attention(q, k, v, 3, "BNSD", pse, scale=0.5, sink=sink)
    logits = torch.cat(((q @ k.mT + pse) * 0.5, sink.view(3, 1, 1).expand(2, 3, 4, 1)), 3)
    expected = logits.softmax(3)[..., :6] @ v
    assert_close(y, expected)
    assert_close(largest + total.log(), logits.logsumexp(3, True).expand(2, 3, 4, 8))
    assert_close(
        *(torch.autograd.grad(t.square().sum(), tensors) for t in (y, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("layout", "memory"), [("", [1, 3, 2, 4, 5, 6]), ("TND", [1, 2, 3, 4, 5, 6])]
)
def test_tnd_statistics_lie_head_by_head_within_each_sequence(layout, memory):
    q, ends = (
        torch.arange(1.0, 7).view(3, 2, 1),
        {"actual_seq_qlen": [2, 3], "actual_seq_kvlen": [2, 3]},
    )
    largest = npu.npu_fusion_attention(
        q, torch.ones(3, 2, 1), q, 2, "TND", softmax_layout=layout, **ends
    )[1]
    assert largest[..., 0].flatten().tolist() == memory


def test_row_with_every_key_masked_gives_zeros():
    q = leaf(1, 2, 4)
    y = npu.npu_fusion_attention(
        q, q, q, 1, "BSH", atten_mask=torch.tensor([[True, True], [False, False]])
    )[0]
    assert y[0, 0].tolist() == [0] * 4
    assert torch.autograd.grad(y.sum(), q)[0].isfinite().all()


def test_rows_after_the_last_document_give_zeros_and_get_no_gradient():
    def attend(rows, ends):
        options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "sink": sink}
        y = npu.npu_fusion_attention(*x[:, :rows], 2, "TND", **options)[0]
        return y, *torch.autograd.grad(y.sum(), (x, sink))

    x, sink = leaf(3, 16, 2, 4), leaf(2)
    x.data[:, 13:] = torch.nan
    (y, *grads), (expected, *expected_grads) = attend(16, [5, 13, 0]), attend(13, [5, 13])
    assert_close((y, grads), (F.pad(expected, (0, 0, 0, 0, 0, 3)), expected_grads))
    with pytest.raises(ValueError, match="close both lists with a 0"):
        attend(16, [5, 13])


def drawn(*rows):
    """A mask from rows such as "xx..", in which x is a key that the query sees."""
    return torch.tensor([[key == "x" for key in row] for row in rows])


def assert_same_with_gradients(y, expected, tensors, **tolerance):
    assert_close(y, expected, **tolerance)
    seed = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(t, tensors, seed) for t in (y, expected)), **tolerance)


PREFIX_TEMPLATE = torch.cat((TEMPLATE, (torch.arange(2048) >= 1024).expand(1024, -1)))
PREFIXES_OF_4_AND_2 = torch.stack(
    (drawn("xxxx.", "xxxx.", "xxxx.", "xxxxx"), drawn("xx...", "xxx..", "xxxx.", "xxxxx"))
).unsqueeze(1)


@pytest.mark.parametrize("chip", [None, "A2"])
@pytest.mark.parametrize(("mode", "mask"), [(5, ~PREFIXES_OF_4_AND_2), (6, PREFIX_TEMPLATE)])
def test_every_query_sees_its_sequences_prefix(chip, mode, mask):
    tensors = leaf(2, 2, 4, 4), leaf(2, 1, 5, 4), leaf(2, 1, 5, 4)
    expected = F.scaled_dot_product_attention(
        *tensors, PREFIXES_OF_4_AND_2, scale=1, enable_gqa=True
    )
    options = {"atten_mask": mask, "sparse_mode": mode, "prefix": [4, 2]}
    with chip_kernels(chip) if chip else nullcontext():
        y = npu.npu_fusion_attention(*tensors, 2, "BNSD", **options)[0]
        assert_same_with_gradients(y, expected, tensors)


def test_a_mask_that_shows_more_than_the_prefix_raises():
    q, k = torch.ones(2, 4, 4), torch.ones(2, 5, 4)
    options = {"atten_mask": ~PREFIXES_OF_4_AND_2, "sparse_mode": 5, "prefix": [3, 2]}
    with pytest.raises(ValueError, match="in neither 'prefix' nor"):
        npu.npu_fusion_attention(q, k, k, 1, "BSH", **options)


#: The options, the ends of the queries and of the keys, and what each document's queries see.
PACKED_MODES = {
    "prefix": (
        {"atten_mask": PREFIX_TEMPLATE, "sparse_mode": 6, "prefix": [2, 0, 3, 0]},
        [3, 3, 6, 0],
        [3, 3, 7, 0],
        [drawn("xx.", "xx.", "xxx"), drawn("xxx.", "xxx.", "xxxx")],
    ),
    "the last document goes on": (
        {"atten_mask": TEMPLATE, "sparse_mode": 7, "pre_tockens": 5, "next_tockens": -2},
        [2, 4, 4],
        [3, 8, 8],
        [drawn("xx.", "xxx"), drawn("xx...", "xxx..")],
    ),
    "the first document began earlier": (
        {"atten_mask": TEMPLATE, "sparse_mode": 8, "pre_tockens": 5, "next_tockens": -1},
        [0, 2, 4],
        [0, 5, 8],
        [drawn("xxx..", "xxxx."), drawn("x..", "xx.")],
    ),
}


@pytest.mark.parametrize("is_v3", [False, True])
@pytest.mark.parametrize("mode", PACKED_MODES)
def test_modes_6_to_8_on_packed_documents(mode, is_v3):
    options, query_ends, key_ends, seen = PACKED_MODES[mode]
    seen = torch.block_diag(*seen)
    tensors = leaf(len(seen), 2, 4), leaf(seen.shape[1], 2, 4), leaf(seen.shape[1], 2, 4)
    expected = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in tensors), seen, scale=1)
    op, ends = npu.npu_fusion_attention, list
    if is_v3:
        op, ends = npu.npu_fusion_attention_v3, torch.tensor
    options = options | {"actual_seq_qlen": ends(query_ends), "actual_seq_kvlen": ends(key_ends)}
    with chip_kernels("A2"):
        y = op(*tensors, 2, "TND", **options)[0]
        assert_same_with_gradients(y, expected.transpose(0, 1), tensors)


@pytest.mark.parametrize(
    ("layout", "options", "words"),
    [
        ("TND", {"sparse_mode": 5}, "Use 6"),
        ("BSH", {"sparse_mode": 7}, "only TND"),
        ("BSH", {"sparse_mode": 6, "prefix": [1]}, "each of the 2 sequences"),
        ("BSH", {"sparse_mode": 6, "prefix": [1, 1]}, r"\[3072, 2048\]"),
    ],
)
def test_a_mode_without_its_arguments_raises(layout, options, words):
    q, ends = torch.ones(2, 1, 4), {"actual_seq_qlen": [2], "actual_seq_kvlen": [2]}
    with pytest.raises(ValueError, match=words):
        npu.npu_fusion_attention(q, q, q, 1, layout, atten_mask=TEMPLATE, **ends, **options)


@pytest.mark.parametrize("options", [{"sparse_mode": 6}, {"prefix": [1]}])
def test_modes_and_prefixes_are_ignored_without_a_mask(options):
    q = torch.randn(1, 1, 3, 4)
    y = npu.npu_fusion_attention(q, q, q, 1, "BNSD", **options)[0]
    assert_close(y, F.scaled_dot_product_attention(q, q, q, scale=1))


def alibi(slope, queries, keys):
    return slope * (torch.arange(keys) - torch.arange(queries).unsqueeze(1))


@pytest.mark.parametrize(
    ("layout", "lengths"), [("SBH", [1030]), ("TND", [3, 1030]), ("TND", [3, 5])]
)
def test_compressed_alibi_stands_for_the_whole_bias(layout, lengths):
    """Each document has a slope of its own. `pse` has the last 1024 rows of the longest's bias."""
    tensors = [torch.randn(sum(lengths), 1, 4, dtype=torch.float64) for _ in range(3)]
    slopes = torch.linspace(0.5, 0.01, len(lengths), dtype=torch.float64)
    leaves = [t.requires_grad_() for t in (*tensors, slopes)]
    longest = max(lengths)
    pse = torch.stack([alibi(slope, max(longest, 1024), longest)[-1024:] for slope in slopes])
    options = {"pse": pse.unsqueeze(1), "atten_mask": TEMPLATE, "sparse_mode": 2, "scale": 0.5}
    if layout == "TND":
        ends = list(accumulate(lengths))
        options |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    y = npu.npu_fusion_attention(*tensors, 1, layout, **options)[0]

    expected = []
    for slope, q, k, v in zip(slopes, *(t[:, 0].split(lengths) for t in tensors), strict=True):
        logits = (q @ k.T + alibi(slope, len(q), len(k))) * 0.5
        expected.append(logits.masked_fill(TEMPLATE[: len(q), : len(k)], -torch.inf).softmax(1) @ v)
    assert_same_with_gradients(y[:, 0], torch.cat(expected), leaves)


@pytest.mark.parametrize("name", ["dropout_mask", "padding_mask", "pse"])
def test_what_has_no_known_meaning_raises(name):
    if name not in str(npu.npu_fusion_attention.default._schema):
        pytest.skip("this torch_npu lacks the argument")
    q, ends = torch.ones(2, 1, 4), {"actual_seq_qlen": [2], "actual_seq_kvlen": [2]}
    with pytest.raises(NotImplementedError, match=f"does not cover {name}"):
        npu.npu_fusion_attention(q, q, q, 1, "TND", **ends, **{name: torch.ones(4)})


@pytest.mark.parametrize("name", ["npu_fusion_attention", "npu_fusion_attention_grad"])
def test_v3_has_the_same_cases_but_for_tensors_that_every_rank_gets_whole(name):
    def cases(name):
        described = []
        for form in registry.entries[getattr(npu, name).default].spec.forms:
            pattern = " ".join(re.sub(r",\s+\w+\??: -", "", form.pattern).split())
            body = form.body.split, form.body.strided, form.body.where
            described.append((pattern, form.when, form.layouts, form.split, form.linear, body))
        return described

    assert cases(f"{name}_v3") == cases(name)
