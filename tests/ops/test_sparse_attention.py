"""The references of sparse attention against formulas for one query at a time, and its limits."""

import json
import re

import pytest
import torch
from support import sparse_on_paper as on_paper
from support.calls import SAMPLES, leaf, npu
from support.device_kernels import chip_kernels, stand_in_kernels
from torch.testing import assert_close

from npu_sharding._tools.cli import main
from npu_sharding.op_specs.attention import tiles

#: The leading dims of the queries and of the keys, and their lengths or ends.
SEQUENCES = {
    "BSND": ((2, 5), (2, 7), None, None),
    "more queries than keys": ((1, 6), (1, 3), None, None),
    "BSND with lengths": ((3, 5), (3, 7), [5, 0, 2], [6, 3, 7]),
    "TND": ((7,), (11,), [2, 2, 7], [3, 5, 11]),
    "TND with padding": ((7,), (9,), [2, 5], [4, 7]),
}


@pytest.fixture(params=[tiles.MOST_SCORES, 20], ids=["at once", "row by row"])
def any_tiles(request, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_SCORES", request.param)


def options_for(name, of_keys):
    """`of_keys` is "key" for the indexer, and "kv" for attention."""
    rows, _, *lengths = SEQUENCES[name]
    layout = "TND" if len(rows) == 1 else "BSND"
    tensors = [None if given is None else torch.tensor(given).int() for given in lengths]
    names = "actual_seq_lengths_query", f"actual_seq_lengths_{of_keys}"
    return {"layout_query": layout, f"layout_{of_keys}": layout} | dict(
        zip(names, tensors, strict=True)
    )


def assert_same_with_gradients(y, expected, inputs):
    seed = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, inputs, seed) for t in (y, expected)))


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("name", SEQUENCES)
def test_indexer_and_its_gradients(name, mode, any_tiles):
    rows, keys, *lengths = SEQUENCES[name]
    inputs = leaf(*rows, 3, 4), leaf(*keys, 1, 4), leaf(*rows, 3)
    options = {"sparse_count": 4, "sparse_mode": mode, **options_for(name, "key")}
    indices, scores = npu.npu_lightning_indexer(*inputs, return_value=True, **options)
    sequences = on_paper.sequences_of(*inputs[:2], *lengths)
    expected_indices, expected = on_paper.indexer(*inputs, sequences, 4, mode == 3)
    assert_close(indices, expected_indices)
    assert torch.equal(scores == -torch.inf, indices == -1)
    assert_same_with_gradients(scores.masked_fill(indices == -1, 0), expected, inputs)
    assert_close(npu.npu_lightning_indexer(*inputs, **options), (indices, torch.empty(0)))


def test_indexer_on_paper():
    """The scores are 2, 0, 4 and 0. Of the two zeros, the earlier key comes first."""
    key = torch.tensor([1.0, -1, 2, -3]).view(1, 4, 1, 1)
    query, weights = torch.ones(1, 2, 1, 1), torch.full((1, 2, 1), 2.0)
    indices, _ = npu.npu_lightning_indexer(query, key, weights, sparse_count=5)
    assert indices.view(2, 5).tolist() == [[2, 0, 1, -1, -1], [2, 0, 1, 3, -1]]


def test_a_mode_of_none_is_no_mask_to_the_indexers_backward_op():
    query, key, weights = torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1)
    indices = torch.ones(1, 2, 1, 1, dtype=torch.int32)
    for mode, expected in ((None, [0, 2]), (3, [0, 1])):
        grads = npu.npu_lightning_indexer_grad(
            query, key, query, indices, weights, sparse_mode=mode
        )
        assert grads[1].flatten().tolist() == expected


