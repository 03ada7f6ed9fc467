"""Count the calls of torch's ops after which the host would have waited for a chip."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._adapter import ops
from ..._notation.form import Kernel
from .. import counters

#: Gets a call's result and arguments. It returns the cause if the host waits, and else None.
Cause = Callable[..., str | None]

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def counted(op: ops.Op, kernel: Kernel) -> Kernel:
    """Return the kernel, in a wrapper if a call of the op can wait."""
    name = op.name().partition(".")[0]
    if name not in _CAUSES and _DEPENDS_ON_VALUES.isdisjoint(op.tags):
        return kernel
    cause_of = _CAUSES.get(name, lambda *args, **kwargs: name)

    def counting(*args: object, **kwargs: object) -> object:
        result = kernel(*args, **kwargs)
        if cause := cause_of(result, *args, **kwargs):
            counters.add(counters.SYNCHRONIZATIONS, cause)
        return result

    return counting


def _copy(result: Tensor, target: Tensor, source: Tensor, non_blocking: bool = False) -> str | None:
    if non_blocking or target.is_cpu == source.is_cpu or not source.numel():
        return None
    return "copy to the host" if target.is_cpu else "copy to the device"


def _to(result: Tensor, source: Tensor, non_blocking: bool = False, **_: object) -> str | None:
    return _copy(result, result, source, non_blocking)


def _index(
    result: Tensor, tensor: Tensor, indices: list[Tensor | None], *_: object, **__: object
) -> str | None:
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8) and not index.is_cpu:
            return "index by a mask"
    return None


def _repeat_interleave(*_: object, output_size: int | None = None, **__: object) -> str | None:
    return "aten::repeat_interleave" if output_size is None else None


_CAUSES: dict[str, Cause] = {
    "aten::_index_put_impl_": _index,
    "aten::_local_scalar_dense": lambda result, tensor: "item",
    "aten::_to_copy": _to,
    "aten::copy_": _copy,
    "aten::index": _index,
    "aten::index_put": _index,
    "aten::index_put_": _index,
    "aten::repeat_interleave": _repeat_interleave,
}
