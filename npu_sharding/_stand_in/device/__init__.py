"""An `npu` device on this machine's memory, in pure Python. docs/chips.md says what it can show."""

from __future__ import annotations

import sys
from functools import cache

from .. import modules, patches
from ..modules import HAS
from . import autocast, guard, hccl, internals, kernels, npu_module, sdpa


@cache
def install() -> None:
    """Add the device to torch, for the rest of the process."""
    internals.name_backend("npu")
    modules.add_torch_npu(HAS, _autoload=npu_module.ignore)
    vars(sys.modules["torch"]).pop("npu", None)  # from an earlier `stand_in()` with no device
    internals.set_up_backend("npu", npu_module.add_modules(), device_guard=guard.DeviceGuard())
    modules.add_module("torch_npu._C", HAS)
    modules.add_module(
        "torch_npu._C._distributed_c10d", HAS, ProcessGroupHCCL=hccl.ProcessGroupHCCL
    )
    modules.add_module("torch_npu.contrib", HAS)
    on_import = {"torch_npu.contrib.transfer_to_npu": _transfer_to_npu}
    sys.meta_path.append(modules.Finder(HAS, on_import))

    existing = frozenset(internals.all_op_names())
    kernels.register(existing)
    autocast.register(existing)
    sdpa.register()
    hccl.register()
    patches.apply(patches.for_device())


def _transfer_to_npu() -> None:
    # torch notes, by identity, which functions `with torch.device(...)` applies to.
    internals.device_constructors()
    patches.apply(patches.for_transfer_to_npu())
