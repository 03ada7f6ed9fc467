"""Plans for an op with `sequence=`, such as attention. docs/attention.md explains them.

Such a plan differs from an ordinary one in three ways. It returns the first output and the
gradients to the shards of the sequence that the inputs came in. It may repeat the key heads. And
the search prefers a plan that keeps every rank at work to one that sends fewer bytes.

Under torch's head-tail balancer one mesh dim shards the sequence, and there every shard of it is
in head-tail order: of the inputs, in the rules, and of the outputs. So each tensor's order can be
read from its placement, also by the backward op.

"The query" is the input whose shards the results follow; `_query` finds it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

from .._errors import ShardingError
from .._notation.binding import bind
from .._notation.expansion import ExpandedPattern, Factors, size_of
from .._notation.rules import REPLICATE, PlacementInfos, Rule
from .._notation.signature import set_item
from .._notation.sizes import guard_or_false
from .call import GlobalCall
from .chunks import MeshShape
from .plan import Plan, PlanMaker
from .redistribution import Repeat


def sequence_axes(call: GlobalCall, dims: tuple[Factors, ...]) -> tuple[int, ...]:
    """Return which of a tensor's dims are sequences."""
    return _axes_named(call.form.sequence, dims)


@lru_cache(maxsize=1024)
def _axes_named(names: str, dims: tuple[Factors, ...]) -> tuple[int, ...]:
    named = [(name,) for name in names.split()]
    return tuple(axis for axis, dim in enumerate(dims) if dim in named)


def _query(call: GlobalCall) -> int:
    """Return the first input that has the first dim in `sequence=`.

    In a backward op, one whose gradient is returned goes before the others.
    """
    return _query_of(call.expanded, call.binding.factors, call.form.sequence)


@lru_cache(maxsize=256)
def _query_of(
    expanded: ExpandedPattern, factors: tuple[tuple[Factors, ...], ...], sequence: str
) -> int:
    candidates = [i for i, dims in enumerate(factors) if (sequence.split()[0],) in dims]
    with_gradient = {slot.source for slot in expanded.outputs}
    return min(candidates, key=lambda i: i not in with_gradient, default=0)


def _sequence_mesh_dims(call: GlobalCall, i: int, min_ranks: int = 2) -> list[int]:
    """Return the mesh dims, of `min_ranks` or more, that shard a sequence of input `i`."""
    axes = sequence_axes(call, call.binding.factors[i])
    return [
        mesh_dim
        for mesh_dim, placement in enumerate(call.placements[i])
        if call.mesh[mesh_dim] >= min_ranks and placement.dim in axes
    ]


def all_sequence_mesh_dims(call: GlobalCall) -> set[int]:
    """Return the mesh dims that shard a sequence of any input."""
    inputs = range(len(call.placements))
    return {mesh_dim for i in inputs for mesh_dim in _sequence_mesh_dims(call, i)}


def in_head_tail_order(
    placements: PlacementInfos, axes: Sequence[int], mesh: MeshShape
) -> PlacementInfos:
    """Return what a tensor's placements mean under the balancer, if `axes` are its sequences."""
    return tuple(
        placement._replace(head_tail=True) if placement.dim in axes and ranks > 1 else placement
        for placement, ranks in zip(placements, mesh, strict=True)
    )


def balanced(call: GlobalCall) -> GlobalCall:
    """Return the call with each shard of a sequence marked as being in head-tail order."""
    start = f"{call.signature.name}: torch's head-tail balancer is on, but"
    if len(mesh_dims := all_sequence_mesh_dims(call)) > 1:
        raise ShardingError(
            f"{start} the mesh dims {sorted(mesh_dims)} all shard the sequence, and it does not "
            "say which it is for. Shard the sequence on one, or turn the balancer off."
        )
    placements = []
    for i, slot in enumerate(call.expanded.inputs):
        for mesh_dim in _sequence_mesh_dims(call, i):
            placement, chunks = call.placements[i][mesh_dim], 2 * call.mesh[mesh_dim]
            length = call.inputs[i].shape[placement.dim]
            if placement.split_factor > 1 or not guard_or_false(length % chunks == 0):
                raise ShardingError(
                    f"{start} '{slot.name}' is not cut in {chunks} equal chunks by one mesh dim. "
                    "Pad the sequence, or turn the balancer off."
                )
        axes = sequence_axes(call, call.binding.factors[i])
        placements.append(in_head_tail_order(call.placements[i], axes, call.mesh))
    return replace(call, placements=tuple(placements))


