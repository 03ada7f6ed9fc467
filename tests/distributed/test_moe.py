"""Expert parallelism against an MoE layer that is written densely, in one process."""

import warnings

import pytest
import torch
from support.calls import leaf, npu
from support.device_kernels import device_kernels, replaced_kernels
from support.placing import P, R, S, assert_values, place
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from devtools.byte_cases import expert_parallel
from devtools.wire import Wire
from npu_sharding import ShardingError, moe

EXPERTS, HIDDEN = 8, 6


def dense(tokens, ids, probs, weights):
    rows = torch.einsum("...h,...khn->...kn", tokens, weights[ids]).tanh()
    return (rows * (probs * (ids >= 0))[..., None]).sum(-2)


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
    "padded": lambda n: torch.randint(-4, EXPERTS, (n, 2)).clamp(min=-1),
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


@pytest.mark.parametrize(
    ("ids", "experts", "message"),
    [
        ([[8]], 8, "rank 2 of the mesh are out of range"),
        ([[-2]], 8, "from 0 to 7"),
        ([[2**32]], 8, "from 0 to 7"),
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


def test_padding_sends_nothing_and_gets_a_zero_gradient(mesh):
    tokens = torch.tensor([[2.0] * 1000, [torch.nan] * 1000], requires_grad=True)
    probs = torch.tensor([[3.0, torch.nan], [torch.nan, 1.0]], requires_grad=True)
    ids = torch.tensor([[2 * mesh.get_local_rank(), 8], [-1, 8]])  # its own expert, or none
    with Wire() as wire:
        rows, route = moe.dispatch(tokens, ids, probs, num_experts=8, mesh=mesh, padding_id=8)
        y = moe.combine(rows, route)
        y.sum().backward()
    assert wire.bytes < tokens[0].nbytes
    assert route.counts.tolist() == [1, 0]
    assert (y[:, 0].tolist(), tokens.grad[:, 0].tolist()) == ([6, 0], [3, 0])
    assert probs.grad.tolist() == [[2000, 0], [0, 0]]


def test_probs_that_the_experts_applied_are_not_applied_again(mesh):
    tokens, probs = torch.full((1, 2), 5.0), torch.tensor([[0.25, 2.0]], requires_grad=True)
    rows, route = moe.dispatch(tokens, torch.tensor([[1, 0]]), probs, num_experts=8, mesh=mesh)
    assert route.probs.tolist() == ([] if mesh.get_local_rank() else [2] * 4 + [0.25] * 4)
    y = moe.combine((rows * route.probs[:, None]).square(), route, apply_probs=False)
    y.sum().backward()
    assert y.tolist() == [[1.25**2 + 10**2] * 2]
    assert probs.grad.tolist() == [[25, 200]]


def test_filler_rows_are_zeros_of_the_last_expert_and_reach_no_token(mesh):
    rank, shift = mesh.get_local_rank(), torch.ones((), requires_grad=True)
    tokens, ids = torch.full((1, 1), 3.0, requires_grad=True), torch.tensor([[rank // 3 * 2, -1]])
    rows, route = moe.dispatch(tokens, ids, None, num_experts=8, mesh=mesh, min_rows=2)
    assert route.counts.tolist() == [[3, 0], [1, 1], [0, 2], [0, 2]][rank]
    assert rows.flatten().tolist() == [[3, 3, 3], [3, 0], [0, 0], [0, 0]][rank]
    y = moe.combine(rows + shift, route)
    y.backward()
    assert (y.item(), tokens.grad.item(), shift.grad.item()) == (4, 1, [3, 1, 0, 0][rank])


def call(tokens=2, dtype=torch.bfloat16, width=4, top_k=(2,), probs=torch.bfloat16, experts=8):
    ids = torch.tensor([0, 7]).repeat(tokens * 2)[: torch.Size((tokens, *top_k)).numel()]
    return {
        "tokens": torch.ones(tokens, width, dtype=dtype),
        "expert_ids": ids.view(tokens, *top_k),
        "probs": probs and torch.full((tokens, *top_k), 0.25, dtype=probs),
        "num_experts": experts,
    }


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"dtype": torch.float32}, "'tokens': torch.bfloat16 on rank 0 .* torch.float32 on rank 2"),
        ({"dtype": torch.float16}, "torch.float16 on rank 2"),
        ({"width": 5}, "the width: 4 on rank 0 .* 5 on rank 2"),
        ({"top_k": (3,)}, "top-k: 2 on rank 0 .* 3 on rank 2"),
        ({"top_k": ()}, "top-k: 2 on rank 0 .* 1 on rank 2"),
        ({"probs": torch.float64}, "the dtype of 'probs'"),
        ({"experts": 16}, "'num_experts': 8 on rank 0 .* 16 on rank 2"),
        ({"experts": 9}, "9 experts do not divide|rank 2 of the mesh passed"),
    ],
)
def test_ranks_that_disagree_in_dispatch_all_raise(mesh, odd, message, tokens):
    arguments = call(tokens, **odd) if mesh.get_local_rank() == 2 else call()
    with pytest.raises(ShardingError, match=message):
        moe.dispatch(**arguments, mesh=mesh)


def test_ranks_may_differ_in_their_probs(mesh):
    probs = [None, torch.float32, torch.float16, torch.bfloat16][mesh.get_local_rank()]
    assert_values(moe.combine(*moe.dispatch(**call(probs=probs), mesh=mesh)), 0.5 if probs else 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.half, "'rows': torch.bfloat16 on rank 0 .* torch.float16 on rank 3"),
        (lambda rows: rows[:, :3], "the width of 'rows': 19 on rank 0 .* 3 on rank 3"),
        (lambda rows: rows.clone().requires_grad_(), "needs a gradient: False on rank 0"),
        (lambda rows: rows[1:], "1 fewer than the rows that dispatch|rank 3 of the mesh passed"),
    ],
)
def test_ranks_that_disagree_in_combine_all_raise(mesh, change, message):
    """No other test may use this width: a device waits only for a width that is new to it."""
    rows, route = moe.dispatch(**call(width=19), mesh=mesh)
    with pytest.raises(ShardingError, match=message):
        moe.combine(change(rows) if mesh.get_local_rank() == 3 else rows, route)


