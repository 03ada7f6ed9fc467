"""Autograd saves the inputs after they are redistributed, so a backward op sends none again."""

import random
from contextlib import nullcontext
from itertools import product
from unittest import mock

import pytest
import torch
from support.calls import (
    MAIN_CALLS,
    accepted_placements,
    is_refused_by_chip,
    leaf,
    npu,
    usual_placements,
)
from support.placing import P, R, S, assert_values, compiled_on_dtensors, place
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import npu_sharding
from devtools.wire import Wire
from npu_sharding import ShardingError, debug
from npu_sharding._adapter import hooks
from npu_sharding._notation.signature import get_item
from npu_sharding._planning import context
from npu_sharding.testing import assert_matches_whole


class Payloads(Wire):
    """Also keeps what each collective was given, with the group that it went to."""

    def __init__(self):
        super().__init__()
        self.payloads = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        count = len(self.sent)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Padding and a sum of weights are too small to tell anything.
        if len(self.sent) > count and args[0].count_nonzero() > 3:
            self.payloads.append((self.sent[-1][0], (args[-1], args[0].flatten().tolist())))
        return result


def sent_twice(mesh, function, tensors, placements):
    """Return how many payloads the forward pass sends, and the collectives that send one again."""
    args = [place(mesh, t, *p) for t, p in zip(tensors, placements, strict=True)]
    with Payloads() as forward:
        y = next(y for y in tree_leaves(function(*args)) if y.requires_grad)
    grad = place(mesh, torch.randn(y.shape, dtype=y.dtype))
    with Payloads() as backward:
        y.backward(grad)
    sent = [payload for _, payload in forward.payloads]
    again = [collective for collective, payload in backward.payloads if payload in sent]
    return len(forward.payloads), again


def sequence_axes(mesh, function, tensors):
    """Return for each tensor the axes that the op's `sequence=` names."""
    args, axes = [place(mesh, tensor) for tensor in tensors], {}

    def note(prepared, arguments, proceed):
        call = prepared.plan.call
        for slot, dims in zip(call.expanded.inputs, call.binding.factors, strict=True):
            axes[id(get_item(arguments, slot.key, slot.index))] = context.sequence_axes(call, dims)
        return proceed()

    with mock.patch.object(hooks, "call_hooks", [note]), torch.no_grad():
        function(*args)
    return [axes.get(id(arg), ()) for arg in args]


@pytest.mark.cpu_only
def test_no_backward_pass_sends_what_its_forward_pass_sent(make_mesh):
    """Only the first input is sharded along a sequence, since a gathered one is not saved."""
    mesh, rng, sent_forward = make_mesh(2, 2), random.Random(0), 0
    for name, (function, make) in MAIN_CALLS.items():
        tensors = make()
        if is_refused_by_chip(name):
            continue
        if not any(tensor.requires_grad for tensor in tensors):
            continue
        choices = [usual_placements(tensor) for tensor in tensors]
        for i, axes in enumerate(sequence_axes(mesh, function, tensors)[1:], start=1):
            choices[i] = [p for p in choices[i] if p not in map(S, axes)]
        for _ in range(2):
            placements = accepted_placements(name, [rng.choices(x, k=2) for x in choices])
            count, again = sent_twice(mesh, function, tensors, placements)
            sent_forward += count
            assert not again, (name, placements)
    assert sent_forward > 40


@pytest.mark.parametrize("dim", [0, 1], ids=["3 rows", "3 heads"])
def test_packed_documents_need_no_slice_for_an_empty_shard(mesh, dim):
    """The last rank takes part in the exchange of the statistics, with no query of its own."""

    def attend(query, key, value):
        ends = {"actual_seq_qlen": [1, 3], "actual_seq_kvlen": [2, 5]}
        return npu.npu_fusion_attention(query, key, value, 3, "TND", **ends)[:3]

    placements = [[S(dim)], *[[S(1) if dim else R]] * 2]
    tensors = leaf(3, 3, 8), leaf(5, 3, 8), leaf(5, 3, 8)
    assert sent_twice(mesh, attend, tensors, placements)[1] == []
    args = [place(mesh, t, *p) for t, p in zip(tensors, placements, strict=True)]
    with Wire() as wire:
        attend(*args)
    assert {collective for collective, _ in wire.sent} == {"all-reduce"}
    assert_matches_whole(attend, *args)


