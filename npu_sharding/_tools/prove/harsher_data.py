"""Other data in a sample's shapes, to trigger what the sample itself never does.

An integer never leaves the range of its tensor, since a device may not survive a bad index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]
#: Valid for a kernel that takes them, but a body may rely on the form of a mask or of an index.
ODD_INTEGERS = "varied integers"
_AT_BOTH_ENDS = {n: v for i, v in enumerate([torch.inf, torch.nan, -torch.inf]) for n in (i, ~i)}


def changed(change: Change, tensor: Tensor) -> Tensor:
    """Apply a change. It gets a CPU copy, of fp32 or wider if it is a float."""
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    values = tensor.detach().to("cpu", torch.float32 if is_narrow else None, copy=True)
    with torch.device("cpu"):
        values = change(values) if tensor.numel() else values
    return values.to(tensor).requires_grad_(tensor.requires_grad)


def is_constant(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and bool((tensor == tensor.flatten()[0]).all())


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def on_floats(change: Change) -> Change:
    return lambda t: change(t) if t.is_floating_point() else t


def variants(tensors: Collection[Tensor]) -> Iterator[tuple[str, Change]]:
    if any(tensor.is_floating_point() for tensor in tensors):
        yield "large values", on_floats(lambda t: t * 2.0**6)
        yield "large values", on_floats(lambda t: t * 2.0**20)
        yield "small values", on_floats(lambda t: t * 2.0**-20)
        yield "mixed signs and zeros", on_floats(lambda t: t * torch.randint(-2, 3, t.shape))
        yield "an Inf", on_floats(partial(_planted, {-1: torch.inf}))
        yield "a NaN", on_floats(partial(_planted, {0: torch.nan}))
        yield "many Infs and NaNs", on_floats(partial(_planted, _AT_BOTH_ENDS))
    if not all(tensor.is_floating_point() for tensor in tensors):
        yield "shuffled integers", _shuffled
        is_on_cpu = all(t.device.type == "cpu" for t in tensors)
        yield ODD_INTEGERS, partial(_varied, is_on_cpu, False)
        if any(is_integer(tensor) and is_constant(tensor) for tensor in tensors):
            yield ODD_INTEGERS, partial(_varied, is_on_cpu, True)
        yield ODD_INTEGERS, lambda t: t.fill_(t.max()) if may_repeat(t) else t


def _planted(values: dict[int, float], tensor: Tensor) -> Tensor:
    """A single value, such as a scale, is left alone: it would spoil every result."""
    flat = tensor.flatten()
    for place, value in values.items():
        if 2 * max(place, ~place) + 1 < len(flat):
            flat[place] = value
    return flat.view(tensor.shape)


def _may_move(tensor: Tensor) -> bool:
    return is_integer(tensor) and not may_be_offsets(tensor)


def may_be_offsets(tensor: Tensor) -> bool:
    """Whether it is a sorted vector of integers. One of many zeros and ones is a mask."""
    if not (is_integer(tensor) and tensor.ndim == 1):
        return False
    is_mask = len(tensor) > 2 and bool(((tensor == 0) | (tensor == 1)).all())
    return not is_mask and bool((tensor[1:] >= tensor[:-1]).all())


def may_repeat(tensor: Tensor) -> bool:
    """Distinct values may be a permutation, or slots to write to."""
    return _may_move(tensor) and len(tensor.unique()) < tensor.numel()


def _shuffled(tensor: Tensor) -> Tensor:
    if not _may_move(tensor):
        return tensor
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)


def redrawn(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of this shape, with values drawn from the given one."""
    device = "meta" if tensor.is_meta else "cpu"
    picks = torch.randint(tensor.numel(), (math.prod(shape),), device=device).to(tensor.device)
    return tensor.detach().flatten()[picks].view(tuple(shape)).requires_grad_(tensor.requires_grad)


def _varied(is_on_cpu: bool, in_front: bool, tensor: Tensor) -> Tensor:
    """Half of a constant tensor changes. Only the CPU is trusted with a 1 where all were 0."""
    if tensor.dtype == torch.bool:
        return torch.rand(tensor.shape) < 0.5
    if is_integer(tensor) and is_constant(tensor):
        flat = tensor.flatten()
        half = flat[: len(flat) // 2] if in_front else flat[len(flat) // 2 :]
        half += -1 if flat[0] > 0 else int(is_on_cpu)
        return flat.view(tensor.shape)
    return redrawn(tensor, tensor.shape) if may_repeat(tensor) else tensor
