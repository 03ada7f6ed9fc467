"""Run the ranks of a mesh in one process, and carry out their collectives.

Each rank has a thread, so that it can wait for a collective in the middle of a body. Only one
thread runs at a time, in an order that never varies, so the results are repeatable.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import SpecError
from ..._planning.chunks import MeshShape
from ..._planning.redistribution import all_reduce_bytes
from .shards import Coordinate, coordinates_of, reduce


class _Request(NamedTuple):
    """A collective that a rank has called."""

    tensor: Tensor
    reduce_op: str  # "gather" for an all-gather
    mesh_dim: int


class _Cancelled(BaseException):
    """Ends the thread of a rank whose collective will never finish.

    It is no `Exception`, so that a body's `except Exception` does not stop it.
    """


class SimulatedRank:
    """The thread of one rank, and the `Collectives` that the rank calls.

    Attributes:
        sent_bytes: what its collectives would have sent so far.
        request: the collective that it waits for. None once it has finished.
    """

    def __init__(
        self, mesh: MeshShape, coordinate: Coordinate, work: Callable[[SimulatedRank], None]
    ) -> None:
        self.mesh = mesh
        self.coordinate = coordinate
        self.sent_bytes = 0
        self.request: _Request | None = None
        self._work = work
        self._collective_result: Tensor | None = None
        self._error: BaseException | None = None
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)

    # These run on the rank's thread.

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        self.sent_bytes += all_reduce_bytes(tensor.nbytes, self.mesh[mesh_dim])
        return self._wait_for(_Request(tensor, op, mesh_dim))

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        self.sent_bytes += tensor.nbytes * (self.mesh[mesh_dim] - 1)
        return self._wait_for(_Request(tensor, "gather", mesh_dim))

    def _wait_for(self, request: _Request) -> Tensor:
        self.request = request
        self._paused.release()
        self._resumed.acquire()
        if self._collective_result is None:
            raise _Cancelled
        return self._collective_result.clone()

    def _main(self, device: torch.device, is_grad_enabled: bool) -> None:
        """A new thread inherits neither the current device nor the grad mode, so both are set."""
        try:
            if device.index is not None and device.type != "cpu":
                torch.get_device_module(device).set_device(device)
            with torch.set_grad_enabled(is_grad_enabled):
                self._work(self)
        except BaseException as error:
            self._error = error
        self._paused.release()

    # These run on the caller's thread. Each returns when the rank reaches a collective or its end,
    # and raises what the rank has raised.

    def start(self, device: torch.device) -> None:
        self._thread = threading.Thread(
            target=self._main, args=(device, torch.is_grad_enabled()), daemon=True
        )
        self._thread.start()
        self._wait_until_paused()

    def resume(self, collective_result: Tensor | None) -> None:
        """Give the rank the result of its collective. None cancels the collective."""
        self.request = None
        self._collective_result = collective_result
        self._resumed.release()
        self._wait_until_paused()

    def _wait_until_paused(self) -> None:
        self._paused.acquire()
        if self.request is None:
            self._thread.join()
        if self._error is not None and not isinstance(self._error, _Cancelled):
            raise self._error


def run_ranks(
    mesh: MeshShape, work: Callable[[SimulatedRank], None], device: torch.device
) -> list[SimulatedRank]:
    """Run `work` once on each rank, to its end.

    Raises:
        SpecError: if the ranks' collectives do not match, so that real ranks would hang.
    """
    threads = {
        coordinate: SimulatedRank(mesh, coordinate, work) for coordinate in coordinates_of(mesh)
    }
    try:
        for thread in threads.values():
            thread.start(device)
        while any(thread.request for thread in threads.values()):
            completed = [_try_collective(thread, threads) for thread in threads.values()]
            if not any(completed):
                raise SpecError("the ranks of its body make different collectives, and would hang")
    finally:
        for thread in threads.values():
            while thread.request:
                thread.resume(None)
    return list(threads.values())


def _try_collective(first: SimulatedRank, threads: dict[Coordinate, SimulatedRank]) -> bool:
    """Carry out the collective that `first` waits for, if all of its group wait for the same.

    It does nothing unless `first` is rank 0 of that group. Returns whether the collective ran.
    """
    if first.request is None:
        return False
    tensor, reduce_op, mesh_dim = first.request
    if first.coordinate[mesh_dim] > 0:
        return False

    before, after = first.coordinate[:mesh_dim], first.coordinate[mesh_dim + 1 :]
    group = [threads[(*before, i, *after)] for i in range(first.mesh[mesh_dim])]
    tensors = []
    for member in group:
        request = member.request
        if request is None or request.reduce_op != reduce_op or request.mesh_dim != mesh_dim:
            return False
        if request.tensor.shape != tensor.shape or request.tensor.dtype != tensor.dtype:
            return False
        tensors.append(request.tensor)

    result = reduce(tensors, reduce_op)
    for member in group:
        member.resume(result)
    return True
