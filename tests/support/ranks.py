"""A pytest plugin that runs the selected tests of tests/distributed on 4 ranks.

The pytest that the user starts, the *outer* run, collects and selects those tests like any others.
It starts torchrun once, and runs its other tests meanwhile. Each rank is a pytest of its own, and
appends its reports to a file. The outer run then logs those reports as its own.

Under a torchrun of the user's, the plugin does nothing.
"""

import argparse
import faulthandler
import fcntl
import json
import os
import re
import signal
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest

from devtools.processes import Process, launcher

RANKS = 4
#: Within tests/.
ON_RANKS = ("distributed", "device/test_hccl.py")


def pytest_addoption(parser):
    parser.addoption(
        "--rank-timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="end the ranks if one distributed test takes longer (default: 900)",
    )
    parser.addoption("--rank-folder", type=Path, help=argparse.SUPPRESS)


def pytest_configure(config):
    if folder := config.getoption("rank_folder"):
        config.pluginmanager.register(Rank(config, folder))
    elif "WORLD_SIZE" not in os.environ:
        config.pluginmanager.register(OuterRun(config))


class Rank:
    """Runs the tests that the outer run has selected, and writes down what happens."""

    def __init__(self, config, folder):
        self.config = config
        self.selected = json.loads((folder / "selected").read_text())
        # The outer run is one process. As an equal of 4 ranks on 2 cores, it would end long after.
        os.nice(5)
        rank = os.environ["RANK"]
        self.events = (folder / f"events{rank}").open("a", buffering=1)
        self.stack = (folder / f"stack{rank}").open("a")
        faulthandler.enable(self.stack)
        threading.Thread(target=_exit_once_unlocked, args=[folder / "lock"], daemon=True).start()

    def pytest_collection_modifyitems(self, items):
        collected = {item.nodeid: item for item in items}
        if missing := [test for test in self.selected if test not in collected]:
            raise pytest.UsageError(f"a rank does not collect {missing[0]}")
        items[:] = [collected[test] for test in self.selected]

    def pytest_runtest_logstart(self, nodeid):
        # This timer also fires while C++ code holds the GIL. torchrun then ends the other ranks.
        timeout = self.config.getoption("rank_timeout")
        faulthandler.dump_traceback_later(timeout, exit=True, file=self.stack)
        self._write({"started": nodeid})

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        self._write({"report": data})

    def pytest_sessionfinish(self, session):
        faulthandler.cancel_dump_traceback_later()
        # The reports tell of failed tests. Any other exit code makes torchrun end all ranks.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK

    def _write(self, event):
        print(json.dumps(event, default=repr), file=self.events)


def _exit_once_unlocked(path):
    """The outer run holds this lock, and the system frees it even after SIGKILL."""
    with path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
    os._exit(1)


class RankLog:
    """What one rank has written so far."""

    def __init__(self, config, folder, rank):
        self.config, self.rank = config, rank
        self.events, self.stack = folder / f"events{rank}", folder / f"stack{rank}"
        self.events.touch()
        self.stack.touch()
        self.bytes_read = 0
        self.last_started = None
        self.reports = defaultdict(list)  # by node id

    def has_finished(self, test):
        self._read()
        return any(report.when == "teardown" for report in self.reports[test])

    def describe(self):
        self._read()
        where = f"last started {self.last_started}" if self.last_started else "started no test"
        # Below the test's own frame there are only pytest's.
        innermost_frames = re.split(r".* in pytest_pyfunc_call", self.stack.read_text())[0]
        return f"rank {self.rank} {where}\n{innermost_frames}".strip()

    def _read(self):
        with self.events.open("rb") as events:
            events.seek(self.bytes_read)
            for line in events:
                if not line.endswith(b"\n"):  # the rank is still writing it
                    break
                self.bytes_read += len(line)
                self._add(json.loads(line))

    def _add(self, event):
        if "started" in event:
            self.last_started = event["started"]
            return
        hook = self.config.hook
        report = hook.pytest_report_from_serializable(config=self.config, data=event["report"])
        report.location = tuple(report.location)  # JSON has made lists of the tuples
        if isinstance(report.longrepr, list):
            report.longrepr = tuple(report.longrepr)
        self.reports[report.nodeid].append(report)


