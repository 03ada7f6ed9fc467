"""What `check` reports."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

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

    def __str__(self) -> str:
        problem = f"'{self.output}': {self.problem}" if self.output else self.problem
        if not self.rule:
            return f"{self.op}: {problem}"
        where = f"{self.op}: {self.rule} is wrong on a mesh of {'x'.join(map(str, self.mesh))}"
        return f"{where}\n    {self.placements}\n    {problem}"


@dataclass
class Report:
    """`advice` lists valid rules that the spec leaves out; `notes`, what could not be proven."""

    op: str
    cases: int = 0
    gradient_cases: int = 0
    failures: list[Failure] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.cases > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = f"{self.cases} cases, {self.gradient_cases} with gradients"
        lines = [f"{self.op}: {'ok' if self.ok else 'FAILED'} ({counts})"]
        lines += [f"  {failure}" for failure in self.failures[:_SHOWN]]
        if len(self.failures) > _SHOWN:
            lines.append(f"  ... and {len(self.failures) - _SHOWN} more")
        lines += [f"  advice: {text}" for text in self.advice]
        lines += [f"  note: {text}" for text in self.notes]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
