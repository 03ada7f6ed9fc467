"""What docs/ops.md claims, and what each page in op_specs/ must show."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.calls import CALLS, ENTRIES_WITH_RULES, npu
from support.placing import S, torch_before
from support.wheels import WHEEL, declared_operators
from torch.distributed.tensor import distribute_tensor
from torch.overrides import TorchFunctionMode

from devtools.fake_mesh import fake_mesh, placed
from devtools.processes import ROOT
from devtools.wire import Wire
from examples import transformer
from npu_sharding import ShardingError
from npu_sharding._adapter import registry

PAGE = (ROOT / "docs" / "ops.md").read_text()
needs_strided_views = pytest.mark.skipif(torch_before("2.13"), reason="no view makes a stride")


def test_every_forward_op_is_on_the_page():
    names = {op.name().removeprefix("npu::") for op in registry.entries if op.namespace == "npu"}
    forward = {n for n in names if not re.search(r"^_|_grad|_backward|\.|cast_$", n)}
    assert {name for name in forward if f"`{name}`" not in PAGE} == set()


class CallRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **(kwargs or {}))


def test_the_sweeps_call_every_op():
    """An inner op of torch_npu, whose name starts with "_", counts with its public one."""
    with CallRecorder() as recorder:
        for function, make in CALLS.values():
            function(*make())
    called = {op.name() for op in registry.entries if op in recorder.functions}
    with_a_spec = [entry.op.name() for entry in ENTRIES_WITH_RULES if entry.op.namespace == "npu"]
    assert called == {name.replace("npu::_", "npu::") for name in with_a_spec}


def functions_named_by(spec):
    options = [{"requires": spec.requires, "unless": spec.unless}]
    options += [vars(form) for form in spec.forms]
    options += [{"when": when, **changes} for when, changes in spec.amendments]
    found = []
    for given in options:
        for name in ("requires", "unless", "when", "where", "kernel", "empty"):
            found.append(given.get(name))
        if body := given.get("body"):
            found += [body.run, body.where]
    return [function for function in found if callable(function)]


@pytest.mark.skipif(bool(WHEEL), reason="a wheel may lack ops, or add arguments to them")
def test_each_function_that_a_spec_names_has_a_name_and_a_summary():
    """`npu-sharding list` prints both."""
    entries = [registry.entries[operator.op] for operator in declared_operators()]
    assert len(entries) == sum(op.namespace == "npu" for op in registry.entries)
    for entry in entries:
        for function in functions_named_by(entry.spec):
            assert function.__name__.isidentifier(), entry.op
            assert (function.__doc__ or "").partition("\n")[0].endswith("."), function.__name__


@needs_strided_views
def test_a_fused_projection_reaches_swiglu_without_traffic():
    with fake_mesh(2) as mesh:
        gate_up = distribute_tensor(torch.ones(2, 32, 8), mesh, [S(1)])
        with Wire() as wire:
            y = npu.npu_swiglu(F.linear(placed(mesh, torch.ones(4, 8)), gate_up.flatten(0, 1)))
    assert (wire.sent, y.placements) == ([], (S(1),))


@needs_strided_views
def test_cat_before_swiglu_costs_what_the_page_says(monkeypatch):
    def step():
        model = transformer.parallelize(transformer.Transformer(config), mesh)
        with Wire() as wire:
            model(torch.zeros(1, 4).long()).to_local().sum().backward()
        return wire.bytes

    def with_cat(self, x):
        gate, up = (placed(mesh, torch.ones(32, 24, requires_grad=True), [S(0)]) for _ in range(2))
        return self.down_proj(npu.npu_swiglu(torch.cat((F.linear(x, gate), F.linear(x, up)), -1)))

    config = transformer.Config(vocabulary=8, hidden=24, inner=64, layers=3, heads=2, key_heads=2)
    with fake_mesh(2) as mesh:
        fused = step()
        monkeypatch.setattr(transformer.Dense, "forward", with_cat)
        assert f"sends {step() / fused:.2f} times the bytes" in PAGE


def test_a_plain_table_is_the_whole_one_unless_it_could_be_a_slice():
    q, (cos, sin) = torch.randn(2, 64, 3, 32), torch.randn(2, 1, 64, 1, 32)
    with fake_mesh(2) as mesh:
        y = npu.npu_rotary_mul(placed(mesh, q[:, :32], [S(1)]), cos, sin)
        torch.testing.assert_close(y.to_local(), npu.npu_rotary_mul(q, cos, sin)[:, :32])
        with pytest.raises(ShardingError, match="this rank's slice"):
            npu.npu_rotary_mul(placed(mesh, q[:1], [S(0)]), cos, sin)


def test_every_built_in_spec_is_valid():
    """The import leaves them unchecked."""
    entries = [entry for op, entry in registry.entries.items() if op.namespace.startswith("npu")]
    assert len(entries) >= len(ENTRIES_WITH_RULES) > 0
    for entry in entries:
        entry.spec.validate()
