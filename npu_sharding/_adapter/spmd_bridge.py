"""Type a call on local tensors for the checker of `spmd_types`, by the spec's `local_rules`.

That checker has no hook for an op, so one method of its mode is replaced. It calls a mesh dim an
axis. On a *global* axis it knows which dim a Varying tensor is sharded on; on a *local* one it
does not, and any function of such a tensor is Varying too.
"""

from __future__ import annotations

import graphlib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import spmd_types as spmd
import torch
from spmd_types import I, MeshAxis, P, R, SpmdTypeError, V
from torch import Tensor

from .._errors import ShardingError
from .._notation.checked import check_form
from .._notation.pattern import Collective, item_name
from .._notation.rules import PARTIAL, REPLICATE, PlacementInfo, format_rules
from .._notation.signature import Arguments, each_return
from .._planning.call import GlobalCall
from .._planning.plan import Plan
from .._planning.search import choose
from . import communicators, dtensors, hooks, internals, local_rules, ops, registry
from .meta_run import first_ranks_call
from .registry_entry import RegistryEntry

# Every private name of spmd_types that we use.
try:
    from spmd_types._checker import _auto_reinterpret_cross_mesh as on_current_mesh
    from spmd_types._checker import _SpmdTypeMode as Checker
    from spmd_types._state import is_strict
    from spmd_types.runtime import _set_local_type as set_local_type
    from spmd_types.runtime import _set_partition_spec as set_partition_spec

    _CHECK_CALL = "_typecheck_core"
    check_call_without_specs = getattr(Checker, _CHECK_CALL)
    is_global_axis = Checker._is_global_axis
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"npu_sharding does not recognise the internals of this spmd_types: {error}. "
        "Run: pip install spmd_types==0.3.1"
    ) from None

#: R, I, V or P.
Type = Any


def install() -> None:
    setattr(Checker, _CHECK_CALL, _check_call)
    hooks.local_function_call = _call_function


def uninstall() -> None:
    setattr(Checker, _CHECK_CALL, check_call_without_specs)
    hooks.local_function_call = None


def _call_function(op: ops.Function, args: tuple[object, ...], kwargs: Arguments) -> object:
    """Show the checker a `sharded` function as one call, where it would see an op."""
    if spmd.is_type_checking() and torch.overrides.has_torch_function((*args, *kwargs.values())):
        return torch.overrides.handle_torch_function(op, (), *args, **kwargs)
    return op.function(*args, **kwargs)


def _check_call(
    checker: Checker, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
) -> object:
    kwargs = kwargs or {}
    entry = registry.entries.get(internals.overload_for(func, args, kwargs))
    if entry is None:
        return check_call_without_specs(checker, func, types, args, kwargs)
    if dtensors.has_dtensor(args, kwargs):
        return func(*args, **kwargs)
    with spmd.no_typecheck():
        call = _TypedCall(checker, entry, entry.spec.signature.bind(args, kwargs))
        result = (func.function if isinstance(func, ops.Function) else func)(*args, **kwargs)
        call.set_types(result)
    return result


