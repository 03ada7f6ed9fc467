"""The matmuls that are fused with a collective, against torch's matmul on the whole tensors.

The placement sweep has each of their cases, on a communicator of two ranks.
"""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.calls import npu
from support.device_kernels import chip_kernels
from support.placing import P, R, S, assert_values, place
from support.quantised_products import BF16, E8M0_CODE, matmul
from support.wheels import WHEEL
from torch.distributed.device_mesh import DeviceMesh

import npu_sharding
from devtools.wire import Wire
from npu_sharding import ShardingError, debug
from npu_sharding._adapter import communicators

# No chip takes fp32, or a k below 256.
pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("without_a_chips_limits")]


def whole_numbers(*shape):
    """Their products and sums are exact, in any order."""
    return torch.randint(-3, 4, shape).float()


def gather(x, w, hcom, ranks, **options):
    return npu.npu_all_gather_base_mm(x, w, hcom, ranks, **options)[0]


def all_reduce(x, w, hcom, ranks, **options):
    return npu.npu_mm_all_reduce_base(x, w, hcom, **options)


scatter = npu.npu_mm_reduce_scatter_base
OPS = {"gather": gather, "scatter": scatter, "all-reduce": all_reduce}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def communicator_of(mesh, mesh_dim=None):
    """Without a mesh dim, that of all ranks."""
    group = dist.group.WORLD if mesh_dim is None else mesh.get_group(mesh_dim)
    return group.group_name, dist.get_world_size(group)


@each_op
@pytest.mark.parametrize(
    ("shape", "mesh_dim"),
    [((4,), 0), ((2, 2), 0), ((2, 2), 1), ((2, 2), None), ((1, 4), 0), ((2, 1, 2), 2)],
    ids=str,
)
def test_it_is_the_matmul_of_the_whole_tensors(make_mesh, op, shape, mesh_dim, seeds):
    """A k or an n of 3 is too short for 4 ranks."""
    mesh = make_mesh(*shape)
    for seed in seeds(6):
        rng = random.Random(f"{shape} {mesh_dim} {seed}")
        m, k, n = rng.choice([4, 12, 16]), rng.choice([3, 7, 8]), rng.choice([3, 5, 8])
        x, w, bias = wholes = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(n)
        placements = [rng.choices([R, P, *map(S, range(t.ndim))], k=mesh.ndim) for t in wholes]
        *operands, placed_bias = map(lambda t, p: place(mesh, t, *p), wholes, placements)
        y = op(*operands, *communicator_of(mesh, mesh_dim), bias=placed_bias)
        assert_values(y, x @ w + bias, atol=1e-3, rtol=1e-4, msg=str(placements))


@pytest.mark.parametrize("tp", [0, 1])
@pytest.mark.parametrize(
    ("op", "along_tp", "along_dp", "result"),
    [
        (gather, (S(0), S(1)), (R, R), (S(1), R)),
        (gather, (S(0), R), (R, S(1)), (R, S(1))),
        (gather, (S(0), S(1)), (S(1), S(0)), (S(1), P)),
        (scatter, (S(1), S(0)), (R, R), (S(0), R)),
        (scatter, (S(1), S(0)), (R, S(1)), (S(0), S(1))),
        (all_reduce, (S(1), S(0)), (S(0), R), (R, S(0))),
    ],
)
def test_only_the_kernel_sends(make_mesh, tp, op, along_tp, along_dp, result):
    mesh, order = make_mesh(2, 2), 1 if tp == 0 else -1
    x, w = wholes = whole_numbers(8, 8), whole_numbers(8, 4)
    operands = [
        place(mesh, t, *p[::order]) for t, *p in zip(wholes, along_tp, along_dp, strict=True)
    ]
    with Wire() as wire, debug.traffic() as traffic:
        y = op(*operands, *communicator_of(mesh, tp))
    assert (wire.sent, y.placements) == ([], result[::order])
    # A gather sends its shard, a scatter as much as it keeps, and an all-reduce twice a half.
    assert traffic.total == (operands[0] if op is gather else y).to_local().nbytes
    assert_values(y, x @ w)


