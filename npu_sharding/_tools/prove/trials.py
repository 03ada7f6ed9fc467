"""Try the rules of one case on one sample. Nothing here needs a registered spec."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..._adapter.meta_run import MetaRun
from ..._notation.binding import bind
from ..._notation.checked import check_form
from ..._notation.expansion import Slot
from ..._notation.form import Form
from ..._notation.rules import REPLICATE, PlacementInfos, Rule, rules_of
from ..._notation.sizes import ceil_div
from ..._planning.call import GlobalCall
from ..._planning.chunks import MeshShape, distinct_sizes, starts_at_blocks
from ..._planning.plan import Plan
from ..._planning.search import choose
from ..._runtime.collectives import NoRealRanks
from .compare import is_wide_float
from .findings import Failure, Report, caught
from .harsher_data import VARIED_INTEGERS
from .sample_call import Sample
from .simulate import Simulation, result_name
from .structure import UnreadableReference, find_violation

#: No larger mesh is simulated.
_MAX_RANKS = 256
#: The search for a mesh that separates neighbouring indices stays below this size.
_MAX_RANKS_TO_SEPARATE = 64
#: The ranks' unsharded outputs may take this many bytes together, however small the sample is.
_MIN_MEMORY_BUDGET = 2**23
_NOT_SIMULATED = (
    "could not be simulated: its body gives a process group to a kernel, so neither its results "
    "nor its bytes were checked. Test it on real ranks, with testing.assert_matches_whole."
)
_MOVES_UNCOUNTED = (
    "its body does not run on meta tensors, so the plan's bytes lack what it gathers and shifts."
)


class Trial:
    """A case of a spec, bound to a sample. Its methods make plans of its rules, and test them.

    Attributes:
        rules: the case's rules on this sample, without the one that replicates everything.
        report: gets the counts, the notes and the basis. Failures are returned to the caller.
        reference_unreadable: whether some rule could not be followed through the reference.
        needs_real_ranks: the dims of each rule whose body has asked for a process group.

    Raises:
        SpecError, ShardingError: if the case does not fit the op, or the sample's shapes.
    """

    def __init__(self, sample: Sample, form: Form, report: Report | None = None) -> None:
        self.sample = sample
        self.form = form
        self.report = Report(sample.signature.name) if report is None else report
        self.binding = bind(check_form(sample.signature, form), sample.infos)
        self.rules = rules_of(self.binding)[1:]
        self.reference_unreadable = False
        self.needs_real_ranks: set[tuple[str, ...]] = set()

    def size(self, rule: Rule) -> int:
        """Return the size of the shortest dim that a rule splits. Below 2 it proves nothing.

        A linear rule splits no dim, and counts as 2.
        """
        return min((self.binding.sizes[dim] for dim in rule.dims), default=2)

    def block_of(self, rule: Rule) -> int:
        """Return the number at whose multiples the shards of a rule's dims must start."""
        return math.lcm(*map(self.binding.expanded.block_of, rule.dims))

    def note(self, rule: Rule, text: str) -> None:
        self.report.notes.append(f"'{rule.name}' of {self.sample.signature.name} {text}")

    # Making plans

    def _global_call(self, mesh: MeshShape, placements: tuple[PlacementInfos, ...]) -> GlobalCall:
        meta_run = MetaRun(self.sample.under_test.op)
        return GlobalCall(self.form, self.binding, self.sample.infos, mesh, placements, meta_run)

    def replicated_call(self, num_ranks: int = 1) -> GlobalCall:
        """Return the sample as the planner sees it, with all inputs replicated on a 1-D mesh."""
        placements = ((REPLICATE,),) * len(self.binding.expanded.inputs)
        return self._global_call((num_ranks,), placements)

    def plan(self, rules: Sequence[Rule], mesh: MeshShape) -> Plan | None:
        """Return the plan with one rule for each mesh dim, or None if the spec refuses it.

        The inputs are already placed as the rules need them, so nothing is redistributed.
        """
        plans = (Plan(call, all_rules) for call, all_rules in self._calls_for(rules, mesh))
        return next((plan for plan in plans if plan.why_invalid() is None), None)

    def _calls_for(
        self, rules: Sequence[Rule], mesh: MeshShape
    ) -> Iterator[tuple[GlobalCall, Sequence[Rule]]]:
        """Yield calls whose inputs are placed as the rules need them, each with all of its rules.

        A kernel that communicates needs a mesh dim for that. If no rule is for one, one is added.
        """
        collective = self.binding.expanded.checked.collective
        num_ranks = self.sample.arguments[collective.size] if collective and collective.size else 2
        if collective and not any(rule.fused for rule in rules):
            for fused_rule in self.rules:
                if fused_rule.fused:
                    yield from self._calls_for([*rules, fused_rule], (*mesh, num_ranks))
            return

        placements = tuple(zip(*(rule.inputs for rule in rules), strict=True))
        call = replace(
            self._global_call(mesh, placements),
            communicator_dims=tuple(i for i, rule in enumerate(rules) if rule.fused),
        )
        if collective and collective.size and call.group_size != num_ranks:
            changed = {collective.size: call.group_size}
            if self.sample.with_arguments(self.sample.arguments | changed) is None:
                return
            call = replace(call, arguments=call.arguments | changed)
        yield call, rules

    def plan_for_cut_block(self, rule: Rule) -> Plan | None:
        """Return the planner's choice for shards of a rule that start inside a block.

        Return None if there are no such shards, or if the op writes to one of them.

        Raises:
            ShardingError: if the planner refuses the call.
        """
        size, block = self.size(rule), self.block_of(rule)
        parameters = self.sample.signature.parameters
        inputs = zip(self.binding.expanded.inputs, rule.inputs, strict=True)
        writes_to_shard = any(parameters[x.key].mutated and p.kind == "S" for x, p in inputs)
        if block == 1 or rule.fused or writes_to_shard:
            return None
        for num_ranks in range(2, min(size, _MAX_RANKS_TO_SEPARATE) + 1):
            if not starts_at_blocks(size, [(1, num_ranks)], block):
                for call, _ in self._calls_for([rule], (num_ranks,)):
                    return choose(call)
        return None

    def plans_of(self, rule: Rule) -> Iterator[Plan]:
        """Yield the plans that test a rule, on a mesh dim of several sizes."""
        if rule.dim is not None:
            candidates = self._split_candidates(rule)
        elif rule.is_linear and not rule.fused:
            candidates = self._linear_candidates(rule)
        else:
            candidates = [(rule, 2), (rule, 4)]
        for variant, num_ranks in candidates:
            if num_ranks > 3 and not self._fits_in_memory(rule, num_ranks):
                self.note(rule, f"was not tried on {num_ranks} ranks. Add a smaller sample.")
            elif plan := self.plan([variant], (num_ranks,)):
                yield plan

    def _linear_candidates(self, rule: Rule) -> list[tuple[Rule, int]]:
        """Return rules and numbers of ranks that give `Partial` sums and averages."""
        candidates = [(rule, 2)]
        if not self.sample.is_large:
            candidates.append((rule, 3))
        inputs = zip(self.sample.tensors.values(), rule.inputs, strict=True)
        partial_inputs = [tensor for tensor, placement in inputs if placement.kind == "P"]
        if all(map(is_wide_float, partial_inputs)):
            candidates.append((rule.averaged(), 2))
        return candidates

    def _split_candidates(self, rule: Rule) -> list[tuple[Rule, int]]:
        """Return rules and numbers of ranks that give even, uneven, empty and strided shards."""
        is_packed = any(map(self.binding.must_divide, rule.dims))
        mesh_sizes = _mesh_sizes(self.size(rule), is_packed, self.block_of(rule))
        if rule.fused:  # a communicator is of a few sizes only, and no shard may be empty
            return [(rule, num_ranks) for num_ranks in sorted({2, 4, *mesh_sizes})]
        candidates = [(rule, num_ranks) for num_ranks in mesh_sizes]
        if not rule.body or (self.form.body and self.form.body.strided):
            candidates.append((rule.strided(2), 2))
        return candidates

    def _fits_in_memory(self, rule: Rule, num_ranks: int) -> bool:
        """Each rank holds a full-size tensor for every output that is not sharded."""
        outputs = zip(self.binding.expanded.outputs, rule.outputs, strict=True)
        unsharded = {slot.key for slot, placement in outputs if placement.kind != "S"}
        bytes_per_rank = sum(
            value.nbytes
            for key, value in self.sample.expected.items()
            if key[0] in unsharded and isinstance(value, Tensor)
        )
        budget = max(_MIN_MEMORY_BUDGET, 3 * self.sample.nbytes)
        return num_ranks <= _MAX_RANKS and num_ranks * bytes_per_rank <= budget

    def plans_of_pairs(self, rules: Sequence[Rule]) -> Iterator[Plan]:
        """Yield a plan on a 2-D mesh for each pair of the rules, and for each rule with itself."""
        mesh = (2, 2) if self.sample.is_large else (2, 3)
        in_order = sorted(rules, key=lambda rule: rule.fused)  # a kernel's shards lie innermost
        for pair in itertools.combinations_with_replacement(in_order, 2):
            plan = self.plan(pair, mesh) or self.plan(pair, (2, 2))
            if plan is not None:
                yield plan

    # Testing them

    def refute(self, rule: Rule, with_harsher_data: bool = True) -> list[Failure] | None:
        """Test a rule on the sample, in fp32, on harsher data and against the reference.

        Returns:
            The failures of the first test that fails, or `[]` if none does. None if the sample is
            too small to test the rule, or if the rule needs real ranks.
        """
        first_plan = None
        for plan in self.plans_of(rule):
            if first_plan is None:
                first_plan = plan
            if failures := self.failures(plan):
                return failures
            if rule.dims in self.needs_real_ranks:
                return None
        if first_plan is None or self.size(rule) < 2:
            if (block := self.block_of(rule)) > 1:
                self.note(rule, f"was not tried on a sample with too few blocks of {block}.")
            else:
                self.note(rule, "was not tried: this sample is too small for it.")
            return None

        fp32_sample = self.sample.in_fp32
        if fp32_sample is not self.sample:
            fp32_trial = Trial(fp32_sample, self.form, self.report)
            fp32_plans = list(itertools.islice(fp32_trial.plans_of(rule), 2))
            if failures := fp32_trial.first_failures(fp32_plans):
                return failures
            if fp32_plans:
                first_plan = fp32_plans[0]

        if with_harsher_data:
            for sample in fp32_sample.harsher_samples():
                if rule.body and sample.description == VARIED_INTEGERS:
                    continue
                self.report.basis.append(sample.description)
                if failures := self.failures(first_plan, sample):
                    return failures
        return self.structure_failures(first_plan)

    def structure_failures(self, plan: Plan) -> list[Failure]:
        """Follow the rule of a 1-D plan through the ATen ops of the reference, if there is one."""
        rule = plan.rules[0]
        reference = self.sample.under_test.reference
        if reference is None or rule.first_rank_only:  # that rule holds if the split one does
            return []
        if plan.call.group_mesh_dims:
            self.note(rule, "rests on values alone, since the reference communicates.")
            return []
        if rule.body:
            self.note(rule, "rests on values alone, as every body does.")
            return []
        try:
            with torch.device("cpu"):
                violation = find_violation(reference, plan, self.sample.arguments)
        except UnreadableReference as error:
            self.reference_unreadable = True
            self.note(rule, f"rests on values alone: {error}")
            return []
        if violation is not None:
            return [plan_failure(plan, violation.problem, result_name(plan, violation.result))]
        self.report.basis.append("the structure of the reference")
        return []

    def first_failures(self, plans: Iterable[Plan]) -> list[Failure]:
        """Return the failures of the first plan that has any."""
        for plan in plans:
            if failures := self.failures(plan):
                return failures
        return []

    def failures(self, plan: Plan, sample: Sample | None = None) -> list[Failure]:
        """Simulate a plan, and return what it gets wrong.

        `sample` has other values in the shapes of the trial's own sample, which is the default.
        """
        if sample is None:
            sample = self.sample
        prefix = f"with {sample.description}, " if sample.description else ""

        # A body's collectives may carry an Inf or a NaN to more elements than the kernel does. But
        # on "large values" and "small values" it must not overflow where the kernel does not.
        allow_non_finite = plan.runs_body and "values" not in sample.description
        compare_result = partial(sample.compare_result, allow_non_finite=allow_non_finite)
        outputs = self.binding.expanded.outputs
        aliases = [slot.key for slot in outputs if slot.operand.role == "alias"]

        failures = []
        with caught() as errors, torch.no_grad():
            simulation = Simulation(sample.under_test.op, plan, sample.arguments)
            for key, difference in simulation.differences(sample.expected, compare_result):
                if sample.expected[key] is None and key[0] in aliases:
                    continue  # the kernel leaves out an output that only repeats an input
                problem = f"{prefix}{difference}"
                output = result_name(plan, key)
                failures.append(
                    plan_failure(plan, problem, output, difference.differing, difference.absolute)
                )
        if errors and isinstance(errors[0], NoRealRanks):
            if len(plan.rules) == 1:
                self.note(plan.rules[0], _NOT_SIMULATED)
            self.needs_real_ranks.update(rule.dims for rule in plan.rules if rule.body)
            return []
        if any(self.size(rule) > 1 for rule in plan.rules):
            self.report.cases += 1
        if errors:
            (error,) = errors
            return [plan_failure(plan, f"{prefix}a rank raises {type(error).__name__}: {error}")]

        for name in simulation.overwritten:
            problem = f"a rank writes to the input '{name}'. Work on a copy."
            failures.append(plan_failure(plan, problem))
        declared = sum(transfer.bytes for transfer in plan.body_transfers())
        sent = simulation.sent_bytes - simulation.uncounted_bytes
        if plan.why_unmeasured:
            self.report.notes.append(f"{sample.signature.name}: {plan.why_unmeasured}.")
        elif sent != declared and not plan.call.group_mesh_dims:
            problem = f"its body sends {sent} bytes, and all_reduces= says {declared}"
            failures.append(plan_failure(plan, problem))
        elif simulation.uncounted_bytes:
            self.report.notes.append(f"{sample.signature.name}: {_MOVES_UNCOUNTED}")
        return failures


