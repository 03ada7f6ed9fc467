"""Compare the gradients through a plan's shards, or through the reference, with the op's own.

On DTensors an op's derivative runs on DTensors too, so each op that it calls needs a rule.
`BackwardRecorder` notes those calls for `check`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..._adapter import ops
from ..._errors import SpecError
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, set_item
from ..._planning.plan import Plan
from .compare import Difference, compare, is_wide_float
from .findings import Failure, Report, caught
from .sample_call import Sample
from .simulate import Results, Simulation, results_of
from .tolerance import gradient_tolerance
from .trials import plan_failure


class BackwardRecorder(ops.DispatchMode):
    """Watches a backward pass on plain tensors for what would fail on DTensors.

    A tensor that the derivative makes from none of its inputs, as with `torch.ones(n)`, is plain
    even when those are DTensors. DTensor refuses an op that mixes the two.

    Attributes:
        custom_op_calls: each call of an op from outside torch, with its arguments.
        mixed_in_factory: the op that made a plain tensor which then met a would-be DTensor, such
            as "aten::ones". Empty if there is none.
    """

    def __init__(self) -> None:
        super().__init__()
        self.custom_op_calls: list[tuple[ops.Op, Arguments]] = []
        self.mixed_in_factory = ""
        # By `id`: each such plain tensor, kept alive so that its id is not reused, and its factory.
        self._plain: dict[int, tuple[Tensor, str]] = {}

    def __torch_dispatch__(
        self,
        func: ops.Op,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = ops.tensors_in((args, kwargs))
        if func.namespace not in ("aten", "prim", "profiler"):
            signature = ops.signature_of(func)
            arguments = signature.defaults | signature.name_arguments(args, kwargs)
            self.custom_op_calls.append((func, arguments))
        elif all(id(tensor) in self._plain for tensor in inputs):
            factory = self._factory_of(inputs[0]) if inputs else func.name()
            for tensor in ops.tensors_in(result):
                self._plain[id(tensor)] = (tensor, factory)
        else:
            self.note_use_with_dtensors(inputs)
        return result

    def note_use_with_dtensors(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            # DTensor accepts a plain tensor of one element, and takes it for replicated.
            if id(tensor) in self._plain and tensor.numel() > 1:
                self.mixed_in_factory = self._factory_of(tensor)

    def _factory_of(self, tensor: Tensor) -> str:
        return self._plain[id(tensor)][1]


class Gradients:
    """The gradients of a sample on whole tensors. The constructor raises if the op has none.

    Attributes:
        is_required: whether the user set `requires_grad` on an input, and so insists on gradients.
        leaves: the inputs that are differentiated: those that require a gradient, or else all
            floats.
        arguments: the sample's arguments, with the leaves in them.
        grad_outputs: a random incoming gradient for each differentiable result.
        expected: the gradient of each leaf that gets one.
        recorder: what the backward pass called.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.is_required = any(tensor.requires_grad for tensor in sample.tensors.values())
        self.arguments = sample.signature.map_tensors(Tensor.detach, sample.arguments)
        self.leaves: dict[str, Tensor] = {}
        for name, index, tensor in sample.signature.each_tensor(sample.arguments):
            if tensor.requires_grad or (is_wide_float(tensor) and not self.is_required):
                leaf = tensor.detach().requires_grad_()
                self.leaves[item_name(name, index)] = leaf
                set_item(self.arguments, name, index, leaf)

        results = self._forward(sample.under_test.op)
        outputs: Results = {
            key: value
            for key, value in results.items()
            if getattr(value, "requires_grad", False) and value.itemsize > 1
        }
        for output in outputs.values():
            # torch gives an op without an autograd kernel a node that warns, or raises, later.
            if output.grad_fn and "NotImplemented" in output.grad_fn.name():
                raise NotImplementedError("no autograd formula is registered")
        self.grad_outputs = {
            key: torch.randn(output.shape, device="cpu").to(output)
            for key, output in outputs.items()
        }
        self.recorder = BackwardRecorder()
        with self.recorder:
            self.expected = self._backward(outputs)
        self.recorder.note_use_with_dtensors(list(self.expected.values()))

    def _forward(self, function: Callable[..., object], device: str | None = None) -> Results:
        """Call the op or its reference on copies of the leaves, which it may write to."""
        under_test = self.sample.under_test
        copies = under_test.map_tensors(lambda t: t.to(device, copy=True), self.arguments)
        grad_fns = {name: tensor.grad_fn for name, tensor in under_test.tensors(copies).items()}
        results = results_of(self.sample.signature, copies, function(**copies))
        for name, grad_fn in grad_fns.items():
            # A write that autograd does not record, such as an optimizer's, has no derivative.
            if name in results and results[name].grad_fn is grad_fn:
                results[name] = results[name].detach()
        return results

    def _backward(self, results: Results) -> dict[str, Tensor]:
        """Return the gradient of each leaf that gets one from these results."""
        keys = [key for key in self.grad_outputs if results[key].requires_grad]
        if not keys:
            return {}
        # They are copied, since a derivative may overwrite the gradients that it gets.
        grad_outputs = [self.grad_outputs[key].to(results[key], copy=True) for key in keys]
        outputs = [results[key] for key in keys]
        leaves = list(self.leaves.values())
        grads = torch.autograd.grad(outputs, leaves, grad_outputs, allow_unused=True)
        by_name = zip(self.leaves, grads, strict=True)
        return {name: grad for name, grad in by_name if grad is not None}

    def _differences(self, grads: dict[str, Tensor]) -> Iterator[tuple[str, Difference]]:
        """Yield each gradient that is not the expected one, with its name for a report."""
        inputs = self.sample.tensors.values()
        for name, expected in self.expected.items():
            actual = grads[name] if name in grads else torch.zeros_like(expected)
            rtol = gradient_tolerance(expected, inputs, self.grad_outputs.values())
            difference = compare(actual, expected, rtol)
            if not difference.ok:
                yield f"the gradient of {name}", difference

    def missing(self) -> Iterator[str]:
        """Yield each leaf that gets no gradient, though a differentiable result depends on it."""
        if not self.grad_outputs:
            return
        for name in self.leaves:
            if name in self.expected:
                continue
            scaled = self.sample.scaled([name], 1.25)
            if scaled is None:
                continue
            if not all(
                self.sample.compare_result(key, scaled.expected[key]).ok
                for key in self.grad_outputs
            ):
                yield name

    def reference_failures(self, reference: Callable[..., object]) -> list[Failure] | None:
        """Compare the derivative with autograd on the reference. Return None if that cannot run."""
        for device in (None, "cpu"):  # a reference may not run on the sample's device
            with caught():
                results = self._forward(reference, device)
                if not any(results[key].requires_grad for key in self.grad_outputs):
                    return None
                return [
                    Failure(
                        self.sample.signature.name,
                        f"the derivative is not the reference's: {difference}",
                        output=name,
                        differing=difference.differing,
                        largest=difference.absolute,
                    )
                    for name, difference in self._differences(self._backward(results))
                ]
        return None

    def applies_to(self, plan: Plan) -> bool:
        """Whether a backward pass through the simulated shards says anything about the plan.

        An op's body and its `kernel=` run below autograd, so they are never differentiated. Those
        of a function are. Plans with an empty shard are left out.
        """
        if not self.grad_outputs:
            return False
        if self.sample.under_test.is_op and (plan.runs_body or plan.call.form.kernel):
            return False
        return not plan.empty_shard_actions

    def failures(self, plan: Plan) -> list[Failure]:
        """Differentiate through the shards of a plan, and return the gradients that are wrong."""
        with caught() as errors:
            simulation = Simulation(self.sample.under_test.op, plan, self.arguments)
            grads = self._backward({key: simulation.whole(key) for key in self.grad_outputs})
            return [
                plan_failure(plan, str(difference), name, difference.differing, difference.absolute)
                for name, difference in self._differences(grads)
            ]
        (error,) = errors
        return [plan_failure(plan, f"the derivative raises {type(error).__name__}: {error}")]


def gradients_of(sample: Sample, report: Report) -> Gradients | None:
    """Return the sample's gradients, or None if it has none. `report` gets what is wrong with them.

    Most problems are failures only if an input has `requires_grad`, and notes otherwise.
    """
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
