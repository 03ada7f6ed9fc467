"""Answer the planner's questions about an op by running it on meta tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._notation.signature import Arguments, ReadInfo, TensorInfo
from .._planning.call import MetaResult
from .._planning.plan import Plan
from .._runtime.local_call import LocalCall
from . import ops


class _Counting:
    """`Collectives` that send nothing, and note what a body would."""

    def __init__(self) -> None:
        self.reduced: list[tuple[int, int]] = []

    def all_reduce(self, tensor: Tensor, op: str, m: int) -> Tensor:
        self.reduced.append((m, tensor.numel() * tensor.element_size()))
        return tensor.clone()

    def all_gather(self, tensor: Tensor, m: int) -> Tensor:
        raise NotImplementedError("the first rank borrows nothing")


class _WithoutMemory(torch.overrides.TorchFunctionMode):
    """A body may launch a kernel of its own, which must not get a meta tensor's null pointer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise NotImplementedError("it asks for a data pointer, as a kernel launch does")
        return func(*args, **(kwargs or {}))


def _without_values(x: TensorInfo) -> Tensor:
    if isinstance(x, ReadInfo):
        return torch.tensor(x.values, dtype=x.dtype, device="cpu")
    return torch.empty(x.shape, dtype=x.dtype, device="meta").requires_grad_(x.requires_grad)


class MetaRun(NamedTuple):
    op: Any

    @property
    def is_function(self) -> bool:
        return isinstance(self.op, ops.Function)

    def returns(self, arguments: Arguments) -> Sequence[Any] | None:
        return ops.infer(self.op, arguments)

    def run_plan(self, plan: Plan) -> MetaResult | str:
        call, peers = plan.call, _Counting()
        run = LocalCall(plan, [0] * len(call.mesh), peers, empty_shard_actions={})

        def described(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [described(item) for item in value]
            return TensorInfo.of(value) if isinstance(value, Tensor) else value

        try:
            with ops.without_modes(), torch.no_grad(), _WithoutMemory():
                metas = call.signature.map_tensors(_without_values, call.shard_arguments(run.sizes))
                returns = described(call.signature.as_tuple(run.run(self.op, metas)))
        except Exception as error:  # it has no fake kernel, or it reads values
            return f"{type(error).__name__}: {error}".splitlines()[0]
        return MetaResult(returns, peers.reduced)
