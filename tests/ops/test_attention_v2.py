"""What the v2 ops of fused attention add, against formulas in plain PyTorch."""

import pytest
import torch
from support.attention_layouts import LAYOUTS, TEMPLATE
from support.calls import leaf, npu
from support.device_kernels import chip_kernels, stand_in_kernels
from torch.testing import assert_close


def assert_same_with_gradients(y, expected, inputs):
    seed = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, inputs, seed) for t in (y, expected)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rope_parts_add_to_the_scores_within_the_window(layout):
    q, k, v = leaf(2, 4, 3, 6), leaf(2, 2, 5, 6), leaf(2, 2, 5, 4)
    inputs = q, k, v, (q_rope := leaf(2, 4, 3, 2)), (k_rope := leaf(2, 2, 5, 2))
    named = zip(("query", "key", "value", "query_rope", "key_rope"), inputs, strict=True)
    options = {"atten_mask": TEMPLATE, "sparse_mode": 4, "pre_tokens": 1, "next_tokens": 0}
    if layout == "TND":
        options |= {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]}
    options |= {name: LAYOUTS[layout](tensor) for name, tensor in named}
    y = npu.npu_fusion_attention_v2(head_num=4, input_layout=layout, scale=0.3, **options)[0]

    k, v, k_rope = (t.repeat_interleave(2, 1) for t in (k, v, k_rope))
    hidden = ~torch.ones(3, 5, dtype=torch.bool).tril(2).triu(1)
    weights = (0.3 * (q @ k.mT + q_rope @ k_rope.mT)).masked_fill(hidden, -torch.inf).softmax(3)
    assert_same_with_gradients(y, LAYOUTS[layout](weights @ v), inputs)


@pytest.mark.parametrize(
    ("layout", "pse_type", "shape"),
    [
        ("BNSD", 0, (2, 3, 4, 4)),
        ("BNSD", 1, (1, 3, 4, 4)),
        ("BNSD", 2, (3,)),
        ("BSH", 3, (2, 3)),
        ("TND", 2, (2, 3)),
    ],
)
def test_each_pse_type(layout, pse_type, shape):
    inputs = q, k, v, pse = leaf(2, 3, 4, 5), leaf(2, 3, 4, 5), leaf(2, 3, 4, 5), leaf(*shape)
    options = {"pse": pse, "pse_type": pse_type, "q_start_idx": [7], "kv_start_idx": [5]}
    if layout == "TND":
        options |= {"actual_seq_qlen": [4, 8], "actual_seq_kvlen": [4, 8]}
    laid_out = map(LAYOUTS[layout], (q, k, v))
    y = npu.npu_fusion_attention_v2(*laid_out, 3, layout, scale=0.3, **options)[0]

    distance = torch.tensor([[abs((7 + i) - (5 + j)) for j in range(4)] for i in range(4)])
    slopes = pse[..., None, None]
    bias = [pse, 0.3 * pse, -slopes * distance, -slopes * distance.sqrt()][pse_type]
    expected = LAYOUTS[layout]((0.3 * q @ k.mT + bias).softmax(3) @ v)
    assert_same_with_gradients(y, expected, inputs)


def attend(queries=2, **options):
    q, k = torch.ones(1, queries, 2, 4), torch.ones(1, 2, 2, 4)
    return npu.npu_fusion_attention_v2(q, k, k, 2, "BSND", **options)[0]


ROPE = dict.fromkeys(("query_rope", "key_rope"), torch.ones(1, 2, 2, 4))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"query_rope": ROPE["query_rope"]}, "Pass both, or neither"),
        (ROPE | {"key_rope": torch.ones(1, 2, 1, 4)}, "the shape of 'key'"),
        (ROPE | {"key_rope": torch.ones(1, 2, 2, 2)}, "one width"),
        ({"pse_type": 4}, "Choose from 0 to 3"),
        ({"pse_type": 2, "pse": torch.ones(1, 2, 2, 2)}, "a slope for each head"),
    ],
)
def test_a_bad_call_says_how_to_mend_it(options, words):
    with pytest.raises(ValueError, match=words):
        attend(**options)


@pytest.mark.parametrize(
    ("chips", "options", "words"),
    [
        ("A2", ROPE, "rope parts only in TND"),
        ("", {"sink": torch.ones(2)}, ""),
        ("A2 950", {"pse_type": 2, "pse": torch.ones(2).half()}, "fp32 slopes"),
        ("A2 950", {"pse_type": 3, "pse": torch.ones(2), "queries": 1}, "as many keys as queries"),
    ],
)
def test_a_limit_raises_on_its_chips_only(chips, options, words):
    for chip in ("A2", "950"):
        with chip_kernels(chip):
            if chip in chips:
                with pytest.raises(RuntimeError, match=words):
                    attend(**options)
            else:
                assert attend(**options).isfinite().all()


def test_a_softmax_layout_that_a2_ignores_warns():
    q, ends = torch.ones(2, 1, 4), {"actual_seq_qlen": [2], "actual_seq_kvlen": [2]}
    with stand_in_kernels("A2"), pytest.warns(UserWarning, match="only with a sink"):
        npu.npu_fusion_attention_v2(q, q, q, 1, "TND", softmax_layout="TND", **ends)
