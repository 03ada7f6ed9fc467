"""Seeded calls of attention, with each input placed on its own, against a formula by single heads.

They run on any of the rank counts in `generated.MESHES`.
"""

import itertools
import random
from functools import partial

import pytest
import torch
from support import generated, wheels
from support.calls import npu
from support.device_kernels import chip_kernels, device_kernels
from support.generated import Given, random_placements
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

WIDTH = 4
CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
#: The axes of the batch, the sequence and the heads.
AXES = {
    "BSND": (0, 1, 2),
    "BNSD": (0, 2, 1),
    "BSH": (0, 1, 2),
    "SBH": (1, 0, 2),
    "TND": (None, 0, 1),
}


def laid_out(tensor, layout):
    """From [batch, sequence, heads, width]."""
    if layout == "TND":
        return tensor[0]
    if layout == "BNSD":
        return tensor.transpose(1, 2)
    if layout == "SBH":
        return tensor.transpose(0, 1).flatten(2)
    return tensor.flatten(2) if layout == "BSH" else tensor


def as_bsnd(tensor, layout):
    if layout == "TND":
        return tensor[None]
    if layout == "BNSD":
        return tensor.transpose(1, 2)
    tensor = tensor.transpose(0, 1) if layout == "SBH" else tensor
    return tensor.unflatten(2, (-1, WIDTH)) if "H" in layout else tensor


def visible(options, queries, keys):
    """Which key each query of one document sees in the causal modes, one pair at a time."""
    mode = options.get("sparse_mode", 0)

    def sees(i, j):
        diagonal = i if mode == 2 else i + keys - queries
        if mode == 4:
            return diagonal - options["pre_tockens"] <= j <= diagonal + options["next_tockens"]
        return mode < 2 or j <= diagonal

    return torch.tensor([[sees(i, j) for j in range(keys)] for i in range(queries)])


def formula(
    layout, options, documents, query, key, value,
    atten_mask=None, pse=None, sink=None, query_rope=None, key_rope=None,
):  # fmt: skip
    q, k, v = (as_bsnd(tensor, layout) for tensor in (query, key, value))
    batch, _, heads, _ = q.shape
    y = torch.zeros_like(q)
    if query_rope is not None:
        q = torch.cat((q, as_bsnd(query_rope, layout)), 3)
        k = torch.cat((k, as_bsnd(key_rope, layout)), 3)
    for rows, columns in documents:
        sizes = rows.stop - rows.start, columns.stop - columns.start
        seen = visible(options, *sizes).expand(batch, heads, -1, -1)
        if atten_mask is not None and options.get("sparse_mode", 0) < 2:
            seen = seen & ~atten_mask[..., : sizes[0], : sizes[1]]
        for b, h in itertools.product(range(batch), range(heads)):
            shared = h * k.shape[2] // heads
            scores = options["scale"] * q[b, rows, h] @ k[b, columns, shared].T
            if options.get("pse_type") == 2:
                distance = torch.arange(sizes[0])[:, None] - torch.arange(sizes[1])
                scores = scores - pse[b, h] * distance.abs()
            elif pse is not None:
                factor = 1 if options.get("pse_type") == 0 else options["scale"]
                scores = scores + factor * pse.expand(batch, -1, -1, -1)[b, h]
            weights = scores.exp() * seen[b, h]
            total = weights.sum(1, keepdim=True) + (0 if sink is None else sink[h].exp())
            y[b, rows, h] = weights @ v[b, columns, shared] / total
    return (laid_out(y, layout),)


