"""A sum with a spec, for derivatives.

DTensor's own add fails on uneven strided shards, and in older versions of torch it adds a
constant to every term of a partial tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import Form, spec


def _total(terms: list[Tensor], constant: float) -> Tensor:
    total = sum(terms[1:], terms[0])
    return total + constant if constant or len(terms) == 1 else total


def _form(constant: float) -> Form:
    return Form(
        "terms: *b -> total: *b", split="b", linear=() if constant else "terms", kernel=_total
    )


_op = torch.library.custom_op("npu_sharding::add", _total, mutates_args=())
_op.register_fake(_total)
spec(_op, _form, samples=lambda: [(list(torch.randn(2, 4, 5)), 0.0), ([torch.randn(6)], 1.0)])


def add(terms: list[Tensor], constant: float) -> Any:
    return (_op if any(hasattr(t, "placements") for t in terms) else _total)(terms, constant)
