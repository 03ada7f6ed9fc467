"""Gated experts as trainers run them: compiled, tensor-parallel, under FSDP2, and from a file."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support.calls import leaf, npu
from support.device_kernels import device_kernels
from support.marks import only_with_full
from support.placing import R, S, assert_values, place, torch_before
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard

from devtools.wire import Wire
from npu_sharding import ShardingError, moe
from npu_sharding.moe import _row_check

EXPERTS, HIDDEN, INNER = 8, 4, 8
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def dense(tokens, ids, probs, up, down):
    gate, value = torch.einsum("th,tkhn->tkn", tokens, up[ids]).chunk(2, -1)
    return torch.einsum("tkn,tknh,tk->th", F.silu(gate) * value, down[ids], probs * (ids >= 0))


def product(rows, weight, route):
    groups = {"group_list": route.counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    return npu.npu_grouped_matmul([rows], [route.local(weight)], **groups)[0]


def layer(tokens, ids, probs, up, down, early=False, **options):
    rows, route = moe.dispatch(tokens, ids, probs, num_experts=EXPERTS, **options)
    rows = npu.npu_swiglu(product(rows, up, route))
    rows = rows * route.probs.unsqueeze(1) if early else rows
    return moe.combine(product(rows, down, route), route, apply_probs=not early)


def problem(ids):
    """Return tokens, probs and weights; a gradient; the dense layer's output and gradients."""
    weights = leaf(EXPERTS, HIDDEN, 2 * INNER), leaf(EXPERTS, INNER, HIDDEN)
    given = leaf(len(ids), HIDDEN), leaf(*ids.shape), *weights
    y = dense(given[0], ids, *given[1:])
    seed = torch.randn_like(y)
    return given, seed, (y.detach(), *torch.autograd.grad(y, given, seed))


def assert_equals_dense(function, mesh, ids, **options):
    given, seed, expected = problem(ids)

    def own(tensor):
        return tensor.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()

    local = [own(t).requires_grad_() for t in given]
    y = function(local[0], own(ids), *local[1:], mesh=mesh, **options)
    grads = torch.autograd.grad(y, local, own(seed))
    torch.testing.assert_close([y, *grads], [own(t) for t in expected], **CLOSE)


def routings(steps):
    """Late ones leave ranks without rows, give a rank one row, and route nothing at all."""
    # The same on every device: a rank whose first three counts were equal would recompile late.
    device = torch.get_default_device()
    drawn = [torch.randint(-1, EXPERTS, (24, 2), device="cpu").to(device) for _ in range(steps - 3)]
    lonely = torch.zeros(24, 2).long()
    lonely[0, 0] = 7
    return [*drawn, torch.randint(2, (24, 2)), lonely, torch.full((24, 2), -1)]


@pytest.mark.parametrize("is_950", [False, True])
def test_rank_without_rows_needs_no_branch_on_strict_kernels(mesh, is_950):
    with device_kernels(is_950=is_950):
        for ids in routings(4):
            assert_equals_dense(layer, mesh, ids, min_rows=2, early=is_950)


@pytest.mark.parametrize("early", [False, True])
def test_no_new_graph_after_the_first_step(mesh, early):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    compiled, graphs = torch.compile(layer, backend=counter), []
    # Older versions make one more graph when a rank first receives no tokens.
    for step, ids in enumerate(routings(23)[:20] if torch_before("2.13") else routings(20)):
        with torch._dynamo.config.patch(error_on_recompile=step > 2):
            assert_equals_dense(compiled, mesh, ids, min_rows=2, early=early)
        graphs.append(counter.frame_count)
    assert graphs[2 if torch_before("2.13") else 0] == graphs[-1] > 0


@pytest.mark.slow
def test_one_full_graph_when_scalars_are_captured(mesh):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for ids in routings(20):
            assert_equals_dense(compiled, mesh, ids)
        weights = leaf(2, HIDDEN, 2 * INNER), leaf(2, INNER, HIDDEN)
        bad = leaf(6, HIDDEN), torch.full((6, 2), 6 + mesh.get_local_rank()), leaf(6, 2), *weights
        with pytest.raises(ShardingError, match="rank 2 of the mesh are out of range"):
            compiled(*bad, mesh=mesh)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "is_one_graph"), [("count", True), ("dtype", False)])
