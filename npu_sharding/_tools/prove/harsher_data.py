"""Harsher data: other values in a sample's shapes, to reach code that the sample does not.

An integer stays between the least and the greatest value of its tensor, since an index out of
range ends the process on a device. `_vary_integers` describes the one exception.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._notation.signature import TensorInfo
from ..._runtime.redistribution import in_dim_order

Change = Callable[[Tensor], Tensor]

#: A kernel that accepts this data must be right on it. A body is not tried on it, since it may rely
#: on the structure of a mask or of an index.
VARIED_INTEGERS = "varied integers"

#: Values by their position in the flattened tensor, so that the first and the last shard get each.
_NON_FINITE_AT_BOTH_ENDS = {
    0: torch.inf,
    1: torch.nan,
    2: -torch.inf,
    -3: -torch.inf,
    -2: torch.nan,
    -1: torch.inf,
}


def changes_for(tensors: Collection[Tensor]) -> Iterator[tuple[str, Change]]:
    """Yield each way to make these tensors harsher, with the words for it in a report."""
    if any(tensor.is_floating_point() for tensor in tensors):
        yield "large values", _on_floats(lambda t: t * 2.0**6)
        yield "large values", _on_floats(lambda t: t * 2.0**20)
        yield "small values", _on_floats(lambda t: t * 2.0**-20)
        yield "mixed signs and zeros", _on_floats(lambda t: t * torch.randint(-2, 3, t.shape))
        yield "an Inf", _on_floats(partial(_set_elements, {-1: torch.inf}))
        yield "a NaN", _on_floats(partial(_set_elements, {0: torch.nan}))
        yield "many Infs and NaNs", _on_floats(partial(_set_elements, _NON_FINITE_AT_BOTH_ENDS))
    if not all(tensor.is_floating_point() for tensor in tensors):
        is_on_cpu = all(tensor.device.type == "cpu" for tensor in tensors)
        yield "shuffled integers", _shuffle_integers
        yield VARIED_INTEGERS, partial(_vary_integers, is_on_cpu=is_on_cpu, first_half=False)
        if any(is_integer(tensor) and _is_constant(tensor) for tensor in tensors):
            yield VARIED_INTEGERS, partial(_vary_integers, is_on_cpu=is_on_cpu, first_half=True)
        yield VARIED_INTEGERS, _fill_with_max


def apply_change(change: Change, tensor: Tensor) -> Tensor:
    """Return a changed copy, with the tensor's dtype, device, dim order and `requires_grad`.

    `change` gets a CPU copy that it may overwrite. A float of under 32 bits is upcast to fp32.
    """
    needs_fp32 = tensor.is_floating_point() and tensor.itemsize < 4
    values = tensor.detach().to("cpu", torch.float32 if needs_fp32 else None, copy=True)
    if tensor.numel() > 0:
        with torch.device("cpu"):
            values = change(values)
    return laid_out_like(tensor, values.to(tensor)).requires_grad_(tensor.requires_grad)


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """Give new values the dim order of the tensor that they replace. To some ops it has meaning."""
    if values.ndim != model.ndim:
        return values.contiguous()
    return in_dim_order(values, TensorInfo.of(model).dim_order())


def add_noise_if_constant(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and _is_constant(tensor):
        return tensor + torch.rand(tensor.shape)
    return tensor


def resample(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of this shape, whose elements are drawn at random from the given one's."""
    device = "meta" if tensor.is_meta else "cpu"
    picks = torch.randint(tensor.numel(), (math.prod(shape),), device=device).to(tensor.device)
    values = tensor.detach().flatten().index_select(0, picks)
    return laid_out_like(tensor, values.view(tuple(shape))).requires_grad_(tensor.requires_grad)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def may_be_offsets(tensor: Tensor) -> bool:
    """Whether it is a sorted vector of integers. Three or more zeros and ones count as a mask."""
    if not is_integer(tensor) or tensor.ndim != 1:
        return False
    is_mask = len(tensor) > 2 and bool(((tensor == 0) | (tensor == 1)).all())
    return not is_mask and bool((tensor[1:] >= tensor[:-1]).all())


def may_repeat_values(tensor: Tensor) -> bool:
    """Whether these integers may be drawn anew, with repeats.

    Integers that are all distinct may not: they could be a permutation, or indices to write to.
    """
    return _may_reorder(tensor) and len(tensor.unique()) < tensor.numel()


def _may_reorder(tensor: Tensor) -> bool:
    return is_integer(tensor) and not may_be_offsets(tensor)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and bool((tensor == tensor.flatten()[0]).all())


def _on_floats(change: Change) -> Change:
    return lambda tensor: change(tensor) if tensor.is_floating_point() else tensor


def _set_elements(values: dict[int, float], tensor: Tensor) -> Tensor:
    """Write values at positions of the flattened tensor, each only within its own half.

    So a tensor of one element, such as a scale, stays as it is. A NaN there would make every
    result a NaN, and leave nothing to compare.
    """
    flat = tensor.flatten()
    for position, value in values.items():
        distance_from_end = position if position >= 0 else -position - 1
        if distance_from_end < len(flat) // 2:
            flat[position] = value
    return flat.view(tensor.shape)


def _shuffle_integers(tensor: Tensor) -> Tensor:
    if not _may_reorder(tensor):
        return tensor
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)


def _vary_integers(tensor: Tensor, *, is_on_cpu: bool, first_half: bool) -> Tensor:
    """Draw bools and repeating integers anew. Of a constant tensor, change one half by 1.

    A positive constant goes down, so it stays a valid index. Any other goes up, and only on the
    CPU, where an index out of range raises an error.
    """
    if tensor.dtype == torch.bool:
        return torch.rand(tensor.shape) < 0.5
    if is_integer(tensor) and _is_constant(tensor):
        flat = tensor.flatten()
        middle = len(flat) // 2
        half = flat[:middle] if first_half else flat[middle:]
        if flat[0] > 0:
            half -= 1
        elif is_on_cpu:
            half += 1
        return flat.view(tensor.shape)
    if may_repeat_values(tensor):
        return resample(tensor, tensor.shape)
    return tensor


def _fill_with_max(tensor: Tensor) -> Tensor:
    return tensor.fill_(tensor.max()) if may_repeat_values(tensor) else tensor
