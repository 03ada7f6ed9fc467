"""A call on DTensors, planned and ready to run again on any arguments like these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.pattern import item_name
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, TensorInfo, get_item, set_items
from .._planning.call import GlobalCall
from .._planning.chunks import local_shape
from .._planning.context import ContextPlan
from .._planning.plan import Plan
from .._planning.redistribution import Redistribution, effective
from .._runtime.local_call import LocalCall, slot_number
from . import (
    collectives,
    communicators,
    dtensors,
    internals,
    local_rules,
    plain_tensors,
    sequence_order,
)
from .body_collectives import BodyCollectives
from .direct_call import DirectCall
from .internals import DTensorSpec
from .ops import CallBelow
from .plain_tensors import FixedPlacements
from .planner import global_call, plan_for, resized, with_rules_of
from .redistribution import DifferentiableRedistribution, redistribute
from .registry_entry import RegistryEntry
from .sequence_order import ForwardState, Order

#: The user's call, while the op is called on its redistributed inputs.
outer_call: ContextVar[PreparedCall | None] = ContextVar("outer_call", default=None)


class PreparedCall:
    """All that follows from a call's shapes, placements and scalars. It holds no tensor.

    Attributes:
        dtensor_specs: of each argument that is a DTensor, by a name such as `x` or `x[0]`.
        plan: None for a call that goes to another rule. `why_not_ours` then says why.
        plan_for_any_size: the same plan, if its rules are those of this call at any other sizes.
        direct: the fast path, if the plan has one and the call is cached.
        is_recorded: whether autograd records the call.
        hits: how often the cache has served it.
        collectives: those of the plan's body. A rank outside the mesh has none.
        redistributions: for each input that needs one.
        before_saving: those of them that run above autograd, once it has recorded such a call.
        expansions: for each input that is expanded after those, the new size of each such axis.
        function_inputs: how each input of a `sharded` function becomes local, once it has run.
        last_outputs: the local shape, the dtype and the spec that each output had in the last run.
            The key is its position, with its index if it is the item of a list.
        may_be_slices: the plain inputs whose values may differ between ranks.
    """

    def __init__(
        self,
        entry: RegistryEntry,
        arguments: Arguments,
        order: Order | None = None,
        is_grad_enabled: bool = False,
        model: Plan | None = None,
    ) -> None:
        """`model` is the `plan_for_any_size` of a call that differs from this only in its sizes."""
        self.entry = entry
        self.signature = signature = entry.spec.signature
        tensors: dict[str, Tensor] = {}
        self.dtensor_specs: dict[str, DTensorSpec] = {}
        self.is_recorded = self.has_plain_input_with_gradient = False
        for name, index, tensor in signature.each_tensor(arguments):
            name = item_name(name, index)
            tensors[name] = tensor
            if isinstance(tensor, DTensor):
                self.dtensor_specs[name] = tensor._spec
            if tensor.requires_grad:
                self.is_recorded = is_grad_enabled
                self.has_plain_input_with_gradient |= name not in self.dtensor_specs
        self.mesh = self._common_mesh()
        if order is None:
            order = sequence_order.current() if entry.spec.may_have_sequence else Order.SEQUENTIAL
        self.order = order
        self.plan: Plan | None = None
        self.plan_for_any_size: Plan | None = None
        self.why_not_ours = "left to the previous rule, since the spec does not cover this call"
        self.direct: DirectCall | None = None
        self.hits = 0
        self.redistributions: dict[int, Redistribution] = {}
        self.before_saving: dict[int, DifferentiableRedistribution] | None = None
        self.expansions: dict[int, dict[int, int]] = {}
        self.function_inputs: list[DifferentiableRedistribution] = []
        self.may_be_slices: list[str] = []
        self._local_call: LocalCall | None = None  # stays None on a rank outside the mesh
        self.last_outputs: dict[object, tuple[torch.Size, torch.dtype, DTensorSpec]] = {}
        # For a call that goes to another rule: what to raise if that fails on a plain tensor, and
        # the placements in which the caller must get the first output.
        self._plain_error: ShardingError | None = None
        self._first_output_target: PlacementInfos | None = None

        if entry.is_superseded and not entry.is_replicated:
            self.why_not_ours = "left to a rule that was registered after the spec"
            return
        self._require_real(tensors.values())
        infos = signature.defaults | entry.spec.infos(arguments, dtensors.values_of)
        self.plan = (model and resized(entry, model, infos)) or self._new_plan(tensors, infos)
        if self.plan:
            self._prepare_this_rank(self.plan)

    @cached_property
    def like(self) -> list[DTensorSpec]:
        """For `make_dtensor_spec`: the inputs that show how to express a strided shard."""
        return dtensors.models_for_strided_shards(self.dtensor_specs.values())

    @cached_property
    def stay_plain(self) -> list[str]:
        """The plain inputs that must not be made replicated DTensors."""
        return [*self.may_be_slices, *(self.entry.spec.reads or "").split()]

    @cached_property
    def needs_sequence_nodes(self) -> bool:
        """Whether `sequence` gives the inputs and outputs autograd nodes, apart from the op's.

        It does where that saves bytes. It does under the balancer, where the backward op would
        misread a gradient that DTensor has sharded by sequence. And a plain input needs a plain
        gradient.
        """
        plan = self.plan
        if not (isinstance(plan, ContextPlan) and plan.is_forward):
            return False
        is_balanced = self.order is not Order.SEQUENTIAL
        return plan.redistributes_before_saving or is_balanced or self.has_plain_input_with_gradient

    @cached_property
    def forward_state(self) -> ForwardState:
        """The state that each `direct` call stores on its autograd node. It is the same for all."""
        return ForwardState(self.order)

    # Planning

    def _new_plan(self, tensors: dict[str, Tensor], infos: Arguments) -> Plan | None:
        """Return None for a call that goes to another rule."""
        entry, order = self.entry, self.order
        mesh_shape, placements = tuple(self.mesh.shape), tuple(map(self._placements_of, tensors))
        has_plain_tensors = len(tensors) > len(self.dtensor_specs)
        fixed = self._check_plain_tensors(tensors, infos, placements) if has_plain_tensors else {}
        sequence_order.require_a_case(entry, infos, mesh_shape, placements, order)
        call = None if self._plain_error else global_call(entry, infos, mesh_shape, placements)
        if call is None:
            self._first_output_target = sequence_order.placements_after_other_registration(
                entry, infos, mesh_shape, placements, order, self.why_not_ours
            )
            return None
        if internals.is_probe(self.mesh):
            return local_rules.plan_for_probe(entry, call)
        call = self._with_communicator(call)
        if entry.is_replicated:
            self._require_mutated_inputs_replicated(call)
        plan = self._choose_plan(sequence_order.with_order(entry, call, order), fixed)
        # Whether a plain tensor is safe depends on the sizes, and so may a plan with `sequence=`.
        depends_on_sizes = has_plain_tensors or entry.spec.may_have_sequence
        if plan.is_plain_split and not (depends_on_sizes or entry.is_replicated):
            self.plan_for_any_size = plan
        return plan

    def _common_mesh(self) -> DeviceMesh:
        if not self.dtensor_specs:
            raise ShardingError(f"{self.signature.name}: no argument is a DTensor. Pass DTensors.")
        (first, dtensor_spec), *others = self.dtensor_specs.items()
        for name, other in others:
            if other.mesh is not dtensor_spec.mesh and other.mesh != dtensor_spec.mesh:
                raise ShardingError(
                    f"{self.signature.name}: '{name}' is on {other.mesh}, but '{first}' is on "
                    f"{dtensor_spec.mesh}. Put all the tensors of a call on one mesh."
                )
        return dtensor_spec.mesh

    def _placements_of(self, name: str) -> PlacementInfos:
        if name not in self.dtensor_specs:
            return (REPLICATE,) * self.mesh.ndim
        try:
            return dtensors.placement_infos_of(self.dtensor_specs[name])
        except ShardingError as error:
            raise ShardingError(f"{self.signature.name}: '{name}' {error}") from None

    def _with_communicator(self, call: GlobalCall) -> GlobalCall:
        if (collective := call.expanded.checked.collective) is None:
            return call
        try:
            mesh_dims = communicators.mesh_dims_of(collective, call.arguments, self.mesh)
        except ShardingError as error:
            raise ShardingError(f"{self.signature.name}: {error}") from None
        return replace(call, communicator_dims=mesh_dims)

    def _check_plain_tensors(
        self, tensors: dict[str, Tensor], infos: Arguments, placements: tuple[PlacementInfos, ...]
    ) -> dict[str, FixedPlacements]:
        """Raise for a plain tensor that may be a slice. Return what the others need to be safe."""
        entry, fixed = self.entry, {}
        for name, tensor in tensors.items():
            if name in self.dtensor_specs or dtensors.may_be_plain(tensor):
                continue
            mesh_shape = tuple(self.mesh.shape)
            decision = plain_tensors.decide(entry.spec, name, infos, placements, mesh_shape)
            if decision.fixed:
                fixed[name] = decision.fixed
                self.may_be_slices.append(name)
            if decision.is_allowed:
                continue
            self._plain_error = self._plain_tensor_error(name, decision.reason)
            if decision.reason or entry.previous.handler is None or entry.is_replicated:
                raise self._plain_error
            # Some of torch_npu's handlers take plain tensors, so that one gets its chance.
            self.why_not_ours = f"left to the previous rule, since '{name}' is a plain tensor"
            break
        return fixed

    def _plain_tensor_error(self, name: str, reason: str) -> ShardingError:
        problem = f"could be the whole or this rank's slice. {reason}".rstrip()
        return ShardingError(
            f"{self.signature.name}: '{name}' is a plain tensor among DTensors, and {problem} "
            "If it is the whole, pass "
            f"DTensor.from_local({name}, mesh, [Replicate()] * mesh.ndim), or make the call under "
            "implicit_replication(). If it is a slice, give from_local its Shard placement."
        )

    def _require_mutated_inputs_replicated(self, call: GlobalCall) -> None:
        for slot, placements in zip(call.expanded.inputs, call.placements, strict=True):
            is_replicated = set(effective(placements, call.mesh)) == {REPLICATE}
            if self.signature.parameters[slot.key].mutated and not is_replicated:
                raise ShardingError(
                    f"{self.signature.name} is on the fallback list, but cannot run replicated: it "
                    f"writes to '{slot.name}', which is not replicated. List the others by name, "
                    f"or redistribute '{slot.name}' to Replicate."
                )

    def _choose_plan(self, call: GlobalCall, fixed: dict[str, FixedPlacements]) -> Plan:
        outer = outer_call.get()
        model = outer.plan if outer and outer.entry is self.entry else None
        with_fixed = replace(call, fixed=sum(fixed.values(), ())) if fixed else call
        if model and (plan := with_rules_of(model, with_fixed)):
            return plan
        if not fixed:
            return plan_for(call)
        with suppress(ShardingError):
            return plan_for(with_fixed)
        plan_for(call)  # raises if the plain tensors are not the cause
        name = next(iter(fixed))
        fixed_input, _ = fixed[name][0]
        other = call.expanded.inputs[fixed_input].name
        reason = f"Each rank holds 1 of a dim of '{other}', and '{other}' has to move."
        raise self._plain_tensor_error(name, reason)

    def _prepare_this_rank(self, plan: Plan) -> None:
        mesh, coordinate = self.mesh, self.mesh.get_coordinate()
        if coordinate is None:
            return
        self.collectives = BodyCollectives(mesh, plan)
        self._local_call = LocalCall(plan, coordinate, self.collectives)
        for i, steps in enumerate(plan.input_steps):
            if steps or i in plan.repeats:
                self.redistributions[i] = plan.input_redistribution(i)
        self._mutated = list(compress(plan.call.expanded.inputs, plan.call.expanded.mutated))
        self._redistributes_outputs = plan.final_outputs != plan.outputs

    def prepare_direct_call(self, args: tuple[object, ...], kwargs: Arguments) -> None:
        """Set `direct` if the plan allows it. Later calls must pass their arguments as this one."""
        local_call = self._local_call
        if local_call is None or self.redistributions or self._redistributes_outputs:
            return
        if local_call.plan.only_calls_kernel:
            self.direct = DirectCall(self, local_call, args, kwargs)

    # Checks that need the tensors

    def require_chunks(self, arguments: Arguments) -> None:
        """Raise if this rank's shard of an input is not the one that its placements promise."""
        if self._local_call is None or internals.is_tracing():
            return
        call, coordinate = self._local_call.plan.original_call, self._local_call.coordinate
        tensors = self.signature.each_tensor(arguments)
        for (name, index, tensor), info, placements in zip(
            tensors, call.inputs, call.placements, strict=True
        ):
            actual = list(dtensors.local_of(tensor).shape)
            expected = local_shape(info.shape, placements, call.mesh, coordinate)
            if actual == expected or (0 in actual and 0 in expected):
                continue
            if all(placement.split_factor == 1 for placement in placements):
                raise ShardingError(
                    f"{self.signature.name}: this rank's shard of '{item_name(name, index)}' is "
                    f"{actual}, but must be {expected}: DTensor's shards follow torch.chunk, and "
                    f"not tensor_split. Cut the whole of {list(info.shape)} with torch.chunk "
                    "or distribute_tensor."
                )

    def require_real_ranks(self, arguments: Arguments) -> None:
        self._require_real([tensor for _, _, tensor in self.signature.each_tensor(arguments)])

    def _require_real(self, tensors: Iterable[Tensor]) -> None:
        for local in map(dtensors.local_of, tensors):
            if type(local) is not Tensor and internals.simulates_ranks(local):
                raise ShardingError(
                    f"{self.signature.name}: npu_sharding does not run under LocalTensorMode. Use "
                    "real ranks (gloo will do), or npu_sharding.check, which needs one process."
                )

    # Running

    def call_on_redistributed(self, arguments: Arguments, call_below: CallBelow) -> object:
        """Pass the call on to autograd, once the inputs are in the placements to be saved."""
        token = outer_call.set(self)
        try:
            return call_below(self.entry.op, (), arguments)
        finally:
            outer_call.reset(token)

    def run(self, arguments: Arguments) -> object:
        """Run the plan: redistribute the inputs, make this rank's call, and wrap its results."""
        assert self.plan is not None
        if self._local_call is None:
            result = self.signature.as_result(self._output_infos(self.plan))
            return self.wrap_result(result, arguments, partial(self._wrap_outside_mesh, self.plan))
        result = self._local_call.run(self.entry.op, self._local_arguments(arguments))
        for slot in self._mutated:  # the local tensor has a version counter of its own
            torch.autograd.graph.increment_version(get_item(arguments, slot.key, slot.index))
        return self.wrap_result(result, arguments)

    def wrap_result(
        self, result: Any, arguments: Arguments, wrap: Callable[..., DTensor] | None = None
    ) -> object:
        """Make DTensors of the tensors in a local result. A returned input is the caller's."""
        signature, wrap = self.signature, wrap or self._wrap
        outputs = list(signature.as_tuple(result))
        for position, (kind, value) in enumerate(zip(signature.returns, outputs, strict=True)):
            if position in signature.returned_inputs:
                outputs[position] = arguments[signature.returned_inputs[position]]
            elif kind == "tensor" and value is not None:
                outputs[position] = wrap(position, None, value)
            elif kind == "tensors":
                items = enumerate(value)
                outputs[position] = [x if x is None else wrap(position, i, x) for i, x in items]
        return signature.as_result(outputs)

    def _local_arguments(self, arguments: Arguments) -> Arguments:
        """Return the arguments with this rank's shards, redistributed as the plan says."""
        assert self._local_call is not None
        local = self.signature.map_tensors(dtensors.local_of, arguments)
        if self.hits:  # the first call was checked while it was planned
            self.require_real_ranks(arguments)
        coordinate, redistributed = self._local_call.coordinate, []
        for i, redistribution in self.redistributions.items():
            slot = self._local_call.plan.call.expanded.inputs[i]
            self.report_to_torch(i, redistribution)
            tensor = get_item(local, slot.key, slot.index)
            tensor = collectives.redistribute_local(tensor, redistribution, self.mesh, coordinate)
            redistributed.append((slot.key, slot.index, tensor))
        if redistributed:
            set_items(local, redistributed)
        return local

    def report_to_torch(self, i: int, redistribution: Redistribution) -> None:
        """Tell torch's `ExplicitRedistributionContext` that input `i` is redistributed."""
        assert self.plan is not None
        if internals.observe_redistribution and redistribution.communicates:
            slot, info = self.plan.call.expanded.inputs[i], self.plan.original_call.inputs[i]
            placements = redistribution.target
            target = dtensors.make_dtensor_spec(self.mesh, placements, info.shape, info.dtype)
            source = self.dtensor_specs.get(slot.name, target)
            message = f"Implicit redistribution of '{slot.name}' for {self.signature.name}"
            internals.observe_redistribution(source, target, message)

    def run_other_registration(self, args: tuple[object, ...], kwargs: Arguments) -> object:
        try:
            result = self.entry.run_other_registration(args, kwargs)
        except RuntimeError as error:
            if self._plain_error:
                raise self._plain_error from error
            raise
        if self._first_output_target is None:
            return result
        first, *others = self.signature.as_tuple(result)
        first = redistribute(first, self._first_output_target, self.signature.name, "the output")
        return self.signature.as_result([first, *others])

    def _wrap(self, position: int, index: int | None, tensor: Tensor) -> DTensor:
        """Make a DTensor of a local result."""
        last = self.last_outputs.get(position if index is None else (position, index))
        if last and last[0] == tensor.shape and last[1] is tensor.dtype:
            return dtensors.wrap(tensor.contiguous(), last[2])
        local_call = self._local_call
        assert local_call is not None
        local, placements, shape = local_call.describe_output(position, index, tensor)
        if self._redistributes_outputs:
            plan, coordinate = local_call.plan, local_call.coordinate
            back = plan.output_redistribution(slot_number(plan, position, index), shape, placements)
            local = collectives.redistribute_local(local, back, self.mesh, coordinate)
            placements = back.target
        dtensor_spec = self._make_spec(placements, shape, tensor.dtype)
        if not (local_call.empty_dims or self._redistributes_outputs):
            key = position if index is None else (position, index)
            self.last_outputs[key] = tensor.shape, tensor.dtype, dtensor_spec
        return dtensors.wrap(local, dtensor_spec)

    def _make_spec(
        self, placements: PlacementInfos, shape: Sequence[int], dtype: torch.dtype
    ) -> DTensorSpec:
        like = self.like if dtensors.has_strided_shard(placements) else ()
        return dtensors.make_dtensor_spec(self.mesh, placements, shape, dtype, like)

    def _output_infos(self, plan: Plan) -> Sequence[Any]:
        if plan.call.returns is None:
            raise ShardingError(
                f"{self.signature.name}: this rank is outside the mesh, and needs the op's fake "
                "kernel to describe the outputs. Register one with torch.library.register_fake."
            )
        return plan.call.returns

    def _wrap_outside_mesh(
        self, plan: Plan, position: int, index: int | None, info: TensorInfo
    ) -> DTensor:
        """As in DTensor's own ops, such a rank holds an empty tensor, or a 0 for a scalar."""
        placements = plan.final_outputs[slot_number(plan, position, index)]
        if any(placement.dim >= info.ndim for placement in placements):  # a placeholder
            placements = (REPLICATE,) * len(placements)
        local = torch.zeros((0,) if info.ndim else (), dtype=info.dtype)
        return dtensors.wrap(local, self._make_spec(placements, info.shape, info.dtype))
