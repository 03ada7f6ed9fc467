"""Autograd kernels for `library.Operator`.

`torch.library.register_autograd` will not do: it refuses keyword-only tensors, and a device's own
autograd kernel goes before it.

Calls on plain tensors pass through here too, so the code is written for speed. Whatever follows
from the schema is worked out once, and a call is a flat tuple from which `itemgetter`s pick. A
version with dicts by name takes three times the host time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import SpecError, suggest
from .._notation.form import Condition, Kernel
from .._notation.signature import Arguments, Signature, TensorInfo, call_by_name, parameters_of
from . import internals, ops
from .internals import any_requires_grad, below_autograd, records_nothing, retains_graph
from .split_backward import SpareGradients, only

#: For each of some values, its length if it is a list, and else None.
Lengths = list[int | None]
#: The same for each tensor argument that is present, by name.
InputLengths = dict[str, int | None]
#: Runs an op below autograd. It gets the call's args and kwargs.
RunBelow = Callable[[tuple[object, ...], Arguments], object]
OnNode = Callable[[object], None]


class _Call:
    """One call, which passes through `Function.apply` as an object that autograd does not look in.

    Attributes:
        args, kwargs: as the dispatcher passed them.
        run_below: what runs the op; None if the dispatcher does.
        on_node: what gets the call's new node, if anything does.
        arguments: all of them, with their defaults, in the order of the schema.
        input_lengths: None if each tensor argument is present and is no list.
        results: set by `forward`: all of the op's results, also those that stay out of the graph.
        output_lengths: set by `forward` if the op has lists, for the results in the graph.
    """

    __slots__ = (
        "args",
        "arguments",
        "input_lengths",
        "kwargs",
        "on_node",
        "output_lengths",
        "results",
        "run_below",
    )
    args: tuple[object, ...]
    kwargs: dict[str, object]
    run_below: RunBelow | None
    on_node: OnNode | None
    arguments: tuple[object, ...]
    input_lengths: InputLengths | None
    results: tuple[Any, ...]
    output_lengths: Lengths


class AutogradKernel:
    """`run` is the kernel. It applies an `autograd.Function` made of `forward` and `backward`.

    `library.Operator.derivative` describes the arguments.
    """

    #: Whether torch_npu's derivative runs in place of this one, or may yet turn out to.
    yields_to_vendor = False

    def __init__(
        self,
        op: ops.Op,
        outputs: Sequence[str],
        derivative: Kernel,
        save_if: Mapping[str, Condition] | None = None,
    ) -> None:
        self.signature, self.outputs = ops.signature_of(op), outputs
        self.run_op, self.derivative, self.save_if = op._op, derivative, save_if or {}
        self.apply: Kernel | None = None

    def _make_function(self) -> Kernel:
        """Return its `apply`. This is left to the first call that autograd records."""
        signature, outputs, derivative = self.signature, self.outputs, self.derivative
        parameters = signature.parameters.values()
        self.positional_defaults = tuple(p.default for p in parameters if not p.keyword_only)
        self.keyword_defaults = {p.name: p.default for p in parameters if p.keyword_only}
        self.has_one_output = len(outputs) == 1
        self.has_lists = "tensors" in (*(p.kind for p in parameters), *signature.returns)
        self.input_names = frozenset(signature.tensors)
        self.pick_inputs = _picker(signature.tensors, [*signature.parameters])
        # The ops that a derivative calls would pass through here again. One of ours skips that, by
        # running below autograd. A user's may not, since it could use autograd itself.
        self.is_built_in = getattr(derivative, "__module__", "").startswith("npu_sharding.")

        wanted = parameters_of(derivative)
        self._sort_derivatives_arguments(outputs, wanted)
        self._choose_outputs_in_graph(outputs, wanted)
        methods = {"forward": staticmethod(self.forward), "backward": staticmethod(self.backward)}
        function = type(signature.name.split("::")[1], (torch.autograd.Function,), methods)
        return internals.bare_apply.__get__(None, function)

    def _sort_derivatives_arguments(self, outputs: Sequence[str], wanted: Collection[str]) -> None:
        """It may ask for tensors, scalars, `TensorInfo`, gradients, and which of them to return."""
        signature = self.signature
        #: The names in a call's `arguments + results`.
        self.value_names = [*signature.parameters, *outputs]
        kinds = [*(p.kind for p in signature.parameters.values()), *signature.returns]
        kind_of = dict(zip(self.value_names, kinds, strict=False))
        wanted_values = [name for name in wanted if name in kind_of]

        self.saved = [name for name in wanted_values if kind_of[name].startswith("tensor")]
        scalars = [name for name in wanted_values if name not in self.saved]
        self.infos = [name for name in signature.tensors if f"{name}_info" in wanted]
        self.differentiable = [name for name in outputs if f"grad_{name}" in wanted]
        self.may_skip = [name for name in signature.tensors if f"{name}_needs_grad" in wanted]
        self.derivative_names = (
            *self.saved,
            *scalars,
            *(f"{name}_info" for name in self.infos),
            *(f"grad_{name}" for name in self.differentiable),
        )
        self.pick_saved = _picker(self.saved, self.value_names)
        self.pick_scalars = _picker(scalars, self.value_names)
        self.pick_infos = _picker(self.infos, [*signature.parameters])

    def _choose_outputs_in_graph(self, outputs: Sequence[str], wanted: Collection[str]) -> None:
        """An output without a gradient is kept out of the graph, unless it is *guarded*.

        If the derivative reads such an output, a second derivative would silently lack the term
        through it. So it joins the graph, where `backward` sees its gradient and raises, and the
        caller gets it detached.
        """
        guarded = []
        # Otherwise our backward op refuses a second derivative by itself.
        needs_guard = not self.is_built_in or _reads_constants_only(self.signature, outputs, wanted)
        if self.differentiable and needs_guard:
            guarded = [y for y in outputs if y not in self.differentiable and y in wanted]
        self.mutated_positions = list(self.signature.returned_inputs)
        in_graph = [*(self.differentiable or outputs), *guarded]
        in_graph += [outputs[i] for i in self.mutated_positions if outputs[i] not in in_graph]
        self.graph_positions = [outputs.index(name) for name in in_graph]
        self.guarded_positions = [outputs.index(name) for name in guarded]
        self.pick_in_graph = _picker(in_graph, outputs)

    @internals.never_compiled
    def run(self, /, *args: object, **kwargs: object) -> object:
        if forward_ad._current_level >= 0:
            _refuse_tangents(self.signature, (*args, *kwargs.values()))
        if not (torch.is_grad_enabled() and any_requires_grad(*args, **kwargs)):
            with below_autograd():
                return self.run_op(*args, **kwargs)
        return self.record(args, kwargs)

    def record(
        self,
        args: tuple[object, ...],
        kwargs: Arguments,
        run_below: RunBelow | None = None,
        on_node: OnNode | None = None,
    ) -> object:
        """Make a call that needs a node in the graph."""
        if internals.in_func_transform():
            raise NotImplementedError(
                f"{self.signature.name} has no derivative under torch.func. "
                "Use torch.autograd.grad."
            )

        if self.apply is None:
            self.apply = self._make_function()
        call = _Call()
        call.args, call.kwargs = args, kwargs
        call.run_below, call.on_node, call.input_lengths = run_below, on_node, None
        call.arguments = args + self.positional_defaults[len(args) :]
        if self.keyword_defaults:
            call.arguments += tuple((self.keyword_defaults | kwargs).values())
        inputs = self.pick_inputs(call.arguments)
        for value in inputs:
            if value is None or type(value) is list:
                inputs, call.input_lengths = _flatten_inputs(self.signature.tensors, inputs)
                break

        in_graph = self.apply(call, *inputs)
        if self.has_lists:
            in_graph = _unflatten(in_graph, call.output_lengths)
        if self.has_one_output:
            return in_graph[0]
        results = list(call.results)
        for i, position in enumerate(self.graph_positions):
            if position in self.guarded_positions:
                results[position] = _map_tensors(Tensor.detach, in_graph[i])
            else:
                results[position] = in_graph[i]
        return tuple(results) or None

    def forward(self, ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the op, and save what the derivative asks for. `inputs` are only for autograd."""
        if call.on_node:
            call.on_node(ctx)
        if call.run_below:
            result: Any = call.run_below(call.args, call.kwargs)
        else:
            with below_autograd():
                result = self.run_op(*call.args, **call.kwargs)
        call.results = results = (result,) if self.has_one_output else result or ()
        values = call.arguments + results
        to_save, constants = self.pick_saved(values), self.pick_scalars(values)
        in_graph = self.pick_in_graph(results)
        if self.save_if:
            to_save = self._needed_tensors(dict(zip(self.value_names, values, strict=True)))
        if self.infos:
            constants += tuple([_map_tensors(TensorInfo.of, x) for x in self.pick_infos(values)])
        if self.mutated_positions:
            ctx.mark_dirty(*[results[i] for i in self.mutated_positions])
        if self.has_lists:
            to_save, ctx.saved_lengths = _flatten(to_save)
            in_graph, call.output_lengths = _flatten(in_graph)
            ctx.output_lengths = call.output_lengths
        ctx.constants, ctx.spare = (constants, call.input_lengths), None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*to_save)
        return in_graph

    def _needed_tensors(self, values: Arguments) -> tuple[object, ...]:
        """Return the tensors to save, with None for each whose `save_if` is false."""
        unneeded = [name for name, saves in self.save_if.items() if not call_by_name(saves, values)]
        return tuple(None if name in unneeded else values[name] for name in self.saved)

    @internals.never_compiled
    def backward(self, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        """Call the derivative. The first gradient that this returns is that of the `_Call`."""
        for first_grad in grad_outputs:
            if first_grad is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        is_plain = type(first_grad) is Tensor
        if ctx.spare is None and not (self.may_skip or retains_graph()):
            return None, *self._differentiate(ctx, grad_outputs, is_plain, ())

        wanted = internals.wanted_gradients(ctx)
        may_reuse = not (torch.is_grad_enabled() or internals.is_tracing())
        if may_reuse and ctx.spare is not None and ctx.spare.can_serve(grad_outputs, wanted):
            grads = ctx.spare.grads
        else:
            grads = self._differentiate(ctx, grad_outputs, is_plain, wanted)
        ctx.spare = None
        if may_reuse and retains_graph():
            # No pass can ask for the gradient of an input that requires none.
            pairs = zip(wanted, ctx.next_functions, strict=True)
            keep = [node is not None and not is_wanted for is_wanted, (node, _) in pairs]
            ctx.spare = SpareGradients.of(grad_outputs, grads, keep)
        return None, *only(grads, wanted)

    def _differentiate(
        self, ctx: Any, grad_outputs: tuple[Any, ...], is_plain: bool, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return a gradient for each input. `wanted` is needed only with `may_skip`."""
        # Reading `saved_tensors` raises in a second backward pass, even if there are none.
        tensors = ctx.saved_tensors if self.saved else ()
        constants, input_lengths = ctx.constants
        if self.has_lists:
            tensors = _unflatten(tensors, ctx.saved_lengths)
            grad_outputs = _unflatten(grad_outputs, ctx.output_lengths)
        if self.guarded_positions:
            grads_of_guarded, _ = _flatten(grad_outputs[len(self.differentiable) :])
            if any(grad is not None for grad in grads_of_guarded):
                raise _no_second_derivative(self.signature)

        # The gradients of guarded and mutated outputs come last, and have no name.
        values = (*tensors, *constants, *grad_outputs)
        arguments = dict(zip(self.derivative_names, values))  # noqa: B905
        if self.may_skip:
            arguments |= self._needs_grad_arguments(wanted, input_lengths)
        if self.is_built_in and is_plain and records_nothing():
            with below_autograd():
                grads = self.derivative(**arguments)
        else:
            grads = self.derivative(**arguments)
        if type(grads) is not dict or not self.input_names.issuperset(grads):
            _check_keys(self.signature, grads)
        if input_lengths is None:
            return [*map(grads.get, self.signature.tensors)]
        return _flatten_gradients(self.signature, grads, input_lengths)

    def _needs_grad_arguments(
        self, wanted: Sequence[bool], lengths: InputLengths | None
    ) -> dict[str, bool]:
        """A list needs a gradient if one of its items does."""
        lengths = lengths or dict.fromkeys(self.signature.tensors)
        by_name = dict(zip(lengths, _unflatten(wanted, [*lengths.values()]), strict=True))
        needs = {name: any(x) if isinstance(x, list) else x for name, x in by_name.items()}
        return {f"{name}_needs_grad": needs.get(name, False) for name in self.may_skip}


def _reads_constants_only(
    signature: Signature, outputs: Sequence[str], wanted: Collection[str]
) -> bool:
    """Whether a derivative reads outputs without a gradient in place of the first input.

    Otherwise its backward op gets a tensor that requires a gradient, and itself refuses a second
    derivative.
    """
    read = [name for name in outputs if name in wanted]
    has_gradient = any(f"grad_{name}" in wanted for name in read)
    return bool(read) and not has_gradient and signature.tensors[0] not in wanted


def _picker(names: Sequence[str], among: Sequence[str]) -> Callable[..., tuple[Any, ...]]:
    """Return a function that picks a tuple of the named values from one in the order `among`."""
    # If an output has the name of an input, the name means the output.
    position_of = {name: position for position, name in enumerate(among)}
    positions = [position_of[name] for name in names]
    if len(positions) > 1:
        return itemgetter(*positions)
    # With one index, `itemgetter` would return no tuple.
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def guard_vendor_kernel(
    op: ops.Op, vendor_kernel: Kernel, outputs: Sequence[str], derivative: Kernel
) -> Kernel:
    """Wrap torch_npu's autograd kernel, to register it `with_keyset` under other devices' keys.

    The wrapper refuses forward mode, and a second derivative that would lack a term. Our own
    `derivative` reads the same tensors as torch_npu's, and so tells whether one would.
    """
    signature = ops.signature_of(op)
    would_lack_a_term = _reads_constants_only(signature, outputs, parameters_of(derivative))

    def refuse_create_graph(grads: object) -> None:
        if torch.is_grad_enabled():
            raise _no_second_derivative(signature)

    @internals.never_compiled
    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if forward_ad._current_level >= 0:
            _refuse_tangents(signature, (*args, *kwargs.values()))
        result = vendor_kernel(keys, *args, **kwargs)
        if would_lack_a_term:
            results, _ = _flatten(signature.as_tuple(result))
            for node in filter(None, {getattr(y, "grad_fn", None) for y in results}):
                node.register_prehook(refuse_create_graph)
        return result

    return kernel


def _no_second_derivative(signature: Signature) -> NotImplementedError:
    return NotImplementedError(
        f"{signature.name} has no second derivative. Drop create_graph=True, or write this step "
        "in plain PyTorch."
    )


def _refuse_tangents(signature: Signature, values: Iterable[object]) -> None:
    for value in _flatten(values)[0]:
        if isinstance(value, Tensor) and _has_tangent(value):
            raise NotImplementedError(
                f"{signature.name} has no forward-mode derivative. Use a backward pass, or write "
                "this step in plain PyTorch."
            )


def _has_tangent(tensor: Tensor) -> bool:
    try:
        return forward_ad.unpack_dual(tensor).tangent is not None
    except NotImplementedError:  # an older DTensor cannot tell, and cannot be given one
        return False


def _check_keys(signature: Signature, grads: object) -> None:
    start = f"the derivative of {signature.name} returns"
    if not isinstance(grads, dict):
        raise SpecError(f"{start} {type(grads).__name__}. Return a dict of gradients by input.")
    for name, grad in grads.items():
        if name not in signature.tensors and grad is not None:
            hint = suggest(str(name), signature.tensors)
            raise SpecError(f"{start} a gradient for '{name}', which is no tensor input. {hint}")


def _flatten_inputs(
    names: Sequence[str], values: Sequence[Tensor | list[Tensor] | None]
) -> tuple[tuple[Tensor, ...], InputLengths]:
    """Return the tensors that are present in a call, and what `_flatten_gradients` needs."""
    tensors: list[Tensor] = []
    lengths: InputLengths = {}
    for i, value in enumerate(values):
        if isinstance(value, list):
            tensors += value
            lengths[names[i]] = len(value)
        elif value is not None:
            tensors.append(value)
            lengths[names[i]] = None
    return tuple(tensors), lengths


def _flatten_gradients(
    signature: Signature, grads: Mapping[str, Any], lengths: InputLengths
) -> list[Tensor | None]:
    """Return a gradient for each tensor that `_flatten_inputs` gave."""
    flat: list[Tensor | None] = []
    for name, length in lengths.items():
        grad = grads.get(name)
        if length is None:
            flat.append(grad)
        elif grad is None:
            flat += [None] * length
        elif isinstance(grad, (list, tuple)) and len(grad) == length:
            flat += grad
        else:
            raise SpecError(
                f"the derivative of {signature.name} returns no list of {length} for '{name}'. "
                "Give one gradient for each item."
            )
    return flat


def _map_tensors(function: Callable[[Tensor], object], value: object) -> object:
    if isinstance(value, Tensor):
        return function(value)
    return [_map_tensors(function, item) for item in value] if isinstance(value, list) else value


def _flatten(values: Iterable[object]) -> tuple[tuple[Any, ...], Lengths]:
    """Replace each list by its items. Also return what `_unflatten` needs."""
    flat: list[object] = []
    lengths: Lengths = []
    for value in values:
        if type(value) is list:
            flat += value
            lengths.append(len(value))
        else:
            flat.append(value)
            lengths.append(None)
    return tuple(flat), lengths


def _unflatten(flat: Sequence[object], lengths: Lengths) -> tuple[Any, ...]:
    values, start = [], 0
    for length in lengths:
        values.append(flat[start] if length is None else list(flat[start : start + length]))
        start += 1 if length is None else length
    return tuple(values)
