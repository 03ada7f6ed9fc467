"""Cross entropy over logits [n, c], with the log-probabilities as a second output.

Rows `n` split freely, except that a mean divides by the weights of all ranks' rows: a body adds
those up. Classes `c` split through a body that exchanges a few numbers for each row, and never
the logits. `weight` is small, and stays whole. The formula is in `_cross_entropy.py`.
"""

from __future__ import annotations

from typing import Any

import torch

from npu_sharding import Body, Form

from . import _cross_entropy as formula
from ._common import leaf
from ._schemas import cross_entropy, cross_entropy_backward


def _cases(pattern: str, body: Any, none: str, sum: str, mean: str) -> list[Form]:
    def by(split: str) -> Body:
        return Body(body, split=split, strided=True, empty=True)

    return [
        Form(pattern.format(none), when={"reduction": "none"}, split="n", body=by("c")),
        Form(pattern.format(sum), when={"reduction": "sum"}, split="n", body=by("c")),
        Form(pattern.format(mean), when={"reduction": "mean"}, body=by("c n")),
    ]


def _samples() -> list[Any]:
    target = torch.tensor([3, -100, 0, 6, -100, 2])
    return [
        (leaf(6, 7), target, None, "mean"),
        (leaf(6, 7), target, torch.rand(7) + 0.5, "sum"),
        (leaf(6, 7), target, None, "none"),
    ]


_OPTIONS: dict[str, Any] = {
    "plain": "weight",
    "requires": formula.requires,
    "unless": formula.z_loss,
}
cross_entropy.spec(
    _cases(
        "input: n c, target: n, weight?: ? -> loss: {}, log_prob: n c, zloss: -, lse_for_zloss: -",
        formula.forward_body,
        none="n | same c",
        sum="1 | sum n | same c",
        mean="1 | same n c",
    ),
    samples=_samples,
    **_OPTIONS,
)
cross_entropy.differentiate(cross_entropy_backward, grad_zloss=None, lse_for_zloss=None)

# With label smoothing the device's backward kernel writes nothing.
cross_entropy_backward.amend(lambda label_smoothing: label_smoothing != 0, kernel=formula.backward)
cross_entropy_backward.spec(
    _cases(
        "grad_loss: {}, log_prob: n c, target: n, weight?: ?, grad_zloss?: -, lse_for_zloss?: -"
        " -> grad(log_prob)",
        formula.backward_body,
        none="n",
        sum="*?",
        mean="*?",
    ),
    linear="grad_loss",
    **_OPTIONS,
)

cross_entropy.formula(formula.forward)
cross_entropy_backward.formula(formula.backward)
