"""The reference of fused attention against scaled_dot_product_attention."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.calls import leaf, npu
from torch.testing import assert_close

from npu_sharding._adapter import registry

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda t: t.transpose(1, 2).flatten(0, 1),
}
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


@pytest.mark.parametrize("options", [{"keep_prob": 0.9}, {"sparse_mode": 5}, {"prefix": [1]}])
def test_what_is_not_covered_raises(options):
    q = torch.ones(1, 2, 4)
    with pytest.raises(NotImplementedError, match="does not cover"):
        npu.npu_fusion_attention(q, q, q, 1, "BSH", **options)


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
