"""A function with a spec under torch.compile.

Dynamo traces the function, its kernel or its body itself, so it guards all the state that they
read. It cannot follow the planner. So the ways in and out, and each question to a `Part`, are
single nodes of its graph. Such a node can return only tensors, and gives numbers as their shapes.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._notation.signature import WHOLE, Arguments, TensorInfo, names_of, parameters_of
from .._runtime.local_call import Part
from . import function_calls, function_rules, handler, internals, ops
from .crossing import Crossing
from .function_calls import OBJECT

#: A graph holds no objects, so it names a function by a string. A number could become symbolic.
_functions: weakref.WeakValueDictionary[str, ops.Function] = weakref.WeakValueDictionary()
_numbers = itertools.count()

#: How a call goes on after `_enter`. Higher numbers name what takes the function's place.
_NOT_IN_FORCE, _NOT_TRACEABLE, _FUNCTION = range(3)


class _Substitute(NamedTuple):
    """A kernel or a body. `names` are the arguments that it asks for."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    takes_part: bool


class Tracing:
    """What Dynamo reads of one function. Each `_Substitute` is an attribute of its own, since
    Dynamo would not see a list grow during a trace."""

    def __init__(self, op: ops.Function, run_eagerly: Callable[[Arguments], Any]) -> None:
        signature = op.signature
        self.function, self.run_eagerly = op.function, run_eagerly
        self.names, self.tensors = tuple(signature.parameters), signature.tensors
        self.defaults, self.returns = signature.defaults, len(signature.returns)
        self.key = str(next(_numbers))
        self.substitutes = 0
        _functions[self.key] = op
        op.tracing = self
        # This imports the compiler, which a program without such functions may never need.
        torch.compiler.allow_in_graph([_enter, _leave, _ask, _all_reduce])

    def number_of(self, substitute: _Substitute) -> int:
        for number in range(_FUNCTION + 1, _FUNCTION + 1 + self.substitutes):
            if getattr(self, f"substitute_{number}") == substitute:
                return number
        self.substitutes += 1
        setattr(self, f"substitute_{_FUNCTION + self.substitutes}", substitute)
        return _FUNCTION + self.substitutes

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo traces this."""
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        values = []
        for name in self.names:
            is_value = function_calls.is_value(given[name])
            if name not in self.tensors and _holds_tensor(given[name]):
                return self.run_eagerly(given)  # which says what is wrong
            values.append(given[name] if is_value else OBJECT)
        way, token, received, shards, *entered = _enter(self.key, values)
        if way.shape[1] == _NOT_IN_FORCE:
            return self.function(*args, **kwargs)
        if way.shape[1] == _NOT_TRACEABLE:
            return self.run_eagerly(given)

        local = dict(given)
        for name, value in zip(self.names, entered, strict=True):
            if name in self.tensors:
                local[name] = value
            elif value is not None:  # sizes
                local[name] = (
                    value.shape[1] if isinstance(given[name], int) else list(value.shape[1:])
                )
        part = _TracedPart(self.key, values, token)
        if way.shape[1] == _FUNCTION:
            result = self.function(**local)
        else:
            function, names, takes_part = getattr(self, f"substitute_{way.shape[1]}")
            if WHOLE in names and WHOLE not in local:
                local[WHOLE] = {name: _described(value) for name, value in given.items()}
            asked = {name: local[name] for name in names}
            result = function(part, **asked) if takes_part else function(**asked)

        results = [result] if self.returns == 1 else list(result or ())
        tensors = [_tensors_of(value) for value in results]
        placed = _leave(self.key, values, [token, part.token], received, shards, tensors)
        results = [own if new is None else new for own, new in zip(results, placed, strict=True)]
        return function_calls.rebuilt(result, results, self.returns)


def _holds_tensor(value: Any) -> bool:
    """Written without pytree, which not every version of Dynamo traces on any object."""
    if isinstance(value, dict):
        return _holds_tensor(list(value.values()))
    if isinstance(value, (list, tuple)):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)


def _tensors_of(value: Any) -> Any:
    """Keep of a result what a graph can hold."""
    if isinstance(value, (list, tuple, dict)):
        return list(value) if _holds_tensor(value) or not value else None
    return value if isinstance(value, Tensor) else None


def _described(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and _holds_tensor(value):
        return [_described(item) for item in value]
    return TensorInfo.of(value) if isinstance(value, Tensor) else value


class _TracedPart(Part):
    def __init__(self, key: str, values: list[Any], token: Tensor) -> None:
        self.key, self.values, self.token = key, values, token

    def _numbers(self, question: str, dim: str) -> list[int]:
        return list(_ask(self.key, self.values, question, dim).shape[1:])

    def size(self, dim: str) -> int:
        return self._numbers("size", dim)[0]

    def splits(self, dim: str) -> bool:
        return self._numbers("splits", dim)[0] == 1

    def ranks(self, dim: str) -> int:
        return self._numbers("ranks", dim)[0]

    def offset(self, dim: str) -> int:
        return self._numbers("offset", dim)[0]

    def ranges(self, dim: str) -> list[tuple[int, int]]:
        numbers = self._numbers("ranges", dim)
        return [(numbers[i], numbers[i + 1]) for i in range(0, len(numbers), 2)]

    def all_reduce(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        self.token, total = _all_reduce(self.key, self.values, self.token, tensor, dim, op)
        return total


def _as_shape(*numbers: Any) -> Tensor:
    return torch.empty(0, *(int(n) if isinstance(n, bool) else n for n in numbers))


def _crossing(key: str, values: list[Any]) -> Crossing | None:
    op = _functions[key]
    arguments = dict(zip(op.signature.parameters, values, strict=True))
    prepared = function_calls.prepare(op, arguments)
    return Crossing(prepared, arguments) if prepared else None


def _enter(key: str, values: list[Any]) -> list[Any]:
    """Return how to go on, the token, what was received, the shards, and each local argument."""
    op = _functions[key]
    for name, value in zip(op.signature.parameters, values, strict=True):
        if isinstance(value, str) and value == OBJECT and function_calls.spec_reads(op, name):
            return [_as_shape(_NOT_TRACEABLE), None, None, None]
    if (crossing := _crossing(key, values)) is None:
        return [_as_shape(_NOT_IN_FORCE), None, None, None]
    if internals.is_tracing():
        handler.through_hooks(crossing.prepared, crossing.arguments, lambda: None)
    local, run = crossing.enter(), crossing.run
    entered = {name: local[name] for name in op.signature.tensors}
    for name, size in run.size_arguments.items():
        entered[name] = _as_shape(*(size if isinstance(size, list) else [size]))
    way = _FUNCTION
    if (function := run.function) is not None and internals.is_tracing():
        wanted = names_of(function) or (*parameters_of(function), *local)
        names = tuple(dict.fromkeys(name for name in wanted if name in (*local, WHOLE)))
        way = op.tracing.number_of(_Substitute(function, names, run.plan.runs_body))
    fixed = [_as_shape(way), crossing.token, run.received, crossing.shards]
    return [*fixed, *map(entered.get, local)]


def _ask(key: str, values: list[Any], question: str, dim: str) -> Tensor:
    crossing = _crossing(key, values)
    assert crossing is not None
    answer = getattr(Part(crossing.run), question)(dim)
    return _as_shape(*internals.pytree.tree_leaves(answer))


def _all_reduce(
    key: str, values: list[Any], token: Tensor, tensor: Tensor, dim: str, op: str
) -> tuple[Tensor, Tensor]:
    crossing = _crossing(key, values)
    assert crossing is not None
    crossing.token = token
    total = Part(crossing.run).all_reduce(tensor, dim, op)
    return crossing.token, total


def _leave(
    key: str,
    values: list[Any],
    tokens: list[Tensor],
    received: list[Tensor],
    shards: list[Tensor],
    results: list[Any],
) -> list[Any]:
    crossing = _crossing(key, values)
    assert crossing is not None
    crossing.first_token, crossing.token = tokens
    crossing.run.received, crossing.shards = list(received), list(shards)
    signature = crossing.signature
    result = results[0] if len(signature.returns) == 1 else results
    return crossing.leave(function_rules.results_of(signature, result))
