import csv
import inspect
import logging
import shutil
import time
import warnings
from contextlib import nullcontext

import pytest
import torch
from support import faults
from support import quantised_ops as q
from support import user_ops as my
from support.calls import (
    CALLS,
    MAIN_CALLS,
    accepted_placements,
    communicates,
    is_refused_by_chip,
    leaf,
    npu,
    usual_placements,
)
from support.placing import P, R, S, place

from devtools.wire import Wire
from npu_sharding import ShardingError, SpecError, debug, spec
from npu_sharding._adapter import collectives, hooks, plan_cache
from npu_sharding._tools.watch.replay import replay
from npu_sharding._tools.watch.replay_file import ReplayError
from npu_sharding.testing import assert_matches_whole


def rows_of(watch):
    with watch.report.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def norm(mesh):
    return lambda placement: npu.npu_rms_norm(
        place(mesh, leaf(8, 64), placement), place(mesh, leaf(64))
    )[0]


@pytest.mark.parametrize(
    ("fault", "op", "tensor"),
    [
        ("rule", "npu_rms_norm_backward", "dgamma"),
        pytest.param("kernel", "npu_rotary_mul", "y", marks=pytest.mark.cpu_only),
        ("replicas", "npu_add_rms_norm", "gamma"),
        ("non-finite", "npu_rms_norm", "input"),
    ],
)
def test_planted_fault_is_named_and_replays(make_mesh, tmp_path, fault, op, tensor):
    grid = make_mesh(2, 2)
    with debug.check_accuracy(tmp_path) as watch:
        faults.train(grid, fault, steps=1)
    first = next(row for row in rows_of(watch) if row["status"] == "FAIL")
    assert (first["op"], first["cause"], first["tensor"]) == (f"npu::{op}", fault, tensor)
    with open(first["file"]) as source:
        assert op.removesuffix("_backward")[4:] in source.readlines()[int(first["line"]) - 1]
    assert f"First failure: call {first['order']}, npu::{op}" in str(watch)
    saved = list(tmp_path.glob("*.pt"))
    assert sum(collectives.all_gather_object(len(saved), grid)) == 1
    for path in saved:
        assert torch.load(path, weights_only=True)["version"] == 1
        with faults.wrong_kernel() if fault == "kernel" else nullcontext():
            found = replay(path)
        assert found.cause == fault
        assert found.largest or fault == "non-finite"
        if fault == "kernel":
            assert found.largest[0]["index"][:3] == [0, 3, 0]
            assert replay(path).cause == ""


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_clean_run_raises_no_alarm_and_is_unchanged(make_mesh, tmp_path, dtype):
    grid = make_mesh(2, 2)
    with debug.check_accuracy(tmp_path) as watch:
        watched = faults.train(grid, dtype=dtype)
    assert {row["status"] for row in rows_of(watch)} == {"PASS"}
    assert "npu::npu_rotary_mul_backward" in {row["op"] for row in rows_of(watch)}
    torch.testing.assert_close(watched, faults.train(grid, dtype=dtype), rtol=0, atol=0)
    assert hooks.call_hooks == []


@pytest.mark.slow
def test_every_op_passes_the_watch_in_bf16(make_mesh, tmp_path):
    names = [name for name in MAIN_CALLS if not is_refused_by_chip(name)]
    with debug.check_accuracy(tmp_path) as watch:
        for name in names:
            mesh = make_mesh(2, 2) if communicates(name) else make_mesh(4)
            function, make = CALLS[name]
            first, *rest = tensors = make(torch.bfloat16)
            placements = [P if P in usual_placements(first) else R, *[S(0)] * len(rest)]
            placements = accepted_placements(name, [[p] * mesh.ndim for p in placements])
            function(*(place(mesh, t, *p) for t, p in zip(tensors, placements, strict=True)))
    assert watch.counts.total() == watch.counts["PASS"] >= len(names), str(watch)


def test_watch_and_replay_keep_transposed_fp8(mesh, tmp_path):
    x, x_scale, w, w_scale = q.dequantised_mm_call(k=64 * mesh.size())
    call = [place(mesh, x, S(1)), place(mesh, x_scale, S(1))]
    call += [place(mesh, w, S(0)), place(mesh, w_scale, S(0)), place(mesh, torch.full([6], 9.0))]
    with debug.check_accuracy(tmp_path) as watch:
        for pattern in (q.DEQUANTISED_MM, q.DEQUANTISED_MM.replace("n | sum k ->", "n ->")):
            spec(q.dequantised_mm, pattern, split="k")
            q.dequantised_mm(*call)
    assert [row["cause"] for row in rows_of(watch)] == ["", "rule"]
    for path in tmp_path.glob("*.pt"):
        assert replay(path).cause == "rule"


