"""A plan: one rule for each mesh dim, the redistributions that it needs, and what they cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

import torch

from .._errors import ShardingError
from .._notation.expansion import expand_axes, expand_blocks, size_of
from .._notation.rules import REPLICATE, PlacementInfo, PlacementInfos, Rule
from .._notation.signature import (
    Arguments,
    TensorInfo,
    call_by_name,
    is_8_bit_float,
    with_arguments,
)
from .._notation.sizes import ceil_div, guard_or_false
from . import fused
from .call import TAKES_GROUP, GlobalCall, MetaResult
from .chunks import (
    MeshShape,
    Range,
    chunk,
    distinct_sizes,
    local_shape,
    nonempty_shards,
    ranges_of,
    shard_size,
    starts_at_blocks,
)
from .neighbours import ShardOrder
from .redistribution import (
    BODY,
    Redistribution,
    Repeat,
    Step,
    Transfer,
    all_reduce_bytes,
    conflicting_reduce_ops,
    effective,
    redistribution_steps,
    step_bytes,
)

#: How the name of a `Transfer` starts when it lends a slice to a rank with an empty shard.
BORROWED = "a slice of "

#: What a rank with an empty shard does. Many kernels refuse an empty tensor, and made-up values
#: may be no valid input.
#:   skip: it calls no kernel, since its results are known to be empty or a reduction's identity.
#:   borrow: it calls the kernel on one real slice, which the first rank sends it.
#:   run: it runs on the empty shard. Only code that is written for that is asked to.
EmptyShardAction = Literal["skip", "borrow", "run"]
PlanMaker = Callable[[Sequence[Rule]], "Plan"]


class _JoinedRules(NamedTuple):
    """The attributes of a `Plan` that hold for any sizes. Plans share them, and change none."""

    inputs: tuple[PlacementInfos, ...]
    outputs: tuple[PlacementInfos, ...]
    splits: dict[str, list[int]]
    split_factors: dict[tuple[str, int], int]
    runs_body: bool


@lru_cache(maxsize=256)
def _join(rules: tuple[Rule, ...], mesh: MeshShape) -> _JoinedRules:
    inputs = tuple(zip(*[rule.inputs for rule in rules], strict=True))
    outputs = tuple(zip(*[rule.outputs for rule in rules], strict=True))
    splits: dict[str, list[int]] = {}
    split_factors, runs_body = {}, False
    for mesh_dim, rule in enumerate(rules):
        if mesh[mesh_dim] == 1:
            continue
        for dim, split_factor in rule.splits:
            splits.setdefault(dim, []).append(mesh_dim)
            split_factors[dim, mesh_dim] = split_factor
            runs_body |= rule.body
    return _JoinedRules(inputs, outputs, splits, split_factors, runs_body)


class Plan:
    """One rule for each mesh dim, applied to a call.

    Attributes:
        call: the call that the rules apply to.
        original_call: the call as it was made. It differs only if the plan has `repeats`.
        repeats: for some inputs, how their slices are repeated.
        inputs: for each input, the placements that the rules need.
        input_steps: for each input, the steps that take it there.
        outputs: for each output, the placements that the rules leave it in.
        splits: for each named dim that is split, the mesh dims of 2 ranks or more that split it.
        split_factors: the split factor for each such pair of a dim and a mesh dim.
        idle_mesh_dims: on how many mesh dims a rank lacks work. Only `ContextPlan` counts them.
    """

    idle_mesh_dims = 0

    def __init__(self, call: GlobalCall, rules: Sequence[Rule]) -> None:
        self.call = self.original_call = call
        self.repeats: dict[int, Repeat] = {}
        self.rules = tuple(rules)
        joined = _join(self.rules, call.mesh)
        self.inputs, self.outputs, self.splits, self.split_factors, self.runs_body = joined
        self.input_steps: list[Sequence[Step]] = [()] * len(self.inputs)
        if self.inputs != call.placements:
            for i, (source, target) in enumerate(zip(call.placements, self.inputs, strict=True)):
                if source != target:
                    shape = call.inputs[i].shape
                    self.input_steps[i] = redistribution_steps(source, target, call.mesh, shape)
        self._shard_orders: dict[str, ShardOrder] = {}

    @property
    def final_outputs(self) -> tuple[PlacementInfos, ...]:
        """For each output, the placements that the caller gets it in."""
        return self.outputs

    # What each rank holds

    def _splits_of(self, dim: str) -> list[tuple[int, int]]:
        """Return the split factor and the number of ranks of each mesh dim that splits `dim`."""
        return [
            (self.split_factors[dim, mesh_dim], self.call.mesh[mesh_dim])
            for mesh_dim in self.splits.get(dim, ())
        ]

    def local_sizes(self, coordinate: Sequence[int] | None = None) -> dict[str, int]:
        """Return the size of each dim on a rank; by default on the first, which holds the most."""
        sizes = dict(self.call.binding.sizes)
        for (dim, mesh_dim), split_factor in self.split_factors.items():
            rank = coordinate[mesh_dim] if coordinate else 0
            sizes[dim] = shard_size(sizes[dim], split_factor, self.call.mesh[mesh_dim], rank)
        return sizes

    def shard_sizes(self, dim: str) -> list[int]:
        """Return each size that `dim` has on some rank."""
        return distinct_sizes(self.call.binding.sizes[dim], self._splits_of(dim))

    def has_empty_shard(self, dim: str) -> bool:
        size, mesh_dims = self.call.binding.sizes[dim], self.splits.get(dim, ())
        if type(size) is int and len(mesh_dims) == 1 and self.split_factors[dim, mesh_dims[0]] == 1:
            ranks = self.call.mesh[mesh_dims[0]]
            return ceil_div(size, ranks) * (ranks - 1) >= size
        return any(guard_or_false(size == 0) for size in self.shard_sizes(dim))

    def ranges(self, dim: str, coordinate: Sequence[int]) -> list[Range]:
        """Return the global ranges of `dim` that a rank holds."""
        size, mesh_dims = self.call.binding.sizes[dim], self.splits.get(dim, ())
        if len(mesh_dims) == 1:  # a body's `where=` asks this for each of thousands of ranks
            (mesh_dim,) = mesh_dims
            if self.split_factors[dim, mesh_dim] == 1 and not self.rules[mesh_dim].head_tail:
                return [chunk(size, self.call.mesh[mesh_dim], coordinate[mesh_dim])]
        splits = []
        for mesh_dim in mesh_dims:
            placement = PlacementInfo(
                "S",
                split_factor=self.split_factors[dim, mesh_dim],
                head_tail=self.rules[mesh_dim].head_tail,
            )
            splits.append((placement, self.call.mesh[mesh_dim], coordinate[mesh_dim]))
        return ranges_of(size, splits)

    def mesh_dims(self, name: str) -> list[int]:
        """Return the mesh dims that split a dim, or any dim of a run."""
        dims = self.call.expanded.dims_of(name)
        return sorted(mesh_dim for dim in dims for mesh_dim in self.splits.get(dim, ()))

    def shard_order(self, name: str) -> ShardOrder:
        """Return the ranks that split a dim, or any dim of a run."""
        if name not in self._shard_orders:
            self._shard_orders[name] = ShardOrder.of(self, name)
        return self._shard_orders[name]

    def local_bytes(self, info: TensorInfo, placements: PlacementInfos) -> int:
        """Return the size of the first rank's local tensor."""
        return math.prod(local_shape(info.shape, placements, self.call.mesh)) * info.dtype.itemsize

    def _distinct_shards(self) -> Iterator[dict[str, int]]:
        """Yield the sizes of the split dims. A kernel sees an empty shard as a borrowed slice."""
        lengths = []
        for dim in self.splits:
            block = self.call.expanded.block_of(dim)
            sizes = self.shard_sizes(dim)
            lengths.append(
                [block if guard_or_false(n == 0) else torch.sym_max(n, 1) for n in sizes]
            )
        for shard in itertools.product(*lengths):
            yield dict(zip(self.splits, shard, strict=True))

    def shard_calls(self) -> Iterator[Arguments]:
        """Yield each distinct call that a rank makes, with a `TensorInfo` for each tensor."""
        for sizes in self._distinct_shards():
            yield self.call.shard_arguments(self.call.binding.sizes | sizes)

    # What each rank does

    @cached_property
    def is_balanced(self) -> bool:
        """Whether an input came in head-tail order."""
        return any(p.head_tail for placements in self.original_call.placements for p in placements)

    @property
    def only_calls_kernel(self) -> bool:
        """Whether every rank calls the op, or its `kernel=`, on its own shards."""
        changes_inputs = any(rule.first_rank_only for rule in self.rules)
        return not (changes_inputs or self.runs_body or self.empty_shard_actions)

    def input_redistribution(self, i: int, target: PlacementInfos | None = None) -> Redistribution:
        """Return how input `i` gets to `target`; by default, to where the rules need it."""
        call = self.original_call
        shape, source = call.inputs[i].shape, call.placements[i]
        return Redistribution(
            shape, source, target or self.inputs[i], call.mesh, self.repeats.get(i)
        )

    def output_redistribution(
        self, output: int, shape: Sequence[int], placements: PlacementInfos
    ) -> Redistribution:
        """Return how an output gets to its final placements.

        One that is not where the rules put it is a placeholder, and stays as it is.
        """
        target = self.final_outputs[output] if placements == self.outputs[output] else placements
        return Redistribution(shape, placements, target, self.call.mesh)

    @cached_property
    def _meta_result_or_error(self) -> MetaResult | str:
        return self.call.meta_runner.run_plan(self)

    @property
    def meta_result(self) -> MetaResult | None:
        """What the first rank's part gives on meta tensors; None if it does not run on them."""
        result = self._meta_result_or_error
        return None if isinstance(result, str) else result

    @property
    def refusal(self) -> str:
        """What the spec's own code says if it raises `ShardingError` on meta tensors."""
        result = self._meta_result_or_error
        kind, _, message = result.partition(": ") if isinstance(result, str) else ("", "", "")
        prefix = f"{self.call.signature.name}: "
        return message.removeprefix(prefix).rstrip(".") if kind == ShardingError.__name__ else ""

    @cached_property
    def empty_shard_actions(self) -> dict[str, EmptyShardAction]:
        """For each dim that leaves a rank an empty shard, what that rank does."""
        actions = {}
        for dim in self.splits:
            if self.has_empty_shard(dim):
                actions[dim] = self._empty_shard_action(dim)
        return actions

    def _empty_shard_action(self, dim: str) -> EmptyShardAction:
        call = self.call
        body = call.form.body if self.runs_body else None
        if call.expanded.items or (body.empty if body else call.form.empty):
            return "run"
        # Every rank runs a `sharded` function, so that all of them raise if it breaks a rule.
        may_skip = not (
            self._writes_replicated(self.splits[dim][0]) or call.meta_runner.is_function
        )
        result = self.meta_result if may_skip else None
        if result and not any(t.mesh_dim in self.splits[dim] for t in result.transfers):
            return "skip"
        return "run" if guard_or_false(call.binding.sizes[dim] == 0) else "borrow"

    def _writes_replicated(self, mesh_dim: int) -> bool:
        """Whether an output or a mutated input is replicated, so that each rank must compute it."""
        call = self.call
        written = list(zip(call.expanded.outputs, self.outputs, strict=True))
        for slot, placements in zip(call.expanded.inputs, self.inputs, strict=True):
            if call.signature.parameters[slot.key].mutated:
                written.append((slot, placements))
        return any(
            placements[mesh_dim].kind == "R" and slot.operand.role not in ("unused", "alias")
            for slot, placements in written
        )

    @property
    def borrowed_dims(self) -> list[str]:
        return [dim for dim, action in self.empty_shard_actions.items() if action == "borrow"]

    # What it costs

    @property
    def transfers(self) -> list[Transfer]:
        return self.redistribution_transfers + self.body_transfers()

    @cached_property
    def redistribution_transfers(self) -> list[Transfer]:
        """The collectives that redistribute the inputs, and the outputs to `final_outputs`."""
        call, transfers = self.call, []
        for i, slot in enumerate(call.expanded.inputs):
            if self.input_steps[i] or i in self.repeats:
                itemsize = call.inputs[i].dtype.itemsize
                transfers += self.input_redistribution(i).transfers(slot.name, itemsize)
        for output, final in enumerate(self.final_outputs):
            if final != self.outputs[output]:
                slot = call.expanded.outputs[output]
                shape = call.shape(slot, call.binding.sizes)
                redistribution = self.output_redistribution(output, shape, self.outputs[output])
                itemsize = call.inputs[slot.source or 0].dtype.itemsize
                transfers += redistribution.transfers(slot.name, itemsize)
        return transfers

    @cached_property
    def redistribution_bytes(self) -> int:
        return sum(transfer.bytes for transfer in self.redistribution_transfers)

    @property
    def body_bytes(self) -> int:
        """What counts of a body in the choice of a plan.

        Borrowed slices are left out, so that an empty shard does not change the choice.
        """
        return sum(transfer.bytes for transfer in self._own_transfers()) if self.runs_body else 0

    def most_body_bytes(self) -> int | None:
        """Return `body_bytes` for the call with each size rounded up to a power of 2, if known.

        A body sends no more for smaller tensors. So one run of it on meta tensors serves all the
        shapes up to that one, and every rank gets the same bound, whichever it has seen before.
        """
        if (larger := self.call.rounded_up) is None:
            return None
        plan = Plan(larger, self.rules)
        return plan.body_bytes if plan.meta_result else None

    def body_transfers(self) -> list[Transfer]:
        """What the ranks send after the redistributions: borrowed slices, and the collectives of
        the body or of the kernel itself."""
        call = self.call
        transfers = fused.transfers(self) if call.group_mesh_dims else []
        for dim in self.borrowed_dims:
            sizes = self.local_sizes() | {dim: call.expanded.block_of(dim)}
            for i, slot in enumerate(call.expanded.inputs):
                if not any(dim in factors for factors in call.binding.factors[i]):
                    continue
                size = math.prod(call.input_shape(i, sizes)) * call.inputs[i].dtype.itemsize
                for mesh_dim in self.splits[dim]:
                    sent = (call.mesh[mesh_dim] - 1) * size
                    transfers.append(Transfer(BORROWED + slot.name, "all-gather", mesh_dim, sent))
        return transfers + self._own_transfers() if self.runs_body else transfers

    def _own_transfers(self) -> list[Transfer]:
        measured = self.meta_result.transfers if self.meta_result else ()
        undeclared = [transfer for transfer in measured if not self._is_declared(transfer)]
        return [*self._declared_all_reduces(), *undeclared]

    def _is_declared(self, transfer: Transfer) -> bool:
        """A body's `all_reduces=` stands for all of its all-reduces."""
        return transfer.collective == "all-reduce" and bool(self.call.expanded.checked.all_reduces)

    def counts(self, transfer: Transfer) -> bool:
        """Whether `transfers` has the bytes of a collective that the body makes."""
        return self.meta_result is not None or self._is_declared(transfer)

    def _declared_all_reduces(self) -> Iterator[Transfer]:
        expanded, sizes = self.call.expanded, self.local_sizes()
        for name, axes in expanded.checked.all_reduces:
            dims, _ = expand_axes(axes, expanded.checked, expanded.runs)
            blocks = expand_blocks(axes, expanded.checked, expanded.runs, expanded.values)
            shape = [
                size_of(dim, sizes, block) or 0 for dim, block in zip(dims, blocks, strict=True)
            ]
            size = torch.float32.itemsize * math.prod(shape)
            for mesh_dim in self.mesh_dims(name):
                sent = all_reduce_bytes(size, self.call.mesh[mesh_dim])
                yield Transfer(BODY, "all-reduce", mesh_dim, sent)

    @property
    def why_unmeasured(self) -> str:
        """Why `transfers` lacks what the body sends; empty if it lacks nothing."""
        if not self.runs_body or self.call.expanded.checked.all_reduces or self.meta_result:
            return ""
        return (
            f"its body does not run on meta tensors ({self._meta_result_or_error}), so its bytes "
            "are not known before the call. Declare them with all_reduces="
        )

    @property
    def bytes(self) -> int:
        """What the busiest rank sends during the call."""
        return sum(transfer.bytes for transfer in self.transfers)

    @property
    def deferred_bytes(self) -> int:
        """What the outputs will cost after the call.

        A partial output must be reduced, and a gradient must get back to its input's shards.
        """
        call, total = self.call, 0
        slots = call.expanded.outputs
        with_gradient = [
            s.source for s in slots if s.operand.role == "grad" and s.source is not None
        ]
        # A gradient that autograd will drop costs nothing. If no input requires one, all count.
        needed = [i for i in with_gradient if call.inputs[i].requires_grad] or with_gradient
        for slot, infos, placements in zip(slots, call.outputs, self.final_outputs, strict=True):
            if slot.operand.role == "alias":
                continue
            for info in infos:
                if slot.source is None:
                    total += self._reduce_scatter_bytes(info, placements)
                elif slot.source in needed:
                    total += self._gradient_bytes(info, placements, slot.source)
        return total

    def _reduce_scatter_bytes(self, info: TensorInfo, placements: PlacementInfos) -> int:
        pairs = zip(self.call.mesh, placements, strict=True)
        ranks = math.prod(size for size, placement in pairs if placement.kind == "P")
        return 0 if ranks == 1 else self.local_bytes(info, placements) * (ranks - 1) // ranks

    def _gradient_bytes(self, info: TensorInfo, placements: PlacementInfos, i: int) -> int:
        mesh = self.call.mesh
        target = tuple(REPLICATE if p.kind == "P" else p for p in self.call.placements[i])
        steps = redistribution_steps(placements, target, mesh, info.shape)
        return sum(step_bytes(step, info.shape, info.dtype.itemsize, mesh) for step in steps)

    @property
    def work_fraction(self) -> float:
        """The part of the whole call's work that the busiest rank does."""
        call = self.call
        if call.expanded.items:  # each item is a call of its own, so go by the inputs' bytes
            local = sum(map(self.local_bytes, call.inputs, self.inputs))
            return local / max(sum(x.numel() * x.dtype.itemsize for x in call.inputs), 1)
        sizes, local_sizes = call.binding.sizes, self.local_sizes()
        return math.prod(local_sizes[dim] / sizes[dim] for dim in self._work_dims() if sizes[dim])

    @property
    def working_ranks(self) -> int:
        """How many ranks have work of their own: no empty shard, and no copy of another's."""
        sizes = self.call.binding.sizes
        return math.prod(
            nonempty_shards(sizes[dim], self._splits_of(dim)) for dim in self._work_dims()
        )

    def _work_dims(self) -> list[str]:
        """Return the split dims that divide the work. Of `s+t`, only the first counts."""
        first_dims = {rule.dim for rule in self.rules}
        return [dim for dim in self.splits if dim in first_dims]

    def summary(self) -> str:
        sent = [f"{t.collective} of {t.tensor} on mesh dim {t.mesh_dim}" for t in self.transfers]
        text = f"{', '.join(rule.name for rule in self.rules)}; {self.bytes} bytes"
        return f"{text} ({', '.join(sent)})" if sent else text

    # Whether it is valid

    @property
    def is_plain_split(self) -> bool:
        """Whether the inputs fit rules that hold at any size. Such a plan is valid, and free."""
        call, expanded = self.call, self.call.expanded
        if self.inputs != call.placements or call.form.where or call.is_quantised:
            return False
        for rule in self.rules:
            if not rule.is_plain_split:
                return False
        return not (expanded.packed_with or expanded.checked.blocks or expanded.checked.collective)

    def why_invalid(self) -> str | None:
        """Return why these rules cannot run together, or None if they can."""
        call = self.call
        for slot, steps in zip(call.expanded.inputs, self.input_steps, strict=True):
            if steps and call.signature.parameters[slot.key].mutated:
                return f"the op writes to '{slot.name}', so that tensor is never redistributed"
        for i, mesh_dim in call.fixed:
            if self.inputs[i][mesh_dim] != call.placements[i][mesh_dim]:
                name = call.expanded.inputs[i].name
                return f"a plain tensor could be the slice for this rank's shard of '{name}'"
        for slot, placements in zip(call.expanded.outputs, self.outputs, strict=True):
            if len(placements) > 1 and (
                reduce_ops := conflicting_reduce_ops(placements, call.mesh)
            ):
                return f"'{slot.name}' would be partial by {' and '.join(reduce_ops)} at once"
        for dim, mesh_dims in self.splits.items():
            is_packed = dim in call.expanded.packed_with
            if is_packed and call.binding.must_divide(dim) and not self._splits_evenly(dim):
                ranks = math.prod(call.mesh[mesh_dim] for mesh_dim in mesh_dims)
                return (
                    f"'{dim}' leads a packed dim, and its size {call.binding.sizes[dim]} does not "
                    f"divide among {ranks} ranks"
                )
            if not self.splits.keys().isdisjoint(call.expanded.packed_with.get(dim, ())):
                return f"'{dim}' is packed with another dim that is split"
            if not self._has_valid_split_factors(dim):
                return f"no input has its strided shards of '{dim}' in that order"
            block = call.expanded.block_of(dim)
            if block > 1 and not starts_at_blocks(
                call.binding.sizes[dim], self._splits_of(dim), block
            ):
                return f"a shard of '{dim}' would start inside a block of {block}"
            is_summed = dim.partition("[")[0] in call.expanded.checked.summed_input_dims
            if is_summed and self.has_empty_shard(dim):
                return f"a rank with an empty shard of '{dim}' would not add its term of an input"
        if call.group_mesh_dims and (reason := fused.why_invalid(self)):
            return reason
        return self._why_fp8_is_partial() or self._why_spec_refuses() or self._why_body_refuses()

    def _why_fp8_is_partial(self) -> str | None:
        """No backend adds 8-bit floats, and each term would have been rounded by itself."""
        call = self.call
        if not (call.is_quantised or any(rule.is_linear for rule in self.rules)):
            return None  # `call.outputs` takes a run of the fake kernel
        slots = call.expanded.inputs + call.expanded.outputs
        tensors = [[info] for info in call.inputs]
        if call.returns is not None:  # without a fake kernel, an output's dtype is a guess
            tensors += call.outputs
        all_placements = self.inputs + self.outputs
        for slot, infos, placements in zip(slots, tensors, all_placements, strict=False):
            is_partial = any(p.kind == "P" for p in effective(placements, call.mesh))
            if is_partial and any(is_8_bit_float(info.dtype) for info in infos):
                return f"'{slot.name}' is an 8-bit float, which is never Partial"
        return None

    def _splits_evenly(self, dim: str) -> bool:
        size = self.call.binding.sizes[dim]
        for split_factor, ranks in self._splits_of(dim):
            if not guard_or_false(size % (ranks * split_factor) == 0):
                return False
            size = size // ranks
        return True

    def _has_valid_split_factors(self, dim: str) -> bool:
        """Whether the strided shards of `dim`, if any, are just those that one input came in.

        What a split factor means depends on the other mesh dims that shard the same tensor dim.
        So the planner takes such a set of placements over whole, and never makes one up.
        """
        call = self.call
        is_strided = any(self.split_factors[dim, mesh_dim] != 1 for mesh_dim in self.splits[dim])
        if not is_strided and dim not in call.expanded.split_factor_dims:
            return True

        def shards_of(placements: PlacementInfos, axis: int) -> list[PlacementInfo]:
            return [p if p.dim == axis else REPLICATE for p in effective(placements, call.mesh)]

        unchanged = []
        for dims, source, target in zip(
            call.binding.factors, call.placements, self.inputs, strict=True
        ):
            for axis, factors in enumerate(dims):
                if dim in factors:
                    shards = shards_of(target, axis)
                    if any(shard.split_factor != 1 for shard in shards):
                        unchanged.append(shards == shards_of(source, axis))
        return not unchanged or any(unchanged)

    def _why_spec_refuses(self) -> str | None:
        """Ask the form's `where=` about each distinct shard."""
        call, where = self.call, self.call.form.where
        if where is None or not (self.splits or call.group_mesh_dims):
            return None
        for sizes, arguments in zip(self._distinct_shards(), self.shard_calls(), strict=True):
            if not call_by_name(where, call.whole_for(where) | arguments):
                shard = ", ".join(f"{dim} = {size}" for dim, size in sizes.items())
                return f"the spec's condition refuses a shard with {shard or 'whole dims'}"
        return None

    def _why_body_refuses(self) -> str | None:
        """Ask the body's `where=` about each rank that has a shard of its own."""
        call, body = self.call, self.call.form.body
        if not (self.runs_body and body):
            return None
        if self.borrowed_dims and self._meta_result_or_error == TAKES_GROUP:
            return f"its kernel communicates, and a shard of '{self.borrowed_dims[0]}' is empty"
        if not body.where:
            return None
        # Only the mesh dims that split a dim which the condition asks about can change its answer.
        asked: set[str] = set()

        def ranges(dim: str, coordinate: Sequence[int]) -> list[Range]:
            asked.add(dim)
            return self.ranges(dim, coordinate)

        where = with_arguments(body.where, call.arguments)
        varied: set[int] | None = None
        while varied != (splitting := {i for dim in asked for i in self.splits.get(dim, ())}):
            varied = splitting
            counts = [size if mesh_dim in varied else 1 for mesh_dim, size in enumerate(call.mesh)]
            for coordinate in itertools.product(*map(range, counts)):
                if not where(partial(ranges, coordinate=coordinate)):
                    return f"the body's condition refuses the shard of rank {list(coordinate)}"
        return None
