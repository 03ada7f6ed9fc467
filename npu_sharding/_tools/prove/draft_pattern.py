"""The pattern that `draft` builds up for one sample, by naming one dim after another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ..._notation.expansion import Factors
from ..._notation.form import Form
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, set_item
from .compare import OutputKey
from .harsher_data import resample
from .sample_call import Sample

#: Sizes by name: an int for a dim, and a tuple for a run such as "*b".
Sizes = Mapping[str, int | tuple[int, ...]]


class DimRef(NamedTuple):
    """One dim of an input, of a size argument or of an output."""

    owner: OutputKey | str  # an argument's name, or an output's key
    dim: int


class Reduction(NamedTuple):
    """What stands after "|" in a pattern. `Reduction("y", "b", "sum")` is `y: ... | sum b`."""

    label: str
    dim_name: str
    word: str


def shapes_of(sample: Sample) -> dict[OutputKey | str, tuple[int, ...]]:
    """Return the shape of each input and output, and each int or list of ints as a shape."""
    shapes: dict[OutputKey | str, tuple[int, ...]] = {}
    for name, value in sample.arguments.items():
        sizes = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        is_int = sample.signature.parameters[name].kind in ("int", "ints")
        if is_int and all(type(size) is int for size in sizes):
            shapes[name] = sizes
    for key, value in (*sample.tensors.items(), *sample.expected.items()):
        if isinstance(value, Tensor):
            shapes[key] = tuple(value.shape)
    return shapes


@dataclass(frozen=True)
class DraftPattern:
    """A pattern and its `split=`, in a form that is easy to edit.

    Attributes:
        dims: the factors of each dim that has a name, as in `("b",)`, `("#b",)` or `(2, "h")`. Any
            other dim is written as its size in the sample. The first dim of a run has `("*b",)`,
            and its other dims have `()`.
        sizes: the size that each name has in the sample.
        split: the names that split.
    """

    sample: Sample
    dims: Mapping[DimRef, Factors]
    sizes: Mapping[str, int]
    split: tuple[str, ...] = ()
    reductions: tuple[Reduction, ...] = ()

    def with_dims(
        self, dims: Mapping[DimRef, Factors], sizes: Mapping[str, int] | None = None
    ) -> DraftPattern:
        """Return a copy in which these dims have these factors. `sizes` has the new names."""
        return replace(self, dims={**self.dims, **dims}, sizes={**self.sizes, **(sizes or {})})

    def new_name(self, preferred: str = "") -> str:
        """Return a name for a dim: the preferred one if it is free, or else another free one."""
        candidates = [preferred] if preferred else []
        candidates += list("stmkefgpqruvw")
        candidates += [f"d{i}" for i in range(len(self.sizes) + 1)]
        return next(name for name in candidates if name not in self.sizes)

    def factors(self, owner: OutputKey | str) -> list[Factors]:
        """Return the factors of each word of a shape. A run is one word."""
        shape = shapes_of(self.sample)[owner]
        of_dims = [self.dims.get(DimRef(owner, dim), (size,)) for dim, size in enumerate(shape)]
        return [factors for factors in of_dims if factors]

    @property
    def size_arguments(self) -> list[str]:
        """The int arguments that hold the size of a named dim."""
        owners = {ref.owner for ref in self.dims}
        return [
            name
            for name in self.sample.arguments
            if name in owners and name not in self.sample.tensors
        ]

    # Writing it in the notation

    def form(self) -> Form:
        sample = self.sample
        present = {name for name, _, _ in sample.signature.each_tensor(sample.arguments)}
        inputs = [self._operand_text(name) for name in sample.tensors]
        inputs += [f"{name}?: *?" for name in sample.signature.tensors if name not in present]
        return Form(
            f"{', '.join(inputs)} -> {', '.join(self._output_texts())}".rstrip(),
            split=" ".join(self.split),
            sizes={name: self._shape_text(name) for name in self.size_arguments},
        )

    def _label(self, key: OutputKey | str) -> str:
        """Return an input's own name, or a name such as `y` or `y1` for an output."""
        if isinstance(key, str):
            return key
        position, index = key
        name = "y" if len(self.sample.signature.returns) == 1 else f"y{position}"
        if name in self.sample.signature.parameters:
            name = f"out_{name}"
        return item_name(name, index)

    def _shape_text(self, owner: OutputKey | str) -> str:
        words = []
        for factors in self.factors(owner):
            word = " ".join(map(str, factors))
            words.append(f"({word})" if len(factors) > 1 else word)
        return " ".join(words)

    def _operand_text(self, owner: OutputKey | str) -> str:
        label = self._label(owner)
        dims_by_word: dict[str, list[str]] = {}
        for reduction in self.reductions:
            if reduction.label == label:
                dims_by_word.setdefault(reduction.word, []).append(reduction.dim_name)
        text = f"{label}: {self._shape_text(owner)}".rstrip()
        for word, dim_names in dims_by_word.items():
            text += f" | {word} {' '.join(dim_names)}"
        return text

    def _output_texts(self) -> Iterator[str]:
        signature = self.sample.signature
        expected = self.sample.expected
        for position, kind in enumerate(signature.returns):
            keys: list[OutputKey | str] = [key for key in expected if key[0] == position]
            for key in keys or [(position, None)]:
                value = expected.get(key)
                label = self._label(key)
                if position in signature.returned_inputs:
                    yield f"{label}: alias({signature.returned_inputs[position]})"
                elif kind not in ("tensor", "tensors"):
                    yield label
                elif value is None or value.numel() == 0:
                    yield f"{label}: -"
                else:
                    yield self._operand_text(key)

    # Making calls of other sizes

    def resized(self, sizes: Sizes) -> Sample | None:
        """Return a sample in which these names have other sizes, or None if the op refuses it."""
        return self.sample.with_arguments(self.resized_arguments(sizes, self.sample.arguments))

    def resized_arguments(self, sizes: Sizes, arguments: Arguments) -> Arguments:
        """Bring arguments into the pattern's shapes at these sizes. A `#b` gets the size of `b`."""
        all_sizes = {**self.sizes, **sizes}
        resized = dict(arguments)
        for name, index, tensor in self.sample.signature.each_tensor(arguments):
            shape = self._shape_at(item_name(name, index), all_sizes)
            if shape != tensor.shape and tensor.numel() > 0:
                set_item(resized, name, index, resample(tensor, shape))
        for name in self.size_arguments:
            shape = self._shape_at(name, all_sizes)
            resized[name] = shape[0] if isinstance(resized[name], int) else list(shape)
        return resized

    def _shape_at(self, owner: str, sizes: Sizes) -> tuple[int, ...]:
        shape: list[int] = []
        for factors in self.factors(owner):
            values = [sizes[f.lstrip("#")] if isinstance(f, str) else f for f in factors]
            if isinstance(values[0], tuple):  # a run, which is never packed with other factors
                shape += values[0]
            else:
                shape.append(math.prod(value for value in values if isinstance(value, int)))
        return tuple(shape)
