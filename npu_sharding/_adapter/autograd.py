"""Autograd kernels for the operator library.

`torch.library.register_autograd` will not do: it refuses keyword-only tensors, and it loses to
a device's own kernel. Calls on plain tensors pass through here too, so whatever follows from the
schema is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import SpecError, suggest
from .._notation.signature import Signature, TensorInfo, parameters_of
from . import internals, ops
from .internals import any_requires_grad, below_autograd, without_autocast

__all__ = ["borrow", "make_kernel", "without_autocast"]

Lengths = Sequence[int | None] | None


def make_kernel(
    op: ops.Op, outputs: Sequence[str], derivative: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a kernel for an autograd key. `library.Operator.derivative` describes `derivative`."""
    signature, wanted, run = ops.signature_of(op), parameters_of(derivative), op._op
    names, tensors, defaults = tuple(signature.parameters), signature.tensors, signature.defaults
    kinds = {name: p.kind for name, p in signature.parameters.items()}
    kinds.update(zip(outputs, signature.returns, strict=True))
    has_lists = "tensors" in (*kinds.values(), *(signature.parameters[n].kind for n in tensors))
    is_single = len(outputs) == 1
    saved = [name for name in wanted if kinds.get(name, "").startswith("tensor")]
    others = [name for name in wanted if name in kinds and name not in saved]
    infos = [(f"{name}_info", name) for name in tensors if f"{name}_info" in wanted]
    grads = [(f"grad_{name}", i) for i, name in enumerate(outputs) if f"grad_{name}" in wanted]
    constant = [i for i, name in enumerate(outputs) if grads and f"grad_{name}" not in wanted]
    # An output that the derivative reads stays in the graph, and the caller gets it detached. So
    # a second derivative, which must pass through it, is seen and refused.
    read = [i for i in constant if outputs[i] in wanted]
    unread = [i for i in constant if i not in read]
    written = list(signature.returned_inputs)
    known_inputs = frozenset(tensors)

    def forward(ctx: Any, call: list[Any], *inputs: Any) -> Any:
        args, kwargs, known, ctx.input_lengths = call
        with below_autograd():
            result = run(*args, **kwargs)
        results = (result,) if is_single else result or ()
        ctx.known = {}
        for key, name in infos:
            ctx.known[key] = _each(TensorInfo.of, known[name])
        known.update(zip(outputs, results, strict=False))
        for name in others:
            ctx.known[name] = known[name]
        kept = [known[name] for name in saved]
        ctx.set_materialize_grads(False)
        if unread:
            constants = _flat([results[i] for i in unread])[0]
            ctx.mark_non_differentiable(*[t for t in constants if isinstance(t, Tensor)])
        if written:
            ctx.mark_dirty(*[results[i] for i in written])
        if has_lists:
            kept, ctx.kept_lengths = _flat(kept)
            results, ctx.output_lengths = _flat(results)
            call.append(ctx.output_lengths)
        ctx.save_for_backward(*kept)
        return tuple(results)

    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        for grad in incoming:
            if grad is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        kept = ctx.saved_tensors
        if has_lists:
            kept, incoming = _nested(kept, ctx.kept_lengths), _nested(incoming, ctx.output_lengths)
        for i in read:
            if incoming[i] is not None and any(g is not None for g in _flat([incoming[i]])[0]):
                raise _no_second_derivative(signature)
        known = dict(zip(saved, kept, strict=False), **ctx.known)
        for key, i in grads:
            known[key] = incoming[i]
        found = derivative(**known)
        if has_lists or type(found) is not dict or not known_inputs.issuperset(found):
            flat = _gradients(signature, found, ctx.input_lengths)
            needs = ctx.needs_input_grad[1:]
            return None, *[g if needed else None for g, needed in zip(flat, needs, strict=True)]
        pairs = zip(tensors, ctx.needs_input_grad[1:], strict=False)
        return None, *[found.get(name) if needed else None for name, needed in pairs]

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
        known = {**defaults, **kwargs}
        known.update(zip(names, args, strict=False))
        inputs, lengths = [known[name] for name in tensors], None
        if has_lists:
            inputs, lengths = _flat(inputs)
        results = apply(call := [args, kwargs, known, lengths], *inputs)
        if has_lists:
            results = _nested(results, call[-1])
        if read:
            results = list(results)
            for i in read:
                results[i] = _each(Tensor.detach, results[i])
        return results[0] if is_single else tuple(results) or None

    return kernel


def borrow(
    op: ops.Op, formula: Callable[..., Any], outputs: Sequence[str], derivative: Callable[..., Any]
) -> Callable[..., Any]:
    """Guard the vendor's autograd kernel, to register it under other keys `with_keyset`.

    Our `derivative` tells what such a formula reads. If that is an output without a gradient,
    in the place of an input, then the formula's own derivative would lack a term.
    """
    signature, wanted = ops.signature_of(op), parameters_of(derivative)
    reads_constant = any(name in wanted and f"grad_{name}" not in wanted for name in outputs)
    loses_a_term = reads_constant and signature.tensors[0] not in wanted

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


def _gradients(signature: Signature, found: Any, lengths: Lengths) -> list[Any]:
    """Hold what a derivative returned against the inputs, and give one entry for each tensor."""
    whose = f"the derivative of {signature.name} returns"
    if not isinstance(found, dict):
        raise SpecError(f"{whose} {type(found).__name__}. Return a dict of gradients by input.")
    for name, grad in found.items():
        if name not in signature.tensors and grad is not None:
            hint = suggest(str(name), signature.tensors)
            raise SpecError(f"{whose} a gradient for '{name}', which is no tensor input. {hint}")
    flat: list[Any] = []
    for i, name in enumerate(signature.tensors):
        grad, length = found.get(name), lengths[i] if lengths else None
        if length is None:
            flat.append(grad)
        elif grad is None or (isinstance(grad, (list, tuple)) and len(grad) == length):
            flat += grad or [None] * length
        else:
            raise SpecError(f"{whose} no list of {length} for '{name}'. Give one for each item.")
    return flat


def _each(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return [_each(function, item) for item in value] if isinstance(value, list) else value


def _flat(values: Iterable[Any]) -> tuple[list[Any], Lengths]:
    """Put the items of each list in its place. Return them, and the lengths that undo it."""
    flat, lengths = [], []
    for value in values:
        is_list = isinstance(value, (list, tuple))
        flat += value if is_list else [value]
        lengths.append(len(value) if is_list else None)
    return flat, lengths


def _nested(flat: Iterable[Any], lengths: Any) -> Any:
    items = iter(flat)
    return [next(items) if n is None else list(islice(items, n)) for n in lengths]
