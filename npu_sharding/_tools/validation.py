"""What the tools accept from a command line or a file: sizes within limits, and typed scalars."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from .._adapter import ops
from .._adapter.registry_entry import RegistryEntry
from .._errors import ShardingError

MAX_MESH_DIMS, MAX_TENSOR_DIMS, MAX_SPLIT_FACTOR = 8, 64, 2**16
_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,), "bool": (bool,), "int": (int,), "SymInt": (int,), "float": (int, float),
    "Tensor": (torch.Tensor, torch.nn.Parameter), "Scalar": (bool, int, float, complex),
    "ScalarType": (torch.dtype, int),
}  # fmt: skip


def check_mesh(mesh: Sequence[Any], ranks: int) -> None:
    if not mesh or not all(type(size) is int and size > 0 for size in mesh):
        raise ShardingError(
            f"the mesh is {list(mesh[:9])}. Its sizes go from 1 up, as in 8 or 2x4."
        )
    if len(mesh) > MAX_MESH_DIMS or math.prod(mesh) > ranks:
        raise ShardingError(
            f"the mesh is past the limit of {MAX_MESH_DIMS} dims and {ranks:,} ranks."
        )


def schema_type_of(entry: RegistryEntry, name: str) -> str:
    """Return an argument's type as the op's schema spells it, such as `int[]?`."""
    if isinstance(entry.op, ops.Function):  # it has no schema, so a default is the only sign
        parameter = entry.spec.signature.parameters[name]
        kinds = {"tensor": "Tensor?", "tensors": "Tensor[]?"}
        return kinds.get(parameter.kind, "str?" if isinstance(parameter.default, str) else "")
    found = re.search(rf"([\w\[\]?]+) {name}[=,)]", ops.schema_text(entry.op))
    return found[1] if found else ""


def has_schema_type(value: Any, kind: str, name: str) -> bool:
    if value is None:
        return kind.endswith("?") or kind in ("", "Tensor")  # an undefined tensor is None too
    item, bracket, _ = kind.removesuffix("?").partition("[")
    if bracket:
        return isinstance(value, (list, tuple)) and all(
            has_schema_type(v, item, name) for v in value
        )
    if item == "int" and isinstance(value, torch.dtype):  # as torch_npu types its dtypes
        return "type" in name
    if type(value) is int and abs(value) >= 2**63:
        return False
    return item not in _TYPES or type(value) in _TYPES[item]
