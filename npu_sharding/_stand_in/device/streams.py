"""Streams and events. Every op has finished when it returns, so these only keep their state."""

from __future__ import annotations

import itertools
import time
from functools import cache

import torch

from .. import counters
from ..modules import says_what_it_lacks
from . import internals, memory

DeviceLike = torch.device | str | int | None

#: torch.compile recurses without end on `int` of this enum, so `Stream` does not call that.
_DEVICE_TYPE = int(internals.DEVICE_TYPE)
_stream_ids = itertools.count(1)
#: By the device's index. A device that is missing is on its default stream.
_current: dict[int, torch.Stream] = {}


@says_what_it_lacks("torch_npu.npu.Stream")
class Stream(torch.Stream):
    """`torch.npu.Stream`."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, stream_id: int = -1) -> Stream:
        return super().__new__(
            cls,
            stream_id=next(_stream_ids) if stream_id < 0 else stream_id,
            device_index=memory.device_of(device).index,
            device_type=_DEVICE_TYPE,
        )

    def __init__(self, device: DeviceLike = None, priority: int = 0, stream_id: int = -1) -> None:
        self._entered: list[StreamContext] = []

    def __enter__(self) -> Stream:
        self._entered.append(StreamContext(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__()

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: torch.Event) -> None:
        """The event has already happened."""

    def wait_stream(self, stream: torch.Stream) -> None:
        """The other stream's work is already done."""

    def synchronize(self) -> None:
        counters.add(counters.SYNCHRONIZATIONS, "Stream.synchronize")


@says_what_it_lacks("torch_npu.npu.Event")
class Event(torch.Event):
    """`torch.npu.Event`. Its times are the host's."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Event:
        return super().__new__(cls, "npu", enable_timing=enable_timing)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._enable_timing = enable_timing
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        """The event has already happened."""

    def synchronize(self) -> None:
        counters.add(counters.SYNCHRONIZATIONS, "Event.synchronize")

    def elapsed_time(self, end_event: Event) -> float:  # type: ignore[override]
        if not (self._enable_timing and end_event._enable_timing):
            raise RuntimeError("elapsed_time needs two events with enable_timing=True.")
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("elapsed_time needs two events that were recorded.")
        return 1000 * (end_event._seconds - self._seconds)


@says_what_it_lacks("torch_npu.npu.StreamContext")
class StreamContext:
    """`torch.npu.stream`: makes a stream the current one of its device. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = current_stream(self.stream.device)
            set_stream(self.stream)

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            set_stream(self._before)


@cache
def _default_stream(index: int) -> Stream:
    return Stream(index, stream_id=0)


def default_stream(device: DeviceLike = None) -> Stream:
    return _default_stream(memory.device_of(device).index)


def current_stream(device: DeviceLike = None) -> torch.Stream:
    index = memory.device_of(device).index
    return _current.get(index, _default_stream(index))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _current[stream.device_index] = stream


def synchronize(device: DeviceLike = None) -> None:
    memory.device_of(device)
    counters.add(counters.SYNCHRONIZATIONS, "synchronize")
