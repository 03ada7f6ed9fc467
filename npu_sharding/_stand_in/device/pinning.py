"""Pinned memory, which here is ordinary memory that we remember as pinned."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from . import allocation
from .internals import never_compiled

_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def kernel_of(name: str) -> Callable[..., object]:
    """Return the CPU kernel of one of the ops that make or know pinned memory."""
    if name == "is_pinned":
        return _is_pinned
    if name == "_pin_memory":
        return _pinned_copy
    allocate: Callable[..., Tensor] = (
        allocation.empty_strided if name == "empty_strided" else allocation.empty
    )

    @never_compiled
    def kernel(
        *args: object,
        pin_memory: bool | None = None,
        device: torch.device | None = None,
        layout: torch.layout | None = None,
        **kwargs: object,
    ) -> Tensor:
        """Every allocation on the CPU passes here. Its device and layout are the defaults."""
        tensor = allocate(*args, **kwargs)
        if pin_memory:
            _pinned.add(tensor.untyped_storage())
        return tensor

    return kernel


@never_compiled
def _is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    return tensor.untyped_storage() in _pinned


@never_compiled
def _pinned_copy(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy
