"""All that is known of one op: its spec, its reference, and the rule that it had before ours."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._notation.rules import Places
from .._notation.signature import Arguments
from .._notation.spec import Spec
from .._planning.call import GlobalCall
from .._planning.chunks import Mesh
from . import internals, ops
from .dry_run import DryRun

#: Tells which ops run fully replicated, by their names; set by the fallback switch.
fallbacks: list[Callable[[str], bool]] = []


class Registration(NamedTuple):
    """An op's entries in DTensor's tables."""

    handler: Any = None
    strategy: Any = None
    schema_info: Any = None
    single_dim_strategy: Any = None
    single_dim_info: Any = None

    @classmethod
    def read(cls, op: ops.Op) -> Registration:
        return cls(*(tables[0].get(op) for tables in _tables()))

    @property
    def is_a_rule(self) -> bool:
        return bool(self.handler or self.strategy or self.single_dim_strategy)

    def write(self, op: ops.Op) -> None:
        for tables, value in zip(_tables(), self, strict=True):
            for table in tables:
                if value is None:
                    table.pop(op, None)
                else:
                    table[op] = value


def _tables() -> list[list[dict[ops.Op, Any]]]:
    """Look the handler table up each time: torch_npu and context parallelism both rebind it."""
    handlers = [internals.dispatcher._custom_op_handlers]
    for name in internals.CONTEXT_PARALLEL:
        if (kept := getattr(sys.modules.get(name), "existing_custom_ops", None)) is not None:
            handlers.append(kept)
    return [
        handlers,
        [internals.strategies],
        [internals.schema_infos],
        [internals.single_dim_strategies],
        [internals.single_dim_infos],
    ]


def has_rule(op: ops.Op) -> bool:
    return Registration.read(op).is_a_rule or op in internals.rules


@dataclass(eq=False)
class OpRecord:
    op: ops.Op
    spec: Spec
    reference: Callable[..., Any] | None = None  # the op's formula; it takes the op's arguments
    schema: str = ""  # as `library.declare` got it; empty for an op that the user defined
    previous: Registration = field(default_factory=Registration)
    traced: bool = False  # whether a compiled graph may hold one of its plans
    digest: str = ""

    @property
    def had_rule(self) -> bool:
        return self.previous.is_a_rule or self.op in internals.rules

    @property
    def is_replicated(self) -> bool:
        return any(matches(self.spec.signature.name) for matches in fallbacks)

    def call(
        self, arguments: Arguments, mesh: Mesh, places: tuple[Places, ...]
    ) -> GlobalCall | None:
        """Bind a call whose tensors are `TensorInfo`. Return None if the previous rule gets it."""
        spec = self.spec
        form = spec.form_for(arguments)
        if form is None and self.had_rule and not self.is_replicated:
            return None
        if form is None or self.is_replicated:
            form = spec.replicated_form(arguments, form.kernel if form else None)
        return GlobalCall(
            form, spec.bind(form, arguments), arguments, mesh, places, DryRun(self.op)
        )

    def run_previous(self, arguments: Arguments) -> Any:
        ours = Registration.read(self.op)
        self.previous.write(self.op)
        try:
            return self.op(**arguments)
        finally:
            ours.write(self.op)
