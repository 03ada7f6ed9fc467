"""`spec`, and the specs that other packages ship."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from typing import Any

from ._adapter import ops, registry
from ._errors import SpecError
from ._notation.checked import check_form
from ._notation.form import Body, Form
from ._notation.signature import by_name
from ._notation.spec import Spec, backward_form

ENTRY_POINTS = "npu_sharding.specs"


def spec(
    op: Any,
    pattern: str | Callable[..., str | Form | None],
    *,
    split: str = "",
    linear: str | Sequence[str] = (),
    sizes: Mapping[str, str] | None = None,
    where: Callable[..., Any] | None = None,
    body: Body | None = None,
    kernel: Callable[..., Any] | None = None,
    samples: Callable[[], Iterable[Any]] | None = None,
    backward: Any = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    """Declare how an op shards, and register that with DTensor. See docs/notation.md.

    Args:
        op: an overload, a packet, or what `custom_op` or `triton_op` returns.
        pattern: the tensors' dims, as in `"x: *b d, w: d -> y: *b d"`; or a function of the
            call's arguments that returns such a string, a `Form`, or None.
        split: the dims that may be sharded. All others stay whole.
        linear: groups of inputs that may stay `Partial` together.
        sizes: the int arguments that hold global sizes, with their dims.
        where: a condition on the local arguments. A plan that breaks it is dropped.
        body: per-rank code for dims whose shards must communicate.
        kernel: what each rank calls in place of the op.
        samples: a function that returns calls for `npu-sharding check`.
        backward: the op's backward op, whose spec is then derived from this one.
        reference: the op's formula in plain PyTorch, for `check` and the accuracy watch.

    Raises:
        SpecError: for a mistake in the spec. Nothing is registered then.
    """
    overload = ops.overload_of(op)
    signature = ops.signature_of(overload)
    function = pattern if callable(pattern) else None
    text = "" if callable(pattern) else pattern
    sizes = dict(sizes) if isinstance(sizes, Mapping) else sizes or {}
    linear = tuple(linear) if isinstance(linear, list) else linear
    form = Form(
        text, split=split, linear=linear, sizes=sizes, where=where, body=body, kernel=kernel
    )
    specs = [(overload, Spec(signature, form, function, samples))]
    if backward is not None:
        if function is not None:
            raise SpecError(f"{signature.name}: backward= needs a string pattern. Give the "
                            "backward op a spec of its own.")  # fmt: skip
        specs[0][1].validate()
        overload = ops.overload_of(backward)
        derived = backward_form(check_form(signature, form), form, ops.signature_of(overload))
        specs.append((overload, Spec(ops.signature_of(overload), derived)))
    if reference is not None and not callable(reference):
        raise SpecError(f"{signature.name}: reference= takes the op's formula, as a function.")
    registry.register(specs)
    if reference is not None:
        registry.entries[specs[0][0]].reference = by_name(signature, reference)


def load_entry_points() -> None:
    """Import each module, or call each function, that a package lists under `ENTRY_POINTS`."""
    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            if callable(loaded := point.load()):
                loaded()
        except Exception as error:  # one broken package must not take the other specs with it
            warnings.warn(f"npu_sharding skips the specs of {point.value}: {error!r}", stacklevel=2)
