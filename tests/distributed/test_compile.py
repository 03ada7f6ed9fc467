import pytest
import torch
from support.calls import CALLS, leaf, npu
from support.device_kernels import device_kernels
from support.marks import only_with_full
from support.placing import (
    P,
    R,
    S,
    assert_values,
    compiled_on_dtensors,
    first_two_ranks,
    place,
    torch_before,
)
from support.user_ops import scale_rows
from torch._dynamo.testing import CompileCounterWithBackend

import npu_sharding
from npu_sharding.testing import assert_matches_whole

PLACED = {
    "rms_norm, uneven": [S(2), S(0)],
    "gemma_rms_norm": [P, R],
    "add_rms_norm, uneven": [P, S(1), R],
    "rotary_mul": [S(2), R, R],
    "moe_token_permute": [S(0), S(0)],
    "moe_token_unpermute": [S(0), R, S(0)],
    "moe_token_unpermute, sample 2": [S(1), R],
    "swiglu": [S(1)],
    "dtype_cast": [S(0)],
    "attention, BSH": [S(2), S(2), S(2)],
    "grouped_matmul": [R, S(2), R],
    "cross_entropy_loss": [S(1), R],
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", PLACED)
def test_each_op_in_a_full_graph(mesh, name):
    function, make = CALLS[name]
    args = [place(mesh, t, p) for t, p in zip(make(), PLACED[name], strict=True)]

    def first_output(*tensors):
        y = function(*tensors)
        return y[0] if isinstance(y, (tuple, list)) else y

    assert_matches_whole(compiled_on_dtensors(first_output), *args)


@pytest.mark.parametrize("name", ["rms_norm", "cross_entropy_loss"])
def test_a_rank_with_an_empty_shard_keeps_its_collectives(mesh, name):
    x, other = (t.detach() for t in CALLS[name][1]()[:2])
    x, other = (x[..., :3], other[:3]) if name == "rms_norm" else (x[:, :3], other % 3)
    args = place(mesh, x.clone().requires_grad_(), S(x.ndim - 1)), place(mesh, other, R)
    function = compiled_on_dtensors(CALLS[name][0])
    assert_matches_whole(function, *args)


@pytest.mark.parametrize("dim", [0, 1], ids=["3 rows", "3 heads"])
def test_a_rank_without_packed_queries_keeps_its_collectives(mesh, dim):
    def attend(query, key, value):
        ends = {"actual_seq_qlen": [1, 3], "actual_seq_kvlen": [2, 5]}
        return npu.npu_fusion_attention(query, key, value, 3, "TND", **ends)[0]

    keys = (place(mesh, leaf(5, 3, 8), S(dim)) for _ in range(2))
    function = compiled_on_dtensors(attend)
    assert_matches_whole(function, place(mesh, leaf(3, 3, 8), S(dim)), *keys)


def block(x, residual, gamma, cos, experts, probs):
    y, _, total = npu.npu_add_rms_norm(x, residual, gamma)
    y = npu.npu_rotary_mul(npu.npu_rms_norm(y, gamma)[0], cos, cos)
    rows, slots = npu.npu_moe_token_permute(total.sum(0), experts)
    return y, npu.npu_moe_token_unpermute(rows, slots, probs)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [only_with_full(1), 2])
def test_inductor_on_device_kernels(make_mesh, dim):
    mesh = make_mesh(timeout=240)
    tensors = (
        leaf(2, 8, 16),
        leaf(2, 8, 16),
        leaf(16),
        leaf(2, 1, 16),
        torch.randint(4, (8, 2)),
        leaf(8, 2),
    )
    args = [place(mesh, t, p) for t, p in zip(tensors, [P, S(dim), R, R, R, R], strict=True)]
    with device_kernels():
        assert_matches_whole(compiled_on_dtensors(block, "inductor"), *args)


@pytest.mark.skipif(torch_before("2.13"), reason="aten ops on DTensors recompile or fail too")
@pytest.mark.parametrize(
    ("first", "second", "output"),
    [
        (S(1), S(1), 2),
        (S(2), S(2), 0),
        (P, S(1), 0),
        only_with_full(S(1), S(1), 0),
        only_with_full(S(2), S(2), 2),
        only_with_full(P, S(1), 2),
    ],
    ids=str,
)
def test_new_length_does_not_recompile(make_mesh, first, second, output):
    pair = first_two_ranks(make_mesh)
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled_on_dtensors(
        lambda *t: npu.npu_add_rms_norm(*t)[output], backend=counter, dynamic=True
    )
    for length in (8, 12, 20):  # torch takes two sizes that start equal for one symbol
        addends = (place(pair, leaf(3, length, 14), p) for p in (first, second))
        assert_matches_whole(function, *addends, place(pair, torch.randn(14)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("on_dtensors", [False, True])
def test_kernels_are_not_compiled_from_a_function_that_runs_eagerly(mesh, on_dtensors):
    """Dynamo leaves a function so after a graph break in a loop."""

    def gradient(x, gamma):
        y = npu.npu_rms_norm(x, gamma)[0]
        return torch.autograd.grad(y, x, x)[0]

    eager = torch.compiler.disable(gradient, recursive=False)
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda *args: eager(*args), backend=counter)
    whole = leaf(4, 8), torch.randn(8)
    args = (place(mesh, whole[0], S(1)), place(mesh, whole[1])) if on_dtensors else whole
    assert_values(compiled(*args), gradient(*whole))
    assert counter.frame_count == 0


def test_graph_break_leaves_the_handler_alone(mesh):
    def function(x, gamma):
        y = npu.npu_rms_norm(x, gamma)[0]
        torch._dynamo.graph_break()
        return npu.npu_rms_norm(y, gamma)[0]

    compiled = torch.compile(function, backend="aot_eager")
    x, gamma = torch.randn(4, 8), torch.randn(8)
    assert_values(compiled(place(mesh, x, S(1)), place(mesh, gamma)), function(x, gamma))


@pytest.mark.slow
def test_changed_spec_is_not_served_from_the_cache(make_mesh):
    mesh = make_mesh(timeout=240)
    x, w = torch.randn(8, 4), torch.randn(4)
    compiled = torch.compile(lambda x, w: scale_rows(x, w), fullgraph=True)
    for split, placement in (("b", S(0)), ("", R), ("b", S(0))):
        npu_sharding.spec(scale_rows, "x: b d, w: d -> y: b d", split=split)
        y = compiled(place(mesh, x, S(0)), place(mesh, w))
        assert y.placements == (placement,)
        assert_values(y, x * w)
