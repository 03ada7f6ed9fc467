"""A gated delta rule, as an `autograd.Function` under `sharded(sequence=)`."""

import pytest
import torch
import torch.nn.functional as F
from support.generated import HAS_BALANCER, Given, outcome
from support.placing import S, place

from devtools.wire import Wire
from npu_sharding import sharded


def recurrence(q, k, v, gate, beta):
    """Each group of value heads shares a query and a key head, as in Qwen3.5."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, rows = q.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * gate[:, t, :, None, None].exp()
        error = v[:, t] - (k[:, t, :, None] @ state)[:, :, 0]
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        rows.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(rows, 1), state


class DeltaRule(torch.autograd.Function):
    """Like a fused kernel, it keeps its inputs and computes the states again."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return recurrence(*inputs)

    @staticmethod
    def backward(ctx, *grads):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            return torch.autograd.grad(recurrence(*inputs), inputs, grads)


@sharded(
    """q: b s n k, k: b s n k, v: b s (n g) v, gate: b s (n g), beta: b s (n g)
    -> y: b s (n g) v, state: b (n g) k v""",
    split="b n g",
    sequence="s",
)
def delta_rule(q, k, v, gate, beta):
    return DeltaRule.apply(q, k, v, gate, beta)


def inputs(key_heads, length):
    q, k = F.normalize(torch.randn(2, 1, length, key_heads, 4), dim=-1)
    gate, beta = -torch.rand(1, length, 8), torch.rand(1, length, 8)
    return [x.clone().requires_grad_() for x in (q, k, torch.randn(1, length, 8, 6), gate, beta)]


@pytest.mark.parametrize(
    ("shape", "key_heads", "length", "is_balanced"),
    [((4,), 4, 7, False), ((4,), 2, 8, True), ((2, 2), 8, 8, False)],
    ids=str,
)
def test_it_gives_the_whole_calls_results(make_mesh, rng, shape, key_heads, length, is_balanced):
    if is_balanced and not HAS_BALANCER:
        pytest.skip("torch has no such balancer yet")
    given = [Given(x, [S(1)] * len(shape), (1,)) for x in inputs(key_heads, length)]
    mesh, balanced = make_mesh(*shape), (is_balanced, is_balanced)
    assert outcome(rng, mesh, delta_rule, recurrence, given, [(1,), ()], balanced) == "right"


def test_it_trades_its_sequence_for_heads_with_the_bytes_of_ulysses_by_hand(mesh):
    def by_hand(*args):
        by_head = [x.redistribute(placements=[S(2)]).to_local() for x in args]
        y, _ = DeltaRule.apply(*by_head)
        return type(args[0]).from_local(y, mesh, [S(2)]).redistribute(placements=[S(1)])

    wholes, results = inputs(4, 8), []
    for function in (lambda *args: delta_rule(*args)[0], by_hand):
        args = [place(mesh, x, S(1)) for x in wholes]
        with Wire() as wire:
            y = function(*args)
            y.backward(y.detach())
        assert [x.placements for x in (y, *(x.grad for x in args))] == [(S(1),)] * 6
        assert {kind for kind, _ in wire.sent} == {"all-to-all"}
        results.append(wire.bytes)
    # Each input and y is sent once in each pass: three quarters of a rank's quarter.
    assert results == [2 * sum(x.nbytes for x in (*wholes, wholes[2])) * 3 // 16] * 2
