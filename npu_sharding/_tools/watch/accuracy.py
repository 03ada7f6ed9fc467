"""The accuracy watch: a hook that checks calls on DTensors, and reports what it finds."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..._adapter import collectives, internals, ops
from ..._adapter.call_site import Site, call_site
from ..._adapter.prepared import PreparedCall
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.signature import Arguments
from ..names import matches
from . import replay_file
from .csv_report import CsvReport, row_for
from .diagnosis import CheckResult, Diagnosis, Tolerance

T = TypeVar("T")

#: What the summary tells the user to do, by the cause of the first failure.
_ADVICE = {
    "rule": "Run npu-sharding check on its spec. To go on, set NPU_SHARDING_FALLBACK_LIST={op}",
    "kernel": "The sharding is not at fault. Report the replay file to the kernel's author.",
    "replicas": "The fault is before this call: look for a missing reduction or an unshared seed.",
    "non-finite": "No checked call before this one had a NaN or a +inf.",
}


class Watch:
    """What `debug.check_accuracy` has found so far on this rank.

    `str(watch)` is the summary: the counts, and the first failure with its cause.

    Attributes:
        counts: A `Counter` of the checked calls by status: `"PASS"`, `"FAIL"` or `"SKIP"`.
        report: The path of this rank's CSV file, or None.
    """

    def __init__(
        self, folder: Path, names: list[str], every: int, tolerance: Tolerance, replay_bytes: int
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._folder = folder.absolute()
        self._op_names = names
        self._every = every
        self._tolerance = tolerance
        self._replay_bytes = replay_bytes
        self._call_number = 0  # counts the calls that are not checked too
        self._calls_seen: Counter[tuple[str, DeviceMesh]] = Counter()
        self._csv: CsvReport | None = None  # opened by the first row, when the rank is known
        self._first_failure: list[str] = []  # its lines in the summary
        # Rank 0 prints the summary, and so does a rank that raised or has the failing inputs.
        self._prints_summary = True

    @property
    def report(self) -> Path | None:
        """This rank's CSV file. None before the first checked call, or if it cannot be created."""
        return self._csv.path if self._csv else None

    def __str__(self) -> str:
        if not self.counts:
            return "npu_sharding accuracy watch: no call was checked."
        counts = ", ".join(f"{self.counts[status]} {status}" for status in ("PASS", "FAIL", "SKIP"))
        heading = f"npu_sharding accuracy watch: {counts}. Report: {self.report or 'not written'}"
        return "\n".join([heading, *self._first_failure])

    def _hook(self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], T]) -> T:
        """The `hooks.CallHook`: decide whether to check this call, and run it either way."""
        site = call_site()
        name, mesh = prepared.signature.name, prepared.mesh
        self._call_number += 1
        is_in_mesh = mesh.get_coordinate() is not None
        if not is_in_mesh or not any(matches(typed, name) for typed in self._op_names):
            return proceed()
        skip = _reason_to_skip(prepared, arguments)
        if skip is not None:
            self._record(site, prepared, arguments, skip)
            return proceed()
        # A check has collectives, so all ranks of a mesh must pick the same calls. A count for each
        # op and mesh ensures that, even if some ranks also make calls on another mesh.
        earlier_calls = self._calls_seen[name, mesh]
        self._calls_seen[name, mesh] += 1
        if earlier_calls % self._every != 0:
            return proceed()
        return self._run_and_check(site, prepared, arguments, proceed)

    def _run_and_check(
        self, site: Site, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], T]
    ) -> T:
        mesh = prepared.mesh
        with ops.without_modes(), torch.no_grad():
            diagnosis = Diagnosis(prepared, arguments, self._tolerance)
            states_before = _random_states(mesh.device_type)
        try:
            output = proceed()
        except Exception as error:
            failure = CheckResult("FAIL", "error", detail=repr(error))
            self._record(site, prepared, arguments, failure)
            raise
        with ops.without_modes(), torch.no_grad():
            states_after = _random_states(mesh.device_type)
            used_generator = not all(map(torch.equal, states_before, states_after))
            is_random = used_generator or _may_have_own_generator(prepared.entry)
            own_result = diagnosis.check(output, is_random)

            # Every rank records the worst result of the mesh.
            results = collectives.all_gather_object((dist.get_rank(), own_result), mesh)
            rank, result = max(results, key=lambda pair: _severity(pair[1]))
            is_first_failure = result.status == "FAIL" and not self._first_failure
            self._record(site, prepared, arguments, result)
            if is_first_failure:
                self._first_failure.append(self._save_replay_file(diagnosis, result, rank))
        return output

    def _record(
        self, site: Site, prepared: PreparedCall, arguments: Arguments, result: CheckResult
    ) -> None:
        """Add a call to the CSV file and the counts, and to the summary if it is the first FAIL."""
        if self._csv is None:
            self._csv = CsvReport(self._folder, dist.get_rank())
            self._prints_summary = dist.get_rank() == 0
        self._csv.write(row_for(self._call_number, site, prepared, arguments, result))
        self.counts[result.status] += 1
        if result.status == "FAIL" and not self._first_failure:
            name = prepared.signature.name
            self._first_failure = _describe_failure(self._call_number, name, site, result)
            if result.cause == "error":  # the other ranks are not told of an exception
                self._prints_summary = True

    def _save_replay_file(self, diagnosis: Diagnosis, result: CheckResult, rank: int) -> str:
        """Write the file if this is the `rank` that saw the fault. Return the summary's line."""
        if rank != dist.get_rank():
            return f"  Rank {rank} has the inputs for a replay."
        self._prints_summary = True
        if self.report is None:
            return "  No replay file: its folder cannot be written to."
        path = self.report.with_suffix(".pt")
        problem = replay_file.save(path, diagnosis, result, self._replay_bytes)
        if problem:
            return f"  No replay file: {problem}"
        return f"  Replay it: npu-sharding replay {shlex.quote(str(path))}"


