"""Distributed unit tests with pytest under torchrun. See docs/testing.md.

Import the fixtures into a test module or a conftest.py, or name this module in `pytest_plugins`.
"""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from typing import Any

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._tools.harness.assertion import assert_matches_whole, distribute
from ._tools.harness.ranks import default_device, world

__all__ = ["assert_matches_whole", "distribute", "make_mesh", "mesh"]


class _FailTogetherPlugin:
    """Makes a test that uses a mesh fail on every rank if it fails on one."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, Any, Any]:
        if not {"mesh", "make_mesh"} & set(getattr(item, "fixturenames", ())):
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


def _exchange_failures(failure: str | None) -> None:
    if dist.is_initialized():
        first = world.first_failure(range(dist.get_world_size()), failure, ends_test=True)
        if first:
            own = first.startswith(f"rank {dist.get_rank()}:")
            world.restart()
            if not own:
                raise AssertionError(first) from None


def _mesh_factory(request: pytest.FixtureRequest) -> Callable[..., DeviceMesh]:
    if "WORLD_SIZE" not in os.environ:
        pytest.skip("needs ranks: torchrun --standalone --nproc-per-node 4 -m pytest")
    if not request.config.pluginmanager.has_plugin("npu_sharding.fail_together"):
        request.config.pluginmanager.register(_FailTogetherPlugin(), "npu_sharding.fail_together")
    ranks = int(os.environ["WORLD_SIZE"])

    def make(
        *shape: int,
        names: Sequence[str] | None = None,
        device: str | None = None,
        timeout: float = 60,
    ) -> DeviceMesh:
        if shape and math.prod(shape) != ranks:
            pytest.skip(f"needs {math.prod(shape)} ranks, and has {ranks}")
        dims = shape or (ranks,), tuple(names) if names else None
        return world.mesh(device or default_device(), *dims, timedelta(seconds=timeout))

    return make


@pytest.fixture
def make_mesh(request: pytest.FixtureRequest) -> Callable[..., DeviceMesh]:
    """`make_mesh(2, 2, names=("dp", "tp"), device="cpu", timeout=60)`; cached across tests.

    `device` is NPU_SHARDING_TEST_DEVICE unless given, and "cpu" if that is not set.
    `timeout` is how many seconds a collective waits for a rank that has failed.
    """
    return _mesh_factory(request)


@pytest.fixture
def mesh(request: pytest.FixtureRequest) -> DeviceMesh:
    """A 1-D mesh of all ranks, as `make_mesh()`. Parametrize it indirectly for another shape."""
    return _mesh_factory(request)(*getattr(request, "param", ()))
