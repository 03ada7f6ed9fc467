"""What a body costs its own rank: the bytes that its kernels read and write, and their memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._adapter import internals, ops
from .._adapter.meta_run import first_ranks_call
from .._notation.signature import ReadInfo, TensorInfo
from .._planning.plan import Plan

#: These only allocate, or hand a tensor on.
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")
#: These do not read their first argument.
_OVERWRITING = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like")
#: These read no more of their first argument than they return.
_GATHERING = ("gather", "index", "index_select", "embedding")
#: These touch no more of their first argument than they are given.
_SCATTERING = ("scatter_", "scatter_add_", "index_put_", "index_copy_", "index_add_")


class WorkMeter(ops.DispatchMode):
    """Counts the work on local tensors. Each op counts as one kernel, which passes over each once.

    Attributes:
        bytes: what the ops read and write, without collectives.
        peak: the most bytes that the tensors which the ops allocate take at one time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.peak = self._allocated = 0

    def __torch_dispatch__(
        self,
        func: ops.Op,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if DTensor in types:
            return NotImplemented  # DTensor turns it into ops on local tensors
        kwargs = kwargs or {}
        # Below autograd, an op such as `contiguous` is not taken apart by itself.
        if func.namespace == "aten" and ops.is_composite_implicit(func):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or "c10d" in func.namespace or name == "depending_on":
            return result
        inputs = ops.tensors_in([args, {key: kwargs[key] for key in kwargs if key != "out"}])
        outputs = ops.tensors_in(result)
        if outputs and name not in _FREE:
            self.bytes += _bytes_of_kernel(name, inputs, outputs)
        given = [tensor.untyped_storage() for tensor in ops.tensors_in([args, kwargs])]
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if not any(storage is other for other in given):
                self._allocate(storage)
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self._allocated += storage.nbytes()
        self.peak = max(self.peak, self._allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self._allocated -= size


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    """An expanded tensor counts with the elements that it really has."""
    total = 0
    for tensor in tensors:
        size = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)
        total += size
    return total


def _bytes_of_kernel(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _SCATTERING:
        return _bytes_of(inputs[1:]) + 2 * _bytes_of(inputs[-1:])
    if name in _GATHERING:
        return _bytes_of(inputs[1:]) + 2 * _bytes_of(outputs)
    if name in _OVERWRITING or name.startswith("new_"):
        return _bytes_of(inputs[1:]) + _bytes_of(outputs)
    return _bytes_of(inputs) + _bytes_of(outputs)


class BodyWork(NamedTuple):
    """The bytes that a body reads and writes, and those of one kernel with the same results."""

    bytes: int
    kernel_bytes: int


def body_work(op: ops.Op, plan: Plan) -> BodyWork | None:
    """Run the first rank's body on fake tensors. Return None if it does not run on them."""
    if not plan.runs_body or plan.meta_result is None:
        return None
    call, local_call = plan.call, first_ranks_call(plan)
    fake_mode = internals.FakeTensorMode(allow_non_fake_inputs=True)

    def to_fake(info: TensorInfo) -> Tensor:
        if isinstance(info, ReadInfo):
            return torch.tensor(info.values, dtype=info.dtype, device="cpu")
        with fake_mode:
            return torch.empty_strided(info.shape, info.stride(), dtype=info.dtype, device="cpu")

    with ops.without_modes(), torch.no_grad():
        arguments = call.signature.map_tensors(to_fake, call.shard_arguments(local_call.sizes))
        inputs = ops.tensors_in(arguments)
        try:
            with fake_mode, WorkMeter() as meter:
                outputs = ops.tensors_in(local_call.run(op, arguments))
        except Exception:  # such as a faulty Meta kernel of torch_npu's
            return None
    return BodyWork(meter.bytes, _bytes_of([*inputs, *outputs]))
