"""The op's strategy in DTensor's propagator, for tools that ask it and as a net under the handler.

It offers only plans that stock dispatch runs correctly.
"""

from __future__ import annotations

from typing import Any

from .._notation.signature import Arguments, TensorInfo
from .._planning.plan import Plan
from .._planning.search import changes, choose, options_for
from .._runtime.local_call import slot_number
from . import dtensors, internals
from .registry_entry import Registration, RegistryEntry


def schema_info(entry: RegistryEntry) -> Any:
    """Make every argument part of the propagator's cache key."""
    parameters = entry.spec.signature.parameters.values()
    keywords = [p.name for p in parameters if p.keyword_only]
    return internals.RuntimeSchemaInfo(0, keywords, any(p.kind == "tensors" for p in parameters))


def strategy(entry: RegistryEntry, schema: Any) -> Any:
    signature = entry.spec.signature
    given = signature.name_arguments(schema.args_schema, schema.kwargs_schema)
    given = {
        k: internals.children(v) if isinstance(v, internals.TupleStrategy) else v
        for k, v in given.items()
    }
    specs = signature.map_tensors(_spec, given)
    listed = [spec for _, _, spec in signature.each_tensor(specs)]
    mesh = listed[0].mesh
    infos = signature.map_tensors(lambda s: TensorInfo(tuple(s.shape), s.tensor_meta.dtype), specs)
    call = entry.call(
        signature.defaults | infos,
        tuple(mesh.shape),
        tuple(map(dtensors.placement_infos_of, listed)),
    )
    if call is None:
        return earlier(entry.previous, schema)
    best, options = choose(call, _runs_under_stock_dispatch), options_for(call)
    near = [
        Plan(call, rules) for m in range(mesh.ndim) for rules in changes(best.rules, m, options)
    ]
    plans = [best, *(p for p in near if p.why_invalid() is None and _runs_under_stock_dispatch(p))]
    return internals.OpStrategy([_offer(plan, mesh, given) for plan in plans])


def earlier(previous: Registration, schema: Any) -> Any:
    if previous.strategy is None:
        raise NotImplementedError(f"no strategy of {schema.op} covers this call")
    return previous.strategy(schema)


def _spec(value: Any) -> Any:
    return value.strategies[0].output_spec if isinstance(value, internals.OpStrategy) else value


def _runs_under_stock_dispatch(plan: Plan) -> bool:
    call = plan.call
    keywords = [call.signature.parameters[slot.key].keyword_only for slot in call.expanded.inputs]
    resized = {factor for slot in call.expanded.sizes for dim in slot.dims for factor in dim}
    return not (
        plan.runs_body
        or (call.form.kernel and plan.splits)
        or any(dim in resized or 0 in plan.shard_sizes(dim) for dim in plan.splits)
        or any(keyword and steps for keyword, steps in zip(keywords, plan.input_steps, strict=True))
    )


def _offer(plan: Plan, mesh: Any, given: Arguments) -> Any:
    call = plan.call
    inputs, costs = [], []
    tensors = call.signature.each_tensor(given)
    for (name, _, source), info, placements in zip(tensors, call.inputs, plan.inputs, strict=True):
        if not call.signature.parameters[name].keyword_only:
            inputs.append(dtensors.make_dtensor_spec(mesh, placements, info.shape, info.dtype))
            costs.append(internals.redistribute_costs(source, inputs[-1]))
    outputs: list[Any] = []
    for position, value in enumerate(call.returns or ()):
        for index, info in enumerate(value) if isinstance(value, list) else [(None, value)]:
            spec = None
            if isinstance(info, TensorInfo):
                placements = plan.outputs[slot_number(plan, position, index)]
                spec = dtensors.make_dtensor_spec(mesh, placements, info.shape, info.dtype)
            outputs.append(spec)
    single = call.signature.returns == ("tensor",)
    return internals.OpSpec(outputs[0] if single else tuple(outputs), tuple(inputs), costs)
