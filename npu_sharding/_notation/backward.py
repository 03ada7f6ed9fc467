"""Derive the spec of a backward op from its forward's.

The backward op takes the outputs' gradients, and tensors that are named as in the forward's
pattern. It returns the gradients of the inputs, in order.
"""

from __future__ import annotations

import re

from .. import _notation
from .._errors import SpecError
from .form import Form, When
from .signature import WHOLE, Signature, parameters_of
from .spec import Spec

#: Names such as `grad`, `dy`, `dout` and `g1`.
_GRADIENT_NAME = re.compile(r".*grad.*|[dg](_?(out\w*|[a-z]?\d*))")


def gradients_in(backward: Signature, inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """Return the backward op's tensors that are gradients, each with the name of its output.

    A name such as `dy` or `grad_y` says which output. The others are matched by their order.
    """
    candidates = [name for name in backward.tensors if name not in (*inputs, *outputs)]
    by_name = {}
    for name in candidates:
        for output in outputs:
            prefixed = [prefix + output for prefix in ("d", "d_", "g", "g_", "grad", "grad_")]
            if name in (*prefixed, f"{output}_grad"):
                by_name[name] = output
    by_order = [name for name in candidates if name not in by_name]

    unclear = []
    if len(candidates) > 1:
        unclear = [name for name in by_order if not _GRADIENT_NAME.fullmatch(name)]
    if unclear or not 0 < len(candidates) <= len(outputs):
        example = f", such as '{unclear[0]}'" if unclear else ""
        raise SpecError(
            f"{backward.name}: backward= cannot tell which of its tensors are gradients{example}. "
            f"Name a gradient like 'grad_{outputs[0] if outputs else 'y'}' and the others as "
            "the forward's pattern does, or give this op a spec of its own."
        )
    unmatched_outputs = [output for output in outputs if output not in by_name.values()]
    return by_name | dict(zip(by_order, unmatched_outputs, strict=False))


def backward_spec(forward: Spec, backward: Signature) -> Spec:
    """Return a spec for the backward op, with one case for each case of the forward op."""
    if forward.function is not None:
        raise SpecError(
            f"{forward.signature.name}: backward= needs a string pattern. Give the backward op a "
            "spec of its own."
        )
    # `requires` may be dropped, since the forward call has passed it.
    requires = forward.requires if has_arguments_for(backward, forward.requires) else None
    return Spec(
        backward,
        Form(""),
        requires=requires,
        unless=forward.unless,
        derive_cases=lambda: _notation.backward_cases.derive(forward, backward),
    )


def has_arguments_for(signature: Signature, condition: When | None) -> bool:
    """Whether the op takes every argument that a condition reads."""
    if not callable(condition):
        return set(condition or ()) <= set(signature.parameters)
    return all(
        parameter.name in (*signature.parameters, WHOLE) or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters_of(condition).values()
    )
