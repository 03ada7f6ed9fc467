"""The two exceptions of the package, and the helpers that word them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SpecError(ValueError):
    """A spec is malformed, or does not fit its op."""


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
    line_end = len(text) if (found := text.find("\n", start)) < 0 else found
    left = max(line_start, start - 60)
    line = "".join(c if c.isprintable() else " " for c in text[left : min(line_end, start + 100)])
    marks = " " * (start - left) + "^" * max(1, min(end, line_end, start + 100) - start)
    return SpecError(f"{problem}\n    {line}\n    {marks}\n{fix}")
