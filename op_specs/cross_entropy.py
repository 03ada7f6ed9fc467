"""Cross entropy over logits [n, c], with the log-probabilities as a second output.

Rows `n` split freely, except that a mean divides by the weights of all ranks' rows: a body adds
those up. Classes `c` split through a body that exchanges a few numbers for each row, and never
the logits. `weight` is small, and stays whole. The z-loss is not covered.

In bf16 a body makes no fp32 copy of the logits. That adds one rounding to each result. fp16 could
overflow or underflow in between, so there a body works in fp32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from ._chips import A2_AND_A3, Limit, float_dtypes, limits, not_empty, strict_kernel, unwritten
from ._common import (
    Call,
    Samples,
    TensorLike,
    compute_dtype,
    leaf,
    require_floats,
    round_like,
    upcast,
)

cross_entropy = declare(
    "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean',"
    " int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0,"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    "loss log_prob zloss lse_for_zloss",
)
cross_entropy_backward = declare(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,"
    " Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None,"
    " str reduction='mean', int ignore_index=-100, float label_smoothing=0.0,"
    " float lse_square_scale_for_zloss=0.0) -> Tensor",
    "grad_input",
    grad_input="grad_loss",
)

_Outputs = tuple[Tensor, Tensor, Tensor, Tensor]

# The specs


def _require_loss_arguments(
    logits: TensorLike,
    target: TensorLike,
    weight: TensorLike | None,
    reduction: str,
    grad_loss: TensorLike | None = None,
) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"'reduction' is '{reduction}'. Choose from: none, sum, mean.")
    if target.dtype != torch.int64:
        raise ValueError(f"'target' is {target.dtype}. Cast it to int64.")
    classes = tuple(logits.shape[-1:])
    if classes == (0,):
        raise ValueError("the last dim of the logits is empty. Pass at least one class.")
    if grad_loss is not None and reduction != "none" and grad_loss.numel() != 1:
        raise ValueError(
            f"'grad_loss' is {list(grad_loss.shape)}. Pass one value for a '{reduction}'."
        )
    if weight is not None and tuple(weight.shape) != classes:
        raise ValueError(f"'weight' is {list(weight.shape)}. Pass one for each class.")


def _require_valid_call(
    input: TensorLike, target: TensorLike, weight: TensorLike | None, reduction: str
) -> None:
    """The logits are floats, the targets int64, and `weight` has one value for each class."""
    require_floats(input=input, weight=weight)
    _require_loss_arguments(input, target, weight, reduction)


def _require_valid_backward(
    grad_loss: TensorLike,
    log_prob: TensorLike,
    target: TensorLike,
    weight: TensorLike | None,
    reduction: str,
) -> None:
    """The arguments are valid for the forward op, and a sum or a mean has one `grad_loss`."""
    require_floats(log_prob=log_prob, grad_loss=grad_loss, weight=weight)
    _require_loss_arguments(log_prob, target, weight, reduction, grad_loss)


def _has_z_loss(lse_square_scale_for_zloss: float, return_zloss: bool = False) -> str | None:
    """The call asks for the z-loss."""
    return "z-loss" if lse_square_scale_for_zloss or return_zloss else None


def _can_use_kernel(part: Part, logits: Tensor) -> bool:
    """Whole rows can go through the fused kernel, which refuses an empty shard."""
    return not part.splits("c") and logits.shape[0] > 0


def _can_keep_dtype(logits: Tensor, call: Call) -> bool:
    """Smoothing by the classes' weights has a sum and a difference that need fp32."""
    smooths_by_weights = call["label_smoothing"] and call["weight"] is not None
    return logits.dtype != torch.float16 and 0 not in logits.shape and not smooths_by_weights


