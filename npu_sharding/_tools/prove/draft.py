"""`draft`: write a spec for an op or a function, from sample calls."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from torch import Tensor

from ... import _api
from ..._adapter import ops
from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.signature import Arguments, Kind, Signature, by_name
from ..._sharded import sharded, signature_of
from .draft_cases import assumption_about, assumptions_of, draft_cases, generalize_when, when_of
from .literals import literal, own_name
from .sample_call import OpUnderTest, seeded
from .samples import bind_sample


@dataclass(frozen=True, repr=False)
class Draft:
    """A spec that `draft` wrote, and that is not in force yet.

    `str` gives it as Python code, to review and paste, with its assumptions as comments.

    Attributes:
        op: the op's overload, or the function or method that was passed to `draft`.
        forms: the spec's cases. A call gets the first one whose `when` it meets.
        assumptions: what the samples could not show, and what the spec does not cover.
        samples: the sample calls, each a dict of all arguments by name.
        reference: the formula that was passed to `draft`, or None.
    """

    op: Callable[..., Any]
    forms: tuple[Form, ...]
    assumptions: tuple[str, ...]
    samples: tuple[Arguments, ...]
    reference: Callable[..., Any] | None = None

    def register(self) -> Callable[..., Any]:
        """Put the spec in force, with its samples and its reference.

        Returns:
            What to call with DTensors. For a function that is not under `sharded`, that is a new
            function, and the old one stays as it was. Otherwise it is `op`.
        """
        cases = list(self.forms)
        if _is_undecorated_function(self.op):
            return sharded(cases, samples=lambda: self.samples, reference=self.reference)(self.op)
        _api.spec(self.op, cases, samples=lambda: self.samples, reference=self.reference)
        return self.op

    def to_dict(self) -> dict[str, Any]:
        """Convert the draft to the data that `npu-sharding draft --json` prints.

        Returns:
            A dict with `code`, the text that `str` gives; `forms`, a dict for each case with its
            `pattern`, `split`, `linear`, `sizes` and `when`; and `assumptions`.
        """
        forms = []
        for form in self.forms:
            # JSON has no functions or classes, so those are given by name.
            when = {
                name: literal(value) if callable(value) else value
                for name, value in when_of(form).items()
            }
            forms.append(
                {
                    "pattern": form.pattern,
                    "split": form.split,
                    "linear": form.linear,
                    "sizes": form.sizes,
                    "when": when,
                }
            )
        return {"code": str(self), "forms": forms, "assumptions": self.assumptions}

    def __repr__(self) -> str:
        comments = [
            textwrap.fill(text, 96, initial_indent="# - ", subsequent_indent="#   ")
            for text in self.assumptions
        ]
        return "\n".join(["# A draft, to review.", *comments, self._code()])

    def _code(self) -> str:
        if len(self.forms) == 1:
            arguments = _form_arguments(self.forms[0])
        else:
            cases = [_call_code("npu_sharding.Form", _form_arguments(form)) for form in self.forms]
            arguments = [f"[\n{_one_per_line(cases)}]"]

        reference = self.reference
        if inspect.ismethod(reference):  # the code is for the class, not for one instance
            reference = reference.__func__
        reference_name = literal(reference) if reference else None
        if reference_name:
            arguments.append(f"reference={reference_name}")

        if isinstance(self.op, ops.Op):
            name = f"torch.ops.{self.op}"
        else:
            name = own_name(self.op) or self.op.__name__
        if _is_undecorated_function(self.op):
            return f"{name} = {_call_code('npu_sharding.sharded', arguments)}({name})"
        return _call_code("npu_sharding.spec", [name, *arguments])


def _form_arguments(form: Form) -> list[str]:
    """Return the code of a case's pattern, and of each of its options that is not empty."""
    options = {
        "split": form.split,
        "linear": list(form.linear),
        "sizes": form.sizes,
        "when": form.when,
    }
    keywords = [f"{name}={literal(value)}" for name, value in options.items() if value]
    return [f"{literal(form.pattern)}", *keywords]


def _call_code(function_name: str, arguments: Sequence[str]) -> str:
    return f"{function_name}(\n{_one_per_line(arguments)})"


def _one_per_line(items: Sequence[str]) -> str:
    return "".join(textwrap.indent(f"{item},\n", "    ") for item in items)


