"""What each built-in body costs a rank, beside the op's own kernels on as many elements.

Both run forward and backward in bf16, on a fake process group of 4 ranks. The inputs already have
the body's placements, so nothing is redistributed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._tools.body_work import WorkMeter

npu, RANKS = torch.ops.npu, 4
R, S = Replicate(), Shard


class Case(NamedTuple):
    name: str
    function: Callable  # takes the tensors, and the number of ranks that they are sharded on
    shards: Callable  # returns each tensor of one rank, with its placement
    bytes_target: float = 3
    peak_target: float | None = None
    rank: int = 0  # the one with the most work


def leaf(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


def norm_inputs(count=1):
    return [*[(leaf(64, 1024), S(1)) for _ in range(count)], (leaf(1024), S(0))]


def loss(smoothing=0.0):
    def function(x, target, ranks):
        return npu.npu_cross_entropy_loss(x, target, label_smoothing=smoothing)[:2]

    return function


def logits(placement):
    return [
        (leaf(64, 2048), placement),
        (torch.randint(2048, (64,)), S(0) if placement == S(0) else R),
    ]


def unpermute(rows, row_numbers, probs, ranks):
    """The kernel alone gets this rank's rows, and so drops the other slots."""
    return npu.npu_moe_token_unpermute(rows, row_numbers, probs)


def unpermute_inputs():
    order = torch.randperm(64 * RANKS, dtype=torch.int32)
    return [(leaf(64, 256), S(0)), (order, R), (leaf(8 * RANKS, 8), R)]


def inner_unpermute(rows, row_numbers, probs, ranks):
    return npu._npu_moe_token_unpermute(rows, row_numbers, probs)


def unpermute_grad(rows, row_numbers, probs, grad, ranks):
    """No derivative here calls this older backward op."""
    return npu.npu_moe_token_unpermute_grad(rows.detach(), grad, row_numbers, probs.detach())


def unpermute_grad_inputs():
    return [*unpermute_inputs(), (leaf(8 * RANKS, 256).detach(), R)]


def grouped_matmul(group_list):
    def function(x, weight, bias, ranks):
        groups = {"group_list": group_list, "split_item": 2, "group_type": 0}
        return npu.npu_grouped_matmul([x], [weight], bias=[bias], **groups)

    return function


def grouped_inputs():
    return [(leaf(64, 128), S(1)), (leaf(2, 128, 128), S(1)), (torch.randn(2, 128), R)]


def quantiser(mode, smooths=False):
    def function(x, *scales, ranks):
        options = {"smooth_scales": scales[0] if ranks > 1 else scales[0][:1024]} if smooths else {}
        return npu.npu_dynamic_quant(x, quant_mode=mode, **options)

    return function


def quantiser_inputs(dim, smooths=False):
    x = leaf(256, 1024).detach(), S(dim)
    return [x, (leaf(1024 * RANKS).detach(), R)] if smooths else [x]


def attention(layout, name="npu_fusion_attention"):
    def function(query, key, value, ranks):
        options = {}
        if layout == "TND":
            tokens = len(query)
            options = {"actual_seq_qlen": [tokens], "actual_seq_kvlen": [len(key)]}
        return getattr(npu, name)(query, key, value, 3, layout, **options)[0]

    return function


def attention_inputs(*batch):
    """Three heads cannot be split, so the keys stay whole."""
    keys = [(leaf(*batch, 64 * RANKS, 3, 128), R) for _ in range(2)]
    return [(leaf(*batch, 64, 3, 128), S(len(batch))), *keys]


def sparse_attention(query, key, indices, query_rope, key_rope, ranks):
    ropes = {"query_rope": query_rope, "key_rope": key_rope}
    options = {"sparse_mode": 0, "attention_mode": 2, "return_softmax_lse": True}
    return npu.npu_sparse_flash_attention(query, key, key, indices, 1.0, **ropes, **options)[0]


def sparse_inputs():
    indices = torch.arange(32, dtype=torch.int32).expand(1, 16, 1, 32).contiguous()
    query, key = leaf(1, 16, 4, 512), leaf(1, 16 * RANKS, 1, 512)
    ropes = (leaf(1, 16, 4, 64), S(1)), (leaf(1, 16 * RANKS, 1, 64), R)
    return [(query, S(1)), (key, R), (indices, S(1)), *ropes]


def indexer(query, key, weights, ranks):
    options = {"sparse_count": 32, "sparse_mode": 0, "return_value": True}
    return npu.npu_lightning_indexer(query, key, weights, **options)[::-1]


