"""The ranks of a test run: their meshes, and how they tell each other of a failure.

A rank that fails may leave the others waiting in a collective. So failures are exchanged through
the store and never by a collective, collectives time out, and the process groups are made anew
after a failure.
"""

from __future__ import annotations

import atexit
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..._adapter import internals, registry

#: In the store, the message of a rank whose test has failed. Nobody should wait for that rank.
_TEST_FAILED_KEY = "npu_sharding/test_failed"
#: In the store, a counter that gives the ranks' reports an order.
_CLOCK_KEY = "npu_sharding/clock"
#: The clock time of a rank that never reported. It is later than any real one.
_NEVER = 2**62


def default_device() -> str:
    """Return the device type of a mesh for which the test names none."""
    return os.environ.get("NPU_SHARDING_TEST_DEVICE", "").strip().lower() or "cpu"


def _set_up_backend(*devices: str) -> str:
    """Select this rank's device of each type, and return the backend for a group of them.

    That is `gloo` for the CPU alone, and otherwise of the form `cpu:gloo,npu:hccl`.
    """
    accelerators = sorted(set(devices) - {"cpu"})
    if not accelerators:
        return "gloo"
    default_backends = dist.Backend.default_device_backend_map
    backends = ["cpu:gloo"]
    for device in accelerators:
        module = getattr(torch, device, None)
        if device not in default_backends or module is None or not module.is_available():
            raise ValueError(f"there is no '{device}' device here. Name cpu, cuda or npu.")
        # Without these, a collective that times out raises nothing: its rank hangs or is killed.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        os.environ.setdefault("HCCL_BLOCKING_WAIT", "1")
        module.set_device(int(os.environ.get("LOCAL_RANK", "0")) % module.device_count())
        backends.append(f"{device}:{default_backends[device]}")
    return ",".join(backends)


def _is_gloo_only() -> bool:
    return all(backend.endswith("gloo") for backend in dist.get_backend_config().split(","))


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class _MeshKey(NamedTuple):
    device: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    timeout: timedelta | None  # None for a mesh of gloo groups, whose timeout can be changed


