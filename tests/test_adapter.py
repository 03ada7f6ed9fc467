"""The rule in force, the caches and the errors of a call, in one process on a fake group."""

import gc
import importlib
import io
import logging
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import user_ops as my
from support.calls import leaf, npu
from support.placing import R, S, place, strided, torch_before
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import register_sharding

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire
from npu_sharding import ShardingError, SpecError, debug, spec
from npu_sharding._adapter import compiling, dtensors, internals, plan_cache, registry
from npu_sharding._adapter.registry_entry import Registration
from npu_sharding._notation.rules import PlacementInfo

OP, PATTERN = torch.ops.tests.scale_rows.default, "x: b d, w: d -> y: b d"


@pytest.fixture
def pair():
    with fake_mesh(2) as mesh:
        yield mesh
    npu_sharding.enable()
    if OP in registry.entries:
        registry.unregister(OP)
    Registration().write(OP)


def rows(mesh, count=2):
    return placed(mesh, torch.ones(count, 4), [S(0)]), placed(mesh, torch.ones(4))


def register_replicated_rule(seen=lambda: None):
    @register_sharding(OP)
    def rule(x, w):
        seen()
        return [([R], [R, R])]


def test_call_left_to_the_earlier_rule_is_logged_totalled_and_refused_when_strict(pair, caplog):
    register_replicated_rule()
    spec(OP, lambda: None)
    with caplog.at_level(logging.INFO, "npu_sharding"), debug.traffic() as totals:
        assert OP(*rows(pair)).placements == (R,)
    assert "left to the previous rule" in caplog.text
    assert totals.calls.total() == totals.unknown.total() == 1
    assert "0 + unknown" in str(totals)
    assert npu_sharding.explain(OP, *rows(pair)).bytes is None
    with debug.strict(), pytest.raises(ShardingError, match=r"previous rule.*strict mode"):
        OP(*rows(pair))


def test_our_rule_stays_in_force_while_another_thread_is_in_the_earlier_one(pair):
    inside, done = threading.Event(), threading.Event()
    register_replicated_rule(lambda: (inside.set(), done.wait(10)))
    spec(OP, lambda x: PATTERN if x.shape[0] == 4 else None, split="b")
    found = []
    thread = threading.Thread(target=lambda: found.append(OP(*rows(pair, 3)).placements))
    thread.start()
    assert inside.wait(10)
    try:
        assert OP(*rows(pair)).placements == (S(0),)
    finally:
        done.set()
        thread.join()
    assert found == [(R,)]
    assert registry.is_active(registry.entries[OP])


def test_plan_made_while_the_rules_change_is_not_kept(pair):
    asked = []
    spec(OP, lambda: (asked.append(1), npu_sharding.enable(), PATTERN)[-1], split="b")
    OP(*rows(pair))
    OP(*rows(pair))
    assert len(asked) == 2


def test_rule_registered_after_the_spec_runs_and_outlives_disable(pair):
    spec(OP, PATTERN, split="b")
    assert OP(*rows(pair)).placements == (S(0),)
    register_replicated_rule()
    assert OP(*rows(pair)).placements == (R,)
    assert "registered after the spec" in str(npu_sharding.explain(OP, *rows(pair)))
    for switch, placement in [(npu_sharding.disable, R), (npu_sharding.enable, S(0))] * 2:
        switch()
        assert OP(*rows(pair)).placements == (placement,)


