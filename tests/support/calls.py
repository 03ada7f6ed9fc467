"""Calls of every op, for the tests that sweep over all of them.

`CALLS` has a call for each sample of each op's spec, so a new op needs no line here.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from npu_sharding._adapter import registry
from npu_sharding._tools.prove.samples import samples_of

from .placing import R, S, place

npu = torch.ops.npu


class Call(NamedTuple):
    function: Callable  # takes the tensors, whole or as DTensors, in any one floating dtype
    make: Callable  # returns new tensors for it, in fp32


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


def is_backward_op(name):
    return bool(re.search("_grad|_backward", name))


def call_of_sample(entry, sample):
    """The function does little but call the op, since torch 2.7 must be able to trace it."""
    op, signature = entry.op, entry.spec.signature
    read = (entry.spec.reads or "").split()
    swept, large = [], []
    for name, index, tensor in signature.each_tensor(sample):
        if tensor.numel() > 10**6:  # attention's causal mask stays plain, as trainers pass it
            large.append(name)
        elif name not in read:
            swept.append((name, index, tensor))
    is_16_bit = any(tensor.dtype == torch.bfloat16 for _, _, tensor in swept)
    slots = [(name, index, is_16_bit and t.dtype == torch.float32) for name, index, t in swept]
    naming_the_dtype = [name for name, value in sample.items() if value is torch.bfloat16]
    output_count = OUTPUTS_WITH_VALUES.get(signature.name)

    def make():
        tensors = []
        for _, _, tensor in swept:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            new = tensor.detach().to(torch.get_default_device(), dtype, copy=True)
            needs_grad = tensor.requires_grad and not is_backward_op(signature.name)
            tensors.append(new.requires_grad_(needs_grad))
        return tuple(tensors)

    def function(*tensors):
        arguments = {**sample}
        for name in naming_the_dtype:
            arguments[name] = tensors[0].dtype
        for name in large:
            arguments[name] = sample[name].to(tensors[0].device)
        for n, (name, index, stays_fp32) in enumerate(slots):
            value = fp32(tensors[n]) if stays_fp32 else tensors[n]
            if index is not None:
                value = [*arguments[name][:index], value, *arguments[name][index + 1 :]]
            arguments[name] = value
        result = op(**arguments)
        return result[:output_count] if output_count else result

    return Call(function, make)


def calls_of_samples():
    """Name them "rms_norm", "rms_norm, sample 2" and so on."""
    calls = {}
    for op, entry in registry.entries.items():
        name = op.name().removeprefix("npu::")
        # torch_npu's inner ops start with "_", and run as part of its public ones.
        if op.namespace != "npu" or name.startswith("_") or name in WRITTEN_OUT:
            continue
        if not hasattr(npu, name.removeprefix("npu_")):  # `fast_gelu` and `npu_fast_gelu` differ
            name = name.removeprefix("npu_")
        for number, sample in enumerate(samples_of(entry), 1):
            call_name = name if number == 1 else f"{name}, sample {number}"
            calls[call_name] = call_of_sample(entry, sample)
    return calls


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


def smoothed_cross_entropy(x, target, weight):
    """On plain tensors A2 leaves this gradient unwritten, so torch's own loss stands for it."""
    if isinstance(x, DTensor):
        return npu.npu_cross_entropy_loss(x, target, fp32(weight), "sum", label_smoothing=0.1)[:2]
    loss = F.cross_entropy(fp32(x), target, fp32(weight), reduction="sum", label_smoothing=0.1)
    return loss.view(1).to(x.dtype), x.detach().log_softmax(1)


#: Without dropout, a chip leaves this op's last two outputs unwritten: the seed and the offset.
OUTPUTS_WITH_VALUES = {"npu::npu_fusion_attention_v3": 4}
#: A chip takes these ops' samples in their own dtypes only, so their calls are all written below.
WRITTEN_OUT = {"npu_grouped_matmul", "npu_grouped_matmul.List", "npu_grouped_matmul_add_"}
#: Forms and sizes that the samples lack. Five or nine rows leave 4 ranks uneven and empty shards.
EXTRA_CALLS = {
    "rms_norm, uneven": (npu.npu_rms_norm, lambda: (leaf(2, 5, 9), leaf(9))),
    "add_rms_norm, uneven": (
        npu.npu_add_rms_norm,
        lambda: (leaf(2, 5, 9), leaf(2, 5, 9), leaf(9)),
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
    "moe_token_permute, 1-D ids": (
        npu.npu_moe_token_permute,
        lambda: (leaf(6, 1), ids(6, dtype=torch.int64)),
    ),
    "moe_token_permute, dropping": (
        lambda *t: npu.npu_moe_token_permute(*t, -3),
        lambda: (leaf(5, 6), ids(5, 2)),
    ),
    "moe_token_unpermute, dropping": (
        lambda r, s, p: npu.npu_moe_token_unpermute(r, s, probs=p, restore_shape=[5, 8]),
        lambda: (leaf(7, 8), routing(10), leaf(5, 2)),
    ),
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
    "grouped_matmul_add_, 3-D": (
        grouped_add,
        lambda: (
            torch.randn(3, 5, 6),
            torch.randn(7, 5),
            torch.randn(7, 6),
            torch.tensor([2, 2, 7]),
        ),
    ),
    "grouped_matmul_add_, 2-D": (
        grouped_add,
        lambda: (torch.randn(8, 6), torch.randn(7, 4), torch.randn(7, 6), torch.tensor([2, 7])),
    ),
    "cross_entropy_loss, smoothed": (
        smoothed_cross_entropy,
        lambda: (leaf(5, 9), torch.tensor([3, -100, 0, 8, -100]), torch.rand(9) + 0.5),
    ),
}
CALLS = calls_of_samples() | {name: Call(*call) for name, call in EXTRA_CALLS.items()}
#: Each op's first sample, and the extra calls. A backward op runs in the backward pass of these.
MAIN_CALLS = {
    name: call for name, call in CALLS.items() if not (is_backward_op(name) or ", sample" in name)
}
