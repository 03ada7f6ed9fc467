"""Run a trainer's command, on the CPU or on the stand-in device."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TIMEOUT_SECONDS = 400


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run(command, folder, env=None):
    """Run `command` offline in `folder`, and return what it printed."""
    folder.mkdir(exist_ok=True)
    env = {
        **os.environ,
        # LLaMA-Factory looks for `torchrun` on the path.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), str(HERE / "programs")]),
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **(env or {}),
    }
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun ends its ranks on SIGTERM; SIGKILL would leave them
            process.wait()
    if process.returncode != 0:
        pytest.fail(f"{log.read_text()}\nexit code {process.returncode}", pytrace=False)
    return log.read_text()


def run_on_device(command, folder, env=None, devices=8, chip="A2"):
    """Run `command` under `npu-sharding run`. Return what it printed, and each op's calls."""
    report = folder / "report.json"
    launcher = [sys.executable, "-m", "npu_sharding", "run", "--chip", chip]
    launcher += ["--devices", str(devices), "--report", str(report)]
    output = run([*launcher, "--", *command], folder, env)
    calls = json.loads(report.read_text())["ops"]
    return output, {op.removeprefix("npu::"): count for op, count in calls.items()}
