"""`stand_in`, the one public name of this folder."""

from __future__ import annotations

import importlib
import sys

import torch

from .._adapter.vendor import wheel_is_imported
from . import machine, modules, patches
from .strict import set_wrappers, strict_wrappers


def stand_in(chip: str | None = None, device: bool = False) -> None:
    """Let code that was written for an Ascend NPU run on the CPU. Call it first, in each process.

    Without the torch_npu wheel, `import torch_npu` then gives a module of this package's ops.
    With the wheel but no NPU, optimizers, checkpointing and compiled attention then work.

    Args:
        chip: "A2", "A3" or "950" makes the CPU and CUDA kernels as strict as that chip: they
            refuse what it refuses, and give NaN where it writes nothing. The last call decides.
            Under `npu-sharding run`, None stands for that run's chip.
        device: also add an `npu` device on this machine's memory, with `torch.npu` and the `hccl`
            backend. It stays until the process ends. `npu-sharding run` does this for each
            process of a command.

    Raises:
        RuntimeError: for `device=True` beside an NPU or the wheel, or on a torch that is too old.
    """
    if chip is not None and chip not in machine.DEVICE_NAMES:
        known = ", ".join(map(repr, machine.DEVICE_NAMES))
        raise ValueError(f"chip={chip!r} is unknown. Pass {known} or None.")
    has_wheel = wheel_is_imported()
    if device:
        _add_device(has_wheel)
    elif "torch_npu" not in sys.modules:  # importing npu_sharding has imported a real one
        modules.add_torch_npu_without_device()
    elif has_wheel and not sys.modules["torch_npu"].npu.is_available():
        patches.apply(patches.for_wheel_without_device())
    machine.settings.chip = chip = chip or machine.settings.chip_of_run
    set_wrappers(strict_wrappers(chip) if chip else {})


def _add_device(has_wheel: bool) -> None:
    if reason := machine.reason_to_refuse(torch.__version__):
        raise RuntimeError(f"npu_sharding gives no stand-in device: {reason}")
    if has_wheel:
        raise RuntimeError(
            "npu_sharding gives no stand-in device: the torch_npu wheel is imported, and has taken "
            "the name `npu`. Start the program with `npu-sharding run -- COMMAND`, which hides "
            "the wheel."
        )
    # Its modules look up names that an older torch lacks.
    importlib.import_module(".device", __package__).install()


def start_in_run(chip: str, devices: int, folder: str) -> None:
    """Set up a process that `npu-sharding run` has started. It counts into `folder`."""
    machine.settings.chip_of_run = chip
    machine.settings.devices = devices
    machine.settings.folder = folder
    stand_in(chip, device=True)
