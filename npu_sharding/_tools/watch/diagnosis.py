"""Check one call on DTensors: gather it, run the reference, and tell why the two differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._adapter import collectives, dtensors
from ..._adapter.prepared import PreparedCall
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.pattern import item_name
from ..._notation.rules import REPLICATE
from ..._notation.signature import Arguments, Signature, TensorInfo
from ..._planning.plan import Plan
from ..._planning.redistribution import Redistribution
from ..._runtime.redistribution import in_dim_order
from ..prove.communication import NEEDS_REAL_RANKS, needs_real_ranks
from ..prove.compare import Difference, OutputKey, compare, index_of, is_inexact, is_left_out
from ..prove.samples import to_device
from ..prove.simulate import Results, result_name, results_of, run_whole, worst
from ..prove.tolerance import replica_tolerance, result_tolerance

K = TypeVar("K")
V = TypeVar("V")


class CheckResult(NamedTuple):
    """What the accuracy watch found for one call. docs/troubleshooting.md lists the causes."""

    status: Literal["PASS", "FAIL", "SKIP"]
    cause: str = ""
    tensor: str = ""  # the name of the input or output that it is about
    detail: str = ""
    difference: Difference | None = None


class Tolerance(NamedTuple):
    """The tolerances that the user gave. One that is None follows from the dtype."""

    rtol: float | None = None
    atol: float | None = None


class Diagnosis:
    """The check of one call. Create it before the call, and call `check` after it.

    Both steps run collectives. Every rank runs the same ones, whatever it finds.

    Attributes:
        whole_arguments: The arguments, with a copy of each whole tensor from before the call.
        actual, expected: After a failure, the two tensors that differ, if there are two.
    """

    def __init__(self, prepared: PreparedCall, arguments: Arguments, tolerance: Tolerance) -> None:
        self.prepared = prepared
        self.signature = prepared.signature
        self.arguments = arguments
        self.tolerance = tolerance
        self.whole_arguments = self.signature.map_tensors(
            lambda tensor: gather(tensor).requires_grad_(tensor.requires_grad), arguments
        )
        self.actual: Tensor | None = None
        self.expected: Tensor | None = None
        self._replica_failure: CheckResult | None = None

        placeholders = _unwritten(prepared.plan)
        for name, index, tensor in self.signature.each_tensor(arguments):
            if name in placeholders or not isinstance(tensor, DTensor):
                continue
            for mesh_dim, placement in enumerate(tensor.placements):
                if placement.is_replicate() and prepared.mesh.size(mesh_dim) > 1:
                    self._compare_replicas(item_name(name, index), tensor, mesh_dim)

    def _compare_replicas(self, name: str, tensor: DTensor, mesh_dim: int) -> None:
        """Compare an input with the first rank's along a mesh dim, and keep the first failure."""
        local = dtensors.local_of(tensor).detach()
        if local.numel() == 0:
            return
        first_replica = collectives.all_gather(local, self.prepared.mesh, mesh_dim)[0]
        difference = compare(local, first_replica, replica_tolerance(tensor))
        if difference.ok or self._replica_failure is not None:
            return
        detail = f"it is marked Replicate on mesh dim {mesh_dim}, but differs between those ranks"
        self._replica_failure = CheckResult("FAIL", "replicas", name, detail, difference)
        self.actual, self.expected = local.clone(), first_replica

    def check(self, output: object, is_random: bool) -> CheckResult:
        """Check what the call returned, and the inputs that it wrote to."""
        plan = self.prepared.plan
        # The collectives come before any return, since ranks may return at different points.
        sharded = without_unwritten(plan, results_of(self.signature, self.arguments, output))
        actual = {
            key: gather(value) if isinstance(value, Tensor) else value
            for key, value in sharded.items()
        }
        magnitudes = {key: _magnitudes_of_terms(value) for key, value in sharded.items()}

        inputs = tensors_by_name(self.signature, self.whole_arguments)
        failure = self._replica_failure or non_finite_input(plan, inputs)
        if failure is not None:
            return failure
        if is_random:
            result = CheckResult("SKIP", "random", detail="the op draws random numbers")
        else:
            result = self._compare_with_reference(actual, magnitudes)
        if result.status == "FAIL":
            return result
        return non_finite_output(plan, actual, inputs) or result

    def _compare_with_reference(self, actual: Results, magnitudes: Results) -> CheckResult:
        entry, arguments = self.prepared.entry, self.whole_arguments
        runs_alone = not needs_real_ranks(entry, self.prepared.mesh.device_type)
        if not (entry.reference or runs_alone):
            return CheckResult("SKIP", "no reference", detail=NEEDS_REAL_RANKS)
        try:
            expected = run_reference(entry, arguments)
        except NotImplementedError as error:
            return CheckResult("SKIP", "no reference", detail=str(error))
        key, difference = worst_difference(actual, expected, arguments, self.tolerance, magnitudes)
        name = result_name(self.prepared.plan, key)
        if difference.ok:
            return CheckResult("PASS", tensor=name, difference=difference)
        if isinstance(actual[key], Tensor) and not difference.mismatch:
            self.actual, self.expected = actual[key], expected[key]

        if not runs_alone:
            detail = f"or the kernel is wrong, which was not run whole: {NEEDS_REAL_RANKS}"
            return CheckResult("FAIL", "rule", name, detail, difference)
        # The kernel on whole tensors tells whether the kernel or the sharding is at fault.
        unsharded = run_whole(entry.op, self.signature, arguments)
        unsharded = {compared: unsharded[compared] for compared in actual}
        _, kernel_difference = worst_difference(unsharded, expected, arguments, self.tolerance)
        if kernel_difference.ok:
            cause, detail = "rule", "the kernel on whole tensors agrees with the reference"
        else:
            cause, detail = "kernel", "the kernel on whole tensors differs from the reference too"
        return CheckResult("FAIL", cause, name, detail, difference)


