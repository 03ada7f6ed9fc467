"""Scaled masked softmax over the last dim: y = softmax(-10000 where masked, else scale * x).

Rows are independent, so every leading dim `b` splits, and the mask is replicated along those that
it broadcasts. The last dim stays whole, since the softmax adds it up.
"""

import torch
from torch import Tensor

from npu_sharding.library import Operator, declare

from ._chips import ONLY_950, Limit, float_dtypes, limits, not_empty, shard_keeps_limits
from ._common import Call, TensorLike, leaf, require_floats, upcast

masked_softmax = declare(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False)"
    " -> Tensor",
    "y",
)
masked_softmax_backward = declare(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,"
    " bool fixed_triu_mask) -> Tensor",
    "dx",
)

# The spec


def _require_valid_call(mask: TensorLike, fixed_triu_mask: bool, **others: TensorLike) -> None:
    """The scores are floats, the mask is bool, and `fixed_triu_mask` is False."""
    require_floats(x=others.get("x"), y=others.get("y"), y_grad=others.get("y_grad"))
    if mask.dtype != torch.bool:
        raise ValueError(f"'mask' is {mask.dtype}. Pass a bool tensor that is True where hidden.")
    if fixed_triu_mask:
        raise ValueError("the device refuses 'fixed_triu_mask'=True. Pass the mask itself.")


def _chips_take_shard(whole: Call, **shard: object) -> bool:
    """Each chip that takes the whole call takes the shard, whose rows must come in 32s."""
    op = masked_softmax if "x" in shard else masked_softmax_backward
    return shard_keeps_limits(op, whole, shard)


masked_softmax.spec(
    "x: *b t, mask: *#b #t -> y: *b t",
    split="b",
    plain="mask",
    backward=masked_softmax_backward,
    requires=_require_valid_call,
    where=_chips_take_shard,
    samples=lambda: [(leaf(2, 2, 64, 64), torch.rand(2, 1, 64, 64) < 0.3, 0.5)],
)

# The formulas


@masked_softmax.formula
def _forward(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (upcast(x) * scale).masked_fill_(mask, -10000).softmax(-1)


@masked_softmax_backward.formula
def _backward(y_grad: Tensor, y: Tensor, mask: Tensor, scale: float) -> Tensor:
    weighted = upcast(y_grad) * y
    return (weighted - y * weighted.sum(-1, keepdim=True)).mul_(scale).masked_fill_(mask, 0)


# The chips


def _limit_scores(op: Operator, name: str) -> None:
    """`name` is the argument that has the scores' shape."""

    def is_aligned(**call: TensorLike) -> bool:
        scores = call[name]
        return scores.ndim > 1 and all(n % 32 == 0 and n <= 4096 for n in scores.shape[-2:])

    def mask_fits(mask: TensorLike, **call: TensorLike) -> bool:
        scores = call[name]
        return scores.ndim == mask.ndim == 4 and tuple(mask.shape[2:]) == tuple(scores.shape[2:])

    limits(
        op,
        float_dtypes(name),
        Limit("4-D scores, and a 4-D mask with the same last two dims", mask_fits, ONLY_950),
        Limit("a last dim of at most 8192", lambda **call: call[name].shape[-1] <= 8192, ONLY_950),
        not_empty(name),
        Limit("two last dims that are multiples of 32, up to 4096", is_aligned, manual_only=True),
    )


_limit_scores(masked_softmax, "x")
_limit_scores(masked_softmax_backward, "y")