def test_spec_on_an_op_that_torch_takes_apart_is_refused():
    with torch.library._scoped_library("composite", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        with pytest.raises(SpecError, match="takes it apart"):
            spec(torch.ops.composite.twice, "x: b -> y: b", split="b")
        assert torch.ops.composite.twice.default not in registry.entries


def test_plans_keep_no_destroyed_mesh_alive():
    with fake_mesh(7) as mesh:
        npu.npu_rms_norm(*rows(mesh))
        gone = weakref.ref(mesh)
    del mesh
    gc.collect()
    assert gone() is None


def test_checkpoint_holds_no_plans(pair):
    torch.save(npu.npu_rms_norm(*rows(pair))[0], file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert loaded.placements == (S(0),)
    assert not vars(loaded.device_mesh).get(plan_cache.ATTRIBUTE)


def test_stream_of_new_shapes_leaves_the_hot_plan(pair, monkeypatch):
    monkeypatch.setattr(plan_cache, "SIZE", 8)
    planned = []
    spec(OP, lambda x: planned.append(x.shape[0]) or PATTERN, split="b")
    for count in (1, 1, *range(2, 60), 1):
        OP(*rows(pair, count))
    assert planned.count(2) == 1
    assert len(vars(pair)[plan_cache.ATTRIBUTE]) <= 8


@pytest.mark.parametrize("seen_before", [False, True])
def test_shard_that_does_not_follow_chunk_is_named(pair, seen_before):
    def cut(length):
        local = torch.ones(length, 4)
        return DTensor.from_local(local, pair, [S(0)], shape=(5, 4), stride=(4, 1))

    if seen_before:
        npu.npu_swiglu(cut(3))
    with pytest.raises(ShardingError, match=r"is \[2, 4\], but must be \[3, 4\].*torch.chunk"):
        npu.npu_swiglu(cut(2))


def test_write_to_a_dtensor_that_backward_needs_is_noticed(pair):
    w, z = (placed(pair, torch.ones(2), [S(0)]) for _ in range(2))
    y = (w.requires_grad_() * z).sum()
    npu.npu_dtype_cast_(z, z * 5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_input_is_sent_once_beside_a_plain_table_and_a_strided_one():
    """It takes three mesh dims: for the new shards of the batch, the heads, and the positions."""
    with fake_mesh(2, 2, 2) as mesh:
        x = place(mesh, leaf(2, 8, 2, 8), S(3), S(2), strided(1))
        table = place(mesh, leaf(1, 8, 1, 8), R, R, strided(1))
        with Wire() as wire:
            y = npu.npu_rotary_mul(x, torch.randn(1, 8, 1, 8), table)
            torch.autograd.grad(y, (x, table), y)
    assert wire.sent == [("all-to-all", x.to_local().nbytes // 2)]


def test_fallback_names_the_tensor_that_it_cannot_gather(pair):
    z = placed(pair, torch.ones(2), [S(0)])
    with debug.fallback("all"), pytest.raises(ShardingError, match=r"fallback list.*'input'"):
        npu.npu_dtype_cast_(z, z * 5)


@pytest.mark.skipif(torch_before("2.13"), reason="it has no LocalTensorMode")
def test_local_tensor_mode_is_refused_by_name(pair):
    from torch.distributed._local_tensor import LocalTensorMode
    from torch.distributed.tensor import distribute_tensor

    with LocalTensorMode(2), pytest.raises(ShardingError, match="LocalTensorMode"):
        npu.npu_swiglu(distribute_tensor(torch.ones(4, 4), pair, [S(0)]))


HELPER = "def inner():\n    return {!r}\n"
MIDDLE = """
import functools, far_helper
def pattern():
    return far_helper.inner()
cached = functools.cache(pattern)
class Maker:
    def __call__(self):
        return pattern()
"""


@pytest.mark.parametrize(
    "source",
    [
        "from near_helper import pattern\ndef form(): return pattern()",
        "import near_helper\ndef form(): return [near_helper.pattern() for _ in 'x'][0]",
        "def form():\n from near_helper import pattern\n return pattern()",
        "from near_helper import cached\ntable = {1: cached}\ndef form(): return table[1]()",
        "from near_helper import Maker\nform = Maker()",
    ],
)
def test_compile_key_follows_a_helper_two_modules_away(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "near_helper.py").write_text(MIDDLE)
    (tmp_path / "own_spec.py").write_text(source)
    keys = []
    for pattern in (PATTERN, "x: d b, w: b -> y: d b", PATTERN):
        (tmp_path / "far_helper.py").write_text(HELPER.format(pattern))
        importlib.invalidate_caches()
        spec(my.scale_rows, importlib.import_module("own_spec").form, split="b")
        compiling.note_trace(registry.entries[OP], {}, None)  # which follows later imports too
        keys.append(torch.compiler.config.cache_key_tag)
        for name in ("own_spec", "near_helper", "far_helper"):
            sys.modules.pop(name, None)
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.slow
def test_rank_does_not_get_the_graph_that_another_rank_cached(tmp_path, monkeypatch):
    """The ranks of a machine share Inductor's cache. Each takes its own rows of the tables."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, cos, sin = torch.randn(2, 3, 4), torch.randn(4, 1, 4), torch.zeros(4, 1, 4)
    for rank in (0, 1):
        torch.compiler.reset()
        with fake_mesh(2, rank=rank) as mesh:
            compiled = torch.compile(lambda *args: npu.npu_rotary_mul(*args), fullgraph=True)
            y = compiled(placed(mesh, x, [S(0)]), placed(mesh, cos), placed(mesh, sin))
        torch.testing.assert_close(y.to_local(), x * cos.chunk(2)[rank])


@pytest.mark.skipif(internals.order_as_strides is None, reason="this torch has no shard order")
@pytest.mark.parametrize("first", [S(0), internals.StridedShard(0, split_factor=2)], ids=str)
def test_order_of_cuts_counts_once_if_strided_shards_repeat_it(first):
    """torch 2.10 describes right-to-left cuts by an order alone, or by strides and that order."""
    from torch.distributed.tensor._dtensor_spec import ShardOrderEntry

    described = SimpleNamespace(
        mesh=SimpleNamespace(ndim=2, size=lambda dim: 2),
        shape=(8,),
        placements=(first, S(0)),
        shard_order=(ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0)),),
    )
    assert dtensors.placement_infos_of(described) == (
        PlacementInfo("S", 0, 2),
        PlacementInfo("S", 0),
    )


def test_untested_torch_gets_one_warning(recwarn):
    for version in ("2.13.1+cpu", "2.7.1", "2.1.0"):
        internals.warn_if_untested(version)
    (warning,) = recwarn
    assert "not tested with torch 2.1.0" in str(warning.message)