def test_replicated_query_with_an_empty_slice_is_not_moved(make_mesh):
    """The plan splits a batch of 1 on the first mesh dim, where the query is only sliced."""
    mesh = make_mesh(2, 2)
    query = place(mesh, leaf(1, 3, 4, 4), R, S(2))
    key, value = (place(mesh, leaf(1, 1, 5, 4), S(2), other) for other in (R, S(1)))

    def attend(query, key, value):
        return npu.npu_fusion_attention(query, key, value, 3, "BNSD")[0]

    with Wire() as recorded:
        attend(query, key, value)
    with Wire() as unrecorded, torch.no_grad():
        attend(query, key, value)
    assert recorded.sent == unrecorded.sent
    assert_matches_whole(attend, query, key, value)


def test_call_on_redistributed_inputs_keeps_the_plan(make_mesh):
    """The plan leaves `value` Partial on one mesh dim. A second search would reduce it there."""
    mesh, (attend, make) = make_mesh(2, 2), MAIN_CALLS["attention, SBH"]
    placements = [R, S(2)], [P, P], [P, P]
    assert sent_twice(mesh, attend, make(), placements)[1] == []
    args = [place(mesh, t, *p) for t, p in zip(make(), placements, strict=True)]
    assert_matches_whole(attend, *args)


def norm(x, gamma):
    return npu.npu_rms_norm(x, gamma)[0]


