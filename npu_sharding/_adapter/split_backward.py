"""A backward pass in several steps, each of which asks for some of the gradients.

A zero-bubble pipeline asks for the inputs' gradients first, and for the weights' later. Autograd
then runs a node twice, and would have it compute all of its gradients each time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Gradients = Sequence[Tensor | None]


class SpareGradients(NamedTuple):
    """What a derivative has returned beyond what its pass asked for, kept for a later pass.

    Attributes:
        grad_outputs: the gradients of the outputs, from which they were computed.
        grads: one for each input; None for those that are not kept.
        versions: of all these tensors, when they were kept.
    """

    grad_outputs: Gradients
    grads: Gradients
    versions: list[tuple[int, int]]

    @classmethod
    def of(
        cls, grad_outputs: Gradients, grads: Gradients, keep: Sequence[bool]
    ) -> SpareGradients | None:
        spare = only(grads, keep)
        tensors = [tensor for tensor in (*grad_outputs, *spare) if tensor is not None]
        if all(grad is None for grad in spare) or any(map(Tensor.is_inference, tensors)):
            return None
        return cls(grad_outputs, spare, _versions([*grad_outputs, *spare]))

    def can_serve(self, grad_outputs: Gradients, wanted: Sequence[bool]) -> bool:
        """Whether these are the gradients that a pass wants, and nothing has changed them."""
        pairs = zip(grad_outputs, self.grad_outputs, strict=True)
        if not all(given is kept for given, kept in pairs):
            return False
        if any(
            grad is None for grad, is_wanted in zip(self.grads, wanted, strict=True) if is_wanted
        ):
            return False
        return self.versions == _versions([*self.grad_outputs, *self.grads])


def only(grads: Gradients, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)]


def _versions(tensors: Gradients) -> list[tuple[int, int]]:
    """A DTensor and its local tensor count their writes apart."""
    present = [tensor for tensor in tensors if tensor is not None]
    return [(x._version, getattr(x, "_local_tensor", x)._version) for x in present]
