"""Judge one call on DTensors: gather it, run the reference, and tell why they differ."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._adapter import collectives, dtensors
from ..._adapter.prepared import PreparedCall
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.pattern import item_name
from ..._notation.rules import REPLICATE
from ..._notation.signature import Arguments
from ..._planning.plan import Plan
from ..._planning.redistribution import Redistribution
from ..prove.compare import (
    Difference,
    Key,
    compare,
    index_of,
    is_inexact,
    is_left_out,
)
from ..prove.samples import to_device
from ..prove.simulate import Results, name_of, results_of, run_whole, worst
from ..prove.tolerance import replica_tolerance, result_tolerance


class CheckResult(NamedTuple):
    status: str  # PASS, FAIL or SKIP
    cause: str = ""
    tensor: str = ""
    detail: str = ""
    difference: Difference | None = None


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None


@dataclass
class Evidence:
    """The tensors behind a failure, for the replay file."""

    actual: Tensor | None = None
    expected: Tensor | None = None
    arguments: Arguments = field(default_factory=dict)


def gather(tensor: Any, local: Tensor | None = None) -> Any:
    """Return a copy of the whole tensor, as this rank sees it. Replicas are not compared."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone() if isinstance(tensor, Tensor) else tensor
    mesh = tensor.device_mesh
    placements = dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))
    move = Redistribution(tensor.shape, placements, (REPLICATE,) * mesh.ndim, tuple(mesh.shape))
    local = dtensors.local_of(tensor).detach() if local is None else local
    return collectives.redistribute_local(local, move, mesh, mesh.get_coordinate() or ()).clone()


def _magnitudes(tensor: Any) -> Tensor | None:
    if isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements):
        return gather(tensor, dtensors.local_of(tensor).detach().abs())
    return None


class Diagnosis:
    """Every rank makes the same collectives, whatever it finds."""

    def __init__(self, prepared: PreparedCall, arguments: Arguments, tolerance: Tolerance) -> None:
        self.prepared, self.arguments, self.tolerance = prepared, arguments, tolerance
        self.signature = signature = prepared.signature
        whole = signature.map_tensors(
            lambda t: gather(t).requires_grad_(t.requires_grad), arguments
        )
        self.evidence = Evidence(arguments=whole)
        replica_failures = [
            self._compare_replicas(item_name(name, index), tensor, m)
            for name, index, tensor in signature.each_tensor(arguments)
            if name not in unwritten(prepared.plan)
            for m, placement in enumerate(getattr(tensor, "placements", ()))
            if placement.is_replicate() and prepared.mesh.size(m) > 1
        ]
        self.replica_failure = next(filter(None, replica_failures), None)

    def _compare_replicas(self, name: str, tensor: Tensor, m: int) -> CheckResult | None:
        local = dtensors.local_of(tensor).detach()
        if local.numel() == 0:
            return None
        first = collectives.all_gather(local, self.prepared.mesh, m)[0]
        difference = compare(local, first, replica_tolerance(tensor))
        if difference.ok:
            return None
        if self.evidence.actual is None:
            self.evidence.actual, self.evidence.expected = local.clone(), first
        detail = f"it is marked Replicate on mesh dim {m}, but differs between those ranks"
        return CheckResult("FAIL", "replicas", name, detail, difference)

    def verdict(self, result: Any, is_random: bool) -> CheckResult:
        plan, whole = self.prepared.plan, self.evidence.arguments
        sharded = without_unwritten(plan, results_of(self.signature, self.arguments, result))
        actual = {key: gather(value) for key, value in sharded.items()}
        terms = {key: _magnitudes(value) for key, value in sharded.items()}
        inputs = {item_name(n, i): t for n, i, t in self.signature.each_tensor(whole)}
        if found := self.replica_failure or non_finite(without_unwritten(plan, inputs), "an input"):
            return found
        outputs = {name_of(plan, key): value for key, value in actual.items()}
        if is_random:
            return non_finite_output(outputs, inputs) or CheckResult(
                "SKIP", "random", detail="the op draws random numbers"
            )
        try:
            expected = run_reference(self.prepared.entry, whole)
        except NotImplementedError as error:
            return non_finite_output(outputs, inputs) or CheckResult(
                "SKIP", "no reference", detail=str(error)
            )
        key, difference = worst_of(actual, expected, whole, self.tolerance, terms)
        if difference.ok:
            return non_finite_output(outputs, inputs) or CheckResult(
                "PASS", tensor=name_of(plan, key), difference=difference
            )
        if isinstance(actual[key], Tensor) and not difference.mismatch:
            self.evidence.actual, self.evidence.expected = actual[key], expected[key]
        unsharded = run_whole(self.prepared.entry.op, self.signature, whole)
        if worst_of({k: unsharded[k] for k in actual}, expected, whole, self.tolerance)[1].ok:
            cause, detail = "rule", "the kernel on whole tensors agrees with the reference"
        else:
            cause, detail = "kernel", "the kernel on whole tensors differs from the reference too"
        return CheckResult("FAIL", cause, name_of(plan, key), detail, difference)


