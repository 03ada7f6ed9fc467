"""Run a saved call again in one process: the kernel on whole tensors, then the plan."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..._adapter import registry
from ..._adapter.planner import global_call
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.rules import REPLICATE, format_table
from ..._notation.signature import Arguments, TensorInfo
from ..._planning.plan import Plan
from ..._planning.search import choose
from ..prove.communication import NEEDS_REAL_RANKS, needs_real_ranks
from ..prove.compare import Difference, OutputKey, abs_differences, index_of
from ..prove.samples import to_device
from ..prove.simulate import Results, Simulation, result_name, run_whole
from ..validation import has_schema_type, schema_type_of
from . import replay_file
from .diagnosis import (
    Tolerance,
    non_finite_input,
    non_finite_output,
    run_reference,
    tensors_by_name,
    without_unwritten,
    worst_difference,
)
from .replay_file import ReplayError, SavedCall

_NOT_REPRODUCED = (
    "It does not reproduce here: the kernel and the rule agree with the reference.\n"
    "Name the run's device with --device, and the file of its own specs with --import."
)


@dataclass
class Replay:
    """What a replay shows. The fields are the keys of `npu-sharding replay --json`.

    Attributes:
        op: The op's name.
        recorded: The failure that the accuracy watch saved.
        cause: The cause of the fault that shows now. It is empty if none does.
        finding: That fault in words.
        largest: The elements that differ most, each with its index and both values.
    """

    op: str
    recorded: str
    cause: str
    finding: str
    largest: list[dict[str, object]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.op, f"Recorded: {self.recorded}", self.finding]
        if self.largest:
            rows = [list(self.largest[0].keys())]
            for element in self.largest:
                rows.append([_format_cell(cell) for cell in element.values()])
            lines += ["Largest differences:", format_table(rows)]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, object]:
        return asdict(self)


class _Finding(NamedTuple):
    cause: str  # empty if nothing goes wrong
    text: str
    compared: tuple[object, object] | None = None  # the actual and expected result, if they differ


def replay(path: Path, device: str = "cpu", top: int = 10) -> Replay:
    """Run the call in a replay file on `device`, and list its `top` largest differences."""
    saved = replay_file.load(path)
    entry = _entry_of(saved.op)
    if needs_real_ranks(entry, device):
        raise ReplayError(f"{saved.op}: {NEEDS_REAL_RANKS}. Replay it with --device cpu.")
    arguments = to_device(entry, _bind_arguments(entry, saved, path), device)
    if saved.cause == "replicas":  # the file has the inputs of one rank only, so no rerun shows it
        finding = _Finding("replicas", "The fault is in the inputs: two replicas differ.")
    else:
        try:
            plan = _plan(entry, arguments, saved)
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise ReplayError(
                f"{path} is damaged: its call cannot be planned ({error})."
            ) from error
        finding = _rerun(entry, arguments, plan, saved.tolerance)

    recorded = f"{saved.cause} ('{saved.tensor}': {saved.detail})"
    actual, expected = finding.compared or (saved.actual, saved.expected)
    largest = _largest_differences(actual, expected, top)
    return Replay(saved.op, recorded, finding.cause, finding.text, largest)


def _entry_of(op: str) -> RegistryEntry:
    for entry in registry.entries.values():
        if entry.spec.signature.name == op:
            return entry
    raise ReplayError(f"{op} has no spec here. Name the file that defines it with --import.")


def _bind_arguments(entry: RegistryEntry, saved: SavedCall, path: Path) -> Arguments:
    """Check the saved arguments against the op's schema, and fill in the defaults."""
    signature = entry.spec.signature
    for name, value in saved.arguments.items():
        if name not in signature.parameters:
            raise ReplayError(f"{path} has an argument {name!r}, which its op lacks here.")
        schema_type = schema_type_of(entry, name)
        if not has_schema_type(value, schema_type, name):
            raise ReplayError(f"{path} is damaged: its argument '{name}' is no {schema_type}.")
    return signature.bind((), saved.arguments)


