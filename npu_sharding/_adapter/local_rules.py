"""The rules that hold when each rank calls the op itself on its shards, with no handler between.

That is how a program that `spmd_types` checks runs. Nothing is redistributed, no body or `kernel=`
runs, and the arguments in `sizes=` are the local ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from .._errors import ShardingError
from .._notation.rules import PlacementInfos, Rule
from .._notation.signature import WHOLE, Arguments, dense_like, parameters_of, set_items
from .._planning.call import GlobalCall
from .._planning.chunks import MeshShape
from .._planning.plan import Plan
from .._planning.search import choose, options_for
from .planner import call_in_form
from .registry_entry import RegistryEntry

#: An op's page sets this attribute on a `kernel=` that reads `whole` only for scalars.
CHANGES_NO_TENSOR = "changes_no_tensor"


def is_local(rule: Rule) -> bool:
    """Whether the rule needs no code of the spec's, and has only ordinary shards and sums."""
    placements = rule.inputs + rule.outputs
    are_ordinary = all(p.is_contiguous and p.reduce_op in ("", "sum") for p in placements)
    return are_ordinary and not (rule.body or rule.first_rank_only)


def why_not_local(entry: RegistryEntry, plan: Plan) -> str | None:
    """Return why the op itself, on the shards that a valid plan needs, would not carry it out."""
    for rule in plan.rules:
        if not is_local(rule):
            return f"the rule '{rule.name}' holds only on DTensors"
    if (kernel := plan.call.form.kernel) is None:
        return None
    if plan.refusal:
        return plan.refusal
    if all(rule.is_replicated for rule in plan.rules):
        return None
    # A kernel that sees only local arguments equals the op, in each call that its case covers.
    if WHOLE in parameters_of(kernel) and not getattr(kernel, CHANGES_NO_TENSOR, False):
        return "the spec's kernel= needs the whole call, and runs only on DTensors"
    for arguments in plan.shard_calls():
        form = entry.spec.form_for(arguments)
        if form is None or form.kernel != kernel:
            return "the op would take a shard for another case of the spec than the whole call's"
    return None


def whole_calls(
    entry: RegistryEntry,
    local: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
    communicator_dims: tuple[int, ...],
) -> list[GlobalCall]:
    """Return the calls of which this one, with a `TensorInfo` for each tensor, may be a shard.

    All shards are taken to be equal. There is one call for each way to read the size arguments.
    Raise `ShardingError` if there is none.
    """
    spec, tensors = entry.spec, []
    for (name, index, info), of_input in zip(
        spec.signature.each_tensor(local), placements, strict=True
    ):
        shape = _scaled(info.shape, [placement.dim for placement in of_input], mesh)
        tensors.append((name, index, info if shape == [*info.shape] else dense_like(info, shape)))
    whole = dict(local)
    set_items(whole, tensors)

    calls, errors = [], []
    for sizes in _whole_sizes(entry, local, mesh):
        arguments = whole | sizes
        try:
            call = call_in_form(entry, spec.form_for(arguments), arguments, mesh, placements)
            calls.append(replace(call, communicator_dims=communicator_dims))
        except ShardingError as error:
            errors.append(error)
    if not calls:
        raise errors[0]
    return calls


def _scaled(sizes: Sequence[int], sharded: Sequence[int], mesh: MeshShape) -> list[int]:
    """Return whole sizes. `sharded` has for each mesh dim the position that it shards, or -1."""
    return [
        size * math.prod(ranks for ranks, at in zip(mesh, sharded, strict=True) if at == position)
        for position, size in enumerate(sizes)
    ]


def _whole_sizes(entry: RegistryEntry, local: Arguments, mesh: MeshShape) -> Iterator[Arguments]:
    """Yield the values that the arguments in `sizes=` may have in the whole call."""
    spec, choices = entry.spec, {}
    forms = [case.form for case in spec.resolved]
    with suppress(ShardingError):  # a pattern function may refuse shapes that do not agree
        forms += filter(None, [spec.case_for(local)] if spec.function else [])
    for name in dict.fromkeys(name for form in forms for name in form.sizes):
        if (value := local[name]) is not None:
            sizes = [value] if isinstance(value, int) else value
            # Where two readings fit, a local size of 1 is likelier a shard than a whole dim.
            positions = sorted(range(-1, len(sizes)), key=lambda i: i < 0 or sizes[i] != 1)
            readings = itertools.product(positions, repeat=len(mesh))
            scaled = dict.fromkeys(tuple(_scaled(sizes, sharded, mesh)) for sharded in readings)
            choices[name] = [s[0] if isinstance(value, int) else list(s) for s in scaled]
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def plans_in_place(call: GlobalCall) -> Iterator[Plan]:
    """Yield the plans, valid or not, that leave every input as it is."""
    if call.expanded.items > 1:  # each item of the lists has its own rule
        with suppress(ShardingError):
            if (plan := choose(call)).inputs == call.placements:
                yield plan
        return
    by_mesh_dim = zip(options_for(call), zip(*call.placements, strict=True), strict=True)
    fitting = [[rule for rule in rules if rule.inputs == given] for rules, given in by_mesh_dim]
    for rules in itertools.product(*fitting):
        yield Plan(call, rules)


def why_not_this_call(entry: RegistryEntry, plan: Plan, local: Arguments) -> str | None:
    """Return why each rank's call with the size arguments in `local` does not carry out a plan."""
    if reason := plan.why_invalid() or why_not_local(entry, plan):
        return reason
    call = plan.call
    needed = call.arguments | call.size_arguments(plan.local_sizes())
    for name in call.expanded.checked.sizes:
        given = list(local[name]) if isinstance(local[name], (list, tuple)) else local[name]
        if given != (list(needed[name]) if isinstance(given, list) else needed[name]):
            return f"'{name}' is not that of this rank's shard"
    return None


def plan_for_probe(entry: RegistryEntry, call: GlobalCall) -> Plan:
    """Plan a call that `spmd_types` makes on meta DTensors, to learn its outputs' placements.

    It has scaled the tensors to their whole shapes, but neither the size arguments nor the mesh.
    """
    if not call.group_mesh_dims:
        for plan in plans_in_place(call):
            if why_not_this_call(entry, plan, call.arguments) is None:
                return plan
    raise ShardingError(
        f"{call.signature.name}: no rule holds for these shards without DTensor. Call "
        "npu_sharding.spmd.enable(), which knows more rules and says what to redistribute."
    )
