"""`torch.autocast("npu")`. The ops in each list are those that the wheel casts in that way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.internals import pytree
from . import internals
from .kernels import find_aten_op

KEY = "AutocastPrivateUse1"
_KEYS = internals.DispatchKeySet(internals.DispatchKey.AutocastPrivateUse1)

_IN_LOWER_PRECISION = """
    _convolution _convolution.deprecated _scaled_dot_product_flash_attention _thnn_fused_gru_cell
    _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d
    conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
    cudnn_convolution cudnn_convolution_transpose einsum gru_cell linalg_multi_dot linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_IN_FP32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div
    l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim
    nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss
"""
_IN_FP32_UNLESS_TOLD = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_IN_WIDEST_DTYPE = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
"""

_aten = torch.library.Library("aten", "IMPL")
_all_ops = torch.library.Library("_", "IMPL")

#: Gets an op and a call of it, and returns the dtype to cast to, or None for no cast.
Policy = Callable[[ops.Op, Sequence[Any], dict[str, Any]], torch.dtype | None]


def _can_cast(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == "npu"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _lower_precision(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _fp32(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    return torch.float32


def _fp32_unless_told(
    op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.dtype | None:
    told = ops.signature_of(op).name_arguments(args, kwargs).get("dtype")
    return torch.float32 if told is None else None


def _widest_dtype(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    lower = torch.get_autocast_dtype("npu")
    dtypes = {value.dtype for value in pytree.tree_leaves(args) if _can_cast(value)}
    return lower if dtypes <= {lower} else torch.float32


def _refuse(op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    raise RuntimeError(
        "binary_cross_entropy is unsafe under autocast. Use binary_cross_entropy_with_logits."
    )


_POLICIES: dict[str, Policy] = {
    **dict.fromkeys(_IN_LOWER_PRECISION.split(), _lower_precision),
    **dict.fromkeys(_IN_FP32.split(), _fp32),
    **dict.fromkeys(_IN_FP32_UNLESS_TOLD.split(), _fp32_unless_told),
    **dict.fromkeys(_IN_WIDEST_DTYPE.split(), _widest_dtype),
    "binary_cross_entropy": _refuse,
}


def _cast(value: Any, dtype: torch.dtype) -> object:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _can_cast(value) else value


@internals.never_compiled
def _kernel(name: str, /, *args: Any, **kwargs: Any) -> object:
    op = find_aten_op(name)
    with internals.without_keys(_KEYS):
        dtype = _POLICIES[name](op, args, kwargs)
        if dtype is not None:
            args = tuple(_cast(value, dtype) for value in args)
        return op(*args, **kwargs)


def register(existing: frozenset[str]) -> None:
    _all_ops.fallback(torch.library.fallthrough_kernel, KEY)
    for name in _POLICIES:
        if f"aten::{name}" in existing:
            _aten.impl(name, partial(_kernel, name), KEY)
