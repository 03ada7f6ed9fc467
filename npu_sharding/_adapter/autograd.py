"""Autograd kernels for the operator library.

`torch.library.register_autograd` will not do: it refuses keyword-only tensors, and it loses to
a device's own kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .._notation.signature import TensorInfo, call_by_name, parameters_of
from . import ops


def make_kernel(
    op: ops.Op, outputs: Sequence[str], derivative: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a kernel for an autograd key. `library.Operator.derivative` describes `derivative`."""
    signature, wanted = ops.signature_of(op), parameters_of(derivative)

    def forward(ctx: Any, tree: Any, box: list[Any], *leaves: Any) -> tuple[Any, ...]:
        arguments = tree_unflatten(leaves, tree)
        results = dict(zip(outputs, signature.as_tuple(below_autograd(arguments)), strict=True))
        infos = signature.map_tensors(TensorInfo.of, arguments)
        known = arguments | results | {f"{name}_info": infos[name] for name in signature.tensors}
        kept, ctx.kept_tree = tree_flatten({name: known[name] for name in wanted if name in known})
        ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in kept))
        ctx.others = [None if isinstance(v, torch.Tensor) else v for v in kept]
        ctx.counts = {name: len(tree_leaves(value)) for name, value in arguments.items()}
        ctx.set_materialize_grads(False)
        constant = tree_leaves([v for name, v in results.items() if f"grad_{name}" not in wanted])
        if any(name.startswith("grad_") for name in wanted):
            ctx.mark_non_differentiable(*(v for v in constant if isinstance(v, torch.Tensor)))
        flat, ctx.results_tree = tree_flatten(results)
        box.append(ctx.results_tree)
        return tuple(flat)

    def backward(ctx: Any, *flat_grads: Any) -> tuple[Any, ...]:
        found = {}
        if any(grad is not None for grad in flat_grads):
            kept = [
                o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            grads = tree_unflatten(flat_grads, ctx.results_tree)
            known = tree_unflatten(kept, ctx.kept_tree) | {f"grad_{k}": v for k, v in grads.items()}
            found = call_by_name(derivative, known)
        flat: list[Any] = [None, None]
        for name, count in ctx.counts.items():
            flat += [None] * count if found.get(name) is None else tree_leaves(found[name])
        return tuple(
            g if needed else None for g, needed in zip(flat, ctx.needs_input_grad, strict=True)
        )

    def below_autograd(arguments: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(**arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(signature.name.split("::")[1], (torch.autograd.Function,), methods)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.name_arguments(args, kwargs)
        tensors = signature.each_tensor(arguments)
        if not (torch.is_grad_enabled() and any(t.requires_grad for _, _, t in tensors)):
            return below_autograd(arguments)
        leaves, tree = tree_flatten(signature.defaults | arguments)
        box: list[Any] = []
        flat = node.apply(tree, box, *leaves)
        return signature.as_result(list(tree_unflatten(flat, box[0]).values()))

    return kernel


def without_autocast() -> Any:
    return torch._C._DisableAutocast()
