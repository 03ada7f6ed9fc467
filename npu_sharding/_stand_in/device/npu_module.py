"""`torch.npu` and its submodules: what `torch.cuda` is to a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import machine
from ..modules import HAS, add_module, says_what_it_lacks
from . import memory, random, streams
from .streams import DeviceLike

F = TypeVar("F", bound=Callable[..., object])

#: The version of CANN whose limits the ops' pages describe.
CANN_VERSION = "9.1.0"

#: The members of `torch.npu` itself, and of the two submodules whose members it has too.
_members: dict[str, dict[str, object]] = {"": {}, "memory": {}, "random": {}}


def _member_of(submodule: str = "") -> Callable[[F], F]:
    def add(function: F) -> F:
        _members[submodule][function.__name__] = function
        return function

    return add


# Devices


@says_what_it_lacks("torch_npu.npu.get_device_properties()")
@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


@_member_of()
def get_device_name(device: DeviceLike = None) -> str:
    memory.device_of(device)
    return machine.DEVICE_NAMES[machine.settings.chip or machine.DEFAULT_CHIP]


@_member_of()
def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), memory.TOTAL_BYTES)


@_member_of()
def set_device(device: DeviceLike) -> None:
    if not (isinstance(device, int) and device < 0):
        memory.set_current(device)


@_member_of()
@says_what_it_lacks("torch_npu.npu.device")
class device:
    """Makes a device the current one for a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = device

    def __enter__(self) -> None:
        self._before = memory.current_index()
        set_device(self.device)

    def __exit__(self, *error: object) -> None:
        set_device(self._before)


@_member_of()
def device_of(tensor: Tensor) -> device:
    return device(tensor.device if tensor.device.type == "npu" else -1)


# Memory. There is no cache, so what is reserved is what is allocated.


@_member_of("memory")
def memory_allocated(device: DeviceLike = None) -> int:
    return memory.device_of(device).allocated


@_member_of("memory")
def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory.device_of(device).peak


@_member_of("memory")
def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    memory.device_of(device).peak = memory_allocated(device)


@_member_of("memory")
def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return memory.TOTAL_BYTES - memory_allocated(device), memory.TOTAL_BYTES


@_member_of("memory")
def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, object]:
    sizes = {"all": {"current": memory_allocated(device), "peak": max_memory_allocated(device)}}
    kinds = ("active_bytes", "allocated_bytes", "requested_bytes", "reserved_bytes")
    return {**dict.fromkeys(kinds, sizes), "num_alloc_retries": 0, "num_ooms": 0}


@_member_of("memory")
def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return torch.accelerator.memory_stats(memory.device_of(device).index)


_members["memory"] |= {
    "memory_reserved": memory_allocated,
    "max_memory_reserved": max_memory_allocated,
    "reset_max_memory_allocated": reset_peak_memory_stats,
    "reset_max_memory_cached": reset_peak_memory_stats,
}


# Random numbers


def _generator(device: DeviceLike = None) -> random.Generator:
    return random.default_generator(memory.device_of(device).index)


def _generators() -> tuple[random.Generator, ...]:
    return tuple(map(_generator, range(memory.device_count())))


@_member_of("random")
def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


@_member_of("random")
def manual_seed_all(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)


@_member_of("random")
def seed() -> None:
    _generator().seed()


@_member_of("random")
def seed_all() -> None:
    manual_seed_all(_generator().seed())


@_member_of("random")
def initial_seed() -> int:
    return _generator().initial_seed()


@_member_of("random")
def get_rng_state(device: DeviceLike = "npu") -> Tensor:
    return _generator(device).get_state()


@_member_of("random")
def set_rng_state(new_state: Tensor, device: DeviceLike = "npu") -> None:
    _generator(device).set_state(new_state)


@_member_of("random")
def get_rng_state_all() -> list[Tensor]:
    return [generator.get_state() for generator in _generators()]


@_member_of("random")
def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


# Mixed precision


@says_what_it_lacks("torch_npu.npu.amp.GradScaler")
class GradScaler(torch.amp.GradScaler):
    """`torch.npu.amp.GradScaler`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("npu", *args, **kwargs)


@says_what_it_lacks("torch_npu.npu.amp.autocast")
class autocast(torch.autocast):
    """`torch.npu.amp.autocast`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


def ignore(*args: object, **kwargs: object) -> None:
    """Stand for a function that only tunes a chip's speed or its allocator, or marks a trace."""


def _settings(name: str, **defaults: bool) -> SimpleNamespace:
    """Return settings for a chip's formats and rounding. A program may set any, to no effect."""
    return says_what_it_lacks(f"torch_npu.npu.{name}")(SimpleNamespace)(**defaults)


def add_modules() -> ModuleType:
    """Add `torch_npu.npu` and its submodules, and return the first."""
    ignored = (
        "empty_cache init ipc_collect reset_accumulated_memory_stats set_compile_mode set_option "
        "set_per_process_memory_fraction _set_allocator_settings"
    )
    _members["memory"] |= dict.fromkeys(ignored.split(), ignore)
    npu = add_module(
        "torch_npu.npu",
        HAS,
        **_members[""],
        **_members["memory"],
        **_members["random"],
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=ignore,
        device_count=memory.device_count,
        current_device=memory.current_index,
        default_generators=_generators(),
        Stream=streams.Stream,
        Event=streams.Event,
        StreamContext=streams.StreamContext,
        stream=streams.StreamContext,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_autocast_enabled=partial(torch.is_autocast_enabled, "npu"),
        set_autocast_enabled=partial(torch.set_autocast_enabled, "npu"),
        get_autocast_dtype=partial(torch.get_autocast_dtype, "npu"),
        set_autocast_dtype=partial(torch.set_autocast_dtype, "npu"),
        config=_settings("config", allow_internal_format=False),
        matmul=_settings("matmul", allow_hf32=False),
        conv=_settings("conv", allow_hf32=True),
    )
    for name in ("memory", "random"):
        add_module(f"torch_npu.npu.{name}", HAS, **_members[name])
    add_module(
        "torch_npu.npu.amp",
        HAS,
        autocast=autocast,
        GradScaler=GradScaler,
        custom_fwd=partial(torch.amp.custom_fwd, device_type="npu"),
        custom_bwd=partial(torch.amp.custom_bwd, device_type="npu"),
    )
    add_module("torch_npu.npu.utils", HAS, get_cann_version=lambda module="CANN": CANN_VERSION)
    add_module("torch_npu.npu.mstx", HAS, mark=ignore, range_start=ignore, range_end=ignore)
    return npu