def test_partial_input_is_saved_as_a_shard(mesh):
    x, gamma = place(mesh, leaf(2, 8, 16), P), place(mesh, leaf(16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm(x, gamma)
    assert [t.to_local().shape for t in saved if t.shape == x.shape] == [(2, 2, 16)]


def test_checkpointing_sends_the_input_once_for_each_forward_pass(mesh):
    x, gamma = place(mesh, leaf(2, 8, 16), P), place(mesh, leaf(16))
    with Wire() as wire:
        y = checkpoint(norm, x, gamma, use_reentrant=False)
        y.backward(torch.ones_like(y))
    assert wire.sent == [("reduce-scatter", 2 * 8 * 16 * 4 * 3 // 4)] * 2


def test_output_lies_where_it_does_without_gradients(mesh):
    """After the all-gather of the rows, all inputs are replicated, and the plan still splits."""
    ends = torch.tensor([3, 8])
    x, weight = place(mesh, leaf(8, 1), S(0)), place(mesh, leaf(2, 1, 64))

    def product(x, weight):
        return npu.npu_grouped_matmul([x], [weight], group_list=ends, split_item=2, group_type=0)[0]

    with torch.no_grad():
        assert product(x, weight).placements == (S(1),)
    assert assert_matches_whole(product, x, weight).placements == (S(1),)


def test_plain_table_stays_the_whole_beside_new_shards_of_size_1(mesh):
    x, table = place(mesh, leaf(4, 1, 1, 8), P), torch.randn(1, 1, 1, 8)
    y = assert_matches_whole(lambda x: npu.npu_rotary_mul(x, table, table), x)
    assert isinstance(y, DTensor)


@pytest.mark.cpu_only  # the chips refuse the whole call, with a table for each head
@pytest.mark.parametrize("batch", [4, 2], ids=["2 each", "1 each"])
def test_input_beside_a_plain_table_for_each_ranks_head(make_mesh, batch, without_a_chips_limits):
    """Beside 1 sample on each rank, the table would look like a slice of the batch too."""
    mesh, whole, tables = make_mesh(2, 2), leaf(batch, 3, 2, 8), torch.randn(1, 3, 2, 8)
    expected = npu.npu_rotary_mul(whole, tables, tables)
    (expected_grad,) = torch.autograd.grad(expected, whole, expected)
    x, table = place(mesh, whole, S(3), S(2)), tables.chunk(2, 2)[mesh.get_local_rank(1)]
    with Wire() as wire:
        y = npu.npu_rotary_mul(x, table, table)
        (grad,) = torch.autograd.grad(y, x, y)
    torch.testing.assert_close((y.full_tensor(), grad.full_tensor()), (expected, expected_grad))
    assert wire.sent == [("all-to-all", batch * 3 * 4 * 4 // 2)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("requires_grad", [False, True], ids=["constant", "trained"])
def test_input_is_sent_once_beside_one_plain_table(make_mesh, requires_grad):
    """Both tables must have one shape, so the DTensor is expanded with the plain one."""
    mesh, plain = make_mesh(2, 2), torch.randn(1, 3, 1, 8)
    tensors = leaf(2, 3, 2, 8), torch.randn(1, 3, 1, 8, requires_grad=requires_grad)

    def rotate(x, table):
        return npu.npu_rotary_mul(x, plain, table)

    for of_x, of_table in product([S(3), P], usual_placements(plain)):
        placements = [of_x, S(2)], [of_table, R]
        assert sent_twice(mesh, rotate, tensors, placements)[1] == [], placements
        args = [place(mesh, t, *p) for t, p in zip(tensors, placements, strict=True)]
        assert_matches_whole(rotate, *args)


@pytest.mark.cpu_only
def test_expanded_table_in_a_compiled_graph(make_mesh):
    mesh, plain = make_mesh(2, 2), torch.randn(1, 3, 1, 8)

    def rotate(x, table):
        return npu.npu_rotary_mul(x, plain, table)

    args = place(mesh, leaf(2, 3, 2, 8), S(3), S(2)), place(mesh, leaf(1, 3, 1, 8))
    assert_matches_whole(compiled_on_dtensors(rotate), *args)


@pytest.mark.cpu_only
def test_write_to_an_expanded_table_raises_as_on_whole_tensors(make_mesh):
    mesh = make_mesh(2, 2)
    x, table = place(mesh, leaf(2, 3, 2, 8), S(3), S(2)), place(mesh, torch.randn(1, 3, 1, 8))
    y = npu.npu_rotary_mul(x, torch.randn(1, 3, 1, 8), table)
    table.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(y)


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_plain", [False, True], ids=["one plain table", "two"])
def test_table_is_not_expanded_if_an_output_has_its_shape(
    make_mesh, is_plain, without_a_chips_limits
):
    mesh, x, plain = make_mesh(2, 2), leaf(2, 3, 2, 8), torch.randn(1, 3, 1, 8)
    table = plain if is_plain else leaf(1, 3, 1, 8)
    expected = npu.npu_rotary_mul_backward(x, x, plain, table)
    x, table = place(mesh, x, S(3), S(2)), table if is_plain else place(mesh, table)
    grads = npu.npu_rotary_mul_backward(x, x, plain, table)
    torch.testing.assert_close([grad.full_tensor() for grad in grads], list(expected))


def test_input_is_saved_as_given_if_the_op_refuses_an_expanded_table(make_mesh):
    def require_one_table(r1):
        if r1.shape[0] > 1:
            raise ValueError("the samples must share a table.")

    npu_sharding.spec(
        npu.npu_rotary_mul,
        "input: *b d, r1: *#b d, r2: *#b d, rotate?: d d -> y: *b d",
        split="b",
        plain={"r1": lambda: (2,), "r2": lambda: (2,)},
        requires=require_one_table,
    )
    mesh, table = make_mesh(2, 2), torch.randn(1, 3, 1, 8)
    x = place(mesh, leaf(2, 3, 2, 8), S(3), S(2))
    with Wire() as wire:
        y = npu.npu_rotary_mul(x, table, table)
        torch.autograd.grad(y, x, y)
    assert [collective for collective, _ in wire.sent] == ["all-to-all"] * 2
    assert_matches_whole(lambda x: npu.npu_rotary_mul(x, table, table), x)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["on DTensors", "in sharded"])
def test_users_function_saves_the_tensors_that_it_is_given(mesh, is_sharded):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gamma):
            y, rstd = npu.npu_rms_norm(x, gamma)
            ctx.save_for_backward(x, gamma, rstd)
            return y

        @staticmethod
        def backward(ctx, grad):
            return npu.npu_rms_norm_backward(grad, *ctx.saved_tensors)

    def function(x, gamma):
        return Norm.apply(x, gamma)

    if is_sharded:
        function = npu_sharding.sharded("x: *b d, gamma: d -> y: *b d", split="b")(function)
    tensors = leaf(8, 16), leaf(16)
    _, again = sent_twice(mesh, function, tensors, [[P], [R]])
    assert len(again) == (0 if is_sharded else 1)
    assert_matches_whole(function, place(mesh, tensors[0], P), place(mesh, tensors[1]))


def define_square(name):
    """Return an op and its backward op, with a spec and without fake kernels."""

    @torch.library.custom_op(f"saved_inputs::{name}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    @torch.library.custom_op(f"saved_inputs::{name}_backward", mutates_args=())
    def backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return 2 * grad * x

    square.register_autograd(
        lambda ctx, grad: backward(grad, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    npu_sharding.spec(square, "x: b d -> y: b d", split="b", backward=backward)
    return square, backward


@pytest.mark.parametrize("option", ["fake", "empty"])
def test_backward_op_with_a_fake_kernel_or_empty_borrows_nothing(mesh, option):
    square, backward = define_square(f"with_{option}")
    if option == "fake":
        backward.register_fake(lambda grad, x: torch.empty_like(x))
    else:
        pattern = "grad: b d, x: b d -> grad(x)"
        npu_sharding.spec(backward, pattern, split="b", empty=lambda x: x.clone())
    whole = leaf(5, 8)
    x = place(mesh, whole, S(0))
    y = square(x)
    with Wire() as wire:
        y.backward(torch.ones_like(y))
    assert wire.sent == []
    assert_values(x.grad, 2 * whole.detach())


def test_ranks_borrow_alike_if_only_one_copies_its_saved_tensors(mesh):
    """That rank cannot tell that the backward op gets the forward op's `x`, so none may skip."""
    square, _ = define_square("without_fake")
    whole = leaf(5, 8)
    x = place(mesh, whole, S(0))
    offload = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
    with Wire() as wire:
        with offload if mesh.get_local_rank() == 0 else nullcontext():
            y = square(x)
        y.backward(torch.ones_like(y))
    assert wire.sent == [("all-gather", 3 * 8 * 4)] * 3  # a row of x, then of the gradient and x
    assert_values(x.grad, 2 * whole.detach())


def test_write_to_an_input_raises_as_on_whole_tensors(mesh):
    x, gamma = place(mesh, leaf(2, 8, 16), P) * 1, place(mesh, leaf(16))
    y = norm(x, gamma)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))


def test_tools_see_the_users_call_once(mesh):
    x, gamma = place(mesh, leaf(2, 8, 16), P), place(mesh, leaf(16))
    with debug.traffic() as traffic:
        norm(x, gamma)
    assert (traffic.calls.total(), traffic.total) == (1, 2 * 8 * 16 * 4 * 3 // 4)
    with debug.strict(), Wire() as wire, pytest.raises(ShardingError, match=r"P -> S\(1\)"):
        norm(x, gamma)
    assert wire.sent == []


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(torch.library, "register_autocast"), reason="torch lacks it")
def test_users_op_is_planned_for_the_dtypes_that_autocast_gives(mesh):
    @torch.library.custom_op("saved_inputs::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_fake(torch.empty_like)
    square.register_autograd(
        lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    square.register_autocast("cpu", torch.bfloat16)
    npu_sharding.spec(square, "x: b -> y: b", split="b")
    x = DTensor.from_local(torch.full((8,), 0.5), mesh, [P]).requires_grad_()
    with torch.autocast("cpu"), Wire() as wire:
        y = square(x)
        y.backward(torch.ones_like(y), inputs=[x])
    assert wire.sent[0] == ("reduce-scatter", 8 * 2 * 3 // 4)
    assert "reduce-scatter" not in dict(wire.sent[1:])
    assert_values(y, 4.0)
    assert_values(x.grad.redistribute(placements=[R]), 4.0)
