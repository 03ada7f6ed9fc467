"""How a page tells what the chips refuse or leave unwritten. See docs/limits.md.

A page calls `limits`, `strict_kernel` and `optional_feature`, and `stand_in(chip=...)` enforces
what they record. All of it is read from the vendor's manuals and sources; nothing was measured on
an NPU.

A limit refuses a call if the vendor's code does, or if the chip would silently compute something
else than the reference. Any other limit is `manual_only`, and just warns.

Each function that a page passes here gets, by name, the op's arguments that it asks for; with
`**`, all of them. Give a default to an argument that an older torch_npu lacks.
"""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from npu_sharding import TensorInfo
from npu_sharding.library import Operator

from . import MODULES_OF_LIMITS
from ._common import Call, TensorLike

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
        is_kept: whether a call keeps the limit. It may rely on the op's earlier limits that
            refuse. The planner passes `TensorInfo` for tensors, and a limit on strides or values
            must let those pass.
        chips: the chips that have the limit.
        manual_only: the vendor's manual forbids such a call, or does not promise it, but no code
            is known to refuse it. It warns and runs. A spec's shards must keep it all the same.
    """

    text: str
    is_kept: Condition
    chips: tuple[str, ...] = CHIPS
    manual_only: bool = False


class ListedLimit(NamedTuple):
    """A limit as `npu-sharding list` shows it."""

    text: str
    chips: tuple[str, ...]
    manual_only: bool


class CpuTensors(NamedTuple):
    """The tensors of an op that are on the CPU when its others are on an NPU."""

    arguments: tuple[str, ...] = ()
    anywhere: tuple[str, ...] = ()  # arguments that may be on either
    results: tuple[int, ...] = ()  # by their position


class _LimitGroup(NamedTuple):
    limits: tuple[Limit, ...]
    when: Condition | None


class _Feature(NamedTuple):
    text: str
    is_used: Condition
    cann: tuple[int, int] | None
    chips: tuple[str, ...]


# These four go by the op's name in `torch.ops.npu`, with its overload.
_limit_groups: defaultdict[str, list[_LimitGroup]] = defaultdict(list)
_features: defaultdict[str, list[_Feature]] = defaultdict(list)
_strict_kernels: dict[tuple[str, str], Callable[..., object]] = {}  # and then by the chip
#: For each op whose CPU and CUDA kernels are strict now, the chip that they stand for.
strict_chips: dict[str, str] = {}
#: For each op that some chips lack altogether, the chips that have it.
_chips_with_op: dict[str, tuple[str, ...]] = {}
#: For each op that has some, by its name in `torch.ops.npu`.
_cpu_tensors: dict[str, CpuTensors] = {}
#: The op and the text of each limit of the manual that this process has warned of.
_warned: set[tuple[str, str]] = set()


# What a page declares


def limits(
    ops: Operator | Sequence[Operator], *added: Limit, when: Condition | None = None
) -> None:
    """Add limits to one op or to several. They are checked in the order in which they were added.

    With `when`, they bind only the calls for which that is true.
    """
    for name in _names(ops):
        _limit_groups[name].append(_LimitGroup(added, when))


def only_on(chips: tuple[str, ...], ops: Sequence[Operator], instead: str) -> None:
    """Note that the other chips refuse every call of these ops. `npu-sharding check` skips them."""
    others = tuple(chip for chip in CHIPS if chip not in chips)
    limits(ops, Limit(f"no call of this op: use {instead}", lambda: False, others))
    for name in _names(ops):
        _chips_with_op[name] = chips


def keeps_on_cpu(op: Operator, arguments: str, outputs: str = "", anywhere: str = "") -> None:
    """Name the tensors that a chip's kernel takes and gives on the CPU, for the stand-in device."""
    results = tuple(op.outputs.index(name) for name in outputs.split())
    _cpu_tensors[op.name] = CpuTensors(tuple(arguments.split()), tuple(anywhere.split()), results)


def refused_on(chips: tuple[str, ...], limit: Limit) -> tuple[Limit, Limit]:
    """Divide a limit of all chips: the code for these refuses, and the others have the manual's."""
    others = tuple(chip for chip in CHIPS if chip not in chips)
    return (
        limit._replace(chips=chips, manual_only=False),
        limit._replace(chips=others, manual_only=True),
    )


def float_dtypes(*names: str) -> Limit:
    """Those of the named tensors that a call has must be of a float dtype that the chips have."""

    def is_kept(**call: Tensor | TensorInfo | None) -> bool:
        return all(t is None or t.dtype in FLOAT_DTYPES for t in map(call.get, names))

    return Limit("fp16, bf16 or fp32", is_kept)


def not_empty(*names: str) -> Limit:
    """Those of the named tensors that a call has must have elements, by the manual."""

    def is_kept(**call: Tensor | TensorInfo | None) -> bool:
        return all(t is None or 0 not in t.shape for t in map(call.get, names))

    return Limit("no empty tensor", is_kept, manual_only=True)


def ndim_between(name: str, least: int, most: int, *, manual_only: bool = False) -> Limit:
    def is_kept(**call: Tensor | TensorInfo) -> bool:
        return least <= call[name].ndim <= most

    return Limit(f"an input of {least} to {most} dims", is_kept, manual_only=manual_only)


def passes(require: Callable[..., None], call: Call) -> bool:
    """Whether a page's check raises no ValueError for a call. This is for a `when=` of `limits`.

    The reference refuses any other call and says why, so the limits need not cope with those.
    """
    try:
        _call_by_name(require, call)
    except ValueError:
        return False
    return True


