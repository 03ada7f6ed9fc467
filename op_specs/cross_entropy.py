"""Cross entropy over logits [n, c], with the log-probabilities as a second output.

Rows `n` split freely, except that a mean divides by the weights of all ranks' rows: a body adds
those up. Classes `c` split through a body that exchanges a few numbers for each row, and never
the logits. `weight` is small, and stays whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from ._common import blank, leaf, like, require_float, wide, wide_dtype

_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0,"
    " float lse_square_scale_for_zloss=0.0"
)
cross_entropy = declare(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS},"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    "loss log_prob zloss lse_for_zloss",
)
cross_entropy_backward = declare(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,"
    f" Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS})"
    " -> Tensor",
    "grad_input",
)

_LOSS = {"none": "n | same c", "sum": "1 | sum n | same c", "mean": "1 | same n c"}


def _forward_form(input: Any, target: Any, weight: Any, reduction: str, **rest: Any) -> Form | None:
    _check(input, target, weight, reduction)
    if _has_zloss(rest):
        return None
    mean = reduction == "mean"
    reduces = {"c": ["n", "3 n" if rest["label_smoothing"] else "2 n"]} | (
        {"n": ["2"]} if mean else {}
    )
    return Form(
        f"input: n c, target: n, weight?: classes -> loss: {_LOSS[reduction]}, log_prob: n c,"
        " zloss: unused | same n c, lse_for_zloss: also_unused | same n c",
        split="" if mean else "n",
        body=Body(_forward_body, split=" ".join(reduces), all_reduces=reduces),
    )


def _backward_form(
    log_prob: Any, target: Any, weight: Any, reduction: str, **rest: Any
) -> Form | None:
    _check(log_prob, target, weight, reduction)
    if _has_zloss(rest):
        return None
    mean = reduction == "mean"
    return Form(
        f"grad_loss: {'n' if reduction == 'none' else '*one'}, log_prob: n c, target: n,"
        " weight?: classes, grad_zloss?: *unused, lse_for_zloss?: *also_unused -> grad(log_prob)",
        split="" if mean else "n",
        linear="grad_loss",
        body=Body(
            _backward_body, split="n c" if mean else "c", all_reduces={"n": "1"} if mean else {}
        ),
    )


def _samples() -> list[Any]:
    target = torch.tensor([3, -100, 0, 6, -100, 2])
    return [
        (leaf(6, 7), target, None, "mean"),
        (leaf(6, 7), target, torch.rand(7) + 0.5, "sum", -100, 0.1),
        (leaf(6, 7), target, None, "none"),
    ]


def _backward_samples() -> list[Any]:
    return [
        (
            torch.randn(6 if rest[0] == "none" else 1),
            x.detach().log_softmax(1),
            target,
            weight,
            None,
            None,
            *rest,
        )
        for x, target, weight, *rest in _samples()
    ]


cross_entropy.spec(_forward_form, samples=_samples)
cross_entropy_backward.spec(_backward_form, samples=_backward_samples)


def _forward_body(
    part: Part,
    input: Tensor,
    target: Tensor,
    weight: Any,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    rows = _Rows(part, input, target, weight, ignore_index, label_smoothing)
    if part.splits("c"):
        return _forward(rows, input, reduction)
    losses, log_prob, _, _ = cross_entropy(
        input, target, weight, "none", ignore_index, label_smoothing
    )
    return _outputs(rows, wide(losses), log_prob, reduction)


def _backward_body(
    part: Part,
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Any,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    rows = _Rows(part, log_prob, target, weight, ignore_index, label_smoothing)
    if part.splits("c"):
        return _backward(rows, grad_loss, log_prob, reduction)
    share = like(rows.share_of(grad_loss, reduction), grad_loss)
    return cross_entropy_backward(
        share, log_prob, target, weight, None, None, "sum", ignore_index, label_smoothing
    )


class _Rows:
    """The targets and weights of the rows and classes at hand: all of them if `part` is None."""

    def __init__(
        self,
        part: Part | None,
        logits: Tensor,
        target: Tensor,
        weight: Any,
        ignore_index: int,
        smoothing: float,
    ) -> None:
        self.part, self.smoothing = part, smoothing
        self.classes, first = (part.size("c"), part.offset("c")) if part else (logits.shape[1], 0)
        dtype = wide_dtype(logits.dtype)
        self.all_weights = (
            logits.new_ones(self.classes, dtype=dtype) if weight is None else weight.to(dtype)
        )
        self.class_weights = self.all_weights.narrow(0, first, logits.shape[1])
        self.counts = target != ignore_index
        self.weights = self.all_weights.index_select(0, target * self.counts) * self.counts
        self.column = (target - first).clamp(0, logits.shape[1] - 1).unsqueeze(1)
        self.is_here = self.counts & (self.column.squeeze(1) == target - first)

    def over(self, dim: str, values: Tensor, op: str = "sum") -> Tensor:
        return self.part.all_reduce(values, dim, op) if self.part else values

    def share_of(self, grad_loss: Tensor, reduction: str) -> Tensor:
        """Return the gradient of each row's loss."""
        if reduction != "mean":
            return wide(grad_loss)
        total = self.over("n", self.weights.sum().view(1))
        return torch.where(total == 0, 0, wide(grad_loss) / total)