def gather(tensor: Tensor) -> Tensor:
    """Return a copy of the whole tensor, in its dim order, made from this rank's replica."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    return _gather_like(tensor, dtensors.local_of(tensor).detach())


def _gather_like(tensor: DTensor, local: Tensor) -> Tensor:
    """Return the whole tensor that `local` is a part of, if it is placed as `tensor` is."""
    mesh = tensor.device_mesh
    placements = dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))
    replicated = (REPLICATE,) * mesh.ndim
    redistribution = Redistribution(tensor.shape, placements, replicated, tuple(mesh.shape))
    coordinate = mesh.get_coordinate() or ()
    whole = collectives.redistribute_local(local, redistribution, mesh, coordinate)
    return in_dim_order(whole, TensorInfo.of(tensor).dim_order()).clone()


def _magnitudes_of_terms(value: object) -> Tensor | None:
    """For a `Partial` DTensor, reduce the absolute values of its terms. Otherwise return None.

    Terms may cancel, so the rounding error of their sum follows these, and not the sum itself.
    """
    if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
        return _gather_like(value, dtensors.local_of(value).detach().abs())
    return None


def tensors_by_name(signature: Signature, arguments: Arguments) -> dict[str, Tensor]:
    """Return the tensors of a call. An item of a list has a name such as `x[0]`."""
    return {
        item_name(name, index): tensor for name, index, tensor in signature.each_tensor(arguments)
    }


def run_reference(entry: RegistryEntry, arguments: Arguments) -> Results:
    """Run the op's reference on the CPU. For an op without one, run its own kernel."""
    signature = entry.spec.signature
    if entry.reference:
        return run_whole(entry.reference, signature, to_device(entry, arguments, "cpu"))
    return run_whole(entry.op, signature, arguments)


