"""What an op with `sequence=` needs above autograd.

Its inputs are redistributed before autograd sees them. Autograd then saves the new shards, and the
backward op need not redistribute them again. The op itself is still called on DTensors, so
torch_npu's derivative, checkpointing and the compiler all work. The order of the sequence is
stored on its autograd node.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, get_item, set_item
from .._planning import context
from .._planning.context import ContextPlan
from .._planning.redistribution import Redistribution
from .._runtime.local_call import slot_number
from . import dtensors, handler, internals, ops, ring_attention, sequence_order
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution
from .registry_entry import RegistryEntry
from .sequence_order import ForwardState, Order
from .version_counters import VersionLinks

#: Each keeps the kernel of one op registered.
_libraries: dict[ops.Op, torch.library.Library] = {}


def intercept(op: ops.Op, current_entry: Callable[[], RegistryEntry | None]) -> None:
    """Give the op a kernel above autograd, once. Plain tensors never reach it."""

    def kernel(*args: object, **kwargs: object) -> object:
        entry, tensor = current_entry(), _first_subclass_tensor(args, kwargs)
        if entry and not entry.is_installed:
            entry = None
        call, is_on_dtensors = partial(op, *args, **kwargs), isinstance(tensor, DTensor)
        if entry and is_on_dtensors and op in internals.ring_attention_handlers():
            ring_attention.before_call(entry)
        needs_grad = torch.is_grad_enabled() and internals.any_requires_grad(*args, **kwargs)
        if not (needs_grad and is_on_dtensors):
            return _redispatch(tensor, call)

        state = ForwardState(sequence_order.current(), internals.ring_attention_is_on())
        with sequence_order.fixed_to(state.order):
            if entry and not entry.is_superseded:
                prepared = handler.prepare(entry, args, kwargs, cached=not internals.is_tracing())
                plan = prepared.plan
                if isinstance(plan, ContextPlan) and _redistributes_first(prepared, plan, state):
                    arguments = prepared.signature.name_arguments(args, kwargs)
                    return _redistribute_and_call(prepared, plan, arguments, state)
            return _call_and_store_state(tensor, call, state)

    if op not in _libraries:
        _libraries[op] = torch.library.Library(op.namespace, "IMPL")
        _libraries[op].impl(op, kernel, internals.SUBCLASS_KEY)


@dataclass
class _PendingCall:
    call: Callable[[], object]
    result: object = None


_pending: ContextVar[_PendingCall] = ContextVar("pending")


def _redispatch(tensor: Tensor, call: Callable[[], object]) -> object:
    """Make the call on the dispatch keys below our kernel. `tensor` is one of its subclass inputs.

    torch's own kernel for `PythonTLSSnapshot` saves the thread's dispatch state, and before torch
    2.13 `__torch_dispatch__` fails without that. Our kernel has replaced it for this op. So the
    call is made from within a dummy op, which still has torch's kernel.
    """
    pending = _PendingCall(call)
    token = _pending.set(pending)
    try:
        torch.ops.npu_sharding.redispatch(tensor)
    finally:
        _pending.reset(token)
    return pending.result


def _run_pending_call(tensor: Tensor) -> None:
    pending = _pending.get()
    with internals.below_subclass_key():
        pending.result = pending.call()


_library = torch.library.Library("npu_sharding", "FRAGMENT")
_library.define("redispatch(Tensor tensor) -> ()")
for _key in ("Autograd", "Python", "CompositeExplicitAutograd"):  # whichever comes first
    _library.impl("redispatch", _run_pending_call, _key)


def _first_subclass_tensor(args: tuple[object, ...], kwargs: Arguments) -> Tensor:
    """Return the first DTensor; else the first tensor of a subclass, or of any class."""
    if args and isinstance(args[0], DTensor):
        return args[0]
    tensors = [x for x in internals.pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    return min(tensors, key=lambda x: (not isinstance(x, DTensor), type(x) is Tensor))


def _call_and_store_state(
    tensor: Tensor, call: Callable[[], object], state: ForwardState
) -> object:
    result = _redispatch(tensor, call)
    for output in internals.pytree.tree_leaves(result):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            state.store_on(output.grad_fn)
    return result


def _redistributes_first(prepared: PreparedCall, plan: ContextPlan, state: ForwardState) -> bool:
    """Whether the inputs and outputs need autograd nodes of ours, apart from the op's.

    They do where that saves bytes. They do under the balancer, where the backward op would misread
    a gradient that DTensor has sharded by sequence. And a plain input needs a plain gradient.
    """
    call = plan.original_call
    has_plain_input = any(
        info.requires_grad and slot.name not in prepared.dtensor_specs
        for slot, info in zip(call.expanded.inputs, call.inputs, strict=True)
    )
    is_balanced = state.order is not Order.SEQUENTIAL
    return plan.is_forward and (plan.redistributes_before_saving or is_balanced or has_plain_input)


def _redistribute_and_call(
    prepared: PreparedCall, plan: ContextPlan, arguments: Arguments, state: ForwardState
) -> object:
    signature, links = prepared.signature, VersionLinks()
    for i, slot in enumerate(plan.call.expanded.inputs):
        tensor = get_item(arguments, slot.key, slot.index)
        if redistribution := _input_redistribution(prepared, plan, i, tensor, state):
            redistributed = redistribution(tensor)
            links.link(tensor, redistributed)
            set_item(arguments, slot.key, slot.index, redistributed)
    call = partial(prepared.entry.op, **arguments)
    result = _call_and_store_state(_first_subclass_tensor((), arguments), call, state)
    results = list(signature.as_tuple(result))
    for position, value in enumerate(results):
        items = enumerate(value) if isinstance(value, (list, tuple)) else [(None, value)]
        for index, tensor in items:
            if isinstance(tensor, DTensor) and position not in signature.returned_inputs:
                output = slot_number(plan, position, index)
                final = _final_output(prepared, plan, output, tensor, state, links)
                set_item(results, position, index, final)
    return signature.as_result(results)


def _input_redistribution(
    prepared: PreparedCall, plan: ContextPlan, i: int, tensor: Tensor, state: ForwardState
) -> DifferentiableRedistribution | None:
    """Return how an input gets to the placements in which it is saved; None if it needs no node."""
    call, signature = plan.call, prepared.signature
    slot, forward = call.expanded.inputs[i], plan.input_redistribution(i, plan.saved_placements(i))
    is_plain = not isinstance(tensor, DTensor)
    if signature.parameters[slot.key].mutated or (is_plain and slot.name in prepared.stay_plain):
        return None
    is_balanced = state.order is Order.HEAD_TAIL
    has_gradient_to_move = tensor.requires_grad and (is_balanced or not forward.changes_nothing)
    if not (is_plain or forward.repeat or forward.communicates or has_gradient_to_move):
        return None
    axes = context.sequence_axes(call, call.binding.factors[i])

    def read_gradient(placements: PlacementInfos) -> PlacementInfos:
        if not (is_balanced and plan.is_balanced):
            return placements
        if not state.was_read:
            raise ShardingError(
                f"{signature.name}: torch's head-tail balancer was on in the forward pass, and "
                "the derivative calls no op that knows its order. Give the backward op a spec "
                "with sequence=, or turn the balancer off."
            )
        return context.in_head_tail_order(placements, axes, call.mesh)

    return DifferentiableRedistribution(
        signature.name,
        slot.name,
        prepared.mesh,
        forward,
        like=list(prepared.dtensor_specs.values()),
        input_gradient=(REPLICATE,) * len(call.mesh) if is_plain else None,
        read_gradient=read_gradient,
    )


def _final_output(
    prepared: PreparedCall,
    plan: ContextPlan,
    output: int,
    tensor: DTensor,
    state: ForwardState,
    links: VersionLinks,
) -> DTensor:
    """Return an output as the caller gets it.

    The call on the redistributed inputs had a plan of its own, so its placements are read anew.
    """
    call, slot = plan.call, plan.call.expanded.outputs[output]
    dtensor_spec = dtensors.dtensor_spec_of(tensor)
    source = dtensors.placement_infos_of(dtensor_spec)
    if state.order is Order.HEAD_TAIL:
        axes = context.sequence_axes(call, slot.dims)
        source = context.in_head_tail_order(source, axes, call.mesh)
    is_placeholder = tensor.ndim < len(slot.dims)
    target = plan.final_outputs[0] if output == 0 and not is_placeholder else source
    if source == target and not tensor.requires_grad:
        return tensor
    forward = Redistribution(dtensor_spec.shape, source, target, call.mesh)
    redistribution = DifferentiableRedistribution(
        prepared.signature.name, slot.name, prepared.mesh, forward, like=[dtensor_spec]
    )
    result = redistribution(tensor, before_backward=links.propagate)
    links.link(result, tensor)
    return result