def _loss_of_shard(part: Part, input: Tensor, **call: Any) -> _Outputs:
    """All-reduce a few numbers for each row over the classes, and a mean's sums over the rows."""
    if _can_use_kernel(part, input):
        logits = upcast(input) if input.dtype == torch.float16 else input
        losses, log_prob, _, _ = cross_entropy(logits, **call | {"reduction": "none"})
        return _Targets(part, input, call).outputs(upcast(losses), log_prob, input)
    if not _can_keep_dtype(input, call):
        return _forward(input, part, **call)

    targets = _Targets(part, input, call)
    own_largest = upcast(input.amax(1))
    largest = targets.all_reduce(own_largest, "c", "max")
    exp_sum = _exp_sum(input) * (own_largest - largest).exp()
    exp_sum = torch.where(own_largest == -torch.inf, 0, exp_sum)  # all of its classes are masked
    at_target = input.gather(1, targets.local_column.unsqueeze(1)).squeeze(1) - largest
    shifted = input - largest.to(input.dtype).unsqueeze(1)
    shifted_sum = shifted.sum(1, dtype=exp_sum.dtype) if targets.smoothing else None
    losses, log_sum = targets.losses(exp_sum, at_target, shifted_sum)
    return targets.outputs(losses, shifted.sub_(log_sum.unsqueeze(1)), input)


def _exp_sum(logits: Tensor) -> Tensor:
    """Return each row's sum of exp(logit - the row's largest), from torch's fused softmax.

    The largest probability stands for exp(0). What the sum has beyond that keeps its precision.
    """
    probabilities = logits.softmax(1)
    return probabilities.sum(1, dtype=compute_dtype(logits.dtype)) / probabilities.amax(1)


def _loss_of_no_rows(**call: Any) -> _Outputs:
    """Use torch's own ops: by torch_npu's Meta kernel, the z-loss's outputs would not be empty."""
    return _forward(**call)


def _gradient_of_shard(part: Part, grad_loss: Tensor, log_prob: Tensor, **call: Any) -> Tensor:
    """Differentiate a rank's rows and classes. Only a mean all-reduces, for its total weight."""
    has_one_dtype = grad_loss.dtype == log_prob.dtype
    if call["label_smoothing"] or not (has_one_dtype and _can_use_kernel(part, log_prob)):
        keeps_dtype = has_one_dtype and _can_keep_dtype(log_prob, call)
        return _backward(grad_loss, log_prob, part, keeps_dtype, **call)
    # The weights are fp32, so the factor of a mean loses nothing among them.
    targets = _Targets(part, log_prob, call)
    weight = targets.all_weights() * targets.row_gradients(grad_loss)
    options = call | {"weight": weight, "reduction": "sum"}
    return cross_entropy_backward(torch.ones_like(grad_loss), log_prob, **options)


def _has_label_smoothing(label_smoothing: float) -> bool:
    """`label_smoothing` is not 0."""
    return label_smoothing != 0


def _gradient_by_formula(**call: Any) -> Tensor:
    """Use torch's own ops: with label smoothing, the kernel of A2 and A3 writes nothing."""
    return _backward(**call)


def _samples() -> Samples:
    target = torch.tensor([3, -100, 0, 6, -100, 2])
    return [
        (leaf(6, 7), target, None, "mean"),
        (leaf(6, 7), target, torch.rand(7) + 0.5, "sum"),
        (leaf(6, 7), target, None, "none"),
    ]


cross_entropy.spec(
    [
        Form(
            """input: n c, target: n, weight?: ?
            -> loss: n | same c, log_prob: n c, zloss: -, lse_for_zloss: -""",
            when={"reduction": "none"},
            split="n",
            body=Body(_loss_of_shard, split="c", strided=True, empty=True),
        ),
        Form(
            """input: n c, target: n, weight?: ?
            -> loss: 1 | sum n | same c, log_prob: n c, zloss: -, lse_for_zloss: -""",
            when={"reduction": "sum"},
            split="n",
            body=Body(_loss_of_shard, split="c", strided=True, empty=True),
        ),
        Form(
            """input: n c, target: n, weight?: ?
            -> loss: 1 | same n c, log_prob: n c, zloss: -, lse_for_zloss: -""",
            when={"reduction": "mean"},
            body=Body(_loss_of_shard, split="c n", strided=True, empty=True),
        ),
    ],
    plain="weight",
    requires=_require_valid_call,
    unless=_has_z_loss,
    empty=_loss_of_no_rows,
    samples=_samples,
)

# The derivative comes before the backward op's spec, which gets its samples from it.
cross_entropy.differentiate(cross_entropy_backward, grad_zloss=None, lse_for_zloss=None)