def test_rows_that_an_outer_mesh_dim_also_cuts(make_mesh):
    """Data parallelism outside sequence parallelism, as in a column and a row parallel layer."""
    mesh = make_mesh(2, 2)
    x, up, down = whole_numbers(8, 6), whole_numbers(6, 4), whole_numbers(4, 6)
    tp = communicator_of(mesh, 1)
    with Wire() as wire:
        hidden, gathered = npu.npu_all_gather_base_mm(
            place(mesh, x, S(0), S(0)), place(mesh, up, R, S(1)), *tp
        )
        y = scatter(hidden, place(mesh, down, R, S(0)), *tp)
    assert (wire.sent, gathered.placements, y.placements) == ([], (S(0), R), (S(0), S(0)))
    assert_values(gathered, x)
    assert_values(y, x @ up @ down)


def test_a_compiled_pair_of_layers_keeps_its_collectives(make_mesh):
    torch.compiler.reset()
    mesh = make_mesh(2, 2)
    tp = communicator_of(mesh, 0)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layers(x, up, down):
        return scatter(gather(x, up, *tp), down, *tp)

    x, up, down = whole_numbers(8, 6), whole_numbers(6, 1), whole_numbers(1, 6)
    y = layers(place(mesh, x, S(0), S(1)), place(mesh, up, R, S(0)), place(mesh, down, S(0), R))
    assert_values(y, x @ up @ down)


def test_without_gather_output_the_second_result_is_empty(mesh):
    x, w = place(mesh, whole_numbers(8, 3), S(0)), place(mesh, whole_numbers(3, 4), S(1))
    y, gathered = npu.npu_all_gather_base_mm(x, w, *communicator_of(mesh), gather_output=False)
    assert gathered.shape == (0,)
    assert_values(y, x.full_tensor() @ w.full_tensor())


@each_op
def test_every_rank_runs_the_kernel_where_a_shard_would_be_empty(mesh, op, monkeypatch):
    reach_ranks = mock.Mock(wraps=communicators._OnProcessGroup)
    monkeypatch.setattr(communicators, "_OnProcessGroup", reach_ranks)
    x, w = whole_numbers(4, 2), whole_numbers(2, 2)
    placements = (S(0), S(1)) if op is gather else (S(1), S(0))
    y = op(*map(lambda t, p: place(mesh, t, p), (x, w), placements), *communicator_of(mesh))
    assert reach_ranks.call_count == 1
    assert_values(y, x @ w)


def test_k_is_not_split_below_what_the_chips_take(mesh):
    for k, rule in (1024, "split k"), (512, "k on the first rank"):
        x, w = whole_numbers(4, k).half(), whole_numbers(k, 2).half()
        call = place(mesh, x, S(1)), place(mesh, w, S(0)), *communicator_of(mesh)
        with chip_kernels("A2"):
            assert npu_sharding.explain(scatter, *call).rules[0].startswith(rule)
            assert_values(scatter(*call), x.float() @ w.float())


def test_the_scatter_takes_a_bias_and_scales_for_each_rank(mesh):
    """These are the global shapes of torch_npu's own rule."""
    x, w = whole_numbers(4, 8), whole_numbers(8, 3)
    rows, columns, bias = whole_numbers(4, 4), whole_numbers(4, 3), whole_numbers(4, 3)
    y = scatter(
        place(mesh, x.to(torch.int8), S(1)),
        place(mesh, w.to(torch.int8), S(0)),
        *communicator_of(mesh),
        bias=place(mesh, bias.flatten(), S(0)),
        x1_scale=place(mesh, rows, S(1)),
        x2_scale=place(mesh, columns, S(0)),
    )
    expected = torch.einsum("mrk,rkn,mr,rn->mn", x.view(4, 4, 2), w.view(4, 2, 3), rows, columns)
    assert_values(y, expected + bias.sum(0))


@pytest.mark.parametrize("op", [npu.npu_all_gather_quant_mm, npu.npu_quant_mm_reduce_scatter])
@pytest.mark.parametrize(
    "form",
    [
        ("mx", "e4m3 e5m2", 4, 256, 6),
        ("mx", "e2m1", 4, 256, 8, "NN"),
        ("squares", "e4m3", 256, 256, 256, "NN"),
        ((1, 1), "hifloat8", 4, 6, 4),
    ],
    ids=lambda form: f"{form[0]} {form[1]}",
)
def test_a_quantised_twin_is_the_product_of_the_dequantised_values(make_mesh, op, form):
    mesh, (call, expected) = make_mesh(2, 2), matmul(*form)
    options = {name: call.get(name) for name in ("group_sizes", "x1_dtype", "x2_dtype")}
    if form[0] == "mx":
        options |= {"x1_scale_dtype": E8M0_CODE, "x2_scale_dtype": E8M0_CODE}
    scales = {
        "x1_scale": place(mesh, call["pertoken_scale"]),
        "x2_scale": place(mesh, call["scale"]),
    }
    for tp, dim in itertools.product((0, 1), repeat=2):
        x, w = place(mesh, call["x1"], S(0), S(dim)), place(mesh, call["x2"], R, S(1 - dim))
        y = op(x, w, *communicator_of(mesh, tp), y_dtype=BF16, **scales, **options)[0]
        error = (y.full_tensor().double() - expected).norm()
        assert error < 0.01 * expected.norm()


