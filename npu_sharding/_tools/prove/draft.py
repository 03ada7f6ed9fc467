"""Write a spec from a bare op or function, and sample calls."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any, cast

from torch import Tensor

from ... import _api
from ..._adapter import ops
from ..._adapter.registry_entry import has_rule
from ..._errors import ShardingError, SpecError
from ..._notation.cases import holds
from ..._notation.form import Form
from ..._notation.signature import Arguments, Kind, Signature, by_name
from ..._sharded import sharded, signature_of
from .advice import linear_groups
from .all_rules import check_all_rules
from .draft_sizes import generalize_sizes, holds_on
from .draft_splits import find_splits, index_inputs
from .draft_when import irrelevant_numbers, unwritable_arguments, when_for
from .findings import Report
from .gradients import gradients_of
from .literals import literal, own_name
from .reference import check_against_reference
from .sample_call import OpUnderTest, Sample, seeded
from .samples import bound
from .trials import Trial

_UNGUARDED = "It assumes that the rules hold for every '{}', whose value when= cannot state."


@dataclass(frozen=True, repr=False)
class Draft:
    """A spec that is not in force yet. `str` gives it as Python, to review and paste."""

    op: Any
    forms: tuple[Form, ...]
    assumptions: tuple[str, ...]
    samples: tuple[Arguments, ...]
    reference: Callable[..., Any] | None = None

    def register(self) -> Any:
        """Put the spec in force. Returns the op, or for a function the one that takes DTensors."""
        options: Any = {"samples": lambda: self.samples, "reference": self.reference}
        if _is_bare(self.op):
            return sharded(list(self.forms), **options)(self.op)
        _api.spec(self.op, list(self.forms), **options)
        return self.op

    def __repr__(self) -> str:
        lines = [f"{word}," for word in _words(self.forms[0])]
        if len(self.forms) > 1:
            cases = [_call("npu_sharding.Form", _words(form)) + "," for form in self.forms]
            lines = ["[", *(textwrap.indent(case, "    ") for case in cases), "],"]
        if self.reference and (formula := literal(_unbound(self.reference))):
            lines.append(f"reference={formula},")
        if isinstance(self.op, ops.Op):
            name = f"torch.ops.{self.op}"
        else:  # a method has its class in front
            name = own_name(self.op) or self.op.__name__
        inner = textwrap.indent("\n".join([f"{name},"] * (not _is_bare(self.op)) + lines), "    ")
        code = f"npu_sharding.spec(\n{inner}\n)"
        if _is_bare(self.op):
            code = f"{name} = npu_sharding.sharded(\n{inner}\n)({name})"
        notes = [
            textwrap.fill(text, 96, initial_indent="# - ", subsequent_indent="#   ")
            for text in self.assumptions
        ]
        return "\n".join(["# A draft, to review.", *notes, code])

    def to_dict(self) -> dict[str, Any]:
        names = ("pattern", "split", "linear", "sizes", "when")
        forms = [{name: getattr(form, name) for name in names} for form in self.forms]
        for form in forms:  # JSON has no functions or classes
            form["when"] = {k: literal(v) if callable(v) else v for k, v in form["when"].items()}
        return {"code": str(self), "forms": forms, "assumptions": self.assumptions}


def _unbound(function: Any) -> Any:
    return function.__func__ if inspect.ismethod(function) else function


def _words(form: Form) -> list[str]:
    options = {
        "split": form.split,
        "linear": list(form.linear),
        "sizes": form.sizes,
        "when": form.when,
    }
    return [f"{literal(form.pattern)}", *(f"{k}={literal(v)}" for k, v in options.items() if v)]


def _call(name: str, words: Sequence[str]) -> str:
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), ")"])


def draft(op: Any, /, *samples: Any, reference: Callable[..., Any] | None = None) -> Draft:
    """Find the rules that hold on these calls, and write them as a spec. See docs/draft.md.

    Args:
        op: what `spec` takes, or any function of tensors.
        samples: calls on plain tensors, each a tuple of arguments or a dict by name.
        reference: the op's formula in plain PyTorch. Each rule must then follow from it too.

    Raises:
        ShardingError: for a sample that cannot serve, a random op, or a reference that differs.
    """
    if not samples:
        raise ShardingError("draft needs a sample call. Write draft(op, (x, w)).")
    if reference is not None and not callable(reference):
        raise SpecError("reference= takes the op's formula, as a function.")
    with seeded():
        target: Any = _as_op(op, samples) if _is_bare(op) else ops.overload_of(op)
        signature = ops.signature_of(target)
        if inspect.ismethod(op) and not _is_bare(op):  # its spec is that of the class's function
            samples = tuple(_with_owner(op, signature, sample) for sample in samples)
        elif inspect.ismethod(op) and _takes_self(reference):
            reference = MethodType(cast(Any, reference), op.__self__)
        under_test = OpUnderTest(target, signature, reference and by_name(signature, reference))
        calls = tuple(bound(signature, sample) for sample in samples)
        cases: list[tuple[Form, list[_CheckedSample]]] = []
        try:
            for call in calls:
                _add(cases, _CheckedSample(under_test, call), calls)
        except ShardingError as error:
            raise ShardingError(f"{signature.name}: {error}") from error
        forms = _generalised(cases)
    assumed = list(_assumptions(forms, [each for _, group in cases for each in group]))
    if inspect.ismethod(op):
        assumed.append(_UNGUARDED.format("self"))
    return Draft(
        op if inspect.isroutine(op) else target,
        forms,
        tuple(dict.fromkeys(assumed)),
        calls,
        reference,
    )


def _is_bare(op: Any) -> bool:
    return inspect.isroutine(op) and not hasattr(op, ops.FUNCTION)


def _takes_self(function: Any) -> bool:
    return inspect.isfunction(function) and "self" in inspect.signature(function).parameters


def _with_owner(method: Any, signature: Signature, sample: Any) -> Any:
    """Put the object that a method is bound to in front of a sample's arguments."""
    if isinstance(sample, dict):
        return {next(iter(signature.parameters)): method.__self__} | sample
    return (method.__self__, *(sample if isinstance(sample, (tuple, list)) else [sample]))


