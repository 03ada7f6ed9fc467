"""The gradients' part of `check`.

On DTensors the derivative's own ops run on DTensors, so each of them needs a rule, and `check`
proves those that have a spec. It also differentiates through the shards of each plan.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.record import OpRecord
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, put
from ..._planning.plan import Plan
from .compare import compare, tolerance_for
from .findings import Failure
from .simulate import Simulation, results_of
from .trials import failure


class _Recorder(ops.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[ops.Op, Arguments]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "profiler"):
            signature = ops.signature_of(func)
            self.calls.append(
                (func, signature.defaults | signature.name_arguments(args, kwargs or {}))
            )
        return func(*args, **(kwargs or {}))


class Gradients:
    """Raises if the op has no derivative. `asked`: whether the sample itself requires one."""

    def __init__(self, entry: OpRecord, arguments: Arguments) -> None:
        self.entry, signature = entry, entry.spec.signature
        tensors = list(signature.each_tensor(arguments))
        self.asked = any(tensor.requires_grad for _, _, tensor in tensors)
        self.arguments = signature.map_tensors(lambda t: t.detach().clone(), arguments)
        self.leaves: dict[str, Tensor] = {}
        for name, index, tensor in tensors:
            if tensor.requires_grad or (tensor.is_floating_point() and not self.asked):
                self.leaves[item_name(name, index)] = leaf = tensor.detach().requires_grad_()
                put(self.arguments, name, index, leaf)
        copies = signature.map_tensors(torch.clone, self.arguments)
        results = results_of(signature, copies, entry.op(**copies))
        outputs = {k: v for k, v in results.items() if isinstance(v, Tensor) and v.requires_grad}
        if any(v.grad_fn and "NotImplemented" in v.grad_fn.name() for v in outputs.values()):
            raise NotImplementedError("no autograd formula is registered")
        self.weights = {key: torch.randn_like(value) for key, value in outputs.items()}
        with _Recorder() as recorder:
            self.expected = self._of(list(outputs.values())) if outputs else []
        self.calls = recorder.calls

    def _of(self, outputs: list[Tensor]) -> list[Tensor]:
        weights, leaves = list(self.weights.values()), list(self.leaves.values())
        return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))

    def applies_to(self, plan: Plan) -> bool:
        """Bodies, kernels and padded shards run below autograd."""
        has_empty = any(0 in plan.shard_sizes(dim) for dim in plan.cuts)
        return bool(self.weights) and not (plan.runs_body or plan.call.form.kernel or has_empty)

    def failures(self, plan: Plan) -> Iterator[Failure]:
        try:
            run = Simulation(self.entry.op, plan, self.arguments)
            found = self._of([run.whole(key) for key in self.weights])
        except Exception as error:
            yield failure(plan, f"the derivative raises {type(error).__name__}: {error}")
            return
        rtol = 2 * tolerance_for([*self.leaves.values(), *self.weights.values()])
        for name, actual, expected in zip(self.leaves, found, self.expected, strict=True):
            if not (d := compare(actual, expected, rtol)).ok:
                yield failure(plan, str(d), f"the gradient of {name}", d.differing, d.absolute)
