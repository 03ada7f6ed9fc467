"""Derive the spec of a backward op from its forward's.

The backward op takes the outputs' gradients, and tensors that are named as in the forward's
pattern. It returns the gradients of the inputs, in order. A dim whose rule cannot be told from
the forward's stays whole.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._errors import SpecError
from .cases import amended
from .checked import check_form
from .form import Body, Form
from .parser import parse
from .pattern import Operand, Pattern
from .signature import WHOLE, Signature, parameters_of
from .spec import Spec, plain_inputs

_DERIVED_FROM = ("pattern", "split", "body", "sizes", "layouts", "plain", "sequence")
_GRADIENT = re.compile(r".*grad.*|[dg](_?(out\w*|[a-z]?\d*))")


def gradients_in(backward: Signature, inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """Return the backward op's tensors that are gradients, each with the name of its output."""
    unnamed = [name for name in backward.tensors if name not in (*inputs, *outputs)]
    named = {
        name: output
        for name in unnamed
        for output in outputs
        if re.fullmatch(rf"(d|g|grad)_?{re.escape(output)}|{re.escape(output)}_grad", name)
    }
    rest = [name for name in unnamed if name not in named]
    unclear = [name for name in rest if len(unnamed) > 1 and not _GRADIENT.fullmatch(name)]
    if unclear or not 0 < len(unnamed) <= len(outputs):
        raise SpecError(
            f"{backward.name}: backward= cannot tell which of its tensors are gradients"
            + "".join(f", such as '{name}'" for name in unclear[:1])
            + f". Name a gradient like 'grad_{outputs[0] if outputs else 'y'}' and the others as "
            "the forward's pattern does, or give this op a spec of its own."
        )
    free = [output for output in outputs if output not in named.values()]
    return named | dict(zip(rest, free, strict=False))


def backward_spec(forward: Spec, backward: Signature) -> Spec:
    if forward.function is not None:
        raise SpecError(
            f"{forward.signature.name}: backward= needs a string pattern. Give the backward op a "
            "spec of its own."
        )
    # Other options are about the forward kernel, and say nothing of the backward one.
    amendments = [
        (when, changes)
        for when, options in forward.amendments
        if (changes := {name: options[name] for name in _DERIVED_FROM if name in options})
    ]
    cases = tuple(
        _derive(forward.signature, written, backward)
        for form in forward.forms
        for written in amended(forward.signature, form, amendments)
    )
    # The forward op has passed `requires`. What it leaves uncovered must stay so.
    takes = _can_ask(backward, forward.unless) and all(_can_ask(backward, c.when) for c in cases)
    if not takes:
        raise SpecError(
            f"{backward.name} lacks an argument by which when= or unless= tells the calls apart, "
            "so backward= cannot derive its rules. Give it a spec of its own."
        )
    requires = forward.requires if _can_ask(backward, forward.requires) else None
    return Spec(backward, Form(""), cases=cases, requires=requires, unless=forward.unless)


def _can_ask(signature: Signature, asker: Callable[..., Any] | Any) -> bool:
    if not callable(asker):
        return set(asker or ()) <= set(signature.parameters)
    return all(
        p.name in (*signature.parameters, WHOLE) or p.kind is p.VAR_KEYWORD
        for p in parameters_of(asker).values()
    )


def _derive(signature: Signature, form: Form, backward: Signature) -> Form:
    forward, written = check_form(signature, form), parse(form.pattern)
    inputs = {x.name: x for x in written.inputs if x.name in signature.tensors}
    outputs = {
        y.name: y for y in written.outputs if any(y.name == o.name for _, o in forward.outputs)
    }
    sources = [inputs[name] for name in signature.tensors]
    has_items = any(x.index is not None for x in (*written.inputs, *written.outputs))
    if has_items or len(backward.returns) > len(sources):
        raise SpecError(
            f"{backward.name}: backward= cannot tell which input each result is the gradient of. "
            "Give this op a spec of its own."
        )
    gradients = gradients_in(backward, list(inputs), list(outputs))
    given = {
        name: inputs.get(name) or outputs[gradients.get(name, name)] for name in backward.tensors
    }
    given = {name: inputs.get(x.source, x) for name, x in given.items()}

    # A gradient that every shard gets whole would be counted once for each. A saved output that
    # was Partial comes back reduced, and no longer is what this shard gave.
    unsafe = {
        dim
        for name in backward.tensors
        if name not in inputs
        for dim, word in outputs[gradients.get(name, name)].reductions
        if (word != "sum" if name in gradients else word != "same")
    }
    unsafe |= {"?"} if any(outputs[name].source for name in gradients.values()) else set()
    split = [
        n
        for n in forward.split
        if n not in forward.body_split and not unsafe & {"?", *n.split("+")}
    ]
    if forward.item_dims and not all(x.each for x in sources[: len(backward.returns)]):
        split = []  # items that lie in different ways give a shared input no one Partial gradient
    where = form.where
    if not _can_ask(backward, where):  # the kernel's limit cannot be told there
        split, where = [], None
    body = (
        form.body
        and form.body.backward
        and replace(form.body, run=form.body.backward, all_reduces={})
    )
    dims = [
        dim for name in (*split, *(forward.body_split if body else ())) for dim in name.split("+")
    ]

    returns = []
    for x in sources[: len(backward.returns)]:
        if x.name in backward.tensors:
            returns.append(Operand(f"grad({x.name})", role="grad", source=x.name, each=x.each))
        else:
            lacks = tuple(dict.fromkeys(name for name in dims if name not in x.dim_names))
            returns.append(replace(x, name=f"grad_{x.name}", sums=lacks, sames=()))
    taken = [Operand(name, None, x.optional, x.axes, each=x.each) for name, x in given.items()]
    return Form(
        str(Pattern(tuple(taken), tuple(returns))),
        split=" ".join(split),
        linear="" if forward.item_dims else " ".join(gradients),
        sizes={name: dims for name, dims in form.sizes.items() if name in backward.parameters},
        where=where,
        body=body if isinstance(body, Body) else None,
        when=form.when,
        layouts=form.layouts,
        sequence=" ".join(d for d in form.sequence.split() if any(d in x.dim_names for x in taken)),
        plain={name: f for name, f in plain_inputs(form).items() if name in backward.tensors},
    )
