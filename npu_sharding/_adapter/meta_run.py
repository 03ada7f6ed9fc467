"""Answer the planner's questions about an op by running it on meta tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._notation.form import Kernel
from .._notation.signature import Arguments, ReadInfo, TensorInfo
from .._planning.call import TAKES_GROUP, MetaResult
from .._planning.chunks import MeshShape
from .._planning.neighbours import Hop, ShardOrder
from .._planning.plan import Plan
from .._planning.redistribution import Transfer
from .._runtime.collectives import NoRealRanks
from .._runtime.local_call import LocalCall
from . import ops

_MOST_RESULTS = 256


class _CountingCollectives:
    """`Collectives` that send nothing, and record what a body would."""

    def __init__(self, mesh: MeshShape) -> None:
        self.mesh = mesh
        self.transfers: list[Transfer] = []

    def announce(self, transfer: Transfer) -> None:
        self.transfers.append(transfer)

    def all_reduce(self, tensor: Tensor, op: str, mesh_dim: int) -> Tensor:
        return tensor.clone()

    def all_gather(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        return tensor.new_empty(self.mesh[mesh_dim], *tensor.shape)

    def shift(self, rows: Tensor, hop: Hop) -> Tensor:
        return rows.new_empty(sum(hop.receive), *rows.shape[1:])

    def group(self, order: ShardOrder) -> NoReturn:
        raise NoRealRanks


class _RefuseDataPointers(torch.overrides.TorchFunctionMode):
    """A body may launch a kernel of its own, which must not get a meta tensor's null pointer."""

    def __torch_function__(
        self,
        func: Kernel,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is Tensor.data_ptr:
            raise NotImplementedError("it asks for a data pointer, as a kernel launch does")
        return func(*args, **(kwargs or {}))


def _to_meta(info: TensorInfo) -> Tensor:
    if isinstance(info, ReadInfo):  # the spec's functions may read its values
        return torch.tensor(info.values, dtype=info.dtype, device="cpu")
    tensor = torch.empty_strided(info.shape, info.stride(), dtype=info.dtype, device="meta")
    return tensor.requires_grad_(info.requires_grad)


def _describe(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_describe(item) for item in value]
    return TensorInfo.of(value) if isinstance(value, Tensor) else value


def first_ranks_call(plan: Plan, collectives: _CountingCollectives | None = None) -> LocalCall:
    """Return the first rank's part of a plan, with collectives that send nothing."""
    mesh = plan.call.mesh
    collectives = collectives or _CountingCollectives(mesh)
    return LocalCall(plan, [0] * len(mesh), collectives, empty_shard_actions={})


def _key_of_body_run(plan: Plan) -> Hashable | None:
    """Return all that a body can see of a plan; None if the plan runs none, or cannot be a key."""
    call = plan.call
    if not (plan.runs_body and call.form.body):
        return None
    try:
        arguments = tuple([(name, _frozen(value)) for name, value in call.arguments.items()])
    except TypeError:
        return None
    return call.form.body.run, call.expanded, call.mesh, plan.inputs, arguments


def _frozen(value: object) -> object:
    """Raise `TypeError` for a symbolic size, or an object that may change."""
    if isinstance(value, TensorInfo):
        numbers = _frozen((value.shape, value.strides, getattr(value, "values", None)))
        return numbers, value.dtype, value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple(value if set(map(type, value)) == {int} else map(_frozen, value))
    if not isinstance(value, (type(None), int, float, str, torch.dtype)):
        raise TypeError
    return type(value), value


@dataclass(slots=True)
class MetaRun:
    """The planner's `MetaRunner` for one op.

    Attributes:
        results: what `run_plan` has found for bodies so far. None if nothing is kept.
    """

    op: Any
    results: dict[Hashable, MetaResult | str] | None = None

    @property
    def is_function(self) -> bool:
        return isinstance(self.op, ops.Function)

    def returns(self, arguments: Arguments) -> Sequence[object] | None:
        return ops.infer(self.op, arguments)

    def run_plan(self, plan: Plan) -> MetaResult | str:
        if self.results is None or (key := _key_of_body_run(plan)) is None:
            return self._run(plan)
        if (result := self.results.get(key)) is None:
            if len(self.results) >= _MOST_RESULTS:
                self.results.clear()
            result = self.results[key] = self._run(plan)
        return result

    def _run(self, plan: Plan) -> MetaResult | str:
        call, collectives = plan.call, _CountingCollectives(plan.call.mesh)
        local_call = first_ranks_call(plan, collectives)
        try:
            with ops.without_modes(), torch.no_grad(), _RefuseDataPointers():
                infos = call.shard_arguments(local_call.sizes)
                result = local_call.run(self.op, call.signature.map_tensors(_to_meta, infos))
                returns = [_describe(value) for value in call.signature.as_tuple(result)]
        except NoRealRanks:
            return TAKES_GROUP
        except Exception as error:  # it has no fake kernel, or it reads values
            return f"{type(error).__name__}: {error}".splitlines()[0]
        return MetaResult(returns, collectives.transfers)
