"""Hold a form's text against its op's signature. The result is a `CheckedForm`, ready to bind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from .._errors import SpecError, point_at, suggest
from .cases import arranged
from .form import Form
from .parser import parse, parse_names, parse_shape
from .pattern import ANY, Axis, Operand, Pattern, Span
from .signature import Signature


class LinearGroup(NamedTuple):
    """One alternative of `linear=`: the labels of its inputs and of its partial outputs."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class CheckedForm:
    signature: Signature
    inputs: dict[str, Operand]  # by label
    outputs: tuple[tuple[int, Operand], ...]  # the tensors, each with its place among the returns
    sizes: dict[str, Operand]
    split: tuple[str, ...]  # with the body's
    body_split: tuple[str, ...]
    linear: tuple[LinearGroup, ...]
    all_reduces: tuple[tuple[str, tuple[Axis, ...]], ...]
    runs: frozenset[str]
    item_dims: frozenset[str]  # those that each item of a list has for itself

    @cached_property
    def placing(self) -> tuple[str, ...]:
        """The arguments that say where an axis lies."""
        return tuple({axis.at: 0 for x in self.inputs.values() for axis in x.axes if axis.at})

    @property
    def pattern(self) -> Pattern:
        return Pattern(tuple(self.inputs.values()), tuple(output for _, output in self.outputs))


def check_form(signature: Signature, form: Form) -> CheckedForm:
    form = arranged(form)
    body = form.body
    reduces = [
        (name, shape)
        for name, shapes in _entries("all_reduces", body.all_reduces if body else {})
        for shape in _strings("all_reduces", shapes)
    ]
    sizes = [(name, _string("sizes", shape)) for name, shape in _entries("sizes", form.sizes)]
    return _check_form(
        signature,
        _string("the pattern", form.pattern),
        " ".join(_strings("split", form.split)),
        " ".join(_strings("split", body.split if body else "")),
        _strings("linear", form.linear),
        tuple(sizes),
        tuple(reduces),
    )


