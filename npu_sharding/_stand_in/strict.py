"""Make the built-in ops' kernels as strict as a chip's. The ops' pages have the limits."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType

import torch
import torch.utils.checkpoint

from .._adapter import hooks, ops, plan_cache, registry
from .._errors import ShardingError
from .._notation.form import Kernel
from .._notation.signature import Arguments
from .._planning.plan import Plan
from ..op_specs._chips import (
    Limit,
    broken_limits,
    describe_breach,
    missing_feature,
    missing_op,
    run_strictly,
    strict_chips,
)
from . import machine, patches

#: Runs an op in place of its reference. It gets that reference, and the arguments by name.
Wrapper = Callable[[Callable[..., object], Arguments], object]
#: The wrappers in force, by the op's name in `torch.ops.npu`.
_wrappers: dict[str, Wrapper] = {}
#: The ops whose CPU and CUDA kernels look in `_wrappers`.
_wrappable: set[str] = set()


def reason_to_skip(chip: str | None, device: str, op: ops.Op, call: Arguments) -> str | None:
    """Say why a sample cannot run on this chip, or on the NPU and the CANN that are here."""
    cann = _cann_version(sys.modules["torch_npu"].npu) if device.startswith("npu") else None
    return missing_feature(chip_at_hand(chip, device), cann, _short_name(op.name()), call)


def reason_to_skip_op(chip: str | None, device: str, op: ops.Op) -> str | None:
    """Say why no call of an op can run on this chip, or on the NPU that is here."""
    return missing_op(chip_at_hand(chip, device), _short_name(op.name()))


def chip_at_hand(chip: str | None, device: str) -> str | None:
    """Return the model of the NPU; or, on another device or an unknown model, the named chip."""
    if not device.startswith("npu"):
        return chip
    model = machine.chip_name(sys.modules["torch_npu"].npu.get_device_name())
    return model if model in machine.DEVICE_NAMES else chip or machine.DEFAULT_CHIP


def _cann_version(npu: ModuleType) -> tuple[int, int] | None:
    """Read the first two numbers of a version such as 8.3.RC1 or 8.5.0, if torch_npu tells it."""
    if not hasattr(npu.utils, "get_cann_version"):
        return None
    found = re.match(r"(\d+)\.(\d*)", npu.utils.get_cann_version())
    if found is None:
        return None
    return int(found[1]), int(found[2] or 0)


def _short_name(qualified_name: str) -> str:
    return qualified_name.removeprefix("npu::")


def built_in_ops() -> dict[str, ops.Op]:
    """Return the ops of `torch.ops.npu` that have a reference, by their names there."""
    return {
        _short_name(op.name()): op
        for op, entry in registry.entries.items()
        if entry.reference and op.namespace == "npu"
    }


@dataclass(frozen=True)
class _StrictWrapper:
    """The wrapper that makes one op as strict as a chip.

    With `manual_raises`, a limit that only the manual has raises too, in place of its warning.
    """

    chip: str
    op: str
    manual_raises: bool = False

    def __call__(self, reference: Callable[..., object], call: Arguments) -> object:
        return run_strictly(self.chip, self.op, reference, call, self.manual_raises)

    def raising_limit(self, call: Arguments) -> Limit | None:
        """Return the limit for which this call would raise."""
        for limit in broken_limits(self.chip, self.op, call):
            if self.manual_raises or not limit.manual_only:
                return limit
        return None


def strict_wrappers(chip: str) -> dict[str, Wrapper]:
    """Return the wrappers that make each built-in op as strict as this chip."""
    return {name: _StrictWrapper(chip, name) for name in built_in_ops()}


def _require_shards_within_limits(plan: Plan) -> None:
    """Raise on every rank, before it sends, what a strict kernel would raise on any of them.

    A limit that only the whole call breaks, such as a number of rows, does not count, since no
    kernel sees the whole call. A warning is left to the kernel of each rank that it concerns.
    """
    strict = _wrappers.get(_short_name(plan.call.signature.name))
    if not isinstance(strict, _StrictWrapper):
        return
    # To compare a symbolic size would recompile the graph for it, or raise if it has no value yet.
    if any(isinstance(size, torch.SymInt) for tensor in plan.call.inputs for size in tensor.shape):
        return
    # A body makes calls of its own, which keep every limit that the whole call keeps.
    if plan.runs_body and not strict.raising_limit(plan.call.arguments):
        return
    what = "a rank's shard of this call" if plan.splits else "this call"
    for shard in plan.shard_calls():
        if limit := strict.raising_limit(shard):
            raise ShardingError(describe_breach(strict.chip, strict.op, limit, shard, what))


hooks.plan_checks.append(_require_shards_within_limits)


@contextmanager
def wrapped_kernels(wrappers: Mapping[str, Wrapper]) -> Iterator[None]:
    """For a while, run the named ops of `torch.ops.npu` through these, on CPU and CUDA tensors.

    This is how specs are proven, and their shards must keep the manual's limits too. So here those
    of `strict_wrappers` raise for every limit, where under `set_wrappers` some only warn.
    """
    before = dict(_wrappers)
    added = dict(wrappers)
    for name, wrapper in wrappers.items():
        if isinstance(wrapper, _StrictWrapper):
            added[name] = replace(wrapper, manual_raises=True)
    try:
        set_wrappers(before | added)
        yield
    finally:
        set_wrappers(before)


def set_wrappers(wrappers: dict[str, Wrapper]) -> None:
    global _wrappers
    if new := wrappers.keys() - _wrappable:
        patches.apply([patches.for_strict_kernels(new, _wrappable_kernel)])
        _wrappable.update(new)
    if wrappers != _wrappers:
        plan_cache.forget_plans()  # they were checked against other limits
    _wrappers = wrappers
    strict_chips.clear()
    for name, wrapper in wrappers.items():
        if isinstance(wrapper, _StrictWrapper):
            strict_chips[name] = wrapper.chip


def _wrappable_kernel(name: str) -> Kernel:
    """Return a kernel for an op that looks in `_wrappers`."""
    op = built_in_ops()[name]
    signature, reference = ops.signature_of(op), registry.entries[op].reference
    assert reference is not None

    def kernel(*args: object, **kwargs: object) -> object:
        if (wrapper := _wrappers.get(name)) is None:
            return reference(*args, **kwargs)
        return wrapper(reference, signature.defaults | signature.name_arguments(args, kwargs))

    return kernel
