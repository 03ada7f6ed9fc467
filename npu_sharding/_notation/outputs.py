"""The shapes and dtypes of an op's outputs, from its pattern: a fake kernel that nobody writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import SpecError
from .binding import ShapeBinding, Slot, size_of
from .signature import Arguments, call_by_name, get_item


def dtype_of(binding: ShapeBinding, slot: Slot, arguments: Arguments, said: Any) -> Any:
    """`said` is as in `library.declare`'s `dtypes`."""
    first, source = (binding.expanded.inputs[i] for i in (0, slot.source or 0))
    if said is None:
        return get_item(arguments, source.key, source.index).dtype
    if said is torch.float32:
        return torch.promote_types(said, get_item(arguments, first.key, first.index).dtype)
    if isinstance(said, str):
        return getattr(arguments[said], "dtype", arguments[said])
    return call_by_name(said, arguments) if callable(said) else said


def blank_outputs(
    binding: ShapeBinding, arguments: Arguments, dtypes: Mapping[int, Any]
) -> list[Any]:
    expanded, outputs = binding.expanded, []
    tensors = [get_item(arguments, slot.key, slot.index) for slot in expanded.inputs]
    for slot in expanded.outputs:
        shape: Any = [size_of(dim, binding.sizes) for dim in slot.dims]
        if slot.source is not None:
            shape = tensors[slot.source].shape
        elif slot.operand.role == "unused":
            shape = [0]
        elif slot.operand.source:  # the gradient of an input that is absent
            shape = None
        elif slot.open or any(size is None for size in shape):
            raise SpecError(f"the pattern does not tell the shape of '{slot.name}'. Attach a fake.")
        dtype = dtype_of(binding, slot, arguments, dtypes.get(slot.key))
        outputs.append(
            None if shape is None or dtype is None else tensors[0].new_empty(shape, dtype=dtype)
        )
    return outputs
