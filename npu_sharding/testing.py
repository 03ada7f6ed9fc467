"""Distributed unit tests with pytest under torchrun. See docs/testing.md.

Import the fixtures into a test module or a conftest.py, or name this module in `pytest_plugins`.
A test that uses one of them fails on every rank if it fails on one, and is skipped outside
torchrun.
"""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._tools.harness.assertion import assert_matches_whole, distribute
from ._tools.harness.ranks import default_device, world

__all__ = ["assert_matches_whole", "distribute", "make_mesh", "mesh"]

_PLUGIN_NAME = "npu_sharding.fail_together"


@pytest.fixture
def make_mesh(request: pytest.FixtureRequest) -> Callable[..., DeviceMesh]:
    """A fixture that makes meshes: `make_mesh(2, 2, names=("dp", "tp"), device="cpu", timeout=60)`.

    Meshes are cached across tests. The first one initialises the default process group, unless
    you have.

    Returns:
        A function that returns a `DeviceMesh`, and takes these arguments.

        - `*shape`: The mesh's shape; by default one dim of all ranks. The test is skipped if the
          shape needs another number of ranks.
        - `names`: The names of the mesh dims.
        - `device`: The device type; by default `NPU_SHARDING_TEST_DEVICE`, or else `"cpu"`.
        - `timeout`: How many seconds a collective waits for a rank that has failed; by default 60.
    """
    return _mesh_factory(request)


@pytest.fixture
def mesh(request: pytest.FixtureRequest) -> DeviceMesh:
    """A fixture for a 1-D mesh of all ranks, the same as `make_mesh()`.

    For another shape, write `@pytest.mark.parametrize("mesh", [(2, 2)], indirect=True)`.

    Returns:
        The `DeviceMesh`.
    """
    shape = getattr(request, "param", ())
    return _mesh_factory(request)(*shape)


def _mesh_factory(request: pytest.FixtureRequest) -> Callable[..., DeviceMesh]:
    if "WORLD_SIZE" not in os.environ:
        pytest.skip("needs ranks: torchrun --standalone --nproc-per-node 4 -m pytest")
    # A test module that imports the fixtures does not bring a plugin's hooks with them.
    plugins = request.config.pluginmanager
    if not plugins.has_plugin(_PLUGIN_NAME):
        plugins.register(_FailTogetherPlugin(), _PLUGIN_NAME)
    world_size = int(os.environ["WORLD_SIZE"])

    def make(
        *shape: int,
        names: Sequence[str] | None = None,
        device: str | None = None,
        timeout: float = 60,
    ) -> DeviceMesh:
        if shape and math.prod(shape) != world_size:
            pytest.skip(f"needs {math.prod(shape)} ranks, and has {world_size}")
        return world.mesh(
            device=device or default_device(),
            shape=shape or (world_size,),
            names=tuple(names) if names else None,
            timeout=timedelta(seconds=timeout),
        )

    return make


class _FailTogetherPlugin:
    """Makes a test that uses a mesh fail on every rank if it fails on one."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        fixtures = getattr(item, "fixturenames", ())
        if "mesh" not in fixtures and "make_mesh" not in fixtures:
            return (yield)
        try:
            result = yield
        except (Exception, pytest.fail.Exception):
            _exchange_failures(traceback.format_exc(limit=-2))
            raise
        except pytest.skip.Exception:
            _exchange_failures(None)
            raise
        _exchange_failures(None)
        return result


def _exchange_failures(own_failure: str | None) -> None:
    """Wait for all ranks at the end of a test, and raise if another rank was the first to fail."""
    if not dist.is_initialized():
        return
    first_failure = world.first_failure(range(dist.get_world_size()), own_failure, ends_test=True)
    if not first_failure:
        return
    is_own = first_failure.startswith(f"rank {dist.get_rank()}:")
    world.restart()  # this may destroy the process group, so the rank is read before it
    if not is_own:  # for its own failure, the caller raises the original exception
        raise AssertionError(first_failure) from None
