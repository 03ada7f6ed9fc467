"""Run a plan on all of its ranks in one process, through the code that real ranks run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._adapter import communicators
from ..._errors import SpecError
from ..._notation.pattern import item_name
from ..._notation.rules import PlacementInfos
from ..._notation.signature import Arguments, Signature, each_return, get_item, set_item
from ..._planning.chunks import MeshShape
from ..._planning.plan import Plan
from ..._runtime.local_call import LocalCall, slot_number
from ..._runtime.redistribution import in_dim_order, repeat_slices
from . import shards
from .communication import SimulatedCommunicator, alone
from .compare import Difference, OutputKey, is_identical, is_left_out
from .rank_threads import SimulatedRank, run_ranks
from .shards import Coordinate

#: A call's results: each output under its `OutputKey`, and each input that the op writes to under
#: its name. A value is a tensor, None, or whatever else the op returns.
Results = dict[OutputKey | str, Any]

#: Not a seed that users pick. With the same seed, our random numbers would repeat their sample's.
SEED = 0x5EED


class Sharded(NamedTuple):
    """A DTensor of a simulation: every rank's local tensor, the placements and the global shape."""

    local_tensors: dict[Coordinate, Tensor]
    placements: PlacementInfos
    shape: tuple[int, ...]


def leaf_copy(tensor: Tensor) -> Tensor:
    """Return a copy that is a leaf of autograd, with the same `requires_grad`."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def results_of(signature: Signature, arguments: Arguments, returned: object) -> Results:
    """Collect the results of a call that took `arguments` and gave `returned`."""
    results: Results = {}
    for key, value in each_return(signature.as_tuple(returned)):
        results[key] = value
    for position in signature.returned_inputs:  # an in-place op's input is listed once, by name
        del results[position, None]
    for name, index, tensor in signature.each_tensor(arguments):
        if signature.parameters[name].mutated:
            results[item_name(name, index)] = tensor
    return results


def run_whole(op: Callable[..., object], signature: Signature, arguments: Arguments) -> Results:
    """Call an op on copies of the whole tensors, without autograd."""
    copies = signature.map_tensors(leaf_copy, arguments)
    with torch.no_grad(), alone():
        return results_of(signature, copies, op(**copies))


def result_name(plan: Plan | None, key: OutputKey | str) -> str:
    """Return a result's name for a message: the one in the plan's pattern, if it has one."""
    if isinstance(key, str):
        return key
    position, index = key
    if plan is not None:
        try:
            return plan.call.expanded.outputs[slot_number(plan, position, index)].name
        except SpecError:  # the output is not a tensor
            pass
    return item_name(f"output {position}", index)


class _InputCopy(NamedTuple):
    """The copy of a local tensor that ranks get. It differs afterwards if one wrote to it."""

    name: str
    original: Tensor
    copy: Tensor


class Simulation:
    """Splits the whole `arguments` as the plan places them, and runs the op on every rank.

    Attributes:
        results: a `Sharded` for each result that is a tensor. For any other, a list of the ranks'
            values.
        sent_bytes: what the first rank's collectives would have sent.
        uncounted_bytes: the part of that which the plan could not know.
        overwritten: the inputs that a rank wrote to, though the op does not declare that.
    """

    def __init__(self, op: Callable[..., object], plan: Plan, arguments: Arguments) -> None:
        self.op = op
        self.plan = plan
        self.arguments = arguments
        if (collective := plan.call.expanded.checked.collective) and collective.size:
            self.arguments = arguments | {collective.size: plan.call.group_size}
        self.mesh = plan.call.mesh
        self.signature = plan.call.signature
        self.coordinates = shards.coordinates_of(self.mesh)
        self.sent_bytes = self.uncounted_bytes = 0
        self._local_calls: dict[Coordinate, LocalCall] = {}
        self._input_copies: dict[int, _InputCopy] = {}  # by the `id` of the original

        wholes = [get_item(arguments, slot.key, slot.index) for slot in plan.call.expanded.inputs]
        for i, repeat in plan.repeats.items():
            wholes[i] = repeat_slices(wholes[i], repeat)
        generator = torch.Generator().manual_seed(SEED)
        self._local_inputs = [
            shards.scatter(whole, placements, self.mesh, generator)
            for whole, placements in zip(wholes, plan.inputs, strict=True)
        ]

        if plan.runs_body or plan.borrowed_dims or plan.call.group_mesh_dims:
            by_rank = self._run_with_collectives(wholes[0].device)
        else:
            by_rank = {
                coordinate: self._run_rank(coordinate, None) for coordinate in self.coordinates
            }

        self.results = {key: self._collect(key, by_rank) for key in by_rank[self.coordinates[0]]}
        overwritten = set()
        for name, original, copy in self._input_copies.values():
            if not is_identical(original, copy):
                overwritten.add(name)
        self.overwritten = sorted(overwritten)
        del self._local_inputs, self._input_copies  # to save memory

    def _run_with_collectives(self, device: torch.device) -> dict[Coordinate, Results]:
        by_rank = {}

        def work(thread: SimulatedRank) -> None:
            communicator = SimulatedCommunicator(thread, self.plan.call.group_mesh_dims)
            with communicators.replaced(communicator):
                by_rank[thread.coordinate] = self._run_rank(thread.coordinate, thread)

        threads = run_ranks(self.mesh, work, device)
        self.sent_bytes = threads[0].sent_bytes
        self.uncounted_bytes = sum(t.bytes for t in threads[0].announced if not self.plan.counts(t))
        return {coordinate: by_rank.pop(coordinate) for coordinate in self.coordinates}

    def _run_rank(self, coordinate: Coordinate, collectives: Any) -> Results:
        """`collectives` is the rank's `SimulatedRank`, or None for a plan that makes none."""
        arguments = dict(self.arguments)
        call = self.plan.call
        inputs = zip(call.expanded.inputs, call.inputs, self._local_inputs, strict=True)
        for slot, info, local_tensors in inputs:
            local = local_tensors[coordinate]
            is_mutated = self.signature.parameters[slot.key].mutated
            if is_mutated and call.is_quantised:  # `LocalCall` lays out the other inputs
                local = in_dim_order(local, info.dim_order())
            if is_mutated or torch.is_grad_enabled():
                tensor = local.clone()
            else:
                tensor = self._read_only_copy(slot.name, local)
            if not torch.is_grad_enabled():  # then `clone` drops it, and a kernel may ask for it
                whole = get_item(arguments, slot.key, slot.index)
                tensor.requires_grad_(whole.requires_grad)
            set_item(arguments, slot.key, slot.index, tensor)
        local_call = LocalCall(self.plan, coordinate, collectives)
        self._local_calls[coordinate] = local_call
        returned = local_call.run(self.op, dict(arguments))
        return results_of(self.signature, arguments, returned)

    def _read_only_copy(self, name: str, local: Tensor) -> Tensor:
        """Copy an input that the op only reads. All replicas get one copy, to save memory."""
        if id(local) not in self._input_copies:
            self._input_copies[id(local)] = _InputCopy(name, local, local.clone())
        return self._input_copies[id(local)].copy

    def _collect(
        self, key: OutputKey | str, by_rank: dict[Coordinate, Results]
    ) -> Sharded | list[object]:
        values = {coordinate: results[key] for coordinate, results in by_rank.items()}
        if not all(isinstance(value, Tensor) for value in values.values()):
            return list(values.values())
        if isinstance(key, str):
            i = [slot.name for slot in self.plan.call.expanded.inputs].index(key)
            return Sharded(values, self.plan.inputs[i], self.plan.call.inputs[i].shape)
        outputs = {
            coordinate: self._local_calls[coordinate].describe_output(*key, value)
            for coordinate, value in values.items()
        }
        _, placements, shape = outputs[self.coordinates[0]]
        return Sharded(
            {coordinate: output.local for coordinate, output in outputs.items()}, placements, shape
        )

    def whole(self, key: OutputKey | str) -> object:
        """Return one result as `full_tensor()` would on the first rank."""
        result = self.results[key]
        if not isinstance(result, Sharded):
            return result[0]
        return next(
            shards.assemble(result.local_tensors, result.placements, self.mesh, result.shape)
        )

    def differences(
        self, expected: Results, compare_result: Callable[..., Difference]
    ) -> Iterator[tuple[OutputKey | str, Difference]]:
        """Yield each result that fails `compare_result(key, actual, terms=)` on any replica."""
        for key, expected_value in expected.items():
            compare_with_expected = partial(compare_result, key)
            result = self.results.get(key, [None])
            local_values: Sequence[object]
            if isinstance(result, Sharded):
                difference = compare_shards(result, self.mesh, compare_with_expected)
                local_values = list(result.local_tensors.values())
            else:
                difference = worst([compare_with_expected(value) for value in result])
                local_values = result
            if difference.ok or all(is_left_out(value, expected_value) for value in local_values):
                continue
            yield key, difference


def worst(differences: Sequence[Difference]) -> Difference:
    """Return a mismatch if there is one, or else the difference with the most wrong elements."""
    return max(differences, key=lambda d: (bool(d.mismatch), d.differing, d.absolute))


def compare_shards(
    sharded: Sharded, mesh: MeshShape, compare_with_expected: Callable[..., Difference]
) -> Difference:
    """Assemble each replica, and return the worst of `compare_with_expected(whole, terms=)`."""
    local_tensors, placements, shape = sharded
    try:
        terms = shards.sum_of_abs_terms(local_tensors, placements, mesh, shape)
        replicas = shards.assemble(local_tensors, placements, mesh, shape)
        return worst([compare_with_expected(whole, terms=terms) for whole in replicas])
    except shards.ShapeMismatch as error:
        return Difference(0, 0, mismatch=str(error))
