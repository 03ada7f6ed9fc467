import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from support.user_ops import softmax, totals

from devtools.processes import python, torchrun
from npu_sharding import SpecError, debug, spec
from npu_sharding._adapter import hooks, registry
from npu_sharding._tools.cli import main
from npu_sharding._tools.watch import environment
from npu_sharding._tools.watch.csv_report import CsvReport

#: A file of format version 1, which every later release must replay.
VERSION_1 = {
    "format": "npu_sharding.replay",
    "version": 1,
    "op": "npu::npu_swiglu",
    "mesh": [2],
    "placements": {"input": [["S", 0, 1, ""]]},
    "arguments": {"input": torch.ones(2, 2)},
    "cause": "kernel",
    "tensor": "y",
    "detail": "",
    "tolerance": [None, None],
    "actual": torch.tensor([[0.75], [2.0]]),
    "expected": torch.tensor([[0.75], [0.75]]),
}


def test_version_1_replays(tmp_path, capsys):
    torch.save(VERSION_1, tmp_path / "call.pt")
    assert main(["replay", str(tmp_path / "call.pt"), "--json"]) == 0
    largest = json.loads(capsys.readouterr().out)["largest"]
    assert largest == [{"index": [1, 0], "actual": 2.0, "expected": 0.75, "difference": 1.25}]


def test_replay_finds_a_fault_that_only_a_later_replica_has(tmp_path):
    spec(totals, "x: b d -> y: d | same b", split="b")
    x = torch.tensor([[1.0], [0.0]])  # the first rank's sum is the whole one
    call = {"op": "tests::totals", "arguments": {"x": x}, "placements": {"x": [["S", 0, 1, ""]]}}
    torch.save(VERSION_1 | call, tmp_path / "call.pt")
    assert main(["replay", str(tmp_path / "call.pt")]) == 1


@pytest.mark.parametrize(
    ("content", "cut", "message"),
    [
        (VERSION_1, 500, "truncated"),
        (VERSION_1, 0, "truncated"),
        ({"weight": torch.ones(2)}, None, "not a replay file"),
        (torch.nn.Identity(), None, "not a replay file"),
        (VERSION_1 | {"version": 2}, None, "Upgrade npu_sharding"),
        (VERSION_1 | {"arguments": None}, None, "lacks 'arguments'"),
        (VERSION_1 | {"placements": {"input": [["S", 7]]}}, None, "damaged"),
        (
            VERSION_1 | {"placements": {"input": [["S", 7, 1, ""]]}},
            None,
            "a dim that its tensor lacks",
        ),
        (VERSION_1 | {"placements": {"x": [["S", 0, 1, ""]]}}, None, "no tensor of the call"),
        (VERSION_1 | {"placements": {"input": [["P", -1, 1, "zap"]]}}, None, "are not valid"),
        (VERSION_1 | {"arguments": {1: 2}}, None, "an argument 1"),
        (VERSION_1 | {"arguments": {"input": None}}, None, "cannot be planned"),
        (VERSION_1 | {"actual": torch.ones(1).expand(10**12)}, None, "lacks its values"),
        (VERSION_1 | {"actual": torch.ones(1, device="meta")}, None, "lacks its values"),
        (VERSION_1 | {"placements": {"input": [["S", 0, 0, ""]]}}, None, "'input' are not valid"),
        (VERSION_1 | {"placements": {"input": [["Q", -1, 1, ""]]}}, None, "'input' are not valid"),
        (VERSION_1 | {"placements": {"input": []}}, None, "'input' are not valid"),
        (VERSION_1 | {"mesh": [0]}, None, "from 1 up"),
        (VERSION_1 | {"mesh": [-1]}, None, "from 1 up"),
        (VERSION_1 | {"mesh": ["2"]}, None, "from 1 up"),
        (VERSION_1 | {"mesh": [100_000]}, None, "16,384 ranks"),
        (VERSION_1 | {"tolerance": ["a", None]}, None, "its tolerance"),
        (VERSION_1 | {"arguments": {"input": [1, 2]}}, None, "'input' is no Tensor"),
        (
            VERSION_1 | {"arguments": {"input": torch.ones(2, 2), "dim": "x"}},
            None,
            "'dim' is no int",
        ),
        (VERSION_1 | {"arguments": {"input": torch.ones(2, 3)}}, None, "npu_swiglu"),
        (VERSION_1 | {"op": "my::op"}, None, "--import"),
    ],
)
def test_foreign_or_truncated_file(tmp_path, capsys, content, cut, message):
    torch.save(content, path := tmp_path / "call.pt")
    path.write_bytes(path.read_bytes()[:cut])
    assert main(["replay", str(path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"FALLBACK_LIST": "npu_rms_nrom"},
            "FALLBACK_LIST=npu_rms_nrom.*Did you mean 'npu_rms_norm'",
        ),
        ({"FALLBACK_LIST": "all", "STRICT": "maybe"}, "set it to 1 or 0"),
        ({"CHECK_ACCURACY": "1", "CHECK_EVERY": "0"}, "from 1 up"),
        ({"CHECK_ACCURACY": "1", "RTOL": "nan"}, "finite number"),
    ],
)
def test_bad_variable_turns_nothing_on(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"NPU_SHARDING_{name}", value)
    with pytest.raises(ValueError, match=message):
        environment.apply()
    assert hooks.call_hooks == hooks.fallbacks == []


