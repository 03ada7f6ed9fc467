"""Find rules that hold and that a case leaves out, by trying the cases that are one edit away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.parser import parse
from ..._notation.pattern import Operand, Pattern
from .compare import abs_values, compare, is_wide_float
from .trials import Trial

#: How an output that lacks a split dim may follow from the shards, in the order that is tried.
_REDUCTIONS = ("same", "sum", "max", "min")


class Advice(NamedTuple):
    """A case with more rules, which hold on the sample, and the words that tell the user."""

    form: Form
    text: str


def advice_for(trial: Trial) -> Iterator[Advice]:
    if trial.sample.survives_bad_indices:  # an integer input may index the dim that is split
        yield from _split_advice(trial)
    yield from linear_advice(trial)


def _split_advice(trial: Trial) -> Iterator[Advice]:
    expanded = trial.binding.expanded
    already_split = {name for names in expanded.checked.split for name in names.split("+")}
    input_dims = [name for slot in expanded.inputs for name in slot.operand.dim_names]
    for name in dict.fromkeys(input_dims):
        if name not in already_split and (advice := try_split(trial, name)):
            yield advice


def linear_advice(trial: Trial) -> Iterator[Advice]:
    """Try to keep the float inputs `Partial`: each alone, each pair, and all together."""
    expanded = trial.binding.expanded
    floats: list[str] = []
    for slot, tensor in zip(expanded.inputs, trial.sample.tensors.values(), strict=True):
        if is_wide_float(tensor) and tensor.numel() > 0 and slot.operand.label not in floats:
            floats.append(slot.operand.label)
    already_linear = [set(group.inputs) & set(floats) for group in expanded.checked.linear]
    groups = [*combinations(floats, 1), *combinations(floats, 2)]
    if len(floats) > 2:
        groups.append(tuple(floats))
    for group in groups:
        if set(group) not in already_linear and (advice := _try_linear(trial, group)):
            yield advice


def _wrong_outputs(trial: Trial, form: Form) -> set[str] | None:
    """Test the rules that `form` adds to the trial's case, and return the outputs that are wrong.

    The set is empty if the new rules hold. Return None if there are none, if they could not be
    tested, or if they fail for a reason other than a wrong output.
    """
    try:
        edited = Trial(trial.sample, form)
    except (SpecError, ShardingError):
        return None
    old_rules = {(rule.name, rule.outputs) for rule in trial.rules}
    new_rules = [
        rule
        for rule in edited.rules
        if (rule.name, rule.outputs) not in old_rules and edited.size(rule) > 1
    ]
    for rule in new_rules:
        failures = edited.refute(rule)
        if failures is None or not all(failure.output for failure in failures):
            return None
        if failures:
            return {failure.output for failure in failures}
    if not new_rules or edited.reference_unreadable:
        return None
    return set()


def try_split(trial: Trial, dim: str) -> Advice | None:
    """Try to split one more dim. Each result that lacks it gets the first reduction that holds."""
    checked = trial.binding.expanded.checked
    signature = checked.signature
    pattern = parse(trial.form.pattern)
    split = " ".join([*(name for name in checked.split if name not in checked.body_split), dim])

    written_inputs = [
        operand
        for operand in pattern.inputs
        if operand.name in signature.tensors and signature.parameters[operand.name].mutated
    ]
    lacking_dim = [
        operand
        for operand in (*written_inputs, *pattern.outputs)
        if operand.role == "tensor" and dim not in operand.dim_names
    ]
    # The reductions that are left for each result. The first of each list is being tried.
    candidates = {
        operand.label: list(_REDUCTIONS)
        for operand in lacking_dim
        if dim not in dict(operand.reductions)
    }

    def edited(operand: Operand) -> Operand:
        if operand in lacking_dim and operand.label in candidates:
            return _with_reduction(operand, candidates[operand.label][0], dim)
        return operand

    while True:
        inputs = tuple(map(edited, pattern.inputs))
        outputs = tuple(map(edited, pattern.outputs))
        form = replace(trial.form, pattern=str(Pattern(inputs, outputs)), split=split)
        wrong = _wrong_outputs(trial, form)
        if wrong is None:
            return None
        if not wrong:
            break
        for label in wrong:
            if len(candidates.get(label, ())) < 2:
                return None
            del candidates[label][0]

    text = f"'{dim}' can be split too. Write split=\"{split}\""
    for operand in map(edited, lacking_dim):
        if operand not in lacking_dim:
            text += f", and '{operand}'"
    return Advice(form, f"{text}.")


def _with_reduction(operand: Operand, reduction: str, dim: str) -> Operand:
    """Return the operand with one more reduction, such as `| sum b`."""
    if reduction == "same":
        return replace(operand, sames=(*operand.sames, dim))
    if reduction == "sum":
        return replace(operand, sums=(*operand.sums, dim))
    if reduction == "max":
        return replace(operand, maxes=(*operand.maxes, dim))
    return replace(operand, mins=(*operand.mins, dim))


def _try_linear(trial: Trial, group: tuple[str, ...]) -> Advice | None:
    """Try to keep a group of inputs `Partial` together."""
    text = _guess_linear_group(trial, group)
    if text is None:
        return None
    existing = trial.form.linear
    if isinstance(existing, str):
        existing = [existing] if existing else []
    form = replace(trial.form, linear=(*existing, text))
    if _wrong_outputs(trial, form) != set():
        return None
    return Advice(form, f'{" and ".join(group)} can stay Partial. Add "{text}" to linear=.')


def _guess_linear_group(trial: Trial, group: tuple[str, ...]) -> str | None:
    """Return the text for `linear=`, as in "x w" or "x -> y", or None if the op is not linear.

    When the group's inputs double, each output must either double or stay as it is. Those that
    double are `Partial`.
    """
    expanded = trial.binding.expanded
    sample = trial.sample.in_fp32
    names = [slot.name for slot in expanded.inputs if slot.operand.label in group]
    doubled = sample.scaled(names, 2)
    if doubled is None or doubled.expected.keys() != sample.expected.keys():
        return None

    partial_outputs = []
    zero_outputs = []  # absent or all zeros, so they fit either placement
    for slot in expanded.outputs:
        key = (slot.key, slot.index)
        if key not in sample.expected:  # the slot stands for all items of a list
            key = (slot.key, 0)
        old = sample.expected.get(key)
        new = doubled.expected.get(key)
        if old is None or new is None or not abs_values(old).any():
            zero_outputs.append(slot.operand.label)
        elif not sample.compare_result(key, new).ok:
            # A cast to 8 bits rounds so coarsely that it would pass for linear.
            if old.itemsize == 1 or not compare(new, old * 2, sample.tolerance(old)).ok:
                return None
            partial_outputs.append(slot.operand.label)

    # If no output changes, the input may be one that is never read. Only a reference can show that.
    if not partial_outputs and (len(group) > 1 or not sample.under_test.reference):
        return None
    if all(slot.operand.label in partial_outputs + zero_outputs for slot in expanded.outputs):
        return " ".join(group)
    return " ".join([*group, "->", *dict.fromkeys(partial_outputs)])