def final_placements(call: GlobalCall, output: int, placements: PlacementInfos) -> PlacementInfos:
    """Return the placements in which the caller gets an output that the rules left in these.

    The first output goes to the query's shards of the sequence, and a gradient to its input's.
    """
    slot, query = call.expanded.outputs[output], _query(call)
    if output > 0 and slot.source is None:
        return placements
    model = query if slot.source is None else slot.source
    of_query = _sequence_mesh_dims(call, query, min_ranks=1)
    final = list(placements)
    for mesh_dim in _sequence_mesh_dims(call, model, min_ranks=1):
        shard = call.placements[model][mesh_dim]
        sequence = call.binding.factors[model][shard.dim]
        if mesh_dim in of_query and sequence in slot.dims:
            final[mesh_dim] = shard._replace(dim=slot.dims.index(sequence))
    return tuple(final)


def query_placements(call: GlobalCall) -> PlacementInfos | None:
    """Return placements that shard the first output as the query is sharded.

    Return None if the query's sequence is not sharded.
    """
    query = _query(call)
    if not _sequence_mesh_dims(call, query):
        return None
    output_dims, query_dims = call.expanded.outputs[0].dims, call.binding.factors[query]
    has_same_sequences = sequence_axes(call, output_dims) == sequence_axes(call, query_dims)
    has_same_axes = len(output_dims) == len(query_dims) and has_same_sequences
    placements = tuple(
        placement if placement.kind == "S" and has_same_axes else REPLICATE
        for placement in call.placements[query]
    )
    return final_placements(call, 0, placements)


class ContextPlan(Plan):
    """A plan for an op with `sequence=`. Its `call` has the inputs after their `repeats`."""

    def __init__(
        self,
        original_call: GlobalCall,
        call: GlobalCall,
        repeats: dict[int, Repeat],
        rules: Sequence[Rule],
    ) -> None:
        super().__init__(call, rules)
        self.original_call, self.repeats = original_call, repeats
        self.sequence_mesh_dims = _sequence_mesh_dims(call, _query(call))

    @cached_property
    def final_outputs(self) -> tuple[PlacementInfos, ...]:
        pairs = enumerate(self.outputs)
        return tuple(
            [final_placements(self.call, output, placements) for output, placements in pairs]
        )

    @cached_property
    def idle_mesh_dims(self) -> int:  # type: ignore[override]
        """Count the mesh dims that divide the query, and on which a rank has no work of its own."""
        query, count = self.call.placements[_query(self.call)], 0
        for ranks, placement, rule in zip(self.call.mesh, query, self.rules, strict=True):
            if ranks > 1 and placement != REPLICATE:
                count += rule.dim is None or self.has_empty_shard(rule.dim)
        return count

    @cached_property
    def is_forward(self) -> bool:
        return all(slot.source is None for slot in self.call.expanded.outputs)

    @property
    def deferred_bytes(self) -> int:
        """The backward pass reverses each redistribution, and repeats each all-gather."""
        total = super().deferred_bytes
        needs_grad = any(x.requires_grad for x in self.call.inputs)
        if self.sequence_mesh_dims and needs_grad and self.is_forward:
            for transfer in self.redistribution_transfers:
                total += transfer.bytes * (2 if transfer.collective == "all-gather" else 1)
        return total

    @cached_property
    def redistributes_before_saving(self) -> bool:
        """Whether autograd should save redistributed inputs, so that the backward op need not
        redistribute them again."""
        if not self.is_forward:
            return False
        if self.repeats:
            return True
        for i, placements in enumerate(self.call.placements):
            communicates = any(step.communicates for step in self.input_steps[i])
            if communicates and self.saved_placements(i) != placements:
                return True
        return False

    def saved_placements(self, i: int) -> PlacementInfos:
        """Return the placements in which autograd saves input `i`.

        They are those of the rules, but before the sequence is gathered, which would cost memory.
        """
        placements = self.inputs[i]
        axes = sequence_axes(self.call, self.call.binding.factors[i])
        for step in reversed(self.input_steps[i]):
            if step.kind != "all-gather" or step.old.dim not in axes:
                break
            placements = step.before
        if i != _query(self.call):
            return placements
        # An empty slice of a replicated query would count as an idle rank, and the backward op
        # would then move the saved inputs.
        saved = list(placements)
        for mesh_dim, rule in enumerate(self.rules):
            was_replicated = self.call.placements[i][mesh_dim] == REPLICATE
            if was_replicated and rule.dim is not None and self.has_empty_shard(rule.dim):
                saved[mesh_dim] = REPLICATE
        return tuple(saved)

    def why_invalid(self) -> str | None:
        call = self.call
        if self.repeats and call.expanded.split_factor_dims[0] not in self.splits:
            return "it repeats slices that it does not split"
        for rule, ranks in zip(self.rules, call.mesh, strict=True):
            if not rule.head_tail:
                continue
            for dim in rule.dims:
                if not guard_or_false(call.binding.sizes[dim] % (2 * ranks) == 0):
                    return f"'{dim}' cannot be cut in {2 * ranks} equal chunks"
        return super().why_invalid()

    def _has_valid_split_factors(self, dim: str) -> bool:
        """A sequence may also be traded for a dim, such as the heads, that later mesh dims shard.

        The new shard then lies within theirs, and its split factor is the number of their ranks.
        """
        mesh_dims, split_factors = self.splits[dim], self.split_factors
        is_nested, later_ranks = dim not in self.call.form.sequence.split(), 1
        for mesh_dim in reversed(mesh_dims):
            expected = later_ranks if mesh_dim in self.sequence_mesh_dims else 1
            is_nested &= split_factors[dim, mesh_dim] == expected
            later_ranks *= self.call.mesh[mesh_dim]
        is_strided = any(split_factors[dim, mesh_dim] != 1 for mesh_dim in mesh_dims)
        size = self.call.binding.sizes[dim]
        if not (is_nested and is_strided and guard_or_false(size % later_ranks == 0)):
            return super()._has_valid_split_factors(dim)
        return all(
            placement.split_factor in (1, split_factors[dim, mesh_dim])
            for mesh_dim in mesh_dims
            for placement in self.rules[mesh_dim].inputs
        )


