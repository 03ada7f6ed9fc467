"""`sharded`: a spec for a function that is no registered op."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _adapter, _api, _notation
from ._adapter import ops
from ._api import PatternLike
from ._errors import SpecError, suggest
from ._notation.form import Form
from ._notation.signature import Kind, Parameter, Signature

if TYPE_CHECKING:
    from ._notation.pattern import Operand

F = TypeVar("F", bound=Callable[..., Any])
#: An annotation such as `list[Tensor]` or `Sequence[torch.Tensor | None]`.
_TENSOR_LIST = r"(list|List|Sequence)\[[\w.| ]*Tensor[\w| ]*\]"


def sharded(pattern: PatternLike, **options: Any) -> Callable[[F], F]:
    """Let a function of tensors take DTensors. It is a decorator. See docs/tutorial.md.

    The function gets this rank's shards as plain tensors, and autograd runs through it. It needs
    no registration, no fake kernel and no spec for its backward pass. Calls without a DTensor go
    straight to it.

    Args:
        pattern: as for `spec`. Its inputs are named as the function's parameters are. A list of
            tensors is annotated `list[Tensor]`.
        options: those of `spec`, except `backward`.

    Raises:
        SpecError: for a mistake in the spec. Nothing is registered then.
    """
    if "backward" in options:
        raise SpecError("sharded needs no backward=: autograd runs through the function. Drop it.")
    known = inspect.signature(_api.spec).parameters
    for name in options:
        if name not in known:
            raise SpecError(f"sharded has no option {name}=. {suggest(name, known)}")

    def decorate(function: F) -> F:
        op = ops.Function(function, signature_of(function, pattern, options.get("sizes")))
        _api.spec(op, pattern, **options)
        return _adapter.function_wrapper.wrapper_for(op)  # type: ignore[return-value]

    return decorate


def signature_of(function: object, pattern: object, sizes: object = None) -> Signature:
    """Make the signature that an op would have from its schema.

    The pattern says which arguments and results are tensors. Annotations say the rest.
    """
    if not (inspect.isroutine(function) and callable(function)):
        raise SpecError(f"sharded takes a function, not {function!r}. Wrap it in one.")
    name = f"{function.__module__}::{function.__name__}"
    texts: list[object] = []
    size_options = [sizes]
    for case in pattern if isinstance(pattern, (list, tuple)) else [pattern]:
        if isinstance(case, Form):
            texts.append(case.pattern)
            size_options.append(case.sizes)
        else:
            texts.append(case)
    all_sizes: dict[str, object] = {}
    for option in size_options:
        if isinstance(option, dict):  # `spec` reports any other value
            all_sizes.update(option)
    try:
        python = inspect.signature(function)
        patterns = [_notation.parser.parse(text) for text in texts if isinstance(text, str)]
        inputs = [operand for parsed in patterns for operand in parsed.inputs]
        parameters = {p.name: _parameter(p, inputs, all_sizes) for p in python.parameters.values()}
        outputs = patterns[0].outputs if patterns else None
        returns = _return_kinds(_annotation_text(python.return_annotation), outputs)
    except ValueError as error:
        raise SpecError(f"{name}: {error}") from None
    return Signature(name, parameters, returns, {})


def _annotation_text(annotation: object) -> str:
    if annotation is inspect.Parameter.empty:
        return ""
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _kind_of(annotation: str) -> Kind:
    if "Tensor" in annotation:
        return "tensors" if re.search(_TENSOR_LIST, annotation) else "tensor"
    if re.search(r"\bint\b", annotation):
        return "ints" if re.search(r"(?i)list|sequence|tuple", annotation) else "int"
    return "other"


def _is_list(operand: Operand) -> bool:
    return operand.index is not None or operand.each


def _parameter(p: inspect.Parameter, inputs: list[Operand], sizes: dict[str, object]) -> Parameter:
    if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
        raise SpecError(
            f"a pattern cannot name '{p}'. Write a function with a name for each argument, as in "
            "`def norm(x, w): return Norm.apply(x, w)`."
        )
    kind = _kind_of(_annotation_text(p.annotation))
    operands, size_text = [x for x in inputs if x.name == p.name], sizes.get(p.name)
    if operands and kind != "tensors":
        kind = "tensors" if any(map(_is_list, operands)) else "tensor"
    elif kind == "other" and isinstance(size_text, str):
        axes = _notation.parser.parse_shape(size_text)
        kind = "int" if [axis.kind for axis in axes] == ["dim"] else "ints"
    elif kind == "other" and any(p.name in (a.at, *a.block) for x in inputs for a in x.axes):
        kind = "int"
    required = p.default is p.empty
    default = None if required else p.default
    return Parameter(p.name, kind, required, default, keyword_only=p.kind is p.KEYWORD_ONLY)


def _return_kinds(annotation: str, outputs: tuple[Operand, ...] | None) -> tuple[Kind, ...]:
    """`outputs` are those of the pattern; None if that is a function."""
    if found := re.fullmatch(r"(?:typing\.)?[tT]uple\[(.*)\]", annotation):
        items = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", found[1])  # between the outermost commas
    else:
        items = [] if annotation == "None" else [annotation]
    annotated = [_kind_of(item) for item in items]
    if outputs is None:
        if not annotation:
            raise SpecError("with a pattern function, annotate its tensors and its result.")
        return tuple(annotated)

    by_name: dict[str, Kind] = {}  # the items of one list have one name
    for output in outputs:
        if output.role == "bare":
            by_name[output.name] = "other"
        else:
            by_name[output.name] = "tensors" if _is_list(output) else "tensor"
    kinds = list(by_name.values())
    if len(annotated) == len(kinds):
        # `y: b d` may describe a list of tensors too. Only an annotation tells.
        for position, kind in enumerate(annotated):
            if kind == "tensors":
                kinds[position] = kind
    return tuple(kinds)