class OuterRun:
    """Starts the ranks, and stands in for the tests that run there."""

    def __init__(self, config):
        self.config = config
        self.timeout = config.getoption("rank_timeout")
        self.waiting = []  # the node ids of the tests that are yet to be reported
        self.torchrun = None
        self.logs = []

    def _needs_ranks(self, item):
        tests = self.config.rootpath / "tests"
        return any(item.path.is_relative_to(tests / name) for name in ON_RANKS)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items.sort(key=self._needs_ranks)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        with ExitStack() as cleanup:
            # By default SIGTERM ends Python at once, and leaves its child processes running.
            handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            cleanup.callback(signal.signal, signal.SIGTERM, handler)
            items = [item for item in session.items if self._needs_ranks(item)]
            option = self.config.option
            stops_early = session.testsfailed and not option.continue_on_collection_errors
            if items and not (option.collectonly or stops_early):
                self._start(items, cleanup)
            return (yield)

    def _start(self, items, cleanup):
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
        lock = cleanup.enter_context((folder / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.waiting = [item.nodeid for item in items]
        (folder / "selected").write_text(json.dumps(self.waiting))
        self.logs = [RankLog(self.config, folder, rank) for rank in range(RANKS)]
        files = sorted({item.path for item in items})
        command = "-m", "pytest", *files, f"--rank-folder={folder}", *self._options_for_ranks()
        torchrun = Process(*launcher(RANKS), *command, cwd=self.config.rootpath)
        self.torchrun = cleanup.enter_context(torchrun)

    def _options_for_ranks(self):
        option = self.config.getoption
        options = ["-qq", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
        options += [f"--rank-timeout={self.timeout}", f"--tb={option('tbstyle')}"]
        for flag in ("quick", "full", "showlocals", "runxfail"):
            if option(flag, default=False):
                options.append(f"--{flag}")
        if seeds := option("seeds", default=None):
            options.append(f"--seeds={seeds}")
        return options

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if not self._needs_ranks(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self.waiting.remove(item.nodeid)
        if self._wait_for(item.nodeid):
            reports = _telling_reports([log.reports.pop(item.nodeid) for log in self.logs])
            if not self.waiting and self.torchrun.wait(self.timeout) != 0:
                reports[-1] = self._failure(item, "teardown", "The ranks did not exit cleanly.")
        else:
            reports = [self._failure(item, "call", "The ranks died or hung.")]
            item.session.shouldfail = (
                f"the ranks died or hung in {item.nodeid}, so {len(self.waiting)} more did not run"
            )
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _wait_for(self, test):
        """Return whether every rank has finished the test."""
        # A rank ends itself after `timeout` in a test. This limit is for one that never gets there.
        deadline = time.monotonic() + self.timeout + 300
        while True:
            gives_up = self.torchrun.has_ended() or time.monotonic() > deadline
            if all(log.has_finished(test) for log in self.logs):
                return True
            if gives_up:
                return False
            time.sleep(0.05)

    def _failure(self, item, when, message):
        self.torchrun.stop()
        text = "\n".join([message, *(log.describe() for log in self.logs)])
        keywords = dict.fromkeys(item.keywords, 1)
        sections = [("Output of torchrun", self.torchrun.tails())]
        return pytest.TestReport(
            item.nodeid, item.location, keywords, "failed", text, when, sections
        )


def _telling_reports(reports_by_rank):
    """Return one rank's reports of a test: those of the rank that failed first, or rank 0's."""
    for rank, reports in enumerate(reports_by_rank):
        for report in reports:
            if not report.failed:
                continue
            # The `mesh` fixture fails the other ranks too, with a message that names the first.
            crash = getattr(report.longrepr, "reprcrash", None)
            echo = crash and re.match(r"AssertionError: rank (\d+): Traceback", crash.message)
            first = int(echo[1]) if echo else rank
            if not any(other.failed for other in reports_by_rank[first]):
                first = rank
            for shown in reports_by_rank[first]:
                shown.sections.append(("Failed on", f"rank {first}"))
            return reports_by_rank[first]
    return reports_by_rank[0]
