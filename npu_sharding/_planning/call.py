"""Everything that a plan may depend on. It is the same on every rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from .._notation.binding import ShapeBinding
from .._notation.expansion import Slot
from .._notation.form import Form
from .._notation.rules import PlacementInfos
from .._notation.signature import (
    WHOLE,
    Arguments,
    ReadInfo,
    TensorInfo,
    dense_like,
    get_item,
    is_quantised,
    parameters_of,
    set_items,
)
from .chunks import MeshShape
from .redistribution import Transfer

if TYPE_CHECKING:
    from .plan import Plan


class MetaResult(NamedTuple):
    """What the first rank's part of a plan gave on meta tensors."""

    returns: Sequence[Any]  # with a `TensorInfo` for each tensor
    transfers: Sequence[Transfer]  # of its body


#: What `MetaRunner.run_plan` says of a body that calls `Part.group`.
TAKES_GROUP = "it gives a process group to a kernel"
#: Stands for a list of ints whose values cannot be read.
_UNKNOWN_INTS = TensorInfo((1,), torch.int64)


class MetaRunner(Protocol):
    """Runs the op on meta tensors, for the planner."""

    @property
    def is_function(self) -> bool:
        """Whether the op is a Python function under `sharded`, through which autograd runs."""

    def returns(self, arguments: Arguments) -> Sequence[object] | None:
        """Describe what the whole call returns; None if no fake kernel can tell."""

    def run_plan(self, plan: Plan) -> MetaResult | str:
        """Run the first rank's part of a plan. A string says why that fails on meta tensors."""


