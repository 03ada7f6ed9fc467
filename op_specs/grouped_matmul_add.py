"""Grouped matmul that accumulates in place: input[g] += x[rows of g].T @ weight[rows of g].

Trainers add up the experts' weight gradients with it. The columns `m` and `n` split freely. The
rows `k` and the groups `g` stay whole, since `group_list` holds global positions along the rows.
"""

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from ._chips import A2_AND_A3, Limit, limits
from ._common import Samples, TensorLike, randn_bf16, require_floats, upcast
from .grouped_matmul.call import group_sizes
from .grouped_matmul.formula import split_groups

grouped_matmul_add = declare(
    "npu_grouped_matmul_add_(Tensor(a!) input, Tensor x, Tensor weight, Tensor group_list, *,"
    " bool transpose_x=True, bool transpose_weight=False, int group_type=2,"
    " int? group_list_type=0) -> Tensor(a!)",
    "y",
)

# The spec


def _require_valid_call(
    input: TensorLike,
    x: TensorLike,
    weight: TensorLike,
    group_list: TensorLike,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
) -> None:
    """The operands are floats of one dtype, the groups int64, and the layout is the default."""
    require_floats(input=input, x=x)
    if x.dtype != weight.dtype or group_list.dtype != torch.int64:
        raise ValueError("'x' and 'weight' must have one dtype, and 'group_list' int64. Cast them.")
    if group_list.numel() == 0:
        raise ValueError("'group_list' is empty. Pass at least one group.")
    if (transpose_x, transpose_weight, group_type) != (True, False, 2):
        raise ValueError("leave 'transpose_x', 'transpose_weight' and 'group_type' as they are.")


def _has_group_dim(input: TensorLike) -> bool:
    """`input` is 3-D, with a dim of its own for the groups."""
    return input.ndim == 3


def _samples() -> Samples:
    return [
        (torch.randn(3, 5, 6), randn_bf16(7, 5), randn_bf16(7, 6), torch.tensor([2, 2, 7])),
        (torch.randn(12, 6), randn_bf16(7, 4), randn_bf16(7, 6), torch.tensor([2, 2, 7])),
    ]


grouped_matmul_add.spec(
    [
        Form("input: g m n, x: k m, weight: k n, group_list: g -> y: g m n", when=_has_group_dim),
        Form("input: (g m) n, x: k m, weight: k n, group_list: g -> y: (g m) n"),
    ],
    split="m n",
    linear=["input x", "input weight"],
    plain="group_list",
    requires=_require_valid_call,
    samples=_samples,
)

# The formula


@grouped_matmul_add.formula
def _add(
    input: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int | None = 0
) -> Tensor:
    sizes = group_sizes(group_list, len(x), are_ends=not group_list_type)
    pairs = zip(split_groups(upcast(x), sizes), split_groups(upcast(weight), sizes), strict=True)
    return input.add_(torch.stack([a.T @ b for a, b in pairs]).view(input.shape))


@grouped_matmul_add.fake
def _add_fake(input: Tensor) -> Tensor:
    return input


grouped_matmul_add.no_derivative()

# The chips


def _has_ends(group_list: TensorLike, group_list_type: int | None = 0) -> bool:
    """A single group's size is its end too."""
    return not group_list_type or group_list.numel() == 1


limits(
    grouped_matmul_add,
    Limit(
        "'x' and 'weight' in fp16 or bf16",
        lambda x, weight: {x.dtype, weight.dtype} <= {torch.float16, torch.bfloat16},
    ),
    Limit("an fp32 input", lambda input: input.dtype == torch.float32),
    Limit(
        "cumulative ends only: it would ignore group_list_type",
        _has_ends,
        A2_AND_A3,
    ),
)
