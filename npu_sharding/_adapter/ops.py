"""What we ask of torch's dispatcher about an op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from .._errors import ShardingError, SpecError
from .._notation.form import Kernel
from .._notation.signature import Arguments, Kind, Parameter, Signature, TensorInfo, is_quantised
from . import internals

if TYPE_CHECKING:
    from .function_wrapper import TraceableFunction
    from .registry_entry import RegistryEntry

Op = internals.OpOverload
DispatchMode = internals.TorchDispatchMode
#: Hides this package's own work from a user's tracer, counter or checkpoint policy.
without_modes = internals.without_modes
#: Calls an op, with its args and kwargs, on the dispatch keys below our kernel above autograd.
CallBelow = Callable[[Op, tuple[object, ...], Arguments], object]


#: The attribute by which the wrapper that `sharded` returns names its `Function`.
FUNCTION = "_npu_sharding_op"


class Function:
    """A `sharded` Python function, which stands in for an op. torch's dispatcher does not know it.

    It holds its own registry entry and `TraceableFunction`, so that they are freed with it.
    """

    tags = ()
    traceable: TraceableFunction

    def __init__(self, function: Kernel, signature: Signature) -> None:
        self.function, self.signature = function, signature
        self.namespace = signature.name.partition("::")[0]
        self.entry: RegistryEntry | None = None

    def name(self) -> str:
        return self.signature.name

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        tensors = self.signature.each_tensor(self.signature.name_arguments(args, kwargs))
        if any(tensor.is_meta for _, _, tensor in tensors):  # Triton would launch on null pointers
            raise NotImplementedError(f"{self.name()} has no fake kernel. Pass real tensors.")
        return self.function(*args, **kwargs)


def overloads_of(op: Any) -> list[Op]:
    """Return the overloads of anything that `spec` takes as an op, the default one first."""
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    elif inspect.isroutine(op):
        op = getattr(op, FUNCTION, op)
    if isinstance(op, (Op, Function)):
        return [op]  # type: ignore[list-item]
    if isinstance(op, internals.OpOverloadPacket):
        return [getattr(op, name) for name in sorted(op.overloads(), key=lambda n: n != "default")]
    raise SpecError(
        f"{op!r} is not an operator. Pass torch.ops.NAMESPACE.NAME, one of its overloads, or what "
        "torch.library.custom_op or triton_op returns. For a function, use npu_sharding.sharded."
    )


def overload_of(op: object) -> Op:
    first, *others = overloads_of(op)
    if others and first._overloadname != "default":
        names = ", ".join(str(overload) for overload in (first, *others))
        raise SpecError(f"{op} has several overloads. Pass one of {names}.")
    return first


_KINDS: dict[str, Kind] = {
    "Tensor": "tensor",
    "List[Tensor": "tensors",
    "int": "int",
    "List[int": "ints",
}


@cache
def _kind(schema_type: str) -> Kind:
    """Classify a type in a schema. `Optional` and `SymInt` make no difference."""
    text = schema_type.replace("Optional[", "").replace("]", "").replace("SymInt", "int")
    return _KINDS.get(text, "other")


def signature_of(op: Op) -> Signature:
    return op.signature if isinstance(op, Function) else _signature_of_op(op)


@cache
def _signature_of_op(op: Op) -> Signature:
    return _signature(op.name(), op._schema)


def lists_hold_only_ints(op: Op) -> bool:
    """Whether the dispatcher sees to it that each list among the op's arguments is one of ints."""
    if isinstance(op, Function):
        return False
    types = [str(argument.real_type) for argument in op._schema.arguments]
    return all(_kind(schema_type) == "ints" for schema_type in types if "List[" in schema_type)


def mark_mutated(op: Op, name: str) -> None:
    """Note that the op writes to an argument, although its schema does not say so."""
    parameters = signature_of(op).parameters
    parameters[name] = parameters[name]._replace(mutated=True)


@cache
def parse_signature(schema: str) -> Signature:
    return _signature(schema.partition("(")[0], internals.parse_schema(schema))


def _signature(name: str, schema: torch.FunctionSchema) -> Signature:
    parameters, aliases = {}, {}
    for argument in schema.arguments:
        key, schema_type, alias = argument.name, str(argument.real_type), argument.alias_info
        parameters[key] = Parameter(
            key,
            _kind(schema_type),
            required=not argument.has_default_value(),
            default=argument.default_value,
            takes_none=schema_type != "Tensor",
            keyword_only=argument.kwarg_only,
            mutated=bool(alias and alias.is_write),
        )
        if alias:  # as in `Tensor(a!)`
            aliases[key] = alias.before_set
    returned_inputs = {}
    for position, result in enumerate(schema.returns):
        for key, alias_set in aliases.items():
            if result.alias_info and result.alias_info.before_set & alias_set:
                returned_inputs[position] = key
    returns = tuple(_kind(str(result.type)) for result in schema.returns)
    return Signature(name, parameters, returns, returned_inputs)


def tensors_in(tree: object) -> list[torch.Tensor]:
    """Return the tensors among nested arguments or results."""
    return [leaf for leaf in internals.pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def schema_text(op: Op) -> str:
    return str(op._schema)


@cache
def _parsed_key(key: str) -> torch.DispatchKey:
    """torch takes longer to parse a key's name than to find its kernel."""
    return internals.parse_key(key)


def has_kernel(op: object, key: str) -> bool:
    return isinstance(op, Op) and internals.has_kernel(op.name(), _parsed_key(key))


def is_composite_implicit(op: Op) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def infer(op: Op, arguments: Arguments) -> Sequence[object] | None:
    """Return the op's returns as `TensorInfo`, from its fake kernel; None if that cannot tell."""
    signature = signature_of(op)
    keeps_strides = any(is_quantised(x.dtype) for _, _, x in signature.each_tensor(arguments))

    def to_meta(info: TensorInfo) -> torch.Tensor:
        if keeps_strides:  # with fp4, the result's shape depends on them
            return torch.empty_strided(info.shape, info.stride(), dtype=info.dtype, device="meta")
        return torch.empty(info.shape, dtype=info.dtype, device="meta")

    try:
        with without_modes(), torch.no_grad():
            result = signature.as_tuple(op(**signature.map_tensors(to_meta, arguments)))
    except ValueError as error:  # the fake kernel refuses the arguments, on every rank
        problem = str(error).removeprefix(f"{signature.name}: ")
        raise ShardingError(f"{signature.name}: {problem}") from error
    except RuntimeError:  # it has no fake kernel, or a shape depends on values
        return None
    except TypeError:  # torch leaves out arguments at their defaults, which its fake kernel lacks
        return None
    return internals.pytree.tree_map_only(torch.Tensor, TensorInfo.of, result)
