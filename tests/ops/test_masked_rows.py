"""What the strict kernels give for a row of attention whose keys are all masked."""

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import chip_kernels
from torch.testing import assert_close

from npu_sharding._adapter import registry
from npu_sharding._tools.prove.samples import samples_of

LOWEST, HIGHEST = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def left_padded(*paddings, length=5):
    """A causal mask of [B, 1, S, S] that also hides each sequence's first keys."""
    mask = torch.ones(len(paddings), 1, length, length, dtype=torch.bool).triu(1)
    for row, padding in zip(mask, paddings, strict=True):
        row[..., :padding] = True
    return mask


def attend(q, k, v, mask, zeroes=False):
    """In BNSD, with the lowest finite logit for a masked key."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    weights = (q @ k.mT).masked_fill(mask, LOWEST).softmax(3)
    return (weights.masked_fill(mask, 0) if zeroes else weights) @ v


def assert_same_with_gradients(y, expected, tensors):
    assert_close(y, expected)
    seed = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(t, tensors, seed) for t in (y, expected)))


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        ("A2", "npu_fusion_attention"),
        ("A3", "npu_fusion_attention_v3"),
        ("950", "npu_fusion_attention"),
    ],
)
@pytest.mark.parametrize("window", [{}, {"sparse_mode": 1}, {"next_tockens": 0}], ids=str)
def test_left_padding_gets_the_mean_of_the_values(chip, name, window):
    tensors, mask = (leaf(2, 4, 5, 4), leaf(2, 2, 5, 4), leaf(2, 2, 5, 4)), left_padded(2, 0)
    with chip_kernels(chip):
        y, largest, total, *_ = getattr(npu, name)(*tensors, 4, "BNSD", atten_mask=mask, **window)
        assert_same_with_gradients(y, attend(*tensors, mask), tensors)
    assert_close(y[0, 3, 1], tensors[2][0, 1].mean(0))
    assert (largest[0, :, :2] == LOWEST).all()
    assert (total[0, :, :2] == 5).all()


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (5, {"inner_precise": 2}),
        (5, {"next_tockens": -1}),  # no key for the first query
        (3, {"pre_tockens": 1}),  # nor for the last
        (3, {"sparse_mode": 3}),
    ],
    ids=str,
)
def test_zeros_if_the_call_says_or_shows_that_it_has_such_rows(keys, options):
    tensors = leaf(1, 2, 5, 4), leaf(1, 2, keys, 4), leaf(1, 2, keys, 4)
    seen = torch.ones(5, keys, dtype=torch.bool)
    if "sparse_mode" in options:
        given, mask = TEMPLATE, ~seen.tril(keys - 5)
    else:
        given = mask = ~seen.tril(-1).triu(-1)
        mask[2] = True  # the window does not show this one
    with chip_kernels("A2"):
        y, largest, total, *_ = npu.npu_fusion_attention(
            *tensors, 2, "BNSD", atten_mask=given, **options
        )
        assert_same_with_gradients(y, attend(*tensors, mask, zeroes=True), tensors)
    assert (largest[:, :, mask.all(1)] == LOWEST).all()
    assert (total[:, :, mask.all(1)] == HIGHEST).all()


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_a_packed_document_gets_the_mean_of_its_own_values(softmax_layout):
    tensors, mask = leaf(3, 8, 2, 4).unbind(), left_padded(1)[0, 0]
    options = {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8], "atten_mask": mask}
    documents = zip(*(t.transpose(0, 1)[None].split([3, 5], 2) for t in tensors), strict=True)
    ys = [attend(q, k, v, mask[: q.shape[2], : k.shape[2]]) for q, k, v in documents]
    with chip_kernels("A2"):
        y, *_ = npu.npu_fusion_attention(
            *tensors, 2, "TND", softmax_layout=softmax_layout, **options
        )
        assert_same_with_gradients(y, torch.cat(ys, 2)[0].transpose(0, 1), tensors)


def test_a_sink_takes_all_the_weight_of_such_a_row():
    q = leaf(1, 2, 5, 4)
    with chip_kernels("A2"):
        y, _, total, *_ = npu.npu_fusion_attention(
            q, q, q, 2, "BNSD", atten_mask=left_padded(2), sink=torch.randn(2)
        )
    assert not y[:, :, :2].any()
    assert (total[:, :, :2] == 1).all()


def fully_masked_rows(sample):
    """Count them from the mask and the window alone."""
    mask, mode = sample.get("atten_mask", sample.get("mask")), sample.get("sparse_mode", 1)
    if mask is None:
        return 0
    if mode >= 2:
        dim = sample["input_layout"].index("S")
        queries, keys = sample["query"].shape[dim], sample["key"].shape[dim]
        diagonal = 0 if mode == 2 else keys - queries
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if mode == 4:
            window = {name.replace("tockens", "tokens"): side for name, side in sample.items()}
            seen = seen.triu(diagonal - window["pre_tokens"])
            diagonal += window["next_tokens"]
        mask = ~seen.tril(diagonal)
    return int(mask.all(-1).sum())


def test_no_sample_has_a_fully_masked_row():
    with_a_mask = set()
    for op, entry in registry.entries.items():
        if {"mask", "atten_mask"} & set(entry.spec.signature.tensors):
            with_a_mask.add(op.name())
            assert not any(map(fully_masked_rows, samples_of(entry))), op
    assert {"npu::npu_fusion_attention_grad", "npu::npu_scaled_masked_softmax"} <= with_a_mask


@pytest.mark.parametrize("mode", [5, 6])
def test_a_prefix_of_0_makes_the_chip_zero_the_rows_without_keys(mode):
    q, k, v = leaf(1, 1, 3, 4), leaf(1, 1, 2, 4), leaf(1, 1, 2, 4)
    mask = torch.tensor([[True, True], [False, True], [False, False]])
    template = torch.cat((TEMPLATE, (torch.arange(2048) >= 1024).expand(1024, -1)))
    options = {"atten_mask": mask if mode == 5 else template, "sparse_mode": mode, "prefix": [0]}
    with chip_kernels("A2"):
        y, _, total, *_ = npu.npu_fusion_attention(q, k, v, 1, "BNSD", **options)
        assert_same_with_gradients(y, attend(q, k, v, mask, zeroes=True), (q, k, v))
    assert (total[0, 0, 0] == HIGHEST).all()
