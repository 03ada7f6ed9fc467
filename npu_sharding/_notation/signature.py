"""An op's schema as plain data, and calls by argument name."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar, overload

import torch

from .._errors import ShardingError, suggest
from .sizes import dense_strides, dim_order_of

Kind = Literal["tensor", "tensors", "int", "ints", "other"]
#: A call's arguments, by name.
Arguments = dict[str, Any]
T = TypeVar("T")
#: A kernel, a body or a `where=` with a parameter of this name gets the arguments of the global
#: call in it, with a `TensorInfo` for each tensor.
WHOLE = "whole"


@dataclass(slots=True)
class TensorInfo:
    """What a pattern function or a condition may know of a tensor: never its values.

    Attributes:
        shape: the tensor's sizes.
        dtype: the tensor's dtype.
        requires_grad: whether the tensor requires a gradient.
        strides: the tensor's strides; None stands for those of a contiguous one.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    strides: tuple[int, ...] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorInfo:
        """Describe a tensor. For a DTensor, the shape and the strides are the global ones."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.stride())

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def dim(self) -> int:
        """Return the number of dims."""
        return len(self.shape)

    @overload
    def size(self, dim: None = None) -> tuple[int, ...]: ...

    @overload
    def size(self, dim: int) -> int: ...

    def size(self, dim: int | None = None) -> tuple[int, ...] | int:
        """Return the size of one dim, or without `dim` the shape."""
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """Return the number of elements."""
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        """Return the strides."""
        return self.strides or dense_strides(self.shape, range(self.ndim))

    def dim_order(self) -> tuple[int, ...]:
        """Return the dims from the outermost in memory to the innermost: (1, 0) for `w.t()`."""
        return dim_order_of(self.shape, self.stride())


def dense_like(info: TensorInfo, shape: Sequence[int]) -> TensorInfo:
    """Describe a tensor of this shape without gaps, with the dtype and dim order of `info`."""
    return replace(info, shape=tuple(shape), strides=dense_strides(shape, info.dim_order()))


@cache
def is_quantised(dtype: torch.dtype) -> bool:
    """Whether it may hold quantised values. fp4, hifloat8 and MX scales all come as uint8."""
    return dtype.itemsize == 1 and dtype != torch.bool


def is_8_bit_float(dtype: torch.dtype) -> bool:
    """These have no arithmetic, and gloo does not take them."""
    return dtype.itemsize == 1 and dtype.is_floating_point


@dataclass(slots=True)
class ReadInfo(TensorInfo):
    """A small CPU tensor that `reads=` names. Its values are part of the call, as a list's are."""

    values: tuple[int, ...] = ()

    def tolist(self) -> list[int]:
        return list(self.values)


class Parameter(NamedTuple):
    name: str
    kind: Kind
    required: bool = True
    default: object = None
    keyword_only: bool = False
    mutated: bool = False
    takes_none: bool = True


@dataclass(frozen=True, eq=False)
class Signature:
    """An op's or a function's parameters, and the kind of each of its returns."""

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
    def positional(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters.values() if not p.keyword_only)

    def name_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        """Name the arguments of a call that the dispatcher has already accepted."""
        return dict(zip(self.parameters, args, strict=False), **kwargs)

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        """Name the arguments of a call as a user typed it, and fill in the defaults."""
        if len(args) > len(self.positional):
            raise ShardingError(f"{self.name} takes {len(self.positional)} arguments by position.")
        for name in kwargs:
            if name not in self.parameters:
                hint = suggest(name, self.parameters)
                raise ShardingError(f"{self.name} has no argument '{name}'. {hint}")
            if name in self.positional[: len(args)]:
                raise ShardingError(f"{self.name}: '{name}' is given twice. Pass it once.")
        named = {**self.defaults, **self.name_arguments(args, kwargs)}
        for name, parameter in self.parameters.items():
            if name not in named:
                raise ShardingError(f"{self.name}: the argument '{name}' is missing. Pass it.")
            value = named[name]
            if value is None:
                continue
            if parameter.kind == "tensor" and not isinstance(value, (torch.Tensor, TensorInfo)):
                raise ShardingError(f"{self.name}: '{name}' must be a tensor.")
            if parameter.kind == "tensors" and not isinstance(value, (list, tuple)):
                raise ShardingError(f"{self.name}: '{name}' must be a list of tensors.")
        return {name: named[name] for name in self.parameters}

    def each_tensor(self, arguments: Arguments) -> list[tuple[str, int | None, Any]]:
        """Return the name, the index in its list and the value of each tensor that is present."""
        found: list[tuple[str, int | None, Any]] = []
        for name in self.tensors:
            value = arguments.get(name)
            if isinstance(value, (list, tuple)):
                found += [(name, i, item) for i, item in enumerate(value) if item is not None]
            elif value is not None:
                found.append((name, None, value))
        return found

    def map_tensors(self, function: Callable[..., object], arguments: Arguments) -> Arguments:
        """Return a copy of the arguments with `function(tensor)` for each tensor."""
        mapped = dict(arguments)
        for name in self.tensors:
            value = arguments.get(name)
            if isinstance(value, (list, tuple)):
                mapped[name] = [item if item is None else function(item) for item in value]
            elif value is not None:
                mapped[name] = function(value)
        return mapped

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        """Return an op's result with one entry for each return of the schema."""
        return (result,) if len(self.returns) == 1 else tuple(result or ())

    def as_result(self, outputs: Sequence[Any]) -> Any:
        """Undo `as_tuple`."""
        return outputs[0] if len(self.returns) == 1 else tuple(outputs) or None


