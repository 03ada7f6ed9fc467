"""The replay file: one failing call, as a dict that `torch.load` opens with `weights_only=True`.

docs/troubleshooting.md describes the format.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._adapter import dtensors, ops
from ..._adapter.internals import pytree
from ..._errors import ShardingError
from ..._notation.rules import PlacementInfo, PlacementInfos
from ..._notation.signature import Arguments
from ..validation import MAX_SPLIT_FACTOR, check_mesh
from .diagnosis import CheckResult, Diagnosis, Tolerance

FORMAT = "npu_sharding.replay"
VERSION = 1
MAX_RANKS = 2**14  # a replay runs them all in one process

#: The keys of the dict, besides `format`, `version` and the optional `communicator_dims`.
_KEY_TYPES: dict[str, type | tuple[type, ...]] = {
    "op": str,
    "mesh": list,
    "placements": dict,
    "arguments": dict,
    "cause": str,
    "tensor": str,
    "detail": str,
    "tolerance": list,
    "actual": (Tensor, NoneType),
    "expected": (Tensor, NoneType),
}
#: A placement's kind and its reduce op, joined.
_REPLICATE_OR_PARTIAL = re.compile(r"R|P(sum|avg|max|min|product|norm \S+)")
_WRONG_FILE_ADVICE = "Pass the .pt file that the accuracy watch wrote beside its report."


class ReplayError(ValueError):
    """A file cannot be replayed."""


@dataclass(frozen=True)
class SavedCall:
    """The content of a replay file. The fields have the names of its keys."""

    op: str
    mesh: tuple[int, ...]
    placements: dict[str, PlacementInfos]
    arguments: Arguments
    cause: str
    tensor: str
    detail: str
    tolerance: Tolerance
    actual: Tensor | None
    expected: Tensor | None
    communicator_dims: tuple[int, ...]


def save(path: Path, diagnosis: Diagnosis, result: CheckResult, max_bytes: int) -> str | None:
    """Write a replay file. Return None, or the reason why none was written."""
    prepared = diagnosis.prepared
    placements = {}
    for name, dtensor_spec in prepared.dtensor_specs.items():
        placements[name] = [
            [placement.kind, placement.dim, placement.split_factor, placement.reduce_op]
            for placement in dtensors.placement_infos_of(dtensor_spec)
        ]
    content = {
        "format": FORMAT,
        "version": VERSION,
        "op": prepared.signature.name,
        "mesh": list(prepared.mesh.shape),
        "placements": placements,
        "arguments": diagnosis.whole_arguments,
        "cause": result.cause,
        "tensor": result.tensor,
        "detail": result.detail,
        "tolerance": list(diagnosis.tolerance),
        "actual": diagnosis.actual,
        "expected": diagnosis.expected,
    }
    if prepared.plan and prepared.plan.call.group_mesh_dims:
        content["communicator_dims"] = list(prepared.plan.call.group_mesh_dims)
    if _tensor_bytes(content) > max_bytes:  # the inputs alone still reproduce the call
        content |= {"actual": None, "expected": None}
    size = _tensor_bytes(content)
    if size > max_bytes:
        return f"the inputs are {size / 2**20:.3g} MiB. Raise NPU_SHARDING_REPLAY_MIB."
    content = pytree.tree_map_only(Tensor, _copy_to_cpu, content)
    unfinished = path.with_suffix(".part")
    try:
        torch.save(content, unfinished)
        unfinished.replace(path)
    except Exception as error:  # training goes on after a full disk or an unpicklable argument
        return str(error)
    return None


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """The clone keeps `torch.save` from writing the whole storage of a view. Strides stay."""
    return tensor.detach().cpu().clone().requires_grad_(tensor.requires_grad)


def _tensor_bytes(tree: object) -> int:
    return sum(tensor.nbytes for tensor in ops.tensors_in(tree))


def load(path: Path) -> SavedCall:
    """Read a replay file. Raise `ReplayError` if it is missing, damaged or something else."""
    content = _read_dict(path)
    for key, key_type in _KEY_TYPES.items():
        if key not in content or not isinstance(content[key], key_type):
            raise ReplayError(f"{path} is damaged: it lacks '{key}'. {_WRONG_FILE_ADVICE}")

    mesh = content["mesh"]
    try:
        check_mesh(mesh, MAX_RANKS)
    except ShardingError as error:
        raise ReplayError(f"{path} cannot be replayed: {error}") from None

    placements = {}
    for name, saved in content["placements"].items():
        if not _is_list(saved, len(mesh)) or not all(map(_is_placement, saved)):
            raise ReplayError(f"{path} is damaged: the placements of '{name}' are not valid.")
        placements[name] = tuple(PlacementInfo(*fields) for fields in saved)

    communicator_dims = content.get("communicator_dims", [])
    if not _are_mesh_dims(communicator_dims, len(mesh)):
        raise ReplayError(f"{path} is damaged: its communicator_dims are no dims of its mesh.")

    tolerance = content["tolerance"]
    if not _is_list(tolerance, 2) or not all(map(_is_tolerance, tolerance)):
        raise ReplayError(f"{path} is damaged: its tolerance is not [rtol, atol].")
    if not all(map(_holds_its_values, ops.tensors_in(content))):
        raise ReplayError(f"{path} is damaged: a tensor in it lacks its values.")

    return SavedCall(
        op=content["op"],
        mesh=tuple(mesh),
        placements=placements,
        arguments=content["arguments"],
        cause=content["cause"],
        tensor=content["tensor"],
        detail=content["detail"],
        tolerance=Tolerance(*tolerance),
        actual=content["actual"],
        expected=content["expected"],
        communicator_dims=tuple(communicator_dims),
    )


def _read_dict(path: Path) -> dict[str, Any]:
    """Return the file's dict, of which only the format and the version have been checked."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # `torch.load` does not verify the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise ReplayError(f"{path} does not exist. {_WRONG_FILE_ADVICE}") from None
    except Exception as error:  # `torch.load` has no exception type of its own
        raise ReplayError(
            f"{path} is truncated, damaged or not a replay file. {_WRONG_FILE_ADVICE}"
        ) from error

    # The types come first, since a tensor's `!=` gives no single bool.
    file_format = content.get("format") if isinstance(content, dict) else None
    if not isinstance(file_format, str) or file_format != FORMAT:
        raise ReplayError(f"{path} is not a replay file. {_WRONG_FILE_ADVICE}")
    version = content.get("version")
    if not isinstance(version, int) or version != VERSION:
        raise ReplayError(
            f"{path} has format version {version}, and this release reads {VERSION}. "
            "Upgrade npu_sharding."
        )
    return content


