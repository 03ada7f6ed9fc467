"""Turn the debugging hooks on and off."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._adapter import hooks, registry
from ..names import matches
from .accuracy import Watch
from .diagnosis import Tolerance

REPORT_DIR = "npu_sharding_report"
REPLAY_MIB = 256


@contextmanager
def hooked(hook: hooks.CallHook) -> Iterator[None]:
    hooks.call_hooks.append(hook)
    try:
        yield
    finally:
        hooks.call_hooks.remove(hook)


@contextmanager
def falling_back(names: list[str]) -> Iterator[None]:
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
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"the sampling interval is {every!r}. Give a whole number from 1 up.")
    for name, value in (*tolerance._asdict().items(), ("replay_mib", replay_mib)):
        if value is not None and not 0 <= value < float("inf"):
            raise ValueError(f"{name} is {value}. Give a finite number from 0 up.")
    watch = Watch(
        Path(os.path.expanduser(folder)), names, every, tolerance, int(replay_mib * 2**20)
    )
    try:
        with hooked(watch._hook):
            yield watch
    finally:
        if watch._prints_summary and (watch.counts or os.environ.get("RANK", "0") == "0"):
            print(watch, file=sys.stderr, flush=True)
