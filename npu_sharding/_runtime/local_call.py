"""One rank's part in a plan: run the kernel or the body on local tensors.

Real ranks, the simulated ranks of `check` and the planner's rehearsals all go through here.
`Plan.empties` says what a rank with an empty shard does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import SpecError, suggest
from .._notation.binding import guard_or_false
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, TensorInfo, call_by_name, get_item, set_item
from .._planning.plan import Plan
from .anchor import depending_on
from .collectives import Collectives

_REDUCTIONS = ("sum", "max", "min")


class Output(NamedTuple):
    local: Tensor
    placements: PlacementInfos
    shape: tuple[int, ...]


class LocalCall:
    """`empty` lists the dims of which this rank's shard is empty, and `borrowed` those of them
    for which it runs on the first rank's first slice. What it makes of that is dropped, but for an
    output that is the same on all shards."""

    def __init__(
        self,
        plan: Plan,
        rank: Sequence[int],
        peers: Collectives,
        empty_shard_actions: dict[str, str] | None = None,
    ) -> None:
        self.plan, self.rank, self.peers = plan, rank, peers
        self.sizes = plan.local_sizes(rank)
        self._empties = ways = (
            plan.empty_shard_actions if empty_shard_actions is None else empty_shard_actions
        )
        self.empty = [dim for dim in ways if guard_or_false(self.sizes[dim] == 0)]
        self._skips = any(ways[dim] == "skip" for dim in self.empty)
        self.borrowed = [dim for dim in self.empty if ways[dim] == "borrow" and not self._skips]
        self.sizes.update(dict.fromkeys(self.borrowed, 1))
        self.size_arguments = plan.call.size_arguments(self.sizes)
        #: What collectives gave this rank, and its results may not depend on. See `anchored`.
        self.received: list[Tensor] = []

    def run(self, op: Callable[..., Any], arguments: Arguments) -> Any:
        """Call the op on local tensors. `arguments` is used up."""
        self.localize(arguments)
        if "skip" not in self._empties.values():
            return self.call(op, arguments)
        result = self._without_kernel(arguments) if self._skips else self.call(op, dict(arguments))
        results = list(self.plan.call.signature.as_tuple(result))
        return self._alike_on_all_ranks(results, arguments)

    def localize(self, arguments: Arguments) -> None:
        """Put this rank's sizes among the arguments, and a borrowed slice for an empty shard."""
        arguments.update(self.size_arguments)
        if self.empty:
            slots = self.plan.call.expanded.inputs
            self.received += [get_item(arguments, slot.key, slot.index) for slot in slots]
        for dim in (dim for dim, way in self._empties.items() if way == "borrow"):
            self._borrow(dim, arguments)

    @property
    def function(self) -> Callable[..., Any] | None:
        """What this rank calls in place of the op, if anything."""
        form = self.plan.call.form
        if self.plan.runs_body and form.body:
            return form.body.run
        return (form.empty if self.empty else None) or form.kernel

    def _alike_on_all_ranks(self, results: list[Any], arguments: Arguments) -> Any:
        """A kernel may give None or a tensor for what it leaves out, and a rank that skips it
        cannot know which. So an alias is always there, and a placeholder never."""
        expanded = self.plan.call.expanded
        for slot in (
            slot for slot in expanded.outputs if slot.operand.source and slot.index is None
        ):
            if slot.source is None:
                shape = getattr(
                    self.plan.meta_result and self.plan.meta_result.returns[slot.key], "shape", ()
                )
                results[slot.key] = None if shape in ((), (0,)) else results[slot.key]
            elif slot.operand.role == "alias" and results[slot.key] is None:
                source = expanded.inputs[slot.source]
                results[slot.key] = get_item(arguments, source.key, source.index).clone()
        return self.plan.call.signature.as_result(results)

    def call(self, op: Callable[..., Any], arguments: Arguments) -> Any:
        """Call the op, or what takes its place, on arguments that `localize` has seen."""
        call = self.plan.call
        if (function := self.function) is None:
            return op(**arguments)
        known = call.whole_for(function) | call.signature.defaults | arguments
        part = [Part(self)] if self.plan.runs_body else []
        return call_by_name(function, known, *part)

    def _borrow(self, dim: str, arguments: Arguments) -> None:
        call = self.plan.call
        for i, slot in enumerate(call.expanded.inputs):
            for d in (d for d, factors in enumerate(call.binding.factors[i]) if dim in factors):
                own = get_item(arguments, slot.key, slot.index)
                first = own.detach().narrow(d, 0, 0 if dim in self.empty else 1)
                if dim in self.empty:
                    first = first.new_zeros((*own.shape[:d], 1, *own.shape[d + 1 :]))
                for m in () if guard_or_false(first.numel() == 0) else self.plan.splits[dim]:
                    first = self.peers.all_gather(first, m)[0]
                self.received.append(first)
                if dim in self.borrowed:  # joined to its own shard, so that gradients reach that
                    set_item(arguments, slot.key, slot.index, torch.cat((own, first), d))

    def _without_kernel(self, arguments: Arguments) -> Any:
        """Make the results of an empty shard: empty too, or terms that change nothing."""
        plan, call = self.plan, self.plan.call
        tensors = [get_item(arguments, slot.key, slot.index) for slot in call.expanded.inputs]

        def make(position: int, index: int | None, info: Any) -> Any:
            if not isinstance(info, TensorInfo):
                return info
            n = slot_number(plan, position, index)
            slot, shape = call.expanded.outputs[n], list(info.shape)
            if slot.operand.role == "alias":
                return None
            if not (slot.optional and info.shape in ((), (0,))):  # else a placeholder
                sizes = zip(call.shape(slot, self.sizes), shape, strict=False)
                shape[: len(slot.dims)] = [found if said is None else said for said, found in sizes]
            blank = tensors[0].new_empty(shape, dtype=info.dtype)
            return _neutral(
                blank, next((p.reduce_op for p in plan.outputs[n] if p.reduce_op), "sum")
            )

        assert plan.meta_result is not None  # or the plan would borrow
        return call.signature.as_result(
            [
                [make(n, i, item) for i, item in enumerate(value)]
                if kind == "tensors"
                else make(n, None, value)
                for n, (kind, value) in enumerate(
                    zip(call.signature.returns, plan.meta_result.returns, strict=True)
                )
            ]
        )

    def describe_output(self, position: int, index: int | None, tensor: Tensor) -> Output:
        """Hold a tensor that `run` returned against the pattern, and find its place and shape."""
        call = self.plan.call
        n = slot_number(self.plan, position, index)
        slot, placements = call.expanded.outputs[n], self.plan.outputs[n]
        local, expected = tensor.shape, call.shape(slot, self.sizes)
        fits = len(local) == len(expected) or (slot.open and len(local) > len(expected))
        if slot.optional and _is_placeholder(tensor, expected, fits):
            return Output(tensor, (REPLICATE,) * len(placements), tuple(tensor.shape))
        pairs = zip(local, expected, strict=False)
        if not fits or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            raise SpecError(
                f"{call.signature.name}: a shard of the output '{slot.name}' is "
                f"{list(tensor.shape)}, but '{slot.operand}' says {expected}. Correct the spec; "
                "npu_sharding.check finds such faults."
            )
        known = call.shape(slot, call.binding.sizes) + [None] * (len(local) - len(expected))
        shape = tuple([a if b is None else b for a, b in zip(local, known, strict=True)])
        needs = [tensor, *self.received]
        for dim in self.borrowed:
            placement = placements[self.plan.splits[dim][0]]
            if placement.kind == "S":
                tensor = tensor.narrow(placement.dim, 0, 0).clone()
            elif placement.kind == "P":
                tensor = _neutral(tensor, placement.reduce_op)
        tensor = tensor.contiguous()
        return Output(depending_on(tensor, needs) if self.received else tensor, placements, shape)


