"""One rank's part in a plan: run the kernel or the body on local tensors.

Real ranks and the simulated ranks of `check` both go through here.

A kernel never sees an empty shard, since many refuse one. It gets one slice of zeros instead.
What it makes of that is cut away, or zeroed if it is a term of a sum; an output that is the same
on all shards stays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import SpecError, suggest
from .._notation.binding import surely
from .._notation.rules import REPLICATE, Places
from .._notation.signature import Arguments, call_by_name, get, put
from .._planning.chunks import chunk
from .._planning.plan import Plan
from .collectives import Collectives

_NEUTRAL = {"sum": 0.0, "max": -torch.inf, "min": torch.inf}


class Output(NamedTuple):
    local: torch.Tensor
    places: Places
    shape: tuple[int, ...]


class RankRun:
    def __init__(self, plan: Plan, rank: Sequence[int], peers: Collectives) -> None:
        self.plan, self.rank, self.peers = plan, rank, peers
        self.sizes = plan.local_sizes(rank)
        self.empty = [dim for dim in plan.cuts if surely(self.sizes[dim] == 0)]
        self.sizes.update(dict.fromkeys(self.empty, 1))
        self.size_arguments = plan.call.size_arguments(self.sizes)

    def run(self, op: Callable[..., Any], arguments: Arguments) -> Any:
        """Call the op on local tensors. `arguments` is used up."""
        call = self.plan.call
        arguments.update(self.size_arguments)
        for i, slot in enumerate(call.expanded.inputs if self.empty else ()):
            if any(dim in call.binding.axes[i] for dim in self.empty):
                zeros = get(arguments, slot.key, slot.index).new_zeros(
                    call.input_shape(i, self.sizes)
                )
                put(arguments, slot.key, slot.index, zeros)
        if self.plan.runs_body and call.form.body:
            return call_by_name(call.form.body.run, call.signature.defaults | arguments, Part(self))
        if call.form.kernel:
            return call_by_name(call.form.kernel, call.signature.defaults | arguments)
        return op(**arguments)

    def settle(self, position: int, index: int | None, tensor: torch.Tensor) -> Output:
        """Hold a tensor that `run` returned against the pattern, and find its place and shape."""
        call = self.plan.call
        n = slot_number(self.plan, position, index)
        slot, places = call.expanded.outputs[n], self.plan.outputs[n]
        local, expected = tensor.shape, call.shape(slot, self.sizes)
        fits = len(local) == len(expected) or (slot.open and len(local) > len(expected))
        if slot.optional and _is_placeholder(tensor, expected, fits):
            return Output(tensor, (REPLICATE,) * len(places), tuple(tensor.shape))
        pairs = zip(local, expected, strict=False)
        if not fits or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            raise SpecError(
                f"{call.signature.name}: a shard of the output '{slot.name}' is "
                f"{list(tensor.shape)}, but '{slot.operand}' says {expected}. Correct the spec; "
                "npu_sharding.check finds such faults."
            )
        known = call.shape(slot, call.binding.sizes) + [None] * (len(local) - len(expected))
        shape = tuple([a if b is None else b for a, b in zip(local, known, strict=True)])
        for dim in self.empty:
            place = places[self.plan.cuts[dim][0]]
            if place.kind == "S":
                tensor = tensor.narrow(place.dim, 0, 0).clone()
            elif place.kind == "P":
                tensor = torch.zeros_like(tensor)
        return Output(tensor.contiguous(), places, shape)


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
    is_empty = tensor.ndim == 1 and surely(tensor.shape[0] == 0)
    return is_empty and not (
        fits and (not expected or expected[0] is None or surely(expected[0] == 0))
    )


class Part:
    """What a `Body` knows of its rank. Dims are named as in the pattern."""

    def __init__(self, run: RankRun) -> None:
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
        total = 1
        for name in self._dims(dim):
            total = total * self._plan.call.binding.sizes[name]
        return total

    def splits(self, dim: str) -> bool:
        return any(name in self._plan.cuts for name in self._dims(dim))

    def offset(self, dim: str) -> int:
        """Return the global index at which this rank's shard of one dim starts."""
        (name,) = self._dims(dim)
        offset, size = 0, self._plan.call.binding.sizes[name]
        for m in self._plan.cuts.get(name, ()) if name not in self._run.empty else ():
            start, size = chunk(size, self._plan.call.mesh[m], self._run.rank[m])
            offset = offset + start
        return offset

    def all_reduce(self, tensor: torch.Tensor, dim: str, op: str = "sum") -> torch.Tensor:
        """Reduce a floating tensor by 'sum', 'max' or 'min' over the ranks that split `dim`."""
        if op not in _NEUTRAL:
            raise SpecError(f"a body cannot all-reduce by '{op}'. {suggest(op, _NEUTRAL)}")
        if any(name in self._run.empty for name in self._dims(dim)):
            tensor = torch.full_like(tensor, _NEUTRAL[op])
        for m in self._plan.mesh_dims(dim):
            tensor = self._run.peers.all_reduce(tensor, op, m)
        return tensor
