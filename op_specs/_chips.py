"""How a page tells what the chips refuse or leave unwritten. See docs/chips.md.

A page calls `limits`, `strict_kernel` and `optional_feature`, and `stand_in(chip=...)` enforces
what they record. All of it is read from the vendor's manuals and sources; nothing was measured on
an NPU.

Each function that a page passes here gets, by name, the op's arguments that it asks for; with
`**`, all of them. Give a default to an argument that an older torch_npu lacks.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from npu_sharding import TensorInfo
from npu_sharding.library import Operator

from ._common import Call

T = TypeVar("T")
Condition = Callable[..., object]

CHIPS = ("A2", "A3", "950")
A2_AND_A3 = ("A2", "A3")
ONLY_950 = ("950",)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Limit(NamedTuple):
    """One thing that a chip asks of a call.

    Attributes:
        text: completes the sentence "It takes ...".
        is_kept: whether a call keeps the limit. It may rely on the op's earlier limits. The planner
            passes `TensorInfo` for tensors, and a limit on strides or values must let those pass.
        chips: the chips that have the limit.
    """

    text: str
    is_kept: Condition
    chips: tuple[str, ...] = CHIPS


class _LimitGroup(NamedTuple):
    limits: tuple[Limit, ...]
    when: Condition | None


class _Feature(NamedTuple):
    text: str
    is_used: Condition
    cann: tuple[int, int]
    chips: tuple[str, ...]


# These four go by the op's name in `torch.ops.npu`, with its overload.
_limit_groups: defaultdict[str, list[_LimitGroup]] = defaultdict(list)
_features: defaultdict[str, list[_Feature]] = defaultdict(list)
_strict_kernels: dict[tuple[str, str], Callable[..., object]] = {}  # and then by the chip
#: For each op whose CPU and CUDA kernels are strict now, the chip that they stand for.
strict_chips: dict[str, str] = {}


# What a page declares


def limits(
    ops: Operator | Sequence[Operator], *added: Limit, when: Condition | None = None
) -> None:
    """Add limits to one op or to several. They are checked in the order in which they were added.

    With `when`, they bind only the calls for which that is true.
    """
    for name in _names(ops):
        _limit_groups[name].append(_LimitGroup(added, when))


def float_dtypes(*names: str) -> Limit:
    """Those of the named tensors that a call has must be of a float dtype that the chips have."""

    def is_kept(**call: Tensor | TensorInfo | None) -> bool:
        return all(t is None or t.dtype in FLOAT_DTYPES for t in map(call.get, names))

    return Limit("fp16, bf16 or fp32", is_kept)


def not_empty(*names: str) -> Limit:
    """Those of the named tensors that a call has must have elements."""

    def is_kept(**call: Tensor | TensorInfo | None) -> bool:
        return all(t is None or 0 not in t.shape for t in map(call.get, names))

    return Limit("no empty tensor", is_kept)


def ndim_between(name: str, least: int, most: int) -> Limit:
    def is_kept(**call: Tensor | TensorInfo) -> bool:
        return least <= call[name].ndim <= most

    return Limit(f"an input of {least} to {most} dims", is_kept)


def strict_kernel(
    *ops: Operator, chips: tuple[str, ...] = CHIPS
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorate the function that gives a chip's results where they differ from the reference's.

    Its first parameter, `reference`, takes no arguments and runs the reference on the call.
    """

    def record(function: Callable[..., T]) -> Callable[..., T]:
        for op in ops:
            for chip in chips:
                _strict_kernels[op.name, chip] = function
        return function

    return record


def unwritten(tensor: Tensor) -> Tensor:
    """Stand for a result that a chip allocates and never writes: NaN, or the smallest integer."""
    stale = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min
    return torch.full_like(tensor, stale)


def optional_feature(
    ops: Operator | Sequence[Operator],
    text: str,
    is_used: Condition,
    *,
    cann: tuple[int, int],
    chips: tuple[str, ...] = CHIPS,
) -> None:
    """Note a feature that needs this version of CANN or a later one, and one of these chips.

    `npu-sharding check` skips a sample that uses it where it is missing.
    """
    for name in _names(ops):
        _features[name].append(_Feature(text, is_used, cann, chips))


