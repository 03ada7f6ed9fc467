"""The ranks of a test run: their meshes, and verdicts that cross without a collective.

A rank that fails may leave the others inside a collective. So verdicts go through the store,
collectives time out, and the process groups are made anew after a failure.
"""

from __future__ import annotations

import atexit
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..._adapter import internals, registry

_TEST_FAILED_KEY = "npu_sharding/test_failed"


def default_device() -> str:
    return os.environ.get("NPU_SHARDING_TEST_DEVICE", "").strip().lower() or "cpu"


def _backend(*devices: str) -> str:
    """Gloo for CPU tensors, beside each device's own back end."""
    known = dist.Backend.default_device_backend_map
    others = sorted(set(devices) - {"cpu"})
    for device in others:
        module = getattr(torch, device, None)
        if device not in known or module is None or not module.is_available():
            raise ValueError(f"there is no '{device}' device here. Name cpu, cuda or npu.")
        # Otherwise a collective that times out raises nothing, and its rank hangs or is killed.
        for switch in ("TORCH_NCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"):
            os.environ.setdefault(switch, "1")
        module.set_device(int(os.environ.get("LOCAL_RANK", "0")) % module.device_count())
    return ",".join(["cpu:gloo", *(f"{d}:{known[d]}" for d in others)]) if others else "gloo"


class World:
    def __init__(self) -> None:
        self.timeout = timedelta(seconds=60)
        self._meshes: dict[Any, DeviceMesh] = {}
        self._rounds: Counter[Any] = Counter()
        self._rendezvous: Any = None
        self._restarts = 0

    def mesh(
        self, device: str, shape: tuple[int, ...], names: tuple[str, ...] | None, timeout: timedelta
    ) -> DeviceMesh:
        before, self.timeout = self.timeout, timeout
        if not dist.is_initialized():
            self._start(_backend(device, default_device()))
        key: Any = device, shape, names
        if device == "cpu" and all(
            b.endswith("gloo") for b in dist.get_backend_config().split(",")
        ):
            if key not in self._meshes:
                self._meshes[key] = init_device_mesh(device, shape, mesh_dim_names=names)
            for group in (dist.group.WORLD, *self._meshes[key].get_all_groups()):
                internals.set_group_timeout(timeout, group)
            return self._meshes[key]
        if timeout != before:  # DTensor's caches take meshes that differ only in it for one
            registry.changed(())
        if (key := (*key, timeout)) not in self._meshes:
            self._meshes[key] = self._with_new_groups(device, shape, names)
        return self._meshes[key]

    def _with_new_groups(
        self, device: str, shape: tuple[int, ...], names: tuple[str, ...] | None
    ) -> DeviceMesh:
        """HCCL takes a timeout only as a group is made, and `init_device_mesh` passes none."""
        ranks = torch.arange(dist.get_world_size(), device="cpu").view(shape)
        lines = (ranks.movedim(m, -1).reshape(-1, n).tolist() for m, n in enumerate(shape))
        backend = _backend(device)
        groups = [dist.new_subgroups_by_enumeration(r, self.timeout, backend)[0] for r in lines]
        for group in groups:  # a device connects its ranks at first use, where no timeout holds
            ones = torch.ones(group.size(), device=device)
            dist.all_reduce(ones, group=group)
            dist.all_to_all_single(torch.empty_like(ones), ones, group=group)
        if len(shape) == 1:
            return DeviceMesh.from_group(groups[0], device, mesh_dim_names=names)
        names = names or tuple(f"dim{m}" for m in range(len(shape)))
        return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=names)

    def _start(self, backend: str) -> None:
        if self._rendezvous is None:
            self._rendezvous = next(dist.rendezvous("env://"))
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        store, rank, size = self._rendezvous
        store = dist.PrefixStore(f"npu_sharding/{self._restarts}", store)
        store.set(f"here/{rank}", "")  # a short timeout must not count the wait for a late rank
        store.wait([f"here/{other}" for other in range(size)])
        dist.init_process_group(backend, None, self.timeout, size, rank, store)

    def restart(self) -> None:
        """Drop groups that may hold half a collective. The next mesh makes new ones."""
        if self._rendezvous is None:  # the user made the groups, and keeps them
            internals.default_store().delete_key(_TEST_FAILED_KEY)
        else:
            dist.destroy_process_group()
            self._meshes.clear()
            registry.changed(())
        self._restarts += 1
        self._rounds.clear()

    def first_failure(
        self, ranks: Sequence[int], failure: str | None, ends_test: bool = False
    ) -> str | None:
        """Wait for all of `ranks`, and return the first failure. The rest are its echo."""
        store, scope = internals.default_store(), (ends_test, *ranks)
        self._rounds[scope] += 1
        prefix = f"npu_sharding/{self._restarts}/{hash(scope)}/{self._rounds[scope]}"
        message = failure and f"rank {dist.get_rank()}: {failure}"
        store.set(
            f"{prefix}/{dist.get_rank()}", json.dumps([store.add("npu_sharding/clock", 1), message])
        )
        if message and ends_test:
            store.set(_TEST_FAILED_KEY, message)
        keys = [f"{prefix}/{rank}" for rank in ranks]
        deadline = time.monotonic() + 3 * self.timeout.total_seconds()
        while not store.check(keys) and time.monotonic() < deadline:
            if not ends_test and store.check([_TEST_FAILED_KEY]):
                return str(store.get(_TEST_FAILED_KEY).decode())
            time.sleep(0.002)
        verdicts: list[Any] = [
            json.loads(store.get(key))
            if store.check([key])
            else [2**62, f"rank {rank} did not get here in time"]
            for rank, key in zip(ranks, keys, strict=True)
        ]
        return next((text for _, text in sorted(verdicts) if text), None)


world = World()
