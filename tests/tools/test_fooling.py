"""Wrong specs that look right on their sample, and right ones that are awkward to prove."""

import itertools
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import user_ops as my
from torch import Tensor

from npu_sharding import Body, check, draft, spec
from npu_sharding._adapter import ops

ROWS = "x: b d -> y: b d"
_numbers = itertools.count()


def make_op(function, schema="(Tensor x) -> Tensor", backward=None):
    """Register a function as a custom op under a new name."""
    written = [name for name in ("p", "x") if f"(a!) {name}" in schema]
    name = f"fooling::op{next(_numbers)}"
    op = torch.library.custom_op(name, function, mutates_args=written, schema=schema)
    if backward:
        op.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
        )
    return op


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def problems(op, *sample):
    """Return the text of the failures of a check that must fail."""
    report = check(op, *sample)
    assert not report.ok
    return "\n".join(map(str, report.failures))


def test_fill_of_a_mask_does_not_hide_slopes_by_head():
    def alibi(x):
        slopes = 2.0 ** -torch.arange(1.0, len(x) + 1).view(-1, 1, 1)
        return (x + slopes * torch.arange(6)).masked_fill(torch.ones(6, 6).triu(1).bool(), -1e9)

    spec(op := make_op(alibi), "x: n s t -> y: n s t", split="n")
    assert "'split n' is wrong" in problems(op, torch.randn(4, 6, 6))


def test_clamp_that_the_sample_never_reaches_is_neither_passed_nor_advised():
    op = make_op(
        lambda g, x: F.silu(g.clamp(max=7)) * x.clamp(-7, 7), "(Tensor g, Tensor x) -> Tensor"
    )
    sample = 0.5 * torch.randn(2, 4, 6)
    spec(op, "g: b d, x: b d -> y: b d", split="b d")
    report = check(op, *sample)
    assert (report.ok, report.advice) == (True, [])
    spec(op, "g: b d, x: b d -> y: b d", linear="x")
    assert "with large values" in problems(op, *sample)


@pytest.mark.parametrize("test", [Tensor.isinf, Tensor.isnan, lambda x: ~x.isfinite()])
def test_flag_for_an_overflow_is_a_maximum(test):
    op = make_op(lambda x: test(x).any().float())
    spec(op, "x: b -> flag: | same b", split="b")
    assert "'flag'" in problems(op, torch.randn(6))
    spec(op, "x: b -> flag: | max b", split="b")
    assert check(op, torch.randn(6)).ok


def test_small_update_in_place_is_compared_relative_to_the_change():
    def step(p, g):
        p -= 1e-4 * g / g.norm()

    spec(op := make_op(step, "(Tensor(a!) p, Tensor g) -> ()"), "p: n, g: n ->", split="n")
    assert "with " not in problems(op, torch.randn(64) + 3, torch.randn(64))


@pytest.mark.parametrize(
    "options",
    [
        {"split": "b", "kernel": lambda x: x.mul_(2).clone()},
        {"body": Body(lambda part, x: x.mul_(2).clone(), split="b")},
    ],
)
def test_body_or_kernel_that_writes_to_its_input_fails(options):
    spec(op := make_op(lambda x: x * 2), ROWS, **options)
    assert "a rank writes to the input 'x'" in problems(op, torch.randn(4, 3))


def test_op_that_writes_to_an_input_must_declare_it():
    spec(op := make_op(lambda x: x.data.mul_(2).clone()), ROWS, split="b")
    assert "the op writes to its input 'x'" in problems(op, torch.randn(4, 3))


def test_packed_dim_is_tried_with_one_item_on_each_rank():
    def swap_pairs_of_heads(x):
        heads = x.unflatten(1, (-1, 2, 3)) if x.shape[1] > 3 else x.unflatten(1, (1, 1, 3))
        return heads.flip(2).flatten(1)

    spec(op := make_op(swap_pairs_of_heads), "x: b (n 3) -> y: b (n 3)", split="n")
    assert "on a mesh of 8" in problems(op, torch.randn(2, 24))


def test_pairs_are_split_apart_though_the_fewest_ranks_keep_them():
    op = make_op(lambda x: x.view(-1, 2).flip(1).flatten() if len(x) % 2 == 0 else x + 0)
    spec(op, "x: n -> y: n", split="n")
    assert "'split n' is wrong" in problems(op, torch.randn(16))


@pytest.mark.parametrize("value", [0, 3])
def test_constant_integers_do_not_hide_a_fault(value):
    op = make_op(lambda x, ids: x + ids[0], "(Tensor x, Tensor ids) -> Tensor")
    spec(op, "x: b, ids: b -> y: b", split="b")
    assert "integers" in problems(op, torch.randn(4), torch.full((4,), value))


