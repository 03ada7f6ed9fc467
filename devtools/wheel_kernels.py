"""Write the stand-in's table of the aten ops for which the torch_npu wheel has an NPU kernel.

Beside the wheel, `tests/vendor` fails if the table is stale, and renews it under
`EXPECTTEST_ACCEPT=1`.
"""

import torch

from devtools.processes import ROOT

FILE = ROOT / "npu_sharding" / "_stand_in" / "device" / "wheel_kernels.txt"


def ops_with_kernel(key: str) -> list[str]:
    """Return the ops of torch's own schemas that have a kernel of the wheel's for this key."""
    import torch_npu  # noqa: F401

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # The wheel also registers its own ops' kernels under `aten::`, where they have no schema.
    names = [name for name in names if has_kernel(name, key) and _has_schema(name)]
    return sorted(name.removeprefix("aten::") for name in names)


def _has_schema(name: str) -> bool:
    packet, _, overload = name.partition(".")
    return any(s.overload_name == overload for s in torch._C._jit_get_schemas_for_operator(packet))


def table() -> str:
    import torch_npu

    title = f"# The aten ops that have an NPU kernel in torch-npu {torch_npu.__version__}."
    return "\n".join([title, *ops_with_kernel("PrivateUse1"), ""])