cross_entropy_backward.amend(_has_label_smoothing, kernel=_gradient_by_formula)
cross_entropy_backward.spec(
    [
        Form(
            """grad_loss: n, log_prob: n c, target: n, weight?: ?, grad_zloss?: -,
            lse_for_zloss?: - -> grad(log_prob)""",
            when={"reduction": "none"},
            split="n",
            body=Body(_gradient_of_shard, split="c", strided=True, empty=True),
        ),
        Form(
            """grad_loss: *?, log_prob: n c, target: n, weight?: ?, grad_zloss?: -,
            lse_for_zloss?: - -> grad(log_prob)""",
            when={"reduction": "sum"},
            split="n",
            body=Body(_gradient_of_shard, split="c", strided=True, empty=True),
        ),
        Form(
            """grad_loss: *?, log_prob: n c, target: n, weight?: ?, grad_zloss?: -,
            lse_for_zloss?: - -> grad(log_prob)""",
            when={"reduction": "mean"},
            body=Body(_gradient_of_shard, split="c n", strided=True, empty=True),
        ),
    ],
    linear="grad_loss",
    plain="weight",
    requires=_require_valid_backward,
    unless=_has_z_loss,
)

# The formulas, for one rank's rows and classes, or for all of them if `part` is None.
# Everything between the inputs and the results is in fp32, as on the device: a row's loss, or the
# gradient of that loss, need not fit 16 bits.


