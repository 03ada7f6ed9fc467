"""The kernels of the ops that allocate, or that work on a tensor's storage or shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from . import allocation, memory
from .internals import CPU_KEYS

aten = torch.ops.aten

#: DLPack would turn these into 8-bit integers.
_NARROW_INTEGERS = {
    getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)
}
#: Their CPU kernels never look at the data, and so serve `npu` tensors as they are.
SAME_AS_ON_CPU = (
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_.source_Tensor",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
)


def _set_storage_and_shape(
    tensor: Tensor,
    source: UntypedStorage,
    storage_offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> Tensor:
    storage = source.untyped()
    layout = torch.empty(size, device="meta") if not stride else None
    stride = stride if layout is None else layout.stride()
    if 0 not in size and storage.device == tensor.device:
        last = storage_offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        needed = (last + 1) * tensor.element_size()
        if needed > storage.nbytes():
            memory.devices[storage.device].resize(storage, needed)
    op = aten.set_.source_Storage_storage_offset
    return op.redispatch(CPU_KEYS, tensor, storage, storage_offset, size, stride)


def _set_storage(tensor: Tensor, source: UntypedStorage) -> Tensor:
    return _set_storage_and_shape(tensor, source, 0, [source.nbytes() // tensor.element_size()])


def _set_empty(tensor: Tensor) -> Tensor:
    return _set_storage(tensor, memory.devices[tensor.device].new_storage(0))


def _resize(
    tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> Tensor:
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    offset = int(tensor.storage_offset())
    return _set_storage_and_shape(tensor, tensor.untyped_storage(), offset, size, layout.stride())


def take_shape_and_values(tensor: Tensor, host: Tensor) -> None:
    """Make an `npu` tensor equal to a CPU tensor, which may have another shape."""
    if tensor.shape != host.shape:
        host = host.clone()  # it may lie in the memory that the next line replaces
        offset = int(tensor.storage_offset())
        _set_storage_and_shape(tensor, tensor.untyped_storage(), offset, host.shape, host.stride())
    memory.on_host(tensor).copy_(host)


def _allocating(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the device's kernel for one of the factories in `allocation.py`."""

    def kernel(
        *args: object,
        device: torch.device,
        layout: torch.layout | None = None,
        pin_memory: bool | None = None,
        **kwargs: object,
    ) -> Tensor:
        if pin_memory:
            raise RuntimeError("Only dense CPU tensors can be pinned. Drop pin_memory=True.")
        if kwargs.get("dtype") in _NARROW_INTEGERS:
            raise NotImplementedError(f"npu_sharding's stand-in has no {kwargs['dtype']} tensors.")
        found = memory.devices.get(device) or memory.device_of(device)
        return found.adopt(allocate(*args, **kwargs))

    return kernel


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """No stream runs later than its op's call, so the memory need not be held for one."""


KERNELS: dict[str, Callable[..., object]] = {
    # torch's own tensor of zeros has no memory, which DLPack cannot express.
    "_efficientzerotensor": _allocating(allocation.zeros),
    "empty.memory_format": _allocating(allocation.empty),
    "empty_strided": _allocating(allocation.empty_strided),
    "ones": _allocating(allocation.ones),
    "record_stream": _record_stream,
    "resize_": _resize,
    "set_": _set_empty,
    "set_.source_Storage": _set_storage,
    "set_.source_Storage_storage_offset": _set_storage_and_shape,
    "zeros": _allocating(allocation.zeros),
}
