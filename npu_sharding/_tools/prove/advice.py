"""Find valid rules that a spec leaves out, by trying the specs that are one edit away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.pattern import Operand, Pattern
from .trials import Trial


def advice_for(trial: Trial) -> Iterator[str]:
    checked = trial.binding.expanded.checked
    tensors = [t for _, _, t in checked.signature.each_tensor(trial.arguments)]
    # On a device, an index that a wrong split leaves out of range ends the process.
    if all(t.device.type == "cpu" or t.is_floating_point() for t in tensors):
        names = [name for slot in trial.binding.expanded.inputs for name in slot.operand.held]
        for name in dict.fromkeys(names):
            if name not in checked.split and (text := _try_split(trial, name)):
                yield text
    slots = trial.binding.expanded.inputs
    floats = [s.operand.label for s, t in zip(slots, tensors, strict=True) if t.is_floating_point()]
    floats = list(dict.fromkeys(floats))
    known = [{name for name in group.inputs if name in floats} for group in checked.linear]
    for group in dict.fromkeys([*combinations(floats, 1), *combinations(floats, 2), tuple(floats)]):
        if group and set(group) not in known and (text := _try_linear(trial, group)):
            yield text


def _wrong_outputs(trial: Trial, form: Form) -> set[str] | None:
    """Return the outputs that the form's new rules get wrong; None if they cannot be tried."""
    try:
        edited = Trial(trial.entry, form, trial.arguments, trial.expected)
    except (SpecError, ShardingError):
        return None
    old = {(rule.name, rule.outputs) for rule in trial.rules}
    new = [r for r in edited.rules if (r.name, r.outputs) not in old and edited.size(r) > 1]
    plans = [plan for rule in new for plan in edited.plans_of(rule)]
    for plan in plans:
        if failures := edited.failures(plan):
            return {failure.output for failure in failures}
    return set() if plans else None


def _try_split(trial: Trial, name: str) -> str | None:
    """An output that lacks the dim is taken for a sum and, if that is wrong, for the same."""
    pattern = trial.binding.expanded.checked.pattern

    def say_how(output: Operand, same: set[str]) -> Operand:
        if output.role != "tensor" or name in (*output.held, *output.sums, *output.sames):
            return output
        if output.label in same:
            return replace(output, sames=(*output.sames, name))
        return replace(output, sums=(*output.sums, name))

    same: set[str] | None = set()
    for _ in range(2):
        outputs = tuple(say_how(output, same or set()) for output in pattern.outputs)
        split = f"{' '.join(trial.binding.expanded.checked.split)} {name}".split()
        split = [n for n in split if n not in trial.binding.expanded.checked.body_split]
        text = str(Pattern(pattern.inputs, outputs))
        same = _wrong_outputs(trial, replace(trial.form, pattern=text, split=" ".join(split)))
        if same == set():
            edits = "".join(f", and '{o}'" for o in outputs if o not in pattern.outputs)
            return f"'{name}' can be split too. Write split=\"{' '.join(split)}\"{edits}."
        if same is None or "" in same:
            break
    return None


def _try_linear(trial: Trial, group: tuple[str, ...]) -> str | None:
    """The outputs are taken for partial and, where that is wrong, for independent of the group."""
    checked = trial.binding.expanded.checked
    outputs = [output.label for _, output in checked.outputs]
    text = " ".join(group)
    wrong = _wrong_outputs(trial, replace(trial.form, linear=text))
    if wrong and "" not in wrong:
        outputs = [name for name in outputs if name not in wrong]
        text += f" -> {' '.join(outputs)}"
        wrong = _wrong_outputs(trial, replace(trial.form, linear=text))
    slots = trial.binding.expanded.outputs
    values = [
        trial.expected.get((s.key, s.index), trial.expected.get((s.key, 0)))
        for s in slots
        if s.operand.label in outputs
    ]
    if wrong == set() and any(value is not None and value.any() for value in values):
        return f'{" and ".join(group)} can stay Partial. Add "{text}" to linear=.'
    return None
