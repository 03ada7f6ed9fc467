"""A call as it is typed on the command line: `input=4,256,1024:bf16:S0,S1 epsilon=1e-5`."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

import torch

from ..._adapter.record import OpRecord
from ..._errors import ShardingError, suggest
from ..._notation.rules import REPLICATE, Place, Places
from ..._notation.signature import Arguments, TensorInfo
from ..._planning.chunks import Mesh

_SHORT = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
_PLACE = re.compile(
    r"(?:S|Shard)\(?(?:dim=)?(-?\d+)(?:/([1-9]\d*))?\)?|(R)(?:eplicate)?(?:\(\))?"
    r"|P(?:artial)?(?:\((sum|avg|max|min)?\))?",
    re.IGNORECASE,
)


def parse_sizes(text: str, what: str) -> tuple[int, ...]:
    parts = [part for part in re.split(r"[\s,x]+", text.strip("[]() ")) if part]
    if not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise ShardingError(f"{what} is '{text}'. Write sizes as 4,256 or 4x256.")
    return tuple(map(int, parts))


def parse_mesh(text: str) -> Mesh:
    mesh = parse_sizes(text, "the mesh")
    if not mesh or 0 in mesh:
        raise ShardingError(f"the mesh is '{text}'. Write its sizes from 1 up, as in 8 or 2x4.")
    return mesh


def _dtype(text: str) -> torch.dtype | None:
    found = getattr(torch, _SHORT.get(text, text.removeprefix("torch.")), None)
    return found if isinstance(found, torch.dtype) else None


def _place(name: str, text: str, ndim: int) -> Place:
    if not (match := _PLACE.fullmatch(text.strip())):
        raise ShardingError(
            f"'{name}' has '{text}', which is no dtype and no placement. Write fp32, bf16, fp16 "
            "or int32, and R, S1, S0/2 (strided), P or P(avg)."
        )
    dim, blocks, replicate, op = match.groups()
    if dim is None:
        return REPLICATE if replicate else Place("P", op=(op or "sum").lower())
    if not -ndim <= int(dim) < ndim:
        raise ShardingError(f"'{name}' has {ndim} dims, so it cannot be {text}. Count them from 0.")
    return Place("S", int(dim) % ndim, int(blocks or 1))


def _tensor(name: str, text: str, mesh: Mesh) -> tuple[TensorInfo, Places]:
    sizes, *rest = text.split(":")
    info = TensorInfo(parse_sizes(sizes, f"the shape of '{name}'"), torch.float32)
    places = (REPLICATE,) * len(mesh)
    for part in rest:
        if dtype := _dtype(part):
            info.dtype = dtype
        else:
            places = tuple(_place(name, item, info.ndim) for item in part.strip("[]").split(","))
    if len(places) != len(mesh):
        raise ShardingError(
            f"'{name}' has {len(places)} placements. Give {len(mesh)}, one for each mesh dim."
        )
    return info, places


def _scalar(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _dtype(text) or text
    return list(value) if isinstance(value, tuple) else value


def parse_call(
    entry: OpRecord, words: Sequence[str], mesh: Mesh
) -> tuple[Arguments, tuple[Places, ...]]:
    """A list of tensors is given by repeating its name."""
    signature = entry.spec.signature
    given: Arguments = {}
    places: dict[int, Places] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name not in signature.parameters:
            hint = suggest(name, signature.parameters) if equals else ""
            raise ShardingError(
                f"'{word}' is no argument of {signature.name}. Write NAME=VALUE. {hint}"
            )
        kind = signature.parameters[name].kind
        if name in given and kind != "tensors":
            raise ShardingError(f"'{name}' is given twice. Pass it once.")
        if kind not in ("tensor", "tensors"):
            given[name] = _scalar(text)
            continue
        info, places[id(info)] = _tensor(name, text, mesh)
        given[name] = info if kind == "tensor" else [*given.get(name, []), info]
    arguments = signature.bind((), given)
    return arguments, tuple(places[id(info)] for _, _, info in signature.each_tensor(arguments))
