"""Hooks that count, or forbid, the communication that plans add.

Each is a `hooks.CallHook`. Its `on_collective` gets the collectives that no plan counts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ..._adapter import internals
from ..._adapter.call_site import call_site
from ..._adapter.prepared import PreparedCall
from ..._errors import ShardingError
from ..._notation.rules import format_table
from ..._notation.signature import Arguments
from ..._planning.plan import Transfer
from ..explain import describe, describe_transfer

T = TypeVar("T")


class Traffic:
    """What `debug.traffic` has counted so far. Print it to see a table, the most bytes first.

    Each counter's keys are `(op, "file:line")`: the op's name, and the line of yours that called
    it. Calls inside a compiled graph are not counted.

    Attributes:
        bytes: A `Counter` of the bytes that the busiest rank sends.
        calls: A `Counter` of the calls.
        unknown: A `Counter` of the calls that went to a rule other than the spec's, such as
            torch_npu's, or whose body gave a process group to a kernel and declared no bytes. What
            those send is missing from `bytes`.
        total: The sum of `bytes`.
    """

    def __init__(self) -> None:
        self.bytes: Counter[tuple[str, str]] = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()
        self.unknown: Counter[tuple[str, str]] = Counter()

    @property
    def total(self) -> int:
        """The bytes of all ops and lines together."""
        return sum(self.bytes.values())

    def __str__(self) -> str:
        rows: list[list[object]] = [["bytes sent", "calls", "op", "line"]]
        for (op, line), size in self.bytes.most_common():
            sent = _format_bytes(size, self.unknown[op, line])
            rows.append([sent, self.calls[op, line], op, line])
        unknown = self.unknown.total()
        rows.append([_format_bytes(self.total, unknown), self.calls.total(), "in all", ""])
        text = format_table(rows)
        if unknown:
            text += (
                f"\nunknown: {unknown} of the calls went to another rule, or to a kernel with a "
                "process group. explain() says why."
            )
        return text


def _format_bytes(size: int, unknown_calls: int) -> str:
    return f"{size:,} + unknown" if unknown_calls else f"{size:,}"


class CountingHook:
    """Adds each call and its bytes to `totals`."""

    def __init__(self, totals: Traffic) -> None:
        self._totals = totals
        self._known_call: tuple[str, str] | None = None  # the latest call, while all of it is known

    def __call__(self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], T]) -> T:
        if not internals.is_tracing():
            key = prepared.signature.name, str(call_site())
            self._totals.bytes[key] += prepared.plan.bytes if prepared.plan else 0
            self._totals.calls[key] += 1
            if prepared.plan is None:
                self._totals.unknown[key] += 1
            self._known_call = key
        return proceed()

    def on_collective(self, op: str, transfer: Transfer) -> None:
        if not internals.is_tracing():
            self._totals.bytes[op, str(call_site())] += transfer.bytes

    def on_group(self, op: str, is_counted: bool) -> None:
        if self._known_call and not (is_counted or internals.is_tracing()):
            self._totals.unknown[self._known_call] += 1
            self._known_call = None  # a body may ask more than once


class StrictHook:
    """Raises `ShardingError` for a call that would communicate, before it does."""

    def __call__(self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], T]) -> T:
        site = call_site()  # also on success, so that the backward call gets this line
        name, plan = prepared.signature.name, prepared.plan
        if plan is None:
            raise ShardingError(
                f"{name} at {site} is {prepared.why_not_ours}. That rule may communicate, and "
                "strict mode is on. Make a call that the spec takes, or turn strict mode off."
            )
        if plan.transfers or plan.why_unmeasured:
            self._refuse(name, str(describe(prepared.entry, plan.call.mesh, plan)))
        return proceed()

    def on_collective(self, op: str, transfer: Transfer) -> None:
        self._refuse(op, f"  {describe_transfer(transfer)}")

    def on_group(self, op: str, is_counted: bool) -> None:
        self._refuse(op, "  Its body gives a process group to a kernel.")

    def _refuse(self, op: str, communication: str) -> NoReturn:
        raise ShardingError(
            f"{op} at {call_site()} would communicate, and strict mode is on.\n{communication}\n"
            "Redistribute its inputs yourself to placements that it keeps, or turn strict mode off."
        )
