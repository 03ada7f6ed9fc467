"""Let autograd notice an in-place change to a tensor that it saved under another wrapper.

Autograd checks the version counter of what it saved. A DTensor, its shard and a redistributed
DTensor each have their own, so a write to the caller's tensor would go unseen.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from . import dtensors, internals


class VersionLinks:
    """The tensors of one call. `propagate` must run before the call's backward pass."""

    def __init__(self) -> None:
        # Each has a tensor of the caller's, and its version at the time of the call.
        self._links: list[tuple[Tensor, int, Tensor]] = []
        self._read_only: list[tuple[Tensor, int, str]] = []

    def link(self, original: Tensor, saved: Tensor) -> None:
        """Count a write to the caller's tensor as one to the tensor that autograd may save."""
        if _has_counter(original) and _has_counter(saved):
            self._links.append((_counter_of(original), original._version, _counter_of(saved)))

    def forbid_writes(self, tensor: Tensor, message: str) -> None:
        """Make `propagate` raise this message if the tensor has been written to."""
        if _has_counter(tensor):
            self._read_only.append((_counter_of(tensor), tensor._version, message))

    def propagate(self) -> None:
        for tensor, version, message in self._read_only:
            if tensor._version != version:
                raise ShardingError(message)
        for original, version, saved in self._links:
            if original._version != version:
                torch.autograd.graph.increment_version(saved)


def _has_counter(tensor: Tensor) -> bool:
    """An inference tensor has none, and the compiler follows writes by itself."""
    return not (internals.is_tracing() or tensor.is_inference())


def _counter_of(tensor: Tensor) -> Tensor:
    """Return a tensor that shares this one's version counter, and keeps none of its memory."""
    nothing = dtensors.local_of(tensor).new_empty(0)
    counter = tensor.detach()
    if isinstance(counter, DTensor):
        counter._local_tensor = nothing
    else:
        counter.data = nothing
    return counter


def with_version_counter(tensor: Tensor) -> Tensor:
    """Return the tensor, or an alias of it that counts writes if it is an inference tensor."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return alias.data
