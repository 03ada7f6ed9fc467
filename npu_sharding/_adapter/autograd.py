"""Autograd kernels for the operator library.

`torch.library.register_autograd` will not do: it refuses keyword-only tensors, and it loses to
a device's own kernel. Calls on plain tensors pass through here too, so whatever follows from the
schema is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import SpecError, suggest
from .._notation.signature import Signature, TensorInfo, call_by_name, parameters_of
from . import internals, ops
from .internals import any_requires_grad, below_autograd, records_nothing, without_autocast

__all__ = ["borrow", "make_kernel", "without_autocast"]

Lengths = list[int | None]
Layout = dict[str, int | None]


def make_kernel(
    op: ops.Op,
    outputs: Sequence[str],
    derivative: Callable[..., Any],
    save_if: Mapping[str, Callable[..., bool]] | None = None,
) -> Callable[..., Any]:
    """Return a kernel for an autograd key. `library.Operator.derivative` has the arguments."""
    signature, wanted, run = ops.signature_of(op), parameters_of(derivative), op._op
    parameters, tensors = signature.parameters.values(), signature.tensors
    defaults = tuple(p.default for p in parameters if not p.keyword_only)
    keywords = {p.name: p.default for p in parameters if p.keyword_only}
    # A call is one tuple: all of its arguments, then its results.
    at = {name: i for i, name in enumerate((*signature.parameters, *outputs))}
    kinds = [*(p.kind for p in parameters), *signature.returns]
    has_lists, is_single = "tensors" in kinds, len(outputs) == 1
    saved = [name for name in wanted if name in at and kinds[at[name]].startswith("tensor")]
    others = [name for name in wanted if name in at and name not in saved]
    infos = [name for name in tensors if f"{name}_info" in wanted]
    grads = [name for name in outputs if f"grad_{name}" in wanted]
    asked = (*saved, *others, *(f"{name}_info" for name in infos), *(f"grad_{y}" for y in grads))
    inputs_of, infos_of = (_picker(names, [*signature.parameters]) for names in (tensors, infos))
    saved_of, others_of = _picker(saved, at), _picker(others, at)
    written, inputs_by_name = list(signature.returned_inputs), frozenset(tensors)
    # The ops that a derivative calls would pass through here again. One of ours skips that, by
    # running below autograd. A user's may not, since it could use autograd itself.
    is_built_in = getattr(derivative, "__module__", "").startswith("npu_sharding.")
    # Outputs without a gradient stay out of the graph, unless a second derivative would then lack
    # a term in silence. Those go in, and the caller gets them detached: so it is seen and refused.
    constant = [name for name in outputs if grads and name not in grads and name in wanted]
    if is_built_in and not _reads_constants_only(signature, outputs, wanted):
        constant = []
    tracked = [*(grads or outputs), *constant]
    tracked += [outputs[i] for i in written if outputs[i] not in tracked]
    tracked_of, places = _picker(tracked, outputs), [outputs.index(name) for name in tracked]
    detached, count = [outputs.index(name) for name in constant], len(grads)

    def forward(ctx: Any, call: list[Any], *inputs: Any) -> Any:
        args, kwargs, values, layout = call
        with below_autograd():
            result = run(*args, **kwargs)
        call[0] = results = (result,) if is_single else result or ()
        values += results
        kept, known, flat = saved_of(values), others_of(values), tracked_of(results)
        if save_if:
            named = dict(zip(at, values, strict=True))
            kept = [
                None if name in save_if and not call_by_name(save_if[name], named) else named[name]
                for name in saved
            ]
        if infos:
            known += tuple([_each(TensorInfo.of, value) for value in infos_of(values)])
        if written:
            ctx.mark_dirty(*[results[i] for i in written])
        if has_lists:
            (kept, kept_lengths), (flat, call[1]) = _flat(kept), _flat(flat)
            ctx.lengths, flat = (kept_lengths, call[1]), tuple(flat)
        ctx.known = known, layout
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return flat

    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        for first in incoming:
            if first is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        # Reading `saved_tensors` raises in a second backward pass, even if there are none.
        kept, (known, layout) = ctx.saved_tensors if saved else (), ctx.known
        if has_lists:
            kept, incoming = _nested(kept, ctx.lengths[0]), _nested(incoming, ctx.lengths[1])
        if constant and any(grad is not None for grad in _flat(incoming[count:])[0]):
            raise _no_second_derivative(signature)
        arguments = dict(zip(asked, (*kept, *known, *incoming)))  # noqa: B905
        if is_built_in and type(first) is Tensor and records_nothing():
            with below_autograd():
                found = derivative(**arguments)
        else:
            found = derivative(**arguments)
        if type(found) is not dict or not inputs_by_name.issuperset(found):
            _check_keys(signature, found)
        return (
            (None, *map(found.get, tensors))
            if layout is None
            else _listed(signature, found, layout)
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node = type(signature.name.split("::")[1], (torch.autograd.Function,), methods)
    apply = internals.bare_apply.__get__(None, node)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(signature, (*args, *kwargs.values()))
        if not (torch.is_grad_enabled() and any_requires_grad(*args, **kwargs)):
            with below_autograd():
                return run(*args, **kwargs)
        if internals.in_func_transform():
            raise NotImplementedError(
                f"{signature.name} has no derivative under torch.func. Use torch.autograd.grad."
            )
        values = args + defaults[len(args) :]
        if keywords:
            values += tuple((keywords | kwargs).values())
        inputs, layout = inputs_of(values), None
        for value in inputs:
            if value is None or type(value) is list:
                inputs, layout = _present(tensors, inputs)
                break
        call: list[Any] = [args, kwargs, values, layout]  # `forward` puts the results in it
        flat = apply(call, *inputs)
        if has_lists:
            flat = _nested(flat, call[1])
        if is_single:
            return flat[0]
        results = list(call[0])
        for i, place in enumerate(places):
            results[place] = _each(Tensor.detach, flat[i]) if place in detached else flat[i]
        return tuple(results) or None

    return kernel


def _reads_constants_only(signature: Signature, outputs: Sequence[str], wanted: Any) -> bool:
    """Whether a derivative reads an output without a gradient in the place of the main input.

    Else its backward op gets a tensor with a gradient, and itself refuses to be differentiated.
    """
    has_gradient = [f"grad_{name}" in wanted for name in outputs if name in wanted]
    return bool(has_gradient) and not any(has_gradient) and signature.tensors[0] not in wanted


def _picker(names: Sequence[str], among: Any) -> Callable[[Any], Any]:
    """Return a function that picks a tuple of these from values in the order of `among`."""
    places = [among[name] if isinstance(among, dict) else among.index(name) for name in names]
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def borrow(
    op: ops.Op, formula: Callable[..., Any], outputs: Sequence[str], derivative: Callable[..., Any]
) -> Callable[..., Any]:
    """Guard the vendor's autograd kernel, to register it under other keys `with_keyset`.

    Our `derivative` tells what such a formula reads, and so whether a second one would lack a term.
    """
    signature, wanted = ops.signature_of(op), parameters_of(derivative)
    loses_a_term = _reads_constants_only(signature, outputs, wanted)

    def first_order_only(grads: Any) -> None:
        if torch.is_grad_enabled():
            raise _no_second_derivative(signature)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(signature, (*args, *kwargs.values()))
        result = formula(keys, *args, **kwargs)
        if loses_a_term:
            nodes = {getattr(t, "grad_fn", None) for t in _flat(signature.as_tuple(result))[0]}
            for node in filter(None, nodes):
                node.register_prehook(first_order_only)
        return result

    return kernel


def _no_second_derivative(signature: Signature) -> NotImplementedError:
    return NotImplementedError(
        f"{signature.name} has no second derivative. Drop create_graph=True, or write this step "
        "in plain PyTorch."
    )


def _refuse_tangents(signature: Signature, values: Iterable[Any]) -> None:
    for value in _flat(values)[0]:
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


def _check_keys(signature: Signature, found: Any) -> None:
    whose = f"the derivative of {signature.name} returns"
    if not isinstance(found, dict):
        raise SpecError(f"{whose} {type(found).__name__}. Return a dict of gradients by input.")
    for name, grad in found.items():
        if name not in signature.tensors and grad is not None:
            hint = suggest(str(name), signature.tensors)
            raise SpecError(f"{whose} a gradient for '{name}', which is no tensor input. {hint}")


def _present(names: Sequence[str], values: Sequence[Any]) -> tuple[list[Any], Layout]:
    """Return the tensors of a call, and for each argument that has some, its list's length."""
    flat: list[Any] = []
    layout: Layout = {}
    for i, value in enumerate(values):
        if type(value) is list:
            flat += value
            layout[names[i]] = len(value)
        elif value is not None:
            flat.append(value)
            layout[names[i]] = None
    return flat, layout


