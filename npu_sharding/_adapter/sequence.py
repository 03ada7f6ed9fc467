"""What an op with `sequence=` needs above autograd.

Its inputs are redistributed before autograd sees them. Autograd then saves the new shards, and the
backward op need not redistribute them again. The op itself is still called on DTensors, so
torch_npu's derivative, checkpointing and the compiler all work. The order of the sequence is
stored on its autograd node.
"""

from __future__ import annotations

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, each_return, get_item, set_item
from .._planning import context
from .._planning.context import ContextPlan
from .._planning.redistribution import Redistribution
from .._runtime.local_call import slot_number
from . import dtensors, internals, sequence_order
from .ops import CallBelow
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution
from .registry_entry import RegistryEntry
from .sequence_order import ForwardState, Order
from .version_counters import VersionLinks


def run(
    entry: RegistryEntry,
    prepared: PreparedCall | None,
    args: tuple[object, ...],
    kwargs: Arguments,
    call_below: CallBelow,
) -> object:
    """Make a call on DTensors that autograd records. `prepared` is None if the spec is not used."""
    order = prepared.order if prepared else sequence_order.current()
    state = ForwardState(order, internals.ring_attention_is_on())
    token = sequence_order.of_call.set(order)
    try:
        if prepared and prepared.needs_sequence_nodes:
            arguments = prepared.signature.name_arguments(args, kwargs)
            return _redistribute_and_call(prepared, arguments, state, call_below)
        return _with_state(call_below(entry.op, args, kwargs), state)
    finally:
        sequence_order.of_call.reset(token)


def _with_state(result: object, state: ForwardState) -> object:
    for output in result if isinstance(result, (list, tuple)) else [result]:
        if isinstance(output, Tensor):
            if (node := output.grad_fn) is not None:
                state.store_on(node)
        elif isinstance(output, (list, tuple)):
            _with_state(output, state)
    return result


def _redistribute_and_call(
    prepared: PreparedCall,
    arguments: Arguments,
    state: ForwardState,
    call_below: CallBelow,
) -> object:
    plan, signature, links = prepared.plan, prepared.signature, VersionLinks()
    assert isinstance(plan, ContextPlan)
    for i, slot in enumerate(plan.call.expanded.inputs):
        tensor = get_item(arguments, slot.key, slot.index)
        if redistribution := _input_redistribution(prepared, plan, i, tensor, state):
            redistributed = redistribution(tensor)
            links.link(tensor, redistributed)
            set_item(arguments, slot.key, slot.index, redistributed)
    result = _with_state(prepared.call_on_redistributed(arguments, call_below), state)
    results = list(signature.as_tuple(result))
    for (position, index), tensor in each_return(results):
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
        like=prepared.like,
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

    The op's call on the redistributed inputs may have moved it, so its placements are read anew.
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
