"""All that is known of one op: its spec, its reference, and the rule that it had before ours."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments
from .._notation.spec import Spec
from .._planning.call import GlobalCall
from .._planning.chunks import MeshShape
from . import hooks, internals, ops
from .meta_run import MetaRun

#: True while a handler other than ours runs, and must be given the strategy that came with it.
in_other_handler: ContextVar[bool] = ContextVar("in_other_handler", default=False)

_TABLES = (
    internals.strategies,
    internals.schema_infos,
    internals.single_dim_strategies,
    internals.single_dim_infos,
)


class Registration(NamedTuple):
    """An op's entries in DTensor's tables."""

    handler: Any = None
    strategy: Any = None
    schema_info: Any = None
    single_dim_strategy: Any = None
    single_dim_info: Any = None

    @classmethod
    def read(cls, op: ops.Op) -> Registration:
        return cls(*(table.get(op) for table in (internals.handler_tables()[0], *_TABLES)))

    @property
    def is_a_rule(self) -> bool:
        return bool(self.handler or self.strategy or self.single_dim_strategy)

    def write(self, op: ops.Op) -> None:
        handlers = internals.handler_tables()
        changes = [*zip(_TABLES, self[1:], strict=True), *((t, self.handler) for t in handlers)]
        if op in (lent := internals.lent_handlers()):  # ring attention stays until it is turned off
            lent[op] = self.handler
            changes = [(table, self.handler) for table in handlers if table is not handlers[0]]
        for table, value in changes:
            if value is None:
                table.pop(op, None)
            else:
                table[op] = value


def has_rule(op: ops.Op) -> bool:
    return Registration.read(op).is_a_rule or op in internals.rules


@dataclass(eq=False)
class RegistryEntry:
    op: ops.Op
    spec: Spec
    reference: Callable[..., Any] | None = None  # the op's formula; it takes the op's arguments
    schema: str = ""  # as `library.declare` got it; empty for an op that the user defined
    previous: Registration = field(default_factory=Registration)
    traced: bool = False  # whether a compiled graph may hold one of its plans
    digest: str = ""
    digest_has_imports: bool = False  # whether it covers the modules that functions import later
    ours: Registration | None = None  # what we last put in DTensor's tables
    is_installed: bool = False
    _dispatcher: tuple[Registration, Any] | None = None

    @property
    def had_rule(self) -> bool:
        return self.previous.is_a_rule or self.op in internals.rules

    @property
    def is_replicated(self) -> bool:
        return any(matches(self.spec.signature.name) for matches in hooks.fallbacks)

    def call(
        self, arguments: Arguments, mesh: MeshShape, placements: tuple[PlacementInfos, ...]
    ) -> GlobalCall | None:
        """Bind a call whose tensors are `TensorInfo`. Return None if the previous rule gets it."""
        spec = self.spec
        form = spec.form_for(arguments)
        if form is None and self.had_rule and not self.is_replicated:
            return None
        if form is None or self.is_replicated:
            case = spec.case_for(arguments) if spec.has_sequence else None
            if case and case.sequence:  # so the output still goes back to the sequence's shards
                form = replace(case, split="", linear=(), body=None, where=None)
            else:
                form = spec.replicated_form(arguments, form.kernel if form else None)
        return GlobalCall(
            form, spec.bind(form, arguments), arguments, mesh, placements, MetaRun(self.op)
        )

    def beneath(self) -> Registration:
        """Return what DTensor's tables would hold without us, later registrations included."""
        now = Registration.read(self.op)
        if self.op in (lent := internals.lent_handlers()):
            now = (self.ours or self.previous)._replace(handler=lent[self.op])
        if self.ours is None:
            return now
        triples = zip(self.previous, self.ours, now, strict=True)
        return Registration(*(old if found is ours else found for old, ours, found in triples))

    @property
    def is_superseded(self) -> bool:
        """Whether a rule was registered for the op after the spec, and so goes first."""
        if self.ours is None or not self.is_installed:
            return False
        handler = internals.dispatcher._custom_op_handlers.get(self.op)
        return (
            internals.strategies.get(self.op) is not self.ours.strategy
            or self.op in internals.single_dim_strategies
            or (handler is not None and handler is not self.ours.handler)
        )

    def run_other_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the rule that came after the spec, or else the one before it."""
        other = Registration.read(self.op)._replace(handler=None)
        if not self.is_superseded:
            other = self.previous
        if other.handler:
            token = in_other_handler.set(True)
            try:
                return other.handler(self.op, args, kwargs)
            finally:
                in_other_handler.reset(token)
        # A new dispatcher starts with an empty cache, so the rule is kept beside its own.
        kept = self._dispatcher
        if kept is None or kept[0] != other:
            self._dispatcher = kept = other, internals.dispatcher_for(self.op, *other[1:])
        return internals.dispatch(kept[1], self.op, args, kwargs)
