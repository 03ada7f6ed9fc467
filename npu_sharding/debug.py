"""Context managers that find wrong numbers and hidden communication. See docs/troubleshooting.md.

They see calls on DTensors of the ops and functions that have a spec. Enter them on every rank.
Each also has an environment variable, which turns it on for the whole process. Off, they cost
nothing.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ._adapter.plan_cache import forget_plans
from ._tools.names import entries_named, split_names
from ._tools.watch import switches
from ._tools.watch.accuracy import Watch
from ._tools.watch.diagnosis import Tolerance
from ._tools.watch.traffic import CountingHook, StrictHook, Traffic

__all__ = ["Traffic", "Watch", "check_accuracy", "fallback", "log_plans", "strict", "traffic"]


def check_accuracy(
    report_dir: str | os.PathLike[str] = switches.REPORT_DIR,
    *,
    ops: str | Iterable[object] = "all",
    every: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
    replay_mib: float = switches.REPLAY_MIB,
) -> AbstractContextManager[Watch]:
    """Compare each call, forward and backward, with the op's reference on the gathered inputs.

    Results do not change, but each rank needs memory for the whole tensors. A call that differs
    raises nothing. Each rank writes a row for each call to a CSV file, the first failing call is
    saved for `npu-sharding replay`, and a summary goes to stderr at the end. The variable is
    `NPU_SHARDING_CHECK_ACCURACY=1`.

    Args:
        report_dir: The folder for the CSV files and the replay file.
        ops: The ops to check: `"all"`, names separated by commas, or a list of names and ops.
        every: With N, check each op's first call and every Nth after it.
        rtol: An element may be off by `atol + rtol * abs(expected)`. By default, `rtol` follows
            from the dtype.
        atol: By default, it follows from `rtol` and the usual size of the tensor's elements.
        replay_mib: The largest replay file to write, in MiB.

    Returns:
        A context manager that yields a `Watch`, which has the counts and the report's path.

    Raises:
        SpecError: If one of `ops` has no spec.
        ValueError: On entering, if `every` is below 1, or another number is negative or not finite.
    """
    tolerance = Tolerance(rtol, atol)
    return switches.watching(Path(report_dir), _checked_names(ops), every, tolerance, replay_mib)


def fallback(*ops: object) -> AbstractContextManager[None]:
    """Run these ops on gathered inputs, whole on every rank. That is slow, but needs no rule.

    The variable is `NPU_SHARDING_FALLBACK_LIST=op,op`.

    Args:
        *ops: Ops, their names, or lists of those. `"all"` means every op. A backward op is an op
            of its own, and must be named too.

    Returns:
        A context manager that yields nothing.

    Raises:
        SpecError: If one of `ops` has no spec.
    """
    flattened: list[object] = []
    for op in ops:
        if isinstance(op, (list, tuple)):
            flattened.extend(op)
        else:
            flattened.append(op)
    return switches.falling_back(_checked_names(flattened))


def strict() -> AbstractContextManager[None]:
    """Make each call that would communicate raise `ShardingError`, with its plan.

    A call that goes to a rule other than the spec's, such as torch_npu's, raises too, since that
    rule may communicate. The variable is `NPU_SHARDING_STRICT=1`.

    Returns:
        A context manager that yields nothing.
    """
    return switches.hooked(StrictHook())


@contextmanager
def traffic() -> Iterator[Traffic]:
    """Count the bytes that calls send, by op and by the line of yours that made the call.

    The variable is `NPU_SHARDING_TRAFFIC=1`, with which rank 0 prints the totals at exit.

    Returns:
        A context manager that yields a `Traffic`, which has the totals. Print it to see them.
    """
    totals = Traffic()
    with switches.hooked(CountingHook(totals)):
        yield totals


@contextmanager
def log_plans() -> Iterator[None]:
    """Print a line on stderr for each new plan: its rule on each mesh dim, and what it sends.

    The logger `npu_sharding` has the same lines at level INFO. The variable is
    `NPU_SHARDING_LOG=1`, with which only rank 0 prints.

    Returns:
        A context manager that yields nothing.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("npu_sharding: %(message)s"))
    logger = logging.getLogger("npu_sharding")
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    forget_plans()  # a plan is logged when it is made, so a cached one would not show
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _checked_names(ops: str | Iterable[object]) -> list[str]:
    """Return the ops' names. Raise `SpecError` for one that has no spec."""
    names = split_names(ops)
    for name in names:
        entries_named(name)
    return names