@pytest.mark.parametrize("learns_tokens", [False, True])
def test_rank_that_skips_its_experts_takes_on_the_others_dtype_and_width(mesh, learns_tokens):
    tokens = torch.ones(2, 4, requires_grad=learns_tokens)
    weight = torch.eye(4, 3, requires_grad=True)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        rows, route = moe.dispatch(tokens, torch.zeros(2).long(), None, num_experts=8, mesh=mesh)
        y = moe.combine(rows @ weight if len(rows) else rows, route)
    torch.testing.assert_close(y, torch.ones(2, 3, dtype=torch.bfloat16))
    y.sum().backward()
    assert mesh.get_local_rank() or weight.grad.tolist() == [[8] * 3] * 4
    assert not learns_tokens or tokens.grad.tolist() == [[1, 1, 1, 0]] * 2


def test_fp32_probs_and_their_gradient_are_not_rounded_to_the_tokens_dtype(mesh):
    tokens, probs = torch.ones(1, 257).bfloat16(), torch.tensor([[257.0, -256]], requires_grad=True)
    y = moe.combine(*moe.dispatch(tokens, torch.tensor([[0, 1]]), probs, num_experts=8, mesh=mesh))
    y.sum().backward()
    assert (y[0, 0].item(), probs.grad.tolist()) == (1, [[257, 257]])  # bf16 has no 257


@pytest.mark.parametrize("first", [0, 1], ids=["tokens", "probs"])
def test_penalty_on_a_gradient_raises(mesh, first):
    given = leaf(2, 3), leaf(2, 2)
    ids = torch.tensor([[0, 1], [1, 2]])
    y = moe.combine(*moe.dispatch(given[0], ids, given[1], num_experts=8, mesh=mesh))
    (grad,) = torch.autograd.grad(y.sum(), given[first], create_graph=True)
    assert_values(grad, given[1 - first].detach().sum(1, True).expand_as(grad))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(grad.square().sum() + y.sum(), given[1 - first])


@pytest.mark.parametrize("dual", ["tokens", "probs", "rows"])
def test_forward_mode_raises(mesh, dual):
    def marked(name, tensor):
        return forward_ad.make_dual(tensor, torch.ones_like(tensor)) if name == dual else tensor

    def run():
        arguments = {name: marked(name, value) for name, value in call().items()}
        rows, route = moe.dispatch(**arguments, mesh=mesh)
        moe.combine(marked("rows", rows), route)

    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        run()


def test_no_integer_sort_and_no_int64_scatter(mesh):
    seen = set()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            words = "sort", "topk", "unique", "scatter", "index_put", "index_add", "index_copy"
            if any(word in func.name() for word in words):
                seen.add((func.name(), args[0].dtype))
            return func(*args, **(kwargs or {}))

    ids = ROUTINGS["uniform"](5)
    with Ops():
        rows, route = moe.dispatch(leaf(5, 4), ids, leaf(5, 3), num_experts=8, mesh=mesh)
        moe.combine(rows, route).sum().backward()
    assert {op for op in seen if not op[1].is_floating_point} == {("aten::index_add_", torch.int32)}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_waits_for_the_device_once(make_mesh):
    mesh = make_mesh(device="cuda")
    tokens, probs = (torch.rand(8, n, device="cuda", requires_grad=True) for n in (4, 3))
    ids = torch.arange(24, device="cuda").view(8, 3) % 8

    def unwatched(reference, call):
        """The CUDA kernels of the fused ops are the references, which an NPU does not run."""
        torch.cuda.set_sync_debug_mode("default")
        result = reference(**call)
        torch.cuda.set_sync_debug_mode("warn")
        return result

    def waits():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows, route = moe.dispatch(tokens, ids, probs, num_experts=8, mesh=mesh)
            moe.combine(rows, route).sum().backward()
        return [w.filename for w in caught if "called a synchronizing" in str(w.message)]

    kernels = "npu_moe_token_permute", "npu_moe_token_unpermute", "_npu_moe_token_unpermute"
    waits()  # sets up NCCL, and shows that the ranks agree on these rows
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with replaced_kernels(dict.fromkeys(kernels, unwatched)):
            files = waits()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(files) == 1, files