def make_case(make_mesh, seed):
    rng = random.Random(seed)
    mesh, layout = generated.random_mesh(rng, make_mesh), rng.choice(list(AXES))
    is_balanced = rng.random() < 0.4 and generated.HAS_BALANCER
    batch = 1 if layout == "TND" else rng.choice([1, 2, 3])
    key_heads, group = rng.choice([(1, 1), (1, 4), (2, 1), (2, 2), (2, 4), (3, 2), (4, 1), (4, 2)])
    heads, unit = key_heads * group, 2 * max(mesh.shape) if 3 not in mesh.shape else 12
    queries = unit * rng.choice([1, 2]) if is_balanced else rng.choice([1, 3, 6, 8, 9, 16])
    keys = queries + rng.choice([0, 0, unit if is_balanced else 3])
    has_grad, is_v3 = rng.random() < 0.85, rng.random() < 0.25
    is_v3 = is_v3 and not (is_balanced and wheels.HAS_RING_ATTENTION)  # that call is not ours
    is_v2 = not is_v3 and rng.random() < 0.4
    options = {"scale": 0.5}

    ends = [queries]
    if layout == "TND":
        ends = sorted({*rng.sample(range(1, queries + 1), min(queries, rng.randrange(4))), queries})
        lists = {"actual_seq_qlen": ends, "actual_seq_kvlen": [*ends[:-1], keys]}
        options |= {n: torch.tensor(e, device="cpu") if is_v3 else e for n, e in lists.items()}
        options["softmax_layout"] = rng.choice(["", "TND"])
    spans = [
        [slice(*pair) for pair in itertools.pairwise([0, *ends[:-1], n])] for n in (queries, keys)
    ]
    longest = [max(span.stop - span.start for span in side) for side in spans]

    roles = [rng.choice([0, 1, 1, 2]) for _ in range(mesh.ndim)]  # batch, sequence or heads
    if is_balanced and rng.random() < 0.9:
        roles = [rng.choice([0, 2]) for _ in roles]
        roles[rng.randrange(mesh.ndim)] = 1
    liked, inputs = [AXES[layout][role] for role in roles], {}
    tensors = [("query", queries, heads), ("key", keys, key_heads), ("value", keys, key_heads)]
    if is_v2 and rng.random() < 0.7:
        tensors += [("query_rope", queries, heads), ("key_rope", keys, key_heads)]
    for name, length, count in tensors:
        whole = laid_out(torch.randn(batch, length, count, WIDTH), layout).contiguous()
        placements = random_placements(rng, mesh, whole.ndim, liked)
        whole.requires_grad_(has_grad and (name == "query" or rng.random() < 0.9))
        inputs[name] = Given(whole, placements, (AXES[layout][1],))

    mode = rng.choice([None, 0, 1, 2, 3, 4])
    if mode in (0, 1):
        lead = [] if layout == "TND" else rng.choice([[], [1, 1], [batch, 1], [batch, heads]])
        mask = torch.rand(*lead, *longest) < 0.4
        mask[..., 0] = False  # every query sees a key
        is_plain = not lead and rng.random() < 0.5
        placements = None if is_plain else random_placements(rng, mesh, mask.ndim, partial=False)
        axes = () if layout == "TND" else (mask.ndim - 2, mask.ndim - 1)
        inputs["atten_mask"] = Given(mask, placements, axes)
    elif mode:
        inputs["atten_mask"] = Given(CAUSAL_MASK, None)
    if mode == 4:
        options |= {"pre_tockens": rng.randrange(5), "next_tockens": rng.randrange(3)}
    options["sparse_mode"] = mode or 0
    if is_v2 and layout != "TND" and queries == keys and rng.random() < 0.3:
        slopes = torch.rand(batch, heads, requires_grad=has_grad)
        inputs["pse"], options["pse_type"] = Given(slopes, random_placements(rng, mesh, 2)), 2
    elif layout != "TND" and rng.random() < 0.2:
        options |= {"pse_type": rng.choice([0, 1])} if is_v2 else {}
        pse = torch.randn(rng.choice([1, batch]), heads, queries, keys, requires_grad=has_grad)
        axes = tuple(axis for axis in (2, 3) if pse.shape[axis] > 1)
        inputs["pse"] = Given(pse, random_placements(rng, mesh, 4), axes)
    if rng.random() < 0.3:
        placements = None if rng.random() < 0.3 else random_placements(rng, mesh, 1)
        inputs["sink"] = Given(torch.randn(heads, requires_grad=has_grad), placements)

    op = npu.npu_fusion_attention_v3 if is_v3 else npu.npu_fusion_attention
    spelt = options
    if is_v2:
        op = npu.npu_fusion_attention_v2
        spelt = {name.replace("tockens", "tokens"): value for name, value in options.items()}
    saving = rng.choice([None, None, "checkpoint", "reentrant"]) if has_grad else None
    stays_on = rng.random() < 0.8 or not generated.HAS_BALANCER
    balanced = is_balanced, is_balanced == stays_on

    def attend(*tensors):
        named = dict(zip(inputs, tensors, strict=True))
        call = partial(op, head_num=heads, input_layout=layout, **named, **spelt)
        if "sink" in inputs and inputs["sink"].placements is None:
            return (implicit_replication()(call)()[0],)
        return (call()[0],)

    def call(*tensors):
        if saving:
            return checkpoint(attend, *tensors, use_reentrant=saving == "reentrant")
        return attend(*tensors)

    def expected(*tensors):
        named = dict(zip(inputs, tensors, strict=True))
        return formula(layout, options, list(zip(*spans, strict=True)), **named)

    # The refusals that docs/attention.md lists for torch's context parallelism.
    # Only a reentrant checkpoint makes the call again outside the op's own autograd node, which
    # knows the order.
    is_split = generated.shards_a_sequence(mesh, inputs.values())
    loses_the_order = saving == "reentrant" and is_split
    meets_ring_attention = has_grad and is_v3 and wheels.HAS_RING_ATTENTION
    refusal = None
    if is_balanced and not generated.balancer_can_cut(mesh, inputs.values()):
        refusal = "head-tail balancer is on, but"
    elif not stays_on and (loses_the_order or meets_ring_attention):
        refusal = "turned on or off since the forward pass"
    shown = {name: (list(g.whole.shape), g.placements) for name, g in inputs.items()}
    description = f"{op} {layout} {options} {saving=} {balanced=} on {mesh.shape}: {shown}"
    axes = [(AXES[layout][1],)]
    run = partial(generated.outcome, rng, mesh, call, expected, [*inputs.values()], axes, balanced)
    # Only Ascend 950 takes all that v2 has.
    kernels = chip_kernels("950") if is_v2 else device_kernels()
    return generated.Generated(description, kernels(run), refusal)