def _plan(entry: RegistryEntry, arguments: Arguments, saved: SavedCall) -> Plan | None:
    """Plan the call for its saved mesh and placements. Return None if another rule gets it."""
    signature = entry.spec.signature
    tensors = tensors_by_name(signature, arguments)
    replicated = (REPLICATE,) * len(saved.mesh)
    all_placements = []
    for name, tensor in tensors.items():
        placements = saved.placements.get(name, replicated)  # a plain tensor has none saved
        if any(placement.dim >= tensor.ndim for placement in placements):
            raise IndexError("a placement names a dim that its tensor lacks")
        all_placements.append(placements)
    for name in saved.placements:
        if name not in tensors:
            raise LookupError(f"it places {name!r}, which is no tensor of the call")
    infos = signature.map_tensors(TensorInfo.of, arguments)
    call = global_call(entry, infos, saved.mesh, tuple(all_placements))
    return choose(replace(call, communicator_dims=saved.communicator_dims)) if call else None


def _rerun(
    entry: RegistryEntry, arguments: Arguments, plan: Plan | None, tolerance: Tolerance
) -> _Finding:
    """Return the first fault: in the inputs, the kernel, the rule or the reference's outputs."""
    signature = entry.spec.signature
    inputs = tensors_by_name(signature, arguments)
    failure = non_finite_input(plan, inputs)
    if failure is not None:
        return _Finding(failure.cause, f"The fault is in '{failure.tensor}': {failure.detail}.")

    expected = without_unwritten(plan, run_reference(entry, arguments))
    unsharded = run_whole(entry.op, signature, arguments)
    simulation = None
    if plan:
        with torch.no_grad():
            simulation = Simulation(entry.op, plan, arguments)

    def reproduced(
        cause: str, actual: Results, key: OutputKey | str, difference: Difference
    ) -> _Finding:
        text = f"Reproduced: the {cause} is wrong in '{result_name(plan, key)}': {difference}."
        return _Finding(cause, text, (actual[key], expected[key]))

    def compare_replica(
        key: OutputKey | str, actual: object, terms: Tensor | None = None
    ) -> Difference:
        _, difference = worst_difference(
            {key: actual}, expected, arguments, tolerance, {key: terms}
        )
        return difference

    key, difference = worst_difference(
        without_unwritten(plan, unsharded), expected, arguments, tolerance
    )
    if not difference.ok:
        return reproduced("kernel", unsharded, key, difference)

    if simulation is not None:
        sharded = {key: simulation.whole(key) for key in simulation.results}
        key, difference = worst_difference(
            without_unwritten(plan, sharded), expected, arguments, tolerance
        )
        if not difference.ok:
            return reproduced("rule", sharded, key, difference)
        # `whole` gives the first replica of each result, and a later one may still be wrong.
        wrong_replica = next(simulation.differences(expected, compare_replica), None)
        if wrong_replica is not None:
            return reproduced("rule", sharded, *wrong_replica)

    failure = non_finite_output(plan, expected, inputs)
    if failure is not None:
        return _Finding(failure.cause, f"Reproduced in '{failure.tensor}': {failure.detail}.")
    return _Finding("", _NOT_REPRODUCED)


def _largest_differences(actual: object, expected: object, top: int) -> list[dict[str, object]]:
    """Return up to `top` elements that differ, the worst first, of two tensors of one shape."""
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return []
    if actual.shape != expected.shape:
        return []
    differences, positions = (
        abs_differences(actual, expected).flatten().topk(min(top, actual.numel()))
    )
    largest: list[dict[str, object]] = []
    for difference, position in zip(differences, positions, strict=True):
        if difference > 0:
            index = index_of(int(position), actual.shape)
            largest.append(
                {
                    "index": list(index),
                    "actual": actual[index].item(),
                    "expected": expected[index].item(),
                    "difference": float(difference),
                }
            )
    return largest


def _format_cell(cell: object) -> str:
    return f"{cell:.6g}" if isinstance(cell, float) else str(cell)
