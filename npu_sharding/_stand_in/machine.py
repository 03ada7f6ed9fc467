"""The machine that we stand in for, and whether this one can. It does not import torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

#: For each chip, what `torch.npu.get_device_name` returns. The stand-in takes its chips from here,
#: since to import those of the ops' pages would import torch.
DEVICE_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9392", "950": "Ascend950DT_9582"}
#: For each chip, the model names that `npu-smi` and the data sheets give it.
_MODELS = {"A2": r"910B\d?C?", "A3": r"910C|91093\d*", "950": r"950\w*|91095\w*"}
DEFAULT_CHIP = "A2"
DEFAULT_DEVICES = 8
#: torch keeps a device's index in a signed byte.
MAX_DEVICES = 127
OLDEST_TORCH = (2, 13)
#: Ascend's driver makes a file here for each NPU.
DRIVER_FILES = Path("/dev")


@dataclass
class Settings:
    """What this process stands in for.

    Attributes:
        chip: whose limits hold; None for no limits.
        chip_of_run: the one that `npu-sharding run` named; None outside it.
        devices: how many `npu` devices there are.
        folder: where `npu-sharding run` collects the counts; None outside it.
    """

    chip: str | None = None
    chip_of_run: str | None = None
    devices: int = DEFAULT_DEVICES
    folder: str | None = None


settings = Settings()


def chip_name(text: str) -> str:
    """Return our name for a chip, such as `A2` for `Ascend 910B3`. argparse refuses any other."""
    name = re.sub(r"^(ASCEND|ATLAS)|[\s_-]", "", text.strip().upper())
    for chip, models in _MODELS.items():
        if re.fullmatch(models, name):
            return chip
    return name


def reason_to_refuse(torch_version: str) -> str | None:
    """Say why this machine, with that torch, gets no stand-in device."""
    if npus := sorted(DRIVER_FILES.glob("davinci[0-9]*")):
        return (
            f"this machine has a real NPU ({npus[0]}), and a run on the stand-in could pass for a "
            "run on it. Run the program as it is."
        )
    major, minor = (int(number) for number in re.findall(r"\d+", torch_version)[:2])
    if (major, minor) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return (
            f"torch {torch_version} is too old, since it cannot run FSDP2 and pipelines on a "
            f"device that is written in Python. Install torch {oldest} or later."
        )
    return None
