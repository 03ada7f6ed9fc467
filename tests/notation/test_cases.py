"""Where cases, shared options, layouts and amendments meet."""

import sys

import pytest
import torch
from support import user_ops as my
from support.placing import R, S

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import Form, SpecError, explain, library, spec
from npu_sharding._adapter import registry
from npu_sharding._tools.cli.listing import record_of

PATTERN = "x: b d, w: d -> y: b d"


@pytest.fixture
def rule_for():
    with fake_mesh(2) as mesh:

        def rule(op, rows, width=4):
            x = placed(mesh, torch.ones(rows // 2, width), [S(0)])
            w = placed(mesh, torch.ones(width), [R])
            is_backward = op is my.scale_rows_backward
            return explain(op, *[x] * (1 + is_backward), w).rules[0]

        yield rule


@pytest.mark.parametrize(
    ("own", "rule"), [({}, "split b"), ({"split": None}, "split b"), ({"split": ""}, "replicate")]
)
def test_empty_option_is_not_an_unset_one(rule_for, own, rule):
    spec(my.scale_rows, [Form(PATTERN, **own)], split="b")
    assert rule_for(my.scale_rows, 4) == rule


@pytest.mark.parametrize("op", [my.scale_rows, my.scale_rows_backward], ids=["forward", "backward"])
def test_conditions_of_the_spec_and_of_its_form_both_hold(rule_for, op):
    form = Form(
        PATTERN,
        when=lambda x: x.shape[0] != 12,
        where=lambda x, whole: x.shape[0] != 4 and whole["x"].shape[0] > x.shape[0],
    )
    shared = {"when": lambda w: w.shape[0] == 4, "where": lambda x: x.shape[0] != 3}
    spec(my.scale_rows, [form], split="b", backward=my.scale_rows_backward, **shared)
    found = [rule_for(op, *shape) for shape in ([4], [6], [8], [12], [4, 5])]
    assert found == ["split b", *["replicate"] * 4]


def test_gradient_of_an_input_that_items_share_cannot_be_declared():
    @torch.library.custom_op("tests::shared_gradient", mutates_args=())
    def op(xs: list[torch.Tensor], w: torch.Tensor) -> torch.Tensor:
        return sum(x.sum() for x in xs) * w

    with pytest.raises(SpecError, match="give 'w' no one Partial gradient"):
        spec(op, "each xs: *p, w: -> grad(w)", split="p")


@pytest.mark.skipif("torch_npu" in sys.modules, reason="only torch_npu defines npu ops then")
def test_amendments_are_cases_of_the_op_and_of_its_backward_op(rule_for):
    op = library.declare("amended_scale(Tensor x, Tensor w) -> Tensor", "y")
    op.amend(lambda x: x.shape[0] == 6, split="")
    op.amend(lambda w: w.shape[0] == 8, split="d")
    with pytest.raises(SpecError, match="Did you mean 'split'"):
        op.amend(spilt="")
    op.spec(PATTERN, split="b", backward=my.scale_rows_backward)
    for target in (op.op, my.scale_rows_backward):
        found = [rule_for(target, *shape) for shape in ([4], [6], [4, 8], [6, 8])]
        assert found == ["split b", "replicate", "split d", "split d"]
    listed = record_of(registry.entries[op.op])
    assert [case["split"] for case in listed["cases"]] == [["d"], [], ["d"], ["b"]]
    assert listed["split"] == ["b"]
    with pytest.raises(SpecError, match=r"Call it before spec\(\)"):
        op.amend(split="")


def test_declaring_a_spec_runs_no_import_of_its_kernel(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_to_import.py").write_text("")

    def kernel(x, w):
        import slow_to_import  # noqa: F401

    spec(my.scale_rows, PATTERN, split="b", kernel=kernel)
    npu_sharding.sharded(PATTERN, split="b", kernel=kernel)(lambda x, w: x * w)
    assert "slow_to_import" not in sys.modules


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("x\uff1a b d, w: d -> y: b d", "fullwidth colon.*':'"),
        ("x: b d\uff0c w: d -> y: b d", "','"),
    ],
)
def test_full_width_punctuation_is_named(pattern, words):
    with pytest.raises(SpecError, match=words):
        spec(my.scale_rows, pattern)
