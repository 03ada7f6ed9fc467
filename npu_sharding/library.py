"""Adopt an op from torch_npu or define it, and give it a spec, a reference and a derivative.

Each attached function gets, by name, just the arguments that it asks for. Importing this module
imports torch_npu where it is installed. See docs/contributing.md.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from . import _api, _notation
from ._adapter import autograd, internals, ops, own_autograd, registry, vendor
from ._adapter.communicators import communicator
from ._adapter.helper_ops import helper_op
from ._adapter.safe_ops import add, transposable
from ._api import PatternLike
from ._errors import ShardingError, SpecError, suggest
from ._notation.backward import backward_spec, gradients_in
from ._notation.form import Condition, Kernel, When
from ._notation.signature import Arguments, Signature, call_by_name, parameters_of
from ._notation.spec import Samples, Spec

if TYPE_CHECKING:
    from ._notation.binding import ShapeBinding
    from ._notation.cases import Amendment
    from ._notation.outputs import OutputDtype

__all__ = ["Operator", "add", "communicator", "declare", "helper_op", "transposable"]

F = TypeVar("F", bound=Kernel)

_HAS_VENDOR = vendor.load()
_library = torch.library.Library("npu", "FRAGMENT")


class Operator:
    """An op in `torch.ops.npu`, as `declare` returns it. To call this object calls the op.

    Attributes:
        name: its name in `torch.ops.npu`, with the overload if it has one.
        schema: as it was declared.
        outputs: the name of each of its returns.
        op: the overload; None if the installed torch_npu lacks it. Then nothing is attached.
        is_ours: whether this package has defined it, since torch_npu is not installed.
        reference_kernel: the CPU kernel, once `formula` or `reference` has attached one.
    """

    def __init__(self, schema: str, outputs: str, **dtypes: OutputDtype) -> None:
        self.schema, self.outputs = schema, outputs.split()
        self.name = schema.partition("(")[0]
        self.op = self._find_overload()
        self.is_ours = self.op is None and not _HAS_VENDOR
        self.reference_kernel: Kernel | None = None
        self._dtypes = {self.outputs.index(name): dtype for name, dtype in dtypes.items()}
        self._amendments: list[Amendment] = []
        self._samples: Samples | None = None
        self._spec: Spec | None = None
        self._fake: Kernel | None = None
        if self.is_ours:
            _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            self.op = self._find_overload()
        self._defaults = ops.signature_of(self.op).defaults if self.op else {}

    def _find_overload(self) -> Any:
        if not internals.is_op_name(f"npu::{self.name}"):  # a look-up that fails is slow
            return None
        name, _, overload = self.name.partition(".")
        return getattr(getattr(torch.ops.npu, name, None), overload or "default", None)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if self.op is None:
            raise NotImplementedError(f"the installed torch_npu has no {self.name}. Upgrade it.")
        if kwargs:  # a kernel passes on all that it gets, and the dispatcher is slow to read each
            default = self._defaults.get
            kwargs = {k: v for k, v in kwargs.items() if v is not default(k, ...)}
        return self.op(*args, **kwargs)

    # The spec

    def mutates(self, name: str) -> None:
        """Say that the op writes to a tensor that its schema does not mark. Call it before `spec`.

        Such a tensor is never redistributed, since the op would write to the copy.
        """
        if self._spec is not None:
            raise SpecError(f"npu::{self.name}: mutates() comes too late. Call it before spec().")
        if self.op is None:
            return
        tensors = ops.signature_of(self.op).tensors
        if name not in tensors:
            raise SpecError(f"npu::{self.name} has no tensor '{name}'. {suggest(name, tensors)}")
        ops.mark_mutated(self.op, name)

    def amend(self, when: When | None = None, **options: object) -> None:
        """Replace options of the spec, in the calls for which `when` holds. Call it before `spec`.

        It also reaches the spec that `backward=` derives for this op.
        """
        if self._spec is not None:
            raise SpecError(f"npu::{self.name}: amend() comes too late. Call it before spec().")
        _api.require_options(f"npu::{self.name}", options)
        self._amendments.append((when, options))

    def spec(self, pattern: PatternLike, **options: Any) -> None:
        """As `npu_sharding.spec`, but one that does not fit torch_npu's schema only warns.

        An `Operator` as `backward=` also becomes the derivative, as by `differentiate`.
        """
        backward, reference = options.pop("backward", None), options.pop("reference", None)
        backward_overload = None
        if backward is not None and not isinstance(backward, Operator):
            backward_overload = ops.overload_of(backward)
        spec = self._register(
            lambda signature: _api.make_spec(signature, pattern, **options),
            backward_overload,
            reference,
        )
        if spec and isinstance(backward, Operator) and backward.op:
            self.differentiate(backward)
            backward._register(lambda signature: backward_spec(spec, signature))

    def _register(
        self,
        make_spec: Callable[[Signature], Spec],
        backward: ops.Op | None = None,
        reference: Kernel | None = None,
    ) -> Spec | None:
        """Register a spec. Return it as it was written, without the guard for newer arguments."""
        if self.op is None:
            return None
        try:
            newer = {} if self.is_ours else vendor.newer_arguments(self.op, self.schema)
            spec = make_spec(ops.signature_of(self.op))
            samples = spec.samples or self._samples
            self._spec = spec = replace(spec, amendments=tuple(self._amendments), samples=samples)
            if not (self.is_ours or vendor.has_same_parameters(self.op, self.schema)):
                spec.validate()  # a built-in spec is tested with the schema that it declares
            if newer:
                self._spec = replace(spec, unless=_or_sets_newer_argument(spec.unless, newer))
            registry.declare(self.op, self._spec, backward, reference)
        except SpecError as error:
            self._spec = None
            if self.is_ours:
                raise
            message = f"npu_sharding skips {self.name}: its spec does not fit this torch_npu."
            warnings.warn(f"{message} {error}", stacklevel=3)
            return None
        self._update_entry()
        return spec

    def _schema_fits(self) -> bool:
        """Whether the installed torch_npu's schema is the declared one, or differs harmlessly."""
        try:
            if not self.is_ours:
                vendor.newer_arguments(self.op, self.schema)
        except SpecError:
            return False
        return True

    def _update_entry(self) -> None:
        if entry := registry.entries.get(self.op):
            entry.schema = self.schema
            entry.reference = self.reference_kernel or entry.reference

    # The kernels

    def _as_kernel(self, function: Kernel) -> Kernel:
        """Adapt a function that takes its arguments by name to the dispatcher's calls."""
        signature = ops.signature_of(self.op)

        @internals.never_compiled
        def kernel(*args: object, **kwargs: object) -> object:
            arguments = signature.defaults | signature.name_arguments(args, kwargs)
            try:
                with internals.without_autocast():
                    return call_by_name(function, arguments)
            except (ValueError, ShardingError) as error:
                problem = str(error).removeprefix(f"{signature.name}: ")
                raise ValueError(f"{signature.name}: {problem}") from None

        return kernel

    def reference(self, function: F) -> F:
        """Attach the kernel for CPU and CUDA tensors, where the op has none yet."""
        if self.op is not None:
            self.reference_kernel = self._as_kernel(function)
            self._update_entry()
            for key in ("CPU", "CUDA"):
                if not ops.has_kernel(self.op, key):
                    _library.impl(self.name, self.reference_kernel, key)
        return function

    def fake(self, function: F) -> F:
        """Attach the kernel that gives shapes and dtypes. torch_npu's own is never replaced."""
        if self.op is not None and self.is_ours and self._fake is None:
            # It is registered once, and looks up the function that was attached last.
            kernel = self._as_kernel(lambda **call: call_by_name(self._fake or function, call))
            internals.register_fake(self.op, kernel, _library)
        self._fake = function
        return function

    def formula(self, function: F) -> F:
        """Attach a reference that is just the maths. Call it after `spec`, which gives the rest.

        The arguments are first checked against `requires=` and the pattern. Each result is then
        rounded to its dtype and made contiguous. Unless one is attached, the fake kernel follows
        from the pattern too.
        """
        if (spec := self._spec) is None:
            return function
        signature = spec.signature

        def bind(call: Arguments) -> ShapeBinding:
            if (form := spec.case_for(call)) is None:
                raise NotImplementedError(f"no case of {self.name}'s spec covers this call.")
            return spec.bind(form, call)

        def reference(**call: object) -> object:
            if feature := spec.unless and call_by_name(spec.unless, call):
                raise NotImplementedError(f"the reference of {self.name} does not cover {feature}.")
            binding = bind(call)
            results = list(signature.as_tuple(call_by_name(function, call)))
            for slot in binding.expanded.outputs:
                if results[slot.key] is not None:
                    declared = self._dtypes.get(slot.key)
                    dtype = _notation.outputs.dtype_of(binding, slot, call, declared)
                    results[slot.key] = results[slot.key].to(dtype).contiguous()
            return signature.as_result(results)

        def fake(**call: object) -> object:
            return signature.as_result(
                _notation.outputs.empty_outputs(bind(call), call, self._dtypes)
            )

        self.reference(reference)
        self.fake(self._fake or fake)
        return function

    # The derivative

    def differentiate(self, backward: Operator, of: str = "", **given: str | None) -> None:
        """Attach a derivative that only passes arguments on to the op `backward`.

        Each argument of that op is this op's input or output of the same name, or else the
        gradient of an output. That op gets its samples from this op's.

        Args:
            backward: the backward op.
            of: the inputs whose gradients it returns. By default, the tensors in order.
            given: for an argument of `backward`, another source, or None to leave it out.
        """
        if self.op is None or backward.op is None:
            return
        if not (self._schema_fits() and backward._schema_fits()):
            return
        forward_signature = ops.signature_of(self.op)
        backward_signature = ops.signature_of(backward.op)
        gradients = gradients_in(
            backward_signature, [*forward_signature.tensors, *given], self.outputs
        )
        forward_names = [*forward_signature.parameters, *self.outputs]
        candidates = {
            **{name: name for name in backward_signature.parameters if name in forward_names},
            **{name: f"grad_{output}" for name, output in gradients.items()},
            **given,
        }
        # For each argument of the backward op, the name by which a derivative asks for it.
        sources = {
            name: source
            for name, source in candidates.items()
            if source and name in backward_signature.parameters
        }
        inputs = of.split() or forward_signature.tensors

        def derivative(**saved: object) -> Arguments:
            result = backward(**{name: saved[source] for name, source in sources.items()})
            return dict(zip(inputs, backward_signature.as_tuple(result), strict=False))

        def backward_samples() -> list[Arguments]:
            samples = []
            for call in self._run_samples():
                call |= {f"grad_{y}": torch.randn_like(call[y]) for y in gradients.values()}
                samples.append({name: call[source] for name, source in sources.items()})
            return samples

        # What a derivative asks for is read from its signature.
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(source, keyword_only) for source in set(sources.values())]
        derivative.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.derivative(derivative)
        backward._samples = backward_samples
        backward.no_derivative()

    def _run_samples(self) -> Iterator[Arguments]:
        """Yield the arguments and the outputs of each of this op's samples, by name."""
        if not (self._spec and self._spec.samples):
            return
        signature = ops.signature_of(self.op)
        for sample in self._spec.samples():
            args, kwargs = ((), sample) if isinstance(sample, dict) else (sample, {})
            call = signature.bind(args, kwargs)
            with torch.no_grad():
                result = (self.reference_kernel or self)(**call)
            yield call | dict(zip(self.outputs, signature.as_tuple(result), strict=True))

    def derivative(
        self,
        function: F,
        *,
        also_on_npu: bool = False,
        save_if: Mapping[str, Condition] | None = None,
    ) -> F:
        """Attach the derivative. Where torch_npu has one, that goes first.

        Args:
            function: it returns a dict from the names of inputs to their gradients. It may ask for
                inputs and outputs, which are then saved; for `NAME_info`, an input's `TensorInfo`;
                for `NAME_needs_grad`, whether this backward pass asks for an input's gradient; and
                for `grad_NAME`, an output's gradient or None. Other outputs have no gradient.
            also_on_npu: whether it serves NPU tensors too, in place of torch_npu's.
            save_if: for some of the saved tensors, a condition on the call. Where that is false,
                the tensor is not saved, and `function` gets None.
        """
        if self.op is not None:
            self._attach_derivative(function, also_on_npu=also_on_npu, save_if=save_if)
        return function

    def missing_derivative(self, function: F) -> F:
        """Attach a derivative for NPU tensors too, unless a newer torch_npu has one of its own."""
        if self.op is not None:
            self._attach_derivative(function, also_on_npu=True, prefers_vendor=True)
        return function

    def no_derivative(self) -> None:
        """Make a backward pass through this op raise, where torch would only warn."""

        def refuse() -> None:
            raise NotImplementedError(f"npu::{self.name} has no derivative. Detach its inputs.")

        self.derivative(refuse)

    def _attach_derivative(
        self,
        function: Kernel,
        also_on_npu: bool,
        prefers_vendor: bool = False,
        save_if: Mapping[str, Condition] | None = None,
    ) -> None:
        if not self._schema_fits():  # `spec` has warned of it
            return
        if save_if:
            self._check_save_if(function, save_if)
        keys = ["AutogradCPU", "AutogradCUDA", "AutogradMeta"]
        keys = [key for key in keys if not ops.has_kernel(self.op, key)]
        if also_on_npu or (self.is_ours and not ops.has_kernel(self.op, vendor.AUTOGRAD)):
            keys.append(vendor.AUTOGRAD)

        vendor_kernel = vendor.autograd_kernel_of(self.op)
        ours, with_keyset = None, False
        if vendor_kernel and not also_on_npu:
            kernel = autograd.guard_vendor_kernel(self.op, vendor_kernel, self.outputs, function)
            with_keyset = True
        else:
            ours = autograd.AutogradKernel(self.op, self.outputs, function, save_if)
            kernel = ours.run
            if vendor_kernel and prefers_vendor:
                kernel = vendor.prefer_vendor_derivative(self.op, vendor_kernel, ours)
                with_keyset = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the override, which is intended
            for key in keys:
                _library.impl(self.name, kernel, key, with_keyset=with_keyset)
                if ours:
                    own_autograd.note_registration(_library, self.op, key, ours)

    def _check_save_if(self, function: Kernel, save_if: Mapping[str, Condition]) -> None:
        tensors = [*ops.signature_of(self.op).tensors, *self.outputs]
        saved = [name for name in parameters_of(function) if name in tensors]
        for name in save_if:
            if name not in saved:
                raise SpecError(
                    f"npu::{self.name}: save_if= names '{name}', which is no tensor that the "
                    f"derivative asks for. {suggest(name, saved)}"
                )


def _or_sets_newer_argument(unless: Condition | None, newer: Mapping[str, object]) -> Condition:
    """Extend `unless=` by the arguments that the installed torch_npu has added to an op."""

    def uncovered(**call: object) -> object:
        """The call sets an argument that the spec was not written for, or its own unless= holds."""
        for name, default in newer.items():
            if call.get(name, default) != default:
                return f"'{name}'"
        return unless and call_by_name(unless, call)

    return uncovered


def declare(schema: str, outputs: str, **dtypes: OutputDtype) -> Operator:
    """Return the op with this schema: torch_npu's if that is installed, and else a new one.

    Args:
        schema: as torch_npu declares it, such as `"npu_square(Tensor input) -> Tensor"`.
        outputs: a name for each of its returns, between spaces.
        dtypes: the dtypes to which `formula` rounds, by output. By default an output has the dtype
            of the input that it is the gradient of, or else of the first input. Give a dtype,
            where `torch.float32` means at least that; or the name of an argument that has or is
            the dtype; or a function of the arguments.
    """
    return Operator(schema, outputs, **dtypes)
