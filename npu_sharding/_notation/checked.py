"""Check a form's text against its op's signature. The result is a `CheckedForm`, ready to bind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from .._errors import SpecError, point_at, suggest
from .cases import arranged
from .form import Form
from .fused import check_collectives
from .parser import parse, parse_names, parse_shape
from .pattern import ANY, Axis, Collective, Operand, Pattern, Span
from .signature import Signature


class LinearGroup(NamedTuple):
    """One alternative of `linear=`: the labels of its inputs and of its partial outputs."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class CheckedForm:
    """A form that is parsed, and known to fit its op.

    Attributes:
        inputs: by label, such as `x` or `x[0]`.
        outputs: those that are tensors, each with its position among the op's returns.
        sizes: the arguments that `sizes=` names, described like tensors of those shapes.
        split: the dims that may be sharded, those of the body included.
        all_reduces: each dim that the body declares an all-reduce over, with that tensor's shape.
        runs: the names that stand for a run of dims.
        item_dims: the dims whose size may differ between the items of lists marked `each`.
        blocks: each `k/64` of the form, in a shape or in `split=`.
        collective: the first of the collectives that the kernel runs itself, if there is one.
    """

    signature: Signature
    inputs: dict[str, Operand]
    outputs: tuple[tuple[int, Operand], ...]
    sizes: dict[str, Operand]
    split: tuple[str, ...]
    body_split: tuple[str, ...]
    linear: tuple[LinearGroup, ...]
    all_reduces: tuple[tuple[str, tuple[Axis, ...]], ...]
    runs: frozenset[str]
    item_dims: frozenset[str]
    blocks: tuple[Axis, ...]
    collective: Collective | None

    @cached_property
    def block_arguments(self) -> tuple[str, ...]:
        """The arguments that give a block's size, as `block_size` does in `k/block_size`."""
        names = [factor for axis in self.blocks for factor in axis.block if isinstance(factor, str)]
        return tuple(dict.fromkeys(names))

    @cached_property
    def summed_input_dims(self) -> frozenset[str]:
        """The dims that some input names after `| sum`."""
        return frozenset(dim for operand in self.inputs.values() for dim in operand.sums)

    @cached_property
    def dim_arguments(self) -> tuple[str, ...]:
        """The arguments that say where an axis lies, as `dim` does in `h@dim`."""
        names = [axis.at for operand in self.inputs.values() for axis in operand.axes if axis.at]
        return tuple(dict.fromkeys(names))

    @property
    def pattern(self) -> Pattern:
        return Pattern(tuple(self.inputs.values()), tuple(output for _, output in self.outputs))


def check_form(signature: Signature, form: Form) -> CheckedForm:
    """Raise `SpecError` for a mistake in the form. One with layouts is checked in its first."""
    form = arranged(form)
    body = form.body
    all_reduces = []
    for dim, shapes in _items("all_reduces", body.all_reduces if body else {}):
        all_reduces += [(dim, shape) for shape in _strings("all_reduces", shapes)]
    sizes = [(name, _string("sizes", shape)) for name, shape in _items("sizes", form.sizes)]
    # Only strings and tuples are passed on, so that the result can be cached.
    return _check_form(
        signature,
        _string("the pattern", form.pattern),
        " ".join(_strings("split", form.split)),
        " ".join(_strings("split", body.split if body else "")),
        _strings("linear", form.linear),
        tuple(sizes),
        tuple(all_reduces),
    )


