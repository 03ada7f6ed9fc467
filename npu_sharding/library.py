"""Adopt an op from torch_npu or define it, and give it a spec, a reference and a derivative.

Each attached function gets, by name, just the arguments that it asks for. Importing this module
imports torch_npu where it is installed. See docs/contributing.md.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from . import _api
from ._adapter import autograd, ops, registry, vendor
from ._adapter.safe_ops import add, transposable
from ._errors import ShardingError, SpecError, suggest
from ._notation.backward import backward_spec, gradients_in
from ._notation.binding import ShapeBinding
from ._notation.outputs import blank_outputs, dtype_of
from ._notation.signature import Arguments, call_by_name, parameters_of
from ._notation.spec import Spec

__all__ = ["Operator", "add", "declare", "transposable"]

F = TypeVar("F", bound=Callable[..., Any])

_HAS_VENDOR = vendor.load()
_library = torch.library.Library("npu", "FRAGMENT")


class Operator:
    """An op in `torch.ops.npu`. If the installed torch_npu lacks it, `op` is None."""

    def __init__(self, schema: str, outputs: str, **dtypes: Any) -> None:
        self.schema, self.outputs = schema, outputs.split()
        self.name = schema.partition("(")[0]
        self.op = self._find()
        self.is_ours = self.op is None and not _HAS_VENDOR
        self.reference_kernel: Callable[..., Any] | None = None
        self._dtypes = {self.outputs.index(name): dtype for name, dtype in dtypes.items()}
        self._amendments: list[tuple[Any, Mapping[str, Any]]] = []
        self._samples: Callable[[], list[Arguments]] | None = None
        self._spec: Spec | None = None
        self._fake: Callable[..., Any] | None = None
        if self.is_ours:
            _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            self.op = self._find()

    def _find(self) -> Any:
        name, _, overload = self.name.partition(".")
        return getattr(getattr(torch.ops.npu, name, None), overload or "default", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.op is None:
            raise NotImplementedError(f"the installed torch_npu has no {self.name}. Upgrade it.")
        return self.op(*args, **kwargs)

    def amend(self, when: Any = None, **options: Any) -> None:
        """Replace options of the spec that is yet to come, in the calls for which `when` holds."""
        if self._spec is not None:
            raise SpecError(f"npu::{self.name}: amend() comes too late. Call it before spec().")
        _api.require_options(f"npu::{self.name}", options)
        self._amendments.append((when, options))

    def spec(self, pattern: Any, **options: Any) -> None:
        """As `npu_sharding.spec`, but one that does not fit torch_npu's schema only warns.

        An `Operator` as `backward=` also becomes the derivative, as by `differentiate`.
        """
        backward, reference = options.pop("backward", None), options.pop("reference", None)
        is_operator = isinstance(backward, Operator)
        made = self._declare(
            lambda signature: _api.make_spec(signature, pattern, **options),
            None if is_operator or backward is None else ops.overload_of(backward),
            reference,
        )
        if made and is_operator and backward.op:
            self.differentiate(backward)
            backward._declare(lambda signature: backward_spec(made, signature))

    def _declare(
        self, make: Callable[[Any], Spec], backward: Any = None, reference: Any = None
    ) -> Spec | None:
        """Return the spec as it is for the schema that it was written for."""
        if self.op is None:
            return None
        try:
            newer = {} if self.is_ours else vendor.newer_arguments(self.op, self.schema)
            made = make(ops.signature_of(self.op))
            made = replace(
                made, amendments=tuple(self._amendments), samples=made.samples or self._samples
            )
            self._spec = replace(made, unless=_or_newer(made.unless, newer)) if newer else made
            registry.declare(self.op, self._spec, backward, reference)
        except SpecError as error:
            self._spec = None
            if self.is_ours:
                raise
            message = f"npu_sharding skips {self.name}: its spec does not fit this torch_npu."
            warnings.warn(f"{message} {error}", stacklevel=3)
            return None
        self._complete_record()
        return made

    def _fits(self) -> bool:
        try:
            if not self.is_ours:
                vendor.newer_arguments(self.op, self.schema)
        except SpecError:
            return False
        return True

    def _complete_record(self) -> None:
        if entry := registry.entries.get(self.op):
            entry.schema, entry.reference = self.schema, self.reference_kernel or entry.reference

    def _kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = ops.signature_of(self.op)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.defaults | signature.name_arguments(args, kwargs)
            try:
                with autograd.without_autocast():
                    return call_by_name(function, arguments)
            except (ValueError, ShardingError) as error:
                problem = str(error).removeprefix(f"{signature.name}: ")
                raise ValueError(f"{signature.name}: {problem}") from None

        return kernel

    def reference(self, function: F) -> F:
        """Attach the kernel for CPU and CUDA tensors, where the op has none yet."""
        if self.op is not None:
            self.reference_kernel = self._kernel(function)
            self._complete_record()
            for key in ("CPU", "CUDA"):
                if not ops.has_kernel(self.op, key):
                    _library.impl(self.name, self.reference_kernel, key)
        return function

    def fake(self, function: F) -> F:
        """Attach the kernel that gives shapes and dtypes. torch_npu's own is never replaced."""
        if self.op is not None and self.is_ours and self._fake is None:
            kernel = self._kernel(lambda **call: call_by_name(self._fake or function, call))
            torch.library.register_fake(self.op, kernel, lib=_library)
        self._fake = function
        return function

    def formula(self, function: F) -> F:
        """Attach a reference that is just the maths. Call it after `spec`, which gives the rest.

        The arguments are held against `requires=` and the pattern first, and each result is then
        rounded to its dtype and made contiguous. Unless one is attached, the fake kernel follows
        from the pattern too.
        """
        if (spec := self._spec) is None:
            return function
        signature = spec.signature

        def bound(call: Arguments) -> ShapeBinding:
            if (form := spec.case_for(call)) is None:
                raise NotImplementedError(f"no case of {self.name}'s spec covers this call.")
            return spec.bind(form, call)

        def reference(**call: Any) -> Any:
            if what := spec.unless and call_by_name(spec.unless, call):
                raise NotImplementedError(f"the reference of {self.name} does not cover {what}.")
            binding = bound(call)
            results = list(signature.as_tuple(call_by_name(function, call)))
            for slot in (s for s in binding.expanded.outputs if results[s.key] is not None):
                dtype = dtype_of(binding, slot, call, self._dtypes.get(slot.key))
                results[slot.key] = results[slot.key].to(dtype).contiguous()
            return signature.as_result(results)

        def fake(**call: Any) -> Any:
            return signature.as_result(blank_outputs(bound(call), call, self._dtypes))

        self.reference(reference)
        self.fake(self._fake or fake)
        return function

    def differentiate(self, backward: Operator, of: str = "", **given: str | None) -> None:
        """Attach a derivative that only passes arguments on to `backward`.

        Each argument of that op is the input or output of its name, or else an output's gradient.
        `given` names other sources; None leaves an argument out. Its results are the gradients of
        the inputs in `of`, by default the tensors in order. It gets its samples from this op's.
        """
        if self.op is None or backward.op is None or not (self._fits() and backward._fits()):
            return
        forward, second = ops.signature_of(self.op), ops.signature_of(backward.op)
        known = [*forward.parameters, *self.outputs]
        gradients = gradients_in(second, [*forward.tensors, *given], self.outputs)
        sources = {name: name for name in second.parameters if name in known}
        sources |= {name: f"grad_{output}" for name, output in gradients.items()}
        pairs = {**sources, **given}.items()
        wired = {name: source for name, source in pairs if source and name in second.parameters}
        inputs = of.split() or forward.tensors

        def derivative(**saved: Any) -> Any:
            grads = second.as_tuple(backward(**{name: saved[s] for name, s in wired.items()}))
            return dict(zip(inputs, grads, strict=False))

        def samples() -> list[Arguments]:
            calls = []
            for sample in self._spec.samples() if self._spec and self._spec.samples else ():
                call = (
                    forward.bind((), sample)
                    if isinstance(sample, dict)
                    else forward.bind(sample, {})
                )
                with torch.no_grad():
                    call |= zip(
                        self.outputs,
                        forward.as_tuple((self.reference_kernel or self)(**call)),
                        strict=True,
                    )
                call |= {f"grad_{y}": torch.randn_like(call[y]) for y in gradients.values()}
                calls.append({name: call[source] for name, source in wired.items()})
            return calls

        asked = [inspect.Parameter(s, inspect.Parameter.KEYWORD_ONLY) for s in set(wired.values())]
        derivative.__signature__ = inspect.Signature(asked)  # type: ignore[attr-defined]
        self.derivative(derivative)
        backward._samples = samples
        backward.no_derivative()

    def derivative(
        self,
        function: F,
        *,
        also_on_npu: bool = False,
        save_if: Mapping[str, Callable[..., bool]] | None = None,
    ) -> F:
        """Attach the derivative. Where torch_npu has a formula, that goes first.

        `function` may ask for inputs and outputs, which are then saved; for `NAME_info`, an
        input's `TensorInfo`; and for `grad_NAME`, an output's gradient or None. Other outputs
        have no gradient. It returns a dict from the names of inputs to their gradients.
        With `also_on_npu` it serves NPU tensors too. `save_if` maps the name of a tensor to a
        condition on the call. Where that is false, the tensor is not saved, and comes as None.
        """
        if self.op is not None:
            self._attach(function, also_on_npu, yields=False, save_if=save_if or {})
        return function

    def missing_derivative(self, function: F) -> F:
        """Attach a derivative for NPU tensors too, unless a newer torch_npu has one of its own."""
        if self.op is not None:
            self._attach(function, also_on_npu=True, yields=True, save_if={})
        return function

    def _attach(
        self,
        function: Callable[..., Any],
        also_on_npu: bool,
        yields: bool,
        save_if: Mapping[str, Callable[..., bool]],
    ) -> None:
        if not self._fits():  # `spec` has warned of it
            return
        asked = [name for name in parameters_of(function) if name in self._tensor_names()]
        for name in save_if.keys() - set(asked):
            raise SpecError(
                f"npu::{self.name}: save_if= names '{name}', which is no tensor that the "
                f"derivative asks for. {suggest(name, asked)}"
            )
        keys = ["AutogradCPU", "AutogradCUDA", "AutogradMeta"]
        keys = [key for key in keys if not ops.has_kernel(self.op, key)]
        theirs = vendor.autograd_kernel_of(self.op)
        if theirs and not also_on_npu:
            kernel, has_keys = autograd.borrow(self.op, theirs, self.outputs, function), True
        else:
            kernel, has_keys = autograd.make_kernel(self.op, self.outputs, function, save_if), False
            if theirs and yields:
                kernel, has_keys = vendor.theirs_if_real(self.op, theirs, kernel), True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the override, which is intended
            for key in keys + [vendor.AUTOGRAD] * also_on_npu:
                _library.impl(self.name, kernel, key, with_keyset=has_keys)

    def _tensor_names(self) -> list[str]:
        return [*ops.signature_of(self.op).tensors, *self.outputs]

    def no_derivative(self) -> None:
        """Make a backward pass through this op raise, where torch would warn and go on."""

        def refuse() -> None:
            raise NotImplementedError(f"npu::{self.name} has no derivative. Detach its inputs.")

        self.derivative(refuse)


def _or_newer(unless: Any, newer: Mapping[str, Any]) -> Callable[..., Any]:
    """A spec does not cover a call that sets an argument which it was not written for."""

    def uncovered(**call: Any) -> Any:
        changed = (
            f"'{name}'" for name, default in newer.items() if call.get(name, default) != default
        )
        return next(changed, None) or (unless and call_by_name(unless, call))

    return uncovered


def declare(schema: str, outputs: str, **dtypes: Any) -> Operator:
    """Return the op with this schema. `outputs` names its returns, between spaces.

    For `formula`, an output has the dtype of the input that it is the gradient of, or else of the
    first input. `dtypes` gives others, by output: a dtype, where `torch.float32` means at least
    that; the name of an argument that has or is the dtype; or a function of the arguments.
    """
    return Operator(schema, outputs, **dtypes)
