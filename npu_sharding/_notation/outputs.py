"""The shapes and dtypes of an op's outputs, from its pattern. They make its fake kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from .._errors import SpecError
from .binding import ShapeBinding
from .expansion import Slot
from .signature import Arguments, call_by_name, get_item

#: What `library.declare` takes for the dtype of an output.
OutputDtype = torch.dtype | str | Callable[..., torch.dtype]


def dtype_of(
    binding: ShapeBinding, output: Slot, arguments: Arguments, declared: OutputDtype | None
) -> torch.dtype | None:
    """Return an output's dtype; None if it follows an optional argument that is absent."""

    def dtype_of_input(i: int) -> torch.dtype:
        slot = binding.expanded.inputs[i]
        return get_item(arguments, slot.key, slot.index).dtype

    if declared is None:
        return dtype_of_input(output.source or 0)
    if declared is torch.float32:
        return torch.promote_types(torch.float32, dtype_of_input(0))
    if isinstance(declared, str):
        return getattr(arguments[declared], "dtype", arguments[declared])
    return call_by_name(declared, arguments) if callable(declared) else declared


def empty_outputs(
    binding: ShapeBinding, arguments: Arguments, dtypes: Mapping[int, OutputDtype]
) -> list[torch.Tensor | None]:
    """Return an uninitialised tensor for each output. `dtypes` is keyed by output position."""
    expanded, outputs = binding.expanded, []
    inputs = [get_item(arguments, slot.key, slot.index) for slot in expanded.inputs]
    for slot in expanded.outputs:
        shape: list[int | None] | None = slot.shape(binding.sizes)
        if slot.source is not None:
            shape = list(inputs[slot.source].shape)
        elif slot.operand.role == "unused":
            shape = [0]
        elif slot.operand.source:  # the gradient of an input that is absent
            shape = None
        elif slot.has_more_dims or any(size is None for size in shape or ()):
            raise SpecError(f"the pattern does not tell the shape of '{slot.name}'. Attach a fake.")
        dtype = dtype_of(binding, slot, arguments, dtypes.get(slot.key))
        is_absent = shape is None or dtype is None
        outputs.append(None if is_absent else inputs[0].new_empty(shape, dtype=dtype))
    return outputs
