"""What the `hcom` of a kernel that communicates names: a process group, and dims of a mesh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ShardingError
from .._notation.signature import Arguments, is_8_bit_float
from . import internals

if TYPE_CHECKING:
    from .._notation.pattern import Collective


class Communicator(Protocol):
    """The ranks that a fused kernel reaches, for its reference. Rows are along dim 0.

    Attributes:
        size: the number of ranks.
        rank: this process's place among them.
    """

    size: int
    rank: int

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return the rows of all ranks, in the order of the ranks."""

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """Return this rank's equal part of the sum over the ranks."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks."""

    def all_to_all(self, rows: Tensor, receive: Sequence[int], send: Sequence[int]) -> Tensor:
        """Exchange rows. `receive` and `send` count them for each rank."""


class _Alone:
    """One rank. With it, the op on whole tensors gives what it must give on DTensors."""

    size, rank = 1, 0

    def all_gather(self, rows: Tensor) -> Tensor:
        return rows.clone()

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        return rows.clone()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def all_to_all(self, rows: Tensor, receive: Sequence[int], send: Sequence[int]) -> Tensor:
        return rows.clone()


class _OnProcessGroup:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)

    def all_gather(self, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(self.size)]
        dist.all_gather([_sendable(part) for part in parts], _sendable(rows), self.group)
        return torch.cat(parts)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        return internals.wait(internals.reduce_scatter(rows.contiguous(), "sum", 0, self.group))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def all_to_all(self, rows: Tensor, receive: Sequence[int], send: Sequence[int]) -> Tensor:
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(
            _sendable(received), _sendable(rows), list(receive), list(send), self.group
        )
        return received


def _sendable(tensor: Tensor) -> Tensor:
    return (tensor.view(torch.uint8) if is_8_bit_float(tensor.dtype) else tensor).contiguous()


ALONE: Communicator = _Alone()
_replacement: ContextVar[Communicator | None] = ContextVar("communicator", default=None)


@contextmanager
def replaced(replacement: Communicator) -> Iterator[None]:
    """For a while, every name stands for this communicator, whatever its size."""
    token = _replacement.set(replacement)
    try:
        yield
    finally:
        _replacement.reset(token)


def communicator(hcom: str, world_size: int | None = None) -> Communicator:
    """Return the ranks that a kernel reaches by the name `hcom`. It is for that op's reference.

    Args:
        hcom: what `get_hccl_comm_name` returns; or, on any backend, a process group's `group_name`.
        world_size: how many ranks the call says that there are.

    Raises:
        ValueError: if this rank is in no group of that name, or the group has another size.
    """
    return _replacement.get() or _OnProcessGroup(_group_named(hcom, world_size))


def _group_named(hcom: str, world_size: int | None) -> dist.ProcessGroup:
    group = next((g for g in internals.process_groups() if hcom and hcom in _names_of(g)), None)
    if group is None:
        raise ValueError(
            f"this rank is in no process group with the communicator {hcom!r}. Pass what the "
            "group's get_hccl_comm_name returns, or without HCCL its group_name."
        )
    ranks = dist.get_world_size(group)
    if world_size not in (None, ranks):
        raise ValueError(
            f"the call is for {world_size} ranks, but the communicator {hcom!r} has {ranks}. Pass "
            "the size of its process group."
        )
    return group


def _names_of(group: dist.ProcessGroup) -> Iterator[str]:
    backend = internals.npu_backend(group)
    if backend is not None and hasattr(backend, "get_hccl_comm_name"):
        # To make a communicator is a collective. One that the call names has been made.
        yield backend.get_hccl_comm_name(dist.get_rank(), init_comm=False)
    yield group.group_name


def group_of(collective: Collective, arguments: Arguments) -> dist.ProcessGroup:
    try:
        return _group_named(arguments[collective.group], arguments.get(collective.size))
    except ValueError as error:
        raise ShardingError(str(error)) from None


def mesh_dims_of(collective: Collective, arguments: Arguments, mesh: DeviceMesh) -> tuple[int, ...]:
    """Return the mesh dims whose ranks, flattened, are those of the call's communicator."""
    size = arguments.get(collective.size)
    choices = [
        mesh_dims
        for count in range(1, mesh.ndim + 1)
        for mesh_dims in itertools.combinations(range(mesh.ndim), count)
    ]
    if (coordinate := mesh.get_coordinate()) is None:
        # This rank is in none of the mesh's groups. It runs no kernel, so any that fit will do.
        fitting = (dims for dims in choices if math.prod(map(mesh.size, dims)) == size)
        return next(fitting, choices[0])

    ranks = dist.get_process_group_ranks(group_of(collective, arguments))
    with internals.without_modes():
        for mesh_dims in choices:
            index = [slice(None) if i in mesh_dims else c for i, c in enumerate(coordinate)]
            if mesh.mesh[tuple(index)].flatten().tolist() == ranks:
                return mesh_dims
    raise ShardingError(
        f"'{collective.group}' names a communicator of the ranks {ranks}, which are no dim of "
        f"{mesh}. Pass that of mesh.get_group(dim)."
    )
