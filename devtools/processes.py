"""Start Python and torchrun from a test, on loopback only."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Process:
    """A Python process that never outlives its `with` block."""

    def __init__(self, *args, env=None, cwd=ROOT):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        # `npu-sharding run` reaches its command's processes through PYTHONPATH.
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        fixed = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        self.command = [sys.executable, *map(str, args)]
        self._options = {"env": os.environ | fixed | (env or {}), "cwd": cwd}

    def __enter__(self):
        self._out, self._err = tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")
        self._popen = subprocess.Popen(
            self.command, stdout=self._out, stderr=self._err, **self._options
        )
        self.pid = self._popen.pid
        return self

    def __exit__(self, *error):
        self.stop()
        self._out.close()
        self._err.close()

    def has_ended(self):
        return self._popen.poll() is not None

    def wait(self, timeout):
        """Return the exit code, or None if it is still running after that many seconds."""
        try:
            return self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def stop(self):
        self._popen.terminate()  # torchrun then ends its ranks
        self._popen.wait()

    def finish(self, timeout=300, check=True):
        code = self.wait(timeout)
        if code is None:
            self.stop()
            raise AssertionError(f"no end after {timeout} s\n{self.tails()}")
        assert not (check and code), self.tails()
        return subprocess.CompletedProcess(self.command, code, _read(self._out), _read(self._err))

    def tails(self):
        return f"{_read(self._out)[-20000:]}\n{_read(self._err)[-5000:]}"


def _read(file):
    file.seek(0)
    return file.read()


@contextmanager
def started(*args, env=None, cwd=ROOT):
    """Start Python, and yield a function that waits for it."""
    with Process(*args, env=env, cwd=cwd) as process:
        yield process.finish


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
