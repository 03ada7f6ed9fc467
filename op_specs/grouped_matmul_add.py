"""Grouped matmul that accumulates in place: input[g] += x[rows of g].T @ weight[rows of g].

Trainers add up the experts' weight gradients with it. The columns `m` and `n` split freely. The
rows `k` stay whole, since `group_list` holds global positions along them.
"""

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form

from ._common import floats, randn_bf16, upcast
from ._schemas import grouped_matmul_add
from .grouped_matmul.call import group_sizes
from .grouped_matmul.formula import split_groups


def _requires(x: Any, weight: Any, group_list: Any, **call: Any) -> None:
    floats("input", "x")(x=x, **call)
    if x.dtype != weight.dtype or group_list.dtype != torch.int64:
        raise ValueError("'x' and 'weight' must have one dtype, and 'group_list' int64. Cast them.")
    if group_list.numel() == 0:
        raise ValueError("'group_list' is empty. Pass at least one group.")
    if (call["transpose_x"], call["transpose_weight"], call["group_type"]) != (True, False, 2):
        raise ValueError("leave 'transpose_x', 'transpose_weight' and 'group_type' as they are.")


def _samples() -> list[Any]:
    operands = randn_bf16(7, 4), randn_bf16(7, 6), torch.tensor([2, 2, 7])
    return [(torch.randn(3, 4, 6), *operands), (torch.randn(12, 6), *operands)]


_OPERANDS = "x: k m, weight: k n, group_list: g"
grouped_matmul_add.spec(
    [
        Form(f"input: g m n, {_OPERANDS} -> y: g m n", when=lambda input: input.ndim == 3),
        Form(f"input: (g m) n, {_OPERANDS} -> y: (g m) n"),
    ],
    split="m n",
    linear=["input x", "input weight"],
    plain="group_list",
    requires=_requires,
    samples=_samples,
)


@grouped_matmul_add.formula
def _add(input: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, **call: Any) -> Tensor:
    sizes = group_sizes(group_list, len(x), not call.get("group_list_type"))
    pairs = zip(split_groups(upcast(x), sizes), split_groups(upcast(weight), sizes), strict=True)
    return input.add_(torch.stack([a.T @ b for a, b in pairs]).view(input.shape))


grouped_matmul_add.fake(lambda input: input)
grouped_matmul_add.no_derivative()
