import importlib.util

import pytest

import npu_sharding
from devtools.fake_mesh import fake_mesh

if importlib.util.find_spec("spmd_types") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="module", autouse=True)
def _first_of_eight_ranks():
    """The checker sends nothing, so torch's fake process group will do."""
    with fake_mesh(8):
        yield


@pytest.fixture
def enabled():
    npu_sharding.spmd.enable()
    yield
    npu_sharding.spmd.disable()
