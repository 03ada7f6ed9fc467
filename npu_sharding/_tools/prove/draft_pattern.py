"""A pattern in the making: the factors of each dim of one sample's tensors and size arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ..._notation.form import Form
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, set_item
from .compare import Key
from .harsher_data import redrawn
from .sample_call import Sample

Factors = tuple[str | int, ...]


class DimRef(NamedTuple):
    """One dim of an input, of a size argument or of a result."""

    holder: Key | str
    axis: int


def shapes_of(sample: Sample) -> dict[Key | str, tuple[int, ...]]:
    """Return the shape of each input, of each result, and of each int, which may be a size."""
    shapes: dict[Key | str, tuple[int, ...]] = {}
    for name, value in sample.arguments.items():
        sizes = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        is_int = sample.signature.parameters[name].kind in ("int", "ints")
        if is_int and all(type(size) is int for size in sizes):
            shapes[name] = sizes
    tensors = [*sample.tensors.items(), *sample.expected.items()]
    return shapes | {key: tuple(t.shape) for key, t in tensors if isinstance(t, Tensor)}


@dataclass(frozen=True)
class DraftPattern:
    """A dim that has no entry in `dims` is its size in the sample. A run's name starts with '*'."""

    sample: Sample
    dims: Mapping[DimRef, Factors]
    sizes: Mapping[str, Any]  # of each name; for a run, a tuple
    split: tuple[str, ...] = ()
    reductions: tuple[
        tuple[str, str, str], ...
    ] = ()  # a tensor's name, a dim that it lacks, its word

    def plus(self, dims: Mapping[DimRef, Factors], sizes: Mapping[str, Any]) -> DraftPattern:
        return replace(self, dims={**self.dims, **dims}, sizes={**self.sizes, **sizes})

    def new_name(self, wanted: str = "") -> str:
        names = [*wanted, *"stmkefgpqruvw", *(f"d{i}" for i in range(len(self.sizes) + 1))]
        return next(name for name in names if name not in self.sizes)

    def factors(self, holder: Key | str) -> list[Factors]:
        """Empty factors stand for a dim that a run has taken in."""
        shape = shapes_of(self.sample)[holder]
        return [
            f for d, size in enumerate(shape) if (f := self.dims.get(DimRef(holder, d), (size,)))
        ]

    @property
    def size_arguments(self) -> list[str]:
        holders = {site.holder for site in self.dims} - self.sample.tensors.keys()
        return [name for name in self.sample.arguments if name in holders]

    def label(self, key: Key | str) -> str:
        if isinstance(key, str):
            return key
        name = "y" if len(self.sample.signature.returns) == 1 else f"y{key[0]}"
        is_taken = name in self.sample.signature.parameters
        return item_name(f"out_{name}" if is_taken else name, key[1])

    def _words(self, holder: Key | str) -> str:
        packed = ([str(factor) for factor in factors] for factors in self.factors(holder))
        return " ".join(f"({' '.join(words)})" if words[1:] else words[0] for words in packed)

    def _operand(self, holder: Key | str) -> str:
        label = self.label(holder)
        said: dict[str, str] = {}
        for name, word in (how[1:] for how in self.reductions if how[0] == label):
            said[word] = said.get(word, f" | {word}") + f" {name}"
        return f"{label}: {self._words(holder)}".rstrip() + "".join(said.values())

    def _outputs(self) -> Iterator[str]:
        signature, expected = self.sample.signature, self.sample.expected
        for position, kind in enumerate(signature.returns):
            keys: list[Any] = [key for key in expected if key[0] == position]
            for key in keys or [(position, None)]:
                value, label = expected.get(key), self.label(key)
                if position in signature.returned_inputs:
                    yield f"{label}: alias({signature.returned_inputs[position]})"
                elif kind not in ("tensor", "tensors"):
                    yield label
                else:
                    yield (
                        self._operand(key) if value is not None and value.numel() else f"{label}: -"
                    )

    def form(self) -> Form:
        sample = self.sample
        present = {name for name, _, _ in sample.signature.each_tensor(sample.arguments)}
        inputs = [*map(self._operand, sample.tensors)]
        inputs += [f"{name}?: *?" for name in sample.signature.tensors if name not in present]
        return Form(
            f"{', '.join(inputs)} -> {', '.join(self._outputs())}".rstrip(),
            split=" ".join(self.split),
            sizes={name: self._words(name) for name in self.size_arguments},
        )

    def resized(self, sizes: Mapping[str, Any]) -> Sample | None:
        """Return a sample in which these names have other sizes; None if the op refuses it."""
        return self.sample.with_arguments(self.arguments(sizes, self.sample.arguments))

    def arguments(self, sizes: Mapping[str, Any], given: Arguments) -> Arguments:
        sample, known = self.sample, {**self.sizes, **sizes}

        def shape_of(holder: str) -> tuple[int, ...]:
            return tuple(n for factors in self.factors(holder) for n in _sizes(factors, known))

        arguments = dict(given)
        for name, index, tensor in sample.signature.each_tensor(given):
            if (shape := shape_of(item_name(name, index))) != tensor.shape and tensor.numel():
                set_item(arguments, name, index, redrawn(tensor, shape))
        for name in self.size_arguments:
            shape = shape_of(name)
            arguments[name] = shape[0] if isinstance(arguments[name], int) else list(shape)
        return arguments


def _sizes(factors: Factors, known: Mapping[str, Any]) -> Sequence[int]:
    sizes = [known[f.lstrip("#")] if isinstance(f, str) else f for f in factors]
    return sizes[0] if isinstance(sizes[0], tuple) else [math.prod(sizes)]
