"""How tests/distributed joins a run of pytest. Each test runs a small project of its own."""

import os
import signal
import sys
import time
from xml.etree import ElementTree

import pytest

from devtools.processes import ROOT, Process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it looks for the ranks in /proc"),
]

CONFTEST = """
pytest_plugins = ["support.ranks"]

def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true")
    parser.addoption("--seeds")
"""
#: In the place of torchrun, which takes seconds to import. It ends no rank: each must end itself.
BARE_LAUNCHER = """
import support.ranks

support.ranks.launcher = lambda count: ("-c", f'''
import os, sys, pytest
for rank in range({count}):
    if os.fork() == 0:
        os.environ.update(RANK=str(rank), WORLD_SIZE="{count}")
        os._exit(pytest.main(sys.argv[3:]))
for rank in range({count}):
    os.wait()
''')
"""
ON_RANKS = """
import os, pathlib, time
import pytest

RANK = os.environ.get("RANK")
if RANK:
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)

def test_passes(pytestconfig):
    assert os.environ["WORLD_SIZE"] == "4"
    assert pytestconfig.getoption("quick") and pytestconfig.getoption("seeds") == "3:5"

def test_fails():
    assert RANK != "2", "planted fault"

def test_skips():
    pytest.skip("planted skip")

@pytest.mark.xfail(reason="planted xfail")
def test_xfails():
    assert False

def test_not_selected():
    pathlib.Path("ran").touch()

def test_dies():
    time.sleep(2 if RANK == "1" else 1000)
    os.abort()

def test_hangs():
    pathlib.Path(f"hanging{RANK}").touch()
    time.sleep(1000)

def test_last():
    pass
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tests" / "distributed").mkdir(parents=True)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = '{ROOT / 'tests'}'\n")
    (tmp_path / "tests" / "conftest.py").write_text(CONFTEST)
    (tmp_path / "tests" / "distributed" / "test_on_ranks.py").write_text(ON_RANKS)
    (tmp_path / "tests" / "test_here.py").write_text("def test_local(): pass\n")
    return tmp_path


def do_without_torchrun(project):
    (project / "tests" / "conftest.py").write_text(CONFTEST + BARE_LAUNCHER)


def outer_run(project, *args):
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(project)}
    return Process("-m", "pytest", "--junitxml=results.xml", *args, env=env, cwd=project)


def run(project, *args):
    """Return the finished process, and for each test what its report says. A pass says nothing."""
    with outer_run(project, *args) as process:
        done = process.finish(check=False)
    results = {}
    for test in ElementTree.parse(project / "results.xml").iter("testcase"):
        results[test.get("name")] = "".join(f"{x.tag} {x.attrib} {x.text}" for x in test)
    return done, results


def running_ranks(project):
    pids = (project / "pids").read_text().split()
    assert len(pids) == 4, "the ranks start once"
    return [pid for pid in map(int, pids) if is_running(pid)]


def is_running(pid):
    """A process that has ended stays in /proc as a zombie, until its parent asks for it."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_ranks_start_only_for_a_test_that_needs_them(project):
    done, results = run(project, "-k", "test_local")
    assert (done.returncode, results) == (0, {"test_local": ""})
    assert not (project / "pids").exists()


def test_each_test_is_reported_by_its_name_up_to_the_one_in_which_a_rank_dies(project):
    done, results = run(project, "-k", "not selected and not hangs", "--quick", "--seeds", "3:5")
    assert done.returncode == 1
    assert results["test_local"] == results["test_passes"] == ""
    assert results["test_fails"].startswith("failure")
    assert '>       assert RANK != "2", "planted fault"' in results["test_fails"]
    assert "'pytest.skip', 'message': 'planted skip'" in results["test_skips"]
    assert "'pytest.xfail', 'message': 'planted xfail'" in results["test_xfails"]
    assert not (project / "ran").exists()
    assert "Fatal Python error: Aborted" in results["test_dies"]
    assert "test_last" not in results
    assert "::test_dies, so 1 more did not run" in done.stdout
    assert running_ranks(project) == []


def test_hang_is_named_with_the_line_that_it_is_in(project):
    do_without_torchrun(project)
    done, results = run(project, "-k", "hangs or last", "--rank-timeout", "1")
    line = ON_RANKS.splitlines().index("    time.sleep(1000)") + 1
    assert (done.returncode, list(results)) == (1, ["test_hangs"])
    assert f"line {line} in test_hangs" in results["test_hangs"]
    assert running_ranks(project) == []


def interrupt(project, signal_number):
    with outer_run(project, "tests/distributed/test_on_ranks.py::test_hangs") as process:
        wait_until(lambda: len(list(project.glob("hanging*"))) == 4 or process.has_ended())
        assert len(running_ranks(project)) == 4
        os.kill(process.pid, signal_number)
        return process.finish(check=False)


def test_run_ends_its_ranks_before_it_ends(project):
    """It takes SIGTERM as it does Ctrl-C."""
    assert interrupt(project, signal.SIGTERM).returncode == pytest.ExitCode.INTERRUPTED
    assert running_ranks(project) == []


def test_ranks_end_themselves_if_the_run_is_killed(project):
    do_without_torchrun(project)
    interrupt(project, signal.SIGKILL)
    wait_until(lambda: running_ranks(project) == [])
