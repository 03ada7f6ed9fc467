"""What an op with `sequence=` needs above autograd.

Its inputs move before autograd sees them. Autograd then saves the moved shards, and the backward
op need not move them again. The op itself is called on DTensors as ever, so torch_npu's
derivative, checkpointing and the compiler all work. Its autograd node keeps the sequence's order.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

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
from . import dtensors, internals, ops, order
from .order import Order, Reading
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution
from .versions import VersionLinks

_libraries: dict[ops.Op, torch.library.Library] = {}
_pending: ContextVar[list[Any]] = ContextVar("pending")


def _go_on(anchor: torch.Tensor, call: Callable[[], Any]) -> Any:
    """Make the call past our kernel. That took the place of torch's own, which notes the thread's
    state for a subclass to run in; so go through another op, which still has torch's."""
    token = _pending.set(box := [call])
    try:
        torch.ops.npu_sharding.go_on(anchor)
    finally:
        _pending.reset(token)
    return box[0]


def _run_pending(anchor: torch.Tensor) -> None:
    box = _pending.get()
    with internals.below_subclass_key():
        box[0] = box[0]()


_own = torch.library.Library("npu_sharding", "FRAGMENT")
_own.define("go_on(Tensor anchor) -> ()")
for _key in ("Autograd", "Python", "CompositeExplicitAutograd"):  # whichever comes first
    _own.impl("go_on", _run_pending, _key)


def intercept(
    op: ops.Op,
    prepare: Callable[..., PreparedCall | None],
    beside_ring_attention: Callable[[], None],
) -> None:
    """Give the op a kernel above autograd. Plain tensors never reach it."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        anchor = _first_tensor(args, kwargs)
        if op in internals.ring_attention_handlers() and isinstance(anchor, DTensor):
            beside_ring_attention()
        needs_grad = torch.is_grad_enabled() and internals.any_requires_grad(*args, **kwargs)
        if not (needs_grad and isinstance(anchor, DTensor)):
            return _go_on(anchor, partial(op, *args, **kwargs))
        reading = Reading(order.current(), internals.ring_attention_is_on())
        with order.within_call(reading.order):
            prepared = prepare(args, kwargs)
            plan = prepared.plan if prepared else None
            if prepared and isinstance(plan, ContextPlan) and _must_move(prepared, plan, reading):
                arguments = prepared.signature.name_arguments(args, kwargs)
                return _run_moved(prepared, plan, arguments, reading)
            return _run(anchor, partial(op, *args, **kwargs), reading)

    if op not in _libraries:
        _libraries[op] = torch.library.Library(op.namespace, "IMPL")
        _libraries[op].impl(op, kernel, internals.SUBCLASS_KEY)


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the first DTensor; else the first tensor of a subclass, or of any class."""
    if args and isinstance(args[0], DTensor):
        return args[0]
    tensors = [x for x in internals.pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    return min(tensors, key=lambda x: (not isinstance(x, DTensor), type(x) is Tensor))


def _run(anchor: Tensor, call: Callable[[], Any], reading: Reading) -> Any:
    result = _go_on(anchor, call)
    for output in internals.pytree.tree_leaves(result):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            reading.keep_on(output.grad_fn)
    return result


def _must_move(prepared: PreparedCall, plan: ContextPlan, reading: Reading) -> bool:
    """Under the balancer, the backward op would misread a gradient that DTensor has sharded by
    sequence on its way. And a plain input needs a plain gradient."""
    inputs = zip(plan.original_call.expanded.inputs, plan.original_call.inputs, strict=True)
    has_plain = any(
        info.requires_grad and slot.name not in prepared.dtensor_specs for slot, info in inputs
    )
    is_balanced = reading.order is not Order.SEQUENTIAL
    return plan.is_forward and (plan.moves_before_saving or is_balanced or has_plain)


def _run_moved(
    prepared: PreparedCall, plan: ContextPlan, arguments: Arguments, reading: Reading
) -> Any:
    signature, links = prepared.signature, VersionLinks()
    for i, slot in enumerate(plan.call.expanded.inputs):
        tensor = get_item(arguments, slot.key, slot.index)
        if redistribution := _for_input(prepared, plan, i, tensor, reading):
            moved = redistribution(tensor)
            links.link(tensor, moved)
            set_item(arguments, slot.key, slot.index, moved)
    call = partial(prepared.entry.op, **arguments)
    results = list(signature.as_tuple(_run(_first_tensor((), arguments), call, reading)))
    for position, value in enumerate(results):
        items = enumerate(value) if isinstance(value, (list, tuple)) else [(None, value)]
        for index, tensor in items:
            if isinstance(tensor, DTensor) and position not in signature.returned_inputs:
                n = slot_number(plan, position, index)
                set_item(
                    results, position, index, _returned(prepared, plan, n, tensor, reading, links)
                )
    return signature.as_result(results)


def _for_input(
    prepared: PreparedCall, plan: ContextPlan, i: int, tensor: Tensor, reading: Reading
) -> DifferentiableRedistribution | None:
    """Return how an input gets to where it is saved; None if it is passed on as it is."""
    call, signature = plan.call, prepared.signature
    slot, move = call.expanded.inputs[i], plan.input_redistribution(i, plan.saved_places(i))
    is_plain = not isinstance(tensor, DTensor)
    if signature.parameters[slot.key].mutated or (is_plain and slot.name in prepared.stay_plain):
        return None
    is_balanced = reading.order is Order.HEAD_TAIL
    has_gradient_to_move = tensor.requires_grad and (is_balanced or not move.changes_nothing)
    if not (is_plain or move.repeat or move.communicates or has_gradient_to_move):
        return None
    axes = context.sequence_axes(call, call.binding.factors[i])

    def read_gradient(placements: PlacementInfos) -> PlacementInfos:
        if not (is_balanced and plan.is_balanced):
            return placements
        if not reading.was_used:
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
        move,
        like=list(prepared.dtensor_specs.values()),
        input_gradient=(REPLICATE,) * len(call.mesh) if is_plain else None,
        read_gradient=read_gradient,
    )


def _returned(
    prepared: PreparedCall,
    plan: ContextPlan,
    n: int,
    tensor: DTensor,
    reading: Reading,
    links: VersionLinks,
) -> DTensor:
    """Return output `n` as the caller gets it. The call on the moved inputs had its own plan."""
    call, slot = plan.call, plan.call.expanded.outputs[n]
    spec = dtensors.dtensor_spec_of(tensor)
    source = dtensors.placement_infos_of(spec)
    if reading.order is Order.HEAD_TAIL:
        axes = context.sequence_axes(call, slot.dims)
        source = context.in_head_tail_order(source, axes, call.mesh)
    target = plan.final_outputs[n] if n == 0 and tensor.ndim >= len(slot.dims) else source
    if source == target and not tensor.requires_grad:
        return tensor
    move = Redistribution(spec.shape, source, target, call.mesh)
    redistribution = DifferentiableRedistribution(
        prepared.signature.name, slot.name, prepared.mesh, move, [spec]
    )
    result: DTensor = redistribution(tensor, links.pass_on)
    links.link(result, tensor)
    return result