def _neutral(tensor: Tensor, op: str) -> Tensor:
    """Return the term that leaves a reduction as it is. It stays in the tensor's autograd graph."""
    value: float = 0
    if op in ("max", "min") and tensor.dtype == torch.bool:
        value = op == "min"
    elif op in ("max", "min"):
        limits = None if tensor.is_floating_point() else torch.iinfo(tensor.dtype)
        value = (
            (-math.inf, math.inf)[op == "min"]
            if limits is None
            else (limits.min, limits.max)[op == "min"]
        )
    return tensor.clone().fill_(value)


def slot_number(plan: Plan, position: int, index: int | None) -> int:
    slots = plan.call.expanded.outputs
    for wanted in (index, None):
        for n, slot in enumerate(slots):
            if slot.key == position and slot.index == wanted:
                return n
    raise SpecError(
        f"{plan.call.signature.name}: the pattern does not cover item {index} of return "
        f"{position}. Describe each item of the list, or all at once."
    )


def _is_placeholder(tensor: torch.Tensor, expected: Sequence[Any], fits: bool) -> bool:
    """Kernels return a 0-dim or an empty tensor for an output that they leave out."""
    if tensor.ndim == 0:
        return not fits
    is_empty = tensor.ndim == 1 and guard_or_false(tensor.shape[0] == 0)
    return is_empty and not (
        fits and (not expected or expected[0] is None or guard_or_false(expected[0] == 0))
    )