def test_replay_knows_the_mesh_dim_of_the_communicator(make_mesh, tmp_path):
    grid = make_mesh(2, 2)
    x, w = place(grid, torch.randn(4, 6), S(1), R), place(grid, torch.randn(6, 4), S(0), R)
    with debug.check_accuracy(tmp_path) as watch:
        for pattern in (q.MM_SCATTER, q.MM_SCATTER.replace("scatter m", "scatter n")):
            spec(q.mm_scatter, pattern, split="k", kernel=scatter_rows_in_shape_of(pattern))
            q.mm_scatter(x, w, grid.get_group(0).group_name, 2)
    assert [row["cause"] for row in rows_of(watch)] == ["", "rule"]
    for path in tmp_path.glob("*.pt"):
        content = torch.load(path, weights_only=True)
        assert content["communicator_dims"] == [0]
        assert replay(path).cause == "rule"
        torch.save(content | {"communicator_dims": [2]}, path)
        with pytest.raises(ReplayError, match="communicator_dims"):
            replay(path)


def scatter_rows_in_shape_of(pattern):
    shape = (2, 4) if "scatter m" in pattern else (4, 2)
    return lambda x, w, hcom: q.mm_scatter(x, w, hcom, 2).view(shape)


def test_random_op_is_skipped_and_draws_the_same_numbers(mesh, tmp_path):
    spec(my.noisy, "x: b -> y: b", split="b")
    x = place(mesh, torch.zeros(8), S(0))
    with debug.check_accuracy(tmp_path) as watch:
        watched = [my.noisy(x).to_local() for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close(watched, [my.noisy(x).to_local() for _ in range(2)])
    assert [(row["status"], row["cause"]) for row in rows_of(watch)] == [("SKIP", "random")] * 2


def test_filter_and_interval(norm, tmp_path):
    with debug.check_accuracy(tmp_path, ops="npu_rms_norm", every=2) as watch:
        for _ in range(3):
            npu.npu_swiglu(norm(S(0)))
            assert rows_of(watch)  # it is written as the run goes
    assert [row["order"] for row in rows_of(watch)] == ["1", "5"]
    row = rows_of(watch)[0]
    assert (row["shapes"], row["placements"]) == (
        "input: [8, 64]; gamma: [64]",
        "input: S(0); gamma: R",
    )


def test_tolerance_size_cap_and_earlier_reports(mesh, tmp_path):
    spec(my.softmax, "x: b d -> y: b d", split="d")
    x = place(mesh, torch.randn(4, 8), S(1))
    with debug.check_accuracy(tmp_path, atol=1) as loose:
        my.softmax(x)
    with debug.check_accuracy(tmp_path, replay_mib=0) as capped:
        my.softmax(x)
    assert [rows_of(watch)[0]["status"] for watch in (loose, capped)] == ["PASS", "FAIL"]
    assert list(tmp_path.glob("*.pt")) == []


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_report_that_one_rank_cannot_write_warns_and_all_go_on(mesh, tmp_path, when):
    spec(my.softmax, "x: b d -> y: b d", split="d")
    folder, is_hit = tmp_path / "report", mesh.get_local_rank() == 0
    if is_hit and when == "from the start":
        folder.touch()
    with warnings.catch_warnings(record=True) as caught, debug.check_accuracy(folder) as watch:
        warnings.simplefilter("always")
        my.softmax(place(mesh, torch.randn(4, 8)))
        if is_hit and when == "later":
            shutil.rmtree(folder)
        for _ in range(2):
            my.softmax(place(mesh, torch.randn(4, 8), S(1)))
    assert sum("cannot write the report" in str(w.message) for w in caught) == is_hit
    assert "1 PASS, 2 FAIL" in str(watch)
    assert "No replay file" in str(watch) if is_hit else len(rows_of(watch)) == 3


@pytest.mark.parametrize("placement", [S(0), S(1)], ids=str)
def test_masked_logits_pass_the_watch(mesh, tmp_path, placement):
    logits = torch.randn(4, 12)
    logits[:, 7:] = -torch.inf
    args = place(mesh, logits.requires_grad_(), placement), place(mesh, torch.arange(4))
    with debug.check_accuracy(tmp_path) as watch:
        npu.npu_cross_entropy_loss(*args)[0].sum().backward()
    assert watch.counts == {"PASS": 2}, str(watch)


def test_minus_inf_that_turns_into_nan_is_named_in_the_input(mesh, tmp_path):
    x = torch.ones(4, 8)
    x[2, 5] = -torch.inf
    with debug.check_accuracy(tmp_path) as watch:
        npu.npu_rms_norm(place(mesh, x, S(0)), place(mesh, torch.ones(8)))
    (row,) = rows_of(watch)
    assert (row["cause"], row["detail"]) == ("non-finite", "an input holds -inf at [2, 5]")


@torch.library.custom_op("tests::watched_step", mutates_args=("weight",))
def small_step(weight: torch.Tensor, grad: torch.Tensor) -> None:
    weight -= 1e-4 * grad / grad.norm()


@pytest.mark.parametrize(("split", "status"), [("", "PASS"), ("b", "FAIL")])
def test_small_update_in_place_is_judged_by_its_change(mesh, tmp_path, split, status):
    spec(small_step, "weight: b, grad: b ->", split=split)
    args = [place(mesh, torch.ones(16), S(0) if split else R) for _ in range(2)]
    with pytest.raises(AssertionError, match="after the call") if split else nullcontext():
        assert_matches_whole(small_step, *args)
    with debug.check_accuracy(tmp_path) as watch:
        small_step(*args)
    assert watch.counts == {status: 1}


@torch.library.custom_op("tests::with_scratch", mutates_args=())
def with_scratch(x: torch.Tensor, spare: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * 2, x.new_tensor([time.perf_counter_ns() % 10**6, torch.nan])


with_scratch.register_fake(lambda x, spare: (torch.empty_like(x), x.new_empty(2)))


@pytest.mark.parametrize(("scratch", "status"), [("-", "PASS"), ("2 | same b", "FAIL")])
def test_what_a_kernel_never_writes_is_not_compared(mesh, tmp_path, scratch, status):
    spec(with_scratch, f"x: b, spare: - -> y: b, scratch: {scratch}", split="b")
    x, spare = place(mesh, torch.ones(8), S(0)), place(mesh, torch.ones(2))
    with debug.check_accuracy(tmp_path) as watch:
        with_scratch(x, with_scratch(x, spare)[1])
    assert watch.counts == {status: 2}, str(watch)


def test_file_name_stays_text(mesh, tmp_path):
    scope = {"npu": npu, "x": place(mesh, torch.ones(4, 2), S(0))}
    with debug.check_accuracy(tmp_path) as watch:
        exec(compile("npu.npu_swiglu(x)", '=CMD("a,b")', "exec"), scope)
    assert rows_of(watch)[0]["file"] == '\'=CMD("a,b")'


@pytest.mark.parametrize(
    "typed",
    [
        "all",
        " npu_swiglu ; npu::npu_rms_norm",
        "torch.ops.npu.npu_rms_norm.default,",
        npu.npu_rms_norm,
    ],
)
def test_fallback_runs_replicated(norm, typed):
    assert norm(S(0)).placements == (S(0),)
    with debug.fallback(typed):
        assert norm(S(0)).placements == (R,)
    assert norm(S(0)).placements == (S(0),)


def test_fallback_mends_a_wrong_spec_and_covers_the_inner_op(mesh):
    spec(my.softmax, "x: b d -> y: b d", split="d")
    function, make = CALLS["moe_token_unpermute"]
    with debug.fallback("softmax", "npu_moe_token_unpermute"):
        assert_matches_whole(my.softmax, place(mesh, torch.randn(4, 8), S(1)))
        args = [place(mesh, t, p) for t, p in zip(make(), (S(1), R, R), strict=True)]
        assert assert_matches_whole(function, *args).placements == (R,)
    with pytest.raises(SpecError, match="Did you mean 'npu_rms_norm'"):
        debug.fallback("npu_rmsnorm")


@pytest.mark.parametrize("placement", [P, S(1)], ids=str)
def test_strict_refuses_before_any_collective(norm, placement):
    with debug.strict(), Wire() as wire:
        norm(S(0))
        with pytest.raises(ShardingError, match=r"test_debug.py:\d+ would communicate"):
            norm(placement)
    assert wire.sent == []


def test_traffic_totals_by_op_and_line(mesh):
    x, gamma = place(mesh, leaf(8, 64), S(1)), place(mesh, leaf(64))
    with debug.traffic() as traffic:
        for _ in range(2):
            y, line = npu.npu_rms_norm(x, gamma)[0], inspect.currentframe().f_lineno
        y.backward(y.detach())
    site = f"{__file__}:{line}"
    assert traffic.bytes == {
        ("npu::npu_rms_norm", site): 96,
        ("npu::npu_rms_norm_backward", site): 48,
    }
    assert "144" in str(traffic)


def test_each_new_plan_is_logged_once(norm, caplog):
    plan_cache.forget_plans()
    with caplog.at_level(logging.INFO, "npu_sharding"):
        norm(P), norm(P)
    (message,) = [record.getMessage() for record in caplog.records if record.name == "npu_sharding"]
    assert "test_debug.py" in message
    assert "1536 bytes (reduce-scatter of input" in message
