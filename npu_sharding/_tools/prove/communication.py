"""Run a kernel that communicates without other processes: on whole tensors, or on simulated ranks.

A reference reaches its ranks through `library.communicator`, whose result can be replaced. A
chip's kernel calls HCCL itself, so it never runs here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._adapter import communicators
from ..._adapter.registry_entry import RegistryEntry
from ..._adapter.vendor import wheel_is_imported
from .rank_threads import SimulatedRank
from .shards import reduce

NEEDS_REAL_RANKS = "its kernel communicates, which on a real NPU takes real ranks"


def is_real_npu(device: str | torch.device) -> bool:
    """The stand-in device is named `npu` too, but never exists beside the wheel."""
    return str(device).startswith("npu") and wheel_is_imported()


def needs_real_ranks(entry: RegistryEntry, device: str | torch.device) -> bool:
    return entry.spec.communicates and is_real_npu(device)


@contextmanager
def alone() -> Iterator[None]:
    """Give every communicator one rank, so that a call on whole tensors is the whole call."""
    # Autograd's thread for a device would not see the replacement.
    with (
        communicators.replaced(communicators.ALONE),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


class SimulatedCommunicator:
    """The `Communicator` of a simulated rank, over these mesh dims flattened."""

    def __init__(self, thread: SimulatedRank, mesh_dims: Sequence[int]) -> None:
        self._thread = thread
        self._mesh_dims = mesh_dims
        self.size = math.prod(thread.mesh[mesh_dim] for mesh_dim in mesh_dims)
        self.rank = 0
        for mesh_dim in mesh_dims:
            self.rank = self.rank * thread.mesh[mesh_dim] + thread.coordinate[mesh_dim]

    def _of_all_ranks(self, tensor: Tensor) -> Tensor:
        """Return the ranks' tensors along a new first dim."""
        stacked = tensor
        for mesh_dim in reversed(self._mesh_dims):
            stacked = self._thread.all_gather(stacked, mesh_dim)
        return stacked.view(self.size, *tensor.shape)

    def all_gather(self, rows: Tensor) -> Tensor:
        return self._of_all_ranks(rows).flatten(0, 1)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        return self.all_reduce(rows).tensor_split(self.size)[self.rank].clone()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return reduce(self._of_all_ranks(tensor), "sum")

    def all_to_all(self, rows: Tensor, receive: Sequence[int], send: Sequence[int]) -> Tensor:
        counts = self._of_all_ranks(torch.tensor(send, device="cpu")).tolist()
        arriving = [of_sender[self.rank] for of_sender in counts]
        if arriving != list(receive):
            raise ValueError(f"rank {self.rank} expects {list(receive)} rows, and gets {arriving}")
        padding = rows.new_zeros(max(map(sum, counts)) - len(rows), *rows.shape[1:])
        all_rows = self._of_all_ranks(torch.cat((rows, padding)))
        received = []
        for sent, of_sender in zip(all_rows, counts, strict=True):
            received.append(sent.narrow(0, sum(of_sender[: self.rank]), of_sender[self.rank]))
        return torch.cat(received)
