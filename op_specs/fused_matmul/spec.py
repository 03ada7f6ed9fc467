"""The schemas and the specs. The patterns have the shapes of the whole tensors.

On the mesh dims that `hcom` does not name, each op is an ordinary matmul, so `m`, `n` and `k` all
split. On those that it names, a gather may split `n`, and the others split `k`. Scales in blocks
split with their operands, at the blocks' starts. A scale for a whole tensor is replicated, as the
gather needs: each rank applies its own to the rows of all ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from npu_sharding import Form
from npu_sharding.library import Operator, declare

from .._chips import Condition, shard_keeps_limits
from .._common import Call
from ..quant_matmul.operands import Scaling, packed_dims
from . import samples
from .call import (
    has_bias_for_each_rank,
    has_scales_for_each_rank,
    is_fp4,
    operands_of,
    quantised_all_reduce,
    require_valid_all_reduce,
    require_valid_base_call,
    require_valid_quant_call,
    result_dtype,
    scaling_in,
)

gather_mm = declare(
    "npu_all_gather_base_mm(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0,"
    " bool gather_output=True, int comm_turn=0, ScalarType? output_dtype=None,"
    " str? comm_mode=None) -> (Tensor, Tensor)",
    "y gathered",
    y=lambda **call: result_dtype(call),
)
mm_scatter = declare(
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None,"
    " int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
    "y",
    y=lambda **call: result_dtype(call),
)
gather_quant_mm = declare(
    "npu_all_gather_quant_mm(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None,"
    " int block_size=0, int gather_index=0, bool gather_output=True, int comm_turn=0,"
    " int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None,"
    " str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
    "y gathered amax",
    y=lambda **call: result_dtype(call),
    amax=lambda: torch.float32,
)
quant_mm_scatter = declare(
    "npu_quant_mm_reduce_scatter(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None,"
    " Tensor? quant_scale=None, int block_size=0, int comm_turn=0, int[]? group_sizes=None,"
    " bool amax_output=False, int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? x1_scale_dtype=None, int? x2_scale_dtype=None, str? comm_mode=None)"
    " -> (Tensor, Tensor)",
    "y amax",
    y=lambda **call: result_dtype(call),
    amax=lambda: torch.float32,
)
mm_all_reduce = declare(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum',"
    " Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,"
    " Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None,"
    " Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None,"
    " int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None,"
    " int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None,"
    " int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
    "y",
)

# The patterns

_GATHERED = "| all_gather m @hcom(world_size)"
_SCATTERED = "| sum k | reduce_scatter m @hcom(world_size)"


class _Shapes(NamedTuple):
    """The dims of the operands and of their scales. By default, those of floats and of int8."""

    input: str = "m k"
    x2: str = "k n"
    x1_scale: str = "m 1"
    x2_scale: str = "1 n"


def _gather_pattern(shapes: _Shapes) -> str:
    x1_scale = shapes.x1_scale
    if x1_scale.startswith("m"):
        x1_scale += f" {_GATHERED}"
    return (
        f"input: {shapes.input} {_GATHERED}, x2: {shapes.x2}, bias?: n | sum k,"
        f" x1_scale?: {x1_scale}, x2_scale?: {shapes.x2_scale}"
        f" -> y: m n | sum k, gathered?: {shapes.input} | same n"
    )


def _scatter_pattern(shapes: _Shapes, bias: str = "n | sum k") -> str:
    return (
        f"input: {shapes.input}, x2: {shapes.x2}, bias?: {bias},"
        f" x1_scale?: {shapes.x1_scale}, x2_scale?: {shapes.x2_scale} -> y: m n {_SCATTERED}"
    )


def _within_limits_of(op: Operator) -> Condition:
    def chips_take_shard(whole: Call, **shard: object) -> bool:
        """Each chip that takes the whole call takes the shard, whose k must be 256 or more."""
        return shard_keeps_limits(op, whole, shard)

    return chips_take_shard


# The base ops

gather_mm.spec(
    _gather_pattern(_Shapes()),
    split="m n k",
    where=_within_limits_of(gather_mm),
    requires=require_valid_base_call,
    samples=samples.of_gather,
)


def _has_bias_for_each_rank(**call: object) -> bool:
    """The bias is [world_size * n]: the ranks' own, one after another."""
    return has_bias_for_each_rank(call)


