"""A plan: one rule for each mesh dim, the moves that it needs, and what they cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch

from .._notation.binding import expand_axes, guard_or_false, size_of
from .._notation.rules import REPLICATE, PlacementInfo, PlacementInfos, Rule
from .._notation.signature import Arguments, TensorInfo, call_by_name
from .call import GlobalCall, MetaResult
from .chunks import distinct_sizes, local_shape, nonempty_shards, ranges_of, shard_size
from .redistribution import (
    LINEAR_OPS,
    Redistribution,
    Repeat,
    Transfer,
    all_reduce_bytes,
    effective,
    redistribution_steps,
    step_bytes,
)

BORROWED = "a slice of "


class Plan:
    """`call` is what the rules apply to, and `given` the call as it was made. They differ only if
    the plan `repeats` slices of some inputs. The rules put the outputs in `outputs`, and the
    caller gets them in `final`."""

    idle_mesh_dims = 0  # on how many mesh dims it leaves ranks without work that they should have

    def __init__(self, call: GlobalCall, rules: Sequence[Rule]) -> None:
        self.call = self.original_call = call
        self.repeats: dict[int, Repeat] = {}  # by input
        self.rules = tuple(rules)
        self.inputs: tuple[PlacementInfos, ...] = tuple(
            zip(*(r.inputs for r in rules), strict=True)
        )
        self.outputs: tuple[PlacementInfos, ...] = tuple(
            zip(*(r.outputs for r in rules), strict=True)
        )
        self.final_outputs = self.outputs
        ways = zip(call.placements, self.inputs, call.inputs, strict=True)
        self.input_steps = [
            redistribution_steps(source, target, call.mesh, x.shape) for source, target, x in ways
        ]
        self.splits: dict[str, list[int]] = {}  # the mesh dims that split each dim
        self.split_factors: dict[tuple[str, int], int] = {}  # the split factor of each such cut
        self.runs_body = False
        for m, rule in enumerate(rules):
            for dim, split_factor in rule.splits if call.mesh[m] > 1 else ():
                self.splits.setdefault(dim, []).append(m)
                self.split_factors[dim, m] = split_factor
                self.runs_body |= rule.body

    def _cuts_of(self, dim: str, rank: Sequence[int] | None) -> list[tuple[int, int, int]]:
        return [
            (self.split_factors[dim, m], self.call.mesh[m], rank[m] if rank else 0)
            for m in self.splits.get(dim, ())
        ]

    def local_sizes(self, rank: Sequence[int] | None = None) -> dict[str, int]:
        """Return the size of each dim on a rank; by default on the first, which holds the most."""
        sizes = dict(self.call.binding.sizes)
        for dim in self.splits:
            for cut in self._cuts_of(dim, rank):
                sizes[dim] = shard_size(sizes[dim], *cut)
        return sizes

    def shard_sizes(self, dim: str) -> list[int]:
        return distinct_sizes(
            self.call.binding.sizes[dim], [c[:2] for c in self._cuts_of(dim, None)]
        )

    def ranges(self, dim: str, rank: Sequence[int]) -> list[tuple[int, int]]:
        splits = []
        for m in self.splits.get(dim, ()):
            placement = PlacementInfo(
                "S", split_factor=self.split_factors[dim, m], head_tail=self.rules[m].head_tail
            )
            splits.append((placement, self.call.mesh[m], rank[m]))
        return ranges_of(self.call.binding.sizes[dim], splits)

    @property
    def is_balanced(self) -> bool:
        """Whether an input came in head-tail order."""
        return any(
            placement.head_tail
            for placements in self.original_call.placements
            for placement in placements
        )

    def input_redistribution(self, i: int, target: PlacementInfos | None = None) -> Redistribution:
        """Return the way of an input to `target`, by default to where the rules want it."""
        shape, source = self.original_call.inputs[i].shape, self.original_call.placements[i]
        return Redistribution(
            shape, source, target or self.inputs[i], self.call.mesh, self.repeats.get(i)
        )

    def output_redistribution(
        self, n: int, shape: Sequence[int], placements: PlacementInfos
    ) -> Redistribution:
        """Return the way of an output to the caller. A placeholder lies elsewhere, and stays."""
        target = self.final_outputs[n] if placements == self.outputs[n] else placements
        return Redistribution(shape, placements, target, self.call.mesh)

    @cached_property
    def _rehearsed(self) -> MetaResult | str:
        return self.call.meta_runner.run_plan(self)

    @property
    def meta_result(self) -> MetaResult | None:
        return None if isinstance(self._rehearsed, str) else self._rehearsed

    @property
    def why_unmeasured(self) -> str:
        """Why `transfers` lacks what the body sends; empty if it lacks nothing."""
        if not self.runs_body or self.call.expanded.checked.all_reduces or self.meta_result:
            return ""
        return (
            f"its body does not run on meta tensors ({self._rehearsed}), so its bytes are not "
            "known before the call. Declare them with all_reduces="
        )

    @cached_property
    def empty_shard_actions(self) -> dict[str, str]:
        """For each dim that leaves a rank an empty shard, what that rank does.

        Many kernels refuse an empty tensor, and made-up values may be no valid input. So it will
        `skip` the kernel where its results are known, and else `borrow` a slice from the first
        rank. Only code that is written for it must `run` on the empty shard.
        """
        return {dim: self._when_empty(dim) for dim in self.splits if self.leaves_empty(dim)}

    def leaves_empty(self, dim: str) -> bool:
        return any(guard_or_false(size == 0) for size in self.shard_sizes(dim))

    def _when_empty(self, dim: str) -> str:
        call, m = self.call, self.splits[dim][0]
        body = call.form.body if self.runs_body else None
        if call.expanded.items or (body.empty if body else call.form.empty):
            return "run"
        slots = [*call.expanded.outputs, *call.expanded.inputs]
        is_needed = any(
            placements[m].kind == "R" and slot.operand.role not in ("unused", "alias")
            and (n < len(self.outputs) or call.signature.parameters[slot.key].mutated)
            for n, (slot, placements) in enumerate(
                zip(slots, self.outputs + self.inputs, strict=True)
            )
        )  # fmt: skip
        # Every rank runs a function, so that all of them notice what it must not do.
        known = None if is_needed or call.meta_runner.is_function else self.meta_result
        if known and not any(over in self.splits[dim] for over, _ in known.reduced):
            return "skip"
        return "run" if guard_or_false(call.binding.sizes[dim] == 0) else "borrow"

    @property
    def borrowed_dims(self) -> list[str]:
        return [dim for dim, way in self.empty_shard_actions.items() if way == "borrow"]

    @property
    def is_plain(self) -> bool:
        """Whether every rank just calls the op on its shards."""
        call = self.call
        resizes = call.expanded.sizes and call.size_arguments(self.local_sizes())
        return not (self.runs_body or call.form.kernel or resizes or self.empty_shard_actions)

    def mesh_dims(self, name: str) -> list[int]:
        """Return the mesh dims that split a dim, or any dim of a run."""
        return sorted(m for d in self.call.expanded.dims_of(name) for m in self.splits.get(d, ()))

    @property
    def transfers(self) -> list[Transfer]:
        return self.redistribution_transfers + self.body_transfers()

    @cached_property
    def redistribution_transfers(self) -> list[Transfer]:
        """The redistributions of the inputs, and of the outputs to their `final` places."""
        call, found = self.call, []
        for i, slot in enumerate(call.expanded.inputs):
            if self.input_steps[i] or i in self.repeats:
                found += self.input_redistribution(i).transfers(
                    slot.name, call.inputs[i].dtype.itemsize
                )
        for n, slot in enumerate(call.expanded.outputs):
            if self.final_outputs[n] != self.outputs[n]:
                move = self.output_redistribution(
                    n, call.shape(slot, call.binding.sizes), self.outputs[n]
                )
                found += move.transfers(slot.name, call.inputs[slot.source or 0].dtype.itemsize)
        return found

    def body_transfers(self) -> list[Transfer]:
        """What the ranks send after the redistributions: borrowed slices, then a body's sums."""
        call, mesh, found = self.call, self.call.mesh, []
        for dim in self.borrowed_dims:
            sizes = self.local_sizes() | {dim: 1}
            for i, slot in enumerate(call.expanded.inputs):
                if any(dim in factors for factors in call.binding.factors[i]):
                    size = math.prod(call.input_shape(i, sizes)) * call.inputs[i].dtype.itemsize
                    name = BORROWED + slot.name
                    found += [
                        Transfer(name, "all-gather", m, (mesh[m] - 1) * size)
                        for m in self.splits[dim]
                    ]
        reduced = self._reduced() if self.runs_body else ()
        return found + [
            Transfer("(body)", "all-reduce", m, all_reduce_bytes(n, mesh[m])) for m, n in reduced
        ]

    def _reduced(self) -> Iterator[tuple[int, int]]:
        expanded, sizes = self.call.expanded, self.local_sizes()
        if not expanded.checked.all_reduces and self.meta_result:
            yield from self.meta_result.reduced
        for name, axes in expanded.checked.all_reduces:
            dims, _ = expand_axes(axes, expanded.checked, expanded.runs)
            size = torch.float32.itemsize * math.prod(size_of(dim, sizes) or 0 for dim in dims)
            yield from ((m, size) for m in self.mesh_dims(name))

    @property
    def bytes(self) -> int:
        """What the busiest rank sends during the call."""
        return sum(transfer.bytes for transfer in self.transfers)

    @property
    def work_fraction(self) -> float:
        """The part of the whole call's work that the busiest rank does."""
        sizes, local = self.call.binding.sizes, self.local_sizes()
        dims = [dim for dim in self.splits if sizes[dim]]
        if self.call.expanded.items:  # each item is a call of its own
            held = (
                self.local_bytes(x, placements)
                for x, placements in zip(self.call.inputs, self.inputs, strict=True)
            )
            return sum(held) / max(sum(x.numel() * x.dtype.itemsize for x in self.call.inputs), 1)
        first = {rule.dim for rule in self.rules}
        return math.prod(local[dim] / sizes[dim] for dim in dims if dim in first)

    @property
    def working_ranks(self) -> int:
        """How many ranks have work of their own: no empty shard, and no copy of another's."""
        total = 1
        for dim in self.splits.keys() & {rule.dim for rule in self.rules}:
            splits = [cut[:2] for cut in self._cuts_of(dim, None)]
            total *= nonempty_shards(self.call.binding.sizes[dim], splits)
        return total

    def summary(self) -> str:
        sent = [f"{t.collective} of {t.tensor} on mesh dim {t.mesh_dim}" for t in self.transfers]
        rules = ", ".join(rule.name for rule in self.rules)
        return f"{rules}; {self.bytes} bytes" + (f" ({', '.join(sent)})" if sent else "")

    @property
    def deferred_bytes(self) -> int:
        """What the outputs will cost later: a reduction, or a gradient's way back to its input."""
        call, total = self.call, 0
        slots = call.expanded.outputs
        grads = [s.source for s in slots if s.operand.role == "grad" and s.source is not None]
        wanted = [i for i in grads if call.inputs[i].requires_grad] or grads
        for slot, infos, placements in zip(slots, call.outputs, self.final_outputs, strict=True):
            for info in infos if slot.operand.role != "alias" else ():
                if slot.source is None:
                    total += self._reduction_bytes(info, placements)
                elif slot.source in wanted:
                    home = tuple(
                        REPLICATE if p.kind == "P" else p for p in call.placements[slot.source]
                    )
                    for step in redistribution_steps(placements, home, call.mesh, info.shape):
                        total += step_bytes(step, info.shape, info.dtype.itemsize, call.mesh)
        return total

    def _reduction_bytes(self, info: TensorInfo, placements: PlacementInfos) -> int:
        ranks = math.prod(
            n for n, p in zip(self.call.mesh, placements, strict=True) if p.kind == "P"
        )
        return 0 if ranks == 1 else self.local_bytes(info, placements) * (ranks - 1) // ranks

    def local_bytes(self, info: TensorInfo, placements: PlacementInfos) -> int:
        return math.prod(local_shape(info.shape, placements, self.call.mesh)) * info.dtype.itemsize

    def why_invalid(self) -> str | None:
        """Return why these rules cannot run together, or None if they can."""
        call = self.call
        for slot, steps in zip(call.expanded.inputs, self.input_steps, strict=True):
            if steps and call.signature.parameters[slot.key].mutated:
                return f"the op writes to '{slot.name}', so that tensor is never redistributed"
        for i, m in call.fixed:
            if self.inputs[i][m] != call.placements[i][m]:
                name = call.expanded.inputs[i].name
                return f"a plain tensor could be the slice for this rank's shard of '{name}'"
        for slot, placements in zip(call.expanded.outputs, self.outputs, strict=True):
            ops = {
                placement.reduce_op
                for placement in effective(placements, call.mesh)
                if placement.reduce_op
            }
            if len(ops) > 1 and not ops <= set(LINEAR_OPS):
                return f"'{slot.name}' would be partial by {' and '.join(sorted(ops))} at once"
        for dim, splits in self.splits.items():
            if not self._splits_evenly_if_packed(dim):
                return (
                    f"'{dim}' leads a packed dim, and its size {call.binding.sizes[dim]} does not "
                    f"divide among {math.prod(call.mesh[m] for m in splits)} ranks"
                )
            if not self.splits.keys().isdisjoint(call.expanded.packed_with.get(dim, ())):
                return f"'{dim}' is packed with another dim that is split"
            if not self._is_an_inputs_order(dim):
                return f"no input has its strided shards of '{dim}' in that order"
        return self._refusal_by_condition() or self._refusal_by_body()

    def _splits_evenly_if_packed(self, dim: str) -> bool:
        if not self.call.binding.must_divide(dim):
            return True
        size = self.call.binding.sizes[dim]
        for split_factor, parts, _ in self._cuts_of(dim, None):
            if not guard_or_false(size % (parts * split_factor) == 0):
                return False
            size = size // parts
        return True

    def _is_an_inputs_order(self, dim: str) -> bool:
        """A split factor means something only beside the cuts that it came with."""
        call = self.call
        if dim not in call.expanded.split_factor_dims and all(
            self.split_factors[dim, m] == 1 for m in self.splits[dim]
        ):
            return True
        pairs = [
            [[p if p.dim == d else REPLICATE for p in effective(side, call.mesh)] for side in sides]
            for dims, *sides in zip(call.binding.factors, call.placements, self.inputs, strict=True)
            for d, factors in enumerate(dims)
            if dim in factors
        ]
        strided = [
            source == target for source, target in pairs if any(p.split_factor != 1 for p in target)
        ]
        return not strided or any(strided)

    def _refusal_by_body(self) -> str | None:
        where = self.runs_body and self.call.form.body and self.call.form.body.where
        used = {m for splits in self.splits.values() for m in splits}
        ranks = itertools.product(
            *(range(n if m in used else 1) for m, n in enumerate(self.call.mesh))
        )
        for rank in ranks if where else ():
            if where and not call_by_name(
                where, self.call.arguments, partial(self.ranges, rank=rank)
            ):
                return f"the body's condition refuses the shard of rank {list(rank)}"
        return None

    def _distinct_shards(self) -> Iterator[dict[str, int]]:
        """Yield the sizes of the split dims. A kernel sees an empty shard as one of length 1."""
        lengths = [[torch.sym_max(n, 1) for n in self.shard_sizes(dim)] for dim in self.splits]
        for shard in itertools.product(*lengths):
            yield dict(zip(self.splits, shard, strict=True))

    def shard_calls(self) -> Iterator[Arguments]:
        """Yield each distinct call that a rank makes, with a `TensorInfo` for each tensor."""
        for local in self._distinct_shards():
            yield self.call.shard_arguments(self.call.binding.sizes | local)

    def _refusal_by_condition(self) -> str | None:
        call = self.call
        if call.form.where is None or not self.splits:
            return None
        for local, arguments in zip(self._distinct_shards(), self.shard_calls(), strict=True):
            if not call_by_name(call.form.where, call.whole_for(call.form.where) | arguments):
                sizes = ", ".join(f"{dim} = {size}" for dim, size in local.items())
                return f"the spec's condition refuses a shard with {sizes}"
        return None