def _as_op(function: Callable[..., Any], samples: Sequence[Any]) -> ops.Function:
    """The samples say which of a function's arguments and results are tensors."""

    def kind_of(values: Sequence[Any], default: Kind) -> Kind:
        value = next((value for value in values if value is not None), None)
        if isinstance(value, (list, tuple)) and value:
            lists: dict[Kind, Kind] = {"tensor": "tensors", "int": "ints"}
            return lists.get(kind_of(value, "other"), "other")
        kind: Kind = "int" if type(value) is int else "other"
        return "tensor" if isinstance(value, Tensor) else default if value is None else kind

    signature = signature_of(function, "->")
    untyped = {n: replace(p, kind="other") for n, p in signature.parameters.items()}
    calls = [bound(replace(signature, parameters=untyped), sample) for sample in samples]
    parameters = {
        name: replace(p, kind=kind_of([call[name] for call in calls], p.kind))
        for name, p in signature.parameters.items()
    }
    signature = replace(signature, parameters=parameters)
    OpUnderTest(function, signature).require_values(calls[0])
    try:
        result = function(**signature.map_tensors(lambda t: t.detach().clone(), calls[0]))
    except Exception as error:
        raise ShardingError(f"{signature.name} raises on the sample: {error}") from error
    results = result if isinstance(result, tuple) else [result]
    returns = tuple(kind_of([value], "tensor") for value in results)
    return ops.Function(function, replace(signature, returns=returns))


class _CheckedSample:
    """A sample that may serve, and its gradients."""

    def __init__(self, under_test: OpUnderTest, call: Arguments) -> None:
        under_test.require_values(call)
        if not under_test.tensors(call):
            raise ShardingError("the sample has no tensor, so there is nothing to split.")
        self.sample, self.report = Sample.given(under_test, call), Report(under_test.signature.name)
        self.gradients = gradients_of(self.sample, self.report)
        check_against_reference(self.sample, self.gradients, self.report, under_test.reference)
        for failure in self.report.failures:
            raise ShardingError(str(failure).removeprefix(f"{failure.op}: "))

    def passes(self, form: Form) -> bool:
        try:
            trial = Trial(self.sample, form)
        except (SpecError, ShardingError):
            return False
        check_all_rules(trial, self.gradients)
        return not (trial.report.failures or trial.reference_unreadable)


