"""Extreme scales, empty shards, plain inputs, and what the device leaves unwritten."""

import pytest
import torch
import torch.nn.functional as F
from support import wheels
from support.calls import leaf, npu
from support.device_kernels import CHIP, device_kernels, replaced_kernels
from support.marks import only_with_full, refused_on
from support.placing import P, R, S, assert_values, place, strided, whole
from torch import Tensor
from torch.distributed.tensor import Partial
from torch.library import custom_op

from devtools.wire import Wire
from npu_sharding import Body, ShardingError, SpecError, spec
from npu_sharding._tools.watch.diagnosis import gather
from npu_sharding.testing import assert_matches_whole

calls = []


@custom_op("tests::quotients", mutates_args=())
def quotients(x: Tensor, k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    calls.append(x.shape)
    assert k.numel()
    assert k.all()
    return x // k, table + 1


@custom_op("tests::tops", mutates_args=())
def tops(x: Tensor) -> Tensor:
    return x.amax(0)


@custom_op("tests::descend", mutates_args=("params",))
def descend(params: list[Tensor], grads: list[Tensor], rate: Tensor) -> list[Tensor]:
    calls.append(len(params))
    return [param.sub_(rate * grad) * 1 for param, grad in zip(params, grads, strict=True)]


quotients.register_fake(lambda x, k, table: (torch.empty_like(x), torch.empty_like(table)))
tops.register_fake(lambda x: x.new_empty(x.shape[1:]))


@pytest.mark.parametrize(
    ("rows", "weight", "gap", "scale"),
    [(8, 1e-3, 0, 1024), (65536, 1000, 0, 1024), (8, 5000, 20, 1)],
)
def test_fp16_mean_over_sharded_rows_has_no_16_bit_intermediate(mesh, rows, weight, gap, scale):
    logits, target, weights = (
        torch.zeros(rows, 2).half(),
        torch.zeros(rows).long(),
        torch.full((2,), float(weight)),
    )
    logits[:, 1] = gap
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, target, weights.double())
    x = place(mesh, logits.requires_grad_(), S(0))
    with device_kernels():
        loss = npu.npu_cross_entropy_loss(x, place(mesh, target, S(0)), weights)[0]
        (loss * scale).backward(torch.ones_like(loss))
    assert_values(loss, expected.detach(), rtol=2e-3, atol=0)
    assert_values(x.grad, torch.autograd.grad(expected * scale, exact)[0], rtol=2e-3, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("placement", [R, S(0), S(1), P, strided(0), strided(1)], ids=str)
def test_label_smoothing_has_its_gradient_and_sharded_logits_never_move(mesh, placement, reduction):
    logits, target = (
        leaf(5 if placement == S(0) else 8, 512),
        torch.tensor([3, -100, 0, 511, 256, 70, 130, 400]),
    )
    target, options = target[: len(logits)], {"reduction": reduction, "label_smoothing": 0.1}
    expected = F.cross_entropy(logits, target, **options).view(-1)
    x = place(mesh, logits, placement)
    with device_kernels(), Wire() as wire:
        loss = npu.npu_cross_entropy_loss(x, place(mesh, target), **options)[0]
        loss.backward(place(mesh, torch.ones(loss.shape)))
    assert wire.bytes < logits[0].nbytes / 4 or placement == P
    assert_values(gather(loss), expected.detach())
    assert_values(gather(x.grad), torch.autograd.grad(expected.sum(), logits)[0])


def test_row_number_out_of_range_means_what_it_does_for_the_whole_call(mesh):
    def unpermute(last):
        rows = place(mesh, torch.tensor([[1.0], [10], [100], [1000]]).repeat(1, 64), S(0))
        slots = place(mesh, torch.tensor([0, 1, 2, last], dtype=torch.int32))
        return npu.npu_moe_token_unpermute(rows, slots, place(mesh, torch.ones(2, 2)))

    assert whole(unpermute(4))[:, 0].tolist() == [11, 100]
    if mesh.device_type == "cpu":
        with pytest.raises((RuntimeError, IndexError)):
            unpermute(-1)


@refused_on("950", "backward op of unpermute without the rows")
def test_gradient_of_an_input_that_was_not_passed_survives_an_empty_shard(mesh):
    grad, slots = torch.randn(4, 3), torch.tensor([2, 0, 3, 1], dtype=torch.int32)
    rows, _ = npu.npu_moe_token_unpermute_grad_v2(
        place(mesh, grad, S(1)), place(mesh, slots), 4, grad.dtype
    )
    assert_values(rows, grad[[1, 3, 0, 2]])


def test_swiglu_sends_nothing_when_each_rank_holds_its_part_of_both_halves(mesh):
    x = place(mesh, leaf(3, 24), strided(1))
    with device_kernels(), Wire() as wire:
        y = npu.npu_swiglu(x)
        y.backward(y.detach())
    assert (wire.sent, y.placements, x.grad.placements) == ([], (S(1),), (strided(1),))
    assert_matches_whole(npu.npu_swiglu, x)


def grouped(x, weight, groups):
    return npu.npu_grouped_matmul([x], [weight], group_list=groups, split_item=2, group_type=0)[0]


@pytest.mark.parametrize("is_plain", [True, False])
def test_weight_that_saw_no_rows_gets_a_zero_gradient(mesh, is_plain):
    x, weight = torch.ones(0, 4), leaf(2, 4, 8)
    if not is_plain:
        x, weight = place(mesh, x), place(mesh, weight, S(2))
    with device_kernels():
        y = grouped(x, weight, torch.zeros(2).long())
        y.backward(y.detach())
    assert_values(weight.grad, 0)


def test_plain_group_list_beside_dtensors_gives_x_its_gradient(mesh):
    x, weight = place(mesh, leaf(3, 4)), torch.randn(2, 4, 8)
    y = grouped(x, place(mesh, weight, S(2)), torch.tensor([1, 3]))
    y.backward(place(mesh, torch.ones(3, 8)))
    assert_values(x.grad, weight.sum(2)[[0, 1, 1]])


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :4], lambda x: x[:, ::2], lambda x: x[:1, :4].expand(3, 4), lambda x: x[:, :1]],
)
def test_any_strides_of_x_train(view):
    x = view(torch.randn(3, 8))
    weight = leaf(2, x.shape[1], 5)
    with device_kernels():
        grouped(x, weight, torch.tensor([1, 3])).sum().backward()
    assert_values(weight.grad, torch.stack((x[0], x[1:].sum(0)))[..., None].expand(-1, -1, 5))


