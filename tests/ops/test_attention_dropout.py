"""Dropout in the reference of fused attention, on plain tensors and on DTensors."""

from functools import partial

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import chip_kernels
from support.placing import R, S
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import ShardingError, debug

KEEP_PROB = 0.75
both_ops = pytest.mark.parametrize("name", ["npu_fusion_attention", "npu_fusion_attention_v3"])


def weights_after_dropout(op, batch, heads, queries, keys):
    """With equal scores, and the identity as values, the output is the weights."""
    q, k = torch.zeros(batch, heads, queries, keys), torch.zeros(batch, heads, keys, keys)
    return op(q, k, k + torch.eye(keys), heads, "BNSD", keep_prob=KEEP_PROB)[0]


def kept_after_seed(seed, op, *shape):
    """Return the mask that the next call with scores of this shape will draw."""
    torch.manual_seed(seed)
    kept = weights_after_dropout(op, *shape) != 0
    torch.manual_seed(seed)
    return kept


def assert_same_with_gradients(y, expected, tensors):
    assert_close(y, expected)
    seed = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(t, tensors, seed) for t in (y, expected)))


@both_ops
def test_it_keeps_that_fraction_of_the_weights_and_scales_them_up(name):
    torch.manual_seed(0)
    weights = weights_after_dropout(getattr(npu, name), 2, 2, 64, 64)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 64 / KEEP_PROB])
    assert (weights != 0).float().mean().item() == pytest.approx(KEEP_PROB, abs=0.02)
    assert len(weights.flatten(0, 2).unique(dim=0)) == 2 * 2 * 64  # each row has its own mask


@both_ops
def test_manual_seed_repeats_the_masks(name):
    def two_masks(seed):
        torch.manual_seed(seed)
        return [weights_after_dropout(getattr(npu, name), 1, 1, 8, 8).tolist() for _ in range(2)]

    first, second = two_masks(1)
    assert first != second
    assert two_masks(1) == [first, second] != two_masks(2)


def test_the_seed_and_offset_arguments_do_not_fix_the_mask():
    if "int seed" not in str(npu.npu_fusion_attention.default._schema):
        pytest.skip("this torch_npu lacks the arguments")
    op = partial(npu.npu_fusion_attention, seed=7, offset=4)
    assert not torch.equal(*(weights_after_dropout(op, 1, 1, 16, 16) for _ in range(2)))


def test_a_call_without_dropout_draws_nothing():
    q, state = torch.ones(1, 2, 4), torch.get_rng_state()
    assert npu.npu_fusion_attention(q, q, q, 1, "BSH")[4:] == (0, 0, 4)
    assert torch.equal(torch.get_rng_state(), state)


@both_ops
def test_values_gradients_and_statistics(name):
    op, shapes = getattr(npu, name), [(2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (1, 4, 3, 5), (4,)]
    tensors = q, k, v, pse, sink = [leaf(*shape) for shape in shapes]
    kept = kept_after_seed(0, op, 2, 4, 3, 5)
    y, largest, total, *_ = op(q, k, v, 4, "BNSD", pse, scale=0.5, keep_prob=KEEP_PROB, sink=sink)

    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    logits = torch.cat(((q @ k.mT + pse) * 0.5, sink.view(4, 1, 1).expand(2, 4, 3, 1)), 3)
    assert_close(largest + total.log(), logits.logsumexp(3, True).expand(2, 4, 3, 8))
    assert_same_with_gradients(y, (logits.softmax(3)[..., :5] * kept / KEEP_PROB) @ v, tensors)


def test_each_packed_document_has_a_mask_of_its_own():
    def attend(q, k, v):
        torch.manual_seed(0)
        ends = {"actual_seq_qlen": [8, 16], "actual_seq_kvlen": [8, 16]}
        y = npu.npu_fusion_attention(q, k, v, 1, "TND", keep_prob=KEEP_PROB, **ends)[0]
        return y.view(2, 8, 8)

    tensors = leaf(16, 1, 8), leaf(16, 1, 8), leaf(16, 1, 8)
    kept = attend(*torch.zeros(2, 16, 1, 8), torch.eye(8).repeat(2, 1).unsqueeze(1)) != 0
    assert not torch.equal(kept[0], kept[1])
    q, k, v = (tensor.view(2, 8, 8) for tensor in tensors)
    expected = ((q @ k.mT).softmax(2) * kept / KEEP_PROB) @ v
    assert_same_with_gradients(attend(*tensors), expected, tensors)


@both_ops
def test_a_chip_drops_the_weights_of_a_fully_masked_row_too(name):
    op, mask = getattr(npu, name), torch.ones(8, 8, dtype=torch.bool).triu(-2)
    tensors = q, k, v = leaf(1, 2, 8, 4), leaf(1, 2, 8, 4), leaf(1, 2, 8, 4)
    kept = kept_after_seed(0, op, 1, 2, 8, 8)
    weights = (q @ k.mT).masked_fill(mask, torch.finfo(torch.float32).min).softmax(3)
    with chip_kernels("A2"):
        y = op(q, k, v, 2, "BNSD", atten_mask=mask, keep_prob=KEEP_PROB)[0]
        assert_same_with_gradients(y, (weights * kept / KEEP_PROB) @ v, tensors)


@both_ops
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_mask(name, use_reentrant):
    def attend(v):
        return getattr(npu, name)(q, q, v, 1, "BSH", keep_prob=KEEP_PROB)[0]

    q, v = torch.randn(1, 8, 8), torch.eye(8).unsqueeze(0).requires_grad_()
    weights = checkpoint(attend, v, use_reentrant=use_reentrant)
    weights.backward(torch.eye(8).unsqueeze(0))
    assert_close(v.grad, weights.mT)


def test_the_backward_op_refuses_a_seed_that_a_chip_drew():
    """Else a check would compare a chip's gradients with those for another mask."""
    q = torch.ones(1, 2, 4)
    y, largest, total, *_ = npu.npu_fusion_attention(q, q, q, 1, "BSH", keep_prob=KEEP_PROB)
    saved = {"attention_in": y, "softmax_max": largest, "softmax_sum": total}
    state = {"seed": 1234, "offset": 12, "numels": 4}
    with pytest.raises(NotImplementedError, match="only its own dropout masks"):
        npu.npu_fusion_attention_grad(q, q, q, y, 1, "BSH", keep_prob=KEEP_PROB, **saved, **state)


@both_ops
@pytest.mark.parametrize("placement", [R, S(0), S(1)], ids=str)
def test_no_spec_covers_it_and_a_replicated_run_raises(name, placement):
    op = getattr(npu, name)
    with fake_mesh(2) as mesh:
        args = *[placed(mesh, leaf(2, 4, 4), [placement])] * 3, 1, "BSH"
        assert "does not cover" in str(npu_sharding.explain(op, *args, keep_prob=KEEP_PROB))
        # Beside torch_npu, only the fallback list keeps the call from that one's rule.
        with debug.fallback(name), pytest.raises(ShardingError, match="a mask of its own"):
            op(*args, keep_prob=KEEP_PROB)
