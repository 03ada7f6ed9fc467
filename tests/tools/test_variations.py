"""Specs that hold on their sample, and not on another call that they cover."""

import enum
import itertools
from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_sharding import Form, check, sharded, spec
from npu_sharding._adapter import ops, registry
from npu_sharding._tools.prove.samples import check_samples

ROWS = "x: b d -> y: b d"


def check_function(function, pattern, *sample, **options):
    return check(sharded(pattern, **options)(function), *sample)


def first_failure(*args, **options):
    """Return the text of the first failure of a check that must fail."""
    report = check_function(*args, **options)
    assert not report.ok
    return str(report.failures[0])


def linear(x, w, bias=None):
    return F.linear(x, w, bias)


LINEAR = "x: b k, w: n k, bias?: n -> y: b n | sum k"


def test_absent_bias_is_given():
    sample = torch.randn(4, 6), torch.randn(5, 6)
    text = first_failure(linear, LINEAR, *sample, split="b k")
    assert "'split k' is wrong" in text
    assert "with 'bias' given" in text
    assert check_function(linear, LINEAR, *sample, split="b n").ok


def test_absent_tensor_takes_its_shape_from_the_case_that_has_it():
    cases = [Form("x: b k, w: n k -> y: b n | sum k", when={"bias": False}), Form(LINEAR)]
    assert "'bias' given" in first_failure(
        linear, cases, torch.randn(4, 6), torch.randn(5, 6), split="k"
    )


def test_absent_mask_gets_the_dtype_that_the_op_takes():
    def masked(x, mask=None):
        return x * 1 if mask is None else x.masked_fill(mask, 0).cumsum(0)

    assert "'mask' given" in first_failure(
        masked, "x: b, mask?: b -> y: b", torch.randn(9), split="b"
    )


def test_absent_list_gets_an_item_for_each_of_the_others():
    def shifted(xs: list[Tensor], shifts: list[Tensor] | None = None) -> list[Tensor]:
        return [x + shifts[i].mean() if shifts else x * 1 for i, x in enumerate(xs)]

    pattern = "each xs: *p, each shifts?: *p -> each ys: *p"
    sample = [torch.randn(4), torch.randn(3, 5)]
    assert "'shifts' given" in first_failure(shifted, pattern, sample, split="p")


def test_given_tensor_is_left_out():
    def centred(x, mean=None):
        return x - (x.mean(0) if mean is None else mean)

    sample = torch.randn(4, 6), torch.randn(6)
    assert "'mean' absent" in first_failure(
        centred, "x: b d, mean?: d -> y: b d", *sample, split="b"
    )
    assert check_function(centred, "x: b d, mean: d -> y: b d", *sample, split="b").ok


@pytest.mark.parametrize(
    ("function", "shape", "words"),
    [
        (lambda x: x.softmax(1), (4, 6), "'*b' of 2 dims (x [2, 4, 6])"),
        (lambda x: x.softmax(-1 if x.ndim > 2 else 0), (3, 4, 6), "'*b' of 1 dim (x [4, 6])"),
    ],
)
def test_run_gets_other_lengths(function, shape, words):
    assert words in first_failure(function, "x: *b d -> y: *b d", torch.randn(shape), split="b")


def test_run_grows_beside_a_permutation():
    def picked(x, ids):
        return x.softmax(1).gather(-1, ids.unsqueeze(-1)).squeeze(-1)

    sample = torch.randn(4, 6), torch.tensor([2, 0, 3, 1])
    assert "ids [1, 4]" in first_failure(picked, "x: *b d, ids: *b -> y: *b", *sample, split="b")


@pytest.mark.parametrize("dim", [1, -2])
def test_sizes_broadcasts_and_a_dim_argument_follow_a_run(dim):
    seen = set()

    def scaled(x, scale, shape, dim):
        seen.add((x.ndim, x.shape[dim]))
        return (x * scale).softmax(dim).view(shape)

    pattern, sizes = "x: *a h@dim *b, scale: *#b -> y: *a h *b", {"shape": "*a h *b"}
    sample = torch.randn(3, 7, 4), torch.randn(4), [3, 7, 4], dim
    report = check_function(
        scaled, pattern, *sample, split="a b", sizes=sizes, when={"dim": (-3, -2, -1, 1, 2)}
    )
    assert report.ok, report
    assert {(2, 7), (4, 7)} <= seen


