"""Calls of every op, for the placement sweeps. Sizes leave uneven and empty shards on 4 ranks."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from .placing import R, S, place

npu = torch.ops.npu


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def fp32(tensor):
    """The chips take some arguments in fp32 only, also in a 16-bit sweep."""
    is_narrow = tensor is not None and tensor.dtype.itemsize == 2
    return npu.npu_dtype_cast(tensor, torch.float32) if is_narrow else tensor


def routing(slots):
    return torch.randperm(slots, dtype=torch.int32)


def ids(*shape, dtype=torch.int32):
    return torch.randint(4, shape, dtype=dtype)


def attention(layout, heads, **options):
    def call(q, k, v, mask=None, sink=None):
        return npu.npu_fusion_attention(
            q, k, v, heads, layout, atten_mask=mask, sink=fp32(sink), scale=0.5, **options
        )

    return call


def grouped(kind, **options):
    def call(x, weight, groups, bias=None):
        x, bias = x.mT if kind == 2 else x, None if bias is None else [bias]
        bias = [fp32(bias[0])] if bias and x.dtype == torch.bfloat16 else bias
        return npu.npu_grouped_matmul(
            [x], [weight], bias=bias, group_list=groups, split_item=2, group_type=kind, **options
        )

    return call


def grouped_add(total, x, weight, groups):
    """The chips take 16-bit operands only. Whole numbers are exact there.

    `total` gives only the shape and the placements of the tensor that is added to.
    """
    x, weight = (
        npu.npu_dtype_cast(npu.npu_dtype_cast(t, torch.int32), torch.bfloat16) for t in (x, weight)
    )
    start = torch.arange(float(total.numel())).view(total.shape)
    if isinstance(total, DTensor):  # a tensor that is written to is never moved for the op
        kept = [p if p in (S(1), S(2)) else R for p in total.placements]
        start = place(total.device_mesh, start, *kept)
    return npu.npu_grouped_matmul_add_(start, x, weight, groups)


def cross_entropy(reduction, **options):
    def call(x, target, weight=None):
        return npu.npu_cross_entropy_loss(x, target, fp32(weight), reduction, **options)[:2]

    return call


def smoothed_cross_entropy(x, target, weight):
    """On plain tensors A2 leaves this gradient unwritten, so torch's own loss stands for it."""
    if isinstance(x, DTensor):
        return cross_entropy("sum", label_smoothing=0.1)(x, target, weight)
    loss = F.cross_entropy(fp32(x), target, fp32(weight), reduction="sum", label_smoothing=0.1)
    return loss.view(1).to(x.dtype), x.detach().log_softmax(1)


def unpermute_grad_v2(grad, slots, probs, rows):
    return npu.npu_moe_token_unpermute_grad_v2(
        grad, slots, len(rows), rows.dtype, probs, permuted_tokens=rows
    )


def chosen():
    """A routing map of 5 tokens, each with 2 of 3 experts."""
    return torch.rand(5, 3).argsort(1) < 2


def permute_by_map(pads):
    return lambda tokens, routing_map, probs=None: npu.npu_moe_token_permute_with_routing_map(
        tokens, routing_map, probs=probs, num_out_tokens=10, drop_and_pad=pads
    )


def unpermute_by_map(pads):
    def call(rows, routing_map, probs):
        order = permute_by_map(pads)(probs.detach(), routing_map)[2]
        options = {"probs": probs, "routing_map": routing_map, "drop_and_pad": pads}
        return npu.npu_moe_token_unpermute_with_routing_map(
            rows, order, [5, rows.shape[1]], **options
        )

    return call


def targets():
    return torch.tensor([3, -100, 0, 8, -100])