def worst_difference(
    actual: Results,
    expected: Results,
    arguments: Arguments,
    tolerance: Tolerance,
    magnitudes: Results | None = None,
) -> tuple[OutputKey | str, Difference]:
    """Compare each of a call's results, and return the key and the difference of the worst.

    Args:
        actual, expected: The results, as whole tensors.
        arguments: The arguments as they were before the call.
        tolerance: The user's tolerances.
        magnitudes: For each result that was `Partial`, the magnitudes of its terms.
    """
    inputs: Results = {}
    for name, value in arguments.items():
        if isinstance(value, list):
            inputs.update({item_name(name, index): item for index, item in enumerate(value)})
        else:
            inputs[name] = value

    differences = {}
    for key, value in actual.items():
        if is_left_out(value, expected[key]):
            continue
        rtol = tolerance.rtol
        if rtol is None:
            rtol = result_tolerance(value, inputs.values())
        terms = magnitudes.get(key) if magnitudes else None
        before = inputs.get(key)  # the key of an input that the op writes to is its name
        differences[key] = compare(value, expected[key], rtol, tolerance.atol, terms, before)

    if not differences:
        return "", Difference(0, 0)
    largest = worst(list(differences.values()))
    worst_key = next(key for key, difference in differences.items() if difference is largest)
    return worst_key, largest


def _unwritten(plan: Plan | None) -> list[OutputKey | str]:
    """Return the tensors that may hold uninitialised memory, and so must not be compared.

    Those are the ones that the pattern marks `name: -`, and gradients that nothing requires.
    An input is given by its name, and an output by its position.
    """
    if plan is None:
        return []
    call = plan.call
    inputs = [slot.name for slot in call.expanded.inputs if slot.operand.role == "unused"]
    outputs = [slot for slot in call.expanded.outputs if slot.operand.role == "unused"]
    has_required_grad = False
    unrequired_grads = []
    for slot in call.expanded.outputs:
        if slot.operand.role != "grad" or slot.source is None:
            continue
        if call.inputs[slot.source].requires_grad:
            has_required_grad = True
        else:
            unrequired_grads.append(slot)
    # If none is required, autograd did not make this call, and the caller may want them all.
    if has_required_grad:
        outputs += unrequired_grads
    return [*inputs, *((slot.key, slot.index) for slot in outputs)]


def without_unwritten(plan: Plan | None, tensors: Mapping[K, V]) -> dict[K, V]:
    """Leave out the inputs or results that a device's kernel may never write."""
    unwritten = _unwritten(plan)
    if plan is not None:
        aliases = [slot for slot in plan.call.expanded.outputs if slot.operand.is_optional_alias]
        unwritten += [(slot.key, slot.index) for slot in aliases]
    return {key: value for key, value in tensors.items() if key not in unwritten}


def non_finite_input(plan: Plan | None, inputs: Mapping[str, Tensor]) -> CheckResult | None:
    """Return a failure if an input holds a NaN or a +inf. -inf passes, as masks are made of it."""
    return _first_non_finite(without_unwritten(plan, inputs), "an input", allow_minus_inf=True)


def non_finite_output(
    plan: Plan | None, results: Results, inputs: Mapping[str, Tensor]
) -> CheckResult | None:
    """Return a failure if a result holds a NaN or a +inf. It names an input with -inf, if any."""
    outputs = {result_name(plan, key): value for key, value in results.items()}
    failure = _first_non_finite(outputs, "an output", allow_minus_inf=True)
    if failure is None:
        return None
    return _first_non_finite(inputs, "an input", allow_minus_inf=False) or failure


def _first_non_finite(
    tensors: Mapping[str, object], what: str, allow_minus_inf: bool
) -> CheckResult | None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not is_inexact(tensor):
            continue
        values = tensor.float() if tensor.itemsize == 1 else tensor  # fp8 has no `isfinite`
        is_bad = ~values.isfinite()
        if allow_minus_inf:
            is_bad &= values != -torch.inf
        if is_bad.any():
            index = index_of(int(is_bad.int().argmax()), tensor.shape)
            detail = f"{what} holds {values[index].item()} at {list(index)}"
            difference = Difference(
                differing=int(is_bad.sum()),
                total=tensor.numel(),
                absolute=torch.inf,
                absolute_at=index,
                relative=torch.inf,
                relative_at=index,
            )
            return CheckResult("FAIL", "non-finite", name, detail, difference)
    return None
