"""The op's strategy in DTensor's propagator.

Calls go through our handler, and do not use it. It is for tools that ask the propagator, and for
when another library has removed the handler. So it offers only plans that DTensor's own dispatch
runs correctly.
"""

from __future__ import annotations

from torch.distributed.device_mesh import DeviceMesh

from .._notation.signature import Arguments, TensorInfo, each_return
from .._planning.plan import Plan
from .._planning.search import choose, options_for, with_other_rule
from .._runtime.local_call import slot_number
from . import dtensors, internals
from .internals import DTensorSpec, OpSchema
from .planner import global_call
from .registry_entry import Registration, RegistryEntry


def strategy(entry: RegistryEntry, schema: OpSchema) -> object:
    """Return an `OpStrategy` of the best plan, and of those that differ on one mesh dim."""
    signature = entry.spec.signature
    strategies = signature.name_arguments(schema.args_schema, schema.kwargs_schema)
    for name, value in strategies.items():
        if isinstance(value, internals.TupleStrategy):
            strategies[name] = internals.children(value)
    specs = signature.map_tensors(_dtensor_spec_of, strategies)
    input_specs = [dtensor_spec for _, _, dtensor_spec in signature.each_tensor(specs)]
    mesh = input_specs[0].mesh
    infos = signature.map_tensors(_info_of, specs)
    placements = tuple(map(dtensors.placement_infos_of, input_specs))
    call = global_call(entry, signature.defaults | infos, tuple(mesh.shape), placements)
    if call is None:
        return previous_strategy(entry.previous, schema)

    best, options = choose(call, _runs_under_dtensors_dispatch), options_for(call)
    plans = [best]
    for mesh_dim in range(mesh.ndim):
        for rules in with_other_rule(best.rules, mesh_dim, options):
            plan = Plan(call, rules)
            if plan.why_invalid() is None and _runs_under_dtensors_dispatch(plan):
                plans.append(plan)
    return internals.OpStrategy([_op_spec(plan, mesh, strategies) for plan in plans])


def previous_strategy(previous: Registration, schema: OpSchema) -> object:
    if previous.strategy is None:
        raise NotImplementedError(f"no strategy of {schema.op} covers this call")
    return previous.strategy(schema)


def _dtensor_spec_of(value: object) -> object:
    return value.strategies[0].output_spec if isinstance(value, internals.OpStrategy) else value


def _info_of(dtensor_spec: DTensorSpec) -> TensorInfo:
    assert dtensor_spec.tensor_meta is not None
    shape, strides, dtype = dtensor_spec.tensor_meta
    return TensorInfo(tuple(shape), dtype, strides=strides)


def _runs_under_dtensors_dispatch(plan: Plan) -> bool:
    """DTensor calls the op itself on each shard, empty or not, with the caller's scalars. It
    redistributes no keyword-only tensor, and makes contiguous what it does redistribute."""
    call = plan.call
    if call.group_mesh_dims or any(rule.first_rank_only for rule in plan.rules):
        return False
    for info, steps in zip(call.inputs, plan.input_steps, strict=True):
        if call.is_quantised and steps and info.dim_order() != tuple(range(info.ndim)):
            return False
    if plan.runs_body or (call.form.kernel and plan.splits):
        return False
    in_size_arguments = {f for slot in call.expanded.sizes for dim in slot.dims for f in dim}
    if any(dim in in_size_arguments or 0 in plan.shard_sizes(dim) for dim in plan.splits):
        return False
    return not any(
        steps and call.signature.parameters[slot.key].keyword_only
        for slot, steps in zip(call.expanded.inputs, plan.input_steps, strict=True)
    )


def _op_spec(plan: Plan, mesh: DeviceMesh, strategies: Arguments) -> object:
    """Express a plan as DTensor's `OpSpec`."""
    call = plan.call
    inputs, costs = [], []
    tensors = call.signature.each_tensor(strategies)
    for (name, _, source), info, placements in zip(tensors, call.inputs, plan.inputs, strict=True):
        if not call.signature.parameters[name].keyword_only:
            inputs.append(dtensors.make_dtensor_spec(mesh, placements, info.shape, info.dtype))
            costs.append(internals.redistribute_costs(source, inputs[-1]))
    outputs: list[DTensorSpec | None] = []
    for (position, index), output in each_return(call.returns or ()):
        dtensor_spec = None
        if isinstance(output, TensorInfo):
            placements = plan.outputs[slot_number(plan, position, index)]
            dtensor_spec = dtensors.make_dtensor_spec(mesh, placements, output.shape, output.dtype)
        outputs.append(dtensor_spec)
    has_one_output = call.signature.returns == ("tensor",)
    return internals.OpSpec(outputs[0] if has_one_output else tuple(outputs), tuple(inputs), costs)