@pytest.mark.parametrize(("mode", "block", "has_rope"), [(3, 1, True), (0, 1, False), (3, 2, True)])
@pytest.mark.parametrize("name", SEQUENCES)
def test_attention_and_its_gradients(name, mode, block, has_rope, any_tiles):
    """The indices have repeats, keys that are masked or absent, and others after a -1."""
    rows, keys, *lengths = SEQUENCES[name]
    inputs = query, key, value = leaf(*rows, 3, 6), leaf(*keys, 1, 6), leaf(*keys, 1, 6)
    rope = {"query_rope": leaf(*rows, 3, 2), "key_rope": leaf(*keys, 1, 2)} if has_rope else {}
    indices = torch.randint(-1, 8 // block, (*rows, 1, 5), dtype=torch.int32)
    options = {"sparse_mode": mode, "sparse_block_size": block, **options_for(name, "kv"), **rope}
    y, largest, total = npu.npu_sparse_flash_attention(
        *inputs, indices, 0.4, return_softmax_lse=True, **options
    )
    if has_rope:
        query, key = (torch.cat(pair, -1) for pair in zip(inputs, rope.values(), strict=False))
    sequences = on_paper.sequences_of(query, key, *lengths)
    expected, totals = on_paper.attention(
        query, key, value, indices, sequences, 0.4, mode == 3, block
    )
    assert_same_with_gradients(y, expected, [*inputs, *rope.values()])
    assert_close(largest + total.log(), totals.unsqueeze(-3))


def test_attention_with_sinks_and_without_a_value():
    if "sinks" not in str(npu.npu_sparse_flash_attention.default._schema):
        pytest.skip("this torch_npu lacks the argument")
    query, key, sinks = leaf(1, 4, 2, 6), leaf(1, 4, 1, 6), torch.randn(2)
    indices = torch.randint(4, (1, 4, 1, 3), dtype=torch.int32)
    y, largest, total = npu.npu_sparse_flash_attention(
        query, key, None, indices, 1.0, return_softmax_lse=True, sinks=sinks
    )
    sequences = on_paper.sequences_of(query, key)
    expected, totals = on_paper.attention(query, key, key, indices, sequences, 1.0, sinks=sinks)
    assert_same_with_gradients(y, expected, [query, key])
    assert_close(largest + total.log(), totals.unsqueeze(1))


@pytest.mark.parametrize("name", ["BSND", "TND"])
def test_loss_and_its_gradients(name, any_tiles):
    rows, keys, *ends = SEQUENCES[name]
    of_indexer = leaf(*rows, 2, 4), leaf(*keys, 1, 4), leaf(*rows, 2)
    query, key = torch.randn(*rows, 3, 8), torch.randn(*keys, 1, 8)
    (q, q_rope), (k, k_rope) = query.split([6, 2], -1), key.split([6, 2], -1)
    rope = {"query_rope": q_rope, "key_rope": k_rope}
    indices, _ = npu.npu_lightning_indexer(*of_indexer, sparse_count=4, **options_for(name, "key"))
    _, *statistics = npu.npu_sparse_flash_attention(
        q, k, k, indices, 0.4, return_softmax_lse=True, **options_for(name, "kv"), **rope
    )
    options = {"layout": name, "actual_seq_qlen": ends[0], "actual_seq_klen": ends[1], **rope}
    with torch.no_grad():
        *grads, loss = npu.npu_sparse_lightning_indexer_grad_kl_loss(
            q, k, *of_indexer, indices, *statistics, 0.4, **options
        )
    sequences = on_paper.sequences_of(query, key, *ends)
    expected = on_paper.kl_loss(query, key, *of_indexer, indices, sequences, 0.4)
    assert_close((loss[0], *grads), (expected, *torch.autograd.grad(expected, of_indexer)))


INDEXER, ATTENTION = "lightning_indexer", "sparse_flash_attention"
LOSS = "sparse_lightning_indexer_grad_kl_loss"


def call_sample(name, resized=(), **changes):
    """`resized` maps the sample's sizes, in any tensor, to others."""
    entry, sample = SAMPLES[name]

    def resize(tensor):
        for dim, size in enumerate(tensor.shape):
            if size in resized:
                tensor = tensor.index_select(dim, torch.arange(resized[size]) % size)
        return tensor.detach()

    arguments = entry.spec.signature.map_tensors(resize, sample)
    for key, change in changes.items():
        arguments[key] = change(arguments[key]) if callable(change) else change
    return entry.op(**arguments)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (INDEXER, {"layout_key": "TND"}, "Pass 'BSND' for both"),
        (INDEXER, {"sparse_mode": 2}, "Pass 0 or 3"),
        (INDEXER, {"pre_tokens": 2}, "has no window"),
        (INDEXER, {"resized": {1: 2}}, "'key' has 2 heads"),
        (INDEXER, {"actual_seq_lengths_key": torch.tensor([9, 1])}, "from 0 to 8"),
        (f"{INDEXER}, sample 2", {"actual_seq_lengths_key": None}, "pass the documents' ends"),
        (f"{INDEXER}, sample 2", {"actual_seq_lengths_key": torch.tensor([5, 3])}, "cumulative"),
        (ATTENTION, {"key_rope": None}, "Pass both, or neither"),
        (f"{ATTENTION}_grad", {"softmax_max": torch.empty(0)}, "return_softmax_lse=True"),
        (LOSS, {"sparse_mode": 0}, "Pass 3"),
        (LOSS, {"actual_seq_qlen": [4, 8]}, "are for TND"),
        (f"{LOSS}, sample 2", {"actual_seq_klen": [7, 8]}, "more queries than keys"),
    ],
)
def test_a_bad_call_says_how_to_mend_it(name, changes, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call_sample(name, **changes)


def test_paged_keys_are_not_covered():
    with pytest.raises(NotImplementedError, match="does not cover paged keys"):
        call_sample(INDEXER, layout_key="PA_BSND")


def in_fp32(*names):
    return dict.fromkeys(names, torch.Tensor.float)


@pytest.mark.parametrize(
    ("chips", "name", "changes", "words"),
    [
        ("A2 950", INDEXER, in_fp32("query", "key", "weights"), "fp16 or bf16"),
        ("950", INDEXER, in_fp32("weights"), "no fp32 weights"),
        ("A2 950", INDEXER, {"resized": {128: 64}}, "a head width of 128"),
        ("A2 950", INDEXER, {"sparse_count": 2049}, "a sparse_count of up to 2048"),
        ("950", INDEXER, {"resized": {8: 12}}, "8, 16, 24, 32 or 64 heads"),
        ("A2 950", f"{INDEXER}_grad", {"key": lambda key: key[:, :2047]}, "K keys|no call"),
        ("A2 950", ATTENTION, {"attention_mode": 0}, "attention_mode=2"),
        ("A2 950", ATTENTION, {"sparse_indices": torch.Tensor.long}, "int32"),
        ("A2", ATTENTION, {"resized": {4: 5}}, "a power of two of heads"),
        ("950", ATTENTION, {"sparse_block_size": 2}, "a sparse_block_size of 1"),
        ("A2", f"{ATTENTION}_grad", {"resized": {4: 6}}, "a power of two of heads"),
        ("A2 950", f"{ATTENTION}_grad", {"resized": {4: 5}}, "a power of two of heads"),
        ("A2 950", f"{ATTENTION}_grad", {"resized": {1024: 512}}, "a multiple of 1024"),
        ("A2 950", LOSS, {"resized": {32: 16}}, "32, 64 or 128 heads"),
        ("A2", LOSS, {"resized": {32: 48, 8: 24}}, "32, 64 or 128 heads"),
    ],
)
def test_a_limit_raises_on_its_chips_only(chips, name, changes, words):
    for chip in ("A2", "950"):
        with chip_kernels(chip):
            if chip in chips:
                with pytest.raises(RuntimeError, match=f"Ascend {chip} refuses .*({words})"):
                    call_sample(name, **changes)
            else:
                assert call_sample(name, **changes)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (ATTENTION, {"value": torch.neg}, "the same data as the key"),
        (ATTENTION, {"query": lambda query: query.transpose(1, 2)}, "contiguous"),
        (LOSS, {"pre_tokens": 65536}, "the defaults of pre_tokens"),
    ],
)
def test_a_limit_of_the_manual_warns(name, changes, words):
    with stand_in_kernels("A2"), pytest.warns(UserWarning, match=words):
        call_sample(name, **changes)


@pytest.mark.parametrize(("ranks", "splits"), [(4, True), (3, False)])
def test_heads_split_only_into_as_many_as_the_chips_take(ranks, splits, capsys):
    """On three ranks, 128 heads would leave 43 on each."""
    call = "query=1,8,128,512:bf16:S2 key=1,8,1,512:bf16 value=1,8,1,512:bf16"
    call += " sparse_indices=1,8,1,2048:int32 scale_value=1.0 attention_mode=2"
    assert main(["explain", f"npu_{ATTENTION}", *call.split(), "--mesh", str(ranks), "--json"]) == 0
    assert ("split n" in json.loads(capsys.readouterr().out)["rules"]) == splits
