"""One rank's part in a plan: call the kernel or the body on local tensors.

Real ranks, the simulated ranks of `check` and the planner's meta tensors all go through here.
`EmptyShardAction` lists what a rank with an empty shard can do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._errors import SpecError
from .._notation.expansion import Slot
from .._notation.form import Kernel
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, TensorInfo, call_by_name, get_item, set_item
from .._notation.sizes import guard_or_false
from .._planning.plan import EmptyShardAction, Plan
from .collectives import Collectives, depending_on, identity_like
from .part import Part
from .redistribution import in_dim_order, zeros_unless_first

#: Kernels return a tensor of one of these shapes for an output that they leave out.
_PLACEHOLDER_SHAPES = ((), (0,))


class Output(NamedTuple):
    """A local result, with what it takes to make a DTensor of it. `shape` is the global one."""

    local: Tensor
    placements: PlacementInfos
    shape: tuple[int, ...]


class LocalCall:
    """The call that the rank at `coordinate` makes under a plan.

    Attributes:
        sizes: the size of each named dim in the tensors that the kernel gets.
        size_arguments: the local values of the arguments in `sizes=`.
        empty_dims: the dims of which this rank's shard is empty.
        borrowed_dims: those of them for which the kernel gets the first rank's first slice, or
            block. What it computes from that is dropped, except for a replicated output.
        received: tensors from collectives that the results may not depend on; see `depending_on`.
    """

    def __init__(
        self,
        plan: Plan,
        coordinate: Sequence[int],
        collectives: Collectives,
        empty_shard_actions: dict[str, EmptyShardAction] | None = None,
    ) -> None:
        self.plan, self.coordinate, self.collectives = plan, coordinate, collectives
        self.sizes = plan.local_sizes(coordinate)
        actions = plan.empty_shard_actions if empty_shard_actions is None else empty_shard_actions
        self._actions = actions
        self.empty_dims: list[str] = []
        self.borrowed_dims: list[str] = []
        self._skips_kernel = False
        if actions:
            self._find_empty_dims()
        self.size_arguments = plan.call.size_arguments(self.sizes)
        self.received: list[Tensor] = []

    def _find_empty_dims(self) -> None:
        actions = self._actions
        self.empty_dims = [dim for dim in actions if guard_or_false(self.sizes[dim] == 0)]
        self._skips_kernel = any(actions[dim] == "skip" for dim in self.empty_dims)
        if not self._skips_kernel:
            self.borrowed_dims = [dim for dim in self.empty_dims if actions[dim] == "borrow"]
        for dim in self.borrowed_dims:
            self.sizes[dim] = self.plan.call.expanded.block_of(dim)

    def run(self, op: Kernel, arguments: Arguments) -> Any:
        """Call the op on redistributed local tensors. This changes the dict `arguments`."""
        self.localize(arguments)
        if "skip" not in self._actions.values():
            return self.call(op, arguments)
        signature = self.plan.call.signature
        if self._skips_kernel:
            results = self._results_without_kernel(arguments)
        else:
            results = list(signature.as_tuple(self.call(op, dict(arguments))))
        self._unify_optional_results(results, arguments)
        return signature.as_result(results)

    def localize(self, arguments: Arguments) -> None:
        """Put this rank's sizes among the arguments, and make its tensors fit for the kernel."""
        arguments.update(self.size_arguments)
        self.received = []  # a cached call runs many times
        if self.empty_dims:
            slots = self.plan.call.expanded.inputs
            self.received = [get_item(arguments, slot.key, slot.index) for slot in slots]
        for dim, action in self._actions.items():
            if action == "borrow":
                self._borrow_slices(dim, arguments)
        for rule, rank in zip(self.plan.rules, self.coordinate, strict=True):
            if rule.first_rank_only:
                self._leave_to_first_rank(rule.first_rank_only, rank, arguments)
        if self.plan.call.is_quantised:
            self._restore_dim_orders(arguments)

    def keep_in_graph(self, tensor: Tensor) -> None:
        """Note the result of a body's collective, which this rank may never read."""
        if get_proxy_mode() is not None:
            self.received.append(tensor)

    def _leave_to_first_rank(self, dims: Sequence[str], rank: int, arguments: Arguments) -> None:
        call = self.plan.call
        for slot, shape in zip(call.expanded.inputs, call.binding.factors, strict=True):
            if any(dim in factors for dim in dims for factors in shape):
                tensor = get_item(arguments, slot.key, slot.index)
                set_item(arguments, slot.key, slot.index, zeros_unless_first(tensor, rank))

    def _restore_dim_orders(self, arguments: Arguments) -> None:
        """Lay each shard out as its whole tensor is. Any redistribution makes it contiguous, and
        torch's own does so without a change to the DTensor's strides."""
        call = self.plan.call
        for slot, info in zip(call.expanded.inputs, call.inputs, strict=True):
            if not call.signature.parameters[slot.key].mutated:
                shard = get_item(arguments, slot.key, slot.index)
                set_item(arguments, slot.key, slot.index, in_dim_order(shard, info.dim_order()))

    @property
    def substitute(self) -> Kernel | None:
        """What this rank calls in place of the op, if anything: a body, `empty=` or `kernel=`."""
        form = self.plan.call.form
        if self.plan.runs_body and form.body:
            return form.body.run
        if self.empty_dims and form.empty:
            return form.empty
        return form.kernel

    def call(self, op: Kernel, arguments: Arguments) -> Any:
        """Call the op or its substitute, on arguments that `localize` has seen."""
        call = self.plan.call
        if (substitute := self.substitute) is None:
            return op(**arguments)
        available = call.whole_for(substitute) | call.signature.defaults | arguments
        if self.plan.runs_body:
            return call_by_name(substitute, available, Part(self))
        return call_by_name(substitute, available)

    def _borrow_slices(self, dim: str, arguments: Arguments) -> None:
        """Send the first slice of each input along `dim` to all ranks. Every rank takes part."""
        call = self.plan.call
        for slot, dims in zip(call.expanded.inputs, call.binding.factors, strict=True):
            for axis, factors in enumerate(dims):
                if dim not in factors:
                    continue
                shard = get_item(arguments, slot.key, slot.index)
                length = call.expanded.block_of(dim) // slot.blocks[axis]
                first = self._first_slice(shard.detach(), axis, length, dim)
                self.received.append(first)
                if dim in self.borrowed_dims:
                    # Concatenated with the empty shard, so that the shard still gets a gradient.
                    set_item(arguments, slot.key, slot.index, torch.cat((shard, first), axis))

    def _first_slice(self, shard: Tensor, axis: int, length: int, dim: str) -> Tensor:
        if dim in self.empty_dims:
            first = shard.new_zeros((*shard.shape[:axis], length, *shard.shape[axis + 1 :]))
        else:
            first = shard.narrow(axis, 0, length)
        if not guard_or_false(first.numel() == 0):
            with torch.no_grad():
                for mesh_dim in self.plan.splits[dim]:
                    first = self.collectives.all_gather(first, mesh_dim)[0]
        return first

    def _results_without_kernel(self, arguments: Arguments) -> list[object]:
        """Make the results of an empty shard: empty too, or the identity of their reduction."""
        plan, call = self.plan, self.plan.call
        first_input = call.expanded.inputs[0]
        model = get_item(arguments, first_input.key, first_input.index)

        def make(position: int, index: int | None, info: object) -> object:
            if not isinstance(info, TensorInfo):
                return info
            output = slot_number(plan, position, index)
            slot, shape = call.expanded.outputs[output], list(info.shape)
            if slot.operand.role == "alias":
                return None
            if not (slot.optional and info.shape in _PLACEHOLDER_SHAPES):
                # The pattern gives this rank's sizes. The others are as on the first rank.
                sizes = zip(call.shape(slot, self.sizes), shape, strict=False)
                shape[: len(slot.dims)] = [first if own is None else own for own, first in sizes]
            reduce_op = next((p.reduce_op for p in plan.outputs[output] if p.reduce_op), "sum")
            return identity_like(model.new_empty(shape, dtype=info.dtype), reduce_op)

        assert plan.meta_result is not None  # or the plan would borrow
        results: list[object] = []
        for position, value in enumerate(plan.meta_result.returns):
            if call.signature.returns[position] == "tensors":
                results.append([make(position, index, item) for index, item in enumerate(value)])
            else:
                results.append(make(position, None, value))
        return results

    def _unify_optional_results(self, results: list[object], arguments: Arguments) -> None:
        """Make all ranks agree on which results are None, when some of them skip the kernel.

        A kernel may give None or a tensor for what it leaves out, and a rank that skips it cannot
        know which. So `alias(x)` is always a tensor, and a placeholder for `grad(x)` always None.
        """
        expanded, meta_result = self.plan.call.expanded, self.plan.meta_result
        for slot in expanded.outputs:
            if not slot.operand.source or slot.index is not None:
                continue
            if slot.source is None:  # the input `x` is absent
                info = meta_result.returns[slot.key] if meta_result else None
                if getattr(info, "shape", ()) in _PLACEHOLDER_SHAPES:
                    results[slot.key] = None
            elif slot.operand.role == "alias" and results[slot.key] is None:
                source = expanded.inputs[slot.source]
                results[slot.key] = get_item(arguments, source.key, source.index).clone()

    def describe_output(self, position: int, index: int | None, tensor: Tensor) -> Output:
        """Check a tensor that `run` returned against the pattern, and find its global shape."""
        call = self.plan.call
        output = slot_number(self.plan, position, index)
        slot, placements = call.expanded.outputs[output], self.plan.outputs[output]
        actual, expected = tensor.shape, call.shape(slot, self.sizes)
        if call.group_mesh_dims:
            expected = call.kernel_shape(slot, expected)
        is_traced = type(tensor) is not Tensor or tensor.is_meta  # its sizes may be symbolic
        if not (is_traced or self.received or self.borrowed_dims) and [*actual] == expected:
            shape = tuple(call.shape(slot, call.binding.sizes))
            return Output(tensor.contiguous(), placements, shape)

        extra_dims = len(actual) - len(expected)
        ndim_fits = extra_dims == 0 or (slot.has_more_dims and extra_dims > 0)
        if slot.optional and (
            _is_placeholder(tensor, expected, ndim_fits)
            or (self.empty_dims and self._is_placeholder_on_first_rank(slot, tensor))
        ):
            return Output(tensor, (REPLICATE,) * len(placements), tuple(tensor.shape))
        # Symbolic sizes are not compared, which would add guards.
        pairs = zip(actual, expected, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if differs or not ndim_fits:
            raise SpecError(
                f"{call.signature.name}: a shard of the output '{slot.name}' is "
                f"{list(tensor.shape)}, but '{slot.operand}' says {expected}. Correct the spec; "
                "npu_sharding.check finds such faults."
            )
        # A size that the pattern does not give is not split, so the local one is the global one.
        from_pattern = call.shape(slot, call.binding.sizes) + [None] * extra_dims
        sizes = zip(actual, from_pattern, strict=True)
        shape = tuple([local if known is None else known for local, known in sizes])

        dependencies = [tensor, *self.received]
        for dim in self.borrowed_dims:
            placement = placements[self.plan.splits[dim][0]]
            if placement.kind == "S":
                tensor = tensor.narrow(placement.dim, 0, 0).clone()
            elif placement.kind == "P":
                tensor = identity_like(tensor, placement.reduce_op)
        tensor = tensor.contiguous()
        if self.received:
            tensor = depending_on(tensor, dependencies)
        return Output(tensor, placements, shape)

    def _is_placeholder_on_first_rank(self, slot: Slot, tensor: Tensor) -> bool:
        """An empty shard of a 1-D output has a placeholder's shape, so the first rank decides."""
        plan = self.plan
        if tensor.ndim != 1 or slot.index is not None or plan.meta_result is None:
            return False
        first, expected = (
            plan.meta_result.returns[slot.key],
            plan.call.shape(slot, plan.local_sizes()),
        )
        return isinstance(first, TensorInfo) and _is_placeholder(first, expected, ndim_fits=True)


def slot_number(plan: Plan, position: int, index: int | None) -> int:
    """Return which of the pattern's outputs describes a return, or an item of a returned list."""
    numbers = plan.call.expanded.output_numbers
    for wanted in (index, None):
        if (position, wanted) in numbers:
            return numbers[position, wanted]
    raise SpecError(
        f"{plan.call.signature.name}: the pattern does not cover item {index} of return "
        f"{position}. Describe each item of the list, or all at once."
    )


def _is_placeholder(
    tensor: Tensor | TensorInfo, expected: Sequence[int | None], ndim_fits: bool
) -> bool:
    """Whether a tensor has a placeholder's shape, and the pattern expects another."""
    if tensor.ndim == 0:
        return not ndim_fits
    if not (tensor.ndim == 1 and guard_or_false(tensor.shape[0] == 0)):
        return False
    if not ndim_fits:
        return True
    may_be_empty = not expected or expected[0] is None or guard_or_false(expected[0] == 0)
    return not may_be_empty
