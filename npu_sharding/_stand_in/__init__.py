"""Run a trainer's NPU code on a machine with no NPU. See docs/chips.md."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import NoReturn

import torch
import torch.utils.checkpoint

from ..op_specs._chips import CHIPS, limits_of
from .strict import built_in_ops, reason_to_skip, set_wrappers, strict_wrappers, wrapped_kernels

__all__ = ["CHIPS", "limits_of", "reason_to_skip", "stand_in", "strict_wrappers", "wrapped_kernels"]


def stand_in(chip: str | None = None) -> None:
    """Let code that was written for an Ascend NPU run on the CPU. Call it first, in each process.

    Without the torch_npu wheel, `import torch_npu` then gives a module of this package's ops.
    With the wheel but no NPU, optimizers, checkpointing and compiled attention then work.

    Args:
        chip: "A2", "A3" or "950" makes the CPU and CUDA kernels as strict as that chip: they
            refuse what it refuses, and give NaN where it writes nothing. The last call decides.
    """
    if chip is not None and chip not in CHIPS:
        raise ValueError(f"chip={chip!r} is unknown. Pass {', '.join(map(repr, CHIPS))} or None.")
    if "torch_npu" not in sys.modules:  # importing npu_sharding has imported a real one
        _add_torch_npu_module()
    elif "torch_npu._C" in sys.modules and not sys.modules["torch_npu"].npu.is_available():
        _patch_wheel_for_no_device()
    set_wrappers(strict_wrappers(chip) if chip else {})


def _add_torch_npu_module() -> None:
    """Make `import torch_npu` and `torch.npu` work, with our ops and no device."""
    npu = _add_module("torch_npu.npu", is_available=lambda: False, device_count=lambda: 0)
    names = {name.partition(".")[0] for name in built_in_ops()}
    packets = {name: getattr(torch.ops.npu, name) for name in names}
    _add_module("torch_npu", npu=npu, __version__=torch.__version__.partition("+")[0], **packets)
    vars(torch).setdefault("npu", npu)


def _add_module(name: str, **members: object) -> ModuleType:
    def raise_for_missing(attribute: str) -> NoReturn:
        raise AttributeError(
            f"npu_sharding's stand-in has no {name}.{attribute}. It has the ops that "
            "`npu-sharding list` shows, and no device. The rest needs the torch_npu wheel."
        )

    spec = importlib.machinery.ModuleSpec(name, None, origin="stand-in", is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(members, __getattr__=raise_for_missing)
    sys.modules[name] = module
    return module


def _patch_wheel_for_no_device() -> None:
    """Keep the real torch_npu from asking for an NPU that is not there.

    It makes `npu` the default device of activation checkpointing. And it asks for the chip's model
    when an optimizer picks its foreach kernels, and in attention's Meta kernel.
    """
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("cpu")
    replacements = {
        ("torch.optim.optimizer", "_get_foreach_kernels_supported_devices"): lambda: ["cuda"],
        ("torch_npu.op_plugin.meta._meta_registrations", "get_soc_version"): lambda: 0,
    }
    for (module, name), replacement in replacements.items():
        if hasattr(sys.modules.get(module), name):
            setattr(sys.modules[module], name, replacement)
