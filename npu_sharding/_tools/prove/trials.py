"""Try the rules of one form on one sample. Nothing here needs a registered spec."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._adapter.meta_run import MetaRun
from ..._notation.binding import bind
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.rules import PlacementInfos, Rule, rules_of
from ..._planning.call import GlobalCall
from ..._planning.chunks import MeshShape, distinct_sizes
from ..._planning.plan import Plan
from .findings import Failure, Report, caught
from .harsher_data import ODD_INTEGERS
from .sample_call import Sample
from .simulate import Simulation, name_of
from .structure import UnreadableReference, find_violation

_MOST_RANKS = 64


class Trial:
    """Raises `SpecError` or `ShardingError` if the form does not fit. `report` gets the counts."""

    def __init__(self, sample: Sample, form: Form, report: Report | None = None) -> None:
        self.sample, self.form = sample, form
        self.report = Report(sample.signature.name) if report is None else report
        self.binding = bind(check_form(sample.signature, form), sample.infos)
        self.rules = rules_of(self.binding)[1:]
        self.reference_unreadable = False  # whether the reference could not be read for a rule

    def call(self, mesh: MeshShape, placements: tuple[PlacementInfos, ...]) -> GlobalCall:
        dry = MetaRun(self.sample.under_test.op)
        return GlobalCall(self.form, self.binding, self.sample.infos, mesh, placements, dry)

    def plan(self, rules: Sequence[Rule], mesh: MeshShape) -> Plan | None:
        """Return the plan for inputs that fit these rules, unless the spec refuses it."""
        placements = tuple(zip(*(rule.inputs for rule in rules), strict=True))
        plan = Plan(self.call(mesh, placements), rules)
        return None if plan.why_invalid() else plan

    def size(self, rule: Rule) -> int:
        return min((self.binding.sizes[dim] for dim in rule.dims), default=2)

    def plans_of(self, rule: Rule) -> Iterator[Plan]:
        """Yield 1-D plans: even, uneven, empty and strided shards, or sums and averages."""
        if rule.dim is None:
            tries = [(rule, 2)] if self.sample.is_large else [(rule, 2), (rule, 3)]
            inputs = zip(self.sample.tensors.values(), rule.inputs, strict=True)
            if all(t.is_floating_point() and t.itemsize > 1 for t, p in inputs if p.kind == "P"):
                tries.append((rule.averaged(), 2))
        else:
            is_packed = any(map(self.binding.must_divide, rule.dims))
            tries = [(rule, ranks) for ranks in _rank_counts(self.size(rule), is_packed)]
            if not rule.body or (self.form.body and self.form.body.strided):
                tries.append((rule.strided(2), 2))
        for tried, ranks in tries:
            if ranks > 3 and not self._fits_in_memory(rule, ranks):
                self.note(rule, f"was not tried on {ranks} ranks. Add a smaller sample.")
            elif plan := self.plan([tried], (ranks,)):
                yield plan

    def _fits_in_memory(self, rule: Rule, ranks: int) -> bool:
        """Each rank has a result of its own for an output that is not sharded."""
        outputs = zip(self.binding.expanded.outputs, rule.outputs, strict=True)
        whole = {slot.key for slot, placement in outputs if placement.kind != "S"}
        results = self.sample.expected.items()
        size = sum(v.nbytes for k, v in results if k[0] in whole and isinstance(v, Tensor))
        return ranks <= 4 * _MOST_RANKS and ranks * size <= max(2**23, 3 * self.sample.bytes)

    def pairs(self, rules: Sequence[Rule]) -> Iterator[Plan]:
        mesh = (2, 2) if self.sample.is_large else (2, 3)
        for pair in itertools.combinations_with_replacement(rules, 2):
            if plan := self.plan(pair, mesh) or self.plan(pair, (2, 2)):
                yield plan

    def refute(self, rule: Rule, with_harsher_data: bool = True) -> list[Failure] | None:
        """Return the first evidence against a rule: none if it holds, None if it was not tried."""
        first = None
        for plan in self.plans_of(rule):
            first = first or plan
            if failures := self.failures(plan):
                return failures
        if first is None or self.size(rule) < 2:
            self.note(rule, "was not tried: this sample is too small for it.")
            return None
        if (in_fp32 := self.sample.in_fp32) is not self.sample:
            finer = Trial(in_fp32, self.form, self.report)
            plans = list(itertools.islice(finer.plans_of(rule), 2))
            if failures := finer.first_failures(plans):
                return failures
            first = plans[0] if plans else first
        for sample in in_fp32.harsher_samples() if with_harsher_data else ():
            if not (rule.body and sample.kind == ODD_INTEGERS):
                self.report.basis.append(sample.kind)
                if failures := self.failures(first, sample):
                    return failures
        return self.structure_failures(first)

    def structure_failures(self, plan: Plan) -> list[Failure]:
        """Follow the rule of a 1-D plan through the reference, if there is one."""
        (rule,), reference = plan.rules, self.sample.under_test.reference
        if reference is not None and rule.body:
            self.note(rule, "rests on values alone, as every body does.")
        elif reference is not None:
            try:
                with torch.device("cpu"):
                    found = find_violation(reference, plan, self.sample.arguments)
                if found:
                    return [failure(plan, found[1], name_of(plan, found[0]))]
                self.report.basis.append("the structure of the reference")
            except UnreadableReference as error:
                self.reference_unreadable = True
                self.note(rule, f"rests on values alone: {error}")
        return []

    def note(self, rule: Rule, text: str) -> None:
        self.report.notes.append(f"'{rule.name}' of {self.sample.signature.name} {text}")

    def first_failures(self, plans: Iterable[Plan]) -> list[Failure]:
        return next(filter(None, map(self.failures, plans)), [])

    def failures(self, plan: Plan, sample: Sample | None = None) -> list[Failure]:
        sample = sample or self.sample
        self.report.cases += any(self.size(rule) > 1 for rule in plan.rules)
        data = f"with {sample.kind}, " if sample.kind else ""
        judge = partial(
            sample.compare_result, may_spread=plan.runs_body and "values" not in sample.kind
        )
        aliases = [s.key for s in self.binding.expanded.outputs if s.operand.role == "alias"]
        with caught() as errors, torch.no_grad():
            run = Simulation(sample.under_test.op, plan, sample.arguments)
            found = [
                failure(plan, f"{data}{d}", name_of(plan, key), d.differing, d.absolute)
                for key, d in run.differences(sample.expected, judge)
                if sample.expected[key] is not None or key[0] not in aliases
            ]
        for error in errors:
            return [failure(plan, f"{data}a rank raises {type(error).__name__}: {error}")]
        for name in run.overwritten:
            found.append(failure(plan, f"a rank writes to the input '{name}'. Work on a copy."))
        declared = sum(transfer.bytes for transfer in plan.body_transfers())
        if plan.why_unmeasured:
            self.report.notes.append(f"{sample.signature.name}: {plan.why_unmeasured}.")
        elif run.sent != declared:
            problem = f"its body sends {run.sent} bytes, and all_reduces= says {declared}"
            found.append(failure(plan, problem))
        return found


def failure(
    plan: Plan, problem: str, output: str = "", differing: int = 0, largest: float = 0.0
) -> Failure:
    expanded = plan.call.expanded
    sides = [
        ", ".join(
            f"{slot.name}: {' '.join(map(str, p))}"
            for slot, p in zip(slots, placements, strict=True)
        )
        for slots, placements in ((expanded.inputs, plan.inputs), (expanded.outputs, plan.outputs))
    ]
    rule = " with ".join(f"'{rule.name}'" for rule in plan.rules)
    for i, repeat in plan.repeats.items():
        rule += f", '{expanded.inputs[i].name}' repeated {repeat.times} times"
    name, mesh = plan.call.signature.name, plan.call.mesh
    return Failure(name, problem, rule, mesh, " -> ".join(sides), output, differing, largest)


def _rank_counts(size: int, is_packed: bool) -> list[int]:
    """Return the fewest ranks that give even shards, uneven ones and an empty one.

    Then add ranks until no block of several items could have survived all of the cuts.
    """
    kinds: dict[str, int] = {}
    for ranks in range(2, size + 3):
        sizes = distinct_sizes(size, [(1, ranks)])
        kinds.setdefault("empty" if 0 in sizes else "uneven" if sizes[1:] else "even", ranks)
        if "empty" in kinds and ranks > 16:
            break
    counts = set(kinds.values())
    if is_packed:
        return sorted(counts | {max(size, 2)})
    block = math.gcd(*(-(-size // ranks) for ranks in counts))
    for ranks in range(2, _MOST_RANKS):
        if (smaller := math.gcd(block, -(-size // ranks))) < block:
            counts.add(ranks)
            block = smaller
    return sorted(counts)
