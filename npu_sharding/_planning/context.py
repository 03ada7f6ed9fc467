"""Plans for an op with `sequence=`, such as attention. docs/attention.md explains them.

Beyond an ordinary plan, such a one puts the first output and the gradients back where a sharded
sequence was, may repeat the key heads, and keeps every rank at work before it counts bytes.

Under torch's head-tail balancer one mesh dim shards the sequence, and there every shard of it is
in head-tail order: of the inputs, in the rules, and of the outputs. So each tensor's order can be
read from its placement, also by the backward op.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from .._errors import ShardingError
from .._notation.binding import Factors, bind, guard_or_false, size_of
from .._notation.rules import REPLICATE, PlacementInfos, Rule
from .._notation.signature import set_item
from .call import GlobalCall
from .plan import Plan
from .redistribution import Repeat


def sequence_axes(call: GlobalCall, dims: Sequence[Factors]) -> list[int]:
    """Return which of a tensor's dims are sequences."""
    sequences = [(name,) for name in call.form.sequence.split()]
    return [axis for axis, dim in enumerate(dims) if dim in sequences]


def _query(call: GlobalCall) -> int:
    """Return the input whose shards the results follow: the first that has the first sequence.

    In a backward op it is the first such one that gets a gradient.
    """
    first = (call.form.sequence.split()[0],)
    holders = [i for i, dims in enumerate(call.binding.factors) if first in dims]
    sources = {slot.source for slot in call.expanded.outputs}
    return min(holders, key=lambda i: i not in sources, default=0)


def _sequence_mesh_dims(call: GlobalCall, i: int, least: int = 2) -> list[int]:
    """Return the mesh dims, of `least` ranks or more, that shard a sequence of input `i`."""
    axes = sequence_axes(call, call.binding.factors[i])
    return [m for m, p in enumerate(call.placements[i]) if call.mesh[m] >= least and p.dim in axes]


def sharding_mesh_dims(call: GlobalCall) -> set[int]:
    """Return the mesh dims that shard a sequence of any input."""
    return {m for i in range(len(call.placements)) for m in _sequence_mesh_dims(call, i)}


def in_head_tail_order(
    placements: PlacementInfos, axes: Sequence[int], mesh: Sequence[int]
) -> PlacementInfos:
    """Return what a tensor's places mean under the balancer, if `axes` are its sequences."""
    return tuple(
        placement._replace(head_tail=True) if placement.dim in axes and ranks > 1 else placement
        for placement, ranks in zip(placements, mesh, strict=True)
    )


def balanced(call: GlobalCall) -> GlobalCall:
    """Take the shards of the sequence for those of torch's head-tail balancer."""
    start = f"{call.signature.name}: torch's head-tail balancer is on, but"
    if len(mesh_dims := sharding_mesh_dims(call)) > 1:
        raise ShardingError(
            f"{start} the mesh dims {sorted(mesh_dims)} all shard the sequence, and it does not "
            "say which it is for. Shard the sequence on one, or turn the balancer off."
        )
    placements = []
    for i, slot in enumerate(call.expanded.inputs):
        for m in _sequence_mesh_dims(call, i):
            placement, chunks = call.placements[i][m], 2 * call.mesh[m]
            if placement.split_factor > 1 or not guard_or_false(
                call.inputs[i].shape[placement.dim] % chunks == 0
            ):
                raise ShardingError(
                    f"{start} '{slot.name}' is not cut in {chunks} equal chunks by one mesh dim. "
                    "Pad the sequence, or turn the balancer off."
                )
        axes = sequence_axes(call, call.binding.factors[i])
        placements.append(in_head_tail_order(call.placements[i], axes, call.mesh))
    return replace(call, placements=tuple(placements))


def final_places(call: GlobalCall, n: int, placements: PlacementInfos) -> PlacementInfos:
    """Return where the caller gets output `n`, which a rule has left in `places`.

    The first output goes to the query's shards of the sequence, and a gradient to its input's.
    """
    slot, query = call.expanded.outputs[n], _query(call)
    if n > 0 and slot.source is None:
        return placements
    i = query if slot.source is None else slot.source
    final = list(placements)
    for m in set(_sequence_mesh_dims(call, query, 1)) & set(_sequence_mesh_dims(call, i, 1)):
        given = call.placements[i][m]
        if (dim := call.binding.factors[i][given.dim]) in slot.dims:
            final[m] = given._replace(dim=slot.dims.index(dim))
    return tuple(final)


