"""One sample call, and the meshes on which its rules are tried."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from ..._adapter.dry_run import DryRun
from ..._adapter.record import OpRecord
from ..._notation.form import Form
from ..._notation.rules import Rule, rules_of
from ..._notation.signature import Arguments, TensorInfo
from ..._planning.call import GlobalCall
from ..._planning.chunks import Mesh, distinct_sizes
from ..._planning.plan import Plan
from .findings import Failure
from .simulate import Results, Simulation, name_of


class Trial:
    def __init__(
        self, entry: OpRecord, form: Form, arguments: Arguments, expected: Results
    ) -> None:
        self.entry, self.form, self.arguments, self.expected = entry, form, arguments, expected
        self.infos = entry.spec.signature.map_tensors(TensorInfo.of, arguments)
        self.binding = entry.spec.bind(form, self.infos)
        self.rules = rules_of(self.binding)[1:]

    def plan(self, rules: Sequence[Rule], mesh: Mesh) -> Plan | None:
        """Return the plan for inputs that fit these rules, unless the spec refuses it."""
        places = tuple(zip(*(rule.inputs for rule in rules), strict=True))
        dry = DryRun(self.entry.op)
        plan = Plan(GlobalCall(self.form, self.binding, self.infos, mesh, places, dry), rules)
        return None if plan.refusal() else plan

    def size(self, rule: Rule) -> int:
        return 2 if rule.dim is None else self.binding.sizes[rule.dim]

    def plans_of(self, rule: Rule) -> list[Plan]:
        """Return 1-D plans: even, uneven, empty and strided shards, or sums and averages."""
        if rule.dim is None:
            tries = [(rule, 2), (rule, 3), (rule.averaged(), 2)]
        else:
            tries = [(rule, ranks) for ranks in _rank_counts(self.size(rule))]
            tries += [] if rule.body else [(rule.strided(2), 2)]
        return [plan for r, ranks in tries if (plan := self.plan([r], (ranks,)))]

    def pairs(self, rules: Sequence[Rule]) -> Iterator[Plan]:
        for pair in itertools.combinations_with_replacement(rules, 2):
            if plan := self.plan(pair, (2, 3)) or self.plan(pair, (2, 2)):
                yield plan

    def failures(self, plan: Plan) -> list[Failure]:
        try:
            with torch.no_grad():
                run = Simulation(self.entry.op, plan, self.arguments)
            found = [
                failure(plan, str(d), name_of(plan, key), d.differing, d.absolute)
                for key, d in run.differences(self.expected)
            ]
        except Exception as error:  # whatever a kernel makes of shards that it should never get
            return [failure(plan, f"a rank raises {type(error).__name__}: {error}")]
        declared = sum(transfer.bytes for transfer in plan.body_transfers())
        if run.body_bytes != declared:
            problem = f"its body sends {run.body_bytes} bytes, and all_reduces= says {declared}"
            found.append(failure(plan, problem))
        return found


def failure(
    plan: Plan, problem: str, output: str = "", differing: int = 0, largest: float = 0.0
) -> Failure:
    expanded = plan.call.expanded
    sides = [
        ", ".join(
            f"{slot.name}: {' '.join(map(str, p))}" for slot, p in zip(slots, places, strict=True)
        )
        for slots, places in ((expanded.inputs, plan.inputs), (expanded.outputs, plan.outputs))
    ]
    rule = " with ".join(f"'{rule.name}'" for rule in plan.rules)
    name, mesh = plan.call.signature.name, plan.call.mesh
    return Failure(name, problem, rule, mesh, " -> ".join(sides), output, differing, largest)


def _rank_counts(size: int) -> list[int]:
    """Return the fewest ranks that give even shards, uneven ones, and an empty one."""
    kinds: dict[str, int] = {}
    for ranks in range(2, size + 3):
        sizes = distinct_sizes(size, [(1, ranks)])
        kinds.setdefault("empty" if 0 in sizes else "uneven" if sizes[1:] else "even", ranks)
        if "empty" in kinds and ranks > 16:
            break
    return sorted(kinds.values())
