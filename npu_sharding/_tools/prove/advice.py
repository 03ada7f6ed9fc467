"""Find valid rules that a form leaves out, by trying the forms that are one edit away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.parser import parse
from ..._notation.pattern import Operand, Pattern
from ..._notation.rules import Rule
from .compare import abs_values, compare
from .trials import Trial

#: How an output may follow from its shards, in the order in which they are tried.
_REDUCTION_FIELDS = ("sames", "sums", "maxes", "mins")


class Advice(NamedTuple):
    form: Form
    text: str


def advice_for(trial: Trial) -> Iterator[Advice]:
    if trial.sample.survives_bad_indices:
        expanded = trial.binding.expanded
        split = {name for names in expanded.checked.split for name in names.split("+")}
        for name in dict.fromkeys(
            name for slot in expanded.inputs for name in slot.operand.dim_names
        ):
            if name not in split and (advice := with_split(trial, name)):
                yield advice
    yield from linear_groups(trial)


def linear_groups(trial: Trial) -> Iterator[Advice]:
    expanded = trial.binding.expanded
    inputs = zip(expanded.inputs, trial.sample.tensors.values(), strict=True)
    labels = [
        s.operand.label for s, t in inputs if t.is_floating_point() and t.itemsize > 1 and t.numel()
    ]
    floats = list(dict.fromkeys(labels))
    known = [{name for name in group.inputs if name in floats} for group in expanded.checked.linear]
    for group in dict.fromkeys([*combinations(floats, 1), *combinations(floats, 2), tuple(floats)]):
        if group and set(group) not in known and (advice := _with_linear(trial, group)):
            yield advice


def _wrong_outputs(trial: Trial, form: Form) -> set[str] | None:
    """Return the outputs that the form's new rules get wrong; None if nothing can be told."""

    def key(rule: Rule) -> object:
        return rule.name, rule.outputs

    try:
        edited = Trial(trial.sample, form)
    except (SpecError, ShardingError):
        return None
    old = set(map(key, trial.rules))
    new = [rule for rule in edited.rules if key(rule) not in old and edited.size(rule) > 1]
    for rule in new:
        if (failures := edited.refute(rule)) is None or any(not f.output for f in failures):
            return None
        if failures:
            return {failure.output for failure in failures}
    return set() if new and not edited.reference_unreadable else None


def with_split(trial: Trial, name: str) -> Advice | None:
    """Try to split a dim. Each output that lacks it takes the first word that proves right."""
    checked, pattern = trial.binding.expanded.checked, parse(trial.form.pattern)
    split = " ".join([*(n for n in checked.split if n not in checked.body_split), name])
    written = [o for o in pattern.inputs if o.name in checked.signature.tensors]
    written = [o for o in written if checked.signature.parameters[o.name].mutated]
    lacking = [
        o for o in (*written, *pattern.outputs) if o.role == "tensor" and name not in o.dim_names
    ]
    tries = {o.label: list(_REDUCTION_FIELDS) for o in lacking if name not in dict(o.reductions)}

    def said(operand: Operand) -> Operand:
        reductions = tries.get(operand.label, []) if operand in lacking else []
        change: dict[str, Any] = {how: (*getattr(operand, how), name) for how in reductions[:1]}
        return replace(operand, **change)

    def attempt() -> tuple[Form, set[str] | None]:
        text = str(Pattern(tuple(map(said, pattern.inputs)), tuple(map(said, pattern.outputs))))
        form = replace(trial.form, pattern=text, split=split)
        return form, _wrong_outputs(trial, form)

    form, wrong = attempt()
    while wrong and all(len(tries.get(label, ())) > 1 for label in wrong):
        for label in wrong:
            del tries[label][0]
        form, wrong = attempt()
    if wrong != set():
        return None
    edits = "".join(f", and '{o}'" for o in map(said, lacking) if o not in lacking)
    return Advice(form, f"'{name}' can be split too. Write split=\"{split}\"{edits}.")


def _with_linear(trial: Trial, group: tuple[str, ...]) -> Advice | None:
    """When the group's inputs double, a partial output doubles, and any other must stay."""
    expanded, sample, known = trial.binding.expanded, trial.sample.in_fp32, trial.form.linear
    doubled = sample.scaled([s.name for s in expanded.inputs if s.operand.label in group], 2)
    if doubled is None or doubled.expected.keys() != sample.expected.keys():
        return None
    outputs, blank = [], []
    for slot in expanded.outputs:
        key = (slot.key, slot.index) if (slot.key, slot.index) in sample.expected else (slot.key, 0)
        old, new = sample.expected.get(key), doubled.expected.get(key)
        if old is None or new is None or not abs_values(old).any():
            blank.append(slot.operand.label)
        elif not sample.compare_result(key, new).ok:
            # A cast to 8 bits rounds so coarsely that it would pass for linear.
            if old.itemsize == 1 or not compare(new, old * 2, sample.tolerance(old)).ok:
                return None
            outputs.append(slot.operand.label)
    if not outputs and (group[1:] or not sample.under_test.reference):
        return None  # only a reference can show that an input is never read
    text = " ".join(group)
    if any(slot.operand.label not in (*outputs, *blank) for slot in expanded.outputs):
        text = " ".join([text, "->", *dict.fromkeys(outputs)])
    known = [known] * bool(known) if isinstance(known, str) else known
    form = replace(trial.form, linear=(*known, text))
    if _wrong_outputs(trial, form) != set():
        return None
    return Advice(form, f'{" and ".join(group)} can stay Partial. Add "{text}" to linear=.')