def query_places(call: GlobalCall) -> PlacementInfos | None:
    """Return the first output's places if it lay as the query does; None if no sequence is cut."""
    query = _query(call)
    if not _sequence_mesh_dims(call, query):
        return None
    own, dims = call.expanded.outputs[0].dims, call.binding.factors[query]
    has_same_axes = len(own) == len(dims) and sequence_axes(call, own) == sequence_axes(call, dims)
    placements = tuple(
        p if p.kind == "S" and has_same_axes else REPLICATE for p in call.placements[query]
    )
    return final_places(call, 0, placements)


class ContextPlan(Plan):
    """`call` has the repeated inputs, in the places in which they are repeated."""

    def __init__(
        self, given: GlobalCall, call: GlobalCall, repeats: dict[int, Repeat], rules: Sequence[Rule]
    ) -> None:
        super().__init__(call, rules)
        self.original_call, self.repeats = given, repeats
        self.sequence_mesh_dims = _sequence_mesh_dims(call, _query(call))
        self.final_outputs = tuple(
            final_places(call, n, placements) for n, placements in enumerate(self.outputs)
        )

    @cached_property
    def idle_mesh_dims(self) -> int:  # type: ignore[override]
        call = self.call
        return sum(
            ranks > 1 and came != REPLICATE and (rule.dim is None or self.leaves_empty(rule.dim))
            for ranks, came, rule in zip(
                call.mesh, call.placements[_query(call)], self.rules, strict=True
            )
        )

    @property
    def is_forward(self) -> bool:
        return all(slot.source is None for slot in self.call.expanded.outputs)

    @property
    def deferred_bytes(self) -> int:
        """The gradients go each way back. What was gathered is gathered again, too."""
        needs_grad = any(x.requires_grad for x in self.call.inputs)
        if not (self.sequence_mesh_dims and needs_grad and self.is_forward):
            return super().deferred_bytes
        back = (
            t.bytes * (2 if t.collective == "all-gather" else 1)
            for t in self.redistribution_transfers
        )
        return super().deferred_bytes + sum(back)

    @cached_property
    def moves_before_saving(self) -> bool:
        """Whether inputs should move before autograd saves them, to spare the backward op that."""
        if not self.is_forward:
            return False
        return bool(self.repeats) or any(
            self.saved_places(i) != placements
            and any(step.communicates for step in self.input_steps[i])
            for i, placements in enumerate(self.call.placements)
        )

    def saved_places(self, i: int) -> PlacementInfos:
        """Return the places in which an input waits for the backward pass: all but gathered."""
        placements = self.inputs[i]
        axes = sequence_axes(self.call, self.call.binding.factors[i])
        for step in reversed(self.input_steps[i]):
            if step.kind != "all-gather" or step.old.dim not in axes:
                break
            placements = step.before
        return placements

    def why_invalid(self) -> str | None:
        call = self.call
        if self.repeats and call.expanded.split_factor_dims[0] not in self.splits:
            return "it repeats slices that it does not split"
        for rule, ranks in zip(self.rules, call.mesh, strict=True):
            for dim in rule.dims if rule.head_tail else ():
                if not guard_or_false(call.binding.sizes[dim] % (2 * ranks) == 0):
                    return f"'{dim}' cannot be cut in {2 * ranks} equal chunks"
        return super().why_invalid()

    def _is_an_inputs_order(self, dim: str) -> bool:
        """A sequence may also be traded for a dim that later mesh dims have cut already."""
        later, is_nested = 1, dim not in self.call.form.sequence.split()
        for m in reversed(self.splits[dim]):
            is_nested &= self.split_factors[dim, m] == (
                later if m in self.sequence_mesh_dims else 1
            )
            later *= self.call.mesh[m]
        is_plain = all(self.split_factors[dim, m] == 1 for m in self.splits[dim])
        if is_nested and not is_plain and guard_or_false(self.call.binding.sizes[dim] % later == 0):
            return all(
                p.split_factor in (1, self.split_factors[dim, m])
                for m in self.splits[dim]
                for p in self.rules[m].inputs
            )
        return super()._is_an_inputs_order(dim)


def options(call: GlobalCall, usual: Sequence[Sequence[Rule]]) -> list[list[Rule]]:
    """A sequence splits only where it came split. There, others may split within later cuts."""
    sequences = call.form.sequence.split()
    of_query, of_any = _sequence_mesh_dims(call, _query(call)), sharding_mesh_dims(call)
    found = []
    for m, rules in enumerate(usual):
        is_balanced = any(placements[m].head_tail for placements in call.placements)
        own = []
        for rule in rules:
            if call.mesh[m] == 1 or set(rule.dims).isdisjoint(sequences):
                own.append(rule)
            elif m in (of_query if sequences[0] in rule.dims else of_any):
                own += head_tail_rules(call, rule) if is_balanced else [rule]
        others = [
            r for r in own if r.dims and r.split_factor == 1 and set(r.dims).isdisjoint(sequences)
        ]
        counts = sorted(_products(call.mesh[m + 1 :]) - {1}) if m in of_query else []
        found.append(own + [rule.strided(count) for count in counts for rule in others])
    return found


