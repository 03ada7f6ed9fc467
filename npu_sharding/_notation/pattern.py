"""A parsed pattern, as frozen data that prints back as the notation."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

Span = tuple[int, int]
ANY = "?"  # a dim or a run that is like no other


@dataclass(frozen=True)
class Axis:
    """One word of a shape: `d`, `(n d)`, `d/64`, `*b` or `ones(n)`. A packed dim has factors."""

    kind: Literal["dim", "run", "ones"]
    factors: tuple[str | int, ...]
    broadcast: bool = False
    span: Span = field(default=(0, 0), compare=False)
    at: str = ""  # the argument that says where this axis lies
    arranged: bool = False  # whether it stands between '<' and '>'
    block: tuple[str | int, ...] = ()  # the numbers and arguments whose product follows '/'

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f for f in self.factors if isinstance(f, str) and f != ANY)

    def __str__(self) -> str:
        text = " ".join(map(str, self.factors))
        if self.kind == "ones":
            return f"ones({text})"
        if len(self.factors) > 1:
            text = f"({text})"
        if len(self.block) == 1:
            text = f"{text}/{self.block[0]}"
        elif self.block:
            text = f"{text}/({' '.join(map(str, self.block))})"
        if self.broadcast:
            text = f"#{text}"
        if self.kind == "run":
            text = f"*{text}"
        return f"{text}@{self.at}" if self.at else text


class Collective(NamedTuple):
    """What the kernel itself does to a tensor, as in `| all_gather m @hcom(world_size)`.

    Attributes:
        dim: the dim that it gathers or scatters; empty for an all-reduce.
        group: the argument that holds the communicator's name.
        size: the argument that holds the communicator's number of ranks; empty if there is none.
    """

    kind: str
    dim: str
    group: str
    size: str

    def __str__(self) -> str:
        group = f"@{self.group}({self.size})" if self.size else f"@{self.group}"
        return " ".join(filter(None, (self.kind, self.dim, group)))


@dataclass(frozen=True)
class Operand:
    """An input or an output, as the pattern describes it.

    Attributes:
        index: the 0 of `x[0]`.
        role: "tensor" for `x: b d`; "bare" for a name alone, which is no tensor; "grad" and "alias"
            for `grad(source)` and `alias(source)`; "unused" for `x: -`.
        sums: the dims after `| sum`. `sames`, `maxes` and `mins` are likewise.
        span: where it stands in the pattern's text.
    """

    name: str
    index: int | None = None
    optional: bool = False
    axes: tuple[Axis, ...] = ()
    role: Literal["tensor", "bare", "grad", "alias", "unused"] = "tensor"
    source: str = ""
    sums: tuple[str, ...] = ()
    sames: tuple[str, ...] = ()
    span: Span = field(default=(0, 0), compare=False)
    maxes: tuple[str, ...] = ()
    mins: tuple[str, ...] = ()
    each: bool = False  # whether each item of the list has dims of its own
    collective: Collective | None = None

    @property
    def reductions(self) -> list[tuple[str, str]]:
        """What stands after '|': each dim that the tensor lacks, with its word, such as "sum"."""
        words = {"sum": self.sums, "max": self.maxes, "min": self.mins, "same": self.sames}
        return [(name, word) for word, names in words.items() for name in names]

    @property
    def is_optional_alias(self) -> bool:
        """Whether it is an output that only hands an input back, and that a kernel may omit."""
        return self.optional and self.role == "alias"

    @property
    def label(self) -> str:
        return item_name(self.name, self.index)

    @property
    def dim_names(self) -> list[str]:
        """The names of the dims that this tensor has."""
        return [name for axis in self.axes if axis.kind != "ones" for name in axis.names]

    def __str__(self) -> str:
        text = f"each {self.label}" if self.each else self.label
        if self.role != "bare" and not self.name.startswith("grad("):
            if self.optional:
                text += "?"
            text = f"{text}: {self._shape_text()}".rstrip()
        for word, pairs in groupby(self.reductions, lambda pair: pair[1]):
            text += f" | {word} {' '.join(name for name, _ in pairs)}"
        if self.collective:
            text += f" | {self.collective}"
        return text

    def _shape_text(self) -> str:
        if self.source:
            return f"{self.role}({self.source})"
        if self.role == "unused":
            return "-"
        groups = []
        for arranged, axes in groupby(self.axes, lambda axis: axis.arranged):
            words = " ".join(map(str, axes))
            groups.append(f"<{words}>" if arranged else words)
        return " ".join(groups)


class Pattern(NamedTuple):
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}".strip()


def item_name(name: str, index: int | None) -> str:
    return name if index is None else f"{name}[{index}]"
