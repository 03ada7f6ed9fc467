"""The `c10d` ops on `npu` tensors, which every collective of torch.distributed calls.

A collective has finished when its call returns; only sends and receives stay pending. All but the
all-reduce travel as one all-to-all of bytes, since gloo lacks fp8 and uneven sizes in the others.
The bytes that are counted are those that the usual algorithm would send.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from ..._adapter import ops
from ..._notation.form import Kernel
from ..._planning.redistribution import all_reduce_bytes
from .. import counters
from . import hccl, internals, memory
from .hccl import ProcessGroupHCCL

#: The name of each reduction, by the number that a kernel gets.
_REDUCE_OPS = {int(op): name for name, op in internals.REDUCE_OPS.items()}
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
#: HCCL reduces the first two as int32, and the CPU cannot add the third.
_REDUCED_IN = {torch.bool: torch.int32, torch.uint8: torch.int32, torch.uint64: torch.int64}
#: Its `factor` is that of the last `PREMUL_SUM` on this thread. A kernel gets only the op's number.
premul_sum = threading.local()


class _Call:
    """One collective on one rank. Its methods take `npu` tensors, and count what they send."""

    def __init__(self, name: str, backend: Any, reduce_op: Any) -> None:
        self.name, self.backend = name, backend
        self.rank, self.size = backend.rank(), backend.size()
        self.reduce_op = "SUM" if reduce_op is None else _REDUCE_OPS[reduce_op.op()]
        if self.reduce_op not in _COMBINE:
            raise RuntimeError(f"HCCL {name}: Cannot use ReduceOp.{self.reduce_op} with HCCL.")
        #: Gloo's last work, and the CPU tensor that it filled.
        self.work: Work | None = None
        self.buffer: Tensor | None = None

    def _on_host(self, tensor: Tensor, needs_contiguous: bool = True) -> Tensor:
        if tensor.device not in memory.devices:
            raise RuntimeError(f"HCCL {self.name}: a tensor is on {tensor.device}. Move it to npu.")
        hccl.require_movable(self.name, tensor)
        if needs_contiguous:
            hccl.require_contiguous(self.name, tensor)
        return memory.on_host(tensor)

    def _count(self, sent: float) -> None:
        counters.add(counters.COLLECTIVE_BYTES, self.name, round(sent))

    def _exchange(self, sends: Sequence[Tensor | None], receives: Sequence[Tensor | None]) -> None:
        """Send a CPU tensor to each rank, and fill one from each. None stands for nothing."""
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        pieces = [nothing if x is None else _as_bytes(x.contiguous()) for x in sends]
        sizes = [0 if x is None else x.nbytes for x in receives]
        if pieces[self.rank].nbytes != sizes[self.rank]:
            raise RuntimeError(
                f"HCCL {self.name}: rank {self.rank} sends itself {pieces[self.rank].nbytes} "
                f"bytes, and expects {sizes[self.rank]}. Check the tensors' sizes and dtypes."
            )
        self.buffer = nothing.new_empty(sum(sizes))
        sent = [piece.nbytes for piece in pieces]
        self.work = self.backend.alltoall_base(self.buffer, torch.cat(pieces), sizes, sent)
        self.work.wait()
        for tensor, piece in zip(receives, self.buffer.split(sizes), strict=True):
            if tensor is not None and tensor.numel():
                tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))
        self._count(sum(sent) - sent[self.rank])

    def _only_at(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if other == rank else None for other in range(self.size)]

    def _one_for_each_rank(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if len(tensors) != self.size:
            raise RuntimeError(f"HCCL {self.name} takes {self.size} tensors, one for each rank.")
        return [self._on_host(tensor, needs_contiguous=False) for tensor in tensors]

    def _equal_pieces(self, whole: Tensor, piece: Tensor) -> list[Tensor]:
        if whole.dtype != piece.dtype or whole.numel() != self.size * piece.numel():
            raise RuntimeError(
                f"HCCL {self.name}: one tensor must be {self.size} times the other, in one dtype. "
                f"Got {whole.dtype} {list(whole.shape)} and {piece.dtype} {list(piece.shape)}."
            )
        return list(_flat(self._on_host(whole)).view(self.size, piece.numel()))

    # Reductions

    def _term(self, host: Tensor) -> Tensor:
        hccl.require_reducible(self.name, host)
        if self.reduce_op == "PREMUL_SUM":
            if not host.is_floating_point():
                raise RuntimeError(f"HCCL {self.name}: PREMUL_SUM takes floats, not {host.dtype}.")
            return host * float(premul_sum.factor)
        return host.to(_REDUCED_IN.get(host.dtype, host.dtype), copy=True)

    def _store(self, host: Tensor, total: Tensor) -> None:
        if self.reduce_op == "AVG":
            total = total / self.size if total.is_floating_point() else total // self.size
        host.copy_(total)

    def _reduce_on_all_ranks(self, host: Tensor) -> Tensor:
        options = internals.AllreduceOptions()
        is_sum = _COMBINE[self.reduce_op] is torch.add
        options.reduceOp = internals.REDUCE_OPS["SUM" if is_sum else self.reduce_op]
        term = self._term(host)
        self.buffer = term.int() if term.dtype == torch.int16 else term  # gloo has no int16
        self.work = self.backend.allreduce([self.buffer], options)
        self.work.wait()
        return self.buffer

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        for host in map(self._on_host, tensors):
            self._store(host, self._reduce_on_all_ranks(host))
            self._count(all_reduce_bytes(host.nbytes, self.size))

    def reduce(self, tensor: Tensor, root: int) -> None:
        host = self._on_host(tensor)
        total = self._reduce_on_all_ranks(host)
        if self.rank == root:
            self._store(host, total)
        else:
            self._count(host.nbytes)

    def _reduce_scatter(self, output: Tensor, pieces: Sequence[Tensor]) -> None:
        terms = [self._term(piece) for piece in pieces]
        received = [torch.empty_like(terms[self.rank].contiguous()) for _ in terms]
        self._exchange(terms, received)
        self._store(output, reduce(_COMBINE[self.reduce_op], received).view(output.shape))

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor]) -> None:
        self._reduce_scatter(self._on_host(output), self._one_for_each_rank(inputs))

    def reduce_scatter_tensors(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for output, whole in zip(outputs, inputs, strict=True):
            self._reduce_scatter(_flat(self._on_host(output)), self._equal_pieces(whole, output))

    # Moves

    def broadcast(self, tensor: Tensor, root: int) -> None:
        host = _flat(self._on_host(tensor))
        sends = [host if self.rank == root else None] * self.size
        self._exchange(sends, self._only_at(root, host))

    def all_gather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        for received, tensor in zip(outputs, inputs, strict=True):
            self._exchange([self._on_host(tensor)] * self.size, self._one_for_each_rank(received))

    def all_gather_tensors(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for whole, tensor in zip(outputs, inputs, strict=True):
            sends = [_flat(self._on_host(tensor))] * self.size
            self._exchange(sends, self._equal_pieces(whole, tensor))

    def gather(self, outputs: Sequence[Sequence[Tensor]], tensor: Tensor, root: int) -> None:
        receives: Sequence[Tensor | None] = [None] * self.size
        if self.rank == root:
            receives = self._one_for_each_rank(outputs[0])
        self._exchange(self._only_at(root, self._on_host(tensor)), receives)

    def scatter(self, output: Tensor, inputs: Sequence[Sequence[Tensor]], root: int) -> None:
        sends: Sequence[Tensor | None] = [None] * self.size
        if self.rank == root:
            sends = self._one_for_each_rank(inputs[0])
        self._exchange(sends, self._only_at(root, self._on_host(output)))

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for tensor in (*outputs, *inputs):
            hccl.require_contiguous(self.name, tensor)
        self._exchange(self._one_for_each_rank(inputs), self._one_for_each_rank(outputs))

    def all_to_all_rows(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        self._exchange(self._split_rows(input, sent), self._split_rows(output, received))

    def _split_rows(self, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        rows = rows or [len(tensor) // self.size] * self.size
        if len(rows) != self.size or sum(rows) != len(tensor):
            raise RuntimeError(
                f"HCCL {self.name}: {len(tensor)} rows do not split into {list(rows)} for "
                f"{self.size} ranks."
            )
        return self._on_host(tensor).split(list(rows))

    def send(self, tensor: Tensor, peer: int, tag: int) -> None:
        self.work = self.backend.send([_as_bytes(self._on_host(tensor))], peer, tag)
        self._count(tensor.nbytes)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> None:
        self.work = self.backend.recv([_as_bytes(self._on_host(tensor))], peer, tag)


def _flat(dense: Tensor) -> Tensor:
    """View a tensor without gaps in the order of its memory, as HCCL does."""
    return dense.as_strided([math.prod(dense.shape)], [1])


def _as_bytes(dense: Tensor) -> Tensor:
    return _flat(dense).view(torch.uint8)


#: For each op, its name in the report, and what it does with its arguments other than the group
#: and the reduction.
_COLLECTIVES: dict[str, tuple[str, Callable[..., None]]] = {
    "allreduce_": ("all_reduce", lambda call, tensors, *_: call.all_reduce(tensors)),
    "allreduce_coalesced_": ("all_reduce", lambda call, tensors, *_: call.all_reduce(tensors)),
    "reduce_": ("reduce", lambda call, tensors, root, *_: call.reduce(tensors[0], root)),
    "reduce_scatter_": (
        "reduce_scatter",
        lambda call, outputs, inputs, *_: call.reduce_scatter(outputs[0], inputs[0]),
    ),
    "_reduce_scatter_base_": (
        "reduce_scatter",
        lambda call, output, input, *_: call.reduce_scatter_tensors([output], [input]),
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda call, outputs, inputs, *_: call.reduce_scatter_tensors(outputs, inputs),
    ),
    "broadcast_": ("broadcast", lambda call, tensors, root, *_: call.broadcast(tensors[0], root)),
    "allgather_": (
        "all_gather",
        lambda call, outputs, inputs, *_: call.all_gather(outputs, inputs),
    ),
    "_allgather_base_": (
        "all_gather",
        lambda call, output, input, *_: call.all_gather_tensors([output], [input]),
    ),
    "allgather_into_tensor_coalesced_": (
        "all_gather",
        lambda call, outputs, inputs, *_: call.all_gather_tensors(outputs, inputs),
    ),
    "gather_": (
        "gather",
        lambda call, outputs, inputs, root, *_: call.gather(outputs, inputs[0], root),
    ),
    "scatter_": (
        "scatter",
        lambda call, outputs, inputs, root, *_: call.scatter(outputs[0], inputs, root),
    ),
    "alltoall_": ("all_to_all", lambda call, outputs, inputs, *_: call.all_to_all(outputs, inputs)),
    "alltoall_base_": (
        "all_to_all",
        lambda call, output, input, received, sent, *_: call.all_to_all_rows(
            output, input, received, sent
        ),
    ),
    "send": ("send", lambda call, tensors, peer, tag: call.send(tensors[0], peer, tag)),
    "recv_": ("recv", lambda call, tensors, peer, tag: call.receive(tensors[0], peer, tag)),
}
#: torch_npu has no kernel for these.
_REFUSED = ("allgather_coalesced_", "recv_any_source_")
OPS = (*_COLLECTIVES, *_REFUSED)


@internals.never_compiled
def _kernel(op: ops.Op, torchs_kernel: Any, keys: torch.DispatchKeySet, *args: Any) -> object:
    signature = ops.signature_of(op)
    arguments = dict(zip(signature.parameters, args, strict=False))
    group = dist.ProcessGroup.unbox(arguments.pop("process_group"))
    backend = group._get_backend(torch.device("npu"))
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(backend, ProcessGroupHCCL):  # the `fake` backend takes `npu` tensors too
        return torchs_kernel.call_boxed(keys, *args)

    short_name = op.name().removeprefix("c10d::")
    if short_name in _REFUSED:
        raise RuntimeError(f"HCCL does not support {short_name.strip('_')}.")
    name, run = _COLLECTIVES[short_name]
    call = _Call(name, backend, arguments.pop("reduce_op", None))
    run(call, *arguments.values())
    assert call.work is not None
    written = args[0]
    while isinstance(written, list) and written:
        written = written[0]
    if call.buffer is not None and isinstance(written, Tensor):
        # The work's future holds this buffer, and callers such as DDP expect their tensor there.
        call.buffer.data = written
    return call.work.boxed() if len(signature.returns) == 1 else (args[0], call.work.boxed())


def kernel_of(name: str) -> Kernel:
    """Return the kernel of one of `OPS`. It takes the call's dispatch keys first."""
    op = getattr(torch.ops.c10d, name).default
    return partial(_kernel, op, torch.library.get_kernel(op, "PrivateUse1"))