def test_graph_that_changes_on_one_rank_raises_on_all(mesh, monkeypatch, fault, is_one_graph):
    """As on an accelerator, where a rank may go on without reading the others' row metadata."""
    monkeypatch.setattr(_row_check, "_read_would_sync", lambda tensor: True)
    monkeypatch.setattr(_row_check, "_pending_checks", [])
    torch.compiler.reset()
    ids = torch.arange(8)

    @torch.compile(backend="eager", fullgraph=is_one_graph)
    def round_trip(tokens, fault):
        rows, route = moe.dispatch(tokens, ids, None, num_experts=8, mesh=mesh)
        if not is_one_graph:
            torch._dynamo.graph_break()
        rows = rows.half() if fault == "dtype" else rows
        return moe.combine(torch.cat((rows, rows)) if fault == "count" else rows, route)

    tokens = torch.randn(8, 4)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for unread in (0, int(is_one_graph)):
            assert_values(round_trip(tokens, None), tokens)
            assert len(_row_check._pending_checks) == unread
        with pytest.raises(ShardingError, match=r"on rank 1|8 more than|rank 1 of the mesh passed"):
            round_trip(tokens, fault if mesh.get_local_rank() == 1 else None)


def split_layer(tokens, ids, probs, gate, value, down, grid, early):
    meshes = {"mesh": grid["ep"], "tp_mesh": grid["tp"]}
    rows, route = moe.dispatch(tokens, ids, probs, num_experts=EXPERTS, min_rows=2, **meshes)
    rows = F.silu(product(rows, gate, route)) * product(rows, value, route)
    rows = rows * route.probs.unsqueeze(1) if early else rows
    return moe.combine(product(rows, down, route), route, apply_probs=not early)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("highest", [EXPERTS, 2], ids=["uniform", "a rank without rows"])
@pytest.mark.parametrize("placements", [(S(0), S(0)), (S(0), R), (R, R), "ep", "plain"], ids=str)
def test_tensor_parallel_experts(make_mesh, placements, highest, early):
    grid, ids = make_mesh(2, 2, names=("ep", "tp")), torch.randint(-1, highest, (11, 3))
    (tokens, probs, up, down), seed, expected = problem(ids)

    def placed(tensor):
        if placements == "plain":
            own = tensor.detach().chunk(2)[grid["ep"].get_local_rank()]
            return own.requires_grad_(tensor.requires_grad)
        on_ep = placements == "ep"
        return place(grid["ep"], tensor, S(0)) if on_ep else place(grid, tensor, *placements)

    given = [placed(tokens), placed(probs)]
    weights = [place(grid, w, S(0), S(2)) for w in up.chunk(2, 2)] + [place(grid, down, S(0), S(1))]
    y = split_layer(given[0], placed(ids), given[1], *weights, grid, early)
    grads = torch.autograd.grad(y, given + weights, placed(seed))
    assert getattr(y, "placements", None) == getattr(given[0], "placements", None)
    by_token = map(placed, expected[:3]) if placements == "plain" else expected[:3]
    wanted = *by_token, *expected[3].chunk(2, 2), expected[4]
    for actual, value in zip((y, *grads), wanted, strict=True):
        assert_values(actual, value, **CLOSE)


@pytest.mark.slow
@pytest.mark.skipif(torch_before("2.13"), reason="it cannot trace DTensors of unknown length")
@pytest.mark.parametrize("fullgraph", [only_with_full(False), True])
def test_tensor_parallel_experts_on_dtensors_compile(make_mesh, fullgraph):
    torch.compiler.reset()
    grid, counter = make_mesh(2, 2, names=("ep", "tp")), CompileCounterWithBackend("aot_eager")
    compiled, graphs = torch.compile(split_layer, backend=counter, fullgraph=fullgraph), []
    for ids in routings(7):
        (tokens, probs, up, down), seed, expected = problem(ids)
        given = [place(grid, t, S(0), S(0)) for t in (tokens, ids, probs, seed)]
        weights = [place(grid, w, S(0), S(2)) for w in up.chunk(2, 2)]
        with torch._dynamo.config.patch(capture_scalar_outputs=fullgraph):
            y = compiled(*given[:3], *weights, place(grid, down, S(0), S(1)), grid, True)
        grads = torch.autograd.grad(y, (given[0], given[2]), given[3])
        for actual, value in zip((y, *grads), expected, strict=False):
            assert_values(actual, value, **CLOSE)
        graphs.append(counter.frame_count)
    assert graphs[2] == graphs[-1] > 0


