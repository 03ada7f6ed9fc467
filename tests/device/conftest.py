"""These tests need the stand-in device, which stays for a process's life: `./dev test-stand-in`."""

import os
import sys

import pytest
import torch

import npu_sharding
from npu_sharding._stand_in import counters

HAS_DEVICE = hasattr(sys.modules.get("torch_npu"), "_stand_in_settings")
collect_ignore_glob = [] if HAS_DEVICE else ["*"]


@pytest.fixture(autouse=True)
def _on_a_device_as_a2():
    """Not device 0, which is where torch's C++ code puts a tensor if it is left to decide."""
    npu_sharding.stand_in("A2", device=True)
    torch.npu.set_device(int(os.environ.get("LOCAL_RANK", 1)))


@pytest.fixture
def counted():
    """Return a function that gives what a section of the report has gained since its last call."""
    before = counters.read_own()

    def gained(section):
        now = counters.read_own()
        keys = [key for key in now if key[0] == section and now[key] != before.get(key, 0)]
        gains = {key[1]: now[key] - before.get(key, 0) for key in keys}
        before.update({key: now[key] for key in keys})
        return gains

    return gained