def plan_failure(
    plan: Plan, problem: str, output: str = "", differing: int = 0, largest: float = 0.0
) -> Failure:
    """Return a `Failure` that names the plan's rules, its mesh and its placements."""
    expanded = plan.call.expanded
    inputs = _format_placements(expanded.inputs, plan.inputs)
    outputs = _format_placements(expanded.outputs, plan.outputs)
    rules = " with ".join(f"'{rule.name}'" for rule in plan.rules)
    for i, repeat in plan.repeats.items():
        rules += f", '{expanded.inputs[i].name}' repeated {repeat.times} times"
    return Failure(
        op=plan.call.signature.name,
        problem=problem,
        rule=rules,
        mesh=plan.call.mesh,
        placements=f"{inputs} -> {outputs}",
        output=output,
        differing=differing,
        largest=largest,
    )


def _format_placements(slots: Sequence[Slot], placements: Sequence[PlacementInfos]) -> str:
    return ", ".join(
        f"{slot.name}: {' '.join(map(str, of_slot))}"
        for slot, of_slot in zip(slots, placements, strict=True)
    )


def _mesh_sizes(size: int, is_packed: bool, block: int) -> list[int]:
    """Return the numbers of ranks on which to split a dim of this size, between its blocks.

    They include the fewest ranks that give even shards, uneven shards, and an empty shard.
    """

    def shard_length(num_ranks: int) -> int:
        return ceil_div(size, num_ranks)

    def fitting(end: int) -> Iterator[int]:
        return (n for n in range(2, end) if shard_length(n) % block == 0)

    fewest_ranks: dict[str, int] = {}
    for num_ranks in fitting(size + 3):
        shard_sizes = distinct_sizes(size, [(1, num_ranks)])
        if 0 in shard_sizes:
            fewest_ranks.setdefault("empty", num_ranks)
        elif len(shard_sizes) > 1:
            fewest_ranks.setdefault("uneven", num_ranks)
        else:
            fewest_ranks.setdefault("even", num_ranks)
        if "empty" in fewest_ranks and num_ranks > 16:
            break
    mesh_sizes = set(fewest_ranks.values())

    if is_packed:  # it only splits evenly, so add the mesh that gives each rank one index
        return sorted(mesh_sizes | {max(size // block, 2)})

    # An op that mixes neighbours, as in pairs, passes if every shard starts at a multiple of 2.
    # So add meshes until the shards' lengths have no common divisor but the block.
    common_divisor = math.gcd(*map(shard_length, mesh_sizes))
    for num_ranks in fitting(_MAX_RANKS_TO_SEPARATE):
        smaller = math.gcd(common_divisor, shard_length(num_ranks))
        if smaller < common_divisor:
            mesh_sizes.add(num_ranks)
            common_divisor = smaller
    return sorted(mesh_sizes)