def test_derivative_that_makes_a_plain_tensor_fails():
    op = make_op(lambda x: x * 2, backward=lambda ctx, dy: dy * torch.full(dy.shape, 2.0))
    spec(op, ROWS, split="b")
    assert "makes a plain tensor with aten::full" in problems(op, leaf(4, 3))
    op = make_op(lambda x: x * 2, backward=lambda ctx, dy: dy * torch.full_like(dy, 2.0))
    spec(op, ROWS, split="b")
    assert check(op, leaf(4, 3)).ok


def test_derivative_that_leaves_an_input_out_fails():
    def backward(ctx, dy):
        found = {"x": dy * ctx.saved_tensors[1], "weight": (dy * ctx.saved_tensors[0]).sum(0)}
        return found.get("x"), found.get("w")

    op = make_op(lambda x, w: x * w, "(Tensor x, Tensor w) -> Tensor", backward)
    spec(op, "x: b d, w: d -> y: b d", split="b")
    assert "gives 'w' no gradient" in problems(op, leaf(4, 3), leaf(3))
    assert check(op, leaf(4, 3), torch.randn(3)).ok


def centred(part, x):
    return x - (part.all_reduce(x.double().sum(0), "b") / part.size("b")).float()


def test_all_reduce_in_fp64_is_not_taken_for_fp32():
    op = make_op(lambda x: x - x.mean(0))
    spec(op, ROWS, body=Body(centred, split="b", all_reduces={"b": "d"}))
    assert "sends 24 bytes, and all_reduces= says 12" in problems(op, torch.randn(4, 3))
    spec(op, ROWS, body=Body(centred, split="b"))
    assert check(op, torch.randn(4, 3)).ok


@pytest.mark.parametrize(
    ("off", "when"), [((0.0, True), {"p": 0.0}), ((0.1, False), {"training": False})]
)
def test_dropout_is_not_proven_by_turning_it_off(off, when):
    op = make_op(
        lambda x, p, training: F.dropout(x, p, training) + 0,
        "(Tensor x, float p, bool training) -> Tensor",
    )
    spec(op, ROWS, split="b")
    assert "draws random numbers" in problems(op, torch.randn(4, 3), 0.1, True)
    assert f"when={when}" in problems(op, torch.randn(4, 3), *off)
    spec(op, ROWS, split="b", when=when)
    assert check(op, torch.randn(4, 3), *off).ok


def test_dropout_with_a_seed_of_its_own_is_not_proven_either():
    def dropout(x, p):
        return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= p)

    spec(op := make_op(dropout, "(Tensor x, float p) -> Tensor"), ROWS, split="b")
    assert "with p=0.5" in problems(op, torch.randn(4, 8), 0.0)


def test_body_that_overflows_where_the_op_does_not_fails():
    def careless(part, x):
        return x.exp() / part.all_reduce(x.exp().sum(1, True), "d")

    spec(my.softmax, ROWS, body=Body(careless, split="d"))
    assert "with large values" in problems(my.softmax, torch.randn(3, 4))


def refuse_zeros(x):
    if not x.all():
        raise ValueError("a zero")
    return 1 / x


@pytest.mark.parametrize(
    ("function", "options", "sample"),
    [
        (lambda x: x.to(torch.float8_e4m3fn), {}, torch.randn(5, 4)),
        (lambda x: x.float() * 2, {"linear": "x"}, torch.randn(5, 4).to(torch.float8_e5m2)),
        (lambda x: x * 3, {"linear": "x"}, torch.randint(-9, 9, (5, 4))),
        (lambda x: x.int(), {"linear": "x"}, torch.randint(256, (5, 4), dtype=torch.uint8)),
        (lambda x: ~x, {}, torch.rand(5, 4) < 0.5),
        (lambda x: x * 1j, {"linear": "x"}, torch.randn(5, 4, dtype=torch.complex64)),
        (refuse_zeros, {}, torch.rand(5, 4) + 1),
        (lambda x: x.exp(), {}, torch.randn(5, 4).half()),
        (lambda x: x * 2, {"linear": "x"}, torch.randn(5, 4).half()),
    ],
)
def test_right_spec_passes(function, options, sample):
    spec(op := make_op(function), ROWS, split="b d", reference=function, **options)
    report = check(op, sample)
    assert report.ok, report


@pytest.mark.parametrize("rows", [4, 2])
def test_running_out_of_memory_is_no_verdict(rows):
    op = make_op(lambda x: torch.empty(2**60) if len(x) == rows else x + 1)
    spec(op, ROWS, split="b")
    report = check(op, torch.randn(4, 3))
    assert (report.ok, report.failures) == (False, [])
    assert "NO VERDICT" in str(report)


