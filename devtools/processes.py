"""Start Python and torchrun from a test, on loopback only."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def started(*args, env=None, cwd=ROOT):
    """Start Python, and yield a function that waits for it. It never outlives the block."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    fixed = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *map(str, args)]
    environment = os.environ | fixed | (env or {})

    def finish(timeout=300, check=True):
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun then ends its ranks
            process.wait()
            raise AssertionError(f"no end after {timeout} s\n{tails()}") from None
        assert not (check and process.returncode), tails()
        return subprocess.CompletedProcess(command, process.returncode, read(out), read(err))

    def read(file):
        file.seek(0)
        return file.read()

    def tails():
        return f"{read(out)[-20000:]}\n{read(err)[-5000:]}"

    with (
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
        subprocess.Popen(command, env=environment, cwd=cwd, stdout=out, stderr=err) as process,
    ):
        try:
            yield finish
        finally:
            process.terminate()


def python(*args, env=None, cwd=ROOT, timeout=300, check=True):
    with started(*args, env=env, cwd=cwd) as finish:
        return finish(timeout, check)


def launcher(ranks, fork=sys.platform == "linux"):
    """Return Python's arguments for torchrun. Forked ranks share one import of torch."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = [Path(__file__).with_name("forked.py")] if fork else ["-m", "torch.distributed.run"]
    return *program, "--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", ranks


def torchrun(ranks, *args, **options):
    return python(*launcher(ranks), *args, **options)
