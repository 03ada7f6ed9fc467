"""Sparse attention over a sharded sequence, against formulas for one query at a time."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from support import generated
from support import sparse_on_paper as on_paper
from support.calls import SAMPLES, leaf, npu
from support.device_kernels import device_kernels, replaced_kernels
from support.generated import Given, random_placements
from support.placing import P, R, S, place, torch_before
from torch.distributed.tensor import DTensor

import npu_sharding
from devtools.wire import Wire
from npu_sharding.op_specs.sparse_attention import flash
from npu_sharding.testing import assert_matches_whole

SLOTS, SCALE = 3, 0.5


def random_lengths(rng, is_packed, batch, queries, keys, for_loss):
    """The loss wants a key for each query, and lengths only in TND."""
    if not is_packed:
        if for_loss or rng.random() < 0.6:
            return None, None
        return [[rng.randint(0, size) for _ in range(batch)] for size in (queries, keys)]
    query_ends = [*sorted(rng.choices(range(queries + 1), k=rng.randrange(4))), queries]
    if not for_loss:
        return query_ends, [*sorted(rng.choices(range(keys + 1), k=len(query_ends) - 1)), keys]
    extra = [0] * len(query_ends)
    extra[rng.randrange(len(extra))] = keys - queries
    return query_ends, [end + more for end, more in zip(query_ends, accumulate(extra), strict=True)]


def make_case(make_mesh, seed):
    """The indexer, attention on its indices and, in half of the cases, the loss."""
    rng = random.Random(seed)
    mesh, is_packed = generated.random_mesh(rng, make_mesh), rng.random() < 0.5
    is_balanced, has_loss = rng.random() < 0.35 and generated.HAS_BALANCER, rng.random() < 0.5
    unit = 2 * max(mesh.shape) if 3 not in mesh.shape else 12
    queries = unit * rng.choice([1, 2]) if is_balanced else rng.choice([2, 6, 8, 9, 13])
    keys = queries + rng.choice([0, 0, unit if is_balanced else 3])
    if not has_loss and rng.random() < 0.2:
        queries, keys = keys, queries
    batch, heads, mode = rng.choice([1, 2, 3]), rng.choice([2, 4]), 3
    if not has_loss:
        mode = rng.choice([0, 3, 3])
    lengths = random_lengths(rng, is_packed, batch, queries, keys, has_loss)

    lead, axis = ((), 0) if is_packed else ((batch,), 1)
    liked = [rng.choice([0, axis, axis, axis + 1]) for _ in range(mesh.ndim)]
    if is_balanced:  # it must be clear which one mesh dim it is for
        liked = [axis + 1] * mesh.ndim
        liked[rng.randrange(mesh.ndim)] = axis
    shapes = {
        "query": (queries, heads, 4),
        "query_rope": (queries, heads, 2),
        "key": (keys, 1, 4),
        "key_rope": (keys, 1, 2),
        "value": (keys, 1, 4),
        "query_index": (queries, 4, 4),
        "key_index": (keys, 1, 4),
        "weights": (queries, 4),
    }
    inputs = {}
    for name, shape in shapes.items():
        whole = leaf(*lead, *shape)
        placements = random_placements(rng, mesh, whole.ndim, liked)
        if is_balanced:
            pairs = zip(placements, liked, strict=True)
            placements = [R if p == S(axis) and dim != axis else p for p, dim in pairs]
        inputs[name] = Given(whole, placements, (axis,))
    layout = "TND" if is_packed else "BSND"

    def options(of_keys):
        tensors = [None if given is None else torch.tensor(given).int() for given in lengths]
        names = "actual_seq_lengths_query", f"actual_seq_lengths_{of_keys}"
        layouts = {"layout_query": layout, f"layout_{of_keys}": layout}
        return dict(zip(names, tensors, strict=True)) | layouts | {"sparse_mode": mode}

    def call(query, query_rope, key, key_rope, value, *of_indexer):
        rope = {"query_rope": query_rope, "key_rope": key_rope}
        indices, scores = npu.npu_lightning_indexer(
            *of_indexer, sparse_count=SLOTS, return_value=True, **options("key")
        )
        y, *statistics = npu.npu_sparse_flash_attention(
            query, key, value, indices, SCALE, return_softmax_lse=True, **rope, **options("kv")
        )
        if not has_loss:
            return y, scores.exp()
        ends = {"actual_seq_qlen": lengths[0], "actual_seq_klen": lengths[1], "layout": layout}
        with torch.no_grad():
            of_loss = npu.npu_sparse_lightning_indexer_grad_kl_loss(
                query, key, *of_indexer, indices, *statistics, SCALE, **rope, **ends
            )
        return y, scores.exp(), *of_loss

    def formula(query, query_rope, key, key_rope, value, *of_indexer):
        query, key = torch.cat((query, query_rope), -1), torch.cat((key, key_rope), -1)
        sequences = on_paper.sequences_of(query, key, *lengths)
        indices, scores = on_paper.indexer(*of_indexer, sequences, SLOTS, mode == 3)
        y, _ = on_paper.attention(query, key, value, indices, sequences, SCALE, mode == 3)
        results = y, scores.exp() * (indices >= 0)
        if not has_loss:
            return results
        loss = on_paper.kl_loss(query, key, *of_indexer, indices, sequences, SCALE)
        return *results, *torch.autograd.grad(loss, of_indexer), loss.detach().view(1)

    axes, balanced = [(axis,)] * 2 + [(axis,), (axis,), (axis,), ()] * has_loss, (is_balanced,) * 2
    run = partial(generated.outcome, rng, mesh, call, formula, [*inputs.values()], axes, balanced)
    shown = {name: (list(g.whole.shape), g.placements) for name, g in inputs.items()}
    description = f"{mode=} {lengths=} {has_loss=} {is_balanced=} on {mesh.shape}: {shown}"
    return generated.Generated(description, run, None)


@pytest.mark.seeds(9)
def test_generated_sparse_attention(make_mesh, seed, without_a_chips_limits):
    generated.assert_as_expected(partial(make_case, make_mesh), seed)


def layer(query, key, query_index, key_index, weights):
    indices, _ = npu.npu_lightning_indexer(query_index, key_index, weights, sparse_count=SLOTS)
    return npu.npu_sparse_flash_attention(query, key, key, indices, SCALE, return_softmax_lse=True)[
        0
    ]


def layer_inputs(length):
    of_indexer = (
        torch.randn(1, length, 8, 4),
        torch.randn(1, length, 1, 4),
        torch.randn(1, length, 8),
    )
    return leaf(1, length, 8, 6), leaf(1, length, 1, 6), *of_indexer


def test_the_queries_stay_and_only_the_keys_are_sent(mesh, without_a_chips_limits):
    _, key, _, key_index, _ = wholes = layer_inputs(16)
    args = [place(mesh, whole, S(1)) for whole in wholes]
    with Wire() as wire:
        y = layer(*args)
        y.backward(y.detach())
    of_key, of_index = key.nbytes * 3 // 4, key_index.nbytes * 3 // 4
    # The key and the value are gathered in each pass, and their gradients scattered.
    gathers, scatters = [("all-gather", of_key)] * 4, [("reduce-scatter", of_key)] * 2
    assert wire.sent == [("all-gather", of_index), *gathers, *scatters]
    assert [x.placements for x in (y, args[0].grad, args[1].grad)] == [(S(1),)] * 3


@pytest.mark.skipif(torch_before("2.13"), reason="it cannot compile uneven DTensors")
def test_a_layer_compiles(make_mesh, without_a_chips_limits):
    torch.compiler.reset()
    compiled, mesh = (
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        make_mesh(timeout=240),
    )
    args = [place(mesh, whole, S(1)) for whole in layer_inputs(9)]
    assert_matches_whole(lambda *t: (compiled if type(t[0]) is DTensor else layer)(*t), *args)


def placed_call(mesh, sample, placements):
    """`placements` has those of the tensors that are not replicated."""
    return {
        name: place(mesh, value, placements.get(name, R)) if torch.is_tensor(value) else value
        for name, value in sample.items()
    }


@pytest.mark.parametrize("heads", [8, 2], ids=["even", "empty"])
def test_heads_split_with_no_traffic(mesh, heads):
    sample = flash.sample((1, 4), (1, 4), heads)
    call = placed_call(mesh, sample, {"query": S(2), "query_rope": S(2)})
    with device_kernels(), Wire() as wire:
        y, largest, _ = npu.npu_sparse_flash_attention(**call)
        y.backward(y.detach())
    assert (y.placements, largest.placements) == ((S(2),), (S(3),))
    assert (wire.sent, call["key"].grad.placements) == ([], (P,))


def test_the_indexers_backward_op_never_gets_fewer_keys_than_slots(mesh):
    """Cut off after its queries, the first rank's keys would be 2045."""
    entry, sample = SAMPLES["lightning_indexer_grad"]
    of_queries = dict.fromkeys(("query", "dy", "sparse_indices", "weights"), S(1))
    call = placed_call(mesh, entry.spec.signature.map_tensors(torch.clone, sample), of_queries)
    assert npu_sharding.explain(entry.op, **call).rules == ["split s (body)"]
    with device_kernels():
        assert_matches_whole(entry.op, **call)


def test_each_rank_cuts_its_keys_off_after_its_queries(mesh, without_a_chips_limits):
    seen = []

    def recording(reference, call):
        seen.append(call["key"].shape[1])
        return reference(**call)

    with replaced_kernels({"npu_lightning_indexer": recording}):
        npu.npu_lightning_indexer(*(place(mesh, whole, S(1)) for whole in layer_inputs(14)[2:]))
    assert seen == [[4, 8, 12, 14][dist.get_rank()]]


@pytest.mark.cpu_only
def test_ends_that_are_lengths_raise_on_every_rank(mesh, without_a_chips_limits):
    args = [place(mesh, whole[0], S(0)) for whole in layer_inputs(8)[2:]]
    ends = torch.tensor([5, 3], dtype=torch.int32)
    options = {"actual_seq_lengths_query": ends, "actual_seq_lengths_key": ends}
    with pytest.raises(ValueError, match="cumulative end of each document"):
        npu.npu_lightning_indexer(*args, layout_query="TND", layout_key="TND", **options)