def _string(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise SpecError(f"{what} takes strings, not {type(value).__name__}.")
    return value


def _strings(what: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return tuple(_string(what, item) for item in values if item not in (None, ""))


def _entries(what: str, value: object) -> list[tuple[str, object]]:
    if not isinstance(value, Mapping):
        raise SpecError(f"{what} takes a dict such as {{'name': 'b d'}}.")
    return [(_string(what, name), entry) for name, entry in value.items()]


@lru_cache(maxsize=512)
def _check_form(
    signature: Signature,
    text: str,
    split_text: str,
    body_text: str,
    linear: tuple[str, ...],
    size_texts: tuple[tuple[str, str], ...],
    reduces: tuple[tuple[str, str], ...],
) -> CheckedForm:
    pattern = parse(text)
    inputs = _fit_inputs(signature, text, pattern)
    outputs = _fit_outputs(signature, text, pattern, inputs)
    sizes = {name: _fit_size(signature, name, shape) for name, shape in size_texts}
    written = [(text, operand) for operand in (*pattern.inputs, *pattern.outputs)]
    written += [(shape, sizes[name]) for name, shape in size_texts]
    runs = _find_runs(written)

    given = (*pattern.inputs, *sizes.values())
    bound = [name for operand in given for name in operand.dim_names]
    split, body_split = _split_dims(split_text, bound), _split_dims(body_text, bound)
    if both := set(split) & set(body_split):
        raise SpecError(f"'{min(both)}' is in split= and in the body's split. Keep it in one.")
    split += body_split
    dims = [dim for name in split for dim in name.split("+")]
    known = [name for _, operand in written for name in operand.dim_names]
    for source, operand in written:
        _check_dims(source, operand, dims, known)
        _check_axes(source, operand, signature)
    for position, output in outputs:
        if position not in signature.returned_inputs and output.role == "tensor":
            _check_says_how(text, output, "output", split)
    for operand in inputs.values():
        if signature.parameters[operand.name].mutated:
            _check_says_how(text, operand, "the mutated input", split)

    all_reduces = tuple((name, parse_shape(shape)) for name, shape in reduces)
    for name, axes in all_reduces:
        if name not in body_split:
            raise SpecError(f"the body does not split '{name}'. {suggest(name, body_split)}")
        for dim in (dim for axis in axes for dim in axis.names if dim not in bound):
            raise SpecError(f"all_reduces names an unknown dim '{dim}'. {suggest(dim, bound)}")
    items = _item_dims(text, pattern, [*sizes.values()], bool(linear or body_split))
    if items:
        outputs = tuple((n, _beside_items(text, y, inputs, bool(dims))) for n, y in outputs)
    if items and not items.issuperset(dims):
        raise SpecError(f"beside 'each', only the items' own dims split. {suggest('', items)}")
    groups = tuple(_group(group, pattern, outputs) for group in linear)
    return CheckedForm(
        signature, inputs, outputs, sizes, split, body_split, groups, all_reduces, runs, items
    )


def _fit_inputs(signature: Signature, text: str, pattern: Pattern) -> dict[str, Operand]:
    inputs: dict[str, Operand] = {}
    for operand in pattern.inputs:
        name, parameter = operand.name, signature.parameters.get(operand.name)
        if operand.role not in ("tensor", "unused"):
            problem = f"the input '{name}' has no dims."
            fix = "Write an input as 'x: b d', or as 'x:' if it is 0-dim. Leave non-tensors out."
        elif parameter is None and operand.optional:
            continue  # another version of the op's schema has it
        elif parameter is None or name not in signature.tensors:
            problem, fix = f"the op has no tensor input '{name}'.", suggest(name, signature.tensors)
        elif operand.label in inputs:
            problem, fix = f"the input '{operand.label}' is described twice.", "Keep one."
        elif (operand.index is not None or operand.each) and parameter.kind != "tensors":
            problem, fix = f"'{name}' is one tensor, not a list.", f"Write '{name}: ...'."
        elif any(word != "same" or not parameter.mutated for _, word in operand.reductions):
            problem = f"'{name}' is an input, and cannot say that after '|'."
            fix = "Drop it: an input is replicated along the split dims that it lacks."
        else:
            inputs[operand.label] = operand
            continue
        raise point_at(text, operand.span, problem, fix)
    return inputs


def _fit_outputs(
    signature: Signature, text: str, pattern: Pattern, inputs: dict[str, Operand]
) -> tuple[tuple[int, Operand], ...]:
    returns: list[list[Operand]] = []  # the items of one list are one return
    for output in pattern.outputs:
        if any(output.label == seen.label for group in returns for seen in group):
            raise point_at(text, output.span, f"two outputs are '{output.label}'.", "Rename one.")
        if returns and returns[-1][0].name == output.name:
            returns[-1].append(output)
        else:
            returns.append([output])
    tensors = [i for i, kind in enumerate(signature.returns) if kind in ("tensor", "tensors")]
    if len(returns) not in (len(tensors), len(signature.returns)):
        problem = f"the pattern has {len(returns)} outputs, and the op returns {len(tensors)}."
        span = (text.index("->"), len(text))
        raise point_at(text, span, problem, "Describe each tensor that it returns, in order.")
    positions = tensors if len(returns) == len(tensors) else range(len(returns))
    outputs = []
    for position, group in zip(positions, returns, strict=True):
        for output in group:
            _check_output(text, output, signature.returns[position], inputs)
            if position in tensors:
                outputs.append((position, output))
    return tuple(outputs)


def _check_output(text: str, output: Operand, kind: str, inputs: dict[str, Operand]) -> None:
    name = output.name
    sources = [*inputs, *(operand.name for operand in inputs.values())]
    if kind not in ("tensor", "tensors"):
        if not (output.axes or output.sums or output.maxes or output.mins or output.source):
            return
        problem = f"the output '{name}' is not a tensor."
        fix = f"Write just '{name}'. It must be the same on all shards."
    elif output.role == "bare":
        problem = f"the output '{name}' has no dims."
        fix = f"Write '{name}: b d', or '{name}:' if it is 0-dim."
    elif (output.index is not None or output.each) and kind != "tensors":
        problem, fix = f"'{name}' is one tensor, not a list.", f"Write '{name}: ...'."
    elif output.source and output.source not in sources:
        problem, fix = f"there is no input '{output.source}'.", suggest(output.source, inputs)
    elif any(axis.broadcast for axis in output.axes):
        problem, fix = f"the output '{name}' has a '#' dim.", "Drop the '#', or use 'grad(x)'."
    else:
        return
    raise point_at(text, output.span, problem, fix)


def _fit_size(signature: Signature, name: str, text: str) -> Operand:
    integers = [p.name for p in signature.parameters.values() if p.kind in ("int", "ints")]
    if name not in integers:
        raise SpecError(f"sizes= names '{name}', which is no int or int[] argument. "
                        f"{suggest(name, integers)}")  # fmt: skip
    axes = parse_shape(text)
    if signature.parameters[name].kind == "int" and [axis.kind for axis in axes] != ["dim"]:
        problem = f"'{name}' is one int, so it holds one dim."
        raise point_at(text, (0, len(text)), problem, "Write a product as '(n g)'.")
    return Operand(name, optional=True, axes=axes, span=(0, len(text)))


def _find_runs(written: Sequence[tuple[str, Operand]]) -> frozenset[str]:
    kinds: dict[str, str] = {}
    for text, operand in written:
        for axis in (axis for axis in operand.axes if axis.kind != "ones"):
            for name in axis.names:
                if kinds.setdefault(name, axis.kind) != axis.kind:
                    problem = f"'{name}' is a run of dims in one place, and one dim in another."
                    raise point_at(text, axis.span, problem, f"Write '*{name}' in all or in none.")
    return frozenset(name for name, kind in kinds.items() if kind == "run")


def _split_dims(text: str, bound: list[str]) -> tuple[str, ...]:
    names, after = parse_names(text)
    if after is not None:
        raise SpecError("split= takes the names of dims, as in 'b n', and no '->'.")
    for together, span in names.items():
        for name in (name for name in together.split("+") if name not in bound):
            problem = f"'{name}' cannot be split: no input has such a dim."
            raise point_at(text, span, problem, suggest(name, bound))
    return tuple(names)


def _check_dims(text: str, operand: Operand, split: Sequence[str], known: list[str]) -> None:
    def fail(span: Span, problem: str, fix: str) -> None:
        raise point_at(text, span, problem, fix)

    for axis in operand.axes:
        for name in axis.names:
            if name not in known:
                fail(axis.span, f"no tensor has a dim '{name}'.", suggest(name, known))
            if name in split and ANY in axis.factors[: axis.factors.index(name)]:
                fail(axis.span, f"the split dim '{name}' is packed behind '?'.", "Name that dim.")
            if name in split and operand.dim_names.count(name) > 1:
                problem = f"the split dim '{name}' repeats in '{operand.label}'."
                fail(axis.span, problem, "Rename one of them, or take it out of split=.")
    for name, word in operand.reductions:
        if name not in known:
            fail(operand.span, f"no tensor has a dim '{name}'.", suggest(name, known))
        if name in operand.dim_names:
            problem = f"'{operand.label}' has the dim '{name}', so it is sharded along it."
            fail(operand.span, problem, f"Take '{name}' out of the part after '|'.")
        if (other := dict(operand.reductions)[name]) != word:
            fail(operand.span, f"'{name}' stands after both '{word}' and '{other}'.", "Keep one.")


def _check_axes(text: str, operand: Operand, signature: Signature) -> None:
    integers = [p.name for p in signature.parameters.values() if p.kind == "int"]
    for axis in operand.axes:
        if axis.arranged:
            raise point_at(text, axis.span, "nothing arranges '<...>'.", "Pass layouts=.")
        if axis.at and axis.at not in integers:
            problem = f"'{axis.at}' is no int argument, so it cannot place a dim."
            raise point_at(text, axis.span, problem, suggest(axis.at, integers))


def _item_dims(text: str, pattern: Pattern, sizes: list[Operand], has_more: bool) -> frozenset[str]:
    """Return the dims that only the lists marked 'each' have."""
    operands = [*pattern.inputs, *pattern.outputs, *sizes]
    marked = [operand for operand in operands if operand.each]
    if marked and (has_more or any(operand.index is not None for operand in operands)):
        problem = "'each' does not go with linear=, a body, or the item of a list."
        raise point_at(text, marked[0].span, problem, "Drop one of them.")
    own = {name for operand in marked for name in operand.dim_names}
    own -= {name for operand in operands if not operand.each for name in operand.dim_names}
    for output in (output for output in pattern.outputs if not output.each):
        if any(name in own and word != "same" for name, word in output.reductions):
            problem = "items that lie in different ways give no one Partial result."
            raise point_at(text, output.span, problem, "Return a list, with a result for each.")
    return frozenset(own)


def _beside_items(text: str, output: Operand, inputs: dict[str, Operand], splits: bool) -> Operand:
    """The gradient or the alias of a list marked 'each' is such a list too."""
    source = inputs.get(output.source)
    if source and source.each:
        return replace(output, each=True)
    if source and splits and output.role == "grad":
        problem = f"items that lie in different ways give '{source.name}' no one Partial gradient."
        fix = "Return a list, with a gradient for each item. Or drop split=."
        raise point_at(text, output.span, problem, fix)
    return output


def _check_says_how(text: str, operand: Operand, what: str, split: Sequence[str]) -> None:
    held = replace(
        operand, axes=tuple(axis for axis in operand.axes if not axis.broadcast)
    ).dim_names
    for name, *others in (together.split("+") for together in split):
        if name not in dict(operand.reductions) and {name, *others}.isdisjoint(held):
            fix = f"Write '{operand} | same {name}' if each shard gives all of it."
            if what == "output":
                fix = (
                    f"Write '{operand} | sum {name}' if each shard gives a term of it, "
                    f"or '{operand} | same {name}' if each gives all of it."
                )
            problem = f"{what} '{operand.label}' lacks the split dim '{name}'."
            raise point_at(text, operand.span, problem, fix)


def _group(text: str, pattern: Pattern, outputs: Sequence[tuple[int, Operand]]) -> LinearGroup:
    def labels(names: dict[str, Span], operands: Sequence[Operand], what: str) -> tuple[str, ...]:
        found = []
        for name, span in names.items():
            matches = [
                operand.label for operand in operands if name in (operand.name, operand.label)
            ]
            if not matches:
                hint = suggest(name, (operand.label for operand in operands))
                raise point_at(text, span, f"linear= names '{name}', which is no {what}.", hint)
            found += matches
        return tuple(found)

    before, after = parse_names(text)
    if not before:
        raise point_at(text, (0, 1), "a linear group has no input.", "Write 'x' or 'x -> y'.")
    tensors = [output for _, output in outputs if output.role != "unused"]
    partial = tuple(o.label for o in tensors) if after is None else labels(after, tensors, "output")
    return LinearGroup(labels(before, pattern.inputs, "input"), partial)
