"""An op's schema as plain data, and calls by argument name."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch

from .._errors import ShardingError, suggest

Kind = Literal["tensor", "tensors", "int", "ints", "other"]
Arguments = dict[str, Any]
T = TypeVar("T")
#: By this name local code may ask for the global call, with `TensorInfo` for its tensors.
WHOLE = "whole"


@dataclass(slots=True)
class TensorInfo:
    """What a pattern function or a condition may know of a tensor: never its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorInfo:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True)
class ReadInfo(TensorInfo):
    """A small CPU tensor that `reads=` names. Its values are part of the call, as a list's are."""

    values: tuple[int, ...] = ()

    def tolist(self) -> list[int]:
        return list(self.values)


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    required: bool = True
    default: Any = None
    keyword_only: bool = False
    mutated: bool = False


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    parameters: dict[str, Parameter]
    returns: tuple[Kind, ...]
    returned_inputs: dict[int, str]  # the returns of an in-place op that are an input itself

    @cached_property
    def defaults(self) -> Arguments:
        return {p.name: p.default for p in self.parameters.values() if not p.required}

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters.values() if p.kind in ("tensor", "tensors"))

    @cached_property
    def is_simple(self) -> bool:
        """Whether it takes single tensors by position, and returns new, single tensors."""
        tensors = [self.parameters[name] for name in self.tensors]
        takes = all(p.kind == "tensor" and not p.keyword_only for p in tensors)
        return takes and set(self.returns) == {"tensor"} and not self.returned_inputs

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Name the arguments of a call that the dispatcher has already accepted."""
        return dict(zip(self.parameters, args, strict=False), **kwargs)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Name the arguments of a call as a user typed it, and fill in the defaults."""
        positional = [p.name for p in self.parameters.values() if not p.keyword_only]
        if len(args) > len(positional):
            raise ShardingError(f"{self.name} takes {len(positional)} arguments by position.")
        for name in kwargs:
            if name not in self.parameters:
                hint = suggest(name, self.parameters)
                raise ShardingError(f"{self.name} has no argument '{name}'. {hint}")
            if name in positional[: len(args)]:
                raise ShardingError(f"{self.name}: '{name}' is given twice. Pass it once.")
        named = {**self.defaults, **self.name_arguments(args, kwargs)}
        for name, parameter in self.parameters.items():
            if name not in named:
                raise ShardingError(f"{self.name}: the argument '{name}' is missing. Pass it.")
            wanted = {"tensor": (torch.Tensor, TensorInfo), "tensors": (list, tuple)}
            if not isinstance(named[name], (*wanted.get(parameter.kind, (object,)), type(None))):
                what = "a tensor" if parameter.kind == "tensor" else "a list of tensors"
                raise ShardingError(f"{self.name}: '{name}' must be {what}.")
        return {name: named[name] for name in self.parameters}

    def each_tensor(self, arguments: Arguments) -> Iterator[tuple[str, int | None, Any]]:
        """Yield the name, the index in its list and the value of each tensor that is present."""
        for name in self.tensors:
            value = arguments.get(name)
            if isinstance(value, (list, tuple)):
                yield from ((name, i, item) for i, item in enumerate(value) if item is not None)
            elif value is not None:
                yield name, None, value

    def map_tensors(self, function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
        mapped = dict(arguments)
        for name, index, value in self.each_tensor(arguments):
            set_item(mapped, name, index, function(value))
        return mapped

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        """Return an op's result with one entry for each return of the schema."""
        return (result,) if len(self.returns) == 1 else tuple(result or ())

    def as_result(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if len(self.returns) == 1 else tuple(outputs) or None


def get_item(arguments: Any, key: Any, index: int | None) -> Any:
    return arguments[key] if index is None else arguments[key][index]


def set_item(arguments: Any, key: Any, index: int | None, value: Any) -> None:
    """Set an argument, or an item of one. The caller's list is copied, never changed."""
    if index is not None:
        value = [*arguments[key][:index], value, *arguments[key][index + 1 :]]
    arguments[key] = value


#: Keyed by `id`, and emptied as the functions die, so that no closure is kept alive.
_parameters: dict[int, tuple[Mapping[str, inspect.Parameter], tuple[str, ...] | None]] = {}


def _read(function: Callable[..., Any]) -> Any:
    if (known := _parameters.get(id(function))) is None:
        parameters = inspect.signature(function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        known = parameters, None if takes_all else tuple(parameters)
        with suppress(TypeError):  # it has no weak references, and is read anew each time
            weakref.finalize(function, _parameters.pop, id(function), None).atexit = False
            _parameters[id(function)] = known
    return known


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return _read(function)[0]


def names_of(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """Return the names of a function's parameters; None if it has `**`."""
    return _read(function)[1]


def call_by_name(function: Callable[..., T], arguments: Arguments, *first: Any) -> T:
    """Call `function` with just the arguments that it names, or with all if it has `**`."""
    wanted = names_of(function)
    if wanted is None:
        return function(*first, **arguments)
    return function(*first, **{name: arguments[name] for name in wanted if name in arguments})


def by_name(signature: Signature, function: Callable[..., T]) -> Callable[..., T]:
    """Adapt a user's formula to the op's calls. Its parameters may have names of their own."""
    wanted = names_of(function)
    is_named = wanted is None or set(wanted) <= set(signature.parameters)

    def run(*args: Any, **kwargs: Any) -> T:
        arguments = signature.bind(args, kwargs)
        if is_named:
            return call_by_name(function, arguments)
        keywords = {k: v for k, v in arguments.items() if signature.parameters[k].keyword_only}
        return function(*(v for k, v in arguments.items() if k not in keywords), **keywords)

    return run
