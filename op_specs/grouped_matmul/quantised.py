"""How scales fit the operands of a quantised grouped matmul, and the product of each group.

With groups of rows, `x` is [M, K] and `weight` [G, K, N]. Each quotient is rounded up:

    Scaling   the scale of x             the scale of weight
    MX        [M, K/64, 2]               [G, K/64, N, 2]
    BLOCKS    [M, K/128]                 [G, K/128, N/128]
    ROWS      [M]                        [G, N], [G, 1] or [G]
    TENSOR    [G, 1], [G] or none        the same

With groups along the inner dim, `weight` is [K, N], and blocks begin anew with each group. There
are S = K // block + G of them, and those of group g, which starts at k, begin at k // block + g:

    MX        [M, S, 2], of 64 values    [S, N, 2]
    BLOCKS    [M, S], of 128 values      [S, N/128]
    ROWS      [G, M]                     [G, N], [G, 1] or [G]
    TENSOR    [G, 1], [G] or none        the same
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._common import TensorLike
from ..quant.formats import FP4
from ..quant_matmul.formula import scaled_product
from ..quant_matmul.operands import (
    GROUP_SIZES,
    Operand,
    Scaling,
    block_scale_shapes,
    count_blocks,
    packed_dims,
    require_operands,
    require_scale_shapes,
    unpacked_shapes,
)

#: How many values along K one index of a scale stands for.
_INNER_BLOCK = {Scaling.MX: 64, Scaling.BLOCKS: 128}


def row_scaling(x: Operand[TensorLike], weight: Operand[TensorLike], groups: int) -> Scaling:
    """Return the scaling of a call with groups of rows. Raise ValueError if it has none."""
    if x.values.ndim != 2 or weight.values.ndim != 3 or weight.values.shape[0] != groups:
        raise ValueError(
            f"'x' is {list(x.values.shape)} and 'weight' {list(weight.values.shape)}. For "
            f"{groups} groups, pass [M, K] and [{groups}, K, N]."
        )
    require_operands(x, weight)
    if x.format in FP4 and packed_dims(x, weight)[0] != -1:
        raise ValueError("an fp4 'x' must be packed along K, and have a scale for each row.")
    (m, k), (_, _, n) = unpacked_shapes(x, weight)
    if weight.scale is not None and weight.scale.ndim > 2:
        scaling = Scaling.MX if x.has_mx_scale else Scaling.BLOCKS
        x_shape, weight_shape = block_scale_shapes(scaling, m, k, n)
        require_scale_shapes(x, weight, [x_shape], [[groups, *weight_shape]])
        return scaling
    for_each_group = [[groups], [groups, 1]]
    require_scale_shapes(x, weight, [[m], *for_each_group, None], [[groups, n], *for_each_group])
    # With as many rows as groups, the chips too take a 1-D scale for that of the rows.
    return Scaling.ROWS if x.scale_shape == [m] else Scaling.TENSOR


def inner_scaling(x: Operand[TensorLike], weight: Operand[TensorLike], groups: int) -> Scaling:
    """Return the scaling of a call with groups along K. Raise ValueError if it has none."""
    if x.values.ndim != 2 or weight.values.ndim != 2 or x.format in FP4:
        raise ValueError("group_type=2 takes a 2-D 'x' and a 2-D 'weight', both of 8 bits.")
    if x.scale is not None and x.scale.ndim == 2 and not x.has_mx_scale:
        # A K below 128 gives as many blocks as groups. The chips then read blocks where they can.
        m, (k, n) = x.values.shape[0], weight.values.shape
        blocks = k // 128 + groups
        if x.scale.shape[0] == m and weight.scale_shape == [blocks, count_blocks(n, 128)]:
            require_operands(x, weight)
            require_scale_shapes(x, weight, [[m, blocks]], [weight.scale_shape])
            return Scaling.BLOCKS
    return require_inner_mx_or_vectors(x, weight, groups)


def require_inner_mx_or_vectors(
    x: Operand[TensorLike], weight: Operand[TensorLike], groups: int
) -> Scaling:
    """As `inner_scaling`, for matrices of 8 bits in an op that has no blocks of 128."""
    require_operands(x, weight)
    m, (k, n) = x.values.shape[0], weight.values.shape
    if x.has_mx_scale:
        blocks = k // 64 + groups
        require_scale_shapes(x, weight, [[m, blocks, 2]], [[blocks, n, 2]])
        return Scaling.MX
    for_each_group = [[groups], [groups, 1]]
    x_shapes = [[groups, m], *for_each_group, None]
    require_scale_shapes(x, weight, x_shapes, [[groups, n], *for_each_group])
    return Scaling.ROWS if x.scale_shape == [groups, m] else Scaling.TENSOR


def row_products(
    x: Operand[Tensor],
    weight: Operand[Tensor],
    scaling: Scaling,
    sizes: list[int],
    bias: Tensor | None,
) -> list[Tensor]:
    """Return each group's rows times its weight, in fp32. `bias` is [G, N]."""
    assert weight.scale is not None
    products = []
    for group, rows in enumerate(_slices(sizes)):
        if scaling is Scaling.TENSOR:
            x_scale = _scale_of_group(x.scale, group)
        else:
            assert x.scale is not None
            x_scale = x.scale[rows]
        left = replace(x, values=x.values[rows], scale=x_scale)
        right = replace(weight, values=weight.values[group], scale=weight.scale[group])
        products.append(scaled_product(left, right, scaling, None if bias is None else bias[group]))
    return products


def inner_products(
    x: Operand[Tensor], weight: Operand[Tensor], scaling: Scaling, sizes: list[int]
) -> Tensor:
    """Return x @ weight for each group of the inner dim, stacked, in fp32."""
    products = []
    scales: tuple[Tensor | None, Tensor | None]
    for group, inner in enumerate(_slices(sizes)):
        if scaling in GROUP_SIZES:
            assert x.scale is not None
            assert weight.scale is not None
            first = inner.start // _INNER_BLOCK[scaling] + group
            blocks = slice(first, first + count_blocks(sizes[group], _INNER_BLOCK[scaling]))
            scales = x.scale[:, blocks], weight.scale[blocks]
        else:
            scales = _scale_of_group(x.scale, group), _scale_of_group(weight.scale, group)
        left = replace(x, values=x.values[:, inner], scale=scales[0])
        right = replace(weight, values=weight.values[inner], scale=scales[1])
        products.append(scaled_product(left, right, scaling))
    return torch.stack(products)


def _slices(sizes: list[int]) -> Iterator[slice]:
    start = 0
    for size in sizes:
        yield slice(start, start + size)
        start += size


def _scale_of_group(scale: Tensor | None, group: int) -> Tensor | None:
    return None if scale is None else scale[group].reshape(-1)
