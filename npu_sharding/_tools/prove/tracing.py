"""Record the ATen ops that a reference runs, with the shapes of their tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.internals import pytree
from ..._notation.signature import Arguments, Signature
from .findings import caught
from .harsher_data import is_integer
from .simulate import Results, results_of

COPIES = ("clone", "alias", "detach")
READ = "read"  # the name of a step that takes values out into Python


class Ref(NamedTuple):
    """A tensor of a trace. `key` tells it from others, and starts with its storage's number."""

    key: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    top: int = 0  # the greatest value of an integer tensor
    value: Tensor | None = None  # of a constant that no step made


class Step(NamedTuple):
    name: str
    op: Any
    tree: Any
    leaves: list[Any]  # its arguments, with a `Ref` for each tensor
    outputs: list[Ref]

    @property
    def inputs(self) -> list[Ref]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Ref)]


class _Escapes(torch.overrides.TorchFunctionMode):
    """These ways out of a tensor never reach the dispatcher."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__"):
            with ops.without_modes():
                return self.trace.read(func, args)
        return func(*args, **(kwargs or {}))


class Trace(ops.DispatchMode):
    """One run of a reference.

    It is cut off when it gets far longer than the trace `like`, whose values it also gets when it
    reads a meta tensor. `answers` replaces the values of some reads, by their numbers.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        signature: Signature,
        arguments: Arguments,
        like: Trace | None = None,
        answers: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.reads: list[Any] = []
        self.results: Results = {}
        self.ends_at_answer = False  # whether only reads follow a replaced value
        self._like, self._answers, self._numbers = like, answers or {}, itertools.count()
        self._storages: dict[int, int] = {}
        self.inputs = [self._ref(t, is_new=True) for _, _, t in signature.each_tensor(arguments)]
        device = next(tensor.device for _, _, tensor in signature.each_tensor(arguments))
        with caught() as self.errors, torch.no_grad(), device:
            with _Escapes(self), self:
                results = results_of(signature, arguments, reference(**arguments))
            self.results = {k: self._ref(v) for k, v in results.items() if isinstance(v, Tensor)}

    def _ref(self, tensor: Tensor, is_new: bool = False) -> Ref:
        address = tensor.untyped_storage().data_ptr()
        is_constant = not is_new and address not in self._storages
        if is_new or is_constant:
            self._storages[address] = next(self._numbers)
        shape, has_values = tuple(tensor.shape), tensor.numel() > 0 and not tensor.is_meta
        key = self._storages[address], tensor.storage_offset(), shape, tensor.stride(), tensor.dtype
        top = int(tensor.max()) if is_integer(tensor) and has_values else 0
        return Ref(key, shape, tensor.dtype, top, tensor.clone() if is_constant else None)

    def read(self, function: Any, args: Sequence[Any]) -> Any:
        self.steps.append(Step(READ, None, None, [self._ref(t) for t in tensors_in(args)], []))
        number, like = len(self.reads), self._like
        self.reads.append(like.reads[number] if like and args[0].is_meta else function(*args))
        self.ends_at_answer |= number in self._answers
        return self._answers.get(number, self.reads[-1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_").replace("unsafe_", "")
        if name in ("local_scalar_dense", "is_nonzero", "item", "equal", "allclose"):
            return self.read(func, args)
        if self._like and len(self.steps) > 64 + 2 * len(self._like.steps):
            raise RuntimeError("the trace is too long")
        self.ends_at_answer = False
        if name == "lift_fresh":  # its memory may be that of a tensor that is gone
            self._storages.pop(args[0].untyped_storage().data_ptr(), None)
        leaves, tree = pytree.tree_flatten((args, kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in leaves if isinstance(t, Tensor)}
        refs = [self._ref(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.steps.append(step := Step(name, func, tree, refs, []))
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            step.outputs.append(self._ref(tensor, tensor.untyped_storage().data_ptr() not in given))
        return result


def tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