class Part:
    """What a `Body` knows of its rank. Dims are named as in the pattern."""

    def __init__(self, run: LocalCall) -> None:
        self._run, self._plan = run, run.plan

    def _dims(self, name: str) -> list[str]:
        call = self._plan.call
        dims = call.expanded.dims_of(name)
        if any(dim not in call.binding.sizes for dim in dims):
            hint = suggest(name, call.binding.sizes)
            raise SpecError(f"{call.signature.name}: the body asks for the dim '{name}'. {hint}")
        return dims

    def size(self, dim: str) -> int:
        """Return a dim's global size; for a run, the product of its sizes."""
        return math.prod(self._plan.call.binding.sizes[name] for name in self._dims(dim))

    def splits(self, dim: str) -> bool:
        return any(name in self._plan.splits for name in self._dims(dim))

    def ranks(self, dim: str) -> int:
        """Return among how many ranks a dim is split."""
        return math.prod(self._plan.call.mesh[m] for m in self._plan.mesh_dims(dim))

    def runs(self, dim: str) -> list[tuple[int, int]]:
        """The same as `ranges`."""
        return self.ranges(dim)

    def ranges(self, dim: str) -> list[tuple[int, int]]:
        """Return the global start and the length of each stretch of a dim that this rank holds.

        There is just one, unless the shard is strided.
        """
        names = self._dims(dim)
        if len(names) != 1:
            raise SpecError(
                f"{self._plan.call.signature.name}: '*{dim}' is {len(names)} dims here, so it has "
                f"no one offset. Ask for one of them, as in '{dim}[0]'."
            )
        return (
            [(0, 1)]
            if names[0] in self._run.borrowed
            else self._plan.ranges(names[0], self._run.rank)
        )

    def offset(self, dim: str) -> int:
        """Return the global index at which this rank's shard of one dim starts."""
        return next((start for start, _ in self.ranges(dim)), self.size(dim))

    def all_reduce(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        """Reduce a tensor by 'sum', 'max' or 'min' over the ranks that split `dim`."""
        if op not in _REDUCTIONS:
            raise SpecError(f"a body cannot all-reduce by '{op}'. {suggest(op, _REDUCTIONS)}")
        if any(name in self._run.borrowed for name in self._dims(dim)):
            tensor = _neutral(tensor, op)
        for m in self._plan.mesh_dims(dim):
            tensor = self._run.peers.all_reduce(tensor, op, m)
        return tensor
