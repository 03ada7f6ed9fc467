"""Give each op its kernel on the device, and count what a run reports.

The kernels are registered as the wheel registers its own. An op in `wheel_kernels.txt` gets one.
Any other is taken apart by torch, or else reaches the fallback, which on a chip copies its tensors
to the CPU.
"""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from ..._adapter import hooks, ops, registry
from ..._adapter.internals import below_autograd, has_kernel
from ..._notation.form import Kernel
from ...op_specs._chips import cpu_tensors_of
from .. import counters
from . import allocation, memory, missing_on_cpu, storage_ops, synchronizations
from .host_kernel import HostKernel
from .internals import CPU_KEYS, never_compiled

KEY = "PrivateUse1"
_COMPOSITE = "CompositeExplicitAutograd"
_SERVING_THE_CPU = ("CPU", _COMPOSITE, f"{_COMPOSITE}NonFunctional")

#: The wheel has kernels for these, but torch's composite ones must serve here: they return views,
#: change a shape, read no values, or concern the CPU's memory.
_LEFT_TO_TORCH = frozenset(
    {
        "_lazy_clone",
        "_pin_memory",
        "as_strided_",
        "is_pinned",
        "new_empty_strided",
        "ones_like",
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
        _aten.impl(name, never_compiled(kernel), KEY)
    for name, kernel in missing_on_cpu.DECOMPOSED.items():
        for key in (KEY, f"Autograd{KEY}"):
            _aten.impl(name, never_compiled(kernel), key)
    _aten.impl("_to_copy", _to_copy, KEY)
    _aten.impl("empty_like", _empty_like, KEY)
    special = {*storage_ops.SAME_AS_ON_CPU, *storage_ops.KERNELS, *missing_on_cpu.DECOMPOSED}
    special |= {*_LEFT_TO_TORCH, "_to_copy", "empty_like"}
    for name in wheel_kernels():
        qualified = f"aten::{name}"
        if name not in special and qualified in existing and not _is_taken_apart(qualified):
            _aten.impl(name, _made_on_first_call(name), KEY)
    _all_ops.fallback(_fallback, KEY)
    _all_ops.fallback(_raise_for_missing, f"Sparse{KEY}")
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
    """To read a thousand schemas would take a second in each process.

    The first call points the `partial` at the kernel. A Python wrapper would add a tenth to each.
    """

    @never_compiled
    def first_call(*args: object, **kwargs: object) -> object:
        kernel = never_compiled(_aten_kernel(find_aten_op(name)))
        forwarder.__setstate__((kernel, (), {}, None))  # type: ignore[attr-defined]
        return kernel(*args, **kwargs)

    forwarder = partial(first_call)
    return forwarder


_any_to_copy = _made_on_first_call("_to_copy")


@never_compiled
def _to_copy(tensor: Tensor, dtype: torch.dtype | None = None, **options: object) -> object:
    """Cast without the CPU kernel where we can, since its allocation would enter Python again."""
    if options or dtype is None or not (dtype.is_floating_point and tensor.is_contiguous()):
        return _any_to_copy(tensor, dtype=dtype, **options)
    result = allocation.empty_strided(tensor.shape, tensor.stride(), dtype)
    return memory.devices[tensor.device].adopt(result.copy_(memory.on_host(tensor)))


_torchs_empty_like = torch.library.get_kernel("aten::empty_like", "CPU").call_boxed


@never_compiled
def _empty_like(tensor: Tensor, pin_memory: bool | None = None, **options: object) -> Tensor:
    """Allocate at once where we can. torch's kernel serves every device, through `empty`."""
    if options or pin_memory or not tensor.is_contiguous():
        return _torchs_empty_like(CPU_KEYS, tensor, pin_memory=pin_memory, **options)
    result = allocation.empty_strided(tensor.shape, tensor.stride(), tensor.dtype)
    return memory.devices[tensor.device].adopt(result)


@never_compiled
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
    on_cpu = cpu_tensors_of(op.name().removeprefix("npu::"))
    kernel = HostKernel(
        op,
        run,
        cpu_arguments=[*on_cpu.arguments, *on_cpu.anywhere, *reads],
        cpu_results=on_cpu.results,
        keeps_requires_grad=True,
    ).function()
    if not on_cpu.arguments:
        return kernel

    def requiring_cpu_arguments(*args: object, **kwargs: object) -> object:
        arguments = ops.signature_of(op).name_arguments(args, kwargs)
        for name in on_cpu.arguments:
            if isinstance(tensor := arguments.get(name), Tensor) and not tensor.is_cpu:
                raise RuntimeError(f"{op.name()} takes '{name}' on the CPU. Pass {name}.cpu().")
        return kernel(*args, **kwargs)

    return requiring_cpu_arguments


def _aten_kernel(op: ops.Op) -> Kernel:
    run = missing_on_cpu.ON_CPU_TENSORS.get(op.name())
    runs_on_cpu = run is not None or any(ops.has_kernel(op, key) for key in _SERVING_THE_CPU)
    if not runs_on_cpu or op.name().startswith("aten::_to_sparse"):
        return lambda *args, **kwargs: _raise_for_missing(op)
    return synchronizations.counted(op, HostKernel(op, run).function())


def _raise_for_missing(op: ops.Op, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"npu_sharding's stand-in has no kernel for this call of {op.name()}. It has the ops that "
        "torch can run on dense CPU tensors."
    )