def shard_keeps_limits(op: Operator, whole: Call, shard: Call) -> bool:
    """Whether each chip that takes the whole call also takes this shard of it.

    Most limits are upper bounds, which every shard keeps. An op with others calls this in `where=`.
    """
    for chip in CHIPS:
        if broken_limit(chip, op.name, shard) and not broken_limit(chip, op.name, whole):
            return False
    return True


# What the stand-in asks. Here `op` is a name in `torch.ops.npu`, and `call` has all its arguments.


def limits_of(op: str) -> list[tuple[str, tuple[str, ...]]]:
    """Return the text of each of an op's limits with the chips that have it, in checking order."""
    pairs = []
    for group in _limit_groups.get(op, ()):
        pairs += [(limit.text, limit.chips) for limit in group.limits]
    for feature in _features.get(op, ()):
        major, minor = feature.cann
        pairs.append((f"{feature.text} only from CANN {major}.{minor} on", feature.chips))
    return list(dict.fromkeys(pairs))


def broken_limit(chip: str, op: str, call: Call) -> str | None:
    """Return the text of the first limit that a call breaks."""
    for group in _limit_groups.get(op, ()):
        on_chip = [limit for limit in group.limits if chip in limit.chips]
        if not on_chip or (group.when and not _call_by_name(group.when, call)):
            continue
        for limit in on_chip:
            if not _call_by_name(limit.is_kept, call):
                return limit.text
    return None


def refusal(chip: str, op: str, call: Call, what: str = "this call") -> str | None:
    """Return the error's text for a call that breaks a limit."""
    limit = broken_limit(chip, op, call)
    if limit is None:
        return None
    return f"npu::{op}: Ascend {chip} refuses {what}. It takes {limit}. Got {_tensors_in(call)}."


def run_strictly(chip: str, op: str, reference: Callable[..., object], call: Call) -> object:
    """Run an op's reference, but raise where the chip would, and give NaN where it writes none."""
    if problem := refusal(chip, op, call):
        raise RuntimeError(problem)
    kernel = _strict_kernels.get((op, chip))
    if kernel is None:
        return reference(**call)
    return _call_by_name(kernel, call | {"reference": lambda: reference(**call)})


def missing_feature(
    chip: str | None, cann: tuple[int, int] | None, op: str, call: Call
) -> str | None:
    """Say why this chip or this version of CANN cannot run a call that others can."""
    for feature in _features.get(op, ()):
        if not _call_by_name(feature.is_used, call):
            continue
        if chip and chip not in feature.chips:
            return f"{feature.text} needs Ascend {' or '.join(feature.chips)}."
        if cann and cann < feature.cann:
            needed, installed = (f"{major}.{minor}" for major, minor in (feature.cann, cann))
            return f"{feature.text} needs CANN {needed}, and this is {installed}."
    return None


def _names(ops: Operator | Sequence[Operator]) -> list[str]:
    return [ops.name] if isinstance(ops, Operator) else [op.name for op in ops]


def _tensors_in(call: Call) -> str:
    """Describe a call's tensors, and the first two of each list of them."""
    described = []
    for name, value in call.items():
        items = value[:2] if isinstance(value, (list, tuple)) else [value]
        for item in items:
            if isinstance(item, (Tensor, TensorInfo)):
                dtype = str(item.dtype).removeprefix("torch.")
                described.append(f"{name} {dtype} {list(item.shape)}")
    return ", ".join(described)


@cache
def _parameter_names(function: Callable[..., object]) -> tuple[str, ...] | None:
    """None stands for all arguments, for a function with `**`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return tuple(parameters)


def _call_by_name(function: Callable[..., T], call: Call) -> T:
    names = _parameter_names(function)
    if names is None:
        return function(**call)
    return function(**{name: call[name] for name in names if name in call})
