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
from .._notation.signature import Signature, TensorInfo, call_by_name, parameters_of
from . import internals, ops
from .internals import any_requires_grad, below_autograd, records_nothing

#: For each of some values, its length if it is a list, and else None.
Lengths = list[int | None]
#: The same for each tensor argument that is present, by name.
InputLengths = dict[str, int | None]


def make_kernel(
    op: ops.Op,
    outputs: Sequence[str],
    derivative: Kernel,
    save_if: Mapping[str, Condition] | None = None,
) -> Kernel:
    """Return a kernel for an autograd key. `library.Operator.derivative` has the arguments."""
    signature, wanted, run_op = ops.signature_of(op), parameters_of(derivative), op._op
    parameters, tensor_inputs = signature.parameters.values(), signature.tensors
    positional_defaults = tuple(p.default for p in parameters if not p.keyword_only)
    keyword_defaults = {p.name: p.default for p in parameters if p.keyword_only}
    has_one_output = len(outputs) == 1
    input_names = frozenset(tensor_inputs)
    mutated_outputs = list(signature.returned_inputs)

    # The tuple `values` of a call holds all of its arguments, and then its results.
    value_names = [*signature.parameters, *outputs]
    kinds = [*(p.kind for p in parameters), *signature.returns]
    kind_of = dict(zip(value_names, kinds, strict=False))
    has_lists = "tensors" in kinds

    # The four groups of arguments that the derivative may ask for.
    wanted_values = [name for name in wanted if name in kind_of]
    saved = [name for name in wanted_values if kind_of[name].startswith("tensor")]
    scalars = [name for name in wanted_values if name not in saved]
    infos = [name for name in tensor_inputs if f"{name}_info" in wanted]
    differentiable = [name for name in outputs if f"grad_{name}" in wanted]
    derivative_names = (
        *saved,
        *scalars,
        *(f"{name}_info" for name in infos),
        *(f"grad_{name}" for name in differentiable),
    )

    # The ops that a derivative calls would pass through here again. One of ours skips that, by
    # running below autograd. A user's may not, since it could use autograd itself.
    is_built_in = getattr(derivative, "__module__", "").startswith("npu_sharding.")
    # An output without a gradient is kept out of the graph. But if the derivative reads one, a
    # second derivative would silently lack the term through it. So that output joins the graph,
    # where `backward` sees its gradient and raises, and the caller gets it detached.
    guarded = []
    if differentiable and (not is_built_in or _reads_constants_only(signature, outputs, wanted)):
        guarded = [name for name in outputs if name not in differentiable and name in wanted]
    in_graph = [*(differentiable or outputs), *guarded]
    in_graph += [outputs[i] for i in mutated_outputs if outputs[i] not in in_graph]
    graph_positions = [outputs.index(name) for name in in_graph]
    guarded_positions = [outputs.index(name) for name in guarded]

    pick_inputs = _picker(tensor_inputs, [*signature.parameters])
    pick_infos = _picker(infos, [*signature.parameters])
    pick_saved, pick_scalars = _picker(saved, value_names), _picker(scalars, value_names)
    pick_in_graph = _picker(in_graph, outputs)

    def forward(ctx: Any, call: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        """`call` comes as [args, kwargs, values, input lengths]. To pass back what autograd must
        not see, its first two items become all the results, and the lengths of those returned."""
        args, kwargs, values, input_lengths = call
        with below_autograd():
            result = run_op(*args, **kwargs)
        call[0] = results = (result,) if has_one_output else result or ()
        values += results
        to_save, constants = pick_saved(values), pick_scalars(values)
        returned = pick_in_graph(results)
        if save_if:
            named = dict(zip(value_names, values, strict=True))
            unneeded = [name for name in save_if if not call_by_name(save_if[name], named)]
            to_save = tuple(None if name in unneeded else named[name] for name in saved)
        if infos:
            constants += tuple([_map_tensors(TensorInfo.of, x) for x in pick_infos(values)])
        if mutated_outputs:
            ctx.mark_dirty(*[results[i] for i in mutated_outputs])
        if has_lists:
            to_save, saved_lengths = _flatten(to_save)
            returned, call[1] = _flatten(returned)
            ctx.lengths = saved_lengths, call[1]
        ctx.constants = constants, input_lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*to_save)
        return returned

    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        for first_grad in grad_outputs:
            if first_grad is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        # Reading `saved_tensors` raises in a second backward pass, even if there are none.
        tensors = ctx.saved_tensors if saved else ()
        constants, input_lengths = ctx.constants
        if has_lists:
            tensors = _unflatten(tensors, ctx.lengths[0])
            grad_outputs = _unflatten(grad_outputs, ctx.lengths[1])
        if guarded:
            grads_of_guarded, _ = _flatten(grad_outputs[len(differentiable) :])
            if any(grad is not None for grad in grads_of_guarded):
                raise _no_second_derivative(signature)
        arguments = dict(zip(derivative_names, (*tensors, *constants, *grad_outputs)))  # noqa: B905
        if is_built_in and type(first_grad) is Tensor and records_nothing():
            with below_autograd():
                grads = derivative(**arguments)
        else:
            grads = derivative(**arguments)
        if type(grads) is not dict or not input_names.issuperset(grads):
            _check_keys(signature, grads)
        if input_lengths is None:
            return None, *map(grads.get, tensor_inputs)
        return None, *_flatten_gradients(signature, grads, input_lengths)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(signature.name.split("::")[1], (torch.autograd.Function,), methods)
    apply = internals.bare_apply.__get__(None, function)

    def kernel(*args: object, **kwargs: object) -> object:
        if forward_ad._current_level >= 0:
            _refuse_tangents(signature, (*args, *kwargs.values()))
        if not (torch.is_grad_enabled() and any_requires_grad(*args, **kwargs)):
            with below_autograd():
                return run_op(*args, **kwargs)
        if internals.in_func_transform():
            raise NotImplementedError(
                f"{signature.name} has no derivative under torch.func. Use torch.autograd.grad."
            )
        values = args + positional_defaults[len(args) :]
        if keyword_defaults:
            values += tuple((keyword_defaults | kwargs).values())
        inputs, input_lengths = pick_inputs(values), None
        for value in inputs:
            if value is None or type(value) is list:
                inputs, input_lengths = _flatten_inputs(tensor_inputs, inputs)
                break
        call: list[Any] = [args, kwargs, values, input_lengths]
        returned = apply(call, *inputs)
        if has_lists:
            returned = _unflatten(returned, call[1])
        if has_one_output:
            return returned[0]
        results = list(call[0])
        for i, position in enumerate(graph_positions):
            if position in guarded_positions:
                results[position] = _map_tensors(Tensor.detach, returned[i])
            else:
                results[position] = returned[i]
        return tuple(results) or None

    return kernel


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
