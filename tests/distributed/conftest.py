"""NPU_SHARDING_TEST_DEVICE puts these tests' meshes, and the tensors they make, on a device."""

import os
import random
import re
import sys

import pytest
import torch
from support.device_kernels import CHIP, stand_in_kernels

from npu_sharding._adapter import registry
from npu_sharding._tools.harness.ranks import default_device, world
from npu_sharding.testing import make_mesh, mesh  # noqa: F401

DEVICE = default_device()
#: These name the CPU themselves, and count as marked `cpu_only`.
ON_CPU = "test_training_with_clipping[fsdp from meta]", "test_ranks_outside_the_mesh"
#: The errors for attention v3, attention's sink and rotary's matrix.
NOT_ON_950 = r"Ascend 950 refuses .* It takes (no call of this op|no sink|no 'rotate' matrix)"

if DEVICE == "cuda" and torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
    # NCCL lets ranks share a GPU only if it takes them for hosts, which then talk over loopback.
    os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {f"NCCL_{link}_DISABLE": "1" for link in ("IB", "P2P", "SHM")}


@pytest.fixture(autouse=True)
def _on_the_device(request, monkeypatch):
    if DEVICE == "cpu":
        yield
        return
    request.getfixturevalue("make_mesh")()  # picks this rank's device, and starts both back ends
    if request.node.get_closest_marker("cpu_only") or request.node.name.startswith(ON_CPU):
        monkeypatch.setenv("NPU_SHARDING_TEST_DEVICE", "cpu")
    else:
        torch.set_default_device(DEVICE)
    yield
    torch.set_default_device(None)


@pytest.fixture
def rng():
    """It draws the same on every rank."""
    return random.Random(0)


@pytest.fixture
def without_a_chips_limits():
    """`npu-sharding run` makes the CPU kernels strict too."""
    with stand_in_kernels(None):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In a run on Ascend 950, skip a test that uses a feature which that chip lacks."""
    report = yield
    lacking = report.failed and CHIP == "950" and re.search(NOT_ON_950, report.longreprtext)
    if lacking:
        reason = f"Ascend 950 takes {lacking[1]}"
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """The outer run imports these files only to list their tests. Its own tests go over the whole
    registry, so it must not keep the functions that these files decorate with `sharded`."""
    report = yield
    if "WORLD_SIZE" not in os.environ:
        for op, entry in list(registry.entries.items()):
            if entry.spec.signature.name.startswith(f"{__package__}."):
                registry.unregister(op)
    return report


def pytest_unconfigure():
    """torchrun ends all ranks once one exits with a failure, so wait for rank 0's report."""
    if world._rendezvous:
        store, rank, _ = world._rendezvous
        sys.stdout.flush()
        store.set(f"reported/{rank}", "")
        store.wait(["reported/0"])