def _add(
    cases: list[tuple[Form, list[_CheckedSample]]], new: _CheckedSample, calls: Sequence[Arguments]
) -> None:
    """Give a sample a case of its own, or let it share the one whose guard it meets."""
    sample = new.sample
    for n, (form, group) in enumerate(cases):
        if holds(form.when, sample.signature, sample.arguments):
            group.append(new)
            if not new.passes(form):
                both = (_pruned(f, group) for f in (form, _form_for(sample, calls)))
                if not (fitting := [f for f in both if f and f.when == form.when]):
                    raise ShardingError(
                        "no one pattern fits two of the samples, though their other arguments "
                        "are equal. Draft them apart, and tell the cases apart with when=."
                    )
                cases[n] = max(fitting, key=lambda f: len(f.split.split())), group
            return
    cases.append((_pruned(form := _form_for(sample, calls), [new]) or form, [new]))


def _form_for(sample: Sample, calls: Sequence[Arguments]) -> Form:
    """Search on the reference if there is one: a kernel may not survive shapes that disagree."""
    under_test, searched = sample.under_test, sample.in_fp32
    if under_test.reference:
        formula = under_test._replace(op=ops.Function(under_test.reference, under_test.signature))
        with suppress(ShardingError):
            searched = Sample(formula, under_test.on("cpu", searched.arguments))
    form = generalize_sizes(replace(find_splits(searched), sample=sample)).form()
    found = [advice.form.linear[-1] for advice in linear_groups(Trial(sample, form))]
    guard = when_for(sample, calls)
    return replace(
        form, linear=tuple(found), when={k: v for k, v in guard.items() if k not in form.sizes}
    )


def _generalised(cases: Sequence[tuple[Form, list[_CheckedSample]]]) -> tuple[Form, ...]:
    """Let each case cover other values of the numbers that do not matter to its rules."""
    everyone = [evidence for _, group in cases for evidence in group]

    def covers(form: Form, evidence: _CheckedSample) -> bool:
        return holds(form.when, evidence.sample.signature, evidence.sample.arguments)

    forms: list[Form] = []
    for form, group in cases:
        guard = cast(Arguments, form.when)
        free = irrelevant_numbers(group[0].sample, guard, partial(holds_on, form))
        wider = replace(form, when={k: v for k, v in guard.items() if k not in free})
        if wider in forms:
            continue
        newcomers = (e for e in everyone if e not in group and covers(wider, e))
        forms.append(wider if all(e.passes(wider) for e in newcomers) else form)
    # The first case that fits counts, so one with a narrower guard goes first.
    return tuple(sorted(forms, key=lambda form: -len(cast(Arguments, form.when))))


def _pruned(form: Form, group: Sequence[_CheckedSample]) -> Form | None:
    """Keep the rules that pass `check` together on every sample. None if it does not fit one."""

    def passes(tried: Form) -> bool:
        return all(evidence.passes(tried) for evidence in group)

    if passes(form):
        return form
    if not passes(kept := replace(form, split="", linear=())):
        return None
    for name in form.split.split():
        kept = more if passes(more := replace(kept, split=f"{kept.split} {name}".strip())) else kept
    for text in form.linear:
        kept = more if passes(more := replace(kept, linear=(*kept.linear, text))) else kept
    return kept


def _assumptions(forms: Sequence[Form], group: Sequence[_CheckedSample]) -> Iterator[str]:
    if not any(form.split or form.linear for form in forms):
        yield "No rule was found. Give each dim a size of 4 or more, or write a Body."
    if group[0].sample.under_test.reference:
        yield "It assumes that the kernel computes the reference on every input."
    else:
        yield (
            "It rests on values alone, and assumes that the op has no threshold, rare value or "
            "branch on a size that they miss. Pass reference= to test that."
        )
        if names := dict.fromkeys(name for each in group for name in index_inputs(each.sample)):
            yield f"It splits no dim that {' or '.join(names)} could index."
    yield "A call whose shapes do not fit the pattern raises."
    for name in (name for each in group for name in unwritable_arguments(each.sample)):
        yield _UNGUARDED.format(name)
    if any(form.when for form in forms):
        yield "It covers only the values in when=. Drop those that do not matter to the split."
    for each in group:
        for op, _ in (
            each.gradients.recorder.calls if each.gradients and each.sample.under_test.is_op else ()
        ):
            if not has_rule(op):
                yield f"The derivative calls {op.name()}, which needs a spec too."
