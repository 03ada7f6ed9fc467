"""Switches for a run that goes wrong. See docs/troubleshooting.md.

Each is an environment variable too. Enter them on every rank. Off, they cost nothing.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ._adapter.plan_cache import forget_plans
from ._tools.names import entries_named, split_names
from ._tools.watch import switches
from ._tools.watch.accuracy import Watch
from ._tools.watch.diagnosis import Tolerance
from ._tools.watch.traffic import Traffic, refuse_communication

__all__ = ["check_accuracy", "fallback", "log_plans", "strict", "traffic"]


def _checked_names(ops: Iterable[Any] | str) -> list[str]:
    names = split_names(ops)
    for name in names:
        entries_named(name)
    return names


def check_accuracy(
    report_dir: str | os.PathLike[str] = switches.REPORT_DIR,
    *,
    ops: str | Iterable[Any] = "all",
    every: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
    replay_mib: float = switches.REPLAY_MIB,
) -> AbstractContextManager[Watch]:
    """Compare each call with the reference on the gathered inputs, and write a report.

    Args:
        report_dir: the folder for the CSV files and the replay file.
        ops: the ops to check, by name or as objects.
        every: check each op's first call, and every so many after it.
        rtol, atol: an element may be off by `atol + rtol * |expected|`. They follow the dtype
            and the tensor's scale unless given.
        replay_mib: the largest replay file to write.
    """
    return switches.watching(
        Path(report_dir), _checked_names(ops), every, Tolerance(rtol, atol), replay_mib
    )


def fallback(*ops: Any) -> AbstractContextManager[None]:
    """Run these ops, or `"all"`, fully replicated: slow, and certainly right."""
    lists = [op if isinstance(op, (list, tuple)) else [op] for op in ops]
    return switches.falling_back(_checked_names([op for items in lists for op in items]))


def strict() -> AbstractContextManager[None]:
    """Raise `ShardingError` for any call whose plan would communicate."""
    return switches.hooked(refuse_communication)


@contextmanager
def traffic() -> Iterator[Traffic]:
    """Total the bytes that plans send, by op and calling line. Print the result to see them."""
    totals = Traffic()
    with switches.hooked(totals._hook):
        yield totals


@contextmanager
def log_plans() -> Iterator[None]:
    """Show each new plan on stderr. The logger `npu_sharding` has them at level INFO."""
    logger, handler = logging.getLogger("npu_sharding"), logging.StreamHandler(sys.stderr)
    level = logger.level
    handler.setFormatter(logging.Formatter("npu_sharding: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    forget_plans()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
