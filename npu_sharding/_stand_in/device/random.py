"""Random numbers on the device. They are not the CPU's, nor a chip's.

As on a chip, a generator's state is a seed and an offset, in 16 bytes. DTensor relies on that: it
gives each shard an offset of its own. Each op seeds a CPU generator from the two.
"""

from __future__ import annotations

import secrets
import struct
import weakref
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..modules import says_what_it_lacks
from . import internals, memory

if TYPE_CHECKING:
    from torch import Generator as CpuGenerator
else:
    CpuGenerator = internals.Generator  # `torch.Generator` is patched

T = TypeVar("T")

_STATE = struct.Struct("=QQ")
_DEFAULT_SEED = CpuGenerator().initial_seed()
#: DTensor rounds a shard's offset to a multiple of this.
_OFFSET_PER_OP = 4


@says_what_it_lacks("torch.Generator('npu')")
class Generator(CpuGenerator):
    """What `torch.Generator("npu")` returns. To torch's C++ code it is a CPU generator."""

    _cdata: int
    _index: int
    _seed: int
    _offset: int

    def __new__(cls, device: torch.device | str | int = "npu") -> Generator:
        self = super().__new__(cls)
        self._index = memory.device_of(device).index
        _generators[self._cdata] = self
        return self.manual_seed(_DEFAULT_SEED)

    def __init__(self, device: torch.device | str | int = "npu") -> None:
        pass

    def __reduce__(self) -> tuple[object, ...]:  # type: ignore[override]
        return Generator, (self._index,), self.get_state()

    def __setstate__(self, state: Tensor) -> None:  # type: ignore[override]
        self.set_state(state)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu", self._index)

    def manual_seed(self, seed: int) -> Generator:
        self._seed, self._offset = int(seed) % 2**64, 0
        super().manual_seed(self._seed)  # an op on CPU tensors draws from that
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        state = _STATE.pack(self._seed, self._offset)
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Tensor) -> Generator:
        if new_state.dtype != torch.uint8 or new_state.shape != (_STATE.size,):
            raise RuntimeError(
                f"the state of an npu generator is {_STATE.size} bytes, and this is "
                f"{new_state.dtype} {list(new_state.shape)}. Pass what get_rng_state() returned."
            )
        self._seed, self._offset = _STATE.unpack(bytes(new_state.tolist()))
        return self

    def clone_state(self) -> Generator:
        return Generator(self._index).set_state(self.get_state())

    def next_cpu_generator(self) -> CpuGenerator:
        """Return a CPU generator for one op, and move past that op."""
        seed = hash((self._seed, self._offset))
        self._offset += _OFFSET_PER_OP
        return CpuGenerator().manual_seed(seed)


#: By the address of the C++ generator. A kernel gets that in a Python object of torch's class.
_generators: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()


@cache
def default_generator(index: int) -> Generator:
    return Generator(index)


def generator_for_op(passed: Generator | None, device: memory.Device) -> CpuGenerator:
    """Return the CPU generator for an op that got `generator=passed`."""
    generator = (
        default_generator(device.index) if passed is None else _generators.get(passed._cdata)
    )
    if generator is None:
        raise RuntimeError(
            "Expected a 'npu' device type for generator but found 'cpu'. "
            "Pass torch.Generator('npu')."
        )
    return generator.next_cpu_generator()


def with_default_generator(generator: CpuGenerator, run: Callable[[], T]) -> T:
    """Run an op that takes no generator, and leave the CPU's own random numbers as they were."""
    state = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        return run()
    finally:
        torch.default_generator.set_state(state)
