"""What derivatives need where DTensor's own ops are at fault: a sum, and a safe transpose.

DTensor's own add fails on uneven strided shards, and in older versions of torch it adds a
constant to every term of a partial tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form, spec


def _total(terms: list[Tensor], constant: float, gather: bool = False) -> Tensor:
    total = sum(terms[1:], terms[0])
    return total + constant if constant or len(terms) == 1 else total


def _form(constant: float, gather: bool) -> Form:
    split, linear = "" if gather else "b", () if constant else "terms"
    return Form("terms: *b -> total: *b", split=split, linear=linear, kernel=_total)


_op = torch.library.custom_op("npu_sharding::add", _total, mutates_args=())
_op.register_fake(_total)
spec(_op, _form, samples=lambda: [(list(torch.randn(2, 4, 5)), 0.0), ([torch.randn(6)], 1.0)])


def add(terms: list[Tensor], constant: float) -> Any:
    return (_op if any(hasattr(t, "placements") for t in terms) else _total)(terms, constant)


def transposable(tensor: Any) -> Any:
    """Gather a tensor if DTensor's transpose would mistake its strided shards for plain ones."""
    if not hasattr(tensor, "placements"):
        return tensor
    before, after = ([*map(type, t.placements)] for t in (tensor, tensor.mT))
    return tensor if before == after else _op([tensor], 0.0, True)
