"""Turn on the switches that environment variables ask for, until the process ends."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ... import debug
from ..._adapter import hooks
from ..._errors import SpecError, suggest
from ..names import entries_named, split_names
from . import switches
from .diagnosis import Tolerance

_PREFIX = "NPU_SHARDING_"
_NAMES = (
    "CHECK_ACCURACY", "CHECK_OPS", "CHECK_EVERY", "RTOL", "ATOL", "REPORT_DIR", "REPLAY_MIB",
    "FALLBACK_LIST", "STRICT", "TRAFFIC", "LOG", "TEST_DEVICE",
)  # fmt: skip


def _read(name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
    text = os.environ.get(_PREFIX + name, "").strip()
    try:
        return parse(text) if text else default
    except ValueError as error:
        kind = SpecError if isinstance(error, SpecError) else ValueError
        raise kind(f"{_PREFIX}{name}={text}: {error}") from None


def _parse_flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError("set it to 1 or 0.")
    return text.lower() in ("1", "true", "on", "yes")


def _parse_op_names(text: str) -> list[str]:
    """A user's ops are registered after this import, so their names wait for the first call."""
    names = split_names(text)
    later = [name for name in names if not name.lower().startswith(("npu_", "npu."))]
    later = [name for name in later if name.lower() != "all"]
    for name in (name for name in names if name not in later):
        try:
            entries_named(name)
        except SpecError as error:
            raise SpecError(f"{error} Name an op of your own as namespace::op.") from None

    def check_names(prepared: Any, arguments: Any, proceed: Callable[[], Any]) -> Any:
        for name in later:
            entries_named(name)
        if check_names in hooks.call_hooks:  # another thread may have been here
            hooks.call_hooks.remove(check_names)
        return proceed()

    if later:
        hooks.call_hooks.append(check_names)
    return names


def apply() -> None:
    for name in os.environ:
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in _NAMES:
            hint = suggest(name, (_PREFIX + known for known in _NAMES))
            warnings.warn(f"{name} is no switch of npu_sharding. {hint}", stacklevel=2)
    with ExitStack() as stack:
        _enter_switches(stack)
        atexit.register(stack.pop_all().close)


def _enter_switches(stack: ExitStack) -> None:
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if names := _read("FALLBACK_LIST", _parse_op_names):
        stack.enter_context(switches.falling_back(names))
    if _read("LOG", _parse_flag) and is_first_rank:
        stack.enter_context(debug.log_plans())
    if _read("TRAFFIC", _parse_flag) and is_first_rank:
        stack.callback(print, stack.enter_context(debug.traffic()), file=sys.stderr)
    if _read("CHECK_ACCURACY", _parse_flag):
        watching = switches.watching(
            Path(_read("REPORT_DIR", str, switches.REPORT_DIR)),
            _read("CHECK_OPS", _parse_op_names, ["all"]),
            _read("CHECK_EVERY", int, 1),
            Tolerance(_read("RTOL", float), _read("ATOL", float)),
            _read("REPLAY_MIB", float, switches.REPLAY_MIB),
        )
        stack.enter_context(watching)
    if _read("STRICT", _parse_flag):
        stack.enter_context(debug.strict())