def is_transposed_view(tensor: TensorLike) -> bool:
    """Whether its last two dims are swapped in memory. A `TensorInfo` never counts as that."""
    if not isinstance(tensor, Tensor) or tensor.ndim < 2 or tensor.is_contiguous():
        return False
    return tensor.stride()[-2:] == (1, tensor.shape[-2])


def strict_kernel(
    *ops: Operator, chips: tuple[str, ...] = CHIPS
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorate the function that gives a chip's results where they differ from the reference's.

    Its first parameter, `reference`, runs the reference on the call. Keyword arguments to it
    replace the call's own.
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
    cann: tuple[int, int] | None = None,
    chips: tuple[str, ...] = CHIPS,
) -> None:
    """Note a feature that needs this version of CANN or a later one, and one of these chips.

    `npu-sharding check` skips a sample that uses it where it is missing.
    """
    for name in _names(ops):
        _features[name].append(_Feature(text, is_used, cann, chips))


def shard_keeps_limits(op: Operator, whole: Call, shard: Call) -> bool:
    """Whether, on each chip that takes the whole call, this shard keeps every limit that it does.

    Most limits are upper bounds, which every shard keeps. An op with others calls this in `where=`.
    """
    for chip in CHIPS:
        if shard_limits := broken_limits(chip, op.name, shard):
            whole_limits = broken_limits(chip, op.name, whole)
            takes_whole = all(limit.manual_only for limit in whole_limits)
            if takes_whole and any(limit not in whole_limits for limit in shard_limits):
                return False
    return True


# What the stand-in asks. Here `op` is a name in `torch.ops.npu`, and `call` has all its arguments.


@cache
def _import_all_limits() -> None:
    for name in MODULES_OF_LIMITS:
        importlib.import_module(name)


def cpu_tensors_of(op: str) -> CpuTensors:
    _import_all_limits()
    return _cpu_tensors.get(op, CpuTensors())


def limits_of(op: str) -> list[ListedLimit]:
    """Return an op's limits, in the order in which they were added."""
    _import_all_limits()
    listed = []
    for group in _limit_groups.get(op, ()):
        listed += [ListedLimit(each.text, each.chips, each.manual_only) for each in group.limits]
    for feature in _features.get(op, ()):
        if feature.cann is None:
            continue
        major, minor = feature.cann
        text = f"{feature.text} only from CANN {major}.{minor} on"
        listed.append(ListedLimit(text, feature.chips, manual_only=False))
    return list(dict.fromkeys(listed))


def broken_limits(chip: str, op: str, call: Call) -> list[Limit]:
    """Return the first limit that refuses a call; if none does, all of the manual's it breaks."""
    _import_all_limits()
    if refusing := next(_broken(chip, op, call, manual_only=False), None):
        return [refusing]
    return list(_broken(chip, op, call, manual_only=True))


def _broken(chip: str, op: str, call: Call, manual_only: bool) -> Iterator[Limit]:
    for group in _limit_groups.get(op, ()):
        wanted = [x for x in group.limits if chip in x.chips and x.manual_only == manual_only]
        if not wanted or (group.when and not _call_by_name(group.when, call)):
            continue
        for limit in wanted:
            if not _call_by_name(limit.is_kept, call):
                yield limit


def describe_breach(chip: str, op: str, limit: Limit, call: Call, what: str = "this call") -> str:
    """Return the text of the error or the warning for a call that breaks a limit."""
    if limit.manual_only:
        problem = (
            f"Ascend {chip} may run {what}, but its manual does not promise that. "
            f"It asks for {limit.text}"
        )
    else:
        problem = f"Ascend {chip} refuses {what}. It takes {limit.text}"
    return f"npu::{op}: {problem}. Got {_tensors_in(call)}."


def run_strictly(
    chip: str, op: str, reference: Callable[..., object], call: Call, manual_raises: bool = False
) -> object:
    """Run an op's reference, but raise where the chip would, and give NaN where it writes none.

    A limit that only the manual has warns, once in a process, or else raises with `manual_raises`.
    """
    for limit in broken_limits(chip, op, call):
        if manual_raises or not limit.manual_only:
            raise RuntimeError(describe_breach(chip, op, limit, call))
        if (op, limit.text) not in _warned:
            warnings.warn(describe_breach(chip, op, limit, call), stacklevel=2)
            _warned.add((op, limit.text))
    kernel = _strict_kernels.get((op, chip))
    if kernel is None:
        return reference(**call)
    return _call_by_name(kernel, call | {"reference": partial(reference, **call)})


def missing_op(chip: str | None, op: str) -> str | None:
    """Say why this chip can run no call of an op."""
    _import_all_limits()
    chips = _chips_with_op.get(op, CHIPS)
    if chip is None or chip in chips:
        return None
    return f"the op needs Ascend {' or '.join(chips)}."


def missing_feature(
    chip: str | None, cann: tuple[int, int] | None, op: str, call: Call
) -> str | None:
    """Say why this chip or this version of CANN cannot run a call that others can."""
    if reason := missing_op(chip, op):
        return reason
    for feature in _features.get(op, ()):
        if not _call_by_name(feature.is_used, call):
            continue
        if chip and chip not in feature.chips:
            return f"{feature.text} needs Ascend {' or '.join(feature.chips)}."
        if cann and feature.cann and cann < feature.cann:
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
