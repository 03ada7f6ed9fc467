"""Hand a call of a registered op to the planner."""

from __future__ import annotations

from dataclasses import replace

from .._errors import ShardingError
from .._notation.form import Form
from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments
from .._planning.call import GlobalCall
from .._planning.chunks import MeshShape
from .._planning.context import ContextPlan
from .._planning.plan import Plan
from .._planning.search import choose
from . import hooks
from .meta_run import MetaRun
from .registry_entry import RegistryEntry


def global_call(
    entry: RegistryEntry,
    arguments: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
) -> GlobalCall | None:
    """Bind a call whose tensors are `TensorInfo`. Return None if the previous rule gets it."""
    form = entry.spec.form_for(arguments)
    is_ours = form is not None or entry.spec.communicates or entry.is_replicated
    if not is_ours and entry.had_registration:
        return None
    return call_in_form(entry, form, arguments, mesh, placements)


def call_in_form(
    entry: RegistryEntry,
    form: Form | None,
    arguments: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
) -> GlobalCall:
    """Bind a call to the form that the spec gave for it. With none, it runs replicated."""
    spec = entry.spec
    if form is None and spec.communicates:
        # No other rule is told the communicator's mesh dim, and "replicated" has no meaning.
        raise ShardingError(
            f"{spec.signature.name}: the spec does not cover this call, and the kernel "
            "communicates. Call it on local tensors."
        )
    if form is None or entry.is_replicated:
        case = spec.case_for(arguments) if spec.has_sequence else None
        if case and case.sequence:  # so the output still goes back to the sequence's shards
            form = replace(case, split="", linear=(), body=None, where=None)
        else:
            form = spec.replicated_form(arguments, form.kernel if form else None)
    binding = spec.bind(form, arguments)
    meta_run = MetaRun(entry.op, entry.body_results)
    return GlobalCall(form, binding, arguments, mesh, placements, meta_run)


def plan_for(call: GlobalCall) -> Plan:
    """Choose the plan that a call on DTensors runs, and pass it through `hooks.plan_checks`."""
    return _checked(choose(call))


def resized(entry: RegistryEntry, model: Plan, arguments: Arguments) -> Plan | None:
    """Plan a call that differs only in its sizes from that of `model`, which is a plain split.

    Return None if the sizes put it in another case of the spec, or change its dims.
    """
    old = model.call
    if entry.spec.form_for(arguments) is not old.form:
        return None
    binding = entry.spec.bind(old.form, arguments)
    if binding.expanded is not old.expanded or binding.factors != old.binding.factors:
        return None
    call = GlobalCall(old.form, binding, arguments, old.mesh, old.placements, old.meta_runner)
    return _checked(Plan(call, model.rules))


def with_rules_of(model: Plan, call: GlobalCall) -> Plan | None:
    """Plan the op's call on inputs that were redistributed for `model`, and keep that plan's rules.

    A new search could choose others and move an input again, which autograd has saved by then.
    Return None if this is another call, as an autograd kernel is free to make.
    """
    if call.mesh != model.call.mesh or call.arguments != model.call.arguments:
        return None
    is_context_plan = isinstance(model, ContextPlan)
    plan = ContextPlan(call, call, {}, model.rules) if is_context_plan else Plan(call, model.rules)
    return _checked(plan) if plan.why_invalid() is None else None


def _checked(plan: Plan) -> Plan:
    for check in hooks.plan_checks:
        check(plan)
    return plan