def options(call: GlobalCall, usual: Sequence[Sequence[Rule]]) -> list[list[Rule]]:
    """Adapt the rules that are tried on each mesh dim to an op with `sequence=`.

    A sequence is split only on a mesh dim on which it came sharded. There, another dim may also be
    split within the shards of later mesh dims.
    """
    sequences = call.form.sequence.split()
    of_query, of_any_input = _sequence_mesh_dims(call, _query(call)), all_sequence_mesh_dims(call)
    adapted = []
    for mesh_dim, rules in enumerate(usual):
        is_balanced = any(placements[mesh_dim].head_tail for placements in call.placements)
        kept = []
        for rule in rules:
            if call.mesh[mesh_dim] == 1 or set(rule.dims).isdisjoint(sequences):
                kept.append(rule)
            elif mesh_dim in (of_query if sequences[0] in rule.dims else of_any_input):
                kept += head_tail_rules(call, rule) if is_balanced else [rule]
        if mesh_dim in of_query:
            of_other_dims = [
                rule
                for rule in kept
                if rule.dims and rule.split_factor == 1 and set(rule.dims).isdisjoint(sequences)
            ]
            for split_factor in sorted(_subset_products(call.mesh[mesh_dim + 1 :]) - {1}):
                kept += [rule.strided(split_factor) for rule in of_other_dims]
        adapted.append(kept)
    return adapted


def head_tail_rules(call: GlobalCall, rule: Rule) -> list[Rule]:
    """Return the rule in head-tail order; or none if that cannot run, or would shard a dim that
    is no sequence, whose order no later op could know."""
    if rule.split_factor > 1 or (rule.body and not (call.form.body and call.form.body.strided)):
        return []
    shapes = (*call.binding.factors, *(slot.dims for slot in call.expanded.outputs))
    for dims, placement in zip(shapes, (*rule.inputs, *rule.outputs), strict=True):
        if placement.kind == "S" and placement.dim not in sequence_axes(call, dims):
            return []
    return [rule.balanced()]