@each_op
def test_a_rank_outside_the_mesh_gets_an_empty_result(mesh, op):
    pair = DeviceMesh("cpu", [0, 1])
    is_inside = dist.get_rank() < 2
    x, w = whole_numbers(4, 6), whole_numbers(6, 2)
    hcom = pair.get_group().group_name if is_inside else ""
    y = op(place(pair, x, S(0)), place(pair, w, S(0)), hcom, 2)
    assert y.shape == (4, 2)
    if is_inside:
        assert_values(y, x @ w)
    else:
        assert y.to_local().numel() == 0


@pytest.mark.skipif(not WHEEL, reason="it compares with torch_npu's rule")
@pytest.mark.parametrize(
    ("op", "placements", "bias_size"),
    [
        (gather, (S(0), S(1), S(0)), 4),
        (gather, (S(0), R, R), 4),
        (scatter, (S(1), S(0), S(0)), 16),
        (scatter, (R, R, R), 16),
    ],
)
def test_on_one_mesh_dim_it_gives_what_torch_npus_rule_gives(mesh, op, placements, bias_size):
    wholes = whole_numbers(8, 8), whole_numbers(8, 4), whole_numbers(bias_size)
    x, w, bias = map(lambda t, p: place(mesh, t, p), wholes, placements)
    ours = op(x, w, *communicator_of(mesh), bias=bias)
    npu_sharding.disable()
    try:
        theirs = op(x, w, *communicator_of(mesh), bias=bias)
    finally:
        npu_sharding.enable()
    assert (ours.shape, ours.placements) == (theirs.shape, theirs.placements)
    assert torch.equal(ours.to_local(), theirs.to_local())


# Calls that do not fit


@pytest.mark.parametrize("op", [gather, scatter])
@pytest.mark.parametrize(
    ("rows", "name", "ranks", "message"),
    [
        (4, "unknown", 2, "in no process group with the communicator 'unknown'"),
        (4, "inner", 4, "is for 4 ranks, but the communicator .* has 2"),
        (4, "crossed", 2, "which are no dim of"),
        (3, "inner", 2, "multiple of 2"),
    ],
)
def test_a_call_that_does_not_fit_raises_on_every_rank(make_mesh, op, rows, name, ranks, message):
    mesh = make_mesh(2, 2)
    hcom = mesh.get_group(1).group_name if name == "inner" else name
    if name == "crossed":
        hcom = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])[0].group_name
    x, w = place(mesh, torch.ones(rows, 4), S(1), S(0)), place(mesh, torch.ones(4, 4), P, R)
    with Wire() as wire, pytest.raises(ShardingError, match=message):
        op(x, w, hcom, ranks)
    assert wire.sent == []


def test_there_is_no_derivative(mesh):
    x = place(mesh, torch.ones(4, 4, requires_grad=True), S(0))
    with pytest.raises(NotImplementedError, match="has no derivative"):
        gather(x, place(mesh, torch.ones(4, 4)), *communicator_of(mesh)).sum().backward()


# Plain tensors


def test_on_plain_tensors_the_references_communicate(make_mesh):
    mesh = make_mesh(2, 2)
    tp, rank = communicator_of(mesh, 0), mesh.get_local_rank(0)
    x, w = whole_numbers(2, 4, 3), whole_numbers(2, 3, 5)  # those of each rank
    bias = whole_numbers(2, 5)
    y, gathered = npu.npu_all_gather_base_mm(x[rank], w[rank], *tp, bias=bias[rank])
    assert_values(gathered, x.flatten(0, 1))
    assert_values(y, x.flatten(0, 1) @ w[rank] + bias[rank])
    total = (x @ w).sum(0) + bias.sum(0)
    assert_values(scatter(x[rank], w[rank], *tp, bias=bias[rank]), total.chunk(2)[rank])
    assert_values(all_reduce(x[rank], w[rank], *tp, bias=bias[rank]), total)
