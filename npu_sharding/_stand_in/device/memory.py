"""The devices and their memory.

An `npu` tensor is a real tensor of torch's PrivateUse1 backend, whose data lies in host memory.
DLPack turns it into a CPU tensor and back without a copy: we export the tensor, change the device
that the export names, and import it. The new tensor keeps the old one alive.
"""

from __future__ import annotations

import ctypes
import os
import weakref

import torch
from torch import Tensor, UntypedStorage

from .. import counters
from ..machine import settings
from .internals import from_dlpack, set_conj, set_neg, swap_memory, to_dlpack

#: What a device says that it has. Nothing enforces it.
TOTAL_BYTES = 64 * 2**30

_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12

# Each op changes several exports, and a call of `PyCapsule_GetPointer` through ctypes would cost it
# a fifth of its time. So we read the capsule. Each of these pointers holds the offset of a field,
# and so `pointer[address // 8]` is that field of the struct at `address`.
_WORDS = ctypes.POINTER(ctypes.c_int64)
#: A capsule has the address of its `DLTensor` right after the header of all Python objects.
_exports = ctypes.cast(object.__basicsize__, _WORDS)
#: A `DLTensor` starts with the address of its data. Then come the device's type and index.
_device_fields = ctypes.cast(8, _WORDS)


def _require_known_capsules() -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
    get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsule = to_dlpack(torch.empty(0, device="cpu"))
    if _exports[id(capsule) // 8] != get_pointer(capsule, b"dltensor"):
        raise RuntimeError(
            "npu_sharding gives no stand-in device: it does not know the layout of this Python's "
            "capsules. Use a 64-bit CPython."
        )


_require_known_capsules()


def _device_field(device_type: int, index: int) -> int:
    return ctypes.c_int64.from_buffer((ctypes.c_int32 * 2)(device_type, index)).value


_CPU_FIELD = _device_field(_DLPACK_CPU, 0)


class Device:
    """One `npu` device, which counts the bytes of its storages.

    Attributes:
        allocated: the bytes in use now.
        peak: the most that were in use since a program last reset it.
        has_emptied_a_storage: whether any device has resized one to 0 bytes.
    """

    has_emptied_a_storage = False

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("npu", index)
        self.allocated = self.peak = self._peak_of_process = 0
        self._field = _device_field(_DLPACK_EXTENSION, index)
        # torch keeps a storage's Python object alive for as long as the storage.
        self._sizes: dict[weakref.ref[UntypedStorage], int] = {}
        self._on_free = self._free  # bound once

    def adopt(self, host: Tensor) -> Tensor:
        """Return a tensor on this device that takes over a new CPU tensor's memory."""
        if host.is_conj():  # DLPack would drop that
            host = host.resolve_conj()
        capsule = to_dlpack(host)
        _device_fields[_exports[id(capsule) // 8] // 8] = self._field
        tensor = from_dlpack(capsule)
        storage = tensor.untyped_storage()
        self._sizes[weakref.ref(storage, self._on_free)] = size = storage.nbytes()
        self.allocated += size
        if self.allocated > self.peak:
            self._record_peak()
        return tensor

    def new_storage(self, size: int) -> UntypedStorage:
        return self.adopt(torch.empty(size, dtype=torch.uint8, device="cpu")).untyped_storage()

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """Give a storage new memory, with the old contents as far as they fit."""
        if size == storage.nbytes():
            return
        if size == 0:
            Device.has_emptied_a_storage = True
        new, old = self.new_storage(size), self.new_storage(0)
        ctypes.memmove(new.data_ptr(), storage.data_ptr(), min(size, storage.nbytes()))
        # torch swaps the memory of two storages only if one of them is empty.
        swap_memory(storage, old)
        swap_memory(storage, new)
        if (key := weakref.ref(storage)) in self._sizes:
            self._sizes[weakref.ref(old)] = self._sizes[key]
            self._sizes[weakref.ref(new)] = 0
            self._sizes[key] = size

    def _free(self, key: weakref.ref[UntypedStorage]) -> None:
        self.allocated -= self._sizes.pop(key)

    def _record_peak(self) -> None:
        self.peak = self.allocated
        if self.peak > self._peak_of_process:
            self._peak_of_process = self.peak
            counters.put(counters.PEAK_MEMORY, str(self.index), self.peak)


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor on the memory of an `npu` tensor."""
    # A kernel would crash on such a tensor. To look costs a twentieth of a tiny op's time.
    if Device.has_emptied_a_storage and not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(
            f"an npu tensor of shape {list(tensor.shape)} has no memory: its storage was resized "
            "to 0, as FSDP does with a parameter outside its module's forward and backward."
        )
    capsule = to_dlpack(tensor)
    _device_fields[_exports[id(capsule) // 8] // 8] = _CPU_FIELD
    return from_dlpack(capsule)


def on_host_with_flags(tensor: Tensor) -> Tensor:
    """As `on_host`, for a tensor that may be a lazy conjugate or negative, which DLPack drops."""
    host = on_host(tensor)
    set_conj(host, tensor.is_conj())
    set_neg(host, tensor.is_neg())
    return host


#: Each device that has been used, by its `torch.device` with an index.
devices: dict[torch.device, Device] = {}
_current_index = 0


def device_count() -> int:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if not visible:
        return settings.devices
    return min(settings.devices, len(visible.strip(",").split(",")))


def current_index() -> int:
    return _current_index


def set_current(device: torch.device | str | int | None) -> None:
    global _current_index
    _current_index = device_of(device).index


def device_of(device: torch.device | str | int | None = None) -> Device:
    """Return the device with this name or index. Without an index, that is the current one."""
    if isinstance(device, int):
        device = torch.device("npu", device)
    device = torch.device("npu" if device is None else device)
    if device.type != "npu":
        raise ValueError(f"Expected an npu device, but got: {device}")
    if device.index is None:
        device = torch.device("npu", _current_index)
    if device not in devices:
        if device.index >= device_count():
            raise RuntimeError(
                f"{device} does not exist: this machine has {device_count()} npu devices. "
                "`npu-sharding run --devices N` gives it more."
            )
        devices[device] = Device(device.index)
    return devices[device]
