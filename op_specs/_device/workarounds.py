"""What keeps a shard, or a derivative's own call, within what the device takes."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import _schemas as ops


def _contiguous(input: Tensor, dim: int) -> Any:
    """SwiGLU takes contiguous input only, and a shard can be a view of a padded buffer."""
    return ops.swiglu(input.contiguous(), dim)


def _aligned(grad_output: Tensor, input: Tensor, dim: int) -> Any:
    """Its backward op wants rows of whole 64 bytes, which a shard of the last dim may not have."""
    if dim in (-1, input.ndim - 1) and input.shape[-1] * input.element_size() % 64:
        halves = _aligned(grad_output.unsqueeze(-2), input.unflatten(-1, (2, -1)), -2)
        return halves.flatten(-2)
    width = input.shape[-1]
    if (extra := -width % (64 // input.element_size())) == 0:
        return ops.swiglu_backward(grad_output.contiguous(), input.contiguous(), dim)
    grad_output, input = (F.pad(t, (0, extra)).contiguous() for t in (grad_output, input))
    return ops.swiglu_backward(grad_output, input, dim)[..., :width]


ops.swiglu.amend(kernel=_contiguous)
ops.swiglu_backward.amend(kernel=_aligned)
