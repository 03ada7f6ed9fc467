"""What `check` reports, and which errors of a kernel it reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

_MAX_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Failure:
    """One thing that `check` found to be wrong. `str` gives it as a message.

    Attributes:
        op: the op's name, as in `"npu::npu_swiglu"`.
        problem: what is wrong, in words.
        rule: the rule that fails, as in `"'split b'"`, or the two rules of a 2-D mesh. It is
            empty for a problem that no rule causes, such as a kernel that differs from its
            reference. Then `mesh` and `placements` are empty too.
        mesh: the shape of the simulated mesh.
        placements: those of each input and output, as in `"x: S(0), w: R -> y: S(0)"`.
        output: the name of the output or gradient that is wrong. It is empty for a problem of the
            whole call, such as an error that a rank raises.
        differing: how many of its elements are out of tolerance.
        largest: the greatest absolute difference of an element from its expected value.
    """

    op: str
    problem: str
    rule: str = ""
    mesh: tuple[int, ...] = ()
    placements: str = ""
    output: str = ""
    differing: int = 0
    largest: float = 0.0

    def given(self, arguments: str) -> Failure:
        """Say for which call the problem arises.

        Args:
            arguments: how that call differs from the sample, as in `"training=True"`.

        Returns:
            A copy whose `problem` starts with "with training=True, ".
        """
        return replace(self, problem=f"with {arguments}, {self.problem}")

    def __str__(self) -> str:
        problem = f"'{self.output}': {self.problem}" if self.output else self.problem
        if not self.rule:
            return f"{self.op}: {problem}"
        mesh = "x".join(map(str, self.mesh))
        heading = f"{self.op}: {self.rule} is wrong on a mesh of {mesh}"
        return f"{heading}\n    {self.placements}\n    {problem}"


@dataclass
class Report:
    """What `check` found. It is true if it is `ok`, and `str` gives a summary to print.

    Attributes:
        op: the op's name, as in `"npu::npu_swiglu"`.
        cases: how many sharded calls were simulated and compared with the whole call.
        gradient_cases: how many simulated calls tested the backward pass.
        failures: what is wrong. `str` shows the first five.
        advice: rules that the spec leaves out though they hold, each with the edit that adds it.
            If no input requires a gradient, also what would break a backward pass on DTensors.
        notes: what was not tried, and why.
        basis: the kinds of evidence that the verdict rests on, as in `"large values"`.
        finished: False if memory ran out. The spec is then neither proven nor shown to be wrong.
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
        """Whether the check finished, simulated at least one call, and found no failure."""
        return self.finished and self.cases > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            verdict = "ok"
        elif self.finished or self.failures:
            verdict = "FAILED"
        else:
            verdict = "NO VERDICT"
        lines = [f"{self.op}: {verdict} ({self.cases} cases, {self.gradient_cases} with gradients)"]
        lines += [f"  {failure}" for failure in self.failures[:_MAX_FAILURES_SHOWN]]
        if len(self.failures) > _MAX_FAILURES_SHOWN:
            lines.append(f"  ... and {len(self.failures) - _MAX_FAILURES_SHOWN} more")
        if self.ok and self.basis:
            lines.append(f"  rests on: {', '.join(dict.fromkeys(self.basis))}")
        lines += [f"  advice: {text}" for text in self.advice]
        lines += [f"  note: {text}" for text in self.notes]
        return "\n".join(lines)

    def drop_repeats(self) -> None:
        """Keep only the first of equal texts in `advice`, `notes` and `basis`, in place."""
        for texts in (self.advice, self.notes, self.basis):
            texts[:] = dict.fromkeys(texts)

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to data that `json.dumps` takes.

        Returns:
            `ok` and each attribute, under its name. Each failure is a dict of its attributes.
        """
        return {"ok": self.ok, **asdict(self)}


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, in this error or in one that caused it."""
    if error is None:
        return False
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    # Some allocators, such as the CPU's, raise a `RuntimeError`.
    message = str(error)
    if "can't allocate memory" in message or "out of memory" in message:
        return True
    return is_out_of_memory(error.__cause__)


@contextmanager
def caught() -> Iterator[list[Exception]]:
    """Catch an error of the user's code in the block, and put it in the list that is yielded.

    Running out of memory is raised again, since it says nothing about the spec.
    """
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        if is_out_of_memory(error):
            raise
        errors.append(error)
