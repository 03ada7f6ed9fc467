"""Make the built-in ops' kernels as strict as a chip's. The ops' pages have the limits."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.utils.checkpoint

from .._adapter import hooks, internals, ops, plan_cache, registry
from .._errors import ShardingError
from .._notation.signature import Arguments
from .._planning.plan import Plan
from ..op_specs._chips import (
    broken_limit,
    missing_feature,
    refusal,
    run_strictly,
    strict_chips,
)

#: Runs an op in place of its reference. It gets that reference, and the arguments by name.
Wrapper = Callable[[Callable[..., object], Arguments], object]
#: The wrappers in force, by the op's name in `torch.ops.npu`.
_wrappers: dict[str, Wrapper] = {}
#: The ops whose CPU and CUDA kernels look in `_wrappers`.
_wrappable: set[str] = set()
_library = torch.library.Library("npu", "IMPL")


def reason_to_skip(chip: str | None, device: str, op: ops.Op, call: Arguments) -> str | None:
    """Say why a sample cannot run on this chip, or on the NPU and the CANN that are here."""
    cann = None
    if device.startswith("npu"):
        npu = sys.modules["torch_npu"].npu
        if re.search("950|910_95", npu.get_device_name()):
            chip = "950"
        cann = _cann_version(npu)
    return missing_feature(chip, cann, _short_name(op.name()), call)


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
    """The wrapper that makes one op as strict as a chip."""

    chip: str
    op: str

    def __call__(self, reference: Callable[..., object], call: Arguments) -> object:
        return run_strictly(self.chip, self.op, reference, call)


def strict_wrappers(chip: str) -> dict[str, Wrapper]:
    """Return, for `wrapped_kernels`, what makes each built-in op as strict as this chip."""
    return {name: _StrictWrapper(chip, name) for name in built_in_ops()}


def _require_shards_within_limits(plan: Plan) -> None:
    """Raise on every rank, before it sends, what a strict kernel would raise on any of them.

    A limit that only the whole call breaks, such as a number of rows, does not count, since no
    kernel sees the whole call.
    """
    strict = _wrappers.get(_short_name(plan.call.signature.name))
    if not isinstance(strict, _StrictWrapper):
        return
    # A body makes calls of its own, which keep every limit that the whole call keeps.
    if plan.runs_body and not broken_limit(strict.chip, strict.op, plan.call.arguments):
        return
    what = "a rank's shard of this call" if plan.splits else "this call"
    for shard in plan.shard_calls():
        if problem := refusal(strict.chip, strict.op, shard, what):
            raise ShardingError(problem)


hooks.plan_checks.append(_require_shards_within_limits)


@contextmanager
def wrapped_kernels(wrappers: Mapping[str, Wrapper]) -> Iterator[None]:
    """For a while, run the named ops of `torch.ops.npu` through these, on CPU and CUDA tensors."""
    before = dict(_wrappers)
    try:
        set_wrappers(before | dict(wrappers))
        yield
    finally:
        set_wrappers(before)


def set_wrappers(wrappers: dict[str, Wrapper]) -> None:
    global _wrappers
    for name in wrappers.keys() - _wrappable:
        _make_wrappable(name, built_in_ops()[name])
    if wrappers != _wrappers:
        plan_cache.forget_plans()  # they were checked against other limits
    _wrappers = wrappers
    strict_chips.clear()
    for name, wrapper in wrappers.items():
        if isinstance(wrapper, _StrictWrapper):
            strict_chips[name] = wrapper.chip


def _make_wrappable(name: str, op: ops.Op) -> None:
    """Replace an op's CPU and CUDA kernels, once, with one that looks in `_wrappers`."""
    signature, reference = ops.signature_of(op), registry.entries[op].reference
    assert reference is not None

    def kernel(*args: object, **kwargs: object) -> object:
        if (wrapper := _wrappers.get(name)) is None:
            return reference(*args, **kwargs)
        return wrapper(reference, signature.defaults | signature.name_arguments(args, kwargs))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the override, which is intended
        for key in ("CPU", "CUDA"):
            # torch.library refuses a second Python kernel for a key that it has noted here.
            internals.python_kernels.discard(f"npu/{name}/{key}")
            _library.impl(name, kernel, key)
    _wrappable.add(name)
