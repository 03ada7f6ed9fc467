"""The rules of a bound call. A rule gives each tensor a placement, on one mesh dim."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from .binding import ShapeBinding
from .checked import LinearGroup
from .expansion import ExpandedPattern, Factors, Slot, size_of


class PlacementInfo(NamedTuple):
    """A placement as plain data, free of DTensor's classes.

    Attributes:
        kind: `Replicate`, `Shard` or `Partial`.
        dim: the tensor dim of a shard; -1 for the other kinds.
        split_factor: above 1 for a `_StridedShard`. The dim is then that many blocks, and a rank
            holds its chunk of each.
        reduce_op: that of a `Partial`; empty for the other kinds.
        head_tail: whether rank i of W holds chunks i and 2W-1-i of 2W. torch's context
            parallelism balances causal attention so, and still labels the result `Shard`.
    """

    kind: Literal["R", "S", "P"]
    dim: int = -1
    split_factor: int = 1
    reduce_op: str = ""
    head_tail: bool = False

    @property
    def is_contiguous(self) -> bool:
        """Whether a rank's shard is one range of the dim."""
        return self.split_factor == 1 and not self.head_tail

    def __str__(self) -> str:
        if self.kind == "S" and self.is_contiguous:
            return f"S({self.dim})"
        if self.kind == "S":
            return f"S({self.dim}/{'head-tail' if self.head_tail else self.split_factor})"
        return self.kind if self.reduce_op in ("", "sum") else f"P({self.reduce_op})"


