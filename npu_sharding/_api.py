"""`spec`: declare how an op shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from . import _notation
from ._adapter import deferred, ops, registry
from ._errors import SpecError, suggest
from ._notation.form import Body, Condition, Form, Kernel, When
from ._notation.signature import Signature
from ._notation.spec import Samples, Spec

#: A pattern, a list of cases, or a function of the call that returns one of those.
PatternLike = str | Form | Sequence[Form] | Callable[..., str | Form | None]


def spec(
    op: object,
    pattern: PatternLike,
    *,
    split: str = "",
    linear: str | Sequence[str] = (),
    sizes: Mapping[str, str] | None = None,
    where: Condition | None = None,
    body: Body | None = None,
    kernel: Kernel | None = None,
    samples: Samples | None = None,
    backward: object = None,
    reference: Kernel | None = None,
    when: When | None = None,
    requires: Condition | None = None,
    unless: Condition | None = None,
    layouts: Mapping[str, Mapping[str, str]] | None = None,
    plain: str | Mapping[str, Callable[..., Sequence[int]]] = "",
    sequence: str = "",
    reads: str = "",
    empty: Kernel | None = None,
) -> None:
    """Declare how an op shards, and register that with DTensor. See docs/notation.md.

    Each function among the options gets, by name, the op's arguments that it asks for.

    Args:
        op: an overload, a packet, or what `custom_op` or `triton_op` returns. Or a name such as
            `"my::op"` or `"my::op.out"`. If that op is not defined yet, the spec attaches once it
            is, and a mistake that shows only then gives a warning.
        pattern: the tensors' dims, as in `"x: *b d, w: d -> y: *b d"`. Or a list of cases, each
            a `Form`, of which the first that fits a call counts. Or a function of the call's
            arguments that returns a string, a `Form`, or None.
        split: the dims that may be sharded. All others stay whole.
        linear: groups of inputs that may stay `Partial` together.
        sizes: the int arguments that hold global sizes, with their dims.
        where: a condition on the local arguments. A plan that breaks it is dropped.
        body: per-rank code for dims whose shards must communicate.
        kernel: what each rank calls in place of the op.
        empty: what a rank calls in place of the op when its shard is empty.
        samples: a function that returns calls for `npu-sharding check`.
        backward: the op's backward op or its name, whose spec is then derived from this one.
        reference: the op's formula in plain PyTorch, for `check` and the accuracy watch.
        when: the calls that the pattern covers, by the values of arguments or by a function.
        requires: a function that raises `ValueError` for a call that the op refuses.
        unless: a function that is true for a call that the spec does not cover.
        layouts: for one argument, the order that each of its values gives to dims in `<...>`.
        plain: the inputs that may be plain tensors among DTensors.
        sequence: the dims that context parallelism shards, the first input's one first.
        reads: the small CPU tensors whose values the spec's functions may read.

    Raises:
        SpecError: for a mistake in the spec. Nothing is registered then.
    """
    options = {
        "split": split,
        "linear": linear,
        "sizes": sizes,
        "where": where,
        "body": body,
        "kernel": kernel,
        "samples": samples,
        "when": when,
        "requires": requires,
        "unless": unless,
        "layouts": layouts,
        "plain": plain,
        "sequence": sequence,
        "reads": reads,
        "empty": empty,
    }

    def attach() -> None:
        overload = _overload_of(op)
        declared = make_spec(ops.signature_of(overload), pattern, **options)
        backward_overload = None if backward is None else _overload_of(backward)
        registry.declare(overload, declared, backward_overload, reference)

    names = [name for name in (op, backward) if isinstance(name, str)]
    undefined = [name for name in names if deferred.find(name) is None]
    if not undefined:
        attach()
        return
    for case in pattern if isinstance(pattern, (list, tuple)) else [pattern]:
        text = case.pattern if isinstance(case, Form) else case
        if isinstance(text, str):  # a mistake in it need not wait
            _notation.parser.parse(text)
    name = op if isinstance(op, str) else ops.overload_of(op).name()
    deferred.when_defined([name, *names], attach)


def _overload_of(op: object) -> ops.Op:
    return ops.overload_of(deferred.find(op) if isinstance(op, str) else op)


def make_spec(signature: Signature, pattern: PatternLike, **options: Any) -> Spec:
    """Sort the options of `spec`, except `backward` and `reference`, into a `Spec`."""
    of_spec = {name: options.pop(name, None) for name in ("samples", "requires", "unless", "reads")}
    require_options(signature.name, options, also=of_spec)
    # Copy what the caller could change later.
    sizes, linear = options.get("sizes"), options.get("linear", ())
    options["sizes"] = dict(sizes) if isinstance(sizes, Mapping) else sizes or {}
    options["linear"] = tuple(linear) if isinstance(linear, list) else linear
    if callable(pattern):
        return Spec(signature, Form("", **options), function=pattern, **of_spec)
    if isinstance(pattern, Form):
        pattern = [pattern]
    if not isinstance(pattern, (list, tuple)):  # `validate` reports one that is no string
        return Spec(signature, Form(pattern, **options), **of_spec)  # type: ignore[arg-type]
    if not pattern or not all(isinstance(case, Form) for case in pattern):
        raise SpecError(f"{signature.name}: the cases must be a list of one Form or more.")
    return Spec(signature, Form("", **options), cases=tuple(pattern), **of_spec)


def require_options(op: str, names: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise for a name that is no option of a `Form`. The hint may suggest those in `also` too."""
    known = [field.name for field in fields(Form)]
    for name in names:
        if name not in known:
            raise SpecError(f"{op}: {name}= is no option here. {suggest(name, [*known, *also])}")