@pytest.mark.full  # over a minute when Inductor's cache is empty
@pytest.mark.slow
@pytest.mark.skipif(torch_before("2.13"), reason="it cannot trace DTensors of unknown length")
def test_inductor_orders_the_collectives_alike_along_tp(make_mesh):
    torch.compiler.reset()
    grid, tokens, probs = make_mesh(2, 2, names=("ep", "tp"), timeout=300), leaf(4, 3), leaf(4)
    meshes = {"mesh": grid["ep"], "tp_mesh": grid["tp"]}

    @torch.compile(fullgraph=True)
    def round_trip(tokens, ids, probs):
        return moe.combine(*moe.dispatch(tokens, ids, probs, num_experts=4, **meshes))

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        results = round_trip(tokens, torch.arange(4), probs), tokens * probs[:, None]
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.sum(), (tokens, probs))] for y in results)
    )


def test_partial_rows_are_reduced_after_each_tokens_rows_are_summed(make_mesh):
    grid = make_mesh(2, 2, names=("ep", "tp"))
    tokens, probs, ids = leaf(5, 16), leaf(5, 8), torch.arange(8).repeat(5, 1)
    weights = [place(grid, leaf(8, 16, 16), S(0), S(dim)) for dim in (2, 2, 1)]
    with Wire() as wire:
        split_layer(tokens, ids, probs, *weights, grid, early=False).sum().backward()
    reduced = sorted(size for kind, size in wire.sent if "reduce" in kind)
    assert reduced == [probs.nbytes, tokens.nbytes, tokens.nbytes]  # the rows are 8 times that


def test_rows_that_are_replicated_along_tp_count_once(make_mesh):
    grid, tokens, probs = make_mesh(2, 2, names=("ep", "tp")), leaf(1, 3), leaf(1, 2)
    meshes = {"mesh": grid["ep"], "tp_mesh": grid["tp"]}
    rows, route = moe.dispatch(tokens, torch.tensor([[0, 7]]), probs, num_experts=8, **meshes)
    y, expected = moe.combine(rows.square(), route), tokens.square() * probs.sum()
    torch.testing.assert_close(
        *([v, *torch.autograd.grad(v.sum(), (tokens, probs))] for v in (y + 0, expected))
    )


@pytest.mark.parametrize("placement", [R, S(1)], ids=str)
def test_weight_that_is_not_sharded_by_expert_is_refused(mesh, placement):
    _, route = moe.dispatch(leaf(1, 3), torch.tensor([0]), None, num_experts=8, mesh=mesh)
    with pytest.raises(ShardingError, match=r"Shard\(0\) on dispatch's 'mesh'"):
        route.local(place(mesh, leaf(8, 4, 4), placement))


class Experts(nn.Module):
    def __init__(self, mesh, up, down):
        super().__init__()
        self.mesh = mesh
        self.up, self.down = (nn.Parameter(place(mesh, w.detach(), S(0))) for w in (up, down))

    def forward(self, tokens, ids, probs):
        return layer(tokens, ids, probs, self.up, self.down, mesh=self.mesh, min_rows=2)


@pytest.mark.parametrize("highest", [EXPERTS, 2], ids=["uniform", "a rank without rows"])
def test_experts_under_fsdp2(make_mesh, highest):
    grid, ids = make_mesh(2, 2, names=("dp", "ep")), torch.randint(highest, (12, 2))
    (tokens, probs, *weights), seed, expected = problem(ids)
    experts = fully_shard(Experts(grid["ep"], *weights), mesh=grid["dp"])
    own = [t.detach().chunk(4)[dist.get_rank()] for t in (tokens, ids, probs, seed, expected[0])]
    y = experts(*own[:3])
    y.backward(own[3])
    assert_values(y, own[4], **CLOSE)
    replicas = 1 if torch_before("2.9") else 2  # FSDP2 averages over "dp", where older gloo sums
    for weight, grad in zip(experts.parameters(), expected[3:], strict=True):
        assert len(weight.to_local()) == EXPERTS // 4
        assert_values(weight.grad, grad / replicas, **CLOSE)


def test_checkpoint_of_four_expert_ranks_loads_on_two(make_mesh, tmp_path):
    line, grid, ids = make_mesh(), make_mesh(2, 2, names=("dp", "ep")), routings(4)[0]
    (tokens, probs, *weights), _, expected = problem(ids)
    folder = [tmp_path]
    dist.broadcast_object_list(folder)
    dcp.save(Experts(line, *weights).state_dict(), checkpoint_id=folder[0])
    loaded = fully_shard(Experts(grid["ep"], *map(torch.zeros_like, weights)), mesh=grid["dp"])
    dcp.load(loaded.state_dict(), checkpoint_id=folder[0])
    own = [t.detach().chunk(4)[dist.get_rank()] for t in (tokens, ids, probs, expected[0])]
    assert_values(loaded(*own[:3]), own[3], **CLOSE)