@pytest.mark.cpu_only
@pytest.mark.seeds(40)
def test_generated_attention(make_mesh, seed):
    generated.assert_as_expected(partial(make_case, make_mesh), seed)


S0, S1, S2 = map(Shard, range(3))
#: Calls that once went wrong: the mesh, the layout, whether the balancer is on, the query's shape
#: as BSND, the key heads, and the placements of each input. None stands for a plain tensor.
KNOWN = {
    "sharded mask": ((4,), "BSND", True, (1, 8, 4), 4, [[S1], [S1], [S1]], {"atten_mask": [S0]}),
    "keys by head": ((4,), "TND", True, (1, 16, 4), 4, [[S0], [S1], [S0]], {}),
    "query by head": ((4,), "BSND", True, (1, 8, 4), 4, [[S2], [S1], [S1]], {}),
    "plain sink": ((4,), "BSND", False, (1, 8, 4), 4, [[S1], [S1], [S1]], {"sink": None}),
    "gathered keys": ((3,), "BSND", False, (1, 6, 8), 4, [[S1], [S2], [S2]], {}),
    "cp x dp x tp": ((2, 2, 2), "BSND", False, (2, 8, 8), 2, [[S1, S0, S2]] * 3, {}),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", KNOWN)
def test_known_case(make_mesh, name):
    shape, layout, is_balanced, (batch, length, heads), key_heads, placed, others = KNOWN[name]
    if is_balanced and not generated.HAS_BALANCER:
        pytest.skip("torch has no such balancer yet")
    mesh, axes, options, inputs = make_mesh(*shape), (AXES[layout][1],), {"scale": 0.5}, {}
    counts = {"query": heads, "key": key_heads, "value": key_heads}
    for (tensor, count), placements in zip(counts.items(), placed, strict=True):
        whole = laid_out(torch.randn(batch, length, count, WIDTH), layout)
        inputs[tensor] = Given(whole.requires_grad_(), placements, axes)
    if "atten_mask" in others:
        causal = torch.ones(length, length, dtype=torch.bool).triu(1)
        inputs["atten_mask"] = Given(causal, others["atten_mask"], (0, 1))
    if "sink" in others:
        inputs["sink"] = Given(torch.randn(heads, requires_grad=True), others["sink"])
    ends = [0, 5, length] if layout == "TND" else [0, length]
    if layout == "TND":
        options |= {"actual_seq_qlen": ends[1:], "actual_seq_kvlen": ends[1:]}
    documents = [(slice(*pair),) * 2 for pair in itertools.pairwise(ends)]

    @implicit_replication()
    def call(*tensors):
        named = dict(zip(inputs, tensors, strict=True))
        return npu.npu_fusion_attention(head_num=heads, input_layout=layout, **named, **options)[:1]

    def expected(*tensors):
        return formula(layout, options, documents, **dict(zip(inputs, tensors, strict=True)))

    balanced, rng = (is_balanced, is_balanced), random.Random(0)
    result = generated.outcome(rng, mesh, call, expected, [*inputs.values()], [axes], balanced)
    assert result == "right"
