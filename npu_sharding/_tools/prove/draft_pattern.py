"""The pattern that `draft` builds up for one sample, by naming one dim after another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from ..._notation.expansion import Factors
from ..._notation.form import Form
from ..._notation.pattern import ANY, Axis, item_name
from ..._notation.signature import Arguments, set_item
from ..._notation.sizes import ceil_div
from .compare import OutputKey
from .harsher_data import add_noise_if_constant, apply_change, resample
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
        counts: the dims that count blocks, each with the factors of its block: `(64,)` for `k/64`.
        block_sizes: the same for each name that has blocks. It splits at multiples of that block.
    """

    sample: Sample
    dims: Mapping[DimRef, Factors]
    sizes: Mapping[str, int]
    split: tuple[str, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    counts: Mapping[DimRef, Factors] = field(default_factory=dict)
    block_sizes: Mapping[str, Factors] = field(default_factory=dict)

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

    def renamed(self, old: str, new: str) -> DraftPattern:
        def rename(name: str) -> str:
            return new if name == old else name

        dims = {
            ref: tuple(new if factor == old else factor for factor in factors)
            for ref, factors in self.dims.items()
        }
        return replace(
            self,
            dims=dims,
            sizes={rename(name): size for name, size in self.sizes.items()},
            split=tuple(map(rename, self.split)),
            reductions=tuple(r._replace(dim_name=rename(r.dim_name)) for r in self.reductions),
            block_sizes={rename(name): block for name, block in self.block_sizes.items()},
        )

    def block_of(self, name: str, arguments: Arguments) -> int:
        """Return the number at whose multiples a name that has blocks splits, in this call."""
        return math.lcm(
            *(_product(block, arguments) for block in self._counted_blocks(name)),
            _product(self.block_sizes[name], arguments),
        )

    def _counted_blocks(self, name: str) -> list[Factors]:
        return [block for ref, block in self.counts.items() if self.dims[ref] == (name,)]

    @property
    def block_arguments(self) -> list[str]:
        """The int arguments that give the size of a block."""
        blocks = (*self.counts.values(), *self.block_sizes.values())
        return [factor for block in blocks for factor in block if isinstance(factor, str)]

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
            split=" ".join(map(self._split_text, self.split)),
            sizes={name: self._shape_text(name) for name in self.size_arguments},
        )

    def _split_text(self, name: str) -> str:
        """Return `k/32` for a name whose blocks no tensor counts, and any other name as it is."""
        block = self.block_sizes.get(name, ())
        return name if block in self._counted_blocks(name) else _word((name,), block)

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
        for dim, size in enumerate(shapes_of(self.sample)[owner]):
            ref = DimRef(owner, dim)
            if factors := self.dims.get(ref, (size,)):
                words.append(_word(factors, self.counts.get(ref, ())))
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

    def on_sample(self, sample: Sample) -> DraftPattern | None:
        """Return the pattern on this call, brought into its shapes. None if the op refuses them.

        A tensor of one element would grow into a constant one, so that gets noise.
        """
        arguments = self.resized_arguments({}, sample.arguments)
        for name, index, tensor in sample.signature.each_tensor(arguments):
            if tensor is not sample.tensors[item_name(name, index)]:
                set_item(arguments, name, index, apply_change(add_noise_if_constant, tensor))
        resized = sample.with_arguments(arguments)
        if resized is None or not self.fits(resized, {}):
            return None
        return replace(self, sample=resized)

    def fits(self, sample: Sample, sizes: Mapping[str, int]) -> bool:
        """Whether the outputs of a resized call have the sizes that their named dims must have."""
        shapes, own_shapes = shapes_of(sample), shapes_of(self.sample)
        for ref, factors in self.dims.items():
            shape = shapes.get(ref.owner, ())
            if len(shape) != len(own_shapes[ref.owner]):
                return False
            if factors and not _is_run(factors) and factors != (ANY,):
                size = self._size_at(ref, {**self.sizes, **sizes}, sample.arguments)
                if shape[ref.dim] != size:
                    return False
        return True

    def resized_arguments(self, sizes: Sizes, arguments: Arguments) -> Arguments:
        """Bring arguments into the pattern's shapes at these sizes. A `#b` gets the size of `b`."""
        resized = dict(arguments)
        for name, index, tensor in self.sample.signature.each_tensor(arguments):
            shape = self._shape_at(item_name(name, index), sizes, arguments)
            if shape != tensor.shape and tensor.numel() > 0:
                set_item(resized, name, index, resample(tensor, shape))
        for name in self.size_arguments:
            shape = self._shape_at(name, sizes, arguments)
            resized[name] = shape[0] if isinstance(resized[name], int) else list(shape)
        return resized

    def _shape_at(self, owner: str, sizes: Sizes, arguments: Arguments) -> tuple[int, ...]:
        dim_sizes = {name: size for name, size in sizes.items() if isinstance(size, int)}
        run = next((size for size in sizes.values() if isinstance(size, tuple)), None)
        shape: list[int] = []
        for dim, size in enumerate(shapes_of(self.sample)[owner]):
            ref = DimRef(owner, dim)
            factors = self.dims.get(ref)
            if factors and not _is_run(factors):
                shape.append(self._size_at(ref, {**self.sizes, **dim_sizes}, arguments))
            elif factors is None or run is None:
                shape.append(size)
            elif factors:  # the run's first dim stands for all of them
                shape += run
        return tuple(shape)

    def _size_at(self, ref: DimRef, sizes: Mapping[str, int], arguments: Arguments) -> int:
        block = _product(self.counts.get(ref, ()), arguments)
        return ceil_div(_product(self.dims[ref], sizes), block)


def _is_run(factors: Factors) -> bool:
    return str(factors[0]).startswith("*")


def _product(factors: Factors, values: Mapping[str, int]) -> int:
    return math.prod(values[f.lstrip("#")] if isinstance(f, str) else f for f in factors)


def _word(factors: Factors, block: Factors) -> str:
    return str(Axis("dim", factors, block=block))