def indexer_inputs():
    key = leaf(1, 16 * RANKS, 1, 128)
    return [(leaf(1, 16, 64, 128), S(1)), (key, R), (leaf(1, 16, 64), S(1))]


def indexer_loss(query, key, indices, query_rope, key_rope, *others, ranks):
    query_index, key_index, weights, largest, total = others
    tensors = query, key, query_index, key_index, weights, indices, largest, total
    with torch.no_grad():  # the op returns the gradients itself
        return npu.npu_sparse_lightning_indexer_grad_kl_loss(
            *tensors, 1.0, query_rope=query_rope, key_rope=key_rope
        )


def indexer_loss_inputs():
    statistics = [(torch.ones(1, 1, 16, 4), S(2)) for _ in range(2)]
    return [*sparse_inputs(), *indexer_inputs(), *statistics]


CASES = [
    Case("rms_norm, hidden dim", lambda *t, ranks: npu.npu_rms_norm(*t), norm_inputs, 3, 1.6),
    Case(
        "gemma_rms_norm, hidden dim",
        lambda *t, ranks: npu.npu_gemma_rms_norm(*t),
        norm_inputs,
        3,
        1.6,
    ),
    Case(
        "add_rms_norm, hidden dim",
        lambda *t, ranks: npu.npu_add_rms_norm(*t),
        lambda: norm_inputs(2),
        3,
        1.6,
    ),
    Case("cross entropy, mean over rows", loss(), lambda: logits(S(0)), 1.5, 1.6),
    Case("cross entropy, vocabulary", loss(), lambda: logits(S(1)), 6, 1.6),
    Case("the same, smoothed", loss(0.1), lambda: logits(S(1)), 6, 1.6),
    Case("unpermute, rows", unpermute, unpermute_inputs),
    Case("the same, by its inner op", inner_unpermute, unpermute_inputs),
    Case("its older backward op", unpermute_grad, unpermute_grad_inputs),
    Case(
        "grouped matmul with a bias, inner dim",
        grouped_matmul(torch.tensor([20, 64])),
        grouped_inputs,
    ),
    Case("the same, with a list of groups", grouped_matmul([20, 64]), grouped_inputs),
    Case("dynamic_quant, by token", quantiser("pertoken"), lambda: quantiser_inputs(1)),
    Case(
        "the same, smoothed first", quantiser("pertoken", True), lambda: quantiser_inputs(1, True)
    ),
    Case("dynamic_quant, by channel", quantiser("perchannel"), lambda: quantiser_inputs(0)),
    Case("dynamic_quant, by tensor", quantiser("pertensor"), lambda: quantiser_inputs(0)),
    Case("attention, queries", attention("BSND"), lambda: attention_inputs(1)),
    Case("attention, packed queries", attention("TND"), attention_inputs),
    Case(
        "attention v2, queries",
        attention("BSND", "npu_fusion_attention_v2"),
        lambda: attention_inputs(1),
    ),
    Case(
        "attention v3, queries",
        attention("BSND", "npu_fusion_attention_v3"),
        lambda: attention_inputs(1),
    ),
    Case("sparse attention, queries", sparse_attention, sparse_inputs),
    Case("lightning indexer, queries", indexer, indexer_inputs),
    Case("the indexer's loss, queries", indexer_loss, indexer_loss_inputs, rank=RANKS - 1),
]


def round_trip(function, tensors, ranks):
    """Return a meter that has seen both passes, when DTensor has no fake tensors left to make."""
    grad = None
    for _ in ("to warm up", "measured"):
        with WorkMeter() as meter:
            y = tree_leaves(function(*tensors, ranks=ranks))[0]
            grad = gradient_for(y) if grad is None else grad
            if y.requires_grad:
                torch.autograd.grad(y, [x for x in tensors if x.requires_grad], grad)
    return meter


def gradient_for(y):
    """Return an output's gradient: sharded as the output is, and else replicated."""
    if isinstance(y, DTensor) and y.placements[0].is_partial():
        y = y.redistribute(placements=[R])
    return torch.ones_like(y)


def measure(case):
    """Return the body's bytes read and written, and its peak memory, over those of the kernels."""
    torch.manual_seed(0)
    shards = case.shards()
    alone = round_trip(case.function, [shard for shard, _ in shards], ranks=1)
    with fake_mesh(RANKS, rank=case.rank) as mesh:
        tensors = [
            placed(mesh, shard.detach(), [placement]).requires_grad_(shard.requires_grad)
            for shard, placement in shards
        ]
        body = round_trip(case.function, tensors, RANKS)
    return body.bytes / alone.bytes, body.peak / alone.peak
