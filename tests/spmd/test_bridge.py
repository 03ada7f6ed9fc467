import re
from contextlib import contextmanager

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from spmd_types import SpmdTypeError
from spmd_types.checker import typecheck
from support.calls import leaf, npu, routing
from support.spmd_programs import annotate, axes_of, types_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import npu_sharding
from devtools.processes import ROOT, python
from npu_sharding import Body, sharded

DP, TP = axes_of((4, 2))


def typed(tensor, *types):
    return annotate(tensor, types, [DP, TP][-len(types) :])


def type_of(tensor):
    return types_of(tensor, [TP])[0]


@contextmanager
def checking(local=False, axes=(TP,), local_axes=(), strict_mode="strict"):
    mesh = spmd.set_current_mesh(frozenset(axes), local_axes=local_axes)
    with mesh, typecheck(strict_mode, local=local):
        yield


def message(error):
    """Leave out the axis's name, which depends on the groups that exist, and the checker's hint."""
    return str(error.value).replace(repr(TP), "tp").partition("\n\nSet SPMD")[0]


def attend(q, k, v, heads, **options):
    return npu.npu_fusion_attention(q, k, v, heads, "BSH", **options)[0]


def test_without_the_bridge_unpermute_with_sharded_rows_is_refused():
    rows, indices = typed(torch.randn(6, 8), 0), typed(routing(12), "R")
    probs = typed(torch.rand(6, 2), "R")
    with checking(), pytest.raises(SpmdTypeError, match="No valid sharding strategy"):
        npu.npu_moe_token_unpermute(rows, indices, probs)


def test_without_the_bridge_a_body_is_refused_and_a_plain_split_typed():
    with checking():
        with pytest.raises(SpmdTypeError, match="No valid sharding strategy"):
            npu.npu_rms_norm(typed(leaf(4, 8), 1), typed(leaf(8), 0))
        assert type_of(npu.npu_rms_norm(typed(leaf(4, 8), 0), typed(leaf(8), "R"))[0]) == 0


def test_disable_undoes_enable():
    q, k, v = (typed(leaf(2, 3, 8), 2) for _ in range(3))
    npu_sharding.spmd.enable()
    npu_sharding.spmd.enable()
    with checking():
        assert type_of(attend(q, k, v, 2)) == 2
        npu_sharding.spmd.disable()
        with pytest.raises(SpmdTypeError):
            attend(q, k, v, 2)
    npu_sharding.spmd.disable()


def test_error_lists_the_rules_and_the_cheapest_redistribution(enabled):
    with checking(), pytest.raises(SpmdTypeError) as error:
        npu.npu_rms_norm(typed(leaf(4, 8), 1), typed(leaf(8), 0))
    # Each rank trades half of its 4 x 8 floats, and sends its 8 weights to the other.
    assert_expected_inline(
        message(error),
        """\
npu::npu_rms_norm: no rule fits these types: the rule 'split n[0] (body)' holds only on DTensors.
On axis tp: input is S(1), gamma is S(0).
Its rules on local tensors, for one axis:
  rule        input  gamma  ->  y     rstd
  replicate   R      R      ->  R     R
  split b[0]  S(0)   R      ->  S(0)  S(0)
The cheapest redistribution sends 96 bytes per rank:
  'input' from S(1) to S(0) on axis tp
  'gamma' from S(0) to R on axis tp""",
    )
    assert message(error) in (ROOT / "docs" / "spmd.md").read_text()


