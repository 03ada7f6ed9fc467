"""Test a rule against the structure of the reference, which does not depend on the sample's values.

The reference is traced on the whole tensors and on two shards. A rule holds if the three traces
take the same steps, and if no step on the way to an output would need a collective, which
`propagation.py` finds out. Two more traces, on small and on huge meta tensors, find code that
depends on the size of the split dim.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ..._notation.signature import Arguments, get_item, set_item
from ..._notation.sizes import ceil_div
from ..._planning.plan import Plan
from ..._runtime.local_call import slot_number
from .compare import OutputKey
from .harsher_data import laid_out_like
from .propagation import BRANCHES_ON_SIZE, Propagation
from .tracing import READ, Trace

#: How many times longer the split dim is in the huge trace. It is also a forced read's value.
_HUGE = 2**20
_FIX = "Drop the rule; or, if it does hold, write the reference without that."


class UnreadableReference(Exception):
    """The reference cannot be traced, so it shows neither that a rule holds nor that it fails."""


class Violation(NamedTuple):
    """Why a rule does not follow from the reference."""

    result: OutputKey | str  # the result that is wrong, or "" for a problem of the whole call
    problem: str


def find_violation(
    reference: Callable[..., object], plan: Plan, arguments: Arguments
) -> Violation | None:
    """Return why the rule of a 1-D plan does not follow from the reference, or None if it does.

    Raises:
        UnreadableReference: if the reference raises on the CPU, or calls a custom op.
    """
    (rule,) = plan.rules
    signature = plan.call.signature
    size = max(4, plan.call.binding.sizes[rule.dim] // _block_of(plan)) if rule.dim else 0

    def trace_on(indices: range) -> Trace:
        return Trace(reference, signature, _slice_call(plan, arguments, indices))

    whole_trace = trace_on(range(size))
    if rule.dim:
        traces = [whole_trace, trace_on(range(size // 2)), trace_on(range(size // 2, size))]
    else:  # the terms of a `Partial` have the whole tensor's shape
        traces = [whole_trace, whole_trace, whole_trace]
    _require_readable(traces)

    def trace_with_forced_read(number: int, value: object) -> Trace:
        call = _slice_call(plan, arguments, range(size))
        return Trace(reference, signature, call, baseline=whole_trace, forced_reads={number: value})

    def trace_on_meta(length: int) -> Trace:
        call = _slice_call(plan, arguments, range(length), device="meta")
        return Trace(reference, signature, call, baseline=whole_trace)

    is_validation = partial(_is_only_validation, whole_trace, trace_with_forced_read)
    propagation = Propagation(traces, rule.inputs, is_validation)
    problem = propagation.run()
    if rule.dim and not problem:
        problem = _dependence_on_size(trace_on_meta(size), trace_on_meta(size * _HUGE))
    if problem:
        return Violation("", f"the reference {problem}. {_FIX}")
    return _misplaced_result(plan, whole_trace, propagation)


def _block_of(plan: Plan) -> int:
    return math.lcm(*map(plan.call.expanded.block_of, plan.rules[0].dims))


def _slice_call(plan: Plan, arguments: Arguments, indices: range, device: str = "cpu") -> Arguments:
    """Return a copy of the call that has only these indices of the split dim, or these blocks.

    Indices past the dim's end wrap around, so the copy may also be longer than the sample.
    """
    (rule,) = plan.rules
    call = plan.call
    block = _block_of(plan)
    sizes = call.binding.sizes | dict.fromkeys(rule.dims, len(indices) * block)
    sliced = arguments | call.size_arguments(sizes)
    for slot, placement in zip(call.expanded.inputs, rule.inputs, strict=True):
        tensor = get_item(arguments, slot.key, slot.index).detach().to(device, copy=True)
        if placement.kind == "S":
            # The tensor's dim may be packed, with other factors before and after the split one.
            dim = placement.dim
            size = ceil_div(call.binding.sizes[rule.dims[0]], slot.blocks[dim])
            step = block // slot.blocks[dim]
            unpacked = tensor.unflatten(dim, (placement.split_factor, size, -1))
            index = torch.arange(indices.start * step, indices.stop * step, device=device) % size
            values = unpacked.index_select(dim + 1, index).flatten(dim, dim + 2)
            tensor = laid_out_like(tensor, values) if call.is_quantised else values
        set_item(sliced, slot.key, slot.index, tensor)
    return sliced


def _require_readable(traces: list[Trace]) -> None:
    for trace in traces:
        if trace.errors:
            raise UnreadableReference(f"the reference raises on the CPU: {trace.errors[0]}")
    for step in traces[0].steps:
        if step.name != READ and step.op.namespace not in ("aten", "prims", "profiler"):
            raise UnreadableReference(
                f"the reference calls {step.op.name()}, which is not plain PyTorch."
            )


def _is_only_validation(
    whole_trace: Trace, trace_with_forced_read: Callable[[int, object], Trace], number: int
) -> bool:
    """Whether the reference uses a read only to raise, as in `if (ids < 0).any(): raise ...`.

    The read is forced to other values. At least one must make the reference raise at once, and the
    others must leave its steps as they are.
    """
    value = whole_trace.reads[number]
    other_values: list[object]
    if isinstance(value, bool):
        other_values = [not value]
    elif isinstance(value, (int, float)):
        other_values = [-_HUGE, _HUGE]
    else:
        return False

    steps = [step.shapes_and_scalars() for step in whole_trace.steps]
    traces = [trace_with_forced_read(number, other) for other in other_values]
    has_raised = False
    for trace in traces:
        if trace.errors and trace.ends_at_forced_read:
            has_raised = True
        elif [step.shapes_and_scalars() for step in trace.steps] != steps:
            return False
    return has_raised


def _dependence_on_size(small: Trace, huge: Trace) -> str:
    """Return what the reference does differently on a huge split dim, or "" for nothing.

    An op whose shapes depend on values raises on meta tensors. Later steps are then not compared.
    """
    pairs = itertools.zip_longest(small.steps_without_copies(), huge.steps_without_copies())
    for small_step, huge_step in pairs:
        if (small_step is None and small.errors) or (huge_step is None and huge.errors):
            break
        if small_step is None or huge_step is None or small_step.name != huge_step.name:
            return BRANCHES_ON_SIZE
        name = small_step.name
        # A comparison with the size may be a bounds check on indices.
        may_use_size = name in (READ, "lt", "le", "gt", "ge")
        if not may_use_size and small_step.non_size_scalars() != huge_step.non_size_scalars():
            return f"computes with the size of the split dim, in {name}"
        for small_output, huge_output in zip(small_step.outputs, huge_step.outputs, strict=False):
            sizes = zip(small_output.shape, huge_output.shape, strict=False)
            if any(huge_size not in (size, size * _HUGE) for size, huge_size in sizes):
                return f"sets a limit to the split dim, in {name}"
    return ""


def _misplaced_result(plan: Plan, whole_trace: Trace, propagation: Propagation) -> Violation | None:
    """Return the first result to which the reference gives another placement than the rule."""
    (rule,) = plan.rules
    input_names = [slot.name for slot in plan.call.expanded.inputs]
    for key, tensor in whole_trace.results.items():
        if isinstance(key, str):
            expected = rule.inputs[input_names.index(key)]
        else:
            expected = rule.outputs[slot_number(plan, *key)]
        state = propagation.state_of([tensor] * 3)
        if state.problem:
            return Violation(key, f"the reference {state.problem}. {_FIX}")
        # A constant, such as a tensor of zeros, may fit several placements. Its values decide.
        is_empty = math.prod(tensor.shape) == 0
        if state.placement != expected and not state.constants and not is_empty:
            return Violation(key, f"the reference makes it {state.placement}, and not {expected}.")
    return None
