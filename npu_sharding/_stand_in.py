"""Run a trainer's NPU code on a machine with no NPU. See docs/chips.md."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.utils.checkpoint

from ._adapter import hooks, internals, ops, plan_cache, registry
from ._errors import ShardingError
from ._planning.plan import Plan
from .op_specs._chips import (
    CHIPS,
    broken_limit,
    limits_of,
    missing_feature,
    refusal,
    run_strictly,
    strict_chips,
)

__all__ = ["CHIPS", "limits_of", "reason_to_skip", "stand_in", "strict_wrappers", "wrapped_kernels"]

#: Runs an op, given its reference and its arguments by name.
Wrapper = Callable[[Callable[..., Any], dict[str, Any]], Any]
_wrappers: dict[str, Wrapper] = {}
_wrappable: set[str] = set()
_library = torch.library.Library("npu", "IMPL")


def stand_in(chip: str | None = None) -> None:
    """Let code that was written for an Ascend NPU run on the CPU. Call it first, in each process.

    Without the torch_npu wheel, `import torch_npu` then gives a module of this package's ops.
    With the wheel but no NPU, optimizers, checkpointing and compiled attention then work.

    Args:
        chip: "A2", "A3" or "950" makes the CPU and CUDA kernels as strict as that chip: they
            refuse what it refuses, and give NaN where it writes nothing. The last call decides.
    """
    if chip is not None and chip not in CHIPS:
        raise ValueError(f"chip={chip!r} is unknown. Pass {', '.join(map(repr, CHIPS))} or None.")
    if "torch_npu" not in sys.modules:  # importing npu_sharding has imported a real one
        _add_modules()
    elif "torch_npu._C" in sys.modules and not sys.modules["torch_npu"].npu.is_available():
        _spare_the_missing_device()
    _wrap(strict_wrappers(chip) if chip else {})


def _add_modules() -> None:
    def module(name: str, **members: Any) -> ModuleType:
        def missing(attribute: str) -> Any:
            raise AttributeError(
                f"npu_sharding's stand-in has no {name}.{attribute}. It has the ops that "
                "`npu-sharding list` shows, and no device. The rest needs the torch_npu wheel."
            )

        spec = importlib.machinery.ModuleSpec(name, None, origin="stand-in", is_package=True)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(sys.modules[name]).update(members, __getattr__=missing)
        return sys.modules[name]

    names = {name.partition(".")[0] for name in _built_in()}
    device = module("torch_npu.npu", is_available=lambda: False, device_count=lambda: 0)
    members = {name: getattr(torch.ops.npu, name) for name in names}
    module("torch_npu", npu=device, __version__=torch.__version__.partition("+")[0], **members)
    vars(torch).setdefault("npu", device)


def _spare_the_missing_device() -> None:
    """torch_npu makes its device checkpointing's default, and asks for its model in two places."""
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("cpu")
    answers = {
        ("torch.optim.optimizer", "_get_foreach_kernels_supported_devices"): lambda: ["cuda"],
        ("torch_npu.op_plugin.meta._meta_registrations", "get_soc_version"): lambda: 0,
    }
    for (module, name), answer in answers.items():
        if hasattr(sys.modules.get(module), name):
            setattr(sys.modules[module], name, answer)


def reason_to_skip(chip: str | None, device: str, op: ops.Op, call: dict[str, Any]) -> str | None:
    """Say why a sample cannot run on this chip, or on the NPU and the CANN that are here."""
    cann = None
    if device.startswith("npu"):
        npu = sys.modules["torch_npu"].npu
        chip = "950" if re.search("950|910_95", npu.get_device_name()) else chip
        version = getattr(npu.utils, "get_cann_version", str)()
        if found := re.match(r"(\d+)\.(\d*)", version):  # 8.3.RC1, 8.5.0
            cann = int(found[1]), int(found[2] or 0)
    return missing_feature(chip, cann, op.name().removeprefix("npu::"), call)


def _built_in() -> dict[str, ops.Op]:
    found = (op for op, entry in registry.entries.items() if entry.reference)
    return {op.name().removeprefix("npu::"): op for op in found if op.namespace == "npu"}


@dataclass(frozen=True)
class _Strict:
    """The wrapper that makes one op as strict as a chip."""

    chip: str
    op: str

    def __call__(self, reference: Callable[..., Any], call: dict[str, Any]) -> Any:
        return run_strictly(self.chip, self.op, reference, call)


def strict_wrappers(chip: str) -> dict[str, Wrapper]:
    return {name: _Strict(chip, name) for name in _built_in()}


def _require_shards_within_limits(plan: Plan) -> None:
    """Raise on every rank, before it sends, what a strict kernel would raise on any of them.

    A limit that only the whole call breaks, such as a number of rows, binds no kernel.
    """
    strict = _wrappers.get(plan.call.signature.name.removeprefix("npu::"))
    if not isinstance(strict, _Strict):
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
        _wrap(before | dict(wrappers))
        yield
    finally:
        _wrap(before)


def _wrap(wrappers: dict[str, Wrapper]) -> None:
    global _wrappers
    for name in wrappers.keys() - _wrappable:
        _make_wrappable(name, _built_in()[name])
    if wrappers != _wrappers:
        plan_cache.forget_plans()  # they were held against other limits
    _wrappers = wrappers
    strict_chips.clear()
    strict_chips.update({name: w.chip for name, w in wrappers.items() if isinstance(w, _Strict)})


def _make_wrappable(name: str, op: ops.Op) -> None:
    """Put a kernel over the reference, once. From then on a switch only changes `_wrappers`."""
    signature, reference = ops.signature_of(op), registry.entries[op].reference
    assert reference is not None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (wrapper := _wrappers.get(name)) is None:
            return reference(*args, **kwargs)
        return wrapper(reference, signature.defaults | signature.name_arguments(args, kwargs))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the override, which is intended
        for key in ("CPU", "CUDA"):
            internals.python_kernels.discard(f"npu/{name}/{key}")
            _library.impl(name, kernel, key)
    _wrappable.add(name)
