"""A call as it is typed on the command line: `input=4,256,1024:bf16:S0,S1 epsilon=1e-5`."""

from __future__ import annotations

import ast
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch

from ..._adapter import ops
from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError, suggest
from ..._notation.rules import REPLICATE, PlacementInfo, PlacementInfos
from ..._notation.signature import Arguments, ReadInfo, TensorInfo
from ..._planning.chunks import MeshShape
from ..validation import (
    MAX_SPLIT_FACTOR,
    MAX_TENSOR_DIMS,
    check_mesh,
    has_schema_type,
    schema_type_of,
)

MAX_RANKS = 2**20
_PLACEMENT = re.compile(
    r"_?(?:S|(?:Strided)?Shard)\(?(?:dim=)?(-?\d{1,9})(?:(?:/|,sf=|,split_factor=|,)(\d{1,9}))?\)?"
    r"|(R)(?:eplicated?)?(?:\(\))?|P(?:artial)?(?:\(['\"]?(sum|avg|max|min)?['\"]?\))?",
    re.IGNORECASE,
)


def normalize_width(text: str) -> str:
    """Turn the full-width colons, commas and digits of an East Asian keyboard into ASCII."""
    return unicodedata.normalize("NFKC", text)


def parse_sizes(text: str, what: str) -> tuple[int, ...]:
    parts = re.findall(r"[^\s,xX*\u00d7]+", text.removeprefix("torch.Size").strip("[]() "))
    if not all(part.isdecimal() for part in parts):
        raise ShardingError(f"{what} is '{text[:80]}'. Write sizes as 4,256 or 4x256.")
    if padded := [part for part in parts if len(part) > 1 and part[0] == "0"]:
        raise ShardingError(
            f"{what} is '{text[:80]}', which has the size '{padded[0][:20]}'. A comma separates "
            "sizes, so write 4096 and not 4,096."
        )
    is_long = len(parts) > MAX_TENSOR_DIMS or any(len(part) > 18 for part in parts)
    if is_long or math.prod(max(int(part), 1) for part in parts) >= 2**59:
        raise ShardingError(
            f"{what} is past the limit of {MAX_TENSOR_DIMS} dims and 2**59 elements."
        )
    return tuple(map(int, parts))


def parse_mesh(text: str) -> MeshShape:
    """The dims may have names, as in dp=2,tp=4."""
    mesh = parse_sizes(re.sub(r"\b[^\W\d]\w*\s*[=:]", "", normalize_width(text)), "the mesh")
    check_mesh(mesh, MAX_RANKS)
    return mesh


def _parse_dtype(text: str) -> torch.dtype | None:
    name = text.strip().lower().removeprefix("torch.")
    name = re.sub(r"^(?:fp|(b?)f)(?=\d)", r"\1float", name)
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def _parse_placement(name: str, text: str, ndim: int) -> PlacementInfo:
    if not (match := _PLACEMENT.fullmatch(text)):
        raise ShardingError(
            f"'{name}' has '{text[:80]}', which is no dtype and no placement. Write fp32, bf16, "
            "fp16 or int32, and R, S1, S0/2 (strided), P or P(avg)."
        )
    dim, split_factor, replicate, op = match.groups()
    if dim is None:
        return REPLICATE if replicate else PlacementInfo("P", reduce_op=(op or "sum").lower())
    if not -ndim <= int(dim) < ndim:
        raise ShardingError(f"'{name}' has {ndim} dims, so it cannot be {text}. Count them from 0.")
    if not 0 < int(split_factor or 1) <= MAX_SPLIT_FACTOR:
        raise ShardingError(
            f"'{name}' is {text}. A split factor goes from 1 to {MAX_SPLIT_FACTOR:,}."
        )
    return PlacementInfo("S", int(dim) % ndim, int(split_factor or 1))


def _parse_values(name: str, text: str) -> tuple[int, ...]:
    parts = re.findall(r"[^\s,]+", text.removeprefix("tensor").strip("[]() "))
    if not all(re.fullmatch(r"-?(0|[1-9]\d{0,17})", part) for part in parts):
        raise ShardingError(
            f"'{name}' is '{text[:80]}'. The plan depends on its values, so write those, as 32,64."
        )
    return tuple(map(int, parts))


