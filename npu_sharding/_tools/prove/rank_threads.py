"""Run the ranks of a mesh in one process, and carry out their collectives.

Each rank has a thread, so that it can wait for a collective in the middle of a body. Only one
thread runs at a time, in an order that never varies, so the results are repeatable.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._errors import SpecError
from ..._planning.chunks import MeshShape
from ..._planning.neighbours import Hop, ShardOrder
from ..._planning.redistribution import Transfer, all_reduce_bytes
from ..._runtime.collectives import NoRealRanks
from .shards import Coordinate, coordinates_of, reduce

_WOULD_HANG = "the ranks of its body make different collectives, and would hang"


class _Request(NamedTuple):
    """A collective that a rank has called."""

    tensor: Tensor
    reduce_op: str  # "gather" for an all-gather, and "shift" for a hop
    mesh_dim: int
    send: Sequence[int] = ()  # as in a `Hop`

    def fits(self, other: _Request | None) -> bool:
        """Whether another rank's request is for the same collective."""
        if other is None or (other.reduce_op, other.mesh_dim) != (self.reduce_op, self.mesh_dim):
            return False
        first_dim = 1 if self.send else 0  # the ranks of a hop pass different numbers of rows
        has_same_shape = other.tensor.shape[first_dim:] == self.tensor.shape[first_dim:]
        return has_same_shape and other.tensor.dtype == self.tensor.dtype


class _Cancelled(BaseException):
    """Ends the thread of a rank whose collective will never finish.

    It is no `Exception`, so that a body's `except Exception` does not stop it.
    """


class SimulatedRank:
    """The thread of one rank, and the `Collectives` that the rank calls.

    Attributes:
        sent_bytes: what its collectives would have sent so far; of a hop, the busiest rank's.
        announced: the collectives of its body.
        request: the collective that it waits for. None once it has finished.
    """

    def __init__(
        self, mesh: MeshShape, coordinate: Coordinate, work: Callable[[SimulatedRank], None]
    ) -> None:
        self.mesh = mesh
        self.coordinate = coordinate
        self.sent_bytes = 0
        self.announced: list[Transfer] = []
        self.request: _Request | None = None
        self._work = work
        self._collective_result: Tensor | None = None
        self._error: BaseException | None = None
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)

    # These run on the rank's thread.

    def announce(self, transfer: Transfer) -> None:
        self.announced.append(transfer)

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        self.sent_bytes += all_reduce_bytes(tensor.nbytes, self.mesh[mesh_dim])
        return self._wait_for(_Request(tensor, op, mesh_dim))

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        self.sent_bytes += tensor.nbytes * (self.mesh[mesh_dim] - 1)
        return self._wait_for(_Request(tensor, "gather", mesh_dim))

    def shift(self, rows: Tensor, hop: Hop) -> Tensor:
        self.sent_bytes += hop.transfer("", rows).bytes
        arrived = self._wait_for(_Request(rows, "shift", hop.mesh_dim, hop.send))
        if len(arrived) != sum(hop.receive):
            raise SpecError(_WOULD_HANG)
        return arrived

    def group(self, order: ShardOrder) -> NoReturn:
        raise NoRealRanks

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
                raise SpecError(_WOULD_HANG)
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
    request, mesh_dim = first.request, first.request.mesh_dim
    if first.coordinate[mesh_dim] > 0:
        return False

    before, after = first.coordinate[:mesh_dim], first.coordinate[mesh_dim + 1 :]
    group = [threads[(*before, i, *after)] for i in range(first.mesh[mesh_dim])]
    requests = [m.request for m in group if m.request is not None and request.fits(m.request)]
    if len(requests) < len(group):
        return False

    if request.send:
        by_sender = [each.tensor.split(list(each.send)) for each in requests]
        results = [torch.cat(arriving) for arriving in zip(*by_sender, strict=True)]
    else:
        results = [reduce([each.tensor for each in requests], request.reduce_op)] * len(group)
    for member, result in zip(group, results, strict=True):
        member.resume(result)
    return True
