"""Say what a call on DTensors would do, without running it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from .._adapter import internals, registry
from .._adapter.prepared import PreparedCall
from .._adapter.registry_entry import RegistryEntry
from .._notation.rules import PlacementInfos, format_table
from .._planning.context import ContextPlan
from .._planning.plan import Plan, Transfer
from .._planning.search import options_for
from .names import entry_for_call


@dataclass(frozen=True)
class Explanation:
    """`bytes` is what the busiest rank sends; None for a call that stays with another rule.

    `share` is that rank's part of the work, and `working` the number of ranks that have work of
    their own.
    """

    op: str
    mesh: tuple[int, ...]
    bytes: int | None = None
    rules: list[str] = field(default_factory=list)
    given: dict[str, list[str]] = field(default_factory=dict)
    inputs: dict[str, list[str]] = field(default_factory=dict)
    outputs: dict[str, list[str]] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    share: float | None = None
    working: int | None = None

    def __str__(self) -> str:
        lines = [f"{self.op} on a mesh of {'x'.join(map(str, self.mesh))}"]
        if self.rules:
            rows = [["mesh dim", *map(str, range(len(self.mesh)))], ["rule", *self.rules]]
            for name, placements in self.inputs.items():
                pairs = zip(self.given[name], placements, strict=True)
                rows.append([name, *(a if a == b else f"{a} -> {b}" for a, b in pairs)])
            rows += [[f"-> {name}", *placements] for name, placements in self.outputs.items()]
            lines += [f"  {line}" for line in format_table(rows).splitlines()]
            lines.append(f"sends {self.bytes:,} bytes per rank")
        lines += [
            f"  {t.collective} of {t.tensor} on mesh dim {t.mesh_dim}: {t.bytes:,} bytes"
            for t in self.transfers
        ]
        if self.share is not None and self.working is not None:
            lines.append(f"the busiest rank does {100 * self.share:.3g}% of the work")
            if idle := math.prod(self.mesh) - self.working:
                lines[-1] += (
                    f"; {idle} of {math.prod(self.mesh)} ranks are idle, or repeat another's"
                )
        return "\n".join(lines + self.reasons)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"transfers": [t._asdict() for t in self.transfers]}


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Return the plan for this call on DTensors. Nothing runs, and nothing is communicated."""
    entry, arguments = entry_for_call(op, args, kwargs)
    prepared = PreparedCall(entry, arguments)
    return describe(entry, tuple(prepared.mesh.shape), prepared.plan, prepared.why_not_ours)


def describe(
    entry: RegistryEntry, mesh: tuple[int, ...], plan: Plan | None, why_not_ours: str = ""
) -> Explanation:
    name = entry.spec.signature.name
    reasons = (
        []
        if registry.is_active(entry)
        else ["This spec is not in force. Call npu_sharding.enable()."]
    )
    if plan is None:
        if entry.op in internals.lent_handlers():
            reasons = ["While context parallelism is on, torch_npu's ring attention runs this op."]
        else:
            why = why_not_ours or "left to the previous rule, since the spec does not cover it"
            whose = "" if reasons else " That is the vendor's rule, for an op of torch_npu."
            reasons.append(f"The call is {why}.{whose}")
        return Explanation(name, mesh, reasons=reasons)
    call = plan.call
    if entry.is_replicated:
        reasons.append("The op is on the fallback list, so it runs replicated.")
    elif entry.spec.form_for(call.arguments) is None:
        reasons.append("The spec does not cover this call, so it runs replicated.")
    else:
        reasons += _reasons(plan)
    if plan.why_unmeasured:
        reasons.append(f"The bytes leave the body out: {plan.why_unmeasured}.")

    def by_name(slots: Any, placements: tuple[PlacementInfos, ...]) -> dict[str, list[str]]:
        return {s.name: list(map(str, p)) for s, p in zip(slots, placements, strict=True)}

    inputs, outputs = call.expanded.inputs, call.expanded.outputs
    placed = (
        by_name(inputs, plan.original_call.placements),
        by_name(inputs, plan.inputs),
        by_name(outputs, plan.final_outputs),
    )
    return Explanation(
        name,
        mesh,
        plan.bytes,
        [rule.name for rule in plan.rules],
        *placed,
        plan.transfers,
        reasons,
        plan.work_fraction,
        plan.working_ranks,
    )


def _reasons(plan: Plan) -> Iterator[str]:
    if isinstance(plan, ContextPlan) and (plan.sequence_mesh_dims or plan.repeats):
        for i, repeat in plan.repeats.items():
            name = plan.call.expanded.inputs[i].name
            yield f"Each head of '{name}' is repeated {repeat.times} times, to reach all ranks."
        return
    for i, slot in enumerate(plan.call.expanded.inputs):
        for m, placement in enumerate(plan.call.placements[i]):
            if placement.kind != "R" and placement != plan.inputs[i][m] and plan.call.mesh[m] > 1:
                yield f"'{slot.name}' cannot stay {placement} on mesh dim {m}: {_why(plan, i, m)}."


def _why(plan: Plan, i: int, m: int) -> str:
    call, placement = plan.call, plan.call.placements[i][m]
    rules = [rule for rule in options_for(call)[m] if rule.inputs[i] == placement]
    others = [Plan(call, (*plan.rules[:m], rule, *plan.rules[m + 1 :])) for rule in rules]
    if costs := [
        other.bytes + other.deferred_bytes for other in others if other.why_invalid() is None
    ]:
        return (
            f"with the reductions that it leaves for later, that costs {min(costs):,} bytes "
            f"against {plan.bytes + plan.deferred_bytes:,}"
        )
    if others:
        return str(others[0].why_invalid())
    if placement.kind == "P":
        return (
            "the spec does not list it in linear="
            if placement.reduce_op in ("sum", "avg")
            else "only sums and averages pass through an op"
        )
    dim = call.binding.axes[i][placement.dim]
    if dim is None:
        return "that dim is broadcast, or packed behind a number"
    if placement.split_factor > 1 and dim.partition("[")[0] in call.expanded.checked.body_split:
        return f"the body that splits '{dim}' takes no strided shards"
    return f"the spec does not split '{dim}'"
