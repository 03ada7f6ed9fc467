"""Each form of the quantised matmuls on DTensors, as strictly as Ascend 950 would run it."""

import pytest
import torch
from support.device_kernels import chip_kernels
from support.marks import refused_on
from support.placing import P, R, S
from support.quantised_products import EXAMPLES, assert_result, laid_out, op_for, run
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from devtools.wire import Wire
from npu_sharding._adapter import registry
from npu_sharding._notation.rules import rules_of

pytestmark = refused_on("A2 A3", "quantised floats")


def distribute(mesh, whole, placements):
    """Each shard is contiguous, whatever the whole is. `Partial` is whole on the last rank."""
    local = whole
    for mesh_dim, placement in enumerate(placements):
        ranks, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
        if placement.is_shard():
            size = local.shape[placement.dim]
            step = -(-size // ranks)
            start = min(rank * step, size)
            local = local.narrow(placement.dim, start, min(step, size - start))
        elif placement.is_partial() and rank != ranks - 1:
            local = torch.zeros_like(local)
    layout = {"shape": whole.shape, "stride": whole.stride()}
    return DTensor.from_local(laid_out(local, False), mesh, placements, **layout)


def placed_call(mesh, call, placements):
    """`placements` has a list for each tensor that is not replicated."""
    return {
        name: tree_map_only(
            torch.Tensor,
            lambda t, name=name: distribute(mesh, t, placements.get(name, [R] * mesh.ndim)),
            value,
        )
        for name, value in call.items()
    }


def splitting_rules(call):
    """For each rule but the replicated one, the placement of each input by its name."""
    spec = registry.entries[op_for(call).default].spec
    infos = spec.infos(spec.signature.defaults | call)
    binding = spec.bind(spec.form_for(infos), infos)
    names = [slot.key for slot in binding.expanded.inputs]
    kinds = {"R": lambda _: R, "P": lambda _: P, "S": S}
    return [
        {name: kinds[p.kind](p.dim) for name, p in zip(names, rule.inputs, strict=True)}
        for rule in rules_of(binding)[1:]
    ]


def make(name):
    torch.manual_seed(0)  # every rank needs the same tensors
    return EXAMPLES[name]()


@pytest.mark.parametrize("name", EXAMPLES)
def test_inputs_placed_by_each_rule_give_the_whole_product(mesh, name):
    """Where a shard would cut a block, the inputs are moved. Each case has a split that is free."""
    call, expected = make(name)
    is_free = []
    with chip_kernels("950"):
        for rule in splitting_rules(call):
            dtensors = placed_call(mesh, call, {key: [p] for key, p in rule.items()})
            with Wire() as wire:
                y = run(dtensors)
            is_free.append(wire.sent == [] and y.placements != (R,))
            assert_result(y.full_tensor(), expected)
    assert any(is_free)


@pytest.mark.parametrize(
    ("name", "placements", "result"),
    [
        ("MX", {"x1": [S(0), S(1)], "x2": [R, S(0)], "pertoken_scale": [S(0), S(1)]}, (S(0), P)),
        ("fp4 TT", {"x1": [S(0), R], "x2": [R, S(2)], "scale": [R, S(2)]}, (S(1), S(2))),
        ("experts, fp4 transposed", {"x": [R, S(1)], "weight": [S(2), S(1)]}, (S(1), P)),
        ("gradient, MX", {"x": [S(0), R], "weight": [R, S(1)]}, (S(1), S(2))),
        ("add, MX", {"input": [P, S(1)], "x1": [S(1), R], "x2": [S(0), S(1)]}, (P, S(1))),
    ],
)
def test_two_mesh_dims_split_two_dims_for_free(make_mesh, name, placements, result):
    """A scale that arrives replicated is sliced to match its operand."""
    call, expected = make(name)
    dtensors = placed_call(make_mesh(2, 2), call, placements)
    with chip_kernels("950"), Wire() as wire:
        y = run(dtensors)
    assert (wire.sent, y.placements) == ([], result)
    assert_result(y.full_tensor(), expected)


@pytest.mark.parametrize(
    ("name", "placements"),
    [
        ("fp4 TN", {"x1": [S(0)], "x2": [S(0)], "scale": [S(2)]}),
        ("MX, one block", {"x1": [S(1)], "x2": [S(0)], "scale": [S(0)]}),
        ("experts, MX transposed", {"x": [S(0)], "weight": [S(0)], "scale": [S(0)]}),
        ("gradient, MX", {"x": [S(1)], "weight": [S(0)], "per_token_scale": [S(1)]}),
    ],
)
def test_an_operand_that_is_moved_keeps_its_layout(mesh, name, placements):
    call, expected = make(name)
    with chip_kernels("950"), Wire() as wire:
        y = run(placed_call(mesh, call, placements))
    assert wire.sent
    assert_result(y.full_tensor(), expected)