#: name: (the function, a maker of its tensors)
CALLS = {
    "rms_norm": (npu.npu_rms_norm, lambda: (leaf(2, 5, 9), leaf(9))),
    "rms_norm, 2-D gamma": (
        lambda x, g: npu.npu_rms_norm(input=x, gamma=g, epsilon=0.1),
        lambda: (leaf(6, 3, 8), leaf(3, 8)),
    ),
    "gemma_rms_norm": (npu.npu_gemma_rms_norm, lambda: (leaf(5, 6), leaf(6))),
    "add_rms_norm": (npu.npu_add_rms_norm, lambda: (leaf(2, 5, 9), leaf(2, 5, 9), leaf(9))),
    "rms_norm_backward": (
        lambda dy, x, gamma, rstd: npu.npu_rms_norm_backward(dy, x, gamma, fp32(rstd)),
        lambda: (*torch.randn(2, 5, 9), torch.randn(9), torch.rand(5, 1) + 0.5),
    ),
    "rotary_mul": (
        npu.npu_rotary_mul,
        lambda: (leaf(2, 5, 4, 8), leaf(1, 5, 1, 8), leaf(1, 5, 1, 8)),
    ),
    "rotary_mul, TND": (
        lambda *t: npu.npu_rotary_mul(*t, rotary_mode="interleave"),
        lambda: (leaf(6, 3, 4), *torch.randn(2, 6, 1, 4)),
    ),
    "rotary_mul, short BNSD": (
        npu.npu_rotary_mul,
        lambda: (leaf(2, 8, 4, 32), leaf(1, 1, 4, 32), torch.randn(1, 1, 4, 32)),
    ),
    "rotary_mul, matrix": (
        lambda x, t, m: npu.npu_rotary_mul(x, t, t, rotate=m),
        lambda: (torch.randn(5, 3, 4), torch.randn(5, 1, 4), torch.randn(4, 4)),
    ),
    "permute": (npu.npu_moe_token_permute, lambda: (leaf(5, 6), ids(5, 2))),
    "permute, 1-D ids": (
        npu.npu_moe_token_permute,
        lambda: (leaf(6, 1), ids(6, dtype=torch.int64)),
    ),
    "permute, dropping": (
        lambda *t: npu.npu_moe_token_permute(*t, -3),
        lambda: (leaf(5, 6), ids(5, 2)),
    ),
    "permute_grad": (
        npu.npu_moe_token_permute_grad,
        lambda: (torch.randn(5, 3), torch.randn(10, 3), ids(5, 2), routing(10)),
    ),
    "unpermute": (npu.npu_moe_token_unpermute, lambda: (leaf(9, 6), routing(9), leaf(3, 3))),
    "unpermute, no probs": (npu.npu_moe_token_unpermute, lambda: (leaf(6, 3), routing(6))),
    "unpermute, dropping": (
        lambda r, s, p: npu.npu_moe_token_unpermute(r, s, probs=p, restore_shape=[5, 8]),
        lambda: (leaf(7, 8), routing(10), leaf(5, 2)),
    ),
    "unpermute_grad": (
        npu.npu_moe_token_unpermute_grad,
        lambda: (torch.randn(6, 3), torch.randn(6, 3), routing(6)),
    ),
    "unpermute_grad_v2": (
        unpermute_grad_v2,
        lambda: (torch.randn(3, 6), routing(9), torch.randn(3, 3), torch.randn(9, 6)),
    ),
    "permute, by map": (permute_by_map(False), lambda: (leaf(5, 6), chosen(), leaf(5, 3))),
    "permute, by map and padded": (permute_by_map(True), lambda: (leaf(5, 3), chosen())),
    "unpermute, by map": (unpermute_by_map(False), lambda: (leaf(10, 6), chosen(), leaf(5, 3))),
    "unpermute, by map and padded": (
        unpermute_by_map(True),
        lambda: (leaf(9, 3), chosen(), leaf(5, 3)),
    ),
    "swiglu": (npu.npu_swiglu, lambda: (leaf(2, 5, 32),)),
    "swiglu, dim 1": (lambda x: npu.npu_swiglu(x, dim=1), lambda: (leaf(3, 4, 32),)),
    "fast_gelu": (lambda x: npu.fast_gelu(npu.npu_fast_gelu(x)), lambda: (leaf(5, 3),)),
    "gelu": (lambda x: npu.npu_gelu(x, approximate="tanh"), lambda: (leaf(5, 3),)),
    "geglu": (lambda x: npu.npu_geglu(x, 1, 0, True), lambda: (leaf(3, 8, 2),)),
    "scaled_masked_softmax": (
        lambda x, mask: npu.npu_scaled_masked_softmax(x, mask, 0.5),
        lambda: (leaf(2, 3, 64, 32), torch.rand(2, 1, 64, 32) < 0.3),
    ),
    "dtype_cast": (lambda x: npu.npu_dtype_cast(x, torch.bfloat16), lambda: (leaf(5, 3),)),
    "attention, BSH": (
        attention("BSH", 8),
        lambda: (leaf(3, 4, 32), leaf(3, 5, 16), leaf(3, 5, 8)),
    ),
    "attention, SBH": (attention("SBH", 4), lambda: (leaf(4, 3, 16), leaf(5, 3, 8), leaf(5, 3, 8))),
    "attention, BNSD": (
        attention("BNSD", 5, sparse_mode=1),
        lambda: (
            leaf(2, 5, 3, 4),
            leaf(2, 5, 4, 4),
            leaf(2, 5, 4, 4),
            torch.rand(2, 5, 3, 4) < 0.2,
            leaf(5),
        ),
    ),
    "attention, BSND": (
        attention("bsnd", 6),
        lambda: (leaf(2, 3, 6, 4), leaf(2, 3, 1, 4), leaf(2, 3, 1, 4)),
    ),
    "attention, v3": (
        lambda q, k, v: npu.npu_fusion_attention_v3(q, k, v, 4, "BNSD", scale=0.5)[:3],
        lambda: (leaf(3, 4, 3, 4), leaf(3, 2, 5, 4), leaf(3, 2, 5, 4)),
    ),
    "attention, TND": (
        attention("TND", 8, actual_seq_qlen=[2, 5], actual_seq_kvlen=[3, 7]),
        lambda: (leaf(5, 8, 4), leaf(7, 4, 4), leaf(7, 4, 4)),
    ),
    "grouped_matmul": (grouped(0), lambda: (leaf(7, 5), leaf(3, 5, 6), torch.tensor([2, 2, 7]))),
    "grouped_matmul, bias": (
        grouped(0, group_list_type=1),
        lambda: (leaf(7, 5), leaf(3, 5, 6), torch.tensor([2, 0, 5]), leaf(3, 6)),
    ),
    "grouped_matmul, inner": (
        grouped(2),
        lambda: (leaf(7, 5), leaf(7, 6), torch.tensor([2, 2, 7])),
    ),
    "grouped_matmul_add, 3-D": (
        grouped_add,
        lambda: (
            torch.randn(3, 5, 6),
            torch.randn(7, 5),
            torch.randn(7, 6),
            torch.tensor([2, 2, 7]),
        ),
    ),
    "grouped_matmul_add, 2-D": (
        grouped_add,
        lambda: (torch.randn(8, 6), torch.randn(7, 4), torch.randn(7, 6), torch.tensor([2, 7])),
    ),
    "cross_entropy, mean": (cross_entropy("mean"), lambda: (leaf(5, 9), targets())),
    "cross_entropy, none": (cross_entropy("none"), lambda: (leaf(5, 9), targets())),
    "cross_entropy, sum": (
        smoothed_cross_entropy,
        lambda: (leaf(5, 9), targets(), torch.rand(9) + 0.5),
    ),
}
