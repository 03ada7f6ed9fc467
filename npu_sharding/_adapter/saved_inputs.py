"""Redistribute an op's inputs before autograd saves them, so that its backward op sends none again.

The op itself is still called on DTensors, so torch_npu's derivative, checkpointing and the compiler
all work. A gradient passes back in the placements that the backward op has left it in.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .._errors import ShardingError
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, get_item, set_items
from .._planning.plan import Plan
from .._planning.search import choose
from . import hooks, plain_tensors
from .call_site import call_site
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
    token = hooks.have_seen_call.set(True)
    try:
        result = call_below(prepared.entry.op, (), arguments)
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
    if not targets or not _plain_inputs_stay_allowed(prepared, plan, targets):
        return {}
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


def _plain_inputs_stay_allowed(
    prepared: PreparedCall, plan: Plan, targets: dict[int, PlacementInfos]
) -> bool:
    """Whether the op and its backward op still accept the plain inputs beside these new shards.

    One that may differ between ranks cannot be made a DTensor. Beside a new shard of size 1 it
    could look like a slice, and be refused.
    """
    call, spec = plan.call, prepared.entry.spec
    placements = tuple(targets.get(i, given) for i, given in enumerate(call.placements))
    return all(
        plain_tensors.decide(spec, name, call.arguments, placements, call.mesh).is_allowed
        for name in prepared.may_be_slices
    )


def _saved_placements(plan: Plan) -> dict[int, PlacementInfos]:
    """Return the placements of each input that is redistributed first.

    An input that is only sliced stays whole, which leaves the backward op every choice. But the
    op's call on the new inputs is planned anew, and may need those slices to reach the same rules.
    """
    changed = {i: _without_new_partials(plan, i) for i, s in enumerate(plan.input_steps) if s}
    sent = {i: changed[i] for i in changed if any(s.communicates for s in plan.input_steps[i])}
    if len(sent) in (0, len(changed)):
        return sent
    placements = tuple(sent.get(i, given) for i, given in enumerate(plan.call.placements))
    try:
        has_same_rules = choose(replace(plan.call, placements=placements)).inputs == plan.inputs
    except ShardingError:
        has_same_rules = False
    return sent if has_same_rules else changed


def _without_new_partials(plan: Plan, i: int) -> PlacementInfos:
    """The backward op would have to reduce an input that a rule has made `Partial`."""
    placements = list(plan.inputs[i])
    for step in reversed(plan.input_steps[i]):
        if step.kind == "make-partial":
            placements[step.mesh_dim] = step.old
    return tuple(placements)
