"""What the installed torch_npu has: its ops' schemas, and its derivatives."""

from __future__ import annotations

import importlib
import importlib.util
import sys

import torch

from .._errors import SpecError
from .._notation.form import Kernel
from .._notation.signature import Arguments
from . import internals, ops
from .autograd import AutogradKernel

#: The dispatch key of autograd for NPU tensors.
AUTOGRAD = "AutogradPrivateUse1"


def load() -> bool:
    """Import torch_npu if it is installed, and return whether it is.

    That must come first: if one of its ops is already defined, importing it aborts the process.
    """
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        module = importlib.import_module("torch_npu")
    except Exception as error:  # it raises plain Exception too
        raise ImportError(
            f"torch_npu is installed but does not load ({error}). Set up CANN (source its "
            "set_env.sh), or start the program with `npu-sharding run -- COMMAND`, or uninstall "
            "torch_npu to work on the CPU references alone."
        ) from error
    return not hasattr(module, "_stand_in_settings")  # that of `npu-sharding run` has no ops


def wheel_is_imported() -> bool:
    module_spec = getattr(sys.modules.get("torch_npu._C"), "__spec__", None)
    return module_spec is not None and module_spec.origin != "stand-in"


def newer_arguments(op: ops.Op, schema: str) -> dict[str, object]:
    """Return the optional scalars that the op has and `schema` lacks, with their defaults.

    An older op may lack optional arguments. Any other difference raises `SpecError`.
    """
    installed, declared = ops.signature_of(op), ops.parse_signature(schema)
    newer = [p for p in installed.parameters.values() if p.name not in declared.parameters]
    lacking = [p for p in declared.parameters.values() if p.name not in installed.parameters]
    if (
        installed.returns != declared.returns
        or any(p.required for p in lacking)
        or any(p.required or p.kind.startswith("tensor") for p in newer)
    ):
        raise SpecError(f"Its schema is {ops.schema_text(op)}.")
    return {p.name: p.default for p in newer}


def has_same_parameters(op: ops.Op, schema: str) -> bool:
    installed, declared = ops.signature_of(op), ops.parse_signature(schema)
    return installed.parameters == declared.parameters


def autograd_kernel_of(op: ops.Op) -> Kernel | None:
    """Return the op's autograd kernel for NPU tensors. It takes a key set first."""
    if internals.get_kernel and ops.has_kernel(op, AUTOGRAD):
        return internals.get_kernel(op, AUTOGRAD).call_boxed
    return None


def prefer_vendor_derivative(op: ops.Op, vendor_kernel: Kernel, ours: AutogradKernel) -> Kernel:
    """Return an autograd kernel that uses torch_npu's derivative if it has one, and else ours.

    An op without a derivative has an autograd kernel too, so only a first call can tell.
    """
    vendor_has_one, ours.yields_to_vendor = None, True

    @internals.never_compiled
    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        nonlocal vendor_has_one
        if vendor_has_one is None:
            arguments = ops.signature_of(op).name_arguments(args, kwargs)
            vendor_has_one = ours.yields_to_vendor = _has_derivative(op, vendor_kernel, arguments)
        if vendor_has_one:
            return vendor_kernel(keys, *args, **kwargs)
        return ours.run(*args, **kwargs)

    return kernel


def _has_derivative(op: ops.Op, autograd_kernel: Kernel, arguments: Arguments) -> bool:
    """Call the kernel on meta tensors, and see whether its node is the 'not implemented' one."""
    signature = ops.signature_of(op)

    def to_meta(x: torch.Tensor) -> torch.Tensor:
        needs_grad = x.is_floating_point()
        return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=needs_grad)

    try:
        with ops.without_modes(), torch.inference_mode(False), torch.enable_grad():
            metas = signature.map_tensors(to_meta, signature.defaults | arguments)
            parameters = signature.parameters.values()
            args = [metas[p.name] for p in parameters if not p.keyword_only]
            kwargs = {p.name: metas[p.name] for p in parameters if p.keyword_only}
            result = autograd_kernel(torch.DispatchKeySet(torch.DispatchKey.Meta), *args, **kwargs)
    except Exception:
        return False
    first = signature.as_tuple(result)[0]
    node = (first[0] if isinstance(first, list) else first).grad_fn
    return node is not None and "NotImplemented" not in node.name()