@pytest.mark.parametrize("heads", [2, 3, 4])
def test_dims_of_equal_size_are_made_unequal(heads):
    def grouped(k, q):
        return q * k.repeat_interleave(len(q) // max(len(k), 1), 0)

    sample = torch.randn(2, heads, 5)
    text = first_failure(grouped, "k: h d, q: g d -> y: g d", *sample, split="h+g")
    assert "'g' longer than 'h'" in text


class Axis(enum.Enum):
    ROWS = 1
    COLUMNS = 0


def by_bool(x, flag):
    return x.softmax(0 if flag else 1)


def by_optional_bool(x, flag: bool | None):
    return x.softmax(0 if flag else 1)


def by_literal(x, flag: Literal["rows", "columns"]):
    return x.softmax(int(flag == "rows"))


@pytest.mark.parametrize(
    ("function", "safe", "unsafe", "options"),
    [
        (by_bool, False, True, {}),
        (by_bool, 0, 1, {}),
        (by_bool, "", "on", {"when": {"flag": ("", "on")}}),
        (by_optional_bool, None, True, {}),
        (by_literal, "rows", "columns", {}),
        (lambda x, flag: x.softmax(flag.value), Axis.ROWS, Axis.COLUMNS, {}),
        (lambda x, flag="all": x.softmax(int(flag != "all")), "rows", "all", {}),
    ],
)
def test_flag_takes_each_of_its_values(function, safe, unsafe, options):
    x = torch.randn(4, 6)
    assert f"with flag={unsafe!r}" in first_failure(function, ROWS, x, safe, split="b", **options)
    assert check_function(function, ROWS, x, safe, split="b", when={"flag": safe}).ok


def test_reference_is_followed_under_a_flag_too():
    def capped(x, cap):
        return x * ((x > 0).cumsum(0) < 1000) if cap else x * 1

    text = first_failure(capped, ROWS, torch.randn(4, 6), False, split="b", reference=capped)
    assert "with cap=True, the reference computes cumsum" in text


@pytest.mark.parametrize("values", [[0] * 6, [0] * 4, [0, 0, 0, 0, 0, 1]])
def test_sorted_mask_is_not_taken_for_offsets(values):
    def counted(x, mask):
        return x * (mask.cumsum(0) + 1)

    sample = torch.randn(len(values)), torch.tensor(values)
    assert "'split b' is wrong" in first_failure(
        counted, "x: b, mask: b -> y: b", *sample, split="b"
    )


def test_what_was_not_varied_is_noted_and_is_no_failure():
    calls = itertools.count()

    def picky(x, ends, table=None, fast=False, exact=False, unwritten=False, mode="a"):
        if x.ndim != 2 or fast:
            raise ValueError("not supported")
        return x.softmax(0 if exact else 1) + (next(calls) if unwritten else 0)

    pattern, sample = "x: *b d, ends: e, table?: - -> y: *b d", torch.randn(4, 6)
    report = check_function(
        picky, pattern, sample, torch.tensor([2, 3, 6]), split="b", when={"exact": False}
    )
    assert report.ok, report
    reasons = {
        "fast=True": "refuses",
        "'*b' of 2 dims": "refuses",
        "exact=True": "has no rule",
        "unwritten=True": "another result each time",
        "'mode'": "no other value is known",
        "'table' given": "could be made up",
        "'ends'": "offsets",
    }
    for name, reason in reasons.items():
        assert reason in next(note for note in report.notes if name in note)


def test_note_is_dropped_if_another_sample_takes_the_variation():
    def rows_only(x, fast):
        if fast and x.shape[1] % 2:
            raise ValueError("odd rows")
        return x.softmax(1)

    def notes(*widths):
        samples = [(torch.randn(4, width), False) for width in widths]
        function = sharded(ROWS, split="b", samples=lambda: samples)(rows_only)
        return " ".join(check_samples(registry.entries[ops.overload_of(function)]).notes)

    assert "fast=True" in notes(5)
    assert "fast=True" not in notes(5, 6)


def test_a_tensor_that_the_schema_requires_is_never_left_out():
    """One pattern may serve two versions of an op, of which only the newer takes None."""
    biases = []

    @torch.library.custom_op("tests::needs_bias", mutates_args=())
    def needs_bias(x: Tensor, bias: Tensor) -> Tensor:
        biases.append(bias)
        return x + bias

    needs_bias.register_fake(lambda x, bias: torch.empty_like(x))
    spec(needs_bias, "x: b d, bias?: d -> y: b d", split="b d")
    assert check(needs_bias, torch.randn(4, 6), torch.randn(6)).ok
    assert all(bias is not None for bias in biases)
