"""Grouped matmul: y_i = x_i @ weight_i + bias_i for each group i of the rows of `x`.

Columns `n` split freely, and the inner dim `k` gives a partial sum, to which one rank adds the
bias. The grouped dim stays whole, since `group_list` holds global positions along it;
`npu_sharding.moe` spreads experts over ranks. With `group_type=2` the grouped dim is `k`, so the
rows `m` split in its place. Calls with several outputs, and lists whose inner dims differ, are not
covered. A quantised call is, if it has one `x`, one `weight`, a scale and a float result.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare, helper_op

from .._common import Samples, leaf
from . import formula, quantised_cases
from .call import has_one_output, has_unequal_inner_dims, require_valid_call, uncovered_argument

grouped_matmul = declare(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
    " int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None,"
    " int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]",
    "y",
)
grouped_matmul_by_list = declare(
    "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,"
    " Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None,"
    " Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, int[]? group_list=None,"
    " Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,"
    " Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None,"
    " int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]",
    "y",
)

# The specs


def _is_uncovered(**call: object) -> str | bool:
    """The call has an activation, several outputs, unequal inner dims or a form for inference."""
    require_valid_call(**call)  # an uncovered call that is invalid must raise on every rank too
    return uncovered_argument(call) or not has_one_output(call) or has_unequal_inner_dims(call)


def _with_transposed_x(
    x: list[Tensor], weight: list[Tensor], group_list: Tensor, group_list_type: int | None
) -> list[Tensor]:
    """Pass `x` as the transposed view that the chips want, and give zeros for an empty one."""
    return [inner_product(x[0], weight[0], group_list, group_list_type or 0)]


def _add_bias_once(part: Part, bias: list[Tensor], **local: object) -> list[Tensor]:
    """Leave the bias to the rank with the first part of the inner dim. It sends nothing."""
    return grouped_matmul(**local, bias=bias if part.offset("k") == 0 else None)


def _add_bias_once_by_list(part: Part, bias: list[Tensor], **local: object) -> list[Tensor]:
    """Leave the bias to the rank with the first part of the inner dim. It sends nothing."""
    return grouped_matmul_by_list(**local, bias=bias if part.offset("k") == 0 else None)


def _samples() -> Samples:
    """The second group is empty. A size of 5 gives 4 ranks uneven shards and an empty one."""
    by_ends = {"group_list": torch.tensor([2, 2, 7]), "split_item": 2}
    by_sizes = {"group_list": torch.tensor([2, 0, 5]), "group_list_type": 1, "split_item": 2}
    bias = torch.randn(3, 6, requires_grad=True)
    return [
        {"x": [leaf(7, 5)], "weight": [leaf(3, 5, 6)], **by_ends, "group_type": 0},
        {"x": [leaf(7, 5)], "weight": [leaf(3, 5, 6)], "bias": [bias], **by_sizes, "group_type": 0},
        {"x": [leaf(7, 5).t()], "weight": [leaf(7, 6)], **by_ends, "group_type": 2},
        *quantised_cases.samples(),
    ]


def _list_samples() -> Samples:
    groups = {"group_list": [2, 7], "split_item": 2}
    biases = [torch.randn(6, requires_grad=True), torch.randn(6, requires_grad=True)]
    return [
        {"x": [leaf(7, 5)], "weight": [leaf(5, 6), leaf(5, 6)], **groups},
        {"x": [leaf(7, 5)], "weight": [leaf(5, 6), leaf(5, 6)], "bias": biases, **groups},
    ]


grouped_matmul.spec(
    [
        Form(
            "x: m k, weight: k n, group_list?: g -> y: g m n",
            when={"group_type": 2, "scale": False},
            split="m n",
            linear=["x", "weight"],
            kernel=_with_transposed_x,
        ),
        Form(
            "x: ? k, weight: *g k n, bias?: *g n, group_list?: ? -> y: m n | sum k",
            when={"bias": False, "scale": False},
            split="n k",
            linear=["x", "weight"],
        ),
        Form(
            "x: ? k, weight: *g k n, bias?: *g n, group_list?: ? -> y: m n | sum k",
            when={"scale": False},
            split="n",
            linear=["x bias", "weight bias"],
            body=Body(_add_bias_once, split="k"),
        ),
        *quantised_cases.CASES,
    ],
    plain="group_list",
    requires=require_valid_call,
    unless=_is_uncovered,
    samples=_samples,
)
grouped_matmul_by_list.spec(
    [
        Form(
            "x: ? k, weight: *g k n, bias?: *g n -> y: m n | sum k",
            when={"bias": False},
            split="n k",
            linear=["x", "weight"],
        ),
        Form(
            "x: ? k, weight: *g k n, bias?: *g n -> y: m n | sum k",
            split="n",
            linear=["x bias", "weight bias"],
            body=Body(_add_bias_once_by_list, split="k"),
        ),
    ],
    requires=require_valid_call,
    unless=_is_uncovered,
    samples=_list_samples,
)

grouped_matmul.reference(formula.reference)
grouped_matmul.fake(formula.fake)
grouped_matmul_by_list.reference(formula.reference)
grouped_matmul_by_list.fake(formula.fake)

# The way around the chips' limits for group_type=2. The derivative takes it too.


def inner_product(x: Tensor, y: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    """Return x @ y for each group of the inner dim, stacked."""
    if isinstance(x, DTensor):  # the spec's `kernel=` brings each rank back here
        return _group_inner_dim(x, y, group_list, group_list_type)
    if type(x) is Tensor:
        return _local_inner_product(x, y, group_list, group_list_type)
    # A compiler must not choose the strides or see the branch, so a traced call is an opaque op.
    return _opaque_inner_product(x, y, group_list, group_list_type)


def _group_inner_dim(x: Tensor, y: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    (stacked,) = grouped_matmul(
        [x], [y], group_list=group_list, group_list_type=group_list_type, split_item=2, group_type=2
    )
    return stacked


def _local_inner_product(x: Tensor, y: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    """The chips want an `x` with strides of exactly (1, rows), and no transposed `y`. For an
    empty `x` they launch nothing, and leave the result unwritten."""
    rows, inner = x.shape
    if inner == 0:
        return x.new_zeros(group_list.shape[0], rows, y.shape[1])
    column_major = x.mT.contiguous().as_strided((rows, inner), (1, rows))
    return _group_inner_dim(column_major, y.contiguous(), group_list, group_list_type)


def _inner_product_fake(x: Tensor, y: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    return x.new_empty(group_list.shape[0], x.shape[0], y.shape[1])


_opaque_inner_product = helper_op(
    "inner_product(Tensor x, Tensor y, Tensor group_list, SymInt group_list_type) -> Tensor",
    _local_inner_product,
    _inner_product_fake,
)