class _TypedCall:
    """A call that is right for its inputs' types. To make one of any other raises.

    Attributes:
        axes: the mesh axes, outer ones first.
        types: on each axis, the type of each input.
        planned: the axes on which `plan` has a rule. On the others, every output is Varying.
    """

    def __init__(self, checker: Checker, entry: RegistryEntry, arguments: Arguments) -> None:
        self.entry, self.arguments, self.signature = entry, arguments, entry.spec.signature
        tensors = self.signature.each_tensor(arguments)
        self.names = [item_name(name, index) for name, index, _ in tensors]
        self.inputs: list[Tensor] = [tensor for _, _, tensor in tensors]
        self.is_mutated = [self.signature.parameters[name].mutated for name, _, _ in tensors]
        self.takes_gradient = [x.requires_grad and torch.is_grad_enabled() for x in self.inputs]
        local_types, specs = on_current_mesh(
            [*map(spmd.get_local_type, self.inputs)], [*map(spmd.get_partition_spec, self.inputs)]
        )
        self.shards = [[*map(_axes_of, spec or ())] for spec in specs]
        self.axes = self._ordered_axes(local_types)
        self.types = {axis: self._types_on(axis, local_types) for axis in self.axes}
        self.global_axes = [axis for axis in self.axes if is_global_axis(checker, axis)]
        self.planned = [a for a in self.axes if a in self.global_axes or V not in self.types[a]]
        self.plan: Plan | None = None
        try:
            self.plan = self._find_plan() if self.planned and self.inputs else None
        except ShardingError as error:
            if self._needs_a_rule():
                problem = str(error).removeprefix(f"{self.signature.name}: ")
                raise self._error(problem) from None
            self.planned = []  # the ranks may disagree, as with dropout, which Varying allows
        for axis in self.axes:
            self._require_gradients_fit(axis)

    def _error(self, problem: str) -> SpmdTypeError:
        return SpmdTypeError(f"{self.signature.name}: {problem}")

    # The inputs

    def _ordered_axes(self, local_types: Sequence[dict[Any, Type]]) -> list[MeshAxis]:
        axes = set().union(*local_types, spmd.current_mesh() or ())
        order = graphlib.TopologicalSorter(dict.fromkeys(sorted(axes, key=repr), ()))
        for of_dim in itertools.chain(*self.shards):
            for outer, inner in itertools.pairwise(of_dim):
                order.add(inner, outer)
        if found := self._communicator:  # what the kernel scatters, it scatters innermost
            _, last = found
            if not any(last in of_dim[:-1] for of_dim in itertools.chain(*self.shards)):
                order.add(last, *(axes - {last}))
        try:
            return [axis for axis in order.static_order() if axis in axes and axis.size() > 1]
        except graphlib.CycleError as error:
            raise self._error(
                f"the inputs nest their shards on the axes {error.args[1][1:]} in different "
                "orders. Shard them all in one order."
            ) from None

    def _types_on(self, axis: MeshAxis, local_types: Sequence[dict[Any, Type]]) -> list[Type]:
        for name, types in zip(self.names, local_types, strict=True):
            if axis not in types and is_strict():
                raise self._error(f"'{name}' has no type on axis {axis}. Use assert_type on it.")
        return [types.get(axis) for types in local_types]

    def _placement(self, i: int, axis: MeshAxis) -> PlacementInfo:
        if self.types[axis][i] is not V:
            return PARTIAL if self.types[axis][i] is P else REPLICATE
        for dim, axes in enumerate(self.shards[i]):
            if axis in axes:
                return PlacementInfo("S", dim)
        raise self._error(
            f"'{self.names[i]}' is Varying on axis {axis}, and nothing says along which dim. Give "
            "it S(dim) with assert_type, or make the call under spmd_types.local()."
        )

    def _replicated_type(self, axis: MeshAxis) -> Type:
        """Return I if that is what a replicated output is on this axis, and else R."""
        types = self.types[axis]
        with_gradient = set(itertools.compress(types, self.takes_gradient)) - {None}
        is_replicated = axis in self.planned and not {V, P} & set(types)
        if is_replicated and self.plan:
            is_replicated = not self.plan.rules[self.planned.index(axis)].fused
        return I if is_replicated and (with_gradient or set(types) - {None}) == {I} else R

    def _require_gradients_fit(self, axis: MeshAxis) -> None:
        types = self.types[axis]
        if P in types and axis not in self.planned:
            raise self._error(
                f"'{self.names[types.index(P)]}' is Partial on axis {axis}, beside a Varying "
                "input. Reduce it first, with spmd_types.redistribute(..., src=P, dst=R)."
            )
        for name, given, takes_gradient in zip(self.names, types, self.takes_gradient, strict=True):
            if given is I and takes_gradient and self._replicated_type(axis) is not I:
                raise self._error(
                    f"'{name}' is Invariant on axis {axis}, but each rank would get only a term "
                    "of its gradient. Pass it through spmd_types.convert(..., src=I, dst=R), "
                    "whose backward pass adds the terms."
                )

    # The rules

    def _needs_a_rule(self) -> bool:
        """Whether it is wrong to run a call that fits no rule, and to call its outputs Varying."""
        if self.global_axes or any(P in types for types in self.types.values()):
            return True
        communicator = self._communicator  # it would gather or add up copies of one tensor
        return communicator is not None and communicator[1] in self.planned

    def _find_plan(self) -> Plan:
        spec, mesh = self.entry.spec, tuple(axis.size() for axis in self.planned)
        placements = tuple(
            tuple(self._placement(i, axis) for axis in self.planned)
            for i in range(len(self.inputs))
        )
        local = spec.infos(self.arguments)
        whole_calls = partial(local_rules.whole_calls, self.entry, local)
        try:
            calls = whole_calls(mesh, placements, self._communicator_dims())
        except ShardingError as error:  # the rules of the local call are the best guess
            (call,) = whole_calls((), ((),) * len(placements), ())
            raise ShardingError(f"{error}\n{_rule_table(call)}") from None
        reasons = []
        for call in calls:
            for plan in local_rules.plans_in_place(call):
                if (reason := local_rules.why_not_this_call(self.entry, plan, local)) is None:
                    return plan
                reasons.append(reason)
        raise ShardingError("\n".join(self._advice(calls[0], reasons)))

    @cached_property
    def _communicator(self) -> tuple[Collective, MeshAxis] | None:
        """The kernel's own collective, with the ranks that it reaches."""
        if not self.entry.spec.communicates:
            return None
        for case in self.entry.spec.resolved:
            if collective := check_form(self.signature, case.form).collective:
                group = communicators.group_of(collective, self.arguments)
                return collective, spmd.normalize_axis(group)
        return None

    def _communicator_dims(self) -> tuple[int, ...]:
        if (communicator := self._communicator) is None:
            return ()
        collective, axis = communicator
        if axis not in self.planned:
            raise ShardingError(
                f"'{collective.group}' names the ranks {axis}, which are no global axis of its "
                "inputs. Pass the group of one axis, or make the call under spmd_types.local()."
            )
        return (self.planned.index(axis),)

    def _advice(self, call: GlobalCall, reasons: Sequence[str]) -> Iterator[str]:
        yield f"no rule fits these types{f': {reasons[0]}' if reasons else ''}."
        for mesh_dim, axis in enumerate(self.planned):
            given = zip(self.names, call.placements, strict=True)
            yield f"On axis {axis}: {', '.join(f'{name} is {p[mesh_dim]}' for name, p in given)}."
        yield _rule_table(call)
        try:
            plan = choose(call, lambda plan: not local_rules.why_not_local(self.entry, plan))
        except ShardingError:
            plan = None
        if plan is None or plan.inputs == call.placements:
            yield "No redistribution of the inputs fits. Make the call under spmd_types.local()."
            return
        yield f"The cheapest redistribution sends {plan.redistribution_bytes:,} bytes per rank:"
        for name, sources, targets in zip(self.names, call.placements, plan.inputs, strict=True):
            for axis, source, target in zip(self.planned, sources, targets, strict=True):
                if source != target:
                    yield f"  '{name}' from {source} to {target} on axis {axis}"

    # The outputs

    def set_types(self, result: object) -> None:
        for i, tensor in enumerate(self.inputs):
            if self.is_mutated[i]:
                self._set_mutated_type(i, tensor)
        local_call = first_ranks_call(self.plan) if self.plan else None
        for (position, index), y in each_return(self.signature.as_tuple(result)):
            if isinstance(y, Tensor) and not any(y is x for x in self.inputs):
                output = local_call and local_call.describe_output(position, index, y)
                self._set_type(y, output.placements if output else ())

    def _set_mutated_type(self, i: int, tensor: Tensor) -> None:
        self._set_type(tensor, self.plan.inputs[i] if self.plan else ())
        for axis, types in self.types.items():
            new = spmd.get_local_type(tensor).get(axis)
            if self.takes_gradient[i] and types[i] not in (new, None):
                raise self._error(
                    f"it writes to '{self.names[i]}', whose type on axis {axis} would change from "
                    f"{types[i]} to {new}. Convert it first."
                )

    def _set_type(self, tensor: Tensor, placements: Sequence[PlacementInfo]) -> None:
        types = dict.fromkeys(self.axes, V)
        if not self.plan and len(self.signature.returns) == 1 and (found := self._communicator):
            collective, axis = found
            if collective.kind == "all_reduce" and axis in types:
                types[axis] = R
        shards: list[tuple[MeshAxis, ...]] = [()] * tensor.ndim
        for axis, placement in zip(self.planned, placements, strict=False):
            if placement.kind == "S":
                shards[placement.dim] += (axis,)
            else:
                types[axis] = P if placement.kind == "P" else self._replicated_type(axis)
        # An axis on which no input has a type, as permissive checking allows, stays unknown.
        set_local_type(tensor, {a: t for a, t in types.items() if set(self.types[a]) != {None}})
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in shards]
        set_partition_spec(tensor, spmd.PartitionSpec(*entries) if any(shards) else None)


def _axes_of(of_dim: Any) -> tuple[MeshAxis, ...]:
    """Return the axes in one entry of a `PartitionSpec`."""
    axes = of_dim if isinstance(of_dim, tuple) else filter(None, [of_dim])
    return tuple(map(spmd.normalize_axis, axes))


def _rule_table(call: GlobalCall) -> str:
    table = textwrap.indent(format_rules(call.binding, local_rules.is_local), "  ")
    return f"Its rules on local tensors, for one axis:\n{table}"
