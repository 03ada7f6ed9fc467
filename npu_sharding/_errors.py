"""The two exceptions of the package, and the helpers that word them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SpecError(ValueError):
    """A spec is malformed, or does not fit its op. It is a `ValueError`."""


class ShardingError(RuntimeError):
    """A call cannot be run on DTensors. Every rank raises it, before any collective."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or lists them all."""
    names = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name[:100], names, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def point_at(text: str, span: tuple[int, int], problem: str, fix: str) -> SpecError:
    """Return an error that underlines `span` in the line of `text` that holds it."""
    start, end = span
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", start)
    if line_end < 0:
        line_end = len(text)
    # Of a long line, show only what is near the mistake.
    left, right = max(line_start, start - 60), min(line_end, start + 100)
    line = "".join(char if char.isprintable() else " " for char in text[left:right])
    marks = " " * (start - left) + "^" * max(1, min(end, right) - start)
    return SpecError(f"{problem}\n    {line}\n    {marks}\n{fix}")
