"""What the chips take of an unquantised grouped matmul, and what they leave unwritten."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._chips import FLOAT_DTYPES, Limit, is_transposed_view, limits, strict_kernel, unwritten
from .._common import TensorLike, is_float
from .call import group_sizes_of, groups_inner_dim, has_one_output
from .spec import grouped_matmul, grouped_matmul_by_list

_Tensors = Sequence[TensorLike]
_Groups = TensorLike | list[int] | None


def _is_unquantised(x: _Tensors, weight: _Tensors) -> bool:
    return bool(x) and all(is_float(tensor.dtype) for tensor in (*x, *weight))


def _bias_has_its_dtype(x: _Tensors, bias: _Tensors | None) -> bool:
    wanted = torch.float16 if x[0].dtype == torch.float16 else torch.float32
    return all(tensor.dtype == wanted for tensor in bias or ())


def _has_short_innermost_dims(x: _Tensors, weight: _Tensors) -> bool:
    for tensor in (*x, *weight):
        innermost = -2 if is_transposed_view(tensor) else -1
        if tensor.ndim > 0 and tensor.shape[innermost] >= 65536:
            return False
    return True


def _group_count(group_list: _Groups) -> int:
    if group_list is None:
        return 0
    return len(group_list) if isinstance(group_list, list) else math.prod(group_list.shape[:1])


def _single_group_is_an_end(group_list: _Groups, group_list_type: int | None) -> bool:
    if _group_count(group_list) != 1:
        return True
    return not isinstance(group_list, list) and group_list_type != 1


def _has_column_major_x(x: _Tensors) -> bool:
    if not isinstance(x[0], Tensor) or x[0].numel() == 0:
        return True
    return x[0].stride() == (1, x[0].shape[0])


SHORT_INNERMOST_DIMS = Limit("innermost dims below 65536", _has_short_innermost_dims)
limits(
    grouped_matmul_by_list,
    Limit("no fp32 in this overload", lambda x: all(t.dtype != torch.float32 for t in x)),
    Limit("2-D weights in this overload", lambda weight: all(t.ndim == 2 for t in weight)),
)
limits(
    [grouped_matmul, grouped_matmul_by_list],
    Limit(
        "fp16, bf16 or fp32", lambda x, weight: all(t.dtype in FLOAT_DTYPES for t in (*x, *weight))
    ),
    Limit("an fp16 bias beside fp16, else an fp32 one", _bias_has_its_dtype),
    Limit("at most 128 tensors in a list", lambda x, weight: max(len(x), len(weight)) <= 128),
    SHORT_INNERMOST_DIMS,
    when=_is_unquantised,
)
GROUP_LIMITS = (
    Limit("at most 1024 groups", lambda group_list: _group_count(group_list) <= 1024),
    Limit(
        "a single group only as a tensor of cumulative ends",
        _single_group_is_an_end,
        manual_only=True,
    ),
)
limits(
    grouped_matmul,
    Limit(
        "no group_list with group_type=-1",
        lambda group_list, group_type: group_list is None or group_type != -1,
    ),
    *GROUP_LIMITS,
    Limit(
        "no transposed view as 'x'",
        lambda x, group_type: group_type == 2 or not any(map(is_transposed_view, x)),
    ),
    Limit(
        "an 'x' with strides (1, rows) for group_type=2",
        lambda x, group_type: group_type != 2 or _has_column_major_x(x),
    ),
    Limit(
        "no transposed view as 'weight' for group_type=2",
        lambda weight, group_type: group_type != 2 or not any(map(is_transposed_view, weight)),
    ),
    when=_is_unquantised,
)
limits(
    grouped_matmul_by_list,  # it ignores `group_type`
    *GROUP_LIMITS,
    Limit("no transposed view as 'x'", lambda x: not any(map(is_transposed_view, x))),
    when=_is_unquantised,
)


@strict_kernel(grouped_matmul, grouped_matmul_by_list)
def _leave_padding_rows_unwritten(
    reference: Callable[[], list[Tensor]], x: list[Tensor], **call: object
) -> list[Tensor]:
    """They also write nothing at all if `x` is empty."""
    y = reference()
    if len(x) == 1 and has_one_output(call) and not groups_inner_dim(call):
        padding_start = sum(group_sizes_of(call, len(y[0])))
        y[0][padding_start:] = torch.nan
    if all(tensor.numel() == 0 for tensor in x):
        return [unwritten(tensor) for tensor in y]
    return y
