import pytest
import torch

from .device_kernels import CHIP

needs_stand_in_device = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the stand-in device needs torch 2.13"
)


def only_with_full(*values, id=None):
    """Parameters that only `--full` runs. Others of the same test must cover its behaviour."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)


def refused_on(chips, what):
    """Skip a test in a run on one of these chips, which refuse the call that it makes."""
    return pytest.mark.skipif(CHIP in chips.split(), reason=f"Ascend {CHIP} takes no {what}")
