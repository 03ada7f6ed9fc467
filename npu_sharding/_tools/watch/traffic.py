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
from ..._planning.plan import Transfer
from ..explain import describe


class Traffic:
    """The counters are keyed by (op, "file:line"). Compiled calls are not counted.

    `unknown` counts the calls that went to another rule than ours, whose bytes we cannot see.
    """

    def __init__(self) -> None:
        self.bytes: Counter[tuple[str, str]] = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()
        self.unknown: Counter[tuple[str, str]] = Counter()
        self._hook = _CountingHook(self)

    @property
    def total(self) -> int:
        return sum(self.bytes.values())

    def __str__(self) -> str:
        def sent(size: int, unknown: int) -> str:
            return f"{size:,}" + " + unknown" * bool(unknown)

        unknown = self.unknown.total()
        rows = [[sent(n, self.unknown[k]), self.calls[k], *k] for k, n in self.bytes.most_common()]
        total = [sent(self.total, unknown), self.calls.total(), "in all", ""]
        note = f"\nunknown: {unknown} of the calls went to another rule. explain() says why."
        table = format_table([["bytes sent", "calls", "op", "line"], *rows, total])
        return table + note * bool(unknown)


class _CountingHook:
    def __init__(self, totals: Traffic) -> None:
        self._totals = totals

    def __call__(
        self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]
    ) -> Any:
        if not internals.is_tracing():
            key = prepared.signature.name, str(call_site())
            self._totals.bytes[key] += prepared.plan.bytes if prepared.plan else 0
            self._totals.calls[key] += 1
            if prepared.plan is None:
                self._totals.unknown[key] += 1
        return proceed()

    def on_move(self, op: str, transfer: Transfer) -> None:
        if not internals.is_tracing():
            self._totals.bytes[op, str(call_site())] += transfer.bytes


class _StrictHook:
    def __call__(
        self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]
    ) -> Any:
        site, name, plan = call_site(), prepared.signature.name, prepared.plan
        if plan is None:
            raise ShardingError(
                f"{name} at {site} is {prepared.why_not_ours}. That rule may communicate, and "
                "strict mode is on. Make a call that the spec takes, or turn strict mode off."
            )
        if plan.transfers or plan.why_unmeasured:
            self._refuse(name, describe(prepared.entry, plan.call.mesh, plan))
        return proceed()

    def on_move(self, op: str, transfer: Transfer) -> None:
        tensor, collective, m, size = transfer[:4]
        self._refuse(op, f"  {collective} of {tensor} on mesh dim {m}: {size:,} bytes")

    def _refuse(self, op: str, what: object) -> None:
        raise ShardingError(
            f"{op} at {call_site()} would communicate, and strict mode is on.\n{what}\n"
            "Redistribute its inputs yourself to placements that it keeps, or turn strict mode off."
        )


refuse_communication = _StrictHook()