def draft(
    op: Callable[..., Any], /, *samples: object, reference: Callable[..., Any] | None = None
) -> Draft:
    """Find the rules that hold on sample calls, and write them as a spec.

    The rules are found by experiment in this process, and kept if they pass the tests that `check`
    gives a rule. Nothing is registered. Without a reference a draft rests on values alone, and can
    be wrong, so review it. See docs/draft.md.

    Args:
        op: an overload, a packet, what `custom_op` or `triton_op` returns, or any function or
            method that takes tensors.
        *samples: one or more calls on plain tensors, each a tuple of arguments, a dict by name or
            a single tensor. Keep them small, and give the dims different sizes of 4 or more. Each
            new combination of flags and optional tensors becomes a case of its own.
        reference: the op's formula in plain PyTorch. Each rule must then follow from it too.

    Returns:
        A `Draft`. Print it to get the code, or call its `register`.

    Raises:
        ShardingError: if there is no sample; if one has a DTensor or a meta tensor; if the op
            raises on one, draws random numbers or differs from its reference; or if no one pattern
            fits two samples that differ only in their tensors.
        SpecError: if `op` is neither an op nor a function, or if `reference` is not callable.
    """
    if not samples:
        raise ShardingError("draft needs a sample call. Write draft(op, (x, w)).")
    if reference is not None and not callable(reference):
        raise SpecError("reference= takes the op's formula, as a function.")

    with seeded():
        target, signature = _op_and_signature(op, samples)
        if inspect.ismethod(op):
            if not _is_undecorated_function(op):  # its spec is for the class, and takes `self`
                samples = tuple(_with_self(op.__self__, signature, call) for call in samples)
            elif inspect.isfunction(reference) and _takes_self(reference):
                reference = MethodType(reference, op.__self__)
        named_reference = by_name(signature, reference) if reference else None
        calls = tuple(bind_sample(signature, sample) for sample in samples)
        try:
            cases = draft_cases(OpUnderTest(target, signature, named_reference), calls)
        except ShardingError as error:
            raise ShardingError(f"{signature.name}: {error}") from error
        forms = generalize_when(cases)

    assumptions = list(assumptions_of(forms, cases))
    if inspect.ismethod(op):
        assumptions.append(assumption_about("self"))
    return Draft(
        op=op if inspect.isroutine(op) else target,
        forms=forms,
        assumptions=tuple(dict.fromkeys(assumptions)),
        samples=calls,
        reference=reference,
    )


def _is_undecorated_function(op: object) -> bool:
    """Whether it is a Python function or a method that is not under `sharded`."""
    return inspect.isroutine(op) and not hasattr(op, ops.FUNCTION)


def _takes_self(function: Callable[..., object]) -> bool:
    return "self" in inspect.signature(function).parameters


def _with_self(instance: object, signature: Signature, sample: object) -> object:
    """Put the object that a method is bound to in front of a sample's arguments."""
    if isinstance(sample, dict):
        first_parameter = next(iter(signature.parameters))
        return {first_parameter: instance} | sample
    if isinstance(sample, (tuple, list)):
        return (instance, *sample)
    return (instance, sample)


def _op_and_signature(
    op: Callable[..., object], samples: Sequence[object]
) -> tuple[Callable[..., object], Signature]:
    if _is_undecorated_function(op):
        signature = _infer_signature(op, samples)
        return ops.Function(op, signature), signature
    overload = ops.overload_of(op)
    return overload, ops.signature_of(overload)


def _infer_signature(function: Callable[..., object], samples: Sequence[object]) -> Signature:
    """Find out from the samples which of a function's arguments and results are tensors."""
    annotated = signature_of(function, "->")
    # The samples are bound as if nothing were annotated, since they overrule the annotations.
    untyped = {name: p._replace(kind="other") for name, p in annotated.parameters.items()}
    calls = [bind_sample(replace(annotated, parameters=untyped), sample) for sample in samples]
    parameters = {
        name: p._replace(kind=_kind_of([call[name] for call in calls], default=p.kind))
        for name, p in annotated.parameters.items()
    }
    signature = replace(annotated, parameters=parameters)

    OpUnderTest(function, signature).require_plain_tensors(calls[0])
    try:
        returned = function(**signature.map_tensors(lambda t: t.detach().clone(), calls[0]))
    except Exception as error:
        raise ShardingError(f"{signature.name} raises on the sample: {error}") from error
    outputs = returned if isinstance(returned, tuple) else (returned,)
    returns = tuple(_kind_of([output], default="tensor") for output in outputs)
    return replace(signature, returns=returns)


def _kind_of(values: Sequence[object], default: Kind) -> Kind:
    """Return the kind of the first value that is not None, or `default` if all are."""
    value = next((value for value in values if value is not None), None)
    if value is None:
        return default
    if isinstance(value, Tensor):
        return "tensor"
    if type(value) is int:
        return "int"
    if isinstance(value, (list, tuple)):
        item_kind = _kind_of(value, default="other")
        if item_kind == "tensor":
            return "tensors"
        if item_kind == "int":
            return "ints"
    return "other"
