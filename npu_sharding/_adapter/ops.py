"""What we ask of torch's dispatcher about an op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .._errors import ShardingError, SpecError
from .._notation.signature import Arguments, Kind, Parameter, Signature, TensorInfo
from . import internals

Op = internals.OpOverload
DispatchMode = internals.TorchDispatchMode
#: For work of our own, which a user's tracer, counter or checkpoint policy must not see.
without_modes = internals.without_modes


#: The attribute by which the wrapper that `sharded` returns names its `Function`.
FUNCTION = "_npu_sharding_op"


class Function:
    """A Python function in the place of an op. The dispatcher and DTensor do not know it."""

    tags = ()

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self.function, self.signature = function, signature
        self.namespace = signature.name.partition("::")[0]
        # What the registry and the compiler know of it is kept here, and so is freed with it.
        self.record: Any = None
        self.tracing: Any = None

    def name(self) -> str:
        return self.signature.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.signature.each_tensor(self.signature.name_arguments(args, kwargs))
        if any(tensor.is_meta for _, _, tensor in tensors):  # Triton would launch on null pointers
            raise NotImplementedError(f"{self.name()} has no fake kernel. Pass real tensors.")
        return self.function(*args, **kwargs)


def overloads_of(op: Any) -> list[Op]:
    """Return the overloads of an overload, a packet or a `custom_op`, the default one first."""
    op = getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op
    op = getattr(op, FUNCTION, op) if inspect.isroutine(op) else op
    if isinstance(op, (Op, Function)):
        return [op]  # type: ignore[list-item]
    if isinstance(op, internals.OpOverloadPacket):
        return [getattr(op, name) for name in sorted(op.overloads(), key=lambda n: n != "default")]
    raise SpecError(
        f"{op!r} is not an operator. Pass torch.ops.NAMESPACE.NAME, one of its overloads, or what "
        "torch.library.custom_op or triton_op returns. For a function, use npu_sharding.sharded."
    )


def overload_of(op: Any) -> Op:
    first, *others = overloads_of(op)
    if others and first._overloadname != "default":
        names = ", ".join(str(overload) for overload in (first, *others))
        raise SpecError(f"{op} has several overloads. Pass one of {names}.")
    return first


def _kind(schema_type: Any) -> Kind:
    text = str(schema_type).replace("Optional[", "").replace("]", "").replace("SymInt", "int")
    kinds: dict[str, Kind] = {"Tensor": "tensor", "List[Tensor": "tensors"}
    return (kinds | {"int": "int", "List[int": "ints"}).get(text, "other")  # type: ignore[return-value]


def signature_of(op: Op) -> Signature:
    return op.signature if isinstance(op, Function) else _signature_of_op(op)


@cache
def _signature_of_op(op: Op) -> Signature:
    return _signature(op.name(), op._schema)


def parse_signature(schema: str) -> Signature:
    return _signature(schema.partition("(")[0], internals.parse_schema(schema))


def _signature(name: str, schema: Any) -> Signature:
    parameters = {
        a.name: Parameter(
            a.name,
            _kind(a.real_type),
            required=not a.has_default_value(),
            default=a.default_value,
            keyword_only=a.kwarg_only,
            mutated=bool(a.alias_info and a.alias_info.is_write),
        )
        for a in schema.arguments
    }
    returned = {
        position: a.name
        for position, r in enumerate(schema.returns)
        for a in schema.arguments
        if r.alias_info and a.alias_info and r.alias_info.before_set & a.alias_info.before_set
    }
    return Signature(name, parameters, tuple(_kind(r.type) for r in schema.returns), returned)


def schema_text(op: Op) -> str:
    return str(op._schema)


def has_kernel(op: Op, key: str) -> bool:
    return isinstance(op, Op) and internals.has_kernel(op.name(), key)


def is_composite_implicit(op: Op) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def infer(op: Op, arguments: Arguments) -> Sequence[Any] | None:
    """Return the op's returns as `TensorInfo`, from its fake kernel; None if that cannot tell."""
    signature = signature_of(op)
    try:
        with without_modes(), torch.no_grad():
            metas = signature.map_tensors(
                lambda info: torch.empty(info.shape, dtype=info.dtype, device="meta"), arguments
            )
            result = signature.as_tuple(op(**metas))
    except ValueError as error:  # the kernel's verdict on the arguments, before any collective
        problem = str(error).removeprefix(f"{signature.name}: ")
        raise ShardingError(f"{signature.name}: {problem}") from error
    except RuntimeError:  # it has no fake kernel, or a shape depends on values
        return None
    return internals.pytree.tree_map_only(torch.Tensor, TensorInfo.of, result)
