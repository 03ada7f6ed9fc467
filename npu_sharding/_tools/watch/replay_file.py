"""The replay file: one failing call, as plain data that loads with `weights_only=True`.

docs/troubleshooting.md describes the format.
"""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._adapter import dtensors
from ..._adapter.internals import pytree
from ..._errors import ShardingError
from ..validation import MAX_SPLIT_FACTOR, check_mesh
from .diagnosis import CheckResult, Diagnosis

FORMAT, VERSION = "npu_sharding.replay", 1
MAX_RANKS = 2**14  # a replay runs them all in one process
_REDUCTION = re.compile(r"R|P(sum|avg|max|min|product|norm \S+)")
_FIELDS: dict[str, Any] = {
    "op": str, "mesh": list, "placements": dict, "arguments": dict, "cause": str, "tensor": str,
    "detail": str, "tolerance": list, "actual": (Tensor, type(None)),
    "expected": (Tensor, type(None)),
}  # fmt: skip


class ReplayError(ValueError):
    """A file cannot be replayed."""


def save(path: Path, diagnosis: Diagnosis, verdict: CheckResult, limit: int) -> str | None:
    """Return why nothing was saved, or None."""
    prepared, evidence = diagnosis.prepared, diagnosis.evidence
    record = {
        "format": FORMAT,
        "version": VERSION,
        "op": prepared.signature.name,
        "mesh": list(prepared.mesh.shape),
        "placements": {
            name: [
                [p.kind, p.dim, p.split_factor, p.reduce_op]
                for p in dtensors.placement_infos_of(spec)
            ]
            for name, spec in prepared.dtensor_specs.items()
        },
        "arguments": evidence.arguments,
        "cause": verdict.cause,
        "tensor": verdict.tensor,
        "detail": verdict.detail,
        "tolerance": list(diagnosis.tolerance),
        "actual": evidence.actual,
        "expected": evidence.expected,
    }
    if _size(record) > limit:  # the inputs alone still reproduce the call
        record |= {"actual": None, "expected": None}
    if _size(record) > limit:
        return f"the inputs are {_size(record) / 2**20:.3g} MiB. Raise NPU_SHARDING_REPLAY_MIB."
    record = pytree.tree_map_only(
        Tensor, lambda t: t.detach().cpu().clone().requires_grad_(t.requires_grad), record
    )
    try:
        torch.save(record, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    except Exception as error:  # a full disk, or an argument that does not pickle, ends no run
        return str(error)
    return None


def _size(record: dict[str, Any]) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(record) if isinstance(leaf, Tensor))


def load(path: Path) -> dict[str, Any]:
    fix = "Pass the .pt file that the accuracy watch wrote beside its report."
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        record = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise ReplayError(f"{path} does not exist. {fix}") from None
    except Exception as error:  # torch.load has no exception of its own
        raise ReplayError(f"{path} is truncated, damaged or not a replay file. {fix}") from error
    if (
        not isinstance(record, dict)
        or not isinstance(record.get("format"), str)
        or record["format"] != FORMAT
    ):
        raise ReplayError(f"{path} is not a replay file. {fix}")
    if not isinstance(record.get("version"), int) or record["version"] != VERSION:
        raise ReplayError(
            f"{path} has format version {record.get('version')}, and this release "
            f"reads {VERSION}. Upgrade npu_sharding."
        )
    for name, kind in _FIELDS.items():
        if name not in record or not isinstance(record[name], kind):
            raise ReplayError(f"{path} is damaged: it lacks '{name}'. {fix}")
    try:
        check_mesh(record["mesh"], MAX_RANKS)
    except ShardingError as error:
        raise ReplayError(f"{path} cannot be replayed: {error}") from None
    for name, placements in record["placements"].items():
        if not _is_list(placements, len(record["mesh"])) or not all(map(_is_placement, placements)):
            raise ReplayError(f"{path} is damaged: the placements of '{name}' are not valid.")
    if not _is_list(record["tolerance"], 2) or not all(
        t is None or (isinstance(t, (int, float)) and 0 <= t < torch.inf)
        for t in record["tolerance"]
    ):
        raise ReplayError(f"{path} is damaged: its tolerance is not [rtol, atol].")
    if not all(_holds_its_values(t) for t in pytree.tree_leaves(record) if isinstance(t, Tensor)):
        raise ReplayError(f"{path} is damaged: a tensor in it lacks its values.")
    return record


def _holds_its_values(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return is_dense and tensor.nbytes <= tensor.untyped_storage().nbytes()


def _is_list(value: Any, length: int) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == length


def _is_placement(placement: Any) -> bool:
    if not _is_list(placement, 4) or list(map(type, placement)) != [str, int, int, str]:
        return False
    kind, dim, split_factor, op = placement
    if kind == "S":
        return dim >= 0 and 0 < split_factor <= MAX_SPLIT_FACTOR and not op
    return (dim, split_factor) == (-1, 1) and bool(_REDUCTION.fullmatch(f"{kind}{op}"))
