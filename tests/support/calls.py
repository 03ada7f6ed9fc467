"""Calls of every op, for the tests that sweep over all of them.

`CALLS` has a call for each sample of each op's spec, so a new op needs no line here.
"""

import random
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from npu_sharding import TensorInfo
from npu_sharding._adapter import dtensors, registry
from npu_sharding._notation.rules import rules_of
from npu_sharding._tools.prove.communication import alone
from npu_sharding._tools.prove.samples import samples_of
from npu_sharding.op_specs._chips import broken_limits, missing_feature
from npu_sharding.op_specs._common import is_float

from .device_kernels import CHIP, chip_kernels
from .placing import P, R, S

npu = torch.ops.npu


class Call(NamedTuple):
    function: Callable  # takes the tensors, whole or as DTensors
    make: Callable  # returns new tensors for it, in fp32 or a given dtype, if the chips take that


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


def is_large(tensor):
    """Such a tensor, attention's causal mask, stays plain, as trainers pass it."""
    return tensor.numel() > 10**6


def is_transposed(tensor):
    return tensor.ndim > 1 and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def is_quantised(tensors):
    return any(tensor.itemsize == 1 and tensor.dtype != torch.bool for tensor in tensors)


def short_name(op):
    return op.name().removeprefix("npu::")


def chip_for(entry, sample):
    """Return A2, unless only Ascend 950 has what the sample needs."""
    return "950" if missing_feature("A2", None, short_name(entry.op), sample) else "A2"


def swept_tensors(entry, sample):
    """Return the name, the index in its list and the value of each tensor that a sweep places."""
    read = (entry.spec.reads or "").split()
    return [
        (name, index, tensor)
        for name, index, tensor in entry.spec.signature.each_tensor(sample)
        if name not in read and not is_large(tensor)
    ]


def dtypes_to_try(tensors, dtype):
    """Yield a dtype for each of a sample's tensors, starting with the nearest to `dtype`.

    What the sample has in fp32 beside bf16, such as a bias, stays in fp32 or follows the rest.
    Where the chips take no fp32 at all, fp16 has the tightest tolerance. Quantised operands
    leave their scales no choice.
    """
    has_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in tensors)
    for main in () if is_quantised(tensors) else (dtype, torch.float16):
        if has_bf16:
            yield [main if t.dtype == torch.bfloat16 else t.dtype for t in tensors]
        yield [main if t.is_floating_point() else t.dtype for t in tensors]
    yield [tensor.dtype for tensor in tensors]


def call_of_sample(entry, sample):
    """The function does little but call the op, since torch 2.7 must be able to trace it."""
    op, signature = entry.op, entry.spec.signature
    swept = swept_tensors(entry, sample)
    large = [name for name, _, tensor in signature.each_tensor(sample) if is_large(tensor)]
    # The function takes the base of a transposed view. A quantised call gets its tensors as they
    # are, since to keep their layout through a redistribution is the planner's job.
    keeps_layouts = is_quantised([tensor for _, _, tensor in swept])
    slots = [(name, i, is_transposed(tensor) and not keeps_layouts) for name, i, tensor in swept]
    bases = [t.mT if slot[2] else t for slot, (_, _, t) in zip(slots, swept, strict=True)]
    chip = chip_for(entry, sample)
    naming_the_dtype = [name for name, value in sample.items() if value is torch.bfloat16]
    output_count = OUTPUTS_WITH_VALUES.get(signature.name)

    def arguments_with(tensors):
        arguments = {**sample}
        for name in naming_the_dtype:
            arguments[name] = tensors[0].dtype
        for name in large:
            arguments[name] = sample[name].to(tensors[0].device)
        for n, (name, index, transposed) in enumerate(slots):
            value = tensors[n].mT if transposed else tensors[n]
            if index is not None:
                value = [*arguments[name][:index], value, *arguments[name][index + 1 :]]
            arguments[name] = value
        return arguments

    def copy_of(tensor, dtype):
        new = tensor.detach().to(torch.get_default_device(), dtype, copy=True)
        return new.requires_grad_(tensor.requires_grad and not is_backward_op(signature.name))

    def make(dtype=torch.float32):
        for dtypes in dtypes_to_try(bases, dtype):
            tensors = tuple(map(copy_of, bases, dtypes))
            broken = broken_limits(chip, short_name(op), arguments_with(tensors))
            if not broken:
                return tensors
        raise AssertionError(
            f"{chip} refuses a sample of {op} in each dtype. It takes {broken[0].text}."
        )

    def function(*tensors):
        result = op(**arguments_with(tensors))
        return result[:output_count] if output_count else result

    def function_that_communicates(*tensors):
        """Its communicator is a mesh dim of two ranks, as the samples have it."""
        if not isinstance(tensors[0], DTensor):
            with alone():
                return function(*tensors)
        mesh = tensors[0].device_mesh
        mesh_dims = [i for i, size in enumerate(mesh.shape) if size == 2]
        mesh_dim = random.Random(str([t.placements for t in tensors])).choice(mesh_dims)
        return op(**arguments_with(tensors) | {"hcom": mesh.get_group(mesh_dim).group_name})

    return Call(function_that_communicates if entry.spec.communicates else function, make)