REPLICATE = PlacementInfo("R")
PARTIAL = PlacementInfo("P", reduce_op="sum")
PlacementInfos = tuple[PlacementInfo, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """On one mesh dim, inputs in these placements give outputs in those.

    Attributes:
        splits: each named dim that it splits, with the split factor.
        body: whether the ranks run the spec's body in place of the op.
        head_tail: whether its shards are in head-tail order.
        first_rank_only: dims that stay whole, although the result must be a sum over the ranks.
            Each rank but the first gets zeros for the inputs that have one.
        fused: whether it is for a mesh dim over which the kernel itself communicates.
    """

    name: str
    inputs: PlacementInfos
    outputs: PlacementInfos
    splits: tuple[tuple[str, int], ...] = ()
    body: bool = False
    head_tail: bool = False
    first_rank_only: tuple[str, ...] = ()
    fused: bool = False

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(dim for dim, _ in self.splits)

    @property
    def dim(self) -> str | None:
        """The first of the dims that it splits."""
        return self.splits[0][0] if self.splits else None

    @property
    def split_factor(self) -> int:
        return self.splits[0][1] if self.splits else 1

    @cached_property
    def is_replicated(self) -> bool:
        return all(placement == REPLICATE for placement in self.inputs)

    @cached_property
    def first_partial_input(self) -> PlacementInfo | None:
        return next((placement for placement in self.inputs if placement.kind == "P"), None)

    @cached_property
    def is_linear(self) -> bool:
        return self.first_partial_input is not None and not (self.splits or self.first_rank_only)

    @cached_property
    def is_plain_split(self) -> bool:
        """Whether it takes only whole tensors and ordinary shards, and runs no body."""
        has_usual_outputs = all(p.reduce_op in ("", "sum") for p in self.outputs)
        has_usual_inputs = all(p.kind != "P" and p.is_contiguous for p in self.inputs)
        return has_usual_inputs and has_usual_outputs and not (self.body or self.first_rank_only)

    def strided(self, split_factor: int) -> Rule:
        """Return this rule for strided shards."""
        rule = self._map("S", lambda p: p._replace(split_factor=p.split_factor * split_factor))
        splits = tuple((dim, split_factor) for dim in self.dims)
        return replace(rule, name=f"{self.name} in {split_factor} blocks", splits=splits)

    def balanced(self) -> Rule:
        """Return this rule for shards in head-tail order."""
        rule = self._map("S", lambda placement: placement._replace(head_tail=True))
        return replace(rule, name=f"{self.name} head-tail", head_tail=True)

    def averaged(self) -> Rule:
        """Return this linear rule for `Partial("avg")`."""
        rule = self._map("P", lambda placement: placement._replace(reduce_op="avg"))
        return Rule(f"{self.name} (avg)", rule.inputs, rule.outputs)

    def _map(self, kind: str, change: Callable[[PlacementInfo], PlacementInfo]) -> Rule:
        """Apply `change` to each placement of one kind."""
        inputs = tuple(change(p) if p.kind == kind else p for p in self.inputs)
        outputs = tuple(change(p) if p.kind == kind else p for p in self.outputs)
        return Rule(self.name, inputs, outputs, self.splits, self.body)


def rules_of(binding: ShapeBinding) -> tuple[Rule, ...]:
    """Return the rules of a call. The first is always all-replicate."""
    # Only these sizes are part of the cache's key, so that calls of other shapes can hit it.
    expanded, sizes, factors = binding
    factor_sizes = []
    for dim in expanded.split_factor_dims:
        if dim in sizes:
            factor_sizes.append((dim, int(sizes[dim])))
    return _rules(expanded, factors, tuple(sizes), tuple(factor_sizes))


@lru_cache(maxsize=512)
def _rules(
    expanded: ExpandedPattern,
    factors: tuple[tuple[Factors, ...], ...],
    bound_dims: tuple[str, ...],
    factor_sizes: tuple[tuple[str, int], ...],
) -> tuple[Rule, ...]:
    inputs, outputs = (REPLICATE,) * len(expanded.inputs), (REPLICATE,) * len(expanded.outputs)
    rules = [Rule("replicate", inputs, outputs)]
    sizes = dict(factor_sizes)
    for split_item in expanded.checked.split:
        # A run gives one rule for each of its dims. `s+t` gives one that splits both.
        dims_by_name = [expanded.dims_of(name) for name in split_item.split("+")]
        for dims in zip(*dims_by_name, strict=False):
            if all(dim in bound_dims and sizes.get(dim) != 1 for dim in dims):
                rules.append(_split_rule(expanded, factors, sizes, split_item, dims))
                if _must_sum(expanded, split_item) and {*rules[-1].outputs} <= {PARTIAL, REPLICATE}:
                    rules.append(_first_rank_rule(rules[-1]))
    for group in expanded.checked.linear:
        rule = _linear_rule(expanded, group)
        if rule.is_linear:  # else all of the group's inputs are absent from this call
            rules.append(rule)
    if expanded.checked.collective:
        fused = [_fused_rule(expanded, rule) for rule in rules]
        return (*(rule for rule in rules if not rule.first_rank_only), *filter(None, fused))
    return tuple(rules)


def _must_sum(expanded: ExpandedPattern, split_item: str) -> bool:
    """Whether the ranks may have to give terms of a sum over this dim, even if it cannot be split.

    That is so if the kernel reduces the result, or adds it to a `Partial` input in place.
    """
    checked = expanded.checked
    operands = [x for x in checked.inputs.values() if checked.signature.parameters[x.name].mutated]
    operands += [output for _, output in checked.outputs if output.collective]
    is_summed = any(split_item.split("+")[0] in operand.sums for operand in operands)
    return is_summed and split_item not in checked.body_split


def _first_rank_rule(split_rule: Rule) -> Rule:
    """Return the rule in which the first rank's shard is the whole dim."""
    inputs = tuple(REPLICATE if p.kind == "S" else p for p in split_rule.inputs)
    name = f"{'+'.join(split_rule.dims)} on the first rank"
    return Rule(name, inputs, split_rule.outputs, first_rank_only=split_rule.dims)


def _fused_rule(expanded: ExpandedPattern, rule: Rule) -> Rule | None:
    """Return what a rule becomes where the kernel communicates; None if the two do not fit."""
    inputs, outputs = list(rule.inputs), list(rule.outputs)
    kinds = []
    for slots, placements, needed in (
        (expanded.inputs, inputs, REPLICATE),  # what an all-gather gives
        (expanded.outputs, outputs, PARTIAL),  # what a reduction takes
    ):
        for i, slot in enumerate(slots):
            if (collective := slot.operand.collective) is None:
                continue
            if placements[i] != needed:
                return None
            axis = slot.fused_axis
            placements[i] = REPLICATE if axis is None else PlacementInfo("S", axis)
            kinds.append(collective.kind)
    name = f"{rule.name}, with {' and '.join(dict.fromkeys(kinds)) or 'no collective'}"
    return replace(rule, name=name, inputs=tuple(inputs), outputs=tuple(outputs), fused=True)


def _split_rule(
    expanded: ExpandedPattern,
    factors: Sequence[Sequence[Factors]],
    sizes: dict[str, int],
    split_item: str,
    dims: tuple[str, ...],
) -> Rule:
    """Return the rule that splits `dims`, for which `split_item` stands in `split=`."""

    def placement_of(shape: Sequence[Factors]) -> PlacementInfo:
        for axis, axis_factors in enumerate(shape):
            for dim in dims:
                if dim in axis_factors:
                    # In `(n g)`, a shard of `g` has a chunk in each of the `n` blocks.
                    outer = axis_factors[: axis_factors.index(dim)]
                    return PlacementInfo("S", axis, size_of(outer, sizes) or 1)
        return REPLICATE

    def output_placement(slot: Slot) -> PlacementInfo:
        placement = placement_of(slot.dims) if slot.source is None else inputs[slot.source]
        if placement != REPLICATE:
            return placement
        operand = slot.operand
        if operand.each and not dims[0].partition("[")[0].endswith(f"#{slot.index}"):
            return REPLICATE  # the split dim belongs to another item of the lists
        default = "sum" if operand.role == "grad" else "same"
        reduction = dict(operand.reductions).get(split_item.split("+")[0], default)
        return REPLICATE if reduction == "same" else PlacementInfo("P", reduce_op=reduction)

    def input_placement(slot: Slot, shape: Sequence[Factors]) -> PlacementInfo:
        return PARTIAL if split_item.split("+")[0] in slot.operand.sums else placement_of(shape)

    inputs = tuple(map(input_placement, expanded.inputs, factors))
    outputs = tuple(map(output_placement, expanded.outputs))
    runs_body = split_item in expanded.checked.body_split
    name = f"split {'+'.join(dims)}"
    if runs_body:
        name += " (body)"
    return Rule(name, inputs, outputs, tuple((dim, 1) for dim in dims), runs_body)


def _linear_rule(expanded: ExpandedPattern, group: LinearGroup) -> Rule:
    def output_placement(slot: Slot) -> PlacementInfo:
        if slot.operand.role == "alias":
            return REPLICATE if slot.source is None else inputs[slot.source]
        return PARTIAL if slot.operand.label in group.outputs else REPLICATE

    labels = [slot.operand.label for slot in expanded.inputs]
    inputs = tuple(PARTIAL if label in group.inputs else REPLICATE for label in labels)
    present = dict.fromkeys(label for label in labels if label in group.inputs)
    outputs = tuple(map(output_placement, expanded.outputs))
    return Rule(f"linear {' '.join(present)}", inputs, outputs)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_rules(binding: ShapeBinding, keep: Callable[[Rule], bool] | None = None) -> str:
    """Return a table of the call's rules: all of them, or those that `keep` accepts."""
    rules = filter(keep, rules_of(binding))
    inputs, outputs = binding.expanded.inputs, binding.expanded.outputs
    header = ["rule", *(slot.name for slot in inputs), "->", *(slot.name for slot in outputs)]
    rows = [[rule.name, *rule.inputs, "->", *rule.outputs] for rule in rules]
    return format_table([header, *rows])
