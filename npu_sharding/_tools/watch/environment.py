"""Turn on the switches that environment variables ask for, until the process ends."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ... import debug
from ..._adapter import hooks
from ..._adapter.prepared import PreparedCall
from ..._errors import SpecError, suggest
from ..._notation.signature import Arguments
from ..names import entries_named, split_names
from . import switches
from .diagnosis import Tolerance

T = TypeVar("T")
Default = TypeVar("Default")

_PREFIX = "NPU_SHARDING_"
#: Every variable that the package reads, without the prefix.
_NAMES = (
    "CHECK_ACCURACY",
    "CHECK_OPS",
    "CHECK_EVERY",
    "RTOL",
    "ATOL",
    "REPORT_DIR",
    "REPLAY_MIB",
    "FALLBACK_LIST",
    "STRICT",
    "TRAFFIC",
    "LOG",
    "TEST_DEVICE",
)


def apply() -> None:
    """Read the variables, as `import npu_sharding` does. If one is invalid, nothing stays on."""
    for name in os.environ:
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in _NAMES:
            hint = suggest(name, (_PREFIX + known for known in _NAMES))
            warnings.warn(f"{name} is no switch of npu_sharding. {hint}", stacklevel=2)
    with ExitStack() as stack:
        _enter_switches(stack)
        atexit.register(stack.pop_all().close)


def _enter_switches(stack: ExitStack) -> None:
    is_first_rank = os.environ.get("RANK", "0") == "0"
    fallback_names = _read("FALLBACK_LIST", _parse_op_names, default=None)
    if fallback_names:
        stack.enter_context(switches.falling_back(fallback_names))
    if _is_on("LOG") and is_first_rank:
        stack.enter_context(debug.log_plans())
    if _is_on("TRAFFIC") and is_first_rank:
        totals = stack.enter_context(debug.traffic())
        stack.callback(print, totals, file=sys.stderr)
    if _is_on("CHECK_ACCURACY"):
        watching = switches.watching(
            folder=Path(_read("REPORT_DIR", str, default=switches.REPORT_DIR)),
            names=_read("CHECK_OPS", _parse_op_names, default=["all"]),
            every=_read("CHECK_EVERY", int, default=1),
            tolerance=Tolerance(
                rtol=_read("RTOL", float, default=None), atol=_read("ATOL", float, default=None)
            ),
            replay_mib=_read("REPLAY_MIB", float, default=switches.REPLAY_MIB),
        )
        stack.enter_context(watching)
    if _is_on("STRICT"):
        stack.enter_context(debug.strict())


def _read(name: str, parse: Callable[[str], T], default: Default) -> T | Default:
    """Return a variable's parsed value, or `default` if it is unset or empty."""
    text = os.environ.get(_PREFIX + name, "").strip()
    if not text:
        return default
    try:
        return parse(text)
    except ValueError as error:
        error_type = SpecError if isinstance(error, SpecError) else ValueError
        raise error_type(f"{_PREFIX}{name}={text}: {error}") from None


def _is_on(name: str) -> bool:
    return _read(name, _parse_flag, default=False)


def _parse_flag(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise ValueError("set it to 1 or 0.")


def _parse_op_names(text: str) -> list[str]:
    """Return the names in a list of ops, and see to it that a misspelt one raises `SpecError`."""
    names = split_names(text)
    user_ops = []
    for name in names:
        is_built_in = name.lower() == "all" or name.lower().startswith(("npu_", "npu."))
        if not is_built_in:
            user_ops.append(name)
            continue
        try:
            entries_named(name)
        except SpecError as error:
            raise SpecError(f"{error} Name an op of your own as namespace::op.") from None
    if user_ops:
        _check_names_at_first_call(user_ops)
    return names


def _check_names_at_first_call(names: list[str]) -> None:
    """The variables are read during `import npu_sharding`, before a user can register a spec."""

    def check_names(prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], T]) -> T:
        for name in names:
            entries_named(name)
        if check_names in hooks.call_hooks:  # another thread may have removed it already
            hooks.call_hooks.remove(check_names)
        return proceed()

    hooks.call_hooks.append(check_names)
