"""Expert parallelism on meshes of two dims: flattened, out of order, or with a `tp_mesh`."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor._api as dtensor_api
import torch.distributed.tensor._redistribute as torch_moves
from support.calls import leaf
from support.placing import P, R, S, assert_values, place, strided
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from npu_sharding import ShardingError, debug, moe
from npu_sharding.moe._header import checksum


@pytest.fixture
def grid(make_mesh):
    return make_mesh(2, 2, names=("ep", "tp"))


@pytest.fixture
def _without_torchs_redistribute(monkeypatch):
    def refuse(local, source, target, *_, **__):
        """Torch also comes here to relabel the gradient of a `Partial`."""
        pairs = zip(source.placements, target.placements, strict=True)
        assert all(a == b or (a, b) == (R, P) for a, b in pairs), (source, target)
        return local

    for module in (dtensor_api, torch_moves):
        monkeypatch.setattr(module, "redistribute_local_tensor", refuse, raising=False)


def dispatch(grid, tokens, ids, probs=None, **options):
    meshes = {"mesh": grid["ep"], "tp_mesh": grid["tp"]} | options
    return moe.dispatch(tokens, ids, probs, num_experts=4, **meshes)


def assert_same_shard(actual, expected):
    assert actual.placements == expected.placements
    torch.testing.assert_close(actual.to_local(), expected.to_local())


@pytest.mark.cpu_only
def test_replicated_tokens_come_back_unchanged_beside_a_flattened_mesh(mesh):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    tokens, ids = torch.arange(1.0, 6)[:, None].requires_grad_(), torch.arange(5) % 4
    given = place(grid, tokens)
    y = moe.combine(
        *moe.dispatch(given, place(grid, ids), None, num_experts=4, mesh=grid._flatten())
    )
    (grad,) = torch.autograd.grad(y, given, place(grid, 10 * tokens.detach()))
    assert y.to_local().flatten().tolist() == [1, 2, 3, 4, 5]
    assert grad.to_local().flatten().tolist() == [10, 20, 30, 40, 50]


@pytest.mark.usefixtures("_without_torchs_redistribute")
@pytest.mark.parametrize("has_tp", [False, True])
@pytest.mark.parametrize(
    ("given", "gradient"),
    [
        ((R, R), (S(0), S(0))),
        ((S(0), S(0)), (P, P)),
        ((R, S(0)), (S(1), R)),
        ((S(0), R), (R, P)),
        ((S(0), strided(0)), (R, R)),
    ],
    ids=str,
)
def test_tokens_and_gradients_move_by_our_redistribution(grid, mesh, given, gradient, has_tp):
    count = 8 if given[1] == strided(0) else 5
    tokens, probs, seed = leaf(count, 3), leaf(count, 2), torch.randn(count, 3)
    whole = tokens * probs.sum(1, keepdim=True)
    expected = whole, *torch.autograd.grad(whole, (tokens, probs), seed)
    inputs = place(grid, tokens, *given), place(grid, probs, R, S(0))
    ids = place(grid, torch.randint(4, (count, 2)), S(0), R)
    options = {} if has_tp else {"mesh": mesh, "tp_mesh": None}
    y = moe.combine(*dispatch(grid, inputs[0], ids, inputs[1], **options))
    grads = torch.autograd.grad(y, inputs, place(grid, seed, *gradient))
    for actual, value, like in zip((y, *grads), expected, (inputs[0], *inputs), strict=True):
        assert_same_shard(actual, place(grid, value.detach(), *like.placements))


@pytest.mark.parametrize("placement", [R, P, S(0), S(1)], ids=str)
def test_rows_in_any_placement_along_tp(grid, placement):
    tokens, probs = leaf(3, 5), leaf(3, 1)
    ids = torch.tensor([[0], [1], [0]]) + 2 * grid["ep"].get_local_rank()
    rows, route = dispatch(grid, tokens, ids, probs)
    wanted = rows.to_local().detach()
    placed = place(grid["tp"], wanted.requires_grad_(), placement)
    y = moe.combine(placed, route)
    grad_rows, grad_probs = torch.autograd.grad(y.sum(), (placed, probs))
    torch.testing.assert_close([y, grad_probs], [tokens * probs, tokens.sum(1, keepdim=True)])
    assert_values(grad_rows, probs.detach()[[0, 2, 1]].expand(3, 5))


@pytest.mark.cpu_only
@pytest.mark.parametrize("ranks", [[[0, 2], [1, 3]], [0, 2, 1, 3]], ids=str)
def test_weight_on_a_mesh_in_another_order_is_refused(mesh, ranks):
    other = DeviceMesh("cpu", ranks)
    _, route = moe.dispatch(leaf(1, 3), torch.tensor([0]), None, num_experts=4, mesh=mesh)
    with pytest.raises(ShardingError, match=r"has the ranks \[0, 1, 2, 3\]"):
        route.local(place(other, torch.arange(4.0), *[S(0)] * other.ndim))


@pytest.mark.cpu_only
def test_tp_mesh_whose_ranks_hold_different_experts_is_refused(mesh):
    other = DeviceMesh("cpu", [[0, 3], [2, 1]], mesh_dim_names=("ep", "tp"))
    with pytest.raises(ShardingError, match="hold different experts"):
        dispatch(other, leaf(1, 3), torch.tensor([0]))


@pytest.mark.cpu_only
def test_weight_in_another_order_is_refused_under_tp_mesh(grid):
    other = DeviceMesh("cpu", [[2, 3], [0, 1]])
    _, route = dispatch(grid, leaf(1, 3), torch.tensor([0]))
    with pytest.raises(ShardingError, match="in that order"):
        route.local(place(other, torch.arange(4.0), S(0), R))


def test_weight_on_two_mesh_dims_in_order(grid, mesh):
    _, route = moe.dispatch(leaf(1, 3), torch.tensor([0]), None, num_experts=4, mesh=mesh)
    assert route.local(place(grid, torch.arange(4.0), S(0), S(0))).tolist() == [dist.get_rank()]


@pytest.mark.parametrize("experts", [7, 5, 9])
def test_weight_with_another_number_of_experts_is_refused_on_all_ranks(mesh, experts):
    _, route = moe.dispatch(leaf(1, 3), torch.tensor([0]), None, num_experts=8, mesh=mesh)
    with pytest.raises(ShardingError, match=rf"the weight is \[{experts}, 2\]"):
        route.local(place(mesh, leaf(experts, 2), S(0)))


def test_weight_on_tp_mesh_alone_has_this_ranks_experts(grid):
    _, route = dispatch(grid, leaf(1, 3), torch.tensor([0]))
    weight = torch.randn(2, 3)
    assert_values(route.local(place(grid["tp"], weight, S(1))), weight)
    with pytest.raises(ShardingError, match=r"Shard\(0\) on dispatch's 'mesh'"):
        route.local(place(grid["tp"], torch.randn(4, 3), S(0)))


@pytest.mark.parametrize(
    ("usual", "odd", "min_rows"),
    [
        ([[0, 3]], [[1, 2]], 0),
        ([[0, 3]], [[3, 0]], 0),
        ([[2], [0]], [[0], [1]], 0),
        ([[0]], [[0], [-1]], 0),
        ([[0]], [[0]], 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_mesh", [True, False])
def test_different_calls_along_tp_raise_on_all_ranks(grid, usual, odd, min_rows, has_mesh):
    is_odd = dist.get_rank() == 3 if has_mesh else grid["tp"].get_local_rank() == 1
    ids, options = torch.tensor(odd if is_odd else usual), {} if has_mesh else {"mesh": None}
    with pytest.raises(ShardingError, match="along 'tp_mesh' passed different"):
        dispatch(grid, leaf(len(ids), 3), ids, min_rows=min_rows * is_odd, **options)


def test_checksum_tells_all_small_routings_apart(mesh):
    routings = torch.tensor(list(itertools.product(range(4), repeat=4))).view(-1, 2, 2).int()
    assert len({int(checksum(ids)) for ids in routings}) == len(routings)


def on_tp(local, like):
    return DTensor.from_local(local, like.device_mesh, like.placements)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.to_local(),
        lambda rows: on_tp(rows.to_local()[1:], rows),
        lambda rows: on_tp(rows.to_local()[:, 1:], rows),
        lambda rows: rows.double(),
        lambda rows: rows.unsqueeze(0),
    ],
    ids=["plain", "a row short", "narrow", "dtype", "3-D"],
)
@pytest.mark.parametrize("has_mesh", [True, False])
def test_bad_rows_on_one_rank_raise_along_tp_too(grid, change, has_mesh):
    """No other test may use this width: on a device, only rows with new metadata are awaited."""
    is_odd = dist.get_rank() == 3 if has_mesh else grid["tp"].get_local_rank() == 1
    options = {} if has_mesh else {"mesh": None}
    rows, route = dispatch(grid, torch.ones(2, 17), torch.tensor([0, 3]), **options)
    with pytest.raises(ShardingError, match=r"moe\.combine"):
        moe.combine(change(rows) if is_odd else rows, route)


@pytest.mark.parametrize("changed", ["rows", "frozen rows", "probs", "weight"])
def test_change_in_place_before_the_backward_pass_raises(grid, changed):
    rows, route = dispatch(grid, torch.ones(2, 3), torch.tensor([0, 3]), leaf(2))
    weight = place(grid, leaf(4, 3, 3).requires_grad_(changed != "frozen rows"), S(0), S(1))
    rows = rows @ route.local(weight).sum(0)
    assert rows.placements == (P,)
    y = moe.combine(rows, route)
    with torch.no_grad():
        {"probs": route.probs, "weight": weight}.get(changed, rows).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_probs_changed_in_place_before_combine_count_in_the_gradient(grid):
    tokens, probs = torch.full((2, 1), 5.0), torch.ones(2, requires_grad=True)
    rows, route = dispatch(grid, tokens, torch.tensor([0, 3]), probs)
    route.probs.mul_(2)
    y = moe.combine(rows, route)
    y.sum().backward()
    assert (y.flatten().tolist(), probs.grad.tolist()) == ([10, 10], [10, 10])


@pytest.mark.parametrize("placements", [(S(0), S(0)), (R, R)], ids=str)
def test_result_may_be_changed_in_place(grid, mesh, placements):
    tokens, ids = (place(grid, t, *placements) for t in (leaf(5, 2), torch.arange(5) % 4))
    moe.combine(*moe.dispatch(tokens, ids, None, num_experts=4, mesh=mesh)).mul_(3).sum().backward()
    assert_values(tokens.grad, 3)


def test_strict_mode_lets_moe_gather_and_reduce(make_mesh):
    grid, tokens = make_mesh(2, 2, names=("ep", "tp")), torch.randn(4, 3)
    given = tokens, torch.arange(4), torch.ones(4)
    with debug.strict():
        sharded = [place(grid["tp"], tensor, S(0)) for tensor in given]
        rows, route = moe.dispatch(*sharded, num_experts=4, mesh=grid["ep"], tp_mesh=grid["tp"])
        y = moe.combine(rows, route)
    assert_values(y, tokens)
