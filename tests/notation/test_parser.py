import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_sharding import SpecError
from npu_sharding._notation.parser import MAX_LENGTH, parse, parse_names, parse_shape

names = st.sampled_from(["b", "n", "d", "heads_2"])
axes = st.one_of(
    st.tuples(st.sampled_from(["", "#", "*", "*#"]), names).map("".join),
    st.integers(0, 99).map(str),
    st.lists(names, min_size=2, max_size=3).map(lambda factors: f"({' '.join(factors)})"),
    names.map("ones({})".format),
    st.sampled_from(["?", "*?", "#?", "(? d)", "d@dim", "(2 d)@dim"]),
    st.sampled_from(["d/64", "#d/2", "d/block@dim", "d/(2 block)"]),
)
tensors = st.builds(
    lambda name, dims: " ".join([f"{name}:", *dims]),
    st.sampled_from(["x", "w?", "xs[1]", "each xs"]),
    st.lists(axes, max_size=4) | st.sampled_from([["-"], ["<b (n d)>"], ["*r", "<b d>", "8"]]),
)
outputs = st.one_of(
    st.tuples(
        tensors,
        st.sampled_from(
            ["", " | sum b", " | same n d", " | sum b | same n", " | max b | min n", " | sum b max"]
        ),
        st.sampled_from(["", " | all_reduce @hcom", " | reduce_scatter b @hcom(world_size)"]),
    ).map("".join),
    st.sampled_from(["grad(x)", "y: alias(x)", "count"]),
)
patterns = st.builds(
    lambda left, right: f"{', '.join(left)} -> {', '.join(right)}",
    st.lists(tensors, min_size=1, max_size=3),
    st.lists(outputs, min_size=1, max_size=3),
)
fragments = st.sampled_from(
    [
        *"xb:,*#()?|[]8 \n<>@+-/",
        "each ",
        "max",
        "all_gather",
        "->",
        "grad(",
        "ones(",
        "sum",
        "same",
        "...",
        "é",
        "²",
    ]
)


@given(patterns)
def test_pattern_prints_as_it_was_written(text):
    assert str(parse(text)) == text


@given(patterns, st.sampled_from(["  ", "\n    ", "\t", "\r\n"]))
def test_spacing_and_trailing_commas_do_not_matter(text, space):
    loose = text.replace(" ->", ", ->").replace(":", " :").replace(" ", space)
    assert parse(f"{space}{loose},{space}") == parse(text)


@given(
    st.one_of(
        st.text(),
        st.lists(fragments).map("".join),
        st.tuples(patterns, st.integers(0, 60), fragments).map(
            lambda t: t[0][: t[1]] + t[2] + t[0][t[1] + 1 :]
        ),
    )
)
def test_nothing_but_spec_error_escapes(text):
    for function in (parse, parse_names, parse_shape):
        try:
            function(text)
        except SpecError as error:
            message = str(error)
        else:
            continue
        assert "^" in message


def test_error_points_at_the_place():
    with pytest.raises(SpecError) as caught:
        parse("x: b d,\n  w: ... d -> y: b d")
    assert str(caught.value).splitlines() == [
        "expected a dim, found '...'.",
        "      w: ... d -> y: b d",
        "         ^^^",
        "Name the run of dims: write '*b' for '...'.",
    ]


@pytest.mark.parametrize(
    "text", ["x: " + "b " * MAX_LENGTH, "x: " + "(" * 9000, "x: " + "9" * 9000, None]
)
def test_huge_or_foreign_input_is_refused(text):
    with pytest.raises(SpecError, match=r"limit is 16384|expected a"):
        parse(text)
