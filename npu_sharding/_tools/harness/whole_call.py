"""Run a function on whole tensors, although it may call kernels that communicate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from torch import Tensor

from ..._adapter import ops, registry
from ..._adapter.internals import pytree
from ..._notation.signature import get_item
from ..prove.communication import NEEDS_REAL_RANKS, alone, is_real_npu


@contextmanager
def without_communication(device_type: str) -> Iterator[None]:
    with alone(), _ReferencesOnCpu() if is_real_npu(device_type) else nullcontext():
        yield


class _ReferencesOnCpu(ops.DispatchMode):
    """Calls the reference in place of each kernel that communicates."""

    def __torch_dispatch__(
        self,
        func: ops.Op,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        entry = registry.entries.get(func)
        if entry is None or not entry.spec.communicates:
            return func(*args, **(kwargs or {}))
        signature = entry.spec.signature
        if entry.reference is None:
            raise ValueError(f"{signature.name}: {NEEDS_REAL_RANKS}. Give its spec a reference=.")
        arguments = signature.defaults | signature.name_arguments(args, kwargs or {})
        on_cpu = signature.map_tensors(Tensor.cpu, arguments)
        result = entry.reference(**on_cpu)
        for name, index, tensor in signature.each_tensor(arguments):
            device = tensor.device
            if signature.parameters[name].mutated:
                tensor.copy_(get_item(on_cpu, name, index))
        return pytree.tree_map_only(Tensor, lambda output: output.to(device), result)
