"""Where the tools attach to the engine. Each list is empty until a tool is turned on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._notation.signature import Arguments
from .._planning.call import GlobalCall
from .._planning.plan import Plan
from .._planning.search import choose

if TYPE_CHECKING:
    from .prepared import PreparedCall

#: Wraps each call on DTensors: `hook(prepared, arguments, proceed)` returns what `proceed()` does.
#: A hook with a method `on_move(op, transfer)` is also told of collectives that no plan counts.
CallHook = Callable[["PreparedCall", Arguments, Callable[[], Any]], Any]

call_hooks: list[CallHook] = []
#: Each takes an op's name, and tells whether that op must run fully replicated.
fallbacks: list[Callable[[str], bool]] = []
#: Each gets every new plan, and may refuse it by raising `ShardingError`.
plan_checks: list[Callable[[Plan], None]] = []


def plan_for(call: GlobalCall) -> Plan:
    """Choose the plan that a call on DTensors runs, and pass it through `plan_checks`."""
    plan = choose(call)
    for check in plan_checks:
        check(plan)
    return plan
