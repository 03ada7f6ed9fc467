"""Give each op its kernel on the device, and count what a run reports.

The kernels are registered as the wheel registers its own. An op in `wheel_kernels.txt` gets one.
Any other is taken apart by torch, or else reaches the fallback, which on a chip copies its tensors
to the CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._adapter import hooks, ops, registry
from ..._adapter.internals import below_autograd, has_kernel
from .. import counters
from . import storage_ops
from .host_kernel import HostKernel

Kernel = Callable[..., object]
KEY = "PrivateUse1"
_COMPOSITE = "CompositeExplicitAutograd"

#: The wheel has kernels for these, but torch's composite ones must serve here: they return views,
#: change a shape, only allocate, or concern the CPU's memory.
_LEFT_TO_TORCH = frozenset(
    {
        "_lazy_clone",
        "_pin_memory",
        "as_strided_",
        "empty_like",
        "is_pinned",
        "new_empty_strided",
        "resize_as_",
        "squeeze",
        "squeeze.dim",
        "unsqueeze",
    }
)

_aten = torch.library.Library("aten", "IMPL")
_npu = torch.library.Library("npu", "IMPL")
_all_ops = torch.library.Library("_", "IMPL")


def wheel_kernels() -> list[str]:
    """Return the aten ops for which the wheel has an NPU kernel."""
    lines = Path(__file__).with_name("wheel_kernels.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def find_aten_op(name: str) -> ops.Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def register(existing: frozenset[str]) -> None:
    """Register all kernels. `existing` has the qualified name of each op that this torch has."""
    for name in storage_ops.SAME_AS_ON_CPU:
        cpu_kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        _aten.impl(name, cpu_kernel.call_boxed, KEY, with_keyset=True)
    for name, kernel in storage_ops.KERNELS.items():
        _aten.impl(name, kernel, KEY)
    special = {*storage_ops.SAME_AS_ON_CPU, *storage_ops.KERNELS, *_LEFT_TO_TORCH}
    for name in wheel_kernels():
        qualified = f"aten::{name}"
        if name not in special and qualified in existing and not _is_taken_apart(qualified):
            _aten.impl(name, _made_on_first_call(name), KEY)
    _all_ops.fallback(_fallback, KEY)
    for op in registry.entries:
        _count_if_composite(op)
    hooks.registration_hooks.append(_count_if_composite)


def _count_if_composite(op: ops.Op) -> None:
    """An op with one kernel for all devices, as from `custom_op`, never reaches the fallback."""
    if op.namespace == "npu" and ops.has_kernel(op, _COMPOSITE) and not ops.has_kernel(op, KEY):
        _npu.impl(op, partial(_fallback, op), KEY)


def _is_taken_apart(qualified_name: str) -> bool:
    """Whether autograd needs the op's parts. The wheel has derivatives of its own for such ops."""
    is_composite = has_kernel(qualified_name, "CompositeImplicitAutograd")
    return is_composite and not has_kernel(qualified_name, "CPU")


def _made_on_first_call(name: str) -> Kernel:
    """To read a thousand schemas would take a second in each process."""
    kernel: Kernel | None = None

    def first_call(*args: object, **kwargs: object) -> object:
        nonlocal kernel
        if kernel is None:
            kernel = _aten_kernel(find_aten_op(name))
        return kernel(*args, **kwargs)

    return first_call


def _fallback(op: ops.Op, *args: object, **kwargs: object) -> object:
    return _fallback_kernel(op)(*args, **kwargs)


@cache
def _fallback_kernel(op: ops.Op) -> Kernel:
    if op.namespace == "npu":
        return _counted(_npu_kernel(op), counters.OPS, op.name())
    return _counted(_aten_kernel(op), counters.CPU_FALLBACKS, op.name())


def _counted(kernel: Kernel, section: str, name: str) -> Kernel:
    def counted(*args: object, **kwargs: object) -> object:
        result = kernel(*args, **kwargs)
        counters.add(section, name)
        return result

    return counted