def _forward(rows: _Rows, input: Tensor, reduction: str) -> Any:
    x = wide(input)
    if rows.part:
        shifted = x - rows.over("c", x.amax(1), "max").unsqueeze(1)
        total = shifted.exp().sum(1)
    else:
        shifted, total = x.log_softmax(1), x.new_ones(len(x))
    terms = [total, torch.where(rows.is_here, shifted.gather(1, rows.column).squeeze(1), 0)]
    if rows.smoothing:
        terms.append(shifted @ rows.class_weights)
    total, picked, *spread = rows.over("c", torch.stack(terms))
    losses = (total.log() - picked) * rows.weights
    if rows.smoothing:
        uniform = (total.log() * rows.all_weights.sum() - spread[0]) / rows.classes
        losses = losses.lerp(uniform, rows.smoothing)
    log_prob = shifted - total.log().unsqueeze(1) if rows.part else shifted
    return _outputs(rows, torch.where(rows.counts, losses, 0), like(log_prob, input), reduction)


def _outputs(rows: _Rows, losses: Tensor, log_prob: Tensor, reduction: str) -> Any:
    if reduction == "mean":
        total, weight = rows.over("n", torch.stack((losses.sum(), rows.weights.sum())))
        losses = (total / weight).view(1)
    elif reduction == "sum":
        losses = losses.sum().view(1)
    return like(losses, log_prob), log_prob, log_prob.new_empty(0), log_prob.new_empty(0)


def _backward(rows: _Rows, grad_loss: Tensor, log_prob: Tensor, reduction: str) -> Tensor:
    share = (rows.share_of(grad_loss, reduction) * rows.counts).unsqueeze(1)
    sharp = share * rows.weights.unsqueeze(1) * (1 - rows.smoothing)
    smooth = share * rows.smoothing / rows.classes
    grad = wide(log_prob).exp().mul_(sharp + smooth * rows.all_weights.sum())
    if rows.smoothing:
        grad = grad - smooth * rows.class_weights
    return like(grad.scatter_add_(1, rows.column, -sharp * rows.is_here.unsqueeze(1)), grad_loss)


def _has_zloss(options: dict[str, Any]) -> bool:
    return bool(options["lse_square_scale_for_zloss"] or options.get("return_zloss"))


def _check(logits: Any, target: Any, weight: Any, reduction: str) -> None:
    require_float(input=logits, weight=weight)
    if reduction not in _LOSS:
        raise ValueError(f"'reduction' is '{reduction}'. Choose from: {', '.join(_LOSS)}.")
    if (
        logits.ndim != 2
        or tuple(target.shape) != tuple(logits.shape[:1])
        or target.dtype != torch.int64
    ):
        raise ValueError(
            f"the logits are {list(logits.shape)}, and 'target' is {target.dtype} "
            f"{list(target.shape)}. Pass [N, C] with int64 [N]."
        )
    if weight is not None and tuple(weight.shape) != tuple(logits.shape[1:]):
        raise ValueError(f"'weight' is {list(weight.shape)}. Pass one for each class.")


def _all_rows(logits: Tensor, call: dict[str, Any]) -> _Rows:
    _check(logits, call["target"], call["weight"], call["reduction"])
    if _has_zloss(call):
        raise NotImplementedError("the reference of cross entropy has no z-loss. Leave it off.")
    return _Rows(
        None, logits, call["target"], call["weight"], call["ignore_index"], call["label_smoothing"]
    )


@cross_entropy.reference
def _forward_reference(input: Tensor, **call: Any) -> Any:
    return _forward(_all_rows(input, call), input, call["reduction"])


@cross_entropy_backward.reference
def _backward_reference(grad_loss: Tensor, log_prob: Tensor, **call: Any) -> Tensor:
    return _backward(_all_rows(log_prob, call), grad_loss, log_prob, call["reduction"])


@cross_entropy.fake
def _forward_fake(input: Tensor, target: Tensor, weight: Any, reduction: str) -> Any:
    _check(input, target, weight, reduction)
    loss = input.new_empty(input.shape[0] if reduction == "none" else 1)
    return loss, blank(input), input.new_empty(0), input.new_empty(0)


@cross_entropy_backward.fake
def _backward_fake(
    grad_loss: Tensor, log_prob: Tensor, target: Tensor, weight: Any, reduction: str
) -> Tensor:
    _check(log_prob, target, weight, reduction)
    return blank(log_prob, grad_loss.dtype)


@cross_entropy.derivative
def _derivative(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Any,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    options = reduction, ignore_index, label_smoothing
    return {
        "input": cross_entropy_backward(grad_loss, log_prob, target, weight, None, None, *options)
    }


cross_entropy_backward.no_derivative()