def _string(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise SpecError(f"{what} takes strings, not {type(value).__name__}.")
    return value


def _strings(what: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return tuple(_string(what, item) for item in values if item not in (None, ""))


def _items(what: str, value: object) -> list[tuple[str, object]]:
    if not isinstance(value, Mapping):
        raise SpecError(f"{what} takes a dict such as {{'name': 'b d'}}.")
    return [(_string(what, name), entry) for name, entry in value.items()]


@lru_cache(maxsize=512)
def _check_form(
    signature: Signature,
    text: str,
    split_text: str,
    body_split_text: str,
    linear_texts: tuple[str, ...],
    size_texts: tuple[tuple[str, str], ...],
    all_reduce_texts: tuple[tuple[str, str], ...],
) -> CheckedForm:
    pattern = parse(text)
    inputs = _check_inputs(signature, text, pattern)
    outputs = _check_outputs(signature, text, pattern, inputs)
    sizes = {name: _size_operand(signature, name, shape) for name, shape in size_texts}
    # Each operand comes with the text that an error about it points into.
    operands = [(text, operand) for operand in (*pattern.inputs, *pattern.outputs)]
    operands += [(shape, sizes[name]) for name, shape in size_texts]
    runs = _find_runs(operands)

    input_dims = [name for x in (*pattern.inputs, *sizes.values()) for name in x.dim_names]
    split, split_axes = _parse_split(split_text, input_dims, signature)
    body_split, body_split_axes = _parse_split(body_split_text, input_dims, signature)
    if both := set(split) & set(body_split):
        raise SpecError(f"'{min(both)}' is in split= and in the body's split. Keep it in one.")
    split += body_split
    split_dims = [dim for name in split for dim in name.split("+")]
    all_dims = [name for _, operand in operands for name in operand.dim_names]
    for source, operand in operands:
        _check_dims(source, operand, split_dims, all_dims)
        _check_axes(source, operand.axes, signature)
    for position, output in outputs:
        if position not in signature.returned_inputs and output.role == "tensor":
            _require_reductions(text, output, "output", split)
    for operand in inputs.values():
        if signature.parameters[operand.name].mutated:
            _require_reductions(text, operand, "the mutated input", split)

    all_reduces = tuple((dim, parse_shape(shape)) for dim, shape in all_reduce_texts)
    for (dim, axes), (_, source) in zip(all_reduces, all_reduce_texts, strict=True):
        _check_all_reduce(dim, axes, body_split, input_dims)
        _check_axes(source, axes, signature)
    item_dims = _item_dims(text, pattern, [*sizes.values()], bool(linear_texts or body_split))
    if item_dims:
        outputs = tuple(
            (position, _inherit_each(text, output, inputs, bool(split_dims)))
            for position, output in outputs
        )
        if not item_dims.issuperset(split_dims):
            hint = suggest("", item_dims)
            raise SpecError(f"beside 'each', only the items' own dims split. {hint}")
    linear = tuple(_linear_group(group, pattern, outputs) for group in linear_texts)
    _check_summed_inputs(text, inputs, linear, item_dims)
    collective = check_collectives(signature, text, pattern, bool(body_split))

    all_axes = [axis for _, operand in operands for axis in operand.axes]
    all_axes += [axis for _, axes in all_reduces for axis in axes]
    all_axes += split_axes + body_split_axes
    blocks = [Axis("dim", axis.factors, block=axis.block) for axis in all_axes if axis.block]
    for axis in blocks:
        if axis.names[0] in runs:
            raise SpecError(f"'*{axis.names[0]}' is a run, and has no blocks. Name one dim of it.")
    return CheckedForm(
        signature,
        inputs,
        outputs,
        sizes,
        split,
        body_split,
        linear,
        all_reduces,
        runs,
        item_dims,
        tuple(dict.fromkeys(blocks)),
        collective,
    )


def _check_summed_inputs(
    text: str, inputs: dict[str, Operand], linear: Sequence[LinearGroup], item_dims: frozenset[str]
) -> None:
    """An input that says `| sum k` is a term of the result."""
    for operand in inputs.values():
        if operand.sums and item_dims:
            problem = "'each' does not go with an input that says '| sum'."
            raise point_at(text, operand.span, problem, "Drop one of them.")
        if operand.sums and any(operand.label not in group.inputs for group in linear):
            problem = f"'{operand.label}' is added to the result, so each rank would add it."
            raise point_at(text, operand.span, problem, "Name it in each group of linear=.")


def _check_all_reduce(
    dim: str, axes: Sequence[Axis], body_split: Sequence[str], input_dims: Sequence[str]
) -> None:
    if dim not in body_split:
        raise SpecError(f"the body does not split '{dim}'. {suggest(dim, body_split)}")
    for axis in axes:
        for name in axis.names:
            if name not in input_dims:
                hint = suggest(name, input_dims)
                raise SpecError(f"all_reduces names an unknown dim '{name}'. {hint}")


def _check_inputs(signature: Signature, text: str, pattern: Pattern) -> dict[str, Operand]:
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
        elif operand.maxes or operand.mins or (operand.sames and not parameter.mutated):
            problem = f"'{name}' is an input, and cannot say that after '|'."
            fix = "Drop it: an input is replicated along the split dims that it lacks."
        else:
            inputs[operand.label] = operand
            continue
        raise point_at(text, operand.span, problem, fix)
    return inputs


def _check_outputs(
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


def _size_operand(signature: Signature, name: str, text: str) -> Operand:
    integers = [p.name for p in signature.parameters.values() if p.kind in ("int", "ints")]
    if name not in integers:
        hint = suggest(name, integers)
        raise SpecError(f"sizes= names '{name}', which is no int or int[] argument. {hint}")
    axes = parse_shape(text)
    if signature.parameters[name].kind == "int" and [axis.kind for axis in axes] != ["dim"]:
        problem = f"'{name}' is one int, so it holds one dim."
        raise point_at(text, (0, len(text)), problem, "Write a product as '(n g)'.")
    return Operand(name, optional=True, axes=axes, span=(0, len(text)))


def _find_runs(operands: Sequence[tuple[str, Operand]]) -> frozenset[str]:
    kinds: dict[str, str] = {}
    for text, operand in operands:
        for axis in operand.axes:
            if axis.kind == "ones":  # ones(n) goes with a dim `n` and with a run `*n`
                continue
            for name in axis.names:
                if kinds.setdefault(name, axis.kind) != axis.kind:
                    problem = f"'{name}' is a run of dims in one place, and one dim in another."
                    raise point_at(text, axis.span, problem, f"Write '*{name}' in all or in none.")
    return frozenset(name for name, kind in kinds.items() if kind == "run")


def _parse_split(
    text: str, input_dims: list[str], signature: Signature
) -> tuple[tuple[str, ...], list[Axis]]:
    """Return the entries of `split=` without their blocks, and each of its dims with them.

    An entry is a dim, or dims that split together, as `s+t`.
    """
    entries, after_arrow = parse_names(text)
    if after_arrow is not None:
        raise SpecError("split= takes the names of dims, as in 'b n', and no '->'.")
    split, axes = [], []
    for entry, span in entries.items():
        names = []
        for word in entry.split("+"):
            name = word.partition("/")[0]
            if name not in input_dims:
                problem = f"'{name}' cannot be split: no input has such a dim."
                raise point_at(text, span, problem, suggest(name, input_dims))
            names.append(name)
            axes.append(replace(parse_shape(word)[0], span=span))
        split.append("+".join(names))
    _check_axes(text, axes, signature)
    return tuple(dict.fromkeys(split)), axes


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


def _check_axes(text: str, axes: Sequence[Axis], signature: Signature) -> None:
    integers = [p.name for p in signature.parameters.values() if p.kind == "int"]
    for axis in axes:
        for factor in axis.block:
            if isinstance(factor, str) and factor not in integers:
                problem = f"'{factor}' is no int argument, so it cannot give a block's size."
                raise point_at(text, axis.span, problem, suggest(factor, integers))
        if axis.arranged:
            raise point_at(text, axis.span, "nothing arranges '<...>'.", "Pass layouts=.")
        if axis.at and axis.at not in integers:
            problem = f"'{axis.at}' is no int argument, so it cannot place a dim."
            raise point_at(text, axis.span, problem, suggest(axis.at, integers))


def _item_dims(
    text: str, pattern: Pattern, sizes: list[Operand], has_linear_or_body: bool
) -> frozenset[str]:
    """Return the dims that only the lists marked 'each' have."""
    operands = [*pattern.inputs, *pattern.outputs, *sizes]
    marked = [operand for operand in operands if operand.each]
    if marked and (has_linear_or_body or any(x.index is not None for x in operands)):
        problem = "'each' does not go with linear=, a body, or the item of a list."
        raise point_at(text, marked[0].span, problem, "Drop one of them.")
    item_dims = {name for operand in marked for name in operand.dim_names}
    item_dims -= {name for operand in operands if not operand.each for name in operand.dim_names}
    for output in pattern.outputs:
        reduced = {dim for dim, reduction in output.reductions if reduction != "same"}
        if not output.each and reduced & item_dims:
            problem = "items that lie in different ways give no one Partial result."
            raise point_at(text, output.span, problem, "Return a list, with a result for each.")
    return frozenset(item_dims)


def _inherit_each(text: str, output: Operand, inputs: dict[str, Operand], splits: bool) -> Operand:
    """The gradient or the alias of a list marked 'each' is such a list too."""
    source = inputs.get(output.source)
    if source and source.each:
        return replace(output, each=True)
    if source and splits and output.role == "grad":
        problem = f"items that lie in different ways give '{source.name}' no one Partial gradient."
        fix = "Return a list, with a gradient for each item. Or drop split=."
        raise point_at(text, output.span, problem, fix)
    return output


def _require_reductions(text: str, operand: Operand, what: str, split: Sequence[str]) -> None:
    """A tensor that the op writes must have each split dim, or name it after '|'."""
    full_axes = tuple(axis for axis in operand.axes if not axis.broadcast)
    own_dims = replace(operand, axes=full_axes).dim_names
    for entry in split:
        dims = entry.split("+")
        name = dims[0]
        if name in dict(operand.reductions) or not set(dims).isdisjoint(own_dims):
            continue
        if what == "output":
            fix = (
                f"Write '{operand} | sum {name}' if each shard gives a term of it, "
                f"or '{operand} | same {name}' if each gives all of it."
            )
        else:
            fix = f"Write '{operand} | same {name}' if each shard gives all of it."
        problem = f"{what} '{operand.label}' lacks the split dim '{name}'."
        raise point_at(text, operand.span, problem, fix)


def _linear_group(
    text: str, pattern: Pattern, outputs: Sequence[tuple[int, Operand]]
) -> LinearGroup:
    """Parse one entry of `linear=`. Without '->', all of the outputs are partial."""

    def labels(names: dict[str, Span], operands: Sequence[Operand], what: str) -> tuple[str, ...]:
        found = []
        for name, span in names.items():
            matches = [x.label for x in operands if name in (x.name, x.label)]
            if not matches:
                hint = suggest(name, (operand.label for operand in operands))
                raise point_at(text, span, f"linear= names '{name}', which is no {what}.", hint)
            found += matches
        return tuple(found)

    input_names, output_names = parse_names(text)
    if not input_names:
        raise point_at(text, (0, 1), "a linear group has no input.", "Write 'x' or 'x -> y'.")
    used_outputs = [output for _, output in outputs if output.role != "unused"]
    if output_names is None:
        partial = tuple(output.label for output in used_outputs)
    else:
        partial = labels(output_names, used_outputs, "output")
    return LinearGroup(labels(input_names, pattern.inputs, "input"), partial)