def _npu_kernel(op: ops.Op) -> Kernel:
    """Return the kernel of an `npu::` op: its CPU kernel, or else its spec's reference."""
    entry = registry.entries.get(op)

    def run(*args: object, **kwargs: object) -> object:
        with below_autograd():  # a strict kernel reads `requires_grad`, as a chip's does
            if ops.has_kernel(op, "CPU") or ops.has_kernel(op, _COMPOSITE):
                return op(*args, **kwargs)
            if (current := registry.entries.get(op)) and current.reference:
                return current.reference(*args, **kwargs)
        raise NotImplementedError(
            f"npu_sharding's stand-in has no kernel for {op.name()}. Give the op a reference."
        )

    reads = (entry.spec.reads or "").split() if entry else []
    is_v3 = op.name().endswith("_v3")
    return HostKernel(
        op,
        run,
        cpu_arguments=[*reads, *(("seed", "offset") if is_v3 else ())],
        cpu_results=(4, 5) if op.name().endswith("attention_v3") else (),
        keeps_requires_grad=True,
    ).function()


def _aten_kernel(op: ops.Op) -> Kernel:
    name = op.name()
    run = _CPU_KERNEL_LACKS.get(name)
    kernel = HostKernel(op, run).function()
    waits = _condition_to_wait(op)
    if waits is None:
        return kernel

    def counting_waits(*args: object, **kwargs: object) -> object:
        result = kernel(*args, **kwargs)
        if cause := waits(result, *args, **kwargs):
            counters.add(counters.SYNCHRONIZATIONS, cause)
        return result

    return counting_waits


# Host synchronisations. Each of these functions gets a call's result and arguments, and returns
# the cause if the host would have waited for the device.


def _condition_to_wait(op: ops.Op) -> Callable[..., str | None] | None:
    name = op.name().partition(".")[0]
    if name == "aten::copy_":
        return _copy_waits
    if name == "aten::_to_copy":
        return lambda result, source, non_blocking=False, **_: _copy_waits(
            result, result, source, non_blocking
        )
    if name in ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"):
        return _mask_waits
    if name == "aten::repeat_interleave":
        return lambda *_, output_size=None, **__: name if output_size is None else None
    if name == "aten::_local_scalar_dense":
        return lambda *_, **__: "item"
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
        return lambda *_, **__: name
    return None


def _copy_waits(
    result: Tensor, destination: Tensor, source: Tensor, non_blocking: bool = False
) -> str | None:
    if non_blocking or destination.is_cpu == source.is_cpu or not source.numel():
        return None
    return "copy to the host" if destination.is_cpu else "copy to the device"


def _mask_waits(
    result: Tensor, tensor: Tensor, indices: list[Tensor | None], *_: object, **__: object
) -> str | None:
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8) and not index.is_cpu:
            return "index by a mask"
    return None


# What a chip takes, and torch's CPU kernel does not.


def _histc(tensor: Tensor, *args: Any) -> Tensor:
    if tensor.is_floating_point():
        return torch.histc(tensor, *args)
    return torch.histc(tensor.double(), *args).to(tensor.dtype)


def _half_to_float(function: Callable[..., Tensor]) -> Kernel:
    def run(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return function(tensor.float() if half_to_float else tensor, dim)

    return run


def _with_out_dtype(function: Callable[..., Tensor]) -> Kernel:
    def run(*args: Any, **kwargs: object) -> Tensor:
        *tensors, out_dtype = args
        return function(*(tensor.to(out_dtype) for tensor in tensors), **kwargs)

    return run


_CPU_KERNEL_LACKS: dict[str, Kernel] = {
    "aten::_log_softmax": _half_to_float(torch.log_softmax),
    "aten::_softmax": _half_to_float(torch.softmax),
    "aten::addmm.dtype": _with_out_dtype(torch.addmm),
    "aten::baddbmm.dtype": _with_out_dtype(torch.baddbmm),
    "aten::bmm.dtype": _with_out_dtype(torch.bmm),
    "aten::histc": _histc,
    "aten::mm.dtype": _with_out_dtype(torch.mm),
}
