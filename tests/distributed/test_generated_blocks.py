"""Seeded calls of small ops with blocks, fp8 and summed inputs, against plain formulas.

PYTEST_DONT_REWRITE: see test_generated_options.py.
"""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import generated, on_paper
from support.generated import Given, random_placements
from support.placing import P, R, S, place, strided, torch_before
from torch import Tensor
from torch.distributed.tensor import DTensor

import npu_sharding
from devtools.wire import Wire
from npu_sharding import Body, ShardingError

FP8 = torch.float8_e4m3fn


def expanded(scale, size, block):
    return scale.index_select(1, torch.arange(size, device=scale.device) // block)


def rescale(x: Tensor, scale: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Multiply each block of a row by its scale. Also return the sum of each pair of blocks."""
    y = x * expanded(scale, x.shape[1], block)
    pairs = -(-x.shape[1] // (2 * block))
    padded = F.pad(y, (0, pairs * 2 * block - x.shape[1]))
    return y, padded.unflatten(1, (pairs, 2 * block)).sum(2)


def rescale_backward(
    grad_y: Tensor, grad_sums: Tensor, x: Tensor, scale: Tensor, block: int
) -> tuple[Tensor, Tensor]:
    grad = grad_y + expanded(grad_sums, x.shape[1], 2 * block)
    padded = F.pad(grad * x, (0, scale.shape[1] * block - x.shape[1]))
    grad_scale = padded.unflatten(1, (scale.shape[1], block)).sum(2)
    return grad * expanded(scale, x.shape[1], block), grad_scale


def with_fake(function, **options):
    op = torch.library.custom_op(f"tests::{function.__name__}", function, **options)
    op.register_fake(function)
    return op


def save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.block = inputs[2]


rescale_op = with_fake(rescale, mutates_args=())
backward_op = with_fake(rescale_backward, mutates_args=())
rescale_op.register_autograd(
    lambda ctx, *grads: (*backward_op(*grads, *ctx.saved_tensors, ctx.block), None),
    setup_context=save,
)
PATTERN = "x: b k, scale: b k/block -> y: b k, sums: b k/(2 block)"


def body(part, x, scale, block):
    assert part.offset("k") % (2 * block) == 0
    return rescale(x, scale, block)


def backward_body(part, grad_y, grad_sums, x, scale, block):
    return rescale_backward(grad_y, grad_sums, x, scale, block)


OPTIONS = {
    "linear": {"linear": ["x", "scale"]},
    "where": {"where": lambda x, scale, block: scale.shape[1] == -(-x.shape[1] // block)},
    "kernel": {"kernel": rescale},
    "a larger block": {"split": "b k/4"},
    "body": {"split": "b", "body": Body(body, split="k", backward=backward_body)},
}


def make_case(make_mesh, is_compiled, seed):
    rng = random.Random(seed)
    mesh, is_op = generated.random_mesh(rng, make_mesh), rng.random() < 0.5
    chosen = rng.sample(sorted(OPTIONS), rng.choice([0, 1, 2]))
    options = {"split": "b k"}
    for name in chosen:
        options |= OPTIONS[name]
    if is_op:
        npu_sharding.spec(rescale_op, PATTERN, backward=backward_op, **options)
    target = rescale_op if is_op else npu_sharding.sharded(PATTERN, **options)(rescale)

    # With blocks of 1, four ranks have shards of 2, 2, 1 or 2, and 0 of the sizes 5 and 6.
    block = rng.choice([1, 1, 2, 3])
    rows, size = rng.choice([1, 4, 5]), rng.choice([5, 6, 8 * block, 8 * block - 1, 12 * block])
    shapes = [(rows, size), (rows, -(-size // block))]
    inputs = []
    for shape in shapes:
        placements = random_placements(rng, mesh, 2, [1] * mesh.ndim)
        if rng.random() < 0.2 and not (is_compiled or torch_before("2.13")):
            placements = (strided(1), *placements[1:])
        inputs.append(Given(torch.randn(shape, requires_grad=True), placements))

    def call(function, x, scale):
        return function(x, scale, block)

    ours, formula = partial(call, target), partial(call, rescale)
    if is_compiled:
        torch.compiler.reset()
        ours = torch.compile(lambda *t, f=ours: f(*t), backend="aot_eager", fullgraph=True)
    run = partial(
        generated.outcome, rng, mesh, ours, formula, inputs, [(), ()], seeds_stay=is_compiled
    )
    shown = [(list(given.whole.shape), given.placements) for given in inputs]
    return generated.Generated(f"{is_op=} {chosen} {block=} on {mesh.shape}: {shown}", run, None)


@pytest.mark.cpu_only
@pytest.mark.seeds(16)
def test_generated_blocks(make_mesh, seed):
    generated.assert_as_expected(partial(make_case, make_mesh, False), seed)


@pytest.mark.cpu_only
@pytest.mark.skipif(torch_before("2.13"), reason="it cannot compile uneven or Partial DTensors")
@pytest.mark.seeds(1)
def test_generated_blocks_compiled(make_mesh, seed):
    generated.assert_as_expected(partial(make_case, make_mesh, True), seed)


@pytest.mark.parametrize(
    ("size", "placement", "stays"),
    [
        (16, S(1), True),
        (15, S(1), True),  # the last block is short
        (24, S(1), False),  # the second shard would start at 6
        (32, strided(1), True),
        (16, strided(1), False),
    ],
)
def test_shard_stays_just_if_it_starts_at_a_block(make_mesh, size, placement, stays):
    mesh = make_mesh(4)
    x, scale = torch.randn(4, size), torch.randn(4, -(-size // 2))
    function = npu_sharding.sharded(PATTERN, split="b k")(rescale)
    arguments = place(mesh, x, placement), place(mesh, scale, placement)
    with Wire() as wire:
        y, sums = function(*arguments, 2)
    assert (y.placements == sums.placements == (placement,), not wire.sent) == (stays, stays)


def add_product(total: Tensor, x: Tensor, scale: Tensor, w: Tensor) -> None:
    """As the chips do, it takes `x` and its scale only as transposed views."""
    assert (x.stride(), scale.stride()) == ((1, len(x)), (1, len(x))), "the layout was lost"
    total.add_((x.float() * expanded(scale, x.shape[1], 2)) @ w.float())


add_product_op = torch.library.custom_op("tests::add_product", add_product, mutates_args=["total"])
add_product_op.register_fake(lambda total, x, scale, w: None)
ADD_PATTERN = "total: m n | sum k, x: m k, scale: m k/2, w: k n ->"


def places_of(placements):
    return [
        ("S", p.dim, 1) if p.is_shard() else ("P", "sum") if p == P else ("R",) for p in placements
    ]


def on_paper_dtensor(mesh, tensor, placements):
    local = on_paper.scatter(tensor, places_of(placements), mesh.shape)[
        tuple(mesh.get_coordinate())
    ]
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return DTensor.from_local(local.clone(), mesh, placements, **layout)


@pytest.mark.cpu_only
@pytest.mark.seeds(16)
def test_fp8_product_is_added_once_whatever_the_placements(make_mesh, seed):
    """Whole numbers make the sums exact. A `k` of 1, 3 or 6 cannot be split among some ranks."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    npu_sharding.spec(add_product_op, ADD_PATTERN, split="m n k")
    mesh = generated.random_mesh(rng, make_mesh)
    m, k, n = rng.choice([4, 5]), rng.choice([1, 3, 6, 8, 15, 16]), rng.choice([4, 7])
    total, x, scale, w = (
        torch.randint(-4, 5, shape).float() for shape in [(m, n), (k, m), (-(-k // 2), m), (k, n)]
    )
    expected = total + (x * scale.repeat_interleave(2, 0)[:k]).T @ w

    placements = [rng.choice([R, P, P, S(0), S(1)]) for _ in range(mesh.ndim)]
    total = on_paper_dtensor(mesh, total, placements)
    x, scale, w = (
        on_paper_dtensor(mesh, tensor, random_placements(rng, mesh, 2, partial=False))
        for tensor in (x.to(FP8), scale, w.to(FP8))
    )
    add_product_op(total, x.mT, scale.mT, w)

    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (tuple(mesh.get_coordinate()), total.to_local()))
    actual = on_paper.assemble(dict(everyone), places_of(placements), mesh.shape, expected.shape)
    assert torch.equal(actual, expected), (placements, x.placements, w.placements, k)


@pytest.mark.cpu_only
def test_partial_fp8_raises_before_any_collective(make_mesh):
    mesh = make_mesh(4)
    npu_sharding.spec(add_product_op, ADD_PATTERN, split="m n k")
    total, scale = place(mesh, torch.zeros(2, 2)), place(mesh, torch.ones(2, 1))
    x, w = (DTensor.from_local(torch.ones(2, 2).to(FP8), mesh, [p]) for p in (R, P))
    with (
        Wire() as wire,
        pytest.raises(ShardingError, match=r"'w' is torch.float8_e4m3fn and Partial"),
    ):
        add_product_op(total, x, scale, w)
    assert wire.sent == []
