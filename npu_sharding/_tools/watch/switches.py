"""The context managers behind both `npu_sharding.debug` and the environment variables.

They take op names that are already split and, where that is possible yet, checked.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._adapter import hooks, registry
from ..names import matches
from .accuracy import Watch
from .diagnosis import Tolerance

#: The defaults of `check_accuracy`.
REPORT_DIR = "npu_sharding_report"
REPLAY_MIB = 256


@contextmanager
def hooked(hook: hooks.CallHook) -> Iterator[None]:
    """Pass each call on DTensors through `hook`."""
    hooks.call_hooks.append(hook)
    try:
        yield
    finally:
        hooks.call_hooks.remove(hook)


@contextmanager
def falling_back(names: list[str]) -> Iterator[None]:
    """Run the named ops fully replicated. Cached plans are dropped on the way in and out."""

    def is_listed(name: str) -> bool:
        return any(matches(typed, name) for typed in names)

    hooks.fallbacks.append(is_listed)
    registry.changed(registry.entries.values())
    try:
        yield
    finally:
        hooks.fallbacks.remove(is_listed)
        registry.changed(registry.entries.values())


@contextmanager
def watching(
    folder: Path, names: list[str], every: int, tolerance: Tolerance, replay_mib: float
) -> Iterator[Watch]:
    """Run the accuracy watch on the named ops, and print its summary at the end."""
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"the sampling interval is {every!r}. Give a whole number from 1 up.")
    numbers = {"rtol": tolerance.rtol, "atol": tolerance.atol, "replay_mib": replay_mib}
    for name, value in numbers.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}. Give a finite number from 0 up.")
    folder = Path(os.path.expanduser(folder))
    watch = Watch(folder, names, every, tolerance, replay_bytes=int(replay_mib * 2**20))
    try:
        with hooked(watch._hook):
            yield watch
    finally:
        # A watch that saw no call does not know its rank, and there may be no process group to ask.
        is_first_rank = os.environ.get("RANK", "0") == "0"
        if watch._prints_summary and (watch.counts or is_first_rank):
            print(watch, file=sys.stderr, flush=True)