class PeakMemory(ops.DispatchMode):
    """Tracks the most bytes that the results of ops held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (list, tuple)) else [result]:
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                address = storage.data_ptr()
                if address not in self.live:
                    self.live[address] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, address)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_memory_stays_within_30_times_the_sample():
    pattern = "x: b d, w: d -> y: b d"
    spec(
        my.scale_rows,
        pattern,
        split="b d",
        backward=my.scale_rows_backward,
        reference=lambda x, w: x * w,
    )
    x = leaf(512, 512)
    with PeakMemory() as memory:
        assert check(my.scale_rows, x, leaf(512)).ok
    assert x.nbytes < memory.peak <= 30 * x.nbytes


def test_large_sample_is_still_tried_at_its_own_size():
    spec(op := make_op(lambda x: x - x.mean(0) * (len(x) > 100)), ROWS, split="b")
    assert "'split b' is wrong" in problems(op, torch.randn(512, 512) + 1)


def test_each_rank_runs_its_body_once_and_no_thread_is_left():
    starts, threads = [], threading.active_count()

    def body(part, x):
        starts.append(x.is_meta)
        for _ in range(20):
            part.all_reduce(x.sum(0), "b")
        return x * 2

    spec(op := make_op(lambda x: x * 2), ROWS, body=Body(body, split="b"))
    report = check(op, torch.randn(2, 3))
    assert report.ok
    assert starts.count(False) <= 6 * report.cases  # the largest mesh has 6 ranks
    assert threading.active_count() == threads


# With a reference


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * ((x.sum(1, True) > 1e30).cumsum(0) < 2), "cumsum along the split dim"),
        (lambda x: x / (1 + (x == 12345).sum()), "of a partial tensor"),
        (lambda x: x * (torch.arange(len(x)) < 4096).view(-1, 1), "a position"),
        (lambda x: x + 0 if len(x) < 4096 else x - x.mean(0), "takes other steps"),
        (lambda x: x[:4096] + 0, "steps|limit"),
        (lambda x: x * min(1.0, 4096 / len(x)), "the size of the split dim"),
        (lambda x: x * 0 if (x == 12345).any() else x + 0, "decides something in Python"),
        (lambda x: x * (12345.0 not in x.flatten().tolist()), "decides something in Python"),
    ],
)
def test_structure_of_the_reference_refutes_what_no_value_shows(function, reason):
    spec(op := make_op(function), ROWS, split="b")
    report = check(op, torch.randn(6, 3))
    assert report.ok
    assert "without reference=" in str(report)
    spec(op, ROWS, split="b", reference=function)
    assert any(words in problems(op, torch.randn(6, 3)) for words in reason.split("|"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(*[x.view(len(x), 1, 2, 2)] * 3).flatten(1),
        lambda x: x * F.one_hot(x.argmax(1), 4),
        lambda x: x.T.contiguous().cumsum(0).T.contiguous(),
    ],
)
def test_right_rule_follows_from_the_structure_of_the_reference(function):
    spec(op := make_op(function), ROWS, split="b", reference=function)
    report = check(op, torch.randn(3, 4))
    assert report.ok, report
    assert "the structure of the reference" in report.basis


def test_report_says_what_it_rests_on_and_what_was_not_tried():
    spec(my.softmax, "x: a b d -> y: a b d", split="a b", reference=lambda x: x.softmax(-1))
    report = check(my.softmax, torch.randn(1, 4, 3))
    assert {"the sample", "an Inf", "the structure of the reference"} <= set(report.basis)
    assert "rests on: the sample" in str(report)
    assert "'split a' of tests::softmax was not tried" in str(report)


def test_kernel_and_derivative_are_compared_with_the_reference():
    spec(my.softmax, ROWS, split="b", reference=lambda x: x.softmax(0))
    assert "the kernel is not the reference" in problems(my.softmax, torch.randn(4, 4))
    op = make_op(lambda x: x * x, backward=lambda ctx, dy: dy * ctx.saved_tensors[0])
    spec(op, ROWS, split="b", reference=lambda x: x * x)
    assert "the derivative is not the reference's" in problems(op, leaf(4, 3))


def test_reference_that_calls_a_custom_op_leaves_the_rule_to_values_alone():
    spec(my.softmax, ROWS, split="b", reference=lambda x: my.softmax(x))
    report = check(my.softmax, torch.randn(4, 3))
    assert report.ok
    assert "rests on values alone" in str(report)


@pytest.mark.parametrize(("size", "ok"), [(1, True), (3, False)])
def test_only_a_placeholder_may_stay_unwritten(size, ok):
    op = make_op(
        lambda x: (x * 2, torch.full((size,), next(_numbers))), "(Tensor x) -> (Tensor, Tensor)"
    )
    spec(op, "x: b d -> y: b d, seed: -", split="b")
    assert check(op, torch.randn(4, 3)).ok == ok


def test_default_device_does_not_matter():
    def lookup(x, ids):
        return x[ids].softmax(1), x.sum(0)

    sample = torch.randn(5, 3), torch.tensor([4, 0, 4, 1])
    with torch.device("meta"):
        assert check(draft(lookup, sample, reference=lookup).register(), *sample).ok
        assert check(torch.ops.npu.npu_rms_norm, sample[0], sample[0][0]).ok