class _Targets:
    """The targets and the weights of the rows and classes at hand.

    Attributes:
        is_counted: for each row, whether its target is not `ignore_index`.
        row_weights: the weight of each row's target, or 0 if the row is ignored.
        is_local: whether the row counts, and its target is among this rank's classes.
        local_column: where the target then is in the local logits.
    """

    def __init__(self, part: Part | None, logits: Tensor, call: Call) -> None:
        self.part, self._weight = part, call["weight"]
        self.smoothing = call["label_smoothing"]
        self.reduction = call["reduction"]
        self.classes = part.size("c") if part else logits.shape[1]
        self._ranges = (part.ranges("c") if part else [(0, self.classes)]) or [(0, 0)]

        target = call["target"]
        self.is_counted = target != call["ignore_index"]
        self.row_weights = self.is_counted.to(compute_dtype(logits.dtype))
        # Without weights too, this is what refuses a target that is out of range.
        self.row_weights *= self.all_weights().index_select(0, target * self.is_counted)

        local_start = 0
        for number, (start, length) in enumerate(self._ranges):
            inside = self.is_counted & (target >= start) & (target < start + length)
            column = (target + (local_start - start)) * inside
            if number == 0:
                self.is_local, self.local_column = inside, column
            else:
                self.is_local, self.local_column = (
                    self.is_local | inside,
                    self.local_column + column,
                )
            local_start += length

    def all_weights(self) -> Tensor:
        """Return the weights of all ranks' classes."""
        if self._weight is None:
            return self.row_weights.new_ones(self.classes)
        return self._weight.to(self.row_weights.dtype)

    def local_weights(self) -> Tensor:
        weights = self.all_weights()
        return torch.cat([weights.narrow(0, start, length) for start, length in self._ranges])

    def all_reduce(self, values: Tensor, dim: str, op: str = "sum") -> Tensor:
        return self.part.all_reduce(values, dim, op) if self.part else values

    def row_gradients(self, grad_loss: Tensor) -> Tensor:
        """Return the gradient of each row's loss."""
        grad = grad_loss.flatten().to(self.row_weights.dtype)
        if self.reduction != "mean":
            return grad
        total_weight = self.all_reduce(self.row_weights.sum().view(1), "n")
        return torch.where(total_weight == 0, 0, grad / total_weight)

    def losses(
        self, exp_sum: Tensor, at_target: Tensor, shifted_sum: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the log of its sum of exp(shifted) over all classes.

        The arguments are this rank's terms, for the logits less each row's largest. `shifted_sum`
        is by the classes' weights, and is needed only for smoothing.
        """
        terms = [exp_sum, torch.where(self.is_local, at_target, 0)]
        if shifted_sum is not None:
            terms.append(shifted_sum)
        sums = self.all_reduce(torch.stack(terms), "c").unbind()
        log_sum = sums[0].log()
        losses = (log_sum - sums[1]) * self.row_weights
        if self.smoothing:
            uniform_losses = (log_sum * self.all_weights().sum() - sums[2]) / self.classes
            losses = losses * (1 - self.smoothing) + uniform_losses * self.smoothing
        return torch.where(self.is_counted, losses, 0), log_sum

    def outputs(self, losses: Tensor, log_prob: Tensor, input: Tensor) -> _Outputs:
        """Reduce the rows' losses, and round the results. The z-loss's two outputs are empty."""
        if self.reduction == "mean":
            sums = torch.stack((losses.sum(), self.row_weights.sum()))
            total_loss, total_weight = self.all_reduce(sums, "n")
            losses = (total_loss / total_weight).view(1)
        elif self.reduction == "sum":
            losses = losses.sum().view(1)
        loss, log_prob = round_like(losses, input), round_like(log_prob, input)
        return loss, log_prob, input.new_empty(0), input.new_empty(0)


@cross_entropy.formula
def _forward(input: Tensor, part: Part | None = None, **call: object) -> _Outputs:
    targets, x = _Targets(part, input, call), upcast(input)
    has_classes = x.shape[1] > 0
    # log_prob = shifted - log(exp_sum), where exp_sum adds up exp(shifted) over all classes.
    if part:
        largest = x.amax(1) if has_classes else x.new_full(x.shape[:1], -torch.inf)
        shifted = x - targets.all_reduce(largest, "c", "max").unsqueeze(1)
        exp_sum = shifted.exp().sum(1)
    else:
        shifted = x.log_softmax(1)
        exp_sum = x.new_ones(len(x))
    if has_classes:
        at_target = shifted.gather(1, targets.local_column.unsqueeze(1)).squeeze(1)
    else:
        at_target = exp_sum  # any values will do, since no target is local

    shifted_sum = shifted @ targets.local_weights() if targets.smoothing else None
    losses, log_sum = targets.losses(exp_sum, at_target, shifted_sum)
    log_prob = shifted - log_sum.unsqueeze(1) if part else shifted
    return targets.outputs(losses, log_prob, input)


@cross_entropy_backward.formula
def _backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    part: Part | None = None,
    keeps_dtype: bool = False,
    **call: object,
) -> Tensor:
    """Each probability times a row's `factor`, less a term for the target and one for smoothing."""
    targets = _Targets(part, log_prob, call)
    grad_rows = targets.row_gradients(grad_loss)
    factor = for_target = (grad_rows * targets.row_weights).unsqueeze(1)
    grad = log_prob.exp() if keeps_dtype else upcast(log_prob).exp()
    if not targets.smoothing:
        grad.mul_(factor)
    else:
        for_target = for_target * (1 - targets.smoothing)
        for_each_class = (grad_rows * targets.is_counted).unsqueeze(1)
        for_each_class = for_each_class * (targets.smoothing / targets.classes)
        factor = for_target + for_each_class * targets.all_weights().sum()
        if keeps_dtype:  # all weights are 1
            torch.addcmul(-for_each_class, grad, factor, out=grad)
        else:
            grad = grad.mul_(factor) - for_each_class * targets.local_weights()
    if grad.shape[1] > 0:
        # The two terms at the target nearly cancel, so that value is worked out anew, in fp32.
        columns, is_local = targets.local_column.unsqueeze(1), targets.is_local.unsqueeze(1)
        at_target = upcast(log_prob.gather(1, columns)).exp() * factor - for_target * is_local
        if targets.smoothing:
            at_target = at_target - for_each_class * targets.local_weights()[columns]
        grad.scatter_(1, columns, at_target.to(grad.dtype))
    return round_like(grad, grad_loss)


# The chips

limits(
    [cross_entropy, cross_entropy_backward],
    float_dtypes("input", "log_prob"),
    not_empty("input", "log_prob"),
    Limit(
        "at most 200000 rows", lambda target: math.prod(target.shape) <= 200000, manual_only=True
    ),
    Limit("an fp32 weight", lambda weight: weight is None or weight.dtype == torch.float32),
)


@strict_kernel(cross_entropy_backward, chips=A2_AND_A3)
def _write_nothing_with_label_smoothing(
    reference: Callable[[], Tensor], label_smoothing: float
) -> Tensor:
    grad = reference()
    return unwritten(grad) if label_smoothing else grad
