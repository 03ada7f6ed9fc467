"""What lets a spec be data: cases, placed and anonymous dims, layouts, and derived backward ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import user_ops as my
from support.plans import call_of
from torch import Tensor
from torch.library import custom_op

from npu_sharding import Body, Form, ShardingError, SpecError, check, spec
from npu_sharding._notation.rules import rules_of
from npu_sharding._planning.search import choose


def op(name):
    def define(function):
        made = custom_op(f"tests::{name}", function, mutates_args=())
        made.register_fake(function)
        return made

    return define


@op("cumulate")
def cumulate(x: Tensor, dim: int, order: str = "BSND", bias: Tensor | None = None) -> Tensor:
    return x.cumsum(dim)


@op("extremes")
def extremes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.amax(0), x.amin(0), x.new_empty(0)


@op("two_results")
def two_results(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return x * w, 2 * w


@op("two_results_backward")
def two_results_backward(dy: Tensor, dz: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return dy * w, (dy * x).sum(0) + 2 * dz


@op("saves_more")
def saves_more(dy: Tensor, scratch: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return dy * w, (dy * x).sum(0)


def rules(name, words):
    """Return the places of each rule after all-replicate."""
    binding = call_of(name, words, (2,)).binding
    return [
        " ".join(map(str, (*rule.inputs, "->", *rule.outputs))) for rule in rules_of(binding)[1:]
    ]


@given(st.integers(1, 5).flatmap(lambda n: st.tuples(st.just(n), st.integers(-n, n - 1))))
def test_placed_axis_stays_whole_wherever_the_argument_puts_it(case):
    ndim, dim = case
    spec(cumulate, "x: *a d@dim *z, bias?: ? -> y: *a d *z", split="a z")
    found = rules("cumulate", f"x={','.join('2' * ndim)} dim={dim}")
    assert found == [f"S({d}) -> S({d})" for d in range(ndim) if d != dim % ndim]


@pytest.mark.parametrize("dim", [2, -3, 0])
def test_placed_axis_that_does_not_fit_names_the_argument(dim):
    spec(cumulate, "x: b d@dim, bias?: ? -> y: b d", split="b")
    with pytest.raises(ShardingError, match=f"'dim' is {dim}, and 'x' has 2 dims"):
        rules("cumulate", f"x=4,4 dim={dim}")


@given(st.permutations("BSND"))
def test_layouts_put_each_dim_where_its_letter_is(letters):
    name = "".join(letters)
    table = {"BSND": "B S N D"} | {name: " ".join(letters)}
    spec(cumulate, "x: <b s n d>, bias?: ? -> y: <b s n d>", split="n", layouts={"order": table})
    at = letters.index("N")
    assert rules("cumulate", f"x=2,2,2,2 dim=0 order={name.lower()}") == [f"S({at}) -> S({at})"]
    assert rules("cumulate", "x=2,2,2,2 dim=0 order=other") == []


@settings(max_examples=30)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_anonymous_dim_is_new_in_each_item(lengths):
    spec(my.doubles, "xs: ? d, shift?: *? -> ys: ? d", split="d")
    words = " ".join(f"xs={n},4" for n in lengths)
    assert rules("doubles", f"{words} shift=7,7") == [f"{'S(1) ' * len(lengths)}R -> S(1)"]


@given(st.sampled_from([0, 1, 2]), st.booleans())
def test_first_case_that_fits_counts_and_shares_the_other_options(dim, has_bias):
    pattern = "x: a b c, bias?: ? -> y: a b c"
    cases = [
        Form(pattern, when={"dim": 0, "bias": False}, split="b"),
        Form(pattern, when={"dim": (0, 1)}),
    ]
    spec(cumulate, cases, split="c")
    found = [rule[:4] for rule in rules("cumulate", f"x=2,2,2 dim={dim}" + " bias=2" * has_bias)]
    assert found == ([] if dim == 2 else ["S(1)"] if dim == 0 and not has_bias else ["S(2)"])


def test_requires_refuses_and_unless_leaves_a_call_replicated():
    def requires(dim):
        if dim == 1:
            raise ValueError("'dim' is 1. Pass another.")

    spec(
        cumulate, "x: a b c -> y: a b c", split="b", requires=requires, unless=lambda dim: dim == 2
    )
    assert [len(rules("cumulate", f"x=2,2,2 dim={dim}")) for dim in (0, 2)] == [1, 0]
    with pytest.raises(ShardingError, match="tests::cumulate: 'dim' is 1"):
        rules("cumulate", "x=2,2,2 dim=1")


@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_later_factor_is_a_strided_shard_unless_those_before_it_are_one(first, second):
    spec(my.scale_rows, "x: (n g), w: n -> y: (n g)", split="n g")
    by_n, by_g = "S(0) S(0) -> S(0)", "S(0{0}) R -> S(0{0})".format("/2" * (first > 1))
    assert rules("scale_rows", f"x={first * second} w={first}") == [by_n] * (first > 1) + [by_g] * (
        second > 1
    )


def test_maxima_minima_and_a_placeholder():
    pattern = "x: b d -> top: d | {} b, low: d | min b, unused: -"
    spec(extremes, pattern.format("max"), split="b d")
    assert rules("extremes", "x=4,4") == ["S(0) -> P(max) P(min) R", "S(1) -> S(0) S(0) R"]
    assert check(extremes, torch.randn(5, 3) - 9).ok
    spec(extremes, pattern.format("sum"), split="b d")
    assert not check(extremes, torch.randn(5, 3)).ok


def test_bodys_bytes_are_measured():
    def body(part, x):
        return part.all_reduce(x.double(), "b", "max").amax(0).float(), x[0], x.new_empty(0)

    spec(
        extremes,
        "x: b d -> top: d | same b, low: d | same b, unused: -",
        body=Body(body, split="b"),
    )
    plan = choose(call_of("extremes", "x=2,3:S0", (2,)), lambda plan: plan.runs_body)
    assert plan.bytes == 1 * 3 * 8


@pytest.mark.parametrize("option", ["where", "linear"])
def test_form_that_a_function_returns_gets_the_specs_options(option):
    options = {"where": lambda x: x.shape[0] > 2, "linear": "x"}
    spec(my.totals, lambda: Form("x: b d -> y: d | sum b", split="b"), **{option: options[option]})
    plan = choose(call_of("totals", f"x=4,4:{'S0' if option == 'where' else 'P'}", (2,)))
    assert plan.rules[0].name == ("replicate" if option == "where" else "linear x")


def test_form_without_a_split_stays_whole_and_warns():
    spec(my.totals, lambda: Form("x: b d -> y: d"), split="d")
    with pytest.warns(UserWarning, match="has no split="):
        assert rules("totals", "x=4,4") == []


def test_backward_keeps_a_dim_whole_if_a_gradient_would_be_counted_on_each_shard():
    spec(
        two_results,
        "x: b d, w: d -> y: b d, z: d | same b",
        split="b d",
        backward=two_results_backward,
    )
    assert rules("two_results_backward", "dy=4,4 dz=4 x=4,4 w=4") == [
        "S(1) S(0) S(1) S(0) -> S(1) S(0)",
        "P P R R -> P P",
    ]


def test_backward_refuses_a_saved_tensor_that_the_pattern_does_not_name():
    with pytest.raises(SpecError, match=r"such as 'scratch'.*Name a gradient like 'grad_y'"):
        spec(two_results, "x: b d, w: d -> y: b d, z: d | same b", split="b", backward=saves_more)


def test_backward_keeps_the_kernels_limit():
    spec(
        my.scale_rows,
        "x: b d, w: d -> y: b d",
        split="b",
        where=lambda x: x.shape[0] >= 4,
        backward=my.scale_rows_backward,
    )
    plans = [
        choose(call_of("scale_rows_backward", f"dy={n},2:S0 x={n},2:S0 w=2", (2,))) for n in (8, 6)
    ]
    assert [plan.rules[0].name for plan in plans] == ["split b", "replicate"]


def test_rehearsal_launches_no_kernel_on_a_null_pointer():
    launched = []
    body = Body(lambda part, x: launched.append(x.data_ptr()), split="b")
    spec(my.totals, "x: b d -> y: d | sum b", body=body)
    assert choose(call_of("totals", "x=4,4:S0", (2,))).runs_body
    assert launched == []