def _subset_products(sizes: Sequence[int]) -> set[int]:
    return {math.prod(chosen) for chosen in itertools.product(*({1, size} for size in sizes))}


def variants(call: GlobalCall) -> Iterator[tuple[PlanMaker, GlobalCall]]:
    """Yield the call as it is, and then with each useful number of repeats of the key heads.

    Each comes with a function that makes a plan for it.
    """
    yield partial(ContextPlan, call, call, {}), call
    if not may_repeat(call):
        return
    groups, group_size = (int(call.binding.sizes[dim]) for dim in call.expanded.split_factor_dims)
    query = zip(call.mesh, call.placements[_query(call)], strict=True)
    rank_counts = _subset_products([ranks for ranks, placement in query if placement != REPLICATE])
    repeats = set()
    for ranks in rank_counts:
        needed = math.lcm(groups, ranks) // groups  # for the ranks to divide the groups evenly
        repeats.add(needed if group_size % needed == 0 else group_size)
    for times in sorted(repeats - {1}):
        yield with_repeats(call, times)


def may_repeat(call: GlobalCall) -> bool:
    """Whether the call allows what grouped-query attention does: to repeat each key head.

    The pattern must have a dim `(n g)`, of `n` groups of `g`, and split both factors. An input that
    has only `n` is shared within a group. To repeat its slices makes more and smaller groups, and
    no output, size argument or mutated input may be able to tell.
    """
    expanded = call.expanded
    if len(expanded.split_factor_dims) != 2 or expanded.items:
        return False
    n, g = expanded.split_factor_dims
    if not {n, g} <= set(expanded.checked.split) or guard_or_false(call.binding.sizes[n] <= 1):
        return False

    def depends_on_grouping(dim: Factors) -> bool:
        return bool({n, g} & set(dim)) and (n, g) not in itertools.pairwise(dim)

    for slot in expanded.outputs:
        reductions = dict(slot.operand.reductions)
        if slot.source is not None or reductions.get(n) != reductions.get(g):
            return False
    for slot in expanded.outputs + expanded.sizes:
        if any(map(depends_on_grouping, slot.dims)):
            return False
    for slot, dims in zip(expanded.inputs, call.binding.factors, strict=True):
        for dim in filter(depends_on_grouping, dims):
            if call.signature.parameters[slot.key].mutated or dim[0] != n or g in dim:
                return False
    return True


def with_repeats(call: GlobalCall, times: int) -> tuple[PlanMaker, GlobalCall]:
    """Return one of `variants`: the call with each shared slice repeated so many times."""
    expanded, sizes = call.expanded, call.binding.sizes
    n, g = expanded.split_factor_dims
    arguments, placements, repeats = dict(call.arguments), list(call.placements), {}
    for i, (slot, info) in enumerate(zip(expanded.inputs, call.inputs, strict=True)):
        for axis, dim in enumerate(call.binding.factors[i]):
            if dim[:1] == (n,) and g not in dim:
                placements[i] = _in_whole_slices(placements[i], axis, int(sizes[n]), call.mesh)
                repeats[i] = Repeat(axis, size_of(dim[1:], sizes) or 1, times, placements[i])
                shape = repeats[i].shape_after(info.shape)
                set_item(arguments, slot.key, slot.index, replace(info, shape=shape, strides=None))
    binding = bind(expanded.checked, arguments)
    repeated = replace(call, binding=binding, arguments=arguments, placements=tuple(placements))
    return partial(ContextPlan, call, repeated, repeats), repeated


def _in_whole_slices(
    placements: PlacementInfos, axis: int, slices: int, mesh: MeshShape
) -> PlacementInfos:
    """Return placements in which each rank has equally many whole slices, and can repeat them."""
    mesh_dims = [mesh_dim for mesh_dim, p in enumerate(placements) if p.dim == axis]
    is_strided = any(placements[mesh_dim].split_factor != 1 for mesh_dim in mesh_dims)
    if not is_strided and slices % math.prod(mesh[mesh_dim] for mesh_dim in mesh_dims) == 0:
        return placements
    return tuple(REPLICATE if placement.dim == axis else placement for placement in placements)