def each_return(returns: Sequence[object]) -> Iterator[tuple[tuple[int, int | None], object]]:
    """Yield each output of an op with its position, and its index if it is the item of a list."""
    for position, value in enumerate(returns):
        if isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                yield (position, index), item
        else:
            yield (position, None), value


def get_item(arguments: Any, key: Any, index: int | None) -> Any:
    """Return an argument by name or a result by position; with `index`, an item of that list."""
    return arguments[key] if index is None else arguments[key][index]


def set_item(arguments: Any, key: Any, index: int | None, value: Any) -> None:
    """Set what `get_item` returns. A list of tensors is copied, since it may be the caller's."""
    set_items(arguments, [(key, index, value)])


def set_items(arguments: Any, items: Iterable[tuple[Any, int | None, Any]]) -> None:
    """`set_item` for each key, index and value. It copies each list only once."""
    copied = set()
    for key, index, value in items:
        if index is None:
            arguments[key] = value
            continue
        if key not in copied:
            arguments[key] = list(arguments[key])
            copied.add(key)
        arguments[key][index] = value


class _Inspected(NamedTuple):
    parameters: Mapping[str, inspect.Parameter]
    names: tuple[str, ...] | None  # None if the function has `**`


#: `inspect.signature` is slow, so it is cached. The key is the function's `id`, and an item is
#: removed when its function dies, so that no closure is kept alive.
_inspected: dict[int, _Inspected] = {}


def _inspect(function: Callable[..., object]) -> _Inspected:
    if (found := _inspected.get(id(function))) is None:
        parameters = inspect.signature(function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        found = _Inspected(parameters, None if takes_all else tuple(parameters))
        with suppress(TypeError):  # a callable without weak references is not cached
            weakref.finalize(function, _inspected.pop, id(function), None).atexit = False
            _inspected[id(function)] = found
    return found


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return _inspect(function).parameters


def names_of(function: Callable[..., object]) -> tuple[str, ...] | None:
    """Return the names of a function's parameters; None if it has `**`."""
    return _inspect(function).names


def passes_on_the_call(function: Callable[..., object]) -> bool:
    """Whether a function takes `*args, **kwargs`, and nothing else but perhaps `whole`."""
    kinds = [p.kind for name, p in parameters_of(function).items() if name != WHOLE]
    is_first = next(iter(parameters_of(function)), None) != WHOLE
    return is_first and kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


def call_by_name(function: Callable[..., T], arguments: Arguments, *first: object) -> T:
    """Call `function` with just the arguments that it names, or with all if it has `**`."""
    wanted = _inspect(function).names
    if wanted is None:
        return function(*first, **arguments)
    return function(*first, **{name: arguments[name] for name in wanted if name in arguments})


def with_arguments(function: Callable[..., T], arguments: Arguments) -> Callable[..., T]:
    """As `call_by_name`, for many calls that differ only in their first arguments."""
    names = names_of(function) or arguments
    return partial(function, **{name: arguments[name] for name in names if name in arguments})


def by_name(signature: Signature, function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a user's formula so that it can be called as the op is.

    If its parameters are named as the op's, it gets those that it names. If they have other
    names, it gets all of the op's arguments in order.
    """
    wanted = names_of(function)
    has_the_ops_names = wanted is None or set(wanted) <= set(signature.parameters)

    def call(*args: object, **kwargs: object) -> T:
        arguments = signature.bind(args, kwargs)
        if has_the_ops_names:
            return call_by_name(function, arguments)
        keywords = {k: v for k, v in arguments.items() if signature.parameters[k].keyword_only}
        positional = [value for name, value in arguments.items() if name not in keywords]
        return function(*positional, **keywords)

    return call
