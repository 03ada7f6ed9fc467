"""What the installed torch_npu has: its ops' schemas, and its derivatives."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from .._errors import SpecError
from .._notation.signature import Arguments
from . import internals, ops

AUTOGRAD = "AutogradPrivateUse1"


def load() -> bool:
    """Import torch_npu where it is installed: to define one of its ops ahead of it aborts."""
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # it raises plain Exception too
        raise ImportError(
            f"torch_npu is installed but does not load ({error}). Set up CANN (source its "
            "set_env.sh), or uninstall torch_npu to work on the CPU references alone."
        ) from error
    return True


def newer_arguments(op: ops.Op, schema: str) -> dict[str, Any]:
    """Return the optional scalars that the op has and `schema` lacks, with their defaults.

    An older op may lack arguments at the end. Any other difference raises `SpecError`.
    """
    theirs, ours = ops.signature_of(op), ops.parse_signature(schema)
    newer = [p for p in theirs.parameters.values() if p.name not in ours.parameters]
    lacking = [
        p for p in ours.parameters.values() if p.required and p.name not in theirs.parameters
    ]
    if (
        lacking
        or theirs.returns != ours.returns
        or any(p.required or p.kind.startswith("tensor") for p in newer)
    ):
        raise SpecError(f"Its schema is {ops.schema_text(op)}.")
    return {p.name: p.default for p in newer}


def autograd_kernel_of(op: ops.Op) -> Callable[..., Any] | None:
    """Return the op's autograd kernel for NPU tensors. It takes a key set first."""
    if internals.get_kernel and ops.has_kernel(op, AUTOGRAD):
        return internals.get_kernel(op, AUTOGRAD).call_boxed
    return None


def theirs_if_real(
    op: ops.Op, theirs: Callable[..., Any], ours: Callable[..., Any]
) -> Callable[..., Any]:
    """Return an autograd kernel that settles at its first call whose derivative serves."""
    is_real = None

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_real
        if is_real is None:
            is_real = _differentiates(op, theirs, ops.signature_of(op).name_arguments(args, kwargs))
        return theirs(keys, *args, **kwargs) if is_real else ours(*args, **kwargs)

    return kernel


def _differentiates(op: ops.Op, formula: Callable[..., Any], arguments: Arguments) -> bool:
    """Tell a real formula from the kernel that raises 'not implemented', on meta tensors."""
    signature = ops.signature_of(op)

    def meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(
            x.shape, dtype=x.dtype, device="meta", requires_grad=x.is_floating_point()
        )

    try:
        with ops.without_modes(), torch.inference_mode(False), torch.enable_grad():
            metas = signature.map_tensors(meta, signature.defaults | arguments)
            by_name = {k: metas.pop(k) for k, p in signature.parameters.items() if p.keyword_only}
            positional = [metas[name] for name in signature.parameters if name in metas]
            result = formula(torch.DispatchKeySet(torch.DispatchKey.Meta), *positional, **by_name)
    except Exception:
        return False
    first = signature.as_tuple(result)[0]
    node = (first[0] if isinstance(first, list) else first).grad_fn
    return node is not None and "NotImplemented" not in node.name()