def _parse_tensor(
    name: str, text: str, mesh: MeshShape, is_read: bool
) -> tuple[TensorInfo, PlacementInfos]:
    """Of a tensor that the spec reads, the numbers are the values. Of any other, the shape."""
    numbers, *rest = text.split(":")
    if is_read:
        values = _parse_values(name, numbers)
        info: TensorInfo = ReadInfo((len(values),), torch.int64, values=values)
    else:
        info = TensorInfo(parse_sizes(numbers, f"the shape of '{name}'"), torch.float32)
    dtypes = [dtype for dtype in map(_parse_dtype, rest) if dtype]
    if len(dtypes) > 1:
        raise ShardingError(f"'{name}' has {len(dtypes)} dtypes. Give it one.")
    info.dtype = dtypes[0] if dtypes else info.dtype
    lists = [part for part in rest if not _parse_dtype(part)]
    placements = (REPLICATE,) * len(mesh)
    for part in lists:
        listed = re.sub(r"^[\[(](.*)[\])]$", r"\1", part.replace(" ", "")).rstrip(",")
        items = re.split(r",(?![^()]*\))", listed)  # at the commas outside parentheses
        placements = tuple(_parse_placement(name, item, info.ndim) for item in items)
    if len(lists) > 1:
        raise ShardingError(
            f"'{name}' has a colon between its placements. Write {','.join(lists)[:80]}, with one "
            "for each mesh dim."
        )
    if len(placements) != len(mesh):
        raise ShardingError(
            f"'{name}' has {len(placements)} placements. Give {len(mesh)}, one for each mesh dim."
        )
    return info, placements


def _parse_scalar(name: str, text: str, kind: str) -> Any:
    """Return the first reading of the text that has the schema's type."""
    try:
        word = text.capitalize() if text.lower() in ("true", "false", "none") else text
        value = float(word) if word.lower().lstrip("+-") == "inf" else ast.literal_eval(word)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = _parse_dtype(text) or text
    value = list(value) if isinstance(value, tuple) else value
    for reading in (value, [value], text, {"0": False, "1": True}.get(text, text)):
        if has_schema_type(reading, kind, name):
            return reading
    raise ShardingError(f"'{name}' is '{text[:80]}', which has the wrong type. It takes {kind}.")


def parse_call(
    entry: RegistryEntry, words: Sequence[str], mesh: MeshShape
) -> tuple[Arguments, tuple[PlacementInfos, ...]]:
    """A list of tensors is given by repeating its name."""
    signature = entry.spec.signature
    given: Arguments = {}
    placements: dict[int, PlacementInfos] = {}
    for word in words:
        name, equals, text = map(str.strip, normalize_width(word).partition("="))
        if not equals or name not in signature.parameters:
            hint = suggest(name, signature.parameters) if equals else ""
            raise ShardingError(
                f"'{word[:80]}' is no argument of {signature.name}. Write NAME=VALUE. {hint}"
            )
        kind = signature.parameters[name].kind
        if name in given and kind != "tensors":
            raise ShardingError(f"'{name}' is given twice. Pass it once.")
        if kind not in ("tensor", "tensors"):
            given[name] = _parse_scalar(name, text, schema_type_of(entry, name))
            continue
        if text.lower() == "none" and schema_type_of(entry, name).endswith("?"):
            given[name] = None
            continue
        info, placements[id(info)] = _parse_tensor(
            name, text, mesh, name in (entry.spec.reads or "").split()
        )
        given[name] = info if kind == "tensor" else [*(given.get(name) or []), info]
    if isinstance(entry.op, ops.Function) and "self" in signature.parameters:
        given.setdefault("self", None)  # a method's object cannot be typed
    arguments = signature.bind((), given)
    return arguments, tuple(placements[id(info)] for _, _, info in signature.each_tensor(arguments))
