"""Say what a call on DTensors would do, without running it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .._adapter import internals, registry
from .._adapter.prepared import PreparedCall
from .._adapter.registry_entry import RegistryEntry
from .._notation.expansion import Slot
from .._notation.rules import PlacementInfos, format_table
from .._planning.context import ContextPlan
from .._planning.plan import Plan, Transfer
from .._planning.search import options_for
from .body_work import body_work
from .names import entry_for_call


@dataclass(frozen=True)
class Explanation:
    """The plan for one call on DTensors, as `explain` returns it. Print it to see a table.

    A placement is given as text, such as `"S(0)"`, `"R"` or `"P"`, and a tensor has one for each
    mesh dim. If the call goes to a rule other than the spec's, such as torch_npu's, only `op`,
    `mesh` and `reasons` are filled in.

    Attributes:
        op: The op's name, such as `"npu::npu_rms_norm"`.
        mesh: The shape of the mesh.
        bytes: What the busiest rank sends during the call. None if another rule gets the call.
        rules: The name of the sharding rule that is used on each mesh dim.
        given: The placements that each input has, by name. Also called `given_placements`.
        inputs: The placements that each input is redistributed to before the op runs, by name.
        outputs: The placements of each output, by name.
        transfers: The collectives that make up `bytes`.
        reasons: Sentences that say why an input is redistributed, or why the spec is not used.
        share: The fraction of the whole call's work that the busiest rank does. Also called
            `work_fraction`.
        working: How many ranks have work of their own: neither an empty shard, nor a copy of
            another rank's. Also called `working_ranks`.
        body_work: The bytes that the first rank's body reads and writes in its own memory, with
            each op counted as one kernel. None if no body runs, or if it does not run on fake
            tensors.
        kernel_work: The same for one fused kernel, which reads that rank's inputs and writes its
            outputs.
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
    body_work: int | None = None
    kernel_work: int | None = None

    @property
    def given_placements(self) -> dict[str, list[str]]:
        """The placements that each input has, by name. The same as `given`."""
        return self.given

    @property
    def work_fraction(self) -> float | None:
        """The fraction of the call's work that the busiest rank does. The same as `share`."""
        return self.share

    @property
    def working_ranks(self) -> int | None:
        """How many ranks have work of their own. The same as `working`."""
        return self.working

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as data, as `npu-sharding explain --json` prints it.

        Returns:
            A dict with a key for each attribute, but none for its second name. Each transfer is a
            dict too.
        """
        return asdict(self) | {"transfers": [transfer._asdict() for transfer in self.transfers]}

    def __str__(self) -> str:
        lines = [f"{self.op} on a mesh of {'x'.join(map(str, self.mesh))}"]
        if self.rules:
            lines += [f"  {line}" for line in self._placement_table().splitlines()]
            lines.append(f"sends {self.bytes:,} bytes per rank")
        lines += [f"  {describe_transfer(transfer)}" for transfer in self.transfers]
        if self.body_work is not None and self.kernel_work:
            lines.append(
                f"its body reads and writes {self.body_work:,} bytes, "
                f"{self.body_work / self.kernel_work:.1f} times what one kernel would"
            )
        if self.share is not None and self.working is not None:
            work = f"the busiest rank does {100 * self.share:.3g}% of the work"
            ranks = math.prod(self.mesh)
            idle = ranks - self.working
            if idle:
                work += f"; {idle} of {ranks} ranks are idle, or repeat another's"
            lines.append(work)
        return "\n".join(lines + self.reasons)

    def _placement_table(self) -> str:
        rows = [["mesh dim", *map(str, range(len(self.mesh)))], ["rule", *self.rules]]
        for name, targets in self.inputs.items():
            row = [name]
            for source, target in zip(self.given[name], targets, strict=True):
                row.append(source if source == target else f"{source} -> {target}")
            rows.append(row)
        for name, placements in self.outputs.items():
            rows.append([f"-> {name}", *placements])
        return format_table(rows)


def explain(op: object, /, *args: object, **kwargs: object) -> Explanation:
    """Say how a call on DTensors would be sharded, and what it would send.

    The op is not run on the tensors and nothing is communicated, so one rank may call this alone.

    Args:
        op: An op that has a spec, such as `torch.ops.npu.npu_rms_norm`, or a `sharded` function.
        *args: The call's positional arguments, with its DTensors.
        **kwargs: The call's keyword arguments.

    Returns:
        The plan that the call would run.

    Raises:
        SpecError: If `op` has no spec.
        ShardingError: If no argument is a DTensor, or the spec refuses the call.
    """
    entry, arguments = entry_for_call(op, args, kwargs)
    prepared = PreparedCall(entry, arguments)
    return describe(entry, tuple(prepared.mesh.shape), prepared.plan, prepared.why_not_ours)


def describe(
    entry: RegistryEntry, mesh: tuple[int, ...], plan: Plan | None, why_not_ours: str = ""
) -> Explanation:
    """Explain a plan. It is None for a call that goes to another rule, for the reason given."""
    name = entry.spec.signature.name
    if plan is None:
        return Explanation(name, mesh, reasons=_reasons_without_plan(entry, why_not_ours))
    expanded, work = plan.call.expanded, body_work(entry.op, plan)
    return Explanation(
        op=name,
        mesh=mesh,
        reasons=list(_reasons_for_plan(entry, plan)),
        bytes=plan.bytes,
        rules=[rule.name for rule in plan.rules],
        given=_placements_by_name(expanded.inputs, plan.original_call.placements),
        inputs=_placements_by_name(expanded.inputs, plan.inputs),
        outputs=_placements_by_name(expanded.outputs, plan.final_outputs),
        transfers=plan.transfers,
        share=plan.work_fraction,
        working=plan.working_ranks,
        body_work=work.bytes if work else None,
        kernel_work=work.kernel_bytes if work else None,
    )


def describe_transfer(transfer: Transfer) -> str:
    return (
        f"{transfer.collective} of {transfer.tensor} on mesh dim {transfer.mesh_dim}: "
        f"{transfer.bytes:,} bytes"
    )


def _placements_by_name(
    slots: Sequence[Slot], placements: Sequence[PlacementInfos]
) -> dict[str, list[str]]:
    return {
        slot.name: list(map(str, slot_placements))
        for slot, slot_placements in zip(slots, placements, strict=True)
    }


_NOT_IN_FORCE = "This spec is not in force. Call npu_sharding.enable()."


def _reasons_without_plan(entry: RegistryEntry, why_not_ours: str) -> list[str]:
    if entry.op in internals.handlers_replaced_by_ring_attention():
        return ["While context parallelism is on, torch_npu's ring attention runs this op."]
    why = why_not_ours or "left to the previous rule, since the spec does not cover it"
    if not registry.is_active(entry):
        return [_NOT_IN_FORCE, f"The call is {why}."]
    return [f"The call is {why}. That is the vendor's rule, for an op of torch_npu."]


def _reasons_for_plan(entry: RegistryEntry, plan: Plan) -> Iterator[str]:
    if not registry.is_active(entry):
        yield _NOT_IN_FORCE
    if entry.is_replicated:
        yield "The op is on the fallback list, so it runs replicated."
    elif entry.spec.form_for(plan.call.arguments) is None:
        yield "The spec does not cover this call, so it runs replicated."
    elif isinstance(plan, ContextPlan) and (plan.sequence_mesh_dims or plan.repeats):
        for input_index, repeat in plan.repeats.items():
            name = plan.call.expanded.inputs[input_index].name
            yield f"Each head of '{name}' is repeated {repeat.times} times, to reach all ranks."
    else:
        yield from _reasons_for_redistributions(plan)
    if plan.why_unmeasured:
        yield f"The bytes leave the body out: {plan.why_unmeasured}."


def _reasons_for_redistributions(plan: Plan) -> Iterator[str]:
    """Yield a sentence for each `Shard` or `Partial` of an input that the plan does not keep."""
    call = plan.call
    for input_index, slot in enumerate(call.expanded.inputs):
        for mesh_dim, placement in enumerate(call.placements[input_index]):
            is_kept = placement == plan.inputs[input_index][mesh_dim]
            if is_kept or placement.kind == "R" or call.mesh[mesh_dim] == 1:
                continue
            why = _why_not_kept(plan, input_index, mesh_dim)
            yield f"'{slot.name}' cannot stay {placement} on mesh dim {mesh_dim}: {why}."


def _why_not_kept(plan: Plan, input_index: int, mesh_dim: int) -> str:
    call = plan.call
    placement = call.placements[input_index][mesh_dim]

    # The plans that keep the placement, and differ from this one on no other mesh dim.
    alternatives = []
    for rule in options_for(call)[mesh_dim]:
        if rule.inputs[input_index] == placement:
            rules = list(plan.rules)
            rules[mesh_dim] = rule
            alternatives.append(Plan(call, rules))
    valid = [other for other in alternatives if other.why_invalid() is None]
    if valid:
        lowest_cost = min(other.bytes + other.deferred_bytes for other in valid)
        return (
            f"with the reductions that it leaves for later, that costs {lowest_cost:,} bytes "
            f"against {plan.bytes + plan.deferred_bytes:,}"
        )
    if alternatives:
        return str(alternatives[0].why_invalid())

    # No rule of the spec takes this placement.
    if placement.kind == "P":
        if placement.reduce_op in ("sum", "avg"):
            return "the spec does not list it in linear="
        return "only sums and averages pass through an op"
    dim = call.binding.axes[input_index][placement.dim]
    if dim is None:
        return "that dim is broadcast, or packed behind a number"
    name_in_pattern = dim.partition("[")[0]  # the dims of a run `*b` are `b[0]`, `b[1]`, ...
    if placement.split_factor > 1 and name_in_pattern in call.expanded.checked.body_split:
        return f"the body that splits '{dim}' takes no strided shards"
    return f"the spec does not split '{dim}'"
