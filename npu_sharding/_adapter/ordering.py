"""Put the order of a sequence into a call's places, or refuse a call that would lose it."""

from __future__ import annotations

from .._errors import ShardingError
from .._notation.rules import PlacementInfos
from .._notation.signature import Arguments
from .._planning import context
from .._planning.call import GlobalCall
from .._planning.chunks import MeshShape
from .._planning.redistribution import effective
from .meta_run import MetaRun
from .order import Order
from .registry_entry import RegistryEntry


def require_a_case(
    entry: RegistryEntry,
    infos: Arguments,
    mesh: MeshShape,
    placements: tuple[PlacementInfos, ...],
    order: Order,
) -> None:
    """Without a pattern, nothing tells which of the shards are in head-tail order."""
    if order is Order.SEQUENTIAL or not entry.spec.has_sequence:
        return
    has_shards = any(
        placement.kind == "S" for own in placements for placement in effective(own, mesh)
    )
    if has_shards and entry.spec.case_for(infos) is None:
        raise ShardingError(
            f"{entry.spec.signature.name}: torch's head-tail balancer is on, but no case of the "
            "spec covers this call, so its sequence cannot be found. Add a case, or turn the "
            "balancer off."
        )


def in_order(entry: RegistryEntry, call: GlobalCall, order: Order) -> GlobalCall:
    """Return the call with the order in its places. Nothing later needs the balancer's flag."""
    if order is Order.SEQUENTIAL or not (call.form.sequence and context.sharding_mesh_dims(call)):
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


def places_after_other_rule(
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
    if context.sharding_mesh_dims(call) and order is not Order.SEQUENTIAL:
        raise ShardingError(
            f"{spec.signature.name}: this call is {why_not_ours}, and that rule does not know the "
            "order of torch's head-tail balancer. Turn the balancer off."
        )
    return context.query_places(call)