@dataclass(eq=False, repr=False)
class GlobalCall:
    """A call on DTensors, as plain data. Nothing changes it once it is made.

    Attributes:
        arguments: with a `TensorInfo` of global shape for each tensor.
        mesh: the number of ranks along each mesh dim.
        placements: for each input, its placement on each mesh dim.
        fixed: the placements that a plan must not change, each as (input, mesh dim).
        communicator_dims: for a kernel that communicates, the mesh dims whose ranks it reaches.
        group_mesh_dims: the same, where a tool without ranks gets the last mesh dim.
        inputs: the `TensorInfo` of each of the pattern's inputs.
        is_quantised: whether strides carry meaning, so that each shard must keep its tensor's dim
            order. A transposed view asks a quantised matmul to transpose, and tells along which dim
            fp4 is packed. The kernels want an operand and its scale transposed alike.
    """

    form: Form
    binding: ShapeBinding
    arguments: Arguments
    mesh: MeshShape
    placements: tuple[PlacementInfos, ...]
    meta_runner: MetaRunner
    fixed: tuple[tuple[int, int], ...] = ()
    communicator_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.expanded = expanded = self.binding.expanded
        self.signature = expanded.checked.signature
        self.inputs: list[TensorInfo] = []
        self.is_quantised = False
        for slot in expanded.inputs:
            info = get_item(self.arguments, slot.key, slot.index)
            self.inputs.append(info)
            self.is_quantised |= is_quantised(info.dtype)
        self.group_mesh_dims: tuple[int, ...] = ()
        if expanded.checked.collective:
            self.group_mesh_dims = self.communicator_dims or (len(self.mesh) - 1,)

    @cached_property
    def group_size(self) -> int:
        return math.prod(self.mesh[mesh_dim] for mesh_dim in self.group_mesh_dims)

    @cached_property
    def returns(self) -> Sequence[Any] | None:
        """What the fake kernel returns. It is lazy, since most plans do not need it."""
        if not self.group_mesh_dims:
            return self.meta_runner.returns(self.arguments)

        # A kernel that communicates takes and gives one rank's part of some tensors.
        returns = self.meta_runner.returns(self.shard_arguments(self.binding.sizes))
        if returns is None:
            return None
        whole = list(returns)
        for slot in self.expanded.outputs:
            if slot.fused_axis is not None and isinstance(info := whole[slot.key], TensorInfo):
                whole[slot.key] = dense_like(info, slot.shape(self.binding.sizes))
        return whole

    def require_valid_for_fake_kernel(self) -> None:
        """Raise if the fake kernel refuses the call, before a real one does so on some ranks."""
        _ = self.returns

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
        if slot.index is not None:
            items = items[slot.index : slot.index + 1]
        # One with too few dims is a placeholder for an output that the kernel leaves out.
        return [item for item in items if item is not None and item.ndim >= len(slot.dims)]

    def shape(self, slot: Slot, sizes: dict[str, int]) -> list[Any]:
        """Return the shape of an output or of a size argument when the dims have these sizes.

        A size that only the kernel knows is None.
        """
        if slot.source is not None:
            return self.input_shape(slot.source, sizes)
        return slot.shape(sizes)

    def input_shape(self, i: int, sizes: dict[str, int]) -> list[Any]:
        """Return the shape of input `i` when the dims have these sizes."""
        shape, factors = self.expanded.inputs[i].shape(sizes), self.binding.factors[i]
        if () not in factors:  # no dim broadcasts
            return shape
        return [size if dim else 1 for dim, size in zip(factors, shape, strict=True)]

    def kernel_shape(self, slot: Slot, shape: list[Any]) -> list[Any]:
        """Return a rank's part of a tensor that the kernel gathers or scatters; else `shape`."""
        if (axis := slot.fused_axis) is None:
            return shape
        return [*shape[:axis], shape[axis] // self.group_size, *shape[axis + 1 :]]

    def size_arguments(self, sizes: dict[str, int]) -> Arguments:
        """Return the value of each argument in `sizes=` that these local sizes change."""
        changed: Arguments = {}
        for slot in self.expanded.sizes:
            names = [factor for dim in slot.dims for factor in dim if isinstance(factor, str)]
            # Sizes are compared by identity, since `!=` would add a guard on a symbolic one.
            if any(sizes.get(name) is not self.binding.sizes.get(name) for name in names):
                shape = self.shape(slot, sizes)
                is_int = self.signature.parameters[slot.key].kind == "int"
                changed[slot.key] = shape[0] if is_int else shape
        return changed

    @cached_property
    def rounded_up(self) -> GlobalCall | None:
        """The same call with each dim's size rounded up to a power of 2; None if one is symbolic.

        Values that may have to fit the sizes, such as the ends of documents, are left out. A body
        that reads them fails on this call.
        """
        sizes, kept = self.binding.sizes, self.expanded.split_factor_dims
        if not all(isinstance(size, int) for size in sizes.values()):
            return None
        larger = {
            dim: size if size < 2 or dim in kept else 1 << (size - 1).bit_length()
            for dim, size in sizes.items()
        }
        arguments = self.shard_arguments(larger)
        in_pattern = {*self.signature.tensors, *self.expanded.checked.sizes}
        for name, value in arguments.items():
            if isinstance(value, ReadInfo):
                arguments[name] = TensorInfo(value.shape, value.dtype)
            elif self.form.sequence and isinstance(value, (list, tuple)) and name not in in_pattern:
                arguments[name] = _UNKNOWN_INTS
        return replace(self, binding=self.binding._replace(sizes=larger), arguments=arguments)

    def whole_for(self, function: Callable[..., object]) -> Arguments:
        """Return the argument `whole`, if the function asks for it."""
        return {WHOLE: self.arguments} if WHOLE in parameters_of(function) else {}

    def shard_arguments(self, sizes: dict[str, int]) -> Arguments:
        """Describe the call that a kernel sees when the dims have these sizes."""
        arguments = {**self.arguments, **self.size_arguments(sizes)}
        shards = []
        for i, (slot, info) in enumerate(zip(self.expanded.inputs, self.inputs, strict=True)):
            shape = self.kernel_shape(slot, self.input_shape(i, sizes))
            if self.is_quantised:
                shard = dense_like(info, shape)
            else:
                shard = replace(info, shape=tuple(shape), strides=None)
            shards.append((slot.key, slot.index, shard))
        set_items(arguments, shards)
        return arguments
