"""The counts that a run reports. It does not import torch.

Under `npu-sharding run`, each process keeps its counts in a memory-mapped file. So they are
complete however the process ends: ranks are often killed, and workers leave by `os._exit`.
"""

from __future__ import annotations

import json
import mmap
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from .machine import settings

#: A section of the report, and a name in it.
Key = tuple[str, str]
Counts = dict[Key, int]

OPS = "ops"
CPU_FALLBACKS = "cpu_fallbacks"
SYNCHRONIZATIONS = "host_synchronizations"
PEAK_MEMORY = "peak_memory_bytes"
COLLECTIVE_BYTES = "collective_bytes"
RANK = ("process", "rank")

#: Room for 65,536 counts, which is many times the number of torch's ops.
_FILE_BYTES = 8 * 2**16


class _ProcessCounts:
    """`NAME.keys` has a line of JSON for each key, and `NAME.values` a 64-bit integer for each."""

    def __init__(self) -> None:
        self.slots: dict[Key, int] = {}
        self.lock = threading.RLock()  # a signal handler may run an op
        self.path: Path | None = None
        if settings.folder is None or not Path(settings.folder).is_dir():  # the run has ended
            memory = mmap.mmap(-1, _FILE_BYTES)
        else:
            self.path = Path(settings.folder, uuid.uuid4().hex)
            with self.path.with_suffix(".values").open("w+b") as file:
                file.truncate(_FILE_BYTES)
                memory = mmap.mmap(file.fileno(), _FILE_BYTES)
        self.values = memoryview(memory).cast("q")
        rank = os.environ.get("RANK", "")
        self.values[self.slot_of(RANK)] = int(rank) if rank.isdecimal() else 0

    def slot_of(self, key: Key) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.slots)
            if self.path is not None and self.path.parent.is_dir():
                with self.path.with_suffix(".keys").open("a", encoding="utf-8") as file:
                    print(json.dumps(key), file=file)
        return self.slots[key]


_counts: _ProcessCounts | None = None


def _of_this_process() -> _ProcessCounts:
    global _counts
    if _counts is None:
        _counts = _ProcessCounts()
    return _counts


def _forget_parents_counts() -> None:
    global _counts
    _counts = None


if sys.platform != "win32":  # every command of `npu-sharding` gets here
    os.register_at_fork(after_in_child=_forget_parents_counts)


def add(section: str, name: str, amount: int = 1) -> None:
    counts = _of_this_process()
    with counts.lock:
        counts.values[counts.slot_of((section, name))] += amount


def put(section: str, name: str, value: int) -> None:
    counts = _of_this_process()
    with counts.lock:
        counts.values[counts.slot_of((section, name))] = value


def read_own() -> Counts:
    counts = _of_this_process()
    return {key: counts.values[slot] for key, slot in counts.slots.items()}


def read_all(folder: Path) -> Iterator[Counts]:
    """Yield the counts of each process that has written to the folder."""
    for file in folder.glob("*.keys"):
        lines = file.read_text(encoding="utf-8").splitlines()
        values = memoryview(file.with_suffix(".values").read_bytes()).cast("q")
        keys = [(section, name) for section, name in map(json.loads, lines)]
        yield dict(zip(keys, values, strict=False))
