"""The accuracy watch: a hook that diagnoses calls, and keeps their report."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..._adapter import collectives, internals, ops
from ..._adapter.call_site import Site, call_site
from ..._adapter.prepared import PreparedCall
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.signature import Arguments
from ..names import matches
from . import replay_file
from .diagnosis import CheckResult, Diagnosis, Tolerance
from .sheet import CsvReport, row_for

_ADVICE = {
    "rule": "Run npu-sharding check on its spec. To go on, set NPU_SHARDING_FALLBACK_LIST={op}",
    "kernel": "The sharding is not at fault. Report the replay file to the kernel's author.",
    "replicas": "The fault is before this call: look for a missing reduction or an unshared seed.",
    "non-finite": "No checked call before this one had a NaN or a +inf.",
}


class Watch:
    """`counts` holds the number of calls by status, and `report` this rank's CSV file."""

    def __init__(
        self, folder: Path, names: list[str], every: int, tolerance: Tolerance, replay_bytes: int
    ) -> None:
        self._folder, self._names, self._every = folder.absolute(), names, every
        self._tolerance, self._replay_bytes = tolerance, replay_bytes
        self._calls_seen: Counter[Any] = Counter()
        self._call_number = 0
        self._csv: CsvReport | None = None
        self._first_failure: list[str] = []
        self._prints_summary = True
        self.counts: Counter[str] = Counter()

    @property
    def report(self) -> Path | None:
        return self._csv.path if self._csv else None

    def _hook(
        self, prepared: PreparedCall, arguments: Arguments, proceed: Callable[[], Any]
    ) -> Any:
        site, name, mesh = call_site(), prepared.signature.name, prepared.mesh
        self._call_number += 1
        if mesh.get_coordinate() is None or not any(matches(typed, name) for typed in self._names):
            return proceed()
        tensors = [tensor for _, _, tensor in prepared.signature.each_tensor(arguments)]
        if internals.is_tracing() or any(tensor.is_meta for tensor in tensors):
            detail = "compiled and meta calls have no values to compare"
            self._record(site, prepared, arguments, CheckResult("SKIP", "traced", detail=detail))
            return proceed()
        if prepared.plan and prepared.plan.is_balanced:
            detail = "gathered shards would not be in the sequence's order"
            self._record(site, prepared, arguments, CheckResult("SKIP", "head-tail", detail=detail))
            return proceed()
        # Counted for each op and mesh, so that all ranks of a mesh sample the same calls, and so
        # does every layer in time.
        self._calls_seen[name, mesh] += 1
        if (self._calls_seen[name, mesh] - 1) % self._every:
            return proceed()

        with ops.without_modes(), torch.no_grad():
            diagnosis = Diagnosis(prepared, arguments, self._tolerance)
            states = _random_states(mesh.device_type)
        try:
            result = proceed()
        except Exception as error:
            self._record(
                site, prepared, arguments, CheckResult("FAIL", "error", detail=repr(error))
            )
            raise
        with ops.without_modes(), torch.no_grad():
            drew = not all(map(torch.equal, states, _random_states(mesh.device_type)))
            own = diagnosis.verdict(result, drew or _may_have_own_generator(prepared.entry))
            found = collectives.all_gather_object((dist.get_rank(), own), mesh)
            rank, verdict = max(found, key=lambda item: _severity(item[1]))
            is_first = verdict.status == "FAIL" and not self._first_failure
            self._record(site, prepared, arguments, verdict)
            if is_first:
                self._first_failure.append(self._save(diagnosis, verdict, rank))
        return result

    def _record(
        self, site: Site, prepared: PreparedCall, arguments: Arguments, verdict: CheckResult
    ) -> None:
        if self._csv is None:
            self._csv, self._prints_summary = (
                CsvReport(self._folder, dist.get_rank()),
                dist.get_rank() == 0,
            )
        self._csv.write(row_for(self._call_number, site, prepared, arguments, verdict))
        self.counts[verdict.status] += 1
        if verdict.status == "FAIL" and not self._first_failure:
            name = prepared.signature.name
            what = f"'{verdict.tensor}': " if verdict.tensor else ""
            self._first_failure = [
                f"First failure: call {self._call_number}, {name}, at {site}",
                f"  cause: {verdict.cause} ({what}{verdict.detail})",
            ]
            if verdict.difference and verdict.cause != "non-finite":
                self._first_failure.append(f"  {verdict.difference}")
            if verdict.cause in _ADVICE:
                self._first_failure.append(
                    "  " + _ADVICE[verdict.cause].format(op=shlex.quote(name))
                )
            self._prints_summary |= verdict.cause == "error"

    def _save(self, diagnosis: Diagnosis, verdict: CheckResult, rank: int) -> str:
        """Only the rank that saw the fault has its tensors."""
        if rank != dist.get_rank():
            return f"  Rank {rank} has the inputs for a replay."
        self._prints_summary = True
        if self.report is None:
            return "  No replay file: its folder cannot be written to."
        path = self.report.with_suffix(".pt")
        if problem := replay_file.save(path, diagnosis, verdict, self._replay_bytes):
            return f"  No replay file: {problem}"
        return f"  Replay it: npu-sharding replay {shlex.quote(str(path))}"

    def __str__(self) -> str:
        if not self.counts:
            return "npu_sharding accuracy watch: no call was checked."
        counts = ", ".join(f"{self.counts[status]} {status}" for status in ("PASS", "FAIL", "SKIP"))
        report = self.report or "not written"
        return "\n".join(
            [f"npu_sharding accuracy watch: {counts}. Report: {report}", *self._first_failure]
        )


def _severity(verdict: CheckResult) -> tuple[int, bool]:
    """Replicas that differ explain whatever else a rank finds."""
    return ("PASS", "SKIP", "FAIL").index(verdict.status), verdict.cause == "replicas"


def _may_have_own_generator(entry: RegistryEntry) -> bool:
    """An op may have a generator of its own. A reference refuses such forms by itself."""
    return torch.Tag.nondeterministic_seeded in entry.op.tags and not entry.reference


def _random_states(device_type: str) -> list[torch.Tensor]:
    device = [] if device_type == "cpu" else [torch.get_device_module(device_type).get_rng_state()]
    return [torch.get_rng_state(), *device]