def test_variables_are_read_as_people_type_them(monkeypatch, tmp_path):
    typed = {
        "FALLBACK_LIST": "[NPU_RMS_NORM, softmax]",
        "CHECK_ACCURACY": "On",
        "REPORT_DIR": "~/x",
    }
    for name, value in typed.items():
        monkeypatch.setenv(f"NPU_SHARDING_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(hooks, "call_hooks", [])
    with ExitStack() as stack:
        environment._enter_switches(stack)
        spec(softmax, "x: b d -> y: b d", split="b")
        replicated = {e.spec.signature.name for e in registry.entries.values() if e.is_replicated}
        assert replicated == {"npu::npu_rms_norm", "tests::softmax"}
        assert hooks.call_hooks[-1].__self__._folder == tmp_path / "x"


def test_misspelt_own_op_is_named_at_the_first_call(monkeypatch):
    monkeypatch.setattr(hooks, "call_hooks", [])
    environment._parse_op_names("sofmax")
    with pytest.raises(SpecError, match="no op named 'sofmax'"):
        hooks.call_hooks[0](None, None, None)


def test_jobs_that_start_together_take_a_report_each(tmp_path):
    start = threading.Barrier(8)

    def job(_):
        start.wait()
        return [CsvReport(tmp_path, 0).path for _ in range(8)]

    with ThreadPoolExecutor(8) as pool:
        paths = [path for own in pool.map(job, range(8)) for path in own]
    assert len(set(paths)) == 64
    assert {path.read_text().count("order,op") for path in paths} == {1}


def test_misspelt_variable_warns(monkeypatch):
    monkeypatch.setenv("NPU_SHARDING_STRIKT", "1")
    with pytest.warns(UserWarning, match="Did you mean 'NPU_SHARDING_STRICT'"):
        environment.apply()


def test_unknown_op_in_the_filter():
    with pytest.raises(SpecError, match="Did you mean 'npu_swiglu'"):
        debug.check_accuracy(ops="swiglu")


@pytest.mark.slow
def test_one_rerun_with_variables_names_the_fault(tmp_path):
    switches = {
        "CHECK_ACCURACY": "1",
        "LOG": "1",
        "TRAFFIC": "1",
        "FALLBACK_LIST": "npu_rotary_mul",
    }
    env = {f"NPU_SHARDING_{name}": value for name, value in switches.items()}
    said = torchrun(4, "-m", "tests.support.faults", "replicas", env=env, cwd=tmp_path).stderr
    assert "cause: replicas ('gamma'" in said
    assert "replicate, replicate" in next(
        line for line in said.splitlines() if "npu_rotary_mul at" in line
    )
    assert "bytes sent" in said
    replayed = python(
        "-m", "npu_sharding", "replay", "npu_sharding_report/rank3.pt", cwd=tmp_path, check=False
    )
    assert (replayed.returncode, "[5]" in replayed.stdout) == (1, True)