@pytest.mark.parametrize(
    "placements", [None, (R, R), (S(0), S(0)), (S(1), S(1)), (R, S(2)), (P, R)], ids=str
)
def test_unwritten_rows_after_the_last_group_reach_no_gradient(mesh, placements):
    """Two layers of experts on padded rows. The padding of each layer's output is NaN."""

    def experts(x, up, down):
        return grouped(grouped(x, up, ends), down, ends)

    tensors, seed = [leaf(6, 8), leaf(2, 8, 8), leaf(2, 8, 8)], torch.randn(6, 8)
    (x, up, down), ends = tensors, torch.tensor([2, 3])
    expected = torch.cat((x[:2] @ up[0] @ down[0], x[2:3] @ up[1] @ down[1]))
    expected_grads = torch.autograd.grad(expected, tensors, seed[:3])
    seed[3:] = torch.nan
    if placements:
        tensors = [
            place(mesh, x, placements[0]),
            *(place(mesh, w, placements[1]) for w in (up, down)),
        ]
        seed, ends = place(mesh, seed), place(mesh, ends, S(0))
    with device_kernels():
        y = experts(*tensors)
        grads = torch.autograd.grad(y, tensors, seed)
    assert_values(whole(y)[:3], expected.detach(), atol=1e-4, rtol=1e-4)
    for grad, wanted in zip(grads, expected_grads, strict=True):
        assert_values(grad, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("placement", [R, S(1)], ids=str)
def test_grouped_matmul_on_lists_whose_inner_dims_differ(mesh, placement):
    a, b, v, w = torch.randn(3, 4), torch.randn(2, 8), torch.randn(4, 6), torch.randn(8, 6)
    x, weight = ([place(mesh, t, placement) for t in pair] for pair in ((a, b), (v, w)))
    (y,) = npu.npu_grouped_matmul(x, weight, split_item=2, group_type=0)
    assert_values(y, torch.cat((a @ v, b @ w)))


@pytest.mark.parametrize("placement", [R, S(0), S(2)], ids=str)
@pytest.mark.parametrize("rstd_shape", [(5,), (5, 1), (5, 1, 1, 1)], ids=str)
def test_norm_backward_takes_rstd_with_any_number_of_ones(mesh, rstd_shape, placement):
    x, gamma, dy = leaf(5, 2, 8), leaf(2, 8), torch.randn(5, 2, 8)
    rstd = x.square().mean((1, 2), keepdim=True).rsqrt()
    expected = torch.autograd.grad(x * rstd * gamma, (x, gamma), dy)
    args = [place(mesh, t.detach(), placement) for t in (dy, x)]
    args += [place(mesh, t.detach()) for t in (gamma, rstd.view(rstd_shape))]
    for found, wanted in zip(npu.npu_rms_norm_backward(*args), expected, strict=True):
        assert_values(found, wanted)


@pytest.mark.parametrize("placement", [R, S(0), S(1), S(3)], ids=str)
@pytest.mark.parametrize("rstd_shape", [(5,), (5, 1)], ids=str)
def test_norm_backward_takes_rstd_without_the_rows_last_dims_of_size_1(mesh, rstd_shape, placement):
    x, gamma, dy = leaf(5, 1, 1, 8), leaf(8), torch.randn(5, 1, 1, 8)
    rstd = x.square().mean(-1, keepdim=True).rsqrt()
    expected = torch.autograd.grad(x * rstd * gamma, (x, gamma), dy)
    args = [place(mesh, t.detach(), placement) for t in (dy, x)]
    args += [place(mesh, t.detach()) for t in (gamma, rstd.view(rstd_shape))]
    for found, wanted in zip(npu.npu_rms_norm_backward(*args), expected, strict=True):
        assert_values(found, wanted)


@pytest.mark.parametrize("rstd_shape", [(4,), (4, 1), (1,)], ids=str)
def test_norm_backward_refuses_an_rstd_that_the_chips_refuse(mesh, rstd_shape):
    """CANN matches the dims of rstd with those of the input from the first on."""
    x, gamma, rstd = (place(mesh, torch.ones(shape)) for shape in ((1, 4, 8), (8,), rstd_shape))
    with pytest.raises(ShardingError, match="'rstd' is"):
        npu.npu_rms_norm_backward(x, x, gamma, rstd)


@refused_on("A2 950", "fp32 with a Python list of groups")
def test_list_overload_takes_an_averaged_gradient(mesh):
    x, weights, seed = leaf(10, 4), [leaf(4, 3), leaf(4, 3)], torch.randn(10, 3)
    args = [place(mesh, t) for t in (x, *weights)]
    (y,) = npu.npu_grouped_matmul(args[:1], args[1:], group_list=[5, 10], split_item=2)
    y.backward(place(mesh, seed, Partial("avg")))
    assert_values(args[2].grad, (x[5:].T @ seed[5:]).detach())


@refused_on("A2 950", "fp32 with a Python list of groups")
def test_list_overload_takes_rows_in_nested_uneven_strided_shards(make_mesh):
    """DTensor's own `split` puts such rows in the wrong order."""
    mesh = make_mesh(2, 2)
    x, seed = torch.randn(7, 4), torch.randn(7, 3)
    weights = [place(mesh, leaf(4, 3)), place(mesh, leaf(4, 3))]
    rows = place(mesh, x, strided(0), strided(0))
    (y,) = npu.npu_grouped_matmul([rows], weights, group_list=[2, 7], split_item=2)
    y.backward(place(mesh, seed))
    assert_values(weights[1].grad, x[2:].T @ seed[2:])


@pytest.mark.parametrize("rows", [8, *map(only_with_full, (5, 6, 7, 9, 10, 12))])
@pytest.mark.parametrize("has_two_x", [False, True])
@refused_on("A2 950", "fp32 with a Python list of groups")
def test_groups_known_on_the_host_take_rows_in_nested_strided_shards(make_mesh, rows, has_two_x):
    if wheels.WHEEL and not has_two_x:
        pytest.skip("no spec covers split_item=0, so the wheel's own handler gets the call")
    mesh = make_mesh(2, 2)

    def product(first, second, *weights):
        if has_two_x:
            return npu.npu_grouped_matmul([first, second], weights, split_item=2, group_type=0)
        return npu.npu_grouped_matmul([first], weights, group_list=[2, rows], split_item=0)

    for placements in [(strided(0), strided(0)), (strided(0), S(0)), (S(0), strided(0))]:
        others = [place(mesh, leaf(*shape)) for shape in ((3, 4), (4, 3), (4, 3))]
        assert_matches_whole(product, place(mesh, leaf(rows, 4), *placements), *others)


def test_empty_shard_of_a_masked_batch_runs_no_kernel(mesh):
    q, mask = leaf(2, 3, 2, 4), torch.ones(2, 1, 3, 3).triu(1).bool()
    ran = []

    def noting(reference, call):
        ran.append(len(call["query"]))
        return reference(**call)

    def attend(q, mask):
        return npu.npu_fusion_attention(q, q, q, 2, "BSND", atten_mask=mask, next_tockens=0)

    args = place(mesh, q, S(0)), place(mesh, mask, S(0))
    assert_matches_whole(attend, *args)
    with replaced_kernels({"npu_fusion_attention": noting}), Wire() as wire:
        attend(*args)
    assert (ran, wire.sent) == ([1] * (mesh.get_local_rank() < 2), [])


@pytest.mark.parametrize("how", ["sum", "same"])
def test_empty_shard_gets_real_values_or_runs_no_kernel(mesh, how):
    """Only an output that is the same on all shards needs the kernel there."""
    spec(quotients, f"x: b, k: b, table: d -> y: b, z: d | {how} b", split="b")
    calls.clear()
    y, z = quotients(
        *(place(mesh, torch.tensor(v), S(0)) for v in ([7, 9], [2, 3])), place(mesh, torch.zeros(1))
    )
    assert (whole(y).tolist(), whole(z).item()) == ([3, 3], 2 if how == "sum" else 1)
    assert len(calls) == (how == "same" or mesh.get_local_rank() < 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_maximum_over_shards_of_which_one_is_empty(mesh, dtype):
    spec(tops, "x: b d -> top: d | max b", split="b")
    top = tops(place(mesh, -torch.arange(1, 7).view(3, 2).to(dtype), S(0)))
    assert (top.placements, whole(top).tolist()) == ((Partial("max"),), [-1, -2])


def test_items_of_a_list_each_keep_their_own_placement(mesh):
    spec(descend, "each params: *p, each grads: *p, rate: -> each new: *p", split="p")
    shapes, placements = [(5, 3), (2,), (4, 6), (3,)], [S(0), S(0), S(1), R]
    params, grads = (
        [place(mesh, torch.full(s, value), p) for s, p in zip(shapes, placements, strict=True)]
        for value in (5.0, 2.0)
    )
    grads[2] = place(mesh, torch.full((4, 6), 2.0), R)
    calls.clear()
    with Wire() as wire:
        new = descend(params, grads, place(mesh, torch.tensor(0.5)))
    assert (wire.sent, calls, [t.placements[0] for t in new]) == ([], [4], placements)
    for tensor in (*params, *new):
        assert_values(tensor, 4)
    with pytest.raises(ShardingError, match="lists of one length"):
        descend(params, grads[1:], place(mesh, torch.tensor(0.5)))


def test_offset_of_a_run_names_the_fix(mesh):
    body = Body(lambda part, x: x[0] + part.offset("b"), split="b")
    spec(tops, "x: *b d -> top: *? | sum b", body=body)
    with pytest.raises(SpecError, match=r"'\*b' is 2 dims here.*'b\[0\]'"):
        tops(place(mesh, torch.ones(4, 2, 2), S(0)))


@pytest.mark.parametrize(
    ("shape", "table", "dim"),
    [
        ((2, 8, 4, 4), (1, 8, 1, 4), 1),
        ((2, 8, 4, 4), (1, 8, 1, 4), 2),  # one head on each rank
        ((2, 4, 8, 4), (2, 1, 8, 4), 1),
        ((8, 4, 4), (8, 1, 4), 1),
        ((8, 3, 2, 4), (1, 3, 1, 4), 0),
    ],
)
def test_plain_table_that_can_only_be_the_whole(mesh, shape, table, dim):
    cos, sin = torch.randn(2, *table)
    y = assert_matches_whole(
        lambda x: npu.npu_rotary_mul(x, cos, sin), place(mesh, leaf(*shape), S(dim))
    )
    assert y.placements == (S(dim),)


@pytest.mark.parametrize(
    ("shape", "table", "dim", "why"),
    [
        ((4, 3, 2, 4), torch.ones(1, 3, 1, 4), 0, "Each rank holds 1 of dim 0"),
        ((2, 4, 2, 4), torch.ones(1, 1, 1, 4), 1, "Each rank holds 1 of dim 1"),
        ((2, 8, 2, 4), torch.ones(1, 2, 1, 4), 1, "As the whole, it does not fit"),
        ((2, 8, 2, 4), torch.ones(1, 8, 1, 4, requires_grad=True), 1, "It requires a gradient"),
    ],
)
def test_plain_table_that_could_be_a_slice_is_refused(mesh, shape, table, dim, why):
    with pytest.raises(ShardingError, match=f"'r1' is a plain tensor.*{why}.*from_local"):
        npu.npu_rotary_mul(place(mesh, torch.ones(shape), S(dim)), table, table)


def test_plain_mask_with_one_head_but_not_one_sample_on_each_rank(mesh):
    q, mask = leaf(4, 3, 4, 4), torch.ones(1, 1, 3, 3).triu(1).bool()

    def attend(q):
        return npu.npu_fusion_attention(q, q, q, 4, "BSND", atten_mask=mask)[0]

    assert assert_matches_whole(attend, place(mesh, q, S(2))).placements == (S(2),)
    with pytest.raises(ShardingError, match="'atten_mask' is a plain tensor"):
        attend(place(mesh, q, S(0)))


@pytest.mark.parametrize(("layout", "is_compiled"), [("BSND", True), ("TND", False)])
def test_attention_where_some_ranks_queries_see_no_key(mesh, layout, is_compiled):
    """With one head the keys are gathered. Those ranks run no kernel, and still must send."""
    options = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1), "sparse_mode": 3}
    shapes, axis = [(1, 12, 1, 4), (1, 4, 1, 4), (1, 4, 1, 4)], 1
    if layout == "TND":
        options |= {"actual_seq_qlen": [2, 5, 0], "actual_seq_kvlen": [2, 5, 0]}
        shapes, axis = [(12, 1, 4)] * 3, 0

    def attend(q, k, v):
        return npu.npu_fusion_attention(q, k, v, 1, layout, **options)[0]

    def with_gradients(function, args):
        y = function(*args)
        return y, *torch.autograd.grad(y, args, y.detach())

    tensors = [leaf(*shape) for shape in shapes]
    expected = with_gradients(attend, tensors)
    torch.compiler.reset()
    sharded = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    with device_kernels():
        found = with_gradients(sharded, [place(mesh, t, S(axis)) for t in tensors])
    # On a chip, the whole call leaves the rows after the last document unwritten.
    written = 5 if CHIP and layout == "TND" else None
    for actual, wanted in zip(found, expected, strict=True):
        assert_values(whole(actual)[:written], wanted[:written])


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_rank_without_rows_gives_the_same_empty_z_loss_as_the_others(mesh, reduction):
    """torch_npu's Meta kernel gives these two outputs elements, where the device gives none."""
    logits, target = place(mesh, leaf(5, 7), S(0)), place(mesh, torch.arange(5), S(0))
    _, _, zloss, lse = npu.npu_cross_entropy_loss(logits, target, reduction=reduction)
    assert zloss.shape == lse.shape == (0,)
