"""The ranks of a test run: their meshes, and verdicts that cross without a collective.

A rank that fails may leave the others inside a collective. So verdicts go through the store,
collectives time out, and the process groups are made anew after a failure.
"""

from __future__ import annotations

import atexit
import json
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..._adapter import internals, registry

_LEFT = "npu_sharding/left"


class World:
    def __init__(self) -> None:
        self.timeout = timedelta(seconds=60)
        self._meshes: dict[Any, DeviceMesh] = {}
        self._rounds: Counter[Any] = Counter()
        self._rendezvous: Any = None
        self._epoch = 0

    def mesh(
        self, device: str, shape: tuple[int, ...], names: tuple[str, ...] | None
    ) -> DeviceMesh:
        if not dist.is_initialized():
            self._start(device)
        if (key := (device, shape, names)) not in self._meshes:
            self._meshes[key] = init_device_mesh(device, shape, mesh_dim_names=names)
        for group in (dist.group.WORLD, *self._meshes[key].get_all_groups()):
            internals.set_group_timeout(self.timeout, group)
        return self._meshes[key]

    def _start(self, device: str) -> None:
        if self._rendezvous is None:
            self._rendezvous = next(dist.rendezvous("env://"))
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        store, rank, size = self._rendezvous
        if device != "cpu":
            module = torch.get_device_module(device)
            module.set_device(rank % module.device_count())
        store = dist.PrefixStore(f"npu_sharding/{self._epoch}", store)
        backend = dist.Backend.default_device_backend_map[device]
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    def restart(self) -> None:
        """Drop groups that may hold half a collective. The next mesh makes new ones."""
        if self._rendezvous is None:  # the user made the groups, and keeps them
            internals.default_store().delete_key(_LEFT)
        else:
            dist.destroy_process_group()
            self._meshes.clear()
            registry.changed(())
        self._epoch += 1
        self._rounds.clear()

    def first_failure(
        self, ranks: Sequence[int], failure: str | None, ends_test: bool = False
    ) -> str | None:
        """Wait for all of `ranks`, and return the first failure. The rest are its echo."""
        store, scope = internals.default_store(), (ends_test, *ranks)
        self._rounds[scope] += 1
        prefix = f"npu_sharding/{self._epoch}/{hash(scope)}/{self._rounds[scope]}"
        message = failure and f"rank {dist.get_rank()}: {failure}"
        store.set(
            f"{prefix}/{dist.get_rank()}", json.dumps([store.add("npu_sharding/clock", 1), message])
        )
        if message and ends_test:
            store.set(_LEFT, message)
        keys = [f"{prefix}/{rank}" for rank in ranks]
        deadline = time.monotonic() + 3 * self.timeout.total_seconds()
        while not store.check(keys) and time.monotonic() < deadline:
            if not ends_test and store.check([_LEFT]):
                return str(store.get(_LEFT).decode())
            time.sleep(0.002)
        verdicts: list[Any] = [
            json.loads(store.get(key))
            if store.check([key])
            else [2**62, f"rank {rank} did not get here in time"]
            for rank, key in zip(ranks, keys, strict=True)
        ]
        return next((text for _, text in sorted(verdicts) if text), None)


world = World()
