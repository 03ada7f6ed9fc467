"""Seeded pairs and triples of a spec's options, on a small op and on a function, against the
same formula on whole tensors.

PYTEST_DONT_REWRITE: a rewritten `assert` refers to pytest's modules. Each spec's key for the
compiler's cache covers all code that its functions reach, which would then be much of pytest.
"""

import random
from functools import partial

import pytest
import torch
from support import generated
from support.generated import Given, random_placements
from support.placing import torch_before
from torch import Tensor

import npu_sharding
from npu_sharding import Body, Form

OPTIONS = ["linear", "sizes", "where", "form where", "body", "kernel", "empty", "when", "unsplit"]
OPTIONS += ["layouts", "sequence", "plain", "unless", "requires", "pattern function", "by group"]
OPTIONS += ["reads"]
WAYS = ["all_reduce", "all_gather", "shift"]
PATTERN = "x: {0}, k: t n, w: (n g), table?: - -> y: {0} | same t, z: {1} | same t"
TOTALS = {False: "b | sum s n g", True: "n | sum b s g"}


def weigh(x, means, w, positions, call):
    """y = scale * x * w * (k summed over t, for each group of heads) * (1 + slope * position).
    With `mixes`, the rows of the batch are added up. z totals y, by row or by group."""
    scale, heads, layout, slope, mixes, by_group, least = call
    assert heads in (0, x.shape[2]), "'heads' is not local"
    assert len(means) >= least, "the condition does not hold"
    x = x.transpose(0, 1) if layout == "SB" else x
    factor = w * means.repeat_interleave(x.shape[2] // len(means))
    y = scale * x * factor * (1 + slope * positions[:, None])
    y = y.cumsum(0) if mixes else y
    z = y.sum((0, 1)).view(len(means), -1).sum(1) if by_group else y.sum((1, 2))
    return (y.transpose(0, 1) if layout == "SB" else y).contiguous(), z


def weigh_backward(grad_y, grad_z, x, k, w, positions, call):
    """With a part of k, the gradients of x and w are terms."""
    scale, _, layout, slope, mixes, by_group, _ = call
    x, grad = (t.transpose(0, 1) if layout == "SB" else t for t in (x, grad_y))
    group = x.shape[2] // k.shape[1]
    grad = grad + (grad_z.repeat_interleave(group) if by_group else grad_z[:, None, None])
    grad = grad.flip(0).cumsum(0).flip(0) if mixes else grad
    grad = grad * scale * (1 + slope * positions[:, None])
    means, by_head = k.sum(0).repeat_interleave(group), (grad * x).sum((0, 1))
    dx, dk = grad * w * means, (by_head * w).view(-1, group).sum(1).expand_as(k)
    return (
        (dx.transpose(0, 1) if layout == "SB" else dx).contiguous(),
        dk.contiguous(),
        by_head * means,
    )


def positions_of(x, layout, part=None):
    runs = part.runs("s") if part else [(0, x.shape[layout.index("S")])]
    return torch.cat([torch.arange(a, a + n, device=x.device) for a, n in runs]).to(x.dtype)


def formula(
    scale: float, x: Tensor, k: Tensor, w: Tensor, table: Tensor | None,
    heads: int, layout: str, slope: float, mixes: bool, by_group: bool, least: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    call = scale, heads, layout, slope, mixes, by_group, least
    return weigh(x, k.sum(0), w, positions_of(x, layout), call)


def formula_backward(
    grad_y: Tensor, grad_z: Tensor, scale: float, x: Tensor, k: Tensor, w: Tensor,
    heads: int, layout: str, slope: float, mixes: bool, by_group: bool, least: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    call = scale, heads, layout, slope, mixes, by_group, least
    return weigh_backward(grad_y, grad_z, x, k, w, positions_of(x, layout), call)


def total_by(way, part, term):
    """Three ways to add up a term of each rank."""
    if way == "all_reduce":
        return part.all_reduce(term, "t")
    if way == "all_gather":
        return part.all_gather(term, "t").sum(0)
    return sum(part.shift(term, "t", by) for by in range(1 - part.ranks("t"), part.ranks("t")))


def body_with(way):
    def body(part, scale, x, k, w, heads, layout, slope, mixes, by_group, least):
        call = scale, heads, layout, slope, mixes, by_group, least
        return weigh(x, total_by(way, part, k.sum(0)), w, positions_of(x, layout, part), call)

    return body


def backward_body(part, grad_y, grad_z, scale, x, k, w, heads, layout, slope, mixes, by_group):
    call = scale, heads, layout, slope, mixes, by_group, 0
    return weigh_backward(grad_y, grad_z, x, k, w, positions_of(x, layout, part), call)


def kernel(scale, x, k, w, heads, layout, slope, mixes, by_group, least):
    return formula(scale, x, k, w, None, heads, layout, slope, mixes, by_group, least)


def when_empty(whole, x, k, layout, by_group):
    assert whole["x"].numel() > 0
    rows = x.shape[layout.index("B")]
    return torch.zeros_like(x), x.new_zeros(k.shape[1] if by_group else rows)


op = torch.library.custom_op("tests::weigh", formula, mutates_args=())
backward_op = torch.library.custom_op("tests::weigh_backward", formula_backward, mutates_args=())
op.register_fake(formula)
backward_op.register_fake(formula_backward)


def save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[1:4])
    ctx.scale, ctx.others = inputs[0], inputs[5:]


def derivative(ctx, grad_y, grad_z):
    return (
        None,
        *backward_op(grad_y, grad_z, ctx.scale, *ctx.saved_tensors, *ctx.others),
        *[None] * 7,
    )


op.register_autograd(derivative, setup_context=save)


def spec_for(chosen, is_op):
    """Return the pattern and the options. Each is right for every call that `make_case` makes."""
    shape = "<b s> (n g)" if "layouts" in chosen else "b s (n g)"
    pattern = PATTERN.format(shape, TOTALS["by group" in chosen])
    options = {"split": "b n g s"}
    if "body" in chosen:
        (way,) = set(WAYS) & set(chosen)
        own = Body(
            body_with(way), split="s t", strided=True, backward=backward_body if is_op else None
        )
        options |= {"split": "b n g", "body": own}
    simple = {
        "linear": {"linear": "x"},
        "sizes": {"sizes": {"heads": "(n g)"}},
        "where": {"where": lambda k, least, whole: least <= k.shape[1] <= whole["x"].shape[2]},
        "kernel": {"kernel": kernel},
        "empty": {"empty": when_empty},
        "layouts": {"layouts": {"layout": {"BS": "B S", "SB": "S B"}}},
        "sequence": {"sequence": "s t"},
        "plain": {"plain": "table w"},
        "unless": {"unless": lambda scale: scale == 3},
        "requires": {"requires": lambda x: x.ndim == 3},
        "reads": {"reads": "table", "plain": "table w"},
    }
    for name in chosen:
        options |= simple.get(name, {})

    forms = [Form(pattern)]
    if "form where" in chosen:
        forms = [Form(pattern, where=lambda x, whole: x.shape[2] > 1 or whole["x"].shape[2] == 1)]
    if "when" in chosen:  # the first call that a form covers counts, and a slope keeps s whole
        options["when"] = lambda scale: scale != 2
        forms.insert(0, Form(pattern, when=lambda slope: slope != 0, split="b n g"))
    if "unsplit" in chosen:
        forms.insert(0, Form(pattern, when={"mixes": True}, split=""))
    if "pattern function" in chosen and len(forms) == 1 and "form where" not in chosen:
        return (lambda x: pattern), options
    return forms, options


def each_formula(xs: list[Tensor], w: Tensor) -> list[Tensor]:
    return [x.sin() * w for x in xs]


@torch.library.custom_op("tests::each_backward", mutates_args=())
def each_backward(
    grad_ys: list[Tensor], xs: list[Tensor], w: Tensor
) -> tuple[list[Tensor], Tensor]:
    pairs = list(zip(grad_ys, xs, strict=True))
    return [g * x.cos() * w for g, x in pairs], sum((g * x.sin()).sum() for g, x in pairs)


each_op = torch.library.custom_op("tests::each", each_formula, mutates_args=())
each_op.register_fake(each_formula)
each_backward.register_fake(lambda _, xs, w: (list(map(torch.empty_like, xs)), torch.empty_like(w)))
each_op.register_autograd(
    lambda ctx, grads: each_backward(grads, list(ctx.saved_tensors[1:]), ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], *inputs[0]),
)


def declared(function, its_op, backward, pattern, options):
    """Return the op with this spec, or the function if no op is given."""
    if its_op is None:
        return npu_sharding.sharded(pattern, **options)(function)
    npu_sharding.spec(its_op, pattern, backward=backward, **options)
    return its_op


def list_case(rng, mesh, is_op):
    """`each` goes with few of the other options, so it has a formula of its own."""
    options = {"where": lambda xs: len(xs) > 0, "kernel": each_formula, "when": {"xs": True}}
    options = dict(rng.sample(sorted(options.items()), rng.choice([1, 2]))) | {"split": "p"}
    pattern = "each xs: *p, w: -> each ys: *p"
    target = declared(each_formula, each_op if is_op else None, each_backward, pattern, options)
    shapes = [[], *(rng.sample([2, 5, 8], rng.choice([1, 2])) for _ in range(rng.choice([1, 3])))]
    inputs = [
        Given(torch.randn(shape, requires_grad=True), random_placements(rng, mesh, len(shape)))
        for shape in shapes
    ]

    def call(function, w, *xs):
        return tuple(function(list(xs), w))

    axes = [()] * (len(shapes) - 1)
    return ["each", *options], partial(call, target), partial(call, each_formula), inputs, axes


def weigh_case(rng, mesh, is_op):
    chosen = rng.sample(OPTIONS, rng.choice([2, 3, 3]))
    if rng.random() < 0.3 and "sequence" not in chosen:  # it meets the most others
        chosen[0] = "sequence"
    if rng.random() < 0.25 and "body" not in chosen:
        chosen[1] = "body"
    if "body" in chosen:
        chosen.append(rng.choice(WAYS))
    pattern, options = spec_for(chosen, is_op)
    has_grad = not (is_op and callable(pattern))  # backward= needs a pattern that is no function
    target = declared(
        formula, op if is_op else None, backward_op if has_grad else None, pattern, options
    )

    layout = rng.choice(["BS", "SB"]) if "layouts" in chosen else "BS"
    groups, members = rng.choice([(1, 4), (2, 2), (2, 4), (3, 1), (4, 2)])
    lengths = [8, 24] if "sequence" in chosen else [1, 3, 8]
    sizes = {"B": rng.choice([1, 2, 5]), "S": rng.choice(lengths)}
    x = torch.randn(*map(sizes.get, layout), groups * members, requires_grad=has_grad)
    k = torch.randn(rng.choice(lengths), groups, requires_grad=has_grad)
    is_plain = "plain" in chosen and rng.random() < 0.7
    w = torch.randn(groups * members, requires_grad=has_grad and not is_plain)
    axis, liked = layout.index("S"), [rng.randrange(3) for _ in range(mesh.ndim)]
    inputs = [
        Given(x, random_placements(rng, mesh, 3, liked), (axis,)),
        Given(k, random_placements(rng, mesh, 2), (0,)),
        Given(w, None if is_plain else random_placements(rng, mesh, 1)),
    ]
    table = torch.tensor([1, 2], device="cpu") if "reads" in chosen else None
    scale = rng.choice([0.5, 0.5, 2.0, 3.0])
    others = (
        groups * members if "sizes" in chosen else 0,
        layout,
        rng.choice([0.0, 0.25, 0.25]) if {"body", "when"} & set(chosen) else 0.0,
        "unsplit" in chosen and rng.random() < 0.5,
        "by group" in chosen,
        min(2, groups) if "where" in chosen else 0,
    )

    def call(function, x, k, w):
        return function(scale, x, k, w, table, *others)

    is_uncovered = "when" in chosen and scale == 2
    shown = [*chosen, *["uncovered"] * is_uncovered, (scale, *others)]
    return shown, partial(call, target), partial(call, formula), inputs, [(axis,), ()]


def make_case(make_mesh, is_compiled, seed):
    rng = random.Random(seed)
    mesh, is_op = generated.random_mesh(rng, make_mesh), rng.random() < 0.5
    make = list_case if rng.random() < 0.1 else weigh_case
    chosen, call, expected, inputs, axes = make(rng, mesh, is_op)
    is_balanced = "sequence" in chosen and generated.HAS_BALANCER and rng.random() < 0.5
    is_balanced = is_balanced and generated.balancer_can_cut(mesh, inputs)
    if is_compiled:
        torch.compiler.reset()
        call = torch.compile(lambda *t, f=call: f(*t), backend="aot_eager", fullgraph=True)
    shown = [(list(given.whole.shape), given.placements) for given in inputs]
    description = f"{is_op=} {chosen} {is_balanced=} on {mesh.shape}: {shown}"
    balanced = is_balanced, is_balanced
    run = partial(generated.outcome, rng, mesh, call, expected, inputs, axes, balanced, is_compiled)
    refusal = refusal_of_uncovered(mesh, chosen, inputs, is_balanced)
    return generated.Generated(description, run, refusal)


def refusal_of_uncovered(mesh, chosen, inputs, is_balanced):
    """A call that no case covers runs replicated, unless it needs an option of the case."""
    if "uncovered" not in chosen:
        return None
    if "reads" in chosen or any(given.placements is None for given in inputs):
        return "is a plain tensor"  # it needs plain=
    has_shards = any(
        placement.is_shard() and ranks > 1
        for given in inputs
        for placement, ranks in zip(given.placements, mesh.shape, strict=True)
    )
    if is_balanced and has_shards:
        return "no case of the spec covers"  # it needs sequence=
    return None


@pytest.mark.cpu_only
@pytest.mark.seeds(24)
def test_generated_options(make_mesh, seed):
    generated.assert_as_expected(partial(make_case, make_mesh, False), seed)


@pytest.mark.cpu_only
@pytest.mark.skipif(torch_before("2.13"), reason="it cannot compile uneven or Partial DTensors")
@pytest.mark.seeds(2)
def test_generated_options_compiled(make_mesh, seed):
    generated.assert_as_expected(partial(make_case, make_mesh, True), seed)
