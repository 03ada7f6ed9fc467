"""Record the ATen ops that a reference runs, with the shapes of their tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.internals import pytree
from ..._notation.signature import Arguments, Signature
from .compare import OutputKey
from .findings import caught
from .harsher_data import is_integer
from .simulate import results_of

#: Steps that change no value. How many of them a reference takes depends on its inputs' strides.
COPIES = ("clone", "alias", "detach")
#: The name of a step that brings a tensor's values into Python, as `item()` and `tolist()` do.
READ = "read"

_READING_OPS = ("local_scalar_dense", "is_nonzero", "item", "equal", "allclose")
_READING_METHODS = ("tolist", "numpy", "__array__")


class View(NamedTuple):
    """Identifies a tensor within one trace, by the elements that it covers."""

    storage: int  # a number of the trace's own, since the allocator reuses addresses
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class TracedTensor(NamedTuple):
    """What a trace keeps of a tensor."""

    view: View
    max_value: int = 0  # of an integer tensor, so that random indices in its place stay in range
    captured: Tensor | None = None  # its values, if it is no input and no step made it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype


class Step(NamedTuple):
    """One call of an op, or one `READ`.

    Attributes:
        name: the op's name without its overload, and the same for its in-place form: "add" for
            `aten.add_.Tensor`.
        overload: the op, or None for a `READ`.
        tree: the pytree structure of `(args, kwargs)`.
        leaves: the flattened arguments, with a `TracedTensor` for each tensor.
    """

    name: str
    overload: ops.Op | None
    tree: object
    leaves: list[object]
    outputs: list[TracedTensor]

    @property
    def op(self) -> ops.Op:
        """The op of a step that is not a `READ`."""
        assert self.overload is not None
        return self.overload

    @property
    def inputs(self) -> list[TracedTensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TracedTensor)]

    def shapes_and_scalars(self) -> list[object]:
        """Return all arguments in a form that compares between traces, with shapes for tensors."""
        return [
            leaf.shape if isinstance(leaf, TracedTensor) else repr(leaf) for leaf in self.leaves
        ]

    def non_size_scalars(self) -> list[str]:
        """Return the arguments that must be equal on the whole tensors and on a shard.

        That leaves out tensors, devices, and the ints and `arange` bounds that may hold a size.
        """
        if self.name == "arange":
            return []
        signature = ops.signature_of(self.op)
        leaves = [
            None if isinstance(leaf, (TracedTensor, torch.device)) else leaf for leaf in self.leaves
        ]
        arguments = signature.name_arguments(*pytree.tree_unflatten(leaves, self.tree))
        return [
            repr(value)
            for name, value in arguments.items()
            if signature.parameters[name].kind not in ("int", "ints")
        ]

    def run(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """Call the op again with other tensors, and return the tensors that it gives."""
        tensors = iter(inputs)
        leaves = [next(tensors) if isinstance(leaf, TracedTensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return ops.tensors_in(self.op(*args, **kwargs))


class _RecordReads(torch.overrides.TorchFunctionMode):
    """Records `tolist()` and `numpy()`, which a dispatch mode does not see."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") in _READING_METHODS:
            with ops.without_modes():
                return self.trace.record_read(func, args)
        return func(*args, **(kwargs or {}))


class Trace(ops.DispatchMode):
    """The steps of one call of a reference. The constructor makes the call.

    Args:
        baseline: a trace on real tensors. A `READ` of a meta tensor returns what the same read
            returned there. And the call is stopped once it has about twice as many steps, since a
            Python loop over a huge dim would not end.
        forced_reads: what some reads return in place of the true value, by the reads' numbers.

    Attributes:
        inputs: the reference's input tensors.
        results: its results that are tensors. Empty if it raised.
        errors: what it raised, if anything.
        reads: the true value of each `READ`.
        ends_at_forced_read: whether it called no op after a forced read.
    """

    def __init__(
        self,
        reference: Callable[..., object],
        signature: Signature,
        arguments: Arguments,
        baseline: Trace | None = None,
        forced_reads: Mapping[int, object] | None = None,
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.reads: list[object] = []
        self.results: dict[OutputKey | str, TracedTensor] = {}
        self.ends_at_forced_read = False
        self._baseline = baseline
        self._forced_reads = forced_reads or {}
        self._storage_numbers = itertools.count()
        self._storages: dict[int, int] = {}  # the number of the storage at each address

        tensors = [tensor for _, _, tensor in signature.each_tensor(arguments)]
        self.inputs = [self._traced(tensor, has_new_storage=True) for tensor in tensors]
        with caught() as self.errors, torch.no_grad(), tensors[0].device:
            with _RecordReads(self), self:
                results = results_of(signature, arguments, reference(**arguments))
            self.results = {
                key: self._traced(value)
                for key, value in results.items()
                if isinstance(value, Tensor)
            }

    def steps_without_copies(self) -> list[Step]:
        return [step for step in self.steps if step.name not in COPIES]

    def _traced(self, tensor: Tensor, has_new_storage: bool = False) -> TracedTensor:
        address = _address(tensor)
        is_captured = not has_new_storage and address not in self._storages
        if has_new_storage or is_captured:
            self._storages[address] = next(self._storage_numbers)
        view = View(
            self._storages[address],
            int(tensor.storage_offset()),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
        )
        has_values = tensor.numel() > 0 and not tensor.is_meta
        max_value = int(tensor.max()) if is_integer(tensor) and has_values else 0
        return TracedTensor(view, max_value, tensor.clone() if is_captured else None)

    def record_read(self, function: Callable[..., object], args: Sequence[Any]) -> object:
        """Record a `READ`, and return the value that the reference gets."""
        inputs: list[object] = [self._traced(tensor) for tensor in ops.tensors_in(args)]
        self.steps.append(Step(READ, overload=None, tree=None, leaves=inputs, outputs=[]))
        number = len(self.reads)
        if self._baseline is not None and args[0].is_meta:
            value = self._baseline.reads[number]
        else:
            value = function(*args)
        self.reads.append(value)
        if number in self._forced_reads:
            self.ends_at_forced_read = True
            return self._forced_reads[number]
        return value

    def __torch_dispatch__(
        self,
        func: ops.Op,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_").replace("unsafe_", "")
        if name in _READING_OPS:
            return self.record_read(func, args)
        if self._baseline is not None and len(self.steps) > 64 + 2 * len(self._baseline.steps):
            raise RuntimeError("the trace is too long")
        self.ends_at_forced_read = False
        if name == "lift_fresh":
            # `torch.tensor(...)` allocates unseen, maybe at the address of a tensor that was freed.
            self._storages.pop(_address(args[0]), None)

        leaves, tree = pytree.tree_flatten((args, kwargs))
        input_addresses = {_address(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
        traced = [self._traced(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        step = Step(name, func, tree, traced, outputs=[])
        self.steps.append(step)  # before the call, so that a step that raises is recorded
        result = func(*args, **kwargs)
        for tensor in ops.tensors_in(result):
            has_new_storage = _address(tensor) not in input_addresses
            step.outputs.append(self._traced(tensor, has_new_storage))
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
