"""Grouped matmul, unquantised: y_i = x_i @ weight_i + bias_i for each group i.

Columns `n` split freely, and the inner dim `k` gives a partial sum, to which one rank adds the
bias. The grouped dim stays whole, since `group_list` holds global positions along it;
`npu_sharding.moe` spreads experts over ranks. Quantised calls, those with several outputs, and
lists whose inner dims differ are not covered. The checks are in `_grouped_matmul_call.py`, and the
formula is in `_grouped_matmul.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part

from .._common import leaf, randn_bf16
from .._schemas import grouped_matmul, grouped_matmul_by_list
from . import formula
from .call import has_one_output, has_unequal_inner_dims, requires, uncovered


def _by_rows(op: Any, groups: str) -> list[Form]:
    def bias_once(part: Part, bias: list[Tensor], **local: Any) -> Any:
        return op(**local, bias=bias if part.offset("k") == 0 else None)

    pattern = f"x: ? k, weight: *g k n, bias?: *g n{groups} -> y: m n | sum k"
    return [
        Form(pattern, when={"bias": False}, split="n k", linear=["x", "weight"]),
        Form(pattern, split="n", linear=["x bias", "weight bias"], body=Body(bias_once, split="k")),
    ]


def _samples() -> list[Any]:
    rows = {"group_list": torch.tensor([2, 2, 7]), "split_item": 2, "group_type": 0}
    bias = torch.randn(3, 6, requires_grad=True)
    return [
        {"x": [leaf(7, 4)], "weight": [leaf(3, 4, 6)]} | rows,
        {
            "x": [leaf(7, 4)],
            "weight": [leaf(3, 4, 6)],
            "bias": [bias],
        }
        | rows,
        {"x": [leaf(7, 4).t()], "weight": [leaf(7, 6)]} | rows | {"group_type": 2},
    ]


def _list_samples() -> list[Any]:
    weights = [randn_bf16(4, 6), randn_bf16(4, 6)]
    return [{"x": [randn_bf16(7, 4)], "weight": weights, "group_list": [2, 7], "split_item": 2}]


def _unless(**call: Any) -> Any:
    requires(**call)  # also for several outputs, which have a reference that checks it
    return uncovered(call) or not has_one_output(call) or has_unequal_inner_dims(call)


_OPTIONS: dict[str, Any] = {"requires": requires, "unless": _unless}
grouped_matmul.spec(
    [
        Form(
            "x: m k, weight: k n, group_list?: g -> y: g m n",
            when={"group_type": 2},
            split="m n",
            linear=["x", "weight"],
        ),
        *_by_rows(grouped_matmul, ", group_list?: ?"),
    ],
    plain="group_list",
    samples=_samples,
    **_OPTIONS,
)
grouped_matmul_by_list.spec(_by_rows(grouped_matmul_by_list, ""), samples=_list_samples, **_OPTIONS)

for _op in (grouped_matmul, grouped_matmul_by_list):
    _op.reference(formula.reference)
    _op.fake(formula.fake)
    _op.missing_derivative(formula.derivative)
