"""Checks on a call that comes from outside Python: from the command line, or a replay file."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch

from .._adapter import ops
from .._adapter.registry_entry import RegistryEntry
from .._errors import ShardingError

MAX_MESH_DIMS = 8
MAX_TENSOR_DIMS = 64
MAX_SPLIT_FACTOR = 2**16

#: The Python types that each type of a schema takes. A type that is not listed takes any value.
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "bool": (bool,),
    "int": (int,),
    "SymInt": (int,),
    "float": (int, float),
    "Tensor": (torch.Tensor, torch.nn.Parameter),
    "Scalar": (bool, int, float, complex),
    "ScalarType": (torch.dtype, int),
}


def check_mesh(mesh: Sequence[int], max_ranks: int) -> None:
    """Raise `ShardingError` unless `mesh` is the shape of a mesh within the limits."""
    # A damaged replay file may hold sizes of any type.
    if not mesh or not all(type(size) is int and size > 0 for size in mesh):
        raise ShardingError(
            f"the mesh is {list(mesh[:9])}. Its sizes go from 1 up, as in 8 or 2x4."
        )
    if len(mesh) > MAX_MESH_DIMS or math.prod(mesh) > max_ranks:
        raise ShardingError(
            f"the mesh is past the limit of {MAX_MESH_DIMS} dims and {max_ranks:,} ranks."
        )


def schema_type_of(entry: RegistryEntry, name: str) -> str:
    """Return an argument's type as the op's schema spells it, such as `int[]?`; "" if unknown."""
    if not isinstance(entry.op, ops.Function):
        match = re.search(rf"([\w\[\]?]+) {name}[=,)]", ops.schema_text(entry.op))
        return match[1] if match else ""

    # A `sharded` function has no schema. Only its default tells that an argument is a string.
    parameter = entry.spec.signature.parameters[name]
    if parameter.kind == "tensor":
        return "Tensor?"
    if parameter.kind == "tensors":
        return "Tensor[]?"
    if isinstance(parameter.default, str):
        return "str?"
    return ""


def has_schema_type(value: object, schema_type: str, name: str) -> bool:
    """Return whether the argument `name`, whose type is `schema_type`, can take this value."""
    if value is None:
        # In Python, an undefined tensor is None even where the schema has no `?`.
        return schema_type.endswith("?") or schema_type in ("", "Tensor")
    item_type, bracket, _ = schema_type.removesuffix("?").partition("[")
    if bracket:
        if not isinstance(value, (list, tuple)):
            return False
        return all(has_schema_type(item, item_type, name) for item in value)
    if item_type == "int" and isinstance(value, torch.dtype):
        # torch_npu's schemas declare a dtype as an `int`, with a name such as `dst_type`.
        return "type" in name
    if type(value) is int and abs(value) >= 2**63:  # a schema's int has 64 bits
        return False
    return item_type not in _PYTHON_TYPES or type(value) in _PYTHON_TYPES[item_type]