def head_tail_rules(call: GlobalCall, rule: Rule) -> list[Rule]:
    """Return the rule in head-tail order, unless that cannot run or be read from a placement."""
    if rule.split_factor > 1 or (rule.body and not (call.form.body and call.form.body.strided)):
        return []
    shapes = (*call.binding.factors, *(slot.dims for slot in call.expanded.outputs))
    for dims, placement in zip(shapes, (*rule.inputs, *rule.outputs), strict=True):
        if placement.kind == "S" and placement.dim not in sequence_axes(call, dims):
            return []
    return [rule.balanced()]


def _products(sizes: Sequence[int]) -> set[int]:
    return {math.prod(chosen) for chosen in itertools.product(*({1, size} for size in sizes))}


def variants(call: GlobalCall) -> Iterator[tuple[Callable[[Sequence[Rule]], Plan], GlobalCall]]:
    """Yield a maker of plans and its call: as it is, then with each useful number of repeats."""
    yield partial(ContextPlan, call, call, {}), call
    if not may_repeat(call):
        return
    groups, members = (int(call.binding.sizes[dim]) for dim in call.expanded.split_factor_dims)
    query = call.placements[_query(call)]
    ranks = _products(
        [n for n, placement in zip(call.mesh, query, strict=True) if placement != REPLICATE]
    )
    needed = {math.lcm(groups, count) // groups for count in ranks}
    for times in sorted({members if members % r else r for r in needed} - {1}):
        yield with_repeats(call, times)


def may_repeat(call: GlobalCall) -> bool:
    """Where `(n g)` splits by both factors, an input that has only `n` is shared by the `g` of a
    group. Its slices may then be repeated, which makes more and smaller groups.

    Nothing else may tell that the groups have changed: no output, size or written input.
    """
    expanded = call.expanded
    if len(expanded.split_factor_dims) != 2 or expanded.items:
        return False
    n, g = expanded.split_factor_dims
    if not {n, g} <= set(expanded.checked.split) or guard_or_false(call.binding.sizes[n] <= 1):
        return False

    def hides_the_groups(dim: Factors) -> bool:
        return (n, g) in itertools.pairwise(dim) or not {n, g} & set(dim)

    for slot in expanded.outputs:
        reductions = dict(slot.operand.reductions)
        if slot.source is not None or reductions.get(n) != reductions.get(g):
            return False
    if not all(hides_the_groups(d) for s in expanded.outputs + expanded.sizes for d in s.dims):
        return False
    for slot, dims in zip(expanded.inputs, call.binding.factors, strict=True):
        telling = [dim for dim in dims if not hides_the_groups(dim)]
        if telling and call.signature.parameters[slot.key].mutated:
            return False
        if any(dim[0] != n or g in dim for dim in telling):
            return False
    return True


def with_repeats(
    call: GlobalCall, times: int
) -> tuple[Callable[[Sequence[Rule]], Plan], GlobalCall]:
    """Return a maker of plans that repeat the shared slices, and the call that they lead to."""
    expanded, sizes = call.expanded, call.binding.sizes
    n, g = expanded.split_factor_dims
    arguments, placements, repeats = dict(call.arguments), list(call.placements), {}
    for i, (slot, info) in enumerate(zip(expanded.inputs, call.inputs, strict=True)):
        for axis, dim in enumerate(call.binding.factors[i]):
            if dim[:1] == (n,) and g not in dim:
                placements[i] = _in_whole_slices(placements[i], axis, int(sizes[n]), call.mesh)
                repeats[i] = Repeat(axis, size_of(dim[1:], sizes) or 1, times, placements[i])
                shape = repeats[i].shape_after(info.shape)
                set_item(arguments, slot.key, slot.index, replace(info, shape=shape))
    binding = bind(expanded.checked, arguments)
    repeated = replace(call, binding=binding, arguments=arguments, placements=tuple(placements))
    return partial(ContextPlan, call, repeated, repeats), repeated


def _in_whole_slices(
    placements: PlacementInfos, axis: int, slices: int, mesh: Sequence[int]
) -> PlacementInfos:
    """A rank can repeat its own slices only if each has equally many, and whole ones."""
    splits = [
        (placement, ranks)
        for placement, ranks in zip(placements, mesh, strict=True)
        if placement.dim == axis
    ]
    if (
        all(placement.split_factor == 1 for placement, _ in splits)
        and slices % math.prod(n for _, n in splits) == 0
    ):
        return placements
    return tuple(REPLICATE if placement.dim == axis else placement for placement in placements)
