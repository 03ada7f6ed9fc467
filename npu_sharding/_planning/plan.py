"""A plan: one rule for each mesh dim, the moves that it needs, and what they cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._notation.binding import expand_axes, size_of, surely
from .._notation.rules import REPLICATE, Places, Rule
from .._notation.signature import TensorInfo, call_by_name
from .call import GlobalCall
from .chunks import distinct_sizes, local_shape, shard_size
from .routes import all_reduce_bytes, effective, route, step_bytes


class Transfer(NamedTuple):
    """One collective of a plan."""

    tensor: str
    collective: str
    mesh_dim: int
    bytes: int


class Plan:
    def __init__(self, call: GlobalCall, rules: Sequence[Rule]) -> None:
        self.call = call
        self.rules = tuple(rules)
        self.inputs: tuple[Places, ...] = tuple(zip(*(r.inputs for r in rules), strict=True))
        self.outputs: tuple[Places, ...] = tuple(zip(*(r.outputs for r in rules), strict=True))
        pairs = zip(call.places, self.inputs, strict=True)
        self.routes = [route(source, target, call.mesh) for source, target in pairs]
        self.cuts: dict[str, list[int]] = {}  # the mesh dims that split each dim
        for m, rule in enumerate(rules):
            if rule.dim is not None and call.mesh[m] > 1:
                self.cuts.setdefault(rule.dim, []).append(m)
        self.runs_body = any(rules[cuts[0]].body for cuts in self.cuts.values())

    def local_sizes(self, rank: Sequence[int] | None = None) -> dict[str, int]:
        """Return the size of each dim on a rank; by default on the first, which holds the most."""
        sizes = dict(self.call.binding.sizes)
        for dim, cuts in self.cuts.items():
            for m in cuts:
                blocks, parts = self.rules[m].blocks, self.call.mesh[m]
                sizes[dim] = shard_size(sizes[dim], blocks, parts, rank[m] if rank else 0)
        return sizes

    def shard_sizes(self, dim: str) -> list[int]:
        cuts = [(self.rules[m].blocks, self.call.mesh[m]) for m in self.cuts[dim]]
        return distinct_sizes(self.call.binding.sizes[dim], cuts)

    def mesh_dims(self, name: str) -> list[int]:
        """Return the mesh dims that split a dim, or any dim of a run."""
        return sorted(m for d in self.call.expanded.dims_of(name) for m in self.cuts.get(d, ()))

    @property
    def transfers(self) -> list[Transfer]:
        call = self.call
        found = [
            Transfer(slot.name, step.kind, step.mesh_dim, size)
            for slot, info, steps in zip(
                call.expanded.inputs, call.inputs, self.routes, strict=True
            )
            for step in steps
            if step.communicates
            for size in [step_bytes(step, info.shape, info.dtype.itemsize, call.mesh)]
        ]
        return found + self.body_transfers()

    def body_transfers(self) -> list[Transfer]:
        if not self.runs_body:
            return []
        expanded, mesh, found = self.call.expanded, self.call.mesh, []
        sizes = self.local_sizes()
        for name, axes in expanded.checked.all_reduces:
            dims, _ = expand_axes(axes, expanded.checked, expanded.runs)
            size = torch.float32.itemsize * math.prod(size_of(dim, sizes) or 0 for dim in dims)
            for m in self.mesh_dims(name):
                found.append(Transfer("(body)", "all-reduce", m, all_reduce_bytes(size, mesh[m])))
        return found

    @property
    def bytes(self) -> int:
        """What the busiest rank sends during the call."""
        return sum(transfer.bytes for transfer in self.transfers)

    def summary(self) -> str:
        sent = [f"{t.collective} of {t.tensor} on mesh dim {t.mesh_dim}" for t in self.transfers]
        rules = ", ".join(rule.name for rule in self.rules)
        return f"{rules}; {self.bytes} bytes" + (f" ({', '.join(sent)})" if sent else "")

    @property
    def debt(self) -> int:
        """What the outputs will cost later: a reduction, or a gradient's way back to its input."""
        call, total = self.call, 0
        slots = call.expanded.outputs
        grads = [s.source for s in slots if s.operand.role == "grad" and s.source is not None]
        wanted = [i for i in grads if call.inputs[i].requires_grad] or grads
        for slot, infos, places in zip(slots, call.outputs, self.outputs, strict=True):
            for info in infos if slot.operand.role != "alias" else ():
                if slot.source is None:
                    total += self._reduction_bytes(info, places)
                elif slot.source in wanted:
                    home = tuple(
                        REPLICATE if p.kind == "P" else p for p in call.places[slot.source]
                    )
                    for step in route(places, home, call.mesh):
                        total += step_bytes(step, info.shape, info.dtype.itemsize, call.mesh)
        return total

    def _reduction_bytes(self, info: TensorInfo, places: Places) -> int:
        ranks = math.prod(n for n, p in zip(self.call.mesh, places, strict=True) if p.kind == "P")
        return 0 if ranks == 1 else self.held(info, places) * (ranks - 1) // ranks

    def held(self, info: TensorInfo, places: Places) -> int:
        return math.prod(local_shape(info.shape, places, self.call.mesh)) * info.dtype.itemsize

    def refusal(self) -> str | None:
        """Return why these rules cannot run together, or None if they can."""
        call = self.call
        for slot, steps in zip(call.expanded.inputs, self.routes, strict=True):
            if steps and call.signature.parameters[slot.key].mutated:
                return f"the op writes to '{slot.name}', so that tensor is never redistributed"
        for dim, cuts in self.cuts.items():
            if not self._splits_evenly_if_packed(dim):
                return (
                    f"'{dim}' leads a packed dim, and its size {call.binding.sizes[dim]} does not "
                    f"divide among {math.prod(call.mesh[m] for m in cuts)} ranks"
                )
            if any(self.rules[m].blocks > 1 for m in cuts) and not self._is_an_inputs_order(dim):
                return f"no input has its strided shards of '{dim}' in that order"
        return self._refusal_by_condition()

    def _splits_evenly_if_packed(self, dim: str) -> bool:
        if dim not in self.call.expanded.packed:
            return True
        size = self.call.binding.sizes[dim]
        for m in self.cuts[dim]:
            if not surely(size % (self.call.mesh[m] * self.rules[m].blocks) == 0):
                return False
            size = size // self.call.mesh[m]
        return True

    def _is_an_inputs_order(self, dim: str) -> bool:
        """A split factor means something only beside the cuts that it came with."""

        def cuts_of(places: Places, d: int) -> list[object]:
            return [p if p.dim == d else None for p in effective(places, self.call.mesh)]

        return any(
            dim in axes and cuts_of(source, axes.index(dim)) == cuts_of(target, axes.index(dim))
            for axes, source, target in zip(
                self.call.binding.axes, self.call.places, self.inputs, strict=True
            )
        )

    def _refusal_by_condition(self) -> str | None:
        call = self.call
        if call.form.where is None or not self.cuts:
            return None
        # A kernel sees an empty shard as one of length 1.
        lengths = [[torch.sym_max(n, 1) for n in self.shard_sizes(dim)] for dim in self.cuts]
        for shard in itertools.product(*lengths):
            local = dict(zip(self.cuts, shard, strict=True))
            if not call_by_name(call.form.where, call.shard_arguments(call.binding.sizes | local)):
                sizes = ", ".join(f"{dim} = {size}" for dim, size in local.items())
                return f"the spec's condition refuses a shard with {sizes}"
        return None
