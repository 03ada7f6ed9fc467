"""Ops that have no rule yet: what DTensor's error says, and specs that wait for their op."""

import pytest
import torch
from support.placing import P, S
from support.wheels import WHEEL

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import SpecError, spec
from npu_sharding._adapter import deferred
from npu_sharding._tools.cli import main

ADVICE = r"npu_sharding\.draft\(torch\.ops\.npu\.\w+\.default, .*npu_sharding\.spec"


@pytest.fixture
def rows():
    with fake_mesh(2) as mesh:
        yield placed(mesh, torch.ones(3, 4), [S(0)])


def define(library, schema, function, has_fake=True):
    library.define(schema)
    for key in ["CPU", "Meta"] if has_fake else ["CPU"]:
        library.impl(schema.partition("(")[0], function, key)


_npu = torch.library.Library("npu", "FRAGMENT")
_later = torch.library.Library("defined_later", "FRAGMENT")


@pytest.mark.parametrize("has_fake", [True, False])
def test_error_for_an_npu_op_without_a_rule_names_draft_and_spec(rows, has_fake):
    name = f"without_rule_{int(has_fake)}"
    define(_npu, f"{name}(Tensor x) -> Tensor", torch.neg, has_fake)
    with pytest.raises(RuntimeError, match=ADVICE) as caught:
        getattr(torch.ops.npu, name)(rows)
    assert str(caught.value).count("npu_sharding.draft") == 1


@pytest.mark.skipif(not WHEEL, reason="it needs an op of the wheel")
def test_error_for_an_op_of_the_wheel_names_draft_and_spec(rows):
    with pytest.raises(RuntimeError, match=ADVICE):
        torch.ops.npu.npu_silu(rows)


def test_errors_of_other_ops_stay_as_they_are(rows):
    define(_later, "not_npu(Tensor x) -> Tensor", torch.neg)
    with pytest.raises(NotImplementedError) as caught:
        torch.ops.defined_later.not_npu(rows)
    assert "npu_sharding" not in str(caught.value)


def test_error_says_when_the_specs_are_turned_off(rows):
    define(_npu, "turned_off(Tensor x) -> Tensor", torch.neg)
    spec("npu::turned_off", "x: b d -> y: b d", split="b")
    npu_sharding.disable()
    try:
        with pytest.raises(RuntimeError, match=r"Call npu_sharding.enable\(\)"):
            torch.ops.npu.turned_off(rows)
    finally:
        npu_sharding.enable()


@pytest.mark.parametrize("name", ["total", "totals.by_column"])
def test_spec_attaches_when_its_op_is_defined(rows, name):
    spec(f"defined_later::{name}", "x: b d -> y: d | max b", split="b")
    spec(f"defined_later::{name}", "x: b d -> y: d | sum b", split="b")  # the later one counts
    define(_later, f"{name}(Tensor x) -> Tensor", lambda x: x.sum(0))
    y = getattr(torch.ops.defined_later, name.partition(".")[0])(rows)
    assert (y.placements, y.to_local().tolist()) == ((P,), [3, 3, 3, 3])
    assert f"defined_later::{name}" not in deferred._waiting


def test_spec_waits_for_its_backward_op_too(rows):
    spec("defined_later::sine", "x: b d -> y: b d", split="b", backward="defined_later::sine_grad")
    define(_later, "sine(Tensor x) -> Tensor", torch.sin)
    assert torch.ops.defined_later.sine.default(torch.zeros(1, 1)) == 0
    define(_later, "sine_grad(Tensor dy, Tensor x) -> Tensor", lambda dy, x: dy * x.cos())
    assert torch.ops.defined_later.sine_grad(rows, rows).placements == (S(0),)
    assert torch.ops.defined_later.sine(rows).placements == (S(0),)


def test_forward_op_is_sharded_before_its_backward_op_was_looked_up(rows):
    spec("defined_later::cosine", "x: b d -> y: b d", split="b", backward="defined_later::dcos")
    define(_later, "cosine(Tensor x) -> Tensor", torch.cos)
    define(_later, "dcos(Tensor dy, Tensor x) -> Tensor", lambda dy, x: -dy * x.sin())
    assert torch.ops.defined_later.cosine(rows).placements == (S(0),)


def test_waiting_spec_that_does_not_fit_its_op_warns_and_is_dropped(rows):
    spec("defined_later::misfit", "input: b d -> y: b d", split="b")
    define(_later, "misfit(Tensor x) -> Tensor", torch.neg)
    with (
        pytest.warns(UserWarning, match="no tensor input 'input'"),
        pytest.raises(NotImplementedError),
    ):
        torch.ops.defined_later.misfit(rows)


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("defined_later.never", "x: b -> y: b", "Write it as 'namespace::name'"),
        ("defined_later::never", "x: b y: b", "Put a comma between two tensors"),
    ],
)
def test_mistake_that_shows_without_the_op_raises_at_once(name, pattern, message):
    with pytest.raises(SpecError, match=message):
        spec(name, pattern)
    assert name not in deferred._waiting


LATE_FILE = """
import torch, npu_sharding

npu_sharding.spec("defined_in_a_file::negate", "x: b d -> y: b d", split="b d")
library = torch.library.Library("defined_in_a_file", "FRAGMENT")
library.define("negate(Tensor x) -> Tensor")
library.impl("negate", torch.neg, "CPU")
"""


def test_command_finds_a_spec_whose_op_nothing_has_looked_up(tmp_path, capsys):
    (tmp_path / "late_op.py").write_text(LATE_FILE)
    assert main(["check", str(tmp_path / "late_op.py")]) == 0
    assert "defined_in_a_file::negate: ok" in capsys.readouterr().out