def _listed(signature: Signature, found: dict[str, Any], layout: Layout) -> tuple[Any, ...]:
    """Return what `backward` does: nothing for the call, then a gradient for each tensor."""
    flat: list[Any] = [None]
    for name, length in layout.items():
        grad = found.get(name)
        if length is None:
            flat.append(grad)
        elif grad is None or (isinstance(grad, (list, tuple)) and len(grad) == length):
            flat += grad or [None] * length
        else:
            raise SpecError(
                f"the derivative of {signature.name} returns no list of {length} for '{name}'. "
                "Give one gradient for each item."
            )
    return tuple(flat)


def _each(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return [_each(function, item) for item in value] if isinstance(value, list) else value


def _flat(values: Iterable[Any]) -> tuple[list[Any], Lengths]:
    """Put the items of each list in its place. Return them, and the lengths that undo it."""
    flat: list[Any] = []
    lengths: Lengths = []
    for value in values:
        if type(value) is list:
            flat += value
            lengths.append(len(value))
        else:
            flat.append(value)
            lengths.append(None)
    return flat, lengths


def _nested(flat: Sequence[Any], lengths: Lengths) -> Any:
    values, start = [], 0
    for length in lengths:
        values.append(flat[start] if length is None else list(flat[start : start + length]))
        start += 1 if length is None else length
    return values
