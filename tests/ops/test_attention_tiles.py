"""The attention references work in tiles: the results stay, and memory is linear in the length."""

from contextlib import nullcontext

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import chip_kernels
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npu_sharding.op_specs.attention import tiles
from npu_sharding.op_specs.attention.spec import attention, attention_grad
from npu_sharding.op_specs.sparse_attention import flash, indexer, kl_loss

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX_TEMPLATE = torch.cat((TEMPLATE, (torch.arange(2048) >= 1024).expand(1024, -1)))
GIVEN = torch.arange(2 * 7 * 9).view(2, 1, 7, 9) % 5 < 2
WITH_MASKED_ROWS = GIVEN.index_fill(2, torch.tensor([1, 5]), True)
ENDS = {"actual_seq_qlen": [6, 6, 14], "actual_seq_kvlen": [7, 9, 18]}
#: Options for 2 sequences of 7 queries and 9 keys, with 4 heads. A shape stands for a leaf.
CALLS = {
    "no mask": {},
    "given": {"atten_mask": GIVEN, "sparse_mode": 1},
    "masked rows": {"atten_mask": WITH_MASKED_ROWS, "sparse_mode": 1},
    "zeroed rows": {"atten_mask": WITH_MASKED_ROWS, "sparse_mode": 1, "inner_precise": 2},
    "causal": {"atten_mask": TEMPLATE, "sparse_mode": 2, "sink": (4,)},
    "window": {"atten_mask": TEMPLATE, "sparse_mode": 4, "pre_tokens": 4, "next_tokens": -3},
    "prefix": {"atten_mask": PREFIX_TEMPLATE, "sparse_mode": 6, "prefix": [8, 2]},
    "pse": {"pse": (1, 4, 7, 9), "pse_type": 0},
    "pse of one row": {"pse": (2, 4, 1, 9)},
    "documents": {"atten_mask": TEMPLATE, "sparse_mode": 3, **ENDS},
    "rope": {"query_rope": (14, 4, 2), "key_rope": (18, 2, 2), **ENDS},
}


@pytest.mark.parametrize("name", CALLS)
def test_small_tiles_give_the_results_of_one(name, monkeypatch):
    """The other tests hold one tile against formulas. A chip never writes the gradient of pse."""
    is_packed = "actual_seq_qlen" in CALLS[name]
    rows, keys = ((14,), (18,)) if is_packed else ((2, 7), (2, 9))
    call = {"query": (*rows, 4, 4), "key": (*keys, 2, 4), "value": (*keys, 2, 4), **CALLS[name]}
    leaves = {key: leaf(*shape) for key, shape in call.items() if isinstance(shape, tuple)}
    call |= {**leaves, "head_num": 4, "input_layout": "TND" if is_packed else "BSND"}

    def results():
        y, largest, total, *_ = npu.npu_fusion_attention_v2(**call)
        return y, largest, total, torch.autograd.grad(y.square().sum(), list(leaves.values()))

    for is_strict in (False,) if "pse" in call else (False, True):
        with chip_kernels("A2") if is_strict else nullcontext():
            expected = results()
            with monkeypatch.context() as patch:
                patch.setattr(tiles, "MOST_SCORES", 40)
                assert_close(results(), expected, rtol=1e-4, atol=1e-4)


def test_each_tile_draws_its_own_dropout_in_both_passes(monkeypatch):
    """With the identity as the values, y is the weights, and dv is their transpose times dy."""
    monkeypatch.setattr(tiles, "MOST_SCORES", 64)
    q, v = torch.zeros(1, 1, 16, 16), torch.eye(16).view(1, 1, 16, 16).requires_grad_()
    y = npu.npu_fusion_attention(q, q, v, 1, "BNSD", keep_prob=0.5)[0]
    assert_close(torch.autograd.grad(y, v, v.detach())[0], y.mT)
    of_tiles = y.view(2, 8, 2, 8).transpose(1, 2).reshape(4, 64)
    assert len(of_tiles.unique(dim=0)) == 4


def test_compressed_alibi_in_several_tiles(monkeypatch):
    inputs = [leaf(1, 1030, 4) for _ in range(3)]
    pse = 0.1 * (torch.arange(1030) - torch.arange(6, 1030)[:, None]).view(1, 1, 1024, 1030)
    options = {"pse": pse.requires_grad_(), "atten_mask": TEMPLATE, "sparse_mode": 2}

    def results():
        y = npu.npu_fusion_attention(*inputs, 1, "BSH", **options)[0]
        return y, torch.autograd.grad(y.sum(), [*inputs, pse])

    expected = results()
    monkeypatch.setattr(tiles, "MOST_SCORES", 400**2)
    assert_close(results(), expected, rtol=1e-4, atol=1e-4)


class LargestTensor(TorchDispatchMode):
    """Notes the most elements that any op has made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
        return result


def test_no_reference_makes_a_tensor_of_queries_by_keys(monkeypatch):
    length, q, weights = 512, torch.randn(1, 512, 1, 4), torch.randn(1, 512, 1)
    monkeypatch.setattr(tiles, "MOST_SCORES", 2**14)
    causal = {"atten_mask": TEMPLATE, "sparse_mode": 2}
    with LargestTensor() as largest:
        y, top, total, *_ = attention.reference_kernel(q, q, q, 1, "BSND", **causal)
        saved = {"softmax_max": top, "softmax_sum": total, "attention_in": y}
        attention_grad.reference_kernel(q, q, q, y, 1, "BSND", **causal, **saved)

        options = {"sparse_count": 16, "return_value": True}
        indices, scores = indexer.indexer.reference_kernel(q, q, weights, **options)
        indexer.indexer_grad.reference_kernel(q, q, scores, indices, weights)
        y, *saved = flash.attention.reference_kernel(q, q, q, indices, 1.0, return_softmax_lse=True)
        flash.attention_grad.reference_kernel(q, q, q, indices, y, y, *saved, 1.0, 1)
        kl_loss.kl_loss.reference_kernel(q, q, q, q, weights, indices, *saved, 1.0)
    assert largest.elements == 2**14 == length**2 // 16
