import json

import pytest
import torch
from support.processes import python, torchrun

from npu_sharding import SpecError, debug
from npu_sharding._adapter import handler, record
from npu_sharding._tools.cli import main
from npu_sharding._tools.watch import environment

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
        ({"CHECK_ACCURACY": "1", "REPORT_DIR": __file__}, "cannot write the report"),
    ],
)
def test_bad_variable_turns_nothing_on(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"NPU_SHARDING_{name}", value)
    with pytest.raises(ValueError, match=message):
        environment.apply()
    assert handler.hooks == record.fallbacks == []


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
