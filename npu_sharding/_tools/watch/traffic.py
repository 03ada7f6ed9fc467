"""Hooks that total, or forbid, the communication that plans add."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._adapter import internals
from ..._adapter.call_site import call_site
from ..._adapter.prepared import PreparedCall
from ..._errors import ShardingError
from ..._notation.rules import format_table
from ..._notation.signature import Arguments
from ..explain import describe


class Traffic:
    """`bytes` and `calls` are keyed by (op, "file:line"). Compiled calls are not counted."""

    def __init__(self) -> None:
        self.bytes: Counter[tuple[str, str]] = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()

    @property
    def total(self) -> int:
        return sum(self.bytes.values())

    def _hook(
        self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]
    ) -> Any:
        if prepared.plan and not internals.is_tracing():
            key = prepared.signature.name, str(call_site())
            self.bytes[key] += prepared.plan.bytes
            self.calls[key] += 1
        return proceed()

    def __str__(self) -> str:
        rows = [[f"{size:,}", self.calls[key], *key] for key, size in self.bytes.most_common()]
        total = [f"{self.total:,}", sum(self.calls.values()), "in all", ""]
        return format_table([["bytes sent", "calls", "op", "line"], *rows, total])


def refuse_communication(
    prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]
) -> Any:
    site, plan = call_site(), prepared.plan
    if plan and plan.transfers:
        raise ShardingError(
            f"{prepared.signature.name} at {site} would communicate, and strict mode is on.\n"
            f"{describe(prepared.entry, plan.call.mesh, plan)}\n"
            "Redistribute its inputs yourself to placements that it keeps, or turn strict mode off."
        )
    return proceed()
