"""Whether the shards of a sequence are in order, or in that of torch's head-tail balancer.

Only a global flag of torch's tells. It is read once, as a forward call comes in, and put into the
call's placements. Its backward pass uses that same order, whatever has become of the flag.
"""

from __future__ import annotations

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .._errors import ShardingError
from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments
from .._planning import context
from .._planning.call import GlobalCall
from .._planning.chunks import MeshShape
from .._planning.redistribution import effective
from . import internals
from .meta_run import MetaRun
from .registry_entry import RegistryEntry

_METADATA_KEY = "npu_sharding.order"


class Order(Enum):
    SEQUENTIAL = "sequential"
    HEAD_TAIL = "head-tail"
    #: The call is part of a backward pass, and the flag has changed since the forward pass.
    UNKNOWN = "unknown"

    __hash__ = object.__hash__  # it is part of a plan's cache key, and Enum's own hash is slow


_SEQUENTIAL = Order.SEQUENTIAL  # to look up a member of an Enum is slow


@dataclass
class ForwardState:
    """What held during one forward call. It is stored on the call's autograd node."""

    order: Order
    had_ring_attention: bool = False  # whether torch_npu's was on
    was_read: bool = False  # whether an op in the backward pass has asked for the order

    # torch's type for a node has `metadata` as a method, but it is a dict.
    def store_on(self, node: Any) -> None:
        node.metadata[_METADATA_KEY] = self

    @staticmethod
    def of(node: Any) -> ForwardState | None:
        return None if node is None else node.metadata.get(_METADATA_KEY)


@dataclass
class _Period:
    """Forward calls in a row that had one order.

    Attributes:
        first: the sequence number that autograd's next node had at the first call.
        last: the same at the last call.
        began_in_function: whether the first call came from the `forward` of a Function.
    """

    order: Order
    first: int
    last: int
    began_in_function: bool


#: What `current` returns during the inner steps of one call.
of_call: ContextVar[Order | None] = ContextVar("order", default=None)
_periods: deque[_Period] = deque(maxlen=1024)


def current() -> Order:
    """Return the order for a call that is made now."""
    if (order := of_call.get()) is not None:
        return order
    node = internals.current_node()
    if node is not None and (state := ForwardState.of(node)):
        state.was_read = True
        return state.order
    order = Order.HEAD_TAIL if internals.balances_context() else _SEQUENTIAL
    if node is None:
        _record_forward_call(order)
        return order
    # This is a backward pass, but not the op's own node: checkpointing runs the call again, or a
    # Function of the user's calls the backward op.
    return order if _order_in_forward_pass(node) in (order, None) else Order.UNKNOWN


def _record_forward_call(order: Order) -> None:
    number = internals.next_node_number()
    if _periods and (period := _periods[-1]).order is order:
        period.last = number
    else:
        _periods.append(_Period(order, number, number, internals.is_in_function_forward()))


def _order_in_forward_pass(node: Node) -> Order | None:
    """Return the order of the forward call nearest to where this node was made.

    A Function's node is made before the calls in its `forward`. Any other node that runs a call
    again was made after it.
    """
    number, later = node._sequence_nr(), None
    for period in reversed(_periods):
        if period.first <= number:
            may_enclose_later = number >= period.last and isinstance(node, BackwardCFunction)
            if later and later.began_in_function and may_enclose_later:
                return later.order
            return period.order
        later = period
    return later.order if later else None


def require_a_case(
    entry: RegistryEntry,
    infos: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
    order: Order,
) -> None:
    """Refuse an uncovered call under the balancer: only a pattern tells which dim is reordered."""
    if order is Order.SEQUENTIAL or not entry.spec.has_sequence:
        return
    has_shards = any(p.kind == "S" for of_input in placements for p in effective(of_input, mesh))
    if has_shards and entry.spec.case_for(infos) is None:
        raise ShardingError(
            f"{entry.spec.signature.name}: torch's head-tail balancer is on, but no case of the "
            "spec covers this call, so its sequence cannot be found. Add a case, or turn the "
            "balancer off."
        )


def with_order(entry: RegistryEntry, call: GlobalCall, order: Order) -> GlobalCall:
    """Return the call with the order in its placements. Nothing later needs the balancer's flag."""
    if order is Order.SEQUENTIAL:
        return call
    if not (call.form.sequence and context.all_sequence_mesh_dims(call)):
        return call
    if order is Order.UNKNOWN:
        raise ShardingError(
            f"{call.signature.name} runs again in a backward pass, but torch's head-tail balancer "
            "was turned on or off since the forward pass. Run both passes inside context "
            "parallelism, or both outside."
        )
    if not entry.spec.has_sequence:
        raise ShardingError(
            f"{call.signature.name}: under torch's head-tail balancer, sequence= must be known "
            "before the call. Pass it to the spec, and not only in the Form that it returns."
        )
    return context.balanced(call)


def placements_after_other_registration(
    entry: RegistryEntry,
    infos: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
    order: Order,
    why_not_ours: str,
) -> PlacementInfos | None:
    """Return where the first output goes when another rule has run; None if it may stay.

    `_ContextParallel` calls `to_local()` on the output without checking its placements.
    """
    spec = entry.spec
    if not spec.has_sequence or (form := spec.case_for(infos)) is None or not form.sequence:
        return None
    call = GlobalCall(form, spec.bind(form, infos), infos, mesh, placements, MetaRun(entry.op))
    if context.all_sequence_mesh_dims(call) and order is not Order.SEQUENTIAL:
        raise ShardingError(
            f"{spec.signature.name}: this call is {why_not_ours}, and that rule does not know the "
            "order of torch's head-tail balancer. Turn the balancer off."
        )
    return context.query_placements(call)
