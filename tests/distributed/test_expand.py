"""The `expand` that lets an input be saved in new shards beside a plain tensor."""

from itertools import product

import pytest
import torch
from support.calls import leaf
from support.placing import P, R, S, place, strided
from torch.distributed.device_mesh import DeviceMesh

from devtools.wire import Wire
from npu_sharding._adapter import expand
from npu_sharding._adapter.redistribution import redistribute
from npu_sharding._notation.rules import REPLICATE


def expanded(table):
    return expand.expand(table, {0: 3, 2: 5}, "an op", "table")


def gathered(tensor):
    """torch's `full_tensor` does not take every strided shard."""
    return redistribute(tensor, (REPLICATE,) * tensor.device_mesh.ndim, "", "").to_local()


@pytest.mark.parametrize("length", [8, 7], ids=["even", "uneven"])
def test_values_and_gradients_in_all_placements(make_mesh, rng, length):
    mesh, whole, grad = make_mesh(2, 2), leaf(1, length, 1), torch.randn(3, length, 5)
    of_table = [R, P, S(1), strided(1)]
    of_grad = [*of_table, S(0), S(2), strided(2)]
    for placements in [*product(of_table, repeat=2)] * 3:
        table = place(mesh, whole, *placements)
        incoming = place(mesh, grad, *rng.choices(of_grad, k=2))
        with Wire() as wire:
            result = expanded(table)
            (outgoing,) = torch.autograd.grad(result, table, incoming)
        assert wire.sent == []
        assert result.placements == placements
        torch.testing.assert_close(gathered(result), whole.expand(3, length, 5))
        torch.testing.assert_close(gathered(outgoing), grad.sum((0, 2), keepdim=True))


def test_second_derivative(mesh):
    """The sum of 15 copies of t**3 has the slope 45 t**2, and that has the slope 90 t."""
    whole = leaf(1, 8, 1)
    table = place(mesh, whole, S(1))
    (slope,) = torch.autograd.grad(expanded(table).pow(3).sum(), table, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), table)
    torch.testing.assert_close(gathered(curvature), 90 * whole)


def test_derivative_that_gives_no_gradient_leaves_none(mesh):
    class Constant(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    table = place(mesh, leaf(1, 8, 1), S(1))
    result = Constant.apply(expanded(table))
    result.backward(result.detach())
    assert table.grad is None


@pytest.mark.cpu_only
def test_rank_outside_the_mesh_gets_the_shapes(mesh):
    table = place(DeviceMesh("cpu", [1, 3]), leaf(1, 8, 1), S(1))
    result = expanded(table)
    result.backward(result.detach())
    assert (result.shape, table.grad.shape) == ((3, 8, 5), (1, 8, 1))
    assert table.grad.to_local().numel() == (4 if mesh.get_local_rank() in (1, 3) else 0)
