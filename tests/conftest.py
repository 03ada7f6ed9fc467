import gc
import sys
from functools import partial

import pytest
import torch
import torch._inductor.config
from hypothesis import settings
from support import wheels

import npu_sharding
from npu_sharding._adapter import registry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if "torch_npu" in sys.modules:
    npu_sharding.stand_in()
torch.set_num_threads(1)
# To learn the CPU's vector instructions, each rank would compile probes and import torch for each.
torch._inductor.config.cpp.vec_isa_ok = False
torch._inductor.config.compile_threads = 1
# By default Python looks for cycles after every 700 new objects, and tracing makes millions.
gc.set_threshold(50_000, 20, 20)

pytest_plugins = ["support.ranks"]


@pytest.fixture(autouse=True)
def _seeded_and_with_the_registry_restored():
    torch.manual_seed(0)
    before = {op: entry.spec for op, entry in registry.entries.items()}
    yield
    for op, entry in list(registry.entries.items()):
        if op not in before:
            registry.unregister(op)
        elif entry.spec is not before[op]:
            registry.register([(op, before[op])])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skip a test whose error names an op that the installed torch_npu lacks."""
    report = yield
    is_error = report.failed and call.excinfo is not None
    if is_error and (lacking := wheels.lacking_ops_in(call.excinfo.value)):
        reason = f"the installed torch_npu has no {', '.join(lacking)}"
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="sweep only a few placements")
    parser.addoption("--full", action="store_true", help="sweep many more placements")
    parser.addoption("--seeds", help="FIRST:END, the seeds for each generator of cases")


def seeds_for(config, usual_count):
    if given := config.getoption("seeds"):
        first, end = given.split(":")
        return range(int(first), int(end))
    if config.getoption("quick"):
        return range(max(1, usual_count // 3))
    return range(usual_count)


@pytest.fixture
def seeds(pytestconfig):
    """Return a function from the usual number of generated cases to their seeds."""
    return partial(seeds_for, pytestconfig)


def pytest_generate_tests(metafunc):
    """A slow generated case is a test of its own, so that `--rank-timeout` counts each alone."""
    if marker := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", seeds_for(metafunc.config, *marker.args))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if reason := wheels.known_failure(item.name):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    gc.freeze()  # or each full collection walks all of torch


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit
