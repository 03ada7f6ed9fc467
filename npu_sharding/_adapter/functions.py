"""Run a function that has a spec on DTensors, eagerly and under torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments, Signature, put
from .._runtime.rank import RankRun
from . import handler, internals, ops, registry
from .crossing import Crossing
from .prepared import PreparedCall

_VALUES = (type(None), int, float, str, Enum, torch.dtype, torch.device, Tensor)
#: A compiled graph holds no objects, so it names a function by its place here.
_functions: list[Any] = []


def wrapper_for(op: ops.Function) -> Callable[..., Any]:
    function, signature, number = op.function, op.signature, len(_functions)
    names, defaults, tensors = tuple(signature.parameters), signature.defaults, signature.tensors
    is_single, positional = (
        len(signature.returns) == 1,
        sum(not p.keyword_only for p in signature.parameters.values()),
    )
    _functions.append(op)
    # These import the compiler, which a program without such functions may never need.
    torch.compiler.allow_in_graph([_enter, _leave, _run])
    run_eagerly = torch.compiler.disable(_run)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _any_dtensor((*args, *kwargs.values())):
            return function(*args, **kwargs)
        if not torch.compiler.is_compiling() or len(args) > positional:
            return run_eagerly(number, list(signature.bind(args, kwargs).values()))

        # The compiler must see the function itself, to capture its kernels. It cannot follow the
        # planner, so the ways in and out are single nodes of its graph.
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        values = [given[name] for name in names]
        way, token, *shards = _enter(number, values)
        if way.ndim == _OFF:
            return function(*args, **kwargs)
        if way.ndim == _AT_ONCE:
            return _run(number, values)
        for name, value in zip(names, shards, strict=True):
            if name in tensors:
                given[name] = value
            elif value is not None:  # sizes, as the shape of an empty tensor
                given[name] = (
                    value.shape[1] if isinstance(given[name], int) else list(value.shape[1:])
                )
        result = function(**given)
        results = [result] if is_single else list(result or ())
        placed = _leave(
            number,
            values,
            token,
            [r if isinstance(r, (Tensor, list, tuple)) else None for r in results],
        )
        results = [r if p is None else p for r, p in zip(results, placed, strict=True)]
        return results[0] if is_single else tuple(results) or None

    wrapper.__code__ = wrapper.__code__.replace()  # the compiler counts recompilations by code
    functools.update_wrapper(wrapper, function)
    setattr(wrapper, ops.FUNCTION, op)
    return wrapper


def _any_dtensor(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, DTensor) or (isinstance(value, (list, tuple)) and _any_dtensor(value)):
            return True
    return False


def _prepare(number: int, values: list[Any]) -> tuple[PreparedCall | None, Arguments]:
    op = _functions[number]
    entry, signature = registry.entries.get(op), op.signature
    arguments = dict(zip(signature.parameters, values, strict=True))
    if entry and internals.is_tracing():
        entry.traced = True
    if entry is None or not entry.is_installed:
        return None, arguments
    cached = not internals.is_tracing()
    for name, value in arguments.items():
        leaves = [value] if isinstance(value, _VALUES) else internals.pytree.tree_leaves(value)
        if name not in signature.tensors and any(isinstance(leaf, Tensor) for leaf in leaves):
            raise ShardingError(
                f"{signature.name}: '{name}' holds a tensor, but the pattern does not name it. "
                f"Add '{name}: ...' to the pattern."
            )
        # An object may change, or hash by its identity, so a call with one is planned anew.
        items = value if isinstance(value, (list, tuple)) else [value]
        cached = cached and all(isinstance(item, _VALUES) for item in items)
    prepared = handler.prepare(entry, (), arguments, cached)
    if prepared.mesh.get_coordinate() is None:
        raise ShardingError(
            f"{signature.name}: this rank is outside the mesh. Skip the call on it."
        )
    return prepared, arguments


def _run(number: int, values: list[Any]) -> Any:
    op = _functions[number]
    prepared, arguments = _prepare(number, values)
    if prepared is None:
        return op.function(**arguments)

    def proceed() -> Any:
        crossing = Crossing(prepared)
        local = crossing.enter(arguments)
        start, share = crossing.token.grad_fn, _share(crossing)
        versions = [
            (n, t, t._version)
            for n, _, t in op.signature.each_tensor(local)
            if not t.is_inference()
        ]
        results = op.signature.as_tuple(_held_to(op.signature, share.run(op.function, local)))
        for name, tensor, version in versions:
            if tensor._version != version:
                raise ShardingError(
                    f"{op.name()} writes to '{name}', which may be a copy. Let it return a new "
                    "tensor, or make it a torch.library.custom_op with mutates_args."
                )
        if not (prepared.is_vetted or internals.is_tracing()):
            _refuse_captured_gradients(op, results, start)
            prepared.is_vetted = True
        return op.signature.as_result(_placed(crossing, share, results))

    try:
        return handler.through_hooks(prepared, arguments, proceed)
    except (SpecError, RuntimeError):
        prepared.require_chunks(arguments)
        raise


_OFF, _AT_ONCE, _IN_STEPS = range(3)


def _enter(number: int, values: list[Any]) -> list[Any]:
    """Return a tensor whose rank is the way to go on, the token, and each local argument."""
    prepared, arguments = _prepare(number, values)
    plan = prepared and prepared.plan
    if prepared is None or not plan or plan.runs_body or plan.call.form.kernel or plan.empties:
        return [torch.empty([0] * (_AT_ONCE if prepared else _OFF)), None]
    if internals.is_tracing():
        handler.through_hooks(prepared, arguments, lambda: None)
    crossing = Crossing(prepared)
    local = crossing.enter(arguments)
    local = {name: local[name] for name in prepared.signature.tensors}
    for name, size in _share(crossing).size_arguments.items():
        local[name] = torch.empty(0, *(size if isinstance(size, list) else [size]))
    return [torch.empty([0] * _IN_STEPS), crossing.token, *map(local.get, arguments)]


def _leave(number: int, values: list[Any], token: Tensor, results: list[Any]) -> list[Any]:
    prepared, _ = _prepare(number, values)
    assert prepared is not None
    _held_to(prepared.signature, results[0] if len(prepared.signature.returns) == 1 else results)
    crossing = Crossing(prepared, token)
    return _placed(crossing, _share(crossing), results)


def _share(crossing: Crossing) -> RankRun:
    return RankRun(crossing.plan, crossing.mesh.get_coordinate() or (), crossing)


def _placed(crossing: Crossing, share: RankRun, results: Iterable[Any]) -> list[Any]:
    """Make DTensors of the tensors among a function's results."""
    kinds = crossing.prepared.signature.returns
    placed = [list(r) if k == "tensors" else r for k, r in zip(kinds, results, strict=True)]
    found = [
        (position, index, item)
        for position, kind in enumerate(kinds)
        for index, item in (
            enumerate(placed[position]) if kind == "tensors" else [(None, placed[position])]
        )
        if isinstance(item, Tensor)
    ]
    wrapped = crossing.leave([share.settle(*item) for item in found])
    for (position, index, _), tensor in zip(found, wrapped, strict=True):
        put(placed, position, index, tensor)
    return placed


def _held_to(signature: Signature, result: Any) -> Any:
    kinds, results = (
        signature.returns,
        [result] if len(signature.returns) == 1 else () if result is None else result,
    )
    fits = isinstance(results, (list, tuple)) and len(results) == len(kinds)
    for kind, value in zip(kinds, results, strict=True) if fits else ():
        holds_tensors = any(isinstance(v, Tensor) for v in internals.pytree.tree_leaves(value))
        wanted: Any = {"tensor": (Tensor, type(None)), "tensors": (list, tuple)}.get(kind)
        fits = fits and (isinstance(value, wanted) if wanted else not holds_tensors)
    if not fits:
        found = internals.pytree.tree_map(lambda value: type(value).__name__, result)
        raise SpecError(
            f"{signature.name} returns {found}, but its pattern has {len(kinds)} outputs "
            f"({', '.join(kinds)}). Describe each in order, and annotate a list as list[Tensor]."
        )
    return result


def _refuse_captured_gradients(op: ops.Function, results: Any, start: Any) -> None:
    """A parameter that is no argument would get just this rank's term of its gradient."""
    leaves = internals.pytree.tree_leaves(results)
    pending: list[Any] = [getattr(leaf, "grad_fn", None) for leaf in leaves]
    seen = {None, start}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                raise ShardingError(
                    f"{op.name()} uses a tensor of {list(node.variable.shape)} that requires a "
                    "gradient and is no argument. Pass it in, and name it in the pattern."
                )
