"""Answer the planner's questions about an op by running it on meta tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._notation.signature import Arguments
from . import ops


class DryRun(NamedTuple):
    op: Any

    def returns(self, arguments: Arguments) -> Sequence[Any] | None:
        return ops.infer(self.op, arguments)