def _is_list(value: object, length: int) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, (list, tuple)) and len(value) == length


def _is_placement(fields: object) -> bool:
    """Return whether these are the `[kind, dim, split factor, reduce op]` of a placement."""
    if not _is_list(fields, 4) or list(map(type, fields)) != [str, int, int, str]:
        return False
    kind, dim, split_factor, reduce_op = fields
    if kind == "S":
        return dim >= 0 and 0 < split_factor <= MAX_SPLIT_FACTOR and not reduce_op
    if dim != -1 or split_factor != 1:
        return False
    return _REPLICATE_OR_PARTIAL.fullmatch(kind + reduce_op) is not None


def _are_mesh_dims(value: object, ndim: int) -> bool:
    """Return whether it is a list of distinct mesh dims, in order."""
    if not isinstance(value, list) or any(type(item) is not int for item in value):
        return False
    return value == [mesh_dim for mesh_dim in range(ndim) if mesh_dim in value]


def _is_tolerance(value: object) -> bool:
    return value is None or (isinstance(value, (int, float)) and 0 <= value < torch.inf)


def _holds_its_values(tensor: Tensor) -> bool:
    """A meta tensor has no values. A sparse or an expanded one may be far larger than its file."""
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return is_dense and tensor.nbytes <= tensor.untyped_storage().nbytes()
