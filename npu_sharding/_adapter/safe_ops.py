"""A sum and a transpose for derivatives, where DTensor's own ops are at fault.

DTensor's own add fails on uneven strided shards, and in older versions of torch it adds a
constant to every term of a partial tensor.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._notation.form import Form
from .._notation.spec import Spec
from . import internals, ops, registry
from .helper_ops import helper_op


def _add(terms: list[Tensor], constant: float, gather: bool = False) -> Tensor:
    """`gather` only picks the case of the spec that replicates the result."""
    total = sum(terms[1:], terms[0])
    # An op must not return its input, so a single term gets the constant even if that is 0.
    return total + constant if constant or len(terms) == 1 else total


_add_op = helper_op("add(Tensor[] terms, float constant, bool gather=False) -> Tensor", _add)
_PATTERN = "terms: *b -> total: *b"
_spec = Spec(
    ops.signature_of(_add_op),
    Form("", kernel=_add),
    samples=lambda: [(list(torch.randn(2, 4, 5)), 0.0), ([torch.randn(6)], 1.0)],
    cases=(
        Form(_PATTERN, when={"gather": False, "constant": 0}, split="b", linear="terms"),
        Form(_PATTERN, when={"gather": False}, split="b"),
        Form(_PATTERN),
    ),
)
registry.register([(_add_op, _spec)])


def add(terms: list[Tensor], constant: float = 0.0) -> Tensor:
    """Add tensors of one shape, and a constant. Use it in a derivative in place of `+`.

    It is right for DTensors in every placement, which DTensor's own add is not.
    """
    for term in terms:
        if isinstance(term, DTensor):
            return _add_op(terms, constant)
    return _add(terms, constant)


def transposable(tensor: Tensor) -> Tensor:
    """Return the tensor, replicated if DTensor's transpose, split or unbind would get it wrong.

    They take no `Partial("avg")`, and may put nested strided shards in the wrong order. Before
    torch 2.12 they may misplace any strided shard.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    has_only_sums = all(getattr(p, "reduce_op", "sum") == "sum" for p in tensor.placements)
    if has_only_sums and not _has_unsafe_strided_shard(tensor):
        return tensor
    return _add_op([tensor], 0.0, True)


def _has_unsafe_strided_shard(tensor: DTensor) -> bool:
    sharded_dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    for placement, dim in zip(tensor.placements, sharded_dims, strict=True):
        is_strided = getattr(placement, "split_factor", 1) > 1
        if is_strided and (internals.MISPLACES_STRIDED_SHARDS or sharded_dims.count(dim) > 1):
            return True
    return False
