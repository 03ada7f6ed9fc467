"""Move the inputs of an op with `sequence=` before autograd sees them.

Autograd then saves the moved shards, and the backward op need not move them again. The op itself
is called on DTensors as ever, so torch_npu's derivative, checkpointing and the compiler all work.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._notation.rules import HEAD_TAIL, REPLICATE
from .._notation.signature import Arguments, get, put
from .._planning.context import ContextPlan, Repeat
from . import dtensors, internals, ops
from .moves import redistribute
from .prepared import PreparedCall

_libraries: dict[ops.Op, torch.library.Library] = {}
_pending: ContextVar[list[Any]] = ContextVar("pending")


def _go_on(anchor: torch.Tensor, call: Callable[[], Any]) -> Any:
    """Make the call past our kernel. That took the place of torch's own, which notes the thread's
    state for a subclass to run in; so go through another op, which still has torch's."""
    token = _pending.set(box := [call])
    try:
        torch.ops.npu_sharding.go_on(anchor)
    finally:
        _pending.reset(token)
    return box[0]


def _run_pending(anchor: torch.Tensor) -> None:
    box = _pending.get()
    with internals.below_subclass_key():
        box[0] = box[0]()


_own = torch.library.Library("npu_sharding", "FRAGMENT")
_own.define("go_on(Tensor anchor) -> ()")
for _key in ("Autograd", "Python", "CompositeExplicitAutograd"):  # whichever comes first
    _own.impl("go_on", _run_pending, _key)


def intercept(op: ops.Op, prepare: Callable[..., PreparedCall | None]) -> None:
    """Give the op a kernel above autograd. Plain tensors never reach it."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        learns = (
            isinstance(args[0], DTensor)
            and torch.is_grad_enabled()
            and internals.any_requires_grad(*args, **kwargs)
        )
        prepared = prepare(args, kwargs) if learns else None
        if prepared and isinstance(plan := prepared.plan, ContextPlan) and plan.is_staged:
            return run(prepared, plan, prepared.signature.name_arguments(args, kwargs))
        return _go_on(args[0], partial(op, *args, **kwargs))

    if op not in _libraries:
        _libraries[op] = torch.library.Library(op.namespace, "IMPL")
        _libraries[op].impl(op, kernel, internals.SUBCLASS_KEY)


def run(prepared: PreparedCall, plan: ContextPlan, arguments: Arguments) -> Any:
    call, signature, mesh = plan.call, prepared.signature, prepared.mesh
    for i, slot in enumerate(call.expanded.inputs):
        x, label = get(arguments, slot.key, slot.index), (signature.name, slot.name)
        if not isinstance(x, DTensor):
            if slot.key in (prepared.entry.spec.reads or "").split():
                continue
            x = dtensors.wrap(
                x.contiguous(), dtensors.make_spec(mesh, (REPLICATE,) * mesh.ndim, x.shape, x.dtype)
            )
        if repeat := plan.repeats.get(i):
            x = _Repeat.apply(redistribute(x, call.places[i], *label, plan.given.places[i]), repeat)
        if x.requires_grad or any(step.communicates for step in plan.routes[i]):
            x = redistribute(x, plan.kept(i), *label, call.places[i], pads=bool(repeat))
        put(arguments, slot.key, slot.index, x)
    first = next(signature.each_tensor(arguments))[2]
    y, *others = signature.as_tuple(_go_on(first, partial(prepared.entry.op, **arguments)))
    # The call went by its own plan, in which the head-tail order is only a label again.
    final, found = plan.final[0], dtensors.places_of(dtensors.spec_of(y))
    source = tuple(
        f if f.blocks == HEAD_TAIL and p.dim == f.dim else p
        for p, f in zip(found, final, strict=True)
    )
    y = redistribute(y, final, signature.name, call.expanded.outputs[0].name, source)
    return signature.as_result([y, *others])


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, repeat: Repeat) -> DTensor:
        axis, width, times = ctx.repeat = repeat
        local = dtensors.local_of(x)
        slices = local.unflatten(axis, (local.shape[axis] // width, width))
        return _resized(
            x,
            slices.repeat_interleave(times, axis).flatten(axis, axis + 1),
            axis,
            x.shape[axis] * times,
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: DTensor) -> tuple[Any, ...]:
        axis, width, times = ctx.repeat
        local = dtensors.local_of(grad)
        copies = local.unflatten(axis, (local.shape[axis] // width // times, times, width))
        return _resized(
            grad, copies.sum(axis + 1).flatten(axis, axis + 1), axis, grad.shape[axis] // times
        ), None


def _resized(model: DTensor, local: torch.Tensor, axis: int, size: int) -> DTensor:
    spec, shape = dtensors.spec_of(model), (*model.shape[:axis], size, *model.shape[axis + 1 :])
    return dtensors.wrap(
        local, dtensors.make_spec(spec.mesh, dtensors.places_of(spec), shape, model.dtype, [spec])
    )
