"""The wrapper that `sharded` returns, and how Dynamo traces it.

Dynamo traces the function, its kernel or its body itself, so it guards all the state that they
read. It cannot follow the planner. So `_to_local`, `_from_local` and each call of a `Part` method
are single nodes of its graph, by `allow_in_graph`. Such a node can return only tensors, so it
returns numbers as the shape of an empty tensor.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from .._notation.form import Kernel
from .._notation.signature import WHOLE, Arguments, TensorInfo, names_of, parameters_of
from .._runtime.part import Part
from . import function_calls, function_checks, hooks, internals, ops
from .function_boundary import FunctionBoundary
from .function_calls import OBJECT

#: A graph holds no objects, so it names a function by a string. A number could become symbolic.
_functions: weakref.WeakValueDictionary[str, ops.Function] = weakref.WeakValueDictionary()
_keys = itertools.count()

#: What `_to_local` tells the traced code to do. Each higher number names a `_Substitute` to call.
_SPEC_IS_OFF, _RUN_EAGERLY, _CALL_FUNCTION = range(3)


def wrapper_for(op: ops.Function) -> Kernel:
    """Return a function like `op.function` that also takes DTensors."""
    function, signature = op.function, op.signature
    positional = len(signature.positional)

    @torch.compiler.disable
    def run_eagerly(arguments: Arguments, args: tuple[object, ...] = ()) -> object:
        return function_calls.run(op, signature.bind(args, arguments))

    traceable = TraceableFunction(op, run_eagerly)

    def wrapper(*args: object, **kwargs: object) -> object:
        if not _any_dtensor((*args, *kwargs.values())):
            if torch.compiler.is_compiling() or hooks.local_function_call is None:
                return function(*args, **kwargs)
            return hooks.local_function_call(op, args, kwargs)
        if not torch.compiler.is_compiling() or len(args) > positional:
            return run_eagerly(kwargs, args)
        # Dynamo cannot resume inside a loop. So after a graph break in the function it runs this
        # whole wrapper eagerly, and never one half of the call in a graph and the other outside.
        results = []
        for _ in range(1):
            results.append(traceable.call(args, kwargs))
        return results[0]

    # Dynamo limits the recompilations of each code object, so each wrapper gets its own.
    wrapper.__code__ = wrapper.__code__.replace()
    functools.update_wrapper(wrapper, function)
    setattr(wrapper, ops.FUNCTION, op)
    return wrapper


def _any_dtensor(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, DTensor) or (isinstance(value, (list, tuple)) and _any_dtensor(value)):
            return True
    return False


class _Substitute(NamedTuple):
    """A kernel or a body. `names` are the arguments that it asks for."""

    function: Kernel
    names: tuple[str, ...]
    takes_part: bool


class TraceableFunction:
    """All that Dynamo reads of one `sharded` function.

    Each `_Substitute` and each process group is an attribute of its own, since Dynamo would not see
    a list grow during a trace.
    """

    def __init__(self, op: ops.Function, run_eagerly: Callable[[Arguments], object]) -> None:
        signature = op.signature
        self.function, self.run_eagerly = op.function, run_eagerly
        self.names, self.tensors = tuple(signature.parameters), signature.tensors
        self.defaults, self.return_count = signature.defaults, len(signature.returns)
        self.key = str(next(_keys))
        self.last_number = _CALL_FUNCTION
        _functions[self.key] = op
        op.traceable = self
        # This imports the compiler, which a program without such functions may never need.
        torch.compiler.allow_in_graph([_to_local, _from_local, _ask_part, _ask_group, _communicate])

    def number_of(self, value: _Substitute | ProcessGroup) -> int:
        """Keep an object, and return the number by which a node tells the traced code to use it."""
        for number in range(_CALL_FUNCTION + 1, self.last_number + 1):
            kept = self.kept(number)
            if type(kept) is type(value) and kept == value:
                return number
        self.last_number += 1
        setattr(self, f"kept_{self.last_number}", value)
        return self.last_number

    def kept(self, number: int) -> Any:
        return getattr(self, f"kept_{number}")

    def call(self, args: tuple[object, ...], kwargs: Arguments) -> object:
        """Dynamo traces this. It mirrors `function_calls.run`."""
        arguments = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        values = []
        for name in self.names:
            is_value = function_calls.is_value(arguments[name])
            if name not in self.tensors and _holds_tensor(arguments[name]):
                return self.run_eagerly(arguments)  # which says what is wrong
            values.append(arguments[name] if is_value else OBJECT)
        encoded_action, token, received, shards, *local_values = _to_local(self.key, values)
        action = encoded_action.shape[1]
        if action == _SPEC_IS_OFF:
            return self.function(*args, **kwargs)
        if action == _RUN_EAGERLY:
            return self.run_eagerly(arguments)

        local = dict(arguments)
        for name, value in zip(self.names, local_values, strict=True):
            if name in self.tensors:
                local[name] = value
            elif value is not None:  # an argument in `sizes=`
                is_int = isinstance(arguments[name], int)
                local[name] = value.shape[1] if is_int else list(value.shape[1:])
        part = _TracedPart(self, values, token)
        if action == _CALL_FUNCTION:
            result = self.function(**local)
        else:
            function, names, takes_part = self.kept(action)
            if WHOLE in names and WHOLE not in local:
                local[WHOLE] = {name: _describe(value) for name, value in arguments.items()}
            asked = {name: local[name] for name in names}
            result = function(part, **asked) if takes_part else function(**asked)

        results = [result] if self.return_count == 1 else list(result or ())
        tensors = [_tensors_of(value) for value in results]
        received = [*received, *part.received]
        dtensors = _from_local(self.key, values, [token, part.token], received, shards, tensors)
        outputs = [old if new is None else new for old, new in zip(results, dtensors, strict=True)]
        return function_calls.in_container_of(result, outputs)


def _holds_tensor(value: object) -> bool:
    """Written without pytree, which not every version of Dynamo traces on any object."""
    if isinstance(value, dict):
        return _holds_tensor(list(value.values()))
    if isinstance(value, (list, tuple)):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)


def _tensors_of(value: object) -> object:
    """Return a result if it is a tensor or a list of them, which a graph can hold; else None."""
    if isinstance(value, (list, tuple, dict)):
        return list(value) if _holds_tensor(value) or not value else None
    return value if isinstance(value, Tensor) else None


def _describe(value: object) -> object:
    if isinstance(value, (list, tuple)) and _holds_tensor(value):
        return [_describe(item) for item in value]
    return TensorInfo.of(value) if isinstance(value, Tensor) else value


class _TracedPart(Part):
    """A `Part` whose methods are nodes of the graph. `received` is as in `LocalCall`."""

    def __init__(self, traceable: TraceableFunction, values: list[object], token: Tensor) -> None:
        self.traceable, self.key, self.values, self.token = traceable, traceable.key, values, token
        self.received: list[Tensor] = []

    def _ask(self, method: str, dim: str) -> list[int]:
        return list(_ask_part(self.key, self.values, method, dim).shape[1:])

    def size(self, dim: str) -> int:
        return self._ask("size", dim)[0]

    def splits(self, dim: str) -> bool:
        return self._ask("splits", dim)[0] == 1

    def ranks(self, dim: str) -> int:
        return self._ask("ranks", dim)[0]

    def offset(self, dim: str) -> int:
        return self._ask("offset", dim)[0]

    def ranges(self, dim: str) -> list[tuple[int, int]]:
        numbers = self._ask("ranges", dim)
        return [(numbers[i], numbers[i + 1]) for i in range(0, len(numbers), 2)]

    def index(self, dim: str) -> int:
        return self._ask("index", dim)[0]

    def group(self, dim: str) -> ProcessGroup:
        return self.traceable.kept(_ask_group(self.key, self.values, dim).shape[1])

    def _send(self, method: str, tensor: Tensor, options: list[object]) -> Tensor:
        self.token, result = _communicate(
            self.key, self.values, self.token, method, tensor, options
        )
        return result

    def all_reduce(self, tensor: Tensor, dim: str, op: str = "sum") -> Tensor:
        return self._send("all_reduce", tensor, [dim, op])

    def all_gather(self, tensor: Tensor, dim: str) -> Tensor:
        self.received.append(self._send("all_gather", tensor, [dim]))
        return self.received[-1]

    def shift(self, tensor: Tensor, dim: str, by: int = 1) -> Tensor:
        self.received.append(self._send("shift", tensor, [dim, by]))
        return self.received[-1]


def _as_shape(*numbers: int) -> Tensor:
    """Return an empty tensor whose `shape[1:]` is these numbers."""
    return torch.empty(0, *(int(n) if isinstance(n, bool) else n for n in numbers))


def _boundary_for(key: str, values: list[object]) -> FunctionBoundary | None:
    """No object can pass from one node of the graph to the next, so each plans the call anew."""
    op = _functions[key]
    arguments = dict(zip(op.signature.parameters, values, strict=True))
    prepared = function_calls.prepare(op, arguments)
    return FunctionBoundary(prepared, arguments, needs_one_token=True) if prepared else None


def _to_local(key: str, values: list[object]) -> list[Any]:
    """Return the action, the token, `LocalCall.received`, the shards, and each local argument."""
    op = _functions[key]
    for name, value in zip(op.signature.parameters, values, strict=True):
        if isinstance(value, str) and value == OBJECT and function_calls.spec_reads(op, name):
            return [_as_shape(_RUN_EAGERLY), None, None, None]
    if (boundary := _boundary_for(key, values)) is None:
        return [_as_shape(_SPEC_IS_OFF), None, None, None]
    if internals.is_tracing():
        hooks.call_through_hooks(boundary.prepared, boundary.arguments, lambda: None)
    local, local_call = boundary.to_local(), boundary.local_call
    as_tensors = {name: local[name] for name in op.signature.tensors}
    for name, size in local_call.size_arguments.items():
        as_tensors[name] = _as_shape(*size) if isinstance(size, list) else _as_shape(size)
    action = _CALL_FUNCTION
    if (function := local_call.substitute) is not None and internals.is_tracing():
        wanted = names_of(function) or (*parameters_of(function), *local)
        names = tuple(dict.fromkeys(name for name in wanted if name in (*local, WHOLE)))
        action = op.traceable.number_of(_Substitute(function, names, local_call.plan.runs_body))
    state = [boundary.collectives.token, local_call.received, boundary.shards]
    return [_as_shape(action), *state, *map(as_tensors.get, local)]


def _ask_part(key: str, values: list[object], method: str, dim: str) -> Tensor:
    boundary = _boundary_for(key, values)
    assert boundary is not None
    answer = getattr(Part(boundary.local_call), method)(dim)
    return _as_shape(*internals.pytree.tree_leaves(answer))


def _ask_group(key: str, values: list[object], dim: str) -> Tensor:
    boundary = _boundary_for(key, values)
    assert boundary is not None
    return _as_shape(_functions[key].traceable.number_of(Part(boundary.local_call).group(dim)))


def _communicate(
    key: str,
    values: list[object],
    token: Tensor,
    method: str,
    tensor: Tensor,
    options: list[object],
) -> tuple[Tensor, Tensor]:
    boundary = _boundary_for(key, values)
    assert boundary is not None
    boundary.collectives.token = token
    result = getattr(Part(boundary.local_call), method)(tensor, *options)
    return boundary.collectives.token, result


def _from_local(
    key: str,
    values: list[object],
    tokens: list[Tensor],
    received: list[Tensor],
    shards: list[Tensor],
    results: list[object],
) -> list[object]:
    boundary = _boundary_for(key, values)
    assert boundary is not None
    *boundary.input_tokens, boundary.collectives.token = tokens
    boundary.local_call.received, boundary.shards = list(received), list(shards)
    signature = boundary.signature
    result = results[0] if len(signature.returns) == 1 else results
    return boundary.from_local(function_checks.results_of(signature, result))
