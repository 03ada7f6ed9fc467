"""The references against formulas that are written another way, and against autograd."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.calls import CALLS, ENTRIES_WITH_RULES, leaf, npu, routing
from support.device_kernels import chip_kernels, two_equal_ranks
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from npu_sharding._tools.prove.samples import samples_of

# torch_npu's formulas hand an undefined gradient on to kernels that take none.
gradcheck = partial(torch.autograd.gradcheck, check_undefined_grad="torch_npu" not in sys.modules)


def assert_same_with_gradients(y, expected, *inputs):
    seed = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, inputs, seed, retain_graph=True) for t in (y, expected)))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_norms(dims, dtype):
    x, other = (torch.randn(4, 3, 2, 6).transpose(0, 1).to(dtype) for _ in range(2))
    gamma = torch.randn(x.shape[-dims:]).to(dtype)

    def norm(x, gamma):
        return F.rms_norm(x.double(), gamma.shape, gamma.double(), 0.01).to(dtype)

    y, rstd = npu.npu_rms_norm(x, gamma, 0.01)
    assert_close(y, norm(x, gamma))
    assert_close(rstd, (x.float().square().mean(list(range(-dims, 0)), True) + 0.01) ** -0.5)
    assert y.is_contiguous()
    assert_close(npu.npu_gemma_rms_norm(x, gamma, 0.01)[0], norm(x, 1 + gamma.double()))
    assert_close(
        npu.npu_add_rms_norm(x, other, gamma, 0.01)[::2], (norm(x + other, gamma), x + other)
    )
    assert [t.dtype for t in npu.npu_rms_norm_backward(y, x, gamma, rstd)] == [dtype, torch.float32]


@pytest.mark.parametrize(
    ("mode", "kept", "turned"),
    [
        ("half", [1, 2, 3, 4, 5, 6, 7, 8], [-5, -6, -7, -8, 1, 2, 3, 4]),
        ("interleave", [1, 2, 3, 4, 5, 6, 7, 8], [-2, 1, -4, 3, -6, 5, -8, 7]),
        ("quarter", [1, 2, 3, 4, 5, 6, 7, 8], [-3, -4, 1, 2, -7, -8, 5, 6]),
        ("interleave-half", [1, 3, 5, 7, 2, 4, 6, 8], [-2, -4, -6, -8, 1, 3, 5, 7]),
    ],
)
def test_rotary_modes(mode, kept, turned):
    x, (cos, sin) = torch.arange(1.0, 9).expand(2, 3, 8), torch.randn(2, 2, 1, 8)
    expected = torch.tensor(kept) * cos + torch.tensor(turned) * sin
    assert_close(npu.npu_rotary_mul(x, cos, sin, mode), expected.expand(2, 3, 8))
    inputs = [t.double().requires_grad_() for t in (x, cos, sin)]
    assert gradcheck(lambda *t: npu.npu_rotary_mul(*t, mode), inputs)


def test_rotary_matrix_and_rounded_tables():
    x, cos, sin = torch.randn(3, 2, 3, 4)
    matrix = torch.randn(4, 4)
    assert_close(npu.npu_rotary_mul(x, cos, sin, rotate=matrix), x * cos + x @ matrix * sin)
    x = x.bfloat16()
    assert torch.equal(
        npu.npu_rotary_mul(x, cos, sin), npu.npu_rotary_mul(x, cos.bfloat16(), sin.bfloat16())
    )


@pytest.mark.parametrize(("wanted", "kept"), [(None, 6), (0, 6), (4, 4), (9, 6), (-1, 5)])
def test_permute(wanted, kept):
    rows, slots = npu.npu_moe_token_permute(
        torch.arange(3.0)[:, None], torch.tensor([[2, 0], [1, 2], [0, 1]]), wanted
    )
    assert rows.flatten().tolist() == [0, 2, 1, 2, 0, 1][:kept]
    assert_close(slots, torch.tensor([4, 0, 2, 5, 1, 3], dtype=torch.int32))


def test_unpermute_skips_dropped_slots_and_zero_probabilities():
    rows = torch.tensor([[1.0], [10], [torch.nan], [100]])
    slots = torch.tensor([3, 0, 2, 1, 4, 5], dtype=torch.int32)
    probs = torch.tensor([[2.0, 3], [0, 5], [7, 7]])
    assert npu.npu_moe_token_unpermute(rows, slots, probs).flatten().tolist() == [203, 50, 0]
    assert npu.npu_moe_token_unpermute(rows.nan_to_num(), slots).flatten().tolist() == [
        100,
        1,
        0,
        10,
        0,
        0,
    ]


def test_unpermute_adds_in_fp32():
    rows = torch.tensor([[256.0], [1], [1], [-256]]).bfloat16()
    assert npu.npu_moe_token_unpermute(rows, torch.arange(4).int(), torch.ones(1, 4)).item() == 2


def test_older_moe_backward_ops_equal_autograd():
    tokens, probs, experts = leaf(5, 3), leaf(5, 2), torch.randint(3, (5, 2))
    rows, slots = npu.npu_moe_token_permute(tokens, experts, 8)
    y, seed = (
        (F.pad(rows, (0, 0, 0, 2))[slots].view(5, 2, 3) * probs[..., None]).sum(1),
        torch.randn(5, 3),
    )
    expected = torch.autograd.grad(y, (rows, probs, tokens), seed)
    assert_close(npu.npu_moe_token_unpermute_grad(rows, seed, slots, probs), expected[:2])
    assert_close(npu.npu_moe_token_permute_grad(tokens, expected[0], experts, slots), expected[2])


MAP = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 1]]).bool()
#: drop_and_pad, num_out_tokens, and on paper each row's token and expert, and the indices.
BY_MAP = [
    (False, 9, [0, 2, 3, 1, 2, 0, 1, 3], [0, 0, 0, 1, 1, 2, 2, 2], [0, 5, 3, 6, 1, 4, 2, 7]),
    (True, 7, [0, 2, 1, 2, 0, 1], [0, 0, 1, 1, 2, 2], None),
    (True, 9, [0, 2, 3, 1, 2, 0, 0, 1, 3], [0, 0, 0, 1, 1, 1, 2, 2, 2], None),
]


@pytest.mark.parametrize("with_probs", [False, True])
@pytest.mark.parametrize(("pad", "count", "token", "expert", "indices"), BY_MAP)
def test_routing_map(pad, count, token, expert, indices, with_probs):
    tokens, probs, rows = leaf(4, 5), leaf(4, 3), leaf(len(token), 5)
    options = {"probs": probs if with_probs else None, "drop_and_pad": pad}
    permuted, row_probs, order = npu.npu_moe_token_permute_with_routing_map(
        tokens, MAP, num_out_tokens=count, **options
    )
    assert_close(order, torch.tensor(indices or token).int())
    y = npu.npu_moe_token_unpermute_with_routing_map(
        rows, order, [4, 5], routing_map=MAP, **options
    )
    spread = F.one_hot(torch.tensor(token), 4).T.float()
    if with_probs:
        weights = probs[token, expert][:, None]
        assert_same_with_gradients(
            permuted * row_probs[:, None], tokens[token] * weights, tokens, probs
        )
        assert_same_with_gradients(y, spread @ (rows * weights), rows, probs)
    else:
        assert row_probs is None
        assert_same_with_gradients(permuted, tokens[token], tokens)
        assert_same_with_gradients(y, spread @ rows, rows)


@pytest.mark.parametrize("chip", [None, "A2"])
def test_unpermute_by_map_returns_the_probabilities_token_by_token(chip):
    probs, indices = torch.arange(12.0).view(4, 3), torch.tensor(BY_MAP[0][4]).int()
    with chip_kernels(chip) if chip else nullcontext():
        outputs = npu._npu_moe_token_unpermute_with_routing_map(
            torch.ones(8, 2), indices, [4, 2], probs=probs, routing_map=MAP
        )
    assert outputs[3].tolist() == [0, 2, 4, 5, 6, 7, 9, 11]


@pytest.mark.parametrize("chip", [None, "A2"])
def test_routing_map_where_tokens_have_fewer_than_top_k_experts(chip):
    """Token 1 has one expert and token 2 has none, so three of the eight rows are spare."""
    marked = torch.tensor([[1, 0, 1], [0, 0, 1], [0, 0, 0], [1, 1, 0]]).bool()
    token, expert = [0, 3, 3, 0, 1], [0, 0, 1, 2, 2]
    tokens, probs, rows = leaf(4, 5), leaf(4, 3), leaf(8, 5)
    weights = probs[token, expert][:, None]
    with chip_kernels(chip) if chip else nullcontext():
        permuted, row_probs, order = npu.npu_moe_token_permute_with_routing_map(
            tokens, marked, probs=probs, num_out_tokens=8
        )
        assert order.tolist() == [0, 3, 4, -1, -1, -1, 1, 2]
        spare = torch.cat((permuted[5:].flatten(), row_probs[5:]))
        assert (spare.isnan() if chip else spare == 0).all()
        weighted = permuted[:5] * row_probs[:5, None]
        assert_same_with_gradients(weighted, tokens[token] * weights, tokens, probs)

        rows.data[5:] = torch.nan
        y = npu.npu_moe_token_unpermute_with_routing_map(
            rows, order, [4, 5], probs=probs, routing_map=marked
        )
        spread = F.one_hot(torch.tensor(token), 4).T.float()
        expected = spread @ (rows[:5] * probs[token, expert][:, None])
        assert_same_with_gradients(y, expected, rows, probs)


def test_unpermute_by_map_refuses_another_map_than_the_permutes():
    indices, other = torch.tensor(BY_MAP[0][4]).int(), MAP.clone()
    other[0, 0] = False
    with pytest.raises(ValueError, match="marks another number"):
        npu.npu_moe_token_unpermute_with_routing_map(
            torch.ones(8, 2), indices, [4, 2], probs=torch.ones(4, 3), routing_map=other
        )


def test_permute_by_map_differentiates_bf16_tokens_with_fp32_probs_on_a_chip():
    tokens, probs = torch.ones(4, 2, dtype=torch.bfloat16, requires_grad=True), leaf(4, 3)
    with chip_kernels("A2"):
        rows, row_probs, _ = npu.npu_moe_token_permute_with_routing_map(
            tokens, MAP, probs=probs, num_out_tokens=8
        )
        (rows.sum() + row_probs.sum()).backward()
    assert_close((tokens.grad, probs.grad), (2 * tokens.detach(), MAP.float()))


def test_routing_map_needs_the_row_count_for_more_than_one_expert():
    with pytest.raises(ValueError, match="num_out_tokens"):
        npu.npu_moe_token_permute_with_routing_map(torch.ones(4, 2), MAP)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_swiglu(dim):
    x = torch.randn(2, 4, 6)
    a, b = x.chunk(2, dim)
    assert_close(npu.npu_swiglu(x, dim), a / (1 + (-a).exp()) * b)


@pytest.mark.parametrize("op", ["fast_gelu", "npu_fast_gelu"])
def test_fast_gelu(op):
    x = leaf(3, 4)
    assert_same_with_gradients(getattr(npu, op)(x), x * (1 + (0.851 * x).tanh()) / 2, x)


@pytest.mark.parametrize("kind", ["none", "tanh"])
def test_gelu(kind):
    x = torch.linspace(-12, 12, 49, requires_grad=True)
    assert_same_with_gradients(npu.npu_gelu(x, approximate=kind), F.gelu(x, approximate=kind), x)


def test_gelu_backward_broadcasts_and_promotes():
    grad, x = torch.randn(3, 1), torch.randn(4).bfloat16()
    expected = torch.ops.aten.gelu_backward(grad.expand(3, 4), x.float().expand(3, 4))
    assert_close(npu.npu_gelu_backward(grad, x), expected)


@pytest.mark.parametrize(("dim", "tanh", "left"), [(-1, 1, False), (0, 0, True), (1, 0, False)])
def test_geglu(dim, tanh, left):
    x = leaf(2, 4, 6)
    value, gate = x.chunk(2, dim)
    if left:
        value, gate = gate, value
    factor = F.gelu(gate, approximate="tanh" if tanh else "none")
    y, gelu = npu.npu_geglu(x, dim, tanh, left)
    assert_close(gelu, factor)
    assert_same_with_gradients(y, value * factor, x)


def test_scaled_masked_softmax():
    x, mask = leaf(2, 3, 4, 5), torch.rand(2, 1, 4, 5) < 0.4
    mask[..., 0] = False
    weights = (0.3 * x).exp() * ~mask
    y = npu.npu_scaled_masked_softmax(x, mask, 0.3)
    assert_same_with_gradients(y, weights / weights.sum(3, True), x)


def test_a_fully_masked_row_is_uniform_and_has_no_gradient():
    x = leaf(1, 4)
    y = npu.npu_scaled_masked_softmax(x, torch.ones(1, 4).bool())
    y[0, 0].backward()
    assert (y.tolist(), x.grad.tolist()) == ([[0.25] * 4], [[0] * 4])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool, torch.float32])
def test_casts(dtype):
    x = torch.randn(3, 4).t() * 5
    for op in (npu.npu_dtype_cast, npu._npu_dtype_cast, npu.npu_dtype_cast_backward):
        assert_close(op(x, dtype), x.to(dtype))
    with pytest.raises(NotImplementedError, match="torch's own dtypes"):
        npu.npu_dtype_cast(x, 290)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weight", [None, torch.arange(1.0, 6)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy(reduction, weight, smoothing):
    x, target = leaf(6, 5), torch.tensor([0, 4, 2, 2, 1, 3])
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": smoothing}
    loss, log_prob, *unused = npu.npu_cross_entropy_loss(x, target, weight, **options)
    expected = F.cross_entropy(x, target, weight, **options).view(-1)
    seed = torch.randn_like(loss)
    assert_close((loss, log_prob), (expected, x.log_softmax(1)))
    assert_close(*(torch.autograd.grad(y, x, seed) for y in (loss, expected)))
    assert [t.shape for t in unused] == [(0,), (0,)]


def test_cross_entropy_refuses_z_loss():
    with pytest.raises(NotImplementedError, match="z-loss"):
        npu.npu_cross_entropy_loss(torch.ones(2, 3), torch.ones(2).long(), return_zloss=True)


@pytest.mark.parametrize(
    "form", ["stacked", "sizes", "weight list", "x list", "List", "many", "ungrouped"]
)
@pytest.mark.parametrize("padding", [0, 2])
def test_grouped_matmul(form, padding):
    """Rows after the last group give zeros and get no gradient, whatever they hold."""
    x, weight, bias = leaf(7 + padding, 4), leaf(3, 4, 5), leaf(3, 5)
    x.data[7:] = torch.nan
    group = torch.tensor([0, 0, 2, 2, 2, 2, 2])
    expected = torch.einsum("mk,mkn->mn", x[:7], weight[group]) + bias[group]
    if form not in ("x list", "many", "ungrouped"):
        expected = F.pad(expected, (0, 0, 0, padding))
    stacked = {"x": [x], "weight": [weight], "bias": [bias], "split_item": 2, "group_type": 0}
    listed = stacked | {"weight": list(weight), "bias": list(bias)}
    call = {
        "stacked": stacked | {"group_list": torch.tensor([2, 2, 7])},
        "sizes": stacked | {"group_list": torch.tensor([2, 0, 5]), "group_list_type": 1},
        "weight list": listed | {"group_list": torch.tensor([2, 2, 7]), "split_item": 3},
        "x list": listed | {"x": list(x[:7].split([2, 0, 5]))},
        "List": listed | {"group_list": [2, 2, 7]},
        "many": listed | {"group_list": [2, 2, 7], "split_item": 0},
        "ungrouped": listed
        | {"x": list(x[:7].split([2, 0, 5])), "split_item": 0, "group_type": -1},
    }[form]
    y, seed = torch.cat(npu.npu_grouped_matmul(**call)), torch.randn(expected.shape)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, (x, weight, bias), seed) for t in (y, expected)))


@pytest.mark.parametrize("shape", [(3, 4, 5), (12, 5)])
@pytest.mark.parametrize(("groups", "kind"), [([2, 2, 7], 0), ([2, 0, 5], 1)])
def test_grouped_matmul_add_accumulates_in_fp32(shape, groups, kind):
    total, x, grad = torch.randn(shape), torch.randn(7, 4).bfloat16(), torch.randn(7, 5).bfloat16()
    member = F.one_hot(torch.tensor([0, 0, 2, 2, 2, 2, 2])).float()
    expected = total + torch.einsum("kg,km,kn->gmn", member, x.float(), grad.float()).reshape(shape)
    groups = torch.tensor(groups)
    x, grad = (F.pad(t, (0, 0, 0, 2), value=torch.nan) for t in (x, grad))  # rows of no group
    assert npu.npu_grouped_matmul_add_(total, x, grad, groups, group_list_type=kind) is total
    assert_close(total, expected)


@pytest.mark.parametrize("rows", [5, 7])
def test_grouped_matmul_over_the_inner_dim(rows):
    x, grad = torch.randn(rows, 3), torch.randn(rows, 4)
    (y,) = npu.npu_grouped_matmul(
        [x.t()], [grad], group_list=torch.tensor([2, 2, 5]), split_item=2, group_type=2
    )
    assert_close(y, torch.stack([x[:2].T @ grad[:2], torch.zeros(3, 4), x[2:5].T @ grad[2:5]]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"scale": [torch.ones(1, 3)]}, NotImplementedError),
        ({"act_type": 1}, NotImplementedError),
        ({"group_list": torch.tensor([3])}, ValueError),
    ],
)
def test_grouped_matmul_refusals(options, error):
    valid = {"group_list": torch.tensor([2]), "split_item": 2, "group_type": 0}
    with pytest.raises(error, match=r"not cover|not fit in 2 rows"):
        npu.npu_grouped_matmul([torch.ones(2, 3)], [torch.ones(1, 3, 3)], **valid | options)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, (_, make) in CALLS.items()
        if any(t.requires_grad for t in make()) and n != "dtype_cast"
    ],
)
def test_gradcheck(name):
    function, make = CALLS[name]
    inputs = [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for t in make()
    ]

    def differentiable(*args):
        outputs = tree_leaves(function(*args))
        if name.startswith("lightning_indexer"):
            return outputs[1].nan_to_num(neginf=0)  # the score of a slot without a key
        return outputs[::2] if name == "add_rms_norm" else outputs[0]

    assert gradcheck(differentiable, inputs, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES_WITH_RULES, ids=lambda e: e.spec.signature.name)
def test_opcheck(entry):
    if entry.schema and "torch_npu" in sys.modules:
        pytest.skip("torch_npu's own schema and Meta kernel")
    sample = samples_of(entry)[0]
    checks = [
        "test_schema",
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_dynamic",
    ]
    # As on the device, attention's fake kernel gives numels=0, and torch cannot compile a custom
    # op that returns its input.
    has_numels = entry.op.name() in ("npu::npu_fusion_attention", "npu::npu_fusion_attention_v2")
    if has_numels or entry.spec.signature.returned_inputs:
        checks.pop()
    tensors = [tensor for _, _, tensor in entry.spec.signature.each_tensor(sample)]
    if entry.op.name() == "npu::npu_apply_adam_w.out":  # its schema hides that it writes to `out`
        checks = checks[1:3]
    elif any(t.itemsize == 1 and t.is_floating_point() for t in tensors):
        checks.remove("test_schema")  # it compares tensors by arithmetic, which fp8 lacks
    if "backward" in entry.spec.signature.name or "_grad" in entry.spec.signature.name:
        sample = entry.spec.signature.map_tensors(torch.Tensor.detach, sample)
    with two_equal_ranks():
        outcomes = torch.library.opcheck(entry.op, (), sample, test_utils=checks)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_backward_op_has_no_derivative_and_says_so():
    with pytest.raises(NotImplementedError, match="no derivative"):
        npu.npu_moe_token_unpermute_grad(leaf(2, 3), leaf(2, 3), routing(2))[0].sum().backward()


@pytest.mark.skipif("torch_npu" in sys.modules, reason="torch_npu's own Meta kernels")
@pytest.mark.parametrize("entry", ENTRIES_WITH_RULES, ids=lambda e: e.spec.signature.name)
def test_fake_kernel_gives_the_references_shapes_and_dtypes_on_every_sample(entry):
    def described(arguments):
        outputs = (t for t in tree_leaves(entry.op(**arguments)) if not isinstance(t, int))
        return [t if t is None else (t.shape, t.dtype) for t in outputs]

    # The scatter's other samples have a scale for each rank, as only DTensors may.
    for sample in samples_of(entry)[: 1 if "scatter_base" in entry.op.name() else None]:
        metas = entry.spec.signature.map_tensors(lambda t: t.to("meta"), sample)
        with two_equal_ranks():
            assert described(metas) == described(sample)
