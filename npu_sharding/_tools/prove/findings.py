"""What `check` reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

_SHOWN = 5


@dataclass(frozen=True)
class Failure:
    op: str
    problem: str
    rule: str = ""
    mesh: tuple[int, ...] = ()
    placements: str = ""
    output: str = ""
    differing: int = 0
    largest: float = 0.0

    def given(self, arguments: str) -> Failure:
        return replace(self, problem=f"with {arguments}, {self.problem}")

    def __str__(self) -> str:
        problem = f"'{self.output}': {self.problem}" if self.output else self.problem
        if not self.rule:
            return f"{self.op}: {problem}"
        where = f"{self.op}: {self.rule} is wrong on a mesh of {'x'.join(map(str, self.mesh))}"
        return f"{where}\n    {self.placements}\n    {problem}"


@dataclass
class Report:
    """The verdict of `check`.

    `advice` lists valid rules that the spec leaves out; `basis`, what the verdict rests on; and
    `notes`, what was not tried. `finished` is False if memory ran out, which is no verdict.
    """

    op: str
    cases: int = 0
    gradient_cases: int = 0
    failures: list[Failure] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    basis: list[str] = field(default_factory=list)
    finished: bool = True

    @property
    def ok(self) -> bool:
        return self.finished and self.cases > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = f"{self.cases} cases, {self.gradient_cases} with gradients"
        verdict = "ok" if self.ok else "FAILED" if self.finished or self.failures else "NO VERDICT"
        lines = [f"{self.op}: {verdict} ({counts})"]
        lines += [f"  {failure}" for failure in self.failures[:_SHOWN]]
        if len(self.failures) > _SHOWN:
            lines.append(f"  ... and {len(self.failures) - _SHOWN} more")
        if self.ok and self.basis:
            lines.append(f"  rests on: {', '.join(dict.fromkeys(self.basis))}")
        lines += [f"  advice: {text}" for text in self.advice]
        lines += [f"  note: {text}" for text in self.notes]
        return "\n".join(lines)

    def drop_repeats(self) -> None:
        for texts in (self.advice, self.notes, self.basis):
            texts[:] = dict.fromkeys(texts)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    known = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    worded = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return known or worded or is_out_of_memory(error.__cause__)


@contextmanager
def caught() -> Iterator[list[Exception]]:
    """Catch whatever a kernel makes of its input, but for running out of memory."""
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        if is_out_of_memory(error):
            raise
        errors.append(error)
