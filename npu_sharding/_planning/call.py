"""Everything that a plan may depend on. It is the same on every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from .._notation.binding import ExpandedPattern, ShapeBinding, Slot, size_of
from .._notation.form import Form
from .._notation.rules import PlacementInfos
from .._notation.signature import (
    WHOLE,
    Arguments,
    Signature,
    TensorInfo,
    get_item,
    parameters_of,
    set_item,
)
from .chunks import MeshShape


class MetaResult(NamedTuple):
    """What the first rank's part of a plan gave on meta tensors."""

    returns: Sequence[Any]  # with a `TensorInfo` for each tensor
    reduced: Sequence[tuple[int, int]]  # the mesh dim and the bytes of each all-reduce


class MetaRunner(Protocol):
    """Runs the op without values, for the planner."""

    @property
    def is_function(self) -> bool:
        """Whether it is a Python function, through which autograd runs."""

    def returns(self, arguments: Arguments) -> Sequence[Any] | None:
        """None if the op has no fake kernel that can tell."""

    def run_plan(self, plan: Any) -> MetaResult | str:
        """A string says why the plan does not run on meta tensors."""


@dataclass(frozen=True, eq=False)
class GlobalCall:
    form: Form
    binding: ShapeBinding
    arguments: Arguments  # with a `TensorInfo` for each tensor
    mesh: MeshShape
    placements: tuple[PlacementInfos, ...]  # of each input
    meta_runner: MetaRunner
    #: The inputs whose place on a mesh dim must not change, each as (input, mesh dim).
    fixed: tuple[tuple[int, int], ...] = ()

    @property
    def expanded(self) -> ExpandedPattern:
        return self.binding.expanded

    @property
    def signature(self) -> Signature:
        return self.binding.expanded.checked.signature

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        return [get_item(self.arguments, slot.key, slot.index) for slot in self.expanded.inputs]

    @cached_property
    def returns(self) -> Sequence[Any] | None:
        """Lazy, since most plans need no fake kernel."""
        return self.meta_runner.returns(self.arguments)

    @cached_property
    def outputs(self) -> list[list[TensorInfo]]:
        """The tensors that each output slot stands for: none, one, or the items of a list."""
        return [self._outputs(slot) for slot in self.expanded.outputs]

    def _outputs(self, slot: Slot) -> list[TensorInfo]:
        if self.returns is None:  # no fake kernel: what the pattern says will do for a cost
            shape = tuple(1 if n is None else n for n in self.shape(slot, self.binding.sizes))
            return [TensorInfo(shape, self.inputs[slot.source or 0].dtype)]
        value = self.returns[slot.key]
        items = value if isinstance(value, (list, tuple)) else [value]
        items = items if slot.index is None else items[slot.index : slot.index + 1]
        return [item for item in items if item is not None and item.ndim >= len(slot.dims)]

    def shape(self, slot: Slot, sizes: dict[str, int]) -> list[Any]:
        """Return the shape of an output or of a size argument. None is left to the kernel."""
        if slot.source is not None:
            return self.input_shape(slot.source, sizes)
        return [size_of(dim, sizes) for dim in slot.dims]

    def input_shape(self, i: int, sizes: dict[str, int]) -> list[Any]:
        dims = zip(self.binding.factors[i], self.inputs[i].shape, strict=True)
        return [size_of(dim, sizes) if dim else whole for dim, whole in dims]

    def size_arguments(self, sizes: dict[str, int]) -> Arguments:
        """Return the local value of each size argument that a shard changes."""
        shapes = {
            slot.key: self.shape(slot, sizes)
            for slot in self.expanded.sizes
            if any(
                sizes.get(f) is not self.binding.sizes.get(f)
                for dim in slot.dims
                for f in dim
                if isinstance(f, str)
            )
        }
        parameters = self.signature.parameters
        return {k: s[0] if parameters[k].kind == "int" else s for k, s in shapes.items()}

    def whole_for(self, function: Callable[..., Any]) -> Arguments:
        return {WHOLE: self.arguments} if WHOLE in parameters_of(function) else {}

    def shard_arguments(self, sizes: dict[str, int]) -> Arguments:
        """Describe the call that a kernel sees when the dims have these sizes."""
        arguments = {**self.arguments, **self.size_arguments(sizes)}
        for i, (slot, info) in enumerate(zip(self.expanded.inputs, self.inputs, strict=True)):
            set_item(
                arguments,
                slot.key,
                slot.index,
                replace(info, shape=tuple(self.input_shape(i, sizes))),
            )
        return arguments
