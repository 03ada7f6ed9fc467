"""The planner's conditions: no plan makes a shard that a chip refuses, if it takes the whole call.

Most limits are upper bounds, which a shard keeps. These ops have others, that it can break.
"""

from __future__ import annotations

from typing import Any

from npu_sharding.library import Operator

from .. import _schemas as ops
from .limits import CHIPS, broken_limit


def _keep_within_limits(op: Operator, when: Any = None) -> None:
    def takers(call: dict[str, Any]) -> set[str]:
        return {chip for chip in CHIPS if not broken_limit(chip, op.name, call)}

    op.amend(when, where=lambda whole, **shard: takers(whole) <= takers(shard))


def _is_bnsd(input: Any, r1: Any) -> bool:
    """In the other layouts a shard is safe, and the planner is spared the question."""
    return bool(input.ndim == r1.ndim == 4 and r1.shape[1] == 1 and r1.shape[2] == input.shape[2])


_keep_within_limits(ops.rotary_mul, _is_bnsd)
_keep_within_limits(ops.rotary_mul_backward, _is_bnsd)
_keep_within_limits(ops.masked_softmax)
_keep_within_limits(ops.masked_softmax_backward)
