import os
import sys

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import settings

import npu_sharding  # noqa: F401
from npu_sharding._adapter import registry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if "torch_npu" in sys.modules:
    # It makes its device the default of checkpointing, and asks for the device's model in
    # optimizers and in attention's Meta kernel.
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("cpu")
    sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices = lambda: []
    sys.modules["torch_npu.op_plugin.meta._meta_registrations"].get_soc_version = lambda: 0
torch.set_num_threads(1)

# Outside torchrun, test_torchrun.py launches these.
collect_ignore = [] if "WORLD_SIZE" in os.environ else ["distributed"]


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


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="sweep a sample of the placements only")