def test_manuals_code_runs(enabled):
    page = (ROOT / "docs" / "spmd.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, {"mesh": DeviceMesh("cpu", [0, 1], mesh_dim_names=("tp",))})


def test_shard_beside_a_whole_tensor_of_its_local_size_is_refused(enabled):
    with checking(), pytest.raises(SpmdTypeError, match=r"(?s)must be 16.*Its rules"):
        npu.npu_rms_norm(typed(leaf(4, 8), 1), typed(leaf(8), "R"))


def test_types_are_checked_before_the_op_runs(enabled):
    with checking(), pytest.raises(SpmdTypeError, match=r"'input' from S.1. to"):
        npu.npu_rms_norm(typed(leaf(4, 8), 1), typed(leaf(16), "R"))


def test_size_argument_is_the_local_one(enabled):
    q, k, v = (typed(leaf(2, 3, 4, 8), 2) for _ in range(3))
    with checking():
        assert type_of(npu.npu_fusion_attention(q, k, v, 4, "BSND")[0]) == 2
        with pytest.raises(SpmdTypeError, match="'head_num' is not that of this rank's shard"):
            npu.npu_fusion_attention(q, k, v, 8, "BSND")


@pytest.mark.parametrize("local", [False, True])
def test_invariant_input_gets_no_partial_gradient(enabled, local):
    x = typed(leaf(4, 8), 0)
    with checking(local):
        with pytest.raises(SpmdTypeError, match=r"'gamma' is Invariant.*src=I, dst=R"):
            npu.npu_rms_norm(x, typed(leaf(8), "I"))
        frozen = typed(torch.randn(8), "I")
        assert type_of(npu.npu_rms_norm(x, frozen)[0]) == ("V" if local else 0)
        assert type_of(npu.npu_rms_norm(typed(leaf(4, 8), "I"), typed(leaf(8), "I"))[0]) == "I"


def test_local_mode_passes_a_partial_only_through_a_linear_rule(enabled):
    x, table = typed(leaf(4, 2, 8), "P"), typed(torch.randn(4, 1, 8), "R")
    with checking(local=True):
        assert type_of(npu.npu_rotary_mul(x, table, table)) == "P"
        with pytest.raises(SpmdTypeError, match="'input' from P to"):
            npu.npu_rms_norm(x, typed(leaf(8), "R"))
        with pytest.raises(SpmdTypeError, match=r"'input' is Partial.*beside a Varying"):
            npu.npu_rotary_mul(x, typed(torch.randn(4, 1, 8), "V"), table)


def test_local_axis_beside_a_global_one(enabled):
    """Each data-parallel rank has documents of its own, and its heads are sharded."""
    q, k, v = (typed(leaf(5, 2, 4), "V", 1) for _ in range(3))
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5], "softmax_layout": "TND"}
    with checking(axes=(DP, TP), local_axes=(DP,)):
        y = npu.npu_fusion_attention(q, k, v, 2, "TND", **ends)[0]
    assert types_of(y, [DP, TP]) == ("V", 1)
    with checking(axes=(DP, TP)), pytest.raises(SpmdTypeError, match="says along which dim"):
        npu.npu_fusion_attention(q, k, v, 2, "TND", **ends)


def test_nested_shards_keep_their_order(enabled):
    def rows(*axes):
        x = leaf(4, 8)
        spmd.assert_type(x, {DP: spmd.V, TP: spmd.V}, spmd.PartitionSpec(axes, None))
        return x

    gamma = typed(leaf(8), "R", "R")
    with checking(axes=(DP, TP)):
        for order in ((DP, TP), (TP, DP)):
            assert spmd.get_partition_spec(npu.npu_rms_norm(rows(*order), gamma)[0])[0] == order
        with pytest.raises(SpmdTypeError, match="in different orders"):
            npu.npu_add_rms_norm(rows(DP, TP), rows(TP, DP), gamma)


def test_dropout_is_never_replicated(enabled):
    q, k, v = (typed(leaf(2, 3, 8), "R") for _ in range(3))
    with checking(), pytest.raises(SpmdTypeError, match="each rank would draw a mask"):
        attend(q, k, v, 2, keep_prob=0.5)
    with checking(local=True):
        assert type_of(attend(q, k, v, 2, keep_prob=0.5)) == "V"


def test_untyped_input_follows_the_checkers_strictness(enabled):
    x, gamma = typed(leaf(4, 8), 0), leaf(8)
    with checking(), pytest.raises(SpmdTypeError, match="'gamma' has no type on axis"):
        npu.npu_rms_norm(x, gamma)
    with checking(strict_mode="permissive"):
        assert type_of(npu.npu_rms_norm(x, gamma)[0]) == 0


def test_communicator_must_be_an_axis(enabled):
    x1, x2 = typed(torch.randn(4, 8).half(), 1), typed(torch.randn(8, 6).half(), 0)
    with checking(), pytest.raises(SpmdTypeError, match="'hcom' names the ranks"):
        npu.npu_mm_all_reduce_base(x1, x2, dist.new_group([0, 2]).group_name)
    for local in (False, True):
        with checking(local):
            y = npu.npu_mm_all_reduce_base(x1, x2, dist.new_group([0, 1]).group_name)
        assert type_of(y) == "R"


@pytest.mark.parametrize("op", [npu.npu_alltoallv_gmm, npu.npu_gmm_alltoallv], ids=str)
@pytest.mark.parametrize("rows_type", ["R", 0, "P"])
def test_all_to_all_matmul_is_typed_only_as_varying(enabled, op, rows_type):
    """Each rank gets other rows, and no placement says which."""
    x, weight = typed(torch.randn(4, 8).half(), rows_type), typed(torch.randn(1, 8, 6).half(), "R")
    exchange = dist.new_group([0, 1]).group_name, 2, [2, 2], [2, 2]
    with checking(), pytest.raises(SpmdTypeError):
        op(x, weight, *exchange)
    with checking(local=True):
        if rows_type == "P":
            with pytest.raises(SpmdTypeError):
                op(x, weight, *exchange)
        else:
            assert type_of(op(x, weight, *exchange)[0]) == "V"


def test_dtensors_pass_through(enabled):
    mesh = DeviceMesh("cpu", [0, 1])
    with checking():
        with spmd.no_typecheck():
            x = DTensor.from_local(torch.randn(4, 8), mesh, [Shard(0)])
        assert npu.npu_swiglu(x).placements == (Shard(0),)


