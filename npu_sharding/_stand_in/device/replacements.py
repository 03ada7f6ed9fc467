"""What `patches.for_device` puts in place of torch's own. That list has the reasons."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._adapter import ops
from . import collectives, guard, internals, memory, npu_module, random, streams
from .kernels import find_aten_op

Function = Callable[..., Any]


def _is_npu(device: Any) -> bool:
    """Whether a `device=` argument names the device. A bare index means the accelerator."""
    return device is not None and torch.device(device).type == "npu"


def exchange_device(index: int) -> int:
    before = memory.current_index()
    npu_module.set_device(index)
    return before


def to_current_device(name: str) -> Function:
    op = find_aten_op(name)
    composite = internals.DispatchKey.CompositeImplicitAutograd
    without_index = torch.device("npu")

    @internals.never_compiled
    def kernel(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args and args[0] == without_index:
            args = (memory.device_of().device, *args[1:])
        elif kwargs.get("device") == without_index:
            kwargs["device"] = memory.device_of().device
        return op._op_dk(composite, tensor, *args, **kwargs)

    return kernel


def engine_on_calling_thread(original: Any) -> object:
    class Engine(type(original)):  # type: ignore[misc]
        def run_backward(self, *args: object, **kwargs: object) -> object:
            with torch.autograd.set_multithreading_enabled(False):
                return guard.run_backward(partial(original.run_backward, *args, **kwargs))

    return Engine()


def new_storage(original: Function) -> object:
    def __new__(cls: type, *args: Any, device: Any = None, **kwargs: object) -> UntypedStorage:
        if not _is_npu(device):
            return original(cls, *args, device=device, **kwargs)
        host = original(cls, *args, **kwargs)
        as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)
        return memory.device_of(device).adopt(as_bytes).untyped_storage()

    return staticmethod(__new__)


def resize_storage(original: Function) -> Function:
    def resize_(storage: UntypedStorage, size: int) -> UntypedStorage:
        if storage.device not in memory.devices:
            return original(storage, size)
        memory.devices[storage.device].resize(storage, size)
        return storage

    return resize_


def class_that_makes(original: type, make: Function) -> type:
    """Return a class that `isinstance` takes for `original`, and whose call is `make`'s."""

    class Metaclass(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: object, **kwargs: object) -> object:
            if cls is replacement:
                return make(*args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is replacement else cls in other.__mro__

    replacement = Metaclass(original.__name__, (original,), {"__module__": "torch"})
    return replacement


def generator_class(original: type) -> type:
    def make(device: Any = "cpu") -> object:
        return random.Generator(device) if _is_npu(device) else original(device)

    return class_that_makes(original, make)


def event_class(original: type) -> type:
    def make(device: Any = None, **options: bool) -> object:
        if device is None or _is_npu(device):
            return streams.Event(**options)
        return original(device, **options)

    return class_that_makes(original, make)


@internals.never_compiled
def can_replace_data(tensor: Tensor, new: Tensor) -> bool:
    """Whether `tensor.data = new` is allowed, where one of them is an `npu` tensor."""
    is_subclass = [internals.has_python_dispatch(x) for x in (tensor, new)]
    if any(is_subclass):
        return all(is_subclass) and tensor.device.type == new.device.type
    return all(x.device.type in ("cpu", "npu") and x.layout == torch.strided for x in (tensor, new))


def noting_premul_factor(original: property) -> property:
    def set_reduce_op(options: object, reduce_op: Any) -> None:
        original.__set__(options, reduce_op)
        stored = original.__get__(options)
        if stored == internals.REDUCE_OPS["PREMUL_SUM"]:
            collectives.premul_sum.factor = stored.factor

    return property(original.fget, set_reduce_op)


def with_matmul_entries(strategies: dict[ops.Op, Function]) -> dict[ops.Op, Function]:
    def leave_to_decomposition(schema: object) -> None:
        """Here torch takes `matmul` apart before DTensor sees it, except in inference mode. There
        this error makes DTensor take it apart."""
        raise NotImplementedError("on the stand-in device, matmul runs as mm and bmm.")

    for op in (torch.ops.aten.matmul.default, torch.ops.aten.matmul_backward.default):
        strategies.setdefault(op, leave_to_decomposition)
    return strategies


def inductor_or_aot_eager(inductor: Function) -> Function:
    @wraps(inductor)
    def __call__(
        self: object, graph: torch.fx.GraphModule, inputs: Sequence[object], **options: object
    ) -> object:
        examples = [node.meta.get("example_value") for node in graph.graph.nodes]
        if not any(isinstance(x, Tensor) and x.device.type == "npu" for x in examples):
            return inductor(self, graph, inputs, **options)
        return _aot_eager()(graph, inputs)

    return __call__


@cache
def _aot_eager() -> Function:
    warnings.warn(
        "npu_sharding: Inductor cannot compile for the stand-in device, so torch.compile uses "
        'backend="aot_eager". That traces the same graphs, and runs them op by op.',
        stacklevel=1,
    )
    return internals.aot_eager()
