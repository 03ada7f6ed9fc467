"""`sharded`: a spec for a function that is no registered op."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from . import _api
from ._adapter import functions, ops
from ._errors import SpecError, suggest
from ._notation.form import Form
from ._notation.parser import parse, parse_shape
from ._notation.pattern import Operand
from ._notation.signature import Kind, Parameter, Signature

F = TypeVar("F", bound=Callable[..., Any])
_LIST = r"(list|List|Sequence)\[[\w.| ]*Tensor[\w| ]*\]"


def sharded(pattern: Any, **options: Any) -> Callable[[F], F]:
    """Let a function of tensors take DTensors. See docs/tutorial.md.

    The function gets this rank's shards as plain tensors, and autograd runs through it. It needs
    no registration, no fake kernel and no spec for its backward pass. Calls without a DTensor go
    straight to it.

    Args:
        pattern: as for `spec`. Its inputs are named as the function's parameters are. A list of
            tensors is annotated `list[Tensor]`.
        options: those of `spec`, but for `backward`.

    Raises:
        SpecError: for a mistake in the spec. Nothing is registered then.
    """
    if "backward" in options:
        raise SpecError("sharded needs no backward=: autograd runs through the function. Drop it.")
    known = inspect.signature(_api.spec).parameters
    for name in options.keys() - known.keys():
        raise SpecError(f"sharded has no option {name}=. {suggest(name, known)}")

    def decorate(function: F) -> F:
        op: Any = ops.Function(function, signature_of(function, pattern, options.get("sizes")))
        _api.spec(op, pattern, **options)
        return functions.wrapper_for(op)  # type: ignore[return-value]

    return decorate


def signature_of(function: Callable[..., Any], pattern: Any, sizes: Any = None) -> Signature:
    """The pattern says which arguments and results are tensors. Annotations say the rest."""
    if not inspect.isroutine(function):
        raise SpecError(f"sharded takes a function, not {function!r}. Wrap it in one.")
    name = f"{function.__module__}::{function.__name__}"
    cases = pattern if isinstance(pattern, (list, tuple)) else [pattern]
    texts = [case.pattern if isinstance(case, Form) else case for case in cases]
    sized = {}
    for given in (sizes, *(case.sizes for case in cases if isinstance(case, Form))):
        sized.update(given if isinstance(given, dict) else {})
    try:
        python = inspect.signature(function)
        parsed = [parse(text) for text in texts if isinstance(text, str)]
        inputs = [operand for case in parsed for operand in case.inputs]
        parameters = {p.name: _parameter(p, inputs, sized) for p in python.parameters.values()}
        returns = _returns(_text(python.return_annotation), parsed[0].outputs if parsed else None)
    except ValueError as error:
        raise SpecError(f"{name}: {error}") from None
    return Signature(name, parameters, returns, {})


def _text(annotation: Any) -> str:
    if annotation is inspect.Parameter.empty:
        return ""
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _annotated(text: str) -> Kind:
    if "Tensor" in text:
        return "tensors" if re.search(_LIST, text) else "tensor"
    if re.search(r"\bint\b", text):
        return "ints" if re.search(r"(?i)list|sequence|tuple", text) else "int"
    return "other"


def _parameter(p: inspect.Parameter, inputs: list[Operand], sized: dict[str, Any]) -> Parameter:
    if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
        raise SpecError(
            f"a pattern cannot name '{p}'. Write a function with a name for each argument, as in "
            "`def norm(x, w): return Norm.apply(x, w)`."
        )
    kind, named = _annotated(_text(p.annotation)), [x for x in inputs if x.name == p.name]
    if named and kind != "tensors":
        kind = "tensors" if any(x.index is not None or x.each for x in named) else "tensor"
    elif kind == "other" and isinstance(sized.get(p.name), str):
        kind = "int" if [axis.kind for axis in parse_shape(sized[p.name])] == ["dim"] else "ints"
    elif kind == "other" and any(axis.at == p.name for x in inputs for axis in x.axes):
        kind = "int"
    required = p.default is p.empty
    return Parameter(
        p.name, kind, required, None if required else p.default, p.kind is p.KEYWORD_ONLY
    )


def _returns(text: str, outputs: tuple[Operand, ...] | None) -> tuple[Kind, ...]:
    inner = re.fullmatch(r"(?:typing\.)?[tT]uple\[(.*)\]", text)
    items = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", inner[1]) if inner else [text] * (text != "None")
    annotated = [_annotated(item) for item in items]
    if outputs is None:
        if not text:
            raise SpecError("with a pattern function, annotate its tensors and its result.")
        return tuple(annotated)
    kinds: dict[str, Kind] = {}
    for output in outputs:
        is_list = output.index is not None or output.each
        kinds[output.name] = (
            "other" if output.role == "bare" else "tensors" if is_list else "tensor"
        )
    if len(annotated) != len(kinds):
        return tuple(kinds.values())
    pairs = zip(annotated, kinds.values(), strict=True)
    return tuple(said if said == "tensors" else kind for said, kind in pairs)