class World:
    """The process groups and meshes that the tests of this process share."""

    def __init__(self) -> None:
        self.timeout = timedelta(seconds=60)  # that of the mesh that was last asked for
        self._meshes: dict[_MeshKey, DeviceMesh] = {}
        #: The store, rank and world size. None if the user initialised the default group.
        self._rendezvous: tuple[dist.Store, int, int] | None = None
        # These two counts go into the keys in the store, so that no key is used twice.
        self._restarts = 0
        self._exchanges: Counter[tuple[int, ...]] = Counter()

    def mesh(
        self, device: str, shape: tuple[int, ...], names: tuple[str, ...] | None, timeout: timedelta
    ) -> DeviceMesh:
        """Return a cached mesh, whose collectives raise after waiting for `timeout`."""
        previous_timeout = self.timeout
        self.timeout = timeout
        if not dist.is_initialized():
            self._init_process_group(_set_up_backend(device, default_device()))

        if device == "cpu" and _is_gloo_only():
            key = _MeshKey(device, shape, names, timeout=None)
            if key not in self._meshes:
                self._meshes[key] = init_device_mesh(device, shape, mesh_dim_names=names)
            for group in (dist.group.WORLD, *self._meshes[key].get_all_groups()):
                internals.set_group_timeout(timeout, group)
            return self._meshes[key]

        if timeout != previous_timeout:
            # Meshes that differ only in their timeout compare equal, so DTensor's caches would
            # hand back the earlier one.
            registry.changed(())
        key = _MeshKey(device, shape, names, timeout)
        if key not in self._meshes:
            self._meshes[key] = self._with_new_groups(device, shape, names)
        return self._meshes[key]

    def _with_new_groups(
        self, device: str, shape: tuple[int, ...], names: tuple[str, ...] | None
    ) -> DeviceMesh:
        """Make a mesh whose process groups are its own, and have `self.timeout`.

        HCCL takes a timeout only when a group is created, and `init_device_mesh` passes none.
        """
        ranks = torch.arange(dist.get_world_size(), device="cpu").view(shape)
        backend = _set_up_backend(device)
        groups = []
        for mesh_dim, size in enumerate(shape):
            ranks_by_group = ranks.movedim(mesh_dim, -1).reshape(-1, size).tolist()
            own_group, _ = dist.new_subgroups_by_enumeration(ranks_by_group, self.timeout, backend)
            groups.append(own_group)
        # A device's backend connects the ranks in a group's first collectives, where the timeout
        # does not hold. So run those now, before a test can fail.
        for group in groups:
            ones = torch.ones(group.size(), device=device)
            dist.all_reduce(ones, group=group)
            dist.all_to_all_single(torch.empty_like(ones), ones, group=group)
        if len(shape) == 1:
            return DeviceMesh.from_group(groups[0], device, mesh_dim_names=names)
        names = names or tuple(f"dim{mesh_dim}" for mesh_dim in range(len(shape)))
        return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=names)

    def _init_process_group(self, backend: str) -> None:
        if self._rendezvous is None:
            self._rendezvous = next(dist.rendezvous("env://"))
            atexit.register(_destroy_process_group)
        shared_store, rank, world_size = self._rendezvous
        store = dist.PrefixStore(f"npu_sharding/{self._restarts}", shared_store)
        # Wait for all ranks first, or one that starts late would use up a test's short timeout.
        store.set(f"here/{rank}", "")
        store.wait([f"here/{other}" for other in range(world_size)])
        dist.init_process_group(
            backend, timeout=self.timeout, world_size=world_size, rank=rank, store=store
        )

    def restart(self) -> None:
        """Drop the groups, which may hold an unfinished collective. `mesh` then makes new ones."""
        if self._rendezvous is None:  # the groups are the user's, so they stay
            internals.default_store().delete_key(_TEST_FAILED_KEY)
        else:
            dist.destroy_process_group()
            self._meshes.clear()
            registry.changed(())
        self._restarts += 1
        self._exchanges.clear()

    def first_failure(
        self, ranks: Sequence[int], failure: str | None, ends_test: bool = False
    ) -> str | None:
        """Report this rank's outcome, wait for those of `ranks`, and return the earliest failure.

        Later failures are mostly its consequences, such as a collective that timed out.

        Args:
            ranks: The ranks that make this call.
            failure: This rank's error message, or None if it has none.
            ends_test: Whether the call is made at the end of a test, and not within it.

        Returns:
            A message that starts with the rank that failed, or None if none did.
        """
        store = internals.default_store()
        own_rank = dist.get_rank()
        scope = (ends_test, *ranks)
        self._exchanges[scope] += 1
        prefix = f"npu_sharding/{self._restarts}/{hash(scope)}/{self._exchanges[scope]}"
        keys = [f"{prefix}/{rank}" for rank in ranks]

        message = f"rank {own_rank}: {failure}" if failure else None
        store.set(f"{prefix}/{own_rank}", json.dumps([store.add(_CLOCK_KEY, 1), message]))
        if message and ends_test:
            store.set(_TEST_FAILED_KEY, message)

        # Another rank may first have to time out in a collective, so wait longer than that takes.
        deadline = time.monotonic() + 3 * self.timeout.total_seconds()
        while not store.check(keys) and time.monotonic() < deadline:
            if not ends_test and store.check([_TEST_FAILED_KEY]):
                return str(store.get(_TEST_FAILED_KEY).decode())
            time.sleep(0.002)

        failures: list[tuple[int, str]] = []
        for rank, key in zip(ranks, keys, strict=True):
            if not store.check([key]):
                failures.append((_NEVER, f"rank {rank} did not get here in time"))
                continue
            clock, reported = json.loads(store.get(key))
            if reported:
                failures.append((clock, reported))
        if not failures:
            return None
        _, earliest = min(failures)
        return earliest


world = World()
