import pytest
import torch

needs_stand_in_device = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="the stand-in device needs torch 2.12"
)


def only_with_full(*values, id=None):
    """Parameters that only `--full` runs. Others of the same test must cover its behaviour."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)
