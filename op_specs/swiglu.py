"""SwiGLU: y = silu(a) * b, where a and b are the halves of the input along `dim`.

The other dims split freely. An ordinary shard of `dim` would pair the wrong columns, so that dim
splits only as a strided shard, in which each rank holds its part `h` of both halves.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_sharding.library import declare

from ._chips import Limit, float_dtypes, limits, ndim_between, not_empty
from ._common import TensorLike, leaf, require_floats, upcast

swiglu = declare("npu_swiglu(Tensor input, int dim=-1) -> Tensor", "y")
swiglu_backward = declare(
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", "dx"
)

# The spec


def _require_floats(input: TensorLike, grad_output: TensorLike | None = None) -> None:
    """The tensors are floats."""
    require_floats(input=input, grad_output=grad_output)


def _on_contiguous_input(input: Tensor, dim: int = -1) -> Tensor:
    """Make the shard contiguous, as the manual asks: it can be a view of a padded buffer."""
    return swiglu.op(input.contiguous(), dim)


def _on_aligned_rows(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    """Pad the shard's rows to a multiple of 64 bytes, as the manual asks."""
    width = input.size(-1)
    padding = -width % (64 // input.itemsize)
    if padding == 0:
        return swiglu_backward.op(grad_output.contiguous(), input.contiguous(), dim)
    if dim in (-1, input.ndim - 1):
        # Padding at the end would move the middle, so each half becomes a row of its own.
        halves = input.unflatten(-1, (2, -1))
        return _on_aligned_rows(grad_output.unsqueeze(-2), halves, -2).flatten(-2)
    grad_output = F.pad(grad_output, (0, padding)).contiguous()
    input = F.pad(input, (0, padding)).contiguous()
    return swiglu_backward.op(grad_output, input, dim)[..., :width]


swiglu_backward.amend(kernel=_on_aligned_rows)  # `backward=` derives the rest of its spec
swiglu.spec(
    "input: *a (2 h)@dim *z -> y: *a h *z",
    split="a h z",
    backward=swiglu_backward,
    requires=_require_floats,
    kernel=_on_contiguous_input,
    samples=lambda: [(leaf(4, 5, 64),), (leaf(3, 2, 32), 1)],
)

# The formulas


@swiglu.formula
def _forward(input: Tensor, dim: int) -> Tensor:
    a, b = upcast(input).tensor_split(2, dim)
    return F.silu(a).mul_(b)


@swiglu_backward.formula
def _backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    a, b = upcast(input).tensor_split(2, dim)
    sigmoid = a.sigmoid()
    scaled = grad_output * sigmoid
    grad_a = scaled * b * (1 + a * (1 - sigmoid))
    grad_b = scaled * a
    return torch.cat((grad_a, grad_b), dim)


# The chips. The two limits on memory pass a `TensorInfo`, since the spec's kernels keep them.

limits(
    [swiglu, swiglu_backward],
    float_dtypes("input", "grad_output"),
    ndim_between("input", 1, 8, manual_only=True),
    not_empty("input"),
    Limit(
        "a contiguous input",
        lambda input: not isinstance(input, Tensor) or input.is_contiguous(),
        manual_only=True,
    ),
)
limits(
    swiglu_backward,
    Limit(
        "rows of a multiple of 64 bytes",
        lambda input: not isinstance(input, Tensor) or input.shape[-1] * input.itemsize % 64 == 0,
        manual_only=True,
    ),
)
