"""Run a saved call again in one process: the kernel on whole tensors, then the plan."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._adapter import registry
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.pattern import item_name
from ..._notation.rules import REPLICATE, PlacementInfo, format_table
from ..._notation.signature import Arguments, TensorInfo
from ..._planning.plan import Plan
from ..._planning.search import choose
from ..prove.compare import Difference, gaps, index_of
from ..prove.samples import to_device
from ..prove.simulate import Simulation, name_of, run_whole
from ..validation import has_schema_type, schema_type_of
from . import replay_file
from .diagnosis import (
    Tolerance,
    non_finite,
    non_finite_output,
    run_reference,
    without_unwritten,
    worst_of,
)
from .replay_file import ReplayError


@dataclass
class Replay:
    op: str
    recorded: str
    cause: str = ""  # of the fault that shows now; empty if none does
    finding: str = (
        "It does not reproduce here: the kernel and the rule agree with the reference.\n"
        "Name the run's device with --device, and the file of its own specs with --import."
    )
    largest: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.op, f"Recorded: {self.recorded}", self.finding]
        if self.largest:
            rows = [
                [f"{v:.6g}" if isinstance(v, float) else v for v in row.values()]
                for row in self.largest
            ]
            lines += ["Largest differences:", format_table([list(self.largest[0]), *rows])]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def replay(path: Path, device: str = "cpu", top: int = 10) -> Replay:
    record = replay_file.load(path)
    entry = next(
        (e for e in registry.entries.values() if e.spec.signature.name == record["op"]), None
    )
    if entry is None:
        raise ReplayError(
            f"{record['op']} has no spec here. Name the file that defines it with --import."
        )
    signature = entry.spec.signature
    for name, value in record["arguments"].items():
        if name not in signature.parameters:
            raise ReplayError(f"{path} has an argument {name!r}, which its op lacks here.")
        if not has_schema_type(value, kind := schema_type_of(entry, name), name):
            raise ReplayError(f"{path} is damaged: its argument '{name}' is no {kind}.")
    arguments = to_device(entry, signature.bind((), record["arguments"]), device)
    found = Replay(record["op"], f"{record['cause']} ('{record['tensor']}': {record['detail']})")
    pair = record["actual"], record["expected"]
    if record["cause"] == "replicas":
        found.cause, found.finding = "replicas", "The fault is in the inputs: two replicas differ."
    else:
        try:
            plan = _plan(entry, arguments, record)
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise ReplayError(
                f"{path} is damaged: its call cannot be planned ({error})."
            ) from error
        pair = _rerun(found, entry, arguments, plan, Tolerance(*record["tolerance"])) or pair
    if (
        isinstance(pair[0], Tensor)
        and isinstance(pair[1], Tensor)
        and pair[0].shape == pair[1].shape
    ):
        found.largest = _largest(*pair, top)
    return found


def _plan(entry: RegistryEntry, arguments: Arguments, record: dict[str, Any]) -> Plan | None:
    signature, mesh = entry.spec.signature, tuple(record["mesh"])
    names = [item_name(name, index) for name, index, _ in signature.each_tensor(arguments)]
    saved = (record["placements"].get(name, [REPLICATE] * len(mesh)) for name in names)
    placements = tuple(
        tuple(PlacementInfo(*placement) for placement in placements) for placements in saved
    )
    tensors = [tensor for _, _, tensor in signature.each_tensor(arguments)]
    if any(p.dim >= t.ndim for t, each in zip(tensors, placements, strict=True) for p in each):
        raise IndexError("a placement names a dim that its tensor lacks")
    if unknown := set(record["placements"]) - set(names):
        raise LookupError(f"it places {unknown.pop()!r}, which is no tensor of the call")
    call = entry.call(signature.map_tensors(TensorInfo.of, arguments), mesh, placements)
    return choose(call) if call else None


def _rerun(
    found: Replay,
    entry: RegistryEntry,
    arguments: Arguments,
    plan: Plan | None,
    tolerance: Tolerance,
) -> Any:
    """Fill in what goes wrong now, and return the two tensors that differ."""
    signature = entry.spec.signature
    inputs = {item_name(name, index): t for name, index, t in signature.each_tensor(arguments)}
    if bad := non_finite(without_unwritten(plan, inputs), "an input"):
        found.cause, found.finding = bad.cause, f"The fault is in '{bad.tensor}': {bad.detail}."
        return None
    expected = without_unwritten(plan, run_reference(entry, arguments))
    runs = {"kernel": run_whole(entry.op, signature, arguments)}
    if plan:
        with torch.no_grad():
            simulation = Simulation(entry.op, plan, arguments)
        runs["rule"] = {key: simulation.whole(key) for key in simulation.results}

    def judge(key: Any, actual: Any, terms: Any = None) -> Difference:
        return worst_of({key: actual}, expected, arguments, tolerance, {key: terms})[1]

    for cause, actual in runs.items():
        key, difference = worst_of(without_unwritten(plan, actual), expected, arguments, tolerance)
        if cause == "rule" and difference.ok:  # that was the first replica only
            key, difference = next(simulation.differences(expected, judge), (key, difference))
        if not difference.ok:
            found.cause = cause
            found.finding = (
                f"Reproduced: the {cause} is wrong in '{name_of(plan, key)}': {difference}."
            )
            return actual[key], expected[key]
    if bad := non_finite_output({name_of(plan, k): v for k, v in expected.items()}, inputs):
        found.cause, found.finding = bad.cause, f"Reproduced in '{bad.tensor}': {bad.detail}."
    return None


def _largest(actual: Tensor, expected: Tensor, top: int) -> list[dict[str, Any]]:
    values, positions = gaps(actual, expected).flatten().topk(min(top, actual.numel()))
    indices = [index_of(int(position), actual.shape) for position in positions]
    return [
        {
            "index": list(at),
            "actual": actual[at].item(),
            "expected": expected[at].item(),
            "difference": float(gap),
        }
        for at, gap in zip(indices, values, strict=True)
        if gap > 0
    ]
