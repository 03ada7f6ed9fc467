"""Programs that ran on a released version, with every option of `spec`, `Form` and `Body`."""

import pytest
import torch
from support.calls import leaf
from support.placing import P, R, S
from torch import Tensor

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import Body, Form, ShardingError, check, library, moe, sharded, spec


@pytest.fixture
def mesh():
    with fake_mesh(2) as mesh:
        yield mesh


@torch.library.custom_op("released::heads", mutates_args=())
def heads(x: Tensor, table: Tensor, ends: Tensor, count: int, order: str = "SN") -> Tensor:
    return x * table


heads.register_fake(lambda x, *_: torch.empty_like(x))


def test_options_of_spec(mesh):
    def requires(count):
        if count < 1:
            raise ValueError("'count' is too small.")

    seen = []
    spec(
        heads,
        "x: <s n>, table: , ends: ? -> y: <s n>",
        split="s n",
        linear="x",
        sizes={"count": "n"},
        layouts={"order": {"SN": "S N", "NS": "N S"}},
        when=lambda ends: ends.tolist()[0] == 4,
        reads="ends",
        unless=lambda x: x.dtype == torch.float64,
        requires=requires,
        where=lambda count, whole: count > 1 or whole["count"] == 1,
        plain="ends",
        sequence="s",
        kernel=lambda x, table, count: seen.append(count) or x * table,
        empty=lambda x: x.clone(),
        samples=lambda: [(torch.randn(4, 6), torch.tensor(2.0), torch.tensor([4, 4]), 6)],
        reference=lambda x, table: x * table,
    )
    table, ends = torch.tensor(2.0), torch.tensor([4, 4])
    assert check(heads, torch.randn(4, 6), table, ends, 6).ok
    x = placed(mesh, torch.ones(4, 3), [S(1)])
    assert heads(x, table, ends, 6).placements == (S(1),)
    assert seen[-1] == 3
    assert npu_sharding.explain(heads, x, table, ends, 4, "ns").rules == ["split s"]
    assert npu_sharding.explain(heads, placed(mesh, torch.ones(4, 6), [P]), table, ends, 6).rules
    with pytest.raises(ShardingError, match="too small"):
        heads(x, table, ends, 0)


def test_cases_inherit_from_the_spec_and_a_function_may_return_one(mesh):
    def total(x: Tensor, reduce: bool) -> Tensor:
        return x.sum(0) if reduce else x * 1

    cases = [Form("x: b d -> y: d | sum b", when={"reduce": True}), Form("x: b d -> y: b d")]
    listed = sharded(cases, split="b")(total)
    chosen = sharded(lambda reduce: Form(cases[not reduce].pattern, split="b"))(total)
    x = placed(mesh, torch.ones(2, 3), [S(0)])
    for function in (listed, chosen):
        assert [function(x, flag).placements for flag in (True, False)] == [(P,), (S(0),)]


def test_options_of_body_and_what_a_part_tells(mesh):
    told = []

    def centred(part, x):
        told.append((part.size("b"), part.offset("b"), part.runs("b"), part.ranks("b")))
        assert part.ranges("b") == part.runs("b")
        assert part.splits("b")
        return x - part.all_reduce(x.sum(0), "b", op="sum") / part.size("b")

    body = Body(
        centred,
        split="b",
        all_reduces={"b": ["d"]},
        strided=True,
        empty=True,
        where=lambda runs, x: len(runs("b")) <= x.shape[0],
    )
    function = sharded("x: b d -> y: b d", body=body)(lambda x: x - x.mean(0))
    assert check(function, leaf(6, 4)).ok
    assert function(placed(mesh, torch.ones(8, 4), [S(0)])).placements == (S(0),)
    assert told[-1] == (16, 0, [(0, 8)], 2)


def test_library_defines_an_op_with_its_derivative(mesh):
    square = library.declare("released_square(Tensor input) -> Tensor", "y")
    backward = library.declare("released_square_grad(Tensor grad, Tensor input) -> Tensor", "dx")
    if square.op is None:
        pytest.skip("beside torch_npu, declare only adopts its ops")
    assert (square.name, square.outputs, square.is_ours) == ("released_square", ["y"], True)
    square.amend(lambda input: input.ndim == 1, split="")
    square.spec("input: *b -> y: *b", split="b", backward=backward)
    square.formula(lambda input: input.square())
    backward.formula(lambda grad, input: 2 * grad * input)
    assert check(square.op, leaf(4, 6)).ok
    assert square(placed(mesh, torch.ones(2, 3), [S(0)])).placements == (S(0),)
    assert square(placed(mesh, torch.ones(2), [S(0)])).placements == (R,)


def test_draft_is_registered_and_read():
    found = npu_sharding.draft(lambda x: x.softmax(1), (torch.randn(4, 6),))
    assert (len(found.forms), len(found.samples), found.reference) == (1, 1, None)
    assert found.assumptions
    assert "npu_sharding.sharded(" in str(found)
    assert check(found.register(), torch.randn(4, 6)).ok


def test_route():
    ids, probs = torch.tensor([[1], [0], [1]]), torch.tensor([[0.5], [1.0], [2.0]])
    rows, route = moe.dispatch(torch.ones(3, 2), ids, probs, num_experts=2)
    assert (route.counts.tolist(), route.probs.tolist()) == ([1, 2], [1.0, 0.5, 2.0])
    assert route.local(rows) is rows
    assert moe.combine(rows, route)[:, 0].tolist() == [0.5, 1.0, 2.0]
    assert moe.combine(rows, route, apply_probs=False)[:, 0].tolist() == [1.0] * 3
