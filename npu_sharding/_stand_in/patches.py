"""Every patch of torch that the stand-in makes, with its reason.

A patch replaces a Python attribute, or a kernel that an op already has. All else goes through
torch's means to add a backend. No patch is ever undone.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from .._adapter.internals import find, python_kernels
from .._notation.form import Kernel


class Patch(NamedTuple):
    """Replaces attributes.

    Attributes:
        owner: a module, or a class as `module:Class`.
        names: its attributes, between spaces.
        replace: gets each attribute as it is, or None, and returns what takes its place.
        reason: why torch cannot stay as it is.
    """

    owner: str
    names: str
    replace: Callable[[Any], object]
    reason: str

    def apply(self) -> None:
        owner = find(self.owner) if ":" in self.owner else importlib.import_module(self.owner)
        for name in self.names.split():
            setattr(owner, name, self.replace(getattr(owner, name, None)))


class KernelPatch(NamedTuple):
    """Replaces kernels.

    Attributes:
        ops: the ops' names, between spaces.
        keys: the dispatch keys, between spaces.
        replace: gets an op's name, and returns its kernel.
        reason: why the kernels cannot stay as they are.
        namespace: that of the ops.
        with_keyset: whether the kernel takes the call's dispatch keys first.
    """

    ops: str
    keys: str
    replace: Callable[[str], Kernel]
    reason: str
    namespace: str = "aten"
    with_keyset: bool = False

    def apply(self) -> None:
        for name in self.ops.split():
            kernel = self.replace(name)
            for key in self.keys.split():
                # torch.library refuses a second Python kernel for a key that it has noted here.
                python_kernels.discard(f"{self.namespace}/{name}/{key}")
                _library(self.namespace).impl(name, kernel, key, with_keyset=self.with_keyset)


@cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def apply(patches: Iterable[Patch | KernelPatch]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a replaced kernel, which is intended
        for patch in patches:
            patch.apply()


def _by(value: object) -> Callable[[Any], Any]:
    return lambda _: value


def for_strict_kernels(names: Iterable[str], kernel_of: Callable[[str], Kernel]) -> KernelPatch:
    """For `stand_in(chip)` and `check --chip`, with or without the device."""
    reason = "The fused ops' references take calls that a chip refuses."
    return KernelPatch(" ".join(names), "CPU CUDA", kernel_of, reason, namespace="npu")


def for_wheel_without_device() -> list[Patch]:
    """For `stand_in()` beside the real wheel, on a machine with no NPU."""
    patches = [
        Patch(
            "torch.utils.checkpoint:DefaultDeviceType",
            "_default_device_type",
            _by("cpu"),
            "The wheel makes `npu` the default device of activation checkpointing.",
        ),
        Patch(
            "torch.optim.optimizer",
            "_get_foreach_kernels_supported_devices",
            _by(lambda: ["cuda"]),
            "The wheel's version asks for the chip's model.",
        ),
    ]
    meta_kernels = "torch_npu.op_plugin.meta._meta_registrations"
    if hasattr(sys.modules.get(meta_kernels), "get_soc_version"):
        reason = "Attention's Meta kernel asks for the chip's model."
        patches.append(Patch(meta_kernels, "get_soc_version", _by(lambda: 0), reason))
    return patches


def for_device() -> list[Patch | KernelPatch]:
    """For `stand_in(device=True)`. Most make up for what a backend in Python cannot tell torch."""
    from .device import collectives, hccl, memory, npu_module, pinning, streams
    from .device import replacements as new

    always_zero = "In C++, a Python backend has one device, whose index is 0."
    no_allocator = "In C++, a Python backend has no allocator."
    from_wheel = "The wheel adds it."
    accelerator = {
        "getDeviceIndex": (memory.current_index, always_zero),
        "setDeviceIndex": (npu_module.set_device, always_zero),
        "exchangeDevice": (new.exchange_device, always_zero),
        "maybeExchangeDevice": (new.exchange_device, always_zero),
        "getStream": (streams.current_stream, always_zero),
        "setStream": (streams.set_stream, always_zero),
        "synchronizeDevice": (streams.synchronize, "A Python backend cannot synchronise."),
        "isAllocatorInitialized": (lambda: True, no_allocator),
        "getDeviceStats": (npu_module.memory_stats_as_nested_dict, no_allocator),
        "getMemoryInfo": (npu_module.mem_get_info, no_allocator),
        "resetPeakStats": (npu_module.reset_peak_memory_stats, no_allocator),
        "resetAccumulatedStats": (npu_module.ignore, no_allocator),
        "emptyCache": (npu_module.ignore, no_allocator),
        "emptyHostCache": (npu_module.ignore, no_allocator),
    }
    return [
        *(
            Patch("torch._C", f"_accelerator_{name}", _by(function), reason)
            for name, (function, reason) in accelerator.items()
        ),
        KernelPatch(
            "to.device to.dtype_layout",
            "CPU PrivateUse1 AutogradCPU AutogradPrivateUse1 AutogradMeta PythonTLSSnapshot",
            new.to_current_device,
            f'{always_zero} So `.to("npu")` would ignore the current device.',
        ),
        Patch(
            "torch.autograd:Variable",
            "_execution_engine",
            new.engine_on_calling_thread,
            f"{always_zero} Autograd has a thread for that device alone. And the error of a "
            "failed pass must be fetched from `device/guard.py`.",
        ),
        Patch("torch:UntypedStorage", "__new__", new.new_storage, no_allocator),
        Patch("torch:UntypedStorage", "resize_", new.resize_storage, no_allocator),
        KernelPatch(
            "empty.memory_format empty_strided _pin_memory is_pinned",
            "CPU",
            pinning.kernel_of,
            f"{no_allocator} Pinned memory would come from it.",
        ),
        Patch("torch", "Generator", new.generator_class, "A Python backend has no generators."),
        Patch("torch", "Event", new.event_class, "A Python backend's events cannot be waited for."),
        KernelPatch(
            "_has_compatible_shallow_copy_type",
            "PrivateUse1 AutogradPrivateUse1",
            _by(new.can_replace_data),
            "As with the wheel, `module.to` must keep its parameters, or tied weights would part.",
        ),
        *(
            Patch(
                f"torch._C._distributed_c10d:{collective}Options",
                "reduceOp",
                new.noting_premul_factor,
                "A kernel in Python is not told the factor of `PREMUL_SUM`.",
            )
            for collective in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter")
        ),
        KernelPatch(
            " ".join(collectives.OPS),
            "PrivateUse1",
            collectives.kernel_of,
            "torch's kernels would hand `npu` tensors to gloo, which takes only the CPU's.",
            namespace="c10d",
            with_keyset=True,
        ),
        Patch("torch.distributed", "is_hccl_available", _by(lambda: True), from_wheel),
        Patch("torch.distributed", "ProcessGroupHCCL", _by(hccl.ProcessGroupHCCL), from_wheel),
        Patch(
            "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator",
            "op_strategy_funcs",
            new.with_matmul_entries,
            "The wheel adds rules for `matmul`, and trainers wrap them at import.",
        ),
        Patch(
            "torch:_TorchCompileInductorWrapper",
            "__call__",
            new.inductor_or_aot_eager,
            "Inductor has no code generator for this device.",
        ),
    ]


def for_transfer_to_npu() -> list[Patch]:
    """For `from torch_npu.contrib import transfer_to_npu`, which runs CUDA code on an NPU."""
    from .device import transfer

    npu = sys.modules["torch_npu.npu"]
    takes_a_device = "It takes a device, which may be `cuda`."
    is_cudas = "It is CUDA's form of something that the NPU has."
    taking_a_device = {
        "torch": transfer.TORCH_FUNCTIONS,
        "torch:Tensor": "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to",
        "torch:autocast": "__init__",
        "torch.amp": "custom_bwd custom_fwd",
        "torch.amp:GradScaler": "__init__",
        "torch.distributed": "init_device_mesh",
        "torch.distributed:ProcessGroup": "_get_backend",
        "torch.distributed.device_mesh": "init_device_mesh",
        "torch.distributed.device_mesh:DeviceMesh": "__init__",
        "torch.distributed.pipelining:PipelineStage": "__init__",
        "torch.fft": "fftfreq rfftfreq",
        "torch.nn:Module": "to to_empty",
        "torch.nn.parallel:DistributedDataParallel": "__init__",
        "torch.utils._device:DeviceContext": "__init__",
    }
    return [
        *(
            Patch(owner, names, transfer.with_npu_for_cuda, takes_a_device)
            for owner, names in taking_a_device.items()
        ),
        Patch(
            "torch.utils._triton",
            "has_triton_package",
            _by(lambda: False),
            "The compiler would take the NPU for a GPU, and ask whether Triton supports it.",
        ),
        Patch("torch", "Generator", transfer.class_with_npu_for_cuda, takes_a_device),
        Patch(
            "torch.distributed",
            "init_process_group new_group",
            transfer.with_hccl_for_nccl,
            "It takes a backend, which may be `nccl`.",
        ),
        Patch("torch.distributed", "is_nccl_available", _by(lambda: True), is_cudas),
        Patch("torch:Tensor", "cuda", _by(transfer.move_to_npu), is_cudas),
        Patch("torch:Tensor", "is_cuda", _by(vars(torch.Tensor)["is_npu"]), is_cudas),
        *(
            Patch(f"torch.cuda{submodule}", name, _by(transfer.for_cuda(value)), is_cudas)
            for submodule, module in transfer.submodules(npu).items()
            for name, value in transfer.shared_members(submodule, module).items()
        ),
    ]
