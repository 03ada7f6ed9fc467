"""A call on DTensors, planned and ready to run again on any arguments like these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._errors import ShardingError
from .._notation.pattern import item_name
from .._notation.rules import REPLICATE, PlacementInfos
from .._notation.signature import Arguments, TensorInfo, get_item, set_item
from .._planning.call import GlobalCall
from .._planning.chunks import local_shape
from .._planning.plan import Plan
from .._planning.redistribution import Redistribution, effective
from .._runtime.local_call import LocalCall, slot_number
from . import collectives, dtensors, internals, ordering, plain
from . import redistribution as moves
from .hooks import plan_for
from .order import Order
from .order import current as current_order
from .registry_entry import RegistryEntry

_new = DTensor.__new__  # as in `dtensors.wrap`, less the time of calling that


class PreparedCall:
    """`plan` is None for a call that goes to another rule, and `why_not_ours` says why."""

    def __init__(
        self, entry: RegistryEntry, arguments: Arguments, order: Order | None = None
    ) -> None:
        self.entry = entry
        self.signature = signature = entry.spec.signature
        tensors = {item_name(n, i): t for n, i, t in signature.each_tensor(arguments)}
        self.dtensor_specs = {
            n: dtensors.dtensor_spec_of(t) for n, t in tensors.items() if isinstance(t, DTensor)
        }
        self.mesh = self._common_mesh()
        self.plan: Plan | None = None
        self.is_direct = False
        self.hits = 0
        self.entries: list[
            moves.DifferentiableRedistribution
        ] = []  # of a function's inputs, once it has run
        self._share: LocalCall | None = None  # stays None on a rank outside the mesh
        self._outputs: dict[tuple[int, int | None], tuple[torch.Size, torch.dtype, Any]] = {}

        #: The plain inputs that must not become Replicate: values are read, or may differ by rank.
        self.stay_plain = (entry.spec.reads or "").split()
        self.plain_error: ShardingError | None = None
        self._home: PlacementInfos | None = (
            None  # of the first output, when another rule gets the call
        )
        self.why_not_ours = "left to the previous rule, since the spec does not cover this call"
        if entry.is_superseded and not entry.is_replicated:
            self.why_not_ours = "left to a rule that was registered after the spec"
            return
        self.require_real_ranks(arguments)

        infos = signature.defaults | entry.spec.infos(arguments, dtensors.values_of)
        sizes, placements = tuple(self.mesh.shape), tuple(map(self._places, tensors))
        fixed = self._judge_plain_tensors(tensors, infos, placements)
        order = order or (current_order() if entry.spec.may_have_sequence else Order.SEQUENTIAL)
        ordering.require_a_case(entry, infos, sizes, placements, order)
        call = None if self.plain_error else entry.call(infos, sizes, placements)
        if call is None:
            self._home = ordering.places_after_other_rule(
                entry, infos, sizes, placements, order, self.why_not_ours
            )
            return
        if entry.is_replicated:
            self._require_whole_if_written(call)
        self.plan = self._plan(ordering.in_order(entry, call, order), fixed)
        self._set_up(self.plan)

    def _judge_plain_tensors(
        self, tensors: dict[str, Any], infos: Arguments, placements: tuple[PlacementInfos, ...]
    ) -> dict[str, tuple[tuple[int, int], ...]]:
        """Raise for a plain tensor in doubt. For the others, return the shards that must stay."""
        entry, fixed = self.entry, {}
        for name, tensor in tensors.items():
            if name in self.dtensor_specs or dtensors.may_be_plain(tensor):
                continue
            verdict = plain.judge(entry.spec, name, infos, placements, tuple(self.mesh.shape))
            if verdict.fixed:
                fixed[name] = verdict.fixed
                self.stay_plain.append(name)
            if verdict.doubt is None:
                continue
            self.plain_error = self._plain_error(name, verdict.doubt)
            if verdict.doubt or entry.previous.handler is None or entry.is_replicated:
                raise self.plain_error
            self.why_not_ours = f"left to the previous rule, since '{name}' is a plain tensor"
            break  # some of torch_npu's handlers take plain tensors
        return fixed

    def _plan(self, call: GlobalCall, fixed: dict[str, tuple[tuple[int, int], ...]]) -> Plan:
        try:
            return plan_for(replace(call, fixed=sum(fixed.values(), ())) if fixed else call)
        except ShardingError:
            if not fixed:
                raise
        plan_for(call)  # raises if the plain tensors are not the cause
        name, ((i, _), *_) = next(iter(fixed.items()))
        other = call.expanded.inputs[i].name
        doubt = f" Each rank holds 1 of a dim of '{other}', and '{other}' has to move."
        raise self._plain_error(name, doubt)

    def require_chunks(self, arguments: Arguments) -> None:
        """Raise if this rank's shard of an input is not the one that its placements promise."""
        if self._share is None or internals.is_tracing():
            return
        call = self._share.plan.original_call
        tensors = self.signature.each_tensor(arguments)
        for (name, index, tensor), info, placements in zip(
            tensors, call.inputs, call.placements, strict=True
        ):
            found = list(dtensors.local_of(tensor).shape)
            due = local_shape(info.shape, placements, call.mesh, self._share.rank)
            is_plain = all(placement.split_factor == 1 for placement in placements)
            if found != due and is_plain and not (0 in found and 0 in due):
                raise ShardingError(
                    f"{self.signature.name}: this rank's shard of '{item_name(name, index)}' is "
                    f"{found}, but must be {due}: DTensor's shards follow torch.chunk, and not "
                    f"tensor_split. Cut the whole of {list(info.shape)} with torch.chunk "
                    "or distribute_tensor."
                )

    def require_real_ranks(self, arguments: Arguments) -> None:
        for _, _, tensor in self.signature.each_tensor(arguments):
            if internals.simulates_ranks(dtensors.local_of(tensor)):
                raise ShardingError(
                    f"{self.signature.name}: npu_sharding does not run under LocalTensorMode. Use "
                    "real ranks (gloo will do), or npu_sharding.check, which needs one process."
                )

    def _require_whole_if_written(self, call: GlobalCall) -> None:
        for slot, placements in zip(call.expanded.inputs, call.placements, strict=True):
            is_whole = set(effective(placements, call.mesh)) == {REPLICATE}
            if self.signature.parameters[slot.key].mutated and not is_whole:
                raise ShardingError(
                    f"{self.signature.name} is on the fallback list, but cannot run replicated: it "
                    f"writes to '{slot.name}', which is not replicated. List the others by name, "
                    f"or redistribute '{slot.name}' to Replicate."
                )

    def _common_mesh(self) -> DeviceMesh:
        if not self.dtensor_specs:
            raise ShardingError(f"{self.signature.name}: no argument is a DTensor. Pass DTensors.")
        (first, spec), *others = self.dtensor_specs.items()
        for name, other in others:
            if other.mesh is not spec.mesh and other.mesh != spec.mesh:
                raise ShardingError(
                    f"{self.signature.name}: '{name}' is on {other.mesh}, but '{first}' is on "
                    f"{spec.mesh}. Put all the tensors of a call on one mesh."
                )
        return spec.mesh

    def _plain_error(self, name: str, doubt: str) -> ShardingError:
        return ShardingError(
            f"{self.signature.name}: '{name}' is a plain tensor among DTensors, and could be the "
            f"whole or this rank's slice.{doubt} If it is the whole, pass "
            f"DTensor.from_local({name}, mesh, [Replicate()] * mesh.ndim), or make the call under "
            "implicit_replication(). If it is a slice, give from_local its Shard placement."
        )

    def _places(self, name: str) -> PlacementInfos:
        if name not in self.dtensor_specs:
            return (REPLICATE,) * self.mesh.ndim
        try:
            return dtensors.placement_infos_of(self.dtensor_specs[name])
        except ShardingError as error:
            raise ShardingError(f"{self.signature.name}: '{name}' {error}") from None

    def _set_up(self, plan: Plan) -> None:
        mesh, rank = self.mesh, self.mesh.get_coordinate()
        if rank is None:
            return
        peers = collectives.MeshCollectives(mesh)
        if plan.why_unmeasured:
            peers = moves.Announcing(mesh, self.signature.name)
        self._share = LocalCall(plan, rank, peers)
        moved = [i for i, steps in enumerate(plan.input_steps) if steps or i in plan.repeats]
        self.moves = {i: plan.input_redistribution(i) for i in moved}
        parameters = self.signature.parameters
        self._written = [slot for slot in plan.call.expanded.inputs if parameters[slot.key].mutated]
        self._returns = (
            plan.final_outputs != plan.outputs
        )  # whether outputs go back to the inputs' shards
        stays = not (self.moves or self._written or self._returns)
        self.is_direct = stays and self.signature.is_simple and plan.is_plain

    def run_direct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The short way for the commonest call: unwrap, run the op, and wrap."""
        local = [a._local_tensor if isinstance(a, DTensor) else a for a in args]
        result = self.entry.op._op(*local, **kwargs)
        if isinstance(result, tuple):
            return tuple([self._wrap(i, None, t) for i, t in enumerate(result)])
        return self._wrap(0, None, result)

    def run(self, arguments: Arguments) -> Any:
        assert self.plan is not None
        share, signature = self._share, self.signature
        wrap: Callable[..., Any]
        if share is None:
            outputs, wrap = self._inferred(self.plan), partial(self._wrap_nothing, self.plan)
        else:
            local = self.shards(arguments)
            outputs, wrap = signature.as_tuple(share.run(self.entry.op, local)), self._wrap
            for slot in self._written:  # the kernel saw only the shard, which counts for itself
                torch.autograd.graph.increment_version(get_item(arguments, slot.key, slot.index))
        results = list(outputs)
        for position, (kind, value) in enumerate(zip(signature.returns, outputs, strict=True)):
            if position in signature.returned_inputs:
                results[position] = arguments[signature.returned_inputs[position]]
            elif kind == "tensor" and value is not None:
                results[position] = wrap(position, None, value)
            elif kind == "tensors":
                results[position] = [wrap(position, i, item) for i, item in enumerate(value)]
        return signature.as_result(results)

    def shards(self, arguments: Arguments) -> Arguments:
        """Return the arguments with this rank's shards, moved as the plan says."""
        assert self._share is not None
        self.require_real_ranks(arguments)
        local = self.signature.map_tensors(dtensors.local_of, arguments)
        for i, move in self.moves.items():
            slot = self._share.plan.call.expanded.inputs[i]
            self.observe(i, move)
            tensor = get_item(local, slot.key, slot.index)
            moved = collectives.redistribute_local(tensor, move, self.mesh, self._share.rank)
            set_item(local, slot.key, slot.index, moved)
        return local

    def observe(self, i: int, move: Redistribution) -> None:
        """Tell torch's `ExplicitRedistributionContext` that an input moves."""
        assert self.plan is not None
        if internals.observe_redistribution and move.communicates:
            slot, info = self.plan.call.expanded.inputs[i], self.plan.original_call.inputs[i]
            target = dtensors.make_dtensor_spec(self.mesh, move.target, info.shape, info.dtype)
            message = f"Implicit redistribution of '{slot.name}' for {self.signature.name}"
            internals.observe_redistribution(
                self.dtensor_specs.get(slot.name, target), target, message
            )

    def run_other(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self.entry.run_other_rule(args, kwargs)
        except RuntimeError as error:
            if self.plain_error:
                raise self.plain_error from error
            raise
        if self._home is None:
            return result
        y, *others = self.signature.as_tuple(result)
        y = moves.redistribute(y, self._home, self.signature.name, "the output")
        return self.signature.as_result([y, *others])

    def _wrap(self, position: int, index: int | None, tensor: Any) -> Any:
        if tensor is None:
            return None
        known = self._outputs.get((position, index))
        if known and known[0] == tensor.shape and known[1] is tensor.dtype:
            return _new(DTensor, tensor.contiguous(), known[2], requires_grad=False)
        share = self._share
        assert share is not None
        local, placements, shape = share.describe_output(position, index, tensor)
        if self._returns:
            move = share.plan.output_redistribution(
                slot_number(share.plan, position, index), shape, placements
            )
            local, placements = (
                collectives.redistribute_local(local, move, self.mesh, share.rank),
                move.target,
            )
        spec = dtensors.make_dtensor_spec(
            self.mesh, placements, shape, tensor.dtype, self.dtensor_specs.values()
        )
        if not (share.empty or self._returns):
            self._outputs[position, index] = tensor.shape, tensor.dtype, spec
        return dtensors.wrap(local, spec)

    def _inferred(self, plan: Plan) -> Any:
        if plan.call.returns is None:
            raise ShardingError(
                f"{self.signature.name}: this rank is outside the mesh, and needs the op's fake "
                "kernel to describe the outputs. Register one with torch.library.register_fake."
            )
        return plan.call.returns

    def _wrap_nothing(
        self, plan: Plan, position: int, index: int | None, info: TensorInfo
    ) -> DTensor:
        placements = plan.final_outputs[slot_number(plan, position, index)]
        if any(placement.dim >= info.ndim for placement in placements):  # a placeholder
            placements = (REPLICATE,) * len(placements)
        spec = dtensors.make_dtensor_spec(
            self.mesh, placements, info.shape, info.dtype, self.dtensor_specs.values()
        )
        return dtensors.wrap(torch.zeros([0] * min(info.ndim, 1), dtype=info.dtype), spec)
