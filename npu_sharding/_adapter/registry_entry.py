"""All that is known of one op: its spec, its reference, and what DTensor had for it before."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .. import _adapter
from .._notation.form import Kernel
from .._notation.signature import Arguments
from .._notation.spec import Spec
from . import hooks, internals, ops

#: True while a handler other than ours runs. If it asks DTensor for the op's strategy, it must get
#: the one that came with it, and not ours.
in_other_handler: ContextVar[bool] = ContextVar("in_other_handler", default=False)

#: In the order of the fields of `Registration` after `handler`.
_PROPAGATOR_TABLES = (
    internals.strategies,
    internals.schema_infos,
    internals.single_dim_strategies,
    internals.single_dim_infos,
)


class Registration(NamedTuple):
    """What DTensor's tables hold for one op. The manual calls another library's one its rule."""

    handler: Callable[..., object] | None = None
    strategy: Callable[..., object] | None = None
    schema_info: object = None
    single_dim_strategy: object = None
    single_dim_info: object = None

    @classmethod
    def read(cls, op: ops.Op) -> Registration:
        handler = internals.handler_tables()[0].get(op)
        return cls(handler, *(table.get(op) for table in _PROPAGATOR_TABLES))

    @property
    def can_propagate(self) -> bool:
        return bool(self.handler or self.strategy or self.single_dim_strategy)

    def write(self, op: ops.Op) -> None:
        handler_tables = internals.handler_tables()
        changes: list[tuple[dict[ops.Op, Any], object]]
        if op in (replaced := internals.handlers_replaced_by_ring_attention()):
            # Ring attention keeps the op until it is turned off, and then puts this handler back.
            replaced[op] = self.handler
            changes = [(t, self.handler) for t in handler_tables if t is not handler_tables[0]]
        else:
            changes = list(zip(_PROPAGATOR_TABLES, self[1:], strict=True))
            changes += [(table, self.handler) for table in handler_tables]
        for table, value in changes:
            if value is None:
                table.pop(op, None)
            else:
                table[op] = value


def dtensor_supports(op: ops.Op) -> bool:
    """Whether DTensor can propagate placements through the op, by our registration or another."""
    return Registration.read(op).can_propagate or op in internals.rules


@dataclass(eq=False)
class RegistryEntry:
    """An op or a `sharded` function, with its spec.

    Attributes:
        reference: the op's formula in plain PyTorch. It takes the op's arguments.
        schema: as `library.declare` got it; empty for an op that the user defined.
        previous: what DTensor's tables held before `installed`.
        installed: what we last put in them.
        is_installed: whether that is in them now, unless a later one has replaced it.
        was_traced: whether a compiled graph may hold one of its plans.
        digest: the cached result of `digest.of_spec`, and `digest_has_imports` its argument.
    """

    op: ops.Op
    spec: Spec
    reference: Kernel | None = None
    schema: str = ""
    previous: Registration = field(default_factory=Registration)
    installed: Registration | None = None
    is_installed: bool = False
    was_traced: bool = False
    digest: str = ""
    digest_has_imports: bool = False
    _other_dispatcher: tuple[Registration, object] | None = None

    @cached_property
    def handler(self) -> Callable[..., object]:
        """What DTensor calls with the op, its args and its kwargs."""
        return lambda op, args, kwargs: _adapter.handler.handle(self, args, kwargs)

    @cached_property
    def for_cache_key(self) -> tuple[bool, list[tuple[str, int]], bool]:
        """What `handler.prepare` reads in each call. One cached property is faster than three."""
        spec = self.spec
        return spec.may_have_sequence, spec.read_positions, ops.lists_hold_only_ints(self.op)

    @cached_property
    def body_results(self) -> dict[Any, Any]:
        """The cache of `MetaRun`, which goes with the spec."""
        return {}

    @property
    def had_registration(self) -> bool:
        return self.previous.can_propagate or self.op in internals.rules

    @property
    def is_replicated(self) -> bool:
        """Whether the op is on the fallback list, and so runs fully replicated."""
        if not hooks.fallbacks:
            return False
        is_listed = any(matches(self.spec.signature.name) for matches in hooks.fallbacks)
        return is_listed and not self.spec.communicates

    def registration_without_ours(self) -> Registration:
        """Return what DTensor's tables would hold without us, later registrations included."""
        now = Registration.read(self.op)
        if self.op in (replaced := internals.handlers_replaced_by_ring_attention()):
            now = (self.installed or self.previous)._replace(handler=replaced[self.op])
        if self.installed is None:
            return now
        fields = zip(self.previous, self.installed, now, strict=True)
        return Registration._make(old if found is ours else found for old, ours, found in fields)

    @property
    def is_superseded(self) -> bool:
        """Whether another registration came after the spec, and so goes first."""
        if self.installed is None or not self.is_installed:
            return False
        handler = internals.dispatcher._custom_op_handlers.get(self.op)
        return (
            internals.strategies.get(self.op) is not self.installed.strategy
            or self.op in internals.single_dim_strategies
            or (handler is not None and handler is not self.installed.handler)
        )

    def run_other_registration(self, args: tuple[object, ...], kwargs: Arguments) -> object:
        """Run the registration that came after the spec, or else the one before it."""
        if self.is_superseded:
            other = Registration.read(self.op)._replace(handler=None)
        else:
            other = self.previous
        if other.handler:
            token = in_other_handler.set(True)
            try:
                return other.handler(self.op, args, kwargs)
            finally:
                in_other_handler.reset(token)
        # A new dispatcher starts with an empty cache, so it is kept while `other` stays the same.
        cached = self._other_dispatcher
        if cached is None or cached[0] != other:
            self._other_dispatcher = cached = other, internals.dispatcher_for(self.op, *other[1:])
        return internals.dispatch(cached[1], self.op, args, kwargs)
