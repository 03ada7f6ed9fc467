"""The formula of cross entropy, for all rows and classes or for one rank's part of them.

Everything between the inputs and the results is in fp32, as on the device: a row's loss, or the
share of the gradient that it gets, need not fit 16 bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Part

from ._common import compute_dtype, floats, round_like, upcast
from ._schemas import cross_entropy, cross_entropy_backward


def z_loss(lse_square_scale_for_zloss: float, return_zloss: bool = False) -> str | None:
    return "z-loss" if lse_square_scale_for_zloss or return_zloss else None


def requires(target: Any, weight: Any, reduction: str, **call: Any) -> None:
    floats("input", "log_prob", "grad_loss", "weight")(weight=weight, **call)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"'reduction' is '{reduction}'. Choose from: none, sum, mean.")
    if target.dtype != torch.int64:
        raise ValueError(f"'target' is {target.dtype}. Cast it to int64.")
    classes = tuple(call["input" if "input" in call else "log_prob"].shape[-1:])
    if classes == (0,):
        raise ValueError("the last dim of the logits is empty. Pass at least one class.")
    if "grad_loss" in call and reduction != "none" and call["grad_loss"].numel() != 1:
        raise ValueError(
            f"'grad_loss' is {list(call['grad_loss'].shape)}. Pass one value for a '{reduction}'."
        )
    if weight is not None and tuple(weight.shape) != classes:
        raise ValueError(f"'weight' is {list(weight.shape)}. Pass one for each class.")


class _Rows:
    """The targets and weights of the rows and classes at hand: all of them if `part` is None."""

    def __init__(self, part: Part | None, logits: Tensor, call: dict[str, Any]) -> None:
        target, weight = call["target"], call["weight"]
        self.part, self.smoothing, self.reduction = part, call["label_smoothing"], call["reduction"]
        self.classes = part.size("c") if part else logits.shape[1]
        dtype = compute_dtype(logits.dtype)
        self.all_weights = (
            logits.new_ones(self.classes, dtype=dtype) if weight is None else weight.to(dtype)
        )
        self.counts = target != call["ignore_index"]
        self.weights = self.all_weights.index_select(0, target * self.counts) * self.counts
        # Each target's column here; none for a class of another rank.
        self.column, self.is_here, before = (
            torch.zeros_like(target),
            torch.zeros_like(self.counts),
            0,
        )
        runs = part.ranges("c") if part else [(0, self.classes)]
        for start, length in runs:
            inside = self.counts & (target >= start) & (target < start + length)
            self.column = torch.where(inside, target + (before - start), self.column)
            self.is_here, before = self.is_here | inside, before + length
        self.class_weights = torch.cat(
            [self.all_weights.narrow(0, *run) for run in runs or [(0, 0)]]
        )

    def over(self, dim: str, values: Tensor, op: str = "sum") -> Tensor:
        return self.part.all_reduce(values, dim, op) if self.part else values

    def share_of(self, grad_loss: Tensor) -> Tensor:
        """Return the gradient of each row's loss."""
        grad = grad_loss.flatten().to(self.all_weights.dtype)
        if self.reduction != "mean":
            return grad
        total = self.over("n", self.weights.sum().view(1))
        return torch.where(total == 0, 0, grad / total)

    def outputs(self, losses: Tensor, log_prob: Tensor, input: Tensor) -> Any:
        if self.reduction == "mean":
            total, weight = self.over("n", torch.stack((losses.sum(), self.weights.sum())))
            losses = (total / weight).view(1)
        elif self.reduction == "sum":
            losses = losses.sum().view(1)
        return (
            round_like(losses, input),
            round_like(log_prob, input),
            input.new_empty(0),
            input.new_empty(0),
        )


def forward(input: Tensor, part: Part | None = None, **call: Any) -> Any:
    rows, x = _Rows(part, input, call), upcast(input)
    has_classes = x.shape[1] > 0
    if part:
        top = x.amax(1) if has_classes else x.new_full(x.shape[:1], -torch.inf)
        shifted = x - rows.over("c", top, "max").unsqueeze(1)
        total = shifted.exp().sum(1)
    else:
        shifted, total = x.log_softmax(1), x.new_ones(len(x))
    picked = shifted.gather(1, rows.column.unsqueeze(1)).squeeze(1) if has_classes else total
    terms = [total, torch.where(rows.is_here, picked, 0)]
    if rows.smoothing:
        terms.append(shifted @ rows.class_weights)
    total, picked, *spread = rows.over("c", torch.stack(terms))
    losses = (total.log() - picked) * rows.weights
    if rows.smoothing:
        uniform = (total.log() * rows.all_weights.sum() - spread[0]) / rows.classes
        losses = losses * (1 - rows.smoothing) + uniform * rows.smoothing
    log_prob = shifted - total.log().unsqueeze(1) if part else shifted
    return rows.outputs(torch.where(rows.counts, losses, 0), log_prob, input)


def backward(grad_loss: Tensor, log_prob: Tensor, part: Part | None = None, **call: Any) -> Tensor:
    rows = _Rows(part, log_prob, call)
    share = (rows.share_of(grad_loss) * rows.counts).unsqueeze(1)
    sharp = share * rows.weights.unsqueeze(1) * (1 - rows.smoothing)
    smooth = share * rows.smoothing / rows.classes
    grad = upcast(log_prob).exp().mul_(sharp + smooth * rows.all_weights.sum())
    if rows.smoothing:
        grad = grad - smooth * rows.class_weights
    if grad.shape[1] > 0:
        grad.scatter_add_(1, rows.column.unsqueeze(1), -sharp * rows.is_here.unsqueeze(1))
    return round_like(grad, grad_loss)


def _takes_kernel(part: Part, logits: Tensor) -> bool:
    """Whole rows can go through the fused kernel, which refuses an empty shard."""
    return not part.splits("c") and logits.shape[0] > 0


def forward_body(part: Part, input: Tensor, **call: Any) -> Any:
    if not _takes_kernel(part, input):
        return forward(input, part, **call)
    losses, log_prob, _, _ = cross_entropy(upcast(input), **call | {"reduction": "none"})
    return _Rows(part, input, call).outputs(losses, log_prob, input)


def backward_body(part: Part, grad_loss: Tensor, log_prob: Tensor, **call: Any) -> Tensor:
    if call["label_smoothing"] or not _takes_kernel(part, log_prob):
        return backward(grad_loss, log_prob, part, **call)
    share = _Rows(part, log_prob, call).share_of(grad_loss)
    return round_like(
        cross_entropy_backward(share, upcast(log_prob), **call | {"reduction": "sum"}), grad_loss
    )
