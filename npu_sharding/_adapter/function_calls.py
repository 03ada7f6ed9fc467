"""Plan and run one eager call of a `sharded` function."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments
from . import function_checks, handler, hooks, internals, ops
from .function_boundary import FunctionBoundary
from .prepared import PreparedCall

#: Stands for an argument such as `self`. The planner neither reads it nor keeps it alive.
OBJECT = "<an object>"
_VALUE_TYPES = (type(None), int, float, str, Enum, torch.dtype, torch.device, torch.Tensor)


def is_value(argument: object) -> bool:
    """Whether an argument can be part of a plan's cache key, and of a compiled graph."""
    if isinstance(argument, (list, tuple)):
        return all(is_value(item) for item in argument)
    return isinstance(argument, _VALUE_TYPES)


def prepare(op: ops.Function, arguments: Arguments, cached: bool = True) -> PreparedCall | None:
    """Return None if the spec is turned off."""
    entry, is_tracing = op.entry, internals.is_tracing()
    if entry and is_tracing:
        entry.was_traced = True
    if entry is None or not entry.is_installed:
        return None
    prepared = handler.prepare(entry, (), arguments, cached and not is_tracing)
    if prepared.mesh.get_coordinate() is None:
        raise ShardingError(f"{op.name()}: this rank is outside the mesh. Skip the call on it.")
    return prepared


def spec_reads(op: ops.Function, name: str) -> bool:
    return op.entry is not None and name in op.entry.spec.arguments_read


def run(op: ops.Function, arguments: Arguments) -> object:
    signature, for_planner, cached = op.signature, dict(arguments), True
    for name, value in arguments.items():
        if name in signature.tensors:
            continue
        if function_checks.holds_tensor(value):
            raise ShardingError(
                f"{signature.name}: '{name}' holds a tensor, but the pattern does not name it. "
                f"Add '{name}: ...' to the pattern."
            )
        if is_value(value):
            continue
        if spec_reads(op, name):
            cached = False  # the object may change between calls, and hash the same
        else:
            for_planner[name] = OBJECT
    prepared = prepare(op, for_planner, cached)
    if prepared is None:
        return op.function(**arguments)

    def proceed() -> object:
        boundary = FunctionBoundary(prepared, arguments)
        result = boundary.local_call.call(op.function, boundary.to_local())
        outputs = boundary.from_local(function_checks.results_of(signature, result))
        return in_container_of(result, outputs)

    try:
        return hooks.call_through_hooks(prepared, arguments, proceed)
    except (SpecError, RuntimeError):
        prepared.require_chunks(arguments)  # a wrong shard is the likelier cause, if there is one
        raise


def in_container_of(result: Any, outputs: Sequence[object]) -> object:
    """Return the outputs as the function returned its `result`: alone, or in its kind of tuple."""
    if len(outputs) == 1:
        return outputs[0]
    if result is None:
        return None
    if hasattr(result, "_fields"):  # a named tuple
        return type(result)(*outputs)
    return type(result)(outputs)