def named_samples(with_inner_ops=False):
    """Name them "rms_norm", "rms_norm, sample 2" and so on. Each comes with its op's entry."""
    samples = {}
    for op, entry in registry.entries.items():
        name = short_name(op)
        # torch_npu's inner ops start with "_", and run as part of its public ones.
        if op.namespace != "npu" or (name.startswith("_") and not with_inner_ops):
            continue
        if not hasattr(npu, name.removeprefix("npu_")):  # `fast_gelu` and `npu_fast_gelu` differ
            name = name.removeprefix("npu_")
        for number, sample in enumerate(samples_of(entry), 1):
            sample_name = name if number == 1 else f"{name}, sample {number}"
            samples[sample_name] = entry, sample
    return samples


def binding_of(entry, sample):
    spec = entry.spec
    infos = spec.signature.map_tensors(TensorInfo.of, sample)
    return spec.bind(spec.form_for(infos), infos)


def first_sample_of_each_case():
    """Return their names. A backward op runs in the backward pass of these, and is left out."""
    names, seen = [], []
    for name, (entry, sample) in SAMPLES.items():
        spec = entry.spec
        case = entry.op, spec.form_for(spec.signature.map_tensors(TensorInfo.of, sample))
        if case not in seen and not is_backward_op(name):
            seen.append(case)
            names.append(name)
    return names


def communicates(name):
    """Such a call needs a mesh dim of two ranks."""
    return name in SAMPLES and SAMPLES[name][0].spec.communicates


def chip_of_call(name):
    return chip_for(*SAMPLES[name]) if name in SAMPLES else "A2"


def usual_placements(tensor):
    """No 8-bit float is ever `Partial`."""
    return [R, *map(S, range(tensor.ndim)), *[P] * is_float(tensor.dtype)]


def transposes_an_input(name):
    return name in SAMPLES and any(is_transposed(t) for _, _, t in swept_tensors(*SAMPLES[name]))


def accepted_placements(name, placements):
    """Return the placements of a call's tensors, with `Replicate` for each that must be refused.

    A tensor that the op writes to is never redistributed, so it has to fit a rule as it is. The
    items of a list that it writes to all get the first one's placements.
    """
    if name not in SAMPLES:
        return placements
    entry, sample = SAMPLES[name]
    accepted = []
    for (key, index, tensor), given in zip(swept_tensors(entry, sample), placements, strict=True):
        if entry.spec.signature.parameters[key].mutated and index:
            given = accepted[-1]
        elif entry.spec.signature.parameters[key].mutated:
            binding = binding_of(entry, sample)
            slots = [(slot.key, slot.index) for slot in binding.expanded.inputs]
            position = slots.index((key, index))
            rules = [*rules_of(binding), *(r.averaged() for r in rules_of(binding) if r.is_linear)]
            in_rules = [rule.inputs[position] for rule in rules]
            given = [p if fits_a_rule(p, tensor.ndim, in_rules) else R for p in given]
        accepted.append(given)
    return accepted


def fits_a_rule(placement, ndim, in_rules):
    """A rule for a `Shard` also takes a strided shard."""
    info = dtensors.to_placement_info(placement, ndim)
    return info in in_rules or info._replace(split_factor=1) in in_rules


def extra_call(function, make_in_fp32):
    def make(dtype=torch.float32):
        return tuple(
            t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t
            for t in make_in_fp32()
        )

    return Call(function, make)


def attention(layout, heads, **options):
    def call(q, k, v, mask=None, sink=None):
        return npu.npu_fusion_attention(
            q, k, v, heads, layout, atten_mask=mask, sink=fp32(sink), scale=0.5, **options
        )

    return call


def smoothed_cross_entropy(x, target, weight):
    """On plain tensors A2 leaves this gradient unwritten, so torch's own loss stands for it."""
    if isinstance(x, DTensor):
        return npu.npu_cross_entropy_loss(x, target, fp32(weight), "sum", label_smoothing=0.1)[:2]
    loss = F.cross_entropy(fp32(x), target, fp32(weight), reduction="sum", label_smoothing=0.1)
    return loss.view(1).to(x.dtype), x.detach().log_softmax(1)


#: Without dropout, a chip leaves this op's last two outputs unwritten: the seed and the offset.
OUTPUTS_WITH_VALUES = {"npu::npu_fusion_attention_v3": 4}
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
    "cross_entropy_loss, smoothed": (
        smoothed_cross_entropy,
        lambda: (leaf(5, 9), torch.tensor([3, -100, 0, 8, -100]), torch.rand(9) + 0.5),
    ),
}
#: An op that takes no DTensors has no samples.
ENTRIES_WITH_RULES = [entry for entry in registry.entries.values() if samples_of(entry)]
SAMPLES = named_samples()
CALLS = {name: call_of_sample(entry, sample) for name, (entry, sample) in SAMPLES.items()}
CALLS |= {name: extra_call(*call) for name, call in EXTRA_CALLS.items()}
#: The calls that get the most placements, meshes and dtypes.
MAIN_CALLS = {name: CALLS[name] for name in [*first_sample_of_each_case(), *EXTRA_CALLS]}


@cache
def is_refused_by_chip(name):
    """Whether the run is on a chip that refuses this call on whole tensors."""
    if CHIP is None or chip_of_call(name) == CHIP:
        return False
    function, make = CALLS[name]
    with chip_kernels(CHIP), torch.random.fork_rng(devices=[torch.npu.current_device()]):
        try:
            outputs = [y for y in tree_leaves(function(*make())) if getattr(y, "grad_fn", None)]
            if outputs:
                outputs[0].sum().backward()
        except RuntimeError as error:
            if f"Ascend {CHIP} refuses" not in str(error):
                raise
            return True
    return False
