"""Add to DTensor's error for an `npu` op that has no rule, so that it says what to do."""

from __future__ import annotations

from collections.abc import Callable

from . import internals, registry
from .registry_entry import dtensor_supports


def explain_missing_rules() -> None:
    internals.around_propagation(_with_advice)


def _with_advice(propagate: Callable[[], object], op: internals.OpOverload) -> object:
    try:
        return propagate()
    except Exception as error:  # an op without a fake kernel fails before DTensor looks for a rule
        if op.namespace == "npu" and not dtensor_supports(op):
            # It is the one type whose text every version of DTensor passes on.
            raise NotImplementedError(f"{error}\n{_advice(op)}") from error
        raise


def _advice(op: internals.OpOverload) -> str:
    if op in registry.entries:
        return f"npu_sharding has a spec for {op.name()}. Call npu_sharding.enable() to use it."
    return (
        f"Neither npu_sharding nor torch_npu has a sharding rule for {op.name()}. Call "
        f"npu_sharding.draft(torch.ops.{op}, sample) with a tuple of plain arguments to get a "
        "first spec, review it, and register it with npu_sharding.spec."
    )
