"""The rules of a bound call: each gives a place to every tensor, on one mesh dim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from .binding import ExpandedPattern, ShapeBinding, Slot
from .checked import Group


class Place(NamedTuple):
    """A placement, free of DTensor's classes. `blocks` is a strided shard's split factor."""

    kind: Literal["R", "S", "P"]
    dim: int = -1
    blocks: int = 1
    op: str = ""

    def __str__(self) -> str:
        if self.kind == "S":
            return f"S({self.dim})" if self.blocks == 1 else f"S({self.dim}/{self.blocks})"
        return self.kind if self.op in ("", "sum") else f"P({self.op})"


REPLICATE = Place("R")
PARTIAL = Place("P", op="sum")
Places = tuple[Place, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    inputs: Places
    outputs: Places
    dim: str | None = None  # the dim that it splits
    blocks: int = 1
    body: bool = False

    @property
    def is_linear(self) -> bool:
        return any(place.kind == "P" for place in self.inputs)

    def strided(self, blocks: int) -> Rule:
        def change(places: Places) -> Places:
            return tuple(p._replace(blocks=blocks) if p.kind == "S" else p for p in places)

        name = f"{self.name} in {blocks} blocks"
        return Rule(name, change(self.inputs), change(self.outputs), self.dim, blocks, self.body)

    def averaged(self) -> Rule:
        def change(places: Places) -> Places:
            return tuple(p._replace(op="avg") if p.kind == "P" else p for p in places)

        return Rule(f"{self.name} (avg)", change(self.inputs), change(self.outputs))


def rules_of(binding: ShapeBinding) -> tuple[Rule, ...]:
    """Return the rules of a call. The first is always all-replicate."""
    return _rules(binding.expanded, binding.axes, tuple(binding.sizes))


@lru_cache(maxsize=512)
def _rules(
    expanded: ExpandedPattern, axes: tuple[tuple[str | None, ...], ...], bound: tuple[str, ...]
) -> tuple[Rule, ...]:
    whole = (REPLICATE,) * len(expanded.inputs), (REPLICATE,) * len(expanded.outputs)
    rules = [Rule("replicate", *whole)]
    for name in expanded.checked.split:
        for dim in expanded.dims_of(name):
            if dim in bound:
                rules.append(_split_rule(expanded, axes, name, dim))
    linear = [_linear_rule(expanded, group) for group in expanded.checked.linear]
    return (*rules, *(rule for rule in linear if rule.is_linear))


def _split_rule(
    expanded: ExpandedPattern, axes: Sequence[Sequence[str | None]], name: str, dim: str
) -> Rule:
    def place(leads: Sequence[object]) -> Place:
        return Place("S", leads.index(dim)) if dim in leads else REPLICATE

    def output_place(slot: Slot) -> Place:
        operand = slot.operand
        found = place([d[0] for d in slot.dims]) if slot.source is None else inputs[slot.source]
        is_sum = name in operand.sums or (operand.role == "grad" and name not in operand.sames)
        return PARTIAL if found == REPLICATE and is_sum else found

    inputs = tuple(map(place, axes))
    outputs = tuple(map(output_place, expanded.outputs))
    body = name in expanded.checked.body_split
    return Rule(f"split {dim}" + " (body)" * body, inputs, outputs, dim, body=body)


def _linear_rule(expanded: ExpandedPattern, group: Group) -> Rule:
    def output_place(slot: Slot) -> Place:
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