@torch.library.custom_op("spmd_tests::add_product", mutates_args=["total"])
def add_product(total: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    total += x @ w


def test_users_op_that_writes_to_an_input(enabled):
    npu_sharding.spec(add_product, "total: m n | sum k, x: m k, w: k n ->", split="m k n")
    x, w = typed(torch.randn(4, 3), 1), typed(torch.randn(3, 2), 0)
    total = typed(torch.zeros(4, 2), "P")
    with checking():
        add_product(total, x, w)
        assert type_of(total) == "P"
        with pytest.raises(SpmdTypeError, match="no rule fits"):
            add_product(typed(torch.zeros(4, 2), "R"), x, w)
    with checking(local=True):
        add_product(total := typed(torch.zeros(4, 2), "R"), x, w)
        assert type_of(total) == "V"


def test_lists_are_typed_item_by_item(enabled):
    @sharded("each xs: *a -> each ys: *a", split="a")
    def double(xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [2 * x for x in xs]

    with checking():
        ys = double([typed(leaf(2, 4), 1), typed(leaf(3, 1), "R"), typed(leaf(4, 5), 0)])
    assert [type_of(y) for y in ys] == [1, "R", 0]


def through_numpy(x, w):
    """The checker could not follow this."""
    return torch.from_numpy(x.numpy() @ w.numpy())


@pytest.mark.parametrize(
    ("types", "expected"), [((0, "R"), 0), ((1, 0), "P"), (("R", 1), 1), (("P", "R"), "P")]
)
def test_sharded_function_is_typed_as_one_call(enabled, types, expected):
    product = sharded("x: m k, w: k n -> y: m n | sum k", split="m k n", linear="x -> y")(
        through_numpy
    )
    x, w = typed(torch.randn(4, 3), types[0]), typed(torch.randn(3, 2), types[1])
    with checking():
        y = product(x, w=w)
    assert type_of(y) == expected
    torch.testing.assert_close(y, x @ w)
    assert not spmd.has_local_type(product(x, w))  # nothing checks this call


@pytest.mark.parametrize("local", [False, True])
def test_sharded_function_keeps_its_gradients_right_in_both_modes(enabled, local):
    scale = sharded("x: b d, w: d -> y: b d", split="b", linear="x -> y")(lambda x, w: x * w)
    x, w = typed(leaf(4, 3), 0), typed(leaf(3), "R")
    with checking(local):
        y = scale(x, w)
        assert type_of(scale(typed(leaf(4, 3), "P"), w)) == "P"
        with pytest.raises(SpmdTypeError, match="'w' is Invariant"):
            scale(x, typed(leaf(3), "I"))
        with pytest.raises(SpmdTypeError, match="no rule fits"):
            scale(typed(leaf(4, 3), "R"), typed(leaf(3), "P"))
    assert type_of(y) == ("V" if local else 0)
    y.sum().backward()
    torch.testing.assert_close(w.grad, x.detach().sum(0))


def test_sharded_function_is_recomputed_in_the_backward_pass(enabled):
    square = sharded("x: *a -> y: *a", split="a")(lambda x: x * x)
    x = typed(leaf(4), "I")
    with checking():
        checkpoint(lambda x: square(x.sin()), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, (2 * x).sin().detach())


def test_rule_that_needs_the_specs_own_code_is_not_typed(enabled):
    def column_means(x):
        return x.mean(0)

    def by_all_rows(x, whole):
        return x.sum(0) / whole["x"].shape[0]

    body = Body(lambda part, x: part.all_reduce(x.sum(0), "m") / part.size("m"), split="m")
    with_kernel = sharded("x: m n -> y: n | sum m", split="m", kernel=by_all_rows)(column_means)
    with_body = sharded("x: m n -> y: n | same m", body=body)(column_means)
    x = typed(torch.randn(4, 3), 0)
    with checking():
        with pytest.raises(SpmdTypeError, match="kernel= needs the whole call"):
            with_kernel(x)
        with pytest.raises(SpmdTypeError, match="holds only on DTensors"):
            with_body(x)


@pytest.mark.slow
def test_spmd_types_is_imported_by_enable_alone():
    program = """
import sys, npu_sharding.spmd
npu_sharding.spmd.disable()
assert "spmd_types" not in sys.modules
sys.modules["spmd_types"] = None  # as if it were not installed
try:
    npu_sharding.spmd.enable()
except ImportError as error:
    print(error)
"""
    assert "pip install 'npu_sharding[spmd]'" in python("-c", program).stdout


def test_one_module_imports_spmd_types():
    imports = re.compile(r"^\s*(from|import) spmd_types", re.MULTILINE)
    files = [*(ROOT / "npu_sharding").rglob("*.py"), *(ROOT / "op_specs").rglob("*.py")]
    assert [file.name for file in files if imports.search(file.read_text())] == ["spmd_bridge.py"]
