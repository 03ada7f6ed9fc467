"""Where the tools attach to the engine. Each list is empty until a tool is turned on."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from .._notation.signature import Arguments

if TYPE_CHECKING:
    from .._planning.plan import Plan
    from .._planning.redistribution import Transfer
    from .ops import Function, Op
    from .prepared import PreparedCall

#: Wraps each call on DTensors: `hook(prepared, arguments, proceed)` returns what `proceed()` does.
#: If it has a method `on_collective(op, transfer)`, that gets the collectives that no plan counts.
#: `on_group(op, is_counted)` is told of each call of `Part.group`.
CallHook = Callable[["PreparedCall", Arguments, Callable[[], Any]], Any]

call_hooks: list[CallHook] = []
#: Each takes an op's name, and tells whether that op must run fully replicated.
fallbacks: list[Callable[[str], bool]] = []
#: Each gets every new plan, and may refuse it by raising `ShardingError`.
plan_checks: list[Callable[[Plan], None]] = []
#: Each gets every op whose spec has just been registered.
registration_hooks: list[Callable[[Op], None]] = []
#: If set, it makes each call of a `sharded` function that has no DTensor.
local_function_call: Callable[[Function, tuple[object, ...], Arguments], object] | None = None
#: True during the op's own call on redistributed inputs. The hooks have got the user's call.
have_seen_call: ContextVar[bool] = ContextVar("have_seen_call", default=False)


def call_through_hooks(
    prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], object]
) -> object:
    for hook in () if have_seen_call.get() else call_hooks:
        proceed = partial(hook, prepared, arguments, proceed)
    return proceed()


def report_transfer(op: str, transfer: Transfer) -> None:
    """Tell `traffic()` and `strict()` of a collective that no plan counts, before it runs."""
    for hook in call_hooks:
        if on_collective := getattr(hook, "on_collective", None):
            on_collective(op, transfer)


def report_group(op: str, is_counted: bool) -> None:
    """Tell them that a body gives a process group to a kernel, and if the plan has its bytes."""
    for hook in call_hooks:
        if on_group := getattr(hook, "on_group", None):
            on_group(op, is_counted)
