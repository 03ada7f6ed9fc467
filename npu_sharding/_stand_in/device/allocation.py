"""Allocate on the CPU without the dispatcher, which would call our kernels in `pinning.py`.

The functions take the arguments of the aten ops of their names, but for the device and the layout.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .internals import CPU_KEYS, empty_strided_on_cpu, is_deterministic

# These are torch's own, since this module is imported before any kernel is replaced.
_torchs_empty = torch.library.get_kernel("aten::empty.memory_format", "CPU").call_boxed
_torchs_empty_strided = torch.library.get_kernel("aten::empty_strided", "CPU").call_boxed


def empty(
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    if memory_format is not None and memory_format is not torch.contiguous_format:
        return _torchs_empty(CPU_KEYS, size, dtype=dtype, memory_format=memory_format)
    stride, step = [], 1
    for length in reversed(size):
        stride.append(step)
        step *= length or 1
    return empty_strided(size, stride[::-1], dtype)


def empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    if not is_deterministic():  # in that mode, torch's kernel fills new memory
        try:
            return empty_strided_on_cpu(
                tuple(size), tuple(stride), dtype or torch.get_default_dtype()
            )
        except RuntimeError:  # as for a negative size. torch's kernel has the better message
            pass
    return _torchs_empty_strided(CPU_KEYS, size, stride, dtype=dtype)


def zeros(size: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return empty(size, dtype).zero_()


def ones(size: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return empty(size, dtype).fill_(1)
