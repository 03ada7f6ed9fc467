"""Redistribute an op's inputs before autograd saves them, so that its backward op sends none again.

The op itself is still called on DTensors, so torch_npu's derivative, checkpointing and the compiler
all work. A gradient passes back in the placements that the backward op has left it in.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from .._notation.expansion import Slot
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, TensorInfo, dense_like, get_item, set_item, set_items
from .._planning.plan import Plan
from . import hooks, plain_tensors
from .call_site import call_site
from .expand import expand
from .ops import CallBelow, tensors_in
from .prepared import PreparedCall
from .redistribution import DifferentiableRedistribution
from .version_counters import VersionLinks


def run(
    prepared: PreparedCall, args: tuple[object, ...], kwargs: Arguments, call_below: CallBelow
) -> object:
    """Make a call on DTensors that autograd records."""
    if prepared.before_saving is None:
        prepared.before_saving = _redistributions(prepared)
    if not prepared.before_saving:
        return call_below(prepared.entry.op, args, kwargs)
    arguments = prepared.signature.name_arguments(args, kwargs)
    proceed = partial(_redistribute_and_call, prepared, arguments, call_below)
    return hooks.call_through_hooks(prepared, arguments, proceed)


def _redistribute_and_call(
    prepared: PreparedCall, given: Arguments, call_below: CallBelow
) -> object:
    assert prepared.plan is not None
    assert prepared.before_saving is not None
    prepared.require_real_ranks(given)
    arguments, links, items = dict(given), VersionLinks(), []
    for i, redistribution in prepared.before_saving.items():
        slot = prepared.plan.call.expanded.inputs[i]
        prepared.report_to_torch(i, redistribution.redistribution)
        tensor = get_item(arguments, slot.key, slot.index)
        try:
            redistributed = redistribution(tensor)
        except RuntimeError:
            prepared.require_chunks(given)  # a wrong shard is the likelier cause, if there is one
            raise
        links.link(tensor, redistributed)
        items.append((slot.key, slot.index, redistributed))
    set_items(arguments, items)
    for i, sizes in prepared.expansions.items():
        slot = prepared.plan.call.expanded.inputs[i]
        tensor = get_item(arguments, slot.key, slot.index)
        expanded = expand(tensor, sizes, prepared.signature.name, slot.name)
        links.link(tensor, expanded)
        set_item(arguments, slot.key, slot.index, expanded)
    token = hooks.have_seen_call.set(True)
    try:
        result = prepared.call_on_redistributed(arguments, call_below)
    finally:
        hooks.have_seen_call.reset(token)
    if hooks.call_hooks:
        call_site()  # only now has the op its node, by which its backward call finds this line
    for node in {output.grad_fn for output in tensors_in(result)}:
        if node is not None:
            node.register_prehook(lambda grads: links.propagate())
    return result


def _redistributions(prepared: PreparedCall) -> dict[int, DifferentiableRedistribution]:
    """Return how each input gets to the placements in which it is saved, unless it is in them."""
    plan = prepared.plan
    if plan is None or plan.call.form.sequence:
        return {}
    targets = _saved_placements(plan)
    if not targets or (expansions := _expansions(prepared, plan, targets)) is None:
        return {}
    prepared.expansions = expansions
    call, replicated = plan.call, (REPLICATE,) * prepared.mesh.ndim
    redistributions = {}
    for i, slot in enumerate(call.expanded.inputs):
        is_plain = slot.name not in prepared.dtensor_specs
        if is_plain:
            # Beside the new shards, a dim that it broadcasts could make it look like a slice.
            needs_wrapping = () in call.binding.factors[i] and not call.inputs[i].requires_grad
            if not needs_wrapping or slot.name in prepared.stay_plain:
                continue
        elif i not in targets:
            continue
        redistributions[i] = DifferentiableRedistribution(
            prepared.signature.name,
            slot.name,
            prepared.mesh,
            plan.input_redistribution(i, targets.get(i, replicated)),
            like=prepared.like,
            is_reported=False,
            is_differentiable=call.inputs[i].requires_grad,
            redistributes_gradient=False,
        )
    return redistributions


def _expansions(
    prepared: PreparedCall, plan: Plan, targets: dict[int, PlacementInfos]
) -> dict[int, dict[int, int]] | None:
    """Return the new size of each axis along which an input is expanded.

    A plain input that may differ between ranks cannot be made a DTensor. Beside a new shard of size
    1, its own size of 1 would look like a slice. Each input with its dims and shape is expanded
    with it, as an op may want them alike. Return None if they cannot be, or the op refuses them.
    """
    call, spec = plan.call, prepared.entry.spec
    placements = tuple(targets.get(i, given) for i, given in enumerate(call.placements))
    slots = [slot for slot in call.expanded.inputs if slot.name in prepared.may_be_slices]
    infos = dict(call.arguments)
    expansions: dict[int, dict[int, int]] = {}
    while True:
        items = []
        for slot in slots:
            decision = plain_tensors.decide(spec, slot.name, infos, placements, call.mesh)
            if decision.is_allowed:
                continue
            if decision.ambiguous is None:
                return None
            axis, size = decision.ambiguous
            for i, other, info in _inputs_like(slot, call.expanded.inputs, infos):
                if not _can_expand(plan, i):
                    return None
                expansions.setdefault(i, {})[axis] = size
                shape = (*info.shape[:axis], size, *info.shape[axis + 1 :])
                items.append((other.key, other.index, dense_like(info, shape)))
        if not items:
            return expansions
        set_items(infos, items)


def _inputs_like(
    slot: Slot, inputs: Sequence[Slot], infos: Arguments
) -> Iterator[tuple[int, Slot, TensorInfo]]:
    """Yield the position, slot and info of this input, and of all with its dims and shape."""
    shape = get_item(infos, slot.key, slot.index).shape
    for i, other in enumerate(inputs):
        info = get_item(infos, other.key, other.index)
        if other.dims == slot.dims and info.shape == shape:
            yield i, other, info


def _can_expand(plan: Plan, i: int) -> bool:
    expanded = plan.call.expanded
    gives_its_shape = any(output.source == i for output in expanded.outputs)
    return not (gives_its_shape or expanded.mutated[i])


def _saved_placements(plan: Plan) -> dict[int, PlacementInfos]:
    """Return the placements of each input that is redistributed first.

    An input that is only sliced stays whole, which leaves the backward op every choice.
    """
    sent = [i for i, steps in enumerate(plan.input_steps) if any(s.communicates for s in steps)]
    return {i: _without_new_partials(plan, i) for i in sent}


def _without_new_partials(plan: Plan, i: int) -> PlacementInfos:
    """The backward op would have to reduce an input that a rule has made `Partial`."""
    placements = list(plan.inputs[i])
    for step in reversed(plan.input_steps[i]):
        if step.kind == "make-partial":
            placements[step.mesh_dim] = step.old
    return tuple(placements)
