"""The rules of a bound call: each gives a place to every tensor, on one mesh dim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from .binding import ExpandedPattern, Factors, ShapeBinding, Slot, size_of
from .checked import LinearGroup


class PlacementInfo(NamedTuple):
    """A placement, free of DTensor's classes.

    `blocks` is a strided shard's split factor. With `head_tail`, rank i of W holds chunks i and
    2W-1-i of 2W. torch's context parallelism balances causal attention so, and still labels that
    `Shard`.
    """

    kind: Literal["R", "S", "P"]
    dim: int = -1
    split_factor: int = 1
    reduce_op: str = ""
    head_tail: bool = False

    @property
    def is_contiguous(self) -> bool:
        """Whether a rank's shard is one stretch of the dim."""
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
    name: str
    inputs: PlacementInfos
    outputs: PlacementInfos
    splits: tuple[tuple[str, int], ...] = ()  # the dims that it splits, each in so many blocks
    body: bool = False
    head_tail: bool = False

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(dim for dim, _ in self.splits)

    @property
    def dim(self) -> str | None:
        return self.splits[0][0] if self.splits else None

    @property
    def split_factor(self) -> int:
        return self.splits[0][1] if self.splits else 1

    @property
    def is_linear(self) -> bool:
        return any(placement.kind == "P" for placement in self.inputs)

    def strided(self, split_factor: int) -> Rule:
        def change(placements: PlacementInfos) -> PlacementInfos:
            return tuple(
                p._replace(split_factor=p.split_factor * split_factor) if p.kind == "S" else p
                for p in placements
            )

        name = f"{self.name} in {split_factor} blocks"
        splits = tuple((dim, split_factor) for dim in self.dims)
        return Rule(name, change(self.inputs), change(self.outputs), splits, self.body)

    def balanced(self) -> Rule:
        """Return this rule for shards in head-tail order."""

        def change(placements: PlacementInfos) -> PlacementInfos:
            return tuple(p._replace(head_tail=True) if p.kind == "S" else p for p in placements)

        name = f"{self.name} head-tail"
        return Rule(name, change(self.inputs), change(self.outputs), self.splits, self.body, True)

    def averaged(self) -> Rule:
        def change(placements: PlacementInfos) -> PlacementInfos:
            return tuple(p._replace(reduce_op="avg") if p.kind == "P" else p for p in placements)

        return Rule(f"{self.name} (avg)", change(self.inputs), change(self.outputs))


def rules_of(binding: ShapeBinding) -> tuple[Rule, ...]:
    """Return the rules of a call. The first is always all-replicate."""
    split_factor_dims = tuple(
        [
            (n, int(binding.sizes[n]))
            for n in binding.expanded.split_factor_dims
            if n in binding.sizes
        ]
    )
    return _rules(binding.expanded, binding.factors, tuple(binding.sizes), split_factor_dims)


@lru_cache(maxsize=512)
def _rules(
    expanded: ExpandedPattern,
    factors: tuple[tuple[Factors, ...], ...],
    bound: tuple[str, ...],
    split_factor_dims: tuple[tuple[str, int], ...],
) -> tuple[Rule, ...]:
    whole = (REPLICATE,) * len(expanded.inputs), (REPLICATE,) * len(expanded.outputs)
    rules, sizes = [Rule("replicate", *whole)], dict(split_factor_dims)
    for name in expanded.checked.split:
        for dims in zip(*map(expanded.dims_of, name.split("+")), strict=False):
            if all(dim in bound and sizes.get(dim) != 1 for dim in dims):
                rules.append(_split_rule(expanded, factors, sizes, name, dims))
    linear = [_linear_rule(expanded, group) for group in expanded.checked.linear]
    return (*rules, *(rule for rule in linear if rule.is_linear))


def _split_rule(
    expanded: ExpandedPattern,
    factors: Sequence[Sequence[Factors]],
    sizes: dict[str, int],
    name: str,
    dims: tuple[str, ...],
) -> Rule:
    def placement(shape: Sequence[Factors]) -> PlacementInfo:
        """Behind other factors, a shard has a piece in each of their blocks: it is strided."""
        for d, packed in enumerate(shape):
            for dim in (dim for dim in dims if dim in packed):
                return PlacementInfo("S", d, size_of(packed[: packed.index(dim)], sizes) or 1)
        return REPLICATE

    def output_place(slot: Slot) -> PlacementInfo:
        operand = slot.operand
        found = placement(slot.dims) if slot.source is None else inputs[slot.source]
        word = dict(operand.reductions).get(
            name.split("+")[0], "sum" if operand.role == "grad" else "same"
        )
        is_others = operand.each and not dims[0].partition("[")[0].endswith(f"#{slot.index}")
        return (
            found
            if found != REPLICATE or word == "same" or is_others
            else PlacementInfo("P", reduce_op=word)
        )

    inputs = tuple(map(placement, factors))
    outputs = tuple(map(output_place, expanded.outputs))
    body, splits = name in expanded.checked.body_split, tuple((dim, 1) for dim in dims)
    return Rule(f"split {'+'.join(dims)}" + " (body)" * body, inputs, outputs, splits, body)


def _linear_rule(expanded: ExpandedPattern, group: LinearGroup) -> Rule:
    def output_place(slot: Slot) -> PlacementInfo:
        if slot.operand.role == "alias":
            return REPLICATE if slot.source is None else inputs[slot.source]
        return PARTIAL if slot.operand.label in group.outputs else REPLICATE

    members = [slot.operand.label in group.inputs for slot in expanded.inputs]
    inputs = tuple(PARTIAL if member else REPLICATE for member in members)
    names = [s.operand.label for s, member in zip(expanded.inputs, members, strict=True) if member]
    name = f"linear {' '.join(dict.fromkeys(names))}"
    return Rule(name, inputs, tuple(map(output_place, expanded.outputs)))


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_rules(binding: ShapeBinding) -> str:
    inputs, outputs = binding.expanded.inputs, binding.expanded.outputs
    header = ["rule", *(slot.name for slot in inputs), "->", *(slot.name for slot in outputs)]
    rows = [[rule.name, *rule.inputs, "->", *rule.outputs] for rule in rules_of(binding)]
    return format_table([header, *rows])
