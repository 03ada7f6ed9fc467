"""What derivatives need where DTensor's own ops are at fault: a sum, and a safe transpose.

DTensor's own add fails on uneven strided shards, and in older versions of torch it adds a
constant to every term of a partial tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._notation.form import Form
from .._notation.spec import Spec
from . import ops, registry


def _total(terms: list[Tensor], constant: float, gather: bool = False) -> Tensor:
    total = sum(terms[1:], terms[0])
    return total + constant if constant or len(terms) == 1 else total


_op = torch.library.custom_op("npu_sharding::add", _total, mutates_args=())
_op.register_fake(_total)
_PATTERN = "terms: *b -> total: *b"
_spec = Spec(
    ops.signature_of(ops.overload_of(_op)),
    Form("", kernel=_total),
    samples=lambda: [(list(torch.randn(2, 4, 5)), 0.0), ([torch.randn(6)], 1.0)],
    cases=(
        Form(_PATTERN, when={"gather": False, "constant": 0}, split="b", linear="terms"),
        Form(_PATTERN, when={"gather": False}, split="b"),
        Form(_PATTERN),
    ),
)
registry.register([(ops.overload_of(_op), _spec)])


def add(terms: list[Tensor], constant: float = 0.0) -> Any:
    """Add tensors of one shape, and a constant."""
    for term in terms:
        if isinstance(term, DTensor):
            return _op(terms, constant)
    return _total(terms, constant)


def transposable(tensor: Any) -> Any:
    """Gather a tensor that DTensor's transpose or split would get wrong.

    The first may mistake a strided shard for a plain one, and the second takes no Partial(avg).
    """
    if not isinstance(tensor, DTensor):
        return tensor
    turned: Any = tensor.mT
    before, after = ([*map(type, t.placements)] for t in (tensor, turned))
    is_sum = all(getattr(p, "reduce_op", "sum") == "sum" for p in tensor.placements)
    return tensor if before == after and is_sum else _op([tensor], 0.0, True)
