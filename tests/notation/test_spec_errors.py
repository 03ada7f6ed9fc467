import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import user_ops as my

from npu_sharding import Body, Form, SpecError, spec
from npu_sharding._adapter import registry

GOOD = "x: b d, w: d -> y: b d"


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        (
            "x: b d, w: d -> y: d",
            {"split": "b"},
            r"lacks the split dim 'b'[\s\S]*\^{4}\n.*'y: d \| sum b'",
        ),
        ("x: b d, ww: d -> y: b d", {}, r"no tensor input 'ww'[\s\S]*Did you mean 'w'"),
        ("x: b d -> y: b d", {}, "leaves out the tensor 'w'"),
        ("x: b d w: d -> y: b d", {}, "Put a comma between two tensors"),
        ("x: b d, w: d", {}, "expected '->'"),
        ("x: b d, w: d -> y: b d, z: d", {}, "has 2 outputs, and the op returns 1"),
        ("x: *a *b, w: d -> y: *a *b", {}, "nothing tells where"),
        ("x: (a b), w: d -> y: d", {}, "nothing tells the factors"),
        ("x: *b d, w: b -> y: d", {}, "a run of dims in one place"),
        ("x: d d, w: d -> y: d", {"split": "d"}, "repeats in 'x'"),
        ("x: (? d), w: d -> y: d", {"split": "d"}, "packed behind '.'"),
        ("x: b d@dim, w: d -> y: b d", {}, "'dim' is no int argument"),
        ("x: <b d>, w: d -> y: b d", {}, "Pass layouts="),
        ("x: <b d, w: d -> y: b d", {}, "expected '>'"),
        (
            "x: <b d>, w: d -> y: b d",
            {"layouts": {"order": {"BD": "B D"}}},
            "layouts= names 'order'",
        ),
        ("x: <b d>, w: d -> y: b d", {"layouts": {"w": {"BD": "B D", "D": "D"}}}, "must name B D"),
        ("x: <b> d, w: d -> y: b d", {"layouts": {"w": {"BD": "B D"}}}, "for each of B D"),
        ("each x: b d, w: d -> y: b d", {}, "'x' is one tensor, not a list"),
        ("x: b d, w: d -> y: d | max b | sum b", {"split": "b"}, "both 'sum' and 'max'"),
        ("x: b d | max k, w: k -> y: b d", {}, "is an input, and cannot say that"),
        ("x: b d/0, w: d -> y: b d", {}, "expected a positive number"),
        ("x: (b d)/4, w: d -> y: b d", {}, "Only a single named dim has blocks"),
        ("x: b d/size, w: d -> y: b d", {}, "'size' is no int argument, so it cannot give a block"),
        ("x: b d/4, w: d/2 -> y: b d", {}, "nothing tells the size of 'd'"),
        ("x: *b d, w: d -> y: *b d", {"split": "b/4"}, "'.b' is a run, and has no blocks"),
        (GOOD, {"split": "d/size"}, "'size' is no int argument"),
        (GOOD, {"split": "d/4", "sequence": "b"}, "sequence= does not go with blocks"),
        ("x: b d, w: d | sum b -> y: d | sum b", {"split": "b", "linear": "x"}, "each group of"),
        ("x: b d | all_gather b, w: d -> y: b d", {}, "expected '@'"),
        ("x: b d | all_gather b @hcom, w: d -> y: b d", {}, "'hcom' is no str argument"),
        (GOOD, {"split": "b+z"}, "'z' cannot be split"),
        (GOOD, {"when": {"xx": True}}, "when= names 'xx'.*Did you mean 'x'"),
        (GOOD, {"when": "mean"}, "when= takes a dict"),
        (GOOD, {"requires": 3}, "requires= must be a function"),
        (GOOD, {"unless": lambda ww: True}, "unless= asks for 'ww'"),
        (GOOD, {"plain": "ww"}, "plain= names 'ww'"),
        (GOOD, {"reference": 3}, "reference= takes the op's formula"),
        ([], {}, "one Form or more"),
        ([Form(GOOD), Form("x: b d, w: d -> y: d", split="b")], {}, "lacks the split dim"),
        ("x: b d, w: d -> y: p d", {"split": "p"}, "no input has such a dim"),
        ("x: b d, w: d -> grad(z)", {}, "there is no input 'z'"),
        ("x: b d, w: d -> y: b d | sum b", {"split": "b"}, "is sharded along it"),
        (GOOD, {"linear": "z"}, "linear= names 'z', which is no input"),
        (GOOD, {"linear": "x -> z"}, "which is no output"),
        (GOOD, {"sizes": {"w": "d"}}, "no int or int"),
        (GOOD, {"split": 3}, "takes strings"),
        (GOOD, {"where": lambda xx: True}, "Did you mean 'x'"),
        (GOOD, {"split": "b", "body": Body(lambda part: 0, split="b")}, "Keep it in one"),
        (GOOD, {"backward": my.softmax}, "cannot tell which of its tensors"),
    ],
)
def test_mistake_is_named_and_changes_nothing(pattern, options, message):
    spec(my.scale_rows, GOOD, split="b")
    before = dict(registry.entries)
    with pytest.raises(SpecError, match=message):
        spec(my.scale_rows, pattern, **options)
    assert registry.entries == before


@pytest.mark.parametrize(
    ("op", "message"), [(print, "not an operator"), (torch.ops.aten.t, "returns a view")]
)
def test_unfit_op(op, message):
    with pytest.raises(SpecError, match=message):
        spec(op, "self: a b -> y: b a")


shapes = st.lists(
    st.sampled_from(["b", "d", "*r", "*#r", "#b", "(b d)", "(2 d)", "ones(r)", "ones(b)", "0"]),
    max_size=3,
).map(" ".join)


@given(
    shapes,
    shapes,
    shapes,
    st.sampled_from(["", "b", "d r"]),
    st.sampled_from(["", " | sum b", " | same d r"]),
)
def test_no_pattern_crashes_or_is_half_registered(x, w, y, split, how):
    before = dict(registry.entries)
    try:
        spec(my.scale_rows, f"x: {x}, w: {w} -> y: {y}{how}", split=split)
    except SpecError:
        assert registry.entries == before
    else:
        assert registry.entries != before


@pytest.mark.parametrize("how", ["", " | sum b", " | same b"])
@pytest.mark.parametrize("split", ["", "b"])
def test_which_patterns_of_two_dims_register(split, how):
    """Only an input's dim splits. An output has a split dim, or says how its shards combine."""
    for x, w, y in itertools.product(["b d", "d b", "b", "d", ""], repeat=3):
        if "b" in y:
            is_valid = not how and (not split or "b" in x + w)
        elif how:
            is_valid = "b" in x + w
        else:
            is_valid = not split
        pattern = f"x: {x}, w: {w} -> y: {y}{how}"
        if is_valid:
            spec(my.scale_rows, pattern, split=split)
        else:
            with pytest.raises(SpecError):
                spec(my.scale_rows, pattern, split=split)
