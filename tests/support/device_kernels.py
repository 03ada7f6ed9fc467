"""Switch to kernels that are as strict as a chip's, or to faulty ones, for one `with` block."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from npu_sharding._adapter import communicators
from npu_sharding._stand_in.strict import (
    chip_at_hand,
    set_wrappers,
    strict_wrappers,
    wrapped_kernels,
)
from npu_sharding._tools.harness.ranks import default_device
from npu_sharding.op_specs import _chips

#: The chip of a run on NPUs, real or stand-in; None on any other device.
CHIP = chip_at_hand(None, default_device())
#: Runs each named op as `wrapper(reference, arguments by name)`.
replaced_kernels = wrapped_kernels


def chip_kernels(chip):
    """The kernels of `check --chip`, which raise for the manual's limits too."""
    return wrapped_kernels(strict_wrappers(chip))


@contextmanager
def stand_in_kernels(chip):
    """The kernels of `stand_in(chip)`, as in a new process, which has warned of no limit yet."""
    with wrapped_kernels({}), mock.patch.object(_chips, "_warned", set()):
        set_wrappers(strict_wrappers(chip) if chip else {})
        yield


def device_kernels(is_950=False, chip="A2"):
    """The kernels of the run's chip, or else of `chip`. `is_950` takes unpermute's from Ascend
    950, where they are stricter."""
    wrappers = strict_wrappers(CHIP or chip)
    if is_950:
        for name, wrapper in strict_wrappers("950").items():
            if "unpermute" in name:
                wrappers[name] = wrapper
    return wrapped_kernels(wrappers)


def two_equal_ranks():
    """The samples of ops that communicate are for two ranks. The other one has this one's data."""
    ranks = SimpleNamespace(
        size=2,
        all_gather=lambda rows: torch.cat((rows, rows)),
        reduce_scatter=lambda rows: 2 * rows[: len(rows) // 2],
        all_reduce=lambda tensor: 2 * tensor,
    )
    return communicators.replaced(ranks)
