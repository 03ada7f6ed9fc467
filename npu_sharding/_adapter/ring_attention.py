"""torch_npu's ring attention runs the v3 attention ops while context parallelism is on.

Our handler does not see those calls. These steps run above autograd, for each call of such an op.
"""

from __future__ import annotations

from .._errors import ShardingError
from . import internals, order
from .order import Order
from .registry_entry import Registration, RegistryEntry


def before_call(entry: RegistryEntry) -> None:
    is_on = internals.ring_attention_is_on()
    _require_both_passes_or_neither(entry, is_on)
    if not is_on:
        _put_our_rule_back(entry)


def _require_both_passes_or_neither(entry: RegistryEntry, is_on: bool) -> None:
    """Its backward pass takes the shards to be in the order of the moment, and as its own forward
    pass left them."""
    reading = order.kept_on(internals.current_node())
    # This also notes the order of a forward call, for when checkpointing makes it again.
    order_has_changed = is_on and order.current() is Order.UNKNOWN
    if order_has_changed or (reading and reading.had_ring_attention != is_on):
        raise ShardingError(
            f"{entry.spec.signature.name}: context parallelism was turned on or off since the "
            "forward pass, and torch_npu's ring attention runs this op while it is on. Run both "
            "passes inside it, or both outside."
        )


def _put_our_rule_back(entry: RegistryEntry) -> None:
    """Turning it off in torch-npu 2.11 and 2.12 removes our handler, and leaves the ring's
    strategy. Without the ring, that has each rank attend to its own keys only."""
    now = Registration.read(entry.op)
    if entry.ours is None or now.handler is not None:
        return
    if now.strategy in (entry.ours.strategy, internals.ring_attention_strategy()):
        entry.ours.write(entry.op)
        internals.clear_propagator_caches()