def _has_scales_for_each_rank(**call: object) -> bool:
    """A scale is [m, world_size] or [world_size, n]: one for each rank's part of k."""
    return has_scales_for_each_rank(call)


def _has_one_part_of_k(**shard: object) -> bool:
    """The kernel gets one rank's bias and scales."""
    return not (has_bias_for_each_rank(shard) or has_scales_for_each_rank(shard))


# The first two cases are the calls of torch_npu's own rule, in which `w` counts the ranks.
_FOR_EACH_RANK = _Shapes(x1_scale="m #w", x2_scale="#w n")
mm_scatter.spec(
    [
        Form(
            _scatter_pattern(_FOR_EACH_RANK, bias="(w n)"),
            when=_has_bias_for_each_rank,
            split="m k+w",
            where=_has_one_part_of_k,
        ),
        Form(
            _scatter_pattern(_FOR_EACH_RANK),
            when=_has_scales_for_each_rank,
            split="m n k+w",
            where=_has_one_part_of_k,
        ),
        Form(_scatter_pattern(_Shapes()), split="m n k", where=_within_limits_of(mm_scatter)),
    ],
    requires=require_valid_base_call,
    samples=samples.of_scatter,
)

mm_all_reduce.spec(
    "x1: *b k, x2: k n, bias?: n | sum k, x3?: *b n | sum k -> y: *b n | sum k | all_reduce @hcom",
    split="b n k",
    unless=quantised_all_reduce,
    requires=require_valid_all_reduce,
    samples=samples.of_all_reduce,
)

# The quantised twins


def _is_fp4_packed_along_n(**call: object) -> bool:
    """The operands are fp4, and `x2` is not transposed."""
    return is_fp4(call) and packed_dims(*operands_of(call))[1] == -1


def _is_fp4(**call: object) -> bool:
    """The operands are fp4, both packed along k. So `k` counts bytes here."""
    return is_fp4(call)


def _has_mx_scales(**call: object) -> bool:
    """The scales are MX scales."""
    return scaling_in(call) is Scaling.MX


def _has_square_blocks(**call: object) -> bool:
    """Each block of 128 by 128 has a scale."""
    return scaling_in(call) is Scaling.SQUARE_BLOCKS


def _has_one_scale_each(**call: object) -> bool:
    """Each operand has one scale."""
    return scaling_in(call) is Scaling.TENSOR


_QUANTISED_CASES = (
    (_is_fp4_packed_along_n, _Shapes("m k/2", "k n/2", "m k/64 2", "k/64 n 2")),
    (_is_fp4, _Shapes("m k", "k n", "m k/32 2", "k/32 n 2")),
    (_has_mx_scales, _Shapes("m k", "k n", "m k/64 2", "k/64 n 2")),
    (_has_square_blocks, _Shapes("m k", "k n", "m/128 k/128", "k/128 n/128")),
    (_has_one_scale_each, _Shapes("m k", "k n", "1", "1")),
    (None, _Shapes()),
)


def _cases_of_twin(pattern_for: Callable[[_Shapes], str]) -> list[Form]:
    cases = []
    for when, shapes in _QUANTISED_CASES:
        inputs, outputs = pattern_for(shapes).split(" -> ")
        cases.append(Form(f"{inputs}, quant_scale?: - -> {outputs}, amax?: -", when=when))
    return cases


gather_quant_mm.spec(
    _cases_of_twin(_gather_pattern),
    split="m n k",
    where=_within_limits_of(gather_quant_mm),
    requires=require_valid_quant_call,
    samples=samples.of_quant_gather,
)
quant_mm_scatter.spec(
    _cases_of_twin(_scatter_pattern),
    split="m n k",
    where=_within_limits_of(quant_mm_scatter),
    requires=require_valid_quant_call,
    samples=samples.of_quant_scatter,
)
