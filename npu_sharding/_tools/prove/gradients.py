"""The gradients' part of `check`.

On DTensors an op's derivative runs on DTensors too, so each op in it needs a rule, and `check`
proves those that have a spec. It also differentiates through the shards of each plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._adapter import ops
from ..._errors import SpecError
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, set_item
from ..._planning.plan import Plan
from .compare import compare
from .findings import Failure, Report, caught
from .sample_call import Sample
from .simulate import Results, Simulation, results_of
from .tolerance import gradient_tolerance
from .tracing import tensors_in
from .trials import failure


class BackwardRecorder(ops.DispatchMode):
    """Notes the custom ops that a derivative calls, and the tensors that it makes from nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[ops.Op, Arguments]] = []
        self.plain: dict[int, tuple[Tensor, str]] = {}
        self.mixed = ""  # the op that made a plain tensor which then met a DTensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, inputs = func(*args, **(kwargs or {})), tensors_in((args, kwargs))
        if func.namespace not in ("aten", "prim", "profiler"):
            signature = ops.signature_of(func)
            named = signature.name_arguments(args, kwargs or {})
            self.calls.append((func, signature.defaults | named))
        elif all(id(tensor) in self.plain for tensor in inputs):
            maker = self.plain[id(inputs[0])][1] if inputs else func.name()
            self.plain |= {id(tensor): (tensor, maker) for tensor in tensors_in(result)}
        else:
            self.meet(inputs)
        return result

    def meet(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self.plain and tensor.numel() > 1:
                self.mixed = self.plain[id(tensor)][1]


class Gradients:
    """Raises if the op has no derivative. `is_required`: whether the sample itself requires one."""

    def __init__(self, sample: Sample) -> None:
        self.sample, signature = sample, sample.signature
        self.is_required = any(tensor.requires_grad for tensor in sample.tensors.values())
        self.arguments = signature.map_tensors(Tensor.detach, sample.arguments)
        self.leaves: dict[str, Tensor] = {}
        for name, index, tensor in signature.each_tensor(sample.arguments):
            is_float = tensor.is_floating_point() and tensor.itemsize > 1
            if tensor.requires_grad or (is_float and not self.is_required):
                self.leaves[item_name(name, index)] = leaf = tensor.detach().requires_grad_()
                set_item(self.arguments, name, index, leaf)
        results = self._run(sample.under_test.op)
        outputs = {
            k: v
            for k, v in results.items()
            if getattr(v, "requires_grad", False) and v.itemsize > 1
        }
        if any(v.grad_fn and "NotImplemented" in v.grad_fn.name() for v in outputs.values()):
            raise NotImplementedError("no autograd formula is registered")
        self.weights = {key: torch.randn(v.shape, device="cpu").to(v) for key, v in outputs.items()}
        with BackwardRecorder() as self.recorder:
            self.expected = self._of(outputs)
        self.recorder.meet(list(self.expected.values()))

    def _run(self, function: Callable[..., Any], device: Any = None) -> Results:
        signature = self.sample.signature
        copies = self.sample.under_test.mapped(lambda t: t.to(device, copy=True), self.arguments)
        before = {name: t.grad_fn for name, t in self.sample.under_test.tensors(copies).items()}
        results = results_of(signature, copies, function(**copies))
        # A write that autograd does not record, as an optimizer's, has no derivative.
        unrecorded = [n for n in before if n in results and results[n].grad_fn is before[n]]
        return results | {name: results[name].detach() for name in unrecorded}

    def _of(self, results: Results) -> dict[str, Tensor]:
        """Return the gradients that there are. A derivative may overwrite the ones that it gets."""
        keys = [key for key in self.weights if results[key].requires_grad]
        if not keys:
            return {}
        weights = [self.weights[key].to(results[key], copy=True) for key in keys]
        outputs, leaves = [results[key] for key in keys], list(self.leaves.values())
        found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
        return {name: g for name, g in zip(self.leaves, found, strict=True) if g is not None}

    def _differences(self, found: dict[str, Tensor]) -> Iterator[tuple[str, str, int, float]]:
        for name, expected in self.expected.items():
            actual = found[name] if name in found else torch.zeros_like(expected)
            rtol = gradient_tolerance(expected, self.sample.tensors.values(), self.weights.values())
            if not (d := compare(actual, expected, rtol)).ok:
                yield str(d), f"the gradient of {name}", d.differing, d.absolute

    def missing(self) -> Iterator[str]:
        """Yield each input that gets no gradient, though a differentiable output follows it."""
        sample = self.sample
        for name in (name for name in self.leaves if self.weights and name not in self.expected):
            other = sample.scaled([name], 1.25)
            if other and not all(
                sample.compare_result(k, other.expected[k]).ok for k in self.weights
            ):
                yield name

    def against(self, reference: Callable[..., Any]) -> list[Failure] | None:
        """Hold the derivative against the reference's autograd. None if that cannot run."""
        for device in (None, "cpu"):
            with caught():
                results = self._run(reference, device)
                if not any(results[key].requires_grad for key in self.weights):
                    return None
                op, start = self.sample.signature.name, "the derivative is not the reference's"
                return [
                    Failure(op, f"{start}: {text}", output=name, differing=count, largest=largest)
                    for text, name, count, largest in self._differences(self._of(results))
                ]
        return None

    def applies_to(self, plan: Plan) -> bool:
        """An op's bodies and kernels run below autograd, and a function's above it."""
        is_below = self.sample.under_test.is_op and (plan.runs_body or plan.call.form.kernel)
        return bool(self.weights) and not (is_below or plan.empty_shard_actions)

    def failures(self, plan: Plan) -> list[Failure]:
        with caught() as errors:
            run = Simulation(self.sample.under_test.op, plan, self.arguments)
            found = self._of({key: run.whole(key) for key in self.weights})
            return [failure(plan, *difference) for difference in self._differences(found)]
        return [failure(plan, f"the derivative raises {type(e).__name__}: {e}") for e in errors]


def gradients_of(sample: Sample, report: Report) -> Gradients | None:
    with caught() as errors:
        gradients = Gradients(sample)
        for name in gradients.missing():
            problem = f"the derivative gives '{name}' no gradient, though the result depends on it."
            if gradients.is_required:
                fix = "Return one under that name, or pass it without requires_grad."
                report.failures.append(Failure(report.op, f"{problem} {fix}"))
            else:
                report.notes.append(problem)
        return gradients
    (error,) = errors
    reason = f"gradients were not checked: {error!r}"
    if isinstance(error, NotImplementedError) or "autograd formula" in str(error):
        report.notes.append("it has no derivative, so no gradients were checked.")
    elif isinstance(error, SpecError) or any(t.requires_grad for t in sample.tensors.values()):
        report.failures.append(Failure(report.op, reason))
    else:
        report.notes.append(reason)
    return None
