"""Start Python and torchrun from a test, on loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, env=None, cwd=ROOT, timeout=300, check=True):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    fixed = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *map(str, args)]
    environment = os.environ | fixed | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=cwd, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun then ends its ranks
            out, err = process.communicate()
            raise AssertionError(
                f"no end after {timeout} s\n{out[-5000:]}\n{err[-5000:]}"
            ) from None
    assert not (check and process.returncode), f"{out[-20000:]}\n{err[-5000:]}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def torchrun(ranks, *args, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = "--master-addr", "127.0.0.1", "--master-port", port
    return python(
        "-m", "torch.distributed.run", *address, "--nproc-per-node", ranks, *args, **options
    )
