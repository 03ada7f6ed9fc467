"""Read the pages of the manual, for the tests that run their code."""

from __future__ import annotations

import re
import textwrap

from devtools.processes import ROOT


def read(page: str) -> str:
    """Return the text of a file, given its path within the repository."""
    return (ROOT / page).read_text(encoding="utf-8")


def code_blocks(page: str, language: str | None = None) -> list[str]:
    """Return the page's fenced blocks in one language, or all of them."""
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", read(page), re.M | re.S)
    return [textwrap.dedent(code) for marked, code in blocks if language in (None, marked)]
