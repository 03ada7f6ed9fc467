"""Expert parallelism against an MoE layer that is written densely, in one process."""

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import device_kernels
from support.placing import P, R, S, assert_values, place
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from benchmarks.bytes_sent import expert_parallel
from benchmarks.wire import Wire
from npu_sharding import ShardingError, moe

EXPERTS, HIDDEN = 8, 6


def dense(tokens, ids, probs, weights):
    return (torch.einsum("...h,...khn->...kn", tokens, weights[ids]).tanh() * probs[..., None]).sum(
        -2
    )


def layer(tokens, ids, probs, weights, mesh):
    rows, route = moe.dispatch(tokens, ids, probs, num_experts=EXPERTS, mesh=mesh)
    if len(rows) == 0:  # cut off from `rows` on purpose: the backward pass must not hang
        return moe.combine(weights[:0, 0] * 1, route)
    options = {"group_list": route.counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    return moe.combine(npu.npu_grouped_matmul([rows], [weights], **options)[0].tanh(), route)


ROUTINGS = {
    "uniform": lambda n: torch.rand(n, EXPERTS).topk(3).indices,
    "all on one expert": lambda n: torch.full((n, 2), 5, dtype=torch.int32),
    "top-1": lambda n: torch.randint(EXPERTS, (n, 1)),
}


def problem(ids):
    given = leaf(*ids.shape[:-1], HIDDEN), leaf(*ids.shape), leaf(EXPERTS, HIDDEN, 4)
    y = dense(given[0], ids, *given[1:])
    seed = torch.randn_like(y)
    return given, seed, (y, *torch.autograd.grad(y, given, seed))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("shares", [[3, 3, 3, 3], [7, 0, 1, 0], [0, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_plain_tokens(mesh, routing, shares, reentrant):
    ids, rank = ROUTINGS[routing](sum(shares)), mesh.get_local_rank()
    given, seed, expected = problem(ids)

    def own(tensor, sizes=shares):
        return tensor.detach().split(sizes)[rank]

    tokens, probs, weights = (
        t.requires_grad_() for t in (own(given[0]), own(given[1]), own(given[2], 2))
    )
    args = tokens, own(ids), probs, weights, mesh
    with device_kernels(is_950=True):
        y = layer(*args) if reentrant is None else checkpoint(layer, *args, use_reentrant=reentrant)
        y.backward(own(seed))
    torch.testing.assert_close([y, tokens.grad, probs.grad], [own(t) for t in expected[:3]])
    torch.testing.assert_close(weights.grad, own(expected[3], 2))


@pytest.mark.parametrize("placements", [(S(0), S(1)), (S(0), S(0)), (S(1), R), (R, R)], ids=str)
def test_dtensor_tokens_come_back_as_they_were_placed(make_mesh, placements):
    grid, line = make_mesh(2, 2), make_mesh()
    ids = ROUTINGS["uniform"](15).view(3, 5, 3)
    given, seed, expected = problem(ids)
    tokens, probs, weights = (
        place(grid, given[0], *placements),
        place(grid, given[1]),
        place(line, given[2], S(0)),
    )
    y = layer(tokens, place(grid, ids, *placements), probs, weights.to_local(), line)
    y.backward(place(grid, seed, *placements))
    assert y.placements == placements
    for actual, wanted in zip((y, tokens.grad, probs.grad, weights.grad), expected, strict=True):
        assert_values(actual, wanted.detach(), atol=1e-4, rtol=1e-4)


def test_rows_are_grouped_by_expert_in_the_order_of_the_tokens(mesh):
    rank = mesh.get_local_rank()
    tokens = torch.tensor([[10.0 * rank], [10.0 * rank + 1]])
    rows, route = moe.dispatch(
        tokens, torch.tensor([[1, 0], [1, 7]]), None, num_experts=8, mesh=mesh
    )
    assert route.counts.tolist() == [[4, 8], [0, 0], [0, 0], [0, 4]][rank]
    first = [0, 10, 20, 30, 0, 1, 10, 11, 20, 21, 30, 31]
    assert rows.flatten().tolist() == [first, [], [], [1, 11, 21, 31]][rank]
    assert_values(moe.combine(rows, route), 2 * tokens)


def test_without_a_mesh_nothing_is_sent(mesh):
    ids = ROUTINGS["uniform"](9)
    (tokens, probs, weights), _, expected = problem(ids)
    with Wire() as wire:
        y = layer(*(place(mesh, t, S(0)) for t in (tokens, ids, probs)), weights, None)
    assert wire.sent == []
    assert_values(y, expected[0].detach())


def test_rank_whose_tokens_need_no_gradient_still_sends_the_others(mesh):
    tokens = torch.ones(2, 3, requires_grad=mesh.get_local_rank() == 0)
    rows, route = moe.dispatch(tokens, torch.tensor([[3], [7]]), None, num_experts=8, mesh=mesh)
    moe.combine(rows * 5, route).sum().backward()
    assert tokens.grad is None if mesh.get_local_rank() else tokens.grad.tolist() == [[5] * 3] * 2


def test_half_the_bytes_of_a_row_for_each_expert(mesh):
    ours, usual = expert_parallel(mesh)
    assert 0 < ours <= 0.5 * usual


def test_one_host_synchronisation(mesh):
    reads = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Reads():
        moe.combine(
            *moe.dispatch(leaf(5, 4), ROUTINGS["uniform"](5), leaf(5, 3), num_experts=8, mesh=mesh)
        )
    waiting = {
        "item",
        "tolist",
        "cpu",
        "numpy",
        "nonzero",
        "bincount",
        "unique",
        "__bool__",
        "__int__",
    }
    assert [name for name in reads if name in waiting] == ["tolist"]


@pytest.mark.parametrize(
    ("ids", "experts", "message"),
    [
        ([[8]], 8, "rank 2 of the mesh are out of range"),
        ([[-1]], 8, "from 0 to 7"),
        ([[0]], 6, "6 experts do not divide among 4"),
        ([[0], [1]], 8, r"Pass int32 or int64 \[T, K\]|rank 2 of the mesh passed"),
    ],
)
def test_one_ranks_fault_raises_on_all(mesh, ids, experts, message):
    ids = torch.tensor(ids if mesh.get_local_rank() == 2 else [[0]])
    with pytest.raises(ShardingError, match=message):
        moe.dispatch(torch.ones(1, 4), ids, None, num_experts=experts, mesh=mesh)


@pytest.mark.parametrize("placement", [P, S(1)], ids=str)
def test_tokens_must_be_whole(mesh, placement):
    with pytest.raises(ShardingError, match="sharded by token"):
        moe.dispatch(
            place(mesh, torch.ones(4, 4), placement),
            place(mesh, torch.zeros(4).long()),
            None,
            num_experts=4,
            mesh=mesh,
        )
