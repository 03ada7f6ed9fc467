"""Run the ranks of a mesh in turns, in one process, and carry out their collectives."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import SpecError
from ..._planning.chunks import MeshShape
from ..._planning.redistribution import all_reduce_bytes
from .shards import Rank, ranks_of, reduce


class _Request(NamedTuple):
    tensor: Tensor
    op: str
    m: int


class _Abandoned(BaseException):
    """Unwinds a rank whose peers will never come."""


class SimulatedRank:
    """One rank's `Collectives`. It has a thread, so that it can wait in the middle of a body."""

    def __init__(self, mesh: MeshShape, rank: Rank, work: Callable[[SimulatedRank], Any]) -> None:
        self.mesh, self.rank, self.work = mesh, rank, work
        self.sent = 0
        self.offer: _Request | None = None
        self.result: Any = None
        self._answer: Tensor | None = None
        self._error: BaseException | None = None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor:
        self.sent += all_reduce_bytes(tensor.nbytes, self.mesh[m])
        return self._wait(_Request(tensor, op, m))

    def all_gather(self, tensor: Tensor, m: int) -> Tensor:
        self.sent += tensor.nbytes * (self.mesh[m] - 1)
        return self._wait(_Request(tensor, "gather", m))

    def _wait(self, offer: _Request) -> Tensor:
        self.offer = offer
        self._paused.release()
        self._go.acquire()
        if self._answer is None:
            raise _Abandoned
        return self._answer.clone()

    def start(self, device: torch.device) -> None:
        def main(with_grad: bool) -> None:
            try:
                if device.index is not None and device.type != "cpu":
                    torch.get_device_module(device).set_device(device)
                with torch.set_grad_enabled(with_grad):
                    self.result = self.work(self)
            except BaseException as error:
                self._error = error
            self._paused.release()

        self._thread = threading.Thread(target=main, args=(torch.is_grad_enabled(),), daemon=True)
        self._thread.start()
        self._await_pause()

    def resume(self, answer: Tensor | None) -> None:
        """Let the rank run to its next collective, or to its end. None abandons a collective."""
        self.offer, self._answer = None, answer
        self._go.release()
        self._await_pause()

    def _await_pause(self) -> None:
        self._paused.acquire()
        if self.offer is None:
            self._thread.join()
        if self._error is not None and not isinstance(self._error, _Abandoned):
            raise self._error


def run_ranks(
    mesh: MeshShape, work: Callable[[SimulatedRank], Any], device: torch.device
) -> list[SimulatedRank]:
    """Run `work` once on each rank. Only one runs at a time, in an order that never varies."""
    peers = {rank: SimulatedRank(mesh, rank, work) for rank in ranks_of(mesh)}
    try:
        for peer in peers.values():
            peer.start(device)
        while any(peer.offer for peer in peers.values()):
            if not sum(_try_collective(peer, peers) for peer in peers.values()):
                raise SpecError("the ranks of its body make different collectives, and would hang")
    finally:
        for peer in peers.values():
            while peer.offer:
                peer.resume(None)
    return list(peers.values())


def _try_collective(peer: SimulatedRank, peers: dict[Rank, SimulatedRank]) -> bool:
    if peer.offer is None or peer.rank[peer.offer.m] > 0:
        return False
    first, op, m = peer.offer
    group = [peers[(*peer.rank[:m], i, *peer.rank[m + 1 :])] for i in range(peer.mesh[m])]
    tensors = [p.offer.tensor for p in group if p.offer and p.offer[1:] == (op, m)]
    if sum((t.shape, t.dtype) == (first.shape, first.dtype) for t in tensors) < len(group):
        return False
    answer = reduce(tensors, op)
    for member in group:
        member.resume(answer)
    return True
