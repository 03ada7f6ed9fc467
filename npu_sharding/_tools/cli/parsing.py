"""Parse a call as it is typed on the command line: `input=4,256,1024:bf16:S0,S1 epsilon=1e-5`.

Messages quote only the start of what was typed, which may be of any length.
"""

from __future__ import annotations

import ast
import math
import re
import unicodedata
from collections.abc import Sequence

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

#: A placement in our short spelling, or as torch prints it.
_PLACEMENT = re.compile(
    r"""
      # S1, S0/2, Shard(dim=1), _StridedShard(dim=0,sf=2)
      _? (?:S|(?:Strided)?Shard) \(? (?:dim=)? (?P<dim>-?\d{1,9})
      (?: (?:/|,sf=|,split_factor=|,) (?P<split_factor>\d{1,9}) )? \)?
    | # R, Replicate()
      (?P<replicate>R) (?:eplicated?)? (?:\(\))?
    | # P, P(avg), Partial('avg')
      P (?:artial)? (?: \( ['"]? (?P<reduce_op>sum|avg|max|min)? ['"]? \) )?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def parse_call(
    entry: RegistryEntry, words: Sequence[str], mesh: MeshShape
) -> tuple[Arguments, tuple[PlacementInfos, ...]]:
    """Parse NAME=VALUE words. For a list of tensors, its name comes once for each item.

    Returns:
        The arguments by name, with a `TensorInfo` for each tensor, and each tensor's placements.
    """
    signature = entry.spec.signature
    read_by_spec = (entry.spec.reads or "").split()
    parsed: Arguments = {}
    placements_by_id: dict[int, PlacementInfos] = {}  # two `TensorInfo` may be equal
    for word in words:
        name, equals, text = map(str.strip, normalize_width(word).partition("="))
        if not equals or name not in signature.parameters:
            hint = suggest(name, signature.parameters) if equals else ""
            raise ShardingError(
                f"'{word[:80]}' is no argument of {signature.name}. Write NAME=VALUE. {hint}"
            )
        kind = signature.parameters[name].kind
        if name in parsed and kind != "tensors":
            raise ShardingError(f"'{name}' is given twice. Pass it once.")
        if kind not in ("tensor", "tensors"):
            parsed[name] = _parse_scalar(name, text, schema_type_of(entry, name))
            continue
        if text.lower() == "none" and schema_type_of(entry, name).endswith("?"):
            parsed[name] = None
            continue
        info, placements = _parse_tensor(name, text, mesh, has_values=name in read_by_spec)
        placements_by_id[id(info)] = placements
        if kind == "tensor":
            parsed[name] = info
        else:
            earlier_items = parsed.get(name) or []
            parsed[name] = [*earlier_items, info]
    if isinstance(entry.op, ops.Function) and "self" in signature.parameters:
        parsed.setdefault("self", None)  # a command line cannot give a method's object
    arguments = signature.bind((), parsed)
    infos = [info for _, _, info in signature.each_tensor(arguments)]
    return arguments, tuple(placements_by_id[id(info)] for info in infos)


def parse_mesh(text: str) -> MeshShape:
    """Parse `8`, `2x4` or `dp=2,tp=4`. The names of the mesh dims are dropped."""
    without_names = re.sub(r"\b[^\W\d]\w*\s*[=:]", "", normalize_width(text))
    mesh = _parse_sizes(without_names, "the mesh")
    check_mesh(mesh, MAX_RANKS)
    return mesh


def normalize_width(text: str) -> str:
    """Turn the full-width colons, commas and digits of an East Asian keyboard into ASCII."""
    return unicodedata.normalize("NFKC", text)


def _parse_tensor(
    name: str, text: str, mesh: MeshShape, has_values: bool
) -> tuple[TensorInfo, PlacementInfos]:
    """Parse `NUMBERS[:DTYPE][:PLACEMENTS]`, whose last two fields may come in either order.

    The numbers are the shape. But a tensor that the spec lists in `reads=` `has_values`, and they
    are those.
    """
    numbers, *fields = text.split(":")
    info: TensorInfo
    if has_values:
        values = _parse_values(name, numbers)
        info = ReadInfo((len(values),), torch.int64, values=values)
    else:
        info = TensorInfo(_parse_sizes(numbers, f"the shape of '{name}'"), torch.float32)

    dtypes = []
    placement_fields = []
    for field in fields:
        dtype = _parse_dtype(field)
        if dtype is None:
            placement_fields.append(field)
        else:
            dtypes.append(dtype)
    if len(dtypes) > 1:
        raise ShardingError(f"'{name}' has {len(dtypes)} dtypes. Give it one.")
    if dtypes:
        info.dtype = dtypes[0]

    # Every field is parsed before they are counted, so that a misspelt dtype is reported as such.
    placements = (REPLICATE,) * len(mesh)
    for field in placement_fields:
        placements = _parse_placements(name, field, info.ndim)
    if len(placement_fields) > 1:
        raise ShardingError(
            f"'{name}' has a colon between its placements. "
            f"Write {','.join(placement_fields)[:80]}, with one for each mesh dim."
        )
    if len(placements) != len(mesh):
        raise ShardingError(
            f"'{name}' has {len(placements)} placements. Give {len(mesh)}, one for each mesh dim."
        )
    return info, placements


def _parse_sizes(text: str, what: str) -> tuple[int, ...]:
    """Parse `4,256`, `4x256` or `torch.Size([4, 256])`. `what` names the text in errors."""
    sizes = re.findall(r"[^\s,xX*\u00d7]+", text.removeprefix("torch.Size").strip("[]() "))
    if not all(size.isdecimal() for size in sizes):
        raise ShardingError(f"{what} is '{text[:80]}'. Write sizes as 4,256 or 4x256.")
    for size in sizes:
        if len(size) > 1 and size.startswith("0"):
            raise ShardingError(
                f"{what} is '{text[:80]}', which has the size '{size[:20]}'. A comma separates "
                "sizes, so write 4096 and not 4,096."
            )
    # The lengths come first, since `int` raises ValueError for thousands of digits.
    is_too_long = len(sizes) > MAX_TENSOR_DIMS or any(len(size) > 18 for size in sizes)
    if is_too_long or math.prod(max(int(size), 1) for size in sizes) >= 2**59:
        raise ShardingError(
            f"{what} is past the limit of {MAX_TENSOR_DIMS} dims and 2**59 elements."
        )
    return tuple(map(int, sizes))


def _parse_values(name: str, text: str) -> tuple[int, ...]:
    """Parse the values of a 1-D tensor of integers: `32,64` or `tensor([32, 64])`."""
    values = re.findall(r"[^\s,]+", text.removeprefix("tensor").strip("[]() "))
    if not all(re.fullmatch(r"-?(0|[1-9]\d{0,17})", value) for value in values):
        raise ShardingError(
            f"'{name}' is '{text[:80]}'. The plan depends on its values, so write those, as 32,64."
        )
    return tuple(map(int, values))


def _parse_dtype(text: str) -> torch.dtype | None:
    """Parse torch's name for a dtype, or `fp32`, `f16` or `bf16`. Return None for other text."""
    name = text.strip().lower().removeprefix("torch.")
    name = re.sub(r"^(?:fp|(b?)f)(?=\d)", r"\1float", name)
    dtype = vars(torch).get(name)  # `getattr` could import a lazy submodule, such as `onnx`
    return dtype if isinstance(dtype, torch.dtype) else None


def _parse_placements(name: str, text: str, ndim: int) -> PlacementInfos:
    """Parse `S0,P`, or a list as torch prints it: `(Shard(dim=0), Partial(sum))`."""
    without_brackets = re.sub(r"^[\[(](.*)[\])]$", r"\1", text.replace(" ", ""))
    items = re.split(r",(?![^()]*\))", without_brackets.rstrip(","))  # commas outside parentheses
    return tuple(_parse_placement(name, item, ndim) for item in items)


def _parse_placement(name: str, text: str, ndim: int) -> PlacementInfo:
    match = _PLACEMENT.fullmatch(text)
    if match is None:
        raise ShardingError(
            f"'{name}' has '{text[:80]}', which is no dtype and no placement. Write fp32, bf16, "
            "fp16 or int32, and R, S1, S0/2 (strided), P or P(avg)."
        )
    if match["replicate"]:
        return REPLICATE
    if match["dim"] is None:
        reduce_op = match["reduce_op"] or "sum"
        return PlacementInfo("P", reduce_op=reduce_op.lower())
    dim = int(match["dim"])
    split_factor = int(match["split_factor"] or 1)
    if not -ndim <= dim < ndim:
        raise ShardingError(f"'{name}' has {ndim} dims, so it cannot be {text}. Count them from 0.")
    if not 0 < split_factor <= MAX_SPLIT_FACTOR:
        raise ShardingError(
            f"'{name}' is {text}. A split factor goes from 1 to {MAX_SPLIT_FACTOR:,}."
        )
    return PlacementInfo("S", dim % ndim, split_factor)


def _parse_scalar(name: str, text: str, schema_type: str) -> object:
    """Parse an argument that is no tensor. Its type in the schema decides what the text means.

    So `1` may be an int, a list of one int, a string or True, and `half` a dtype or a string.
    """
    value = _parse_literal(text)
    candidates = [value, [value], text]
    if text in ("0", "1"):
        candidates.append(text == "1")
    for candidate in candidates:
        if has_schema_type(candidate, schema_type, name):
            return candidate
    raise ShardingError(
        f"'{name}' is '{text[:80]}', which has the wrong type. It takes {schema_type}."
    )


def _parse_literal(text: str) -> object:
    """Return the text as a Python literal, or else as a dtype, or else as it is."""
    literal = text.capitalize() if text.lower() in ("true", "false", "none") else text
    try:
        if literal.lower().lstrip("+-") == "inf":
            return float(literal)
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return _parse_dtype(text) or text
    return list(value) if isinstance(value, tuple) else value
