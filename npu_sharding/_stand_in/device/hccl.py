"""The `hccl` backend: gloo under that name, with HCCL's limits. `collectives.py` runs it."""

from __future__ import annotations

import atexit
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import counters
from ..machine import settings
from ..modules import says_what_it_lacks
from . import internals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroupGloo

    BackendOptions = object
else:
    ProcessGroupGloo = dist.ProcessGroupGloo
    BackendOptions = internals.BackendOptions

_REDUCED = {
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
}
_REDUCED_ON_950 = {torch.uint64, torch.float64}
#: An all-reduce and a reduce cast these to int32 and back. A reduce-scatter does not.
_REDUCED_AS_INT32 = {torch.bool, torch.uint8}
_MOVED = {
    *_REDUCED,
    *_REDUCED_ON_950,
    *_REDUCED_AS_INT32,
    torch.uint16,
    torch.uint32,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
}
_MOVED_ON_950 = {torch.float8_e8m0fnu}


@says_what_it_lacks("ProcessGroupHCCL")
class ProcessGroupHCCL(ProcessGroupGloo):
    """One group's backend for `npu` tensors."""

    #: Otherwise torch would make subgroups by splitting, which gives plain gloo backends.
    supports_splitting = False

    @says_what_it_lacks("ProcessGroupHCCL.Options")
    class Options(BackendOptions):
        """They tune the real backend's speed, and are ignored here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__("hccl", timedelta(minutes=30))  # type: ignore[call-arg]
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, object] = {}

    group_name: str

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        """Return the name that fused ops take as `hcom`. It is the same on the group's ranks."""
        return self.group_name


#: By the group's name. torch holds only a backend's C++ part, and would lose its Python class.
_backends: dict[str, ProcessGroupHCCL] = {}


def _create_backend(group: Any, options: object) -> ProcessGroupHCCL:
    for name in _backends.keys() - {*internals.process_groups.pg_names.values()}:
        del _backends[name]  # its group was destroyed
    backend = ProcessGroupHCCL(group.store, group.group_rank, group.group_size, group.timeout)
    backend.group_name = group.group_id
    _backends[group.group_id] = backend
    counters.put(*counters.RANK, dist.get_rank() if dist.is_initialized() else group.group_rank)
    return backend


def register() -> None:
    dist.Backend.register_backend("hccl", _create_backend, extended_api=True, devices=["npu"])
    atexit.register(_backends.clear)


def require_movable(collective: str, tensor: Tensor) -> None:
    _require_dtype(collective, tensor, _MOVED, _MOVED_ON_950)


def require_reducible(collective: str, tensor: Tensor) -> None:
    as_int32 = set() if collective == "reduce_scatter" else _REDUCED_AS_INT32
    _require_dtype(collective, tensor, _REDUCED | as_int32, _REDUCED_ON_950)


def _require_dtype(
    collective: str, tensor: Tensor, everywhere: set[torch.dtype], on_950: set[torch.dtype]
) -> None:
    """With no chip named, what any chip takes is allowed."""
    taken = everywhere | on_950 if settings.chip in ("950", None) else everywhere
    if tensor.dtype not in taken:
        chip = f" on Ascend {settings.chip}" if settings.chip else ""
        names = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in taken))
        raise RuntimeError(
            f"HCCL {collective}: Unsupported data type {tensor.dtype}{chip}. It takes {names}."
        )


def require_contiguous(collective: str, tensor: Tensor) -> None:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats):
        raise RuntimeError(f"HCCL {collective}: Tensors must be contiguous. Call .contiguous().")