def run_reference(entry: RegistryEntry, arguments: Arguments) -> Results:
    """A user's op has no reference, so its own kernel on whole tensors stands in."""
    if reference := entry.reference:
        return run_whole(reference, entry.spec.signature, to_device(entry, arguments, "cpu"))
    return run_whole(entry.op, entry.spec.signature, arguments)


def worst_of(
    actual: Results,
    expected: Results,
    arguments: Arguments,
    tolerance: Tolerance,
    terms: Results | None = None,
) -> tuple[Key | str, Difference]:
    inputs: dict[Key | str, Any] = {
        item_name(name, index): item
        for name, value in arguments.items()
        for index, item in (enumerate(value) if isinstance(value, list) else [(None, value)])
    }
    found = {}
    for key, value in actual.items():
        if not is_left_out(value, expected[key]):
            rtol = result_tolerance(value, inputs.values())
            rtol = rtol if tolerance.rtol is None else tolerance.rtol
            sizes = (terms or {}).get(key), inputs.get(key)  # a written input has its name as key
            found[key] = compare(value, expected[key], rtol, tolerance.atol, *sizes)
    largest = worst([*found.values(), Difference(0, 0)])
    return next((key for key, d in found.items() if d is largest), ""), largest


def unwritten(plan: Plan | None) -> list[Key | str]:
    """Return what a device may never write: placeholders, and gradients that nobody asked for."""
    if plan is None:
        return []
    inputs, outputs = plan.call.expanded.inputs, plan.call.expanded.outputs
    grads = [s for s in outputs if s.operand.role == "grad" and s.source is not None]
    unwanted = [s for s in grads if not plan.call.inputs[s.source or 0].requires_grad]
    slots = [s for s in outputs if s.operand.role == "unused"]
    slots += unwanted if len(unwanted) < len(grads) else []
    names = [s.name for s in inputs if s.operand.role == "unused"]
    return [*names, *((s.key, s.index) for s in slots)]


def without_unwritten(plan: Plan | None, tensors: dict[Any, Any]) -> dict[Any, Any]:
    left_out = unwritten(plan)
    return {key: value for key, value in tensors.items() if key not in left_out}


def non_finite_output(outputs: dict[str, Any], inputs: dict[str, Any]) -> CheckResult | None:
    """An input's -inf is a fault only once it leads to a NaN or a +inf."""
    found = non_finite(outputs, "an output")
    return found and (non_finite(inputs, "an input", may_mask=False) or found)


def non_finite(tensors: dict[str, Any], what: str, may_mask: bool = True) -> CheckResult | None:
    """-inf is how logits and scores are masked, so it passes if they `may_mask`."""
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and is_inexact(tensor)):
            continue
        values = tensor.float() if tensor.itemsize == 1 else tensor
        bad = ~values.isfinite() & ~((values == -torch.inf) & may_mask)
        if bad.any():
            at = index_of(int(bad.int().argmax()), tensor.shape)
            detail = f"{what} holds {values[at].item()} at {list(at)}"
            difference = Difference(int(bad.sum()), tensor.numel(), torch.inf, at, torch.inf, at)
            return CheckResult("FAIL", "non-finite", name, detail, difference)
    return None