def _reason_to_skip(prepared: PreparedCall, arguments: Arguments) -> CheckResult | None:
    """Return a SKIP for a call whose inputs cannot be gathered, and None for any other."""
    tensors = [tensor for _, _, tensor in prepared.signature.each_tensor(arguments)]
    if internals.is_tracing() or any(tensor.is_meta for tensor in tensors):
        detail = "compiled and meta calls have no values to compare"
        return CheckResult("SKIP", "traced", detail=detail)
    if prepared.plan and prepared.plan.is_balanced:
        detail = "gathered shards would not be in the sequence's order"
        return CheckResult("SKIP", "head-tail", detail=detail)
    return None


def _describe_failure(call_number: int, op: str, site: Site, result: CheckResult) -> list[str]:
    detail = f"'{result.tensor}': {result.detail}" if result.tensor else result.detail
    lines = [
        f"First failure: call {call_number}, {op}, at {site}",
        f"  cause: {result.cause} ({detail})",
    ]
    if result.difference and result.cause != "non-finite":
        lines.append(f"  {result.difference}")
    if result.cause in _ADVICE:
        lines.append("  " + _ADVICE[result.cause].format(op=shlex.quote(op)))
    return lines


def _severity(result: CheckResult) -> tuple[int, bool]:
    """A key to sort by. Replicas that differ rank highest: they explain any other failure."""
    return ("PASS", "SKIP", "FAIL").index(result.status), result.cause == "replicas"


def _may_have_own_generator(entry: RegistryEntry) -> bool:
    """Return whether the op may draw random numbers and leave torch's generators unchanged.

    An op with a reference needs no such guess: that raises `NotImplementedError` for a random call.
    """
    return torch.Tag.nondeterministic_seeded in entry.op.tags and not entry.reference


def _random_states(device_type: str) -> list[torch.Tensor]:
    """Return the states of the default generators: the CPU's, and the device's if there is one."""
    states = [torch.get_rng_state()]
    if device_type != "cpu":
        states.append(torch.get_device_module(device_type).get_rng_state())
    return states
