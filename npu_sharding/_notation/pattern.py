"""A parsed pattern, as frozen data that prints back as the notation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Span = tuple[int, int]


@dataclass(frozen=True)
class Axis:
    """One word of a shape. A `dim` has one factor, or several if it is packed."""

    kind: Literal["dim", "run", "ones"]
    factors: tuple[str | int, ...]
    broadcast: bool = False
    span: Span = field(default=(0, 0), compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(factor for factor in self.factors if isinstance(factor, str))

    def __str__(self) -> str:
        inner = " ".join(map(str, self.factors))
        if self.kind == "ones":
            return f"ones({inner})"
        prefix = "*" * (self.kind == "run") + "#" * self.broadcast
        return prefix + (f"({inner})" if len(self.factors) > 1 else inner)


@dataclass(frozen=True)
class Operand:
    """An input or an output. `role` and `source` hold `grad(source)` or `alias(source)`."""

    name: str
    index: int | None = None
    optional: bool = False
    axes: tuple[Axis, ...] = ()
    role: Literal["tensor", "bare", "grad", "alias"] = "tensor"
    source: str = ""
    sums: tuple[str, ...] = ()
    sames: tuple[str, ...] = ()
    span: Span = field(default=(0, 0), compare=False)

    @property
    def label(self) -> str:
        return item_name(self.name, self.index)

    @property
    def held(self) -> list[str]:
        """The names of the dims that this tensor has."""
        return [name for axis in self.axes if axis.kind != "ones" for name in axis.names]

    def __str__(self) -> str:
        shape = f"{self.role}({self.source})" if self.source else " ".join(map(str, self.axes))
        text = self.label
        if self.role != "bare" and not self.name.startswith("grad("):
            text = f"{text}{'?' * self.optional}: {shape}".rstrip()
        for word, names in (("sum", self.sums), ("same", self.sames)):
            if names:
                text += f" | {word} {' '.join(names)}"
        return text


@dataclass(frozen=True)
class Pattern:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}".strip()


def item_name(name: str, index: int | None) -> str:
    return name if index is None else f"{name}[{index}]"
