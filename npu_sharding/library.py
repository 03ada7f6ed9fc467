"""Adopt an op from torch_npu or define it, and give it a reference, a fake kernel and a derivative.

Each attached function gets, by name, just the arguments that it asks for. Importing this module
imports torch_npu where it is installed: to define one of its ops ahead of it aborts the process.
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import _api
from ._adapter import autograd, internals, ops, registry
from ._errors import SpecError
from ._notation.signature import call_by_name

__all__ = ["Operator", "declare"]

F = TypeVar("F", bound=Callable[..., Any])
_DEVICE_AUTOGRAD = "AutogradPrivateUse1"


def _import_vendor() -> bool:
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


_HAS_VENDOR = _import_vendor()
_library = torch.library.Library("npu", "FRAGMENT")


class Operator:
    """An op in `torch.ops.npu`. If the installed torch_npu lacks it, `op` is None."""

    def __init__(self, schema: str, outputs: str) -> None:
        self.schema, self.outputs = schema, outputs.split()
        self.name = schema.partition("(")[0]
        self.op = self._find()
        self.is_ours = self.op is None and not _HAS_VENDOR
        self.reference_kernel: Callable[..., Any] | None = None
        if self.is_ours:
            _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            self.op = self._find()

    def _find(self) -> ops.Op | None:
        name, _, overload = self.name.partition(".")
        return getattr(getattr(torch.ops.npu, name, None), overload or "default", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.op is None:
            raise NotImplementedError(f"the installed torch_npu has no {self.name}. Upgrade it.")
        return self.op(*args, **kwargs)

    def spec(self, pattern: Any, **options: Any) -> None:
        """As `npu_sharding.spec`, but one that does not fit torch_npu's schema only warns."""
        try:
            if self.op is not None:
                self._require_fit(self.op)
                _api.spec(self.op, pattern, **options)
                self._complete_record()
        except SpecError as error:
            if self.is_ours:
                raise
            message = (
                f"npu_sharding skips {self.name}: its spec does not fit this torch_npu. {error}"
            )
            warnings.warn(message, stacklevel=2)

    def _complete_record(self) -> None:
        if entry := registry.entries.get(self.op):  # type: ignore[arg-type]
            entry.schema, entry.reference = self.schema, self.reference_kernel or entry.reference

    def _require_fit(self, op: ops.Op) -> None:
        """An older schema may lack arguments at the end, and a newer one may add optional ones."""
        if self.is_ours:
            return
        theirs, ours = ops.signature_of(op), ops.parse_signature(self.schema)
        unknown = [
            p.name
            for p in theirs.parameters.values()
            if p.name not in ours.parameters and (p.required or p.kind.startswith("tensor"))
        ]
        lacking = [
            p.name
            for p in ours.parameters.values()
            if p.required and p.name not in theirs.parameters
        ]
        if unknown or lacking or theirs.returns != ours.returns:
            raise SpecError(f"Its schema is {ops.schema_text(op)}.")

    def _kernel(self, op: ops.Op, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = ops.signature_of(op)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.defaults | signature.name_arguments(args, kwargs)
            try:
                with autograd.without_autocast():
                    return call_by_name(function, arguments)
            except ValueError as error:
                raise ValueError(f"{signature.name}: {error}") from None

        return kernel

    def reference(self, function: F) -> F:
        """Attach the kernel for CPU and CUDA tensors, where the op has none yet."""
        if self.op is not None:
            self.reference_kernel = self._kernel(self.op, function)
            self._complete_record()
            for key in ("CPU", "CUDA"):
                if not ops.has_kernel(self.op, key):
                    _library.impl(self.name, self.reference_kernel, key)
        return function

    def fake(self, function: F) -> F:
        """Attach the kernel that gives shapes and dtypes. torch_npu's own is never replaced."""
        if self.op is not None and self.is_ours:
            torch.library.register_fake(self.op, self._kernel(self.op, function), lib=_library)
        return function

    def derivative(self, function: F, *, also_on_npu: bool = False) -> F:
        """Attach the derivative. torch_npu's own formula goes first, unless `also_on_npu`.

        `function` may ask for inputs and outputs, which are then saved; for `NAME_info`, an
        input's `TensorInfo`; and for `grad_NAME`, an output's gradient or None. Other outputs
        have no gradient. It returns a dict from the names of inputs to their gradients.
        """
        if self.op is None:
            return function
        keys = ["AutogradCPU", "AutogradCUDA", "AutogradMeta"]
        keys = [key for key in keys if not ops.has_kernel(self.op, key)]
        if not also_on_npu and internals.get_kernel and ops.has_kernel(self.op, _DEVICE_AUTOGRAD):
            formula = internals.get_kernel(self.op, _DEVICE_AUTOGRAD).call_boxed
            for key in keys:
                _library.impl(self.name, formula, key, with_keyset=True)
            return function
        kernel = autograd.make_kernel(self.op, self.outputs, function)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the override, which is intended
            for key in keys + [_DEVICE_AUTOGRAD] * also_on_npu:
                _library.impl(self.name, kernel, key)
        return function

    def missing_derivative(self, function: F) -> F:
        """Attach a derivative that torch_npu lacks, for NPU tensors too."""
        return self.derivative(function, also_on_npu=True)

    def no_derivative(self) -> None:
        """Make a backward pass through this op raise, where torch would warn and go on."""

        def refuse() -> None:
            raise NotImplementedError(f"npu::{self.name} has no derivative. Detach its inputs.")

        self.derivative(refuse)


def declare(schema: str, outputs: str) -> Operator:
    """Return the op with this schema. `outputs` names its returns, between spaces."""
    return Operator(schema, outputs)
